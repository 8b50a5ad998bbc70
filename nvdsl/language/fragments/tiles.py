"""A fragment as a tile of a tensor: the user's arguments, checked, for `access.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.trace import WARP
from nvdsl.language.core import types, values
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import convert, for_fill, for_store, integer, typed
from nvdsl.language.core.divergence import all_get_here
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value
from nvdsl.language.fragments import access
from nvdsl.language.fragments.barriers import ordered, require_owners
from nvdsl.language.fragments.layouts import FragmentLayout, checked, coalesced_layout
from nvdsl.language.fragments.runs import Window
from nvdsl.language.fragments.slicing import relabelled
from nvdsl.language.memory.masked_access import require_unwrapped
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.runtime.spans import VECTOR_BYTES


def fitted(value: Any, dtype: DType, layout: FragmentLayout) -> Any:
    """A number or a fragment, as stored in `dtype` and broadcast to `layout`."""
    stored = for_store(value, dtype)
    if values.is_fragment(stored) and stored._layout.rank > layout.rank:
        stored = relabelled(stored, _with_rank(stored._layout, layout.rank))
    if stored._layout is not None and layout.broadcast_with(stored._layout).shape != layout.shape:
        raise CompileError(
            f"{stored._layout} does not broadcast to {layout}", "Give both one shape."
        )
    return values.broadcast(stored, layout)


def as_mask(mask: Any, layout: FragmentLayout) -> Any:
    if not values.is_number(mask) or typed(mask).dtype is not types.bool_:
        raise CompileError(f"the mask is {values.describe(mask)}", "Give bools, as from i < n.")
    return fitted(convert(mask, types.bool_), types.bool_, layout)


def window_for(tensor: Tensor, origin: Any, shape: Sequence[int], has_mask: bool) -> Window:
    """In shared memory, an overhang with no mask is a mistake."""
    given = (0,) * tensor.ndim if origin is None else origin
    given = given if isinstance(given, tuple | list) else (given,)
    tile = f"a {'x'.join(map(str, shape))} fragment"
    if not tensor.ndim == len(given) == len(shape):
        raise CompileError(
            f"{tile} is placed in {tensor!r}, at an origin of {len(given)} numbers",
            "Give all three the same number of axes. An index removes one, and None adds one.",
        )
    for axis in range(tensor.ndim if origin is None else 0):
        require_unwrapped(tensor, axis)
    start = [integer(position, "the origin") for position in given]
    window = Window(tensor, start, shape)
    if tensor._memory.space == "global" or has_mask:
        return window
    misfit = f"{tile} does not fit in {tensor!r}"
    if window.is_inside is False:
        raise CompileError(f"{misfit} there", "Move or slice it.")
    places = ", ".join(["{}"] * len(start[-2:]))
    check(
        window.is_inside,
        f"{OUT_OF_BOUNDS}, since {misfit}: its origin is ({'..., ' * (len(start) > 2)}{places})",
        "Move or slice it. A fragment is clipped only in global memory.",
        *start[-2:],
        buffer=tensor._axis(0).name or None,
    )
    return Window(tensor, start, shape, fits=True)


def load(window: Window, layout: FragmentLayout, mask: Any = None, fill: Any = 0) -> Any:
    dtype = window.tensor.dtype
    gaps = fitted(for_fill(fill, dtype), dtype, layout)
    mask = None if mask is None else as_mask(mask, layout)
    with ordered(layout, window.tensor, is_store=False):
        return access.read(window, gaps, mask)


def store(fragment: Value, tensor: Any, origin: Any, mask: Any) -> None:
    tensor = require_tensor(tensor, "a fragment's place")
    value = for_store(fragment, tensor.dtype)
    mask = None if mask is None else as_mask(mask, value._layout)
    layout = _with_rank(value._layout, tensor.ndim)
    window = window_for(tensor, origin, layout.shape, mask is not None)
    write(window, relabelled(value, layout), None if mask is None else relabelled(mask, layout))


def write(window: Window, value: Value, mask: Value | None = None) -> None:
    stored = _coalesced(value._layout, window)
    value, mask = (
        values.broadcast(value, stored),
        None if mask is None else values.broadcast(mask, stored),
    )
    require_owners(stored)
    with ordered(stored, window.tensor, is_store=True):
        access.write(window, value, mask)


def _coalesced(layout: FragmentLayout, window: Window) -> FragmentLayout:
    """Another layout, if a warp would write under half of each sector, as for a transpose."""
    tensor, (axis, vector) = window.tensor, window.contiguous_axis()
    if tensor._memory.space != "global" or not tensor._is_contiguous(axis):
        return layout
    if layout.is_accumulator or layout.is_replicated or not all_get_here(layout.threads):
        return layout

    def bytes_in_a_row(each: FragmentLayout) -> int:
        """How many neighbouring bytes one warp holds."""
        held = np.unique(each.coordinates[:WARP, :, axis])
        return int((held == np.arange(held.size)).sum()) * tensor.dtype.itemsize

    better = coalesced_layout(layout.shape, layout.threads, vector, axis)
    return better if bytes_in_a_row(layout) < VECTOR_BYTES < bytes_in_a_row(better) else layout


def _with_rank(layout: FragmentLayout, rank: int) -> FragmentLayout:
    """Sides of 1 are added in front or dropped, so that a matrix's sums can go in a vector."""
    if layout.rank <= rank:
        return layout.expanded(rank)
    spare = np.flatnonzero(np.array(layout.shape) == 1)[: layout.rank - max(rank, 1)]
    return layout.transposed([axis for axis in range(layout.rank) if axis not in spare])


def assign(fragment: Value, view: Tensor, mask: Any = None) -> None:
    """`view[...] = fragment`, which broadcasts. A slice that its axis has clamped takes less."""
    value = relabelled(fragment, _with_rank(fragment._layout, view.ndim))
    store(values.broadcast(value, layout_over(fragment._layout, view)), view, None, mask)


def layout_over(layout: FragmentLayout, view: Tensor) -> FragmentLayout:
    """A layout, broadcast to a view's shape."""
    layout = _with_rank(layout, view.ndim)
    for axis, (side, extent) in enumerate(zip(layout.shape, view._extents, strict=False)):
        if side == 1 and extent:
            layout = layout.resized(axis, extent)
        require_room(view, axis, layout.shape[axis])
    return checked(layout)


def require_room(view: Tensor, axis: int, side: int) -> None:
    """A view that is moved whole has the tile's length, or less if it is clamped."""
    require_unwrapped(view, axis)
    length, extent = view.shape[axis], view._extents[axis]
    cause = f"axis {axis} of {view!r} does not have the tile's {side} elements"
    remedy = f"Slice it as in x[i : i + {side}]."
    if extent is not None and extent != side:
        raise CompileError(cause, remedy)
    if extent is None:
        check(length <= side, f"{cause}: it has {{}}", remedy, length)
