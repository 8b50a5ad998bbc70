"""Hopper's attention kernel, in the manner of FlashAttention-3.

Three producer warps stream Q, K and V through pipelines, and each consumer warpgroup owns 64
queries. In a step, a consumer issues Q @ K.T, and P @ V of the step before. Its softmax overlaps
the latter, and, by ping-pong scheduling, the other consumers' wgmmas.

The steps run on from one tile of queries into the next: a tile's last P @ V and its epilogue are
part of the next tile's first step. So the tensor cores never wait for a tile to start or end.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.ping_pong import PingPongBarriers
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter, output_map
from nvdsl.ops.fmha.config import Config, Problem, swizzle_for
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

#: For the producer and for each consumer, by the number of consumers.
_REGISTERS = {2: (40, 232), 3: (32, 160)}
#: By the head dims: the consumers, the keys of a step, and the stages of K and of V.
#: Head dim 64 has twice the softmax for each wgmma, and so a third consumer.
_TILES = {
    (64, 64): (3, 128, 4),
    (96, 96): (2, 128, 3),
    (128, 128): (2, 128, 2),
    (192, 128): (2, 128, 2),
    (192, 192): (2, 96, 2),
    (256, 256): (2, 64, 2),
}
#: The 16-bit numbers that shared memory holds beside the barriers.
_SHARED_ELEMENTS = 113 * 1024


def config_for(arch: nv.Architecture, problem: Problem) -> Config:
    consumers, tile_kv, stages = _TILES[problem[:2]]
    threads = (1 + consumers) * WARPGROUP
    return Config(*problem[:2], consumers * WARPGROUP_M, tile_kv, stages, threads)


def _spare_columns(config: Config) -> int:
    """What shared memory has left for each query, beside one stage of Q and all of K and V."""
    keys_and_values = config.stages * config.tile_kv * (config.head_dim + config.head_dim_v)
    return (_SHARED_ELEMENTS - keys_and_values) // config.tile_q - config.head_dim


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    *inputs, out = views
    keys, axis = config.tile_kv, 2 if problem.is_packed else None
    boxes = (WARPGROUP_M, config.head_dim), (keys, config.head_dim), (keys, config.head_dim_v)
    maps = (
        nv.TensorMap(x, (1, 1, *box), swizzle_for(box[1]), ragged_axis=axis)
        for x, box in zip(inputs, boxes, strict=True)
    )
    # The output is staged in as few parts as fit.
    parts = nv.ceil_div(config.head_dim_v, _spare_columns(config) & -32)
    return *maps, output_map(out, config.head_dim_v // parts, ragged=problem.is_packed)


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
    head_dim_v, tile_q, tile_kv = config.head_dim_v, config.tile_q, config.tile_kv
    consumers = tile_q // WARPGROUP_M
    # The softmax of wide heads ends early, which leaves time to rescale O before the next turn.
    is_wide = head_dim_v > 128
    q_stages = 2 if _spare_columns(config) >= out.box[3] + config.head_dim else 1
    # A slot of Q is one consumer's, so that it is filled again without a wait for the others.
    queries, keys, values = (
        nv.pipeline(stages, nv.Tile(x.box[2:], x.dtype, x.swizzle), consumers=readers)
        for x, stages, readers in (
            (q, q_stages * consumers, 1),
            (k, config.stages, consumers),
            (v, config.stages, consumers),
        )
    )
    writer = TileWriter(out, consumers)
    follow_previous_kernel()

    def first_query_of(q_tile: nv.Scalar, sequence: Sequence) -> nv.Scalar:
        """Causal tiles of 192 start before row 0, so that the partial one is the cheapest."""
        if not masking.causal or consumers == 2:
            return q_tile * tile_q
        spare_rows = tile_q - 1 - nv.i32(nv.u32(sequence.q_length - 1) % tile_q)
        return q_tile * tile_q - (spare_rows & -WARPGROUP_M)

    def load_queries(
        batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
    ) -> None:
        first_query = first_query_of(q_tile, sequence)
        rows = [first_query + row for row in range(0, tile_q, WARPGROUP_M)]
        # A box may lie wholly before row 0, but not across it.
        corners = [(batch, head, row if row < 0 else sequence.q_start + row, 0) for row in rows]
        for corner in corners if q_stages == 1 else ():
            q.prefetch(corner)
        for corner in corners:
            with queries.produce() as (tile, full):
                # Q is read once, so it need not push K and V out of L2.
                q.load(tile, corner, full, end=sequence.q_end, cache="evict_first")

    def stream(source: nv.TensorMap, ring: nv.Pipeline) -> None:
        def load(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
            mask = masking.of(sequence.q_length, sequence.kv_length)
            first_tile, key_tile = mask.tiles(first_query_of(q_tile, sequence), tile_q, tile_kv)
            kv_head = kv_head_of(q, k, batch, head)
            while key_tile >= first_tile:
                corner = *kv_head, nv.u32(sequence.kv_start + key_tile * tile_kv), 0
                with ring.produce() as (tile, full):
                    source.load(tile, corner, full, end=sequence.kv_end)
                key_tile -= 1

        tiles.for_each_tile(load)

    # What a tile leaves for the next to finish. Rows before 0, as at first, are not written.
    p = nv.fragment((WARPGROUP_M, tile_kv), q.dtype)
    o = nv.fragment((WARPGROUP_M, head_dim_v), nv.f32)
    rescale = nv.fragment((WARPGROUP_M, 1), nv.f32)
    softmax, offset = OnlineSoftmax.start(WARPGROUP_M), (nv.u32(0), nv.u32(0), nv.i32(-1))
    end = None if out.ragged_axis is None else nv.i32(0)

    def issue_pv(total: nv.Fragment, p: nv.Fragment, slot: nv.Slot) -> nv.Accumulator:
        return nv.accumulator(total) + p @ slot.tiles[0]

    def finish_tile(pv: nv.Accumulator, v_slot: nv.Slot, pending: int) -> None:
        normaliser = softmax.normaliser(scale, v.dtype)
        total = pv.wait(pending)
        v_slot.release()
        if offset[2] >= 0:
            for n in nv.unroll(range(0, head_dim_v, writer.columns)):
                part = total[:, n : n + writer.columns]
                writer.write(out.dtype(part * normaliser), (*offset, n), end)
            if statistics is not None:
                last = nv.i32(q.shape[2]) if end is None else end
                statistics.write_rows(offset, last, softmax, scale, v.dtype)

    def pass_turn() -> None:
        values.acquire().release()
        ping_pong.wait()
        ping_pong.signal_next()

    def consume(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        nonlocal p, o, rescale, softmax, offset, end
        mask = masking.of(sequence.q_length, sequence.kv_length)
        first_query = first_query_of(q_tile, sequence)
        first_tile, key_tile = mask.tiles(first_query, tile_q, tile_kv)
        first_query += nv.i32(nv.warpgroup_idx - 1) * WARPGROUP_M
        v_slot = values.acquire()
        if not mask.cuts_only_last_tile(tile_q, tile_kv):
            # The last tile of keys may be masked whole for the earlier consumers, who skip it.
            assert tile_q - WARPGROUP_M <= tile_kv
            if key_tile > mask.tiles(first_query, WARPGROUP_M, tile_kv)[1]:
                keys.acquire().release()
                pass_turn()
                key_tile -= 1
        q_slot = queries.acquire()
        queries.skip(consumers - 1)

        def issue_qk(slot: nv.Slot) -> nv.Accumulator:
            return nv.accumulator((WARPGROUP_M, tile_kv)) + q_slot.tiles[0] @ slot.tiles[0].T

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
        row = first_query if first_query < 0 else sequence.q_start + first_query
        o, offset, end = nv.fragment(o.shape, nv.f32), (batch, head, row), sequence.q_end

        def start_next_step() -> None:
            nonlocal k_slot
            if key_tile > first_tile:
                k_slot = keys.acquire()
            elif q_stages == 1:
                q_slot.release()

        start_next_step()
        # A consumer that has no queries only takes its turns, and leaves the SM to the others.
        # A partial tile that starts before row 0 has too few steps for that to pay.
        may_idle = consumers == 2 or masking.causal is not True
        while may_idle and key_tile > first_tile and not 0 <= first_query < mask.rows:
            k_slot.release()
            pass_turn()
            key_tile -= 1
            start_next_step()
        while key_tile > first_tile:
            if is_wide:
                o, v_slot = o * rescale, values.acquire()
            ping_pong.wait()
            qk = issue_qk(k_slot)
            if not is_wide:
                # Here the consumer would only wait for the tensor cores to take its next wgmmas.
                o, v_slot = o * rescale, values.acquire()
            pv = issue_pv(o, p, v_slot)
            ping_pong.signal_next()
            scores = scores_of(qk, k_slot, pending=1)
            key_tile -= 1
            if not mask.cuts_only_last_tile(WARPGROUP_M, tile_kv):
                scores = mask.applied(scores, first_query, key_tile * tile_kv)
            softmax, rescale, exp = softmax.rescaled(scores, scale, v.dtype)
            # Halfway through the exponentials P @ V is done, and the rest hide the conversion of P.
            # Without a branch here, ptxas would move the wait ahead of them all.
            first_half = exp(scores[:, : tile_kv // 2])
            start_next_step()
            o = pv.wait()
            v_slot.release()
            weights = nv.concatenate([first_half, exp(scores[:, tile_kv // 2 :])], axis=1)
            softmax, p = softmax.plus(weights), q.dtype(weights)
        if q_stages > 1:
            q_slot.release()

    producer_registers, consumer_registers = _REGISTERS[consumers]
    if nv.warpgroup_idx == 0:
        nv.set_registers(producer_registers)
        if nv.warp_idx == 0 and nv.elect_one():
            tiles.for_each_tile(load_queries)
        elif nv.warp_idx == 1 and nv.elect_one():
            stream(k, keys)
        elif nv.warp_idx == 2 and nv.elect_one():
            # For the first step's P @ V. This lies outside the array, so TMA reads no memory.
            with values.produce() as (tile, full):
                v.load(tile, (0, 0, -tile_kv, 0), full)
            stream(v, values)
    else:
        nv.set_registers(consumer_registers)
        ping_pong = PingPongBarriers(consumers)
        ping_pong.start()
        queries.skip(nv.warpgroup_idx - 1)
        tiles.for_each_tile(consume)
        v_slot = values.acquire()
        finish_tile(issue_pv(o * rescale, p, v_slot), v_slot, pending=0)
        ping_pong.finish()
        writer.finish()
