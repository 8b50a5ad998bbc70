"""Races between the kernels and copies of different streams (PTX manual, section 8.9.4).

Each stream has a vector clock, which events pass on. Each allocation keeps the bytes that tasks
have touched, until the host has waited for those tasks. A dependent launch also races with the
kernels before it on its own stream, its prerequisites, until its `griddepcontrol.wait`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.errors import KernelError, Place
from nvdsl.sim.engine.lanes import run_starts
from nvdsl.sim.memory.heap import Allocation
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.program import Kernel

#: For each stream, the number of the last task that is known to be complete.
StreamClock = dict[int, int]
#: Takes a cause, a remedy, the position of the access and the buffer's name.
MakeError = Callable[[str, str, int, str], KernelError]

_REMEDY = "Make one stream wait for an event of the other, or put both on one stream."
WAIT_FIRST = "Move the access after `nv.grid_dependency_wait()`, which is `griddepcontrol.wait`."
_ORDINARY_LOAD = "Use an ordinary load: one with `.nc` may be moved above the wait."


class Kind(NamedTuple):
    """A kind of access."""

    writes: bool
    #: Strong at the scope of the GPU, which includes other kernels.
    is_atomic: bool = False
    #: Through the read-only cache.
    read_only: bool = False


_WRITES, _READ_ONLY = (Kind(True), Kind(True, is_atomic=True)), (Kind(False, read_only=True),)


class Footprint:
    """The bytes of an allocation that one task has accessed in one way."""

    def __init__(self, task: Task, kind: Kind, size: int) -> None:
        self.stream, self.number, self.name = task.stream, task.number, task.name
        self.kind, self.size = kind, size
        #: The stream clock that another task learns by acquiring one of this task's flags.
        self.released = task.clock if task.releases else {}
        #: While a kernel runs: by the width of an access, which units it has touched.
        self.units: dict[int, Array] = {}
        #: The bytes within which each instruction has stayed.
        self.sites: dict[Site, tuple[int, int]] = {}
        self._ranges: Array | None = None

    def add(self, units: Array, nbytes: int, site: Site) -> None:
        if nbytes not in self.units:
            self.units[nbytes] = np.zeros(self.size // nbytes, bool)
        first, last = int(units[0]), int(units[-1])
        if last - first + 1 == len(units) and (units[1:] > units[:-1]).all():
            self.units[nbytes][first : last + 1] = True
        else:
            self.units[nbytes][units] = True
            first, last = int(units.min()), int(units.max())
        low, high = self.sites.get(site, (self.size, 0))
        self.sites[site] = min(low, first * nbytes), max(high, (last + 1) * nbytes)
        self._ranges = None

    def first_touched(self, units: Array, nbytes: int) -> tuple[int, int] | None:
        """For a running kernel: which access is the first in the footprint, and at which byte."""
        for width, table in self.units.items():
            offsets = units[:, None] * nbytes + np.arange(0, nbytes, width)
            if (hits := table.take(offsets // width)).any():
                position, piece = np.argwhere(hits)[0]
                return int(position), int(offsets[position, piece])
        return None

    def places(self, offset: int) -> list[tuple[str, Place]]:
        """An instruction that may have accessed the byte."""
        done = "written" if self.kind.writes else "read"
        sites = [site for site, (low, high) in self.sites.items() if low <= offset < high]
        return [(f"{done} here (PTX line {site.ptx.line})", site.place) for site in sites[:1]]

    def cover(self, start: int, stop: int) -> None:
        self._ranges = np.array([start, stop])

    def ranges(self) -> Array:
        """A start and a stop in turn."""
        if self._ranges is None:
            bounds, width = np.array(list(self.sites.values())), min(self.units)
            widest = max(self.units)
            low, high = bounds.min() & -widest, bounds.max() + widest - 1 & -widest
            touched = np.zeros((high - low) // width + 2, bool)
            for nbytes, table in self.units.items():
                part = table[low // nbytes : high // nbytes]
                touched[1:-1] |= part if nbytes == width else part.repeat(nbytes // width)
            self._ranges = low + (run_starts(touched)[1:] - 1) * width
        return self._ranges

    def overlaps(self, starts: Array, nbytes: int) -> Array:
        """For each access, its first byte that is in the footprint, or -1."""
        ranges = self.ranges()
        at = ranges.searchsorted(starts, "right")
        first = np.where(at & 1, starts, ranges.take(at, mode="clip"))
        return np.where((at < len(ranges)) & (first < starts + nbytes), first, -1)


class Task:
    """A launch, a copy or a fill."""

    def __init__(self, order: StreamOrder, stream: int, name: str, kernel: Kernel | None) -> None:
        self.order, self.stream, self.name, self.kernel = order, stream, name, kernel
        features = kernel.features if kernel else set()
        #: Whether any thread has waited, and whether one let the next kernel start before it did.
        self.has_waited = self.launches_dependents_early = False
        self.number = order.latest[stream] = next(order.numbers)
        self.clock = order.clocks[stream] = order.clock(stream) | {stream: self.number}
        self.releases, self.acquires = (
            bool(features & {f"{use} gpu", f"{use} sys"}) for use in ("release", "acquire")
        )
        self.footprints: dict[tuple[Allocation, Kind], Footprint] = {}

    @property
    def overlaps_from(self) -> int:
        """While it runs, the number of the oldest kernel on its stream that may too; else 0."""
        is_dependent = self.kernel and self.kernel.attributes.dependent
        return self.order.overlappable.get(self.stream, 0) if is_dependent else 0

    def may_share_with_prerequisite(self, allocation: Allocation) -> bool:
        """Whether the allocation may lie where a kernel that this one overlaps has a temporary."""
        return 0 < self.overlaps_from <= allocation.last_users.get(self.stream, 0)

    def footprint(self, allocation: Allocation, kind: Kind) -> Footprint:
        if (found := self.footprints.get((allocation, kind))) is None:
            found = self.footprints[allocation, kind] = Footprint(self, kind, len(allocation.data))
            by_stream = self.order.footprints.setdefault(allocation, {})
            by_stream.setdefault(self.stream, {})[found] = found
        return found

    def finish(self) -> None:
        """Compacts the footprints: each replaces an equal one from earlier on its stream."""
        for (allocation, kind), footprint in self.footprints.items():
            key = kind, footprint.ranges().tobytes()
            footprint.units = {}
            own = self.order.footprints.get(allocation, {}).get(self.stream, {})
            if own.pop(footprint, None):
                own.pop(key, None)
                own[key] = footprint
        self.footprints = {}
        passes_on = self.launches_dependents_early or not self.has_waited
        oldest = self.overlaps_from if passes_on and self.overlaps_from else self.number
        self.order.overlappable[self.stream] = oldest if self.kernel else 0

    def read_only_clash(
        self, allocation: Allocation, kind: Kind, units: Array, nbytes: int
    ) -> tuple[Footprint, int, int] | None:
        """As `race`, for bytes that the task both writes and reads through the read-only cache."""
        for other in _READ_ONLY if kind.writes else _WRITES if kind.read_only else ():
            footprint = self.footprints.get((allocation, other))
            if footprint and (found := footprint.first_touched(units, nbytes)):
                return footprint, *found
        return None

    def _concurrent(self, allocation: Allocation) -> list[Footprint]:
        found = []
        for stream, footprints in self.order.footprints.get(allocation, {}).items():
            known = self.clock.get(stream, 0)
            if stream == self.stream and self.overlaps_from:
                known = self.overlaps_from - 1
            known = max(known, self.order.acquired.get(self.stream, {}).get(stream, 0))
            for footprint in reversed(footprints.values()):
                if footprint.number <= known:
                    break
                if footprint.number != self.number:
                    found.append(footprint)
        return found

    def race(
        self,
        allocation: Allocation,
        kind: Kind,
        starts: Callable[[], Array],
        nbytes: int,
        before_wait: Callable[[], Array] | None = None,
    ) -> tuple[Footprint, int, int] | None:
        """Another task's footprint that an access races with, which access, and which byte."""
        for other in self._concurrent(allocation):
            if not (kind.writes or other.kind.writes):
                continue
            early: Array | bool = True
            if other.stream == self.stream and before_wait and not kind.read_only:
                early = before_wait()
            if not np.any(early):
                continue
            if (found := np.where(early, other.overlaps(starts(), nbytes), -1)).max() < 0:
                continue
            if not (kind.is_atomic and other.kind.is_atomic):
                return other, (first := int((found >= 0).argmax())), int(found[first])
            if self.acquires and other.kind.writes:
                # Flags between kernels are followed by task, and not by thread.
                acquired = self.order.acquired
                acquired[self.stream] = _join(acquired.get(self.stream, {}), other.released)
        return None

    def explain(
        self, allocation: Allocation, kind: Kind, race: tuple[Footprint, int, int], make: MakeError
    ) -> KernelError:
        other, position, offset = race
        done = "written" if other.kind.writes else "read"
        cause = (
            f"{'writes' if kind.writes else 'reads'} byte"
            f" {offset - allocation.start + allocation.origin} of `{allocation.name}`, which is"
            f" {done} by {other.name}"
        )
        if other.stream == self.stream:
            cause += ", which may still be running, since this is a dependent launch"
            remedy = _ORDINARY_LOAD if kind.read_only else WAIT_FIRST
        else:
            cause += (
                f" on {_name(other.stream)}, and no event orders that with {_name(self.stream)}"
            )
            remedy = _REMEDY
        error = make(cause, remedy, position, allocation.name)
        error.related += other.places(offset)
        return error

    def move(
        self, allocation: Allocation, start: int, nbytes: int, writes: bool
    ) -> KernelError | None:
        """One side of a copy or a fill."""
        race = self.race(allocation, kind := Kind(writes), lambda: np.array([start]), nbytes)
        self.footprint(allocation, kind).cover(start, start + nbytes)

        def make(cause: str, remedy: str, position: int, buffer: str) -> KernelError:
            return KernelError("race", f"race: {self.name} {cause}", remedy, buffer=buffer)

        return race and self.explain(allocation, kind, race, make)


def _name(stream: int) -> str:
    return f"stream {stream:#x}" if stream else "the default stream"


def _join(one: StreamClock, other: StreamClock) -> StreamClock:
    return one | {stream: n for stream, n in other.items() if n > one.get(stream, 0)}


class StreamOrder:
    """No stream waits for the default one by itself, since all are made non-blocking."""

    def __init__(self) -> None:
        self.numbers = count(1)
        #: For each stream that the host has not waited for, its last task.
        self.latest: StreamClock = {}
        #: What each stream has waited for when work is queued, and acquired when it has run.
        self.clocks: dict[int, StreamClock] = {}
        self.acquired: dict[int, StreamClock] = {}
        #: By stream, the oldest kernel that a dependent launch would overlap; 0 after a copy.
        self.overlappable: StreamClock = {}
        #: By stream, the last task that used memory which is now free. Replaced, never changed.
        self.users_of_freed: StreamClock = {}
        #: By allocation and stream, oldest first.
        self.footprints: weakref.WeakKeyDictionary[Allocation, dict[int, dict[object, Footprint]]]
        self.footprints = weakref.WeakKeyDictionary()

    def clock(self, stream: int) -> StreamClock:
        clock = _join(self.clocks.get(stream, {}), self.acquired.get(stream, {}))
        return {other: number for other, number in clock.items() if other in self.latest}

    def wait(self, stream: int, clock: StreamClock) -> None:
        self.clocks[stream] = _join(self.clock(stream), clock)

    def note_free(self, allocation: Allocation) -> None:
        for stream, footprints in self.footprints.get(allocation, {}).items():
            last = max((each.number for each in footprints.values()), default=0)
            self.users_of_freed = _join(self.users_of_freed, {stream: last})

    def retire(self, clock: StreamClock) -> None:
        """The host has waited for these tasks, so all later work follows them."""
        if not (clock := {stream: n for stream, n in clock.items() if stream in self.latest}):
            return
        for allocation, by_stream in list(self.footprints.items()):
            for stream in by_stream.keys() & clock.keys():
                left = {k: v for k, v in by_stream.pop(stream).items() if v.number > clock[stream]}
                by_stream.update({stream: left} if left else {})
            if not by_stream:
                del self.footprints[allocation]
        self.latest = {stream: n for stream, n in self.latest.items() if n > clock.get(stream, 0)}
        self.overlappable = {k: n for k, n in self.overlappable.items() if k in self.latest}
        self.users_of_freed = {k: n for k, n in self.users_of_freed.items() if k in self.latest}
        for table in self.clocks, self.acquired:
            for stream in [stream for stream in table if not self.clock(stream)]:
                del table[stream]
