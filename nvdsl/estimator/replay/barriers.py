"""The time of named barriers, cluster barriers and mbarriers."""

from __future__ import annotations

from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.replay.accounts import Accounts
from nvdsl.estimator.replay.state import Barrier, Block, Cause, Events, Op, Warp
from nvdsl.estimator.sass.effects import RANK_SHIFT

_OFFSET = (1 << RANK_SHIFT) - 1
#: A published hand-off includes the arrival and the wait, whose issue is counted apart.
_OWN_CYCLES = 9
#: These arrive when the warp's earlier work of some kind is done.
_ARRIVES_AFTER = {"ARRIVES": "cp.async", "UTCBAR": "tcgen05"}


class Barriers:
    """Most of its public methods are the actions of `Op`s."""

    def __init__(self, gpu: Gpu, accounts: Accounts, events: Events) -> None:
        self._gpu, self._accounts, self._events = gpu, accounts, events

    def _end_phase(self, barrier: Barrier, seen_at: float, cause: Cause) -> None:
        barrier.phase += 1
        barrier.seen_at, barrier.cause = seen_at - _OWN_CYCLES, cause
        waiters, barrier.waiters = barrier.waiters, []
        for warp, op, since in waiters:
            self._events.add(self._pass(barrier, warp, op, since), warp)

    def _pass(self, barrier: Barrier, warp: Warp, op: Op, now: float) -> float:
        return self._accounts.stall(warp, op.step, barrier.cause, now, barrier.seen_at)

    def _wait(
        self, barrier: Barrier, is_over: bool, warp: Warp, op: Op, now: float
    ) -> float | None:
        if is_over:
            return self._pass(barrier, warp, op, now)
        barrier.waiters.append((warp, op, now))
        return None

    def named(self, warp: Warp, op: Op, now: float) -> float | None:
        name, threads = op.detail
        barrier = warp.block.named[name]
        phase, barrier.expected = barrier.phase, max(threads // 32, 0)
        barrier.arrived += 1
        self._settle(
            barrier, warp.block.live_warps, now + self._gpu.named_barrier_latency, warp, op
        )
        if op.step.instruction.has("ARV"):
            return now
        return self._wait(barrier, barrier.phase > phase, warp, op, now)

    def _settle(self, barrier: Barrier, everyone: int, seen_at: float, warp: Warp, op: Op) -> None:
        if barrier.arrived and barrier.arrived >= (barrier.expected or everyone):
            barrier.arrived = 0
            waits_too = any(other.step is op.step for _, other, _ in barrier.waiters)
            cause = Cause("the other warps") if waits_too else Cause(f"the {warp.role}", op.step)
            self._end_phase(barrier, seen_at, cause)

    def cluster_arrive(self, warp: Warp, op: Op, now: float) -> float:
        barrier = warp.block.cluster.barrier
        warp.arrived_in[barrier] = barrier.phase
        barrier.arrived += 1
        self._settle_cluster(warp, op, now)
        return now

    def _settle_cluster(self, warp: Warp, op: Op, now: float) -> None:
        cluster = warp.block.cluster
        everyone = sum(block.live_warps for block in cluster.blocks)
        self._settle(cluster.barrier, everyone, now + self._gpu.remote_latency, warp, op)

    def cluster_wait(self, warp: Warp, op: Op, now: float) -> float | None:
        barrier = warp.block.cluster.barrier
        return self._wait(barrier, barrier.phase > warp.arrived_in.get(barrier, -1), warp, op, now)

    def note_exit(self, warp: Warp, op: Op, now: float) -> None:
        """A barrier of all the threads no longer waits for this warp."""
        for barrier in warp.block.named.values():
            self._settle(barrier, warp.block.live_warps, now, warp, op)
        cluster = warp.block.cluster.barrier
        cluster.arrived -= warp.arrived_in.get(cluster) == cluster.phase
        self._settle_cluster(warp, op, now)

    def initialise(self, warp: Warp, op: Op, now: float) -> float:
        for address, count, _ in op.detail:
            warp.block.mbarriers[address & _OFFSET] = Barrier(count)
        return now

    def arrive(self, warp: Warp, op: Op, now: float) -> float:
        i, cause, when = op.step.instruction, Cause(f"the {warp.role}", op.step), now
        if i.opcode in _ARRIVES_AFTER:
            when, cause = warp.issued.get(_ARRIVES_AFTER[i.opcode], (now, cause))
        elif i.opcode == "UGETNEXTWORKID":
            when, cause = now + self._gpu.block_latency, Cause("the next tile", op.step)
        for address, arrivals, nbytes in op.detail:
            block = warp.block_at(address)
            barrier = block.mbarriers[address & _OFFSET]
            warp.arrived_in[barrier] = barrier.phase
            warp.expected_bytes += max(nbytes, 0)
            if i.has("OPTOUT"):
                barrier.expected -= arrivals
                arrivals = 0
            if block is warp.block and when <= now:
                self._update(now, barrier, arrivals, nbytes, cause)
            else:
                delay = 0 if block is warp.block else self._gpu.remote_latency / 2
                self.update_at(max(now, when) + delay, block, address, arrivals, nbytes, cause)
        return now

    def update_at(
        self, when: float, block: Block, address: int, arrivals: int, nbytes: int, cause: Cause
    ) -> None:
        def update() -> None:
            self._update(when, block.mbarriers[address & _OFFSET], arrivals, nbytes, cause)

        self._events.add(when, update)

    def _update(
        self, now: float, barrier: Barrier, arrivals: int, nbytes: int, cause: Cause
    ) -> None:
        barrier.arrived += arrivals
        barrier.pending_bytes += nbytes
        while barrier.arrived >= barrier.expected > 0 and not barrier.pending_bytes:
            barrier.arrived -= barrier.expected
            self._end_phase(barrier, now + self._gpu.mbarrier_latency, cause)

    def test_phase(self, warp: Warp, op: Op, now: float) -> float | None:
        address, parity = op.detail
        barrier = warp.block.mbarriers[address & _OFFSET]
        # A parity that the trace does not know came from this warp's own arrival.
        parity = warp.arrived_in.get(barrier, 0) % 2 if parity < 0 else parity >> 31
        if (scoreboard := op.step.instruction.write_scoreboard) is not None:
            warp.scoreboards[scoreboard] = now + self._gpu.mbarrier_poll_latency
            warp.causes[scoreboard] = Cause("an mbarrier's answer")
        return self._wait(barrier, barrier.phase % 2 != parity, warp, op, now)
