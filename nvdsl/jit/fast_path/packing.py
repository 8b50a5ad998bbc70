"""A kernel's parameters as one struct: what the layouts fix, then addresses, then numbers."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES, Device, LaunchShape
from nvdsl.jit.fast_path.binder import Unusual
from nvdsl.runtime.launch import keep
from nvdsl.runtime.tensor_maps import MappedArray, map_encoder
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation import direct
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import MapSpec, NumberSpec

Array = ArrayView | MappedArray

_NUMBER_CODES = {np.dtype(code): code for code in "?bhiqBHIQefd"}


class _Block:
    """Room for one launch's parameters, and the table of pointers into it."""

    def __init__(self, nbytes: int, offsets: Sequence[int]) -> None:
        self.memory = ctypes.create_string_buffer(nbytes)
        start = ctypes.addressof(self.memory)
        self._table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.address = ctypes.addressof(self._table)
        #: What `Packer.prepare` gave.
        self.queues: dict[Any, Callable[[], None]] = {}


def view_in(array: Array) -> ArrayView:
    return array._source if isinstance(array, MappedArray) else array


def extents_of(arrays: Sequence[Array]) -> bytes:
    """The parameters that do not depend on any address."""
    return b"".join(part for array in arrays for part in direct.extent_parameters(array))


def encoder_of(array: MappedArray) -> Callable[[int], bytes]:
    view = array._source
    return map_encoder(view.device, array._layout, view, view.address)


class Packer:
    """For one build on one device. It must pack `arguments` just as the general path does.

    `numbers` are as they will be given: Python's own, or bytes.
    """

    def __init__(
        self, device: Device, build: Build, arguments: Arguments, numbers: Sequence[Any]
    ) -> None:
        self.device, self._function = device, build.function_on(device)
        self.guards, self._shared_bytes = build.traced.guards, build.traced.dynamic_shared_bytes
        #: For each array, whether the kernel writes it.
        self.writes = [position in build.traced.written for position in arguments.arrays]
        packer, offsets = _packing(device, build, arguments, numbers)
        self.pack_into = packer.pack_into
        self.new_block = functools.partial(_Block, packer.size, offsets)
        #: A launch takes one for itself, since other threads run while the driver reads it.
        self.free_blocks: list[_Block] = []

    def prepare(self, block: _Block, key: Any, shape: LaunchShape, stream: int) -> Any:
        shared_bytes = max(shape.dynamic_shared_bytes, self._shared_bytes)
        shape = shape._replace(dynamic_shared_bytes=shared_bytes)
        queue = self.device.prepare(self._function, shape, block.address, stream)
        return keep(block.queues, key, queue)


def _packing(
    device: Device, build: Build, arguments: Arguments, numbers: Sequence[Any]
) -> tuple[struct.Struct, list[int]]:
    """The struct, and each parameter's offset in it."""
    specs, expected = build.traced.specs, direct.parameters(device, build, arguments)
    dtypes = [spec.dtype._numpy for spec in specs if isinstance(spec, NumberSpec)]
    codes = [
        f"{len(number)}s" if isinstance(number, bytes) else _NUMBER_CODES.get(dtype)
        for number, dtype in zip(numbers, dtypes, strict=False)
    ]
    # `struct` has no code for bf16 or fp8.
    if None in codes or len(numbers) != len(dtypes):
        raise Unusual
    arrays = [arguments.values[position] for position in arguments.arrays]
    extents = extents_of(arrays)
    places = [
        encoder_of(array)(array._source.address)
        if isinstance(array, MappedArray)
        else array.address
        for array in arrays
    ]
    head = f"={len(extents)}s" + "".join(
        f"{TENSOR_MAP_BYTES}s" if isinstance(place, bytes) else "q" for place in places
    )
    packer = struct.Struct(head + "".join(map(str, codes)))
    packed, offsets = packer.pack(extents, *places, *numbers), []
    ends = {"extents": 0, "places": len(extents), "numbers": struct.calcsize(head)}

    def take(section: str, parameter: bytes) -> None:
        if not packed.startswith(parameter, ends[section]):
            raise Unusual
        offsets.append(ends[section])
        ends[section] += len(parameter)

    for spec, (first, *rest) in zip(specs, expected, strict=True):
        take("numbers" if isinstance(spec, NumberSpec) else "places", first)
        if not isinstance(spec, NumberSpec | MapSpec):
            # A memref has its address twice.
            offsets.append(offsets[-1])
            del rest[0]
        for parameter in rest:
            take("extents", parameter)
    return packer, offsets
