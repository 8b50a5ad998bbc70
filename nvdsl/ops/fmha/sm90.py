"""The attention kernel, in the manner of FlashAttention-3.

A producer streams keys and values through two rings. Each consumer owns 64 queries, and hides its
softmax twice over: behind its own product with the previous values, and behind the products of the
other consumers, with whom it takes turns at the tensor cores.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.tile_writer import BAND, WARPGROUP, TileWriter

_LOWEST = float(np.finfo(np.float32).min)
_EXPONENT_BITS = 0xFF << 23
#: For the producer and for each consumer, by the number of consumers.
_REGISTERS = {2: (24, 240), 3: (32, 160)}


class Config(NamedTuple):
    consumers: int
    #: How many keys a step takes.
    keys: int
    stages: int
    #: How many columns of the result are staged at a time.
    staged: int

    @property
    def queries(self) -> int:
        return self.consumers * BAND

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP


class _Softmax(NamedTuple):
    """A softmax over the keys so far. Exponents are to base 2, with the scale folded in."""

    #: Of the scores before they are scaled.
    row_max: Any
    #: Each thread's own share. The threads of a row add theirs up only at the end.
    total: Any

    def advanced(self, scores: Any, scale: Any, bias: float) -> tuple[_Softmax, Any, Any]:
        """The state after more scores, their weights, and what to multiply earlier weights by."""
        row_max = nv.fmax(self.row_max, scores.reduce(nv.fmax))
        scale = _capped(scale, row_max)
        before, offset = (nv.fma(x, scale, bias) for x in (self.row_max, row_max))
        weights = nv.fast_exp2(nv.fma(scores, scale, -offset))
        rescale = nv.fast_exp2(before - offset)
        return _Softmax(row_max, self.total * rescale + weights.fold("sum")), weights, rescale


def _capped(scale: Any, row_max: Any) -> Any:
    """The scale, or else the power of two that takes `row_max` to between 2**27 and 2**28.

    The FMA leaves the offset's rounding error in every exponent. Up to there that is at most 8,
    and cancels in the quotient; further on the weights would overflow. The cap has no such error,
    and keeps the result, since even the next f32 below the maximum weighs about 2**-16.
    """
    cap = (~nv.bitcast(row_max, nv.u32) & _EXPONENT_BITS) + (26 << 23)
    return nv.bitcast(nv.minimum(cap, nv.bitcast(scale, nv.u32)), nv.f32)


class _Turns:
    """Named barriers that pass the right to start products from each consumer to the next."""

    def __init__(self, consumers: int) -> None:
        self._own, self._next = nv.warpgroup_idx, nv.warpgroup_idx % consumers + 1
        self._consumers = consumers

    @nv.func
    def start(self) -> None:
        if self._own == self._consumers:
            self.give()

    def take(self) -> None:
        nv.barrier_sync(self._own, 2 * WARPGROUP)

    def give(self) -> None:
        nv.barrier_arrive(self._next, 2 * WARPGROUP)

    @nv.func
    def finish(self) -> None:
        if self._own == 1:
            self.take()


def pieces_of_work(query_tiles: Any, causal: bool) -> Any:
    """For one head. Under a mask, a late tile and an early one together always cost the same."""
    return nv.ceil_div(query_tiles, 2) if causal else query_tiles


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
    batches, heads, length = (nv.u32(side) for side in q.shape[:3])
    key_count = nv.i32(k.shape[2])
    # Weights of at most 1 keep sums of bf16's largest values finite. f16's cannot overflow f32.
    bias = 8.0 if v.dtype is nv.bf16 else 0.0

    def last_step_before(query: Any) -> Any:
        """The last step whose keys an earlier query than this one sees."""
        seen = min(nv.i32(min(query, length)), key_count) if causal else key_count
        return nv.i32(nv.u32(max(seen - 1, 0)) // config.keys)

    def for_each_tile(action: Callable[[Any, Any, Any], None]) -> None:
        """Neighbouring blocks take one head's tiles, so its keys and values are read from L2."""
        tiles = nv.ceil_div(length, config.queries)
        pieces, index = pieces_of_work(tiles, causal), nv.u32(nv.block_idx.x)
        is_second = False
        while index < batches * heads * pieces:
            head, piece = divmod(index, pieces)
            tile = nv.where(is_second, piece, tiles - 1 - piece)
            batch, head = divmod(head, heads)
            action(batch, head, tile * config.queries)
            is_second = causal and tile != piece
            if not is_second:
                index += nv.u32(nv.grid_dim.x)

    def produce(batch: Any, head: Any, first: Any) -> None:
        shared_head = head // (heads // nv.u32(k.shape[1]))

        def load(ring: nv.Pipeline, source: nv.TensorMap, head: Any, row: Any) -> None:
            with ring.produce() as (tile, full):
                source.load(tile, (min(batch, source.shape[0] - 1), head, row, 0), full)

        # In the order of their use: the keys run one step ahead of the values.
        row = last_step_before(first + config.queries) * config.keys
        load(keys, k, shared_head, row)
        load(queries, q, head, first)
        while row >= 0:
            if row > 0:
                load(keys, k, shared_head, row - config.keys)
            load(values, v, shared_head, row)
            row -= config.keys

    def consume(batch: Any, head: Any, first: Any) -> None:
        band = (nv.warpgroup_idx - 1) * BAND
        steps = last_step_before(first + config.queries)
        first += nv.u32(band)
        if causal and config.keys % config.queries:
            # Only the later consumers' queries may see the last step's keys.
            assert config.queries - BAND <= config.keys
            if steps > last_step_before(first + BAND):
                keys.acquire().release()
                values.acquire().release()
                turns.take()
                turns.give()
                steps -= 1
        query_slot = queries.acquire()
        own_queries = query_slot.tiles[0][band : band + BAND]

        def start_scores(slot: nv.Slot) -> Any:
            return nv.accumulator((BAND, config.keys)) + own_queries @ slot.tiles[0].T

        def prescaled(scores: Any) -> Any:
            return scores if prescale == 1 else scores * prescale

        # From the last keys to the first, so that only this step needs a mask.
        key_slot = keys.acquire()
        scores = prescaled(start_scores(key_slot).wait())
        key_slot.release()
        end = min(key_count, scores.row_indices + nv.i32(first + 1)) if causal else key_count
        scores = scores.mask_columns(end - steps * config.keys, -math.inf)
        softmax = _Softmax(nv.fragment((BAND, 1), nv.f32, _LOWEST), nv.fragment((BAND, 8), nv.f32))
        softmax, weights, _ = softmax.advanced(scores, scale, bias)
        weights, sums = q.dtype(weights), nv.fragment((BAND, v.box[3]), nv.f32)

        if steps > 0:
            key_slot = keys.acquire()
        while steps > 0:
            turns.take()
            scores_in_flight = start_scores(key_slot)
            value_slot = values.acquire()
            sums_in_flight = nv.accumulator(sums) + weights @ value_slot.tiles[0]
            turns.give()
            scores = scores_in_flight.wait(pending=1)
            key_slot.release()
            softmax, new_weights, rescale = softmax.advanced(prescaled(scores), scale, bias)
            steps -= 1
            # Within straight code, ptxas would move the wait below ahead of the exponentials.
            if steps > 0:
                key_slot = keys.acquire()
            sums = sums_in_flight.wait()
            value_slot.release()
            weights, sums = q.dtype(new_weights), sums * rescale
        query_slot.release()

        value_slot = values.acquire()
        sums_in_flight = nv.accumulator(sums) + weights @ value_slot.tiles[0]
        total = softmax.total.sum()
        # As in PyTorch, a query whose scores are all -inf gives zeros.
        inverse = nv.where(total == 0, 0.0, nv.fast_reciprocal(total))
        sums = sums_in_flight.wait()
        value_slot.release()
        for column in nv.unroll(range(0, v.box[3], writer.columns)):
            part = sums[:, column : column + writer.columns] * inverse
            writer.write(out.dtype(part), (batch, head, first, column))

    few, many = _REGISTERS[config.consumers]
    if nv.warpgroup_idx == 0:
        nv.set_registers(few)
        if nv.warp_idx == 0 and nv.elect_one():
            for_each_tile(produce)
    else:
        nv.set_registers(many)
        turns = _Turns(config.consumers)
        turns.start()
        for_each_tile(consume)
        turns.finish()
        writer.finish()
