"""Conversions between types, and moves between registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.checks import propagation
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import convert_packed, rounding
from nvdsl.sim.isa.floating import canonical_nan, clamp_to_unit, rectify
from nvdsl.sim.isa.integer import saturate
from nvdsl.sim.ptx.scalars import (
    B32,
    BF16,
    F32,
    F64,
    S32,
    SCALARS,
    Array,
    Scalar,
    columns,
    join,
    split,
)
from nvdsl.sim.ptx.syntax import Name, Register

Conversion = Callable[[Array], Array]
_TO_INTEGER = {f"{mode}i": rounding.TO_INTEGER[mode] for mode in rounding.MODES}


@instruction("mov")
def _move(ins: Instruction) -> None:
    if width := ins.option("v2", "v4"):
        type_, count = ins.type(), int(width[1])
        ins.expect(2)
        source, target = ins.read_table(1, type_, count), ins.write_table(0, type_, count)
        ins.evaluate(lambda g: target(g, source(g)))
        return propagation.bitwise(ins, 1)
    type_ = ins.type()
    ins.expect(2)
    targets, sources = ins.items(0), ins.items(1)
    count = max(len(targets), len(sources))
    part = SCALARS.get(f"b{type_.bits // count}")
    if count == 1:
        write, read = ins.write(0, type_), ins.read(1, type_)
        ins.evaluate(lambda g: write(g, read(g)))
        ins.is_copy = isinstance(ins.symbol(1), Register) and targets[0] != Name("_")
    elif part is None or count == 3:
        raise ins.error(f"a .{type_.name} cannot be made of {count} parts")
    elif len(sources) > 1:
        write, readers = ins.write(0, type_), [ins.read(each, part) for each in sources]
        ins.evaluate(lambda g: write(g, join(columns([read(g) for read in readers]))))
    else:
        write, read, dtype = ins.write_table(0, part, count), ins.read(1, type_), part.dtype
        ins.evaluate(lambda g: write(g, split(read(g), dtype)))
    propagation.bitwise(ins, 1)


@instruction("cvt")
def _convert(ins: Instruction) -> None:
    if convert_packed.takes(ins):
        return convert_packed.convert(ins)
    target, source = ins.type(), ins.type()
    if "pred" in (target.kind, source.kind) or "bits" in (target.kind, source.kind):
        raise Unsupported("only numbers can be converted")
    to, of = target.half or target, source.half or source
    resizes = "float" not in (to.kind, of.kind) and "sat" not in ins.modifiers
    if source.kind != "float":
        convert = _from_integer(ins, to)
    else:
        convert = _between_floats(ins, to, of) if to.kind == "float" else _to_integer(ins, to, of)
    if bool(target.half) == bool(source.half):
        pairs = lambda a: join(convert(split(a, of.dtype)))  # noqa: E731
        ins.compute(pairs if target.half else convert, target, source)
    elif target.half:
        # The first source goes in the upper half.
        ins.compute(lambda a, b: join(convert(columns([b, a]))), target, source, source)
    else:
        raise Unsupported("a pair cannot be converted to one value")
    if resizes:
        propagation.bitwise(ins, 1)


def _from_integer(ins: Instruction, target: Scalar) -> Conversion:
    saturates = ins.flag("sat")
    if target.kind != "float":
        return (lambda a: saturate(a, target)) if saturates else np.asarray
    mode = ins.option(*rounding.MODES, default="rn")
    ins.ignore("ftz")
    finish = clamp_to_unit if saturates else np.asarray
    return lambda a: finish(rounding.from_integer(a, target, mode))


def _to_integer(ins: Instruction, target: Scalar, source: Scalar) -> Conversion:
    whole = _TO_INTEGER[ins.choice(*_TO_INTEGER)]
    flushes = ins.flag("ftz") and source is F32
    ins.ignore("sat")
    limits = np.iinfo(target.dtype)
    # PTX turns a NaN into 0, except that from f64 or to 64 bits it sets just the top bit.
    top_bit = np.array([1 << target.bits - 1], target.storage).view(target.dtype)
    for_nan = top_bit if source is F64 or target.bits == 64 else np.zeros(1, target.dtype)

    def convert(a: Array) -> Array:
        values = whole((rounding.flush(a) if flushes else a).astype(np.float64))
        result = np.maximum(values, limits.min).astype(target.dtype)
        if not (values < limits.max).all():
            result = np.where(values >= limits.max, target.dtype.type(limits.max), result)
            result = np.where(np.isnan(values), for_nan, result)
        return np.asarray(result)

    return convert


def _between_floats(ins: Instruction, target: Scalar, source: Scalar) -> Conversion:
    steps: list[Callable[[Array], Any]] = []
    flushes, finite = ins.flag("ftz"), ins.flag("satfinite")
    if flushes and source is F32:
        steps.append(rounding.flush)
    if whole := _TO_INTEGER.get(ins.option(*_TO_INTEGER)):
        steps.append(lambda a: whole(a.astype(np.float64)))
    mode = ins.option(*rounding.MODES, "rna", default="rn")
    if target is source or (target in (F32, F64) and target.nbytes > source.nbytes):
        steps.append(lambda a: a.astype(target.dtype))
    else:
        steps.append(lambda a: rounding.narrow(a, target, mode, finite))
    # ptxas makes a plain move or a shift of some, and f64 keeps the top of a payload.
    is_move = target is F32 and source in (F32, BF16) and not (whole or flushes)
    if not (is_move or target is F64 or (target is F32 and source is F64)):
        steps.append(canonical_nan)
    steps += [rounding.flush] * (flushes and target is F32)
    steps += [clamp_to_unit] * ins.flag("sat") + [rectify] * ins.flag("relu")

    def convert(values: Array) -> Array:
        for step in steps:
            values = step(values)
        return values

    def to_tf32(a: Array) -> Array:
        """`.rna` is an integer addition that skips NaNs. The low 13 bits are always clear."""
        result = np.where(np.isnan(a), a, convert(a)) if mode == "rna" else convert(a)
        return (result.view(np.uint32) & 0xFFFFE000).view(np.float32)

    return to_tf32 if target.name == "tf32" else convert


@instruction("cvt.pack")
def _pack(ins: Instruction) -> None:
    ins.choice("sat")
    name = ins.choice(*(f"{sign}{bits}" for sign in "us" for bits in (2, 4, 8, 16)))
    bits, low = int(name[1:]), -(1 << int(name[1:]) - 1) * (name[0] == "s")
    ins.type("s32")
    ins.ignore("b32")

    def pack(a: Array, b: Array, rest: Array | int = 0) -> Any:
        upper, lower = (np.clip(x, low, low + 2**bits - 1) & 2**bits - 1 for x in (a, b))
        return rest << 2 * bits | upper.astype(np.uint32) << bits | lower.astype(np.uint32)

    def undefined(g: Group, a: Array, b: Array, rest: Array | int = 0) -> Any:
        field = np.uint32(2**bits - 1)
        return rest << 2 * bits | (a != 0) * field << bits | (b != 0) * field

    sources = S32, S32, *[B32] * (bits < 16)
    ins.compute(pack, B32, *sources)
    propagation.by_masks(ins, undefined, *sources)
