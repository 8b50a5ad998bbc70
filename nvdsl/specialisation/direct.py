"""A launch whose arrays are all on the device. Its host program would hold nothing else."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from nvdsl.device import Device, LaunchShape
from nvdsl.runtime.launch import PackedParameters
from nvdsl.runtime.tensor_maps import MappedArray, encode
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import NumberSpec

_I64, _I32 = struct.Struct("q").pack, struct.Struct("i").pack


def extent_parameters(array: ArrayView | MappedArray) -> list[bytes]:
    if isinstance(array, ArrayView):
        return list(map(_I64, (0, *array.shape, *array.strides)))
    return list(map(_I32, array.shape))


def array_parameters(device: Device, array: ArrayView | MappedArray) -> list[bytes]:
    if isinstance(array, ArrayView):
        return [_I64(array.address)] * 2 + extent_parameters(array)
    view = array._source
    return [encode(device, array._layout, view, view.address), *extent_parameters(array)]


def parameters(device: Device, build: Build, arguments: Arguments) -> list[list[bytes]]:
    """For each run-time argument, the values of its `.param`s."""
    with np.errstate(over="ignore"):
        return [
            [spec.dtype._numpy.type(value).tobytes()]
            if isinstance(spec, NumberSpec)
            else array_parameters(device, value)
            for spec, value in zip(build.traced.specs, arguments.values, strict=True)
        ]


def launch_directly(
    device: Device, build: Build, arguments: Arguments, shape: LaunchShape, stream: int
) -> None:
    packed = PackedParameters([*itertools.chain(*parameters(device, build, arguments))])
    device.launch(build.function_on(device), shape, packed.address, stream)
