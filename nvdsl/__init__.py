"""NVIDIA GPU kernels in Python. The names in `__all__` are the public interface."""

from nvdsl.errors import ArgumentError, CompileError, DeviceError, Error, KernelError
from nvdsl.runtime.foreign import load_ptx
from nvdsl.runtime.tensor_maps import MappedArray as TensorMap

__all__ = [
    "ArgumentError",
    "CompileError",
    "DeviceError",
    "Error",
    "KernelError",
    "TensorMap",
    "load_ptx",
]
