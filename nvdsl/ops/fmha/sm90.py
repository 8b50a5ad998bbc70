"""Hopper's attention kernel, in the manner of FlashAttention-3.

A producer streams K and V through two pipelines, and each consumer warpgroup owns 64 queries. A
consumer's softmax overlaps its own P @ V of the previous tile, and, by ping-pong scheduling, the
other consumers' wgmmas.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.tile_scheduler import for_each_tile

#: For the producer and for each consumer, by the number of consumers.
_REGISTERS = {2: (24, 240), 3: (32, 160)}


class Config(NamedTuple):
    consumers: int
    tile_kv: int
    stages: int
    #: The columns of an epilogue subtile, which are staged in shared memory together.
    subtile: int

    @property
    def tile_q(self) -> int:
        return self.consumers * WARPGROUP_M

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP


class _PingPongBarriers:
    """Named barriers that let the consumers issue their wgmmas one after another, in a cycle."""

    def __init__(self, consumers: int) -> None:
        self._own, self._next = nv.warpgroup_idx, nv.warpgroup_idx % consumers + 1
        self._consumers = consumers

    @nv.func
    def start(self) -> None:
        """Lets the first consumer go."""
        if self._own == self._consumers:
            self.signal_next()

    def wait(self) -> None:
        nv.barrier_sync(self._own, 2 * WARPGROUP)

    def signal_next(self) -> None:
        nv.barrier_arrive(self._next, 2 * WARPGROUP)

    @nv.func
    def finish(self) -> None:
        """Consumes the last signal, so that no barrier is left half complete."""
        if self._own == 1:
            self.wait()


@nv.kernel
def flash_attention(
    q: nv.TensorMap,
    k: nv.TensorMap,
    v: nv.TensorMap,
    out: nv.TensorMap,
    scale: nv.f32,
    prescale: nv.Const[int],
    causal: nv.Const[bool],
    config: nv.Const[Config],
) -> None:
    """Exponents are `scores * prescale * scale`. `scale` is above zero, and includes log2(e)."""
    if nv.thread_idx.x == 0:
        for tensor_map in (q, k, v, out):
            tensor_map.prefetch()
    queries, keys, values = (
        nv.pipeline(stages, nv.Tile(x.box[2:], x.dtype, x.swizzle), consumers=config.consumers)
        for x, stages in ((q, 1), (k, config.stages), (v, config.stages))
    )
    writer = TileWriter(out, config.consumers)
    batches, heads, q_length = (nv.u32(size) for size in q.shape[:3])
    kv_length, head_dim = nv.i32(k.shape[2]), v.box[3]

    def last_kv_tile(q_end: nv.Scalar) -> nv.Scalar:
        """The last tile of keys that any query before `q_end` attends to."""
        kv_end = min(nv.i32(min(q_end, q_length)), kv_length) if causal else kv_length
        return nv.i32(nv.u32(max(kv_end - 1, 0)) // config.tile_kv)

    def produce(batch: nv.Scalar, head: nv.Scalar, first_query: nv.Scalar) -> None:
        kv_head = head // (heads // nv.u32(k.shape[1]))

        def load(pipeline: nv.Pipeline, source: nv.TensorMap, head: Index, row: Index) -> None:
            with pipeline.produce() as (tile, full):
                source.load(tile, (min(batch, source.shape[0] - 1), head, row, 0), full)

        # In the order of their use: K runs one tile ahead of V.
        row = last_kv_tile(first_query + config.tile_q) * config.tile_kv
        load(keys, k, kv_head, row)
        load(queries, q, head, first_query)
        while row >= 0:
            if row > 0:
                load(keys, k, kv_head, row - config.tile_kv)
            load(values, v, kv_head, row)
            row -= config.tile_kv

    def consume(batch: nv.Scalar, head: nv.Scalar, first_query: nv.Scalar) -> None:
        row = (nv.warpgroup_idx - 1) * WARPGROUP_M
        kv_tile = last_kv_tile(first_query + config.tile_q)
        first_query += nv.u32(row)
        if causal and config.tile_kv % config.tile_q:
            # The last tile of keys may be masked whole for the earlier consumers, who skip it.
            assert config.tile_q - WARPGROUP_M <= config.tile_kv
            if kv_tile > last_kv_tile(first_query + WARPGROUP_M):
                keys.acquire().release()
                values.acquire().release()
                ping_pong.wait()
                ping_pong.signal_next()
                kv_tile -= 1
        q_slot = queries.acquire()
        own_q = q_slot.tiles[0][row : row + WARPGROUP_M]

        def issue_qk(slot: nv.Slot) -> nv.Accumulator:
            return nv.accumulator((WARPGROUP_M, config.tile_kv)) + own_q @ slot.tiles[0].T

        def prescaled(scores: nv.Fragment) -> nv.Fragment:
            return scores if prescale == 1 else scores * prescale

        # From the last keys to the first, so that only this tile needs a mask.
        k_slot = keys.acquire()
        scores = prescaled(issue_qk(k_slot).wait())
        k_slot.release()
        end = min(kv_length, scores.row_indices + nv.i32(first_query + 1)) if causal else kv_length
        scores = scores.mask_columns(end - kv_tile * config.tile_kv, -math.inf)
        softmax, p, _ = OnlineSoftmax.start(WARPGROUP_M).update(scores, scale, v.dtype)
        p, o = q.dtype(p), nv.fragment((WARPGROUP_M, head_dim), nv.f32)

        if kv_tile > 0:
            k_slot = keys.acquire()
        while kv_tile > 0:
            ping_pong.wait()
            qk = issue_qk(k_slot)
            v_slot = values.acquire()
            pv = nv.accumulator(o) + p @ v_slot.tiles[0]
            ping_pong.signal_next()
            scores = qk.wait(pending=1)
            k_slot.release()
            softmax, next_p, rescale = softmax.update(prescaled(scores), scale, v.dtype)
            kv_tile -= 1
            # Without a branch here, ptxas would move the wait below ahead of the exponentials.
            if kv_tile > 0:
                k_slot = keys.acquire()
            o = pv.wait()
            v_slot.release()
            p, o = q.dtype(next_p), o * rescale
        q_slot.release()

        v_slot = values.acquire()
        pv = nv.accumulator(o) + p @ v_slot.tiles[0]
        normaliser = softmax.normaliser()
        o = pv.wait()
        v_slot.release()
        for column in nv.unroll(range(0, head_dim, writer.columns)):
            subtile = o[:, column : column + writer.columns] * normaliser
            writer.write(out.dtype(subtile), (batch, head, first_query, column))

    producer_registers, consumer_registers = _REGISTERS[config.consumers]
    if nv.warpgroup_idx == 0:
        nv.set_registers(producer_registers)
        if nv.warp_idx == 0 and nv.elect_one():
            for_each_tile((batches, heads, q_length), config.tile_q, causal, produce)
    else:
        nv.set_registers(consumer_registers)
        ping_pong = _PingPongBarriers(config.consumers)
        ping_pong.start()
        for_each_tile((batches, heads, q_length), config.tile_q, causal, consume)
        ping_pong.finish()
        writer.finish()
