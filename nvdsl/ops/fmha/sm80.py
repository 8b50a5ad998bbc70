"""Attention with cp.async and mma.sync, for Ampere and Ada, in the manner of FlashAttention-2.

Each warp owns 32 queries, so that a fragment of K or V from shared memory feeds two products. V is
copied in under Q @ K.T and the softmax, and the next K under P @ V. Two blocks share an SM, and
one's products hide the other's softmax.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.fmha.config import Config
from nvdsl.ops.fmha.mask import Mask, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_WARP_Q, _WARPS, _BLOCKS = 32, 4, 2
_MOST_KEYS, _FEWEST_KEYS = 64, 32
#: The elements that one cp.async moves.
_VECTOR = 8


def config_for(arch: nv.Architecture, head_dim: int) -> Config:
    """The most keys that leave shared memory for two blocks, and registers for the scores."""
    tile_q = _WARPS * _WARP_Q
    fits = _BLOCKS * (tile_q + 2 * _MOST_KEYS) * head_dim * 2 < arch.max_shared_bytes_per_block
    tile_kv = _MOST_KEYS if fits else _FEWEST_KEYS
    return Config(head_dim, tile_q, tile_kv, 1, 32 * _WARPS, _BLOCKS, is_persistent=False)


def operands(config: Config, *views: nv.ArrayView) -> tuple[Any, ...]:
    """And what divides every head dim. The more that is, the fewer tests the copies need."""
    dims = [view.shape[3] for view in views]
    multiple = next(n for n in (config.head_dim, _VECTOR, 1) if all(d % n == 0 for d in dims))
    return *map(_with_aligned_strides, views), multiple


def _with_aligned_strides(view: nv.ArrayView) -> nv.ArrayView:
    """An axis of one element may have any stride, and an odd one would rule out cp.async."""
    outer = (
        0 if size == 1 else stride
        for size, stride in zip(view.shape[:3], view.strides, strict=False)
    )
    return view.as_strided(view.shape, (*outer, 1))


@nv.kernel(blocks_per_sm=_BLOCKS)
def flash_attention(
    q: nv.Tensor,
    k: nv.Tensor,
    v: nv.Tensor,
    out: nv.Tensor,
    dim_multiple: nv.Const[int],
    tiles: TileScheduler,
    scale: nv.f32,
    prescale: nv.Const[int],
    causal: nv.Const[bool],
    config: nv.Const[Config],
) -> None:
    head_dim, tile_q = config.head_dim, config.tile_q
    # Copies of part of a vector take registers that the scores must give up.
    tile_kv = config.tile_kv if dim_multiple >= _VECTOR else _FEWEST_KEYS
    q, k, v, out = (x[..., : nv.assume_multiple(x.shape[3], dim_multiple)] for x in (q, k, v, out))
    for x in (q, k, v, out) if dim_multiple == head_dim else ():
        nv.assume(x.shape[3] == head_dim)
    queries, keys, values = (
        nv.shared((rows, head_dim), q.dtype, swizzle=128) for rows in (tile_q, tile_kv, tile_kv)
    )
    row = nv.warp_idx * _WARP_Q
    own_q, mask = queries[row : row + _WARP_Q], Mask.of(q, k, causal, tile_kv)
    follow_previous_kernel()

    def start_copy(tile: nv.Tensor, rows: nv.Tensor, key_tile: nv.Scalar, is_whole: bool) -> None:
        first = nv.i64(nv.u32(key_tile) * tile_kv)
        if is_whole:
            nv.assume(first + tile_kv <= len(rows))
        nv.copy(tile, rows[first : first + tile_kv, :head_dim], wait=False)
        nv.commit_copies()

    def finish_copy() -> None:
        """Past the barrier, every warp has also done with the other tile."""
        nv.wait_copies()
        nv.sync_threads()

    batch, head, q_tile = tiles.tile_of_block(causal)
    first_query = q_tile * tile_q + nv.i32(row)
    own_rows = slice(nv.u32(first_query), nv.u32(first_query) + _WARP_Q), slice(head_dim)
    k_head, v_head = (x[kv_head_of(q, k, batch, head)] for x in (k, v))
    key_tile = mask.last_key_tile((q_tile + 1) * tile_q)
    nv.copy(own_q, q[batch, head][own_rows], scope="warp", wait=False)
    start_copy(keys, k_head, key_tile, is_whole=False)

    o = nv.fragment((_WARP_Q, head_dim), nv.f32, scope="warp")
    softmax = OnlineSoftmax.start(_WARP_Q, "warp")
    # Where O and S take most registers, masked steps get no loop of their own. The branch round
    # the mask then keeps ptxas from mixing Q @ K.T with the softmax, which would spill.
    is_tight = head_dim + tile_kv >= 192

    def step(is_masked: nv.Scalar | bool) -> None:
        nonlocal o, softmax, key_tile
        finish_copy()
        start_copy(values, v_head, key_tile, is_whole=not is_tight and not is_masked)
        scores = (nv.accumulator((_WARP_Q, tile_kv), scope="warp") + own_q @ keys.T).wait()
        scores = scores if prescale == 1 else scores * prescale
        scores = mask.applied(scores, first_query, key_tile) if is_masked else scores
        softmax, rescale, p = softmax.step(scores, scale, v.dtype)
        finish_copy()
        key_tile -= 1
        if key_tile >= 0:
            start_copy(keys, k_head, key_tile, is_whole=True)
        o = (nv.accumulator(o * rescale) + p @ values).wait()

    unmasked = mask.unmasked_tiles(q_tile * tile_q)
    while not is_tight and key_tile >= unmasked:
        step(True)
    while key_tile >= 0:
        step(is_tight and key_tile >= unmasked)

    # Through the warp's own rows of Q, so that the stores are whole lines.
    nv.copy(own_q, out.dtype(o * softmax.normaliser()))
    nv.copy(out[batch, head][own_rows], own_q, scope="warp")
