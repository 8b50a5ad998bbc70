"""An mx or nvfp4 operand as TMA loads it: a K tile of numbers, and the atoms of their scales."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.ops.common.arrays import PACKED_FP4
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.block_scales import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, ATOM_SHAPE, MX, NVFP4
from nvdsl.ops.gemm.operands import Operand, operand_map
from nvdsl.ops.gemm.problem import Gemm, Problem

#: The maps of an operand's numbers and of its scales.
Maps = tuple[nv.TensorMap, nv.TensorMap]


def takes(problem: Problem) -> bool:
    return problem.scaling is not None and problem.scaling.format in (MX, NVFP4)


def maps(gemm: Gemm, rows: Sequence[int], scaled_rows: Sequence[int], k_bytes: int) -> list[Maps]:
    """For A and for B, whose tiles have so many `rows`, and come with the scales of so many."""
    assert gemm.scales is not None
    numbers = k_bytes * (1 + (gemm.a.dtype == PACKED_FP4))
    along = nv.ceil_div(numbers // gemm.scales.scaling.format.block_k, ATOM_BLOCKS)
    sides = zip((gemm.a, gemm.b), (gemm.scales.a, gemm.scales.b), rows, scaled_rows, strict=True)
    both = []
    for operand, scales, own, scaled in sides:
        shape = *scales.shape[:2], scales.shape[2] // ATOM_BYTES, *ATOM_SHAPE
        atoms = scales.as_strided(shape, (*scales.strides[:2], ATOM_BYTES, ATOM_SHAPE[1], 1))
        box = 1, nv.ceil_div(scaled, ATOM_ROWS), along, *ATOM_SHAPE
        both.append((operand_map(operand, own, True, 1, k_bytes), nv.TensorMap(atoms, box, None)))
    return both


class ScaledOperand:
    """A as (M, K), or B as (N, K)."""

    def __init__(self, sources: Maps) -> None:
        numbers, self._scales = sources
        self._numbers = Operand(numbers, numbers.box[1], True, numbers.box[2])
        self.tiles = self._numbers.tile, nv.Tile(self._scales.box[1:], self._scales.dtype)
        block = next(
            kind.block_k for kind in (MX, NVFP4) if kind.scales == self._scales.dtype.dtype
        )
        blocks = numbers.box[2] * (1 + (numbers.dtype == nv.f4e2m1x2)) // block
        #: How many K tiles share the same atoms. Each stage holds them whole.
        self.group = nv.ceil_div(ATOM_BLOCKS, blocks)
        self.k_groups = nv.ceil_div(nv.i32(self._numbers.k), numbers.box[2] * self.group)

    def load(
        self,
        tiles: Sequence[nv.Tensor],
        full: nv.MBarrier,
        batch: Index,
        mn: Index,
        k_tile: Index,
        skipped: Index = 0,
    ) -> None:
        """The numbers start `skipped` rows after the scales. Past the end of K both are zeros."""
        self._numbers.load(tiles[0], full, batch, mn + skipped, k_tile)
        batch = nv.minimum(batch, self._scales.shape[0] - 1)
        atom = mn // ATOM_ROWS, k_tile // self.group * self._scales.box[2]
        self._scales.load(tiles[1], (batch, *atom, 0, 0), full)

    def matrix(self, tiles: Sequence[nv.Tensor], place: int = 0) -> nv.Scaled:
        """Of a loaded K tile, which has this `place` in its group."""
        return nv.scaled(tiles[0], tiles[1], origin=(0, place * ATOM_BLOCKS // self.group))
