"""The two kernels of a matrix product. Both have a producer that drives TMA, and two consumers.

`persistent_gemm` is for results with tiles enough for every SM. `split_gemm` is for the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.tile_writer import BAND, WARPGROUP, TileWriter
from nvdsl.ops.gemm.epilogue import Epilogue

CONSUMERS = 2
TILE_ROWS = CONSUMERS * BAND
#: How much of the inner side a stage holds: one swizzled row.
STEP_BYTES = 128
PERSISTENT_THREADS = (1 + CONSUMERS) * WARPGROUP
SPLIT_THREADS = CONSUMERS * WARPGROUP + 32

#: Tiles are taken in bands of so many rows, so that those in flight form a square and share L2.
_GROUP = 8
_VECTOR = 4


class Config(NamedTuple):
    persistent: bool
    #: A tile has `TILE_ROWS` rows, and so many columns.
    columns: int
    stages: int
    #: A cluster's blocks. They share tiles of B if the kernel is persistent, and else split K.
    blocks: int


class Form(NamedTuple):
    """How a product's arrays are stored, and summed."""

    #: Whether each factor is contiguous along K. If not, it is so along its other side.
    a_along_k: bool
    b_along_k: bool
    #: Tensor cores keep fewer bits than f32 when they sum fp8. This adds each step's sum in f32.
    promotes: bool


class _Factor:
    """A as (rows, K), or B as (columns, K), whichever way it is stored."""

    def __init__(self, source: nv.TensorMap, side: int, along_k: bool) -> None:
        self._source, self._order = source, 1 if along_k else -1
        self.step = STEP_BYTES // source.dtype.itemsize
        self.side, self.depth = source.shape[1:][:: self._order]
        self.tile = nv.Tile((side, self.step)[:: self._order], source.dtype, source.swizzle)

    def load(self, tile: Any, full: nv.MBarrier, batch: Any, start: Any, step: Any) -> None:
        """If the map's box is a part of the tile, each block fetches one part for the cluster."""
        batch = nv.minimum(batch, self._source.shape[0] - 1)
        row, column = (start, step * self.step)[:: self._order]
        part = self._source.box[1]
        if part == tile.shape[0]:
            self._source.load(tile, (batch, row, column), full)
        else:
            first, everyone = nv.cluster_rank * part, 2**nv.cluster_dim.x - 1
            corner = batch, row + first, column
            self._source.load(tile[first : first + part], corner, full, multicast=everyone)

    def matrix(self, tile: Any) -> Any:
        return tile if self._order == 1 else tile.T


class _MainLoop:
    """The ring between the producer and the consumers, and what each does with it for one tile."""

    def __init__(self, a: nv.TensorMap, b: nv.TensorMap, config: Config, form: Form) -> None:
        self.a = _Factor(a, TILE_ROWS, form.a_along_k)
        self.b = _Factor(b, config.columns, form.b_along_k)
        # What lies past the end of K is loaded as zeros, so a step too many does no harm.
        self.steps = nv.maximum(nv.ceil_div(nv.i32(self.a.depth), self.a.step), 1)
        self._shape, self._promotes = (BAND, config.columns), form.promotes
        shares = config.persistent and config.blocks > 1
        self._ring = nv.pipeline(
            config.stages, self.a.tile, self.b.tile, consumers=CONSUMERS, multicast=shares
        )

    @nv.func
    def load(self, batch: Any, row: Any, column: Any, first: Any, steps: Any) -> None:
        for step in nv.unroll(range(first, first + steps), 1):
            with self._ring.produce() as (tile_a, tile_b, full):
                self.a.load(tile_a, full, batch, row, step)
                self.b.load(tile_b, full, batch, column, step)

    @nv.func
    def multiply(self, band: Any, steps: Any, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """A consumer's rows of the tile. `meanwhile` runs while the first step is in flight."""

        def product(slot: nv.Slot) -> Any:
            tile_a, tile_b = slot.tiles
            return self.a.matrix(tile_a)[band : band + BAND] @ self.b.matrix(tile_b).T

        slot = self._ring.acquire()
        acc = nv.accumulator(self._shape) + product(slot)
        meanwhile()
        if self._promotes:
            total = acc.wait()
            slot.release()
            for _ in nv.unroll(range(1, steps), 1):
                slot = self._ring.acquire()
                part = (nv.accumulator(self._shape) + product(slot)).wait()
                slot.release()
                total += part
            return total
        for _ in nv.unroll(range(1, steps), 1):
            previous, slot = slot, self._ring.acquire()
            acc += product(slot)
            nv.wait_products(1)
            previous.release()
        total = acc.wait()
        slot.release()
        return total


def _locate(index: Any, rows: Any, columns: Any) -> tuple[Any, Any, Any]:
    """The batch, row and column of a tile. Each band of rows turns back where the last ended."""
    batch, index = divmod(nv.u32(index), rows * columns)
    band, index = divmod(index, _GROUP * columns)
    column, row = divmod(index, nv.minimum(rows - band * _GROUP, _GROUP))
    column = nv.where(band % 2 == 0, column, columns - 1 - column)
    return nv.i32(batch), nv.i32(band * _GROUP + row), nv.i32(column)


@nv.kernel
def persistent_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.TensorMap,
    epilogue: Epilogue | None,
    config: nv.Const[Config],
    form: nv.Const[Form],
) -> None:
    """Each block takes tile after tile, and the producer runs ahead from one into the next."""
    if nv.thread_idx.x == 0:
        for tensor_map in (a, b, out):
            tensor_map.prefetch()
    loop, writer = _MainLoop(a, b, config, form), TileWriter(out, CONSUMERS)
    rows = nv.u32(nv.ceil_div(out.shape[1], TILE_ROWS * config.blocks))
    columns = nv.u32(nv.ceil_div(out.shape[2], config.columns))
    tiles = nv.u32(out.shape[0]) * rows * columns
    first, stride = (nv.u32(x // config.blocks) for x in (nv.block_idx.x, nv.grid_dim.x))

    def corner_of(index: Any) -> tuple[Any, Any, Any]:
        batch, row, column = _locate(index, rows, columns)
        row = row * config.blocks + nv.i32(nv.block_idx.x % config.blocks)
        return batch, row * TILE_ROWS, column * config.columns

    if nv.warpgroup_idx == 0:
        nv.set_registers(40)
        if nv.warp_idx == 0 and nv.elect_one():
            index = first
            while index < tiles:
                loop.load(*corner_of(index), 0, loop.steps)
                index += stride
    else:
        nv.set_registers(232)
        band = (nv.warpgroup_idx - 1) * BAND
        # Beside a deep ring there is room to stage only a part of the tile. The last part waits
        # in registers, and leaves once the tensor cores are busy with the next tile.
        held, held_at = nv.fragment((BAND, writer.columns), out.dtype), (nv.i32(0),) * 3

        def write_held() -> None:
            if index != first:
                writer.write(held, held_at)

        index = first
        while index < tiles:
            batch, row, column = corner_of(index)
            sums = loop.multiply(band, loop.steps, write_held)
            for start in nv.unroll(range(0, config.columns, writer.columns)):
                if start:
                    writer.write(held, held_at)
                part = sums[:, start : start + writer.columns]
                held_at = batch, row + nv.i32(band), column + start
                held = out.dtype(epilogue.of_fragment(part, *held_at) if epilogue else part)
            index += stride
        write_held()
        writer.finish()
    if config.blocks > 1:
        # A block must outlive the arrivals that the other sends to its barriers.
        nv.sync_cluster()


@nv.kernel
def split_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.Tensor,
    epilogue: Epilogue | None,
    config: nv.Const[Config],
    form: nv.Const[Form],
    transposes: nv.Const[bool],
) -> None:
    """A cluster takes one tile, and each of its blocks a part of K.

    They add up through one another's shared memory, in a fixed order and with no workspace. A
    tile is tall, so a result of few rows is computed as its transpose.
    """
    if nv.thread_idx.x == 0:
        a.prefetch()
        b.prefetch()
    loop = _MainLoop(a, b, config, form)
    order = -1 if transposes else 1
    height, width = (TILE_ROWS, config.columns)[::order]
    # The padding spreads a fragment's stores over the banks.
    partial = nv.shared((height, width + _VECTOR), nv.f32)

    # Tiles that share rows of A are neighbours, and so are in flight together.
    tile, rank = divmod(nv.u32(nv.block_idx.x), config.blocks)
    tile, column = divmod(tile, nv.u32(nv.ceil_div(loop.b.side, config.columns)))
    batch, row = divmod(tile, nv.u32(nv.ceil_div(loop.a.side, TILE_ROWS)))
    corner = nv.i32(row) * TILE_ROWS, nv.i32(column) * config.columns
    steps = nv.ceil_div(loop.steps, config.blocks)
    if nv.warpgroup_idx < CONSUMERS:
        band = nv.warpgroup_idx * BAND
        loop.multiply(band, steps).store(partial.T if transposes else partial, (band, 0))
    elif nv.elect_one():
        loop.load(nv.i32(batch), *corner, nv.i32(rank) * steps, steps)
    nv.sync_cluster() if config.blocks > 1 else nv.sync_threads()

    top, left = corner[::order]
    parts = [partial]
    if config.blocks > 1:
        parts = [nv.remote(partial, block) for block in range(config.blocks)]
    vectors = min(out.shape[1] - top, height) * (width // _VECTOR)
    for index in range(
        rank * SPLIT_THREADS + nv.thread_idx.x, vectors, config.blocks * SPLIT_THREADS
    ):
        down, across = divmod(nv.i32(index) * _VECTOR, width)
        first, *others = (part[down, across : across + _VECTOR].load() for part in parts)
        _store_vector(sum(others, first), out, epilogue, batch, top + down, left + across)
    if config.blocks > 1:
        # A block must outlive the others' reads of its partial sums.
        nv.sync_cluster(relaxed=True)


@nv.func
def _store_vector(
    sums: Any, out: nv.Tensor, epilogue: Epilogue | None, batch: Any, row: Any, column: Any
) -> None:
    line, width = out[batch, row], out.shape[2]
    if epilogue:
        columns = [min(column + i, width - 1) for i in range(_VECTOR)]
        results = [epilogue.of_element(sums[i], batch, row, columns[i]) for i in range(_VECTOR)]
        sums = nv.vector(results)
    if column + _VECTOR <= width:
        line[column : column + _VECTOR] = sums
    else:
        for i in nv.unroll(range(_VECTOR - 1)):
            if column + i < width:
                line[column + i] = sums[i]
