"""Hopper's backward kernel of attention, in the manner of FlashAttention-3.

A block keeps a tile of K and V in shared memory, and a producer streams Q and dO past them. Each of
two consumer warpgroups has 64 keys, and sums their dK and dV in its registers. A step is

    S.T = K @ Q.T       dV += P.T @ dO       dQ = dS @ K
    dP.T = V @ dO.T     dK += dS.T @ Q

Scores are transposed, so that P.T and dS.T are left operands, which wgmma takes from registers.
dQ sums over both consumers' keys, so they share dS through a ring, and each computes half of dQ.
They do so a step late. Then neither waits for the other, and one's wgmmas hide the other's softmax.

At head dim 256, dK and dV of 64 keys fill both consumers. Each then has half of the columns, and
both compute the same scores.
"""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP, WARPGROUP_M, output_map, write_by_tma
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.config import Config, Form, Scales
from nvdsl.ops.fmha.backward.schedule import Schedule
from nvdsl.ops.fmha.backward.sm90_dq import CONSUMERS, DqRing, dq_position, half_shape, sums_map

#: By head dim, the tiles of queries and of keys. A consumer's accumulators take 192 registers.
_TILES = {64: (128, 128), 128: (64, 128), 256: (64, 64)}
_STAGES = 2
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
#: After the ping-pong barriers.
_EPILOGUE_BARRIER = 1 + CONSUMERS


def config_for(arch: nv.Architecture, head_dim: int) -> Config:
    threads = (1 + CONSUMERS) * WARPGROUP
    return Config(head_dim, *_TILES[head_dim], _STAGES, threads, dq_position=dq_position)


def _own_columns(config: Config) -> int:
    """How many of dK and dV a consumer has."""
    return config.tile_kv * config.head_dim // (CONSUMERS * WARPGROUP_M)


def operands(config: Config, *arguments: Any) -> tuple[Any, ...]:
    q, k, v, grad, dk, dv, dq_sums, terms, packed = arguments
    inputs = (q, config.tile_q), (k, config.tile_kv), (v, config.tile_kv), (grad, config.tile_q)
    axis = 2 if packed else None
    return (
        *(nv.TensorMap(x, (1, 1, rows, config.head_dim), ragged_axis=axis) for x, rows in inputs),
        *(
            output_map(x, _own_columns(config), ragged=packed) if x.dtype == k.dtype else x
            for x in (dk, dv)
        ),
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
    tile = schedule.key_tile(ticket[0] if form.deterministic else nv.block_idx.x, form, config)
    q_end, kv_end = (tile.q_end, tile.kv_end) if form.packed else (None, None)

    def produce() -> None:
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

    def write_dq() -> None:
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            dq_ring.add_to_sums(tile, at, form.deterministic)
            at = tile.after(at)

    def consume(consumer: nv.Scalar) -> None:
        width = _own_columns(config)
        key, column = (consumer * WARPGROUP_M, 0) if width == head_dim else (0, consumer * width)
        own_keys, own_columns = slice(key, key + WARPGROUP_M), slice(column, column + width)

        def compute_dq() -> None:
            height, width = half_shape(config)
            row, column = (consumer * height, 0) if width == head_dim else (0, consumer * width)
            with ds_ring.consume() as (ds,):
                a, b = ds.T[row : row + height], keys[:, column : column + width]
                dq = (nv.accumulator((height, width)) + a @ b).wait()
            dq_ring.put(dq)

        dk_sum, dv_sum = (nv.fragment((WARPGROUP_M, width), nv.f32) for _ in range(2))
        at = tile.first_step()
        dq_ring.start(consumer)
        keys_loaded.wait(0)
        for i in nv.unroll(range(tile.steps), 1):
            with q_ring.consume() as (queries, grads, own_terms):
                kq = nv.accumulator((WARPGROUP_M, tile_q)) + keys[own_keys] @ queries.T
                vg = nv.accumulator((WARPGROUP_M, tile_q)) + values[own_keys] @ grads.T
                scores = step.adjusted(kq.wait(pending=1), own_terms, tile, at, (key, 0), form)
                p = step.probabilities(scores, step.term(own_terms, step.OFFSET, scores), scales)
                dp = vg.wait()
                ds = q.dtype(step.score_gradients(p, dp, step.term(own_terms, step.DELTA, dp)))
                next_dv = nv.accumulator(dv_sum) + q.dtype(p) @ grads[:, own_columns]
                next_dk = nv.accumulator(dk_sum) + ds @ queries[:, own_columns]
                with ds_ring.produce() as (shared_ds, _):
                    if width == head_dim or consumer == 0:
                        shared_ds[own_keys] = ds
                dv_sum, dk_sum = next_dv.wait(), next_dk.wait()
            if i > 0:
                compute_dq()
            at = tile.after(at)
        if tile.steps > 0:
            compute_dq()
        dq_ring.finish()

        # The results are staged where V and K were, which the other consumer may still be reading.
        nv.barrier_sync(_EPILOGUE_BARRIER, CONSUMERS * WARPGROUP)
        for out, total, staging in (dv, dv_sum, values), (dk, dk_sum * scales.gradient, keys):
            if isinstance(out, nv.TensorMap):
                row = key + nv.warp_idx % 4 * WARP_M
                corner = tile.out_batch, tile.kv_head, tile.kv_row + nv.i32(row), column
                write_by_tma(
                    out, out.dtype(total), staging[:, own_columns], key, row, corner, kv_end
                )
            else:
                rows = out[tile.out_batch, tile.kv_head, : nv.u32(tile.kv_end)]
                total.store(rows, (tile.kv_row + nv.i32(key), column))
        nv.wait_stores(reads_only=True)

    if nv.warpgroup_idx == 0:
        nv.set_registers(_PRODUCER_REGISTERS)
        if nv.warp_idx == 0 and nv.elect_one():
            produce()
        elif nv.warp_idx == 1:
            write_dq()
    else:
        nv.set_registers(_CONSUMER_REGISTERS)
        consume(nv.warpgroup_idx // 2)
