"""Attention with cp.async and mma.sync, for Ampere and Ada, in the manner of FlashAttention-2.

Each warp owns 32 queries, so that a fragment of K or V from shared memory feeds two products. V is
copied in under Q @ K.T and the softmax, and the next K under P @ V. Two blocks share an SM, and
one's products hide the other's softmax. Wide heads leave room for one block, of 16 queries a warp.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.arrays import with_aligned_strides
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.fmha.config import Config, Problem
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_TILE_Q = 128
_MOST_KEYS, _FEWEST_KEYS = 64, 32
#: The elements that one cp.async moves.
_VECTOR = 8


def config_for(arch: nv.Architecture, problem: Problem) -> Config | None:
    """The most blocks, and then the most keys, for which there are shared memory and registers."""
    head_dim, head_dim_v = problem[:2]
    for blocks in (2, 1) if head_dim_v <= 128 else (1,):
        for tile_kv in _MOST_KEYS, _FEWEST_KEYS:
            elements = (_TILE_Q + tile_kv) * _width(head_dim) + tile_kv * _width(head_dim_v)
            if blocks * elements * 2 < arch.max_shared_bytes_per_block:
                threads = 256 // blocks
                return Config(head_dim, head_dim_v, _TILE_Q, tile_kv, 1, threads, blocks, False)
    return None


def _width(head_dim: int) -> int:
    """Of a tile in shared memory. With a narrower swizzle, the addresses would spill."""
    return nv.ceil_div(head_dim, 64) * 64


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[Any, ...]:
    """And, if any head dim needs padding, what divides them all. That spares the copies tests."""
    dims = [view.shape[3] for view in views]
    is_unpadded = dims == [config.head_dim] * 2 + [config.head_dim_v] * 2
    multiple = None if is_unpadded else 1 if any(dim % _VECTOR for dim in dims) else _VECTOR
    return *map(with_aligned_strides, views), multiple


@nv.kernel(blocks_per_sm=1)
def flash_attention(
    q: nv.Tensor,
    k: nv.Tensor,
    v: nv.Tensor,
    out: nv.Tensor,
    dim_multiple: nv.Const[int | None],
    statistics: Statistics | None,
    tiles: TileScheduler,
    masking: Masking,
    scale: nv.f32,
    prescale: nv.Const[int],
    config: nv.Const[Config],
) -> None:
    head_dim, head_dim_v, tile_q = config.head_dim, config.head_dim_v, config.tile_q
    warp_q = tile_q // (config.threads // 32)
    # Copies of part of a vector take registers that the scores must give up.
    tile_kv = _FEWEST_KEYS if dim_multiple == 1 else config.tile_kv
    if dim_multiple is None:
        for x, dim in (q, head_dim), (k, head_dim), (v, head_dim_v), (out, head_dim_v):
            nv.assume(x.shape[3] == dim)
    multiple = dim_multiple or _VECTOR
    q, k, v, out = (x[..., : nv.assume_multiple(x.shape[3], multiple)] for x in (q, k, v, out))
    queries, keys, values = (
        nv.shared((rows, _width(dim)), q.dtype, swizzle=128)
        for rows, dim in ((tile_q, head_dim), (tile_kv, head_dim), (tile_kv, head_dim_v))
    )
    row = nv.warp_idx * warp_q
    own_q = queries[row : row + warp_q]
    # Where O and S take most registers, masked steps get no loop of their own. The branch round
    # the mask then keeps ptxas from mixing Q @ K.T with the softmax, which would spill.
    is_tight = head_dim_v + 2 * tile_kv > 192
    follow_previous_kernel()

    def start_copy(tile: nv.Tensor, rows: nv.Tensor, key_tile: nv.Scalar, is_whole: bool) -> None:
        first = nv.i64(nv.u32(key_tile) * tile_kv)
        if is_whole:
            nv.assume(first + tile_kv <= len(rows))
        nv.copy(tile, rows[first : first + tile_kv, : tile.shape[1]], wait=False)
        nv.commit_copies()

    def finish_copy() -> None:
        """Past the barrier, every warp has also done with the other tile."""
        nv.wait_copies()
        nv.sync_threads()

    def attend(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        mask = masking.of(sequence.q_length, sequence.kv_length)
        kv_head = kv_head_of(q, k, batch, head)
        q_rows, out_rows = (x[batch, head][sequence.q_start : sequence.q_end] for x in (q, out))
        k_rows, v_rows = (x[kv_head][sequence.kv_start : sequence.kv_end] for x in (k, v))
        first_query = q_tile * tile_q + nv.i32(row)
        own_rows = slice(nv.u32(first_query), nv.u32(first_query) + warp_q)
        first_tile, key_tile = mask.tiles(q_tile * tile_q, tile_q, tile_kv)
        nv.copy(own_q, q_rows[own_rows, : own_q.shape[1]], scope="warp", wait=False)
        start_copy(keys, k_rows, key_tile, is_whole=False)

        o = nv.fragment((warp_q, head_dim_v), nv.f32, scope="warp")
        softmax = OnlineSoftmax.start(warp_q, "warp")
        has_one_loop = is_tight or mask.lower is not None

        def step(may_be_cut: bool) -> None:
            nonlocal o, softmax, key_tile
            if dim_multiple == 1:
                nv.reread_indices()
            finish_copy()
            start_copy(values, v_rows, key_tile, is_whole=not may_be_cut)
            qk = own_q[:, :head_dim] @ keys[:, :head_dim].T
            scores = (nv.accumulator((warp_q, tile_kv), scope="warp") + qk).wait()
            scores = scores if prescale == 1 else scores * prescale
            if may_be_cut and (not is_tight or mask.lower is not None or key_tile >= whole_tiles):
                first_key = key_tile * tile_kv
                scores = mask.applied(scores, first_query, first_key, is_last=mask.lower is None)
            softmax, rescale, p = softmax.step(scores, scale, v.dtype)
            finish_copy()
            key_tile -= 1
            if key_tile >= first_tile:
                start_copy(keys, k_rows, key_tile, is_whole=True)
            o = (nv.accumulator(o * rescale) + p @ values[:, :head_dim_v]).wait()

        _, whole_end = mask.seen_by_all(q_tile * tile_q, tile_q)
        whole_tiles = nv.i32(nv.u32(max(whole_end, 0)) // tile_kv)
        while not has_one_loop and key_tile >= whole_tiles:
            step(may_be_cut=True)
        while key_tile >= first_tile:
            step(may_be_cut=has_one_loop)

        # Through the warp's own rows of Q, so that the stores are whole lines.
        nv.copy(own_q[:, :head_dim_v], out.dtype(o * softmax.normaliser(scale, v.dtype)))
        nv.copy(out_rows[own_rows, :head_dim_v], own_q[:, :head_dim_v], scope="warp")
        if statistics is not None:
            first = batch, head, sequence.q_start + first_query
            end = sequence.q_start + sequence.q_length
            statistics.write_rows(first, end, softmax, scale, v.dtype)

    tiles.for_tile_of_block(attend)
