"""The kernel before the main loop: it writes each query's terms, and zeroes what is added to."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tile_writer import WARP_M
from nvdsl.ops.fmha.backward.schedule import QueryTiles
from nvdsl.ops.fmha.backward.step import DELTA, OFFSET, REFERENCE

#: A row's max exponent is folded into its offset below this, where rounding costs P under 2**-16.
_HUGE = 512.0


@nv.kernel
def preprocess(
    grad: nv.Tensor,
    grad_lse: nv.Tensor | None,
    out: nv.Tensor,
    statistics: nv.Tensor,
    terms: nv.Tensor,
    dq_sums: nv.Tensor,
    turns: nv.Tensor,
    queries: QueryTiles,
    scale: nv.f32,
    tile_q: nv.Const[int],
    head_dim: nv.Const[int],
) -> None:
    """A block has a slot, and each of its warps 16 queries."""
    tiles = [nv.shared((tile_q, head_dim), out.dtype, swizzle=128) for _ in range(2)]
    slot, own = nv.u32(nv.block_idx.x), nv.warp_idx * WARP_M
    follow_previous_kernel()
    if nv.thread_idx.x == 0:
        turns[slot] = 0
        queries.note_first_tile(slot)
        if slot == 0:
            turns[-1] = 0
    batch, head, first, end = queries.place(slot, tile_q)
    if first >= end:
        return
    row, end = nv.i64(nv.u32(first)) + own, nv.u32(end)
    own_out, own_grad = (tile[own : own + WARP_M] for tile in tiles)
    for tile, x in (own_out, out), (own_grad, grad):
        rows = x[batch, head, :end][row : row + WARP_M, :head_dim]
        nv.copy(tile, rows, scope="warp", wait=False)
    nv.commit_copies()

    def of_rows(x: nv.Tensor, fill: float) -> nv.Fragment:
        return nv.load_fragment(
            x[batch, head, :end, None], (row, 0), (WARP_M, 1), scope="warp", fill=fill
        )

    row_max, log_sum = of_rows(statistics[0], 0), of_rows(statistics[1], -math.inf)
    from_lse = 0.0 if grad_lse is None else of_rows(grad_lse, 0)
    nv.assume((dq_sums.shape[1] == tile_q) & (dq_sums.shape[2] == head_dim))
    nv.fill(dq_sums[slot, :tile_q, :head_dim], 0)
    nv.wait_copies()
    nv.sync_warp()

    # Delta is the diagonal of O @ dO.T. It comes from the tensor cores, as dP does, so they round
    # alike, and dS is exactly 0 in a row that one key takes whole.
    products = (nv.accumulator((WARP_M, WARP_M), scope="warp") + own_out @ own_grad.T).wait()
    delta = nv.where(products.row_indices == products.column_indices, products, 0).sum() - from_lse

    has_no_key = log_sum == -math.inf
    is_huge = ~has_no_key & (abs(row_max * scale) >= _HUGE)
    has_references = nv.sync_threads_count(is_huge.any(axis=None)) > 0
    offset = nv.where(is_huge, log_sum, nv.fma(row_max, scale, log_sum))
    for which, values in (
        (OFFSET, nv.where(has_no_key, math.inf, offset)),
        (DELTA, nv.where(has_no_key, 0, delta)),
        (REFERENCE, nv.where(is_huge, row_max, nv.where(has_references, nv.f32(-0.0), 0))),
    ):
        values.store(terms[slot, which], own)
