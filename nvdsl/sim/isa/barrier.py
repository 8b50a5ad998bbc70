"""A block's 16 named barriers, and the cluster barrier (PTX manual, "bar", "barrier.cluster")."""

from __future__ import annotations

import numpy as np

from nvdsl.errors import FaultKind, KernelError
from nvdsl.sim.checks.barrier_divergence import BarrierDivergence
from nvdsl.sim.checks.flags import Fences, empty_patterns
from nvdsl.sim.checks.ordering import CLUSTER, CTA
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Gate
from nvdsl.sim.engine.lanes import LANE_BITS, Group, lengths, run_starts
from nvdsl.sim.isa.convergence import converge
from nvdsl.sim.ptx.scalars import PRED, U32, Array

BARRIERS = 16
_NONE = -1


class NamedBarriers:
    """A barrier counts whole warps. Barrier `n` of block `b` has the index `16 * b + n`."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.warps_per_block = batch.launch.warps_per_block
        count = batch.blocks * BARRIERS
        self.arrived = np.zeros(count, int)
        #: In warps; 0 stands for all that have not exited.
        self.expected = np.zeros(count, int)
        self.clocks = batch.clocks.empty(count)
        self.patterns = empty_patterns(batch.launch.timeline, count)
        #: The barrier that each lane waits at, and that each warp has been counted for.
        self.awaited = np.full(batch.size, _NONE)
        self.counted = np.full(batch.size >> 5, _NONE)
        #: Each lane's part in a reduction, and its outcome: how many voted, and how many for.
        self.votes = np.zeros(batch.size, bool)
        self.tally = np.zeros((2, batch.size), np.uint32)

    def open(self, g: Group, numbers: Array, threads: Array) -> Array:
        """Checks the operands, and gives each lane's barrier."""
        batch = self.batch
        if (bad := (numbers >= BARRIERS) | (threads % 32 != 0) | (threads > batch.stride)).any():
            first = bad.argmax()
            cause = (
                f"barrier {g.spread(numbers)[first]} cannot count {g.spread(threads)[first]}"
                f" threads in a block of {batch.launch.threads}"
            )
            remedy = "Barriers are numbered 0 to 15, and count a multiple of 32 threads."
            kind: FaultKind = "deadlock" if g.spread(threads)[first] > batch.stride else "illegal"
            raise batch.error(kind, cause, remedy, g.ids[first])
        barriers = batch.block_of[g.ids] * BARRIERS + numbers
        self.expected[barriers] = threads // 32
        return np.asarray(barriers)

    def count(self, warps: Array, barriers: Array) -> None:
        order = np.argsort(barriers, kind="stable")
        warps, barriers = warps[order], barriers[order]
        starts = run_starts(barriers)
        self.arrived[barriers[starts]] += lengths(starts, len(warps))
        clocks = self.batch.clocks
        clocks.add(
            self.clocks, barriers[starts], clocks.reduce(clocks.publish_warps(warps), starts)
        )
        if (fences := self.batch.existing(Fences)) and self.expected[barriers].any():
            patterns = fences.publish((warps[:, None] * 32 + np.arange(32)).ravel(), starts * 32)
            at = barriers[starts]
            self.patterns[:, at] = clocks.graph.join(self.patterns[:, at], patterns)
        self.batch.changes += 1

    def running_warps(self) -> Array:
        return np.asarray(np.count_nonzero(self.batch.alive.reshape(self.batch.blocks, -1), axis=1))

    def settle(self) -> None:
        """Counts each warp whose running lanes have all arrived, and opens full barriers."""
        batch, awaited = self.batch, self.awaited.reshape(-1, 32)
        waiting = np.packbits(awaited != _NONE, axis=1, bitorder="little").view(np.uint32)[:, 0]
        warps = np.flatnonzero((waiting == batch.alive) & (waiting != 0) & (self.counted == _NONE))
        if len(warps):
            self.counted[warps] = awaited[warps].max(axis=1)
            self.count(warps, self.counted[warps])
        needed = np.where(self.expected, self.expected, self.running_warps().repeat(BARRIERS))
        if len(full := np.flatnonzero((self.arrived > 0) & (self.arrived >= needed))):
            self._check_excess_arrivals(full)
            self._release(full)

    def _check_excess_arrivals(self, full: Array) -> None:
        """Reports more warps than a barrier counts: which of them pass together would be chance."""
        expected = self.expected[full]
        if len(excess := full[(expected > 1) & (self.arrived[full] > expected)]):
            barrier, batch = excess[0], self.batch
            cause = (
                f"race: barrier {barrier % BARRIERS} counts {self.expected[barrier] * 32} threads,"
                f" but {self.arrived[barrier] * 32} can reach it at once"
            )
            remedy = "Give each set of warps a barrier of its own, or count them all."
            lane = max((self.awaited == barrier).argmax(), barrier // BARRIERS * batch.stride)
            batch.fault(batch.error("race", cause, remedy, lane))

    def _release(self, full: Array) -> None:
        batch = self.batch
        warps = np.flatnonzero(np.isin(self.counted, full))
        position = np.searchsorted(full, self.counted[warps])
        ids, voted = warps[:, None] * 32 + np.arange(32), batch.alive[warps, None] & LANE_BITS != 0
        expected = self.expected[self.counted[warps]]
        if len(learners := ids[voted & (expected > 1)[:, None]]):
            batch.clocks.learn(learners, self.clocks, self.counted[learners >> 5])
            if fences := batch.existing(Fences):
                fences.learn(learners, self.patterns[:, self.counted[learners >> 5]])
        self.clocks.rows[full] = self.clocks.nodes[:, full] = self.patterns[:, full] = 0
        batch.clocks.sync_warps(warps[expected > 0])
        if len(everyone := full[self.expected[full] == 0] // BARRIERS):
            batch.clocks.sync_blocks(everyone)
        for tally, votes in zip(self.tally, (voted, voted & self.votes[ids]), strict=True):
            tally[ids] = np.bincount(position, votes.sum(axis=1), len(full))[position, None]
        self.awaited[ids] = self.counted[warps] = _NONE
        self.arrived[full] = 0
        if divergence := batch.existing(BarrierDivergence):
            divergence.leave(ids)
        batch.changes += 1

    def explain(self, g: Group) -> KernelError:
        lane = g.ids[(self.awaited[g.ids] != _NONE).argmax()]
        barrier = self.awaited[lane]
        block, number = divmod(int(barrier), BARRIERS)
        here = np.count_nonzero(self.awaited == barrier)
        arrived = max(self.arrived[barrier] * 32, here) if self.expected[barrier] else here
        needed = self.expected[barrier] * 32 or self.batch.running[block]
        cause = (
            f"deadlock: barrier {number} has {arrived} of its {needed} threads,"
            f" and the other {needed - arrived} never arrive"
        )
        remedy = "Every thread that a barrier counts must reach it: keep it out of divergent code."
        return self.batch.error("deadlock", cause, remedy, lane)


@instruction("bar", "barrier")
def _barrier(ins: Instruction) -> None:
    ins.ignore("cta")
    kind, aligned = ins.choice("sync", "arrive", "red"), ins.flag("aligned") or ins.opcode == "bar"
    reduces = kind == "red"
    ins.expect(*((3, 4) if reduces else (1, 2)))
    number, zero = ins.read(int(reduces), U32), np.zeros(1, np.uint32)
    has_count = len(ins.operands) == (4 if reduces else 2)
    threads = ins.read(reduces + 1, U32) if has_count else lambda g: zero
    vote = ins.read(len(ins.operands) - 1, PRED) if reduces else None

    def note_wait(g: Group) -> None:
        if not has_count:
            g.batch.unit(BarrierDivergence).wait(g, aligned)

    if aligned or kind == "arrive":
        converge(ins, note_wait)

    def arrive(g: Group) -> None:
        batch, numbers, counts = g.batch, number(g), threads(g)
        if (
            kind == "sync"
            and g.size == batch.live
            and len(numbers) == len(counts) == 1
            and numbers[0] < BARRIERS
            and (not counts[0] or (counts[0] == batch.stride and g.size == batch.size))
        ):
            if divergence := batch.existing(BarrierDivergence):
                divergence.leave(g.ids)
            return batch.clocks.sync_blocks()
        unit = batch.unit(NamedBarriers)
        barriers = unit.open(g, numbers, counts)
        if kind == "arrive":
            unit.count(g.lanes.warps, barriers[g.lanes.starts])
        else:
            note_wait(g)
            unit.awaited[g.ids] = barriers
            unit.votes[g.ids] = vote(g) if vote else False
        unit.settle()

    def ready(g: Group) -> Array | None:
        unit = g.batch.existing(NamedBarriers)
        if unit is None or unit.awaited.take(g.ids).max() == _NONE:
            return None
        unit.settle()
        return np.asarray(unit.awaited.take(g.ids) == _NONE)

    ins.do(arrive)
    if kind != "arrive":
        ins.do(Gate(ready, lambda g: g.batch.unit(NamedBarriers).explain(g)))
    if reduces:
        _reduction(ins)


def _reduction(ins: Instruction) -> None:
    name = ins.choice("popc", "and", "or")
    write = ins.write(0, ins.type("u32" if name == "popc" else "pred"))

    def run(g: Group) -> None:
        voters, votes = g.batch.unit(NamedBarriers).tally[:, g.ids]
        write(g, votes if name == "popc" else votes == voters if name == "and" else votes > 0)

    ins.do(run)


class ClusterBarrier:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.size = batch.launch.cluster_size
        clusters = batch.blocks // self.size
        self.phase = np.zeros(clusters, int)
        #: The phase that each lane has arrived for, plus one; and the same for its last wait.
        self.arrivals, self.waits = np.zeros((2, batch.size), int)
        self.pending, self.done = batch.clocks.empty(clusters), batch.clocks.empty(clusters)
        #: By block, what relaxed arrivals release through an earlier fence of the block's scope.
        self.fenced, self.fenced_done = np.zeros((2, len(self.done.nodes), batch.blocks), np.int32)
        self.patterns, self.patterns_done = (
            empty_patterns(batch.launch.timeline, clusters) for _ in range(2)
        )

    def cluster_of(self, ids: Array) -> Array:
        return ids // (self.size * self.batch.stride)

    def check_turn(self, g: Group, ahead: int) -> None:
        if (wrong := self.arrivals[g.ids] - self.waits[g.ids] != ahead).any():
            cause = "a thread must arrive at the cluster barrier and wait for it in turn"
            remedy = "Pair each `barrier.cluster.arrive` with one `barrier.cluster.wait`."
            kind: FaultKind = "deadlock" if ahead else "illegal"
            raise self.batch.error(kind, cause, remedy, g.ids[wrong.argmax()])

    def arrive(self, g: Group, releases: bool) -> None:
        self.check_turn(g, ahead=0)
        self.arrivals[g.ids] += 1
        clocks, clusters = self.batch.clocks, self.cluster_of(g.ids)
        clock, starts = clocks.publish(g.ids, clusters), run_starts(clusters)
        if not releases:
            clocks.hide_writes(clock)
            if clocks.timeline.levels:
                fences, graph = self.batch.unit(Fences), clocks.graph
                fenced = graph.reduce(fences.fenced(g.ids, CLUSTER), starts)
                clock.nodes[:] = graph.join(clock.nodes, fenced)
                first = run_starts(blocks := self.batch.block_of[g.ids])
                fenced = graph.reduce(fences.fenced(g.ids, CTA), first)
                self.fenced[:, blocks[first]] = graph.join(self.fenced[:, blocks[first]], fenced)
        clocks.add(self.pending, at := clusters[starts], clock)
        if begun := self.batch.existing(Fences):
            patterns = begun.publish(g.ids, starts, CLUSTER)
            self.patterns[:, at] = clocks.graph.join(self.patterns[:, at], patterns)
        self.batch.changes += 1

    def missing(self) -> Array:
        running = (self.batch.alive[:, None] & LANE_BITS != 0).reshape(len(self.phase), -1)
        behind = self.arrivals.reshape(running.shape) <= self.phase[:, None]
        return np.asarray(np.count_nonzero(running & behind, axis=1))

    def ready(self, g: Group) -> Array:
        self.check_turn(g, ahead=1)
        full = (self.missing() == 0) & (
            self.arrivals.reshape(len(self.phase), -1).max(1) > self.phase
        )
        self.done.put(full, self.pending, full)
        self.fenced_done = np.where(full.repeat(self.size), self.fenced, self.fenced_done)
        self.patterns_done[:, full] = self.patterns[:, full]
        self.phase += full
        return np.asarray(self.arrivals[g.ids] <= self.phase[self.cluster_of(g.ids)])

    def leave(self, g: Group) -> None:
        self.waits[g.ids] += 1
        self.batch.clocks.learn(g.ids, self.done, self.cluster_of(g.ids))
        if fences := self.batch.existing(Fences):
            fences.learn(g.ids, self.patterns_done[:, self.cluster_of(g.ids)])
        if self.fenced_done.any():
            self.batch.clocks.learn_nodes(g.ids, self.fenced_done[:, self.batch.block_of[g.ids]])

    def explain(self, g: Group) -> KernelError:
        missing = self.missing()[self.cluster_of(g.ids[0])]
        cause = f"deadlock: {missing} threads of the cluster never arrive at its barrier"
        remedy = "Every thread of every block in the cluster must arrive."
        return self.batch.error("deadlock", cause, remedy, g.ids[0])


@instruction("barrier.cluster")
def _cluster_barrier(ins: Instruction) -> None:
    ins.ignore("release", "acquire")
    releases = not ins.flag("relaxed")
    ins.kernel.features.update(["relaxed barrier"] * (not releases))
    ins.expect(0)
    if ins.flag("aligned"):
        converge(ins)
    if ins.choice("arrive", "wait") == "arrive":
        ins.do(lambda g: g.batch.unit(ClusterBarrier).arrive(g, releases))
    else:
        unit = ClusterBarrier
        ins.do(Gate(lambda g: g.batch.unit(unit).ready(g), lambda g: g.batch.unit(unit).explain(g)))
        ins.do(lambda g: g.batch.unit(unit).leave(g))
