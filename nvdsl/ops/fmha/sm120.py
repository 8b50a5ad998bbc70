"""Attention with TMA and mma.sync, for the Blackwells that have no tensor memory.

A producer streams Q, K and V through one ring, and each of two consumer warpgroups owns 64 queries.
These GPUs give a block 99 KiB, so the queries move on to registers and free their slots.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter, output_map
from nvdsl.ops.fmha.config import Config, Problem
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_CONSUMERS = 2


def config_for(arch: nv.Architecture, problem: Problem) -> Config | None:
    """A tile of keys has as many rows as a consumer's queries, so that either fits a slot."""
    head_dim = 64 if problem.head_dim == 64 else 128
    if problem.head_dim > 128 or problem.causal == "lower_right" or any(problem[3:]):
        return None
    tile_q, threads = _CONSUMERS * WARPGROUP_M, (1 + _CONSUMERS) * WARPGROUP
    return Config(head_dim, head_dim, tile_q, WARPGROUP_M, 256 // head_dim, threads)


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    *inputs, out = views
    box = 1, 1, config.tile_kv, config.head_dim
    return *(nv.TensorMap(x, box) for x in inputs), output_map(out, config.head_dim)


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
    writer, mask = TileWriter(out, _CONSUMERS), masking.of(nv.i32(q.shape[2]), nv.i32(k.shape[2]))
    follow_previous_kernel()

    def produce(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        for row in nv.unroll(range(0, tile_q, WARPGROUP_M)):
            with ring.produce() as (tile, full):
                q.load(tile, (batch, head, q_tile * tile_q + row, 0), full, cache="evict_first")
        kv_head = kv_head_of(q, k, batch, head)
        key_tile = mask.tiles(q_tile * tile_q, tile_q, tile_kv)[1]
        while key_tile >= 0:
            for source in k, v:
                with ring.produce() as (tile, full):
                    source.load(tile, (*kv_head, key_tile * tile_kv, 0), full)
            key_tile -= 1

    def consume(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        consumer = nv.i32(nv.warpgroup_idx - 1)
        first_query = q_tile * tile_q + consumer * WARPGROUP_M
        first, second = ring.acquire(), ring.acquire()
        own_q = nv.load_fragment((second if consumer else first).tiles[0])
        first.release()
        second.release()
        o, softmax = nv.fragment(own_q.shape, nv.f32), OnlineSoftmax.start(WARPGROUP_M)

        def step(key_tile: nv.Scalar | None = None) -> None:
            nonlocal o, softmax
            with ring.consume() as (keys,):
                scores = (nv.accumulator((WARPGROUP_M, tile_kv)) + own_q @ keys.T).wait()
            scores = scores if prescale == 1 else scores * prescale
            scores = (
                scores
                if key_tile is None
                else mask.applied(scores, first_query, key_tile * tile_kv, is_last=True)
            )
            softmax, rescale, p = softmax.step(scores, scale, v.dtype)
            o *= rescale
            with ring.consume() as (values,):
                o = (nv.accumulator(o) + p @ values).wait()

        key_tile = mask.tiles(first_query, WARPGROUP_M, tile_kv)[1]
        if masking.causal and key_tile < mask.tiles(q_tile * tile_q, tile_q, tile_kv)[1]:
            # Only the other consumer's queries attend to the last tile of keys.
            ring.acquire().release()
            ring.acquire().release()
        step(key_tile)
        while key_tile > 0:
            step()
            key_tile -= 1
        writer.write(out.dtype(o * softmax.normaliser()), (batch, head, first_query, 0))

    def set_registers(count: int) -> None:
        """A GPU that is newer than nvdsl gets a plain target, which cannot."""
        if nv.target().has("setmaxnreg"):
            nv.set_registers(count)

    if nv.warpgroup_idx == 0:
        set_registers(40)
        if nv.warp_idx == 0 and nv.elect_one():
            tiles.for_each_tile(produce)
    else:
        set_registers(232)
        tiles.for_each_tile(consume)
        writer.finish()
