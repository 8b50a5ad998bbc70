"""Adding up the rows of a workspace, in an order that is the same from run to run."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array

#: A block's threads, and the rows that each adds up.
_COLUMNS, _LINES, _ROWS_EACH = 32, 32, 32


def sum_rows(like: Array, partial_sums: nv.ArrayView, out: nv.ArrayView) -> None:
    rows, width = partial_sums.shape
    parts = max(nv.ceil_div(rows, _LINES * _ROWS_EACH), 1)
    target = out.as_strided((1, width), (0, *out.strides))
    if parts > 1:
        target = nv.view(nv.empty_like(like, (parts, width), partial_sums.dtype))
    column_sums[(nv.ceil_div(width, _COLUMNS), parts), (_COLUMNS, _LINES)](partial_sums, target)
    if parts > 1:
        sum_rows(like, target, out)


@nv.kernel(blocks_per_sm=1)
def column_sums(x: nv.Tensor, out: nv.Tensor) -> None:
    column, line = nv.block_idx.x * _COLUMNS + nv.thread_idx.x, nv.thread_idx.y
    dtype = nv.f32 if out.dtype.itemsize < 4 else nv.f64
    totals = nv.shared((_LINES, _COLUMNS), dtype)
    follow_previous_kernel()
    first = nv.block_idx.y * (_LINES * _ROWS_EACH) + line
    own = x[first::_LINES, min(column, x.shape[1] - 1)][:_ROWS_EACH]
    total = dtype(0)
    for row in nv.unroll(range(len(own)), 8):
        total += dtype(own[row])
    totals[line, nv.thread_idx.x] = total
    nv.sync_threads()
    if line == 0 and column < x.shape[1]:
        out[nv.block_idx.y, column] = totals[:, nv.thread_idx.x].load().sum()
