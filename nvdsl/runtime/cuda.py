"""The Device that is a GPU, reached through the CUDA driver API."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nvdsl.arch import cubin_runs_on, ptx_runs_on, target_of_ptx
from nvdsl.device import (
    Device,
    DeviceInfo,
    Image,
    LaunchAttributes,
    LaunchShape,
    TensorMapFields,
)
from nvdsl.errors import ArgumentError, DeviceError, Error
from nvdsl.runtime.driver import (
    LAST_DRIVER_WITH_BIT_85,
    SMALL_TENSOR_BYTES,
    MapSlot,
    ask_capture_info,
    ask_has_happened,
    ask_is_capturing,
    check,
    code_of,
    encode_map,
    error_of,
    has_bit_85,
    library,
    note_assert_messages,
    outside_any_capture,
    without_bit_85,
)
from nvdsl.runtime.lifetimes import KeepAlive, graph_watch
from nvdsl.runtime.printing import forwarding_c_output

_PORTABLE_CLUSTER_BLOCKS = 8
#: The share of the GPU's memory that the pool keeps through a synchronisation. By default it
#: keeps none, and each later allocation would go to the operating system.
_POOL_SHARE = 1 / 64
#: `peek` copies about this much at a time.
_PEEK_BYTES = 1 << 20
#: The driver's 1 MiB would hold only a few printed tiles, since each warp sends a copy.
_PRINTF_BUFFER_BYTES = 64 << 20
_pointer = ctypes.c_void_p.from_param
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}


def _has_driver() -> bool:
    try:
        library()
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
    if code_of(status) in ("NO_DEVICE", "STUB_LIBRARY"):
        return 0
    if status:
        error = error_of(status, "the NVIDIA driver is installed but does not start")
        error.remedy = f"{error.remedy} NVDSL_DEVICE=sim runs without it.".lstrip()
        raise error
    return int(check(cu.cuDeviceGetCount))


def device_of(address: int) -> int:
    """The index of the GPU whose memory holds `address`."""
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = cu.cuPointerGetAttribute(ordinal, address)
    if code_of(status) == "INVALID_VALUE":
        raise ArgumentError(
            f"the address {address:#x} is not in any GPU's memory",
            "Pass an array that is on a GPU, and keep it alive during the call.",
        )
    if status:
        raise error_of(status, f"the driver cannot say which GPU holds {address:#x}")
    return int(index)


def _attribute(handle: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute, attribute, handle))


def _describe(handle: Any, index: int) -> DeviceInfo:
    ask = functools.partial(_attribute, handle)
    return DeviceInfo(
        kind="cuda",
        index=index,
        name=check(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(),
        compute_capability=(ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")),
        sm_count=ask("MULTIPROCESSOR_COUNT"),
        memory_bytes=check(cu.cuDeviceTotalMem, handle),
        l2_bytes=ask("L2_CACHE_SIZE"),
        max_threads_per_block=ask("MAX_THREADS_PER_BLOCK"),
        max_threads_per_sm=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
        max_block=(ask("MAX_BLOCK_DIM_X"), ask("MAX_BLOCK_DIM_Y"), ask("MAX_BLOCK_DIM_Z")),
        max_grid=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
        max_shared_bytes_per_block=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_bytes_per_sm=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        registers_per_sm=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
    )


def is_pinned(address: int) -> bool:
    """The driver knows only of host memory that is page-locked."""
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return not cu.cuPointerGetAttribute(ordinal, address)[0]


@dataclass(frozen=True, eq=False)
class _Function:
    name: str
    image: Image
    handle: Any
    max_threads: int
    registers: int
    static_shared_bytes: int
    #: The dynamic shared memory that it may have without opting in.
    default_shared_bytes: int
    prints: bool
    attributes: LaunchAttributes


class CudaDevice(Device):
    """Works in the GPU's primary context, which it shares with PyTorch and the like."""

    def __init__(self, index: int) -> None:
        if not 0 <= index < (count := device_count()):
            raise DeviceError(f"there is no GPU {index}: the driver sees {count}")
        handle = check(cu.cuDeviceGet, index)
        self.info = _describe(handle, index)
        self._context = check(cu.cuDevicePrimaryCtxRetain, handle)
        self._context_address = int(self._context)
        # A module is never unloaded, since a captured graph may replay it at any later time.
        self._loaded: weakref.WeakKeyDictionary[Image, tuple[Any, dict[str, _Function]]]
        self._loaded = weakref.WeakKeyDictionary()
        self.keep_alive = KeepAlive()
        self._loading = threading.Lock()
        self._launch_config = functools.lru_cache(maxsize=4096)(self._new_launch_config)
        self._free_map_slots: list[MapSlot] = []
        self._sets_bit_85 = check(cu.cuDriverGetVersion) <= LAST_DRIVER_WITH_BIT_85
        self._has_printed = False
        self._has_pool = bool(_attribute(handle, "MEMORY_POOLS_SUPPORTED"))
        if self._has_pool:
            self._raise_release_threshold(check(cu.cuDeviceGetMemPool, handle))

    def _raise_release_threshold(self, pool: Any) -> None:
        key = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        wanted = int(self.info.memory_bytes * _POOL_SHARE)
        with outside_any_capture():
            if int(self._call(cu.cuMemPoolGetAttribute, pool, key)) < wanted:
                self._call(cu.cuMemPoolSetAttribute, pool, key, cu.cuuint64_t(wanted))

    def _call(self, function: Callable[..., Any], *args: Any, failure: str = "") -> Any:
        """Calls the driver in this GPU's context, and leaves the thread's own as it was."""
        current = int(check(cu.cuCtxGetCurrent))
        if current == self._context_address:
            return check(function, *args, failure=failure)
        if not current and self.info.index == 0:
            # A thread with no context defaults to GPU 0, so that one can stay current.
            check(cu.cuCtxSetCurrent, self._context)
            return check(function, *args, failure=failure)
        check(cu.cuCtxPushCurrent, self._context)
        try:
            return check(function, *args, failure=failure)
        finally:
            check(cu.cuCtxPopCurrent)

    def _allocate(self, function: Callable[..., Any], name: str, nbytes: int, *flags: Any) -> int:
        failure = f"GPU {self.info.index} cannot allocate {nbytes:,} bytes for {name or 'an array'}"
        self.keep_alive.collect()
        with outside_any_capture():
            return int(self._call(function, max(nbytes, 1), *flags, failure=failure))

    def alloc(self, nbytes: int, name: str = "", stream: int | None = None) -> int:
        if stream is None or not self._has_pool:
            return self._allocate(cu.cuMemAlloc, name, nbytes)
        return self._allocate(cu.cuMemAllocAsync, name, nbytes, stream)

    def alloc_managed(self, nbytes: int, name: str = "") -> int:
        everywhere = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
        return self._allocate(cu.cuMemAllocManaged, name, nbytes, everywhere)

    def free(self, address: int, stream: int | None = None) -> None:
        with outside_any_capture():
            if stream is not None and self._has_pool:
                self._call(cu.cuMemFreeAsync, address, stream)
                return
            # The manual says only that cuMemFree may wait.
            self.synchronize(stream)
            self._call(cu.cuMemFree, address)

    def register_host(self, address: int, nbytes: int) -> None:
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        failure = f"{nbytes:,} bytes of host memory cannot be pinned"
        with outside_any_capture():
            self._call(cu.cuMemHostRegister, address, nbytes, flags, failure=failure)

    def unregister_host(self, address: int) -> None:
        with outside_any_capture():
            self._call(cu.cuMemHostUnregister, address)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        self._call(cu.cuMemcpyAsync, destination, source, nbytes, stream)

    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        value = int.from_bytes(pattern, "little")
        self._call(_MEMSETS[len(pattern)], address, value, count, stream)

    def peek(self, addresses: NDArray[Any], nbytes: int) -> NDArray[Any]:
        rows, order = np.empty((len(addresses), nbytes), np.uint8), np.argsort(addresses)
        for near in np.split(order, 1 + np.flatnonzero(np.diff(addresses[order] // _PEEK_BYTES))):
            first = int(addresses[near[0]])
            span = np.empty(int(addresses[near[-1]]) + nbytes - first, np.uint8)
            self.copy(span.ctypes.data, first, span.size)
            self.synchronize(0)
            rows[near] = sliding_window_view(span, nbytes)[addresses[near] - first]
        return rows

    def load(self, image: Image, name: str) -> _Function:
        with self._loading:
            if image not in self._loaded:
                self._loaded[image] = self._load_module(image, name), {}
                note_assert_messages(image.ptx)
            module, functions = self._loaded[image]
            if name not in functions:
                functions[name] = self._find_function(module, name, image)
            return functions[name]

    def _load_module(self, image: Image, name: str) -> Any:
        driver = check(cu.cuDriverGetVersion)
        made_for = dict(re.findall(r"^\s*\.(version|target)\s+([\w.]+)", image.ptx, re.MULTILINE))
        target, own = target_of_ptx(image.ptx), self.info.compute_capability
        # Only the driver's own compiler can serve a GPU of a later major version.
        needs_jit = target and ptx_runs_on(target, own) and not cubin_runs_on(target, own)
        cubin = None if needs_jit else image.cubin
        failure = (
            f"the {'cubin' if cubin else 'PTX'} of {name}, made for {made_for.get('target')} "
            f"with PTX {made_for.get('version')}, cannot be loaded on the {self.info.name}, "
            "which is sm_{}{} ".format(*own)
            + f"with a driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        )
        log = bytearray(4096)
        options = {
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER: log,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: len(log),
        }
        code = cubin or image.ptx.encode() + b"\0"
        try:
            return self._call(
                cu.cuModuleLoadDataEx, code, 2, [*options], [*options.values()], failure=failure
            )
        except Error as error:
            complaints = log.partition(b"\0")[0].decode(errors="replace")
            error.cause = f"{error.cause}\n{complaints}".rstrip()
            raise

    def _find_function(self, module: Any, name: str, image: Image) -> _Function:
        failure = f"the kernel {name} cannot be loaded"
        handle = self._call(cu.cuModuleGetFunction, module, name.encode(), failure=failure)

        def ask(attribute: str) -> int:
            key = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
            return int(self._call(cu.cuFuncGetAttribute, key, handle))

        return _Function(
            name,
            # A copy, since a module is forgotten when its image is gone.
            replace(image),
            handle,
            max_threads=ask("MAX_THREADS_PER_BLOCK"),
            registers=ask("NUM_REGS"),
            static_shared_bytes=ask("SHARED_SIZE_BYTES"),
            default_shared_bytes=ask("MAX_DYNAMIC_SHARED_SIZE_BYTES"),
            prints="vprintf" in image.ptx,
            attributes=image.launch_attributes(name),
        )

    def encode_tensor_map(self, fields: TensorMapFields) -> bytes:
        failure = f"the {self.info.name} cannot take the tensor map {fields}"
        encoded = bytes(self._call(encode_map, fields, failure=failure))
        is_faulty = self._sets_bit_85 and fields.extent < SMALL_TENSOR_BYTES
        return without_bit_85(encoded) if is_faulty else encoded

    def replace_map_address(self, encoded: bytes, address: int) -> bytes:
        slot = self._free_map_slots.pop() if self._free_map_slots else MapSlot()
        slot.bytes.raw, slot.address.value = encoded, address
        status, current = cu.cuCtxGetCurrent()
        # The usual case is spelled out, as each launch on a new array comes here.
        if status or int(current) != self._context_address or slot.replace():
            failure = f"a tensor map cannot start at {address:#x}"
            self._call(lambda: [cu.CUresult(slot.replace())], failure=failure)
        moved = slot.bytes.raw
        self._free_map_slots.append(slot)
        # Nothing says that the driver leaves the bit alone here.
        is_faulty = self._sets_bit_85 and has_bit_85(moved) and not has_bit_85(encoded)
        return without_bit_85(moved) if is_faulty else moved

    def launch(self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0) -> None:
        self.prepare(function, shape, parameters, stream)()

    def prepare(
        self, function: Any, shape: LaunchShape, parameters: int, stream: int
    ) -> Callable[[], None]:
        config, context = self._launch_config(function, shape, stream), self._context_address
        current = ctypes.c_void_p()
        # A launch is little more than these two calls, and the bindings would add half again.
        get_context = functools.partial(
            library(ctypes.PyDLL).cuCtxGetCurrent, ctypes.byref(current)
        )
        pointers = map(_pointer, (config.getPtr(), int(function.handle), parameters, 0))
        launch = functools.partial(library().cuLaunchKernelEx, *pointers)

        def queue(_kept_alive: Any = config) -> None:
            if get_context() or current.value != context:
                self._call(lambda: [cu.CUresult(launch())], failure=_refused(function, shape))
            elif status := launch():
                raise error_of(cu.CUresult(status), _refused(function, shape))

        def queue_and_print() -> None:
            if self.is_capturing(stream):
                return queue()
            self._enlarge_printf_buffer()
            # The driver flushes a kernel's printf buffer only when the host synchronises.
            with forwarding_c_output():
                queue()
                self.synchronize(stream)

        return queue_and_print if function.prints else queue

    def _enlarge_printf_buffer(self) -> None:
        if self._has_printed:
            return
        self._has_printed, key = True, cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE
        # The driver refuses once any kernel of the process has printed, and the buffer then stays.
        with contextlib.suppress(Error), outside_any_capture():
            if self._call(cu.cuCtxGetLimit, key) < _PRINTF_BUFFER_BYTES:
                self._call(cu.cuCtxSetLimit, key, _PRINTF_BUFFER_BYTES)

    def _new_launch_config(self, function: _Function, shape: LaunchShape, stream: int) -> Any:
        self._check_and_opt_in(function, shape)
        if function.attributes.cooperative:
            self.require_resident(function, shape)
        return _launch_config(shape, function.attributes, stream)

    def max_resident_blocks(self, function: Any, shape: LaunchShape) -> int:
        self._check_and_opt_in(function, shape)
        if (cluster := math.prod(shape.cluster)) > 1:
            config = _launch_config(shape._replace(grid=shape.cluster), LaunchAttributes(), 0)
            return cluster * int(
                self._call(cu.cuOccupancyMaxActiveClusters, function.handle, config)
            )
        block = function.handle, math.prod(shape.block), shape.dynamic_shared_bytes
        per_sm = self._call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, *block)
        return self.info.sm_count * int(per_sm)

    def _check_and_opt_in(self, function: _Function, shape: LaunchShape) -> None:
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
            # Opt in to the maximum, so that one launch never lowers another's limit.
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
        self.keep_alive.collect(most=None)

    def create_stream(self) -> int:
        return int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        self._call(cu.cuStreamDestroy, stream)

    def create_event(self, timed: bool = False) -> int:
        flags = cu.CUevent_flags
        flag = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return int(self._call(cu.cuEventCreate, flag))

    def destroy_event(self, event: int) -> None:
        self._call(cu.cuEventDestroy, event)

    def record_event(self, event: int, stream: int = 0) -> None:
        self._call(cu.cuEventRecord, event, stream)

    def wait_event(self, event: int, stream: int = 0) -> None:
        self._call(cu.cuStreamWaitEvent, stream, event, 0)

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call(ask_is_capturing, stream))

    def refuse_during_capture(self, cause: str, remedy: str) -> None:
        """No call says whether some stream is capturing, but cuEventQuery fails if one is."""
        event = self.create_event()
        try:
            self._call(ask_has_happened, event)
        except DeviceError as error:
            if "STREAM_CAPTURE" not in error.cause:
                raise
            raise DeviceError(cause, remedy) from None
        finally:
            self.destroy_event(event)

    def capture_id(self, stream: int) -> int:
        """The id of the capture that `stream` is in, which is unique in this process."""
        return int(self._call(ask_capture_info, stream)[0])

    def keep_for_graph(self, stream: int, thing: object) -> None:
        """Keeps `thing` alive as long as the graph that `stream` is capturing can be replayed."""
        graph = self._call(ask_capture_info, stream)[1]
        self.keep_alive.add(thing, until=graph_watch(graph, self._call))

    def keep_for_stream(self, stream: int, thing: object) -> None:
        """Keeps `thing` alive until the work that is now on `stream` is done."""
        if self.is_capturing(stream):
            return self.keep_for_graph(stream, thing)
        self.keep_alive.collect()
        self.record_event(event := self.create_event(), stream)

        def is_done() -> bool:
            with outside_any_capture():
                if has_happened := bool(self._call(ask_has_happened, event)):
                    self.destroy_event(event)
            return has_happened

        self.keep_alive.add(thing, until=is_done)

    def synchronize_event(self, event: int) -> None:
        self._call(cu.cuEventSynchronize, event)

    def elapsed_ms(self, start: int, end: int) -> float:
        return float(self._call(cu.cuEventElapsedTime, start, end))


def _launch_config(shape: LaunchShape, wanted: LaunchAttributes, stream: int) -> Any:
    config, attributes = cu.CUlaunchConfig(), []

    def add(name: str) -> Any:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.block
    config.sharedMemBytes, config.hStream = shape.dynamic_shared_bytes, stream
    if shape.cluster != (1, 1, 1):
        sides = add("CLUSTER_DIMENSION").clusterDim
        sides.x, sides.y, sides.z = shape.cluster
    if wanted.cooperative:
        add("COOPERATIVE").cooperative = 1
    if wanted.dependent:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _refused(function: _Function, shape: LaunchShape) -> str:
    return (
        f"{function.name} cannot be launched with the grid {shape.grid}, the block {shape.block}, "
        f"the cluster {shape.cluster} and {shape.dynamic_shared_bytes} bytes of shared memory"
    )
