"""Hopper's backward kernel of attention, in the manner of FlashAttention-3.

A block keeps a tile of K and V in shared memory, and a producer streams Q and dO past them. Each of
two consumer warpgroups has 64 keys, and sums their dK and dV in its registers. A step is

    S.T = K @ Q.T       dV += P.T @ dO       dQ = dS @ K
    dP.T = V @ dO.T     dK += dS.T @ Q

Scores are transposed, so that P.T and dS.T are left operands, which wgmma takes from registers.
dQ sums over both consumers' keys, so they share dS through a ring, and each computes half of dQ.
They do so a step late. Then neither waits for the other, and one's wgmmas hide the other's softmax.
A writer warp adds each step's dQ to its sums in global memory.

At head dim 256, dK and dV of 64 keys fill both consumers. Each then has half of the columns, and
both compute the same scores.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP, output_map, write_by_tma
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.config import Config, Form, Scales
from nvdsl.ops.fmha.backward.schedule import KeyTile, Schedule
from nvdsl.ops.fmha.backward.sm90_dq import (
    CONSUMERS,
    DqRing,
    dq_position,
    half_of,
    half_shape,
    sums_map,
)

#: By head dim, the tiles of queries and of keys. A consumer's accumulators take 192 registers.
_TILES = {64: (128, 128), 128: (64, 128), 256: (64, 64)}
_STAGES = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
#: After the ping-pong barriers.
_EPILOGUE_BARRIER = 1 + CONSUMERS


def config_for(arch: nv.Architecture, head_dim: int, form: Form) -> Config:
    threads = (1 + CONSUMERS) * WARPGROUP
    return Config(head_dim, *_TILES[head_dim], _STAGES, threads, dq_position=dq_position)


def operands(config: Config, *arguments: Any) -> tuple[Any, ...]:
    q, k, v, grad, dk, dv, dq_sums, terms, packed = arguments
    inputs = (q, config.tile_q), (k, config.tile_kv), (v, config.tile_kv), (grad, config.tile_q)
    axis, (_, width) = 2 if packed else None, half_shape(config.tile_kv, config.head_dim)
    return (
        *(nv.TensorMap(x, (1, 1, rows, config.head_dim), ragged_axis=axis) for x, rows in inputs),
        *(output_map(x, width, ragged=packed) if x.dtype == k.dtype else x for x in (dk, dv)),
        sums_map(config, dq_sums),
        nv.TensorMap(terms, (1, step.TERMS, config.tile_q), swizzle=None),
    )


@nv.kernel
def flash_attention_backward(
    q: nv.TensorMap,
    k: nv.TensorMap,
    v: nv.TensorMap,
    grad: nv.TensorMap,
    dk: nv.TensorMap | nv.Tensor,
    dv: nv.TensorMap | nv.Tensor,
    dq_sums: nv.TensorMap,
    terms: nv.TensorMap,
    schedule: Schedule,
    scales: Scales,
    form: nv.Const[Form],
    config: nv.Const[Config],
) -> None:
    prefetch(q, k, v, grad, dq_sums, terms)
    head_dim, tile_q, tile_kv, stages = config[:4]
    keys, values = (nv.shared((tile_kv, head_dim), k.dtype, swizzle=128) for _ in range(2))
    keys_loaded, ticket = nv.mbarrier(), nv.shared(1, nv.u32)
    q_tile, terms_tile = nv.Tile(q.box[2:], q.dtype, 128), nv.Tile(terms.box[1:], nv.f32)
    q_ring = nv.pipeline(stages, q_tile, q_tile, terms_tile, consumers=CONSUMERS)
    ds_tile = nv.Tile((tile_kv, tile_q), q.dtype, 128)
    ds_ring = nv.pipeline(2, ds_tile, consumers=CONSUMERS, producer_threads=CONSUMERS * WARPGROUP)
    dq_ring = DqRing(dq_sums, config)
    follow_previous_kernel()

    if form.deterministic:
        if nv.thread_idx.x == 0:
            ticket[0] = schedule.take()
        nv.sync_threads()

    def own_tile() -> KeyTile:
        """Each warpgroup works it out, since few registers can be kept across `set_registers`."""
        return schedule.key_tile(ticket[0] if form.deterministic else nv.block_idx.x, form, config)

    def produce(tile: KeyTile) -> None:
        q_end, kv_end = (tile.q_end, tile.kv_end) if form.packed else (None, None)
        keys_loaded.arrive(expect_bytes=keys.nbytes + values.nbytes)
        for source, own in (k, keys), (v, values):
            source.load(own, (tile.kv_batch, tile.kv_head, tile.kv_row, 0), keys_loaded, end=kv_end)
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            with q_ring.produce() as (queries, grads, own_terms, full):
                q.load(queries, (at.batch, at.head, at.q_row, 0), full, end=q_end)
                grad.load(grads, (at.batch, at.head, at.q_row, 0), full, end=q_end)
                terms.load(own_terms, (at.slot, 0, 0), full)
            at = tile.after(at)

    def write_dq(tile: KeyTile) -> None:
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            dq_ring.add_to_sums(tile, at, form.deterministic)
            at = tile.after(at)

    def compute_dq(consumer: nv.Scalar) -> None:
        (row, column), (height, width) = half_of(tile_q, head_dim, consumer)
        with ds_ring.consume() as (ds,):
            own_ds, own_keys = ds.T[row : row + height], keys[:, column : column + width]
            dq = (nv.accumulator((height, width)) + own_ds @ own_keys).wait()
        dq_ring.put(dq)

    def consume(tile: KeyTile, consumer: nv.Scalar) -> None:
        (key, column), (height, width) = half_of(tile_kv, head_dim, consumer)
        rows, columns = slice(key, key + height), slice(column, column + width)
        dk_sum, dv_sum = (nv.fragment((height, width), nv.f32) for _ in range(2))
        at = tile.first_step()
        dq_ring.start(consumer)
        keys_loaded.wait(0)
        for i in nv.unroll(range(tile.steps), 1):
            with q_ring.consume() as (queries, grads, own_terms):
                next_s = nv.accumulator((height, tile_q)) + keys[rows] @ queries.T
                next_dp = nv.accumulator((height, tile_q)) + values[rows] @ grads.T
                s = step.adjusted(next_s.wait(pending=1), own_terms, tile, at, (key, 0), form)
                p = step.probabilities(s, step.term(own_terms, step.OFFSET, s), scales)
                dp = next_dp.wait()
                ds = q.dtype(step.score_gradients(p, dp, step.term(own_terms, step.DELTA, dp)))
                next_dv = nv.accumulator(dv_sum) + q.dtype(p) @ grads[:, columns]
                next_dk = nv.accumulator(dk_sum) + ds @ queries[:, columns]
                with ds_ring.produce() as (shared_ds, _):
                    if column == 0:
                        shared_ds[rows] = ds
                dv_sum, dk_sum = next_dv.wait(), next_dk.wait()
            if i > 0:
                compute_dq(consumer)
            at = tile.after(at)
        if tile.steps > 0:
            compute_dq(consumer)
        dq_ring.finish()

        # The results are staged where V and K were, which the other consumer may still be reading.
        nv.barrier_sync(_EPILOGUE_BARRIER, CONSUMERS * WARPGROUP)
        _write(dv, dv_sum, values, (key, column), tile)
        _write(dk, dk_sum * scales.gradient, keys, (key, column), tile)
        nv.wait_stores(reads_only=True)

    if nv.warpgroup_idx == 0:
        nv.set_registers(_PRODUCER_REGISTERS)
        tile = own_tile()
        if nv.warp_idx == 0 and nv.elect_one():
            produce(tile)
        elif nv.warp_idx == 1:
            write_dq(tile)
    else:
        nv.set_registers(_CONSUMER_REGISTERS)
        consume(own_tile(), nv.warpgroup_idx // 2)


def _write(
    out: nv.TensorMap | nv.Tensor,
    total: nv.Fragment,
    staging: nv.Tensor,
    origin: tuple[Index, Index],
    tile: KeyTile,
) -> None:
    """Stores a consumer's half of dK or dV. Parts in f32 have no room to be staged in."""
    key, column = origin
    if isinstance(out, nv.TensorMap):
        row = key + nv.warp_idx % 4 * WARP_M
        corner = tile.out_batch, tile.kv_head, tile.kv_row + nv.i32(row), column
        own_staging = staging[:, column : column + total.shape[1]]
        end = None if out.ragged_axis is None else tile.kv_end
        write_by_tma(out, out.dtype(total), own_staging, key, row, corner, end)
    else:
        rows = out[tile.out_batch, tile.kv_head, : nv.u32(tile.kv_end)]
        total.store(rows, (tile.kv_row + nv.i32(key), column))
