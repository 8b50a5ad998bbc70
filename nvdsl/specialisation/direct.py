"""A launch whose arrays are all on the device. Its host program would hold nothing else."""

from __future__ import annotations

from typing import Any

from nvdsl.device import Device, LaunchShape
from nvdsl.runtime import abi
from nvdsl.runtime.tensor_maps import MappedArray, encode
from nvdsl.runtime.views import ArrayView
from nvdsl.specialisation.arguments import Arguments
from nvdsl.specialisation.builds import Build
from nvdsl.specialisation.specs import Spec


def extent_parameters(array: ArrayView | MappedArray) -> list[bytes]:
    fields = (abi.memref if isinstance(array, ArrayView) else abi.tensor_map)(len(array.shape))
    strides = getattr(array, "strides", None)
    values = abi.fill(fields, offset=0, size=array.shape, map_size=array.shape, stride=strides)
    return [f.pack(value) for f, value in zip(fields, values, strict=True) if value is not None]


def _values(device: Device, spec: Spec, value: Any) -> list[Any]:
    if isinstance(value, ArrayView):
        return abi.memref_values(value.address, 0, value.shape, value.strides)
    if isinstance(value, MappedArray):
        descriptor = encode(device, value._layout, value._source, value._source.address)
        return abi.fill(spec.fields, descriptor=descriptor, map_size=value.shape)
    return [value]


def parameters(device: Device, build: Build, arguments: Arguments) -> list[list[bytes]]:
    """For each run-time argument, the values of its `.param`s."""
    return [
        list(map(abi.Field.pack, spec.fields, _values(device, spec, value)))
        for spec, value in zip(build.traced.specs, arguments.values, strict=True)
    ]


def launch_directly(
    device: Device, build: Build, arguments: Arguments, shape: LaunchShape, stream: int
) -> None:
    packed = abi.PackedParameters(
        [p for each in parameters(device, build, arguments) for p in each]
    )
    device.launch(build.function_on(device), shape, packed.address, stream)
