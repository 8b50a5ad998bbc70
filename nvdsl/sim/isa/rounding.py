"""Correctly rounded results in each of IEEE 754's modes, from NumPy's round-to-nearest.

A narrow result is first computed in f64 and rounded to odd, which keeps just enough of the exact
value that a second rounding is still right.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.sim.ptx.scalars import F32, F64, Array, Scalar

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_LARGEST = float(np.finfo(np.float64).max)


@cache
def limits(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for the narrow types too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _format(type_: Scalar) -> tuple[int, int, float]:
    """Bits of fraction, the least normal exponent, and the largest finite value."""
    if type_.name == "tf32":
        return 10, -126, (2 - 2.0**-10) * 2.0**127
    info = limits(type_.dtype)
    return info.nmant, info.minexp, float(info.max)


def narrow(values: Array, type_: Scalar, mode: str, saturates: bool = False) -> Array:
    """Rounds floats, each exact or rounded to odd, to a narrower type."""
    direct = type_.name in ("f16", "f32") or (type_.name == "bf16" and values.itemsize <= 4)
    if mode == "rn" and direct and not saturates:
        return values.astype(type_.dtype)
    fraction, least, largest = _format(type_)
    values = values.astype(np.float64)
    exponent = np.maximum(np.frexp(values)[1] - 1, least) - fraction
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -exponent)), exponent)
    inward = {"rz": True, "rm": values > 0, "rp": values < 0}.get(mode, False)
    limit = np.where(saturates | (inward & np.isfinite(values)), largest, np.inf)
    rounded = np.where(np.abs(rounded) > largest, np.copysign(limit, values), rounded)
    return rounded.astype(np.float32).astype(type_.dtype)


def flush(values: Array) -> Array:
    """Subnormals become zeros of the same sign."""
    tiny = np.abs(values) < limits(values.dtype).smallest_normal
    return np.where(tiny, values * values.dtype.type(0), values) if tiny.any() else values


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def to_odd(nearest: Array, error: Array) -> Array:
    """Given f64 values and what they fall short by, the odd neighbour wherever that is not 0."""
    bits = nearest.view(np.int64)
    moves = (error != 0) & np.isfinite(error) & (bits & 1 == 0)
    outward = (error > 0) == (bits >= 0)
    return np.asarray(bits + moves * np.where(outward, 1, -1)).view(np.float64)


def add_narrow(a: Array, b: Array, type_: Scalar, mode: str) -> Array:
    """Rounds the exact sum of two f64 arrays."""
    total = to_odd(*_sum_and_error(a, b))
    if mode == "rm":
        total = np.where(total == 0, -(-a - b), total)
    return narrow(total, type_, mode)


def fma(a: Array, b: Array, c: Array, type_: Scalar, mode: str) -> Array:
    if type_ is F64:
        return _fma_f64(a, b, c) if mode == "rn" else _exactly(_exact_fma, mode, a, b, c)
    product = a.astype(np.float64) * b.astype(np.float64)
    if type_ is not F32 or mode != "rn":
        return add_narrow(product, c.astype(np.float64), type_, mode)
    total = product + c
    result: Array = total.astype(np.float32)
    # Rounding twice goes wrong only if the first lands on a tie of the second, or is subnormal.
    ties = total.view(np.uint64).astype(np.uint32) << 3 == 1 << 31
    if len(at := np.flatnonzero(ties | (result.view(np.uint32) * 2 - 1 <= 1 << 24))):
        # An operand may be one value for all lanes.
        product, c = product.take(at, mode="clip"), c.take(at, mode="clip")
        result[at] = add_narrow(product, c.astype(np.float64), type_, mode)
    return result


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _fma_f64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's method, which holds while nothing overflows or underflows."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    tail = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    head, rest = _sum_and_error(c, product)
    result = head + to_odd(*_sum_and_error(rest, tail))
    trivial = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = np.where(trivial, product + c, result)
    small = np.minimum(np.abs(product), np.minimum(np.abs(a), np.abs(b))) < 2.0**-900
    if (hard := ~trivial & (small | ~np.isfinite(result))).any():
        result[hard] = _exactly(_exact_fma, "rn", a[hard], b[hard], c[hard])
    return np.asarray(result)


def _exactly(function: Callable[..., float], mode: str, *arrays: Array) -> Array:
    lists = (each.tolist() for each in np.broadcast_arrays(*arrays))
    return np.array([function(*values, mode) for values in zip(*lists, strict=True)], np.float64)


def _round_fraction(exact: Fraction, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    mode = ("rm" if exact > 0 else "rp") if mode == "rz" else mode
    if (mode == "rm" and nearest > exact) or (mode == "rp" and nearest < exact):
        return math.nextafter(nearest, -math.inf if mode == "rm" else math.inf)
    return nearest


def _exact_fma(a: float, b: float, c: float, mode: str) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if exact := Fraction(a) * Fraction(b) + Fraction(c):
        return _round_fraction(exact, mode)
    return -(-a * b - c) if mode == "rm" else a * b + c


def _exact_divide(a: float, b: float, mode: str) -> float:
    if a and b and math.isfinite(a) and math.isfinite(b):
        return _round_fraction(Fraction(a) / Fraction(b), mode)
    return float(np.float64(a) / b)


def _exact_sqrt(a: float, mode: str) -> float:
    root = float(np.sqrt(a))
    if not 0 < a < math.inf or Fraction(root) ** 2 == a:
        return root
    above = Fraction(root) ** 2 > a
    return root if above == (mode == "rp") else math.nextafter(root, 0 if above else math.inf)


def add(a: Array, b: Array, type_: Scalar, mode: str) -> Any:
    return a + b if mode == "rn" else fma(a, np.ones(1, type_.dtype), b, type_, mode)


def multiply(a: Array, b: Array, type_: Scalar, mode: str) -> Any:
    zero = np.array([0.0 if mode == "rm" else -0.0], type_.dtype)
    return a * b if mode == "rn" else fma(a, b, zero, type_, mode)


def divide(a: Array, b: Array, type_: Scalar, mode: str) -> Any:
    if mode == "rn":
        return a / b
    if type_ is F64:
        return _exactly(_exact_divide, mode, a, b)
    # An f64 quotient or root of f32 values is an f32 value only if it is exact.
    return narrow(a.astype(np.float64) / b, type_, mode)


def sqrt(a: Array, type_: Scalar, mode: str) -> Any:
    if mode == "rn":
        return np.sqrt(a)
    if type_ is F64:
        return _exactly(_exact_sqrt, mode, a)
    return narrow(np.sqrt(a.astype(np.float64)), type_, mode)


def from_integer(values: Array, type_: Scalar, mode: str) -> Array:
    if values.itemsize < 8:
        exact = values.astype(np.float64)
        return exact if type_ is F64 else narrow(exact, type_, mode)
    high, low = (
        (values >> 32).astype(np.float64) * 2.0**32,
        (values & 0xFFFFFFFF).astype(np.float64),
    )
    nearest, error = _sum_and_error(high, low)
    if type_ is not F64:
        return narrow(to_odd(nearest, error), type_, mode)
    down = (error < 0) & ((mode == "rm") | (mode == "rz") & (nearest > 0))
    up = (error > 0) & ((mode == "rp") | (mode == "rz") & (nearest < 0))
    return np.where(down | up, np.nextafter(nearest, np.where(up, _LARGEST, -_LARGEST)), nearest)
