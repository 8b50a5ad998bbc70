"""Reductions along a fragment's axes: over registers, then lanes, then warps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from nvdsl.ir.trace import WARP
from nvdsl.language.core import values
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.values import Value
from nvdsl.language.fragments.barriers import require_all
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.slicing import axis_of, indices, relabelled
from nvdsl.language.threads.warps import shuffle_xor
from nvdsl.layout.digits import along, tabulate

#: Fragments of one layout, which are reduced together.
Terms = tuple[Any, ...]
Combine = Callable[[Terms, Terms], Terms]


def reduce(terms: Terms, combine: Combine, axis: Any, keepdims: bool | None) -> Terms:
    """By default a reduced axis stays as a side of 1, unless no other axis is left."""
    axes = _axes(terms[0]._layout, axis)
    for each in axes:
        terms = _over_warps(_over_lanes(terms, combine, each), combine, each)
    layout = terms[0]._layout
    others = [each for each in range(layout.rank) if each not in axes]
    if others if keepdims is None else keepdims:
        return terms
    return tuple(relabelled(term, layout.transposed(others)) for term in terms)


def _axes(layout: FragmentLayout, axis: Any) -> list[int]:
    given = range(layout.rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return sorted({axis_of(layout, each) for each in given})


def _over_registers(terms: Terms, combine: Combine, axis: int, layout: FragmentLayout) -> Terms:
    """`layout` is the terms' own, without its registers along the axis."""
    source: FragmentLayout = terms[0]._layout
    digits = tuple(digit for digit in reversed(source.register) if digit.step[axis])
    kept = tabulate(tuple(d for d in source.register if not d.step[axis]), source.rank)
    parts = [
        tuple(values.permute(term, source.registers_at(kept + offset), layout) for term in terms)
        for offset in tabulate(digits, source.rank)
    ]
    reduced: Terms = values.reduce_pairwise(combine, parts)
    return reduced


def _over_lanes(terms: Terms, combine: Combine, axis: int) -> Terms:
    """Leaves one position along the axis for each warp that lies along it."""
    source: FragmentLayout = terms[0]._layout
    line = source.resized(axis, 1)
    covered, warp = 1, []
    for digit in source.warp:
        warp.append(along(axis, source.rank, digit.size, covered) if digit.step[axis] else digit)
        covered *= digit.size if digit.step[axis] else 1
    shape = (*source.shape[:axis], covered, *source.shape[axis + 1 :])
    partial = source.with_digits(shape, line.register, line.lane, warp)
    terms = _over_registers(terms, combine, axis, partial)
    for bit in source.lane_bits(axis):
        require_all(WARP, f"a reduction of {source}")
        terms = combine(terms, shuffle_xor(terms, bit))
    return terms


def _over_warps(terms: Terms, combine: Combine, axis: int) -> Terms:
    source: FragmentLayout = terms[0]._layout
    if source.shape[axis] == 1:
        return terms
    line = source.resized(axis, 1)
    in_registers = line.resized(axis, source.shape[axis])
    terms = tuple(convert_layout(term, in_registers, is_inherent=True) for term in terms)
    return _over_registers(terms, combine, axis, line)


def arg_extreme(
    value: Value, is_better: Callable[[Any, Any], Any], axis: Any, keepdims: bool | None
) -> Any:
    """As in NumPy, the first of equals wins, a NaN beats numbers, and positions are row-major."""
    layout: FragmentLayout = value._layout
    axes = _axes(layout, axis)
    sides = [layout.shape[each] for each in axes]
    position: Any = sum(indices(layout, a) * math.prod(sides[n:]) for n, a in enumerate(axes, 1))

    def combine(left: Sequence[Any], right: Sequence[Any]) -> Terms:
        (a, i), (b, j) = left, right
        wins, ties = is_better(b, a), a == b
        if value.dtype.is_float:
            wins, ties = wins | ((b != b) & (a == a)), ties | ((a != a) & (b != b))
        wins = wins | (ties & (j < i))
        return where(wins, b, a), where(wins, j, i)

    return reduce((value, values.broadcast(position, layout)), combine, axis, keepdims)[1]
