"""The types that the ops' annotations share."""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

import nvdsl as nv


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> object: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


#: An array of NumPy, PyTorch, CuPy, JAX or nvdsl.
Array: TypeAlias = SupportsDLPack | SupportsCudaArrayInterface | nv.ArrayView
#: An op returns the kind of array that it was given.
ArrayT = TypeVar("ArrayT", bound=Array)
Number: TypeAlias = float | np.integer | np.floating


class TorchDType(Protocol):
    is_floating_point: bool

    def __hash__(self) -> int: ...


DTypeLike: TypeAlias = nv.DType | np.dtype[Any] | type | str | TorchDType
Shape: TypeAlias = tuple[int, ...]
#: In a kernel, an integer that may be known at compile time.
Index: TypeAlias = nv.Scalar | int
