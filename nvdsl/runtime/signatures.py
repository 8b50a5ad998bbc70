"""The types in which the host's public functions are declared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np

from nvdsl.runtime.views import ArrayView


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> object: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> object: ...


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class TorchDType(Protocol):
    is_floating_point: bool

    def __hash__(self) -> int: ...


#: An array of NumPy, PyTorch, CuPy, JAX or nvdsl, or another with DLPack or
#: `__cuda_array_interface__`.
ArrayLike: TypeAlias = SupportsDLPack | SupportsCudaArrayInterface | ArrayView
#: A type of element: one such as `nv.f32`, NumPy's or PyTorch's, or a name such as "float32".
DTypeLike: TypeAlias = np.dtype[Any] | type | str | TorchDType
#: An `nv.Stream`, a stream of PyTorch or CuPy, or the driver's handle as an int. None is the
#: current stream of the arrays' library.
StreamLike: TypeAlias = SupportsCudaStream | TorchStream | int | None
#: The shape of an array, a grid, a block or a cluster.
Dims: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
