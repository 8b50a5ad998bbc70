"""`--signature`: a Python argument list, in which types stand for values like them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import nvdsl
from nvdsl.errors import ArgumentError, Error
from nvdsl.language.core.types import DType
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.views import numpy_view

# Stands for any device: a compile only asks whether an array is on one.
_SOME_DEVICE: Any = object()


@dataclass(frozen=True)
class _Array:
    dtype: DType
    rank: int
    is_aligned: bool = True
    has_unit_stride: bool = True
    is_on_host: bool = False

    def example(self) -> Any:
        """A sample array of size 2 on each axis, only as aligned as the signature says."""
        width = self.dtype.itemsize
        memory = np.zeros(4 * VECTOR_BYTES * (self.rank + 1), self.dtype.dtype)
        first = -memory.ctypes.data % VECTOR_BYTES // width + (not self.is_aligned)
        outer = VECTOR_BYTES + (0 if self.is_aligned else width)
        strides = [*[outer] * self.rank, width if self.has_unit_stride else -width]
        array = np.ndarray((2,) * self.rank, memory.dtype, memory, first * width, strides[1:])
        if self.is_on_host:
            return array
        view = numpy_view(array, "an array")
        view.device = _SOME_DEVICE
        return view


@dataclass(frozen=True)
class _Number:
    dtype: DType

    def example(self) -> Any:
        return self.dtype(0)

    def __getitem__(self, axes: Any) -> _Array:
        axes = axes if isinstance(axes, tuple) else (axes,)
        if any(axis != slice(None) for axis in axes):
            raise ValueError("each axis is written as a colon, since sizes are run-time values")
        return _Array(self.dtype, len(axes))


def _example(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_example, value))
    if value is int or value is float or value is bool:
        return value()
    return value.example() if isinstance(value, _Array | _Number) else value


def _tensor_map(array: Any, *args: Any, **kwargs: Any) -> Any:
    return nvdsl.TensorMap(_example(array), *args, **kwargs)


def _arguments(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return _example(args), {name: _example(value) for name, value in kwargs.items()}


_WORDS = {
    **{name: _Number(value) for name, value in vars(nvdsl).items() if isinstance(value, DType)},
    "unaligned": lambda array: replace(array, is_aligned=False),
    "strided": lambda array: replace(array, is_aligned=False, has_unit_stride=False),
    "host": lambda array: replace(array, is_on_host=True),
    "TensorMap": _tensor_map,
    "nv": nvdsl,
    "_arguments": _arguments,
}


def example_arguments(text: str, names: Mapping[str, Any]) -> Any:
    """The positional and keyword arguments. `names` are the globals of the kernel's module."""
    try:
        return eval(f"_arguments({text})", {**names, **_WORDS})
    except Error:
        raise
    except Exception as error:
        raise ArgumentError(
            f"the signature {text!r} cannot be read: {getattr(error, 'msg', error)}",
            "Write it like 'f32, f32[:], TensorMap(f16[:, :], box=(128, 64)), stages=3'.",
        ) from None
