"""The operators of `grouped_matmul`, and its gradients."""

from typing import Any

import torch
from torch import Tensor

from nvdsl.jit.fast_path import planned
from nvdsl.ops.grouped import interface
from nvdsl.ops.pytorch.library import Gradient, operator
from nvdsl.ops.pytorch.products import is_transposed

_grouped_matmul = planned(interface.grouped_matmul)
_weight_gradient = planned(interface.weight_gradient)


def _save(context: Any, result: Tensor, a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> None:
    needs_a, needs_b = context.needs_input_grad[:2]
    context.save_for_backward(a if needs_b else None, b if needs_a else None, ends)
    context.dtype, context.transposed = a.dtype, is_transposed(b)


def _gradients(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b, ends), grad = context.saved_tensors, grad.to(context.dtype)
    da = None if b is None else grouped_matmul(grad, b.mT, ends)
    if a is None:
        return da, None
    if context.transposed:
        return da, grouped_matmul_backward(grad, a, ends).mT
    return da, grouped_matmul_backward(a, grad, ends)


@operator(
    lambda a, b, ends, dtype: a.new_empty((*a.shape[:-1], *b.shape[-1:]), dtype=dtype),
    Gradient(_save, _gradients),
)
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _grouped_matmul(a, b, ends, dtype=dtype)


@operator(lambda a, grad, ends: a.new_empty((ends.numel(), *a.shape[-1:], *grad.shape[-1:])))
def grouped_matmul_backward(a: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
    """The gradient of `b`."""
    return _weight_gradient(a, grad, ends)
