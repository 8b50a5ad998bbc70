"""Streams and events. Work runs as soon as it is queued, and stays queued only if it must wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from nvdsl import config
from nvdsl.errors import DeviceError
from nvdsl.sim.checks.stream_order import StreamClock, StreamOrder, Task
from nvdsl.sim.engine.launch import Launch
from nvdsl.sim.engine.program import Kernel
from nvdsl.sim.engine.scheduler import Outcome


@dataclass
class Marker:
    """One recording of an event."""

    reached: bool = False
    clock: StreamClock = field(default_factory=dict)

    def reach(self) -> None:
        self.reached = True


#: A `Marker` in a queue is a wait for it.
Work = Launch | Marker | Callable[[], None]

#: CUDA's other names for the default stream.
_DEFAULT_HANDLES = (0, 1, 2)


class Streams:
    def __init__(self) -> None:
        self._handles = count(0x100)
        self._live: set[int] = set()
        self._queues: dict[int, deque[Work]] = {}
        self._when_idle: list[Callable[[], None]] = []
        self.events: dict[int, Marker] = {}
        self.order = StreamOrder()
        self._is_stopped = False

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """At a breakpoint. More work would run the stopped launch from inside itself."""
        self._is_stopped = True
        try:
            yield
        finally:
            self._is_stopped = False

    def _refuse_if_stopped(self) -> None:
        if self._is_stopped:
            raise DeviceError(
                "the simulator is stopped at a breakpoint, and can do nothing else",
                "Look at the kernel's own variables, or `continue`.",
            )

    def create(self) -> int:
        self._live.add(stream := next(self._handles))
        return stream

    def destroy(self, stream: int) -> None:
        self._live.discard(self._checked(stream))

    def create_event(self) -> int:
        self.events[event := next(self._handles)] = Marker(reached=True)
        return event

    def marker(self, event: int) -> Marker:
        if event not in self.events:
            raise DeviceError(f"{event:#x} is not a live event")
        return self.events[event]

    def record(self, event: int, stream: int) -> None:
        self.marker(event)
        self.events[event] = marker = Marker(clock=self.order.clock(self._checked(stream)))
        self.submit(stream, marker.reach)

    def wait(self, event: int, stream: int) -> None:
        self.order.wait(self._checked(stream), self.marker(event).clock)
        self.submit(stream, self.marker(event))

    def synchronize(self, stream: int | None) -> None:
        self.run_until(lambda: self.is_idle(stream))
        order = self.order
        order.retire(order.latest if stream is None else order.clock(self._checked(stream)))

    def synchronize_event(self, event: int) -> None:
        marker = self.marker(event)
        self.run_until(lambda: marker.reached)
        self.order.retire(marker.clock)

    def task(self, stream: int, name: str, kernel: Kernel | None = None) -> Task | None:
        """For the work that is queued next, if races are checked."""
        stream = self._checked(stream)
        return Task(self.order, stream, name, kernel) if config.sim_checks() else None

    def _checked(self, stream: int) -> int:
        if stream not in self._live and stream not in _DEFAULT_HANDLES:
            raise DeviceError(f"{stream:#x} is not a live stream")
        return stream if stream in self._live else 0

    def is_idle(self, stream: int | None = None) -> bool:
        return not self._queues if stream is None else self._checked(stream) not in self._queues

    def when_idle(self, action: Callable[[], None]) -> None:
        if self._queues:
            self._when_idle.append(action)
        else:
            action()

    def submit(self, stream: int, work: Work) -> None:
        self._refuse_if_stopped()
        stream = self._checked(stream)
        self._queues.setdefault(stream, deque()).append(work)
        if stream == 0:
            self.run_until(lambda: self.is_idle(0))
        else:
            self.run_until(lambda: self.is_idle(stream), parks=True)

    def run_until(self, finished: Callable[[], bool], parks: bool = False) -> None:
        """With `parks`, a launch that spins on memory stays queued: another stream may free it."""
        while not finished():
            self._refuse_if_stopped()
            moved = [self._step(stream) for stream in list(self._queues)]
            if Outcome.DONE in moved:
                continue
            stuck = [
                (stream, queue[0])
                for stream, queue in self._queues.items()
                if isinstance(queue[0], Launch) and not (parks and queue[0].polls_memory)
            ]
            if not stuck:
                return
            if Outcome.BUSY not in moved:
                stream, launch = stuck[0]
                self._guarded(stream, launch.report_deadlock)

    def _step(self, stream: int) -> Outcome:
        """Runs the work at the head of a stream. A launch that changed memory is still BUSY."""
        work = self._queues[stream][0]
        if isinstance(work, Marker) and not work.reached:
            return Outcome.STUCK
        if isinstance(work, Launch):
            changes = work.changes
            outcome = self._guarded(stream, work.advance)
            if outcome is not Outcome.DONE:
                return Outcome.BUSY if work.changes != changes else outcome
        self._pop(stream)
        if callable(work):
            work()
        return Outcome.DONE

    def _guarded(self, stream: int, action: Callable[[], Outcome | None]) -> Outcome:
        """A launch that fails or is interrupted is dropped, and the stream stays usable."""
        try:
            return action() or Outcome.BUSY
        except BaseException:
            self._pop(stream)
            if self.is_idle(stream):
                self.order.retire(self.order.clock(stream))
            raise

    def _pop(self, stream: int) -> None:
        work = self._queues[stream].popleft()
        if isinstance(work, Launch) and work.task:
            work.task.finish()
        if not self._queues[stream]:
            del self._queues[stream]
        while self._when_idle and not self._queues:
            self._when_idle.pop()()
        if isinstance(work, Launch):
            work.on_end()
