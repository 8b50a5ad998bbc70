"""Allocations, copies and fills.

Giving memory back waits for nothing, since the manual promises no wait. To do it while work may
still touch the memory is to break a rule.
"""

import ctypes
import functools
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

from tests.driver.model import streams
from tests.driver.model.state import Context, Refusal, call, put, require

DEVICE, MANAGED, PINNED = "device memory", "managed memory", "pinned memory"
#: The simulator's device addresses lie above all of the host's.
HOST_END = 2**47


@dataclass(eq=False)
class Allocation:
    context: Context
    address: int
    nbytes: int
    kind: str
    #: For memory from the pool, the stream that allocates it and that step.
    making: tuple = (None, None)
    #: By stream, the latest work that touches it.
    users: dict = field(default_factory=dict)
    in_graph: bool = False
    is_freed: bool = False


def holder(driver, address):
    inside = (a for a in driver.allocations.values() if 0 <= address - a.address < a.nbytes)
    return next(inside, None)


def checked_range(driver, address, nbytes):
    """The allocation that holds a whole range; None for pageable host memory."""
    allocation = holder(driver, address)
    if allocation:
        overrun = address + nbytes - allocation.address - allocation.nbytes
        require(overrun <= 0, f"the range ends {overrun} bytes past its allocation")
    else:
        require(0 < address < HOST_END, f"{address:#x} is in no live allocation")
    return allocation


def allocate(driver, context, out, nbytes, kind):
    require(out and nbytes, "the size is 0, or the output pointer is null")
    used = sum(a.nbytes for a in driver.allocations.values() if a.context is context)
    if used + nbytes > driver.settings.memory_bytes:
        raise Refusal("OUT_OF_MEMORY")
    simulator = driver.simulator
    address = (simulator.alloc_managed if kind == MANAGED else simulator.alloc)(nbytes)
    driver.allocations[address] = Allocation(context, address, nbytes, kind)
    put(out, address)
    return driver.allocations[address]


def owned(driver, address, kinds):
    allocation = driver.allocations.get(address)
    require(allocation and allocation.kind in kinds, f"{address:#x} starts no live {kinds[0]}")
    return allocation


def give_back(driver, allocation, after=None):
    """`after` is the step of a stream at which it happens; by default it is at once."""
    in_order = all(streams.follows(after, user) for user in allocation.users.values())
    require(in_order, f"{allocation.kind} is given back while work may still touch it")
    allocation.is_freed = True
    del driver.allocations[allocation.address]


@call()
def cuMemAlloc(driver, context, out, nbytes):
    streams.forbid_during_capture(driver)
    allocate(driver, context, out, nbytes, DEVICE)


@call()
def cuMemAllocManaged(driver, context, out, nbytes, flags):
    streams.forbid_during_capture(driver)
    require(flags in (1, 2), "the flags must attach it globally or to the host")
    allocate(driver, context, out, nbytes, MANAGED)


@call()
def cuMemFree(driver, context, address):
    streams.forbid_during_capture(driver)
    give_back(driver, owned(driver, address, [DEVICE, MANAGED]))
    driver.simulator.free(address)


def pool_stream(driver, context, handle):
    require(driver.settings.memory_pools, "this GPU has no memory pools", "NOT_SUPPORTED")
    stream = streams.find_stream(driver, context, handle)
    if not stream.capture:
        streams.forbid_during_capture(driver)
    return stream


@call()
def cuMemAllocAsync(driver, context, out, nbytes, handle):
    stream = pool_stream(driver, context, handle)
    streams.enqueue(stream, streams.nothing)
    allocation = allocate(driver, context, out, nbytes, DEVICE)
    if stream.capture:
        allocation.in_graph = True
    else:
        allocation.making = stream, stream.last
        allocation.users[stream] = stream.last


@call()
def cuMemFreeAsync(driver, context, address, handle):
    stream, allocation = pool_stream(driver, context, handle), owned(driver, address, [DEVICE])
    require(allocation.in_graph or not stream.capture, "a graph can free only its own memory")
    # A graph owns what was allocated in it, for each of its replays.
    if not stream.capture:
        streams.enqueue(stream, lambda: driver.simulator.free(address))
    give_back(driver, allocation, stream.last)


@call(needs="init")
def cuDeviceGetMemPool(driver, out, index):
    require(driver.settings.memory_pools, "this GPU has no memory pools", "NOT_SUPPORTED")
    put(out, driver.contexts[index].handle)


def pool_owner(driver, pool, key):
    is_known = key == int(cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    require(is_known, "the stand-in's pools have only a release threshold", "NOT_SUPPORTED")
    return driver.find(Context, pool)


@call(needs="init")
def cuMemPoolGetAttribute(driver, pool, key, out):
    put(out, pool_owner(driver, pool, key).release_threshold)


@call(needs="init")
def cuMemPoolSetAttribute(driver, pool, key, value):
    pool_owner(driver, pool, key).release_threshold = ctypes.c_uint64.from_address(value).value


@call()
def cuMemHostRegister(driver, context, address, nbytes, flags):
    streams.forbid_during_capture(driver)
    require(0 < address < HOST_END and nbytes and flags < 16, "not a range of host memory")
    for other in driver.allocations.values():
        apart = address + nbytes <= other.address or other.address + other.nbytes <= address
        require(apart, "a part is already registered", "HOST_MEMORY_ALREADY_REGISTERED")
    driver.simulator.register_host(address, nbytes)
    driver.allocations[address] = Allocation(context, address, nbytes, PINNED)


@call()
def cuMemHostUnregister(driver, context, address):
    streams.forbid_during_capture(driver)
    give_back(driver, owned(driver, address, [PINNED]))
    driver.simulator.unregister_host(address)


@call(needs="init")
def cuPointerGetAttribute(driver, out, key, address):
    allocation = holder(driver, address)
    if not allocation:
        raise Refusal("INVALID_VALUE")
    attributes = {
        "DEVICE_ORDINAL": (allocation.context.index, ctypes.c_int),
        "CONTEXT": (allocation.context.handle, ctypes.c_uint64),
        "DEVICE_POINTER": (address, ctypes.c_uint64),
    }
    name = cu.CUpointer_attribute(key).name.removeprefix("CU_POINTER_ATTRIBUTE_")
    require(name in attributes, f"the stand-in has no attribute {name}", "NOT_SUPPORTED")
    put(out, *attributes[name])


@call()
def cuMemcpyAsync(driver, context, to, source, nbytes, handle):
    stream = streams.find_stream(driver, context, handle)
    if not nbytes:
        return
    ends = [checked_range(driver, end, nbytes) for end in (to, source)]
    pageable_to, pageable_source = (not end for end in ends)
    # Pageable memory is read before the call returns, and written before it returns.
    staged = None
    if pageable_source and not stream.capture:
        staged = ctypes.create_string_buffer(ctypes.string_at(source, nbytes), nbytes)

    def copy():
        driver.simulator.copy(to, source if staged is None else ctypes.addressof(staged), nbytes)

    streams.enqueue(stream, copy, touching=[*filter(None, ends)])
    if pageable_to and not stream.capture:
        streams.complete(driver, stream.last)


@call()
def cuMemcpy(driver, context, to, source, nbytes):
    cuMemcpyAsync(driver, context, to, source, nbytes, 0)
    # From device to device, and from pageable memory, it may return before the bytes have landed.
    if any((side := holder(driver, end)) and side.kind != DEVICE for end in (to, source)):
        streams.cuStreamSynchronize(driver, context, 0)


@call()
def cuMemcpyHtoD(driver, context, to, source, nbytes):
    require(holder(driver, to) and source < HOST_END, "the copy is not from host to device")
    cuMemcpy(driver, context, to, source, nbytes)


@call()
def cuMemcpyDtoH(driver, context, to, source, nbytes):
    require(holder(driver, source) and to < HOST_END, "the copy is not from device to host")
    cuMemcpy(driver, context, to, source, nbytes)


def fill(width, driver, context, address, value, count, handle):
    stream = streams.find_stream(driver, context, handle)
    if count:
        target = checked_range(driver, address, width * count)
        require(target, "pageable memory cannot be filled")
        require(address % width == 0, f"the address is not a multiple of {width}")
        pattern = value.to_bytes(width, "little")
        write = functools.partial(driver.simulator.fill, address, pattern, count)
        streams.enqueue(stream, write, touching=[target])


@call()
def cuMemsetD8Async(*args):
    fill(1, *args)


@call()
def cuMemsetD16Async(*args):
    fill(2, *args)


@call()
def cuMemsetD32Async(*args):
    fill(4, *args)
