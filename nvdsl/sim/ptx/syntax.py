"""What the parser makes of PTX text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nvdsl.errors import CompileError, Place
from nvdsl.sim.ptx.scalars import Scalar

PTX_FILE = "<ptx>"


class Name(NamedTuple):
    text: str
    #: `!p`, or the `-a` of a `vmad`.
    negated: bool = False
    offset: int = 0


class Number(NamedTuple):
    value: int | float
    #: 4 or 8 for a float written in hexadecimal, whose `value` is then its bits.
    float_bytes: int = 0


class Vector(NamedTuple):
    """`{a, b}`, or the `(a, b)` of a call."""

    items: tuple[Operand, ...]


class Pair(NamedTuple):
    """`a|b`."""

    first: Operand
    second: Operand


class Address(NamedTuple):
    base: Name | Number
    #: What follows the base in `[map, {x, y}]`.
    rest: tuple[Operand, ...] = ()


class Pointer(NamedTuple):
    """An address in an initialiser, or the byte of it that `mask` selects."""

    name: Name
    generic: bool = False
    mask: int = 0


Operand = Name | Number | Vector | Pair | Address


class Location(NamedTuple):
    """A `.loc` directive."""

    file: int
    line: int
    inlined_at: Location | None = None
    #: The compiler made this code from several lines; `line` is only the one before it.
    merged: bool = False


@dataclass(frozen=True, eq=False)
class Register:
    index: int
    type: Scalar


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: Scalar
    nbytes: int
    align: int
    line: int
    extern: bool = False
    initial: list[Number | Pointer] = field(default_factory=list)

    @property
    def label(self) -> str:
        """For reports: the name, less a `$` suffix that only keeps it apart from other names."""
        return self.name.partition("$")[0] or self.name


@dataclass(frozen=True, eq=False)
class Label:
    #: The index of the statement that follows it.
    position: int
    #: The labels of a `.branchtargets` list.
    targets: tuple[str, ...] = ()


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    #: The type of every register of the function, by index.
    registers: list[Scalar]
    names: dict[str, Symbol] = field(default_factory=dict)
    #: `.reg .b32 %r<9>` by its prefix.
    families: dict[str, tuple[Scalar, int]] = field(default_factory=dict)

    def declare_register(self, name: str, type_: Scalar) -> Register:
        self.names[name] = register = Register(len(self.registers), type_)
        self.registers.append(type_)
        return register

    def find(self, name: str) -> Symbol | None:
        scope: Scope | None = self
        while scope:
            if name in scope.names:
                return scope.names[name]
            for cut in range(len(name.rstrip("0123456789")), len(name)):
                type_, count = scope.families.get(name[:cut], (None, 0))
                if type_ and len(name) - cut < 10 and int(name[cut:]) < count:
                    return scope.declare_register(name, type_)
            scope = scope.parent
        return None


class Statement(NamedTuple):
    #: The opcode and its modifiers.
    words: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    line: int
    location: Location | None
    #: For a load that the compiler widened, a bit for each byte that the program reads; else 0.
    used_bytes: int = 0


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    line: int
    scope: Scope
    parameters: list[Variable | Register] = field(default_factory=list)
    results: list[Variable | Register] = field(default_factory=list)
    #: Such as `.maxntid 128, 1, 1`, without the dot.
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: None for a declaration.
    body: list[Statement] | None = None
    variables: list[Variable] = field(default_factory=list)
    #: Statements that the simulator adds before the body.
    prologue: list[Statement] = field(default_factory=list)


#: A `Vector` here is a vector register, and lists its elements.
Symbol = Register | Variable | Label | Function | Vector


@dataclass(eq=False)
class Module:
    lines: list[str]
    scope: Scope = field(default_factory=lambda: Scope(None, []))
    files: dict[int, str] = field(default_factory=dict)
    #: The words of its `.target` directive.
    target: list[str] = field(default_factory=list)

    def place(self, line: int) -> Place:
        text = self.lines[line - 1] if 0 < line <= len(self.lines) else ""
        return Place(PTX_FILE, line, text.strip()[:200])

    def error(self, line: int, cause: str) -> CompileError:
        return CompileError(cause, "Correct the PTX; ptxas may say more.", self.place(line))
