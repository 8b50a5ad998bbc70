"""Copies of the arrays that a trial run may overwrite."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from nvdsl.runtime.arrays import allocate
from nvdsl.runtime.views import ArrayView


class Backup:
    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._saved: dict[tuple[int, int], tuple[ArrayView, Any]] = {}

    def add(self, views: Iterable[ArrayView]) -> None:
        for view in views:
            span = view.low, view.high
            if view.writable and view.low < view.high and span not in self._saved:
                self._saved[span] = view, self._copy_of(view)

    def _copy_of(self, view: ArrayView) -> Any:
        nbytes = view.high - view.low
        if view.device is None:
            return ctypes.string_at(view.low, nbytes)
        copy = allocate(nbytes, "u1", view.device)
        view.device.copy(copy._view.address, view.low, nbytes, self._stream)
        return copy

    def restore(self) -> None:
        # Where two overlap, the earlier copy is the true one.
        for view, copy in reversed(self._saved.values()):
            if view.device is None:
                ctypes.memmove(view.low, copy, len(copy))
            else:
                view.device.copy(view.low, copy._view.address, copy.size, self._stream)
