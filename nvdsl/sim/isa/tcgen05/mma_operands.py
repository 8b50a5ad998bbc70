"""Where a `tcgen05.mma` finds A, B, sparsity metadata and block scales.

The PTX manual draws these layouts in 9.7.16.10.5, 10.7 and 10.8; CUTLASS's `mma_traits_sm100.hpp`
has them as strides.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nvdsl.sim.checks.ordering import TCGEN05
from nvdsl.sim.engine.lanes import WARP
from nvdsl.sim.isa import fragments, minifloats
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.tcgen05.instruction_descriptor import Mma
from nvdsl.sim.isa.tcgen05.packing import decompress, decompress_marks
from nvdsl.sim.isa.tcgen05.pipeline import ALL_STRIPS, Issue
from nvdsl.sim.memory.tensor_memory import LANES
from nvdsl.sim.ptx.scalars import Array, round_up

#: The values of 4 bits of metadata that have a meaning.
_TWO_OF_FOUR = (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b0110, 0b1110)
_ONE_OF_TWO = (0b0100, 0b1110)


class Marked(NamedTuple):
    """Rows along K, and a mark for each row that has an undefined element."""

    values: Array
    marks: Array | None


class Operands:
    def __init__(self, issue: Issue, shape: Mma, bits: int, d_address: int) -> None:
        self.issue, self.shape, self.bits = issue, shape, bits
        self.a_type, self.b_type = (
            fragments.PACKED_E2M1 if bits == 4 else fragments.ELEMENTS[name]
            for name in (shape.a_type, shape.b_type)
        )
        #: The strips of a block that hold D. With 64 rows in one part, that is either half of each
        #: quarter, and A and the metadata must be in the same half.
        self.strips = ALL_STRIPS
        if shape.rows * shape.parts < LANES:
            self.strips = ALL_STRIPS[d_address >> 20 & 1 :: 2]
        self.a_bytes = 48 if shape.k == 96 else 32

    def a_in_shared_memory(self, descriptors: Array) -> Marked:
        tile = self.a_type, self.shape.rows, self.a_bytes, self.shape.transposes_a
        values, marks = self._tile(descriptors, *tile)
        return Marked(values[:, :, None], None if marks is None else marks[:, :, None])

    def a_in_tensor_memory(self, address: int) -> Marked:
        if self.shape.transposes_a:
            remedy = "An A in tensor memory is K-major: clear bit 15."
            raise self.issue.error("is given an instruction descriptor that transposes A", remedy)
        data, marks = self._read("A", address, self.a_bytes // 4, self._by_row, self.strips)
        return Marked(self.a_type.values(data), marks)

    def b(self, descriptors: Array, columns: int) -> Marked:
        """By thread, block and column. There may be more columns, to fill a chunk."""
        length = self.shape.k * self.bits // 8
        return self._tile(descriptors, self.b_type, columns, length, self.shape.transposes_b)

    def _tile(
        self, descriptors: Array, type_: fragments.Element, rows: int, length: int, mn_major: bool
    ) -> Marked:
        size = type_.bits // 8
        if mn_major:
            rows, length = length // size, round_up(rows * size, CHUNK)
        data, marks = self.issue.read_shared(descriptors, rows, length, mn_major, size == 4)
        bits = minifloats.BITS.get(type_.name, 8) if size == 1 else 8
        values = type_.values(decompress(data, bits))
        if marks is not None:
            marks = decompress_marks(marks, bits)
            if mn_major:
                marks = marks.max(axis=2).reshape(*marks.shape[:2], -1, size)
            marks = marks.max(axis=3)
        return Marked(values.swapaxes(2, 3) if mn_major else values, marks)

    def _by_row(self, data: Array) -> Array:
        return data.reshape(*self.issue.blocks.shape, self.shape.parts, self.shape.rows, -1)

    def _read(
        self, what: str, address: int, columns: int, pick: Callable[[Array], Array], strips: Array
    ) -> Marked:
        """`pick` makes rows of bytes from those of the window."""
        window = self.issue.window(what, address, columns, strips)
        cells, marks = self.issue.memory.read(window, TCGEN05)
        data = pick(np.ascontiguousarray(cells).view(np.uint8))
        return Marked(data, None if marks is None else pick(marks).max(axis=-1))

    def scales(self, address: int, which: str) -> Marked:
        """The codes of A's or B's scales, by thread, block, quarter and row or column of D.

        Row 32i + j has its scales in lane j of column i. Those that do not fit in that cell, as
        when K is 96, go on in the columns after those of the last 128 rows.
        """
        shape = self.shape
        count = shape.rows if which == "A" else shape.n // shape.parts
        rows = np.arange(LANES).reshape(4, WARP) % count if which == "A" else np.arange(count)
        bytes_ = shape.scale_ids[which == "B"] + np.arange(shape.scales)
        columns = rows[..., None] // WARP + bytes_ // 4 * (round_up(count, LANES) // WARP)
        lanes = np.arange(0, LANES, WARP)[:, None, None] + rows[..., None] % WARP
        width = int(columns.max()) + 1
        index = (lanes * width + columns) * 4 + bytes_ % 4

        def pick(data: Array) -> Array:
            return np.asarray(data.reshape(*self.issue.blocks.shape, -1).take(index, axis=2))

        # CUTLASS leaves the scale factor ID in an address's top two bits.
        return self._read(f"{which}'s scales", address & 2**30 - 1, width, pick, ALL_STRIPS)

    def expand_sparse(self, a: Marked, address: int) -> Marked:
        """Each 4 bits of metadata name the two quarters of a piece of a row that are not zero."""
        shape, is_wide = self.shape, self.bits >= 16

        def pick(data: Array) -> Array:
            if is_wide:
                # Two rows 8 apart share two cells, and each cell has half of K.
                data = data.reshape(-1, 2, 8, 2, 2).transpose(0, 3, 2, 1, 4)
            return self._by_row(data)

        address += shape.sparsity_selector * is_wide
        data, marks = self._read("the metadata", address, 2 - is_wide, pick, self.strips)
        codes = minifloats.unpack(data, 4).astype(int)
        kept = np.broadcast_to(a.values, (*codes.shape[:-1], a.values.shape[-1]))
        known = np.isin(codes, _ONE_OF_TWO if self.bits == 32 else _TWO_OF_FOUR)
        # Past a matrix's edge, TMA fills both A and its metadata with zeros.
        known |= ~kept.reshape(*codes.shape, -1).any(axis=-1)
        if a.marks is not None:
            marks = np.maximum(a.marks, np.zeros(codes.shape[:-1], int) if marks is None else marks)
        if marks is not None:
            known |= marks[..., None] != 0
        if not known.all():
            remedy = (
                "Each 4 bits are the indices of the two elements that are kept, the lower first."
            )
            cause = f"finds {codes[~known][0]:#06b} in its sparsity metadata"
            self.issue.batch.fault(self.issue.error(cause, remedy))
        return Marked(fragments.spread_sparse(kept, codes, self.a_type), marks)
