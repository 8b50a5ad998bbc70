"""The byte ranges that a call's arrays cover.

A host array travels as the whole range from its first byte to its last, and the kernel gets a
view on top. Arrays that overlap share one range, and so still overlap on the device.
"""

from __future__ import annotations

import ctypes
from collections.abc import Container, Sequence

import numpy as np

from nvdsl.runtime.views import ArrayView

VECTOR_BYTES = 16


def overlapping(ranges: Sequence[tuple[int, int]]) -> list[list[int]]:
    """Groups the positions of ranges that overlap. Both levels are in the order given."""
    groups: list[list[int]] = []
    end = 0
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        low, high = ranges[index]
        if groups and low < end:
            groups[-1].append(index)
        else:
            groups.append([index])
        end = max(end, high)
    return sorted(map(sorted, groups))


def overlap_groups(views: Sequence[ArrayView]) -> list[list[int]]:
    """The same for views. Those on different devices never overlap."""
    bases = [id(view.device) << 64 for view in views]
    return overlapping([(at + v.low, at + v.high) for at, v in zip(bases, views, strict=True)])


class Span:
    """One range of bytes, and the arrays that lie in it, by their position among the arguments."""

    def __init__(self, members: dict[int, ArrayView]) -> None:
        self.members = members
        views = list(members.values())
        self.on_host = views[0].device is None
        self._low = min(view.low for view in views)
        self._start = self._low
        if len(views) > 1 or not self.on_host:
            # Arrays of different types must each keep their alignment.
            self._start -= self._low % VECTOR_BYTES
        self.nbytes = max(view.high for view in views) - self._start
        self._staged: np.ndarray | None = None

    def offset_of(self, index: int) -> int:
        return self.members[index].address - self._start

    def open(self, written: Container[int]) -> int:
        """The address that the host program copies from and back to."""
        views = list(self.members.values())
        alone = len(views) == 1 and (views[0].is_dense or next(iter(self.members)) not in written)
        if alone or not self.on_host:
            return self._start
        # The range holds bytes that belong to no written array, and those must not be stored to.
        self._staged = np.zeros(self.nbytes, np.uint8)
        padding = self._low - self._start
        ctypes.memmove(self._staged.ctypes.data + padding, self._low, self.nbytes - padding)
        return int(self._staged.ctypes.data)

    def finish(self, written: Container[int]) -> None:
        """Completes the copy back, after the host program has succeeded."""
        if self._staged is not None:
            for index, view in self.members.items():
                if index in written:
                    result = view.as_numpy(self._staged.ctypes.data + self.offset_of(index))
                    view.as_numpy()[...] = result


def spans_of(views: Sequence[ArrayView]) -> list[Span]:
    return [Span({index: views[index] for index in group}) for group in overlap_groups(views)]
