"""The operators of `attention`, and its gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from nvdsl.jit.fast_path import planned
from nvdsl.ops.fmha import interface as forward
from nvdsl.ops.fmha.backward import interface as backward
from nvdsl.ops.fmha.mask import Causal
from nvdsl.ops.pytorch.library import Gradient, like, operator

_attention = planned(forward.attention_with_statistics)
_attention_backward = planned(backward.attention_backward)


def _causal(causal: bool, lower_right: bool) -> Causal:
    return "lower_right" if causal and lower_right else causal


def _results_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = q.shape[:-1]
    statistics = (q.new_empty(shape, dtype=torch.float32) for shape in (rows, (2, *rows)))
    return q.new_empty((*rows, *v.shape[-1:])), *statistics


def _save(context: Any, results: Any, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> None:
    out, _, statistics = results
    causal, scale, window, ends, kv_ends, *flags = options
    context.save_for_backward(q, k, v, out, statistics, ends, kv_ends)
    context.options, context.flags = (causal, scale, window), flags
    context.mark_non_differentiable(statistics)
    context.set_materialize_grads(False)


def _gradients(context: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> Any:
    q, k, v, out, statistics, *ends = context.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    options = *context.options, *ends, *context.flags
    return attention_backward(grad, grad_lse, q, k, v, out, statistics, *options)


@operator(_results_like, Gradient(_save, _gradients))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: Number | None = None,
    window: int | None = None,
    ends: Tensor | None = None,
    kv_ends: Tensor | None = None,
    lower_right: bool = False,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the log-sum-exp, and the statistics for the backward pass."""
    return _attention(q, k, v, _causal(causal, lower_right), scale, window, ends, kv_ends)


@operator(lambda grad, grad_lse, q, k, v, *_: (like(q), like(k), like(v)))
def attention_backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor,
    causal: bool = False,
    scale: Number | None = None,
    window: int | None = None,
    ends: Tensor | None = None,
    kv_ends: Tensor | None = None,
    lower_right: bool = False,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    options = _causal(causal, lower_right), scale, window, ends, kv_ends, deterministic
    return _attention_backward(grad, grad_lse, q, k, v, out, statistics, *options)
