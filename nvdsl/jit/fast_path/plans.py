"""A plan: the allocations and launches of one call, to be replayed on other addresses."""

from __future__ import annotations

import array
import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.device import Device, LaunchShape
from nvdsl.frontend.captured_state.guards import Guards
from nvdsl.runtime import abi
from nvdsl.runtime.arrays import empty_like, require_view, same_kind
from nvdsl.runtime.launch import Geometry, cache_put, is_plain_tensor
from nvdsl.runtime.ordering import in_order
from nvdsl.runtime.tensor_maps import EncodedMaps, MappedArray, encoded_maps_of
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.direct_launch import field_values
from nvdsl.specialisation.specs import NumberSpec

_ADDRESS_BYTES = abi.POINTER.dtype.itemsize
_STRUCT_CODES = {np.dtype(code): code for code in "?bhiqBHIQefd"}


class Unsupported(Exception):
    """Only the general path can make this call."""


class Launch(NamedTuple):
    device: Device
    build: Build
    shape: LaunchShape
    #: The run-time arguments. A number is None if it comes with each call.
    values: Sequence[Any]

    @property
    def views(self) -> list[ArrayView]:
        return [view_in(each) for each in self.values if isinstance(each, ArrayView | MappedArray)]


def view_in(array: Any) -> ArrayView:
    return array._source if isinstance(array, MappedArray) else require_view(array)


class Plan:
    """The parameters of all its launches lie in one buffer, a `Frame`, that each call fills in.

    First come the addresses of the call's arrays and of the `new` ones that it allocates. Then come
    the call's numbers, and `constants`: the sizes, the strides and the tensor maps.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        slots: Iterable[int],
        writes: Sequence[bool],
        current_stream: Callable[[], int | None] | None,
        guards: Sequence[Guards],
        number_types: Sequence[type] = (),
        new: Sequence[tuple[tuple[int, ...], np.dtype[Any]]] = (),
        has_result: bool = False,
    ) -> None:
        """`slots` says which of those addresses each array of each launch has."""
        self.device = launches[0].device
        #: For each of the call's arrays.
        self.writes = tuple(writes)
        #: Gives the stream that needs no ordering, if there is one.
        self.current_stream = current_stream
        #: Whether the state that the traces captured is unchanged.
        self.is_current = _all_of([each.hold for each in guards])
        #: A result is the first new array.
        self._new, self.has_result = new, has_result
        #: The idle ones. Other threads run while the driver reads a frame, so each call takes one.
        self.frames: list[Frame] = []

        layout, numbers = f"{len(writes)}q{len(new) * _ADDRESS_BYTES}x", []
        specs = (spec for spec in launches[0].build.traced.specs if isinstance(spec, NumberSpec))
        for kind, spec in zip(number_types, specs, strict=False):
            layout += _struct_code(kind, spec.dtype._numpy)
            numbers.append(struct.calcsize(layout) - spec.dtype.itemsize)
        self.nbytes, self.constants = struct.calcsize(layout), b""
        self._maps: list[tuple[EncodedMaps, int, slice]] = []
        remaining = iter(slots), iter(numbers)
        #: Each launch's function and shape, and the offset of each of its parameters.
        self.launches = [
            (each.build.function_on(each.device), each.shape, [*self._place(each, *remaining)])
            for each in launches
        ]
        self.pack_into = struct.Struct(f"{layout}{len(self.constants)}s").pack_into
        self.is_incomplete = bool(self._maps or new)

    def _place(self, launch: Launch, slots: Iterator[int], numbers: Iterator[int]) -> Iterator[int]:
        """Gives the offset of each parameter, and adds those that are constant."""
        for spec, argument in zip(launch.build.traced.specs, launch.values, strict=True):
            if argument is None:
                yield next(numbers)
                continue
            slot = 0 if isinstance(spec, NumberSpec) else next(slots)
            values = field_values(launch.device, spec, argument)
            for field, value in zip(spec.fields, values, strict=True):
                if field.role == "address":
                    yield slot * _ADDRESS_BYTES
                    continue
                yield (start := self.nbytes)
                self.constants += field.pack(value)
                self.nbytes += field.dtype.itemsize
                if field.role == "descriptor":
                    view = argument._source
                    maps = encoded_maps_of(launch.device, argument._layout, view, view.address)
                    self._maps.append((maps, slot, slice(start, self.nbytes)))

    def complete(self, memory: memoryview, like: Any, addresses: tuple[int, ...]) -> Sequence[Any]:
        """Allocates the new arrays, which it returns, and patches the tensor maps' addresses."""
        arrays: tuple[Any, ...] = ()
        for shape, dtype in self._new:
            allocated, address = _allocate(like, shape, dtype)
            struct.pack_into("q", memory, len(addresses) * _ADDRESS_BYTES, address)
            arrays, addresses = (*arrays, allocated), (*addresses, address)
        for maps, slot, place in self._maps:
            memory[place] = maps.by_address.get(addresses[slot]) or maps.at(addresses[slot])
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
        return [same_kind(new[0], like)] if self.has_result else new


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


def _all_of(tests: Sequence[Callable[[], bool]]) -> Callable[[], bool]:
    return tests[0] if len(tests) == 1 else lambda: all(test() for test in tests)


def _struct_code(kind: type, dtype: np.dtype[Any]) -> str:
    """For a number of type `kind` that a kernel takes as `dtype`. NumPy's come as their bytes."""
    if issubclass(kind, np.generic):
        if np.dtype(kind) == dtype:
            return f"{dtype.itemsize}s"
    elif dtype in _STRUCT_CODES:
        return _STRUCT_CODES[dtype]
    raise Unsupported


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _allocate(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, int]:
    """`empty_like`, and the address of its result."""
    if is_plain_tensor(like):
        tensor = like.new_empty(shape, dtype=_torch_dtype(dtype))
        return tensor, tensor.data_ptr()
    result = empty_like(like, shape, dtype)
    return result, require_view(result).address
