"""Which tiles of a GEMM's result a block computes."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.types import Index

#: Tiles go in groups of so many M tiles, so that those in flight form a square and share L2.
_GROUP_M = 8

#: A tile's batch, and its first row and column.
TileOffset = tuple[nv.Scalar, nv.Scalar, nv.Scalar]


class WorkTile(NamedTuple):
    """One tile's product."""

    #: In the result.
    offset: tuple[Index, Index, Index]
    #: The operands'.
    batch: Index
    #: The first K tile, counted from `k_start`, and how many there are.
    first: Index
    k_tiles: Index
    #: A group's bounds. A's rows and the result's stop at `m_end`, and K at `k_end`.
    m_end: Index | None = None
    k_start: Index = 0
    k_end: Index | None = None

    @property
    def a_end(self) -> Index | None:
        return self.k_end if self.m_end is None else self.m_end


class PersistentTileScheduler:
    """A cluster takes tiles `first`, `first + stride`, ... below `count`.

    Its blocks lie along M, so they all need the same tile of B.
    """

    def __init__(
        self, shape: tuple[Index, ...], tile_m: int, tile_n: int, k_slices: Index | None = None
    ) -> None:
        self._k_slices = k_slices
        self._tile_m, self._tile_n, self._cluster = tile_m, tile_n, nv.cluster_dim.x
        self._m_tiles = nv.u32(nv.ceil_div(shape[1], tile_m * self._cluster))
        self._n_tiles = nv.u32(nv.ceil_div(shape[2], tile_n))
        self.count = nv.u32(shape[0]) * self._m_tiles * self._n_tiles
        self.first = nv.u32(nv.block_idx.x // self._cluster)
        self.stride = nv.u32(nv.grid_dim.x // self._cluster)

    def read_groups(self) -> None:
        """Follows the wait for the previous kernel. A dense product has none."""

    def offset(self, index: nv.Scalar) -> TileOffset:
        """Of this block's tile."""
        batch, index = divmod(nv.u32(index), self._m_tiles * self._n_tiles)
        batch, m, n = map(nv.i32, (batch, *rasterised(index, self._m_tiles, self._n_tiles)))
        m = m * self._cluster + nv.i32(nv.block_idx.x % self._cluster)
        return batch, m * self._tile_m, n * self._tile_n

    def work(self, index: nv.Scalar, k_tiles: Index) -> WorkTile:
        """Where the operands' whole K has so many tiles."""
        offset = self.offset(index)
        if self._k_slices is None:
            return WorkTile(offset, offset[0], 0, k_tiles)
        batch, first, k_tiles = k_slice_of(offset[0], self._k_slices, k_tiles)
        return WorkTile(offset, batch, first, k_tiles)


def rasterised(
    index: nv.Scalar, m_tiles: nv.Scalar, n_tiles: nv.Scalar
) -> tuple[nv.Scalar, nv.Scalar]:
    """A matrix's M and N tile. Odd groups run backwards along N, to reuse the last tiles of B."""
    group, index = divmod(index, _GROUP_M * n_tiles)
    n, m = divmod(index, nv.minimum(m_tiles - group * _GROUP_M, _GROUP_M))
    n = nv.where(group % 2 == 0, n, n_tiles - 1 - n)
    return group * _GROUP_M + m, n


def split_k_tile(m: Index, n: Index, tile_m: int, tile_n: int) -> tuple[TileOffset, nv.Scalar]:
    """The one tile of this block's cluster, and which slice of K is this block's."""
    # N varies fastest, so tiles that share rows of A are in flight together.
    tile, k_slice = divmod(nv.u32(nv.block_idx.x), nv.cluster_dim.x)
    tile, column = divmod(tile, nv.u32(nv.ceil_div(n, tile_n)))
    batch, row = divmod(tile, nv.u32(nv.ceil_div(m, tile_m)))
    return (batch, nv.i32(row) * tile_m, nv.i32(column) * tile_n), k_slice


def k_slice_of(batch: Index, k_slices: Index, k_tiles: Index) -> tuple[nv.Scalar, ...]:
    """For a batch of a split-K workspace: the operands' batch, its first K tile, and how many."""
    (batch, k_slice), k_tiles = divmod(nv.u32(batch), nv.u32(k_slices)), nv.u32(k_tiles)
    each = nv.ceil_div(k_tiles, nv.u32(k_slices))
    first = nv.minimum(k_slice * each, k_tiles)
    return batch, first, nv.minimum(each, k_tiles - first)
