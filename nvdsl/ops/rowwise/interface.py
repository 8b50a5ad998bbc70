"""Softmax, RMS norm and their backward passes, as operations on a row."""

from __future__ import annotations

import math

import numpy as np

import nvdsl as nv
from nvdsl.ops.common.arrays import FLOATS, checked, number, result_array
from nvdsl.ops.common.types import Array, ArrayT
from nvdsl.ops.rowwise.launch import for_each_row
from nvdsl.ops.rowwise.row import Row


@nv.func
def softmax_row(row: Row) -> None:
    exp = nv.exp if row.dtype is nv.f64 else nv.fast_exp
    # A part that is all -inf has to sum to 0, and -inf minus -inf would be NaN.
    block_max = max(row.max(), float(np.finfo(row.dtype).min))
    block_sum = row.sum(lambda x: exp(x - block_max))
    maxima, sums = row.all_gather(block_max, block_sum)
    row_max = maxima.max()
    row_sum = (sums * exp(maxima - row_max)).sum() if len(maxima) > 1 else block_sum
    # NVDSL_SIM_TRAP would stop at a spare row's 1 / 0.
    row_sum = nv.where(row.exists, row_sum, 1)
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


@nv.func
def softmax_backward_row(row: Row) -> None:
    (parts,) = row.all_gather(row.sum(lambda grad, y: grad * y))
    mean = parts.sum()
    row.write(lambda grad, y: (grad - mean) * y)


@nv.func
def rms_norm_backward_row(row: Row, eps: float, weight: nv.Tensor | None) -> None:
    """The scale is computed again, which costs no memory traffic."""
    weights = () if weight is None else (weight,)
    squares, products = row.all_gather(
        row.sum(lambda _, x: x * x), row.sum(lambda grad, x, w=1: grad * w * x, *weights)
    )
    scale = nv.rsqrt(squares.sum() / row.dtype(row.width) + eps)
    # The cube of the scale is never formed, since it would leave f32's range.
    mean = products.sum() / row.dtype(row.width) * scale
    row.write(lambda grad, x, w=1: (grad * w - x * scale * mean) * scale, *weights)
    row.add_to_columns(lambda grad, x: grad * (x * scale))


def _rows(x: Array) -> nv.ArrayView:
    view = checked(x, "x", FLOATS)
    if not view.shape:
        raise nv.ArgumentError("x has no axes", "Pass an array of one or more rows.")
    return view


def _weight(w: Array | None, x: nv.ArrayView) -> nv.ArrayView | None:
    weight = None if w is None else checked(w, "w", FLOATS)
    if weight is not None and weight.shape != x.shape[-1:]:
        raise nv.ArgumentError(
            f"w has shape {weight.shape}, and the rows of x have {x.shape[-1]} elements",
            "Give one weight for each column.",
        )
    return weight


def _gradient(grad: Array, x: nv.ArrayView) -> nv.ArrayView:
    view = checked(grad, "grad", (x.dtype,))
    if view.shape != x.shape:
        raise nv.ArgumentError(f"grad has shape {view.shape}", f"Give it the result's, {x.shape}.")
    return view


def softmax(x: ArrayT, *, out: ArrayT | None = None) -> ArrayT:
    """`exp(x) / exp(x).sum()` along the last axis, computed in at least f32.

    Args:
        x: An array of f16, bf16, f32 or f64, with one axis or more.
        out: An array for the result, of the same shape and type.

    Returns:
        `out`, or a new array of the library of `x`.
    """
    source = _rows(x)
    result, target = result_array(x, out, source.shape, source.dtype)
    for_each_row(x, [source], target, -math.inf, softmax_row)
    return nv.same_kind(result, x) if out is None else out


def rms_norm(
    x: ArrayT, w: Array | None = None, eps: float = 1e-6, *, out: ArrayT | None = None
) -> ArrayT:
    """`x / sqrt((x * x).mean() + eps) * w` along the last axis, computed in at least f32.

    Args:
        x: An array of f16, bf16, f32 or f64, with one axis or more.
        w: A weight for each column, of any of those types, or None for ones.
        eps: A number.
        out: An array for the result, of the shape and type of `x`.

    Returns:
        `out`, or a new array of the library of `x`.
    """
    weight = _weight(w, source := _rows(x))
    result, target = result_array(x, out, source.shape, source.dtype)
    for_each_row(x, [source], target, 0.0, rms_norm_row, number(eps, "eps"), weight)
    return nv.same_kind(result, x) if out is None else out


def softmax_backward(grad: ArrayT, y: Array) -> ArrayT:
    """The gradient of `x`, given that of `y = softmax(x)`."""
    inputs = _gradient(grad, source := _rows(y)), source
    result, target = result_array(grad, None, source.shape, source.dtype)
    for_each_row(grad, inputs, target, 0.0, softmax_backward_row)
    return nv.same_kind(result, grad)


def rms_norm_backward(
    grad: ArrayT, x: Array, w: Array | None, eps: float, weight_gradient: bool
) -> tuple[ArrayT, ArrayT | None]:
    """The gradient of `x`, and if asked for that of `w`, given that of `rms_norm(x, w, eps)`."""
    inputs = _gradient(grad, source := _rows(x)), source
    dx, target = result_array(grad, None, source.shape, source.dtype)
    weight, dw, sums = _weight(w, source), None, None
    if weight is not None and weight_gradient:
        dw, sums = result_array(grad, None, weight.shape, weight.dtype)
    arguments = number(eps, "eps"), weight
    for_each_row(grad, inputs, target, 0.0, rms_norm_backward_row, *arguments, column_sums=sums)
    return nv.same_kind(dx, grad), None if dw is None else nv.same_kind(dw, grad)
