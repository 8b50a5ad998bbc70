"""Copies of the arrays that a trial run may overwrite."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Iterable, Sequence
from typing import Any

from nvdsl.runtime.arrays import allocate
from nvdsl.runtime.observers import Observer
from nvdsl.runtime.views import ArrayView


class Backup(Observer):
    """As an observer, it saves each array just before the first write to it.

    With `only`, it leaves out those that start at any other address.
    """

    def __init__(self, stream: int, only: Container[int] | None = None) -> None:
        self._stream, self._only = stream, only
        self._saved: dict[tuple[int, int], tuple[ArrayView, Any]] = {}

    @property
    def views(self) -> list[ArrayView]:
        return [view for view, _ in self._saved.values()]

    def will_write(self, views: Sequence[ArrayView], stream: int) -> None:
        self.add(views, stream)

    def add(self, views: Iterable[ArrayView], stream: int) -> None:
        for view in views:
            span, is_wanted = (view.low, view.high), self._only is None or view.low in self._only
            if is_wanted and view.writable and view.low < view.high and span not in self._saved:
                self._saved[span] = view, _copy_of(view, stream)

    def restore(self) -> None:
        """No other stream may have work pending."""
        # Where two overlap, the earlier copy is the true one.
        for view, copy in reversed(self._saved.values()):
            if view.device is None:
                ctypes.memmove(view.low, copy, len(copy))
            else:
                view.device.copy(view.low, copy._view.address, copy.size, self._stream)


def _copy_of(view: ArrayView, stream: int) -> Any:
    nbytes = view.high - view.low
    if view.device is None:
        return ctypes.string_at(view.low, nbytes)
    copy = allocate(nbytes, "u1", view.device, stream)
    view.device.copy(copy._view.address, view.low, nbytes, stream)
    return copy
