"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.checks import propagation
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import rounding
from nvdsl.sim.isa.bits import LOGIC
from nvdsl.sim.ptx.scalars import PRED, Array, Scalar, join, split

Comparison = Callable[[Array, Array], Any]

ORDERED: dict[str, Comparison] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER = ORDERED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Comparison] = ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _comparison(ins: Instruction, type_: Scalar) -> Reader:
    """Gives a truth for each lane, or a row of two for a packed pair."""
    table = _FLOAT if type_.kind == "float" else _INTEGER
    compare, first, second = table[ins.choice(*table)], ins.read(1, type_), ins.read(2, type_)
    flushes, half = type_.kind == "float" and ins.flag("ftz"), type_.half

    def prepare(values: Array) -> Array:
        values = split(values, half.dtype) if half else values
        return rounding.flush(values) if flushes else values

    if half or flushes:
        return lambda g: compare(prepare(first(g)), prepare(second(g)))
    return lambda g: compare(first(g), second(g))


def _combination(ins: Instruction) -> Callable[[Group, Array], Array]:
    logic = LOGIC.get(ins.option(*LOGIC))
    ins.expect(4 if logic else 3)
    if logic is None:
        return lambda g, truth: truth
    other = ins.read(3, PRED)
    if logic is not np.bitwise_xor:
        for operand in (1, 2):
            ins.bypass(operand, 3, when=logic is np.bitwise_or)
    return lambda g, truth: logic(truth.T, other(g)).T


@instruction("setp")
def _set_predicate(ins: Instruction) -> None:
    type_ = ins.type()
    compare, combine = _comparison(ins, type_), _combination(ins)
    write, write_other = (ins.write(each, PRED) for each in ins.pair(0))

    def both(g: Group) -> None:
        truth = compare(g)
        first, second = truth.T if type_.half else (truth, ~truth)
        first, second = combine(g, first), combine(g, second)
        write(g, first)
        write_other(g, second)

    single = ins.pair(0)[0] is ins.operands[0] and not type_.half
    ins.evaluate((lambda g: write(g, combine(g, compare(g)))) if single else both)
    if type_.half and not ins.bypasses:
        propagation.by_masks(
            ins, lambda g, *x: propagation.undefined_halves(x, type_), type_, type_
        )


@instruction("set")
def _set(ins: Instruction) -> None:
    result, type_ = ins.type(), ins.type()
    compare, combine, write = _comparison(ins, type_), _combination(ins), ins.write(0, result)
    if result.kind == "float":
        true = np.ones(1, (result.half or result).dtype)
        true = true.view(f"u{true.itemsize}")
    else:
        true = ~np.zeros(1, np.uint16 if type_.half else result.storage)

    def run(g: Group) -> None:
        values = combine(g, compare(g)) * true
        write(g, join(values) if type_.half else values)

    ins.evaluate(run)
    if type_.half and not ins.bypasses:
        propagation.by_halves(ins, result, type_, type_)


def select(condition: Array, a: Array, b: Array) -> Array:
    if len(condition) == 1:
        return a if condition[0] else b
    # Several times faster than `np.where`, which branches.
    return np.asarray(b ^ (a ^ b) * condition)


@instruction("selp")
def _select(ins: Instruction) -> None:
    type_ = ins.type()
    ins.expect(4)
    write, storage = ins.write(0, type_), type_.storage
    a, b, condition = ins.read(1, type_), ins.read(2, type_), ins.read(3, PRED)
    ins.evaluate(lambda g: write(g, select(condition(g), a(g).view(storage), b(g).view(storage))))
    propagation.bitwise(ins, 1, 2)


@instruction("slct")
def _select_by_sign(ins: Instruction) -> None:
    prepare = rounding.flush if ins.flag("ftz") else np.asarray
    type_, selector = ins.type(), ins.type("s32", "f32")
    ins.compute(lambda a, b, c: np.where(prepare(c) >= 0, a, b), type_, type_, type_, selector)
    propagation.bitwise(ins, 1, 2)
