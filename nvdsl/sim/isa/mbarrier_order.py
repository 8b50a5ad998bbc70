"""The happens-before edges from an mbarrier's arrivals to its waits (PTX manual, 8.9.4)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.clocks import Clock
from nvdsl.sim.checks.flags import Fences
from nvdsl.sim.checks.ordering import CLUSTER, COMPLETED, CTA, Access
from nvdsl.sim.engine.lanes import lengths, run_starts
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch


class MbarrierOrder:
    """The clocks of a batch's mbarriers.

    The one at a barrier's slot is what a wait at the block's scope learns. In a cluster, the next
    slot has what other blocks have released, which a wait at the cluster's scope learns too.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch, self.clocks = batch, batch.clocks
        self.slots: dict[int, int] = {}
        self.width = 1 + (batch.launch.cluster_size > 1)
        #: What the arrivals so far have published, and what they had when the last phase ended.
        self.pending, self.published = self.clocks.empty(0), self.clocks.empty(0)

    def reset(self, offset: int) -> int:
        """Gives the slot of a new barrier."""
        slot = self.slots.setdefault(offset, self.width * len(self.slots))
        if slot >= (size := len(self.pending.rows)):
            grown = [self.clocks.empty(2 * size + 16) for _ in range(2)]
            for new, old in zip(grown, (self.pending, self.published), strict=True):
                new.put(slice(size), old, slice(size))
            self.pending, self.published = grown
        both = slice(slot, slot + self.width)
        self.pending.rows[both] = self.pending.nodes[:, both] = 0
        self.end_phase(slot)
        return slot

    def end_phase(self, slot: int) -> None:
        both = slice(slot, slot + self.width)
        self.published.put(both, self.pending, both)

    def arrive(self, ids: Array, slots: Array, remote: Array, access: Access) -> None:
        """The lanes are grouped by barrier. `remote` says which are of another block."""
        if remote.any() and not remote.all():
            for part in remote, ~remote:
                self.arrive(ids[part], slots[part], remote[part], access)
            return
        clocks, starts, is_remote = self.clocks, run_starts(slots), bool(remote[0])
        clock, slots, needed = clocks.publish(ids, slots), slots[starts], CTA + is_remote
        self._extend_to_warpgroups(clock)
        if access.strength < needed or not access.releases:
            clocks.hide_writes(clock)
            if access.strength >= needed and clocks.timeline.levels:
                fenced = clocks.graph.reduce(self.batch.unit(Fences).fenced(ids, needed), starts)
                clocks.add(self.pending, slots + is_remote, Clock(clock.rows, fenced))
        elif is_remote:
            clocks.add(self.pending, slots + 1, clock)
            clocks.hide_writes(clock)
        clocks.add(self.pending, slots, clock)

    def _extend_to_warpgroups(self, clock: Clock) -> None:
        """A warp's wait for a wgmma holds for all four: in CUTLASS, one thread frees a stage."""
        timeline = self.clocks.timeline
        if first := timeline.first_column.get("wgmma"):
            ticks = clock.rows[:, COMPLETED, :, first : first + timeline.warps]
            latest = np.maximum.reduceat(ticks, np.arange(0, timeline.warps, 4), axis=2)
            ticks[:] = latest.repeat(4, axis=2)[:, :, : timeline.warps]

    def complete_copies(self, slots: Array, agents: Array) -> None:
        clocks, timeline = self.clocks, self.clocks.timeline
        _, blocks, columns, _ = timeline.unpack(agents)
        if (dense := columns < timeline.columns - 1).any():
            at = slots[dense], COMPLETED, blocks[dense] % timeline.cluster_size, columns[dense]
            self.pending.rows[at] = timeline.now
        if len(slots := slots[~dense]):
            agents = agents[~dense, None] & timeline.agent_mask
            ticks, nodes = np.full(agents.shape, timeline.now), self.pending.nodes
            nodes[:, slots] = clocks.with_entries(nodes[:, slots], agents, ticks)

    def complete_cp_async(self, ids: Array, slots: Array) -> None:
        """CUTLASS hands such copies to wgmma with no proxy fence, so every proxy advances."""
        clocks, timeline = self.clocks, self.clocks.timeline
        agents = clocks.work_agents("cp.async", ids)
        starts = run_starts(slots * self.batch.size + (ids >> 5))
        counts = lengths(starts, len(ids))
        whole = counts == clocks.width[ids[starts] >> 5]
        at = starts[whole]
        ranks, columns = clocks.rank[ids[at] >> 5], timeline.column_of(agents[at])
        self.pending.rows[slots[at], :, ranks, columns] = timeline.now
        if len(at := np.flatnonzero(~whole.repeat(counts))):
            ticks, nodes = np.full((len(at), 1), timeline.now), self.pending.nodes
            added = np.zeros((timeline.proxies, len(at)), np.int32)
            added = clocks.with_entries(added, agents[at, None], ticks, timeline.proxies)
            starts = run_starts(slots := slots[at])
            added = clocks.graph.reduce(added, starts)
            nodes[:, slots[starts]] = clocks.graph.join(nodes[:, slots[starts]], added)

    def wait(self, ids: Array, slots: Array, access: Access) -> None:
        clocks, starts = self.clocks, run_starts(slots)
        index = np.arange(len(starts)).repeat(lengths(starts, len(ids)))
        for needed in (CTA, CLUSTER)[: min(self.width, access.strength)]:
            if access.acquires:
                clocks.learn(ids, self.published, slots + (needed - CTA))
                continue
            clock = self.published.take(slots[starts] + (needed - CTA))
            if "acquiring fence" in self.batch.launch.kernel.features:
                nodes = clocks.as_nodes(clock, ids[starts] >> 5)
                self.batch.unit(Fences).observe(ids, nodes[:, index], needed)
            if needed == CTA:
                clocks.hide_writes(clock)
                clocks.learn(ids, clock, index)
