"""Attention's backward pass on the host: checks, workspaces and the three launches."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.ends import TileTable
from nvdsl.ops.common.tile_writer import WARP_M
from nvdsl.ops.common.types import Array, ArrayT, Shape
from nvdsl.ops.fmha.arguments import Arguments, flag
from nvdsl.ops.fmha.backward import sm80, sm90, sm100
from nvdsl.ops.fmha.backward.config import HEAD_DIMS, Config, Form, MainLoop, Scales
from nvdsl.ops.fmha.backward.postprocess import SUM_ELEMENTS, SUM_THREADS, convert_dq, sum_parts
from nvdsl.ops.fmha.backward.preprocess import preprocess
from nvdsl.ops.fmha.backward.schedule import QueryTiles, Schedule
from nvdsl.ops.fmha.backward.step import TERMS
from nvdsl.ops.fmha.mask import Causal

#: A GPU takes the first whose feature it has, and that has a configuration for the head dim.
MAIN_LOOPS: dict[Any, MainLoop] = {"tcgen05": sm100, "wgmma": sm90, "mma.sync": sm80}
_SHORT_KEYS = 1024
_F32, _MOST_F32 = np.dtype(nv.f32), float(np.finfo(np.float32).max)


def attention_backward(
    grad: ArrayT,
    grad_lse: Array | None,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    statistics: Array,
    causal: Causal = False,
    scale: float | None = None,
    window: int | None = None,
    ends: Array | None = None,
    kv_ends: Array | None = None,
    deterministic: bool = False,
) -> tuple[ArrayT, ...]:
    """The gradients of q, k and v, from those of the result and of the log-sum-exp.

    `out` and `statistics` are what `attention_with_statistics` gave for the same arguments.
    """
    arguments = Arguments.checked(q, k, v, causal, scale, window, ends, kv_ends)
    shape, dtype = arguments.result_shape, arguments.q.dtype
    saved = (
        _checked(grad, "grad", shape, dtype),
        None if grad_lse is None else _checked(grad_lse, "grad_lse", shape[:3], _F32),
        _checked(out, "out", shape, dtype),
        _checked(statistics, "statistics", (2, *shape[:3]), _F32),
    )
    deterministic = flag(deterministic, "deterministic")
    results = [nv.empty_like(grad, x.shape, dtype) for x in arguments[:3]]
    dq, dk, dv = map(nv.view, results)
    if 0 in arguments.q.shape or 0 in arguments.k.shape:
        for view in dq, dk, dv:
            _clear(view)
    else:
        _launch(grad, arguments, *saved, dq, dk, dv, deterministic)
    return tuple(nv.same_kind(each, grad) for each in results)


def _checked(array: Array, name: str, shape: Shape, dtype: np.dtype[Any]) -> Any:
    view = arrays.checked(array, name, (dtype,))
    if view.shape != shape:
        raise nv.ArgumentError(f"{name} has shape {view.shape}", f"Pass an array of {shape}.")
    return view


@functools.lru_cache(maxsize=64)
def main_loop_for(arch: nv.Architecture, head_dim: int, form: Form) -> tuple[MainLoop, Config]:
    for feature, main_loop in MAIN_LOOPS.items():
        if arch.has(feature) and (config := main_loop.config_for(arch, head_dim, form)):
            return main_loop, config
    raise nv.CompileError(f"attention needs mma.sync, which {arch} lacks", "Use sm_80 or later.")


def _launch(
    like: Array,
    arguments: Arguments,
    grad: nv.ArrayView,
    grad_lse: nv.ArrayView | None,
    out: nv.ArrayView,
    statistics: nv.ArrayView,
    dq: nv.ArrayView,
    dk: nv.ArrayView,
    dv: nv.ArrayView,
    deterministic: bool,
) -> None:
    q, k, v, masking, scale, ends, kv_ends = arguments
    if not v.shape[3]:
        # The log-sum-exp still has a gradient, as it would with values of zero.
        v, grad = (arrays.padded(like, (*x.shape[:3], 1), x.dtype) for x in (v, grad))
        _clear(v)
        _clear(out := grad)
    q, k, v, grad, out = (
        x if arrays.tma_can_load(x) else arrays.packed(like, x) for x in (q, k, v, grad, out)
    )
    head_dim = next(dim for dim in HEAD_DIMS if max(q.shape[3], v.shape[3]) <= dim)
    exponent, prescale = arguments.kernel_scales
    form = Form(prescale, deterministic, ends is not None)
    main_loop, config = main_loop_for(arrays.architecture_of(q), head_dim, form)
    tile_q, head_dim, sms = config.tile_q, config.head_dim, q.device_info.sm_count

    def workspace(dtype: nv.DType, *shape: int) -> nv.ArrayView:
        return nv.view(nv.empty_like(like, shape, dtype))

    q_table = kv_table = first_tiles = None
    per_head = nv.ceil_div(q.shape[2], tile_q)
    if ends is not None and kv_ends is not None:
        q_table = TileTable.of(like, ends, tile_q, kv_ends)
        kv_table = TileTable.of(like, kv_ends, config.tile_kv, ends)
        per_head, first_tiles = q_table.capacity, workspace(nv.u32, ends.groups + 1)
    queries = QueryTiles._make((*q.shape[1:3], per_head, q_table, first_tiles))
    slots = math.prod(q.shape[:2]) * per_head
    terms, turns = workspace(nv.f32, slots, TERMS, tile_q), workspace(nv.u32, slots + 1)
    dq_sums = workspace(nv.f32, slots, tile_q, head_dim)
    schedule = Schedule.of(q.shape, k.shape, masking, queries, kv_table, turns, config, sms)
    # The main loop writes to f32 parts, if it splits a sum or could not store the result's rows.
    targets = [dk, dv]
    if schedule.parts > 1 or not dv.shape[3] or not all(map(arrays.tma_can_store, targets)):
        shapes = ((schedule.parts * k.shape[0], *x.shape[1:]) for x in (k, v))
        targets = [arrays.padded(like, shape, _F32) for shape in shapes]

    scales = Scales._make((exponent, min(max(scale, -_MOST_F32), _MOST_F32)))
    for_slots = slots, tile_q // WARP_M * 32
    preprocess[for_slots](
        grad, grad_lse, out, statistics, terms, dq_sums, turns, queries, exponent, tile_q, head_dim
    )
    operands = main_loop.operands(config, q, k, v, grad, *targets, dq_sums, terms, form.packed)
    # The GPU deals long causal tiles out more evenly, and a block's start is little beside them.
    is_uneven = masking.causal and k.shape[2] > _SHORT_KEYS
    is_persistent = config.is_persistent and form.allows_persistence and not is_uneven
    resident = sms * config.blocks_per_sm if is_persistent else schedule.tiles
    kernel = main_loop.flash_attention_backward[min(schedule.tiles, resident), config.threads]
    kernel(*operands, schedule, scales, form, config)
    flat_sums = dq_sums.as_strided((slots, tile_q * head_dim), (tile_q * head_dim, 1))
    convert_dq[for_slots](dq, flat_sums, queries, scales.gradient, config)
    for result, target in zip((dk, dv), targets, strict=True):
        if target is not result:
            _sum_parts(result, target, schedule.parts)


def _sum_parts(result: nv.ArrayView, parts: nv.ArrayView, count: int) -> None:
    """Both are contiguous, and the parts' rows may be the wider."""
    if 0 in result.shape:
        return
    rows, width, pitch = math.prod(result.shape[:3]), result.shape[3], parts.shape[3]
    head_dim = next(dim for dim in HEAD_DIMS if width <= dim)
    sum_parts[nv.ceil_div(rows, SUM_ELEMENTS // head_dim), SUM_THREADS](
        result.as_strided((rows, width), (width, 1)),
        parts.as_strided((count, rows, pitch), (rows * pitch, pitch, 1)),
        head_dim,
    )


def _clear(result: nv.ArrayView) -> None:
    _sum_parts(result, result, 0)
