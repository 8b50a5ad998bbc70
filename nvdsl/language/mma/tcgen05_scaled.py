"""tcgen05.mma with block scales, which tcgen05.cp first brings into tensor memory.

See the PTX manual's "Block Scaling for tcgen05.mma". A copy and the products after it run in order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm
from nvdsl.language.core import types
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, constant, multiple_of, raw
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma import tcgen05
from nvdsl.language.mma.descriptors import Field, unswizzled_descriptor
from nvdsl.language.mma.instruction import Instruction, Scales
from nvdsl.language.mma.scale_layout import ATOM_COLUMNS, ATOM_ROWS, LINES, InterleavedScales
from nvdsl.language.tmem.allocation import LANES, allocation, as_pointer
from nvdsl.language.tmem.issuer import one_thread, scratch_columns

if TYPE_CHECKING:
    from nvdsl.language.tmem.tensors import TensorMemory

# Where the manual's "Instruction descriptor" differs from that of the kinds with no scales.
B_SCALE_ID, SCALE_TYPE, M, A_SCALE_ID = Field(4, 2), Field(23, 1), Field(27, 2, 7), Field(29, 2)
_INPUT_CODES: dict[DType, int] = {types.f8e4m3: 0, types.f8e5m2: 1, types.f4e2m1x2: 1}
#: An atom takes a 32-bit column of tensor memory for every 32 of its rows.
_ATOM_WIDTH = ATOM_ROWS // LINES


class _ScaleCopy:
    """The atoms that one operand needs. In tensor memory, those of the same blocks lie together."""

    def __init__(self, scales: Scales, side: str, rows: int, blocks: int, step: int) -> None:
        """`step` is one instruction's blocks."""
        if not isinstance(scales, InterleavedScales) or scales.atoms._memory.space != "shared":
            raise CompileError(
                f"tcgen05.cp reads interleaved scales in shared memory, and the {side} operand's "
                "are not",
                "Lay them out with nv.interleave_scales or nv.scale_index, and load them into a "
                "tile of (rows / 128, blocks / 4, 2, 256) with no swizzle.",
            )
        (row, block), self.tile = scales.origin, scales.atoms
        unit = step if isinstance(block, int) else ATOM_COLUMNS
        if multiple_of(row) % ATOM_ROWS or multiple_of(block) % unit:
            raise CompileError(
                f"tcgen05.mma needs the {side} operand's scales to start on a multiple of "
                f"{ATOM_ROWS} rows and of {unit} blocks",
                "Slice it so; nv.assume_multiple states what the compiler cannot see.",
            )
        if (given := scales.whole_shape[0] - (row if isinstance(row, int) else 0)) < rows:
            raise CompileError(
                f"the {side} operand has scales for {given} rows, and the product has {rows}",
                "In a pair, each block holds half of B, and the scales of all of it.",
            )
        self._corner = row // ATOM_ROWS, block // ATOM_COLUMNS
        self._skipped = block % ATOM_COLUMNS if isinstance(block, int) else 0
        self._down, self._along = (
            -(-rows // ATOM_ROWS),
            -(-(self._skipped + blocks) // ATOM_COLUMNS),
        )
        self.columns = self._down * self._along * _ATOM_WIDTH

    def sources(self) -> list[Any]:
        """A descriptor for each atom."""
        row, column = self._corner
        return [
            raw(unswizzled_descriptor(self.tile, [row + i, column + j, 0, 0]))
            for j in range(self._along)
            for i in range(self._down)
        ]

    def place(self, block: int) -> tuple[int, int]:
        """The column and the byte in it at which a block's scales start."""
        atom, byte = divmod(self._skipped + block, ATOM_COLUMNS)
        return atom * self._down * _ATOM_WIDTH, byte


def issue(
    row: Instruction,
    d: TensorMemory,
    a: Tensor | TensorMemory,
    b: Tensor,
    overwrite: bool | Scalar,
    *scales: Scales,
) -> None:
    operands, what = tcgen05.Operands(row, d, a, b), "a product into tensor memory"
    if d.shape[0] != LANES:
        raise CompileError(
            f"a product with block scales is added to {d!r}", f"Give it {LANES} rows."
        )
    if a.dtype is types.f4e2m1x2 and not (operands.a_k_major and operands.b_k_major):
        raise CompileError(
            f"tcgen05.mma reads {a.dtype} only K-major", "Store tiles of (M, K / 2) and (N, K / 2)."
        )
    steps, each = list(operands.steps()), row.scale_vector
    left, right = (
        _ScaleCopy(own, side, rows, len(steps) * each, each)
        for own, side, rows in zip(scales, ("left", "right"), d.shape, strict=True)
    )
    fields = {
        tcgen05.A_TYPE: _INPUT_CODES[a.dtype],
        tcgen05.B_TYPE: _INPUT_CODES[b.dtype],
        tcgen05.TRANSPOSE_A: int(not operands.a_k_major),
        tcgen05.TRANSPOSE_B: int(not operands.b_k_major),
        tcgen05.N: operands.n,
        SCALE_TYPE: int(row.scales is types.f8e8m0),
        M: operands.m,
    }
    group, sources = allocation().group, left.sources() + right.sources()
    first = scratch_columns("block scales", left.columns + right.columns)
    with one_thread(what, *operands.tiles, left.tile, right.tile):
        for atom, source in enumerate(sources):
            nvvm.tcgen05_cp(
                *(
                    nvvm.Tcgen05CpShape.SHAPE_32x128b,
                    as_pointer(first + atom * _ATOM_WIDTH),
                    source,
                ),
                group=group,
                multicast=nvvm.Tcgen05CpMulticast.WARPX4,
            )
        for step, matrices in enumerate(steps):
            column_a, fields[A_SCALE_ID] = left.place(step * each)
            column_b, fields[B_SCALE_ID] = right.place(step * each)
            descriptor = constant(sum(f.encode(value) for f, value in fields.items()), types.u32)
            nvvm.tcgen05_mma_block_scale(
                *(nvvm.MMABlockScaleKind[row.kind.upper()], group, d._pointer(), *matrices),
                *(raw(descriptor), tcgen05.accumulates(overwrite, step)),
                *(as_pointer(first + column) for column in (column_a, left.columns + column_b)),
                block_scale=nvvm.Tcgen05MMABlockScale[f"BLOCK{row.scale_block}"],
            )
