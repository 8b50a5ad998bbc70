"""The memory behind device arrays, and the streams that last used it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple, cast

from nvdsl.errors import Error
from nvdsl.runtime.device import Device
from nvdsl.runtime.streams import Queue, Stream, new_queue, queue_of

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice

#: With more parts than this, the next use waits for all of them.
_MOST_PARTS = 256


class _Part(NamedTuple):
    low: int
    high: int
    last_used_on: Queue


class Allocation:
    """Memory from the stream-ordered pool.

    Each range of its bytes has its own last stream, so that slices can be worked on side by side.
    """

    def __init__(self, device: Device, nbytes: int, name: str, stream: int) -> None:
        # It outlives a capture, so it cannot be a node of the graph.
        queue = new_queue(device) if device.is_capturing(stream) else queue_of(device, stream)
        self.address = device.alloc(nbytes := max(nbytes, 1), name, queue.handle)
        self._device, self._end = device, self.address + nbytes
        self._parts = [_Part(self.address, self._end, queue)]
        #: The streams on which other libraries may use it, each with what keeps the stream alive.
        self.lent_to: dict[int, object] = {}
        #: By capture, the stream that last used it there.
        self._captured: dict[int, int] = {}
        #: Whether work on the default stream has any other stream to mind.
        self.is_elsewhere = bool(queue.handle)
        #: The one stream that there is to mind, if there is only one.
        self.sole_queue: Queue | None = queue
        self._lock = threading.Lock()
        finalizer = weakref.finalize(self, _free, device, self.address, self._parts, self.lent_to)
        finalizer.atexit = False
        queue.record()

    def last_used_on(self, low: int, high: int) -> set[Queue]:
        return {part.last_used_on for part in self._parts if part.low < high and low < part.high}

    def move_to(self, queue: Queue, low: int, high: int) -> None:
        """Makes `queue` wait for the last uses of a range, and takes their place."""
        with self._lock:
            if len(self._parts) > _MOST_PARTS:
                low, high = self.address, self._end
            if not (others := self.last_used_on(low, high) - {queue}):
                return
            for other in others:
                other.precede(queue.handle)
            before = (part._replace(high=min(part.high, low)) for part in self._parts)
            after = (part._replace(low=max(part.low, high)) for part in self._parts)
            parts = [*before, _Part(low, high, queue), *after]
            self._parts[:] = [part for part in parts if part.low < part.high]
            self._note_streams()

    def lend(self, streams: dict[int, object]) -> None:
        with self._lock:
            self.lent_to.update(streams)
            self._note_streams()

    def _note_streams(self) -> None:
        handles = {*self.lent_to, *(part.last_used_on.handle for part in self._parts)}
        self.is_elsewhere = any(handles)
        self.sole_queue = self._parts[0].last_used_on if len(handles) == 1 else None

    def enter_capture(self, stream: int) -> None:
        """The same for work that `stream` is about to capture."""
        from nvdsl.runtime.driver import outside_any_capture

        device = cast("CudaDevice", self._device)
        if (capture := device.capture_id(stream)) in self._captured:
            device.order(stream, after=self._captured[capture])
        else:
            device.keep_for_graph(stream, self)
            # A graph cannot wait for work outside it, so the host does.
            with outside_any_capture():
                for queue in self.last_used_on(self.address, self._end):
                    queue.synchronize()
        self._captured[capture] = stream


def settled_queue(stream: object, *allocations: Allocation) -> Queue | None:
    """That of an `nv.Stream` on which work needs no ordering, only a `record` after it."""
    if type(stream) is not Stream:
        return None
    queue = stream._queue
    for allocation in allocations:
        if allocation.sole_queue is not queue:
            return None
    return None if queue.device.is_capturing(queue.handle) else queue


def _free(device: Device, address: int, parts: list[_Part], lent_to: dict[int, object]) -> None:
    """It may run at any time, as in the middle of a capture, whose streams it must not touch."""
    queues = {part.last_used_on for part in parts}
    touched = {*lent_to, *(queue.handle for queue in queues if queue.is_alive)}

    def is_freed() -> bool:
        if any(map(device.is_capturing, touched)):
            return False
        first, *others = queues
        is_alone = first.is_alive and not others and touched == {first.handle}
        last = first if is_alone else new_queue(device)
        for queue in queues - {last}:
            queue.precede(last.handle)
        for stream in lent_to:
            device.order(last.handle, after=stream)
        device.free(address, last.handle)
        return True

    # After a fault the context refuses everything, and the fault is the error worth raising.
    with contextlib.suppress(Error):
        if device.info.kind == "sim":
            # It waits for all streams by itself, and may be in the middle of running one.
            device.free(address)
        elif not is_freed():
            cast("CudaDevice", device).keeper.keep(None, until=is_freed)
