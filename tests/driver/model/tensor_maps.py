"""The limits that cuda.h lists for tensor maps."""

import ctypes

from nvdsl.device import Im2col, TensorMapFields
from tests.driver.model.state import call, read, require

#: By CUtensorMapDataType, in shared memory. The floating-point types are 6 to 12.
ELEMENT_BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 0.5, 1, 1]
PADDED_TYPES = 14, 15
#: Old drivers may set this bit for a tensor of any size, which is wrong for a small one.
BIT_85, LAST_FAULTY_DRIVER = 1 << 85, 13010


def write(driver, out, encoded):
    is_faulty = driver.settings.version <= LAST_FAULTY_DRIVER
    bits = int.from_bytes(encoded, "little") | BIT_85 * is_faulty
    ctypes.memmove(out, bits.to_bytes(128, "little"), 128)


def encode(driver, context, head, box, steps, options, im2col=None):
    out, data_type, rank, address, sizes, strides = head
    interleave, swizzle, promotion, fill = options
    require(context.capability >= 90, "tensor maps need sm_90", "NOT_SUPPORTED")
    require(out and out % 64 == 0, "the tensor map must lie on 64 bytes")
    require(sizes and strides and steps, "an array is null")
    types, swizzles = (16, 7) if context.capability >= 100 else (13, 4)
    known = data_type < types and interleave < 3 and swizzle < swizzles and promotion < 4
    require(known and fill < 2, "an enumeration is out of range")
    require((3 if interleave or im2col else 1) <= rank <= 5, "the rank is out of range")
    sizes, strides = read(sizes, ctypes.c_uint64, rank), read(strides, ctypes.c_uint64, rank - 1)
    steps, padded = read(steps, ctypes.c_uint32, rank), data_type in PADDED_TYPES

    alignment, row = 32 if interleave == 2 or padded else 16, box[0] * ELEMENT_BYTES[data_type]
    require(address % alignment == 0, f"the address must be a multiple of {alignment}")
    require(all(0 < size <= 2**31 for size in sizes), "each size must be from 1 to 2^31")
    require(all(s % alignment == 0 for s in strides), f"strides must be multiples of {alignment}")
    require(all(stride < 2**40 for stride in strides), "strides must be under 2^40")
    sides = box[:1] if im2col else box
    require(all(0 < side <= 256 for side in sides), "each side of the box must be from 1 to 256")
    require(not im2col or box[1] <= 1024, "a column has at most 1024 pixels")
    require(all(0 < step <= 8 for step in steps), "each element stride must be from 1 to 8")
    require(interleave or row % 16 == 0, "a row of the box must be a multiple of 16 bytes")
    widest = 16 << min(swizzle, 3)
    require(interleave or not swizzle or row <= widest, "the box is wider than the swizzle")
    require(interleave != 2 or swizzle == 1, "a 32-byte interleave needs the 32-byte swizzle")
    require(not fill or 6 <= data_type <= 12, "only floating-point types can be filled with NaN")
    require(not padded or (box[0], sizes[0] % 128) == (128, 0), "padded types go by 128")

    fields = TensorMapFields(data_type, address, sizes, strides, box, steps, *options, im2col)
    write(driver, out, driver.simulator.encode_tensor_map(fields))


@call()
def cuTensorMapEncodeTiled(driver, context, *args):
    head, (box, steps, *options) = args[:6], args[6:]
    require(box and 0 < head[2] <= 5, "the box is null, or the rank is out of range")
    encode(driver, context, head, read(box, ctypes.c_uint32, head[2]), steps, options)


@call()
def cuTensorMapEncodeIm2col(driver, context, *args):
    head, (lower, upper, channels, pixels, steps, *options) = args[:6], args[6:]
    require(lower and upper and 3 <= head[2] <= 5, "a corner is null, or the rank is out of range")
    corners = (read(each, ctypes.c_int, head[2] - 2) for each in (lower, upper))
    encode(driver, context, head, (channels, pixels), steps, options, Im2col(*corners))


@call()
def cuTensorMapEncodeIm2colWide(driver, context, *args):
    head, (lower, upper, channels, pixels, steps, interleave, mode, *options) = args[:6], args[6:]
    require(context.capability >= 100, "wide im2col needs sm_100", "NOT_SUPPORTED")
    im2col = Im2col((ctypes.c_int(lower).value,), (ctypes.c_int(upper).value,), mode)
    encode(driver, context, head, (channels, pixels), steps, (interleave, *options), im2col)


@call()
def cuTensorMapReplaceAddress(driver, context, tensor_map, address):
    require(tensor_map and tensor_map % 64 == 0, "the tensor map must lie on 64 bytes")
    require(address and address % 16 == 0, "the address must be a multiple of 16")
    moved = driver.simulator.replace_map_address(ctypes.string_at(tensor_map, 128), address)
    write(driver, tensor_map, moved)
