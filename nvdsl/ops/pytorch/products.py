"""The operators of `matmul`, and their gradients."""

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

import nvdsl as nv
from nvdsl.jit.dynamo import constant_result
from nvdsl.jit.fast_path import planned
from nvdsl.ops.gemm import interface as gemm
from nvdsl.ops.pytorch.library import Gradient, operator

_matmul = planned(gemm.matmul)
#: A schema takes no function, so a graph has a name for it that no other process gives out.
_epilogues: dict[str, Callable[..., object]] = {}
_PROCESS = uuid.uuid4().hex


def is_transposed(x: Tensor) -> bool:
    """The gradient of such an operand is laid out as it is, or autograd would copy it."""
    return x.dim() > 1 and bool(x.stride(-2) == 1 and x.stride(-1) != 1)


def _viewed(x: Tensor, shape: Sequence[int]) -> Tensor:
    """With axes of 1 added or dropped. A view takes microseconds, so most calls make none."""
    return x if x.dim() == len(shape) else x.view(shape)


def _product_like(a: Tensor, b: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    sizes = itertools.zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
    batch = [of_b if of_a == 1 else of_a for of_a, of_b in sizes][::-1]
    dtype = dtype or (torch.bfloat16 if a.dtype.itemsize == 1 else a.dtype)
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=dtype)


def _save_matmul(
    context: Any,
    result: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype | None,
    scale_a: Number | None,
    scale_b: Number | None,
    tune: bool,
) -> None:
    needs_a, needs_b = context.needs_input_grad[:2]
    context.save_for_backward(a if needs_b else None, b if needs_a else None)
    context.shapes, context.transposed = (a.shape, b.shape), (is_transposed(a), is_transposed(b))
    context.dtype, context.tune = a.dtype, tune
    scales = [scale for scale in (scale_a, scale_b) if scale is not None]
    context.scale = math.prod(scales) if scales else None


def _matmul_gradients(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if context.dtype.itemsize == 1:
        raise NotImplementedError("nvdsl::matmul of fp8 has no backward pass")
    (a, b), (of_a, of_b), scale = context.saved_tensors, context.shapes, context.scale
    if grad.dtype != context.dtype:
        # Scaled first, since the scale may be what brings it into f16's range.
        grad, scale = (grad if scale is None else grad.float() * scale).to(context.dtype), None
    if len(of_b) < 2:
        grad, of_b = grad.unsqueeze(-1), (of_b.numel(), 1)
    if len(of_a) < 2:
        grad, of_a = grad.unsqueeze(-2), (1, of_a.numel())

    def gradient(operand: int, left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
        if context.transposed[operand]:
            flipped = *shape[:-2], shape[-1], shape[-2]
            return matmul_backward(right.mT, left.mT, flipped, scale, context.tune).mT
        result = matmul_backward(left, right, shape, scale, context.tune)
        return _viewed(result, context.shapes[operand])

    return (
        None if b is None else gradient(0, grad, _viewed(b, of_b).mT, of_a),
        None if a is None else gradient(1, _viewed(a, of_a).mT, grad, of_b),
    )


@operator(_product_like, Gradient(_save_matmul, _matmul_gradients))
def matmul(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype | None = None,
    scale_a: Number | None = None,
    scale_b: Number | None = None,
    tune: bool = False,
) -> Tensor:
    return _matmul(a, b, dtype=dtype, scale_a=scale_a, scale_b=scale_b, tune=tune)


@operator(lambda left, right, shape, *_: left.new_empty(shape))
def matmul_backward(
    left: Tensor, right: Tensor, shape: Sequence[int], scale: Number | None, tune: bool
) -> Tensor:
    """`(scale * left @ right).sum_to_size(shape)`, as one product whose K takes in those sums."""
    axes = max(left.dim(), right.dim()) - 2
    sizes, wanted = (((1,) * axes + tuple(each))[-axes - 2 : -2] for each in (left.shape, shape))
    # Along these the operand was broadcast, so both factors have the whole size.
    if summed := [at for at in range(axes) if wanted[at] == 1 != sizes[at]]:
        last = list(range(first := axes - len(summed), axes))
        left, right = (
            _viewed(x, ((1,) * axes + x.shape)[-axes - 2 :])
            .movedim(summed, last)
            .flatten(first, -2)
            for x in (left.mT, right)
        )
        left = left.mT
    result = _matmul(left, right, scale_a=scale, tune=tune)
    return result if result.shape == tuple(shape) else result.view(shape)


@operator(_product_like)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype | None,
    block_scales: Sequence[Tensor],
    epilogue: str | None,
    arrays: Sequence[Tensor | None],
    numbers: Sequence[Number],
    fast_accumulation: bool,
    tune: bool,
) -> Tensor:
    """The forms with no gradient. Both scales, then the operands, are in `arrays` or `numbers`."""
    if epilogue and epilogue not in _epilogues:
        raise nv.ArgumentError(
            "epilogue is a function of the process that made this graph", "Make the graph again."
        )
    extras = [number if x is None else x for x, number in zip(arrays, numbers, strict=True)]
    scale_a, scale_b = (x if isinstance(x, Tensor) or x != 1 else None for x in extras[:2])
    return _matmul(
        a,
        b,
        dtype=dtype,
        scale_a=scale_a,
        scale_b=scale_b,
        block_scales=tuple(block_scales) or None,
        epilogue=_epilogues[epilogue] if epilogue else None,
        operands=extras[2:],
        fast_accumulation=fast_accumulation,
        tune=tune,
    )


@constant_result
def name_of_epilogue(function: Callable[..., object]) -> str:
    _epilogues[name := f"{_PROCESS}-{id(function)}"] = function
    return name
