"""Turns a PyTorch function that launches Triton kernels into launches of PTX, with no GPU.

The function runs once on meta tensors. So its own code picks each grid and block size, and Triton
specialises each kernel as it would on a GPU.
"""

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import nvdsl as nv
from benchmarks.published import aten_kernels
from benchmarks.published.points import Work

aten = torch.ops.aten


def _capability() -> int:
    major, minor = nv.device_info().compute_capability
    return 10 * major + minor


# Triton keeps each device's kernels apart, so each simulated GPU has a number of its own.
_SIMULATOR = SimpleNamespace(
    get_current_device=_capability,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", _capability(), 32),
)
#: Both nvdsl's ptxas and Triton's own, which may be CUDA 12.8's, must read it.
_PTX_VERSION = 87
_SCRATCH_POINTERS = (None, None)
_compile = functools.partial(triton.JITFunction.run, warmup=True, ptx_version=_PTX_VERSION)
_ALLOCATIONS = (aten.empty, aten.empty_like)
#: PyTorch's own kernels are not shipped as PTX. Each takes the result, and then the operands.
_REWRITES = {
    aten.amax: aten_kernels.row_max,
    aten._to_copy: aten_kernels.elementwise(nv.f32),
    aten.log: aten_kernels.elementwise(nv.log),
    aten.sub: aten_kernels.elementwise(lambda a, b: a - b),
    aten.eq: aten_kernels.elementwise(lambda a, b: a == b),
    aten.zeros_like: aten_kernels.elementwise(lambda like: 0.0),
    aten.where: aten_kernels.elementwise(nv.where),
}


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Work] = []
        self._arrays: dict[torch.UntypedStorage, nv.DeviceArray] = {}

    def tensor_of(self, array: nv.DeviceArray) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")
        self._arrays[tensor.untyped_storage()] = array
        return tensor

    def array_of(self, value: Any) -> Any:
        """The device array behind a tensor, which must be the whole of its storage."""
        if not isinstance(value, torch.Tensor):
            return value
        storage, shape = value.untyped_storage(), tuple(value.shape)
        if storage not in self._arrays:
            dtype = np.dtype(str(value.dtype).removeprefix("torch."))
            self._arrays[storage] = nv.empty(shape, dtype)
        return self._arrays[storage].reshape(shape)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view and op.overloadpacket not in _ALLOCATIONS:
            operands = map(self.array_of, (result, *args))
            self.launches.append(functools.partial(_REWRITES[op.overloadpacket], *operands))
        return result

    def run_triton(self, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        compiled = _compile(kernel, *args, grid=grid, **kwargs)
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        names = [name for name, kind in compiled.src.signature.items() if kind != "constexpr"]
        launch = nv.load_ptx(compiled.asm["ptx"])[compiled.name].configure(
            grid=grid, block=32 * compiled.metadata.num_warps, shared_bytes=compiled.metadata.shared
        )
        operands = (self.array_of(given[name]) for name in names)
        self.launches.append(functools.partial(launch, *operands, *_SCRATCH_POINTERS))


def record(function: Callable[..., torch.Tensor], *inputs: nv.DeviceArray) -> Work:
    """Work that makes all the launches of `function(*inputs)`, and returns its result."""
    recorder = _Recorder()
    tensors = [recorder.tensor_of(each) for each in inputs]
    triton.runtime.driver.set_active(_SIMULATOR)
    with (
        # The default of every Triton that made the published times.
        mock.patch.dict(os.environ, TRITON_DEFAULT_FP_FUSION="1"),
        mock.patch.object(triton.JITFunction, "run", lambda *a, **k: recorder.run_triton(*a, **k)),
        recorder,
    ):
        result = recorder.array_of(function(*tensors))

    def work() -> nv.DeviceArray:
        for launch in recorder.launches:
            launch()
        return result

    return work
