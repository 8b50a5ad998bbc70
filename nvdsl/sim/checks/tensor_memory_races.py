"""Checks each access to tensor memory against the earlier ones (PTX manual, 9.7.16.6).

All of them are asynchronous. `tcgen05.commit` hands a warp's MMAs, copies and shifts to an
mbarrier, and `tcgen05.wait` completes its loads or stores. `tcgen05.fence` is not asked for, since
Triton has none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.ordering import (
    COMPLETED,
    LANE_BITS,
    LOAD,
    STORE,
    TCGEN05,
    TCGEN05_LD,
    TCGEN05_ST,
)
from nvdsl.sim.checks.race_reports import race_report
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch
    from nvdsl.sim.memory.tensor_memory import Window

_FREE = "tcgen05.dealloc"
#: For each kind of work, the earlier work of another warp that need only have been issued.
_PIPELINED = {
    # The manual lists fewer pairs, but CUTLASS and Triton refill scales under an MMA, and
    # FlashAttention-4 overwrites an MMA's A with the next MMA.
    TCGEN05: TCGEN05,
    # CUTLASS's attention hands row maxima to another warp with no wait on either side.
    TCGEN05_LD: TCGEN05_ST,
    # A load that is never waited for or used does no harm.
    _FREE: TCGEN05_LD,
}


class TensorMemoryRaces:
    """Shadow memory, with an epoch for each strip and column.

    The accesses of one call are by one warpgroup of each block, or by one thread.
    """

    def __init__(self, batch: Batch, shape: tuple[int, ...]) -> None:
        self.batch, self.clocks, self.timeline = batch, batch.clocks, batch.launch.timeline
        self.written = np.zeros(shape, int)
        #: The reads since that write, in a table for each agent that can read one strip.
        self.readers: defaultdict[tuple[str, int], Array] = defaultdict(
            lambda: np.zeros(shape, int)
        )
        #: By warp, and then by rank and warp: the other warps' work that its own is queued behind.
        self.behind = np.zeros(
            (batch.size >> 5, batch.launch.cluster_size, self.timeline.warps), int
        )

    def read(self, window: Window, work: str) -> None:
        if not self.batch.launch.checks_races:
            return
        at, epochs = window[:2], self._epochs(window, work, LOAD)
        self._check(window, work, epochs, self.written[at])
        warp = int(window.ids[0]) >> 5
        if work == TCGEN05:
            reader = warp % (2 * self.timeline.warps)
        else:
            reader = warp % self.timeline.warps // 4
        self.readers[work, reader][at] = epochs[:, None]

    def write(self, window: Window, work: str, unchanged: Callable[[], Array]) -> None:
        """`unchanged` says which strips and columns already hold the values."""
        if not self.batch.launch.checks_races:
            return
        at, epochs = window[:2], self._epochs(window, work, STORE)
        earlier = self.written[at]
        if work == TCGEN05_ST and (stored := self._are(earlier, TCGEN05_ST)).any():
            # Triton's warpgroups each store a tile that is too small to share out.
            earlier *= ~(stored & unchanged())
        self._check(window, work, epochs, earlier)
        self._check_readers(window, work, epochs)
        self.written[at] = epochs[:, None]

    def free(self, window: Window) -> None:
        if not self.batch.launch.checks_races:
            return
        self.batch.tick()
        epochs = self.timeline.epoch(self.clocks.threads[window.ids], STORE)
        self._check(window, _FREE, epochs, self.written[window[:2]])
        self._check_readers(window, _FREE, epochs)
        self.written[window[:2]] = 0

    def _epochs(self, window: Window, work: str, operation: int) -> Array:
        return self.timeline.epoch(self.clocks.async_agents(work, window.ids), operation)

    def _are(self, epochs: Array, work: str) -> Array:
        warps = self.timeline.column_of(epochs) - self.timeline.first_column.get(work, -1 << 20)
        return np.asarray((warps >= 0) & (warps < self.timeline.warps))

    def _check_readers(self, window: Window, work: str, epochs: Array) -> None:
        for table in self.readers.values():
            if (earlier := table[window[:2]]).any():
                self._check(window, work, epochs, earlier)
                table[window[:2]] = 0

    def _check(self, window: Window, work: str, epochs: Array, earlier: Array) -> None:
        timeline = self.timeline
        # One warp's work of one kind is in order.
        asked = (earlier != 0) & (
            (earlier ^ epochs[:, None]) & timeline.agent_mask >= 1 << LANE_BITS
        )
        if not asked.any():
            return
        asked[:, 1:] &= earlier[:, 1:] != earlier[:, :-1]
        positions, columns = np.nonzero(asked)
        found, ids = earlier[positions, columns], window.ids[positions]
        bad = np.flatnonzero(~self.clocks.precede(found, ids, COMPLETED))
        if len(bad) and work in _PIPELINED:
            queued = self._queued_behind(found[bad], ids[bad], work)
            if work == TCGEN05_LD:
                # Both are over now: whatever follows this load's issue follows the store too.
                self.written[window[:2]] *= ~np.isin(earlier, found[bad[queued]])
                self.clocks.wait_for_warps(work, ids[bad[queued]] >> 5, timeline.now)
            bad = bad[~queued]
        if len(bad):
            batch, first = self.batch, bad[0]
            position, column = positions[first], window.columns.start + columns[first]
            where = "tensor memory", window.describe(position, column)
            epoch = epochs[position]
            batch.fault(race_report(batch, batch.site, ids[first], epoch, found[first], where, ""))

    def _queued_behind(self, earlier: Array, ids: Array, work: str) -> Array:
        timeline, clocks = self.timeline, self.clocks
        if not (queued := self._are(earlier, _PIPELINED[work])).any():
            return queued
        ticks, blocks, columns, lanes = timeline.unpack(earlier[queued])
        warps, ids = columns - timeline.first_column[_PIPELINED[work]], ids[queued]
        issued = timeline.agent(blocks, warps, lanes) | ticks << timeline.tick_shift
        ordered = clocks.precede(issued, ids, COMPLETED)
        if work == TCGEN05_LD:
            ordered &= (blocks != clocks.block[ids >> 5]) | (warps != clocks.own[ids >> 5])
        elif work == TCGEN05:
            at = ids >> 5, blocks % timeline.cluster_size, warps
            np.maximum.at(self.behind, at, ticks * ordered)
        queued[queued] = ordered
        return queued
