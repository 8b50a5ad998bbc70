"""`**`, exact wherever the power can be represented. libdevice's `pow(3.0, 1.0)` is under 3."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from nvdsl.ir.builder import repeat
from nvdsl.ir.trace import current
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import apply, require, where
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.values import raw, wrap

#: A number as a tuple of values.
Parts = tuple[Any, ...]
Multiply = Callable[[Parts, Parts], Parts]

# Past these exponents, 2**n and 0.5**n are out of range, and the error terms would add up.
_LARGEST_EXPONENT = {32: 150, 64: 1075}


def integer_power(base: Any, exponent: Any, known: int | None) -> Any:
    def multiply(a: Parts, b: Parts) -> Parts:
        return (a[0] * b[0],)

    def scalar(x: Any, n: Any) -> Any:
        return _by_squaring((_like(x, 1),), (x,), n, multiply)[0]

    if known is not None:
        return scalar(base, known)
    if base.dtype.is_signed:
        require(exponent >= 0, "an integer has a negative power; write a float, as in 2.0**n")
    return values.map_elements(scalar, base, exponent)


def float_power(base: Any, exponent: Any, known: float | None) -> Any:
    largest = _LARGEST_EXPONENT[base.dtype.bits]
    if current().target is None:
        return apply("math.powf", base, exponent)
    if known == 0.5:
        return _square_root(base)
    if known is not None and abs(known) <= largest and known == int(known):
        return _whole_power(base, int(known))
    general = apply("math.powf", base, exponent)
    if known is not None:
        degree = round(1 / known) if 1 / 16 <= known < 0.5 else 0
        return _root(base, general, degree) if degree and 1 / degree == known else general
    is_whole = (apply("math.floor", exponent) == exponent) & (abs(exponent) <= largest)
    whole = convert(where(is_whole, exponent, 0), types.i32)
    exact = values.map_elements(_whole_power, base, whole)
    return where(is_whole, exact, where(exponent == 0.5, _square_root(base), general))


def _square_root(x: Any) -> Any:
    """Unlike `sqrt`, `pow` is positive at -0 and at minus infinity."""
    return where((x == 0) | (x == -math.inf), abs(x), apply("math.sqrt", x))


def _root(base: Any, estimate: Any, degree: int) -> Any:
    """`27 ** (1 / 3)` is 3, but `1000 ** (1 / 3)` is under 10, since the third is rounded."""
    whole, exponent = apply("math.roundeven", estimate), base.dtype._numpy.type(1 / degree)
    excess = float(Fraction(float(exponent)) - Fraction(1, degree))
    is_whole = (whole > 0) & (whole < math.inf) & (_whole_power(whole, degree) == base)
    return where(is_whole, whole + whole * (excess * apply("math.log", base)), estimate)


def _whole_power(base: Any, exponent: Any) -> Any:
    """Each product keeps its rounding error beside it, so that the result is rounded once."""
    one, zero, inverse = _like(base, 1), _like(base, 0), 1 / base
    error = apply("math.fma", -inverse, base, one) * inverse
    factor = where(exponent < 0, inverse, base), where(exponent < 0, error, zero)
    high, low = _by_squaring((one, zero), factor, abs(exponent), _multiply_with_error)
    return where((high != 0) & (abs(low) < math.inf), high + low, high)


def _multiply_with_error(a: Parts, b: Parts) -> Parts:
    # With no flag on it, this product is never fused with a later sum.
    high = apply("arith.mulf", a[0], b[0])
    return high, apply("math.fma", a[0], b[0], -high) + (a[0] * b[1] + a[1] * b[0])


def _like(value: Any, number: int) -> Any:
    return values.broadcast(values.constant(number, value.dtype), value._layout)


def _by_squaring(result: Parts, factor: Parts, exponent: Any, multiply: Multiply) -> Parts:
    if isinstance(exponent, int):
        for bit in range(exponent.bit_length()):
            result = multiply(result, factor) if exponent >> bit & 1 else result
            factor = multiply(factor, factor)
        return result
    # A loop, since 64 squarings in a row would take LLVM minutes to reassociate.
    start, size = (*result, *factor, exponent), len(result)

    def square(*mlir: Any) -> tuple[Any, list[Any]]:
        *parts, rest = (wrap(m, value.dtype) for m, value in zip(mlir, start, strict=True))
        old, power = tuple(parts[:size]), tuple(parts[size:])
        new = (where(rest & 1, *pair) for pair in zip(multiply(old, power), old, strict=True))
        return raw(rest > 1), list(map(raw, (*new, *multiply(power, power), rest >> 1)))

    final = repeat(list(map(raw, start)), square)
    return tuple(wrap(mlir, result[0].dtype) for mlir in final[:size])
