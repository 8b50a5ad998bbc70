"""Adding up the rows of a workspace, in an order that is the same from run to run."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array

#: The most rows that a thread adds up.
_ROWS_EACH = 32
#: Columns by lines of threads, for more and more rows.
_BLOCKS = (256, 1), (64, 8), (32, 32)


def sum_rows(like: Array, partial_sums: nv.ArrayView, out: nv.ArrayView) -> None:
    rows, width = partial_sums.shape
    columns, lines = next((each for each in _BLOCKS if rows <= each[1] * _ROWS_EACH), _BLOCKS[-1])
    parts = max(nv.ceil_div(rows, lines * _ROWS_EACH), 1)
    target = out.as_strided((1, width), (0, *out.strides))
    if parts > 1:
        target = nv.view(nv.empty_like(like, (parts, width), partial_sums.dtype))
    column_sums[(nv.ceil_div(width, columns), parts), (columns, lines)](partial_sums, target)
    if parts > 1:
        sum_rows(like, target, out)


@nv.kernel(blocks_per_sm=1)
def column_sums(x: nv.Tensor, out: nv.Tensor) -> None:
    columns, lines = nv.block_dim.x, nv.block_dim.y
    column, line = nv.block_idx.x * columns + nv.thread_idx.x, nv.thread_idx.y
    dtype = nv.f32 if out.dtype.itemsize < 4 else nv.f64
    totals = nv.shared((lines, columns), dtype)
    follow_previous_kernel()
    first = nv.block_idx.y * (lines * _ROWS_EACH) + line
    own = x[first::lines, min(column, x.shape[1] - 1)][:_ROWS_EACH]
    terms = [own[row] if row < len(own) else x.dtype(0) for row in range(_ROWS_EACH)]
    totals[line, nv.thread_idx.x] = nv.vector(terms, dtype).sum()
    nv.sync_threads()
    if line == 0 and column < x.shape[1]:
        out[nv.block_idx.y, column] = totals[:, nv.thread_idx.x].load().sum()
