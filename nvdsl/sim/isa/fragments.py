"""How the lanes of a warp hold a matrix.

Lane `4q + p` holds the `p`th quarter of row `q` of each tile of 8 rows. The PTX manual calls `q`
groupID and `p` threadID_in_group, under "Matrix Fragments for mma.m16n8k16".
"""

from __future__ import annotations

import re
from functools import reduce
from typing import NamedTuple

import numpy as np

from nvdsl.sim.checks.undefined import by_element
from nvdsl.sim.engine.decoder import Instruction
from nvdsl.sim.isa import minifloats
from nvdsl.sim.isa.floating import canonical_nan
from nvdsl.sim.ptx.scalars import SCALARS, Array, join


class Element(NamedTuple):
    """The type of a matrix operand, which may be narrower than any register type."""

    name: str
    #: With its padding: fp6, and fp4 beside wider types, take a byte each.
    bits: int

    @property
    def is_float(self) -> bool:
        return self.name[0] not in "us" and self.name != "b1"

    def values(self, data: Array) -> Array:
        """The numbers packed along the last axis, in a type that multiplies them exactly."""
        data = np.ascontiguousarray(data)
        if self.name == "f16" and (data.view(np.uint16) & 0x7C00).max() != 0x7C00:
            # With no infinity or NaN this is exact, and several times faster than NumPy's cast.
            bits = data.view(np.int16).astype(np.uint32)
            bits <<= 13
            bits &= 0x8FFFFFFF
            return np.multiply(bits.view(np.float32), 2.0**112, out=bits.view(np.float32))
        if self.name == "bf16":
            return data.view(SCALARS["bf16"].dtype).astype(np.float32)
        if self.name == "f16":
            return data.view(np.float16).astype(np.float32)
        if self.name in minifloats.VALUES:
            codes = minifloats.unpack(data, 4) if self.bits == 4 else data.view(np.uint8)
            # fp4 lies in the middle of a byte of its own.
            is_padded = (self.name, self.bits) == ("e2m1", 8)
            return minifloats.VALUES[self.name].take(codes >> 2 if is_padded else codes)
        if self.name == "tf32":
            # The tensor cores ignore the 13 lowest bits.
            return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
        if self.bits >= 8:
            numbers = data.view(SCALARS[self.name].dtype)
            return numbers if self.is_float else numbers.astype(np.float64)
        fields = data.view(np.uint8)[..., None] >> np.arange(0, 8, self.bits) & 2**self.bits - 1
        fields = (fields ^ 8) - 8 if self.name == "s4" else fields
        return np.asarray(fields, np.float64).reshape(*data.shape[:-1], -1)


ELEMENTS = {
    **{
        name: Element(name, SCALARS[name].bits if name in SCALARS else int(name[1:]))
        for name in ("f16", "bf16", "tf32", "f32", "f64", "s32", "s8", "u8", "s4", "u4", "b1")
    },
    **{name: Element(name, 8) for name in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")},
}
#: For `kind::mxf4` and `kind::mxf4nvf4`.
PACKED_E2M1 = Element("e2m1", 4)


def element(ins: Instruction) -> Element:
    return ELEMENTS[ins.choice(*ELEMENTS)]


def shape(ins: Instruction) -> tuple[int, int, int]:
    for modifier in ins.modifiers:
        if found := re.fullmatch(r"m([1-9]\d?)n([1-9]\d{0,2})k([1-9]\d{0,2})", modifier):
            ins.option(modifier)
            return int(found[1]), int(found[2]), int(found[3])
    raise ins.error(f"`{ins.opcode}` needs a shape such as .m16n8k16")


def operand_matrix(registers: Array, type_: Element, rows: int) -> Array:
    """From a row of registers for each lane to a K-major matrix for each warp.

    The registers go down the tiles of 8 rows first, then along K.
    """
    halves = rows // 8
    values = type_.values(registers).reshape(
        len(registers) // 32, 8, 4, -1, halves, max(32 // type_.bits, 1)
    )
    return values.transpose(0, 4, 1, 3, 2, 5).reshape(len(values), rows, -1)


def to_accumulators(matrices: Array) -> Array:
    """From a matrix for each warp to the layout of accumulators: a row of lanes for each element.

    Element `4j + 2h + e` is at row `8h + q` and column `8j + 2p + e`.
    """
    warps, rows, width = matrices.shape
    tiles = matrices.reshape(warps, rows // 8, 8, width // 8, 4, 2)
    return tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps * 32)


def accumulator_matrix(registers: Array, type_: Element, rows: int) -> Array:
    """From a row of accumulator registers for each lane to a matrix for each warp."""
    values = np.ascontiguousarray(registers).view(SCALARS[type_.name].dtype)
    values = values.astype(np.float32) if type_.name == "f16" else values
    tiles = values.reshape(len(registers) // 32, 8, 4, -1, rows // 8, 2)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(len(tiles), rows, -1)


def to_result(sums: Array, type_: Element, saturates: bool) -> Array:
    if type_.name == "s32":
        whole = sums.astype(np.int64)
        sums = np.clip(whole, -(2**31), 2**31 - 1) if saturates else whole
    result = sums.astype(SCALARS[type_.name].dtype, copy=False)
    return canonical_nan(result) if type_.name in ("f16", "f32") else result


def pack_accumulators(elements: Array, type_: Element, saturates: bool = False) -> Array:
    elements = to_result(elements, type_, saturates)
    if type_.name != "f16":
        return elements.view(f"u{type_.bits // 8}")
    return join(elements.reshape(-1, 2, elements.shape[1]).transpose(0, 2, 1))


def undefined_rows(marks: Array | None, rows: int, register_bytes: int = 4) -> Array | None:
    """From the marks of an operand's registers to one for each warp and row along K."""
    if marks is None:
        return None
    tiles = by_element(marks, register_bytes).reshape(len(marks) // 32, 8, -1, rows // 8)
    return np.asarray(tiles.max(axis=2).swapaxes(1, 2).reshape(-1, rows))


def undefined_sums(
    a: Array | None,
    b: Array | None,
    c: Array | None,
    shape: tuple[int, int],
    types: tuple[Element, Element],
) -> Array | None:
    """The marks of D's registers, from those of A's rows, B's columns and C's registers.

    An undefined element spoils its whole row or column, even against zeros, since it may be a NaN.
    `shape` is a warp's M and N, and `types` are C's and D's.
    """
    found = [] if c is None else [by_element(c, types[0].bits // 8)]
    for lines, axis in (a, 2), (b, 1):
        if lines is not None:
            matrices = np.broadcast_to(np.expand_dims(lines, axis), (len(lines), *shape))
            found.append(to_accumulators(matrices).T)
    return reduce(np.maximum, found).repeat(types[1].bits // 8, axis=1) if found else None


def expand_sparse(kept: Array, metadata: Array, selector: int, type_: Element) -> Array:
    """Expands each warp's 16 rows of a 2:4 sparse A (PTX manual, "Sparse matrix storage").

    Each 4 bits of metadata name the two quarters of a piece of a row that are not zero.
    """
    warps, rows, width = kept.shape
    # A quarter is a pair of 4-bit elements, and half of a tf32 one.
    unit = 2 if type_.bits == 4 else 1
    pieces = width if type_.bits == 32 else width // (2 * unit)
    nibbles = metadata.reshape(warps, 8, 4, 1) >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    lanes = pieces // 4
    chosen = nibbles[:, :, selector * lanes : (selector + 1) * lanes]
    if type_.bits >= 16:
        by_row = chosen.reshape(warps, 8, lanes, 2, 4).transpose(0, 3, 1, 2, 4)
    else:
        by_row = chosen.reshape(warps, 8, lanes // 2, 2, 8).transpose(0, 3, 1, 2, 4)
    return spread_sparse(kept, by_row.reshape(warps, rows, pieces).astype(int), type_)


def spread_sparse(kept: Array, codes: Array, type_: Element) -> Array:
    """Puts a sparse A's elements in their places, by 4 bits of metadata for each piece of a row."""
    pieces, unit, codes = codes.shape, 2 if type_.bits == 4 else 1, codes[..., None, None]
    if type_.bits == 32:
        places, size = codes >> 1 & 1, 2
    else:
        places, size = np.concatenate((codes & 3, codes >> 2), axis=-2), 4
    dense = np.zeros((*pieces, size, unit), kept.dtype)
    np.put_along_axis(dense, places, kept.reshape(*pieces, -1, unit), axis=-2)
    return dense.reshape(*pieces[:-1], -1)
