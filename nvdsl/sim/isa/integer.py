"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nvdsl.sim.checks.propagation import by_masks, carried_up
from nvdsl.sim.engine.decoder import INTEGER, Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, S32, U32, Array, Scalar, integer, join, split

TYPES = ("u16", "u32", "u64", "s16", "s32", "s64")
_PAIRS = ("u16x2", "s16x2")
_LOW_WORD = np.uint64(0xFFFFFFFF)


def lanewise(function: Callable[..., Any], type_: Scalar) -> Callable[..., Any]:
    """Applies a function to each half if the type is a packed pair."""
    if (half := type_.half) is None:
        return function

    def by_halves(*values: Array) -> Array:
        halves = (split(each, half.dtype).ravel() for each in np.broadcast_arrays(*values))
        return join(function(*halves).astype(half.dtype, copy=False).reshape(-1, 2))

    return by_halves


def saturate(values: Array, type_: Scalar) -> Array:
    limits, own = np.iinfo(type_.dtype), np.iinfo(values.dtype)
    return np.clip(values, max(limits.min, own.min), min(limits.max, own.max))


def multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}{2 * a.itemsize}"
        return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    middle = (x >> 32) * (y & _LOW_WORD) + ((x & _LOW_WORD) * (y & _LOW_WORD) >> 32)
    other = (x & _LOW_WORD) * (y >> 32) + (middle & _LOW_WORD)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)
    return np.asarray(high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@instruction("add", "sub", "addc", "subc", kinds=INTEGER)
def _add(ins: Instruction) -> None:
    type_ = ins.type(*TYPES, *_PAIRS)
    function = np.add if ins.opcode.startswith("add") else np.subtract
    if ins.opcode.endswith("c") or "cc" in ins.modifiers:
        ins.expect(3)
        _with_carry(ins, type_, ins.read(1, type_), ins.read(2, type_), function)
    elif type_ is S32 and ins.flag("sat"):
        ins.compute(lambda a, b: saturate(function(a, b, dtype=np.int64), S32), S32, S32, S32)
    else:
        ins.compute(lanewise(function, type_), type_, type_, type_)
        if not type_.half:
            by_masks(ins, lambda g, a, b: carried_up(a | b), type_, type_)


def _with_carry(
    ins: Instruction,
    type_: Scalar,
    first: Callable[[Group], Array],
    second: Callable[[Group], Array],
    function: Callable[..., Array],
) -> None:
    """Subtraction adds the complement, so it sets the flag when there is no borrow.

    The PTX manual says otherwise, but nvcc's 128-bit division reads the flag with `addc`.
    """
    flag, subtracts = ins.hidden_register("carry flag", PRED), function is np.subtract
    default = np.array([subtracts])
    carry_in = ins.read(flag, PRED) if ins.opcode.endswith("c") else lambda g: default
    carry_out = ins.write(flag, PRED) if ins.flag("cc") else lambda g, values: None
    write = ins.write(0, type_)

    def run(g: Group) -> None:
        a, b = first(g).view(type_.storage), second(g).view(type_.storage)
        first_sum = a + (~b if subtracts else b)
        total = first_sum + carry_in(g)
        write(g, total)
        carry_out(g, (first_sum < a) | (total < first_sum))

    ins.evaluate(run)


def _product(ins: Instruction) -> tuple[Callable[[Array, Array], Array], Scalar, Scalar]:
    """The function, its result's type and its operands' type."""
    type_ = ins.type(*TYPES)
    part = ins.choice("lo", "hi", "wide")
    if ins.opcode.endswith("24"):
        shift = 16 * (part == "hi")

        def product(a: Array, b: Array) -> Array:
            full = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
            return np.asarray(full >> shift).astype(type_.dtype)

        return product, type_, type_
    if part != "wide":
        return np.multiply if part == "lo" else multiply_high, type_, type_
    if type_.bits == 64:
        raise Unsupported("there is no 128-bit product")
    wide = integer(2 * type_.bits, type_.kind == "signed")
    return lambda a, b: a.astype(wide.dtype) * b.astype(wide.dtype), wide, type_


def _follow_product(ins: Instruction, result: Scalar, *sources: Scalar) -> None:
    """A factor's low zeros keep the other's undefined bits out of the product's low bits."""
    readers = [ins.read(index, sources[0]) for index in (1, 2)]

    def undefined(g: Group, a: Array, b: Array, addend: Array | int = 0) -> Array:
        x, y = (read(g).view(a.dtype).astype(result.storage) for read in readers)
        return carried_up(a * (y | b) | b * (x | a) | addend)

    by_masks(ins, undefined, *sources)


@instruction("mul", "mul24", kinds=INTEGER)
def _multiply(ins: Instruction) -> None:
    keeps_low_bits = ins.opcode == "mul" and "hi" not in ins.modifiers
    product, result, type_ = _product(ins)
    ins.compute(product, result, type_, type_)
    if keeps_low_bits:
        _follow_product(ins, result, type_, type_)


@instruction("mad", "mad24", "madc", kinds=INTEGER)
def _multiply_add(ins: Instruction) -> None:
    product, result, type_ = _product(ins)
    if ins.opcode == "madc" or "cc" in ins.modifiers:
        ins.expect(4)
        a, b = ins.read(1, type_), ins.read(2, type_)
        _with_carry(ins, result, lambda g: product(a(g), b(g)), ins.read(3, result), np.add)
    elif result is S32 and ins.flag("sat"):
        ins.compute(
            lambda a, b, c: saturate(product(a, b).astype(np.int64) + c, S32), S32, S32, S32, S32
        )
    else:
        ins.compute(lambda a, b, c: product(a, b) + c, result, type_, type_, result)
        if product is np.multiply:
            _follow_product(ins, result, type_, type_, result)


@instruction("div", "rem", kinds=INTEGER)
def _divide(ins: Instruction) -> None:
    type_ = ins.type(*TYPES)
    ins.expect(3)
    write, first, second = ins.write(0, type_), ins.read(1, type_), ins.read(2, type_)
    wants_remainder, target = ins.opcode == "rem", ins.register_index(0)

    def run(g: Group) -> None:
        a, b = first(g), second(g)
        if not b.all():
            remedy = "Guard the division: a GPU gives an arbitrary value."
            origin = partial(
                g.batch.error, "illegal", "integer division by zero", remedy, site=ins.site
            )
            g.batch.undefined.mark(g, target, b == 0, origin)
        quotient = a // b
        if type_.kind == "signed" and (a ^ b).min() < 0:
            quotient += (a ^ b < 0) & (quotient * b != a)
        write(g, a - quotient * b if wants_remainder else quotient)

    ins.evaluate(run)


@instruction("abs", "neg", kinds=INTEGER)
def _sign(ins: Instruction) -> None:
    type_ = ins.type("s16", "s32", "s64")
    ins.compute(np.abs if ins.opcode == "abs" else np.negative, type_, type_)
    if ins.opcode == "neg":
        by_masks(ins, lambda g, a: carried_up(a), type_)


@instruction("min", "max", kinds=INTEGER)
def _extreme(ins: Instruction) -> None:
    type_ = ins.type(*TYPES, *_PAIRS)
    pick = np.minimum if ins.opcode == "min" else np.maximum
    function = (lambda a, b: np.maximum(pick(a, b), 0)) if ins.flag("relu") else pick
    ins.compute(lanewise(function, type_), type_, type_, type_)


@instruction("sad")
def _sum_of_difference(ins: Instruction) -> None:
    type_ = ins.type(*TYPES)
    ins.compute(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, *[type_] * 4)


@instruction("dp4a", "dp2a")
def _dot_product(ins: Instruction) -> None:
    count = int(ins.opcode[2])
    start = 2 * (ins.choice("lo", "hi") == "hi") if count == 2 else 0
    first = integer(32 // count, ins.type("u32", "s32") is S32).dtype
    second = integer(8, ins.type("u32", "s32") is S32).dtype

    def dot(a: Array, b: Array, c: Array) -> Any:
        terms = split(a, first).astype(np.int64) * split(b, second)[:, start : start + count]
        return terms.sum(axis=1) + c

    ins.compute(dot, U32, U32, U32, U32)
