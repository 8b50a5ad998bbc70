"""The time of tcgen05's work. One thread issues it, for all four of an SM's tensor cores."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import NamedTuple

from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.replay.accounts import Accounts
from nvdsl.estimator.replay.segments import PIPES
from nvdsl.estimator.replay.state import SCHEDULERS, SHARED, TENSOR, Block, Cause, Events, Op, Warp
from nvdsl.estimator.results import TENSOR_CORES
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.tcgen05 import K_BYTES, MMAS, PARTS, copied_bytes, mma_of
from nvdsl.estimator.trace.accesses import LINE_BYTES

#: An SM's tensor cores have so many rows, and a lone block's MMA of fewer leaves the rest idle.
_ROWS = 128
#: Every kind takes as long as f16 does, for a K of the same bytes.
_F16_K = 16
#: For a descriptor that depends on unknown data: 128 by 256.
_USUAL_DESCRIPTOR = 8 << 24 | 32 << 17
_CORES = range(TENSOR, SCHEDULERS * len(PIPES), len(PIPES))
_QUEUE, _ROOM = Cause("a place in the tcgen05 queue"), Cause("room in tensor memory")


class Work(NamedTuple):
    """An MMA or a copy to tensor memory, on each SM that takes part."""

    cycles: float
    #: Its reads of shared memory, and those of them that come before it starts to multiply.
    wavefronts: float
    lead: float
    blocks: int
    flops: float


def work_of(i: Instruction, detail: tuple[int, ...], gpu: Gpu) -> Work:
    """A pair's blocks each read half of B, and nothing is read for an A in tensor memory."""
    blocks = 2 if i.has("2CTA") else 1
    if i.opcode not in MMAS:
        return Work(0, copied_bytes(i) / LINE_BYTES if i.opcode == "UTCCP" else 0, 0, blocks, 0)
    m, n, k, is_sparse = mma_of(i, _USUAL_DESCRIPTOR if detail[0] < 0 else detail[0])
    a, b = i.operands[:2]
    a_rows = m / blocks * (a.startswith("gdesc") and "REUSE" not in a)
    b_rows = n / blocks * (1 + is_sparse) * ("REUSE" not in b)
    rows = m / blocks if i.has("2CTA", "WS") else _ROWS
    lead, rest = (each * K_BYTES / LINE_BYTES for each in (a_rows, b_rows))
    cycles = 2 * rows * n * _F16_K / gpu.tensor_flops
    return Work(cycles, lead + rest, lead, blocks, 2 * m * n * k * (1 + is_sparse))


class Tcgen05:
    """Its public methods are the actions of `Op`s."""

    def __init__(self, gpu: Gpu, accounts: Accounts, events: Events) -> None:
        self._gpu, self._accounts, self._events = gpu, accounts, events
        #: By SM: when its last instructions end, its blocks' parts of tensor memory, and who waits.
        self._queues: dict[int, deque[float]] = defaultdict(deque)
        self._held: dict[int, dict[Block, int]] = defaultdict(dict)
        self._waiters: dict[int, deque[tuple[Warp, Op, float]]] = defaultdict(deque)

    def issue(self, warp: Warp, op: Op, now: float) -> float:
        cycles, wavefronts, lead, blocks, _ = op.detail
        gpu, accounts, queue = self._gpu, self._accounts, self._queues[warp.block.sm]
        if len(queue) >= gpu.tcgen05_queue:
            now = accounts.stall(warp, op.step, _QUEUE, now, queue.popleft())
        sms = [each.sm for each in warp.block.pair] if blocks > 1 else [warp.block.sm]
        free, busy = accounts.free, accounts.busy
        start = max(now, *(free[sm + TENSOR] for sm in sms))
        read = max(accounts.serve(sm + SHARED, now, wavefronts) for sm in sms)
        done = max(start + max(cycles, wavefronts), read)
        if (starved := (done - start - cycles) * SCHEDULERS * blocks) > 0:
            accounts.stalls[TENSOR_CORES, op.step, Cause("shared memory")] += starved
        for sm in sms:
            for core in _CORES:
                free[sm + core] = done
                busy[sm + core] += cycles
        queue.append(done)
        if cycles and not warp.block.sm:
            accounts.timeline.draw(TENSOR_CORES, done - cycles, done, "mma", "tcgen05.mma", op.step)
        # The published latency includes the wait for the commit's mbarrier, which is counted apart.
        latency = gpu.tcgen05_latency + gpu.tcgen05_pair_latency * (blocks - 1)
        written = max(done, start + lead + cycles) + latency - gpu.mbarrier_latency
        warp.issue("tcgen05", written, Cause("the MMAs", op.step))
        return now

    def allocate(self, warp: Warp, op: Op, now: float) -> float | None:
        if self._take(warp.block, op.detail[0]):
            return now
        self._waiters[warp.block.sm].append((warp, op, now))
        return None

    def _take(self, block: Block, parts: int) -> bool:
        held = self._held[block.sm]
        if fits := sum(held.values()) + parts <= PARTS:
            held[block] = held.get(block, 0) + parts
        return fits

    def free(self, warp: Warp, op: Op, now: float) -> float:
        """A block is taken to free all of its columns at once."""
        self._held[warp.block.sm].pop(warp.block, None)
        waiters = self._waiters[warp.block.sm]
        while waiters and self._take(waiters[0][0].block, waiters[0][1].detail[0]):
            other, waiting, since = waiters.popleft()
            self._events.add(self._accounts.stall(other, waiting.step, _ROOM, since, now), other)
        return now
