"""Hopper's GEMM kernels: a producer warp issues TMA loads, and two consumer warpgroups wgmma.

`persistent_gemm` is for results with tiles enough for every SM, and `split_k_gemm` for the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import split_k
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.operands import Operand
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler, split_k_tile

CONSUMERS = 2
TILE_M = CONSUMERS * WARPGROUP_M
PERSISTENT_THREADS = (1 + CONSUMERS) * WARPGROUP
SPLIT_K_THREADS = CONSUMERS * WARPGROUP + 32


class Config(NamedTuple):
    persistent: bool
    tile_n: int
    stages: int
    #: A cluster's blocks. They multicast B if the kernel is persistent, and else split K.
    cluster: int


class Traits(NamedTuple):
    """How the operands are stored, and how their products are summed."""

    a_k_major: bool
    b_k_major: bool
    #: Tensor cores sum fp8 with fewer bits than f32 has. Promotion adds each K tile's sum in f32.
    promotes: bool


class _MainLoop:
    """The pipeline over K, and the producer's and the consumers' sides of it for one tile."""

    def __init__(self, a: nv.TensorMap, b: nv.TensorMap, config: Config, traits: Traits) -> None:
        self.a = Operand(a, TILE_M, traits.a_k_major)
        self.b = Operand(b, config.tile_n, traits.b_k_major)
        # TMA fills with zeros past the end of K, so a K tile too many does no harm.
        self.k_tiles = nv.maximum(nv.ceil_div(nv.i32(self.a.k), self.a.tile_k), 1)
        self._shape, self._promotes = (WARPGROUP_M, config.tile_n), traits.promotes
        multicast = config.persistent and config.cluster > 1
        self._pipeline = nv.pipeline(
            config.stages, self.a.tile, self.b.tile, consumers=CONSUMERS, multicast=multicast
        )

    @nv.func
    def load(self, batch: Index, m: Index, n: Index, first: Index, k_tiles: Index) -> None:
        for k_tile in nv.unroll(range(first, first + k_tiles), 1):
            with self._pipeline.produce() as (tile_a, tile_b, full):
                self.a.load(tile_a, full, batch, m, k_tile)
                self.b.load(tile_b, full, batch, n, k_tile)

    @nv.func
    def mma(
        self, row: Index, k_tiles: Index, overlapped: Callable[[], None] = lambda: None
    ) -> nv.Fragment:
        """A consumer's part of the tile, from `row`. `overlapped` runs under the first wgmma."""

        def product(slot: nv.Slot) -> Any:
            tile_a, tile_b = slot.tiles
            return self.a.matrix(tile_a)[row : row + WARPGROUP_M] @ self.b.matrix(tile_b).T

        slot = self._pipeline.acquire()
        acc = nv.accumulator(self._shape) + product(slot)
        overlapped()
        if self._promotes:
            total = acc.wait()
            slot.release()
            for _ in nv.unroll(range(1, k_tiles), 1):
                slot = self._pipeline.acquire()
                part = (nv.accumulator(self._shape) + product(slot)).wait()
                slot.release()
                total += part
            return total
        for _ in nv.unroll(range(1, k_tiles), 1):
            previous, slot = slot, self._pipeline.acquire()
            acc += product(slot)
            nv.wait_products(1)
            previous.release()
        total = acc.wait()
        slot.release()
        return total


@nv.kernel
def persistent_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.TensorMap,
    epilogue: Epilogue | None,
    config: nv.Const[Config],
    traits: nv.Const[Traits],
) -> None:
    """Each block takes tile after tile, and the producer runs ahead from one into the next."""
    if nv.thread_idx.x == 0:
        for tensor_map in (a, b, out):
            tensor_map.prefetch()
    loop, writer = _MainLoop(a, b, config, traits), TileWriter(out, CONSUMERS)
    tiles = PersistentTileScheduler(out.shape, TILE_M, config.tile_n)

    if nv.warpgroup_idx == 0:
        nv.set_registers(40)
        if nv.warp_idx == 0 and nv.elect_one():
            index = tiles.first
            while index < tiles.count:
                loop.load(*tiles.offset(index), 0, loop.k_tiles)
                index += tiles.stride
    else:
        nv.set_registers(232)
        row = (nv.warpgroup_idx - 1) * WARPGROUP_M
        # The pipeline leaves shared memory for only one epilogue subtile. A tile's last subtile
        # waits in registers, and is stored under the next tile's first wgmma.
        subtile = nv.fragment((WARPGROUP_M, writer.columns), out.dtype)
        offset = (nv.i32(0),) * 3

        def write_last_subtile() -> None:
            if index != tiles.first:
                writer.write(subtile, offset)

        index = tiles.first
        while index < tiles.count:
            batch, m, n = tiles.offset(index)
            acc = loop.mma(row, loop.k_tiles, write_last_subtile)
            for start in nv.unroll(range(0, config.tile_n, writer.columns)):
                if start:
                    writer.write(subtile, offset)
                part = acc[:, start : start + writer.columns]
                offset = batch, m + nv.i32(row), n + start
                subtile = out.dtype(epilogue.of_fragment(part, *offset) if epilogue else part)
            index += tiles.stride
        write_last_subtile()
        writer.finish()
    if config.cluster > 1:
        # A block must outlive the other's arrivals at its mbarriers.
        nv.sync_cluster()


@nv.kernel
def split_k_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.Tensor,
    epilogue: Epilogue | None,
    config: nv.Const[Config],
    traits: nv.Const[Traits],
    swap_ab: nv.Const[bool],
) -> None:
    """A cluster takes one tile, and each of its blocks a slice of K.

    Only a tile's N can be small. So for a small M the host swaps A and B, and the kernel computes
    the result's transpose.
    """
    if nv.thread_idx.x == 0:
        a.prefetch()
        b.prefetch()
    loop = _MainLoop(a, b, config, traits)
    shape = (config.tile_n, TILE_M) if swap_ab else (TILE_M, config.tile_n)
    partial = split_k.partial_tile(*shape)

    (batch, m, n), k_slice = split_k_tile(loop.a.mn, loop.b.mn, TILE_M, config.tile_n)
    k_tiles = nv.ceil_div(loop.k_tiles, config.cluster)
    if nv.warpgroup_idx < CONSUMERS:
        row = nv.warpgroup_idx * WARPGROUP_M
        loop.mma(row, k_tiles).store(partial.T if swap_ab else partial, (row, 0))
    elif nv.elect_one():
        loop.load(nv.i32(batch), m, n, nv.i32(k_slice) * k_tiles, k_tiles)
    offset = (batch, n, m) if swap_ab else (batch, m, n)
    split_k.reduce_and_store(partial, out, epilogue, offset, k_slice)
