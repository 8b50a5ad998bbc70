"""A GEMM's operands as TMA loads them, K-major or not."""

from __future__ import annotations

from typing import TypeVar

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.types import Array, Index

T = TypeVar("T")

#: The usual K tile is one row of the 128-byte swizzle.
TILE_K_BYTES = 128


def as_stored(mn: T, k: T, k_major: bool) -> tuple[T, T]:
    return (mn, k) if k_major else (k, mn)


def aligned(like: Array, operand: nv.ArrayView) -> tuple[nv.ArrayView, bool]:
    """An operand in rows that start on 16 bytes, as TMA and cp.async need; and if it is K-major."""
    operand = arrays.shared_batch(operand)
    if operand.shape[2] == 0 or arrays.tma_can_load(operand):
        return operand, True
    # wgmma and ldmatrix transpose only 16-bit types.
    if operand.dtype in arrays.FLOAT16S and abs(operand.strides[1]) < abs(operand.strides[2]):
        flipped = arrays.transposed(operand)
        return flipped if arrays.tma_can_load(flipped) else arrays.packed(like, flipped), False
    return arrays.packed(like, operand), True


def operand_map(
    operand: nv.ArrayView,
    tile_mn: int,
    k_major: bool,
    sharers: int = 1,
    tile_k_bytes: int = TILE_K_BYTES,
    ragged: bool = False,
) -> nv.TensorMap:
    """The map for an `Operand`. Each of the blocks that share a tile loads a slice of it."""
    itemsize = operand.dtype.itemsize
    rows, columns = as_stored(tile_mn, tile_k_bytes // itemsize, k_major)
    box, swizzle = (1, rows // sharers, columns), min(columns * itemsize, 128)
    return nv.TensorMap(operand, box, swizzle, ragged_axis=1 if ragged else None)


class Operand:
    """A as (M, K), or B as (N, K), whichever way it is stored."""

    def __init__(
        self, source: nv.TensorMap, tile_mn: int, k_major: bool, tile_k_bytes: int = TILE_K_BYTES
    ) -> None:
        self._source, self._k_major = source, k_major
        self.tile_mn, self.tile_k = tile_mn, tile_k_bytes // source.dtype.itemsize
        _, rows, columns = source.shape
        self.mn, self.k = (rows, columns) if k_major else (columns, rows)
        self.tile = nv.Tile(as_stored(tile_mn, self.tile_k, k_major), source.dtype, source.swizzle)

    def load(
        self,
        tile: nv.Tensor,
        full: nv.MBarrier,
        batch: Index,
        mn: Index,
        k_tile: Index,
        k_start: Index = 0,
        end: Index | None = None,
    ) -> None:
        """If the map's box is a slice of the tile, each block multicasts one to the cluster."""
        batch = nv.minimum(batch, self._source.shape[0] - 1)
        row, column = as_stored(mn, k_start + k_tile * self.tile_k, self._k_major)
        rows = self._source.box[1]
        if rows == tile.shape[0]:
            self._source.load(tile, (batch, row, column), full, end=end)
        else:
            first, all_blocks = nv.cluster_rank * rows, 2**nv.cluster_dim.x - 1
            offset = batch, row + first, column
            self._source.load(
                tile[first : first + rows], offset, full, multicast=all_blocks, end=end
            )

    def matrix(self, tile: nv.Tensor) -> nv.Tensor:
        """A loaded tile, with K as its last axis."""
        return tile if self._k_major else tile.T
