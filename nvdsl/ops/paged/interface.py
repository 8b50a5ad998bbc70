"""`paged_attention` on the host: checks, layouts and the launches."""

from __future__ import annotations

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FLOAT16S, VECTOR_BYTES
from nvdsl.ops.common.types import Array, ArrayT, Shape
from nvdsl.ops.fmha.arguments import checked_scale, checked_window, factors_of
from nvdsl.ops.paged import combine, main_loop
from nvdsl.ops.paged.schedule import Schedule

_INDICES = np.dtype(nv.i32), np.dtype(nv.i64)
#: Kernels count keys, pages and heads in 32 bits, and a tile may overhang the edge.
_MOST = 2**31 - 2**20


def paged_attention(
    q: ArrayT,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    lengths: Array,
    scale: float | None = None,
    *,
    window: int | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """A step of decoding: each sequence's one query attends to its keys in a paged KV cache.

    Args:
        q: (batch, heads, width), in f16 or bf16.
        k_cache, v_cache: (pages, page size, KV heads, width), of the same type. They already hold
            the new token's key and value.
        block_table: (batch, pages of a sequence), as int32 or int64: each sequence's pages.
        lengths: (batch,), as int32 or int64: how many keys each has. A length of 0 gives zeros.
        scale: A finite number. By default it is 1 / sqrt(width).
        window: An int from 1. The query sees only the last so many keys.
        out: An array for the result.

    Returns:
        (batch, heads, width of `v_cache`), in `out` or in a new array of the library of `q`.

    Limits:
        Widths go from 1 to 256. A page in use that is out of range, or a length that is negative or
        past its row of the table, is an `nv.KernelError`. A cache is read slowly unless its rows
        are contiguous and start on 16 bytes.

    GPUs:
        sm_80 and later.
    """
    names = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    query, keys, values = (arrays.checked(x, name, FLOAT16S) for name, x in names.items())
    table = arrays.checked(block_table, "block_table", _INDICES)
    counts = arrays.checked(lengths, "lengths", _INDICES)
    inputs = query, keys, values, table, counts
    if not query.dtype == keys.dtype == values.dtype:
        raise nv.ArgumentError(
            f"q, k_cache and v_cache are {query.dtype}, {keys.dtype} and {values.dtype}",
            "Give them one type.",
        )
    shape = result_shape(*(x.shape for x in inputs))
    scale, window = checked_scale(scale, query.shape[2]), checked_window(window)
    result, view = arrays.result_array(q, out, shape, query.dtype)
    if 0 not in shape:
        target = arrays.scratch(q, shape, view.dtype) if any(map(view.overlaps, inputs)) else view
        _launch(q, *inputs, target, scale, min(window or _MOST, _MOST), query.device_info.sm_count)
        if target is not view:
            arrays.copy(view, target)
    return nv.same_kind(result, q) if out is None else out


def result_shape(q: Shape, k: Shape, v: Shape, table: Shape, lengths: Shape) -> Shape:
    def refuse(remedy: str) -> nv.ArgumentError:
        return nv.ArgumentError(f"q, k_cache and v_cache have shapes {q}, {k} and {v}", remedy)

    if len(q) != 3 or not len(k) == len(v) == 4:
        raise refuse(
            "Give q as (batch, heads, width), and a cache as (pages, page size, KV heads, width)."
        )
    if k[:3] != v[:3] or q[2] != k[3]:
        raise refuse("Give k_cache the pages, page size and heads of v_cache, and the width of q.")
    if q[1] != k[2] and (k[2] == 0 or q[1] % k[2]):
        raise refuse("Make the heads of q a multiple of those of the caches.")
    if q[2] == 0 or max(q[2], v[3]) > max(main_loop.WIDTHS):
        raise refuse(f"Use a width from 1 to {max(main_loop.WIDTHS)}.")
    if k[1] == 0 or max(*q[:2], *k[:2]) > _MOST:
        raise refuse(f"Use a page size from 1, and no axis past {_MOST:,}.")
    if len(table) != 2 or table[0] != q[0]:
        raise nv.ArgumentError(
            f"block_table has shape {table}, and q has {q}",
            "Give it as (batch, pages of a sequence).",
        )
    if lengths != q[:1]:
        raise nv.ArgumentError(
            f"lengths has shape {lengths}, and q has {q}", "Give one length for each sequence."
        )
    return *q[:2], v[3]


def _launch(
    like: Array,
    q: nv.ArrayView,
    k: nv.ArrayView,
    v: nv.ArrayView,
    table: nv.ArrayView,
    lengths: nv.ArrayView,
    out: nv.ArrayView,
    scale: float,
    window: int,
    sms: int,
) -> None:
    _, page_size, kv_heads, _ = k.shape
    group = q.shape[1] // kv_heads
    config = main_loop.config_for(arrays.architecture_of(q), max(k.shape[3], v.shape[3]), group)
    heads, groups = min(group, config.heads), kv_heads * nv.ceil_div(group, config.heads)
    capacity = min(table.shape[1] * page_size, _MOST)
    # A partial result then has at most a quarter of the bytes that were read for it.
    least_share = nv.ceil_div(4 * heads, config.tile_kv)
    most_tiles = q.shape[0] * groups * max(nv.ceil_div(min(capacity, window), config.tile_kv), 1)
    blocks = min(sms * config.blocks_per_sm, nv.ceil_div(most_tiles, least_share))
    position = nv.u32 if most_tiles <= _MOST else nv.u64
    fields = lengths, capacity, window, groups, least_share, config.tile_kv, position
    schedule = Schedule._make(fields)
    partials = combine.workspace(like, blocks, heads, config.width)

    scale, prescale = factors_of(scale)
    q, k, v, out = map(
        arrays.with_aligned_strides, (_grouped(q, group), k, v, _grouped(out, group))
    )
    is_aligned = _has_aligned_rows(k) and _has_aligned_rows(v)
    main_loop.kernel_for(config.blocks_per_sm)[blocks, config.threads](
        q, k, v, table, out, partials, schedule, scale, prescale, is_aligned, config
    )
    merge = combine.combine[blocks, combine.block_for(heads, config.width)]
    merge(out, partials, schedule, scale, config.heads)


def _grouped(x: nv.ArrayView, group: int) -> nv.ArrayView:
    """As (batch, KV heads, heads of a group, width)."""
    (batch, heads, width), strides = x.shape, x.strides
    shape = batch, heads // group, group, width
    return x.as_strided(shape, (strides[0], group * strides[1], *strides[1:]))


def _has_aligned_rows(x: nv.ArrayView) -> bool:
    starts = x.address, *(stride * x.dtype.itemsize for stride in x.strides[:-1])
    return x.strides[-1] == 1 and all(start % VECTOR_BYTES == 0 for start in starts)
