"""A plan: the allocations and launches of one call, to be replayed on other addresses."""

from __future__ import annotations

import array
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.device import Device, LaunchShape
from nvdsl.runtime import abi
from nvdsl.runtime.arrays import require_view, same_kind
from nvdsl.runtime.launch import Geometry, cache_put
from nvdsl.runtime.ordering import common_stream, in_order
from nvdsl.runtime.tensor_maps import EncodedMaps, MappedArray, encoded_maps_of
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.direct_launch import field_values
from nvdsl.specialisation.specs import NumberSpec, Spec

_ADDRESS_BYTES = abi.POINTER.dtype.itemsize
_store_address = struct.Struct("q").pack_into
_STRUCT_CODES = {np.dtype(code): code for code in "?bhiqBHIQefd"}


class Unsupported(Exception):
    """Only the general path can make this call."""


class Launch(NamedTuple):
    device: Device
    build: Build
    shape: LaunchShape
    #: The run-time arguments.
    values: Sequence[Any]


#: From the call's first array, gives a new array and its address.
Allocator = Callable[[Any], tuple[Any, int]]
#: A layout's tensor maps, the slot of the address that it takes, and its place in the frame.
_Map = tuple[EncodedMaps, int, slice]


def view_in(array: Any) -> ArrayView:
    return array._source if isinstance(array, MappedArray) else require_view(array)


class Plan:
    """The parameters of all its launches lie in one buffer, a `Frame`, that each call fills in.

    First come slots for addresses: of the call's arrays, of those that it allocates, and of views
    that start inside either. Then come the call's numbers, and the constants that `bind` gives:
    sizes, strides and tensor maps.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        slots: Iterable[int],
        writes: Sequence[bool],
        is_current: Callable[[], bool],
        number_types: Sequence[type] = (),
        allocators: Sequence[Allocator] = (),
        inner_views: Sequence[tuple[int, int]] = (),
        result_count: int = 0,
        returned: Callable[[Sequence[Any], Any], Any] | None = None,
    ) -> None:
        """`slots` has one for each array of each launch, and `writes` for each of the call."""
        self.device, self.writes = launches[0].device, tuple(writes)
        #: Whether the state that the traces captured is unchanged.
        self.is_current = is_current
        #: The results are the first new arrays. `returned` takes those, and the call's `out`.
        self.allocators, self.result_count, self.returned = allocators, result_count, returned
        #: For each, an earlier slot and the bytes from its address.
        self.inner_views = inner_views
        #: The idle ones. Other threads run while the driver reads a frame, so each call takes one.
        self.frames: list[Frame] = []

        later_slots = len(allocators) + len(inner_views)
        layout, numbers = f"{len(writes)}q{later_slots * _ADDRESS_BYTES}x", []
        specs = (spec for spec in launches[0].build.traced.specs if isinstance(spec, NumberSpec))
        for kind, spec in zip(number_types, specs, strict=False):
            layout += _struct_code(kind, spec.dtype._numpy)
            numbers.append(struct.calcsize(layout) - spec.dtype.itemsize)
        self.nbytes = start = struct.calcsize(layout)
        self._bound_specs: list[Spec] = []
        self._map_places: list[tuple[int, slice]] = []
        remaining = iter(slots), iter(numbers)
        #: Each launch's function and shape, and the offset of each of its parameters.
        self.launches = [
            (build.function_on(device), shape, [*self._place(build.traced.specs, *remaining)])
            for device, build, shape, _ in launches
        ]
        self.pack_into = struct.Struct(f"{layout}{self.nbytes - start}s").pack_into

    def _place(
        self, specs: Iterable[Spec], slots: Iterator[int], numbers: Iterator[int]
    ) -> Iterator[int]:
        """Gives the offset of each parameter, and makes room among the constants."""
        for spec in specs:
            if isinstance(spec, NumberSpec) and (offset := next(numbers, None)):
                yield offset
                continue
            self._bound_specs.append(spec)
            slot = 0 if isinstance(spec, NumberSpec) else next(slots)
            for field in spec.fields:
                start, self.nbytes = self.nbytes, self.nbytes + field.dtype.itemsize
                yield slot * _ADDRESS_BYTES if field.role == "address" else start
                if field.role == "descriptor":
                    self._map_places.append((slot, slice(start, self.nbytes)))

    def bind(self, arguments: Sequence[Any], views: Sequence[ArrayView]) -> tuple[Any, ...]:
        """What the cache holds for arrays of these sizes and strides.

        `arguments` are those of all the launches, less the numbers that come with each call.
        """
        constants, maps = b"", list[_Map]()
        for spec, value in zip(self._bound_specs, arguments, strict=True):
            constants += abi.pack(spec.fields, field_values(self.device, spec, value))
            if isinstance(value, MappedArray):
                view = value._source
                encoded = encoded_maps_of(self.device, value._layout, view, view.address)
                maps.append((encoded, *self._map_places[len(maps)]))
        return self, constants, maps, common_stream(views)

    def complete(
        self, memory: memoryview, maps: list[_Map], like: Any, addresses: tuple[int, ...]
    ) -> Sequence[Any]:
        """Allocates the new arrays, which it returns, and patches the tensor maps' addresses."""
        arrays: tuple[Any, ...] = ()
        for allocate in self.allocators:
            allocated, address = allocate(like)
            _store_address(memory, len(addresses) * _ADDRESS_BYTES, address)
            arrays += (allocated,)
            addresses += (address,)
        for slot, offset in self.inner_views:
            _store_address(memory, len(addresses) * _ADDRESS_BYTES, addresses[slot] + offset)
            addresses += (addresses[slot] + offset,)
        for encoded, slot, place in maps:
            memory[place] = encoded.by_address.get(addresses[slot]) or encoded.at(addresses[slot])
        return arrays

    def launch_in_order(
        self,
        frame: Frame,
        geometry: Geometry | None,
        stream: Any,
        like: Any,
        given: Sequence[Any],
        new: Sequence[Any],
    ) -> Sequence[Any]:
        """For arrays whose other work may be on other streams."""
        views = [*map(view_in, given), *map(view_in, new)]
        written = [view for view, writes in zip(views, self.writes, strict=False) if writes]
        with in_order(stream, self.device, views, written) as handle:
            frame.launch(geometry, handle)
        return [same_kind(result, like) for result in new[: self.result_count]]


class Frame:
    """Room for one call's parameters, and the launches that read them there."""

    def __init__(self, plan: Plan) -> None:
        self.memory, self._device = memoryview(bytearray(plan.nbytes)), plan.device
        #: By geometry and stream.
        self.launchers: dict[tuple[Geometry | None, int], Callable[[], None]] = {}
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._launches = [
            (function, shape, array.array("Q", [start + offset for offset in offsets]))
            for function, shape, offsets in plan.launches
        ]

    def launch(self, geometry: Geometry | None, stream: int) -> None:
        (self.launchers.get(key := (geometry, stream)) or self.prepare(key))()

    def prepare(self, key: tuple[Geometry | None, int]) -> Callable[[], None]:
        geometry, stream = key
        steps = [
            self._device.prepare(
                function,
                shape._replace(grid=geometry.shape.grid) if geometry else shape,
                pointers.buffer_info()[0],
                stream,
            )
            for function, shape, pointers in self._launches
        ]
        launcher = steps[0] if len(steps) == 1 else functools.partial(_each, steps)
        return cache_put(self.launchers, key, launcher)


def _each(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()


def _struct_code(kind: type, dtype: np.dtype[Any]) -> str:
    """For a number of type `kind` that a kernel takes as `dtype`. NumPy's come as their bytes."""
    if issubclass(kind, np.generic):
        if np.dtype(kind) == dtype:
            return f"{dtype.itemsize}s"
    elif dtype in _STRUCT_CODES:
        return _STRUCT_CODES[dtype]
    raise Unsupported
