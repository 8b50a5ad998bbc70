"""Maps from an index to coordinates, written as the digits of a mixed-radix number.

A digit is CuTe's (shape, stride) pair with a vector for a stride. Sizes need not be powers of two,
since tiles have 176 or 192 columns. An index may be an int, a NumPy array or a run-time integer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]


class Digit(NamedTuple):
    size: int
    #: What each unit of the digit adds to the coordinates. All zeros replicates.
    step: tuple[int, ...]


#: The least significant comes first.
Digits = tuple[Digit, ...]


def along(axis: int, rank: int, size: int, step: int = 1) -> Digit:
    """A digit that moves along one axis."""
    return Digit(size, tuple(step * (other == axis) for other in range(rank)))


def size_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def apply(digits: Iterable[Digit], index: Any, rank: int) -> tuple[Any, ...]:
    """The coordinates of `index`, which wraps at the size of all the digits."""
    coordinates: list[Any] = [0] * rank
    weight = 1
    for size, step in digits:
        if any(step):
            digit = index // weight % size
            coordinates = [
                c + digit * s if s else c for c, s in zip(coordinates, step, strict=True)
            ]
        weight *= size
    return tuple(coordinates)


def tabulate(digits: Digits, rank: int) -> Table:
    """A row of coordinates for each index."""
    table = np.zeros((1, rank), np.int64)
    for size, step in digits:
        steps = np.arange(size)[:, None, None] * np.array(step, np.int64)
        table = (steps + table).reshape(size * len(table), rank)
    return table


def digits_of(table: Table) -> Digits | None:
    """The inverse of `tabulate`; None if no digits give this table."""
    digits, rest = [], table
    while len(rest) > 1:
        is_linear = (rest == np.arange(len(rest))[:, None] * rest[1]).all(1)
        size = len(rest) if is_linear.all() else int(is_linear.argmin())
        if size < 2 or len(rest) % size:
            return None
        digits.append(Digit(size, tuple(rest[1].tolist())))
        rest = rest[::size]
    return tuple(digits) if np.array_equal(tabulate(tuple(digits), table.shape[1]), table) else None


def coalesce(digits: Iterable[Digit]) -> Digits:
    """The fewest digits for the same map, so that equal maps compare equal."""
    merged: list[Digit] = []
    for size, step in digits:
        if merged and step == tuple(merged[-1].size * s for s in merged[-1].step):
            merged[-1] = Digit(merged[-1].size * size, merged[-1].step)
        elif size > 1:
            merged.append(Digit(size, step))
    return tuple(merged)


def split(digits: Digits, size: int) -> tuple[Digits, Digits] | None:
    """The low digits that count to `size`, and the rest; None if `size` falls between two."""
    low: list[Digit] = []
    high: list[Digit] = []
    for own, step in digits:
        if own % size and size % own:
            return None
        taken = min(own, size)
        low.append(Digit(taken, step))
        high.append(Digit(own // taken, tuple(taken * s for s in step)))
        size //= taken
    return (coalesce(low), coalesce(high)) if size == 1 else None
