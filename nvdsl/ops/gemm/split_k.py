"""The epilogue of split-K, which adds up the slices' partial sums.

A cluster's blocks read one another's shared memory. Other blocks leave theirs in a workspace, for a
second kernel. Both add in a fixed order, so the result is the same from run to run.
"""

from __future__ import annotations

import math

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array, Index, Shape
from nvdsl.ops.gemm.epilogue import Epilogue

_VECTOR = 4
_REDUCING_THREADS = 128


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


def workspace(like: Array, shape: Shape, slices: int) -> nv.ArrayView:
    """For a result of (batches, M, N). Its rows are whole vectors."""
    return arrays.padded(like, (shape[0] * slices, *shape[1:]), np.dtype(nv.f32))


def reduce_workspace(partials: nv.ArrayView, out: nv.ArrayView, epilogue: Epilogue | None) -> None:
    vectors = math.prod(out.shape[:2]) * partials.shape[2] // _VECTOR
    launch = reduce_slices[nv.ceil_div(vectors, _REDUCING_THREADS), _REDUCING_THREADS]
    launch(partials, out, epilogue, partials.shape[0] // out.shape[0])


@nv.kernel
def reduce_slices(
    partials: nv.Tensor, out: nv.Tensor, epilogue: Epilogue | None, slices: nv.i32
) -> None:
    """A thread takes one vector of the result. A workspace is small, so 32 bits count them."""
    index = nv.u32(nv.block_idx.x * _REDUCING_THREADS + nv.thread_idx.x)
    index, vector = divmod(index, nv.u32(partials.shape[2] // _VECTOR))
    batch, row = divmod(index, nv.u32(out.shape[1]))
    column = nv.i64(vector) * _VECTOR
    follow_previous_kernel()
    if batch < out.shape[0]:
        total = nv.vector([0] * _VECTOR, nv.f32)
        for k_slice in nv.unroll(range(slices), 8):
            line = partials[nv.u32(batch * slices + k_slice), row]
            total += line[column : column + _VECTOR].load()
        _store_vector(total, out, epilogue, batch, row, column)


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
