"""Hopper's attention kernel, in the manner of FlashAttention-3.

A producer streams Q, K and V through pipelines, and each consumer warpgroup owns 64 queries. In a
step, a consumer issues Q @ K.T, and P @ V of the step before. Its softmax overlaps the latter, and,
by ping-pong scheduling, the other consumers' wgmmas.

The steps run on from one tile of queries into the next: a tile's last P @ V and its epilogue are
part of the next tile's first step. So the tensor cores never wait for a tile to start or end.
"""

from __future__ import annotations

from collections.abc import Callable

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.ping_pong import PingPongBarriers
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.config import Config, Problem
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

#: For the producer and for each consumer, by the number of consumers.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


def config_for(arch: nv.Architecture, problem: Problem) -> Config | None:
    """Head dim 64 has twice the softmax for each wgmma, and so a third consumer."""
    head_dim = 64 if problem.head_dim == 64 else 128
    if problem.head_dim > 128 or problem.causal == "lower_right" or any(problem[3:]):
        return None
    consumers, stages = (3, 4) if head_dim == 64 else (2, 2)
    return Config(
        head_dim, head_dim, consumers * WARPGROUP_M, 128, stages, (1 + consumers) * WARPGROUP
    )


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    q, k, v, out = views
    inputs = (q, config.tile_q), (k, config.tile_kv), (v, config.tile_kv)
    maps = (nv.TensorMap(x, (1, 1, rows, config.head_dim)) for x, rows in inputs)
    return *maps, output_map(out, config.head_dim)


@nv.kernel
def flash_attention(
    q: nv.TensorMap,
    k: nv.TensorMap,
    v: nv.TensorMap,
    out: nv.TensorMap,
    statistics: Statistics | None,
    tiles: TileScheduler,
    masking: Masking,
    scale: nv.f32,
    prescale: nv.Const[int],
    config: nv.Const[Config],
) -> None:
    prefetch(q, k, v, out)
    head_dim, tile_q, tile_kv = config.head_dim, config.tile_q, config.tile_kv
    consumers = tile_q // WARPGROUP_M
    queries, keys, values = (
        nv.pipeline(stages, nv.Tile(x.box[2:], x.dtype, x.swizzle), consumers=consumers)
        for x, stages in ((q, 2), (k, config.stages), (v, config.stages))
    )
    writer, mask = TileWriter(out, consumers), masking.of(nv.i32(q.shape[2]), nv.i32(k.shape[2]))
    follow_previous_kernel()

    # If so, the consumers of a tile do not all meet the mask's diagonal in one tile of keys.
    is_staggered = masking.causal and tile_kv % tile_q != 0

    def first_query_of(q_tile: nv.Scalar) -> nv.Scalar:
        """Staggered tiles start before row 0, so that the partial one is the cheapest."""
        spare_rows = nv.i32(tiles.q_tiles.divisor) * tile_q - mask.rows
        return q_tile * tile_q - (spare_rows & -WARPGROUP_M if is_staggered else 0)

    def load(
        ring: nv.Pipeline, source: nv.TensorMap, batch: Index, head: Index, row: Index
    ) -> None:
        with ring.produce() as (tile, full):
            source.load(tile, (batch, head, row, 0), full)

    # The batch, head and last row of the keys that are next. Those of the first step's P @ V lie
    # outside the array, so TMA reads no memory.
    next_keys = nv.u32(0), nv.u32(0), nv.i32(-tile_kv)

    def load_keys_and_values(meanwhile: Callable[[], None] = lambda: None) -> None:
        """In the order of their use: K runs one tile ahead of V."""
        batch, head, last = next_keys
        if last >= 0:
            load(keys, k, batch, head, last)
        row = last
        while row >= 0 or row == last:
            if row > 0:
                load(keys, k, batch, head, row - tile_kv)
            load(values, v, batch, head, row)
            if row == last:
                meanwhile()
            row -= tile_kv

    def produce(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        """Q always comes from DRAM, so it is loaded among the previous tile's keys."""
        nonlocal next_keys
        first_query = first_query_of(q_tile)

        def load_queries() -> None:
            with queries.produce() as (tile, full):
                # Q is read once, so it need not push K and V out of L2.
                q.load(tile, (batch, head, first_query, 0), full, cache="evict_first")

        load_keys_and_values(load_queries)
        key_tile = mask.tiles(first_query, tile_q, tile_kv)[1]
        next_keys = *kv_head_of(q, k, batch, head), key_tile * tile_kv

    # What a tile leaves for the next to finish. Rows before 0, as at first, are not written.
    p = nv.fragment((WARPGROUP_M, tile_kv), q.dtype)
    o = nv.fragment((WARPGROUP_M, head_dim), nv.f32)
    rescale = nv.fragment((WARPGROUP_M, 1), nv.f32)
    softmax, offset = OnlineSoftmax.start(WARPGROUP_M), (nv.u32(0), nv.u32(0), nv.i32(-1))

    def issue_pv(total: nv.Fragment, p: nv.Fragment, slot: nv.Slot) -> nv.Accumulator:
        return nv.accumulator(total) + p @ slot.tiles[0]

    def finish_tile(pv: nv.Accumulator, v_slot: nv.Slot, pending: int) -> None:
        normaliser = softmax.normaliser()
        total = pv.wait(pending)
        v_slot.release()
        if offset[2] >= 0:
            writer.write(out.dtype(total * normaliser), (*offset, 0))

    def consume(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        nonlocal p, o, rescale, softmax, offset
        first_query = first_query_of(q_tile)
        key_tile = mask.tiles(first_query, tile_q, tile_kv)[1]
        row = (nv.warpgroup_idx - 1) * WARPGROUP_M
        first_query += nv.i32(row)
        v_slot = values.acquire()
        if is_staggered:
            # The last tile of keys may be masked whole for the earlier consumers, who skip it.
            assert tile_q - WARPGROUP_M <= tile_kv
            if key_tile > mask.tiles(first_query, WARPGROUP_M, tile_kv)[1]:
                keys.acquire().release()
                values.acquire().release()
                ping_pong.wait()
                ping_pong.signal_next()
                key_tile -= 1
        q_slot = queries.acquire()
        own_q = q_slot.tiles[0][row : row + WARPGROUP_M]

        def issue_qk(slot: nv.Slot) -> nv.Accumulator:
            return nv.accumulator((WARPGROUP_M, tile_kv)) + own_q @ slot.tiles[0].T

        def scores_of(qk: nv.Accumulator, slot: nv.Slot, pending: int) -> nv.Fragment:
            scores = qk.wait(pending)
            slot.release()
            return scores if prescale == 1 else scores * prescale

        k_slot = keys.acquire()
        ping_pong.wait()
        pv = issue_pv(o * rescale, p, v_slot)
        qk = issue_qk(k_slot)
        ping_pong.signal_next()
        finish_tile(pv, v_slot, pending=1)
        scores = scores_of(qk, k_slot, pending=0)
        scores = mask.applied(scores, first_query, key_tile * tile_kv, is_last=True)
        softmax, rescale, p = OnlineSoftmax.start(WARPGROUP_M).step(scores, scale, v.dtype)
        o, offset = nv.fragment(o.shape, nv.f32), (batch, head, first_query)

        if key_tile > 0:
            k_slot = keys.acquire()
        while key_tile > 0:
            ping_pong.wait()
            qk = issue_qk(k_slot)
            # Here the consumer would only wait for the tensor cores to take its next wgmmas.
            o *= rescale
            v_slot = values.acquire()
            pv = issue_pv(o, p, v_slot)
            ping_pong.signal_next()
            scores = scores_of(qk, k_slot, pending=1)
            softmax, rescale, exp = softmax.rescaled(scores, scale, v.dtype)
            # Halfway through the exponentials P @ V is done, and the rest hide the conversion of P.
            # Without a branch here, ptxas would move the wait ahead of them all.
            first_half = exp(scores[:, : tile_kv // 2])
            key_tile -= 1
            if key_tile > 0:
                k_slot = keys.acquire()
            o = pv.wait()
            v_slot.release()
            weights = nv.concatenate([first_half, exp(scores[:, tile_kv // 2 :])], axis=1)
            softmax, p = softmax.plus(weights), q.dtype(weights)
        q_slot.release()

    producer_registers, consumer_registers = _REGISTERS[consumers]
    if nv.warpgroup_idx == 0:
        nv.set_registers(producer_registers)
        if nv.warp_idx == 0 and nv.elect_one():
            tiles.for_each_tile(produce)
            load_keys_and_values()
    else:
        nv.set_registers(consumer_registers)
        ping_pong = PingPongBarriers(consumers)
        ping_pong.start()
        tiles.for_each_tile(consume)
        v_slot = values.acquire()
        finish_tile(issue_pv(o * rescale, p, v_slot), v_slot, pending=0)
        ping_pong.finish()
        writer.finish()
