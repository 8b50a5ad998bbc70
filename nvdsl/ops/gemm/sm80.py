"""The GEMM of Ampere and Ada: every warp copies with cp.async, and multiplies with mma.sync.

A ring of stages hides the latency of global memory, and two sets of operand registers hide that of
ldmatrix, also across the one barrier of each K tile.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import mma_sync_costs, promotion
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.groups import Groups, tile_scheduler
from nvdsl.ops.gemm.operands import as_stored
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from nvdsl.ops.gemm.warp_tile import STEP_BYTES, Tiling, WarpTile


class MultistageConfig(Tiling):
    """A block takes one tile, or one slice of its K."""


#: A K tile is a whole line of 128 bytes. All but the first fit in 99 KiB of shared memory.
CONFIGS = (
    MultistageConfig(128, 256, 128, 2, 4, stages=3),
    *mma_sync_costs.with_k_slices([
        MultistageConfig(128, 128, 128, 2, 2, stages=2),
        MultistageConfig(128, 128, 128, 2, 4, stages=3),
        MultistageConfig(64, 128, 128, 2, 2, stages=3),
        MultistageConfig(64, 64, 128, 2, 2, stages=3),
        MultistageConfig(32, 64, 128, 2, 2, stages=4),
        MultistageConfig(16, 32, 128, 1, 4, stages=8),
    ]),
)  # fmt: skip


class _Operand:
    """A block's rows of A as (M, K), or of B as (N, K), whichever way it is stored."""

    def __init__(
        self, source: nv.Tensor, batch: Index, mn: Index, tile: nv.Tile, k_major: bool, stages: int
    ) -> None:
        self.ring = nv.shared(tile, stages=stages)
        source, self._tiles = (x if k_major else x.transpose(0, 2, 1) for x in (source, self.ring))
        batch, mn = nv.i64(nv.u32(batch)), nv.i64(nv.u32(mn))
        self._rows = source[nv.minimum(batch, source.shape[0] - 1), mn : mn + self._tiles.shape[1]]

    def load(self, stage: Index, k: Index, length: Index) -> None:
        """Past `length` of K, and past the last row, it reads nothing and gives zeros."""
        columns = self._rows[:, k:]
        # This spares the loop a slice's clamps, which take 64 bits.
        nv.assume(length <= columns.shape[1])
        nv.copy(self._tiles[stage], columns[:, :length], wait=False)

    def step(self, stage: Index, step: int) -> nv.Tensor:
        """What one mma.sync takes of a stage's K."""
        k = STEP_BYTES // self.ring.dtype.itemsize
        return self._tiles[stage, :, step * k : (step + 1) * k]


def _tile(mn: int, k: int, dtype: nv.DType, k_major: bool) -> nv.Tile:
    shape = as_stored(mn, k, k_major)
    return nv.Tile(shape, dtype, swizzle=min(shape[1] * dtype.itemsize, 128))


# Left to itself, ptxas may spill to make room for more blocks than shared memory has room for.
@nv.kernel(blocks_per_sm=1)
def multistage_gemm(
    a: nv.Tensor,
    b: nv.Tensor,
    out: nv.Tensor,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    k_slices: nv.u32,
    config: nv.Const[Tiling],
    traits: nv.Const[Traits],
    odd_rows: nv.Const[bool],
    groups: Groups | None,
) -> None:
    """Without `odd_rows`, each copy of 16 bytes is whole or absent, and needs no count."""
    tile_k = config.tile_k_bytes // a.dtype.itemsize
    unit = 1 if odd_rows else VECTOR_BYTES // a.dtype.itemsize
    a, b = (x[..., : nv.assume_multiple(x.shape[2], unit)] for x in (a, b))
    tiles = tile_scheduler(groups, out.shape, (config.tile_m, config.tile_n, tile_k), k_slices)
    follow_previous_kernel()
    tiles.read_groups()
    if groups and tiles.first >= tiles.count:
        return
    k_axis = 2 if traits.a_k_major else 1
    work = tiles.work(tiles.first, nv.ceil_div(a.shape[k_axis], tile_k))
    (_, m, n), batch, first, count = work.offset, work.batch, work.first, work.k_tiles
    a, b = a[:, work.k_start : work.a_end], b[:, work.k_start : work.k_end]
    depth = a.shape[k_axis]
    k = nv.i64(first) * tile_k
    unread = nv.i32(nv.minimum(nv.i64(count) * tile_k, depth - k))

    left, right = (
        _Operand(x, batch, mn, _tile(side, tile_k, x.dtype, k_major), k_major, config.stages)
        for x, mn, side, k_major in (
            (a, m, config.tile_m, traits.a_k_major),
            (b, n, config.tile_n, traits.b_k_major),
        )
    )
    tile_scales = promotion.TileScales(scales, config.tile_m, config.tile_n, tile_k)
    scale_rings = [nv.shared(tile, stages=config.stages) for tile in tile_scales.tiles]
    warp, steps = WarpTile(config), config.tile_k_bytes // STEP_BYTES

    def load_next(stage: Index) -> None:
        nonlocal k, unread
        nv.assume(k >= 0)
        start, length = nv.assume_multiple(k, tile_k), nv.minimum(nv.maximum(unread, 0), tile_k)
        if traits.a_k_major or traits.b_k_major:
            length = nv.assume_multiple(length, unit)
        left.load(stage, start, length)
        right.load(stage, start, length)
        scale_tiles = [ring[stage] for ring in scale_rings]
        tile_scales.load(scale_tiles, (batch, m, n), k // tile_k, "block")
        nv.commit_copies()
        k, unread = k + tile_k, unread - tile_k

    def read(stage: Index, step: int) -> tuple[nv.Fragment, nv.Fragment]:
        return nv.load_operands(*warp.operands(left.step(stage, step), right.step(stage, step)))

    for ahead in nv.unroll(range(config.stages), 1):
        load_next(ahead)
    nv.wait_copies(config.stages - 1)
    nv.sync_threads()

    acc, stage = warp.accumulator(), nv.u32(0)
    operands = read(stage, 0)
    for _ in nv.unroll(range(nv.i32(count)), 1):
        part = warp.accumulator() if traits.promotes else acc
        factors = warp.read_scales([ring[stage] for ring in scale_rings])
        for step in nv.unroll(range(1, steps)):
            (x, y), operands = operands, read(stage, step)
            part += x @ y
        # Past the barrier the next stage is full, and every warp has read this one.
        nv.wait_copies(config.stages - 2)
        nv.sync_threads()
        stage, free = nv.where(stage == config.stages - 1, 0, stage + 1), stage
        (x, y), operands = operands, read(stage, 0)
        load_next(free)
        part += x @ y
        if traits.promotes:
            acc = warp.promoted(acc, part, factors)

    nv.wait_copies()
    nv.free_shared(left.ring, right.ring)
    subtile = warp.shape[0], config.subtile_columns(out.dtype.itemsize, 128)
    warp.store(acc.wait(), warp.staging(subtile, out.dtype), out, epilogue, work.offset, work.m_end)


def _fits(problem: Problem, config: MultistageConfig) -> bool:
    shared_bytes = mma_sync_costs.ring_bytes(problem, config)
    return mma_sync_costs.fits(problem, config, problem.promotes, shared_bytes)


def _cycles(problem: Problem, config: MultistageConfig) -> float:
    return mma_sync_costs.cycles(problem, config, mma_sync_costs.blocks_per_sm(problem, config))


def _launch(gemm: Gemm, problem: Problem, config: MultistageConfig) -> Launch:
    odd_rows = any(x.shape[2] * x.dtype.itemsize % VECTOR_BYTES for x in (gemm.a, gemm.b))
    arguments = gemm.a, gemm.b, gemm.out, gemm.scales, gemm.epilogue, config.k_slices
    constants = config._replace(k_slices=1), gemm.traits, odd_rows, gemm.groups
    grid = mma_sync_costs.tiles(problem, config)
    return Launch(multistage_gemm, (*arguments, *constants), grid, 32 * config.warps)


BACKEND = Backend(
    features=("cp.async", "mma.sync"),
    configs=CONFIGS,
    fits=_fits,
    cost=_cycles,
    launch=_launch,
    workspace_slices=lambda config: config.k_slices,
)
