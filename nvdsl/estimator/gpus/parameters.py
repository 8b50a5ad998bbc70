"""The hardware quantities that an estimate needs of a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Evidence(NamedTuple):
    """A model's error on the published times that it was not fitted to, as shares of them."""

    points: int
    mean_error: float
    worst_error: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Gpu:
    """Latencies and intervals are in SM cycles, and rates in bytes a cycle, unless named."""

    name: str
    target: str
    #: What `python -m benchmarks.published` gives, or None if that has no times for this GPU.
    evidence: Evidence | None
    #: The SMs of each GPC. A cluster lies within one.
    gpcs: tuple[int, ...]
    #: The sustained clock in MHz, by the share of the time that the tensor cores are busy.
    clocks: tuple[tuple[float, float], ...]

    launch_us: float
    #: For a programmatic dependent launch, after another kernel.
    dependent_launch_us: float
    #: What a pair of CUDA events adds to the time between them.
    timer_us: float
    #: From a block's exit to the first instruction of the next, and between two blocks' starts.
    block_latency: float
    block_interval: float

    #: By pipe, the cycles for which a warp's instruction holds one scheduler's share of it.
    pipe_intervals: Mapping[str, float]
    #: For the pipes whose results are awaited on a scoreboard.
    pipe_latencies: Mapping[str, float]
    #: In which an instruction must read its registers.
    operand_cycles: int
    branch_latency: float
    #: Dense f16 with an f32 accumulator, for each SM and cycle.
    tensor_flops: int
    #: The rate of each other kind of MMA, as a multiple of that. See `mma_kind`.
    mma_rates: Mapping[str, float]
    #: The share of those rates that `mma.sync` can reach.
    mma_sync_share: float
    wgmma_latency: float
    #: The wgmmas that an SM takes before the oldest is done.
    wgmma_queue: int
    #: The share of each register bank's reads that a running wgmma takes for its accumulator.
    wgmma_register_share: float
    #: From a tcgen05 MMA's end until a warp has seen its commit, and what a pair's adds to that.
    tcgen05_latency: float = 0
    tcgen05_pair_latency: float = 0
    #: The MMAs and copies that an SM takes before the oldest is done.
    tcgen05_queue: int = 0

    #: L1 and shared memory are one array, which serves a wavefront of 128 bytes a cycle.
    l1_bytes: int
    shared_latency: float
    l1_latency: float
    #: The wavefronts that may wait for that array before a warp must.
    lsu_queue: float
    #: The least for which an access with 64-bit addresses holds it.
    global_interval: float
    #: And any other access.
    shared_interval: float = 1
    #: To another block's shared memory, with the rate for all SMs together.
    remote_latency: float
    remote_tb_per_s: float
    #: For a poll to give its answer, and for a waiting warp to get it after the last arrival.
    mbarrier_poll_latency: float
    mbarrier_latency: float
    named_barrier_latency: float

    tma_interval: float
    #: What TMA adds to a load's latency.
    tma_latency: float
    #: Between an SM and the crossbar.
    sm_read_rate: float
    sm_write_rate: float
    l2_bytes: int
    #: The stores that L2 holds before DRAM must take them.
    l2_dirty_bytes: int
    l2_tb_per_s: float
    l2_latency: float
    #: SMs drift apart, so one that has been idle may take so many cycles of its share at once.
    burst_cycles: float
    #: What a saturated L2 or DRAM adds to its own latency, as a multiple of that.
    loaded_latency: float
    l2_requests_per_ns: float
    l2_slices: int
    #: Between atomics on one sector.
    atomic_interval: float
    dram_latency: float
    #: For reads alone, and for reads and writes in equal parts.
    dram_read_tb_per_s: float
    dram_copy_tb_per_s: float

    @property
    def sms(self) -> int:
        return sum(self.gpcs)

    @property
    def trust(self) -> str:
        """Goes with each estimate that is shown."""
        if self.evidence is None:
            return f"unchecked: no published time for the {self.name} has been compared with it"
        points, mean, worst = self.evidence
        return (
            f"off by {mean:.0%} on average, and {worst:.0%} at worst, "
            f"on {points} published times for the {self.name}"
        )

    def clusters(self, size: int) -> int:
        """How many clusters have an SM for each of their blocks at once."""
        return sum(sms // size for sms in self.gpcs)
