"""A Hopper GEMM's loop over K: a producer issues TMA loads, and consumer warpgroups wgmma."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARPGROUP_M
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import promotion
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.operands import Operand
from nvdsl.ops.gemm.problem import Traits
from nvdsl.ops.gemm.producer import Producer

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

    def __init__(
        self,
        a: nv.TensorMap,
        b: nv.TensorMap,
        scales: BlockScales | None,
        config: Config,
        traits: Traits,
    ) -> None:
        self.a = Operand(a, config.tile_m, traits.a_k_major)
        self.b = Operand(b, config.tile_n, traits.b_k_major)
        # TMA fills with zeros past the end of K, so a K tile too many does no harm.
        self.k_tiles = nv.maximum(nv.ceil_div(nv.i32(self.a.k), self.a.tile_k), 1)
        readers = 1 if isinstance(config, PingPongConfig) else CONSUMERS
        self._shape, self._promotes = (config.tile_m // readers, config.tile_n), traits.promotes
        multicast = config.persistent and config.cluster > 1
        self.producer = Producer(self.a, self.b, scales, config.stages, 4 * readers, multicast)
        self.pipeline = self.producer.pipeline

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
            tile_a, tile_b, *_ = slot.tiles
            return self.a.matrix(tile_a)[row : row + self._shape[0]] @ self.b.matrix(tile_b).T

        def promoted(part: nv.Accumulator, slot: nv.Slot) -> nv.Fragment:
            factors = promotion.read_scales(slot.tiles[2:], (row, 0), self._shape, "warpgroup")
            sums = part.wait()
            slot.release()
            return promotion.scaled(sums, factors)

        slot = self.pipeline.acquire()
        acc = nv.accumulator(self._shape) + product(slot)
        after_first()
        if self._promotes:
            total = promoted(acc, slot)
            for _ in nv.unroll(range(1, k_tiles), 1):
                slot = self.pipeline.acquire()
                total += promoted(nv.accumulator(self._shape) + product(slot), slot)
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
