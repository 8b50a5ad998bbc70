"""Where a replay's time went: the units' busy cycles and the warps' stalls."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from nvdsl.estimator.replay.state import TENSOR, Cause, Warp
from nvdsl.estimator.replay.timeline import Timeline
from nvdsl.estimator.results import TENSOR_CORES
from nvdsl.estimator.sass.flow import Step


class Snapshot(NamedTuple):
    time: float
    busy: list[float]
    stalls: dict[tuple[str, Step, Cause], float]
    totals: dict[str, float]


class Accounts:
    def __init__(self, units: int, mma_role: str | None, timeline: Timeline) -> None:
        self.mma_role, self.timeline = mma_role, timeline
        #: The tensor cores that one warp feeds: its scheduler's, or with tcgen05 whole SMs'.
        self.fed = 1
        #: When each unit will have served all that it has been asked, and how long it has served.
        self.free = [0.0] * units
        self.busy = [0.0] * units
        #: By role, instruction and cause. The tensor cores' idle time counts as a role's.
        self.stalls: dict[tuple[str, Step, Cause], float] = defaultdict(float)
        #: "flops", "ops", "l2 bytes", "dram bytes", and by role the cycles of instructions.
        self.totals: dict[str, float] = defaultdict(float)
        #: By scheduler, the end of the idle time that has been charged to some warp.
        self._charged: dict[int, float] = defaultdict(float)

    def serve(self, unit: int, now: float, cycles: float, credit: float = 0) -> float:
        """Queues work at a unit, and gives the time at which it is done.

        With `credit`, it may use that much of the unit's recent idle time.
        """
        self.busy[unit] += cycles
        self.free[unit] = done = max(self.free[unit], now - credit) + cycles
        return done

    def stall(self, warp: Warp, step: Step, cause: Cause, start: float, end: float) -> float:
        """Charges a wait, if `end` is the later, and gives the time at which the warp goes on."""
        if end <= start:
            return start
        self.stalls[warp.role, step, cause] += end - start
        if warp.role == self.mma_role:
            self.note_idle(warp, step, cause, start, end)
        if warp.track:
            self.timeline.wait(warp.track, start, end, cause.awaited, step)
        return end

    def note_idle(self, warp: Warp, step: Step, cause: Cause, start: float, end: float) -> None:
        """Charges a warp that could issue MMAs with the time in which its tensor core has none."""
        scheduler = warp.scheduler if self.fed == 1 else warp.block.sm
        start = max(start, self.free[scheduler + TENSOR], self._charged[scheduler])
        if end > start:
            self.stalls[TENSOR_CORES, step, cause] += (end - start) * self.fed
            self._charged[scheduler] = end

    def snapshot(self, now: float) -> Snapshot:
        time = now + self.timeline.skipped
        return Snapshot(time, self.busy.copy(), self.stalls.copy(), self.totals.copy())

    def repeat(self, start: Snapshot, end: Snapshot, ops: float, now: float, label: str) -> None:
        """Adds what happened between two snapshots, as often as makes up `ops`."""
        times = ops / (end.totals["ops"] - start.totals.get("ops", 0))
        served = [after - before for before, after in zip(start.busy, end.busy, strict=True)]
        self.busy[:] = [total + more * times for total, more in zip(self.busy, served, strict=True)]
        for key, total in end.stalls.items():
            self.stalls[key] += (total - start.stalls.get(key, 0)) * times
        for name, total in end.totals.items():
            self.totals[name] += (total - start.totals.get(name, 0)) * times
        # A queue that is still filling lets a sample run faster than its unit can for long.
        self.timeline.skip(now, max(end.time - start.time, *served) * times, label)
