"""Whole clusters of a launch that run together, side by side in the same arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from nvdsl.device import Dim3
from nvdsl.errors import FaultKind, KernelError
from nvdsl.sim.checks.clocks import Clocks
from nvdsl.sim.checks.undefined import UndefinedValues
from nvdsl.sim.engine.lanes import Frame, Group, Lanes
from nvdsl.sim.memory.state_spaces import Memory
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.launch import Launch

T = TypeVar("T")


class Batch:
    """A lane's id is its block's position in the batch times `stride`, plus its thread's number."""

    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch: Launch = launch
        self.first_block: int = first_block
        self.blocks = blocks
        self.stride = launch.warps_per_block * 32
        self.size = blocks * self.stride
        self.block_of: Array = np.arange(blocks).repeat(self.stride)
        starts = np.arange(0, self.size, self.stride)
        self.everyone = Lanes((starts[:, None] + np.arange(launch.threads)).ravel())
        #: Threads that have not exited: their number, by block, and as a mask for each warp.
        self.live = len(self.everyone.ids)
        self.running = np.full(blocks, launch.threads)
        self.alive = self.everyone.present.copy()
        self.steps = 0
        #: Counts the events that could wake a waiting thread, such as stores and arrivals.
        self.changes = 0
        #: Counts reads of memory that another block or another launch might change.
        self.memory_polls = 0
        #: Where the running group is.
        self.frame = Frame(launch.kernel.entry)
        self.site = launch.kernel.entry.blocks[0].steps[0].site
        self.clocks = Clocks(self)
        self.memory = Memory(self)
        self.memory.grow_stack(self.frame)
        self.undefined = UndefinedValues(self)
        self.exit_checks: list[Callable[[Group], None]] = []
        self.store_checks: list[Callable[[Array], None]] = []
        #: Each tries to end a deadlock that hardware would not have, and says whether it did.
        self.deadlock_recoveries: list[Callable[[], bool]] = []
        self._units: dict[Callable[[Batch], Any], Any] = {}

    def unit(self, make: Callable[[Batch], T]) -> T:
        """The state of one hardware feature, made when the kernel first uses it."""
        if make not in self._units:
            self._units[make] = make(self)
        return cast(T, self._units[make])

    def existing(self, make: Callable[[Batch], T]) -> T | None:
        return self._units.get(make)

    def thread_index(self, axis: int) -> Array:
        """For each lane, or one value if all have the same."""
        if self.launch.shape.block[axis] == 1:
            return np.zeros(1, np.uint32)
        return np.tile(self.launch.thread_indices[axis], self.blocks)

    def block_index(self, axis: int) -> Array:
        indices = self.launch.block_indices(self.first_block + np.arange(self.blocks))[axis]
        if (indices == indices[0]).all():
            return indices[:1].astype(np.uint32)
        return indices.astype(np.uint32).repeat(self.stride)

    def tick(self) -> int:
        return self.launch.timeline.advance(self.site)

    def retire(self, g: Group) -> None:
        self.live -= g.size
        self.alive[g.lanes.warps] &= ~g.lanes.present
        self.running = np.bitwise_count(self.alive).reshape(self.blocks, -1).sum(axis=1, dtype=int)
        self.changes += 1
        for check in self.exit_checks:
            check(g)

    def close(self) -> None:
        """Frees the arrays now. They refer to the batch, and would wait for the cycle collector."""
        self.launch.timeline.exited[self.first_block :][: self.blocks] = True
        del self.memory, self.clocks, self.undefined, self.frame, self._units
        del self.exit_checks, self.store_checks, self.deadlock_recoveries

    def where(self, lane: int) -> tuple[Dim3, Dim3]:
        """The block and the thread."""
        block, thread = divmod(int(lane), self.stride)
        return self.launch.block_at(self.first_block + block), self.launch.thread_at(thread)

    def error(
        self,
        kind: FaultKind,
        cause: str,
        remedy: str,
        lane: int,
        buffer: str | None = None,
        site: Site | None = None,
    ) -> KernelError:
        """A report on an instruction: by default, the running one."""
        block, thread = self.where(lane)
        site = site or self.site
        line = f", PTX line {site.ptx.line}" if site.sources else ""
        if (seed := self.launch.schedule.seed) is not None:
            line += f", NVDSL_SIM_SEED={seed}"
        cause = f"{cause} [`{self.launch.kernel.name}`, block {block}, thread {thread}{line}]"
        error = KernelError(
            kind, cause, remedy, site.place, block=block, thread=thread, buffer=buffer
        )
        error.related += [("inlined from here", place) for place in site.sources[1:]]
        return error

    def fault(self, error: KernelError) -> None:
        """Raises a fault that hardware would likely survive, unless the user chose to go on."""
        self.launch.report(error)
