"""The Device that is a GPU, reached through the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from nvdsl.errors import ArgumentError, CompileError, DeviceError, Error, FaultKind, KernelError
from nvdsl.runtime.device import (
    TENSOR_MAP_BYTES,
    Device,
    DeviceInfo,
    Image,
    LaunchShape,
    TensorMapFields,
)

_PORTABLE_CLUSTER_BLOCKS = 8
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}

# The tables below are keyed by a CUresult's name, less its prefix.
_FAULTS: dict[str, FaultKind] = {
    "ILLEGAL_ADDRESS": "out-of-bounds",
    "HARDWARE_STACK_ERROR": "out-of-bounds",
    "MISALIGNED_ADDRESS": "misaligned",
    "ASSERT": "assert",
    "LAUNCH_TIMEOUT": "deadlock",
    "ILLEGAL_INSTRUCTION": "illegal",
    "INVALID_ADDRESS_SPACE": "illegal",
    "INVALID_PC": "illegal",
    "LAUNCH_FAILED": "illegal",
}
_UPDATE_DRIVER = "Update the NVIDIA driver."
_REMEDIES = {
    "OUT_OF_MEMORY": "Free some device arrays, or work on a part at a time.",
    "NO_BINARY_FOR_GPU": "Compile for this GPU, or set NVDSL_DEVICE=sim.",
    "INVALID_PTX": "Correct the PTX, or compile it for this GPU.",
    "INVALID_IMAGE": _UPDATE_DRIVER,
    "UNSUPPORTED_PTX_VERSION": _UPDATE_DRIVER,
    "SYSTEM_DRIVER_MISMATCH": "Restart the machine, so that both parts of the driver match.",
    "INVALID_HANDLE": "Use streams and events of this GPU that still exist.",
    "INVALID_CLUSTER_SIZE": "Use the cluster that the kernel declares, or a smaller one.",
    "STREAM_CAPTURE_UNSUPPORTED": "While a graph is captured, pass only device arrays.",
    "STREAM_CAPTURE_IMPLICIT": "While a graph is captured, launch on the stream that captures it.",
}


def _code(status: Any) -> str:
    return str(status.name).removeprefix("CUDA_ERROR_")


def _error(status: Any, failure: str) -> Error:
    """`failure` says what went wrong in the user's terms, and the driver says why."""
    unknown, text = cu.cuGetErrorString(status)
    reason = status.name if unknown else f"{text.decode()} ({status.name})"
    if kind := _FAULTS.get(_code(status)):
        return KernelError(
            kind,
            f"a kernel launched earlier faulted on the GPU: {reason}",
            "The CUDA context is spoiled: all further work on this GPU fails until the process "
            "restarts. Run with NVDSL_DEVICE=sim to find the line.",
        )
    error = CompileError if _code(status) == "INVALID_PTX" else DeviceError
    return error(f"{failure}: {reason}", _REMEDIES.get(_code(status), ""))


def _check(function: Callable[..., Any], *args: Any, failure: str = "") -> Any:
    """Calls the driver, and returns the call's result if it has one."""
    status, *results = function(*args)
    if status:
        raise _error(status, failure or f"the CUDA driver's {function.__name__} failed")
    return results[0] if results else None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _has_driver() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def driver_version() -> int | None:
    """The newest CUDA that the driver serves, such as 13000; None if there is no driver."""
    if not _has_driver():
        return None
    status, version = cu.cuDriverGetVersion()
    return None if status else int(version)


def device_count() -> int:
    """0 where there is no driver or no GPU. A driver that is there but fails is a DeviceError."""
    if not _has_driver():
        return 0
    (status,) = cu.cuInit(0)
    # A toolkit's stub library is there to be linked against, and is no driver.
    if _code(status) in ("NO_DEVICE", "STUB_LIBRARY"):
        return 0
    if status:
        error = _error(status, "the NVIDIA driver is installed but does not start")
        error.remedy = f"{error.remedy} NVDSL_DEVICE=sim runs without it.".lstrip()
        raise error
    return int(_check(cu.cuDeviceGetCount))


def device_of(address: int) -> int:
    """The index of the GPU whose memory holds `address`."""
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = cu.cuPointerGetAttribute(ordinal, address)
    if _code(status) == "INVALID_VALUE":
        raise ArgumentError(
            f"the address {address:#x} is not in any GPU's memory",
            "Pass an array that is on a GPU, and keep it alive during the call.",
        )
    if status:
        raise _error(status, f"the driver cannot say which GPU holds {address:#x}")
    return int(index)


def _describe(handle: Any, index: int) -> DeviceInfo:
    def ask(name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_check(cu.cuDeviceGetAttribute, attribute, handle))

    return DeviceInfo(
        kind="cuda",
        index=index,
        name=_check(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(),
        compute_capability=(ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")),
        sm_count=ask("MULTIPROCESSOR_COUNT"),
        memory_bytes=_check(cu.cuDeviceTotalMem, handle),
        l2_bytes=ask("L2_CACHE_SIZE"),
        max_threads_per_block=ask("MAX_THREADS_PER_BLOCK"),
        max_threads_per_sm=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
        max_block=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
        max_grid=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
        max_shared_bytes_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_bytes_per_sm=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        registers_per_sm=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
    )


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """Allocating or freeing would otherwise wreck a graph capture, and a free can come any time."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _check(cu.cuThreadExchangeStreamCaptureMode, relaxed)
    try:
        yield
    finally:
        _check(cu.cuThreadExchangeStreamCaptureMode, previous)


def _encode_tiled(fields: TensorMapFields) -> tuple[Any, bytes]:
    """cuda.h wants the result on 64 bytes, and the bindings put theirs on only 16."""
    space = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    result = ctypes.addressof(space) + -ctypes.addressof(space) % TENSOR_MAP_BYTES
    longs, words = ctypes.c_uint64 * len(fields.sizes), ctypes.c_uint32 * len(fields.sizes)
    status = _library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(result),
        fields.data_type,
        len(fields.sizes),
        ctypes.c_void_p(fields.address),
        longs(*fields.sizes),
        longs(*fields.strides),
        words(*fields.box),
        words(*fields.element_strides),
        fields.interleave,
        fields.swizzle,
        fields.l2_promotion,
        fields.oob_fill,
    )
    return cu.CUresult(status), ctypes.string_at(result, TENSOR_MAP_BYTES)


@dataclass(frozen=True, eq=False)
class _Function:
    name: str
    handle: Any
    max_threads: int
    registers: int
    static_shared_bytes: int
    #: The dynamic shared memory that it may have without opting in.
    default_shared_bytes: int


class CudaDevice(Device):
    """Works in the GPU's primary context, which it shares with PyTorch and the like."""

    def __init__(self, index: int) -> None:
        if not 0 <= index < (count := device_count()):
            raise DeviceError(f"there is no GPU {index}: the driver sees {count}")
        handle = _check(cu.cuDeviceGet, index)
        self.info = _describe(handle, index)
        self._context = _check(cu.cuDevicePrimaryCtxRetain, handle)
        self._context_address = int(self._context)
        # A module is never unloaded, since a captured graph may replay it at any later time.
        self._loaded: weakref.WeakKeyDictionary[Image, tuple[Any, dict[str, _Function]]]
        self._loaded = weakref.WeakKeyDictionary()
        #: The capturing stream of each allocation that belongs to a graph.
        self._in_graphs: dict[int, int] = {}
        self._loading = threading.Lock()
        self._launch_config = functools.lru_cache(maxsize=4096)(self._new_launch_config)

    def _call(self, function: Callable[..., Any], *args: Any, failure: str = "") -> Any:
        """Calls the driver in this GPU's context, and leaves the thread's own as it was."""
        current = int(_check(cu.cuCtxGetCurrent))
        if current == self._context_address:
            return _check(function, *args, failure=failure)
        if not current and self.info.index == 0:
            # A thread with no context is on GPU 0 anyway, so this one may stay.
            _check(cu.cuCtxSetCurrent, self._context)
            return _check(function, *args, failure=failure)
        _check(cu.cuCtxPushCurrent, self._context)
        try:
            return _check(function, *args, failure=failure)
        finally:
            _check(cu.cuCtxPopCurrent)

    def _allocate(self, function: Callable[..., Any], name: str, nbytes: int, *flags: Any) -> int:
        failure = f"GPU {self.info.index} cannot allocate {nbytes:,} bytes for {name or 'an array'}"
        with _outside_any_capture():
            return int(self._call(function, max(nbytes, 1), *flags, failure=failure))

    def alloc(self, nbytes: int, name: str = "") -> int:
        return self._allocate(cu.cuMemAlloc, name, nbytes)

    def alloc_managed(self, nbytes: int, name: str = "") -> int:
        everywhere = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
        return self._allocate(cu.cuMemAllocManaged, name, nbytes, everywhere)

    def alloc_for(self, stream: int, nbytes: int, name: str = "") -> int:
        if not self.is_capturing(stream):
            return self.alloc(nbytes, name)
        address = self._allocate(cu.cuMemAllocAsync, name, nbytes, stream)
        self._in_graphs[address] = stream
        return address

    def free(self, address: int) -> None:
        if address in self._in_graphs:
            self._call(cu.cuMemFreeAsync, address, self._in_graphs.pop(address))
            return
        with _outside_any_capture():
            self._call(cu.cuMemFree, address)

    def register_host(self, address: int, nbytes: int) -> None:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        failure = f"{nbytes:,} bytes of host memory cannot be pinned"
        with _outside_any_capture():
            self._call(cu.cuMemHostRegister, address, nbytes, flags, failure=failure)

    def unregister_host(self, address: int) -> None:
        with _outside_any_capture():
            self._call(cu.cuMemHostUnregister, address)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        self._call(cu.cuMemcpyAsync, destination, source, nbytes, stream)

    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        value = int.from_bytes(pattern, "little")
        self._call(_MEMSETS[len(pattern)], address, value, count, stream)

    def load(self, image: Image, name: str) -> _Function:
        with self._loading:
            if image not in self._loaded:
                self._loaded[image] = self._load_module(image, name), {}
            module, functions = self._loaded[image]
            if name not in functions:
                functions[name] = self._find_function(module, name)
            return functions[name]

    def _load_module(self, image: Image, name: str) -> Any:
        driver = _check(cu.cuDriverGetVersion)
        made_for = dict(re.findall(r"^\s*\.(version|target)\s+([\w.]+)", image.ptx, re.MULTILINE))
        failure = (
            f"the {'cubin' if image.cubin else 'PTX'} of {name}, made for {made_for.get('target')} "
            f"with PTX {made_for.get('version')}, cannot be loaded on the {self.info.name}, "
            "which is sm_{}{} ".format(*self.info.compute_capability)
            + f"with a driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        )
        log = bytearray(4096)
        options = {
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER: log,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(log),
        }
        code = image.cubin or image.ptx.encode() + b"\0"
        try:
            return self._call(
                cu.cuModuleLoadDataEx, code, 2, [*options], [*options.values()], failure=failure
            )
        except Error as error:
            complaints = log.partition(b"\0")[0].decode(errors="replace")
            error.cause = f"{error.cause}\n{complaints}".rstrip()
            raise

    def _find_function(self, module: Any, name: str) -> _Function:
        failure = f"the kernel {name} cannot be loaded"
        handle = self._call(cu.cuModuleGetFunction, module, name.encode(), failure=failure)

        def ask(attribute: str) -> int:
            key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
            return int(self._call(cu.cuFuncGetAttribute, key, handle))

        return _Function(
            name,
            handle,
            max_threads=ask("MAX_THREADS_PER_BLOCK"),
            registers=ask("NUM_REGS"),
            static_shared_bytes=ask("SHARED_SIZE_BYTES"),
            default_shared_bytes=ask("MAX_DYNAMIC_SHARED_SIZE_BYTES"),
        )

    def encode_tensor_map(self, fields: TensorMapFields) -> bytes:
        failure = f"the {self.info.name} cannot take the tensor map {fields}"
        return bytes(self._call(_encode_tiled, fields, failure=failure))

    def launch(self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0) -> None:
        self.prepare(function, shape, stream)(parameters)

    def prepare(self, function: Any, shape: LaunchShape, stream: int) -> Callable[[int], None]:
        config, handle = self._launch_config(function, shape, stream), function.handle
        context, get_context, launch = (
            self._context_address,
            cu.cuCtxGetCurrent,
            cu.cuLaunchKernelEx,
        )

        def queue(parameters: int) -> None:
            # The usual case is spelled out, because a launch is little more than these two calls.
            status, current = get_context()
            if status or int(current) != context:
                self._call(launch, config, handle, parameters, 0, failure=_refused(function, shape))
            elif status := launch(config, handle, parameters, 0)[0]:
                raise _error(status, _refused(function, shape))

        return queue

    def _new_launch_config(self, function: _Function, shape: LaunchShape, stream: int) -> Any:
        self._admit(function, shape)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = shape.block
        config.sharedMemBytes, config.hStream = shape.dynamic_shared_bytes, stream
        if shape.cluster != (1, 1, 1):
            cluster = cu.CUlaunchAttribute()
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sides = cluster.value.clusterDim
            sides.x, sides.y, sides.z = shape.cluster
            config.attrs, config.numAttrs = [cluster], 1
        return config

    def _admit(self, function: _Function, shape: LaunchShape) -> None:
        """Refuses what cannot fit, and opts in to what the driver allows only on request."""
        if (threads := math.prod(shape.block)) > function.max_threads:
            raise ArgumentError(
                f"the block has {threads} threads, but {function.name}, with {function.registers} "
                f"registers a thread, can have at most {function.max_threads}",
                "Use a smaller block.",
            )
        limit = self.info.max_shared_bytes_per_block
        if (needed := function.static_shared_bytes + shape.dynamic_shared_bytes) > limit:
            raise ArgumentError(
                f"{function.name} needs {needed} bytes of shared memory, "
                f"and the limit on the {self.info.name} is {limit}",
                "Use smaller tiles or fewer stages.",
            )
        if shape.dynamic_shared_bytes > function.default_shared_bytes:
            # Always the most, so that no launch takes away what another one relies on.
            most = limit - function.static_shared_bytes
            self._opt_in(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
        if math.prod(shape.cluster) > _PORTABLE_CLUSTER_BLOCKS:
            self._opt_in(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def _opt_in(self, function: _Function, attribute: str, value: int) -> None:
        key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        self._call(cu.cuFuncSetAttribute, function.handle, key, value)

    def synchronize(self, stream: int | None = None) -> None:
        if stream is None:
            self._call(cu.cuCtxSynchronize)
        else:
            self._call(cu.cuStreamSynchronize, stream)

    def create_stream(self) -> int:
        return int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        self._call(cu.cuStreamDestroy, stream)

    def create_event(self) -> int:
        return int(self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT))

    def destroy_event(self, event: int) -> None:
        self._call(cu.cuEventDestroy, event)

    def record_event(self, event: int, stream: int = 0) -> None:
        self._call(cu.cuEventRecord, event, stream)

    def wait_event(self, event: int, stream: int = 0) -> None:
        self._call(cu.cuStreamWaitEvent, stream, event, 0)

    def is_capturing(self, stream: int) -> bool:
        """Whether work on `stream` is going into a graph. The default stream's never is."""
        idle = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(stream and self._call(cu.cuStreamIsCapturing, stream) != idle)

    def order(self, stream: int, after: int) -> None:
        """Makes `stream` wait for the work now on `after`, unless a graph is being captured.

        A graph cannot depend on work outside it, so there the order is left to whoever replays it.
        """
        if not self.is_capturing(stream):
            event = self.create_event()
            try:
                self.record_event(event, after)
                self.wait_event(event, stream)
            finally:
                self.destroy_event(event)

    def synchronize_event(self, event: int) -> None:
        self._call(cu.cuEventSynchronize, event)

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(self._call(cu.cuEventElapsedTime, start, end))


def _refused(function: _Function, shape: LaunchShape) -> str:
    return (
        f"{function.name} cannot be launched with the grid {shape.grid}, the block {shape.block}, "
        f"the cluster {shape.cluster} and {shape.dynamic_shared_bytes} bytes of shared memory"
    )
