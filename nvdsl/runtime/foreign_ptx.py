"""Launching PTX that another compiler made."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nvdsl.arch import target_of_ptx
from nvdsl.device import Device, Image, LaunchShape
from nvdsl.errors import ArgumentError, CompileError, with_article
from nvdsl.runtime import abi, devices, launch, staging, tensor_maps
from nvdsl.runtime.arrays import allocate, view_of
from nvdsl.runtime.ordering import in_order
from nvdsl.runtime.ptx_writes import written_names
from nvdsl.runtime.signatures import Dims, StreamLike
from nvdsl.runtime.views import ArrayView

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_PARAMETER = re.compile(r"\.(bf|[bsuf])(8|16|32|64|128)\b.*?([\w$%]+)\s*(?:\[\s*(\d+)\s*\])?\s*$")
_CLUSTER = re.compile(r"\.reqnctapercluster\s+(\d+(?:\s*,\s*\d+)*)")
_FLOATS = {
    ("f", 2): np.float16,
    ("bf", 2): ml_dtypes.bfloat16,
    ("f", 4): np.float32,
    ("f", 8): np.float64,
}


class _Parameter(NamedTuple):
    name: str
    #: PTX's letter for the type: b, s, u, f or bf.
    kind: str
    nbytes: int

    def pack(self, fields: Mapping[int | None, Any]) -> bytes:
        """From a struct's fields by their offsets, or from one whole value under None."""
        if None in fields:
            return self._pack_whole(fields[None])
        struct = bytearray(self.nbytes)
        for offset, value in fields.items():
            data = value.tobytes() if isinstance(value, np.generic) else value
            if not isinstance(data, bytes):
                raise ArgumentError(
                    f"the field at {offset} of {self.name} is {value!r}, whose size is not known",
                    "Give bytes, a NumPy scalar, an array or a TensorMap.",
                )
            if not isinstance(offset, int) or not 0 <= offset <= self.nbytes - len(data):
                raise ArgumentError(
                    f"{self.name} has {self.nbytes} bytes, and no room for {len(data)} at {offset}",
                    "Key each field by its offset in bytes.",
                )
            struct[offset : offset + len(data)] = data
        return bytes(struct)

    def _pack_whole(self, value: Any) -> bytes:
        if value is None:
            value = 0
        if isinstance(value, np.void):
            value = value.tobytes()
        elif isinstance(value, np.generic) and self.kind == "b" and value.nbytes == self.nbytes:
            # An untyped parameter: the scalar's own type says what the bits mean.
            value = value.tobytes()
        elif isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bytes) and len(value) == self.nbytes:
            return value
        real = _FLOATS.get(("f" if self.kind == "b" else self.kind, self.nbytes))
        if real and isinstance(value, float if self.kind == "b" else float | int):
            return bytes(np.array(value, real).tobytes())
        if isinstance(value, int) and self.kind in "bsu" and self.nbytes <= 16:
            # Compilers declare signed parameters as .u32 too, so either reading may fit.
            bits = 8 * self.nbytes
            if -(1 << bits - 1) <= value < 1 << bits:
                return (value % (1 << bits)).to_bytes(self.nbytes, "little")
        given = f"{len(value)} bytes" if isinstance(value, bytes) else repr(value)
        raise ArgumentError(
            f"{self.name} is a .{self.kind} parameter of {self.nbytes} bytes, "
            f"and cannot hold {given}",
            "Check the order and the types of the arguments against the .entry line.",
        )


def _parse_parameter(declaration: str) -> _Parameter:
    match = _PARAMETER.search(" ".join(declaration.split()))
    if match is None:
        raise CompileError(f"cannot read the PTX parameter {declaration.strip()!r}")
    kind, bits, name, count = match.groups()
    return _Parameter(name, "b" if count else kind, int(bits) // 8 * int(count or 1))


class PtxKernel:
    """A kernel of a `PtxModule`, launched as `kernel[grid, block](*args)`."""

    def __init__(
        self, module: PtxModule, name: str, parameters: str, directives: str, body: str
    ) -> None:
        self.name = name
        self._module, self._body = module, body
        self._parameters = [_parse_parameter(p) for p in parameters.split(",") if p.strip()]
        cluster = _CLUSTER.search(directives)
        self._cluster = cluster and tuple(map(int, cluster[1].split(",")))

    @functools.cached_property
    def _written_names(self) -> set[str]:
        return written_names(self._body)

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
        shape = launch.geometry_of(grid, block, cluster or self._cluster, shared_bytes).shape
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
                is_map = isinstance(value, tensor_maps.MappedArray)
                if view := value._source if is_map else view_of(value, name):
                    slots.append((values, offset, parameter))
                    views.append(view)
                    names.append(name)
                    # A struct's fields are not followed through the code.
                    if offset is not None or parameter.name in self._written_names:
                        written.append(view)
        device = launch.common_device(views, names) or devices.choose_for_target(
            self.name, self._module._target
        )
        if shape.dynamic_shared_bytes > (limit := device.info.max_shared_bytes_per_block):
            raise ArgumentError(
                f"shared_bytes is {shape.dynamic_shared_bytes}, and the limit is {limit}",
                "Use smaller tiles or fewer stages.",
            )
        if 0 in shape.grid:
            return
        function = device.load(self._module._image, self.name)
        with (
            in_order(stream, device, views, written) as handle,
            staging.on_device(device, views, names, handle) as addresses,
        ):
            maps = []
            for (values, offset, parameter), view, address in zip(
                slots, views, addresses, strict=True
            ):
                if isinstance(mapped := values[offset], tensor_maps.MappedArray):
                    values[offset] = tensor_maps.encode(device, mapped._layout, view, address)
                    if parameter.nbytes != abi.POINTER.dtype.itemsize:
                        continue
                    maps.append(_uploaded(values[offset], device, handle))
                    address = maps[-1].address
                values[offset] = abi.POINTER.pack(address)
            packed = abi.PackedParameters(
                [each.pack(values) for each, values in zip(self._parameters, fields, strict=True)]
            )
            with in_order(handle, device, maps) if maps else contextlib.nullcontext():
                device.launch(function, shape, packed.address, handle)


def _uploaded(tensor_map: bytes, device: Device, stream: int) -> ArrayView:
    """For a `const CUtensorMap*`. Memsets, since a captured copy would reread host memory."""
    words = np.frombuffer(tensor_map, np.uint32)
    view = allocate(words.shape, words.dtype, device, stream)._view
    with in_order(stream, device, [view]):
        for at, word in enumerate(words):
            device.fill(view.address + at * word.nbytes, word.tobytes(), 1, stream)
    return view


class PtxModule(Mapping[str, PtxKernel]):
    """The kernels of a piece of PTX, by name."""

    def __init__(self, text: str, dependent_launch: bool = False) -> None:
        self._image = Image(text, dependent_launch=dependent_launch)
        code = _COMMENT.sub(" ", text)
        self._target = target_of_ptx(code)
        # After the text before the first: each one's name, parameters, directives and body.
        parts = [part or "" for part in _ENTRY.split(code)]
        self._kernels = {
            parts[at]: PtxKernel(self, *parts[at : at + 4]) for at in range(1, len(parts), 4)
        }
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
    """Loads another compiler's PTX. `load_ptx(text)[name][grid, block](*args)` launches it.

    A struct is given as a dict from byte offsets to fields; a later field overwrites an earlier.
    With `dependent_launch`, a kernel that has `griddepcontrol.wait` may start early.
    """
    if not isinstance(text, str):
        raise ArgumentError(
            f"load_ptx got {with_article(type(text).__name__)}",
            "Pass the PTX itself, as in path.read_text().",
        )
    return PtxModule(text.removeprefix("\ufeff"), dependent_launch)
