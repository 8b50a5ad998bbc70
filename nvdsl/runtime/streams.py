"""Streams and events, which let copies and kernels overlap."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nvdsl.device import Device
from nvdsl.errors import ArgumentError, Error, with_article
from nvdsl.runtime.devices import default_device, describe
from nvdsl.runtime.signatures import StreamLike

#: CU_STREAM_LEGACY. DLPack and the CUDA array interface call the default stream this.
LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2


def release_quietly(release: Callable[[int], None], handle: int) -> None:
    # After a sticky error every call fails, and that error is the one to report.
    with contextlib.suppress(Error):
        release(handle)


def release_with(owner: object, release: Callable[[int], None], handle: int) -> None:
    """Releases a device resource when its owner is collected."""
    weakref.finalize(owner, release_quietly, release, handle).atexit = False


class TrackedStream:
    """A stream on which arrays have been used, with a pool of events to record those uses."""

    def __init__(self, device: Device, handle: int, is_ours: bool = False) -> None:
        self.device, self.handle = device, handle
        #: Whether the handle stays valid as long as this object. Another library's may not.
        self.is_alive = is_ours or not handle
        self.spare_events: list[int] = []
        if is_ours:
            release_with(self, device.destroy_stream, handle)
        _tracked_streams[_key(device, handle)] = self

    def sync_point(self) -> SyncPoint:
        """The point after the work queued so far. To save time, stream 0 records no event."""
        return SyncPoint(self, self.recorded_event() if self.handle else None)

    def recorded_event(self) -> int:
        try:
            event = self.spare_events.pop()
        except IndexError:
            release_with(self, self.device.destroy_event, event := self.device.create_event())
        self.device.record_event(event, self.handle)
        return event


class SyncPoint:
    """A point in a stream, such as an array's last use, which later work can wait for.

    It is an event, since another library may destroy its stream, and any may start to capture.
    With no event, it stands for all the work that the default stream has at the time of the wait.
    """

    __slots__ = ("event", "tracked")

    def __init__(self, tracked: TrackedStream, event: int | None) -> None:
        self.tracked, self.event = tracked, event

    def __del__(self) -> None:
        if self.event is not None:
            self.tracked.spare_events.append(self.event)

    def make_wait(self, stream: int) -> None:
        """Makes later work on `stream` wait."""
        tracked = self.tracked
        if self.event is None:
            tracked.device.order(stream, after=0)
        # Another library's handle may by now be that of a new stream.
        elif stream != tracked.handle or not tracked.is_alive:
            tracked.device.wait_event(self.event, stream)

    def synchronize(self) -> None:
        device = self.tracked.device
        if self.event is not None:
            device.synchronize_event(self.event)
        elif not device.is_capturing(0):
            device.synchronize(0)


_tracked_streams: weakref.WeakValueDictionary[Any, TrackedStream] = weakref.WeakValueDictionary()


def _key(device: Device, handle: int) -> Any:
    return device, handle, handle == _PER_THREAD_STREAM and threading.get_ident()


def tracked_stream(device: Device, handle: int) -> TrackedStream:
    return _tracked_streams.get(_key(device, handle)) or TrackedStream(device, handle)


def new_tracked_stream(device: Device) -> TrackedStream:
    return TrackedStream(device, device.create_stream(), is_ours=True)


class Stream:
    """A queue of work: a `cudaStream_t`. `nv.Stream()` makes one on the default device.

    Pass it as `stream=` to a launch or a copy. Unlike in CUDA, work on one device array happens in
    the program's order, on whichever streams.
    """

    def __init__(self) -> None:
        self._device = default_device()
        self._tracked = new_tracked_stream(self._device)
        self._handle = self._tracked.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def record(self) -> Event:
        """Gives an `nv.Event` that happens once the work queued so far is done."""
        event = Event()
        event.record(self)
        return event

    def wait(self, event: Event) -> None:
        """Holds back the work that is queued from now on, as `cudaStreamWaitEvent` does.

        Args:
            event: The `nv.Event` to wait for.
        """
        self._device.wait_event(event._handle, self._handle)

    def synchronize(self) -> None:
        """Waits on the host for the work queued so far, as `cudaStreamSynchronize` does."""
        self._device.synchronize(self._handle)


class Event:
    """A point in a stream, which the host or another stream can wait for: a `cudaEvent_t`.

    `nv.Event()` makes one on the default device, and `nv.Stream.record` one that is recorded.
    """

    def __init__(self) -> None:
        self._device = default_device()
        self._handle = self._device.create_event(timed=True)
        release_with(self, self._device.destroy_event, self._handle)

    def __copy__(self) -> Event:
        """A copy could outlive the handle."""
        return self

    def record(self, stream: StreamLike = None) -> None:
        """Makes it happen once the work queued so far is done, as `cudaEventRecord` does.

        Args:
            stream: An `nv.StreamLike`.
        """
        self._device.record_event(self._handle, stream_handle(stream, self._device))

    def synchronize(self) -> None:
        """Waits on the host until it has happened, as `cudaEventSynchronize` does."""
        self._device.synchronize_event(self._handle)

    def ms_since(self, start: Event) -> float:
        """Waits for this event, and gives the milliseconds to it, as `cudaEventElapsedTime` does.

        Args:
            start: An earlier event.

        Limits:
            The simulator has no clock, and raises an `nv.DeviceError`.
        """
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
        handle = stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = int(stream.__cuda_stream__()[1])
    elif hasattr(stream, "cuda_stream"):
        handle = int(stream.cuda_stream)
    else:
        raise ArgumentError(
            f"stream is {with_article(type(stream).__name__)}",
            "Pass an nv.Stream, a driver handle, or a stream that has __cuda_stream__.",
        )
    return 0 if handle == LEGACY_STREAM else handle
