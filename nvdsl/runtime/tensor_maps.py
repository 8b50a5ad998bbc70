"""Tensor maps on the host: the rules that TMA sets, and their encoding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl import config
from nvdsl.device import Device, TensorMapFields
from nvdsl.errors import ArgumentError
from nvdsl.runtime.arrays import require_view
from nvdsl.runtime.devices import compiled_for
from nvdsl.runtime.launch import MAX_CACHE_ENTRIES, are_ints, cache_put
from nvdsl.runtime.observers import current_observer
from nvdsl.runtime.torch_tensors import is_plain_tensor
from nvdsl.runtime.views import ArrayView

MAX_RANK = 5
MAX_BOX_SIDE = 256
MAX_SIDE = 2**31 - 1
TMA_ALIGNMENT = 16

# CUtensorMapSwizzle, by the span in bytes. A span of 16 exchanges nothing, but cuts the tile into
# the narrow swizzle atoms that wgmma reads when there is no swizzle.
SWIZZLE_MODES = {None: 0, 16: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2
# CUtensorMapDataType. A type that it lacks moves as the unsigned type of its size.
_DATA_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}


def data_type_of(dtype: np.dtype[Any]) -> int:
    return _DATA_TYPES.get(dtype.name, _UNSIGNED_DATA_TYPES[dtype.itemsize])


class BoxLayout(NamedTuple):
    """The part of a tensor map that a kernel is specialised on."""

    dtype: np.dtype[Any]
    box: tuple[int, ...]
    swizzle: int | None
    #: An axis along which each copy names its own end. It is encoded as two of one stride. The
    #: inner is as long as the box, so a copy that starts n into it has its last n rows outside. The
    #: outer moves that window, and gives the row past its last.
    ragged_axis: int | None = None

    @property
    def copy_box(self) -> tuple[int, ...]:
        """What one TMA instruction moves. A box wider than its swizzle span takes several."""
        if self.swizzle is None:
            return self.box
        return (*self.box[:-1], self.swizzle // self.dtype.itemsize)

    @property
    def encoded_box(self) -> tuple[int, ...]:
        return self.copy_box if self.ragged_axis is None else (1, *self.copy_box)

    def encoded_axes(self, sizes: Sequence[Any], strides: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The descriptor's sizes and strides, and how many bytes before the array it starts."""
        if (axis := self.ragged_axis) is None:
            return sizes, strides, 0
        window, stride = self.box[axis], strides[axis]
        sizes = (sizes[axis] + 1, *sizes[:axis], window, *sizes[axis + 1 :])
        return sizes, (stride, *strides), stride * (window * self.dtype.itemsize)

    @property
    def data_type(self) -> int:
        return data_type_of(self.dtype)


def _ragged_axis(axis: Any, rank: int) -> int | None:
    if axis is None:
        return None
    if type(axis) is not int or not -rank <= axis < rank or axis % rank == rank - 1:
        raise ArgumentError(
            f"ragged_axis is {axis!r}, and the array has {rank} axes", "Name any axis but the last."
        )
    if rank == MAX_RANK:
        raise ArgumentError(
            f"the array has {rank} axes, and a ragged map takes up to {rank - 1}", "Reshape it."
        )
    return axis % rank


def box_layout(
    dtype: np.dtype[Any], rank: int, box: Any, swizzle: int | None, ragged_axis: Any = None
) -> BoxLayout:
    try:
        sides = tuple(map(operator.index, box if isinstance(box, tuple | list) else (box,)))
    except TypeError:
        raise ArgumentError(f"the box is {box!r}", "Give one integer for each axis.") from None
    layout = BoxLayout(dtype, sides, swizzle or None, _ragged_axis(ragged_axis, rank))
    box, swizzle = layout.box, layout.swizzle
    if not 1 <= rank <= MAX_RANK:
        raise ArgumentError(
            f"the array has {rank} axes, and a tensor map takes 1 to {MAX_RANK}", "Reshape it."
        )
    if len(box) != rank:
        raise ArgumentError(
            f"the box {box} has {len(box)} axes, but the array has {rank}",
            "Give one side for each axis of the array.",
        )
    if not isinstance(swizzle, Hashable) or swizzle not in SWIZZLE_MODES:
        raise ArgumentError(f"swizzle is {swizzle!r}", "Use 128, 64, 32, 16 or None.")
    if min(box) < 1 or max(layout.copy_box) > MAX_BOX_SIDE:
        raise ArgumentError(
            f"the box is {box}, but TMA moves 1 to {MAX_BOX_SIDE} elements along an axis",
            "Use a smaller box, and load it several times.",
        )
    row_bytes = box[-1] * dtype.itemsize
    if row_bytes % (swizzle or TMA_ALIGNMENT):
        fitting = [span for span in (64, 32) if row_bytes % span == 0]
        raise ArgumentError(
            f"a row of the box is {box[-1]} elements of {dtype}, or {row_bytes} bytes, which is "
            + (
                f"not a multiple of the {swizzle}-byte swizzle"
                if swizzle
                else "not a multiple of 16"
            ),
            f"Change the box, or pass swizzle={max(fitting, default=None)}."
            if row_bytes % TMA_ALIGNMENT == 0
            else "Make the box's last side a multiple of 16 bytes.",
        )
    return layout


def _mapping(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...], *options: Any
) -> BoxLayout:
    """Refuses an array whose layout TMA cannot describe."""
    layout, size = box_layout(dtype, len(shape), *options), dtype.itemsize
    if max(shape) > MAX_SIDE:
        raise ArgumentError(
            f"the array's shape is {shape}, and TMA coordinates end at {MAX_SIDE}",
            "Reshape it, or map a part at a time.",
        )
    if shape[-1] > 1 and strides[-1] != 1:
        raise ArgumentError(
            f"the array's last axis has stride {strides[-1]}, and TMA needs 1",
            "Map the transpose, or a contiguous copy.",
        )
    for axis, stride in enumerate(strides[:-1]):
        if shape[axis] > 1 and (stride < 0 or stride * size % TMA_ALIGNMENT):
            raise ArgumentError(
                f"axis {axis} of the array has a stride of {stride} elements, or {stride * size} "
                f"bytes, and TMA needs a multiple of {TMA_ALIGNMENT} bytes that is not negative",
                "Map the array forwards, and reverse the coordinates and the tile."
                if stride < 0
                else f"Pad each row to a multiple of {TMA_ALIGNMENT // size} elements, "
                "and map a slice of the padded array.",
            )
    return layout


_known_mapping = functools.lru_cache(maxsize=MAX_CACHE_ENTRIES)(_mapping)
_mapped_tensors: dict[Any, Any] = {}
_PLAIN = int, type(None)


def check_map_address(address: int) -> None:
    if address % TMA_ALIGNMENT:
        raise ArgumentError(
            f"the array starts {address % TMA_ALIGNMENT} bytes past a multiple of "
            f"{TMA_ALIGNMENT}, and TMA needs it to start on one",
            "Map a view that starts on such a multiple, or a copy.",
        )


def encoded_extents(view: ArrayView) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and element strides. The driver checks even the stride of an axis of one element."""
    neutral = TMA_ALIGNMENT // view.dtype.itemsize
    outer = zip(view.shape[:-1], view.strides, strict=False)
    return view.shape, (*(stride if size > 1 else neutral for size, stride in outer), 1)


class EncodedMaps:
    """One layout's tensor maps. It is encoded once, and then has only its address patched."""

    def __init__(self, device: Device, fields: TensorMapFields, shift: int) -> None:
        self._device, self._first = device, device.encode_tensor_map(fields)
        #: From the address that is encoded to the array's.
        self._shift = shift
        self.by_address: dict[int, bytes] = {}

    def at(self, address: int) -> bytes:
        if known := self.by_address.get(address):
            return known
        if len(_filled) >= MAX_CACHE_ENTRIES:
            for maps in set(_filled):
                maps.by_address.clear()
            _filled.clear()
        _filled.append(self)
        encoded = self._device.replace_map_address(self._first, address - self._shift)
        self.by_address[address] = encoded
        return encoded


_by_layout: dict[Hashable, EncodedMaps] = {}
#: Each once for every map that it holds, so that they share one limit.
_filled: list[EncodedMaps] = []


def encoded_maps(device: Device, fields: TensorMapFields, shift: int = 0) -> EncodedMaps:
    key = device, fields._replace(address=0), shift
    return _by_layout.get(key) or cache_put(_by_layout, key, EncodedMaps(device, fields, shift))


def encoded_maps_of(
    device: Device, layout: BoxLayout, view: ArrayView, address: int
) -> EncodedMaps:
    """For arrays that are laid out as `view`, of which one is at `address` on the device."""
    fields = _fields_at(layout, view, address)
    return encoded_maps(device, fields, address - fields.address)


def _fields_at(layout: BoxLayout, view: ArrayView, address: int) -> TensorMapFields:
    check_map_address(address)
    sizes, strides, shift = layout.encoded_axes(*encoded_extents(view))
    return _fields(layout, sizes, strides)._replace(address=address - shift)


@functools.lru_cache(maxsize=MAX_CACHE_ENTRIES)
def _fields(layout: BoxLayout, sizes: tuple[int, ...], strides: tuple[int, ...]) -> TensorMapFields:
    return TensorMapFields(
        layout.data_type,
        0,
        sizes[::-1],
        tuple(stride * layout.dtype.itemsize for stride in reversed(strides[:-1])),
        layout.encoded_box[::-1],
        element_strides=(1,) * len(sizes),
        swizzle=SWIZZLE_MODES[layout.swizzle],
        l2_promotion=_L2_PROMOTION_128B,
    )


def encode(device: Device, layout: BoxLayout, view: ArrayView, address: int) -> bytes:
    return encode_fields(device, _fields_at(layout, view, address))


def encode_fields(device: Device, fields: TensorMapFields) -> bytes:
    encoded = encoded_maps(compiled_for(device), fields).at(fields.address)
    if observer := current_observer():
        observer.encoded(encoded, fields)
    return encoded


class MappedArray:
    """The host's half of `nv.TensorMap`: an array, and the box that TMA moves."""

    def __init__(self, array: Any, box: Any, swizzle: int | None, ragged_axis: int | None) -> None:
        options = box, swizzle, ragged_axis
        is_plain = are_ints(box) and type(swizzle) in _PLAIN and type(ragged_axis) in _PLAIN
        if is_plain and is_plain_tensor(array):
            self._map_tensor(array, options)
        else:
            self._map(array, options, _known_mapping if is_plain else _mapping)

    def _map(self, array: Any, options: tuple[Any, ...], check: Callable[..., BoxLayout]) -> None:
        view = require_view(array, "the tensor map's array")
        self.shape: tuple[Any, ...] = view.shape
        if not view.byte_bounds[1]:
            self._layout = box_layout(view.dtype, len(view.shape), *options)
            # The driver refuses an empty array, whose every load gives zeros.
            zeros = np.zeros(TMA_ALIGNMENT // view.dtype.itemsize, view.dtype)
            view = require_view(zeros.reshape(*[1] * (len(view.shape) - 1), -1), "zeros")
        else:
            self._layout = check(view.dtype, view.shape, view.strides, *options)
            if view.device is not None:
                check_map_address(view.address)
        self._source: Any = view

    def _map_tensor(self, x: Any, options: tuple[Any, ...]) -> None:
        """PyTorch's tensors of one layout on a GPU are checked once, as that takes long."""
        try:
            address, storage = x.data_ptr(), x.untyped_storage()
            setting = config.raw(b"NVDSL_DEVICE")
            key = x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg(), options, setting
        except RuntimeError:
            return self._map(x, options, _known_mapping)
        if address and not address % TMA_ALIGNMENT and (known := _mapped_tensors.get(key)):
            self.shape, self._layout, view = known
            self._source = view.moved_to(x, storage, address - storage.data_ptr())
            return
        self._map(x, options, _known_mapping)
        if self._source.device is not None:
            # The table must not keep the tensor's memory.
            layout_alone = self._source.moved_to(None, None, 0)
            cache_put(_mapped_tensors, key, (self.shape, self._layout, layout_alone))

    @property
    def box(self) -> tuple[int, ...]:
        """The sides of the box that one copy moves."""
        return self._layout.box

    @property
    def swizzle(self) -> int | None:
        """The swizzle width in bytes, or None."""
        return self._layout.swizzle

    @property
    def ragged_axis(self) -> int | None:
        """The axis along which a copy may name an `end`, or None."""
        return self._layout.ragged_axis
