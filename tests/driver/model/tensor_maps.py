"""The limits that cuda.h lists for tensor maps."""

import ctypes

from nvdsl.device import TensorMapFields
from tests.driver.model.state import call, read, require

#: By CUtensorMapDataType. The floating-point types start at 6.
ELEMENT_BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4]


@call()
def cuTensorMapEncodeTiled(driver, context, out, data_type, rank, address, *rest):
    sizes, strides, box, steps, interleave, swizzle, promotion, fill = rest
    require(context.capability >= 90, "tensor maps need sm_90", "NOT_SUPPORTED")
    require(out and out % 64 == 0, "the tensor map must lie on 64 bytes")
    require(sizes and strides and box and steps, "an array is null")
    known = data_type < len(ELEMENT_BYTES) and interleave < 3 and swizzle < 4 and promotion < 4
    require(known and fill < 2, "an enumeration is out of range")
    require((3 if interleave else 1) <= rank <= 5, "the rank is out of range")
    sizes, strides = read(sizes, ctypes.c_uint64, rank), read(strides, ctypes.c_uint64, rank - 1)
    box, steps = read(box, ctypes.c_uint32, rank), read(steps, ctypes.c_uint32, rank)

    alignment, row = 32 if interleave == 2 else 16, box[0] * ELEMENT_BYTES[data_type]
    require(address % alignment == 0, f"the address must be a multiple of {alignment}")
    require(all(0 < size <= 2**31 for size in sizes), "each size must be from 1 to 2^31")
    require(all(s % alignment == 0 for s in strides), f"strides must be multiples of {alignment}")
    require(all(stride < 2**40 for stride in strides), "strides must be under 2^40")
    require(all(0 < side <= 256 for side in box), "each side of the box must be from 1 to 256")
    require(all(0 < step <= 8 for step in steps), "each element stride must be from 1 to 8")
    require(interleave or row % 16 == 0, "a row of the box must be a multiple of 16 bytes")
    require(interleave or not swizzle or row <= 16 << swizzle, "the box is wider than the swizzle")
    require(interleave != 2 or swizzle == 1, "a 32-byte interleave needs the 32-byte swizzle")
    require(not fill or data_type >= 6, "only floating-point types can be filled with NaN")

    options = interleave, swizzle, promotion, fill
    fields = TensorMapFields(data_type, address, sizes, strides, box, steps, *options)
    ctypes.memmove(out, driver.simulator.encode_tensor_map(fields), 128)


@call()
def cuTensorMapReplaceAddress(driver, context, tensor_map, address):
    require(tensor_map and tensor_map % 64 == 0, "the tensor map must lie on 64 bytes")
    require(address and address % 16 == 0, "the address must be a multiple of 16")
    moved = driver.simulator.replace_map_address(ctypes.string_at(tensor_map, 128), address)
    ctypes.memmove(tensor_map, moved, 128)
