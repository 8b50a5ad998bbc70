"""From a call of an op to its operator. Dynamo traces this file, so it keeps to simple Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nvdsl.ops.pytorch import fmha, grouped, paged, products, rows
from nvdsl.ops.pytorch.arguments import (
    NoOperator,
    element,
    flag,
    function,
    integer,
    into,
    number,
    operand,
    optional,
    require_inference,
    scale_or_one,
    sequence,
    tensor,
)
from nvdsl.ops.pytorch.autocast import like_the_caches, lowered, widened
from nvdsl.runtime.torch_tensors import without_gradient


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    block_scales: Any = None,
    epilogue: Any = None,
    operands: Any = (),
    fast_accumulation: Any = False,
    tune: Any = False,
) -> Any:
    a, b, dtype, tune = tensor(a, "a"), tensor(b, "b"), element(dtype, out), flag(tune, "tune")
    if sequence(operands, "operands") or epilogue is not None:
        form = "an epilogue"
    elif block_scales is not None:
        form = "block_scales"
    elif a.dtype.itemsize == 1:
        form = "fp8 operands"
    elif isinstance(scale_a, torch.Tensor) or isinstance(scale_b, torch.Tensor):
        form = "an array of scales"
    else:
        scale_a = optional(number, scale_a, "scale_a")
        scale_b = optional(number, scale_b, "scale_b")
        return into(out, products.matmul(a, b, dtype, scale_a, scale_b, tune))

    extras = [scale_or_one(scale_a, "scale_a"), scale_or_one(scale_b, "scale_b")]
    extras += [operand(each) for each in operands]
    arrays = [each if isinstance(each, torch.Tensor) else None for each in extras]
    blocks = optional(sequence, block_scales, "block_scales")
    require_inference(form, [a, b, *arrays, *(blocks or ())])
    result = products.fused_matmul(
        a,
        b,
        dtype,
        [] if blocks is None else [tensor(x, "block_scales") for x in blocks or [None]],
        None if epilogue is None else products.name_of_epilogue(function(epilogue, "epilogue")),
        arrays,
        [0 if isinstance(each, torch.Tensor) else each for each in extras],
        flag(fast_accumulation, "fast_accumulation"),
        tune,
    )
    return into(out, result)


def grouped_matmul(a: Any, b: Any, ends: Any, *, out: Any = None, dtype: Any = None) -> Any:
    tensors = tensor(a, "a"), tensor(b, "b"), tensor(ends, "ends")
    return into(out, grouped.grouped_matmul(*tensors, element(dtype, out)))


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: Any = False,
    scale: Any = None,
    *,
    window: Any = None,
    ends: Any = None,
    kv_ends: Any = None,
    deterministic: Any = False,
    return_lse: Any = False,
    out: Any = None,
) -> Any:
    lower_right = isinstance(causal, str) and causal == "lower_right"
    return_lse = flag(return_lse, "return_lse")
    result, lse, _ = fmha.attention(
        tensor(q, "q"),
        tensor(k, "k"),
        tensor(v, "v"),
        lower_right or flag(causal, "causal"),
        optional(number, scale, "scale"),
        optional(integer, window, "window"),
        optional(tensor, ends, "ends"),
        optional(tensor, kv_ends, "kv_ends"),
        lower_right,
        flag(deterministic, "deterministic"),
    )
    return (into(out, result), lse) if return_lse else into(out, result)


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    lengths: Any,
    scale: Any = None,
    *,
    window: Any = None,
    out: Any = None,
) -> Any:
    result = paged.paged_attention(
        tensor(q, "q"),
        tensor(k_cache, "k_cache"),
        tensor(v_cache, "v_cache"),
        tensor(block_table, "block_table"),
        tensor(lengths, "lengths"),
        optional(number, scale, "scale"),
        optional(integer, window, "window"),
    )
    return into(out, result)


def softmax(x: Any, *, out: Any = None) -> Any:
    return into(out, rows.softmax(tensor(x, "x")))


def rms_norm(x: Any, w: Any = None, eps: Any = 1e-6, *, out: Any = None) -> Any:
    return into(out, rows.rms_norm(tensor(x, "x"), optional(tensor, w, "w"), number(eps, "eps")))


class _Op(NamedTuple):
    #: Has the op's signature, and calls its operator.
    adapter: Callable[..., Any]
    autocast: Callable[..., list[Any]]
    #: The first parameters, which autocast casts.
    inputs: tuple[str, ...]


_OPS = {
    "matmul": _Op(matmul, lowered, ("a", "b")),
    "grouped_matmul": _Op(grouped_matmul, lowered, ("a", "b")),
    "attention": _Op(attention, lowered, ("q", "k", "v")),
    "paged_attention": _Op(paged_attention, like_the_caches, ("q", "k_cache", "v_cache")),
    "softmax": _Op(softmax, widened, ("x",)),
    "rms_norm": _Op(rms_norm, widened, ("x", "w")),
}


def call(name: str, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls an op's operator. A form that has none goes to the `plain` op, with no gradient."""
    __tracebackhide__ = True
    adapter, autocast, inputs = _OPS[name]
    has_out = kwargs.get("out") is not None
    if not has_out and torch._C._is_any_autocast_enabled():
        given = args[: len(inputs)]
        cast = autocast(*given, *[kwargs.get(key) for key in inputs[len(args) :]])
        args = *cast[: len(given)], *args[len(given) :]
        kwargs = {key: cast[inputs.index(key)] if key in inputs else kwargs[key] for key in kwargs}
    try:
        if has_out:
            require_inference("out=", [*args, *kwargs.values()])
        return adapter(*args, **kwargs)
    except NoOperator as error:
        form = f"nvdsl.ops.{name} with {error.args[0]}"
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=f"{form} cannot be part of a graph")
    return without_gradient(form, plain, args, kwargs)
