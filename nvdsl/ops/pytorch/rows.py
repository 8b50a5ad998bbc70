"""The operators of `softmax` and `rms_norm`, and their gradients."""

from typing import Any

from torch import Tensor
from torch.types import Number

from nvdsl.jit.fast_path import planned
from nvdsl.ops.pytorch.library import Gradient, like, operator
from nvdsl.ops.rowwise import interface

_softmax, _softmax_backward = planned(interface.softmax), planned(interface.softmax_backward)
_rms_norm, _rms_norm_backward = planned(interface.rms_norm), planned(interface.rms_norm_backward)


def _save_softmax(context: Any, y: Tensor, x: Tensor) -> None:
    context.save_for_backward(y)


def _softmax_gradients(context: Any, grad: Tensor) -> tuple[Tensor]:
    return (softmax_backward(grad, *context.saved_tensors),)


@operator(like, Gradient(_save_softmax, _softmax_gradients))
def softmax(x: Tensor) -> Tensor:
    return _softmax(x)


@operator(like)
def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return _softmax_backward(grad, y)


def _save_rms_norm(context: Any, y: Tensor, x: Tensor, w: Tensor | None, eps: Number) -> None:
    context.save_for_backward(x, w)
    context.eps = eps


def _rms_norm_gradients(context: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
    needs_w = context.needs_input_grad[1]
    dx, dw = rms_norm_backward(grad, *context.saved_tensors, context.eps, needs_w)
    return dx, dw if needs_w else None


@operator(like, Gradient(_save_rms_norm, _rms_norm_gradients))
def rms_norm(x: Tensor, w: Tensor | None = None, eps: Number = 1e-6) -> Tensor:
    return _rms_norm(x, w, eps)


@operator(lambda grad, x, w, eps, needs_w: (like(x), like(w) if needs_w else x.new_empty(0)))
def rms_norm_backward(
    grad: Tensor, x: Tensor, w: Tensor | None, eps: Number, weight_gradient: bool
) -> tuple[Tensor, Tensor]:
    dx, dw = _rms_norm_backward(grad, x, w, eps, weight_gradient)
    return dx, x.new_empty(0) if dw is None else dw
