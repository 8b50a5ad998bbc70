"""The launch fast path: repeating a kernel's launch, or all of an op's, on device arrays.

A generated binder turns a call into a cache key: its constants and its arrays' layouts. The cache
holds a plan of what the general path launched for that key, into which the binder packs this call's
addresses and numbers. All else goes to the general path, which alone decides what a kernel is
specialised on, and reports every error.
"""

from nvdsl.jit.fast_path.cache import Config
from nvdsl.jit.fast_path.kernels import KernelCache
from nvdsl.jit.fast_path.ops import planned

__all__ = ["Config", "KernelCache", "planned"]
