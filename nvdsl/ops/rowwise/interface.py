"""Softmax and RMS norm, as operations on a row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.arrays import FLOATS, checked, number, result_array
from nvdsl.ops.rowwise.kernels import Row, for_each_row


@nv.func
def softmax_row(row: Row) -> None:
    exp = nv.exp if row.dtype is nv.f64 else nv.fast_exp
    # A part that is all -inf has to sum to 0, and -inf less -inf would be NaN.
    own_top = max(row.max(), float(np.finfo(row.dtype).min))
    own_total = row.sum(lambda x: exp(x - own_top))
    tops, totals = row.from_all_blocks(own_top, own_total)
    top = tops.max()
    total = (totals * exp(tops - top)).sum() if len(tops) > 1 else own_total
    inverse = 1 / total if row.dtype is nv.f64 else nv.fast_reciprocal(total)
    row.write(lambda x: exp(x - top) * inverse)


@nv.func
def rms_norm_row(row: Row, eps: float, weight: nv.Tensor | None) -> None:
    (squares,) = row.from_all_blocks(row.sum(lambda x: x * x))
    scale = nv.rsqrt(squares.sum() / row.dtype(row.width) + eps)
    if weight is None:
        row.write(lambda x: x * scale)
    else:
        row.write(lambda x, w: x * scale * w, weight)


def _rows(x: Any) -> nv.ArrayView:
    view = checked(x, "x", FLOATS)
    if not view.shape:
        raise nv.ArgumentError("x has no axes", "Pass an array of one or more rows.")
    return view


def softmax(x: Any, *, out: Any = None) -> Any:
    """`exp(x) / exp(x).sum()` along the last axis, computed in at least f32."""
    source = _rows(x)
    result, target = result_array(x, out, source.shape, source.dtype)
    for_each_row(x, source, target, -math.inf, softmax_row)
    return nv.same_kind(result, x) if out is None else out


def rms_norm(x: Any, w: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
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
