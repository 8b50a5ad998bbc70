"""Attention's backward pass with cp.async and mma.sync, in the manner of FlashAttention-2.

A block keeps K and V in shared memory, and dK and dV in registers. Scores are transposed, so that
P and dS are the left operands of dV and dK. Reading the operands takes as long as the products,
so each warp has a nearly square part of each. If its part of the scores is whole rows, P and dS go
on from its registers; if not, through shared memory. dQ always reads dS from there.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.arrays import with_aligned_strides
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.config import Config, Form, Scales
from nvdsl.ops.fmha.backward.schedule import Schedule, Step

#: For each head dim, the best first: the tiles of queries and of keys, the stages and the warps.
_TILINGS = {
    64: ((32, 128, 2, 4), (64, 128, 2, 8)),
    128: ((64, 128, 2, 8), (16, 128, 2, 8)),
    256: ((64, 64, 1, 8), (16, 64, 1, 8)),
}
#: With 255 registers each.
_WARPS_PER_SM = 8
#: The elements that one cp.async moves.
_VECTOR = 8


def config_for(arch: nv.Architecture, head_dim: int, form: Form) -> Config | None:
    # A tile that is found through memory cannot be kept in uniform registers, and would spill.
    is_tight = head_dim == 64 and (form.packed or form.deterministic)
    for tile_q, tile_kv, stages, warps in _TILINGS[head_dim][is_tight:]:
        blocks = _WARPS_PER_SM // warps
        config = Config(head_dim, tile_q, tile_kv, stages, 32 * warps, blocks, dq_position=_by_lane)
        score_tiles = 1 if _warps_own_keys(config) else 2
        elements = 2 * (tile_kv + stages * tile_q) * head_dim + score_tiles * tile_kv * tile_q
        nbytes = 2 * elements + 4 * stages * step.TERMS * tile_q
        if blocks * nbytes < arch.max_shared_bytes_per_block:
            return config
    return None


def _warps_own_keys(config: Config) -> bool:
    """If so, a warp has whole rows of P and dS, which go from its registers into dV and dK."""
    return config.tile_kv // (config.threads // 32) >= config.tile_q


def _by_lane(config: Config, row: nv.Fragment, column: nv.Fragment) -> nv.Fragment:
    """Each register of an accumulator has a line of its own, so a warp's atomics coalesce."""
    register = ((row >> 3) * (config.head_dim // 8) + (column >> 3)) * 2 + (column & 1)
    return register * 32 + (row & 7) * 4 + (column >> 1 & 3)


def _add_by_lane(
    sums: nv.Tensor, dq: nv.Fragment, origin: tuple[nv.Scalar, nv.Scalar], head_dim: int
) -> None:
    """Adds to the places that `_by_lane` gives. As views, they share one address register."""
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
    return *map(with_aligned_strides, views), flat, terms, multiple


class WarpPart:
    """One warp's part of a product of the block's."""

    def __init__(self, rows: int, columns: int, has_whole_rows: bool = False) -> None:
        height, width = rows, columns
        while rows * columns // (height * width) < nv.block_dim.x // 32:
            halves_rows = has_whole_rows or height > max(width, 16)
            height, width = (height // 2, width) if halves_rows else (height, width // 2)
        self.shape, self._across = (height, width), columns // width

    @property
    def origin(self) -> tuple[nv.Scalar, nv.Scalar]:
        down, across = divmod(nv.warp_idx, self._across)
        return down * self.shape[0], across * self.shape[1]

    def zeros(self) -> nv.Accumulator:
        return nv.accumulator(self.shape, scope="warp")

    def product(self, a: nv.Tensor, b: nv.Tensor) -> Any:
        left, right = self.operands(a, b)
        return left @ right

    def operands(self, a: nv.Tensor, b: nv.Tensor) -> tuple[nv.Tensor, nv.Tensor]:
        (row, column), (height, width) = self.origin, self.shape
        return a[row : row + height], b[:, column : column + width]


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
    owns_keys = _warps_own_keys(config)
    score_tile = nv.Tile((tile_kv, tile_q), q.dtype, swizzle=min(2 * tile_q, 128))
    ds_tile = nv.shared(score_tile)
    p_tile = ds_tile if owns_keys else nv.shared(score_tile)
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

    def key_rows(x: nv.Tensor, batch: nv.Scalar) -> nv.Tensor:
        return rows_of(x[batch, tile.kv_head], tile.kv_row, tile_kv, tile.kv_end)

    def load_queries(at: Step, end: nv.Scalar, stage: Index) -> None:
        for ring, x in (q_ring, q), (grad_ring, grad):
            rows = rows_of(x[at.batch, at.head], at.q_row, tile_q, end)
            nv.copy(ring[stage], rows, wait=False)
        nv.copy(terms_ring[stage], terms[at.slot, : step.TERMS, :tile_q], wait=False)
        nv.commit_copies()

    # A slice of dQ has 16 rows, or enough to give each warp 16 by 16.
    slice_q = max(16, 8 * config.threads // head_dim)
    slices = tile_q // slice_q
    of_scores, of_keys = (WarpPart(tile_kv, n, owns_keys) for n in (tile_q, head_dim))
    of_queries = WarpPart(slice_q, head_dim)
    dk_sum, dv_sum = of_keys.zeros(), of_keys.zeros()

    def add_slices(at: Step, queries: nv.Tensor, grads: nv.Tensor) -> None:
        """The products that read P or dS from shared memory."""
        nonlocal dk_sum, dv_sum
        nv.reread_indices()
        own_k = nv.load_operands(*of_queries.operands(ds_tile.T, keys))[1]
        # L2 takes half a step over the atomics, so a loop spreads them among the products.
        # If it were unrolled, ptxas would gather them again.
        for i in nv.unroll(range(slices), 1):
            # Neighbouring blocks start at different slices, lest their atomics all meet.
            first = (i + nv.u32(tile.key) // tile_kv) % slices * slice_q
            rows = slice(first, first + slice_q)
            own_ds, _ = of_queries.operands(ds_tile.T[rows], keys)
            dq = (of_queries.zeros() + own_ds @ own_k).wait()
            origin = first + of_queries.origin[0], of_queries.origin[1]
            _add_by_lane(dq_sums[at.slot, : tile_q * head_dim], dq, origin, head_dim)
            if not owns_keys:
                dv_sum += of_keys.product(p_tile[:, rows], grads[rows])
                dk_sum += of_keys.product(ds_tile[:, rows], queries[rows])

    at, stage = tile.first_step(), nv.u32(0)
    if tile.steps > 0:
        nv.copy(keys, key_rows(k, tile.kv_batch), wait=False)
        nv.copy(values, key_rows(v, tile.kv_batch), wait=False)
        load_queries(at, tile.q_end, stage)
        nv.wait_copies()
        nv.sync_threads()

    for left in nv.unroll(range(tile.steps, 0, -1), 1):
        # The addresses of both halves of a step would not fit beside the sums.
        nv.reread_indices()
        queries, grads, own_terms = q_ring[stage], grad_ring[stage], terms_ring[stage]
        # With no branch, so that the product hides the arithmetic. The last step loads no rows.
        following, stage = tile.after(at), stages - 1 - stage
        following = following._replace(slot=nv.where(left > 1, following.slot, at.slot))
        end = nv.where(left > 1, tile.q_end, 0)
        scores = (of_scores.zeros() + of_scores.product(keys, queries.T)).wait()
        if stages == 2:
            load_queries(following, end, stage)
        scores = step.adjusted(scores, own_terms, tile, at, of_scores.origin, form)
        offsets = step.term(own_terms, step.OFFSET, scores, of_scores.origin[1])
        p = step.probabilities(scores, offsets, scales)
        if not owns_keys:
            q.dtype(p).store(p_tile, of_scores.origin)
        dp = (of_scores.zeros() + of_scores.product(values, grads.T)).wait()
        deltas = step.term(own_terms, step.DELTA, scores, of_scores.origin[1])
        ds = q.dtype(step.score_gradients(p, dp, deltas))
        ds.store(ds_tile, of_scores.origin)
        if owns_keys:
            dv_sum += q.dtype(p) @ grads
            dk_sum += ds @ queries
        if form.deterministic and nv.thread_idx.x == 0:
            tile.wait_turn(at)
        nv.sync_threads()

        add_slices(at, queries, grads)
        if stages == 1:
            nv.sync_threads()
            load_queries(following, end, stage)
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
            total.store(key_rows(x, tile.out_batch), of_keys.origin)
        else:
            # By way of shared memory, so that the stores are whole lines.
            total.store(staging, of_keys.origin)
            nv.copy(key_rows(x, tile.out_batch), staging)
