"""Copies to and from pinned memory, which are still in flight after their call returns."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from nvdsl.device import Device
from nvdsl.runtime.streams import SyncPoint, tracked_stream
from nvdsl.runtime.views import ArrayView

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice


@dataclass(eq=False)
class _Copy:
    #: The host's side, whose memory this keeps alive.
    view: ArrayView
    is_written: bool
    done: SyncPoint


#: Weak, since each device's `keep_alive` holds its copies until they are done.
_in_flight: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def add(
    views: Sequence[ArrayView], written: Sequence[ArrayView], device: Device, stream: int
) -> None:
    """Tracks a queued copy. With pageable memory, the driver has already finished with it."""
    on_host = next((view for view in views if view.device is None), None)
    if on_host is None or device.info.kind != "cuda":
        return
    from nvdsl.runtime.cuda import is_pinned

    gpu = cast("CudaDevice", device)
    if stream and gpu.is_capturing(stream):
        gpu.keep_for_graph(stream, on_host)
    elif is_pinned(on_host.address):
        tracked = tracked_stream(device, stream)
        copy = _Copy(on_host, on_host in written, SyncPoint(tracked, tracked.recorded_event()))
        _in_flight[next(_numbers)] = copy
        gpu.keep_for_stream(stream, copy)


def wait_for(
    views: Sequence[ArrayView], written: Sequence[ArrayView], device: Device, stream: int | None
) -> None:
    """Makes `stream`, or else the host, wait for the copies that would race with a use."""
    for reference in _in_flight.valuerefs():
        if (copy := reference()) and any(
            map(copy.view.overlaps, views if copy.is_written else written)
        ):
            if stream is not None and copy.done.tracked.device is device:
                copy.done.make_wait(stream)
            else:
                copy.done.synchronize()
