"""The producer's side of a ring that TMA fills, in the warp-specialised kernels."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.operands import Operand
from nvdsl.ops.gemm.promotion import TileScales
from nvdsl.ops.gemm.tile_scheduler import WorkTile


class Producer:
    """A stage has a tile of A and one of B, and then any f32 block scales.

    One thread starts the TMA loads. Scales have any strides, so its whole warp copies those.
    """

    def __init__(
        self,
        a: Operand,
        b: Operand,
        scales: BlockScales | None,
        stages: int,
        consumer_warps: int,
        multicast: bool = False,
    ) -> None:
        self._a, self._b = a, b
        self._scales = TileScales(scales, a.tile_mn, b.tile_mn, a.tile_k)
        self.pipeline = nv.pipeline(
            stages,
            *(a.tile, b.tile, *self._scales.tiles),
            consumer_warps=consumer_warps,
            producer_threads=None if scales is None else 32,
            multicast=multicast,
        )

    def takes_part(self) -> Any:
        """Whether this lane of the producer's warp calls `load`."""
        return True if self._scales.tiles else nv.elect_one()

    @nv.func
    def load(self, work: WorkTile) -> None:
        batch, first, k_tiles = map(nv.i32, (work.batch, work.first, work.k_tiles))
        _, m, n = work.offset
        for k_tile in nv.unroll(range(first, first + k_tiles), 1):
            with self.pipeline.produce() as (tile_a, tile_b, *scale_tiles, full):
                if not scale_tiles or nv.elect_one():
                    if scale_tiles:
                        full.expect_bytes(self._a.tile.nbytes + self._b.tile.nbytes)
                    self._a.load(tile_a, full, batch, m, k_tile, work.k_start, work.a_end)
                    self._b.load(tile_b, full, batch, n, k_tile, work.k_start, work.k_end)
                self._scales.load(scale_tiles, (batch, m, n), k_tile, "warp")
