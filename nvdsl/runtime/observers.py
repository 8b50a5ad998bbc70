"""Hooks on the general path, by which tuning and the fast path see what a call queues."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from nvdsl.device import Device, LaunchShape
from nvdsl.runtime.views import ArrayView


class Observer:
    """While one is set, every launch takes the general path, which calls these methods."""

    #: In a dry run, kernels are traced, but neither compiled nor run.
    is_dry_run = False

    def skipped(self, build: Any) -> None:
        """In a dry run, in place of a launch."""

    def will_use(
        self, device: Device, views: Sequence[ArrayView], written: Sequence[ArrayView], stream: int
    ) -> None:
        """Before any launch, host program or copy. `stream` already waits for the arrays."""

    def launched(self, device: Device, build: Any, arguments: Any, shape: LaunchShape) -> None:
        """After a kernel's launch on device arrays alone."""

    def note_untuned(self) -> None:
        """The call is yet to be tuned, and so may launch something else next time."""


T = TypeVar("T", bound=Observer | None)

_current: ContextVar[Observer | None] = ContextVar("nvdsl_observer", default=None)
current_observer = _current.get


def is_dry_run() -> bool:
    return bool((observer := current_observer()) and observer.is_dry_run)


@contextlib.contextmanager
def observed_by(observer: T) -> Iterator[T]:
    token = _current.set(observer)
    try:
        yield observer
    finally:
        _current.reset(token)
