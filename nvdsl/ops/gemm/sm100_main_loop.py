"""A Blackwell GEMM's loop over K: one thread issues TMA loads, and another tcgen05.mma.

Warpgroup 0 has those two, and the consumer warpgroups after it read the sums.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.operands import Operand
from nvdsl.ops.gemm.problem import Traits
from nvdsl.ops.gemm.promotion import TileScales
from nvdsl.ops.gemm.tile_scheduler import WorkTile

TILE_M = 128
LOAD_WARP, MMA_WARP, SCALES_WARP = range(3)
#: The columns that are read from tensor memory at a time, beside totals that fill most registers.
_SCALED_PART = 32
_TENSOR_MEMORY_COLUMNS = 512
_SCALE_STAGES = 4


class Tcgen05Config(NamedTuple):
    """Stored tuning results hold these fields, in order."""

    persistent: bool
    tile_n: int
    stages: int
    #: A cluster's blocks. They are a pair if the kernel is persistent, and else split K.
    cluster: int

    @property
    def tile_m(self) -> int:
        """A block's rows. A pair has twice as many."""
        return TILE_M

    @property
    def is_pair(self) -> bool:
        return self.persistent and self.cluster == 2

    @property
    def loaded_n(self) -> int:
        """The columns of B that one block loads."""
        return self.tile_n // (1 + self.is_pair)

    @property
    def consumers(self) -> int:
        """Each takes its share of the columns."""
        return 2 if self.persistent else 1


class MainLoop:
    """The pipelines of operands and of accumulators, and each role's side of them for one tile.

    With f32 block scales each K tile has an accumulator of its own, and a third pipeline brings the
    consumers its scales.
    """

    def __init__(
        self,
        a: nv.TensorMap,
        b: nv.TensorMap,
        scales: BlockScales | None,
        config: Tcgen05Config,
        traits: Traits,
    ) -> None:
        self.a = Operand(a, TILE_M, traits.a_k_major)
        self.b = Operand(b, config.loaded_n, traits.b_k_major)
        # TMA fills with zeros past the end of K, so a K tile too many does no harm.
        self.k_tiles = nv.maximum(nv.ceil_div(nv.i32(self.a.k), self.a.tile_k), 1)
        self.columns = config.tile_n // config.consumers
        self._config, self._scaling = config, scales.scaling if scales else None
        pair, shape = config.is_pair, (TILE_M, config.tile_n)
        self._operands = nv.pipeline(
            config.stages, self.a.tile, self.b.tile, consumer_warps=1, pair=pair
        )
        stages = 2 if config.persistent else 1
        if scales is not None:
            stages = min(_TENSOR_MEMORY_COLUMNS // config.tile_n, _SCALE_STAGES)
            self._scales = TileScales(scales, *shape, self.a.tile_k)
            self._factors = nv.pipeline(
                _SCALE_STAGES, *self._scales.tiles, consumers=config.consumers, producer_threads=32
            )
        self._sums = nv.accumulator_pipeline(stages, shape, consumers=config.consumers, pair=pair)

    @nv.func
    def run_producers(self, for_each_tile: Callable[[Callable[..., None]], None]) -> None:
        """Gives each warp of warpgroup 0 its role, a function of a `WorkTile`."""
        if nv.warp_idx == LOAD_WARP:
            if nv.elect_one():
                for_each_tile(self._load)
        elif nv.warp_idx == MMA_WARP:
            if (not self._config.is_pair or nv.cluster_rank == 0) and nv.elect_one():
                for_each_tile(self._multiply)
        elif self._scaling and nv.warp_idx == SCALES_WARP:
            for_each_tile(self._load_scales)

    @nv.func
    def _load(self, work: WorkTile) -> None:
        _, m, n = work.offset
        if self._config.is_pair:
            n += nv.i32(nv.cluster_rank) * self._config.loaded_n
        for k_tile in nv.unroll(range(work.first, work.first + work.k_tiles), 1):
            with self._operands.produce() as (tile_a, tile_b, full):
                self.a.load(tile_a, full, work.batch, m, k_tile, work.k_start, work.a_end)
                self.b.load(tile_b, full, work.batch, n, k_tile, work.k_start, work.k_end)

    @nv.func
    def _load_scales(self, work: WorkTile) -> None:
        for k_tile in nv.unroll(range(work.first, work.first + work.k_tiles), 1):
            with self._factors.produce() as (*tiles, _):
                self._scales.load(tiles, work.offset, k_tile, "warp")

    @nv.func
    def _multiply(self, work: WorkTile) -> None:
        if self._scaling:
            for _ in nv.unroll(range(work.k_tiles), 1):
                with self._sums.produce() as acc:
                    self._k_tile(acc, overwrite=True)
            # The consumers put their totals in this one, which frees their registers.
            self._sums.reserve().commit()
        else:
            with self._sums.produce() as acc:
                self._k_tile(acc, overwrite=True)
                for _ in nv.unroll(range(1, work.k_tiles), 1):
                    self._k_tile(acc, overwrite=False)

    def _k_tile(self, acc: nv.TensorMemory, overwrite: bool) -> None:
        with self._operands.consume() as (tile_a, tile_b):
            acc.add(self.a.matrix(tile_a) @ self.b.matrix(tile_b).T, overwrite=overwrite)

    @nv.func
    def consume(self, k_tiles: Index, finish: Callable[[nv.TensorMemory, Index], None]) -> None:
        """Gives `finish` a consumer's columns of the sum, and the first one's place in the tile."""
        first = nv.i32(nv.warpgroup_idx - 1) * self.columns if self._config.consumers > 1 else 0
        totals = self._scaled_sums(k_tiles, first) if self._scaling else []
        with self._sums.consume() as acc:
            own = acc[:, first : first + self.columns]
            for index, total in nv.unroll(enumerate(totals)):
                own[:, index * total.shape[1] : (index + 1) * total.shape[1]] = total
            finish(own, first)

    @nv.func
    def _scaled_sums(self, k_tiles: Index, first: Index) -> list[nv.Fragment]:
        part = min(_SCALED_PART, self.columns)
        totals = [nv.fragment((TILE_M, part), nv.f32) for _ in range(0, self.columns, part)]
        assert self._scaling
        _, block_m, block_n = self._scaling
        for _ in nv.unroll(range(k_tiles), 1):
            with self._factors.consume() as (of_a, of_b), self._sums.consume() as acc:
                # A scale for many rows or columns joins the other one, which saves a multiply.
                common = of_a[0, 0] if block_m > 1 else 1.0
                common *= of_b[nv.u32(first) // block_n, 0] if block_n > 1 else 1.0
                for index in nv.unroll(range(len(totals))):
                    column = first + index * part
                    sums = read(acc, column, part)
                    if block_m == 1 and index == 0:
                        common *= nv.load_fragment(of_a, like=sums)
                    if block_n > 1:
                        totals[index] += sums * common
                    else:
                        by_column = nv.load_fragment(of_b.T, (0, column), (1, part), like=sums)
                        totals[index] += sums * common * by_column
        return totals


def read(acc: nv.TensorMemory, column: Index, columns: int) -> nv.Fragment:
    """In this layout a thread needs few of the scales and operands that go by column."""
    return acc[:, column : column + columns].load("16x256b")
