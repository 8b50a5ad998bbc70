"""Which tiles of queries a block computes, where sequences are packed.

Only the device knows the tiles, and their costs differ widely. So their table is sorted as it is
written, into the pattern that a `Rotation` deals out evenly.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.ends import TABLE_THREADS, Ends, Tile, TileTable
from nvdsl.ops.common.types import Array
from nvdsl.ops.fmha.config import Config
from nvdsl.ops.fmha.mask import Masking, Sequence
from nvdsl.ops.fmha.tile_scheduler import FastDivmod, Rotation

#: So many neighbours are sorted together. The K and V of more might not fit in L2.
_SORTED = 256


class PackedScheduler(NamedTuple):
    table: TileTable
    rotation: Rotation
    capacity: FastDivmod
    tile_q: nv.Const[int]

    @classmethod
    def of(
        cls,
        like: Array,
        ends: Ends,
        kv_ends: Ends | None,
        heads: int,
        masking: Masking,
        config: Config,
    ) -> PackedScheduler:
        """Launches the kernel that checks the ends and lists the tiles."""
        order = _BySteps._make((masking, config.tile_q, config.tile_kv, config.is_persistent))
        table = TileTable.of(like, ends, config.tile_q, kv_ends, order)
        return cls(table, Rotation.of(heads), FastDivmod.by(table.capacity), config.tile_q)

    @property
    def tiles(self) -> Any:
        """At most."""
        return self.table.capacity * self.rotation.heads

    def for_each_tile(self, action: Callable[..., None]) -> None:
        """As `DenseScheduler`'s, but a block may get no tile."""
        self.rotation.for_each_place(self.capacity.divisor, lambda *at: self._take(action, *at))

    def for_tile_of_block(self, action: Callable[..., None]) -> None:
        self._take(action, *self.capacity.divmod(nv.u32(nv.block_idx.x)))

    @nv.func
    def _take(self, action: Callable[..., None], head: nv.Scalar, place: nv.Scalar) -> None:
        tile = self.table.tile(place)
        if tile.row != tile.end:
            q_tile = nv.i32(nv.u32(tile.row - tile.start) // self.tile_q)
            action(nv.u32(0), head, q_tile, _sequence(tile))


def _sequence(tile: Tile) -> Sequence:
    lengths = tile.end - tile.start, tile.other_end - tile.other_start
    return Sequence(*lengths, tile.start, tile.other_start, tile.end, tile.other_end)


class _BySteps(NamedTuple):
    masking: Masking
    tile_q: nv.i32
    tile_kv: nv.u32
    #: If not, the GPU deals the tiles out, and the longest must come first.
    is_persistent: nv.Const[bool]

    @nv.func
    def place_of(self, tile: Tile, index: nv.Scalar) -> nv.Scalar:
        """A tile's rank among its neighbours is the number of greater keys. No two are equal."""
        mask = self.masking.of(*_sequence(tile)[:2])
        first_tile, last_tile = mask.tiles(tile.row - tile.start, self.tile_q, self.tile_kv)
        steps = min(nv.u32(last_tile - first_tile + 1), 2**32 // _SORTED - 1)
        keys, thread = nv.shared(TABLE_THREADS, nv.u32), nv.u32(nv.thread_idx.x)
        is_used = index < tile.count
        key = keys[thread] = (steps if is_used else 0) * _SORTED + ~thread % _SORTED
        nv.sync_threads()
        if not is_used:
            return index
        neighbours, first = keys.reshape(-1, _SORTED)[thread // _SORTED], index // _SORTED * _SORTED
        rank, count = nv.u32(0), min(nv.u32(tile.count) - first, _SORTED)
        for at in range(0, count, 32):
            rank += sum(nv.u32(other > key) for other in neighbours[at : at + 32].load())
        if self.is_persistent:
            rank = count // 2 + rank // 2 if rank % 2 == 0 else count // 2 - 1 - rank // 2
        return first + rank
