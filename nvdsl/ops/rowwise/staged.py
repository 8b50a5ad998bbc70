"""The kernel that reduces each row of a matrix and then rewrites it, as softmax and RMS norm do.

An operation is a function of one `Row`. The row is copied to shared memory, so global memory is
read once and written once however often the operation looks at it. Each thread reads back only
the 16-byte vectors that it copied itself, which takes no barrier and few registers, and so an SM
has enough blocks to keep loading while some of them compute.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Index
from nvdsl.ops.rowwise.plans import Plan
from nvdsl.ops.rowwise.row import Row


class _Matrix(NamedTuple):
    flat: nv.Tensor
    stride: Index


class _StagedRow(Row):
    """A row in shared memory, split into vectors at global memory's 16-byte boundaries.

    If it is `ragged`, its first and last vectors overlap the neighbouring rows.
    """

    #: Where a cluster shares the row: the barrier at which the other blocks' numbers arrive, and
    #: its phase.
    exchange: tuple[nv.MBarrier, Index] | None = None
    #: For each of this thread's vectors, the sums over its rows so far.
    column_sums: list[nv.Vector]

    def __init__(
        self,
        matrices: Sequence[_Matrix],
        shape: tuple[Index, nv.Scalar],
        row: nv.Scalar,
        staged: nv.Tensor,
        plan: Plan,
        ragged: bool,
    ):
        (rows, width), vector_width = shape, staged.shape[-1]
        super().__init__(staged.dtype, width, plan.lanes, vector_width)
        self._row, self._staged, self._plan, self._ragged = row, staged, plan, ragged
        self._shift = nv.i32(row * matrices[0].stride % vector_width) if ragged else 0
        self._out, *self._inputs = map(self._from_first_vector, matrices)
        self.exists = row < rows
        self._end = nv.where(self.exists, width + self._shift, 0)
        block = nv.cluster_rank if plan.cluster > 1 else 0
        self._first = nv.i32(block * plan.lanes + nv.thread_idx.x % plan.lanes) * vector_width

    def _from_first_vector(self, matrix: _Matrix) -> nv.Tensor:
        start = nv.u64(self._row * matrix.stride - self._shift)
        return matrix.flat[nv.assume_multiple(start, self._vector_width) :]

    def _position(self, index: Index) -> nv.Scalar:
        lanes = self._plan.lanes * self._plan.cluster
        return self._first + nv.i32(index) * (lanes * self._vector_width)

    @nv.func
    def _for_each_vector(self, action: Callable[[Any, Any, Any], Any], state: Any = None) -> Any:
        """Calls `action` with the inputs' vectors, their position, and what it last returned."""
        count = self._plan.vectors_per_lane
        # Ragged edges take much code, which is not worth repeating.
        for index in nv.unroll(range(count), 1 if self._ragged else count):
            if (at := self._position(index)) < self._end:
                state = action(self._vectors(index), at, state)
        return state

    def _vectors(self, index: Index) -> list[nv.Tensor]:
        return [self._staged[which, index] for which in range(len(self._inputs))]

    def _is_edge(self, at: nv.Scalar) -> Any:
        return self._ragged and (at < self._shift) | (at + self._vector_width > self._end)

    def _in_row(self, at: nv.Scalar) -> nv.Vector:
        positions = at + nv.i32(nv.arange(self._vector_width))
        return (positions >= self._shift) & (positions < self._end)

    def start_loading(self) -> None:
        def load(vectors: list[nv.Tensor], at: nv.Scalar, _: None) -> None:
            count = self._end - at if self._ragged else None
            for vector, x in zip(vectors, self._inputs, strict=True):
                nv.copy_async(vector, x[at : at + self._vector_width], count=count)

        self._for_each_vector(load)

    @nv.func
    def pad(self, padding: float) -> None:
        """Replaces what the edge vectors hold of other rows."""

        def overwrite(vectors: list[nv.Tensor], at: nv.Scalar, _: None) -> None:
            if self._is_edge(at):
                for vector in vectors:
                    vector.store(padding, mask=~self._in_row(at))

        self._for_each_vector(overwrite)

    @nv.func
    def all_gather(self, *numbers: nv.Scalar | float) -> list[nv.Vector]:
        if self.exchange is None:
            return super().all_gather(*numbers)
        (barrier, phase), blocks = self.exchange, nv.cluster_dim.x
        table = nv.shared((blocks, len(numbers)), self.dtype)
        if nv.thread_idx.x < blocks:
            own = nv.vector(numbers, self.dtype)
            nv.store_async(table[nv.cluster_rank], own, barrier, block=nv.thread_idx.x)
        if nv.thread_idx.x == 0:
            barrier.arrive(expect_bytes=blocks * len(numbers) * self.dtype.itemsize)
        barrier.wait(phase, scope="cluster")
        return [column.load() for column in nv.unroll(table.T)]

    def _reduce(
        self, combine: Callable[..., Any], state: Any, per_column: Sequence[nv.Tensor]
    ) -> Any:
        def step(vectors: list[nv.Tensor], at: nv.Scalar, before: Any) -> Any:
            return combine(before, *(x.load() for x in vectors), *self._columns(per_column, at))

        return self._for_each_vector(step, state)

    @nv.func
    def write(self, result: Callable[..., Any], *per_column: nv.Tensor) -> None:
        def store(vectors: list[nv.Tensor], at: nv.Scalar, _: None) -> None:
            values = *(x.load() for x in vectors), *self._columns(per_column, at)
            self._store(at, result(*map(self.dtype, values)))

        self._for_each_vector(store)

    @nv.func
    def add_to_columns(self, term: Callable[..., Any]) -> None:
        for index, before in enumerate(self.column_sums):
            if self._position(index) < self._end:
                values = (self.dtype(x.load()) for x in self._vectors(index))
                self.column_sums[index] = before + term(*values)

    @nv.func
    def store(self, vectors: list[nv.Vector]) -> None:
        for index, vector in enumerate(vectors):
            if (at := self._position(index)) < self._end:
                self._store(at, vector)

    @nv.func
    def _store(self, at: nv.Scalar, vector: nv.Vector) -> None:
        out = self._out[at : at + self._vector_width]
        if self._is_edge(at):
            out.store(vector, mask=self._in_row(at))
        else:
            out.store(vector)

    @nv.func
    def _columns(self, lines: Sequence[nv.Tensor], at: nv.Scalar) -> list[nv.Vector]:
        size = self._vector_width
        # The aligned vector that follows an unaligned one has to be in the line too.
        if lines and self._is_edge(at) | (self._ragged and at + size > self.width):
            # A slice cannot start before its axis, so these are gathered.
            columns = [min(max(at - self._shift + i, 0), self.width - 1) for i in range(size)]
            return [nv.vector([line[nv.u32(column)] for column in columns]) for line in lines]
        return [self._beside(line, at) for line in lines]

    def _beside(self, line: nv.Tensor, at: nv.Scalar) -> nv.Vector:
        """The elements of `line` in the same columns as this row's vector `at`.

        A shifted row's columns do not start on 16 bytes in the line. So the two aligned vectors
        that hold them are loaded, and shifted in registers by each bit of the distance in turn.
        """
        size = self._vector_width
        after = line[at : at + size].load()
        if not self._ragged:
            return after
        start = nv.assume_multiple(nv.maximum(at - size, 0), size)
        window = nv.vector([*line[start : start + size].load(), *after])
        for step in (size >> bit for bit in range(1, size.bit_length())):
            window = nv.where(self._shift & step != 0, window[:-step], window[step:])
        return window[-size:]


def staged_rows(
    flat: tuple[nv.Tensor, ...],
    strides: tuple[int, ...],
    rows: int,
    width: nv.i32,
    partial_sums: nv.Tensor | None,
    plan: nv.Const[Plan],
    ragged: nv.Const[bool],
    padding: nv.Const[float],
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    """`flat` and `strides` are the result's, and then each input's.

    With `partial_sums` the grid is persistent, and sweeps over the rows. A thread has the same
    columns in each sweep, and the lanes that share a row leave their sums in one of `partial_sums`.
    """
    matrices = [_Matrix(*each) for each in zip(flat, strides, strict=True)]
    element, vectors = flat[0].dtype, plan.vectors_per_lane
    vector_width = VECTOR_BYTES // element.itemsize
    staged = nv.shared((plan.rounds, len(flat) - 1, vectors, plan.threads, vector_width), element)
    first = nv.block_idx.x // plan.cluster * plan.rows

    def row_of(start: Index, step: Index) -> _StagedRow:
        row = start + (step * plan.threads + nv.thread_idx.x) // plan.lanes
        own = staged[step, :, :, nv.thread_idx.x]
        return _StagedRow(matrices, (rows, width), row, own, plan, ragged)

    def start_loading(start: Index) -> None:
        for step in range(plan.rounds):
            row_of(start, step).start_loading()
        nv.commit_copies()

    def compute(start: Index, phase: Index, sums: list[nv.Vector]) -> None:
        nv.wait_copies()
        for step in range(plan.rounds):
            row = row_of(start, step)
            if ragged:
                row.pad(padding)
            row.exchange = None if barrier is None else (barrier, phase)
            row.column_sums = sums
            operation(row, *arguments)

    follow_previous_kernel()
    start_loading(first)
    # Making it synchronises the cluster, which the loads in flight hide.
    barrier = nv.mbarrier() if plan.cluster > 1 else None
    if partial_sums is None:
        compute(first, 0, [])
        return
    zeros = nv.vector([0] * vector_width, partial_sums.dtype)
    sums, phase = [zeros] * vectors, nv.u32(0)
    rows_per_sweep = nv.grid_dim.x // plan.cluster * plan.rows
    for start in range(first, rows, rows_per_sweep):
        compute(start, phase, sums)
        start_loading(start + rows_per_sweep)
        phase ^= 1
        if plan.cluster > 1:
            # No block may send the next row's numbers while another still needs these.
            nv.sync_cluster(relaxed=True)
    row = (nv.block_idx.x // plan.cluster * plan.threads + nv.thread_idx.x) // plan.lanes
    _StagedRow([_Matrix(partial_sums, width)], (rows, width), row, staged, plan, ragged).store(sums)
