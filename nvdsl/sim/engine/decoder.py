"""What an instruction's handler works with: its modifiers, its operands, and the steps it adds.

A handler runs once, when a kernel is loaded. It must claim every modifier, so that none is ever
ignored by accident.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.sim.checks import non_finite, propagation
from nvdsl.sim.engine import special_registers
from nvdsl.sim.engine.flow import (
    Bypass,
    Call,
    Gate,
    Jump,
    Reader,
    Return,
    Routine,
    Rule,
    Run,
    Step,
    Writer,
)
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, S64, SCALARS, UNITS, Array, Scalar, columns, join
from nvdsl.sim.ptx.sites import Site
from nvdsl.sim.ptx.syntax import (
    Address,
    Function,
    Label,
    Name,
    Number,
    Operand,
    Pair,
    Register,
    Symbol,
    Variable,
    Vector,
)

if TYPE_CHECKING:
    from nvdsl.sim.engine.program import Kernel

Handler = Callable[["Instruction"], None]

#: By leading words. Each handler has the kinds of type that it serves, or none for any.
HANDLERS: dict[tuple[str, ...], list[tuple[Collection[str], Handler]]] = {}

INTEGER = ("bits", "unsigned", "signed", "pred")
FLOAT = ("float",)


def instruction(*opcodes: str, kinds: Collection[str] = ()) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for opcode in opcodes:
            HANDLERS.setdefault(tuple(opcode.split(".")), []).append((kinds, handler))
        return handler

    return register


class Unsupported(Exception):
    """Raised while decoding; it becomes a `KernelError` if a thread reaches the instruction."""


def constant(number: Number, type_: Scalar) -> Array:
    if type_.kind == "pred":
        return np.array([bool(number.value)])
    if type_.nbytes == 16:
        return join(np.array([[int(number.value) % 2**64, 0]], np.uint64))
    is_float = type_.kind == "float" and not type_.half
    if number.float_bytes and number.float_bytes != type_.nbytes:
        value = np.array([number.value], UNITS[number.float_bytes]).view(f"f{number.float_bytes}")
    elif isinstance(number.value, float) or (is_float and not number.float_bytes):
        value = np.array([float(number.value)])
    else:
        return np.array([number.value % 2**type_.bits], type_.storage).view(type_.dtype)
    dtype = type_.dtype if is_float else np.dtype(f"f{max(type_.nbytes, 2)}")
    with np.errstate(all="ignore"):
        return value.astype(dtype).view(type_.dtype)[:1]


class Instruction:
    def __init__(self, kernel: Kernel, routine: Routine, site: Site) -> None:
        self.kernel = kernel
        self.routine = routine
        self.site = site
        self.operands = site.statement.operands
        self.opcode = ""
        self.modifiers: list[str] = []
        self.actions: list[Run | Gate | Jump | Call | Return] = []
        self.uses = 0
        self.defines = 0
        self.is_pure = False
        self.bypasses: list[Bypass] = []
        self.carried = 0
        self.rule: Rule | None = None
        self.widths: dict[int, int] = {}
        #: Whether it only copies one register to another.
        self.is_copy = False
        #: For a wgmma, its accumulators and the registers that hold A.
        self.wgmma_registers: tuple[list[int], ...] = ()
        #: For a plain load, what makes it count as a relaxed one.
        self.relax: Callable[[], None] | None = None

    def decode(self) -> None:
        words = self.site.statement.words
        types = [SCALARS[word] for word in words if word in SCALARS]
        for length in range(min(len(words), 5), 0, -1):
            for kinds, handler in HANDLERS.get(words[:length], ()):
                if not kinds or (types and types[-1].kind in kinds):
                    self.opcode, self.modifiers = ".".join(words[:length]), list(words[length:])
                    handler(self)
                    if self.modifiers:
                        raise Unsupported(f"its modifier `.{self.modifiers[0]}` is not known")
                    return
        raise Unsupported("the instruction is not known")

    def steps(self) -> list[Step]:
        steps = [Step(self.site, action, self.uses, counted=False) for action in self.actions]
        last = steps[-1]
        last.defines, last.counted = self.defines, True
        last.is_pure, last.bypasses, last.widths = self.is_pure, tuple(self.bypasses), self.widths
        last.carried, last.rule = self.carried, self.rule
        return steps

    def error(self, cause: str) -> CompileError:
        return self.site.module.error(self.site.statement.line, cause)

    # Modifiers

    def option(self, *choices: str, default: str = "") -> str:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return default

    def flag(self, name: str) -> bool:
        return bool(self.option(name))

    def choice(self, *choices: str) -> str:
        if found := self.option(*choices):
            return found
        raise Unsupported(f"it needs one of {', '.join('.' + each for each in choices)}")

    def ignore(self, *hints: str) -> None:
        """Claims modifiers that cannot change a result."""
        self.modifiers = [each for each in self.modifiers if each not in hints]

    def type(self, *allowed: str) -> Scalar:
        if not allowed and SCALARS.keys().isdisjoint(self.modifiers):
            raise Unsupported("it lacks a type that the simulator knows")
        return SCALARS[self.choice(*allowed or SCALARS)]

    # Operands

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            wanted = " or ".join(map(str, counts))
            raise self.error(f"`{self.opcode}` takes {wanted} operands, not {len(self.operands)}")

    def operand(self, which: int | Operand) -> Operand:
        if not isinstance(which, int):
            return which
        if which >= len(self.operands):
            raise self.error(f"`{self.opcode}` needs more than {len(self.operands)} operands")
        return self.operands[which]

    def symbol(self, which: int | Operand) -> Symbol | None:
        operand = self.operand(which)
        return self.site.statement.scope.find(operand.text) if isinstance(operand, Name) else None

    def register_index(self, which: int | Operand) -> int | None:
        symbol = self.symbol(which)
        return symbol.index if isinstance(symbol, Register) else None

    def registers(self, which: int | Operand) -> list[int | None]:
        """The register in each part of an operand, or None where there is none."""
        operand = self.operand(which)
        operand = vector if isinstance(vector := self.symbol(operand), Vector) else operand
        if isinstance(operand, Vector | Pair):
            parts = operand.items if isinstance(operand, Vector) else operand
            return [each for part in parts for each in self.registers(part)]
        return [self.register_index(operand.base if isinstance(operand, Address) else operand)]

    def immediate(self, which: int | Operand) -> int:
        operand = self.operand(which)
        if not isinstance(operand, Number) or not isinstance(operand.value, int):
            raise self.error(f"`{self.opcode}` needs an integer constant here")
        return operand.value

    def label(self, which: int | Operand) -> Label:
        label = self.symbol(which)
        if not isinstance(label, Label):
            raise self.error("the target of this branch is not a label in scope")
        return label

    def items(self, which: int | Operand, count: int | None = None) -> tuple[Operand, ...]:
        """The elements of a vector operand; a scalar is a vector of one."""
        operand = self.operand(which)
        vector = self.symbol(operand) or operand
        items = vector.items if isinstance(vector, Vector) else (operand,)
        if not items or count not in (None, len(items)):
            raise self.error(f"expected a vector of {count or 'some'} elements, not {len(items)}")
        return items

    def pair(self, which: int) -> tuple[Operand, Operand]:
        operand = self.operand(which)
        return (
            (operand.first, operand.second) if isinstance(operand, Pair) else (operand, Name("_"))
        )

    def hidden_register(self, name: str, type_: Scalar) -> Name:
        """State that PTX keeps for each thread without naming it, such as the carry flag."""
        scope = self.routine.function.scope
        if name not in scope.names:
            scope.declare_register(name, type_)
        return Name(name)

    def register(self, operand: Operand, type_: Scalar) -> Register:
        register = self.symbol(operand)
        if not isinstance(register, Register):
            name = f"`{operand.text}`" if isinstance(operand, Name) else "this operand"
            raise self.error(f"{name} is not a declared register")
        held = register.type
        if (held is PRED) != (type_ is PRED) or not (
            held.nbytes == type_.nbytes or type_.nbytes < held.nbytes < 16
        ):
            raise self.error(f"a .{held.name} register cannot be a .{type_.name} operand")
        return register

    def read(self, which: int | Operand, type_: Scalar) -> Reader:
        operand, dtype = self.operand(which), type_.dtype
        if isinstance(operand, Vector) and len(operand.items) == 1:
            return self.read(operand.items[0], type_)
        if isinstance(operand, Number):
            value = constant(operand, type_)
            return lambda g: value
        if not isinstance(operand, Name):
            raise self.error(f"`{self.opcode}` needs a register or a constant here")
        symbol = self.symbol(operand)
        if isinstance(symbol, Variable | Function):
            address, offset = self.kernel.address_of(symbol, self.routine), operand.offset
            return lambda g: (address(g) + offset).astype(dtype)
        if symbol is None and (query := special_registers.find(operand.text)):
            storage = type_.storage
            return lambda g: query(g).astype(storage, copy=False).view(dtype)
        if symbol is None and special_registers.is_unmodelled(operand.text):
            raise Unsupported(f"{operand.text} is not modelled")
        register = self.register(operand, type_)
        index = register.index
        self.uses |= 1 << index
        if operand.negated and type_ is not PRED:
            raise self.error("only a predicate can be negated here")
        if operand.negated:
            return lambda g: ~g[index]
        if operand.offset:
            plain = self.read(Name(operand.text), type_)
            addend = constant(Number(operand.offset), type_)
            return lambda g: plain(g) + addend
        if register.type.nbytes > type_.nbytes:
            narrow, self.widths[index] = type_.storage, type_.nbytes
            return lambda g: g[index].astype(narrow).view(dtype)
        return itemgetter(index) if dtype == type_.storage else lambda g: g[index].view(dtype)

    def write(self, which: int | Operand, type_: Scalar) -> Writer:
        """The writer takes values of the type's own dtype."""
        operand = self.operand(which)
        if isinstance(operand, Vector) and len(operand.items) == 1:
            return self.write(operand.items[0], type_)
        if operand == Name("_"):
            return lambda g, values: None
        register = self.register(operand, type_)
        index, storage = register.index, register.type.storage
        self.defines |= 1 << index

        def put(g: Group, values: Array) -> None:
            g[index] = values.view(storage)

        def extend(g: Group, values: Array) -> None:
            g[index] = values.view(narrow).astype(storage)

        narrow = type_.dtype if type_.kind == "signed" else type_.storage
        return put if register.type.nbytes == type_.nbytes else extend

    def read_table(self, which: int | Operand, type_: Scalar, count: int | None = None) -> Reader:
        """Reads a vector operand as one row for each lane."""
        readers = [self.read(item, type_) for item in self.items(which, count)]
        return lambda g: g.spread(columns([read(g) for read in readers]))

    def write_table(self, which: int | Operand, type_: Scalar, count: int) -> Writer:
        writers = [self.write(item, type_) for item in self.items(which, count)]

        def put(g: Group, table: Array) -> None:
            for write, values in zip(writers, np.ascontiguousarray(table.T), strict=True):
                write(g, values)

        return put

    def bracketed(self, which: int) -> Address:
        operand = self.operand(which)
        if not isinstance(operand, Address):
            raise self.error(f"operand {which + 1} of `{self.opcode}` must be an address")
        return operand

    def address(self, which: int, space: str) -> Reader:
        """Reads `[base + offset]` as signed 64-bit addresses in `space`."""
        base = self.bracketed(which).base
        symbol = self.symbol(base)
        if isinstance(symbol, Variable) and space == "generic":
            address, window = self.read(base, S64), self.kernel.window_of(symbol)
            return lambda g: address(g) + window
        if not isinstance(symbol, Register) or not isinstance(base, Name):
            return self.read(base, S64)
        if symbol.type.nbytes not in (4, 8):
            raise self.error(f"a .{symbol.type.name} register cannot hold an address")
        index, offset = symbol.index, base.offset
        self.uses |= 1 << index
        if symbol.type.nbytes == 4 or space.startswith("shared"):
            # The sum wraps at 32 bits, and compilers count on that.
            addend = np.uint32(offset % 2**32)
            return lambda g: (g[index].astype(np.uint32, copy=False) + addend).astype(np.int64)
        if offset:
            return lambda g: g[index].view(np.int64) + offset
        return lambda g: g[index].view(np.int64)

    # Steps

    def do(self, action: Run | Gate | Jump | Call | Return) -> None:
        self.actions.append(action)

    def evaluate(self, run: Run) -> None:
        """Adds a step that only computes registers from the same lane's registers."""
        self.is_pure = True
        self.do(run)

    def carry(self, *operands: int, rule: Rule | None = None) -> None:
        """Says that these operands are only moved, so that an undefined one is no fault yet.

        `rule` gives the marks of the result. With none, the step's action must pass them on.
        """
        data, others = 0, 0
        for at in range(len(self.operands)):
            found = sum(1 << each for each in set(self.registers(at)) if each is not None)
            if at in operands:
                data |= found
            elif at or isinstance(self.operands[at], Address):
                others |= found
        guard = self.site.statement.guard
        if guard and (register := self.register_index(guard)) is not None:
            others |= 1 << register
        self.carried, self.rule = data & ~others, rule

    def bypass(self, operand: int, decider: int, when: bool) -> None:
        """Says that an operand does not matter where the predicate `decider` is `when`."""
        register, predicate = self.register_index(operand), self.register_index(decider)
        others = (self.register_index(at) for at in range(1, len(self.operands)) if at != operand)
        if register is not None and predicate is not None and register not in others:
            read = self.read(decider, PRED)
            self.bypasses.append(Bypass(register, predicate, lambda g: read(g) == when))

    def compute(self, function: Callable[..., Any], result: Scalar, *sources: Scalar) -> None:
        """The common case: the first operand is a function of the others, lane by lane."""
        self.expect(1 + len(sources))
        readers = [self.read(index, type_) for index, type_ in enumerate(sources, 1)]
        write, dtype = self.write(0, result), result.dtype
        if result.kind == "float" and self.kernel.traps_instructions:
            write = self._trapping(write, result, readers, sources)
        if len(readers) == 2:
            a, b = readers
            self.evaluate(lambda g: write(g, function(a(g), b(g)).astype(dtype, copy=False)))
        else:
            self.evaluate(
                lambda g: write(
                    g, function(*[read(g) for read in readers]).astype(dtype, copy=False)
                )
            )
        if result.half:
            propagation.by_halves(self, result, *sources)

    def _trapping(
        self, write: Writer, result: Scalar, readers: list[Reader], sources: Sequence[Scalar]
    ) -> Writer:
        registers = self.registers(0)

        def checked(g: Group, values: Array) -> None:
            if g.batch.launch.traps:
                operands = list(map(non_finite.elements, (read(g) for read in readers), sources))
                if result.half and not sources[0].half:
                    # `cvt` puts its first source in the upper half.
                    operands = [columns([each[:, 0] for each in operands[::-1]])]
                made, defined = (
                    non_finite.elements(values, result),
                    non_finite.defined_lanes(g, registers),
                )
                non_finite.check_elements(g.batch, self.site.opcode, g.ids, made, operands, defined)
            write(g, values)

        return checked
