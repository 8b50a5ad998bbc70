"""The memory behind device arrays, and the streams that last used it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from nvdsl.device import Device
from nvdsl.errors import Error
from nvdsl.runtime.streams import Mark, Queue, Stream, new_queue, queue_of

if TYPE_CHECKING:
    from nvdsl.runtime.cuda import CudaDevice

#: With more parts than this, the next use waits for all of them.
_MOST_PARTS = 256
_MOST_LENT_STREAMS = 8


class _Part(NamedTuple):
    low: int
    high: int
    last_use: Mark


class Allocation:
    """Memory from the stream-ordered pool.

    Each range of its bytes has its own last use, so that slices can be worked on side by side.
    """

    def __init__(self, device: Device, nbytes: int, name: str, stream: int) -> None:
        # It outlives a capture, so it cannot be a node of the graph.
        queue = new_queue(device) if device.is_capturing(stream) else queue_of(device, stream)
        self.address = device.alloc(nbytes := max(nbytes, 1), name, queue.handle)
        self._device, self._end = device, self.address + nbytes
        self._parts = [_Part(self.address, self._end, queue.mark())]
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

    def _last_uses(self, low: int, high: int) -> set[Mark]:
        return {part.last_use for part in self._parts if part.low < high and low < part.high}

    def wait_for(self, low: int, high: int, stream: int) -> Callable[[Mark], None]:
        """Makes `stream` wait for a range's last uses. Gives what puts a new use in their place."""
        if len(self._parts) > _MOST_PARTS:
            low, high = self.address, self._end
        for use in (earlier := self._last_uses(low, high)):
            use.precede(stream)

        def replace(use: Mark) -> None:
            with self._lock:
                # What another thread has added meanwhile was not waited for, and so stays.
                parts = [part for part in self._parts if part.last_use not in earlier]
                for start, end, old in (part for part in self._parts if part.last_use in earlier):
                    parts += _Part(start, min(end, low), old), _Part(max(start, high), end, old)
                parts.append(_Part(low, high, use))
                self._parts[:] = [part for part in parts if part.low < part.high]
                self._note_streams()

        return replace

    def used_again(self, use: Mark) -> None:
        """On its sole queue, where a use follows all earlier ones."""
        with self._lock:
            if self.sole_queue is use.queue:
                self._parts[:] = [_Part(self.address, self._end, use)]
            else:
                self._parts.append(_Part(self.address, self._end, use))

    def lend(self, low: int, high: int, consumers: dict[int, object]) -> int:
        """A stream that follows all pending work on a range, and lasts as long as the memory.

        PyTorch ignores that, so the streams in `consumers` are made to follow the work too.
        """
        queues = {use.queue for use in self._last_uses(low, high)}
        has_room = len(self.lent_to) < _MOST_LENT_STREAMS
        named = queues.pop() if len(queues) == 1 else None
        if not (named and named.is_alive and (has_room or named.handle in self.lent_to)):
            named = queue_of(self._device, 0)
            self.wait_for(low, high, 0)(named.mark())
        for stream in consumers:
            if stream != named.handle and not self._device.is_capturing(stream):
                for use in self._last_uses(low, high):
                    use.precede(stream)
        with self._lock:
            self.lent_to.update(consumers if has_room else {})
            self.lent_to[named.handle] = named
            self._note_streams()
        return named.handle

    def _note_streams(self) -> None:
        queues = {part.last_use.queue for part in self._parts}
        handles = {*self.lent_to, *(queue.handle for queue in queues)}
        self.is_elsewhere = any(handles)
        self.sole_queue = queues.pop() if len(handles) == len(queues) == 1 else None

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
                for use in self._last_uses(self.address, self._end):
                    use.synchronize()
        self._captured[capture] = stream


def settled_queue(stream: object, *allocations: Allocation) -> Queue | None:
    """That of an `nv.Stream` on which work needs no ordering, only a `note_use` after it."""
    if type(stream) is not Stream:
        return None
    queue = stream._queue
    for allocation in allocations:
        if allocation.sole_queue is not queue:
            return None
    return None if queue.device.is_capturing(queue.handle) else queue


def note_use(queue: Queue, *allocations: Allocation) -> None:
    use = queue.mark()
    for allocation in allocations:
        allocation.used_again(use)


def _free(device: Device, address: int, parts: list[_Part], lent_to: dict[int, object]) -> None:
    """It may run at any time, as in the middle of a capture, whose streams it must not touch."""
    queues = {part.last_use.queue for part in parts}
    touched = {*lent_to, *(queue.handle for queue in queues if queue.is_alive)}

    def is_freed() -> bool:
        if any(map(device.is_capturing, touched)):
            return False
        first, *others = queues
        is_alone = first.is_alive and not others and touched == {first.handle}
        last = first if is_alone else new_queue(device)
        for part in parts:
            part.last_use.precede(last.handle)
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
