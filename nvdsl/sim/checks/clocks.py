"""Each thread's vector clock: for every agent, its last tick that happens before the thread.

A clock is stored in two pieces. Its row is a dense table of what a whole warp knows about whole
warps of its own cluster, which is all that most kernels need. Its node, in a `Graph`, has the rest:
what only some lanes know, and what is known of single lanes or of other clusters.

To synchronise, one side `publish`es its clock and the other `learn`s it, which joins the two.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.sim.checks.causality import Graph
from nvdsl.sim.checks.flags import Fences
from nvdsl.sim.checks.ordering import ALL_LANES, ASYNC, COMPLETED, LANE_BITS, LOAD, WARPGROUP_LANE
from nvdsl.sim.engine.lanes import Lanes, lengths, run_starts
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

#: The asynchronous work that each thread commits and waits for by itself.
_THREAD_WORK = ("cp.async", "bulk read", "bulk write")
_LANES = np.arange(32)
_NEVER = np.iinfo(np.int32).max
#: Takes epochs and lanes. Says whether each epoch happens before what its lane does now.
Precede = Callable[[Array, Array], Array]


class Clock(NamedTuple):
    """Several clocks, such as one for each barrier."""

    #: By clock, proxy, rank in the cluster, and column.
    rows: Array
    #: By proxy and clock.
    nodes: Array

    def take(self, index: Array) -> Clock:
        return Clock(self.rows[index], self.nodes[:, index])

    def put(self, index: Array | slice, other: Clock, source: Array | slice) -> None:
        self.rows[index], self.nodes[:, index] = other.rows[source], other.nodes[:, source]


class Clocks:
    def __init__(self, batch: Batch) -> None:
        launch = batch.launch
        self.batch = batch
        self.timeline = timeline = launch.timeline
        self.graph = launch.graph if timeline.levels else Graph(timeline)
        self.cluster_size = launch.cluster_size
        warps = np.arange(batch.size >> 5)
        self.block = batch.first_block + warps // timeline.warps
        self.rank = self.block % self.cluster_size
        self.cluster_start = self.block - self.rank
        self.own = warps % timeline.warps
        self.width = np.bitwise_count(batch.everyone.present)
        self.threads = timeline.agent(self.block[:, None], self.own[:, None], _LANES).ravel()
        self._last_ids = batch.everyone.ids if batch.live == batch.size else None
        self._last_agents = self.threads
        #: The parts of a clock that a thread's accesses enter with no proxy fence.
        self.unfenced = slice(timeline.generic_proxy + 1)
        self.rows = self.empty(len(warps)).rows
        self.rows[warps, COMPLETED, self.rank, timeline.start_column] = 1
        self.nodes: Array = np.zeros((timeline.proxies, batch.size), np.int32)
        #: The warps whose lanes may have different nodes.
        self.divergent = np.zeros(len(warps), bool)
        #: By lane and by each lane of its warp, the tick of their last partial `bar.warp.sync`.
        self.lane_syncs: Array | None = None
        #: By kind of work and lane: the tick of its last issue, and up to which it has waited.
        #: And by warp, the tick up to which the work of all lanes is waited for.
        work = [feature for feature in _THREAD_WORK if feature in timeline.first_column]
        self.issued, self.waited = ({k: np.zeros(batch.size, int) for k in work} for _ in range(2))
        self.all_waited = {feature: np.zeros(len(warps), int) for feature in work}
        #: For each block, the last epoch before a barrier of all its threads. `settled` is the
        #: least of them: no access to shared memory up to there can race with a later one.
        self.barriers = np.zeros(batch.blocks, int)
        self.settled = 0
        self._prerequisites: Array | None = None

    def empty(self, count: int) -> Clock:
        timeline = self.timeline
        rows = np.zeros((count, timeline.proxies, self.cluster_size, timeline.columns), np.int32)
        return Clock(rows, np.zeros((timeline.proxies, count), np.int32))

    def add(self, target: Clock, index: Array, clock: Clock) -> None:
        """Joins each clock into one of `target`, of which none is named twice."""
        target.rows[index] = np.maximum(target.rows[index], clock.rows)
        target.nodes[:, index] = self.graph.join(target.nodes[:, index], clock.nodes)

    def hide_writes(self, clock: Clock) -> None:
        """Keeps only `COMPLETED`, as an arrival that is no release does. See `Access.by_pair`."""
        for proxy in range(COMPLETED + 1, self.timeline.proxies):
            if proxy != self.timeline.pair_proxy:
                clock.rows[:, proxy] = clock.nodes[proxy] = 0

    def reduce(self, clock: Clock, starts: Array) -> Clock:
        rows = np.maximum.reduceat(clock.rows, starts)
        return Clock(rows, self.graph.reduce(clock.nodes, starts))

    def as_nodes(self, clock: Clock, warps: Array) -> Array:
        """Converts clocks of these warps' clusters into nodes alone, which any cluster can join."""
        rows = clock.rows.swapaxes(0, 1).reshape(-1, *clock.rows.shape[2:])
        owners, ranks, columns = where = np.nonzero(rows)
        blocks = self.cluster_start[warps[owners % len(warps)]] + ranks
        agents = self.timeline.agent(blocks, columns, ALL_LANES)
        return self.graph.extend(clock.nodes, owners, agents, rows[where])

    def with_entries(self, nodes: Array, agents: Array, ticks: Array, proxies: int = 0) -> Array:
        """Adds a row of entries to each node, in the unfenced proxies or the first `proxies`."""
        owners, _ = where = np.nonzero(ticks)
        proxies, count = proxies or self.unfenced.stop, nodes.shape[1]
        owners = (np.arange(proxies)[:, None] * count + owners).ravel()
        entries = (np.concatenate([each[where]] * proxies) for each in (agents, ticks))
        return self.graph.extend(nodes, owners, *entries)

    def agents(self, ids: Array) -> Array:
        """The lanes' agents. Deferred reads keep this array, so a group's accesses share one."""
        if ids is not self._last_ids:
            self._last_ids, self._last_agents = ids, self.threads.take(ids)
        return self._last_agents

    def work_agents(self, feature: str, ids: Array) -> Array:
        columns = self.timeline.first_column[feature] + self.own[ids >> 5]
        return self.timeline.agent(self.block[ids >> 5], columns, ids & 31)

    def async_agents(self, feature: str, ids: Array) -> Array:
        """The agents of asynchronous work that the lanes are about to issue."""
        if feature in self.issued:
            self.issued[feature][ids] = self.timeline.now + 1
        return ASYNC | self.work_agents(feature, ids)

    def wait_for_work(self, feature: str, lanes: Lanes, ticks: Array) -> None:
        """Each lane has waited for its own work up to its tick."""
        if feature not in self.waited:
            return
        ids, warps, waited = lanes.ids, lanes.warps, self.waited[feature]
        waited[ids] = ticks = np.maximum(waited[ids], ticks)
        done, issued = (each.reshape(-1, 32)[warps] for each in (waited, self.issued[feature]))
        common = np.minimum(np.where(done < issued, done, _NEVER).min(axis=1), done.max(axis=1))
        common = self.all_waited[feature][warps] = np.maximum(
            common, self.all_waited[feature][warps]
        )
        if len(ahead := ids[ticks > common[lanes.warp_index]]):
            agents, ticks = self.work_agents(feature, ahead)[:, None], waited[ahead, None]
            self.learn_nodes(ahead, self.with_entries(self.empty(len(ahead)).nodes, agents, ticks))

    def wait_for_warps(self, feature: str, warps: Array, ticks: Array | int) -> None:
        """Each warp has waited for the work that it does as a whole, up to its tick."""
        if first := self.timeline.first_column.get(feature):
            at = warps, COMPLETED, self.rank[warps], first + self.own[warps]
            self.rows[at] = np.maximum(self.rows[at], ticks)

    def wait_for_prerequisites(self, ids: Array) -> None:
        """`griddepcontrol.wait`. Barriers then pass it on to threads that have not waited."""
        if self._prerequisites is None:
            timeline = self.timeline
            epoch = np.array([[timeline.prerequisites_done]])
            entry = epoch & timeline.agent_mask, timeline.tick_of(epoch)
            self._prerequisites = self.with_entries(self.empty(1).nodes, *entry)
        self.learn_nodes(ids, self._prerequisites.repeat(len(ids), axis=1))

    def may_overlap_prerequisites(self, ids: Array) -> Array:
        """Which lanes do not yet follow any thread's `griddepcontrol.wait`."""
        epochs = np.full(len(ids), self.timeline.prerequisites_done)
        return ~self.graph.covers(self.nodes[self.timeline.generic_proxy, ids], epochs)

    def _add_own(self, rows: Array, index: Array, warps: Array) -> None:
        """Adds to rows the warps' own accesses, and the asynchronous work that they waited for."""
        ranks, own = self.rank[warps], self.own[warps]
        rows[index, self.unfenced, ranks, own] = self.timeline.now
        for feature, ticks in self.all_waited.items():
            at = index, self.unfenced, ranks, self.timeline.first_column[feature] + own
            rows[at] = np.maximum(rows[at], ticks[warps, None])

    def lane_nodes(self, nodes: Array, ids: Array, itself: bool = True) -> Array:
        """Adds to nodes what is kept by lane: waits, partial warp barriers, own accesses."""
        agents = [self.work_agents(feature, ids)[:, None] for feature in self.waited]
        ticks = [waited[ids, None] for waited in self.waited.values()]
        if self.lane_syncs is not None:
            agents.append(self.threads[ids & -32, None] + _LANES)
            ticks.append(self.lane_syncs[ids])
        if itself:
            agents.append(self.threads[ids, None])
            ticks.append(np.full((len(ids), 1), self.timeline.now))
        return self.with_entries(nodes, np.hstack(agents), np.hstack(ticks)) if ticks else nodes

    def snapshot(self, ids: Array, itself: bool = True) -> Array:
        """Each lane's whole clock, as a node."""
        warps, index = np.unique(ids >> 5, return_inverse=True)
        rows = self.as_nodes(Clock(self.rows[warps], self.empty(len(warps)).nodes), warps)
        return self.lane_nodes(self.graph.join(rows[:, index], self.nodes[:, ids]), ids, itself)

    def _warp_nodes(self, warps: Array) -> Array:
        nodes = self.nodes[:, warps << 5]
        if len(at := np.flatnonzero(self.divergent[warps])):
            ids = (warps[at, None] << 5 | _LANES).ravel()
            nodes[:, at] = self.graph.reduce(self.nodes[:, ids], np.arange(0, len(ids), 32))
        return nodes

    def publish_warps(self, warps: Array) -> Clock:
        """Each warp's clock, for a barrier. Lanes that have exited count as arrived."""
        self._add_own(rows := self.rows[warps], np.arange(len(warps)), warps)
        return Clock(rows, self._warp_nodes(warps))

    def publish(self, ids: Array, groups: Array) -> Clock:
        """One clock for each run of equal `groups`: the join of just those lanes' clocks."""
        starts = run_starts(groups * self.batch.size + (ids >> 5))
        warps, counts = ids[starts] >> 5, lengths(starts, len(ids))
        whole = counts == self.width[warps]
        rows, nodes = self.rows[warps], self.nodes[:, ids]
        if whole.any():
            self._add_own(rows, np.flatnonzero(whole), warps[whole])
        if not whole.all():
            at = np.flatnonzero(~whole.repeat(counts))
            nodes[:, at] = self.lane_nodes(nodes[:, at], ids[at])
        first = run_starts(groups[starts])
        return Clock(np.maximum.reduceat(rows, first), self.graph.reduce(nodes, starts[first]))

    def learn(self, ids: Array, clock: Clock, index: Array) -> None:
        """Joins into each lane's clock the one that `index` names."""
        starts = run_starts(index * self.batch.size + (ids >> 5))
        warps, counts = ids[starts] >> 5, lengths(starts, len(ids))
        rows, nodes = clock.take(index[starts])
        whole = counts == np.bitwise_count(self.batch.alive[warps])
        self.rows[warps[whole]] = np.maximum(self.rows[warps[whole]], rows[whole])
        if not whole.all():
            nodes = self.as_nodes(Clock(rows * (rows > self.rows[warps]), nodes), warps)
        if nodes.any():
            self.nodes[:, ids] = self.graph.join(self.nodes[:, ids], nodes.repeat(counts, axis=1))
            self.divergent[warps[counts < self.width[warps]]] = True

    def learn_nodes(self, ids: Array, nodes: Array) -> None:
        self.nodes[:, ids] = self.graph.join(self.nodes[:, ids], nodes)
        self.divergent[ids >> 5] = True

    def sync_warps(self, warps: Array) -> None:
        self._add_own(self.rows, warps, warps)
        if fences := self.batch.existing(Fences):
            fences.sync_whole(warps, 1)
        if self.graph.size > 1 and len(warps := warps[self.divergent[warps]]):
            by_warp = self.nodes.reshape(len(self.nodes), -1, 32)
            by_warp[:, warps], self.divergent[warps] = self._warp_nodes(warps)[:, :, None], False

    def sync_lanes(self, ids: Array, masks: Array) -> None:
        """A barrier among the lanes of a warp that give the same mask."""
        if self.lane_syncs is None:
            self.lane_syncs = np.zeros((self.batch.size, 32), np.int32)
        keys = ids >> 5 << 32 | masks
        order = np.argsort(keys, kind="stable")
        ids, starts = ids[order], run_starts(keys[order])
        counts, lane_syncs, self.lane_syncs = lengths(starts, len(ids)), self.lane_syncs, None
        nodes = self.graph.reduce(self.lane_nodes(self.nodes[:, ids], ids, itself=False), starts)
        self.learn_nodes(ids, nodes.repeat(counts, axis=1))
        named = (masks[order[starts], None] >> _LANES & 1) * self.timeline.now
        lane_syncs[ids] = np.maximum(np.maximum.reduceat(lane_syncs[ids], starts), named).repeat(
            counts, axis=0
        )
        self.lane_syncs = lane_syncs
        if fences := self.batch.existing(Fences):
            fences.sync(ids, starts)

    def of_blocks(self, blocks: Array) -> Clock:
        """For each block, the join of its threads' clocks."""
        count = self.timeline.warps
        rows, nodes = self.publish_warps((blocks[:, None] * count + np.arange(count)).ravel())
        rows = rows.reshape(-1, count, *rows.shape[1:]).max(axis=1)
        return Clock(rows, self.graph.reduce(nodes, np.arange(0, nodes.shape[1], count)))

    def sync_blocks(self, blocks: Array | None = None) -> None:
        """A barrier of all the threads of these blocks, or of every block."""
        timeline, count = self.timeline, self.batch.blocks
        blocks = np.arange(count) if blocks is None else blocks
        rows, nodes = self.of_blocks(blocks)
        self.rows.reshape(count, -1, *rows.shape[1:])[blocks] = rows[:, None]
        if self.graph.size > 1:
            self.nodes.reshape(len(nodes), count, -1)[:, blocks] = nodes[:, :, None]
            self.divergent.reshape(count, -1)[blocks] = False
        if fences := self.batch.existing(Fences):
            fences.sync_whole(blocks, timeline.warps)
        if self.cluster_size == 1:
            self.barriers[blocks] = (timeline.now + 1 << timeline.tick_shift) - 1
            self.settled = int(self.barriers[self.batch.running > 0].min())

    def proxy_fence(self, lanes: Lanes, spaces: tuple[str, ...]) -> None:
        """`fence.proxy.async`: the writes that the lanes can see, the async proxy now can too."""
        generic, whole = (
            self.timeline.generic_proxy,
            lanes.present == self.batch.everyone.present[lanes.warps],
        )
        warps, alone = lanes.warps[whole], lanes.ids[~whole[lanes.warp_index]]
        self._add_own(rows := self.rows[warps], np.arange(len(warps)), warps)
        for proxy in (self.timeline.async_proxies[space] for space in spaces):
            self.rows[warps, proxy] = np.maximum(self.rows[warps, proxy], rows[:, generic])
            if self.graph.size > 1:
                self._fence_nodes(proxy, lanes.ids, self.nodes[generic, lanes.ids])
        if len(alone):
            nodes = self.snapshot(alone)[generic]
            for space in spaces:
                self._fence_nodes(self.timeline.async_proxies[space], alone, nodes)
            self.divergent[alone >> 5] = True

    def _fence_nodes(self, proxy: int, ids: Array, nodes: Array) -> None:
        # No other part can know more than the generic one.
        is_ahead = proxy == self.timeline.pair_proxy
        self.nodes[proxy, ids] = (
            self.graph.join(self.nodes[proxy, ids], nodes) if is_ahead else nodes
        )

    def covers(
        self, clock: Clock, index: Array, warps: Array, epochs: Array, proxies: Array | int
    ) -> Array:
        """Whether the clocks at `index`, which are of these warps' clusters, have the epochs."""
        ordered = self._in_rows(clock.rows, index, warps, epochs, proxies)
        return self._or_in_graph(ordered, clock.nodes[proxies, index], epochs)

    def _in_rows(
        self, rows: Array, index: Array, warps: Array, epochs: Array, proxies: Array | int
    ) -> Array:
        timeline = self.timeline
        rank = timeline.block_of(epochs) - self.cluster_start.take(warps)
        near = rank.view(np.uint64) < self.cluster_size
        row = (index * timeline.proxies + proxies) * self.cluster_size + rank * near
        column = np.minimum(timeline.column_of(epochs), timeline.columns - 1)
        ticks = rows.take(row * timeline.columns + column)
        return np.asarray(near & (ticks >= timeline.tick_of(epochs)))

    def _or_in_graph(self, ordered: Array, nodes: Array, epochs: Array) -> Array:
        if len(at := np.flatnonzero(~ordered & (nodes != 0))):
            ordered[at] = self.graph.covers(nodes[at], epochs[at])
        return ordered

    def _proxy_of(self, epochs: Array) -> Array | int:
        if not self.timeline.generic_proxy:
            return COMPLETED
        return np.asarray((epochs < ASYNC) & (self.timeline.operation_of(epochs) != LOAD), int)

    def precede(self, epochs: Array, ids: Array, proxy: int | None = None) -> Array:
        """Whether each epoch happens before what the lane beside it does now."""
        return self._by_runs(partial(self._precede, proxy=proxy), epochs, ids)

    def _by_runs(self, precede: Precede, epochs: Array, ids: Array) -> Array:
        """Calls `precede` once for a run of equal epochs, and for each warp that read wgmma's B."""
        if epochs.max(initial=0) < ASYNC:
            return precede(epochs, ids)
        timeline, count = self.timeline, len(ids)
        starts = np.flatnonzero(
            np.append(True, (epochs[1:] != epochs[:-1]) | (ids[1:] != ids[:-1]))
        )
        epochs, ids = epochs.take(starts), ids.take(starts)
        warp = timeline.column_of(epochs) - timeline.first_column.get("wgmma", _NEVER)
        shared = (warp >= 0) & (warp < timeline.warps) & (epochs & 31 == WARPGROUP_LANE)
        if shared.any():
            four = epochs[:, None] + shared[:, None] * (_LANES[:4] << LANE_BITS)
            ordered = precede(four.ravel(), ids.repeat(4)).reshape(-1, 4).all(axis=1)
        else:
            ordered = precede(epochs, ids)
        return np.asarray(ordered).repeat(lengths(starts, count))

    def _precede(self, epochs: Array, ids: Array, proxy: int | None) -> Array:
        timeline, warps = self.timeline, ids >> 5
        proxies = self._proxy_of(epochs) if proxy is None else proxy
        ordered = self._in_rows(self.rows, warps, warps, epochs, proxies)
        if ordered.all():
            return ordered
        if proxy is None or proxy <= timeline.generic_proxy:
            agents, ticks = epochs & timeline.agent_mask, timeline.tick_of(epochs)
            ordered |= agents == (own := self.threads.take(ids))
            if self.lane_syncs is not None:
                ordered |= (agents ^ own < 32) & (self.lane_syncs[ids, epochs & 31] >= ticks)
            for feature, waited in self.waited.items():
                ordered |= (agents == self.work_agents(feature, ids)) & (waited[ids] >= ticks)
        return self._or_in_graph(ordered, self.nodes[proxies, ids], epochs)

    def precede_all(self, ids: Array) -> Precede:
        """A quick `precede` that uses only what all of a block's lanes among `ids` know."""
        ids = np.unique(ids)
        warps = np.unique(ids >> 5)
        rows = np.minimum.reduceat(self.rows[warps], run_starts(self.block[warps]))
        starts, nodes = run_starts(blocks := self.batch.block_of[ids]), self.nodes[:, ids]
        low, high = (each.reduceat(nodes, starts, axis=1) for each in (np.minimum, np.maximum))
        common = Clock(rows, low * (low == high))

        def precede(epochs: Array, lanes: Array) -> Array:
            index = blocks[starts].searchsorted(self.batch.block_of[lanes])
            return self.covers(common, index, lanes >> 5, epochs, self._proxy_of(epochs))

        return partial(self._by_runs, precede)
