"""Promotion: each K tile's products are summed apart, scaled, and added to the total in f32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import nvdsl as nv
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.block_scales import FP8_128, BlockScales
from nvdsl.ops.gemm.problem import Problem

#: What a K tile's sums are multiplied by: a scalar, a column or a row each.
Factors = list[nv.Fragment | nv.Scalar]


def takes_scales(problem: Problem, tile_m: int, tile_n: int) -> bool:
    """Whether they are f32, and a tile lies within one block of any that covers several rows."""
    if problem.scaling is None:
        return True
    kind, block_m, block_n = problem.scaling
    sides = (block_m, tile_m), (block_n, tile_n)
    return kind is FP8_128 and all(block == 1 or block % tile == 0 for block, tile in sides)


class TileScales:
    """The f32 block scales of a K tile, which threads copy into its stage; or none at all."""

    def __init__(self, scales: BlockScales | None, tile_m: int, tile_n: int, tile_k: int) -> None:
        self._sources: tuple[tuple[nv.Tensor, int], ...] = ()
        #: What a stage holds: a column for A and one for B.
        self.tiles: tuple[nv.Tile, ...] = ()
        if scales is not None:
            kind, block_m, block_n = scales.scaling
            self._k_tiles_per_block = kind.block_k // tile_k
            self._sources = (scales.a, block_m), (scales.b, block_n)
            lengths = nv.ceil_div(tile_m, block_m), nv.ceil_div(tile_n, block_n)
            self.tiles = tuple(nv.Tile((length, 1), nv.f32) for length in lengths)

    def load(
        self,
        tiles: Sequence[nv.Tensor],
        offset: tuple[Index, Index, Index],
        k_tile: Index,
        scope: Literal["warp", "block"],
    ) -> None:
        """Starts the copies. Past an edge they give zeros."""
        batch, *firsts = map(nv.u32, offset)
        for tile, (source, block), first in zip(tiles, self._sources, firsts, strict=False):
            row, k = nv.i64(first // block), nv.i64(nv.u32(k_tile) // self._k_tiles_per_block)
            column = source[batch, row : row + tile.shape[0], k : k + 1]
            nv.copy(tile, column, scope=scope, wait=False)


def read_scales(
    tiles: Sequence[nv.Tensor],
    origin: tuple[Index, Index],
    shape: tuple[int, int],
    scope: Literal["warp", "warpgroup"],
) -> Factors:
    """The factors of an accumulator that lies at `origin` in the block's tile."""
    if not tiles:
        return []
    of_a, of_b = tiles
    if of_b.shape[0] == 1:
        return [nv.load_fragment(of_a, (origin[0], 0), (shape[0], 1), scope=scope) * of_b[0, 0]]
    by_column = nv.load_fragment(of_b.T, (0, origin[1]), (1, shape[1]), scope=scope)
    if of_a.shape[0] == 1:
        return [by_column * of_a[0, 0]]
    return [nv.load_fragment(of_a, (origin[0], 0), (shape[0], 1), scope=scope), by_column]


def scaled(part: nv.Fragment, factors: Factors) -> nv.Fragment:
    for factor in factors:
        part = part * factor
    return part
