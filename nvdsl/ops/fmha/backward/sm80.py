"""Attention's backward pass with cp.async and mma.sync, in the manner of FlashAttention-2.

A block keeps K and V in shared memory, and dK and dV in registers. Scores are transposed, so that
P and dS are the left operands of dV and dK. Each product is cut into nearly square parts for the
warps, since the reads of shared memory take about as long as the products themselves.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.config import Config, Form, Scales
from nvdsl.ops.fmha.backward.schedule import Schedule, Step

#: For each head dim, the best first: the tiles of queries and of keys, and the stages.
_TILINGS = {
    64: ((64, 64, 2),),
    128: ((64, 64, 2), (64, 64, 1)),
    256: ((64, 64, 1), (32, 32, 1)),
}
_WARPS = 8
#: The elements that one cp.async moves.
_VECTOR = 8


def config_for(arch: nv.Architecture, head_dim: int) -> Config | None:
    for tile_q, tile_kv, stages in _TILINGS[head_dim]:
        halves = 2 * (tile_kv + stages * tile_q) * head_dim + 2 * tile_kv * tile_q
        if 2 * halves + 4 * stages * step.TERMS * tile_q < arch.max_shared_bytes_per_block:
            return Config(head_dim, tile_q, tile_kv, stages, 32 * _WARPS, dq_position=_by_lane)
    return None


def _by_lane(config: Config, row: nv.Fragment, column: nv.Fragment) -> nv.Fragment:
    """Each register of an accumulator has a line of its own, so a warp's atomics coalesce."""
    register = ((row >> 3) * (config.head_dim // 8) + (column >> 3)) * 2 + (column & 1)
    return register * 32 + (row & 7) * 4 + (column >> 1 & 3)


def _add_by_lane(
    sums: nv.Tensor, dq: nv.Fragment, origin: tuple[nv.Scalar, nv.Scalar], head_dim: int
) -> None:
    (rows, columns), (row, column) = ((x // 8 for x in pair) for pair in (dq.shape, origin))
    lines = sums.reshape(-1, head_dim // 8, 2, 8, 4)[row : row + rows, column : column + columns]
    for odd in 0, 1:
        values = dq[:, odd::2].reshape(rows, 8, columns, 4)
        nv.atomic_add(lines[:, :, odd].transpose(0, 2, 1, 3), ..., values)


def operands(config: Config, *arguments: Any) -> tuple[Any, ...]:
    """And, if any head dim needs padding, what divides them all. That spares the copies tests."""
    *views, dq_sums, terms, _ = arguments
    dims = {view.shape[3] for view in views}
    multiple = (
        None if dims == {config.head_dim} else 1 if any(d % _VECTOR for d in dims) else _VECTOR
    )
    flat = dq_sums.as_strided((dq_sums.shape[0], dq_sums.strides[0]), (dq_sums.strides[0], 1))
    return *map(_with_aligned_strides, views), flat, terms, multiple


def _with_aligned_strides(view: nv.ArrayView) -> nv.ArrayView:
    """An axis of one element may have any stride, and an odd one would rule out cp.async."""
    outer = (
        0 if size == 1 else stride
        for size, stride in zip(view.shape[:3], view.strides, strict=False)
    )
    return view.as_strided(view.shape, (*outer, 1))


class WarpPart:
    """One warp's part of a product of the block's."""

    def __init__(self, rows: int, columns: int) -> None:
        height, width = rows, columns
        for _ in range(_WARPS.bit_length() - 1):
            height, width = (height // 2, width) if height > width else (height, width // 2)
        down, across = divmod(nv.warp_idx, columns // width)
        self.shape, self.origin = (height, width), (down * height, across * width)

    def zeros(self) -> nv.Accumulator:
        return nv.accumulator(self.shape, scope="warp")

    def product(self, a: nv.Tensor, b: nv.Tensor) -> Any:
        (row, column), (height, width) = self.origin, self.shape
        return a[row : row + height] @ b[:, column : column + width]


@nv.kernel(blocks_per_sm=1)
def flash_attention_backward(
    q: nv.Tensor,
    k: nv.Tensor,
    v: nv.Tensor,
    grad: nv.Tensor,
    dk: nv.Tensor,
    dv: nv.Tensor,
    dq_sums: nv.Tensor,
    terms: nv.Tensor,
    dim_multiple: nv.Const[int | None],
    schedule: Schedule,
    scales: Scales,
    form: nv.Const[Form],
    config: nv.Const[Config],
) -> None:
    head_dim, tile_q, tile_kv, stages = config[:4]
    q, k, v, grad, dk, dv = (
        x[..., : nv.assume_multiple(x.shape[3], dim_multiple or 1)] for x in (q, k, v, grad, dk, dv)
    )
    for x in (q, k, v, grad, dk, dv) if dim_multiple is None else ():
        nv.assume(x.shape[3] == head_dim)
    nv.assume((terms.shape[1] == step.TERMS) & (terms.shape[2] == tile_q))
    nv.assume(dq_sums.shape[1] == tile_q * head_dim)
    keys, values = (nv.shared((tile_kv, head_dim), q.dtype, swizzle=128) for _ in "kv")
    q_ring, grad_ring = (
        nv.shared((tile_q, head_dim), q.dtype, swizzle=128, stages=stages) for _ in "qg"
    )
    p_tile, ds_tile = (
        nv.shared((tile_kv, tile_q), q.dtype, swizzle=min(2 * tile_q, 128)) for _ in "ps"
    )
    terms_ring = nv.shared((step.TERMS, tile_q), nv.f32, stages=stages)
    ticket = nv.shared(1, nv.u32)
    follow_previous_kernel()

    if form.deterministic:
        if nv.thread_idx.x == 0:
            ticket[0] = schedule.take()
        nv.sync_threads()
    tile = schedule.key_tile(ticket[0] if form.deterministic else nv.block_idx.x, form, config)

    def rows_of(x: nv.Tensor, first: nv.Scalar, count: int, end: nv.Scalar) -> nv.Tensor:
        row = nv.i64(nv.u32(first))
        nv.assume(nv.i64(nv.u32(end)) <= x.shape[0])
        return x[: nv.u32(end)][row : row + count, :head_dim]

    def own_keys(x: nv.Tensor, batch: nv.Scalar) -> nv.Tensor:
        return rows_of(x[batch, tile.kv_head], tile.kv_row, tile_kv, tile.kv_end)

    def load_queries(at: Step, stage: Index) -> None:
        for ring, x in (q_ring, q), (grad_ring, grad):
            rows = rows_of(x[at.batch, at.head], at.q_row, tile_q, tile.q_end)
            nv.copy(ring[stage], rows, wait=False)
        nv.copy(terms_ring[stage], terms[at.slot, : step.TERMS, :tile_q], wait=False)
        nv.commit_copies()

    of_scores = WarpPart(tile_kv, tile_q)
    of_keys, of_queries = WarpPart(tile_kv, head_dim), WarpPart(tile_q, head_dim)
    dk_sum, dv_sum = of_keys.zeros(), of_keys.zeros()
    at, stage = tile.first_step(), nv.u32(0)
    if tile.steps > 0:
        nv.copy(keys, own_keys(k, tile.kv_batch), wait=False)
        nv.copy(values, own_keys(v, tile.kv_batch), wait=False)
        load_queries(at, stage)
        nv.wait_copies()
        nv.sync_threads()

    for left in nv.unroll(range(tile.steps, 0, -1), 1):
        queries, grads, own_terms = q_ring[stage], grad_ring[stage], terms_ring[stage]
        following, stage = tile.after(at), stages - 1 - stage
        if stages == 2 and left > 1:
            load_queries(following, stage)

        scores = (of_scores.zeros() + of_scores.product(keys, queries.T)).wait()
        scores = step.adjusted(scores, own_terms, tile, at, of_scores.origin, form)
        offsets, deltas = (
            step.term(own_terms, which, scores, of_scores.origin[1])
            for which in (step.OFFSET, step.DELTA)
        )
        p = step.probabilities(scores, offsets, scales)
        q.dtype(p).store(p_tile, of_scores.origin)
        dp = (of_scores.zeros() + of_scores.product(values, grads.T)).wait()
        q.dtype(step.score_gradients(p, dp, deltas)).store(ds_tile, of_scores.origin)
        if form.deterministic and nv.thread_idx.x == 0:
            tile.wait_turn(at)
        nv.sync_threads()

        def add_to_dq(at: Step = at) -> None:
            dq = (of_queries.zeros() + of_queries.product(ds_tile.T, keys)).wait()
            _add_by_lane(dq_sums[at.slot, : tile_q * head_dim], dq, of_queries.origin, head_dim)

        if stages == 2:
            add_to_dq()
        dv_sum += of_keys.product(p_tile, grads)
        dk_sum += of_keys.product(ds_tile, queries)
        if stages == 1:
            nv.sync_threads()
            if left > 1:
                load_queries(following, 0)
            add_to_dq()
        nv.wait_copies()
        nv.sync_threads()
        if form.deterministic and nv.thread_idx.x == 0:
            tile.pass_turn(at)
        at = following

    for total, staging, x in (
        (dk_sum.wait() * scales.gradient, keys, dk),
        (dv_sum.wait(), values, dv),
    ):
        if x.dtype is nv.f32:
            total.store(own_keys(x, tile.out_batch), of_keys.origin)
        else:
            # By way of shared memory, so that the stores are whole lines.
            total.store(staging, of_keys.origin)
            nv.copy(own_keys(x, tile.out_batch), staging)
