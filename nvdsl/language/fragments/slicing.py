"""NumPy's ways to take a fragment apart and to put fragments together."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import common_dtype, convert, python_float, static_integer
from nvdsl.language.core.values import Value, raw, wrap
from nvdsl.language.fragments.conversion import rearrange
from nvdsl.language.fragments.layouts import FragmentLayout, checked, static_shape
from nvdsl.language.memory.indexing import expand, parts_of

_FEW_REGISTERS = 32


def relabelled(value: Value, layout: FragmentLayout) -> Any:
    """The same registers under another layout. With no axis left, it is a scalar."""
    if not layout.rank:
        return values.elements(value)[0]
    result = wrap(raw(value), value.dtype, layout, weak=value._weak)
    result._single = None if value._single is None else relabelled(value._single, layout)
    return result


def axis_of(layout: FragmentLayout, axis: Any, extra: int = 0) -> int:
    rank = layout.rank + extra
    return static_integer(axis, f"the axis of {layout}", -rank, rank - 1) % rank


def transpose(value: Value, axes: Sequence[Any]) -> Any:
    layout: FragmentLayout = value._layout
    order = [axis_of(layout, axis) for axis in axes]
    if sorted(order) != list(range(layout.rank)):
        raise CompileError(
            f"{tuple(axes)} is not an order of {layout.rank} axes", "Name each once."
        )
    return relabelled(value, layout.transposed(order))


def reshape(value: Value, sides: Sequence[Any]) -> Any:
    source: FragmentLayout = value._layout
    size, sides = math.prod(source.shape), [static_integer(n, "a side", -1) for n in sides]
    if sides.count(-1) == 1 and 0 not in sides:
        sides[sides.index(-1)] = max(size // -math.prod(sides), 1)
    if math.prod(shape := static_shape(sides)) != size:
        raise CompileError(f"{source} cannot have the shape {shape}", f"Keep its {size} elements.")
    if layout := source.reshaped(shape):
        return relabelled(value, layout)

    def source_of(at: Sequence[Any]) -> list[Any]:
        flat = sum(c * math.prod(shape[axis + 1 :]) for axis, c in enumerate(at))
        return [flat // math.prod(source.shape[a + 1 :]) % n for a, n in enumerate(source.shape)]

    return rearrange(value, checked(source.blocked(shape, source.warps, 1)), source_of)


def is_static(subscript: Any) -> bool:
    parts = parts_of(subscript)
    bounds = (
        b for p in parts for b in ((p.start, p.stop, p.step) if isinstance(p, slice) else [p])
    )
    return all(b is None or b is ... or type(b) is int or isinstance(b, np.integer) for b in bounds)


def parse(layout: FragmentLayout, subscript: Any) -> tuple[list[range], list[int | None]]:
    """The positions that a subscript takes along each axis, and the axes that its result has."""
    cuts: list[range] = []
    axes: list[int | None] = []
    for part in expand(subscript, layout.rank, "fragment"):
        if part is None:
            axes.append(None)
            continue
        side = layout.shape[len(cuts)]
        if isinstance(part, slice):
            axes.append(len(cuts))
            cuts.append(range(side)[part] if part.step != 0 else range(0))
            if not cuts[-1]:
                raise CompileError(f"this slice of {layout} is empty", "Keep at least one element.")
        else:
            at = static_integer(part, f"an index of {layout}", -side, side - 1) % side
            cuts.append(range(at, at + 1))
    return cuts, axes


def _sliced(source: FragmentLayout, cuts: Sequence[range]) -> FragmentLayout:
    layout = source
    for axis, cut in enumerate(cuts):
        layout = layout.resized(axis, len(cut), abs(cut.step))
    return _economical(layout, source)


def _economical(layout: FragmentLayout, source: FragmentLayout) -> FragmentLayout:
    """A new side may not divide among the threads that lay along it. Others can then take them."""
    if layout.copies > source.copies and layout.length > _FEW_REGISTERS:
        dealt = layout.blocked(layout.shape, layout.warps, 1)
        layout = min(layout, dealt, key=lambda each: each.length)
    return checked(layout)


def get(value: Value, subscript: Any) -> Any:
    cuts, axes = parse(value._layout, subscript)
    layout = _sliced(value._layout, cuts)
    part = rearrange(
        value,
        layout,
        lambda at: [cut.start + c * cut.step for c, cut in zip(at, cuts, strict=True)],
    )
    return relabelled(part, layout.transposed(axes))


def with_part(value: Value, subscript: Any, part: Any) -> Any:
    """A copy of `value`, with `part` at the subscript. `part` has its type."""
    layout: FragmentLayout = value._layout
    cuts, axes = parse(layout, subscript)
    is_chosen = np.logical_and.reduce(
        [np.isin(layout.coordinates[..., a], cut) for a, cut in enumerate(cuts)]
    )
    if part._layout is None:
        spread = values.broadcast(part, layout)
    else:
        shape = [1 if axis is None else len(cuts[axis]) for axis in axes]
        sides = _broadcast_sides(part._layout, shape, layout)
        # Each of the part's axes, by the axis of the whole that it lies along.
        sources = [None, *[None] * part._layout.rank, *axes][-part._layout.rank :]

        def source_of(at: Sequence[Any]) -> list[Any]:
            return [
                0 if a is None else (at[a] - cuts[a].start) // cuts[a].step % side
                for a, side in zip(sources, sides, strict=True)
            ]

        spread = rearrange(part, layout, source_of)
    if (is_chosen == is_chosen[0]).all():
        return values.merge(value, spread, is_chosen[0].tolist())
    tests = [
        _is_in(indices(layout, axis), cut)
        for axis, cut in enumerate(cuts)
        if len(cut) < layout.shape[axis]
    ]
    return where(functools.reduce(lambda a, b: a & b, tests), spread, value)


def _broadcast_sides(part: Any, shape: Sequence[int], whole: FragmentLayout) -> tuple[int, ...]:
    if isinstance(part, FragmentLayout) and part.threads == whole.threads:
        padded = [*[1] * part.rank, *shape][-part.rank :]
        if all(side in (1, room) for side, room in zip(part.shape, padded, strict=True)):
            return part.shape
    raise CompileError(
        f"this assigns {part} to a part of {whole} that has the shape {tuple(shape)}",
        "Give a number, or a fragment of the same scope that broadcasts to that shape.",
    )


def _is_in(index: Any, cut: range) -> Any:
    return (index >= min(cut)) & (index <= max(cut)) & ((index - min(cut)) % abs(cut.step) == 0)


def indices(layout: FragmentLayout, axis: int, start: Any = None) -> Any:
    """Each element's position along an axis, as an i32 fragment whose other sides are 1."""
    line = layout.reduced_to([side if a == axis else 1 for a, side in enumerate(layout.shape)])
    offsets = values.constants(line.offsets[:, axis].tolist(), types.i32, line)
    return offsets + convert(line.origin()[axis] if start is None else start, types.i32)


def concatenate(parts: Sequence[Value], axis: Any) -> Any:
    layouts: list[FragmentLayout] = [part._layout for part in parts]
    axis = axis_of(layouts[0], axis)
    for other in layouts:
        sides = [
            (each.shape[:axis], each.shape[axis + 1 :], each.rank) for each in (layouts[0], other)
        ]
        if sides[0] != sides[1]:
            raise CompileError(
                f"{layouts[0]} and {other} cannot be joined along axis {axis}",
                "Make their other sides equal.",
            )
    ends = list(itertools.accumulate(layout.shape[axis] for layout in layouts))
    longest = max(layouts, key=lambda layout: (not layout.is_weak, layout.shape[axis]))
    dtype, is_weak = common_dtype(parts)
    whole = values.broadcast(
        values.constant(0, dtype), _economical(longest.resized(axis, ends[-1]), longest)
    )
    for part, start, stop in zip(parts, [0, *ends], ends, strict=False):
        whole = with_part(whole, (*[slice(None)] * axis, slice(start, stop)), convert(part, dtype))
    return python_float(whole) if is_weak else whole
