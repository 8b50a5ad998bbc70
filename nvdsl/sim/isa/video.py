"""The video instructions: integer arithmetic on parts of a word, one or several at a time."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Reader, Writer
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa.compare import ORDERED
from nvdsl.sim.ptx.scalars import B32, S32, Array
from nvdsl.sim.ptx.syntax import Name, Operand

Operation = Callable[[Array, Array], Any]

_OPERATIONS: dict[str, Operation] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
}
_SECONDARY: dict[str, Operation] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_WIDTHS = {"b": 8, "h": 16, "w": 32}


def _signed(ins: Instruction) -> bool:
    return ins.type("u32", "s32") is S32


def _selected(ins: Instruction, index: int, default: str) -> tuple[Operand, int, list[int]]:
    """Parts `%r1.h10` into the register, the width of a part, and the parts from the lowest up."""
    operand, selector = ins.operand(index), default
    if isinstance(operand, Name):
        found = re.fullmatch(r"(.+)\.([bh][0-7]+)", operand.text)
        operand, selector = (Name(found[1]), found[2]) if found else (Name(operand.text), default)
    return operand, _WIDTHS[selector[0]], [int(digit) for digit in selector[:0:-1]]


def _part(values: Array, bits: int, position: int, signed: bool) -> Array:
    field = (values >> bits * position & (1 << bits) - 1).astype(np.int64)
    return np.asarray(field - (field >> bits - 1 << bits) if signed else field)


def _clamp(values: Array, bits: int, signed: bool) -> Array:
    low = -(1 << bits - 1) * signed
    return np.clip(values, low, low + (1 << bits) - 1)


def _merge(word: Array, values: Array, bits: int, position: int) -> Array:
    mask = (1 << bits) - 1 << bits * position
    return np.asarray(word & ~mask | values << bits * position & mask)


def _source(ins: Instruction, index: int, signed: bool) -> Reader:
    operand, bits, (position, *_) = _selected(ins, index, "w0")
    read = ins.read(operand, B32)
    return lambda g: _part(read(g), bits, position, signed)


def _finish(ins: Instruction, write: Writer, result: Reader) -> None:
    ins.evaluate(lambda g: write(g, (result(g) & 0xFFFFFFFF).astype(np.uint32)))


def _operation(ins: Instruction, name: str) -> Operation:
    if name == "vset":
        compare = ORDERED[ins.choice(*ORDERED)]
        return lambda a, b: compare(a, b).astype(np.int64)
    if name in _OPERATIONS:
        return _OPERATIONS[name]
    clamps = ins.choice("clamp", "wrap") == "clamp"

    def shift(a: Array, b: Array) -> Any:
        b = np.minimum(b, 32) if clamps else b & 31
        # Python's integers, since the exact result can exceed 64 bits.
        return a.astype(object) << b.astype(object) if name == "vshl" else a >> b

    return shift


@instruction("vadd", "vsub", "vabsdiff", "vmin", "vmax", "vshl", "vshr", "vset")
def _scalar(ins: Instruction) -> None:
    signed = ins.opcode != "vset" and _signed(ins)
    a, b = _source(ins, 1, _signed(ins)), _source(ins, 2, _signed(ins))
    operation, saturates = _operation(ins, ins.opcode), ins.flag("sat")
    secondary = _SECONDARY.get(ins.option(*_SECONDARY))
    target, bits, (position, *_) = _selected(ins, 0, "w0")
    ins.expect(4 if secondary or bits < 32 else 3)
    c = _source(ins, 3, signed) if len(ins.operands) == 4 else None

    def result(g: Group) -> Array:
        values = operation(a(g), b(g))
        values = _clamp(values, bits, signed) if saturates else values
        if c:
            values = secondary(values, c(g)) if secondary else _merge(c(g), values, bits, position)
        return np.asarray(values)

    _finish(ins, ins.write(target, B32), result)


@instruction("vmad")
def _multiply_add(ins: Instruction) -> None:
    ins.expect(4)
    _, a_signed, b_signed = (_signed(ins) for _ in range(3))
    minus_a, minus_b, minus_c = (isinstance(x, Name) and x.negated for x in ins.operands[1:])
    signed = a_signed or b_signed or minus_a != minus_b or minus_c
    a, b, c = _source(ins, 1, a_signed), _source(ins, 2, b_signed), _source(ins, 3, signed)
    plus_one, saturates = ins.flag("po"), ins.flag("sat")
    scale = int(ins.option("shr7", "shr15", default="shr0")[3:])

    def result(g: Group) -> Array:
        product = a(g).astype(object) * b(g).astype(object)
        total = (product if minus_a == minus_b else -product) + (-c(g) if minus_c else c(g))
        total = total + plus_one >> scale
        return _clamp(total, 32, signed) if saturates else np.asarray(total)

    _finish(ins, ins.write(0, B32), result)


@instruction(*(name + count for name in (*_OPERATIONS, "vset") for count in "24"))
def _parallel(ins: Instruction) -> None:
    """Each source names parts of the pair of words `b:a`."""
    ins.expect(4)
    name, bits = ins.opcode[:-1], 32 // int(ins.opcode[-1])
    signed, a_signed, b_signed = name != "vset" and _signed(ins), _signed(ins), _signed(ins)
    operation, saturates, accumulates = _operation(ins, name), ins.flag("sat"), ins.flag("add")
    low, high = ("h10", "h32") if bits == 16 else ("b3210", "b7654")
    target, _, chosen = _selected(ins, 0, low)
    (a, _, a_parts), (b, _, b_parts) = _selected(ins, 1, low), _selected(ins, 2, high)
    if not max(chosen) < len(a_parts) == len(b_parts) == 32 // bits:
        raise ins.error(f"these selectors do not fit `{ins.opcode}`")
    read_a, read_b, read_c = (ins.read(each, B32) for each in (a, b, 3))

    def result(g: Group) -> Array:
        both, word = read_b(g).astype(np.uint64) << 32 | read_a(g), read_c(g).astype(np.int64)
        for at in chosen:
            values = operation(
                _part(both, bits, a_parts[at], a_signed), _part(both, bits, b_parts[at], b_signed)
            )
            values = _clamp(values, bits, signed) if saturates else values
            word = word + values if accumulates else _merge(word, values, bits, at)
        return word

    _finish(ins, ins.write(target, B32), result)
