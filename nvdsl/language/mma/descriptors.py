"""Matrix descriptors, by which wgmma and tcgen05.mma find an operand in shared memory.

See the PTX manual's "Matrix Descriptor Format", "Shared memory descriptor" and "Strides".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from nvdsl.errors import CompileError
from nvdsl.ir.rewriting import defining_op
from nvdsl.language.core import types
from nvdsl.language.core.conversion import convert, unhoisted
from nvdsl.language.core.values import Scalar, constant, expr_of, multiple_of, raw, wrap
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.tensors import Tensor
from nvdsl.layout.shared import ATOM_ROWS

Integer = TypeVar("Integer", int, Scalar)


class Field(NamedTuple):
    first_bit: int
    bits: int
    #: How many low bits of the value are left out: 4 for bytes, which count in units of 16.
    dropped: int = 0

    def encode(self, value: Integer) -> Integer:
        kept: Integer = (value & (1 << self.bits + self.dropped) - 1) >> self.dropped
        return kept << self.first_bit if self.first_bit else kept


START_ADDRESS = Field(0, 14, 4)
#: The leading dimension byte offset and the stride dimension byte offset.
LBO, SBO = Field(16, 14, 4), Field(32, 14, 4)
SWIZZLE_MODE = Field(62, 2)
#: By swizzle width. A width of 16 bytes is the manual's "no swizzle".
SWIZZLE_MODES = {16: 0, 128: 1, 64: 2, 32: 3}
#: tcgen05's descriptor has 1 here, and is otherwise wgmma's.
VERSION = Field(46, 3)


class _Reader(NamedTuple):
    version: int
    #: The sizes in bits of the elements that it can read M-major or N-major.
    transposes: tuple[int, ...]


_READERS = {"wgmma": _Reader(0, (16,)), "tcgen05": _Reader(1, (8, 16))}


class SharedOperand:
    """A tile of (M or N) by K, and the descriptor of each instruction's part of it."""

    def __init__(self, tile: Tensor, side: str, k: int, reader: str = "wgmma") -> None:
        """`side` is "left" or "right", and `k` is one instruction's K."""
        layout = tile._shared_layout
        if tile._memory.space != "shared" or layout is None or layout.contiguous_axis is None:
            raise CompileError(
                f"{reader} reads a swizzled tile in shared memory, and the {side} operand is "
                + repr(tile.T if side == "right" else tile)
                + (" with no swizzle" if tile._memory.space == "shared" else ""),
                "Make it with nv.shared(shape, dtype, swizzle=128), or from a tensor map's .tile.",
            )
        self.k_major = layout.contiguous_axis == 1
        if not self.k_major and tile.dtype.bits not in _READERS[reader].transposes:
            raise CompileError(
                f"{reader} reads {tile.dtype} only K-major, and in the {side} operand the elements "
                "along K are not contiguous",
                "Store it transposed, and multiply by its .T.",
            )
        width, start = layout.swizzle_width, tile._origin[layout.contiguous_axis]
        columns = width // tile.dtype.itemsize
        if self.k_major:
            unit = min(columns, k)
        else:
            in_one_atom = isinstance(start, int) and start % columns + tile.shape[0] <= columns
            unit = 16 // tile.dtype.itemsize if in_one_atom else columns
        if (
            not is_same(tile.strides[1 - layout.contiguous_axis], columns)
            or multiple_of(start) % unit
            or multiple_of(tile._offset) % (ATOM_ROWS * width)
        ):
            raise CompileError(
                f"{reader} needs the {side} operand to start on a multiple of {ATOM_ROWS} stored "
                f"rows and of {unit} stored columns, and to skip no rows",
                "Slice it so; nv.assume_multiple states what the compiler cannot see.",
            )
        lbo, sbo = _strides(self.k_major, width, layout.atom_stride)
        self._high = SWIZZLE_MODE.encode(SWIZZLE_MODES[width]) | SBO.encode(sbo)
        self._high |= VERSION.encode(_READERS[reader].version)
        # The buffer's own part is apart, so that a loop over stages has only an addition left.
        buffer = START_ADDRESS.encode(tile._memory.shared_address(0)) | LBO.encode(lbo)
        # Of a tile that stays put, LLVM would hoist each K step's descriptor out of the main loop.
        # They overflow the uniform registers, and then spill or take the accumulators' room.
        self._low = unhoisted(buffer + _in_address_units(tile._logical_offset([0, 0])))
        self._tile = tile._with(start=0)

    def descriptor(self, mn: int, k: int) -> Scalar:
        step = self._tile._logical_offset([mn, k]) - self._tile._logical_offset([0, 0])
        # The address cannot overflow its field, so a step is one 32-bit addition.
        return convert(self._low + _in_address_units(step), types.u64) | self._high


def unswizzled_descriptor(tile: Tensor, indices: Sequence[Any]) -> Scalar:
    """For tcgen05.cp: rows of 16 bytes that follow one another from an element on."""
    fields = VERSION.encode(_READERS["tcgen05"].version) | SBO.encode(ATOM_ROWS * 16)
    buffer = START_ADDRESS.encode(tile._memory.shared_address(0))
    return convert(buffer + _in_address_units(tile._logical_offset(indices)), types.u64) | fields


def _strides(k_major: bool, swizzle_width: int, atom_stride: int) -> tuple[int, int]:
    """The LBO and the SBO, from the bytes between atoms that lie side by side."""
    next_rows = ATOM_ROWS * swizzle_width
    if swizzle_width == 16:
        return (atom_stride, next_rows) if k_major else (next_rows, atom_stride)
    # One instruction's K lies within a K-major atom, so that has no use for its LBO.
    return 16 if k_major else atom_stride, next_rows


def _in_address_units(offset: int | Scalar) -> int | Scalar:
    if not (expr := expr_of(offset)).terms:
        return expr.constant >> START_ADDRESS.dropped
    exact = _divided(raw(convert(offset, types.i64)), 1 << START_ADDRESS.dropped)
    return convert(offset >> START_ADDRESS.dropped, types.u32) if exact is None else exact


def _divided(mlir: Any, divisor: int) -> Scalar | None:
    """An i64 sum of multiples of `divisor`, divided, as a u32. None if it is no such sum.

    LLVM would shift each term left and the sum right, in every step of a main loop.
    """
    if divisor == 1:
        return convert(wrap(mlir, types.i64), types.u32)
    if (op := defining_op(mlir)) is None:
        return None
    if op.name == "arith.addi":
        left, right = (_divided(term, divisor) for term in op.operands)
        return None if left is None or right is None else left + right
    if (factor := _constant(mlir)) is not None:
        return None if factor % divisor else constant(factor // divisor % 2**32, types.u32)
    if op.name == "arith.muli" and (factor := _constant(op.operands[1])):
        common = math.gcd(factor, divisor)
        rest = _divided(op.operands[0], divisor // common)
        return None if rest is None else rest * (factor // common % 2**32)
    return None


def _constant(mlir: Any) -> int | None:
    op = defining_op(mlir)
    return op.attributes["value"].value if op is not None and op.name == "arith.constant" else None
