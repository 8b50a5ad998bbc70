"""Attention's backward pass with tcgen05, in the manner of FlashAttention-4.

A block keeps a tile of keys, and takes a tile of queries in each step. Scores are transposed, so
that P and dS are left operands in tensor memory. One thread issues the five products:

    S = K @ Q.T     dP = V @ dO.T     dV += P @ dO     dK += dS @ Q     dQ = dS.T @ K

Two warpgroups make P and dS, each for half of the queries, and a third writes the gradients. A
step's S goes ahead of the last step's dK and dQ, which thus hide its exponentials.

At head dim 128, S, dP, dK and dV fill tensor memory. So P lies over S, and dS and then dQ over dP.
Products run in the order of their issue, so none overwrites what an earlier one has yet to read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.config import Config, Form, Scales
from nvdsl.ops.fmha.backward.schedule import KeyTile, Schedule

#: Of queries and of keys.
_TILE = 128
_HALVES, _HALF = 2, 64
#: How many columns of dS are made at a time.
_DS_COLUMNS = 32
#: A row of a TMA store.
_STORE_BYTES = 128


def config_for(arch: nv.Architecture, head_dim: int, form: Form) -> Config | None:
    """Q has one stage more than the other inputs, since it lasts from S until dK."""
    if head_dim > 128:
        # dK and dV alone would fill tensor memory.
        return None
    threads = (2 + _HALVES) * WARPGROUP
    return Config(head_dim, _TILE, _TILE, 128 // head_dim, threads, is_persistent=True)


def operands(config: Config, *arguments: Any) -> tuple[nv.TensorMap, ...]:
    q, k, v, grad, dk, dv, dq_sums, terms, packed = arguments
    box, ragged_axis = (1, 1, _TILE, config.head_dim), 2 if packed else None
    return (
        *(nv.TensorMap(x, box, ragged_axis=ragged_axis) for x in (q, k, v, grad)),
        *(output_map(x, _STORE_BYTES // x.dtype.itemsize, _TILE, packed) for x in (dk, dv)),
        output_map(dq_sums, _STORE_BYTES // 4, _TILE),
        nv.TensorMap(terms, (1, step.TERMS, _TILE), swizzle=None),
    )


class _GradientWriter:
    """Each warp of a warpgroup stages and stores its own rows, through two buffers in turn."""

    def __init__(self) -> None:
        self._buffers = nv.shared((_TILE, _STORE_BYTES // 4), nv.f32, swizzle=128, stages=2)
        self._stage = 0

    @nv.func
    def write(
        self, out: nv.TensorMap, total: nv.Fragment, corner: tuple[Index, ...], **options: Any
    ) -> None:
        *outer, row = corner
        rows, columns = out.box[-2:]
        warp_row = nv.warp_idx % 4 * rows
        for n in nv.unroll(range(0, total.shape[1], columns)):
            memory, self._stage = self._buffers[self._stage], self._stage ^ 1
            buffer = nv.reinterpret(memory, (_TILE, columns), out.dtype, swizzle=128)
            nv.wait_stores(1, reads_only=True)
            nv.sync_warp()
            total[:, n : n + columns].store(buffer)
            nv.fence_async_proxy()
            nv.sync_warp()
            if nv.elect_one():
                place = *outer, row + warp_row, n
                out.store(buffer[warp_row : warp_row + rows], place, **options)


@nv.kernel
def flash_attention_backward(
    q: nv.TensorMap,
    k: nv.TensorMap,
    v: nv.TensorMap,
    grad: nv.TensorMap,
    dk: nv.TensorMap,
    dv: nv.TensorMap,
    dq_sums: nv.TensorMap,
    terms: nv.TensorMap,
    schedule: Schedule,
    scales: Scales,
    form: nv.Const[Form],
    config: nv.Const[Config],
) -> None:
    prefetch(q, k, v, grad, dk, dv, dq_sums, terms)
    head_dim, dtype = config.head_dim, q.dtype
    ds_tile = nv.shared((_TILE, _TILE), dtype, swizzle=128)
    writer = _GradientWriter()
    queries, grads, keys, values = (
        nv.pipeline(stages, nv.Tile((_TILE, head_dim), dtype, 128), consumer_warps=1)
        for stages in (1 + config.stages, *[config.stages] * 3)
    )
    terms_tile = nv.Tile((step.TERMS, _TILE), nv.f32)
    query_terms = nv.pipeline(config.stages, terms_tile, consumers=_HALVES)
    s, dp = nv.tensor_memory((_TILE, _TILE)), nv.tensor_memory((_TILE, _TILE))
    dq = dp[:, :head_dim]
    sums = nv.accumulator_pipeline(1, (_TILE, 2 * head_dim))
    # Each has a phase for each step.
    s_full, dp_full, dq_full = nv.mbarriers(3)
    p_full, ds_full = nv.mbarriers(2, _HALVES * WARPGROUP)
    dq_empty = nv.mbarrier(WARPGROUP)
    if form.deterministic:
        # Spare warps wait for dQ's turns and pass them on, since each takes a trip to L2.
        ticket, turns = nv.shared(1, nv.u32), nv.pipeline(2, producer_threads=1)
        additions = nv.pipeline(2, producer_threads=WARPGROUP, consumer_warps=1)
    follow_previous_kernel()

    if form.deterministic:
        if nv.thread_idx.x == 0:
            ticket[0] = schedule.take()
        nv.sync_threads()

    def for_each_tile(action: Callable[[KeyTile], None]) -> None:
        block = nv.u32(nv.block_idx.x)
        if not form.allows_persistence:
            action(schedule.key_tile(ticket[0] if form.deterministic else block, form, config))
            return
        # Forwards and backwards in turn, which evens out long and short causal tiles.
        turn, blocks = nv.u32(0), nv.u32(nv.grid_dim.x)
        while turn * blocks < schedule.tiles:
            index = turn * blocks + (blocks - 1 - block if turn % 2 else block)
            if index < schedule.tiles:
                action(schedule.key_tile(index, form, config))
            turn += 1

    def narrowed(wide: nv.TensorMemory, half: Index) -> nv.TensorMemory:
        """A half's P or dS lies over its own columns, so the halves never wait for each other."""
        return wide[:, half * _HALF : half * _HALF + _HALF].view(dtype)[:, :_HALF]

    def if_packed(end: nv.Scalar) -> nv.Scalar | None:
        return end if form.packed else None

    def load(ring: nv.Pipeline, source: nv.TensorMap, end: nv.Scalar, *corner: Index) -> None:
        with ring.produce() as (tile, full):
            source.load(tile, (*corner, 0), full, end=if_packed(end))

    def load_tile(tile: KeyTile) -> None:
        at, own_keys = tile.first_step(), (tile.kv_batch, tile.kv_head, tile.kv_row)
        for index in nv.unroll(range(tile.steps), 1):
            load(queries, q, tile.q_end, at.batch, at.head, at.q_row)
            with query_terms.produce() as (slot, full):
                terms.load(slot, (at.slot, 0, 0), full)
            load(grads, grad, tile.q_end, at.batch, at.head, at.q_row)
            if index == 0:
                # K's slot is the last to come free, so it waits in L2 meanwhile.
                k.prefetch((*own_keys, 0))
                load(values, v, tile.kv_end, *own_keys)
                load(keys, k, tile.kv_end, *own_keys)
            at = tile.after(at)

    def add_halves(
        total: nv.TensorMemory, left: nv.TensorMemory, right: nv.Slot, is_first: bool
    ) -> None:
        for half in nv.unroll(range(_HALVES)):
            rows = right.tiles[0][half * _HALF : half * _HALF + _HALF]
            total.add(narrowed(left, half) @ rows, overwrite=half == 0 and is_first)

    phase = nv.i32(0)

    def issue_tile(tile: KeyTile) -> None:
        nonlocal phase
        if tile.steps == 0:
            return
        k_slot, v_slot = keys.acquire(), values.acquire()
        dv_sum, dk_sum = sums.accumulators[0, :, :head_dim], sums.accumulators[0, :, head_dim:]

        def issue_s() -> nv.Slot:
            q_slot = queries.acquire()
            s[...] = k_slot.tiles[0] @ q_slot.tiles[0].T
            s_full.arrive_after_products()
            return q_slot

        q_slot = issue_s()
        for index in nv.unroll(range(tile.steps), 1):
            is_first, is_last = index == 0, index == tile.steps - 1
            grad_slot = grads.acquire()
            dq_empty.wait(phase ^ 1)
            dp[...] = v_slot.tiles[0] @ grad_slot.tiles[0].T
            dp_full.arrive_after_products()
            if is_last:
                v_slot.release()
            if is_first:
                sums.reserve()
            p_full.wait(phase)
            add_halves(dv_sum, s, grad_slot, is_first)
            grad_slot.release()
            next_q_slot = q_slot if is_last else issue_s()
            ds_full.wait(phase)
            add_halves(dk_sum, dp, q_slot, is_first)
            q_slot.release()
            dq[...] = ds_tile.T @ k_slot.tiles[0]
            dq_full.arrive_after_products()
            q_slot, phase = next_q_slot, phase ^ 1
        k_slot.release()
        sums.full[0].arrive_after_products()

    def differentiate_softmax(tile: KeyTile) -> None:
        nonlocal phase
        half, at = nv.warpgroup_idx - 2, tile.first_step()
        nv.assume(half < _HALVES)
        first = half * _HALF
        for _ in nv.unroll(range(tile.steps), 1):
            with query_terms.consume() as (own_terms,):
                s_full.wait(phase)
                scores = s[:, first : first + _HALF].load("16x256b")
                scores = step.adjusted(scores, own_terms, tile, at, (0, first), form)
                offsets, deltas = (
                    step.term(own_terms, which, scores, first)
                    for which in (step.OFFSET, step.DELTA)
                )
            p = step.probabilities(scores, offsets, scales)
            narrowed(s, half).store(p)
            p_full.arrive()
            dp_full.wait(phase)
            for n in nv.unroll(range(0, _HALF, _DS_COLUMNS)):
                part = dp[:, first + n : first + n + _DS_COLUMNS].load("16x256b")
                columns = slice(n, n + _DS_COLUMNS)
                ds = dtype(step.score_gradients(p[:, columns], part, deltas[:, columns]))
                narrowed(dp, half)[:, columns].store(ds, wait=n + _DS_COLUMNS == _HALF)
                ds.store(ds_tile, (0, first + n))
            nv.fence_async_proxy()
            ds_full.arrive()
            at, phase = tile.after(at), phase ^ 1

    def write_gradients(tile: KeyTile) -> None:
        nonlocal phase
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            dq_full.wait(phase)
            total = dq.load()
            dq_empty.arrive()
            if form.deterministic:
                turns.acquire().release()
                nv.fence_async_proxy("global")
            writer.write(dq_sums, total, (at.slot, 0), reduce="add")
            if form.deterministic:
                with additions.produce():
                    nv.wait_stores()
                    nv.fence_async_proxy("global")
            at, phase = tile.after(at), phase ^ 1

        corner, end = (tile.out_batch, tile.kv_head, tile.kv_row), if_packed(tile.kv_end)
        if tile.steps > 0:
            with sums.consume() as both:
                writer.write(dv, both[:, :head_dim].load(), corner, end=end)
                writer.write(dk, both[:, head_dim:].load() * scales.gradient, corner, end=end)
        else:
            for out in dv, dk:
                writer.write(out, nv.fragment((_TILE, head_dim), out.dtype), corner, end=end)

    def wait_for_turns(tile: KeyTile) -> None:
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            with turns.produce():
                tile.wait_turn(at)
            at = tile.after(at)

    def pass_turns(tile: KeyTile) -> None:
        at = tile.first_step()
        for _ in nv.unroll(range(tile.steps), 1):
            additions.acquire().release()
            if nv.elect_one():
                tile.pass_turn(at)
            at = tile.after(at)

    if nv.warpgroup_idx == 0:
        nv.set_registers(56)
        nv.reread_indices()
        if nv.warp_idx == 0 and nv.elect_one():
            for_each_tile(load_tile)
        elif nv.warp_idx == 1 and nv.elect_one():
            for_each_tile(issue_tile)
        elif form.deterministic and nv.warp_idx == 2 and nv.elect_one():
            for_each_tile(wait_for_turns)
        elif form.deterministic and nv.warp_idx == 3:
            for_each_tile(pass_turns)
    elif nv.warpgroup_idx == 1:
        nv.set_registers(168)
        nv.reread_indices()
        for_each_tile(write_gradients)
        nv.wait_stores(reads_only=True)
    else:
        nv.set_registers(144)
        for_each_tile(differentiate_softmax)
