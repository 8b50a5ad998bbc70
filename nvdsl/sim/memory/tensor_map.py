"""Tensor maps. The layout of the 128 bytes is the simulator's own; to a kernel they are opaque."""

from __future__ import annotations

import struct

from nvdsl.device import TENSOR_MAP_BYTES, TensorMapFields
from nvdsl.errors import DeviceError
from nvdsl.sim.ptx.scalars import SCALARS

MAX_RANK = 5
#: By `CUtensorMapDataType`. The tenth is f32 that flushes subnormals, and the last tf32 that does.
ELEMENT_TYPES = [
    SCALARS[name]
    for name in ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32")
] + [SCALARS["tf32"]] * 2
#: By `CUtensorMapSwizzle`.
SWIZZLE_WIDTHS = (0, 32, 64, 128)

#: Each field's offset and format. Those with an entry for each axis are arrays of five.
FIELDS = {
    "address": (0, "Q"),
    "strides": (8, "Q"),
    "sizes": (48, "Q"),
    "box": (88, "H"),
    "element_strides": (98, "H"),
    "last_axis": (108, "B"),
    "data_type": (109, "B"),
    "interleave": (110, "B"),
    "swizzle": (111, "B"),
    "oob_fill": (112, "B"),
}
_FORMAT = struct.Struct("<Q5Q5Q5H5H5B15x")
assert _FORMAT.size == TENSOR_MAP_BYTES


def encode(fields: TensorMapFields) -> bytes:
    if reason := fault_in(fields):
        raise DeviceError(f"the tensor map is not valid: {reason}")
    axes = (fields.strides, fields.sizes, fields.box, fields.element_strides)
    return _FORMAT.pack(
        fields.address,
        *(value for values in axes for value in (*values, *[0] * MAX_RANK)[:MAX_RANK]),
        len(fields.sizes) - 1,
        fields.data_type,
        fields.interleave,
        fields.swizzle,
        fields.oob_fill,
    )


def decode(data: bytes) -> TensorMapFields:
    address, *axes, last, data_type, interleave, swizzle, oob_fill = _FORMAT.unpack(data)
    strides, sizes, box, steps = (
        tuple(axes[at : at + MAX_RANK][: last + 1]) for at in range(0, 4 * MAX_RANK, MAX_RANK)
    )
    return TensorMapFields(
        data_type, address, sizes, strides[:-1], box, steps, interleave, swizzle, 0, oob_fill
    )


def fault_in(fields: TensorMapFields) -> str:
    """The first rule of `cuTensorMapEncodeTiled` that is broken, if any."""
    data_type, address, sizes, strides, box, steps, interleave, swizzle, _, oob_fill = fields
    rank = len(sizes)
    if not 1 <= rank <= MAX_RANK or {len(strides) + 1, len(box), len(steps)} != {rank}:
        return f"it needs 1 to {MAX_RANK} axes, each with a size, a box size and a stride"
    if data_type not in range(len(ELEMENT_TYPES)) or swizzle not in range(len(SWIZZLE_WIDTHS)):
        return f"an H100 lacks data type {data_type} or swizzle {swizzle}"
    element, width = ELEMENT_TYPES[data_type], SWIZZLE_WIDTHS[swizzle]
    row = box[0] * element.nbytes
    rules = {
        f"its address, {address:#x}, must be a multiple of 16": 0 < address < 2**64
        and address % 16 == 0,
        f"its sizes, {sizes}, must be 1 to 2^32": all(0 < each <= 2**32 for each in sizes),
        f"its strides, {strides}, must be multiples of 16 bytes below 2^40": all(
            0 <= each < 2**40 and each % 16 == 0 for each in strides
        ),
        f"its box sizes, {box}, must be 1 to 256": all(0 < each <= 256 for each in box),
        f"its element strides, {steps}, must be 1 to 8": all(0 < each <= 8 for each in steps),
        f"a row of its box has {row} bytes, which must be a multiple of 16": row % 16 == 0
        or bool(interleave),
        f"a row of its box has {row} bytes, more than its {width}-byte swizzle": not width
        or row <= width
        or bool(interleave),
        f"interleave {interleave} is not one of the driver's": interleave in range(3),
        "only floats can be filled with NaN": oob_fill in range(1 + (element.kind == "float")),
    }
    return next((rule for rule, holds in rules.items() if not holds), "")
