"""Attention with tcgen05, for the Blackwells with tensor memory, in the manner of FlashAttention-4.

A block has two halves of 128 queries, each with a warpgroup whose threads own a row apiece. One
thread issues every product: for each half in turn, S = Q @ K.T, and O += P @ V of the step before.
So one half's softmax runs under the other's products.

S, P and O lie in tensor memory. A warpgroup takes S into its registers at once, so the halves share
one S, which leaves columns for a P that does not lie over it. Thus a half's next S need not wait
for its softmax.

The steps run on from one tile of queries into the next, whose first step has the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, TileWriter, output_map
from nvdsl.ops.fmha.config import Config, Problem
from nvdsl.ops.fmha.lazy_softmax import LazySoftmax
from nvdsl.ops.fmha.mask import Masking, Sequence, kv_head_of
from nvdsl.ops.fmha.statistics import Statistics
from nvdsl.ops.fmha.tile_scheduler import TileScheduler

_HALVES, _HALF_Q, _TILE_KV = 2, 128, 128
#: How many columns of P are made at a time, and of O are written out or rescaled.
_P_COLUMNS, _STORE_COLUMNS, _RESCALE_COLUMNS = 64, 64, 32
#: What a half's P @ V does with O.
_NOTHING, _OVERWRITE, _ADD = range(3)


def config_for(arch: nv.Architecture, problem: Problem) -> Config | None:
    head_dim = 64 if problem.head_dim == 64 else 128
    if problem.head_dim > 128 or problem.causal == "lower_right" or any(problem[3:]):
        return None
    return Config(
        head_dim, head_dim, _HALVES * _HALF_Q, _TILE_KV, 256 // head_dim, (1 + _HALVES) * WARPGROUP
    )


def operands(problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[nv.TensorMap, ...]:
    *inputs, out = views
    maps = (nv.TensorMap(x, (1, 1, _TILE_KV, config.head_dim)) for x in inputs)
    return *maps, output_map(out, _STORE_COLUMNS, _HALF_Q)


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
    head_dim, tile_q = config.head_dim, config.tile_q
    slot_tile = nv.Tile((_TILE_KV, head_dim), k.dtype, k.swizzle)
    *queries, keys, values = (
        nv.pipeline(stages, slot_tile, consumer_warps=1)
        for stages in (1, 1, config.stages, config.stages)
    )
    s = nv.tensor_memory((_HALF_Q, _TILE_KV))
    p = nv.tensor_memory((_HALF_Q, _TILE_KV), v.dtype, stages=_HALVES)
    o = nv.tensor_memory((_HALF_Q, head_dim), stages=_HALVES)
    s_full, s_empty = nv.mbarriers(_HALVES), nv.mbarrier(WARPGROUP)
    # From `p_full` until `p_empty`, a half's P and O are the tensor cores'.
    p_full, p_empty = nv.mbarriers(_HALVES, WARPGROUP), nv.mbarriers(_HALVES)
    writer, mask = TileWriter(out, _HALVES), masking.of(nv.i32(q.shape[2]), nv.i32(k.shape[2]))
    follow_previous_kernel()

    def load(ring: nv.Pipeline, source: nv.TensorMap, *corner: nv.Scalar | int) -> None:
        with ring.produce() as (tile, full):
            source.load(tile, (*corner, 0), full, cache="evict_first" if source is q else None)

    def load_tile(batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence) -> None:
        """Q's slots are the last to come free, so it waits in L2 meanwhile."""
        rows = [q_tile * tile_q + half * _HALF_Q for half in range(_HALVES)]
        for row in rows:
            q.prefetch((batch, head, row, 0))
        kv_head = kv_head_of(q, k, batch, head)
        key = mask.tiles(q_tile * tile_q, tile_q, _TILE_KV)[1] * _TILE_KV
        load(keys, k, *kv_head, key)
        for ring, row in zip(queries, rows, strict=True):
            load(ring, q, batch, head, row)
        load(values, v, *kv_head, key)
        while key > 0:
            key -= _TILE_KV
            load(keys, k, *kv_head, key)
            load(values, v, *kv_head, key)

    def issue_products() -> None:
        s_phase = nv.i32(1)
        p_phases, owed = nv.local(_HALVES, nv.i32), nv.local(_HALVES, nv.i32)

        def issue_qk(half: int, q_slot: nv.Slot, k_slot: nv.Slot, is_last: nv.Scalar) -> None:
            nonlocal s_phase
            s_empty.wait(s_phase)
            s_phase ^= 1
            s[...] = q_slot.tiles[0] @ k_slot.tiles[0].T
            s_full[half].arrive_after_products()
            if is_last:
                q_slot.release()

        def issue_pv(half: int, v_slot: nv.Slot) -> None:
            if owed[half] != _NOTHING:
                p_full[half].wait(p_phases[half])
                p_phases[half] ^= 1
                o[half].add(p[half] @ v_slot.tiles[0], overwrite=owed[half] == _OVERWRITE)
                p_empty[half].arrive_after_products()

        def issue_tile(
            batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
        ) -> None:
            # Under a causal mask, the first half starts a step later.
            firsts = [mask.tiles(q_tile * tile_q, end, _TILE_KV)[1] for end in (_HALF_Q, tile_q)]
            q_slots, key_tile = [ring.acquire() for ring in queries], firsts[1]
            while key_tile >= 0:
                k_slot = keys.acquire()
                if key_tile <= firsts[0]:
                    issue_qk(0, q_slots[0], k_slot, key_tile == 0)
                v_slot = values.acquire()
                issue_pv(0, v_slot)
                issue_qk(1, q_slots[1], k_slot, key_tile == 0)
                k_slot.release()
                issue_pv(1, v_slot)
                v_slot.release()
                for half, first in enumerate(firsts):
                    owed[half] = max(_NOTHING, min(first - key_tile + _OVERWRITE, _ADD))
                key_tile -= 1

        tiles.for_each_tile(issue_tile)
        v_slot = values.acquire()
        for half in nv.unroll(range(_HALVES)):
            issue_pv(half, v_slot)

    def run_softmax(half: nv.Scalar) -> None:
        # Head dim 64 has twice the exponentials for each product.
        phase, by_polynomial = nv.i32(0), 256 // head_dim
        # What a tile leaves for the next to finish. Rows before 0, as at first, are not written.
        normaliser, offset = nv.f32(0), (nv.u32(0), nv.u32(0), nv.i32(-1))

        def take_scores() -> nv.Fragment:
            nonlocal phase
            s_full[half].wait(phase)
            phase ^= 1
            scores = s.load()
            s_empty.arrive()
            return scores if prescale == 1 else scores * prescale

        def wait_for_pv() -> None:
            """That of the step before."""
            p_empty[half].wait(phase)

        def rescale_output(rescale: nv.Scalar) -> None:
            wait_for_pv()
            column = nv.u32(0)
            while column < head_dim:
                part = o[half, :, column : column + _RESCALE_COLUMNS]
                part.store(part.load() * rescale)
                column += _RESCALE_COLUMNS

        def store_p(softmax: LazySoftmax, scores: nv.Fragment) -> LazySoftmax:
            for n in nv.unroll(range(0, _TILE_KV, _P_COLUMNS)):
                softmax, weights = softmax.weighed(scores[:, n : n + _P_COLUMNS], by_polynomial)
                if n == 0:
                    wait_for_pv()
                p[half, :, n : n + _P_COLUMNS].store(weights, wait=n + _P_COLUMNS == _TILE_KV)
            # Or LLVM would add up after the epilogue, and keep the weights until then.
            nv.ptx("", softmax.row_sum)
            return softmax

        def finish_tile(meanwhile: Callable[[], None] = lambda: None) -> None:
            """`meanwhile` runs as soon as O has been read."""
            starts = range(0, head_dim, _STORE_COLUMNS)
            totals = (o[half, :, n : n + _STORE_COLUMNS].load() for n in starts)
            results = [out.dtype(total * normaliser) for total in totals]
            meanwhile()
            for n, result in zip(starts, results, strict=True):
                writer.write(result, (*offset, n))

        def attend(
            batch: nv.Scalar, head: nv.Scalar, q_tile: nv.Scalar, sequence: Sequence
        ) -> None:
            nonlocal normaliser, offset
            first_query = q_tile * tile_q + half * _HALF_Q
            key_tile = mask.tiles(first_query, _HALF_Q, _TILE_KV)[1]
            scores = mask.applied(take_scores(), first_query, key_tile * _TILE_KV, is_last=True)
            softmax = store_p(LazySoftmax.first(scores, scale, v.dtype), scores)
            if offset[2] >= 0:
                finish_tile(p_full[half].arrive)
            else:
                p_full[half].arrive()
            while key_tile > 0:
                scores = take_scores()
                softmax = store_p(softmax.fitted(scores, scale, v.dtype, rescale_output), scores)
                p_full[half].arrive()
                key_tile -= 1
            normaliser, offset = softmax.normaliser(), (batch, head, first_query)

        tiles.for_each_tile(attend)
        p_empty[half].wait(phase ^ 1)
        finish_tile()
        writer.finish()

    if nv.warpgroup_idx == 0:
        nv.set_registers(56)
        if nv.warp_idx == 0 and nv.elect_one():
            # The first step has no P @ V. This lies outside the array, so TMA reads no memory.
            load(values, v, 0, 0, -_TILE_KV)
            tiles.for_each_tile(load_tile)
        elif nv.warp_idx == 1 and nv.elect_one():
            issue_products()
    else:
        nv.set_registers(224)
        run_softmax(nv.i32(nv.warpgroup_idx - 1))
