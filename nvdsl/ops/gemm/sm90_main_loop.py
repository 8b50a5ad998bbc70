"""A Hopper GEMM's loop over K: a producer issues TMA loads, and consumer warpgroups wgmma."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARPGROUP_M
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm.operands import Operand
from nvdsl.ops.gemm.problem import Traits

CONSUMERS = 2


class CooperativeConfig(NamedTuple):
    """Both consumers share each tile. Stored tuning results hold these fields, in order."""

    persistent: bool
    tile_n: int
    stages: int
    #: A cluster's blocks. They multicast B if the kernel is persistent, and else split K.
    cluster: int

    @property
    def tile_m(self) -> int:
        return CONSUMERS * WARPGROUP_M


class PingPongConfig(NamedTuple):
    """Each consumer has tiles of its own."""

    tile_m: int
    tile_n: int
    stages: int
    cluster: int

    @property
    def persistent(self) -> bool:
        return True


Config = CooperativeConfig | PingPongConfig


class MainLoop:
    """The pipeline over K, and the producer's and the consumers' sides of it for one tile."""

    def __init__(self, a: nv.TensorMap, b: nv.TensorMap, config: Config, traits: Traits) -> None:
        self.a = Operand(a, config.tile_m, traits.a_k_major)
        self.b = Operand(b, config.tile_n, traits.b_k_major)
        # TMA fills with zeros past the end of K, so a K tile too many does no harm.
        self.k_tiles = nv.maximum(nv.ceil_div(nv.i32(self.a.k), self.a.tile_k), 1)
        readers = 1 if isinstance(config, PingPongConfig) else CONSUMERS
        self._shape, self._promotes = (config.tile_m // readers, config.tile_n), traits.promotes
        multicast = config.persistent and config.cluster > 1
        self.pipeline = nv.pipeline(
            config.stages, self.a.tile, self.b.tile, consumers=readers, multicast=multicast
        )

    @nv.func
    def load(self, batch: Index, m: Index, n: Index, first: Index, k_tiles: Index) -> None:
        for k_tile in nv.unroll(range(first, first + k_tiles), 1):
            with self.pipeline.produce() as (tile_a, tile_b, full):
                self.a.load(tile_a, full, batch, m, k_tile)
                self.b.load(tile_b, full, batch, n, k_tile)

    @nv.func
    def mma(
        self,
        row: Index,
        k_tiles: Index,
        after_first: Callable[[], None] = lambda: None,
        after_last: Callable[[], None] = lambda: None,
    ) -> nv.Fragment:
        """A consumer's part of the tile, from `row`. The callbacks run under those wgmmas."""

        def product(slot: nv.Slot) -> Any:
            tile_a, tile_b = slot.tiles
            return self.a.matrix(tile_a)[row : row + self._shape[0]] @ self.b.matrix(tile_b).T

        slot = self.pipeline.acquire()
        acc = nv.accumulator(self._shape) + product(slot)
        after_first()
        if self._promotes:
            total = acc.wait()
            slot.release()
            for _ in nv.unroll(range(1, k_tiles), 1):
                slot = self.pipeline.acquire()
                part = (nv.accumulator(self._shape) + product(slot)).wait()
                slot.release()
                total += part
            after_last()
            return total
        for _ in nv.unroll(range(1, k_tiles), 1):
            previous, slot = slot, self.pipeline.acquire()
            acc += product(slot)
            nv.wait_products(1)
            previous.release()
        after_last()
        total = acc.wait()
        slot.release()
        return total
