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
    """A tensor map for `load_ptx`, from the arguments of `cuTensorMapEncodeTiled`.

    Axes go innermost first, and `strides` are in bytes and leave that one out. With `corners`, the
    lower and the upper, it is an im2col map, whose `box` is its channels and its pixels.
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
