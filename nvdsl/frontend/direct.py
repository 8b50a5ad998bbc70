"""A launch whose arrays are all on the device. Its host program would hold nothing else."""

from __future__ import annotations

import struct

import numpy as np

from nvdsl.frontend.arguments import Arguments
from nvdsl.frontend.builds import Build
from nvdsl.frontend.specs import ArraySpec, MapSpec
from nvdsl.runtime import tensor_maps
from nvdsl.runtime.device import Device, LaunchShape
from nvdsl.runtime.launch import PackedParameters

_I64, _I32 = struct.Struct("q").pack, struct.Struct("i").pack


def launch_directly(
    device: Device, build: Build, arguments: Arguments, shape: LaunchShape, stream: int
) -> None:
    packed: list[bytes] = []
    for spec, value in zip(build.traced.specs, arguments.values, strict=True):
        if isinstance(spec, ArraySpec):
            packed += map(_I64, (value.address, value.address, 0, *value.shape, *value.strides))
        elif isinstance(spec, MapSpec):
            view = value._source
            packed.append(tensor_maps.encode(device, spec.layout, view, view.address))
            packed += map(_I32, value.shape)
        else:
            with np.errstate(over="ignore"):
                packed.append(spec.dtype._numpy.type(value).tobytes())
    parameters = PackedParameters(packed)
    device.launch(build.function_on(device), shape, parameters.address, stream)
