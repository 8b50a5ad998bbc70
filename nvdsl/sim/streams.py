"""Streams and events. Work runs as soon as it is queued, and stays queued only if it must wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from nvdsl.errors import DeviceError
from nvdsl.sim.launch import Launch
from nvdsl.sim.scheduler import Outcome


@dataclass
class Marker:
    """One recording of an event."""

    reached: bool = False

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
        stream = self._checked(stream)
        self._queues.setdefault(stream, deque()).append(work)
        if stream == 0:
            self.run_until(lambda: self.is_idle(0))
        else:
            self.run_until(lambda: self.is_idle(stream), parks=True)

    def run_until(self, finished: Callable[[], bool], parks: bool = False) -> None:
        """With `parks`, a launch that waits for memory to change is left for later."""
        while not finished():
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
                self._guarded(stream, launch.give_up)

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
            raise

    def _pop(self, stream: int) -> None:
        self._queues[stream].popleft()
        if not self._queues[stream]:
            del self._queues[stream]
        while self._when_idle and not self._queues:
            self._when_idle.pop()()
