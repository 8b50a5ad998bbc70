"""One launch: its shape, its settings, and the batches that run it."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from tqdm import tqdm

from nvdsl import config
from nvdsl.device import Dim3, LaunchShape, Stop
from nvdsl.errors import ArgumentError, KernelError, Place
from nvdsl.sim.checks.causality import Graph
from nvdsl.sim.checks.ordering import Timeline
from nvdsl.sim.checks.shadow import Shadow
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.pending_blocks import PendingBlocks
from nvdsl.sim.engine.program import Kernel
from nvdsl.sim.engine.scheduler import Outcome, Scheduler
from nvdsl.sim.engine.schedules import Schedule
from nvdsl.sim.hardware import SHARED_START
from nvdsl.sim.memory.heap import Segment, host_bytes
from nvdsl.sim.ptx.scalars import Array, round_up

if TYPE_CHECKING:
    from nvdsl.sim.checks.stream_order import Task
    from nvdsl.sim.profile import Counter

#: Enough lanes to hide Python's cost for each instruction, and few enough to stay in the cache.
_BATCH_LANES = 16384
_BATCH_BYTES = 4 << 20
_PROGRESS_DELAY_SECONDS = 2


class Launch:
    """Blocks are numbered cluster by cluster, so that a cluster's blocks are adjacent."""

    def __init__(
        self,
        kernel: Kernel,
        shape: LaunchShape,
        parameters: int,
        number: int,
        on_fault: Callable[[KernelError], None] | None,
    ) -> None:
        self.kernel = kernel
        self.heap = kernel.program.heap
        shape = _checked_shape(kernel, shape)
        self.shape: LaunchShape = shape
        self.number: int = number
        self.on_fault = on_fault
        self.profile: Counter | None = None
        self.print: Callable[[str], object] = lambda text: sys.stdout.write(text)
        #: Called once, when it has finished or failed.
        self.on_end: Callable[[], None] = lambda: None
        #: Called once, when the launch's turn has come.
        self.before_start: Callable[[Launch], None] | None = None
        #: Called for each block at a breakpoint.
        self.on_stop: Callable[[Stop], None] | None = None
        #: Called when it has finished, if a trial has computed what it is to leave in memory.
        self.set_results: Callable[[], None] | None = None
        self.step_limit = config.sim_step_limit()
        self.checks_races = config.sim_checks()
        self.traps = config.sim_traps()
        self.schedule = Schedule()
        #: For the races with other kernels and copies.
        self.task: Task | None = None
        #: For a cooperative launch, the address of the words that hold its grid barrier.
        self.grid_workspace: int = 0
        self.threads = math.prod(shape.block)
        self.warps_per_block: int = -(-self.threads // 32)
        self.blocks = math.prod(shape.grid)
        self.cluster_size: int = math.prod(shape.cluster)
        numbers = np.arange(self.warps_per_block * 32, dtype=np.uint32)
        self.thread_indices = _coordinates(numbers, shape.block)
        self.shared_bytes: int = kernel.static_shared_bytes + shape.dynamic_shared_bytes
        self.shared_layout = kernel.shared_layout(shape.dynamic_shared_bytes)
        self.parameters = _copy_parameters(kernel, parameters)
        start = kernel.entry.blocks[0].steps[0].site
        self.timeline = Timeline(
            self.blocks, self.warps_per_block, self.cluster_size, kernel.features, start
        )
        self.graph = Graph(self.timeline)
        #: The report of a read of unwritten memory. It waits, since a later write makes it a race.
        self.unwritten_read: KernelError | None = None
        self._shadows: dict[Segment, Shadow] = {}
        self._started = 0
        self._wave = max(resident_blocks(kernel, shape), self.cluster_size)
        # The blocks of a cooperative launch all start at once, so none can be cancelled.
        cancellable = "try_cancel" in kernel.features and not kernel.attributes.cooperative
        self._pending = PendingBlocks(
            self.blocks, self.cluster_size, self._wave, self.schedule, cancellable
        )
        self._resident: list[Scheduler] = []
        self._progress: tqdm[NoReturn] | None = None

    def block_indices(self, numbers: Array) -> list[Array]:
        grid, cluster = self.shape.grid, self.shape.cluster
        clusters = grid[0] // cluster[0], grid[1] // cluster[1], grid[2] // cluster[2]
        outer = _coordinates(numbers // self.cluster_size, clusters)
        inner = _coordinates(numbers % self.cluster_size, cluster)
        return [outer[axis] * cluster[axis] + inner[axis] for axis in range(3)]

    def block_at(self, number: int) -> Dim3:
        x, y, z = map(int, self.block_indices(np.asarray(number)))
        return x, y, z

    def thread_at(self, number: int) -> Dim3:
        x, y, z = (int(axis[number]) for axis in self.thread_indices)
        return x, y, z

    def shadow_of(self, segment: Segment) -> Shadow:
        if segment not in self._shadows:
            self._shadows[segment] = Shadow(len(segment.data), self.timeline)
        return self._shadows[segment]

    def report(self, error: KernelError) -> None:
        if self.on_fault:
            self.on_fault(error)
        elif error.kind == "uninitialized" and self.checks_races:
            self.unwritten_read = self.unwritten_read or error
        else:
            raise error

    def show_progress(self, blocks: int = 0) -> None:
        if self._progress is None:
            self._progress = tqdm(
                desc=f"simulating {self.kernel.name}",
                total=self.blocks,
                unit="block",
                delay=_PROGRESS_DELAY_SECONDS,
                miniters=0,
                leave=False,
                disable=None,
            )
        self._progress.update(blocks)

    def hide_progress(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None

    def advance(self) -> Outcome:
        """Runs until the launch is over, or until it only waits for memory to change."""
        prelude, self.before_start = self.before_start, None
        if prelude:
            prelude(self)
        try:
            with np.errstate(all="ignore"):
                outcome = self._advance()
                # No other stream may run between the trial and the writing of its results.
                while self.set_results and outcome is Outcome.BUSY:
                    outcome = self._advance()
        except KernelError as error:
            earlier = self.unwritten_read
            if earlier is None or (error.kind, error.buffer) == ("race", earlier.buffer):
                raise
            raise earlier from None
        finally:
            self.hide_progress()
        set_results, self.set_results = self.set_results, None
        if set_results and outcome is Outcome.DONE:
            set_results()
        return outcome

    def _advance(self) -> Outcome:
        while self._resident or self._admit():
            before = self.changes
            outcomes = [each.run() for each in self._resident]
            if self.unwritten_read:
                raise self.unwritten_read
            changed = before != self.changes
            waiting = []
            for scheduler, outcome in zip(self._resident, outcomes, strict=True):
                if outcome is not Outcome.DONE:
                    waiting.append(scheduler)
                    continue
                scheduler.batch.close()
                if self.blocks > scheduler.batch.blocks:
                    self.show_progress(scheduler.batch.blocks)
            self._resident = waiting
            if Outcome.DONE in outcomes or (self.polls_memory and self._admit()):
                continue
            if Outcome.BUSY in outcomes:
                return Outcome.BUSY
            if not changed:
                return Outcome.STUCK
        return Outcome.DONE

    @property
    def changes(self) -> tuple[int, ...]:
        return self._started, *(each.batch.changes for each in self._resident)

    @property
    def polls_memory(self) -> bool:
        return any(each.batch.memory_polls for each in self._resident)

    def _admit(self) -> bool:
        """Starts more blocks, as far as the GPU would have room for them."""
        stride, shared = self.warps_per_block * 32, self.shared_bytes + 1024
        busy = sum(np.count_nonzero(each.batch.running) for each in self._resident)
        stack = self.kernel.entry.stack_bytes * stride
        wanted = min(_BATCH_LANES // stride, _BATCH_BYTES // (shared + stack // 8))
        size = max(wanted // self.cluster_size, 1) * self.cluster_size
        room = (self._wave - int(busy)) // self.cluster_size * self.cluster_size
        if not (blocks := self._pending.start(size, room)):
            return False
        self._resident.append(Scheduler(Batch(self, blocks.start, len(blocks))))
        self._started += len(blocks)
        return True

    def cancel_cluster(self, thief: Batch) -> Dim3 | None:
        """The first block of a cluster that now will never start, if there is one."""
        if (first := self._pending.cancel()) is None:
            return None
        # The batch that takes the work also gets the steps for it.
        self.step_limit += config.sim_step_limit() * self.cluster_size // thief.blocks
        self.show_progress(self.cluster_size)
        return self.block_at(first)

    def report_deadlock(self) -> None:
        """No thread can run. Raises, unless a lenient run can report some wait and pass it."""
        if any(each.force() for each in self._resident):
            return
        by_place: dict[Place | None, KernelError] = {}
        for scheduler in self._resident:
            for report in scheduler.reports():
                by_place.setdefault(report.place, report)
        error, *others = by_place.values()
        error.related += [(other.cause, other.place) for other in others[:8] if other.place]
        if self._pending and self.polls_memory:
            error.remedy += (
                f" Only {self._started} of the {self.blocks} blocks have started:"
                " the others wait for room on the GPU."
            )
        raise error


def resident_blocks(kernel: Kernel, shape: LaunchShape) -> int:
    """How many blocks fit on the GPU at once, in whole clusters."""
    shape = _checked_shape(kernel, shape)
    warps, cluster = -(-math.prod(shape.block) // 32), math.prod(shape.cluster)
    shared = round_up(SHARED_START + kernel.static_shared_bytes + shape.dynamic_shared_bytes, 128)
    # A warp takes its registers from one quarter of an SM, 8 a thread at a time.
    registers = 32 * round_up(kernel.program.image.registers.get(kernel.name) or 1, 8)
    gpu, info = kernel.program.gpu, kernel.program.gpu.info
    most_warps = min(info.max_threads_per_sm // 32, info.registers_per_sm // 4 // registers * 4)
    per_sm = min(gpu.max_blocks_per_sm, most_warps // warps, info.shared_bytes_per_sm // shared)
    return info.sm_count * per_sm // cluster * cluster


def _coordinates(numbers: Array, sizes: Dim3) -> list[Array]:
    return [numbers % sizes[0], numbers // sizes[0] % sizes[1], numbers // (sizes[0] * sizes[1])]


def _copy_parameters(kernel: Kernel, pointers: int) -> Segment:
    segment = Segment(kernel.param_layout.end)
    if kernel.parameters:
        table = (ctypes.c_void_p * len(kernel.parameters)).from_address(pointers)
        for (variable, start), pointer in zip(kernel.parameters.items(), table, strict=True):
            segment.data[start : start + variable.nbytes] = host_bytes(pointer, variable.nbytes)
    return segment


def _checked_shape(kernel: Kernel, shape: LaunchShape) -> LaunchShape:
    """Refuses what the driver would, and applies a cluster size that the kernel declares."""

    def declared(name: str) -> Dim3 | None:
        values = kernel.function.directives.get(name)
        x, y, z, *_ = *(values or ()), 1, 1, 1
        return (x, y, z) if values else None

    def refuse(cause: str) -> NoReturn:
        raise ArgumentError(f"cannot launch `{kernel.name}`: {cause}", "Change the launch shape.")

    grid, block, cluster, dynamic = shape
    gpu, info = kernel.program.gpu, kernel.program.gpu.info
    if required := declared("reqnctapercluster"):
        if tuple(cluster) not in ((1, 1, 1), required):
            refuse(f"it was compiled for clusters of {required}, not {cluster}")
        cluster = required
    for what, sizes, limits in (("grid", grid, info.max_grid), ("block", block, info.max_block)):
        if not all(0 < size <= limit for size, limit in zip(sizes, limits, strict=True)):
            refuse(f"a {what} of {sizes} is not between (1, 1, 1) and {limits}")
    most = min(math.prod(declared("maxntid") or info.max_block), info.max_threads_per_block)
    if math.prod(block) > most:
        refuse(f"a block has {math.prod(block)} threads, and the limit is {most}")
    if declared("reqntid") not in (None, tuple(block)):
        refuse(f"it was compiled for blocks of {declared('reqntid')}, not {block}")
    most = min(math.prod(declared("maxclusterrank") or info.max_grid), gpu.max_cluster_size)
    if min(cluster) < 1 or math.prod(cluster) > most:
        refuse(f"a cluster has {math.prod(cluster)} blocks, and may have 1 to {most}")
    if any(size % part for size, part in zip(grid, cluster, strict=True)):
        refuse(f"a grid of {grid} is not a whole number of clusters of {cluster}")
    total, most = kernel.static_shared_bytes + dynamic, info.max_shared_bytes_per_block
    if dynamic < 0 or total > most:
        refuse(f"a block needs {total} bytes of shared memory, and the limit is {most}")
    return shape._replace(cluster=cluster)
