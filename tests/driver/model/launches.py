"""Modules, functions and launches."""

import ctypes
import math
import re
from dataclasses import dataclass

from cuda.bindings import driver as cu

import nvdsl as nv
from nvdsl.device import Image, LaunchShape
from tests.driver.model import memory, streams
from tests.driver.model.binaries import Binary, Kernel
from tests.driver.model.contexts import MAX_BLOCK, MAX_GRID, SHARED_KIB, SM_COUNT
from tests.driver.model.state import Context, Refusal, call, put, read, require

DYNAMIC_SHARED, LARGE_CLUSTERS = (
    "MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "NON_PORTABLE_CLUSTER_SIZE_ALLOWED",
)


@dataclass(eq=False)
class Module:
    context: Context
    binary: Binary
    image: Image
    functions: dict


@dataclass(eq=False)
class Function:
    context: Context
    image: Image
    name: str
    kernel: Kernel
    attributes: dict


@call()
def cuModuleLoadData(driver, context, out, address):
    require(address, "the image is null")
    binary = Binary(address, context.capability, driver.settings.version)
    put(out, driver.new_handle(Module(context, binary, Image(binary.ptx), {})))


@call()
def cuModuleLoadDataEx(driver, context, out, address, count, keys, values):
    names = [cu.CUjit_option(key).name for key in read(keys, ctypes.c_int, count)]
    options = dict(zip(names, read(values, ctypes.c_uint64, count), strict=True))
    try:
        cuModuleLoadData(driver, context, out, address)
    except Refusal as refusal:
        if log := options.get("CU_JIT_ERROR_LOG_BUFFER"):
            size = options["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"] % 2**32
            text = refusal.rule.encode()[: size - 1] + b"\0"
            ctypes.memmove(log, text, len(text))
        raise


@call()
def cuModuleUnload(driver, context, handle):
    module = driver.find(Module, handle, context)
    streams.drain(driver, context)
    for each in [handle, *module.functions.values()]:
        del driver.objects[each]


@call()
def cuModuleGetFunction(driver, context, out, handle, name):
    module, name = driver.find(Module, handle, context), ctypes.string_at(name).decode()
    if name not in module.functions:
        kernel = module.binary.kernel(name)
        # Each quarter of an SM has 16,384 registers, which warps take 8 a thread at a time.
        threads = 4 * 32 * (16384 // (32 * -(-kernel.registers // 8) * 8))
        attributes = {
            "MAX_THREADS_PER_BLOCK": min(
                threads, math.prod(kernel.directives.get("maxntid", [1024]))
            ),
            "PTX_VERSION": int(re.search(r"\.target\s+sm_(\d+)", module.image.ptx)[1]),
            "NUM_REGS": kernel.registers,
            "SHARED_SIZE_BYTES": kernel.static_shared_bytes,
            DYNAMIC_SHARED: 48 * 1024 - kernel.static_shared_bytes,
            LARGE_CLUSTERS: 0,
        }
        function = Function(context, module.image, name, kernel, attributes)
        module.functions[name] = driver.new_handle(function)
    put(out, module.functions[name])


def attribute_name(key):
    return cu.CUfunction_attribute(key).name.removeprefix("CU_FUNC_ATTRIBUTE_")


@call()
def cuFuncGetAttribute(driver, context, out, key, handle):
    attributes, name = driver.find(Function, handle, context).attributes, attribute_name(key)
    require(name in attributes, f"the stand-in has no attribute {name}", "NOT_SUPPORTED")
    put(out, attributes[name], ctypes.c_int)


@call()
def cuFuncSetAttribute(driver, context, handle, key, value):
    function, name = driver.find(Function, handle, context), attribute_name(key)
    most_shared = SHARED_KIB[context.capability] * 1024 - function.kernel.static_shared_bytes
    limits = {DYNAMIC_SHARED: most_shared, LARGE_CLUSTERS: 1}
    require(value <= limits.get(name, -1), f"{name} cannot be set to {value}")
    function.attributes[name] = value


def check_shape(function, grid, block, cluster, shared_bytes):
    """Returns the cluster that the launch gets."""
    attributes, directives = function.attributes, function.kernel.directives
    sides = zip((*grid, *block), (*MAX_GRID, *MAX_BLOCK), strict=True)
    require(all(0 < side <= most for side, most in sides), "a side is 0 or too long")
    require(math.prod(block) <= math.prod(directives.get("maxntid", [1024])), "too many threads")
    require(block == directives.get("reqntid", block), "the kernel requires another block")
    fits = math.prod(block) <= attributes["MAX_THREADS_PER_BLOCK"]
    require(fits, "the block needs too many registers", "LAUNCH_OUT_OF_RESOURCES")
    require(shared_bytes <= attributes[DYNAMIC_SHARED], "that much shared memory needs the opt-in")
    require(not any(cluster) or function.context.capability >= 90, "no clusters", "NOT_SUPPORTED")

    required = directives.get("reqnctapercluster")
    cluster = cluster if any(cluster) else required or (1, 1, 1)
    for condition, rule in [
        (cluster == (required or cluster), "the kernel requires another cluster"),
        (all(c and g % c == 0 for g, c in zip(grid, cluster, strict=True)), "a cluster is cut"),
        (math.prod(cluster) <= (16 if attributes[LARGE_CLUSTERS] else 8), "too large a cluster"),
    ]:
        require(condition, rule, "INVALID_CLUSTER_SIZE")
    return cluster


def blocks_per_sm(function, threads, shared_bytes):
    kernel, warps = function.kernel, -(-threads // 32)
    shared = kernel.static_shared_bytes + shared_bytes + 1024
    by_registers = 4 * (16384 // (32 * -(-kernel.registers // 8) * 8)) // warps
    by_shared = (SHARED_KIB[function.context.capability] + 1) * 1024 // shared
    fits = shared_bytes <= function.attributes[DYNAMIC_SHARED]
    return min(32, 64 // warps, by_registers, by_shared) * fits


@call()
def cuOccupancyMaxActiveBlocksPerMultiprocessor(driver, context, out, handle, *block):
    put(out, blocks_per_sm(driver.find(Function, handle, context), *block), ctypes.c_int)


@call()
def cuOccupancyMaxActiveClusters(driver, context, handle, stream, out, _, shared_bytes, *sides):
    function = driver.find(Function, handle, context)
    grid, block, cluster = (tuple(sides[first : first + 3]) for first in (0, 3, 6))
    cluster = check_shape(function, grid, block, cluster, shared_bytes)
    blocks = SM_COUNT * blocks_per_sm(function, math.prod(block), shared_bytes)
    put(out, blocks // math.prod(cluster), ctypes.c_int)


@call()
def cuLaunchKernelEx(driver, context, handle, stream, parameters, extra, shared_bytes, *sides):
    function = driver.find(Function, handle, context)
    stream = streams.find_stream(driver, context, stream)
    grid, block, cluster = (tuple(sides[first : first + 3]) for first in (0, 3, 6))
    cluster = check_shape(function, grid, block, cluster, shared_bytes)
    cooperative, dependent = map(bool, sides[9:] or (0, 0))
    fits = math.prod(grid) <= SM_COUNT * blocks_per_sm(function, math.prod(block), shared_bytes)
    require(fits or not cooperative, "the grid is not resident", "COOPERATIVE_LAUNCH_TOO_LARGE")
    require(context.capability >= 90 or not dependent, "no dependent launch", "NOT_SUPPORTED")
    driver.launches.append((function.name, cooperative, dependent))
    sizes = function.kernel.parameter_sizes
    require(not extra, "the stand-in takes only a table of parameters", "NOT_SUPPORTED")
    require(parameters or not sizes, "the parameters are null")
    # The values are copied now, and the caller may reuse their storage.
    values = list(map(ctypes.string_at, read(parameters, ctypes.c_uint64, len(sizes)), sizes))
    # The simulator's tensor maps start with their address.
    addresses = (int.from_bytes(value[:8], "little") for value in values if len(value) in (8, 128))
    targets = [*filter(None, (memory.holder(driver, address) for address in addresses))]

    def run():
        if any(each.kind == memory.DEVICE and each.context is not context for each in targets):
            raise nv.KernelError("out-of-bounds", "a parameter points into another GPU")
        table = (ctypes.c_char_p * len(values))(*values)
        loaded = driver.simulator.load(function.image, function.name)
        if loaded.attributes.cooperative and not cooperative:
            raise nv.KernelError("out-of-bounds", "only a cooperative launch has a grid barrier")
        shape = LaunchShape(grid, block, cluster, shared_bytes)
        driver.simulator.launch(loaded, shape, ctypes.addressof(table))

    streams.enqueue(stream, run, touching=targets)


@call()
def cuLaunchKernel(*args):
    cuLaunchKernelEx(*args)
