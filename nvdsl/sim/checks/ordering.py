"""The terms of PTX's memory consistency model (chapter 8 of its manual), and a launch's clock.

Every access gets an epoch: an integer that packs its agent, the tick of the clock, its scope and
its operation. An agent is a warp or a source of asynchronous work: a warp's `cp.async` copies, its
bulk stores or its wgmmas, or the copies that complete on an mbarrier. With a block and a lane, an
agent makes an author.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

#: An access's strength: weak, or the scope of a strong one. With one GPU, `.sys` is `.gpu`.
WEAK, CTA, CLUSTER, GPU = range(4)
SCOPES = {"cta": CTA, "cluster": CLUSTER, "gpu": GPU, "sys": GPU}
LOAD, STORE, ATOM, RED = range(4)

#: Set in the epochs of asynchronous work, which so compare above all others.
ASYNC = 1 << 62
#: In a clock's entry, the lane that stands for all 32.
ALL_LANES = 32
#: In an epoch of a wgmma, the lane that stands for this warp and the next three.
WARPGROUP_LANE = 1
LANE_BITS = 6
#: The first plane of a clock: reads and copies that are over. See `Timeline.visible`.
OVER = 0
#: So many mbarriers of a block have a column in the clocks, and the others an agent for each 32.
_MBARRIER_COLUMNS, _MBARRIER_AGENTS = 16, 32


class Access(NamedTuple):
    """How memory is accessed."""

    strength: int = WEAK
    acquires: bool = False
    releases: bool = False
    #: An `atom`, and not a `red`.
    returns: bool = False
    #: For asynchronous work, its authors. The lanes are then those that issued it.
    authors: Array | None = None
    #: By TMA or wgmma, which follow threads' writes only after a proxy fence.
    async_proxy: bool = False
    #: By each warp of the lane's warpgroup, as wgmma's B is.
    by_warpgroup: bool = False
    #: By `ld.global.nc`, of bytes that the launch must not write.
    read_only: bool = False


class Epochs(NamedTuple):
    """Epochs taken apart."""

    tick: Array
    block: Array
    agent: Array
    lane: Array


class Timeline:
    """A launch's clock, and the format of its epochs and its vector clocks."""

    def __init__(
        self, blocks: int, warps: int, cluster_size: int, features: set[str], start: Site
    ) -> None:
        self.blocks, self.warps, self.cluster_size = blocks, warps, cluster_size
        #: The instruction of each tick. Tick 0 is before the launch, and blocks start at tick 1.
        self.sites = [start, start]
        self.exited = np.zeros(blocks, bool)
        #: The agent whose only event is the start of its block.
        self.start_agent = warps
        self.agents = warps + 1
        self.first_agent: dict[str, int] = {}
        for feature in ("cp.async", "bulk read", "bulk write", "wgmma", "mbarrier"):
            if feature in features:
                self.first_agent[feature] = self.agents
                self.agents += _MBARRIER_COLUMNS + 1 if feature == "mbarrier" else warps
        self.block_shift = LANE_BITS + (self.agents + _MBARRIER_AGENTS).bit_length()
        self.strength_shift = self.block_shift + blocks.bit_length()
        self.tick_shift = self.strength_shift + 4
        self.author_mask = (1 << self.strength_shift) - 1
        #: An epoch that no access has. It stands for the end of the kernels that this one overlaps.
        self.prerequisites_done = 2 << self.tick_shift | int(self.author(0, self.start_agent, 1))

        #: The plane of threads' writes that are visible. Arrivals that are relaxed, or too narrow
        #: in scope, pass on the first plane alone: CUTLASS frees a stage with one.
        self.visible = int(cluster_size > 1 or "relaxed barrier" in features)
        #: By state space, the plane of the writes that have also passed a proxy fence.
        fenced = [space for space in ("shared", "global") if f"{space} proxy fence" in features]
        self.fenced = {space: plane for plane, space in enumerate(fenced, self.visible + 1)}
        self.planes = self.visible + 1 + len(fenced)

        def scopes(*uses: str) -> list[int]:
            found = (SCOPES[s] for s in SCOPES for use in uses if f"{use} {s}" in features)
            return sorted(set(found))

        #: The scopes at which flags synchronise. Without any, clusters are never in order.
        has_patterns = scopes("release") or "acquiring fence" in features
        self.levels = scopes("release", "acquire") if has_patterns else []
        self.narrowest_scope = min(scopes("strong"), default=GPU)

    def advance(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    @property
    def now(self) -> int:
        return len(self.sites) - 1

    def author(self, block: Array | int, agent: Array | int, lane: Array | int) -> Array:
        return np.asarray(block << self.block_shift | agent << LANE_BITS | lane)

    def moment(self, operation: int, strength: int = WEAK) -> int:
        """An epoch of this tick, without its author."""
        return self.now << self.tick_shift | (operation << 2 | strength) << self.strength_shift

    def epoch(self, authors: Array, operation: int = LOAD) -> Array:
        return authors | self.moment(operation)

    def unpack(self, epochs: Array) -> Epochs:
        return Epochs(
            self.tick_of(epochs), self.block_of(epochs), self.agent_of(epochs), epochs & 31
        )

    def tick_of(self, epochs: Array) -> Array:
        return (epochs & ASYNC - 1) >> self.tick_shift

    def block_of(self, epochs: Array) -> Array:
        return (epochs & self.author_mask) >> self.block_shift

    def agent_of(self, epochs: Array) -> Array:
        return (epochs & (1 << self.block_shift) - 1) >> LANE_BITS

    def strength_of(self, epochs: Array) -> Array:
        return epochs >> self.strength_shift & 3

    def operation_of(self, epochs: Array) -> Array:
        return epochs >> self.strength_shift + 2 & 3

    def words_of(self, epochs: Array) -> Array:
        ticks, index = np.unique(self.tick_of(epochs), return_inverse=True)
        return np.array([self.sites[tick].words for tick in ticks.tolist()])[index]

    def domain(self, blocks: Array, scope: int) -> Array:
        """A number that the blocks within one scope share."""
        return blocks // {CTA: 1, CLUSTER: self.cluster_size, GPU: self.blocks}[scope]

    def distance(self, one: Array, other: Array) -> Array:
        """The narrowest scope that includes both blocks."""
        size = self.cluster_size
        return np.asarray(CTA + (one != other) + (one // size != other // size))

    def feature_of(self, agent: int) -> str:
        """The kind of asynchronous work that an agent does; empty for a warp."""
        return next(
            (name for name, first in reversed(self.first_agent.items()) if agent >= first), ""
        )

    def is_generic_proxy(self, epochs: Array) -> Array:
        """Whether each access was a thread's own, or its `cp.async`."""
        generic = (epochs > 0) & (epochs < ASYNC)
        if first := self.first_agent.get("cp.async"):
            agent = self.agent_of(epochs)
            generic |= (agent >= first) & (agent < first + self.warps)
        return np.asarray(generic)

    def mbarrier_author(self, block: int, number: int) -> int:
        """For the copies that complete on one of a block's mbarriers."""
        agent, lane = number, 0
        if number >= _MBARRIER_COLUMNS:
            agent, lane = divmod(number - _MBARRIER_COLUMNS, 32)
            agent = _MBARRIER_COLUMNS + agent % _MBARRIER_AGENTS
        return ASYNC | int(self.author(block, self.first_agent["mbarrier"] + agent, lane))
