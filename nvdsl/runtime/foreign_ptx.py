"""Launching PTX that another compiler made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from nvdsl.arch import target_of_ptx
from nvdsl.device import Device, Image, LaunchShape
from nvdsl.errors import ArgumentError, with_article
from nvdsl.runtime import abi, devices, launch, staging, tensor_maps
from nvdsl.runtime.arrays import allocate, view_of
from nvdsl.runtime.driver_maps import CUtensorMap
from nvdsl.runtime.observers import worker_for
from nvdsl.runtime.ordering import in_order
from nvdsl.runtime.ptx_entries import COMMENT, Entry, entries_of
from nvdsl.runtime.signatures import Dims, StreamLike
from nvdsl.runtime.views import ArrayView


class PtxKernel:
    """A kernel of a `PtxModule`, launched as `kernel[grid, block](*args)`."""

    def __init__(self, module: PtxModule, name: str, entry: Entry) -> None:
        self.name = name
        self._module, self._entry, self._parameters = module, entry, entry.parameters

    def __getitem__(self, subscript: tuple[Dims, Dims]) -> Callable[..., None]:
        grid, block = launch.grid_and_block(subscript)
        return self.configure(grid=grid, block=block)

    def configure(
        self,
        *,
        grid: Dims,
        block: Dims,
        cluster: Dims | None = None,
        stream: StreamLike = None,
        shared_bytes: int = 0,
    ) -> Callable[..., None]:
        shape = launch.geometry_of(grid, block, cluster or self._entry.cluster, shared_bytes).shape
        return functools.partial(self._launch, shape, stream)

    def _launch(self, shape: LaunchShape, stream: Any, *arguments: Any) -> None:
        if len(arguments) != len(self._parameters):
            raise ArgumentError(
                f"{self.name} has {len(self._parameters)} parameters, but got {len(arguments)}",
                "Pass one argument for each .param; None is a null pointer.",
            )
        fields: list[dict[int | None, Any]] = [
            dict(each) if isinstance(each, dict) else {None: each} for each in arguments
        ]
        slots, views, names, written = [], [], [], []
        for parameter, values in zip(self._parameters, fields, strict=True):
            for offset, value in values.items():
                name = parameter.name if offset is None else f"{parameter.name}+{offset}"
                is_map = isinstance(value, tensor_maps.MappedArray | CUtensorMap)
                if view := value._source if is_map else view_of(value, name):
                    slots.append((values, offset, parameter))
                    views.append(view)
                    names.append(name)
                    # A struct's fields are not followed through the code.
                    if offset is not None or parameter.name in self._entry.written:
                        written.append(view)
        device = launch.common_device(views, names) or devices.choose_for_target(
            self.name, self._module._target
        )
        gpu = devices.compiled_for(device)
        if shape.dynamic_shared_bytes > (limit := gpu.info.max_shared_bytes_per_block):
            raise ArgumentError(
                f"shared_bytes is {shape.dynamic_shared_bytes}, and the limit is {limit}",
                "Use smaller tiles or fewer stages.",
            )
        if 0 in shape.grid:
            return
        function = gpu.load(self._module._image, self.name)
        with (
            in_order(stream, device, views, written) as handle,
            staging.on_device(device, views, names, handle) as addresses,
        ):
            maps = []
            for (values, offset, parameter), view, address in zip(
                slots, views, addresses, strict=True
            ):
                if encoded := _encoded(values[offset], device, view, address):
                    values[offset] = encoded
                    if parameter.nbytes != abi.POINTER.dtype.itemsize:
                        continue
                    maps.append(_uploaded(values[offset], device, handle))
                    address = maps[-1].address
                values[offset] = abi.POINTER.pack(address)
            packed = abi.PackedParameters(
                [each.pack(values) for each, values in zip(self._parameters, fields, strict=True)]
            )
            with in_order(handle, device, maps) if maps else contextlib.nullcontext():
                worker_for(device).launch(function, shape, packed.address, handle)


def _encoded(value: Any, device: Device, view: ArrayView, address: int) -> bytes | None:
    """The bytes of either kind of tensor map."""
    if isinstance(value, tensor_maps.MappedArray):
        return tensor_maps.encode(device, value._layout, view, address)
    return value._encode(device, address) if isinstance(value, CUtensorMap) else None


def _uploaded(tensor_map: bytes, device: Device, stream: int) -> ArrayView:
    """For a `const CUtensorMap*`. Memsets, since a captured copy would reread host memory."""
    words = np.frombuffer(tensor_map, np.uint32)
    view = allocate(words.shape, words.dtype, device, stream)._view
    with in_order(stream, device, [view]):
        for at, word in enumerate(words):
            worker_for(device).fill(view.address + at * word.nbytes, word.tobytes(), 1, stream)
    return view


class PtxModule(Mapping[str, PtxKernel]):
    """The kernels of a piece of PTX, by name."""

    def __init__(self, text: str, dependent_launch: bool = False) -> None:
        self._image = Image(text, dependent_launch=dependent_launch)
        self._target = target_of_ptx(COMMENT.sub(" ", text))
        self._kernels = {name: PtxKernel(self, name, e) for name, e in entries_of(text).items()}
        if not self._kernels:
            # The simulator's parser can say on which line the text goes wrong.
            devices.simulator().load(self._image, "")

    def __getitem__(self, name: str) -> PtxKernel:
        if name not in self._kernels:
            raise _NoSuchKernel(
                f"the PTX has no kernel {name!r}", f"It has: {', '.join(self._kernels)}."
            )
        return self._kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)


class _NoSuchKernel(ArgumentError, KeyError):
    """Also a KeyError, as `in` and `get` of a mapping expect."""


def load_ptx(text: str, *, dependent_launch: bool = False) -> PtxModule:
    """Loads another compiler's PTX, as `cuModuleLoadData` does, for a GPU or for the simulator.

    Args:
        text: The PTX itself.
        dependent_launch: Lets a kernel that has `griddepcontrol.wait` start before the previous
            kernel ends.

    Returns:
        A module. `module[name][grid, block](*args)` launches a kernel, with an argument for each
        `.param`. An array is its address, and None a null pointer. A struct is a dict from byte
        offsets to fields, where a later field overwrites an earlier one.

    GPUs:
        Those that can run the PTX's `.target`.
    """
    if not isinstance(text, str):
        raise ArgumentError(
            f"load_ptx got {with_article(type(text).__name__)}",
            "Pass the PTX itself, as in path.read_text().",
        )
    return PtxModule(text.removeprefix("\ufeff"), dependent_launch)
