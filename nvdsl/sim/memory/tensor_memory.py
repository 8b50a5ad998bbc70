"""Each block's tensor memory: 128 lanes by 512 columns of 32 bits (PTX manual, 9.7.16.1)."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.tensor_memory_races import TensorMemoryRaces
from nvdsl.sim.memory.heap import Segment
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

LANES, COLUMNS = 128, 512
#: Every instruction moves whole strips of so many lanes.
STRIP = 16
STRIPS = LANES // STRIP
_DEFINED = 0x01010101


class Window(NamedTuple):
    """The same columns of some strips, which are numbered through the batch."""

    strips: Array
    columns: slice
    #: For each strip, the thread that issues the access.
    ids: Array

    def describe(self, position: int, column: int) -> str:
        first = self.strips[position] % STRIPS * STRIP
        return f"column {column}, lanes {first} to {first + STRIP - 1}, of tensor memory"


class TensorMemory:
    """Values are by strip, lane and column. Marks of undefined values are by byte."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.segment = Segment(batch.blocks * LANES * COLUMNS * 4, written=False)
        self.cells, self.flags = (
            each.view(np.uint32).reshape(-1, STRIP, COLUMNS)
            for each in (self.segment.data, self.segment.flags())
        )
        self.marks: Array | None = None
        self.allocated = np.zeros((batch.blocks, COLUMNS), bool)
        #: For a report: by block and first column, the last `tcgen05.dealloc` and its end.
        self.freed: dict[tuple[int, int], tuple[Site, int]] = {}
        self.races = TensorMemoryRaces(batch, self.cells.shape[::2])

    def read(self, window: Window, work: str) -> tuple[Array, Array | None]:
        """`work` is the kind of asynchronous work that reads."""
        self._begin(window)
        self.races.read(window, work)
        return self.peek(window)

    def peek(self, window: Window) -> tuple[Array, Array | None]:
        """The reading half of an update, whose `write` is checked for races."""
        self._check_allocated(window)
        return self.cells[window.strips, :, window.columns], self._marks(window)

    def write(
        self,
        window: Window,
        work: str,
        values: Array,
        marks: Array | None,
        lanes: Array | None = None,
    ) -> None:
        """`lanes` says which lanes of each strip are written, if not all."""
        strips, columns, ids = window
        at: tuple[Array, Array | slice] = strips, slice(None)
        if lanes is not None:
            which, chosen = np.nonzero(lanes)
            at, values = (strips[which], chosen), values[lanes]
            marks = None if marks is None else marks[lanes]
            window = Window(strips[lanes.any(axis=1)], columns, ids[lanes.any(axis=1)])
        self._begin(window)
        self.races.write(window, work, lambda: (self.cells[(*at, columns)] == values).all(axis=1))
        self.cells[(*at, columns)] = values
        if marks is None:
            self.flags[(*at, columns)] = _DEFINED
            return
        if self.marks is None:
            self.marks = np.zeros((len(self.cells), STRIP, COLUMNS * 4), int)
        self.marks[(*at, _bytes(columns))] = marks
        self.flags[(*at, columns)] = np.ascontiguousarray(marks == 0).view(np.uint32)

    def allocate(self, block: int, columns: slice) -> None:
        self.allocated[block, columns] = True

    def free(self, block: int, columns: slice, lane: int) -> None:
        window = Window(block * STRIPS + np.arange(STRIPS), columns, np.full(STRIPS, lane))
        self._check_allocated(window)
        self.races.free(window)
        self.allocated[block, columns] = False
        self.freed[block, columns.start] = self.batch.site, columns.stop
        self.flags[window.strips, :, columns] = 0
        if self.marks is not None:
            self.marks[window.strips, :, _bytes(columns)] = 0

    def _begin(self, window: Window) -> None:
        self._check_allocated(window)
        if profile := self.batch.launch.profile:
            columns = window.columns.stop - window.columns.start
            profile.count_tensor_memory(self.batch.site, len(window.strips) * STRIP * columns * 4)

    def _check_allocated(self, window: Window) -> None:
        batch, (strips, columns, ids) = self.batch, window
        allocated = self.allocated[strips // STRIPS, columns]
        if columns.stop <= COLUMNS and allocated.all():
            return
        position = int(allocated.all(axis=1).argmin())
        block = int(strips[position]) // STRIPS
        column = columns.start + int(np.append(allocated[position], False).argmin())
        owner = "this block"
        if block != batch.block_of[ids[position]]:
            owner = f"block {batch.launch.block_at(batch.first_block + block)}"
        cause = (
            f"out of bounds: `{batch.site.opcode}` uses columns {columns.start} to"
            f" {columns.stop - 1} of tensor memory, and {owner} has not allocated column {column}"
        )
        remedy = (
            "Allocate enough columns, start from the address that `tcgen05.alloc` gave, and"
            " deallocate only after a barrier that follows every use."
        )
        error = batch.error("out-of-bounds", cause, remedy, ids[position], "tensor memory")
        error.related += [
            ("deallocated here", site.place)
            for (owner_block, start), (site, stop) in self.freed.items()
            if owner_block == block and start <= column < stop
        ]
        raise error

    def _marks(self, window: Window) -> Array | None:
        batch, site, (strips, columns, ids) = self.batch, self.batch.site, window
        flags = self.flags[strips, :, columns]
        if flags.min() == _DEFINED:
            return None
        undefined = np.ascontiguousarray(flags).view(np.uint8) == 0
        marks = np.zeros(undefined.shape, int)
        if self.marks is not None:
            marks = self.marks[strips, :, _bytes(columns)] * undefined
        width = flags.shape[2]

        def origin(number: int) -> KernelError:
            position, column = divmod(number, width)
            where = window.describe(position, columns.start + column)
            cause = f"`{site.opcode}` reads {where}, which nothing has written"
            remedy = (
                "Write it first. An accumulator's first `tcgen05.mma` must not add to it: make its"
                " enable-input-d false."
            )
            return batch.error("uninitialized", cause, remedy, ids[position], "tensor memory", site)

        if (unwritten := undefined & (marks == 0)).any():
            new = batch.undefined.create(len(strips) * width, origin).reshape(-1, 1, width)
            marks += new.repeat(4, axis=2) * unwritten
        return marks


def _bytes(columns: slice) -> slice:
    return slice(4 * columns.start, 4 * columns.stop)
