"""The tile schedulers of a grouped GEMM, which are all that sets it apart from a dense one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import nvdsl as nv
from nvdsl.ops.common.ends import TileTable
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler, WorkTile, rasterised


@dataclass(frozen=True)
class Groups:
    """The groups divide the rows of A and of the result, or else the K of both operands.

    Those arrays have one batch, and the others one for each group.
    """

    #: Of the clusters' M tiles, or else of whole groups.
    table: TileTable
    count: nv.i32
    ragged: nv.Const[Literal["m", "k"]]
    #: A cluster's blocks then share A. Along M, a group's last cluster may be half empty.
    cluster_along_n: nv.Const[bool] = False


class RaggedMScheduler(PersistentTileScheduler):
    """Group after group, each in the order of a dense product's tiles."""

    def __init__(self, groups: Groups, shape: tuple[Index, ...], tile_m: int, tile_n: int) -> None:
        super().__init__(shape, tile_m, tile_n)
        self._table, self._groups = groups.table, groups.count
        self._cluster_n = self._cluster if groups.cluster_along_n else 1
        self._cluster_m = self._cluster // self._cluster_n
        self._n_tiles = nv.ceil_div(self._n_tiles, self._cluster_n)

    def read_groups(self) -> None:
        self.count = nv.u32(self._table.tile(0).count) * self._n_tiles

    def work(self, index: nv.Scalar, k_tiles: Index) -> WorkTile:
        rows = self._tile_m * self._cluster_m
        entry, n = divmod(nv.u32(index), self._n_tiles)
        tile = self._table.tile(entry)
        in_group = nv.u32(tile.row - tile.start) // rows * self._n_tiles + n
        m_tiles = nv.ceil_div(nv.u32(tile.end - tile.start), rows)
        m, n = rasterised(in_group, m_tiles, self._n_tiles)
        rank = nv.u32(nv.block_idx.x)
        m = m * self._cluster_m + rank % self._cluster_m
        n = n * self._cluster_n + rank % self._cluster_n
        offset = nv.i32(0), tile.start + nv.i32(m * self._tile_m), nv.i32(n * self._tile_n)
        # Rows past the last end take one K tile from past the end of K, which loads as zeros.
        is_spare = tile.group == self._groups
        first = nv.where(is_spare, nv.i32(k_tiles), 0)
        k_tiles = nv.where(is_spare, 1, nv.i32(k_tiles))
        return WorkTile(offset, tile.group, first, k_tiles, m_end=tile.end)


class RaggedKScheduler(PersistentTileScheduler):
    """The tiles of a batch of products, each with a K of its own."""

    def __init__(
        self, groups: Groups, shape: tuple[Index, ...], tile_m: int, tile_n: int, tile_k: int
    ) -> None:
        super().__init__(shape, tile_m, tile_n)
        self._table, self._tile_k = groups.table, tile_k

    def work(self, index: nv.Scalar, k_tiles: Index) -> WorkTile:
        offset = self.offset(index)
        group = self._table.tile(offset[0])
        # An empty group takes one K tile of zeros.
        k_tiles = nv.i32(nv.maximum(nv.ceil_div(nv.u32(group.end - group.start), self._tile_k), 1))
        return WorkTile(offset, 0, 0, k_tiles, k_start=group.start, k_end=group.end)


def tile_scheduler(
    groups: Groups | None,
    shape: tuple[Index, ...],
    tile: tuple[int, int, int],
    k_slices: Index | None = None,
) -> PersistentTileScheduler:
    """For a result of that shape, in tiles of that M, N and K. Groups never split K."""
    if groups is None:
        return PersistentTileScheduler(shape, *tile[:2], k_slices)
    if groups.ragged == "m":
        return RaggedMScheduler(groups, shape, *tile[:2])
    return RaggedKScheduler(groups, shape, *tile)
