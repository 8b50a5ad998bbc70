"""The terms of PTX's memory consistency model (chapter 8 of its manual), and a launch's clock.

An agent is whatever accesses memory: a thread, or its `cp.async` copies, its bulk stores, its
warp's wgmmas or tcgen05 work, or the copies that complete on one mbarrier. It is named by a block,
a lane, and a column of the vector clocks, which is one for each warp and each kind of asynchronous
work.

As in FastTrack, an access is recorded as an epoch: one integer that packs its agent, the tick of
the launch's clock, its scope and its operation.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

#: Weak, or the scope of a strong access (sections 8.4 and 8.5). With one GPU, `.sys` is `.gpu`.
WEAK, CTA, CLUSTER, GPU = range(4)
SCOPES = {"cta": CTA, "cluster": CLUSTER, "gpu": GPU, "sys": GPU}
LOAD, STORE, ATOM, RED = range(4)

#: Set in the epochs of asynchronous work, so that they compare above all others.
ASYNC = 1 << 62
#: In a clock's entry, the lane that stands for all 32.
ALL_LANES = 32
#: In an epoch of a wgmma, the lane that stands for this warp and the next three.
WARPGROUP_LANE = 1
LANE_BITS = 6
#: A clock has a part for each proxy (section 8.6). This first part says only that an access is
#: complete, which is enough for a later write to follow a read or a copy.
COMPLETED = 0
#: A block's first 16 mbarriers have a column each. Later ones go 32 to a column, in the graph.
_MBARRIER_DENSE_COLUMNS, _MBARRIER_SPARSE_COLUMNS = 16, 32
#: The kinds of asynchronous work. `TCGEN05` is what a commit tracks: MMAs, copies and shifts.
TCGEN05, TCGEN05_LD, TCGEN05_ST = "tcgen05", "tcgen05.ld", "tcgen05.st"
_WORK = ("cp.async", "bulk read", "bulk write", "wgmma", TCGEN05, TCGEN05_LD, TCGEN05_ST)


class Access(NamedTuple):
    """How memory is accessed."""

    strength: int = WEAK
    acquires: bool = False
    releases: bool = False
    #: An `atom`, and not a `red`.
    returns: bool = False
    #: For asynchronous work, its agents. The lanes are then those that issued it.
    agents: Array | None = None
    #: By TMA or a tensor core, which see threads' writes only after a proxy fence (section 8.6).
    async_proxy: bool = False
    #: By each warp of the lane's warpgroup, as wgmma's B is.
    by_warpgroup: bool = False
    #: By a pair's tensor cores. Each reads its own block's memory, so a write that is complete and
    #: has passed a proxy fence needs no release at the cluster's scope.
    by_pair: bool = False
    #: By `ld.global.nc`, of bytes that the launch must not write.
    read_only: bool = False


class Epochs(NamedTuple):
    """Epochs taken apart."""

    tick: Array
    block: Array
    column: Array
    lane: Array


class Timeline:
    """A launch's clock, which ticks at each access, and the bit layout of its epochs."""

    def __init__(
        self, blocks: int, warps: int, cluster_size: int, features: set[str], start: Site
    ) -> None:
        self.blocks, self.warps, self.cluster_size = blocks, warps, cluster_size
        #: The instruction of each tick. Tick 0 is before the launch, and blocks start at tick 1.
        self.sites = [start, start]
        self.exited = np.zeros(blocks, bool)
        #: The column whose only event is the start of its block.
        self.start_column = warps
        self.columns = warps + 1
        self.first_column: dict[str, int] = {}
        for feature in (*_WORK, "mbarrier"):
            if feature in features:
                self.first_column[feature] = self.columns
                self.columns += _MBARRIER_DENSE_COLUMNS + 1 if feature == "mbarrier" else warps
        self.block_shift = LANE_BITS + (self.columns + _MBARRIER_SPARSE_COLUMNS).bit_length()
        self.strength_shift = self.block_shift + blocks.bit_length()
        self.tick_shift = self.strength_shift + 4
        self.agent_mask = (1 << self.strength_shift) - 1
        #: An epoch that no access has. It stands for the end of the kernels that this one overlaps.
        self.prerequisites_done = 2 << self.tick_shift | int(self.agent(0, self.start_column, 1))

        #: The part of a clock for writes that are visible through the generic proxy. An arrival
        #: that is relaxed, or too narrow in scope, passes on only `COMPLETED`, as when CUTLASS
        #: frees a stage. In a kernel that can have no such arrival the two are one part, and this
        #: is 0.
        self.generic_proxy = int(cluster_size > 1 or "relaxed barrier" in features)
        #: By state space, the part for writes that have also passed a `fence.proxy.async`.
        fenced = [space for space in ("shared", "global") if f"{space} proxy fence" in features]
        self.async_proxies = {
            space: proxy for proxy, space in enumerate(fenced, self.generic_proxy + 1)
        }
        self.proxies = self.generic_proxy + 1 + len(fenced)
        #: The part that a relaxed or narrow arrival passes on besides `COMPLETED`, or 0.
        self.pair_proxy = self.async_proxies.get("shared", 0) * ("tcgen05 cta_group::2" in features)

        def scopes(*uses: str) -> list[int]:
            found = (SCOPES[s] for s in SCOPES for use in uses if f"{use} {s}" in features)
            return sorted(set(found))

        #: The scopes at which this kernel's releases and acquires synchronise. With none, no access
        #: is ordered with one of another cluster.
        has_patterns = scopes("release") or "acquiring fence" in features
        self.levels = scopes("release", "acquire") if has_patterns else []
        self.narrowest_scope = min(scopes("strong"), default=GPU)

    def advance(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites) - 1

    @property
    def now(self) -> int:
        return len(self.sites) - 1

    def agent(self, block: Array | int, column: Array | int, lane: Array | int) -> Array:
        return np.asarray(block << self.block_shift | column << LANE_BITS | lane)

    def timestamp(self, operation: int, strength: int = WEAK) -> int:
        """An epoch of this tick, without its agent."""
        return self.now << self.tick_shift | (operation << 2 | strength) << self.strength_shift

    def epoch(self, agents: Array, operation: int = LOAD) -> Array:
        return agents | self.timestamp(operation)

    def unpack(self, epochs: Array) -> Epochs:
        return Epochs(
            self.tick_of(epochs), self.block_of(epochs), self.column_of(epochs), epochs & 31
        )

    def tick_of(self, epochs: Array) -> Array:
        return (epochs & ASYNC - 1) >> self.tick_shift

    def block_of(self, epochs: Array) -> Array:
        return (epochs & self.agent_mask) >> self.block_shift

    def column_of(self, epochs: Array) -> Array:
        return (epochs & (1 << self.block_shift) - 1) >> LANE_BITS

    def strength_of(self, epochs: Array) -> Array:
        return epochs >> self.strength_shift & 3

    def operation_of(self, epochs: Array) -> Array:
        return epochs >> self.strength_shift + 2 & 3

    def words_of(self, epochs: Array) -> Array:
        ticks, index = np.unique(self.tick_of(epochs), return_inverse=True)
        return np.array([self.sites[tick].words for tick in ticks.tolist()])[index]

    def domain(self, blocks: Array, scope: int) -> Array:
        """A number that two blocks share if this scope includes them both."""
        return blocks // {CTA: 1, CLUSTER: self.cluster_size, GPU: self.blocks}[scope]

    def distance(self, one: Array, other: Array) -> Array:
        """The narrowest scope that includes both blocks."""
        size = self.cluster_size
        return np.asarray(CTA + (one != other) + (one // size != other // size))

    def feature_of(self, column: int) -> str:
        """The kind of asynchronous work that an column does; empty for a warp."""
        return next(
            (name for name, first in reversed(self.first_column.items()) if column >= first), ""
        )

    def is_generic_proxy(self, epochs: Array) -> Array:
        """Whether each access was a thread's own, or its `cp.async`."""
        generic = (epochs > 0) & (epochs < ASYNC)
        if first := self.first_column.get("cp.async"):
            column = self.column_of(epochs)
            generic |= (column >= first) & (column < first + self.warps)
        return np.asarray(generic)

    def mbarrier_agent(self, block: int, number: int) -> int:
        """The agent of the copies that complete on one of a block's mbarriers."""
        column, lane = number, 0
        if number >= _MBARRIER_DENSE_COLUMNS:
            column, lane = divmod(number - _MBARRIER_DENSE_COLUMNS, 32)
            column = _MBARRIER_DENSE_COLUMNS + column % _MBARRIER_SPARSE_COLUMNS
        return ASYNC | int(self.agent(block, self.first_column["mbarrier"] + column, lane))
