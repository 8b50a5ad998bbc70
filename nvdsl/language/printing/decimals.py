"""A float's decimal digits, exactly, in integer arithmetic.

As in Ryu (Adams, 2018), the float and the two ends of the interval that rounds to it are scaled by
a power of ten from a table, and then lose a digit at a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.ir.builder import memref, repeat
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import logical_not, maximum, where
from nvdsl.language.core.bits import leading_zeros, multiply_high
from nvdsl.language.core.constant_data import constant_data
from nvdsl.language.core.conversion import bitcast, convert, raw_index
from nvdsl.language.core.types import i64, u64
from nvdsl.language.core.values import constant, raw, wrap

MAX_DIGITS = 17
#: Of a power of ten. A product's error is then below 2**-128, and no product that is not whole
#: comes anywhere near that close to a whole number.
_POWER_BITS = 192


def iterate(start: Sequence[Any], goes_on: Callable[..., Any], step: Callable[..., Any]) -> Any:
    """`while goes_on(*state): state = step(*state)`. Both run once more than that."""

    def body(*mlir: Any) -> tuple[Any, list[Any]]:
        state = [wrap(each, first.dtype) for each, first in zip(mlir, start, strict=True)]
        again = goes_on(*state)
        pairs = zip(step(*state), state, strict=True)
        return raw(again), [raw(where(again, convert(new, old.dtype), old)) for new, old in pairs]

    results = repeat(list(map(raw, start)), body)
    return [wrap(mlir, first.dtype) for mlir, first in zip(results, start, strict=True)]


def _decimal_exponent(q: Any) -> Any:
    """The k for which `2**q / 10**k` is from 100 to 1000."""
    return (q * round(math.log10(2) * 2**40) >> 40) - 2


def _binary_exponent(k: Any) -> Any:
    """The e for which `10**-k / 2**e` is from 1/2 to 1."""
    return (-k * round(math.log2(10) * 2**40) >> 40) + 1


@functools.cache
def _powers(least: int, most: int) -> NDArray[np.uint64]:
    scaled = (
        Fraction(10) ** -k * Fraction(2) ** (_POWER_BITS - _binary_exponent(k))
        for k in range(least, most + 1)
    )
    words = [[math.ceil(power) >> at & 2**64 - 1 for at in (0, 64, 128)] for power in scaled]
    return np.array(words, np.uint64)


def _scaled(number: Any, power: Sequence[Any]) -> tuple[Any, Any]:
    """The whole part of `number * power / 2**192`, and whether a fraction is left."""
    words, carry = [], constant(0, u64)
    for word in power:
        words.append(number * word + carry)
        carry = multiply_high(number, word) + convert(words[-1] < carry, u64)
    return carry, words[1] | words[2] != 0


def decimal(value: Any, precision: int | None) -> Any:
    """The size of a finite float that is not 0, as `digits * 10**exponent`.

    It is an f64 rounded to `precision` digits, or else has the fewest that round back to it.
    """
    limits = types.limits(value.dtype)
    bits = convert(bitcast(value, types.UNSIGNED[value.dtype.bits]), u64)
    biased = convert(bits >> limits.nmant & (1 << limits.nexp) - 1, i64)
    fraction = bits & (1 << limits.nmant) - 1
    # The value is c * 2**q.
    least_q = limits.minexp - limits.nmant
    c, q = (
        where(biased > 0, fraction | 1 << limits.nmant, fraction),
        maximum(biased - 1, 0) + least_q,
    )
    if precision:
        spare = convert(leading_zeros(c | 1), i64) - (63 - limits.nmant)
        c, q = c << convert(spare, u64), q - spare
    k = _decimal_exponent(q)
    # The greatest q is that of infinity, which must not read past the table either.
    least, most = map(_decimal_exponent, (least_q - limits.nmant, limits.maxexp - limits.nmant))
    table, row = constant_data(_powers(least, most)), raw_index(k - least)
    power = [wrap(memref.load(table, [row, raw_index(word)]), u64) for word in range(3)]
    # In quarters of the last place, since the float below a power of two is half as far away.
    shift = convert(q - 2 + _binary_exponent(k), u64)
    digits, is_inexact = _scaled(4 * c << shift, power)
    low, high = constant(0, u64), constant(0, u64)
    if not precision:
        below = 4 * c - 2 + convert((fraction == 0) & (biased > 1), u64)
        (low, low_is_cut), (high, high_is_cut) = (
            _scaled(n << shift, power) for n in (below, 4 * c + 2)
        )
        # A tie rounds to even, so only then do the ends belong to the interval.
        is_odd = c & 1 != 0
        low, high = (
            low + convert(low_is_cut | is_odd, u64),
            high - convert(is_odd & logical_not(high_is_cut), u64),
        )

    def can_shorten(digits: Any, k: Any, dropped: Any, sticky: Any, low: Any, high: Any) -> Any:
        return (
            digits >= 10**precision if precision else ((low + 9) // 10 <= high // 10) & (digits > 0)
        )

    def shorten(digits: Any, k: Any, dropped: Any, sticky: Any, low: Any, high: Any) -> Any:
        return (
            digits // 10,
            k + 1,
            digits % 10,
            sticky | (dropped != 0),
            (low + 9) // 10,
            high // 10,
        )

    start = digits, k, constant(0, u64), is_inexact, low, high
    digits, k, dropped, sticky, low, _ = iterate(start, can_shorten, shorten)
    is_up = (dropped > 5) | (dropped == 5) & (sticky | (digits & 1 != 0)) | (digits < low)
    return iterate(
        (digits + convert(is_up, u64), k),
        lambda digits, k: (digits % 10 == 0) & (digits > 0),
        lambda digits, k: (digits // 10, k + 1),
    )
