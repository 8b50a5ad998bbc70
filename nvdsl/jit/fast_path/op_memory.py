"""Where a replay finds the arrays of an op's launches: in its arguments, results or workspace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nvdsl.jit.fast_path.plans import Unsupported
from nvdsl.runtime.spans import overlap_groups
from nvdsl.runtime.views import ArrayView, row_major_strides

#: The driver's own unit. A kernel may touch a whole vector at an array's end.
_ALLOCATION_BYTES = 256


class OpMemory:
    """From the arrays that one call was given, those that it returned, and those that it `used`."""

    def __init__(
        self, given: Sequence[ArrayView], results: Sequence[ArrayView], used: Sequence[ArrayView]
    ) -> None:
        known = [*given, *results]
        for view in results:
            is_shared = sum(map(view.overlaps, known)) > 1
            is_contiguous = view.strides == row_major_strides(view.shape)
            if is_shared or not is_contiguous or not any(map(view.overlaps, used)):
                raise Unsupported
        places = [_place_in(known, view) for view in used]
        temporaries = [view for view, place in zip(used, places, strict=True) if place is None]
        offsets, nbytes = _workspace(temporaries)

        #: The shape and type of each result, and then of the workspace.
        self.new: list[tuple[tuple[int, ...], np.dtype[Any]]] = [
            *((view.shape, view.dtype) for view in results),
            *[((nbytes,), np.dtype(np.uint8))] * bool(temporaries),
        ]
        remaining = iter(offsets)
        found = [place or (len(known), next(remaining)) for place in places]
        #: As `Plan` takes them.
        self.inner_views = [place for place in dict.fromkeys(found) if place[1]]
        starts = [(slot, 0) for slot in range(len(given) + len(self.new))]
        self.slots = list(map([*starts, *self.inner_views].index, found))


def _place_in(arrays: Sequence[ArrayView], view: ArrayView) -> tuple[int, int] | None:
    """Which array holds a view, and the bytes between their first elements."""
    for slot, array in enumerate(arrays):
        if array.address == view.address:
            return slot, 0
    for slot, array in enumerate(arrays):
        if view.overlaps(array):
            return slot, view.address - array.address
    return None


def _workspace(views: Sequence[ArrayView]) -> tuple[list[int], int]:
    """Each temporary's offset, and the size. Those that overlap keep their distances."""
    offsets, nbytes = [0] * len(views), 0
    for group in overlap_groups(views):
        low, high = min(views[at].low for at in group), max(views[at].high for at in group)
        low -= low % _ALLOCATION_BYTES
        for at in group:
            offsets[at] = nbytes + views[at].address - low
        nbytes += high - low + (low - high) % _ALLOCATION_BYTES
    return offsets, nbytes
