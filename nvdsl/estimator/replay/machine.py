"""Replays blocks on the SMs of one cluster, event by event in order of time."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nvdsl.device import Image
from nvdsl.errors import EstimateError
from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.replay.accounts import Accounts, Snapshot
from nvdsl.estimator.replay.barriers import Barriers
from nvdsl.estimator.replay.hierarchy import Hierarchy, Misses
from nvdsl.estimator.replay.memory import Memory
from nvdsl.estimator.replay.segments import PIPES, Segment, mma_work
from nvdsl.estimator.replay.state import (
    DISPATCH,
    DRAM,
    ISSUE,
    SCHEDULERS,
    TENSOR,
    UNITS_PER_SM,
    Action,
    Block,
    Cause,
    Cluster,
    Events,
    Op,
    Warp,
)
from nvdsl.estimator.replay.steady import SteadyState
from nvdsl.estimator.replay.tcgen05 import Tcgen05, work_of
from nvdsl.estimator.replay.timeline import Timeline
from nvdsl.estimator.replay.wgmma import TensorCores, wgmma_of
from nvdsl.estimator.results import TENSOR_CORES
from nvdsl.estimator.sass.flow import BasicBlock
from nvdsl.estimator.trace.paths import Detail, Visit

_PIPE_NAMES = {"tensor": "the tensor cores", "xu": "the special function units"}
_PIPE_NAMES |= {"tmem": "tensor memory"}
_TURNS = [Cause(_PIPE_NAMES.get(pipe, "their turn to issue")) for pipe in PIPES]
_RESULTS = Cause("their own arithmetic")
_WORK = Cause("other instructions")
_DEADLOCKS = (
    "Run it on the simulator, which says why. If it passes there, its barriers depend on data or "
    "on timing that an estimate does not have."
)
_CALLS = (
    "It makes a call that an estimate does not follow. On sm_120, ptxas leaves a multicast or a "
    "copy to another block to a slow call of the driver, so let each block load its own tiles."
)


class BlockPaths(NamedTuple):
    """One block's warps."""

    roles: Sequence[str]
    paths: Sequence[array[int]]


class Workload(NamedTuple):
    """What the busiest SM runs, and the others of its cluster."""

    name: str
    image: Image
    visits: Sequence[Visit]
    segments: Mapping[BasicBlock, list[Segment]]
    #: The blocks of each cluster in turn, and how many clusters run at once.
    clusters: Sequence[Sequence[BlockPaths]]
    resident: int
    #: So many times their work follows, at the pace between these two clusters' starts.
    repeated: tuple[int, int, float]
    mma_role: str | None
    misses: Mapping[int, Misses]
    #: How many such SMs would do all of the grid's work.
    sharers: float


class Deadlock(EstimateError):
    pass


class Machine:
    def __init__(self, work: Workload, gpu: Gpu, clock_mhz: float, extrapolates: bool) -> None:
        self._work, self._gpu, self._clock_mhz = work, gpu, clock_mhz
        units, self._events = len(work.clusters[0]) * UNITS_PER_SM, Events()
        self.timeline = Timeline(work.image.line_regions)
        self.accounts = accounts = Accounts(units, work.mma_role, self.timeline)
        self._barriers = Barriers(gpu, accounts, self._events)
        hierarchy = Hierarchy(gpu, clock_mhz, accounts, work.sharers)
        self._memory = Memory(gpu, accounts, hierarchy, self._barriers, work.misses)
        self._tensor_cores = TensorCores(gpu, accounts)
        self._tcgen05 = Tcgen05(gpu, accounts, self._events)
        self._ops = [self._lower(visit) for visit in work.visits]
        self._steady = SteadyState(accounts, work.visits, self._ops, extrapolates)
        self._started, self._next_start, self._end = 0, 0.0, 0.0
        self._snapshots: list[Snapshot] = []
        self._repeated_dram = 0.0
        #: When a warp first waits for the previous kernel.
        self.prologue: float | None = None

    def _lower(self, visit: Visit) -> list[Op]:
        """A visit's ops, last first."""
        if visit.times:
            step = visit.block.steps[-1]
            return [Op((), self._add_unwritten, visit.period[0], 0, (), step, 0, 0)]
        details, ops = dict(visit.details), []
        for step, waits, cycles, pipes, flops in reversed(self._work.segments[visit.block]):
            loads = tuple((PIPES.index(name), load) for name, load in pipes.items())
            reads = max(pipes.get(bank, 0) for bank in ("bank0", "bank1"))
            op = Op(waits, None, None, cycles, loads, step, flops, reads)
            ops.append(self._with_action(op, details[step]) if step in details else op)
        return ops

    def _with_action(self, op: Op, detail: Detail) -> Op:
        i, effect = op.step.instruction, op.step.effect
        memory, barriers, tcgen05 = self._memory, self._barriers, self._tcgen05
        assert effect
        if i.opcode.endswith("GMMA"):
            flops, detail = op.flops + mma_work(i, self._gpu)[0], wgmma_of(i, self._gpu)
            return op._replace(action=self._tensor_cores.issue, detail=detail, flops=flops)
        if i.opcode == "UTCATOMSWS":
            return op._replace(action=tcgen05.allocate if detail else tcgen05.free, detail=detail)
        if effect.kind == "tcgen05":
            work = work_of(i, detail, self._gpu)
            self.accounts.fed = max(self.accounts.fed, SCHEDULERS * work.blocks)
            return op._replace(action=tcgen05.issue, detail=work, flops=op.flops + work.flops)
        if i.opcode in ("DEPBAR", "WARPGROUP"):
            if not i.has("LE"):
                return op
            counter = "wgmma" if i.opcode == "WARPGROUP" else int(i.operands[0].removeprefix("SB"))
            detail = counter, int(i.operands[1], 0)
            return op._replace(action=memory.wait_for_groups, detail=detail)
        if effect.kind == "local" and (share := self._work.misses[op.step.site].l2_share):
            # Its lanes' words are interleaved, and L1 writes back only what it cannot keep.
            lines = max(effect.nbytes // 4, 1)
            sent = lines * (share if effect.writes else 1)
            action = memory.store if effect.writes else memory.load
            return op._replace(action=action, detail=(lines, 4 * sent, sent, 1))
        on_mbarrier = barriers.test_phase if i.has("PHASECHK") else barriers.arrive
        actions: dict[str, Action] = {
            "global": memory.store if effect.writes else memory.load,
            "shared": memory.shared,
            "local": memory.shared,
            "tma": memory.tma,
            "mbarrier": barriers.initialise if i.has("EXCH") else on_mbarrier,
            "barrier": barriers.named,
            "ACQBULK": self._wait_for_previous_kernel,
            "LDGDEPBAR": memory.commit,
            "MEMBAR": memory.fence,
            "NANOSLEEP": self._sleep,
            "SHFL": memory.shared,
            "UCGABAR_ARV": barriers.cluster_arrive,
            "UCGABAR_WAIT": barriers.cluster_wait,
            "UTMACMDFLUSH": memory.commit,
        }
        return op._replace(action=actions.get(effect.kind) or actions[i.opcode], detail=detail)

    def _wait_for_previous_kernel(self, warp: Warp, op: Op, now: float) -> float:
        self.prologue = now if self.prologue is None else self.prologue
        return now

    def _add_unwritten(self, warp: Warp, op: Op, now: float) -> float:
        return self._steady.add_unwritten(warp, op, now)

    def _sleep(self, warp: Warp, op: Op, now: float) -> float:
        end = now + op.detail[0] * self._clock_mhz / 1e3
        return self.accounts.stall(warp, op.step, Cause("a sleep"), now, end)

    def run(self) -> float:
        """The cycles until the last store has reached memory."""
        for slot in range(self._work.resident):
            self._start_cluster(slot, 0.0)
        for now, event in self._events.in_order():
            if isinstance(event, Warp):
                self._advance(event, now)
            else:
                event()
        if stuck := next(iter(self._steady.warps), None):
            ends = (visit.block for visit in self._work.visits)
            calls = any(each.last.opcode == "CALL" and not each.callee for each in ends)
            raise Deadlock(
                f"`{self._work.name}` cannot be estimated: the {stuck.role} wait here for ever",
                _CALLS if calls else _DEADLOCKS,
                stuck.ops[-1].step.instruction.place,
            )
        end = max(self._end, *self.accounts.free[DRAM::UNITS_PER_SM]) + self.timeline.skipped
        # The window that is repeated may hold less than its share of the loads, where blocks make
        # them all at their start. DRAM still has to serve every block.
        replayed = self.accounts.busy[DRAM] - self._repeated_dram
        return max(end, replayed * (1 + self._work.repeated[2]))

    def _start_cluster(self, slot: int, now: float) -> None:
        work, gpu, number = self._work, self._gpu, self._started
        if number == len(work.clusters):
            return
        self._started += 1
        first, last, more = work.repeated
        if more and number in (first, last):
            self._snapshots.append(self.accounts.snapshot(now))
        if more and number == last:
            start, end = self._snapshots
            every = (path for blocks in work.clusters for each in blocks for path in each.paths)
            ops = more * sum(map(self._steady.count_ops, every))
            before = self.accounts.busy[DRAM]
            self.accounts.repeat(start, end, ops, now, "more blocks")
            self._repeated_dram = self.accounts.busy[DRAM] - before
        now = max(now + gpu.block_latency * (number >= work.resident), self._next_start)
        self._next_start = self.accounts.serve(DISPATCH, now, gpu.block_interval)
        cluster, named = Cluster(slot), slot if min(work.resident, len(work.clusters)) > 1 else None
        for rank, (roles, paths) in enumerate(work.clusters[number]):
            block = Block(cluster, len(paths), rank * UNITS_PER_SM)
            cluster.blocks.append(block)
            for index, path in enumerate(paths):
                scheduler = block.sm + (slot * len(paths) + index) % SCHEDULERS * len(PIPES)
                track = None if rank else self.timeline.start(named, index, roles, now)
                warp = Warp(block, roles[index], path, scheduler, track)
                self._steady.add(warp)
                self._events.add(now, warp)

    def _advance(self, warp: Warp, now: float) -> None:
        """Runs a warp until it must wait, or another's turn comes."""
        events, steady, ops = self._events, self._steady, warp.ops
        while True:
            if not ops:
                if warp.position == len(warp.path):
                    return self._exit(warp, now)
                if warp is steady.pacer:
                    steady.check(now)
                ops += self._ops[warp.path[warp.position]]
                warp.position += 1
            op = ops[-1]
            if warp.is_resuming:
                warp.is_resuming = False
            else:
                if warp.track and self.timeline.line_regions:
                    self.timeline.reach(warp.track, now, op.step)
                for scoreboard in op.waits:
                    if (ready := warp.scoreboards[scoreboard]) > now:
                        self.accounts.stall(warp, op.step, warp.causes[scoreboard], now, ready)
                        return events.add(ready, warp)
                if op.action and (resumes := op.action(warp, op, now)) != now:
                    warp.is_resuming = True
                    return None if resumes is None else events.add(resumes, warp)
            now = self._issue(warp, ops.pop(), now)
            if events.queue and events.queue[0][0] < now:
                return events.add(now, warp)

    def _issue(self, warp: Warp, op: Op, now: float) -> float:
        """A segment ends when it would alone, or when the slowest of its pipes has served it."""
        _, _, _, cycles, pipes, step, flops, reads = op
        accounts, base = self.accounts, warp.scheduler
        free, busy, totals = accounts.free, accounts.busy, accounts.totals
        if reads and (overlap := self._tensor_cores.busy_until[base] - now) > 0:
            # Dispatch is in order, so a read that waits for its bank holds up the scheduler.
            share = self._gpu.wgmma_register_share
            delay = min(reads * share / (1 - share), overlap)
            cycles, pipes = cycles + delay, (*pipes, (ISSUE, delay))
        alone = end = now + cycles
        if warp.role == accounts.mma_role and free[base + TENSOR] < end:
            own = next((load for pipe, load in pipes if pipe == TENSOR), 0)
            accounts.note_idle(warp, step, _WORK, now + own, end)
        for pipe, load in pipes:
            unit = base + pipe
            busy[unit] += load
            free[unit] = done = (free[unit] if free[unit] > now else now) + load
            if done > end:
                end, slowest = done, pipe
            if unit == TENSOR:
                self.timeline.draw(TENSOR_CORES, done - load, done, "mma", "mma.sync", step)
        if end > alone:
            accounts.stalls[warp.role, step, _TURNS[slowest]] += end - alone
        # The first pipe is the scheduler's own.
        issuing = min(pipes[0][1], cycles) if pipes else 0
        accounts.stalls[warp.role, step, _RESULTS] += cycles - issuing
        totals[warp.role] += issuing
        totals["flops"] += flops
        totals["ops"] += 1
        return end

    def _exit(self, warp: Warp, now: float) -> None:
        cluster, last = warp.block.cluster, self._ops[warp.path[-1]][0]
        if warp.track:
            self.timeline.exit(warp.track, now, last.step)
        self._end = max(self._end, now, warp.stored_at)
        self._steady.remove(warp)
        warp.block.live_warps -= 1
        self._barriers.note_exit(warp, last, now)
        if not any(block.live_warps for block in cluster.blocks):
            self._start_cluster(cluster.slot, now)
