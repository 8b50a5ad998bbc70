"""Attention with TMA and mma.sync, for the Blackwells that have no tensor memory.

A producer streams Q, K and V through one ring, and each of two consumer warpgroups owns 64 queries.
These GPUs give a block 99 KiB, so the queries move on to registers and free their slots.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.config import Config, Problem, swizzle_for
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_CONSUMERS = 2
#: Of K and of V, by head dim: as many as fit.
_STAGES = {64: 4, 96: 3, 128: 2, 192: 3, 256: 2}


def config_for(arch: nv.Architecture, problem: Problem) -> Config | None:
    """Past head dim 128, Q and O leave registers for the scores of half as many keys."""
    head_dim, head_dim_v = problem.head_dim, problem.head_dim_v
    if head_dim == 256 and problem.is_packed:
        # A sequence's bounds would spill. The next main loop leaves Q in shared memory.
        return None
    tile_q, tile_kv = _CONSUMERS * WARPGROUP_M, 64 if head_dim <= 128 else 32
    threads = (1 + _CONSUMERS) * WARPGROUP
    return Config(head_dim, head_dim_v, tile_q, tile_kv, _STAGES[head_dim], threads)


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    """Every input's box fills a slot, so Q's may have only some of the columns."""
    *inputs, out = views
    slot, ragged_axis = config.tile_kv * config.head_dim, 2 if problem.is_packed else None
    maps = (
        nv.TensorMap(
            x, (1, 1, rows, slot // rows), swizzle_for(slot // rows), ragged_axis=ragged_axis
        )
        for x, rows in zip(inputs, (WARPGROUP_M, config.tile_kv, config.tile_kv), strict=True)
    )
    columns = config.head_dim_v if config.head_dim <= 128 else 64
    return *maps, output_map(out, columns, ragged=problem.is_packed)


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
    slot_tile = nv.Tile((tile_kv, head_dim), k.dtype, k.swizzle)
    ring = nv.pipeline(2 * config.stages, slot_tile, consumers=_CONSUMERS)
    writer, q_columns = TileWriter(out, _CONSUMERS), range(0, head_dim, q.box[3])
    # Then Q and O leave no registers for addresses that last from step to step.
    is_tight = head_dim == 256
    follow_previous_kernel()

    def as_queries(slot: nv.Slot) -> nv.Tensor:
        return nv.reinterpret(slot.tiles[0], q.box[2:], q.dtype, swizzle=q.swizzle)

    def produce(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        for column in nv.unroll(q_columns):
            for row in nv.unroll(range(0, tile_q, WARPGROUP_M)):
                slot = ring.reserve()
                corner = batch, head, sequence.q_start + q_tile * tile_q + row, column
                q.load(as_queries(slot), corner, slot.full, cache="evict_first", end=sequence.q_end)
        mask = masking.of(sequence.q_length, sequence.kv_length)
        kv_head, first_query = kv_head_of(q, k, batch, head), q_tile * tile_q
        first = mask.tiles(first_query, WARPGROUP_M, tile_kv)[0]
        key_tile = mask.tiles(first_query, tile_q, tile_kv)[1]
        while key_tile >= first:
            corner = *kv_head, sequence.kv_start + key_tile * tile_kv, 0
            for source in k, v:
                with ring.produce() as (tile, full):
                    source.load(tile, corner, full, end=sequence.kv_end)
            key_tile -= 1

    def take_queries(consumer: nv.Scalar) -> nv.Fragment:
        first, second = ring.acquire(), ring.acquire()
        own = nv.load_fragment(as_queries(second if consumer else first))
        first.release()
        second.release()
        return own

    def pass_over(key_tiles: Index) -> None:
        """Those that only the other consumer's queries see."""
        for _ in nv.unroll(range(2 * key_tiles), 1):
            ring.acquire().release()

    def consume(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        if is_tight:
            nv.reread_indices()
        mask = masking.of(sequence.q_length, sequence.kv_length)
        consumer = nv.i32(nv.warpgroup_idx - 1)
        first_query = q_tile * tile_q + consumer * WARPGROUP_M
        own_q = nv.concatenate([take_queries(consumer) for _ in q_columns], axis=1)
        o = nv.fragment((WARPGROUP_M, config.head_dim_v), nv.f32)
        softmax = OnlineSoftmax.start(WARPGROUP_M)
        first, key_tile = mask.tiles(first_query, WARPGROUP_M, tile_kv)
        is_peeled = mask.cuts_only_last_tile(WARPGROUP_M, tile_kv) and not is_tight

        def step(is_masked: bool) -> None:
            nonlocal o, softmax, key_tile
            if is_tight:
                nv.reread_indices()
            with ring.consume() as (keys,):
                scores = (nv.accumulator((WARPGROUP_M, tile_kv)) + own_q @ keys.T).wait()
            scores = scores if prescale == 1 else scores * prescale
            if is_masked:
                scores = mask.applied(scores, first_query, key_tile * tile_kv, is_peeled)
            softmax, rescale, p = softmax.step(scores, scale, v.dtype)
            o *= rescale
            with ring.consume() as (values,):
                o = (nv.accumulator(o) + p @ values[:, : config.head_dim_v]).wait()
            key_tile -= 1

        if mask.upper is not None:
            pass_over(mask.tiles(q_tile * tile_q, tile_q, tile_kv)[1] - key_tile)
        if is_peeled:
            step(is_masked=True)
        while key_tile >= first:
            step(is_masked=not is_peeled)
        pass_over(first - mask.tiles(q_tile * tile_q, WARPGROUP_M, tile_kv)[0])

        corner = batch, head, sequence.q_start + first_query
        # First, since what they share with the normaliser would spill across the output's stores.
        if statistics is not None:
            statistics.write_rows(corner, sequence.q_start + mask.rows, softmax, scale, v.dtype)
        normaliser = softmax.normaliser(scale, v.dtype)
        for n in nv.unroll(range(0, config.head_dim_v, writer.columns)):
            result = out.dtype(o[:, n : n + writer.columns] * normaliser)
            writer.write(result, (*corner, n), sequence.q_end)

    def set_registers(count: int) -> None:
        """A GPU that is newer than nvdsl gets a plain target, which cannot."""
        if nv.target().has("setmaxnreg"):
            nv.set_registers(count)

    if nv.warpgroup_idx == 0:
        set_registers(24 if is_tight else 40)
        if nv.warp_idx == 0 and nv.elect_one():
            tiles.for_each_tile(produce)
    else:
        set_registers(240 if is_tight else 232)
        tiles.for_each_tile(consume)
        writer.finish()
