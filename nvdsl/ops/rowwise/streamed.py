"""The kernel for rows of any stride and length, which are read again for each pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.rowwise.row import Row

THREADS = 256


class _StreamedRow(Row):
    #: These lanes' own sums over rows, and whether they have been written yet.
    column_sums: tuple[nv.Tensor, nv.Scalar | bool] | None = None

    def __init__(
        self, inputs: Sequence[nv.Tensor], out: nv.Tensor, row: nv.Scalar, lanes: int
    ) -> None:
        super().__init__(out.dtype, out.shape[1], lanes, 1)
        self._out, *self._inputs = (_row_or_last(matrix, row) for matrix in (out, *inputs))
        self._first = nv.thread_idx.x % lanes
        self._end = nv.where(row < out.shape[0], self.width, 0)

    @nv.func
    def _reduce(
        self, combine: Callable[..., Any], state: Any, per_column: Sequence[nv.Tensor]
    ) -> Any:
        for column in range(self._first, self._end, self._lanes):
            values = (nv.vector([line[column]]) for line in (*self._inputs, *per_column))
            state = combine(state, *values)
        return state

    @nv.func
    def write(self, result: Callable[..., Any], *per_column: nv.Tensor) -> None:
        for column in range(self._first, self._end, self._lanes):
            values = (self.dtype(line[column]) for line in (*self._inputs, *per_column))
            self._out[column] = result(*values)

    @nv.func
    def add_to_columns(self, term: Callable[..., Any]) -> None:
        if self.column_sums is None:
            return
        sums, is_written = self.column_sums
        for column in range(self._first, self._end, self._lanes):
            before = sums[column] if is_written else self.dtype(0)
            sums[column] = before + term(*(self.dtype(line[column]) for line in self._inputs))


def _row_or_last(matrix: nv.Tensor, row: nv.Scalar) -> nv.Tensor:
    return matrix[nv.u64(nv.minimum(row, matrix.shape[0] - 1))]


@nv.kernel
def streamed_rows(
    inputs: tuple[nv.Tensor, ...],
    out: nv.Tensor,
    partial_sums: nv.Tensor | None,
    lanes: nv.Const[int],
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    """With `partial_sums`, the grid is persistent, as that of `staged_rows` is."""
    rows_per_block = THREADS // lanes
    first = nv.block_idx.x * rows_per_block
    own = first + nv.thread_idx.x // lanes
    follow_previous_kernel()
    if partial_sums is None:
        operation(_StreamedRow(inputs, out, own, lanes), *arguments)
        return
    for passed in range(0, out.shape[0] - first, nv.grid_dim.x * rows_per_block):
        row = _StreamedRow(inputs, out, own + passed, lanes)
        row.column_sums = _row_or_last(partial_sums, own), passed > 0
        operation(row, *arguments)
