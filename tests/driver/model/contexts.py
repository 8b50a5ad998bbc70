"""Starting up, devices and contexts. The library itself keeps each thread's stack of contexts."""

import ctypes
import functools
from ctypes import c_int

from cuda.bindings import driver as cu

from tests.driver.model.state import Context, Refusal, call, put, require

#: By compute capability, the most shared memory that a block can opt in to.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
SM_COUNT = 132
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)


def gpu(driver, index):
    require(index < len(driver.contexts), f"there is no GPU {index}", "INVALID_DEVICE")
    return driver.contexts[index]


@call(needs="nothing")
def cuInit(driver, flags):
    require(flags == 0, "the flags must be 0")
    if not driver.contexts:
        raise Refusal("NO_DEVICE")
    driver.started = True


@call(needs="nothing")
def cuDriverGetVersion(driver, out):
    put(out, driver.settings.version, c_int)


@functools.cache
def lasting(text):
    return ctypes.create_string_buffer(text.encode())


@call(needs="nothing")
def cuGetErrorName(driver, status, out):
    put(out, ctypes.addressof(lasting(cu.CUresult(status).name)))


@call(needs="nothing")
def cuGetErrorString(driver, status, out):
    words = cu.CUresult(status).name.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
    put(out, ctypes.addressof(lasting(words)))


@call(needs="init")
def cuDeviceGetCount(driver, out):
    put(out, len(driver.contexts), c_int)


@call(needs="init")
def cuDeviceGet(driver, out, index):
    put(out, gpu(driver, index).index, c_int)


@call(needs="init")
def cuDeviceGetName(driver, out, size, index):
    name = f"Stand-in GPU {gpu(driver, index).index}".encode()[: size - 1] + b"\0"
    ctypes.memmove(out, name, len(name))


@call(needs="init")
def cuDeviceTotalMem(driver, out, index):
    gpu(driver, index)
    put(out, driver.settings.memory_bytes)


@call(needs="init")
def cuDeviceGetAttribute(driver, out, key, index):
    capability = gpu(driver, index).capability
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": capability // 10,
        "COMPUTE_CAPABILITY_MINOR": capability % 10,
        "MULTIPROCESSOR_COUNT": SM_COUNT,
        "L2_CACHE_SIZE": 50 * 2**20,
        "WARP_SIZE": 32,
        "MEMORY_POOLS_SUPPORTED": driver.settings.memory_pools,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
        "MAX_REGISTERS_PER_BLOCK": 65536,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 * 1024,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": SHARED_KIB[capability] * 1024,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": (SHARED_KIB[capability] + 1) * 1024,
        **{f"MAX_BLOCK_DIM_{axis}": side for axis, side in zip("XYZ", MAX_BLOCK, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": side for axis, side in zip("XYZ", MAX_GRID, strict=True)},
    }
    name = cu.CUdevice_attribute(key).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    require(name in attributes, f"the stand-in has no attribute {name}", "NOT_SUPPORTED")
    put(out, attributes[name], c_int)


@call(needs="init")
def cuDevicePrimaryCtxRetain(driver, out, index):
    put(out, gpu(driver, index).handle)
    gpu(driver, index).retains += 1


@call(needs="init")
def cuDevicePrimaryCtxRelease(driver, index):
    require(gpu(driver, index).retains, "the context is not retained", "INVALID_CONTEXT")
    gpu(driver, index).retains -= 1


@call(needs="init")
def cuCtxGetCurrent(driver, out):
    require(out, "an output pointer is null")


@call(needs="init")
def cuCtxPushCurrent(driver, handle):
    require(driver.find(Context, handle).retains, "the context is not retained", "INVALID_CONTEXT")


@call(needs="init")
def cuCtxSetCurrent(driver, handle):
    if handle:
        cuCtxPushCurrent(driver, handle)


@call()
def cuCtxGetDevice(driver, context, out):
    put(out, context.index, c_int)


@call()
def cuCtxGetLimit(driver, context, out, limit):
    require(limit == cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, "the stand-in has no other limit")
    put(out, context.printf_bytes)


@call()
def cuCtxSetLimit(driver, context, limit, value):
    require(limit == cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE, "the stand-in has no other limit")
    if context.has_printed:
        raise Refusal("INVALID_VALUE")
    context.printf_bytes = value


@call()
def cuCtxGetId(driver, context, handle, out):
    put(out, 1 + (driver.find(Context, handle) if handle else context).index)
