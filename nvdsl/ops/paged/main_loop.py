"""Decoding with cp.async and mma.sync, which keep up with the memory of every GPU.

A producer warp looks up each key's page and copies its rows of K and V into a ring, running ahead
from one sequence into the next. The heads of a group are the rows of the products, 16 to a consumer
warp, so they all share one read of the cache. Blocks are small, and several share an SM.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.fmha.softmax import OnlineSoftmax
from nvdsl.ops.paged.combine import heads_of, store_part
from nvdsl.ops.paged.schedule import WARP, Part, Schedule

#: The copies pad a width to the next of these. Each has the warps whose registers fit an SM.
WIDTHS = {64: 12, 128: 12, 256: 8}
_WARP_HEADS, _MOST_CONSUMERS, _MOST_BLOCKS, _MOST_STAGES = 16, 8, 4, 4
#: The elements of a tile of K.
_TILE = 4096
#: The elements that one cp.async moves, and the lanes that copy a line of 128 bytes between them.
_VECTOR, _LINE_LANES = 8, 8
#: What a block needs beside its tiles, the driver's part included.
_OTHER_BYTES = 2048


class Config(NamedTuple):
    width: int
    #: The consumers.
    warps: int
    tile_kv: int
    stages: int
    q_stages: int
    blocks_per_sm: int

    @property
    def heads(self) -> int:
        return self.warps * _WARP_HEADS

    @property
    def threads(self) -> int:
        return (self.warps + 1) * WARP


def config_for(arch: nv.Architecture, width: int, group: int) -> Config:
    """As many blocks as leave each its registers, and two stages."""
    if not arch.has("mma.sync"):
        raise nv.CompileError(
            f"paged_attention needs mma.sync, which {arch} lacks", "Use sm_80 or later."
        )
    width = next(each for each in WIDTHS if width <= each)
    warps = min(nv.ceil_div(group, _WARP_HEADS), _MOST_CONSUMERS, WIDTHS[width] - 1)
    q_stages = 2 if warps <= 2 else 1
    fixed, stage = q_stages * warps * _WARP_HEADS * width * 2 + _OTHER_BYTES, 2 * _TILE * 2
    shared = arch.shared_bytes_per_sm
    blocks = min(shared // (fixed + 2 * stage), WIDTHS[width] // (warps + 1), _MOST_BLOCKS)
    stages = min((shared // blocks - fixed) // stage, _MOST_STAGES)
    return Config(width, warps, _TILE // width, stages, q_stages, blocks)


@functools.cache
def kernel_for(blocks_per_sm: int) -> nv.Kernel:
    return nv.kernel(blocks_per_sm=blocks_per_sm)(decode)


def decode(
    q: nv.Tensor,
    k_cache: nv.Tensor,
    v_cache: nv.Tensor,
    block_table: nv.Tensor,
    out: nv.Tensor,
    partials: nv.Tensor,
    schedule: Schedule,
    scale: nv.f32,
    prescale: nv.Const[int],
    is_aligned: nv.Const[bool],
    config: nv.Const[Config],
) -> None:
    """`q` and `out` are (batch, KV heads, heads of a group, width). The scale is as attention's."""
    width, tile_kv = config.width, config.tile_kv
    pipeline = functools.partial(nv.pipeline, consumer_warps=config.warps, producer_threads=WARP)
    q_tile, kv_tile = (nv.Tile((rows, width), q.dtype, 128) for rows in (config.heads, tile_kv))
    q_ring, kv_ring = pipeline(config.q_stages, q_tile), pipeline(config.stages, kv_tile, kv_tile)
    follow_previous_kernel()

    def produce(part: Part) -> None:
        schedule.check(part.sequence)
        kv_head, head = heads_of(q, part.group, config.heads)
        with q_ring.produce() as (queries, _):
            nv.reread_indices()
            group = q[part.sequence, kv_head][head : head + config.heads, :width]
            nv.copy(queries, group, scope="warp", wait=False)
        for step in range(part.tiles):
            first = part.first_key + nv.u32(step) * tile_kv
            places = [
                _look_up(block_table[part.sequence], k_cache, first + lane, part.length)
                for lane in (nv.u32(nv.lane_idx) % tile_kv + i for i in range(0, tile_kv, WARP))
            ]
            with kv_ring.produce() as (keys, values, _):
                pairs = (keys, k_cache[:, :, kv_head]), (values, v_cache[:, :, kv_head])
                _gather(pairs, places, part.length - first, is_aligned)

    def consume(part: Part) -> None:
        row = nv.warp_idx * _WARP_HEADS
        o = nv.fragment((_WARP_HEADS, width), nv.f32, scope="warp")
        softmax = OnlineSoftmax.start(_WARP_HEADS, "warp")
        left = nv.i32(part.length - part.first_key)
        with q_ring.consume() as (queries,):
            own_q = queries[row : row + _WARP_HEADS]
            for _ in range(part.tiles):
                with kv_ring.consume() as (keys, values):
                    acc = nv.accumulator((_WARP_HEADS, tile_kv), scope="warp")
                    # With the widest rows in one go, ptxas loads so far ahead that it spills.
                    for first in nv.unroll(range(0, width, step := min(width, 128)), 1):
                        acc += own_q[:, first : first + step] @ keys[:, first : first + step].T
                    scores = acc.wait() if prescale == 1 else acc.wait() * prescale
                    scores = scores.mask_columns(left, -math.inf)
                    softmax, rescale, p = softmax.step(scores, scale, q.dtype)
                    o = (nv.accumulator(o * rescale) + p @ values).wait()
                left -= tile_kv
            # Otherwise the addresses below would hold registers all through the main loop.
            nv.reread_indices()
            if part.is_whole:
                # Through the warp's own rows of Q, so that the stores are whole lines.
                nv.copy(own_q, out.dtype(o * softmax.normaliser(scale, q.dtype)))
                kv_head, head = heads_of(q, part.group, config.heads)
                results = out[part.sequence, kv_head, head + row :][:_WARP_HEADS]
                for i in nv.unroll(range(len(results)), 1):
                    nv.copy(results[i, :width], own_q[i], scope="warp")
            else:
                store_part(partials, part, row, o, softmax.row_max, softmax.divisor(scale, q.dtype))

    shares = schedule.shares()
    if nv.warp_idx < config.warps:
        shares.for_each_part(consume)
    else:
        shares.for_each_part(produce)
        # The producer stays until its last copies have arrived.
        kv_ring.drain()


@nv.func
def _look_up(
    pages: nv.Tensor, cache: nv.Tensor, key: nv.Scalar, length: nv.Scalar
) -> tuple[nv.Scalar, nv.Scalar]:
    """A key's page and its row there. Past the length, the table is not even read."""
    index, row = divmod(key, nv.u32(cache.shape[1]))
    page = pages.at(index).load(mask=key < length)
    assert key >= length or 0 <= page < len(cache), "block_table has a page that the caches lack"
    return nv.u32(page), row


@nv.func
def _gather(
    pairs: tuple[tuple[nv.Tensor, nv.Tensor], ...],
    places: list[tuple[nv.Scalar, nv.Scalar]],
    keys: nv.Scalar,
    is_aligned: bool,
) -> None:
    """Fills each tile from its cache, with zeros from row `keys` on. Lanes hold the places."""
    tile_kv, width = pairs[0][0].shape
    own_row, own_vector = divmod(nv.u32(nv.lane_idx), _LINE_LANES)
    rows = range(0, tile_kv, WARP // _LINE_LANES)
    for first in nv.unroll(rows) if is_aligned else nv.unroll(rows, 1):
        key = nv.u32(first) + own_row
        page, row = nv.shuffle(places[0] if first < WARP else places[-1], key % WARP)
        for tile, cache in pairs:
            for line in nv.unroll(range(0, width, _LINE_LANES * _VECTOR)):
                column = line + own_vector * _VECTOR
                vector = slice(column, column + _VECTOR)
                count = nv.where(key < keys, nv.i32(cache.shape[2]) - nv.i32(column), 0)
                if is_aligned:
                    nv.copy_async(tile[key, vector], cache[page, row, vector], count=count)
                else:
                    mask = nv.arange(_VECTOR) < count
                    tile[key, vector] = cache[page, row, vector].load(mask=mask)
