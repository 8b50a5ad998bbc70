"""Sparse vector clocks, as a graph that is only evaluated when a check needs it.

A release and an acquire can order any two threads of a launch, and one atomic can join a million
clocks in turn. So a join only makes a node, which has some entries of its own and all those of its
two parents. Node 0 is the empty clock.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush

import numpy as np

from nvdsl.sim.checks.ordering import ALL_LANES, Timeline
from nvdsl.sim.engine.lanes import run_starts
from nvdsl.sim.ptx.scalars import Array

_CACHED_ENTRIES = 1 << 21
#: A walk of fewer nodes than this is quicker to repeat than to cache.
_NEAR = 64


def index_ranges(starts: Array, counts: Array) -> Array:
    """The indices of consecutive `range(start, start + count)`."""
    return np.asarray(np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts))


def _with_room(table: Array, size: int) -> Array:
    if size <= len(table):
        return table
    grown = np.zeros((2 * size, *table.shape[1:]), table.dtype)
    grown[: len(table)] = table
    return grown


class Graph:
    """An entry packs an agent above a tick. Arrays of nodes have a row for each proxy."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.tick_bits = 62 - timeline.strength_shift
        #: Each node's parents, and the start and the count of its entries.
        self.nodes, self.size = np.zeros((1, 4), np.int32), 1
        self.entries, self.used = np.zeros(0, int), 0
        #: For nodes that were evaluated: the entries, and the nodes that were met on the way.
        self.cache: OrderedDict[int, tuple[Array, set[int]]] = OrderedDict()
        self.cached = 0
        self.walked: set[int] = set()

    def _append(self, *columns: Array | int) -> Array:
        first, self.size = self.size, self.size + np.size(columns[0])
        self.nodes = _with_room(self.nodes, self.size)
        for index, column in enumerate(columns):
            self.nodes[first : self.size, index] = column
        return np.arange(first, self.size)

    def extend(self, nodes: Array, owners: Array, agents: Array, ticks: Array | int) -> Array:
        """The nodes with more entries. `owners` rises, and says which node each entry is for."""
        if not len(owners):
            return nodes
        first, self.used = self.used, self.used + len(owners)
        self.entries = _with_room(self.entries, self.used)
        self.entries[first : self.used] = agents << self.tick_bits | ticks
        starts, result = run_starts(owners), nodes.flatten()
        counts, at = np.bincount(owners)[owners[starts]], owners[starts]
        result[at] = self._append(result[at], 0, first + starts, counts)
        return result.reshape(nodes.shape)

    def join(self, one: Array, other: Array) -> Array:
        high, low = np.maximum(one, other).ravel(), np.minimum(one, other).ravel()
        if low.any():
            parents = self.nodes.take(high, axis=0)
            new = (low != 0) & (low != high) & (parents[:, 0] != low) & (parents[:, 1] != low)
            if len(at := np.flatnonzero(new)):
                # Neighbouring lanes mostly ask for the same join.
                first = np.ones(len(at), bool)
                first[1:] = (high[at[1:]] != high[at[:-1]]) | (low[at[1:]] != low[at[:-1]])
                high[at] = self._append(high[at[first]], low[at[first]])[first.cumsum() - 1]
        return high.reshape(one.shape)

    def scan(self, nodes: Array, starts: Array) -> Array:
        """Joins each node with those before it in its run."""
        if len(starts) == nodes.shape[1] or not nodes.any():
            return nodes
        first = np.zeros(nodes.shape, bool)
        first[:, starts] = True
        flat, fresh = nodes.ravel(), first.flatten()
        fresh[1:] |= (flat[1:] != flat[:-1]) & (flat[1:] != 0)
        kept, linked = flat[fresh], np.flatnonzero(~first.ravel()[fresh])
        result = kept.copy()
        result[linked] = self.size + np.arange(len(linked))
        self._append(kept[linked], result[linked - 1])
        return np.asarray(result[fresh.cumsum() - 1].reshape(nodes.shape))

    def reduce(self, nodes: Array, starts: Array) -> Array:
        return np.asarray(self.scan(nodes, starts)[:, np.append(starts[1:], nodes.shape[1]) - 1])

    def covers(self, nodes: Array, epochs: Array) -> Array:
        """Whether the epoch beside each node happens before that node's clock."""
        timeline, bits = self.timeline, self.tick_bits
        agents, ticks = epochs & timeline.agent_mask, timeline.tick_of(epochs)
        wanted = np.stack((agents, agents & -32 | ALL_LANES)) << bits | ticks
        found, order = np.zeros(len(nodes), bool), np.argsort(nodes, kind="stable")
        starts = run_starts(nodes[order]).tolist()
        for start, stop in zip(starts, [*starts[1:], len(order)], strict=True):
            at = order[start:stop]
            has = partial(self._has, wanted[:, at])
            found[at] = has(self._evaluate(int(nodes[at[0]]), has))
        return found

    def _has(self, wanted: Array, entries: Array) -> Array:
        """For each column of `wanted`, whether either of its entries is reached."""
        if not len(entries):
            return np.zeros(wanted.shape[1], bool)
        best, bits = entries.take(entries.searchsorted(wanted), mode="clip"), self.tick_bits
        return np.asarray(((best >= wanted) & (best >> bits == wanted >> bits)).any(axis=0))

    def _evaluate(self, root: int, answers: Callable[[Array], Array] | None = None) -> Array:
        """A node's whole clock: sorted entries, one for each agent.

        The walk takes the newest node first. So it meets a cached node before that one's ancestors,
        and need not go through those again. If such a node is near and `answers` every
        question, it is given instead: after a grid barrier, that is the same one for all blocks.
        """
        if root in self.cache:
            self.cache.move_to_end(root)
            return self.cache[root][0]
        heap, met, covered, parts = [-root], {0, root}, set[int](), [self.entries[:0]]
        shares = answers is not None
        while heap:
            if (node := -heappop(heap)) in covered:
                continue
            if shares and node in self.walked and node not in self.cache:
                # Many threads have acquired one flag, so its clock is worth keeping.
                self._evaluate(node)
                shares = False
            if node in self.cache:
                entries, ancestors = self.cache[node]
                if answers and len(met) < _NEAR and answers(entries).all():
                    self.cache.move_to_end(node)
                    return entries
                parts.append(entries)
                covered |= ancestors
                continue
            *parents, start, count = self.nodes[node].tolist()
            if count:
                parts.append(self.entries[start : start + count])
            for parent in parents:
                if parent not in met:
                    met.add(parent)
                    heappush(heap, -parent)
        entries = np.sort(np.concatenate(parts))
        agents = entries >> self.tick_bits
        entries = entries.compress(np.append(agents[1:], -1)[: len(agents)] != agents)
        self._keep(root, entries, met)
        return np.asarray(entries)

    def _keep(self, root: int, entries: Array, met: set[int]) -> None:
        while self.cached > _CACHED_ENTRIES:
            old, ancestors = self.cache.popitem(last=False)[1]
            self.cached -= len(old) + 8 * len(ancestors)
            self.walked -= ancestors
        self.cache[root] = entries, met
        self.cached += len(entries) + 8 * len(met)
        self.walked |= met
