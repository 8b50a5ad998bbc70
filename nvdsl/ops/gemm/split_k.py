"""The epilogue of split-K: a cluster's blocks add up their partial tiles.

They read one another's shared memory in a fixed order, so it takes no workspace, and the result is
the same from run to run.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.epilogue import Epilogue

_VECTOR = 4


def partial_tile(rows: int, columns: int) -> nv.Tensor:
    # The padding spreads a fragment's stores over the banks.
    return nv.shared((rows, columns + _VECTOR), nv.f32)


@nv.func
def reduce_and_store(
    partial: nv.Tensor,
    out: nv.Tensor,
    epilogue: Epilogue | None,
    offset: tuple[Index, Index, Index],
    k_slice: Index,
) -> None:
    """Every thread of the cluster calls it, once its share of `partial` is written."""
    batch, first_row, first_column = offset
    blocks, threads = nv.cluster_dim.x, nv.block_dim.x
    rows, columns = partial.shape[0], partial.shape[1] - _VECTOR
    nv.sync_cluster() if blocks > 1 else nv.sync_threads()
    partials = [nv.remote(partial, block) for block in range(blocks)] if blocks > 1 else [partial]
    vectors = min(out.shape[1] - first_row, rows) * (columns // _VECTOR)
    for index in range(k_slice * threads + nv.thread_idx.x, vectors, blocks * threads):
        row, column = divmod(nv.i32(index) * _VECTOR, columns)
        first, *others = (each[row, column : column + _VECTOR].load() for each in partials)
        total = sum(others, first)
        _store_vector(total, out, epilogue, batch, first_row + row, first_column + column)
    if blocks > 1:
        # A block must outlive the others' reads of its partial tile.
        nv.sync_cluster(relaxed=True)


@nv.func
def _store_vector(
    acc: nv.Vector,
    out: nv.Tensor,
    epilogue: Epilogue | None,
    batch: Index,
    row: Index,
    column: Index,
) -> None:
    line, n = out[batch, row], out.shape[2]
    if epilogue:
        columns = [min(column + i, n - 1) for i in range(_VECTOR)]
        results = [epilogue.of_element(acc[i], batch, row, columns[i]) for i in range(_VECTOR)]
        acc = nv.vector(results)
    line[column : column + _VECTOR].store(acc, clip=True)
