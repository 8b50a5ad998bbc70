"""Softmax and RMS norm, as operations on a row."""

from __future__ import annotations

import math

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.arrays import FLOATS, checked, number, result_array
from nvdsl.ops.common.types import Array, ArrayT
from nvdsl.ops.rowwise.kernels import Row
from nvdsl.ops.rowwise.launch import for_each_row


@nv.func
def softmax_row(row: Row) -> None:
    exp = nv.exp if row.dtype is nv.f64 else nv.fast_exp
    # A part that is all -inf has to sum to 0, and -inf minus -inf would be NaN.
    block_max = max(row.max(), float(np.finfo(row.dtype).min))
    block_sum = row.sum(lambda x: exp(x - block_max))
    maxima, sums = row.all_gather(block_max, block_sum)
    row_max = maxima.max()
    row_sum = (sums * exp(maxima - row_max)).sum() if len(maxima) > 1 else block_sum
    inverse = 1 / row_sum if row.dtype is nv.f64 else nv.fast_reciprocal(row_sum)
    row.write(lambda x: exp(x - row_max) * inverse)


@nv.func
def rms_norm_row(row: Row, eps: float, weight: nv.Tensor | None) -> None:
    (squares,) = row.all_gather(row.sum(lambda x: x * x))
    scale = nv.rsqrt(squares.sum() / row.dtype(row.width) + eps)
    if weight is None:
        row.write(lambda x: x * scale)
    else:
        row.write(lambda x, w: x * scale * w, weight)


def _rows(x: Array) -> nv.ArrayView:
    view = checked(x, "x", FLOATS)
    if not view.shape:
        raise nv.ArgumentError("x has no axes", "Pass an array of one or more rows.")
    return view


def softmax(x: ArrayT, *, out: ArrayT | None = None) -> ArrayT:
    """`exp(x) / exp(x).sum()` along the last axis, computed in at least f32."""
    source = _rows(x)
    result, target = result_array(x, out, source.shape, source.dtype)
    for_each_row(x, source, target, -math.inf, softmax_row)
    return nv.same_kind(result, x) if out is None else out


def rms_norm(
    x: ArrayT, w: Array | None = None, eps: float = 1e-6, *, out: ArrayT | None = None
) -> ArrayT:
    """`x / sqrt((x * x).mean() + eps) * w` along the last axis, computed in at least f32."""
    source, weight = _rows(x), None if w is None else checked(w, "w", FLOATS)
    if weight is not None and weight.shape != source.shape[-1:]:
        raise nv.ArgumentError(
            f"w has shape {weight.shape}, and the rows of x have {source.shape[-1]} elements",
            "Give one weight for each column.",
        )
    result, target = result_array(x, out, source.shape, source.dtype)
    for_each_row(x, source, target, 0.0, rms_norm_row, number(eps, "eps"), weight)
    return nv.same_kind(result, x) if out is None else out
