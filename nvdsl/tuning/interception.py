"""Calling a function so that its launches go to a callback, and its arrays stay as they were.

Copies and fills go to an `Overlay`. They are real only in arrays that the call itself makes, since
the function may keep those.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES, Device, Image, LaunchShape, TensorMapFields, Worker
from nvdsl.errors import ArgumentError, Error
from nvdsl.estimator.launches import KernelLaunch
from nvdsl.runtime import abi, printing
from nvdsl.runtime.allocations import Allocation
from nvdsl.runtime.devices import compiled_for, describe
from nvdsl.runtime.observers import Observer, current_observer, observed_by
from nvdsl.runtime.ptx_entries import Entry, entries_of
from nvdsl.runtime.views import ArrayView
from nvdsl.sim.memory.heap import host_bytes
from nvdsl.tuning.overlay import Array, Overlay, Patch, Unknown
from nvdsl.tuning.small_launches import SmallLaunch

#: The host may reuse what it uploads, so up to this much is saved. More is read where it lies.
_SAVED_BYTES = 16 << 20
#: Python's reads of other libraries' arrays cannot be seen, so a loop on one may never end.
MAX_UNGUARDED_WRITES = 1000
_ADDRESS_BYTES = abi.POINTER.dtype.itemsize

_entries: weakref.WeakKeyDictionary[Image, dict[str, Entry]] = weakref.WeakKeyDictionary()


class Interception(Observer):
    intercepts = True

    def __init__(self, on_launch: Callable[[KernelLaunch], object]) -> None:
        self._on_launch = on_launch
        #: By owner and range, each array that the work has used.
        self._held: dict[tuple[int, int, int], ArrayView] = {}
        self._maps: dict[bytes, TensorMapFields] = {}
        self.memory = Overlay(maps=self._maps, owners=self._held)
        if isinstance(outer := current_observer(), Interception):
            self._maps |= outer._maps
            self.memory = dataclasses.replace(outer.memory, maps=self._maps, owners=self._held)
        self._new: dict[Allocation, ArrayView] = {}
        #: Those of the launch, host program or copy that is being queued.
        self._views: Sequence[ArrayView] = ()
        self._written: Sequence[ArrayView] = ()
        self._failure: Error | None = None
        self._awaited: set[Device] = set()
        self.streams: set[tuple[Device, int]] = set()
        self.moves = self.unguarded_writes = 0
        #: Whether a tuned call took a configuration that no measurement chose.
        self.is_untuned = False

    def run(self, function: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._mark_uncomputed)
            stack.enter_context(observed_by(self))
            stack.enter_context(printing.muted())
            if torch := sys.modules.get("torch"):
                # A backward pass on a GPU would launch from a thread of PyTorch's.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            function()
        # The function has caught it, and a launch is missing.
        if self._failure:
            raise self._failure

    def release(self) -> None:
        """Lets the arrays go now. The traces' cycles would keep them until a collection."""
        self._held.clear()
        self._new.clear()
        self._views = self._written = ()

    def _mark_uncomputed(self) -> None:
        for allocation, view in self._new.items():
            for piece in self.memory.pieces(_real(view)):
                if isinstance(piece.content, Unknown) and piece.content.kernel:
                    allocation.mark_uncomputed(piece.content.kernel)

    def worker_for(self, device: Device) -> Worker:
        return _Worker(self, device)

    def allocated(self, view: ArrayView) -> None:
        self._new[view.owner] = view
        self.write(Patch(view.low, view.high, Unknown()))

    def encoded(self, tensor_map: bytes, fields: TensorMapFields) -> None:
        self._maps[tensor_map] = fields

    def will_use(
        self, device: Device, views: Sequence[ArrayView], written: Sequence[ArrayView], stream: int
    ) -> None:
        if device not in self._awaited:
            self._refuse_second_simulator(device)
            self._awaited.add(device)
            device.synchronize()
        # Where arrays overlap, the largest is the extent.
        for view in sorted(views, key=lambda view: view.high - view.low):
            key = id(view.owner), view.low, view.high
            kernel = view.owner.uncomputed_by if isinstance(view.owner, Allocation) else ""
            if kernel and key not in self._held:
                self.write(Patch(view.low, view.high, Unknown(kernel)))
            self._held[key] = view
            if view.device:
                self.memory = self.memory.with_array(_real(view))
        self._views, self._written = views, written
        if any(not isinstance(view.owner, Allocation) for view in written):
            self.count_unguarded_write()

    def _refuse_second_simulator(self, device: Device) -> None:
        """Two give out the same addresses, and the overlay has one space."""
        for other in self._awaited:
            if device.info.kind == other.info.kind == "sim":
                raise ArgumentError(
                    f"the function works on both {describe(other)} and {describe(device)}",
                    "Keep the arrays of one estimate on one of them.",
                )

    def exported(self) -> None:
        self.count_unguarded_write()

    def note_untuned(self) -> None:
        self.is_untuned = True

    def count_unguarded_write(self) -> None:
        self.unguarded_writes += 1
        if self.unguarded_writes > MAX_UNGUARDED_WRITES:
            raise ArgumentError(
                f"the function writes NumPy's or another library's arrays more than "
                f"{MAX_UNGUARDED_WRITES:,} times, and an estimate runs no kernel, so a loop that "
                "waits for a result would never end",
                "Estimate one step of the loop.",
            )

    def write(self, patch: Patch) -> None:
        if patch.low < patch.high:
            self.memory = self.memory.with_patches(patch.low, patch.high, patch)

    def is_real(self, low: int, high: int) -> bool:
        """Whether a write is to happen: to a new array, or to the host's buffer for a read."""
        if any(view.low <= low < max(view.high, view.low + 1) for view in self._new.values()):
            return True
        return not (_meets(self._views, low, high) or self.memory.array_at(low))

    def is_idle(self, low: int, high: int) -> bool:
        """Whether a write only brings back a host array that the kernel did not change."""
        return not (_meets(self._written, low, high) or self.memory.array_at(low))

    def uncover(self, low: int, high: int) -> None:
        """Before a real write. What was copied from those bytes is lost."""
        self.memory = self.memory.with_patches(low, high)
        for each in self.memory.patches:
            if isinstance(each.content, Device):
                lost = each.cut(low + each.origin, high + each.origin)
                self.write(lost._replace(content=Unknown()))

    def launch(self, function: Any, shape: LaunchShape, pointers: int, gpu: Device) -> None:
        image, name = function.image, function.name
        if image not in _entries:
            _entries[image] = entries_of(image.ptx)
        entry = _entries[image][name]
        table = (ctypes.c_void_p * len(entry.parameters)).from_address(pointers or 0)
        parameters = tuple(map(ctypes.string_at, table, (p.nbytes for p in entry.parameters)))
        if entry.cluster:
            x, y, z, *_ = *entry.cluster, 1, 1
            shape = shape._replace(cluster=(x, y, z))
        launch = KernelLaunch(name, image, shape, parameters, self.memory)
        try:
            with observed_by(None):
                self._on_launch(launch)
        except Error as error:
            self._failure = error
            raise
        small = SmallLaunch.of(launch, self.memory, gpu.info)
        results = Unknown(name, small.read if small else None)
        for parameter, value in zip(entry.parameters, parameters, strict=True):
            for address in self._addresses_in(value) if parameter.name in entry.written else ():
                if array := self._array_from(address):
                    self.write(Patch(array.low, array.high, results))

    def _array_from(self, address: int) -> Patch | None:
        given = (view for view in self._views if view.device and view.address == address)
        largest = max(given, key=lambda view: view.high - view.low, default=None)
        return _real(largest) if largest else self.memory.array_at(address)

    def _addresses_in(self, parameter: bytes) -> Iterator[int]:
        """Its words, and the arrays of the tensor maps that it holds or points to."""
        for at in range(0, len(parameter) - _ADDRESS_BYTES + 1, _ADDRESS_BYTES):
            word = int.from_bytes(parameter[at : at + _ADDRESS_BYTES], "little", signed=True)
            encoded = parameter[at : at + TENSOR_MAP_BYTES]
            if len(self.memory.extent(word) or ()) == TENSOR_MAP_BYTES:
                pointed_to = self.memory.read(np.array([word]), TENSOR_MAP_BYTES)
                encoded = encoded if pointed_to is None else pointed_to.tobytes()
            yield fields.address if (fields := self._maps.get(encoded)) else word


class _Worker:
    def __init__(self, interception: Interception, device: Device) -> None:
        self._owner, self._device = interception, device

    def alloc(self, nbytes: int, name: str = "", stream: int | None = None) -> int:
        address = self._device.alloc(nbytes, name, stream)
        buffer = Patch(address, address + nbytes, Unknown())
        self._owner.memory = self._owner.memory.with_array(buffer)
        self._owner.write(buffer)
        return address

    def free(self, address: int, stream: int | None = None) -> None:
        if buffer := (memory := self._owner.memory).array_at(address):
            self._owner.memory = memory.without_array(address).with_patches(address, buffer.high)
        self._device.free(address, stream)

    def fill(self, address: int, pattern: bytes, count: int, stream: int = 0) -> None:
        end = address + len(pattern) * count
        self._put(Patch(address, end, np.frombuffer(pattern, np.uint8), address), stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: int = 0) -> None:
        memory, end = self._owner.memory, source + nbytes
        if memory.array_at(source):
            real = Patch(source, end, self._device)
        else:
            data = host_bytes(source, nbytes)
            real = Patch(source, end, data.copy() if nbytes <= _SAVED_BYTES else data, source)
        for piece in memory.pieces(real):
            self._put(piece.moved(destination - source), stream)

    def _put(self, patch: Patch, stream: int) -> None:
        low, high, content, origin = patch
        self._owner.moves += 1
        if not self._owner.is_real(low, high):
            if not self._owner.is_idle(low, high):
                self._owner.write(patch)
        elif not isinstance(content, Unknown):
            self._owner.uncover(low, high)
            if isinstance(content, Device):
                self._device.copy(low, low - origin, high - low, stream)
            elif content.size == 1 and self._owner.memory.array_at(low):
                self._device.fill(low, content.tobytes(), high - low, stream)
            else:
                data = _repeated(content, low - origin, high - low)
                self._device.copy(low, data.ctypes.data, data.size, stream)
            self._device.synchronize(stream)
        elif self._owner.memory.array_at(low):
            self._owner.write(patch)
        else:
            writer = f"`{content.kernel}` is to write" if content.kernel else "nothing has written"
            raise ArgumentError(
                f"the host reads an array that {writer}, and an estimate runs no kernel",
                "Leave the read out of the function. If it steers a loop, estimate one step.",
            )

    def launch(self, function: Any, shape: LaunchShape, parameters: int, stream: int = 0) -> None:
        # These refuse what the launch would.
        (gpu := compiled_for(self._device)).max_resident_blocks(function, shape)
        if function.attributes.cooperative:
            gpu.require_resident(function, shape)
        self._owner.streams.add((self._device, stream))
        self._owner.launch(function, shape, parameters, gpu)


def _real(view: ArrayView) -> Patch:
    assert view.device is not None
    return Patch(view.low, view.high, view.device)


def _meets(views: Sequence[ArrayView], low: int, high: int) -> bool:
    return any(view.low < high and low < view.high for view in views)


def _repeated(data: Array, start: int, nbytes: int) -> Array:
    if start + nbytes <= data.size:
        return data[start : start + nbytes]
    return np.resize(np.roll(data, -start), nbytes)


def launches_of(function: Callable[[], object]) -> list[KernelLaunch]:
    """What a call would launch. Each launch's memory keeps its arrays alive."""
    launches: list[KernelLaunch] = []
    Interception(launches.append).run(function)
    return launches
