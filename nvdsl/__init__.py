"""NVIDIA GPU kernels in Python. The names in `__all__` are the public interface."""

from nvdsl.errors import ArgumentError, CompileError, DeviceError, Error, KernelError

__all__ = ["ArgumentError", "CompileError", "DeviceError", "Error", "KernelError"]
