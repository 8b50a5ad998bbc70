"""`matmul` on the host: NumPy's shapes, brought to the layouts that the kernels take."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.arrays import FLOAT16S, FP4, FP6, FP8, PACKED_FP4
from nvdsl.ops.common.types import Array, ArrayT, Number, Shape
from nvdsl.ops.gemm import dispatch, microscaling
from nvdsl.ops.gemm.block_scales import FP8_128, BlockScales
from nvdsl.ops.gemm.block_scales import checked as checked_scales
from nvdsl.ops.gemm.epilogue import Broadcast, Epilogue
from nvdsl.ops.gemm.operands import aligned
from nvdsl.ops.gemm.problem import Gemm, traits_of

_NARROW = (*FP8, *FP6, *FP4)
RESULT_TYPES = (*FLOAT16S, np.dtype(nv.f32))
#: The kernels count rows and columns in 32 bits, and a tile may overhang the edge.
_MAX_SIDE = 2**31 - 2**20


def matmul(
    a: ArrayT,
    b: Array,
    *,
    out: ArrayT | None = None,
    dtype: nv.DTypeLike | None = None,
    scale_a: Array | Number | None = None,
    scale_b: Array | Number | None = None,
    block_scales: tuple[Array, Array] | None = None,
    epilogue: Callable[..., object] | None = None,
    operands: Sequence[Array | Number] = (),
    fast_accumulation: bool = False,
    tune: bool = False,
) -> ArrayT:
    """`a @ b` on the tensor cores, summed in f32: a GEMM like `cublasLtMatmul`.

    NumPy's rules for batches and vectors hold. Each sum is multiplied by `scale_a` and `scale_b`,
    passed through `epilogue`, and stored as `dtype`.

    Args:
        a, b: Arrays of any library and strides, both f16, both bf16, or each an fp8. With
            `block_scales` they may also be fp6 or fp4; packed fp4 has its pairs along K.
        out: An array for the result.
        dtype: f16, bf16 or f32. By default it is that of `out`, or else of the inputs, and bf16 for
            narrower ones.
        scale_a, scale_b: Each a number, or an array that broadcasts to the result.
        block_scales: An array for `a` and one for `b`, shaped as those are, with one scale for each
            block of K. Their type says how long a block is: 128 for f32, 32 for f8e8m0, and 16 for
            f8e4m3.
        epilogue: A function that is fused in. It gets a scaled sum and an element of each operand.
        operands: Numbers, or arrays that broadcast to the result.
        fast_accumulation: Leaves the sums of fp8 to the tensor cores, which keep fewer bits.
        tune: Times the most promising tiles at the first call of each shape, and keeps the fastest.
            With no GPU it ranks them by `nv.estimate`.

    Returns:
        `out`, or a new array of the library of `a`.

    Limits:
        No side may pass 2³¹ - 2²⁰. An operand is copied first if its rows do not start on 16 bytes,
        or if it is fp8 and not K-major.

    GPUs:
        sm_80 and later. fp8 needs sm_89 or later, and scales of f8e8m0 or f8e4m3 need sm_100 or
        later.
    """
    left, right = (arrays.checked(x, name, FLOAT16S + _NARROW) for x, name in ((a, "a"), (b, "b")))
    is_narrow = left.dtype in _NARROW and right.dtype in _NARROW
    if left.dtype != right.dtype and not is_narrow:
        raise _type_error(left, right, "Give both one type, or both an fp8 type.")
    packed = left.dtype == PACKED_FP4, right.dtype == PACKED_FP4
    shape, matrix_shape, k = _shapes(left.shape, right.shape, *packed)
    blocks = None
    if block_scales is not None:
        blocks = checked_scales(block_scales, left, right, matrix_shape, k)
    elif is_narrow:
        _require_fp8(left, right)
    element = None if dtype is None else arrays.element_type(dtype)
    if element is None and out is None:
        element = np.dtype(nv.bf16) if is_narrow else left.dtype
    result, view = arrays.result_array(a, out, shape, element)
    arrays.checked(view, "dtype" if out is None else "out", RESULT_TYPES)

    scales = {"scale_a": scale_a, "scale_b": scale_b}
    scales = {name: scale for name, scale in scales.items() if scale is not None}
    extras = _extras(scales, epilogue, operands, shape)
    if 0 not in shape:
        batch = matrix_shape[:-2]
        vectors = len(left.shape) == 1, len(right.shape) == 1
        left = arrays.broadcast(left, (*batch, matrix_shape[-2], k >> packed[0]), "a")
        right = right if vectors[1] else arrays.transposed(right)
        right = arrays.broadcast(right, (*batch, matrix_shape[-1], k >> packed[1]), "b")
        view, *extras = (_with_matrix_axes(x, matrix_shape, *vectors) for x in (view, *extras))
        make_epilogue = functools.partial(_epilogue, len(scales), epilogue)
        promotes = is_narrow and (blocks is not None or not fast_accumulation)
        run = functools.partial(_dispatch, a, make_epilogue, promotes, tune)
        if not k:
            # There is nothing to scale, and every GPU can sum no terms of bf16.
            left, right = (arrays.scratch(a, x.shape, FLOAT16S[1]) for x in (left, right))
            blocks, run = None, functools.partial(_dispatch, a, make_epilogue, False, tune)
        _multiply(a, left, right, view, blocks, extras, run)
    return nv.same_kind(result, a) if out is None else out


def _type_error(a: nv.ArrayView, b: nv.ArrayView, remedy: str) -> nv.ArgumentError:
    names = (arrays.type_name(x.dtype) for x in (a, b))
    return nv.ArgumentError("a is {} and b is {}".format(*names), remedy)


def _require_fp8(a: nv.ArrayView, b: nv.ArrayView) -> None:
    if a.dtype not in FP8 or b.dtype not in FP8:
        raise _type_error(a, b, "fp6 and fp4 need block_scales=(scales_of_a, scales_of_b).")
    arch = arrays.architecture_of(a)
    if not arch.has("fp8"):
        raise nv.ArgumentError(
            f"a is {a.dtype}, and the tensor cores of {arch} have no fp8",
            "Convert both operands to bf16, which holds every fp8 number, or use sm_89 or later.",
        )


@functools.lru_cache(maxsize=1024)
def _shapes(a: Shape, b: Shape, a_is_packed: bool, b_is_packed: bool) -> tuple[Shape, Shape, int]:
    """The result's shape, the same with the axes that vectors lack, and K."""
    cause = f"a has shape {a} and b has shape {b}"
    if not a or not b or a[-1] << a_is_packed != b[-2:][0] << b_is_packed:
        pairs = " Packed fp4 has two of them in each byte." * (a_is_packed or b_is_packed)
        raise nv.ArgumentError(cause, f"Give a as many columns as b has rows.{pairs}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise nv.ArgumentError(cause, "Make each batch dimension equal in both, or 1.") from None
    rows, columns = a[-2:-1], b[1:][-1:]
    if max(*rows, *columns, k := a[-1] << a_is_packed, 0) > _MAX_SIDE:
        raise nv.ArgumentError(cause, f"Multiply it in parts, with no side above {_MAX_SIDE:,}.")
    return (*batch, *rows, *columns), (*batch, *(rows or [1]), *(columns or [1])), k


def _extras(scales: dict[str, Any], epilogue: Any, operands: Any, shape: Shape) -> list[Any]:
    """The scales and then the operands, as numbers or as views of the result's shape."""
    if not isinstance(operands, tuple | list) or (
        (epilogue or operands) and not callable(epilogue)
    ):
        raise nv.ArgumentError(
            "epilogue must be a function, and operands a tuple of its further arguments",
            "Write epilogue=f, operands=(bias,) for f(x, bias).",
        )
    named = scales | {f"operands[{i}]": operand for i, operand in enumerate(operands)}
    return [
        x if isinstance(x, int | float | np.generic) else arrays.broadcast(nv.view(x, n), shape, n)
        for n, x in named.items()
    ]


def _with_matrix_axes(x: Any, matrix_shape: Shape, lacks_rows: bool, lacks_columns: bool) -> Any:
    if not isinstance(x, nv.ArrayView) or x.shape == matrix_shape:
        return x
    strides = x.strides + (0,) * lacks_columns
    return x.as_strided(matrix_shape, (*strides[:-1], *(0,) * lacks_rows, strides[-1]))


def _epilogue(scales: int, function: Any, extras: list[Any]) -> Epilogue | None:
    if not extras and not function:
        return None
    given = tuple(
        Broadcast(x, *(s > 1 and t != 0 for s, t in zip(x.shape[1:], x.strides[1:], strict=True)))
        if isinstance(x, nv.ArrayView)
        else x
        for x in extras
    )
    return Epilogue(given[:scales], function, given[scales:])


def _batched(like: Array, x: Any) -> Any:
    """With exactly one batch dimension."""
    if not isinstance(x, nv.ArrayView):
        return x
    return arrays.flattened(x, 2) or arrays.flattened(arrays.packed(like, x), 2)


def _as_one_matrix(x: Any) -> Any:
    """Batches as further rows."""
    rows = isinstance(x, nv.ArrayView) and arrays.flattened(x, 1)
    return rows.as_strided((1, *rows.shape), (0, *rows.strides)) if rows else x


def _multiply(
    like: Array,
    a: nv.ArrayView,
    b: nv.ArrayView,
    out: nv.ArrayView,
    blocks: BlockScales | None,
    extras: list[Any],
    run: Callable[..., None],
) -> None:
    """`a` is (..., M, K), `b` is (..., N, K), and all have the same batch dimensions."""
    of_a, of_b = (blocks.a, blocks.b) if blocks else (None, None)
    inputs = [x for x in (a, b, of_a, of_b, *extras) if isinstance(x, nv.ArrayView)]
    target = arrays.flattened(out, 2)
    if target is None or any(map(out.overlaps, inputs)):
        target = arrays.scratch(like, out.shape, out.dtype)
        _multiply(like, a, b, target, blocks, extras, run)
        arrays.copy(out, target)
        return
    a, b, of_a, of_b, *extras = (_batched(like, x) for x in (a, b, of_a, of_b, *extras))
    batches, rows, _ = target.shape
    can_stack = rows < batches * rows <= _MAX_SIDE and not (blocks and blocks.interleaved[0])
    if can_stack and not any(x.strides[0] for x in (b, of_b) if x):
        # One matrix for all batches, as in a linear layer: a tile may then span several.
        with_rows = a, target, of_a, *extras
        if all(arrays.flattened(x, 1) for x in with_rows if isinstance(x, nv.ArrayView)):
            a, target, of_a, *extras = map(_as_one_matrix, with_rows)
    run(a, b, target, blocks and dataclasses.replace(blocks, a=of_a, b=of_b), extras)


def _dispatch(
    like: Array,
    make_epilogue: Callable[[list[Any]], Epilogue | None],
    promotes: bool,
    tune: bool,
    a: nv.ArrayView,
    b: nv.ArrayView,
    out: nv.ArrayView,
    blocks: BlockScales | None,
    extras: list[Any],
) -> None:
    (a, a_k_major), (b, b_k_major) = aligned(like, a), aligned(like, b)
    if blocks and blocks.scaling.format is not FP8_128:
        a, b, blocks = microscaling.prepared(like, a, b, blocks)
    traits = traits_of(a_k_major, b_k_major, promotes)
    dispatch.run(Gemm(like, a, b, out, make_epilogue(extras), traits, blocks), tune)
