"""What happens before what.

Every access gets a stamp: who made it, and at which tick of the launch's clock. An agent is a warp
or a source of asynchronous work: a warp's `cp.async` copies, its bulk stores or its wgmmas,
or the copies that complete on an mbarrier. Each warp has a vector clock, which holds for each agent
of its cluster the last tick known to be over. Barriers and waits merge these clocks.

Flags in memory order any two threads of the launch, so they are tracked more coarsely: an access
precedes a thread if it was released, and the thread has since acquired a flag written after it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.sim.lanes import Lanes, run_starts
from nvdsl.sim.scalars import Array
from nvdsl.sim.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.batch import Batch

#: How an access takes part in the memory model.
WEAK, STRONG, COMPARE_AND_SWAP = range(3)

#: A clock's second plane holds only what has also passed a proxy fence.
PLAIN, FENCED = range(2)

#: Fences that are followed for a block as a whole.
CLUSTER_RELEASE, TENSOR_MAP_ACQUIRE = range(2)

_LANE_BITS, _AGENT_BITS = 5, 8
_BLOCK_SHIFT = _LANE_BITS + _AGENT_BITS
#: Set in the stamps of asynchronous work, which so compare above all others.
ASYNC = 1 << 62
#: More mbarriers than this in a block share agents, which can only hide a race.
_MBARRIER_AGENTS = 40


class Stamps(NamedTuple):
    """Stamps taken apart."""

    tick: Array
    strength: Array
    block: Array
    agent: Array
    lane: Array


class Timeline:
    """A launch's clock, the format of its stamps, and what its blocks have released."""

    def __init__(self, blocks: int, warps: int, features: set[str], start: Site) -> None:
        self.blocks = blocks
        self.warps = warps
        self.strength_shift = _BLOCK_SHIFT + blocks.bit_length()
        self.tick_shift = self.strength_shift + 2
        self.author_mask = (1 << self.strength_shift) - 1
        #: The instruction of each tick. Tick 0 is before the launch.
        self.sites = [start]
        sizes = {
            "cp.async": warps,
            "bulk read": warps,
            "bulk write": warps,
            "wgmma": warps,
            "mbarrier": _MBARRIER_AGENTS,
        }
        #: Two more columns hold the latest flag that was acquired, and that was merely read.
        self.acquired, self.observed = warps, warps + 1
        self.agents = warps + 2
        self.first_agent: dict[str, int] = {}
        for feature, size in sizes.items():
            if feature in features:
                self.first_agent[feature] = self.agents
                self.agents += size
        self.planes = 2 if features & {"wgmma", "bulk read"} else 1
        #: By scope (the block, the GPU), block and agent.
        self.released: Array | None = None

    def advance(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    @property
    def now(self) -> int:
        return len(self.sites) - 1

    def stamp(self, authors: Array, strength: int = WEAK) -> Array:
        return authors | (self.now << self.tick_shift | strength << self.strength_shift)

    def unpack(self, stamps: Array) -> Stamps:
        return Stamps(
            self.tick_of(stamps),
            self.strength_of(stamps),
            (stamps & self.author_mask) >> _BLOCK_SHIFT,
            stamps >> _LANE_BITS & (1 << _AGENT_BITS) - 1,
            stamps & 31,
        )

    def tick_of(self, stamps: Array) -> Array:
        return (stamps & ASYNC - 1) >> self.tick_shift

    def strength_of(self, stamps: Array) -> Array:
        return stamps >> self.strength_shift & 3

    def feature_of(self, agent: int) -> str:
        """The kind of asynchronous work that an agent does; empty for a warp."""
        return next(
            (name for name, first in reversed(self.first_agent.items()) if agent >= first), ""
        )

    def is_generic_proxy(self, stamps: Array) -> Array:
        """Whether each access was a thread's own, or its `cp.async`."""
        generic = (stamps > 0) & (stamps < ASYNC)
        if first := self.first_agent.get("cp.async"):
            agent = stamps >> _LANE_BITS & (1 << _AGENT_BITS) - 1
            generic |= (agent >= first) & (agent < first + self.warps)
        return np.asarray(generic)

    def mbarrier_agent(self, number: int) -> int:
        return self.first_agent["mbarrier"] + number % _MBARRIER_AGENTS


def author(block: Array | int, agent: Array | int, lane: Array | int) -> Array:
    return np.asarray(block << _BLOCK_SHIFT | agent << _LANE_BITS | lane)


class Clocks:
    """The vector clocks of a batch's warps."""

    def __init__(self, batch: Batch) -> None:
        launch = batch.launch
        self.batch = batch
        self.timeline = timeline = launch.timeline
        self.cluster_size = launch.cluster_size
        warps = np.arange(batch.size >> 5)
        self.block = batch.first_block + warps // timeline.warps
        self.rank = self.block % self.cluster_size
        self.cluster_start = self.block - self.rank
        self.own = warps % timeline.warps
        self.threads = author(self.block[:, None], self.own[:, None], np.arange(32)).ravel()
        self.shape = (timeline.planes, self.cluster_size, timeline.agents)
        self.known = np.zeros((len(warps), *self.shape), np.int32)
        #: When each lane last met each other lane of its warp at a barrier of only some lanes.
        self.met: Array | None = None
        #: Stamps up to this are of a block's own threads, before a barrier of all its threads.
        self.settled = 0
        #: When each block last ran each of those fences.
        self.fences = np.zeros((2, batch.blocks), int)

    def async_authors(self, feature: str, ids: Array) -> Array:
        warps = ids >> 5
        agents = self.timeline.first_agent[feature] + self.own[warps]
        return ASYNC | author(self.block[warps], agents, ids & 31)

    def publish(self, warps: Array) -> Array:
        """What another agent learns by synchronising with each of these warps now."""
        clocks = self.known[warps]
        clocks[np.arange(len(warps)), PLAIN, self.rank[warps], self.own[warps]] = self.timeline.now
        return clocks

    def publish_for_warpgroup(self, warps: Array) -> Array:
        """The same, but each warp's wait for a wgmma speaks for its whole warpgroup.

        That is how CUTLASS frees a stage: one thread of a consumer arrives at an mbarrier.
        """
        clocks = self.publish(warps)
        if first := self.timeline.first_agent.get("wgmma"):
            rows, ranks, own = (
                each[:, None] for each in (np.arange(len(warps)), self.rank[warps], self.own[warps])
            )
            four = (
                rows,
                PLAIN,
                ranks,
                first + np.minimum(own & -4 | np.arange(4), self.timeline.warps - 1),
            )
            clocks[four] = np.maximum(clocks[four], clocks[rows, PLAIN, ranks, first + own])
        return clocks

    def learn(self, warps: Array, clocks: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clocks)

    def complete(self, feature: str, warps: Array, ticks: Array | int) -> None:
        """The warps have waited for their asynchronous work up to these ticks."""
        if feature in self.timeline.first_agent:
            at = self.entry(feature, warps)
            self.known[at] = np.maximum(self.known[at], ticks)

    def entry(self, feature: str, warps: Array) -> tuple[Array, int, Array, Array]:
        return warps, PLAIN, self.rank[warps], self.timeline.first_agent[feature] + self.own[warps]

    def sync_warps(self, warps: Array) -> None:
        self.known[warps, PLAIN, self.rank[warps], self.own[warps]] = self.timeline.now

    def sync_lanes(self, ids: Array, masks: Array) -> None:
        if self.met is None:
            self.met = np.zeros((self.batch.size, 32), np.int32)
        named = masks[:, None] >> np.arange(32, dtype=np.uint32) & 1
        self.met[ids] = np.maximum(self.met[ids], named * self.timeline.now)

    def sync_blocks(self, blocks: Array | None = None) -> None:
        """A barrier of all the threads of these blocks, or of every block."""
        timeline = self.timeline
        by_block = self.known.reshape(-1, timeline.warps, *self.shape)
        chosen = slice(None) if blocks is None else blocks
        joined = by_block[chosen].max(axis=1)
        ranks = self.rank[:: timeline.warps][chosen]
        joined[np.arange(len(joined)), PLAIN, ranks, : timeline.warps] = timeline.now
        by_block[chosen] = joined[:, None]
        if blocks is None and self.cluster_size == 1:
            self.settled = (timeline.now + 1 << timeline.tick_shift) - 1

    def proxy_fence(self, warps: Array) -> None:
        if self.timeline.planes > 1:
            self.known[warps, FENCED] = self.publish(warps)[:, PLAIN]

    def note_fence(self, kind: int, warps: Array) -> None:
        self.fences[kind, warps // self.timeline.warps] = self.timeline.now

    def release(self, warps: Array, scope: str) -> None:
        timeline = self.timeline
        if scope != "cta":
            self.note_fence(CLUSTER_RELEASE, warps)
        if timeline.released is None:
            timeline.released = np.zeros((2, timeline.blocks, timeline.agents), np.int32)
        starts = run_starts(self.cluster_start[warps])
        clocks = np.maximum.reduceat(self.publish(warps)[:, PLAIN], starts)
        blocks = self.cluster_start[warps[starts], None] + np.arange(self.cluster_size)
        for table in timeline.released[: 1 if scope == "cta" else 2]:
            table[blocks] = np.maximum(table[blocks], clocks)

    def observe(self, ids: Array, ticks: Array, acquires: bool) -> None:
        """The lanes have read flags that were written at these ticks."""
        column = self.timeline.acquired if acquires else self.timeline.observed
        np.maximum.at(self.known[:, PLAIN, 0, column], ids >> 5, ticks.astype(np.int32))

    def fence(self, lanes: Lanes, scope: str, releases: bool, acquires: bool) -> None:
        if acquires:
            self.observe(
                lanes.warps << 5, self.known[lanes.warps, PLAIN, 0, self.timeline.observed], True
            )
        if releases:
            self.release(lanes.warps, scope)

    def precede(self, stamps: Array, ids: Array, plane: int = PLAIN) -> Array:
        """Whether each stamped access happens before what the lane beside it does now."""
        timeline, warps = self.timeline, ids >> 5
        tick, _, block, agent, lane = timeline.unpack(stamps)
        rank = block - self.cluster_start.take(warps)
        near = rank.view(np.uint64) < self.cluster_size
        row = (warps * timeline.planes + plane) * self.cluster_size + rank * near
        ordered: Array = near & (self.known.take(row * timeline.agents + agent) >= tick)
        if plane == FENCED or ordered.all():
            return ordered
        same_block = block == self.block[warps]
        same_warp = same_block & (agent == self.own[warps])
        ordered |= same_warp & (lane == ids & 31)
        if self.met is not None:
            ordered |= same_warp & (self.met[ids, lane] >= tick)
        if timeline.released is not None:
            released = timeline.released[1 - same_block, block, agent]
            acquired = self.known[warps, PLAIN, 0, timeline.acquired]
            ordered |= np.minimum(released, acquired) >= tick
        return ordered
