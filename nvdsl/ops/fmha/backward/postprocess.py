"""The kernels after the main loop, which round its f32 sums to the results."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tile_writer import WARP_M
from nvdsl.ops.fmha.backward.config import Config
from nvdsl.ops.fmha.backward.schedule import QueryTiles

#: The elements that a block of `sum_parts` adds up, and its threads.
SUM_ELEMENTS, SUM_THREADS = 2048, 256


# Unbounded, ptxas spills for occupancy.
@nv.kernel(blocks_per_sm=1)
def convert_dq(
    dq: nv.Tensor, dq_sums: nv.Tensor, queries: QueryTiles, scale: nv.f32, config: nv.Const[Config]
) -> None:
    """A block has a slot, which is flat in `dq_sums`, and each of its warps 16 queries."""
    tile_q, head_dim = config.tile_q, config.head_dim
    # From the last slot, since the main loop has left those in L2.
    slot, own = nv.u32(nv.grid_dim.x - 1 - nv.block_idx.x), nv.warp_idx * WARP_M
    staging = nv.shared((tile_q, head_dim), dq.dtype, swizzle=128)[own : own + WARP_M]
    follow_previous_kernel()
    batch, head, first, end = queries.place(slot, tile_q)
    if first >= end:
        return
    rows, columns = nv.fragment((WARP_M, head_dim), nv.f32, scope="warp").indices
    rows += nv.i32(own)
    position = config.dq_position or _row_major
    sums = dq_sums[slot][nv.u32(position(config, rows, columns))]
    # By way of shared memory, so that the stores are whole lines.
    nv.copy(staging, dq.dtype(sums * scale))
    row = nv.i64(nv.u32(first)) + own
    target = dq[batch, head, : nv.u32(end)][row : row + WARP_M, :head_dim]
    nv.copy(target, staging, scope="warp")


def _row_major(config: Config, row: nv.Fragment, column: nv.Fragment) -> nv.Fragment:
    return row * config.head_dim + column


@nv.kernel
def sum_parts(out: nv.Tensor, parts: nv.Tensor, head_dim: nv.Const[int]) -> None:
    """Adds up matrices in a fixed order. With none, it writes zeros."""
    shape = SUM_ELEMENTS // head_dim, head_dim
    origin = nv.block_idx.x * shape[0], 0
    total = nv.fragment(shape, nv.f32, scope="block")
    follow_previous_kernel()
    for part in parts:
        total += nv.load_fragment(part, origin, shape, like=total)
    total.store(out, origin)
