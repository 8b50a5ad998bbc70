"""Tensor maps in the driver's own terms, for other compilers' PTX."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from nvdsl.device import Device, Im2col, TensorMapFields
from nvdsl.errors import ArgumentError
from nvdsl.runtime import tensor_maps
from nvdsl.runtime.arrays import require_view
from nvdsl.sim.memory.tensor_map import fault_in

#: The names of cuda.h's enumerations, less their prefixes, in order.
_NAMES = {
    "data_type": (
        *("UINT8", "UINT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT16", "FLOAT32", "FLOAT64"),
        *("BFLOAT16", "FLOAT32_FTZ", "TFLOAT32", "TFLOAT32_FTZ"),
        *("16U4_ALIGN8B", "16U4_ALIGN16B", "16U6_ALIGN16B"),
    ),
    "swizzle": (
        *("NONE", "32B", "64B", "128B"),
        *("128B_ATOM_32B", "128B_ATOM_32B_FLIP_8B", "128B_ATOM_64B"),
    ),
    "l2_promotion": ("NONE", "L2_64B", "L2_128B", "L2_256B"),
    "oob_fill": ("NONE", "NAN_REQUEST_ZERO_FMA"),
    "wide_mode": ("W", "W128"),
}
#: Any aligned address will do until the array is on a device.
_SOME_ADDRESS = 256


def _enumerated(what: str, value: str | int) -> int:
    names = _NAMES[what]
    if isinstance(value, str) and value in names:
        return names.index(value)
    if isinstance(value, int) and value in range(len(names)):
        return value
    raise ArgumentError(f"{what} is {value!r}", f"Use one of {', '.join(names)}, or its number.")


def _integers(what: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentError(f"{what} is {values!r}", "Give a sequence of integers.") from None


class CUtensorMap:
    """A map for `nv.load_ptx`, as from `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col`.

    Axes go innermost first. An enumeration is its number, or its name in cuda.h less the prefix.
    nvdsl's own kernels take an `nv.TensorMap`.

    Args:
        array: The array whose memory it describes.
        data_type: An enumeration, such as "FLOAT16" or "16U4_ALIGN16B".
        sizes: The elements along each axis.
        strides: In bytes, for all the axes but the innermost.
        box: The elements that a copy moves along each axis. For im2col, its channels and pixels.
        element_strides: The step along each axis, in elements. By default they are ones.
        swizzle: An enumeration, such as "128B".
        l2_promotion: "NONE", "L2_64B", "L2_128B" or "L2_256B".
        oob_fill: "NONE" for zeros, or "NAN_REQUEST_ZERO_FMA".
        corners: An im2col map's lower and upper corners, each along W, H and D.
        wide_mode: "W" or "W128", for `.im2col::w`. The corners then have only W.

    Limits:
        The driver's. There are 1 to 5 axes, each of up to 2³² elements, and a tiled box has 1 to
        256 along each. The address and the strides are multiples of 16 bytes, or 32 for the padded
        types. The map must lie within the array.

    GPUs:
        sm_90 and later. The 4-bit and 6-bit types, the "ATOM" swizzles and `wide_mode` need sm_100
        or later.
    """

    def __init__(
        self,
        array: Any,
        data_type: str | int,
        sizes: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        *,
        element_strides: Sequence[int] | None = None,
        swizzle: str | int = "NONE",
        l2_promotion: str | int = "NONE",
        oob_fill: str | int = "NONE",
        corners: tuple[Sequence[int], Sequence[int]] | None = None,
        wide_mode: str | int | None = None,
    ) -> None:
        self._source = require_view(array, "the tensor map's array")
        sizes, im2col = _integers("sizes", sizes), None
        if corners is not None or wide_mode is not None:
            if not isinstance(corners, tuple | list) or len(corners) != 2:
                raise ArgumentError(f"corners is {corners!r}", "Give the lower and the upper.")
            lower, upper = (_integers("a corner", each) for each in corners)
            mode = None if wide_mode is None else _enumerated("wide_mode", wide_mode)
            im2col = Im2col(lower, upper, mode)
        steps = (1,) * len(sizes) if element_strides is None else element_strides
        self._fields = TensorMapFields(
            _enumerated("data_type", data_type),
            _SOME_ADDRESS,
            sizes,
            _integers("strides", strides),
            _integers("box", box),
            _integers("element_strides", steps),
            swizzle=_enumerated("swizzle", swizzle),
            l2_promotion=_enumerated("l2_promotion", l2_promotion),
            oob_fill=_enumerated("oob_fill", oob_fill),
            im2col=im2col,
        )
        if reason := fault_in(self._fields):
            raise ArgumentError(f"the tensor map is not valid: {reason}")
        _, high = self._source.byte_bounds
        if self._fields.extent > high:
            raise ArgumentError(
                f"the tensor map spans {self._fields.extent} bytes, and its array has {high}",
                "Check the sizes, which go innermost first, and the strides, which are in bytes.",
            )

    def _encode(self, device: Device, address: int) -> bytes:
        tensor_maps.check_map_address(address)
        return tensor_maps.encode_fields(device, self._fields._replace(address=address))
