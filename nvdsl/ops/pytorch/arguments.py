"""An op's arguments as a schema takes them. What is wrong with one, the plain op will say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import nvdsl as nv
from nvdsl.frontend.functions import Func
from nvdsl.jit.dynamo import constant_result
from nvdsl.runtime.element_types import element_type
from nvdsl.runtime.frameworks import torch_type


class NoOperator(Exception):
    """No operator takes a call with this, such as "an epilogue"."""


def _of_kind(value: Any, name: str, kinds: Any) -> Any:
    if not isinstance(value, kinds):
        raise NoOperator(f"{name} of type {type(value).__name__}")
    return value


def tensor(value: Any, name: str) -> Any:
    return _of_kind(value, name, torch.Tensor)


def sequence(value: Any, name: str) -> Any:
    return _of_kind(value, name, (tuple, list))


def function(value: Any, name: str) -> Any:
    """Dynamo tells one `nv.func` from another, but plain functions only by their code."""
    if isinstance(value, Func) or (callable(value) and not torch.compiler.is_dynamo_compiling()):
        return value
    _of_kind(value, name, FunctionType)
    if value.__code__.co_freevars or value.__defaults__ or value.__code__.co_kwonlyargcount:
        raise NoOperator(f"an {name} that holds values and is no nv.func")
    return value


def scalar(value: Any, name: str) -> Any:
    # Dynamo makes a NumPy scalar an array of no axes.
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    return _of_kind(value, name, (int, float, torch.SymInt, torch.SymFloat))


def number(value: Any, name: str) -> Any:
    return float(scalar(value, name))


def flag(value: Any, name: str) -> bool:
    return bool(_of_kind(scalar(value, name), name, int))


def integer(value: Any, name: str) -> Any:
    if isinstance(value := scalar(value, name), (bool, float)):
        raise NoOperator(f"{name} of type {type(value).__name__}")
    # The schema's int has 64 bits, and no length comes near that.
    return min(max(value, -(2**62)), 2**62)


def scale_or_one(value: Any, name: str) -> Any:
    if value is None:
        return 1.0
    return value if isinstance(value, torch.Tensor) else number(value, name)


def operand(value: Any) -> Any:
    """A NumPy scalar would lose its type, which decides the epilogue's arithmetic."""
    if isinstance(value, np.generic):
        raise NoOperator("an operand that is a NumPy scalar")
    return _of_kind(value, "an operand", (torch.Tensor, int, float, torch.SymInt, torch.SymFloat))


def optional(convert: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    return None if value is None else convert(value, name)


def element(dtype: Any, out: Any) -> torch.dtype | None:
    """The result's type, if the call names one."""
    if dtype is None:
        return None if out is None else tensor(out, "out").dtype
    if not isinstance(dtype, torch.dtype) and (dtype := _torch_type(dtype)) is None:
        raise NoOperator("a dtype that PyTorch lacks")
    return dtype


@constant_result
def _torch_type(dtype: Any) -> torch.dtype | None:
    try:
        return torch_type(element_type(dtype, "dtype"))
    except nv.ArgumentError:
        return None


def require_inference(form: str, values: Sequence[Any]) -> None:
    """For a form with no gradient. Its operator is only for graphs, as the plain op is quicker."""
    if not (torch.compiler.is_compiling() or is_in_torch_dispatch_mode()):
        raise NoOperator(form)
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise NoOperator(f"{form}, on a tensor that requires a gradient,")


def into(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if tensor(out, "out").shape != result.shape or out.dtype != result.dtype:
        raise NoOperator("an out that is unlike the result")
    return out.copy_(result)
