"""What every op does with its arrays on the host: checks, layouts, and copies where none fits."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array, Shape

#: The widest access, and the alignment that TMA needs.
VECTOR_BYTES = 16
FLOAT16S = (np.dtype(nv.f16), np.dtype(nv.bf16))
FLOATS = (*FLOAT16S, np.dtype(nv.f32), np.dtype(nv.f64))
FP8 = (np.dtype(nv.f8e4m3), np.dtype(nv.f8e5m2))
FP6 = (np.dtype(nv.f6e2m3), np.dtype(nv.f6e3m2))
PACKED_FP4 = np.dtype(nv.f4e2m1x2)
FP4 = (np.dtype(nv.f4e2m1), PACKED_FP4)

_COPY_TILE = 64
_COPY_ROWS = 4


def type_name(dtype: np.dtype[Any]) -> str:
    """NumPy would print packed fp4 as the record that it is."""
    return dtype.names[0] if dtype.names else str(dtype)


def checked(array: Array, name: str, dtypes: tuple[np.dtype[Any], ...]) -> nv.ArrayView:
    view = nv.view(array, name)
    if view.dtype not in dtypes:
        raise nv.ArgumentError(
            f"{name} has elements of {type_name(view.dtype)}",
            f"Convert it to one of: {', '.join(map(type_name, dtypes))}.",
        )
    return view


def number(value: object, name: str) -> float:
    # torch.compile passes a NumPy scalar on as an array of no axes.
    value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(value, int | float | np.integer | np.floating):
        raise nv.ArgumentError(f"{name} is a {type(value).__name__}", "Pass a number.")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise nv.ArgumentError(f"{name} is too large for a float", "Pass a smaller number.")
    return float(value)


@functools.lru_cache(maxsize=64)
def element_type(dtype: nv.DTypeLike) -> np.dtype[Any]:
    """NumPy's name for a type of nvdsl's or of a framework's."""
    return nv.view(nv.empty_like(np.empty(0), 0, dtype)).dtype


def result_array(
    like: Array, out: Array | None, shape: Shape, dtype: np.dtype[Any] | None
) -> tuple[Any, nv.ArrayView]:
    """The array that an op fills, and its view."""
    if out is None:
        out = nv.empty_like(like, shape, dtype)
        return out, nv.view(out)
    view = nv.view(out, "out")
    dtype = view.dtype if dtype is None else dtype
    if view.shape != shape or view.dtype != dtype:
        raise nv.ArgumentError(
            f"out is {view.shape} of {view.dtype}, and the result is {shape} of {dtype}",
            "Pass an array like the result, or omit out=.",
        )
    if not view.writable or (0 not in shape and _may_self_overlap(shape, view.strides)):
        raise nv.ArgumentError(
            "out is read-only, or some of its elements may share memory", "Pass a plain array."
        )
    return out, view


@functools.lru_cache(maxsize=1024)
def _may_self_overlap(shape: Shape, strides: Shape) -> bool:
    extent = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= extent:
            return True
        extent += stride * (size - 1)
    return False


@functools.lru_cache(maxsize=1024)
def _merged_stride(shape: Shape, strides: Shape) -> int | None:
    """The one stride that steps through all these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    expected = step = axes[-1][1] if axes else 0
    for size, stride in reversed(axes):
        if stride != expected:
            return None
        expected *= size
    return step


def flattened(view: nv.ArrayView, keep: int) -> nv.ArrayView | None:
    """The view with all but its last `keep` axes made one; None if no stride does that."""
    shape, strides = view.shape, view.strides
    if len(shape) == keep + 1:
        return view
    if (step := _merged_stride(shape[:-keep], strides[:-keep])) is None:
        return None
    return view.as_strided((math.prod(shape[:-keep]), *shape[-keep:]), (step, *strides[-keep:]))


def transposed(view: nv.ArrayView) -> nv.ArrayView:
    """The view with its last two axes exchanged."""
    shape, strides = ((*s[:-2], s[-1], s[-2]) for s in (view.shape, view.strides))
    return view.as_strided(shape, strides)


def broadcast(view: nv.ArrayView, shape: Shape, name: str) -> nv.ArrayView:
    if view.shape == shape:
        return view
    extra = len(shape) - len(view.shape)
    if extra < 0 or any(s not in (1, t) for s, t in zip(view.shape, shape[extra:], strict=True)):
        raise nv.ArgumentError(
            f"{name} has shape {view.shape}, which does not broadcast to {shape}",
            "Make each dimension equal to that, or 1.",
        )
    strides = (t if s != 1 else 0 for s, t in zip(view.shape, view.strides, strict=True))
    return view.as_strided(shape, (*[0] * extra, *strides))


def shared_batch(view: nv.ArrayView) -> nv.ArrayView:
    """With only one batch, if all are the same."""
    return view if view.strides[0] else view.as_strided((1, *view.shape[1:]), view.strides)


def tma_can_load(view: nv.ArrayView) -> bool:
    return view.address % VECTOR_BYTES == 0 and _has_aligned_rows(
        view.shape, view.strides, view.dtype.itemsize
    )


def tma_can_store(view: nv.ArrayView) -> bool:
    """TMA stores whole 16-byte units, so a row must also end on 16 bytes."""
    return tma_can_load(view) and view.shape[-1] * view.dtype.itemsize % VECTOR_BYTES == 0


@functools.lru_cache(maxsize=1024)
def _has_aligned_rows(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return (shape[-1] == 1 or strides[-1] == 1) and all(
        size == 1 or (stride > 0 and stride * itemsize % VECTOR_BYTES == 0)
        for size, stride in zip(shape[:-1], strides, strict=False)
    )


def with_aligned_strides(view: nv.ArrayView) -> nv.ArrayView:
    """An axis of one element may have any stride, and an odd one would rule out cp.async."""
    axes = zip(view.shape, view.strides, (*[0] * (len(view.shape) - 1), 1), strict=True)
    return view.as_strided(view.shape, tuple(own if n > 1 else plain for n, own, plain in axes))


def padded(like: Array, shape: Shape, dtype: np.dtype[Any]) -> nv.ArrayView:
    """A new array whose rows are lengthened to a multiple of 16 bytes."""
    padding = -shape[-1] % (VECTOR_BYTES // dtype.itemsize)
    return nv.view(nv.empty_like(like, (*shape[:-1], shape[-1] + padding), dtype))


def scratch(like: Array, shape: Shape, dtype: np.dtype[Any]) -> nv.ArrayView:
    """A new array whose rows start on 16 bytes."""
    whole = padded(like, shape, dtype)
    return whole.as_strided(shape, whole.strides)


def packed(like: Array, view: nv.ArrayView) -> nv.ArrayView:
    """A copy that TMA can load, and whose leading axes can be flattened."""
    result = scratch(like, view.shape, view.dtype)
    copy(result, view)
    return result


def copy(destination: nv.ArrayView, source: nv.ArrayView) -> None:
    """Copies between two layouts of one shape, which do not overlap."""
    shape = (1, 1, *source.shape)[-max(2, len(source.shape)) :]
    destination, source = (broadcast(view, shape, "a copy") for view in (destination, source))
    tiles = math.prod(nv.ceil_div(size, _COPY_TILE) for size in shape[-2:]) * math.prod(shape[:-2])
    column_major = abs(source.strides[-2]) == 1 != abs(source.strides[-1])
    copy_tiles[tiles, (_COPY_TILE, _COPY_ROWS)](destination, source, column_major)


@nv.kernel
def copy_tiles(destination: nv.Tensor, source: nv.Tensor, column_major: nv.Const[bool]) -> None:
    """A tile passes through shared memory, so that both the loads and the stores coalesce."""
    rows, columns = source.shape[-2:]
    rest, tile_column = divmod(nv.block_idx.x, nv.ceil_div(columns, _COPY_TILE))
    rest, tile_row = divmod(rest, nv.ceil_div(rows, _COPY_TILE))
    for size in source.shape[:-2]:
        rest, index = divmod(rest, size)
        destination, source = destination[index], source[index]
    first_row, first_column = tile_row * _COPY_TILE, tile_column * _COPY_TILE

    tile = nv.shared((_COPY_TILE, _COPY_TILE + 1), source.dtype)
    lines = [nv.thread_idx.y + step for step in range(0, _COPY_TILE, _COPY_ROWS)]
    follow_previous_kernel()
    for line in lines:
        i, j = (nv.thread_idx.x, line) if column_major else (line, nv.thread_idx.x)
        # Clamped rather than skipped, so that all of a thread's loads are in flight together.
        tile[i, j] = source[min(first_row + i, rows - 1), min(first_column + j, columns - 1)]
    nv.sync_threads()
    for line in lines:
        row, column = first_row + line, first_column + nv.thread_idx.x
        if row < rows and column < columns:
            destination[row, column] = tile[line, nv.thread_idx.x]


def architecture_of(x: nv.ArrayView) -> nv.Architecture:
    """What a kernel that takes `x` is compiled for."""
    return nv.Architecture.of(x.device_info.compute_capability)
