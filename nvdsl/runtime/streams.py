"""Streams and events, which let copies and kernels overlap."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from nvdsl.errors import ArgumentError, Error
from nvdsl.runtime.device import Device
from nvdsl.runtime.devices import default_device, describe
from nvdsl.runtime.views import ArrayView

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice


def release_quietly(release: Callable[[int], None], handle: int) -> None:
    # After a fault the context refuses everything, and the fault is the error worth raising.
    with contextlib.suppress(Error):
        release(handle)


def release_with(owner: object, release: Callable[[int], None], handle: int) -> None:
    """Releases a device resource when its owner is collected."""
    weakref.finalize(owner, release_quietly, release, handle).atexit = False


class Stream:
    """A queue of work. Pass it as `stream=` to a launch or a copy."""

    def __init__(self) -> None:
        self._device = default_device()
        self._handle = self._device.create_stream()
        release_with(self, self._device.destroy_stream, self._handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def record(self) -> Event:
        """Returns an event that happens once the work queued so far is done."""
        event = Event()
        event.record(self)
        return event

    def wait(self, event: Event) -> None:
        """Holds back the work that is queued from now on until the event happens."""
        self._device.wait_event(event._handle, self._handle)

    def synchronize(self) -> None:
        self._device.synchronize(self._handle)


class Event:
    """A point in a stream, which the host or another stream can wait for."""

    def __init__(self) -> None:
        self._device = default_device()
        self._handle = self._device.create_event()
        release_with(self, self._device.destroy_event, self._handle)

    def record(self, stream: Any = None) -> None:
        self._device.record_event(self._handle, stream_handle(stream, self._device))

    def synchronize(self) -> None:
        self._device.synchronize_event(self._handle)

    def ms_since(self, start: Event) -> float:
        """Milliseconds from `start` to this event, on a GPU."""
        self.synchronize()
        return self._device.elapsed_ms(start._handle, self._handle)


def stream_handle(stream: Any, device: Device) -> int:
    """The driver's handle for an `nv.Stream`, another library's stream, or a handle."""
    if stream is None:
        return 0
    if isinstance(stream, Stream):
        if stream._device is not device:
            raise ArgumentError(
                f"the stream belongs to {describe(stream._device)}, "
                f"but the work goes to {describe(device)}",
                "Use a stream of the device that holds the arrays.",
            )
        return stream._handle
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    raise ArgumentError(
        f"stream is a {type(stream).__name__}",
        "Pass an nv.Stream, a driver handle, or a stream that has __cuda_stream__.",
    )


def launch_stream(stream: Any, device: Device, views: Iterable[ArrayView]) -> int:
    """The stream for work on `views`: the one given, or else their own library's current one.

    If their libraries are working on other streams, it is made to wait for those.
    """
    asks = [view.current_stream for view in views if view.current_stream]
    if not asks:
        return stream_handle(stream, device)
    theirs = [handle for ask in dict.fromkeys(asks) if (handle := ask()) is not None]
    chosen = next(filter(None, theirs), 0) if stream is None else stream_handle(stream, device)
    for other in {*theirs} - {chosen}:
        # Only an array on a GPU has a stream.
        cast("CudaDevice", device).order(chosen, after=other)
    return chosen
