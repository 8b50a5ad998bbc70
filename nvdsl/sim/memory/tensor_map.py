"""Tensor maps. The layout of the 128 bytes is the simulator's own; to a kernel they are opaque."""

from __future__ import annotations

import struct

from nvdsl.device import ELEMENT_BITS, TENSOR_MAP_BYTES, Im2col, TensorMapFields
from nvdsl.errors import DeviceError
from nvdsl.sim.ptx.scalars import SCALARS

MAX_RANK = 5
#: By `CUtensorMapDataType`. The tenth is f32 that flushes subnormals, and the twelfth tf32 that
#: does. The sub-byte types after it move as bytes.
ELEMENT_TYPES = [
    SCALARS[name]
    for name in (
        *("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32"),
        *("tf32", "tf32", "u8", "u8", "u8"),
    )
]
#: In shared memory, 16 elements of a padded type take 16 bytes (PTX manual, "Sub-byte Types").
PADDED_U4, PADDED_U6 = PADDED_TYPES = 14, 15
#: By `CUtensorMapSwizzle`: its width, and its atom, which stays whole.
SWIZZLES = ((0, 16), (32, 16), (64, 16), (128, 16), (128, 32), (128, 32), (128, 64))
_SWIZZLE_128B, _ATOM_32B, FLIP_8B, ATOM_64B = range(3, 7)

#: Each field's offset and format. Those with an entry for each axis are arrays of five. Byte 10 is
#: unused, since the host clears a bit there, for the sake of some drivers.
FIELDS = {
    "address": (0, "Q"),
    "last_axis": (8, "B"),
    "data_type": (9, "B"),
    "interleave": (11, "B"),
    "swizzle": (12, "B"),
    "atomicity": (13, "B"),
    "oob_fill": (14, "B"),
    "strides": (16, "Q"),
    "sizes": (56, "Q"),
    "box": (96, "H"),
    "element_strides": (106, "H"),
}
_FORMAT = struct.Struct("<Q2Bx5B5Q5Q5H5H3h3h")
assert _FORMAT.size == TENSOR_MAP_BYTES
#: The bits of a corner, by the tensor's rank.
_CORNER_BITS = {3: 16, 4: 8, 5: 5}


def _padded(values: tuple[int, ...], length: int) -> tuple[int, ...]:
    return (*values, *[0] * length)[:length]


def encode(fields: TensorMapFields) -> bytes:
    if reason := fault_in(fields):
        raise DeviceError(f"the tensor map is not valid: {reason}")
    axes = (fields.strides, fields.sizes, fields.box, fields.element_strides)
    lower, upper, wide_mode = fields.im2col or Im2col((), ())
    return _FORMAT.pack(
        fields.address,
        len(fields.sizes) - 1,
        fields.data_type,
        fields.interleave,
        min(fields.swizzle, _SWIZZLE_128B),
        max(fields.swizzle - _SWIZZLE_128B, 0),
        fields.oob_fill,
        0 if not fields.im2col else 1 if wide_mode is None else 2 + wide_mode,
        *(value for values in axes for value in _padded(values, MAX_RANK)),
        *_padded(lower, 3),
        *_padded(upper, 3),
    )


def decode(data: bytes) -> TensorMapFields:
    address, last, data_type, interleave, swizzle, atomicity, fill, kind, *rest = _FORMAT.unpack(
        data
    )
    strides, sizes, box, steps = (
        tuple(rest[at : at + MAX_RANK][: last + 1]) for at in range(0, 4 * MAX_RANK, MAX_RANK)
    )
    # No simulated GPU has the 96-byte swizzle, which `tensormap.replace` numbers 4.
    swizzle = {0: 0, 1: 1, 2: 2, _SWIZZLE_128B: _SWIZZLE_128B + atomicity}.get(swizzle, -1)
    fields = TensorMapFields(
        data_type, address, sizes, strides[:-1], box, steps, interleave, swizzle, 0, fill
    )
    if not kind:
        return fields
    count, wide_mode = (last - 1, None) if kind == 1 else (1, kind - 2)
    im2col = Im2col(tuple(rest[-6:-3][:count]), tuple(rest[-3:][:count]), wide_mode)
    return fields._replace(box=box[:2], im2col=im2col)


def needs_blackwell(fields: TensorMapFields) -> bool:
    is_wide = fields.im2col is not None and fields.im2col.wide_mode is not None
    return is_wide or fields.swizzle > _SWIZZLE_128B or ELEMENT_BITS[fields.data_type] < 8


def fault_in(fields: TensorMapFields) -> str:
    """The first rule of the driver's `cuTensorMapEncode` functions that is broken, if any."""
    data_type, address, sizes, strides, box, steps, interleave, swizzle, _, fill, im2col = fields
    rank = len(sizes)
    if not 1 <= rank <= MAX_RANK or {len(strides) + 1, len(steps)} != {rank}:
        return f"it needs 1 to {MAX_RANK} axes, each with a size and a stride"
    if len(box) != (2 if im2col else rank):
        return f"its box, {box}, must be {'channels and pixels' if im2col else f'{rank} sizes'}"
    if data_type not in range(len(ELEMENT_TYPES)) or swizzle not in range(len(SWIZZLES)):
        return f"there is no data type {data_type} or no swizzle {swizzle}"
    is_padded, (width, _) = data_type in PADDED_TYPES, SWIZZLES[swizzle]
    row = box[0] * (8 if is_padded else ELEMENT_BITS[data_type]) / 8
    alignment = 32 if is_padded else 16
    multiple = 128 if is_padded else -(-8 // ELEMENT_BITS[data_type])
    rules = {
        f"its address, {address:#x}, must be a multiple of {alignment}": 0 < address < 2**64
        and address % alignment == 0,
        f"its sizes, {sizes}, must be 1 to 2^32": all(0 < each <= 2**32 for each in sizes),
        f"its innermost size, {sizes[0]}, must be a multiple of {multiple}": not sizes[0]
        % multiple,
        f"its strides, {strides}, must be multiples of {alignment} bytes below 2^40": all(
            0 <= each < 2**40 and each % alignment == 0 for each in strides
        ),
        f"its box sizes, {box}, must be 1 to 256": all(
            0 < each <= 256 for each in (box[:1] if im2col else box)
        ),
        f"its element strides, {steps}, must be 1 to 8": all(0 < each <= 8 for each in steps),
        f"a row of its box has {row:g} bytes, which must be a multiple of 16": row % 16 == 0
        or bool(interleave),
        f"a row of its box has {row:g} bytes, more than its {width}-byte swizzle": not width
        or row <= width
        or bool(interleave),
        "a padded type needs rows of 128 elements, and the 128-byte swizzle or none": not is_padded
        or (box[0] == 128 and swizzle in (0, _SWIZZLE_128B, _ATOM_32B, ATOM_64B)),
        f"interleave {interleave} is not one of the driver's": interleave in range(3),
        "only floats can be filled with NaN": fill
        in range(1 + (ELEMENT_TYPES[data_type].kind == "float")),
    }
    broken = next((rule for rule, holds in rules.items() if not holds), "")
    return broken or (_fault_in_im2col(fields, im2col) if im2col else "")


def _fault_in_im2col(fields: TensorMapFields, im2col: Im2col) -> str:
    rank, (lower, upper, wide_mode) = len(fields.sizes), im2col
    if rank < 3:
        return "im2col needs 3 to 5 axes"
    count, bits = (rank - 2, _CORNER_BITS[rank]) if wide_mode is None else (1, 16)
    limit = 2 ** (bits - 1)
    rules = {
        f"each corner must be {count} offsets from {-limit} to {limit - 1}": all(
            len(corner) == count and all(-limit <= each < limit for each in corner)
            for corner in (lower, upper)
        ),
        "its corners leave no pixel between them": all(
            size + high > low
            for size, low, high in zip(fields.sizes[1:], lower, upper, strict=False)
        ),
        f"it takes {fields.box[1]} pixels, and the limit is 1024": 0 < fields.box[1] <= 1024,
        "a wide map needs mode 0 or 1, and a swizzle of 64 or 128 bytes": wide_mode is None
        or (wide_mode in (0, 1) and fields.swizzle in (2, _SWIZZLE_128B, _ATOM_32B)),
    }
    return next((rule for rule, holds in rules.items() if not holds), "")
