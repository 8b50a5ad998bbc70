"""Release and acquire patterns on flags in memory (PTX manual, sections 8.8 and 8.9.4).

A strong store starts a release sequence, and atomics continue it. A release and an acquire of one
sequence synchronise if each one's scope includes the other's thread. So a sequence has a clock for
each block, one for each cluster and one for the GPU: these are its levels.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.ordering import CTA, Access, Timeline
from nvdsl.sim.engine.lanes import lengths, run_starts
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch


class NodeMap(dict[int, bytes]):
    """A node for each proxy, by an integer key. Lists would keep the cycle collector busy."""

    def fetch(self, keys: Array, proxies: int) -> Array:
        if not self:
            return np.zeros((proxies, len(keys)), np.int32)
        keys, index = np.unique(keys, return_inverse=True)
        found = b"".join(map(self.get, keys.tolist(), repeat(bytes(4 * proxies))))
        return np.frombuffer(found, np.int32).reshape(-1, proxies).T[:, index]

    def store(self, keys: Array, nodes: Array) -> None:
        at = np.flatnonzero(nodes.any(axis=0))
        rows = np.ascontiguousarray(nodes[:, at].T, np.int32).view(f"V{4 * len(nodes)}")
        self.update(zip(keys[at].tolist(), rows.ravel().tolist(), strict=True))

    def discard(self, keys: Array) -> None:
        for key in keys.tolist() if self else ():
            self.pop(key, None)


def empty_patterns(timeline: Timeline, count: int) -> Array:
    """Room for so many barriers to pass on `Fences.patterns`."""
    return np.zeros((2 * len(timeline.levels) * timeline.proxies, count), np.int32)


class Fences:
    """The release and acquire patterns that a batch's threads have begun, at each level.

    A fence begins a release pattern, which a relaxed write completes. A relaxed read begins an
    acquire pattern, which a fence completes. The manual keeps a pattern within one thread, but
    CUDA's samples put a barrier between the fence and another thread's access to the flag, so
    barriers pass begun patterns on.
    """

    def __init__(self, batch: Batch) -> None:
        self.clocks = clocks = batch.clocks
        self.levels = levels = clocks.timeline.levels
        self.can_acquire = "acquiring fence" in batch.launch.kernel.features
        #: By lane: `released` is its clock at its last releasing fence, and `observed` what its
        #: next acquiring fence will learn.
        self.patterns = empty_patterns(clocks.timeline, batch.size)
        tables = self.patterns.reshape(2, len(levels), *clocks.nodes.shape)
        self.released, self.observed = (dict(zip(levels, each, strict=True)) for each in tables)
        self.ticks = {level: np.zeros(batch.size, int) for level in levels}
        #: The warps with patterns that the rest of their block may lack.
        self.ahead = np.zeros(batch.size >> 5, bool)
        #: Patterns may also be two accesses to one location, with no fence. These are by the
        #: segment and the level, and then by the location and the thread.
        self.releases: defaultdict[tuple[ReleaseSequences, int], NodeMap] = defaultdict(NodeMap)
        self.reads: defaultdict[tuple[ReleaseSequences, int], NodeMap] = defaultdict(NodeMap)

    def fence(self, ids: Array, scope: int, releases: bool, acquires: bool) -> None:
        clocks, levels = self.clocks, [level for level in self.levels if level <= scope]
        for level in levels * acquires:
            clocks.learn_nodes(ids, self.observed[level][:, ids])
            self.observed[level][:, ids] = 0
        if releases and levels:
            nodes = clocks.snapshot(ids, itself=False)
            for level in levels:
                self.released[level][:, ids], self.ticks[level][ids] = nodes, clocks.timeline.now
            self.ahead[ids >> 5] = True

    def publish(self, ids: Array, starts: Array, scope: int = CTA) -> Array:
        """The patterns of each run of lanes, joined, as far as they hold throughout the scope."""
        released = [self.fenced(ids, level) * (level >= scope) for level in self.levels]
        observed = [self.observed[level][:, ids] * (level >= scope) for level in self.levels]
        return self.clocks.graph.reduce(np.concatenate(released + observed), starts)

    def learn(self, ids: Array, patterns: Array) -> None:
        if patterns.any():
            self.patterns[:, ids] = self.clocks.graph.join(self.patterns[:, ids], patterns)
            self.ahead[ids >> 5] = True

    def sync(self, ids: Array, starts: Array) -> None:
        """A barrier for each run of lanes."""
        counts = lengths(starts, len(ids))
        self.patterns[:, ids] = self.publish(ids, starts).repeat(counts, axis=1)
        for ticks in self.ticks.values():
            ticks[ids] = 0

    def sync_whole(self, units: Array, warps: int) -> None:
        """A barrier for each of these warps or blocks, which have so many warps."""
        ahead, width = self.ahead.reshape(-1, warps), 32 * warps
        if len(units := units[ahead[units].any(axis=1)]):
            ids = (units[:, None] * width + np.arange(width)).ravel()
            self.sync(ids, np.arange(0, len(ids), width))
            ahead[units] = warps < self.clocks.timeline.warps

    def _level(self, scope: int) -> int | None:
        return next((level for level in self.levels if level >= scope), None)

    def fenced(self, ids: Array, scope: int) -> Array:
        """Each lane's clock at its last releasing fence of at least that scope."""
        if (level := self._level(scope)) is None:
            return np.zeros_like(self.clocks.nodes[:, ids])
        agents, ticks = self.clocks.threads[ids, None], self.ticks[level][ids, None]
        return self.clocks.with_entries(self.released[level][:, ids], agents, ticks)

    def observe(self, ids: Array, nodes: Array, scope: int) -> None:
        """The lanes will learn these at an acquiring fence of at least that scope."""
        if self.can_acquire and (level := self._level(scope)):
            table = self.observed[level]
            table[:, ids] = self.clocks.graph.join(table[:, ids], nodes)
            self.ahead[ids >> 5] = True


class ReleaseSequences:
    """The release sequences in one segment of memory, each of which has a number."""

    def __init__(self) -> None:
        self.count = 0
        self.heads: defaultdict[int, NodeMap] = defaultdict(NodeMap)

    def start(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count) + 1

    def _released(
        self, fences: Fences, ids: Array, own: Array, access: Access, level: int
    ) -> Array:
        """What each lane's write adds to its sequence."""
        clocks = fences.clocks
        if access.releases and level <= access.strength:
            return clocks.snapshot(ids)
        earlier = fences.releases[self, level].fetch(own, len(clocks.nodes))
        return clocks.graph.join(fences.fenced(ids, level), earlier)

    def read(
        self, batch: Batch, ids: Array, offsets: Array, sequences: Array, access: Access
    ) -> None:
        """A strong load, or the read of an `atom`, whose lanes take turns in the order given."""
        fences, clocks, graph = batch.unit(Fences), batch.clocks, batch.clocks.graph
        own, proxies = offsets * batch.size + ids, len(clocks.nodes)
        for level in fences.levels:
            keys = self._keys(batch, ids, sequences, level)
            seen = self.heads[level].fetch(keys, proxies)
            if access.returns:
                added = self._released(fences, ids, own, access, level)
                if added.any():
                    order = np.argsort(keys, kind="stable")
                    starts = run_starts(keys[order])
                    before = np.roll(added[:, order], 1, axis=1)
                    before[:, starts] = seen[:, order[starts]]
                    seen[:, order] = graph.scan(before, starts)
            reads = fences.reads[self, level]
            seen = graph.join(seen, reads.fetch(own, proxies))
            if not seen.any():
                continue
            # A vector atomic names each lane several times.
            seen = graph.scan(seen, run_starts(ids))
            if access.acquires and level <= access.strength:
                clocks.learn_nodes(ids, seen)
                # Else each round of a grid barrier would lead back to all the earlier ones.
                reads.discard(own)
                continue
            fences.observe(ids, seen, level)
            if "acquiring access" in batch.launch.kernel.features:
                reads.store(own, seen)

    def write(
        self, batch: Batch, ids: Array, offsets: Array, sequences: Array, access: Access
    ) -> None:
        fences, graph, own = batch.unit(Fences), batch.clocks.graph, offsets * batch.size + ids
        for level in fences.levels:
            added = self._released(fences, ids, own, access, level)
            if not added.any():
                continue
            if access.releases:
                fences.releases[self, level].store(own, added)
            keys, heads = self._keys(batch, ids, sequences, level), self.heads[level]
            order = np.argsort(keys, kind="stable")
            starts = run_starts(keys[order])
            keys, added = keys[order[starts]], graph.reduce(added[:, order], starts)
            heads.store(keys, graph.join(heads.fetch(keys, len(added)), added))

    def _keys(self, batch: Batch, ids: Array, sequences: Array, level: int) -> Array:
        timeline = batch.launch.timeline
        domains = timeline.domain(batch.clocks.block[ids >> 5], level)
        return np.asarray(sequences * timeline.blocks + domains)
