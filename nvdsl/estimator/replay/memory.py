"""The time of loads, stores, atomics and copies: each queues at the units that it passes."""

from __future__ import annotations

from collections.abc import Mapping

from nvdsl.estimator.caches import SECTOR_BYTES
from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.replay.accounts import Accounts
from nvdsl.estimator.replay.barriers import Barriers
from nvdsl.estimator.replay.hierarchy import Hierarchy, Misses
from nvdsl.estimator.replay.segments import READ_CYCLES
from nvdsl.estimator.replay.state import LSU, SHARED, TMA, Cause, Op, Warp
from nvdsl.estimator.sass.effects import RANK_SHIFT, is_atomic
from nvdsl.estimator.trace.accesses import LINE_BYTES

#: An MMA books its reads of shared memory when it is queued, up to this long before it makes them.
_BOOKED_AHEAD = 512
_LSU_QUEUE = Cause("a place in the load and store queue")
_DRAINING = Cause("earlier stores to drain")


class Memory:
    """Its public methods are the actions of `Op`s."""

    def __init__(
        self,
        gpu: Gpu,
        accounts: Accounts,
        hierarchy: Hierarchy,
        barriers: Barriers,
        misses: Mapping[int, Misses],
    ) -> None:
        self._gpu, self._accounts, self._misses = gpu, accounts, misses
        self._hierarchy, self._barriers = hierarchy, barriers

    def _through_lsu(self, warp: Warp, op: Op, now: float, cycles: float) -> tuple[float, float]:
        """When the warp may go on, and when the access has had its wavefronts."""
        accounts, sm = self._accounts, warp.block.sm
        done = max(
            accounts.serve(sm + LSU, now, cycles),
            accounts.serve(sm + SHARED, now, cycles) - _BOOKED_AHEAD,
        )
        queued = done - cycles - self._gpu.lsu_queue
        return accounts.stall(warp, op.step, _LSU_QUEUE, now, queued), done

    def shared(self, warp: Warp, op: Op, now: float) -> float:
        """Local memory and shuffles take the same way."""
        effect = op.step.effect
        assert effect
        wavefronts = op.detail[0] if op.detail else max(effect.nbytes // 4, 1)
        now, done = self._through_lsu(warp, op, now, max(wavefronts, self._gpu.shared_interval))
        awaited = "the shuffles" if effect.kind == "other" else f"the {effect.kind} memory accesses"
        read = max(now + READ_CYCLES, done - wavefronts)
        warp.hold(op.step, read, done + self._gpu.shared_latency, Cause(awaited, op.step))
        return now

    def load(self, warp: Warp, op: Op, now: float) -> float:
        wavefronts, sectors, lines, _ = op.detail
        gpu, sm, misses = self._gpu, warp.block.sm, self._misses[op.step.site]
        now, sent = self._through_lsu(warp, op, now, max(wavefronts, gpu.global_interval))
        done, cause = sent + gpu.l1_latency, Cause("the loads", op.step)
        if nbytes := sectors * SECTOR_BYTES * misses.l2_share:
            received = max(sent, self._hierarchy.receive(sm, now, nbytes))
            done = self._hierarchy.fetch(sm, now, nbytes, lines * misses.l2_share, misses, received)
        elif (
            not sectors
            and op.step.instruction.opcode == "LD"
            and len(warp.block.cluster.blocks) > 1
        ):
            # Only a generic address can reach another block's shared memory.
            done = max(done, self._hierarchy.exchange(sm, now, wavefronts * LINE_BYTES))
        if op.step.instruction.opcode == "LDGSTS":
            warp.issue("cp.async", done, cause)
            if warp.track:
                self._accounts.timeline.draw("copies", now, done, "copy", "cp.async", op.step)
        warp.hold(op.step, max(now + READ_CYCLES, sent - wavefronts), done, cause)
        return now

    def store(self, warp: Warp, op: Op, now: float) -> float:
        wavefronts, sectors, lines, in_a_row = op.detail
        gpu, sm, misses = self._gpu, warp.block.sm, self._misses[op.step.site]
        now, sent = self._through_lsu(warp, op, now, max(wavefronts, gpu.global_interval))
        taken = max(sent, self._hierarchy.send(sm, now, sectors * SECTOR_BYTES, lines, misses))
        awaited = "the stores"
        if is_atomic(op.step.instruction):
            taken = max(taken, self._hierarchy.atomics(sm, now, sectors * in_a_row, misses))
            awaited = "the atomics"
        done = taken + gpu.l2_latency
        warp.stored_at = max(warp.stored_at, done)
        # L1 holds the stores of about one round trip, and then the warps must wait.
        now = self._accounts.stall(warp, op.step, _DRAINING, now, taken - gpu.l2_latency)
        warp.hold(op.step, max(now + READ_CYCLES, sent), done, Cause(awaited, op.step))
        return now

    def tma(self, warp: Warp, op: Op, now: float) -> float:
        assert op.step.effect
        nbytes, moved, requests, barrier, receivers = op.detail
        gpu, sm, writes = self._gpu, warp.block.sm, op.step.effect.writes
        if nbytes < 0:
            # Its tensor map is not known, so the first copy brings all that is expected.
            nbytes = moved = 0 if writes else warp.expected_bytes
            requests = nbytes / LINE_BYTES
        cycles = max(gpu.tma_interval, requests)
        issued = self._accounts.serve(sm + TMA, now, cycles)
        start, misses = issued - cycles, self._misses[op.step.site]
        # What lies outside the array is never asked for.
        requests *= min(moved / nbytes, 1) if nbytes else 0
        if writes:
            sent = self._hierarchy.send(sm, start, moved, requests, misses)
            read = max(issued, sent) + gpu.tma_latency
            warp.issue("bulk", read, Cause("the TMA stores", op.step))
            done = warp.stored_at = max(warp.stored_at, read + gpu.l2_latency)
        else:
            warp.expected_bytes = max(warp.expected_bytes - nbytes, 0)
            blocks, cause = warp.block.cluster.blocks, Cause("the loads", op.step)
            targets = [each for rank, each in enumerate(blocks) if receivers >> rank & 1]
            is_paired = op.step.instruction.has("2CTA")
            targets = targets or [warp.block if is_paired else warp.block_at(barrier)]
            if op.step.instruction.modifiers[:2] == ("S", "S"):
                done = max(issued, self._hierarchy.exchange(sm, start, moved))
            else:
                done = max(issued, *(self._hierarchy.receive(x.sm, start, moved) for x in targets))
                done = self._hierarchy.fetch(sm, start, moved, requests, misses, done)
            # The published latency includes the issue and the wait, which are counted apart.
            done += max(gpu.tma_latency - gpu.tma_interval - gpu.mbarrier_latency, 0)
            for block in targets:
                # In each pair, the mbarrier's address says which of the two counts the bytes.
                counter = block.pair[barrier >> RANK_SHIFT & 1] if is_paired else block
                self._barriers.update_at(done, counter, barrier, 0, -nbytes, cause)
        if not sm:
            label = "TMA store" if writes else "TMA load"
            self._accounts.timeline.draw("copies", now, done, "copy", label, op.step)
        warp.hold(op.step, now + gpu.tma_interval, now, Cause("TMA to take the copy", op.step))
        return now

    def commit(self, warp: Warp, op: Op, now: float) -> float:
        """Closes a group of cp.async or bulk copies, which a scoreboard then counts."""
        i = op.step.instruction
        kind = "cp.async" if i.opcode == "LDGDEPBAR" else "bulk"
        done, cause = warp.issued.get(kind, (now, Cause("the copies")))
        warp.hold(op.step, done, done, cause)
        if i.read_scoreboard is not None:
            warp.groups[i.read_scoreboard].append((done, cause))
        return now

    def wait_for_groups(self, warp: Warp, op: Op, now: float) -> float:
        counter, pending = op.detail
        groups = warp.groups[counter]
        while len(groups) > pending:
            done, cause = groups.popleft()
            now = self._accounts.stall(warp, op.step, cause, now, done)
        return now

    def fence(self, warp: Warp, op: Op, now: float) -> float:
        """A block's own accesses pass in order, but a wider fence goes to L2 and back."""
        done = max(now, self._accounts.free[warp.block.sm + LSU]) + self._gpu.shared_latency
        if not op.step.instruction.has("CTA"):
            done = max(done, warp.stored_at) + self._gpu.l2_latency
        return self._accounts.stall(warp, op.step, Cause("a memory fence"), now, done)
