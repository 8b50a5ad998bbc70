"""Bytes, and the global allocations that are made of them."""

from __future__ import annotations

import ctypes
from bisect import bisect_right, insort
from operator import attrgetter

import numpy as np

from nvdsl.errors import ArgumentError, DeviceError
from nvdsl.sim.hardware import DEVICE_START, HEAP_START, WINDOW_BYTES
from nvdsl.sim.ptx.scalars import Array, round_up

#: The driver rounds allocations up to this, so a small overrun seldom faults on a GPU.
_PADDING = 512
_start = attrgetter("start")


def host_bytes(address: int, nbytes: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


class Segment:
    """A run of bytes in some state space."""

    def __init__(self, nbytes: int, written: bool = True, data: Array | None = None) -> None:
        self.data = np.zeros(round_up(nbytes, 16), np.uint8) if data is None else data
        #: 1 for each byte that holds a defined value; None when that is all of them.
        self.written = None if written else np.zeros(len(self.data), np.uint8)
        #: For the other bytes, the marks of undefined values that were stored there.
        self.marks: Array | None = None

    def flags(self) -> Array:
        if self.written is None:
            self.written = np.ones(len(self.data), np.uint8)
        return self.written

    def store_marks(self, offsets: Array, marks: Array) -> None:
        if self.marks is None:
            self.marks = np.zeros(len(self.data), int)
        self.marks[offsets] = marks
        self.flags()[offsets] = marks == 0


class Allocation(Segment):
    def __init__(
        self, start: int, nbytes: int, name: str, written: bool, data: Array | None = None
    ) -> None:
        super().__init__(round_up(nbytes, _PADDING) + _PADDING, written, data)
        self.start = start
        self.end = start + nbytes
        #: The address of `data[0]`. Registered host memory need not start on 16 bytes.
        self.origin = start & -16
        #: How far an overrun can go without harm to the host.
        self.padded_end = self.origin + len(self.data) if self.data.flags.owndata else self.end
        self.name = name or f"the allocation at {start:#x}"
        #: By stream, the last task that may have used this memory before the pool gave it out.
        self.last_users: dict[int, int] = {}

    def mark_written(self, low: int, high: int) -> None:
        if high - low == self.end - self.start:
            self.written = None
        elif self.written is not None:
            self.written[low:high] = 1


class Heap:
    """Addresses are never reused and lie far apart, so a stray pointer hits nothing."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocations: list[Allocation] = []
        self._next = HEAP_START
        self._used = 0

    def _reserve(self, nbytes: int) -> None:
        if nbytes < 0:
            raise ArgumentError(f"cannot allocate {nbytes} bytes")
        if self._used + nbytes > self.capacity:
            free = self.capacity - self._used
            raise DeviceError(f"out of memory: {nbytes} bytes were asked for and {free} are free")

    def _add(self, allocation: Allocation) -> Allocation:
        self._used += allocation.end - allocation.start
        insort(self.allocations, allocation, key=_start)
        return allocation

    def allocate(
        self, nbytes: int, name: str, written: bool = False, managed: bool = False
    ) -> Allocation:
        self._reserve(nbytes)
        try:
            if managed:
                return self._add(_managed(nbytes, name))
            allocation = self._add(Allocation(self._next, nbytes, name, written))
        except MemoryError:
            raise DeviceError(f"out of memory: the host cannot spare {nbytes} bytes") from None
        self._next += round_up(nbytes, WINDOW_BYTES) + WINDOW_BYTES
        return allocation

    def adopt(self, address: int, nbytes: int) -> None:
        """Lets kernels reach host memory."""
        before = self.at_or_below(address + nbytes - 1)
        if nbytes <= 0 or not 0 < address < DEVICE_START or (before and before.end > address):
            raise DeviceError(f"{nbytes} bytes at {address:#x} are not unregistered host memory")
        data = host_bytes(address & -16, round_up(nbytes + address % 16, 16))
        self._add(Allocation(address, nbytes, f"host memory at {address:#x}", True, data))

    def starting_at(self, address: int) -> Allocation:
        allocation = self.at_or_below(address)
        if allocation is None or allocation.start != address:
            raise DeviceError(f"{address:#x} is not the start of a live allocation")
        return allocation

    def release(self, allocation: Allocation) -> None:
        self.allocations.remove(allocation)
        self._used -= allocation.end - allocation.start

    def at_or_below(self, address: int) -> Allocation | None:
        index = bisect_right(self.allocations, address, key=_start)
        return self.allocations[index - 1] if index else None

    def nearest(self, address: int) -> Allocation | None:
        """The allocation that a stray address was most likely meant for."""
        index = bisect_right(self.allocations, address, key=_start)
        near = [
            (max(each.start - address, address - each.end), each.start, each)
            for each in self.allocations[max(index - 1, 0) : index + 1]
        ]
        return min(near)[2] if near and min(near)[0] < WINDOW_BYTES // 2 else None

    def locate(self, address: int, nbytes: int) -> tuple[Allocation | None, int]:
        """The allocation that holds a copy's range and the offset in it; None for the host's."""
        allocation = self.at_or_below(address)
        if allocation and address + nbytes <= allocation.end:
            return allocation, address - allocation.origin
        if 0 < address < DEVICE_START:
            return None, 0
        raise DeviceError(f"{nbytes} bytes at {address:#x} do not lie within one live allocation")


def _managed(nbytes: int, name: str) -> Allocation:
    padded = round_up(nbytes, _PADDING) + _PADDING
    raw = np.zeros(padded + 256, np.uint8)
    data = raw[-raw.ctypes.data % 256 :][:padded]
    # The host's writes cannot be seen, so all of it counts as written.
    allocation = Allocation(data.ctypes.data, nbytes, name, True, data)
    allocation.padded_end = allocation.start + padded
    return allocation
