"""Attention with tcgen05, for the Blackwells with tensor memory, in the manner of FlashAttention-4.

A block has two parts of 128 queries, each with a warpgroup whose threads own a row apiece. One
thread issues every product: for each part in turn, S = Q @ K.T, and O += P @ V of the step before.
So one part's softmax runs under the other's products. Past head dim 128 there is room for one part,
whose products take long enough to hide its softmax.

S, P and O lie in tensor memory. A warpgroup takes S into its registers at once, so the parts share
one S, which leaves columns for a P that does not lie over it. Thus a part's next S need not wait
for its softmax.

The steps run on from one tile of queries into the next, whose first step has the epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, TileWriter, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.config import Config, Problem, swizzle_for
from nvdsl.ops.fmha.lazy_softmax import LazySoftmax, Polynomial, lazy_bias_for
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_PART_Q, _TILE_KV = 128, 128
#: How many columns of P are made at a time, and of O are rescaled.
_P_COLUMNS, _RESCALE_COLUMNS = 64, 32
#: What a part's P @ V does with O.
_NOTHING, _OVERWRITE, _ADD = range(3)


def config_for(arch: nv.Architecture, problem: Problem) -> Config:
    head_dim, head_dim_v = problem.head_dim, problem.head_dim_v
    parts = 2 if head_dim <= 128 else 1
    stages = 4 if head_dim == 64 else 2 if head_dim_v <= 128 else 1
    return Config(head_dim, head_dim_v, parts * _PART_Q, _TILE_KV, stages, (1 + parts) * WARPGROUP)


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    *inputs, out = views
    dims = config.head_dim, config.head_dim, config.head_dim_v
    ragged_axis = 2 if problem.is_packed else None
    maps = (
        nv.TensorMap(x, (1, 1, _TILE_KV, dim), swizzle_for(dim), ragged_axis=ragged_axis)
        for x, dim in zip(inputs, dims, strict=True)
    )
    return *maps, output_map(out, math.gcd(config.head_dim_v, 64), _PART_Q, problem.is_packed)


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
    head_dim_v, tile_q, parts = config.head_dim_v, config.tile_q, config.tile_q // _PART_Q
    *queries, keys, values = (
        nv.pipeline(stages, nv.Tile(x.box[2:], x.dtype, x.swizzle), consumer_warps=1)
        for x, stages in (*[(q, 1)] * parts, (k, config.stages), (v, config.stages))
    )
    s = nv.tensor_memory((_PART_Q, _TILE_KV))
    p = nv.tensor_memory((_PART_Q, _TILE_KV), v.dtype, stages=parts)
    o = nv.tensor_memory((_PART_Q, head_dim_v), stages=parts)
    s_full, s_empty = nv.mbarriers(parts), nv.mbarrier(WARPGROUP)
    # From `p_full` until `p_empty`, a part's P and O are the tensor cores'.
    p_full, p_empty = nv.mbarriers(parts, WARPGROUP), nv.mbarriers(parts)
    writer, has_window = TileWriter(out, parts), masking.window is not None
    follow_previous_kernel()

    def key_tiles_of(q_tile: nv.Scalar, sequence: Sequence) -> list[tuple[Index, nv.Scalar]]:
        """Each part's first and last. Steps go from the last part's last to the first's first."""
        mask = masking.of(sequence.q_length, sequence.kv_length)
        rows = range(0, tile_q, _PART_Q)
        return [mask.tiles(q_tile * tile_q + row, _PART_Q, _TILE_KV) for row in rows]

    def load(ring: nv.Pipeline, source: nv.TensorMap, end: Index | None, *corner: Index) -> None:
        with ring.produce() as (tile, full):
            cache: Any = "evict_first" if source is q else None
            source.load(tile, (*corner, 0), full, cache=cache, end=end)

    def load_queries(
        batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
    ) -> None:
        """Their slots are the last to come free, so they wait in L2 meanwhile."""
        rows = [sequence.q_start + q_tile * tile_q + part * _PART_Q for part in range(parts)]
        for row in rows:
            q.prefetch((batch, head, row, 0))
        for ring, row in zip(queries, rows, strict=True):
            load(ring, q, sequence.q_end, batch, head, row)

    def stream(ring: nv.Pipeline, source: nv.TensorMap) -> None:
        """K and V have a thread each, so that neither waits for the other's slots."""

        def load_tiles(
            batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
        ) -> None:
            kv_head, spans = kv_head_of(q, k, batch, head), key_tiles_of(q_tile, sequence)
            key_tile = spans[-1][1]
            while key_tile >= spans[0][0]:
                row = sequence.kv_start + key_tile * _TILE_KV
                load(ring, source, sequence.kv_end, *kv_head, row)
                key_tile -= 1

        tiles.for_each_tile(load_tiles)

    def issue_products() -> None:
        s_phase = nv.i32(1)
        p_phases, owed = nv.local(parts, nv.i32), nv.local(parts, nv.i32)

        def issue_qk(part: int, q_slot: nv.Slot, k_slot: nv.Slot, is_last: nv.Scalar) -> None:
            nonlocal s_phase
            s_empty.wait(s_phase)
            s_phase ^= 1
            s[...] = q_slot.tiles[0] @ k_slot.tiles[0].T
            s_full[part].arrive_after_products()
            if is_last:
                q_slot.release()

        def issue_pv(part: int, v_slot: nv.Slot) -> None:
            if owed[part] != _NOTHING:
                p_full[part].wait(p_phases[part])
                p_phases[part] ^= 1
                o[part].add(p[part] @ v_slot.tiles[0], overwrite=owed[part] == _OVERWRITE)
                p_empty[part].arrive_after_products()

        def issue_tile(
            batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
        ) -> None:
            spans = key_tiles_of(q_tile, sequence)
            q_slots, key_tile = [ring.acquire() for ring in queries], spans[-1][1]
            while key_tile >= spans[0][0]:
                k_slot = keys.acquire()
                for part, (first, last) in enumerate(spans):
                    # An earlier part may start later, and in a window a later one may end earlier.
                    has_started = part == parts - 1 or key_tile <= last
                    is_seen = has_started and (part == 0 or not has_window or key_tile >= first)
                    if is_seen:
                        issue_qk(part, q_slots[part], k_slot, key_tile == first)
                    if part == parts - 1:
                        k_slot.release()
                    if part == 0:
                        v_slot = values.acquire()
                    issue_pv(part, v_slot)
                    owed[part] = (_OVERWRITE if key_tile == last else _ADD) if is_seen else _NOTHING
                v_slot.release()
                key_tile -= 1

        tiles.for_each_tile(issue_tile)
        v_slot = values.acquire()
        for part in nv.unroll(range(parts)):
            issue_pv(part, v_slot)

    def run_softmax(part: nv.Scalar) -> None:
        # Head dim 64 has twice the exponentials for each product.
        polynomial = Polynomial(4 if head_dim_v == 64 else 2, 3 if statistics is None else 5)
        phase = nv.i32(0)
        # What a tile leaves for the next to finish. Rows before 0, as at first, are not written.
        normaliser, offset = nv.f32(0), (nv.u32(0), nv.u32(0), nv.i32(-1))
        end = None if out.ragged_axis is None else nv.i32(0)

        def take_scores() -> nv.Fragment:
            nonlocal phase
            s_full[part].wait(phase)
            phase ^= 1
            scores = s.load()
            s_empty.arrive()
            return scores if prescale == 1 else scores * prescale

        def wait_for_pv() -> None:
            """That of the step before."""
            p_empty[part].wait(phase)

        def rescale_output(rescale: nv.Scalar) -> None:
            wait_for_pv()
            column = nv.u32(0)
            while column < head_dim_v:
                columns = o[part, :, column : column + _RESCALE_COLUMNS]
                columns.store(columns.load() * rescale)
                column += _RESCALE_COLUMNS

        def store_p(softmax: LazySoftmax, scores: nv.Fragment) -> LazySoftmax:
            for n in nv.unroll(range(0, _TILE_KV, _P_COLUMNS)):
                softmax, weights = softmax.weighed(scores[:, n : n + _P_COLUMNS], polynomial)
                if n == 0:
                    wait_for_pv()
                p[part, :, n : n + _P_COLUMNS].store(weights, wait=n + _P_COLUMNS == _TILE_KV)
            # Or LLVM would add up after the epilogue, and keep the weights until then.
            nv.ptx("", softmax.row_sum)
            return softmax

        def finish_tile(meanwhile: Callable[[], None] = lambda: None) -> None:
            """`meanwhile` runs as soon as O has been read."""
            starts = range(0, head_dim_v, writer.columns)
            totals = (o[part, :, n : n + writer.columns].load() for n in starts)
            results = [out.dtype(total * normaliser) for total in totals]
            meanwhile()
            for n, result in zip(starts, results, strict=True):
                writer.write(result, (*offset, n), end)

        def attend(
            batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
        ) -> None:
            nonlocal normaliser, offset, end
            mask = masking.of(sequence.q_length, sequence.kv_length)
            first_query = q_tile * tile_q + part * _PART_Q
            first, key_tile = mask.tiles(first_query, _PART_Q, _TILE_KV)
            scores = mask.applied(take_scores(), first_query, key_tile * _TILE_KV, is_last=True)
            softmax = store_p(LazySoftmax.first(scores, scale, v.dtype), scores)
            if offset[2] >= 0:
                finish_tile(p_full[part].arrive)
            else:
                p_full[part].arrive()
            while key_tile > first:
                key_tile -= 1
                scores = take_scores()
                if not mask.cuts_only_last_tile(_PART_Q, _TILE_KV):
                    scores = mask.applied(scores, first_query, key_tile * _TILE_KV)
                softmax = store_p(softmax.fitted(scores, scale, v.dtype, rescale_output), scores)
                p_full[part].arrive()
            normaliser, end = softmax.normaliser(v.dtype), sequence.q_end
            offset = batch, head, sequence.q_start + first_query
            query = first_query + nv.i32(nv.thread_idx.x % WARPGROUP)
            if statistics is not None and query < mask.rows:
                at, bias = (batch, head, sequence.q_start + query), lazy_bias_for(v.dtype)
                statistics.write(at, softmax.row_max, softmax.row_sum, scale, bias)

        tiles.for_each_tile(attend)
        if offset[2] >= 0:
            p_empty[part].wait(phase ^ 1)
            finish_tile()
        writer.finish()

    if nv.warpgroup_idx == 0:
        if parts > 1:
            nv.set_registers(56)
        if has_window or masking.causal == "lower_right" or q.ragged_axis is not None:
            # Run-time bounds fill the uniform registers, and what the roles share would spill.
            nv.reread_indices()
        if nv.warp_idx == 0 and nv.elect_one():
            stream(keys, k)
        elif nv.warp_idx == 1 and nv.elect_one():
            issue_products()
        elif nv.warp_idx == 2 and nv.elect_one():
            # The first step has no P @ V. This lies outside the array, so TMA reads no memory.
            load(values, v, None, 0, 0, -_TILE_KV)
            stream(values, v)
        elif nv.warp_idx == 3 and nv.elect_one():
            tiles.for_each_tile(load_queries)
    else:
        if parts > 1:
            nv.set_registers(224)
        run_softmax(nv.i32(nv.warpgroup_idx - 1))
