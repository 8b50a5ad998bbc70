"""Each quantity of the model's table that a microbenchmark measures."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.estimator.gpus import Gpu
from tests.hardware import microbenchmarks as micro

#: Fewer would not fill a microbenchmark's unrolled loop.
FEWEST_STEPS = 16
SCHEDULERS = 4
WGMMA_FLOPS, MMA_SYNC_FLOPS = 2 * 64 * micro.WGMMA_N * 16, 2 * 16 * 8 * 16
TMA_BOX_BYTES = micro.BOX_ROWS * micro.LINE_BYTES


class Fit(NamedTuple):
    """The line through a microbenchmark's times at two lengths."""

    #: For each step.
    cycles: float
    us: float
    #: For no steps.
    fixed_us: float
    sms: int


class Quantity(NamedTuple):
    unit: str
    in_table: Callable[[Gpu], float]
    #: Takes the steps, and the number of SMs to fill.
    probe: Callable[[int, int], micro.Probe]
    steps: int
    value: Callable[[Fit], float] = lambda fit: fit.cycles
    #: A feature, where the probe would compile without it, and measure something else.
    needs: str | None = None

    def of(self, time, steps, sms):
        """`time` takes a probe, and gives its milliseconds and its clock in MHz."""
        us, mhz = np.transpose([time(self.probe(n, sms)) for n in (steps, 2 * steps)]) * [
            [1e3],
            [1],
        ]
        (cycles,), (step_us,) = np.diff(us * mhz) / steps, np.diff(us) / steps
        return float(self.value(Fit(cycles, step_us, us[0] - steps * step_us, sms)))

    def estimated(self, gpu, steps, sms):
        """What the microbenchmark would measure if the model were right."""

        def time(probe):
            estimate = nv.estimate(probe.work, gpu=gpu)
            return estimate.ms, estimate.launches[0].clock_mhz

        return self.of(time, steps, sms)


def _one_sm(probe, *options):
    return lambda steps, sms: probe(steps, *options)


def _read_tb_per_s(fit):
    return 2 * fit.sms * micro.BLOCK_BYTES / fit.us / 1e6


_in_cycles = functools.partial(Quantity, "cycles")

QUANTITIES = {
    "L1 latency": _in_cycles(lambda gpu: gpu.l1_latency, _one_sm(micro.chase_global, "", 8), 8192),
    "L2 latency": _in_cycles(
        lambda gpu: gpu.l2_latency, _one_sm(micro.chase_global, ".cg", 64), 1024
    ),
    "DRAM latency": _in_cycles(
        lambda gpu: gpu.dram_latency, _one_sm(micro.chase_global, "", 4096), 512
    ),
    "shared latency": _in_cycles(lambda gpu: gpu.shared_latency, _one_sm(micro.chase_shared), 8192),
    "TMA latency from L2": _in_cycles(
        lambda gpu: gpu.l2_latency + gpu.tma_latency, _one_sm(micro.copy_tiles, 1, 64, 1), 1024
    ),
    "DRAM read bandwidth": Quantity(
        *("TB/s", lambda gpu: gpu.dram_read_tb_per_s),
        *(lambda steps, sms: micro.read_global(steps, steps, 2 * sms), 64),
        _read_tb_per_s,
    ),
    "DRAM copy bandwidth": Quantity(
        *("TB/s", lambda gpu: gpu.dram_copy_tb_per_s),
        *(lambda steps, sms: micro.copy_global(steps, 2 * sms), 64),
        lambda fit: 2 * _read_tb_per_s(fit),
    ),
    "L2 bandwidth": Quantity(
        *("TB/s", lambda gpu: gpu.l2_tb_per_s),
        *(lambda steps, sms: micro.read_global(steps, 2, 2 * sms), 256),
        _read_tb_per_s,
    ),
    "shared bandwidth": Quantity(
        *("bytes a cycle", lambda gpu: micro.LINE_BYTES, _one_sm(micro.read_shared), 2048),
        lambda fit: micro.BLOCK_BYTES / fit.cycles,
    ),
    "TMA bandwidth of one SM": Quantity(
        *("bytes a cycle", lambda gpu: gpu.sm_read_rate),
        *(_one_sm(micro.copy_tiles, micro.BOX_ROWS, 16, micro.STAGES), 1024),
        lambda fit: TMA_BOX_BYTES / fit.cycles,
    ),
    "wgmma rate": Quantity(
        *("FLOPs a cycle", lambda gpu: gpu.tensor_flops, _one_sm(micro.wgmma, False), 2048),
        lambda fit: WGMMA_FLOPS / fit.cycles,
        needs="wgmma",
    ),
    "wgmma and its tail": _in_cycles(
        lambda gpu: WGMMA_FLOPS / gpu.tensor_flops + gpu.wgmma_latency,
        *(_one_sm(micro.wgmma, True), 2048),
        needs="wgmma",
    ),
    "tcgen05 rate": Quantity(
        *("FLOPs a cycle", lambda gpu: gpu.tensor_flops, _one_sm(micro.tcgen05), 2048),
        lambda fit: 2 * WGMMA_FLOPS / fit.cycles,
        needs="tcgen05",
    ),
    "mma.sync rate": Quantity(
        *("FLOPs a cycle", lambda gpu: gpu.tensor_flops * gpu.mma_sync_share),
        *(_one_sm(micro.mma_sync), 2048),
        lambda fit: 8 * 8 * MMA_SYNC_FLOPS / fit.cycles,
    ),
    "ex2 latency": _in_cycles(lambda gpu: gpu.pipe_latencies["xu"], _one_sm(micro.ex2, 1), 8192),
    "ex2 interval": _in_cycles(
        *(lambda gpu: gpu.pipe_intervals["xu"], _one_sm(micro.ex2, 8 * SCHEDULERS), 4096),
        lambda fit: fit.cycles / 8,
    ),
    "mbarrier hand-off": _in_cycles(
        *(lambda gpu: gpu.mbarrier_latency, _one_sm(micro.hand_off, True), 2048),
        lambda fit: fit.cycles / 2,
    ),
    "named barrier hand-off": _in_cycles(
        *(lambda gpu: gpu.named_barrier_latency, _one_sm(micro.hand_off, False), 2048),
        lambda fit: fit.cycles / 2,
    ),
    "launch": Quantity(
        "us", lambda gpu: gpu.launch_us, _one_sm(micro.launches), 32, lambda fit: fit.us
    ),
    "pair of events": Quantity(
        "us", lambda gpu: gpu.timer_us, _one_sm(micro.launches), 4, lambda fit: fit.fixed_us
    ),
}
