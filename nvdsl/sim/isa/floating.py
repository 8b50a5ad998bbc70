"""Floating-point arithmetic. Where PTX allows an approximation, the result is the rounded one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from nvdsl.sim.engine.decoder import FLOAT, Instruction, instruction
from nvdsl.sim.isa import rounding
from nvdsl.sim.isa.integer import lanewise
from nvdsl.sim.ptx.scalars import F32, F64, PRED, SCALARS, Array, Scalar

TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
_NEW_F64_NAN = 0xFFF8 << 48
_F64_QUIET = 1 << 51

#: Each with its number of operands, and the operations that a profile counts for it.
_ROUNDED: dict[str, tuple[Callable[..., Any], int, int]] = {
    "add": (rounding.add, 2, 1),
    "sub": (lambda a, b, *how: a - b if how[1] == "rn" else rounding.add(a, -b, *how), 2, 1),
    "mul": (rounding.multiply, 2, 1),
    "fma": (rounding.fma, 3, 2),
    "mad": (rounding.fma, 3, 2),
    "div": (rounding.divide, 2, 1),
    "rcp": (lambda a, *how: rounding.divide(np.ones(1, a.dtype), a, *how), 1, 1),
    "sqrt": (rounding.sqrt, 1, 1),
}
_APPROXIMATE: dict[str, Callable[[Array], Any]] = {
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}
_TESTS: dict[str, Callable[[Array], Any]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    # PTX counts zeros as normal.
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),
    "subnormal": lambda a: _is_subnormal(a),
}


def _is_subnormal(a: Array) -> Any:
    return (a != 0) & (np.abs(a) < rounding.limits(a.dtype).smallest_normal)


def has_nan(values: Array) -> bool:
    if values.itemsize < 4:
        return bool(np.isnan(values).any())
    # Only a NaN makes a sum of squares a NaN, and this is the quickest pass that NumPy has.
    flat = values.ravel("K")
    return math.isnan(flat.dot(flat))


def canonical_nan(values: Array) -> Array:
    """Gives every NaN the one bit pattern that the hardware produces."""
    if not has_nan(values):
        return values
    nans = np.isnan(values)
    unit = f"u{values.itemsize}"
    return (
        np.where(nans, np.iinfo(unit).max >> 1, values.view(unit)).astype(unit).view(values.dtype)
    )


def with_gpu_nans(function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes arithmetic give a GPU's NaNs rather than the host's.

    Only f64 has payloads (PTX 9.7.3): it passes on an operand's NaN, quieted.
    """

    def compute(*values: Array) -> Array:
        result = function(*values)
        if result.itemsize < 8:
            return canonical_nan(result)
        if not has_nan(result):
            return result
        bits = np.array([_NEW_F64_NAN], np.uint64)
        for each in reversed(values):
            bits = np.where(np.isnan(each), each.view(np.uint64) | _F64_QUIET, bits)
        return np.where(np.isnan(result), bits, result.view(np.uint64)).view(np.float64)

    return compute


def clamp_to_unit(values: Array) -> Array:
    return np.where(values > 0, np.minimum(values, 1), 0).astype(values.dtype)


def rectify(values: Array) -> Array:
    return canonical_nan(np.where(values <= 0, 0, values).astype(values.dtype))


def _finish(
    ins: Instruction,
    function: Callable[..., Any],
    type_: Scalar,
    operands: int,
    own_nans: bool = False,
) -> None:
    """Applies the modifiers that all arithmetic shares."""
    function = function if own_nans else with_gpu_nans(function)
    flushes = ins.flag("ftz")
    after = [rounding.flush] * flushes
    after += [clamp_to_unit] * ins.flag("sat") + [rectify] * ins.flag("relu")

    def modified(*values: Array) -> Array:
        result = function(*(map(rounding.flush, values) if flushes else values))
        return reduce(lambda value, step: step(value), after, result)

    ins.compute(lanewise(modified if after else function, type_), type_, *[type_] * operands)


@instruction(*_ROUNDED, kinds=FLOAT)
def _rounded(ins: Instruction) -> None:
    type_ = ins.type(*TYPES, "f32x2")
    element, (function, operands, flops) = type_.half or type_, _ROUNDED[ins.opcode]
    loose = ("approx", "full") if ins.opcode in ("div", "rcp", "sqrt") else ()
    mode = ins.option(*rounding.MODES, *loose, default="rn")
    ins.site.flops = flops * type_.nbytes // element.nbytes
    if mode == "approx" and type_ is F64:
        _finish(ins, _on_high_word(np.reciprocal), type_, 1, own_nans=True)
    elif mode == "approx" and ins.opcode == "div":
        # The hardware multiplies by a reciprocal, which underflows for the largest divisors.
        _finish(ins, lambda a, b: a / np.where(np.abs(b) > 2.0**126, b * np.inf, b), type_, 2)
    elif type_ is F32 and (narrow := ins.option("f16", "bf16")):
        # Mixed precision: all but the last operand are widened first.
        exact, clamps = with_gpu_nans(lambda *values: function(*values, F32, mode)), ins.flag("sat")

        def mixed(*values: Array) -> Array:
            result = exact(*(each.astype(np.float32) for each in values))
            return clamp_to_unit(result) if clamps else result

        ins.compute(mixed, F32, *[SCALARS[narrow]] * (operands - 1), F32)
    else:
        mode = mode if mode in rounding.MODES else "rn"
        _finish(ins, lambda *values: function(*values, element, mode), type_, operands)


def _on_high_word(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The rough f64 approximations read and write only the upper 32 bits."""
    high = np.uint64(0xFFFFFFFF << 32)

    def truncate(values: Array) -> Array:
        return (canonical_nan(values).view(np.uint64) & high).view(np.float64)

    return lambda a: truncate(function(truncate(a)))


@instruction(*_APPROXIMATE)
def _approximate(ins: Instruction) -> None:
    ins.choice("approx")
    type_, function = ins.type(*TYPES), _APPROXIMATE[ins.opcode]
    element = type_.half or type_
    ins.site.flops = type_.nbytes // element.nbytes
    if type_ is F64 and "ftz" in ins.modifiers:
        _finish(ins, _on_high_word(function), type_, 1, own_nans=True)
    else:
        wide = np.float32 if element.nbytes < 4 or ins.opcode == "ex2" else np.float64
        _finish(ins, lambda a: function(a.astype(wide)).astype(element.dtype), type_, 1)


@instruction("abs", "neg", kinds=FLOAT)
def _sign(ins: Instruction) -> None:
    """ptxas makes these additions, so they do more to a NaN than change its sign."""
    type_, function = ins.type(*TYPES), np.abs if ins.opcode == "abs" else np.negative
    if type_ is F64:
        ins.compute(lambda a: np.where(np.isnan(a), a, function(a)), F64, F64)
    else:
        _finish(ins, function, type_, 1)


@instruction("copysign")
def _copy_sign(ins: Instruction) -> None:
    type_ = ins.type("f32", "f64")
    ins.compute(lambda a, b: np.copysign(b, a), type_, type_, type_)


def extreme(a: Array, b: Array, largest: bool, keeps_nan: bool = False) -> Array:
    """The minimum or maximum, in which -0 is less than +0 and a number beats a NaN."""
    picks = (np.minimum, np.maximum) if keeps_nan else (np.fmin, np.fmax)
    result: Array = picks[largest](a, b)
    if not (np.abs(result) > 0).all():
        unit = f"u{a.itemsize}"
        x, y = a.view(unit), b.view(unit)
        result = np.where(a == b, (x & y if largest else x | y).view(a.dtype), result)
        if not keeps_nan:
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        result = canonical_nan(result)
    return result


@instruction("min", "max", kinds=FLOAT)
def _extreme(ins: Instruction) -> None:
    type_, largest, keeps_nan = ins.type(*TYPES), ins.opcode == "max", ins.flag("NaN")
    by_magnitude, mixes_signs = ins.flag("abs"), ins.flag("xorsign")
    ins.site.flops = 2 if type_.half else 1

    def pick(*values: Array) -> Array:
        compared = map(np.abs, values) if by_magnitude else values
        result = reduce(lambda a, b: extreme(a, b, largest, keeps_nan), compared)
        if mixes_signs:
            negative = (np.signbit(values[0]) ^ np.signbit(values[1])) & ~np.isnan(result)
            return np.where(negative, -result, result)
        return result

    _finish(ins, pick, type_, 3 if type_ is F32 and len(ins.operands) == 4 else 2)


@instruction("testp")
def _test(ins: Instruction) -> None:
    ins.compute(_TESTS[ins.choice(*_TESTS)], PRED, ins.type("f32", "f64"))
