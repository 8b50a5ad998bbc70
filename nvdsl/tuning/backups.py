"""Copies of the arrays that a trial run may overwrite."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Iterable, Sequence
from typing import Any

from nvdsl.runtime.arrays import allocate
from nvdsl.runtime.observers import Observer
from nvdsl.runtime.views import ArrayView


class Backup(Observer):
    """As an observer, it saves each array just before the first write to it of each kind.

    With `only`, it leaves out those that start at any other address.
    """

    def __init__(self, stream: int, only: Container[int] | None = None) -> None:
        self._stream, self._only = stream, only
        #: By the range of bytes, and whether a copy is what writes it.
        self._saved: dict[tuple[int, int, bool], tuple[ArrayView, Any]] = {}

    @property
    def views(self) -> list[ArrayView]:
        return [view for view, _ in self._saved.values()]

    def will_write(self, views: Sequence[ArrayView], stream: int, is_copy: bool) -> None:
        for view in views:
            key = view.low, view.high, is_copy
            is_wanted = self._only is None or view.low in self._only
            if is_wanted and view.writable and view.low < view.high and key not in self._saved:
                self._saved[key] = view, _copy_of(view, stream)

    def add(self, views: Iterable[ArrayView]) -> None:
        self.will_write(list(views), self._stream, is_copy=False)

    def save_anew(self) -> None:
        views, self._saved = self.views, {}
        self.add(views)

    def forget_copies_not_in(self, later: Backup) -> None:
        """The function makes those once, as when it uploads a table at first use."""
        self._saved = {k: v for k, v in self._saved.items() if not k[2] or k in later._saved}

    def restore(self, copies: bool = True) -> None:
        """No other stream may have work pending. Without `copies`, what those wrote stays."""
        # Where two overlap, the earlier copy is the true one.
        for (_, _, is_copy), (view, saved) in reversed(self._saved.items()):
            if is_copy and not copies:
                continue
            if view.device is None:
                ctypes.memmove(view.low, saved, len(saved))
            else:
                view.device.copy(view.low, saved._view.address, saved.size, self._stream)


def _copy_of(view: ArrayView, stream: int) -> Any:
    nbytes = view.high - view.low
    if view.device is None:
        return ctypes.string_at(view.low, nbytes)
    copy = allocate(nbytes, "u1", view.device, stream)
    view.device.copy(copy._view.address, view.low, nbytes, stream)
    return copy
