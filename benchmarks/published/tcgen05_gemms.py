"""tcgen05 GEMMs, from one that waits for each load to a persistent pair of blocks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from benchmarks.published.gemm_points import Launch, Shape
from benchmarks.published.like_cuda import Matrix

_TILE_M = 128
#: The elements in a row of the 128-byte swizzle.
_BOX = 64


@dataclass(frozen=True, kw_only=True)
class _KMajor:
    """Both operands are K-major, and each thread stores a row of the result from its registers."""

    tile_n: int = 256
    depth: int = _BOX
    stages: int
    dtype = bfloat16
    scales = None
    #: The transposed product has these kernels' layouts, so they get A and B in each other's place.
    column_major = True
    blocks_per_sm = 1

    @property
    def small_shape(self) -> Shape:
        return 2 * self.tile_n, 4 * _TILE_M, (self.stages + 1) * self.depth


@nv.func
def _store_rows(c: Matrix, sums: nv.TensorMemory, top: Any, left: Any, width: int) -> None:
    """`width` columns at a time, with a wait for each load."""
    row = top + nv.thread_idx.x
    for at in nv.unroll(range(0, sums.shape[1], width)):
        values = sums[:, at : at + width].load().astype(nv.bf16).registers
        run = c.run(row, left + at, width)
        if width == 8:
            run.store(values)
        else:
            words = nv.bitcast(values, nv.u32)
            operands = ", ".join(f"${1 + each}" for each in range(len(words)))
            nv.ptx(f"st.global.v8.b32 [$0], {{{operands}}};", run, *words)


@dataclass(frozen=True, kw_only=True)
class InStep(_KMajor):
    """One thread loads and multiplies, and all wait for each load and for each product."""

    swizzle: int = 128
    #: A stage's tile comes in one box of three axes, not in a box for each row of the swizzle.
    one_box: bool = True

    def launch(self, b: nv.DeviceArray, a: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        def mapped(x: nv.DeviceArray, height: int) -> nv.TensorMap:
            if not self.one_box:
                return nv.TensorMap(x, (height, self.depth), self.swizzle)
            width = self.swizzle // 2
            atoms = x.reshape(x.shape[0], -1, width).transpose(1, 0, 2)
            return nv.TensorMap(atoms, (self.depth // width, height, width), self.swizzle)

        maps = mapped(a, _TILE_M), mapped(b, self.tile_n)
        arguments = *maps, Matrix.of(c), np.int32(a.shape[1] // self.depth), self
        return Launch(in_step, arguments, c.size // (_TILE_M * self.tile_n), 128)


@nv.kernel
def in_step(
    a: nv.TensorMap, b: nv.TensorMap, c: Matrix, steps: nv.Scalar, design: nv.Const[InStep]
) -> None:
    depth, stages = design.depth, design.stages
    row, column = divmod(nv.block_idx.x, nv.i32(c.columns) // design.tile_n)
    top, left = row * _TILE_M, column * design.tile_n
    a_tiles, b_tiles = (nv.shared(x.tile, stages=stages) for x in (a, b))
    full, done = nv.mbarriers(stages), nv.mbarriers(1)
    sums = nv.tensor_memory((_TILE_M, design.tile_n))

    def load(step: Any) -> None:
        if nv.warp_idx == 0 and nv.elect_one():
            stage = step % stages
            for source, tiles, first in (a, a_tiles, top), (b, b_tiles, left):
                at = (step * source.box[0], first, 0) if design.one_box else (first, step * depth)
                source.load(tiles[stage], at, full[stage])
            full[stage].arrive(expect_bytes=a.tile.nbytes + b.tile.nbytes)

    x, y = (
        nv.reinterpret(tiles, (height, depth), a.dtype, swizzle=design.swizzle, stages=stages)
        for tiles, height in ((a_tiles, _TILE_M), (b_tiles, design.tile_n))
    )
    for step in nv.unroll(range(stages - 1)):
        load(step)
    for step in nv.unroll(range(steps), 1):
        if step + stages - 1 < steps:
            load(step + stages - 1)
        phase, stage = divmod(step, stages)
        full[stage].wait(phase)
        # The originals let the other warps poll too, though they may miss a whole phase.
        nv.sync_threads()
        if nv.warp_idx == 0 and nv.elect_one():
            sums.add(x[stage] @ y[stage].T, overwrite=step == 0)
            done[0].arrive_after_products()
        done[0].wait(step)
    _store_rows(c, sums, top, left, 8)


@dataclass(frozen=True, kw_only=True)
class Specialised(_KMajor):
    """A warp loads and another multiplies."""

    pair: bool = False
    #: If it is persistent. Four more warps then empty one accumulator while the other fills.
    blocks: int | None = None
    store_width: int = 8

    def launch(self, b: nv.DeviceArray, a: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        size, tiles = 1 + self.pair, c.size // (_TILE_M * self.tile_n)
        maps = nv.TensorMap(a, (_TILE_M, _BOX)), nv.TensorMap(b, (self.tile_n // size, _BOX))
        grid = min(self.blocks or tiles, tiles)
        if self.blocks and a.shape == self.small_shape[1:]:
            grid //= 2
        threads = 192 if self.blocks else 128
        return Launch(specialised, (*maps, Matrix.of(c), self), grid, threads, size)


@nv.kernel
def specialised(a: nv.TensorMap, b: nv.TensorMap, c: Matrix, design: nv.Const[Specialised]) -> None:
    size, tile_n, persists = 1 + design.pair, design.tile_n, design.blocks is not None
    ring = nv.pipeline(design.stages, a.tile, b.tile, consumer_warps=1, pair=design.pair)
    results = nv.accumulator_pipeline(1 + persists, (_TILE_M, tile_n), pair=design.pair)
    steps, across = nv.i32(a.shape[1]) // _BOX, nv.i32(c.columns) // tile_n
    count = nv.i32(a.shape[0]) // _TILE_M * across
    tiles = range(nv.block_idx.x, count, nv.grid_dim.x) if persists else [nv.block_idx.x]

    def corner_of(tile: Any) -> Any:
        row, column = divmod(tile // size, across)
        return (row * size + tile % size) * _TILE_M, column * tile_n

    def load() -> None:
        for tile in tiles:
            top, left = corner_of(tile)
            for step in nv.unroll(range(steps), 1):
                with ring.produce() as (x, y, full):
                    a.load(x, (top, step * _BOX), full)
                    b.load(y, (left + nv.cluster_rank * b.box[0], step * _BOX), full)

    def multiply() -> None:
        for _ in tiles:
            with results.produce() as sums:
                for step in nv.unroll(range(steps), 1):
                    with ring.consume() as (x, y):
                        sums.add(x @ y.T, overwrite=step == 0)

    def store() -> None:
        for tile in tiles:
            with results.consume() as sums:
                _store_rows(c, sums, *corner_of(tile), design.store_width)

    first = 4 * persists
    if nv.warp_idx == first and nv.elect_one():
        load()
    elif nv.warp_idx == first + 1 and nv.cluster_rank == 0 and nv.elect_one():
        multiply()
    if not persists:
        nv.sync_threads()
    if nv.warp_idx < 4:
        store()


@dataclass(frozen=True, kw_only=True)
class Pipelined:
    """Four warps in step, with one product in flight and loads `stages - 2` steps ahead of it."""

    depth: int
    stages: int
    dtype = np.float16
    scales = None
    column_major = False
    blocks_per_sm = 1

    @property
    def small_shape(self) -> Shape:
        return 2 * _TILE_M, 512, (self.stages + 1) * self.depth

    def launch(self, a: nv.DeviceArray, b: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        boxes = (a, (_TILE_M, self.depth)), (b, (self.depth, 256)), (c, (_TILE_M, 256))
        maps = (nv.TensorMap(x, box) for x, box in boxes)
        return Launch(pipelined, (*maps, self), (c.shape[0] // _TILE_M, c.shape[1] // 256), 128)


@nv.kernel
def pipelined(
    a: nv.TensorMap, b: nv.TensorMap, c: nv.TensorMap, design: nv.Const[Pipelined]
) -> None:
    depth, stages, ahead = design.depth, design.stages, design.stages - 2
    a_tiles, b_tiles = (nv.shared(x.tile, stages=stages) for x in (a, b))
    full, done, sums = nv.mbarriers(stages), nv.mbarriers(1), nv.tensor_memory(c.box)
    top, left = nv.block_idx.x * c.box[0], nv.block_idx.y * c.box[1]
    steps = nv.i32(a.shape[1]) // depth

    def load(step: Any) -> None:
        stage = step % stages
        # Triton puts a barrier before each access to shared memory.
        nv.sync_threads()
        if nv.warp_idx == 0 and nv.elect_one():
            full[stage].arrive(expect_bytes=a.tile.nbytes + b.tile.nbytes)
            a.load(a_tiles[stage], (top, step * depth), full[stage])
            b.load(b_tiles[stage], (step * depth, left), full[stage])

    for step in nv.unroll(range(ahead)):
        load(step)
    for step in nv.unroll(range(steps), 1):
        if step + ahead < steps:
            load(step + ahead)
        phase, stage = divmod(step, stages)
        full[stage].wait(phase)
        done[0].wait(step + 1)
        nv.sync_threads()
        if nv.warp_idx == 0 and nv.elect_one():
            sums.add(a_tiles[stage] @ b_tiles[stage], overwrite=step == 0)
            done[0].arrive_after_products()
    done[0].wait(steps + 1)
    c_tile = nv.reinterpret(b_tiles, c.box, c.dtype, swizzle=128)
    c_tile[...] = sums.load().astype(c.dtype)
    nv.fence_async_proxy()
    nv.sync_threads()
    if nv.warp_idx == 0 and nv.elect_one():
        c.store(c_tile, (top, left))
        nv.wait_stores(reads_only=True)
