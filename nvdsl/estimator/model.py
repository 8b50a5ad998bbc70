"""Estimates a function's launches, one after another."""

from __future__ import annotations

import math
import numbers

import numpy as np

from nvdsl.arch import architecture, occupancy
from nvdsl.errors import ArgumentError, EstimateError
from nvdsl.estimator import diagnosis
from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.launches import KernelLaunch
from nvdsl.estimator.replay.machine import Deadlock, Machine, Workload
from nvdsl.estimator.results import TENSOR_CORES, LaunchEstimate, describe_line
from nvdsl.estimator.sampling import Sample, Sampler
from nvdsl.estimator.sass.cubins import kernel_of, short_name

_CLOCK_RANGE_MHZ = (100, 10_000)
_CLOCK_STEP_MHZ = 15


def checked_clock(clock_mhz: object) -> float | None:
    low, high = _CLOCK_RANGE_MHZ
    if clock_mhz is None:
        return None
    if not (isinstance(clock_mhz, numbers.Real) and low <= float(clock_mhz) <= high):
        raise ArgumentError(
            f"clock_mhz is {clock_mhz!r}",
            f"Give the SM clock in MHz, from {low} to {high}, or None for a sustained one.",
        )
    return float(clock_mhz)


class Estimator:
    """It remembers what earlier launches left in L2."""

    def __init__(self, gpu: Gpu, clock_mhz: float | None = None) -> None:
        self.gpu, self._clock_mhz = gpu, clock_mhz
        self._cached: list[range] = []
        #: By all that they depend on, for the launches whose paths need no data.
        self._known: dict[object, tuple[LaunchEstimate, list[range]]] = {}
        self._is_first = True

    def launch(self, launch: KernelLaunch) -> LaunchEstimate:
        overlaps = not self._is_first and launch.image.launch_attributes(launch.name).dependent
        key = launch.image, launch.name, launch.shape, launch.parameters, overlaps, *self._cached
        if key in self._known:
            estimate, arrays = self._known[key]
        else:
            sample = self._sample(launch)
            estimate, arrays = self._estimate(launch, sample, overlaps), sample.arrays
            if not sample.needs_data:
                self._known[key] = estimate, arrays
        self._is_first = False
        self._cached = [each for each in self._cached if each not in arrays] + arrays
        while sum(map(len, self._cached)) > self.gpu.l2_bytes:
            self._cached.pop(0)
        return estimate

    def _sample(self, launch: KernelLaunch) -> Sample:
        gpu, shape, arch = self.gpu, launch.shape, architecture(self.gpu.target)
        kernel = kernel_of(launch.image, launch.name, gpu.target)
        reserved = arch.reserved_shared_bytes * arch.has("clusters")
        static = max(kernel.static_shared_bytes - reserved, 0)
        shared, threads = static + shape.dynamic_shared_bytes, math.prod(shape.block)
        resident, lacking = occupancy(threads, kernel.registers, shared, arch)
        if not resident or not gpu.clusters(math.prod(shape.cluster)):
            why = "its cluster is too large" if resident else f"an SM lacks the {lacking} for it"
            raise EstimateError(
                f"`{short_name(launch.name)}` cannot run on the {gpu.name}: {why}",
                "Use smaller blocks, clusters or tiles.",
            )
        l1_bytes = gpu.l1_bytes - resident * (shared + arch.reserved_shared_bytes)
        return Sampler(kernel, launch, gpu, resident).sample(self._cached, l1_bytes)

    def _estimate(self, launch: KernelLaunch, sample: Sample, overlaps: bool) -> LaunchEstimate:
        gpu, work = self.gpu, sample.work
        loads, clocks = np.transpose(gpu.clocks)
        clock = self._clock_mhz or float(clocks[-2 if work.mma_role else 0])
        machine, running, cycles = self._replay(work, clock, overlaps)
        if self._clock_mhz is None and work.mma_role:
            # The load sets the clock, and the clock sets how many cycles DRAM takes.
            load = diagnosis.utilisation(machine.accounts, cycles)[TENSOR_CORES]
            if any("tensor" in x.pipes for each in work.segments.values() for x in each):
                # At its own limit, `mma.sync` still leaves the rest of their power unused.
                load *= gpu.mma_sync_share
            sustained = np.interp(load * work.sharers / gpu.sms, loads, clocks)
            clock = float(round(sustained / _CLOCK_STEP_MHZ) * _CLOCK_STEP_MHZ)
            machine, running, cycles = self._replay(work, clock, overlaps)

        size = math.prod(launch.shape.cluster)
        totals = {name: x * work.sharers / size for name, x in machine.accounts.totals.items()}
        totals |= sample.totals
        if sample.straggler:
            start, alone = sample.straggler
            other, lasts, with_launch = self._replay(alone, clock, overlaps)
            if (waits := start * running) + lasts > running:
                machine, work, running, cycles = other, alone, waits + lasts, waits + with_launch
        accounts = machine.accounts
        busy = diagnosis.utilisation(accounts, cycles)
        return LaunchEstimate(
            work.name,
            gpu,
            launch.shape,
            cycles,
            clock,
            diagnosis.limit(busy, running / cycles, work.sharers / gpu.sms),
            busy,
            diagnosis.stalls(accounts, cycles, running / cycles - busy[TENSOR_CORES]),
            blocks_per_sm=work.resident,
            waves=math.prod(launch.shape.grid) / size / gpu.clusters(size) / work.resident,
            flops=totals.get("flops", 0),
            l2_bytes=totals.get("l2 bytes", 0),
            dram_bytes=totals.get("dram bytes", 0),
            assumptions=tuple(
                f"{guess}, at {describe_line(place)}" if place else guess
                for guess, place in sample.assumptions
            ),
            timeline=machine.timeline.spans(running),
        )

    def _replay(self, work: Workload, clock: float, overlaps: bool) -> tuple[Machine, float, float]:
        """With the cycles of the kernel alone, and with its launch."""
        try:
            running = (machine := Machine(work, self.gpu, clock, extrapolates=True)).run()
        except Deadlock:
            # Warps that skipped out of proportion would end so, too.
            if not machine.timeline.skipped:
                raise
            running = (machine := Machine(work, self.gpu, clock, extrapolates=False)).run()
        if not overlaps:
            return machine, running, running + self.gpu.launch_us * clock
        gap = self.gpu.dependent_launch_us * clock
        return machine, running, running + max(gap - (machine.prologue or 0), 0)
