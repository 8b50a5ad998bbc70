"""Running Python code with its launches traced and noted, but neither compiled nor made."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from nvdsl.frontend.builds import Build
from nvdsl.runtime.device import Device
from nvdsl.runtime.views import ArrayView


class Rehearsed(NamedTuple):
    device: Device
    build: Build
    written: tuple[ArrayView, ...]


_launches: ContextVar[list[Rehearsed] | None] = ContextVar("nvdsl_rehearsal", default=None)

#: The list that a launch is added to in place of being made; None outside a rehearsal.
rehearsing = _launches.get


@contextlib.contextmanager
def rehearsal() -> Iterator[list[Rehearsed]]:
    launches: list[Rehearsed] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)
