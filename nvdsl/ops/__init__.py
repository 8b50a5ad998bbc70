"""Tuned kernels for sm_80 and later, written on nvdsl's public interface alone."""

import sys as _sys
import typing as _typing

from nvdsl.jit.dynamo import traced_whole as _traced_whole
from nvdsl.jit.fast_path import planned as _planned
from nvdsl.ops.fmha.interface import attention as _attention
from nvdsl.ops.gemm.interface import matmul as _matmul
from nvdsl.ops.grouped.interface import grouped_matmul as _grouped_matmul
from nvdsl.ops.paged.interface import paged_attention as _paged_attention
from nvdsl.ops.rowwise import interface as _rowwise

_F = _typing.TypeVar("_F", bound=_typing.Callable[..., _typing.Any])


def _public(function: _F) -> _F:
    """With the launch fast path, and a way through PyTorch for the calls that it has to see."""
    name, plain = function.__name__, _planned(function)

    @_traced_whole
    def through_pytorch(args: _typing.Any, kwargs: _typing.Any) -> _typing.Any:
        __tracebackhide__ = True
        from nvdsl.ops.pytorch import call

        return call(name, plain, args, kwargs)

    op = _planned(function, through_pytorch)
    # Pickle finds a function by its module and its name.
    op.__module__ = __name__
    return op


attention = _public(_attention)
grouped_matmul = _public(_grouped_matmul)
matmul = _public(_matmul)
paged_attention = _public(_paged_attention)
rms_norm = _public(_rowwise.rms_norm)
softmax = _public(_rowwise.softmax)

if _sys.modules.get("torch"):
    from nvdsl.ops import pytorch as pytorch


def register_with_transformers() -> None:
    """Makes `attn_implementation="nvdsl"` work in Hugging Face's Transformers.

    Such a model then runs `nv.ops.attention`, in training and in `generate`. Calling this again
    does no harm.

    Limits:
        The model is f16 or bf16, or under autocast. It may have no 3D or 4D mask, attention
        dropout, soft cap, sink or position bias.

    GPUs:
        sm_80 and later.
    """
    from nvdsl.ops.huggingface.interface import register

    register(attention)


__all__ = [
    "attention",
    "grouped_matmul",
    "matmul",
    "paged_attention",
    "register_with_transformers",
    "rms_norm",
    "softmax",
]
