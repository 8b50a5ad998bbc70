"""`grouped_matmul` and its weights' gradient on the host: checks, and layouts that TMA takes."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FLOAT16S
from nvdsl.ops.common.ends import MAX_ROWS, Ends, TileTable
from nvdsl.ops.common.types import Array, ArrayT
from nvdsl.ops.gemm.interface import RESULT_TYPES
from nvdsl.ops.gemm.operands import aligned
from nvdsl.ops.gemm.problem import Gemm, traits_of
from nvdsl.ops.grouped import dispatch


def grouped_matmul(
    a: ArrayT,
    b: Array,
    ends: Array,
    *,
    out: ArrayT | None = None,
    dtype: nv.DTypeLike | None = None,
) -> ArrayT:
    """A grouped GEMM, for a mixture of experts: each group of rows times its own matrix.

    Args:
        a: (rows, K), in f16 or bf16.
        b: (groups, K, N), of the same type.
        ends: Each group's last row plus one, as int32 or int64. Only the device reads it. A group
            may be empty, and rows past the last end give zeros.
        out: An array for the result.
        dtype: f16, bf16 or f32. By default it is that of `out`, or else of `a`. Sums are f32.

    Returns:
        (rows, N), in `out` or in a new array of the library of `a`.

    Limits:
        Up to 2²⁰ groups. Ends that decrease, are negative or pass the last row are an
        `nv.KernelError`.

    GPUs:
        sm_80 and later.
    """
    left, right = _factors(a, b, "b")
    if len(left.shape) != 2 or len(right.shape) != 3 or left.shape[1] != right.shape[1]:
        raise nv.ArgumentError(
            f"a has shape {left.shape} and b has shape {right.shape}",
            "Pass a as (rows, K), and b as (groups, K, N).",
        )
    (rows, k), (groups, _, n) = left.shape, right.shape
    bounds = Ends.checked(ends, "ends", rows)
    if bounds.groups != groups:
        raise nv.ArgumentError(
            f"ends has {bounds.groups} elements, and b has {groups} groups",
            "Give ends one for each group: its last row plus one.",
        )
    element = left.dtype if dtype is None and out is None else dtype
    element = None if element is None else arrays.element_type(element)
    result, view = arrays.result_array(a, out, (rows, n), element)
    arrays.checked(view, "dtype" if out is None else "out", RESULT_TYPES)

    if 0 in view.shape:
        TileTable.of(a, bounds, None)
    else:
        # The table is written first, so `ends` may lie anywhere.
        overlaps = view.overlaps(left) or view.overlaps(right)
        target = arrays.scratch(a, view.shape, view.dtype) if overlaps else view
        if not groups or not k:
            left, right = (arrays.scratch(a, s, left.dtype) for s in ((rows, 0), (1, 0, n)))
        right, b_k_major = aligned(a, arrays.transposed(right))
        traits = traits_of(True, b_k_major, False)
        gemm = Gemm(a, _in_rows(a, left), right, _as_batch(target), None, traits)
        dispatch.run(gemm, bounds, "m")
        if overlaps:
            arrays.copy(view, target)
    return nv.same_kind(result, a) if out is None else out


def weight_gradient(a: ArrayT, grad: Array, ends: Array) -> ArrayT:
    """For each group of rows, `a[rows].T @ grad[rows]`: (groups, K, N).

    With `a` and `grad` exchanged it gives the transpose, for weights that are kept that way.
    """
    left, right = _factors(a, grad, "grad")
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[0] != right.shape[0]:
        raise nv.ArgumentError(
            f"a has shape {left.shape} and grad has shape {right.shape}",
            "Pass a as (rows, K), and grad as (rows, N).",
        )
    bounds = Ends.checked(ends, "ends", left.shape[0])
    shape = bounds.groups, left.shape[1], right.shape[1]
    result, view = arrays.result_array(a, None, shape, left.dtype)
    if 0 in shape:
        TileTable.of(a, bounds, None)
    else:
        traits = traits_of(False, False, False)
        dispatch.run(
            Gemm(a, _in_rows(a, left), _in_rows(a, right), view, None, traits), bounds, "k"
        )
    gradient: ArrayT = nv.same_kind(result, a)
    return gradient


def _factors(a: Array, other: Array, name: str) -> tuple[nv.ArrayView, nv.ArrayView]:
    left, right = arrays.checked(a, "a", FLOAT16S), arrays.checked(other, name, FLOAT16S)
    if left.dtype != right.dtype:
        raise nv.ArgumentError(
            f"a is {left.dtype} and {name} is {right.dtype}", "Give both one type."
        )
    if max((*left.shape, *right.shape), default=0) > MAX_ROWS:
        raise nv.ArgumentError(
            f"a has shape {left.shape} and {name} has shape {right.shape}",
            f"Multiply it in parts, with no side above {MAX_ROWS:,}.",
        )
    return left, right


def _as_batch(matrix: nv.ArrayView) -> nv.ArrayView:
    return matrix.as_strided((1, *matrix.shape), (0, *matrix.strides))


def _in_rows(like: Array, matrix: nv.ArrayView) -> nv.ArrayView:
    """A group starts at any row, and TMA starts on 16 bytes, so it cannot take columns."""
    if 0 in matrix.shape:
        return _as_batch(arrays.scratch(like, matrix.shape, matrix.dtype))
    return _as_batch(matrix if arrays.tma_can_load(matrix) else arrays.packed(like, matrix))
