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
from nvdsl.ops.gemm.operands import as_stored
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler, k_slice_of
from nvdsl.ops.gemm.warp_tile import STEP_BYTES, Tiling, WarpTile


class MultistageConfig(Tiling):
    """A block takes one tile, or one slice of its K."""


CONFIGS = (
    # For 163 KiB of shared memory, and then the same for 99 KiB.
    MultistageConfig(128, 256, 128, 2, 4, stages=3),
    MultistageConfig(256, 128, 128, 4, 2, stages=3),
    MultistageConfig(128, 256, 64, 2, 4, stages=4),
    MultistageConfig(256, 128, 64, 4, 2, stages=4),
    *mma_sync_costs.with_k_slices([
        MultistageConfig(128, 128, 64, 2, 2, stages=4),
        MultistageConfig(128, 128, 128, 2, 4, stages=3),
        MultistageConfig(64, 128, 128, 2, 2, stages=3),
        MultistageConfig(64, 64, 128, 2, 2, stages=4),
        MultistageConfig(32, 64, 128, 2, 2, stages=5),
        MultistageConfig(16, 32, 128, 1, 4, stages=8),
    ]),
)  # fmt: skip


class _Operand:
    """A as (M, K) or B as (N, K), whichever way it is stored, and its ring of tiles."""

    def __init__(
        self, source: nv.Tensor, tile_mn: int, k_major: bool, config: Tiling, ragged: bool
    ) -> None:
        itemsize = source.dtype.itemsize
        if not ragged:
            # Each copy is then whole or absent, which takes a predicate and no byte count.
            source = source[..., : nv.assume_multiple(source.shape[2], VECTOR_BYTES // itemsize)]
        self._source, self._k_major = source, k_major
        self.k, self.tile_k = source.shape[2 if k_major else 1], config.tile_k_bytes // itemsize
        self._shape = as_stored(tile_mn, self.tile_k, k_major)
        swizzle = min(self._shape[1] * itemsize, 128)
        self.ring = nv.shared(self._shape, source.dtype, swizzle=swizzle, stages=config.stages)

    def load(self, stage: Index, batch: Index, mn: Index, k_tile: Index, end: Index) -> None:
        """Past an edge, and from K tile `end` on, it reads nothing and gives zeros."""
        matrix = self._source[nv.minimum(nv.u32(batch), nv.u32(self._source.shape[0] - 1))]
        matrix = matrix[as_stored(slice(None), slice(nv.i64(end) * self.tile_k), self._k_major)]
        row, column = as_stored(nv.i64(nv.u32(mn)), nv.i64(k_tile) * self.tile_k, self._k_major)
        rows, columns = self._shape
        nv.copy(self.ring[stage], matrix[row : row + rows, column : column + columns], wait=False)

    def step(self, stage: Index, step: int) -> nv.Tensor:
        """What one mma.sync takes of a stage's K."""
        tile, k = self.ring[stage], STEP_BYTES // self.ring.dtype.itemsize
        return (tile if self._k_major else tile.T)[:, step * k : (step + 1) * k]


@nv.kernel
def multistage_gemm(
    a: nv.Tensor,
    b: nv.Tensor,
    out: nv.Tensor,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    k_slices: nv.u32,
    config: nv.Const[Tiling],
    traits: nv.Const[Traits],
    ragged: nv.Const[bool],
) -> None:
    """`ragged` says that the operands' rows may end within 16 bytes."""
    left = _Operand(a, config.tile_m, traits.a_k_major, config, ragged)
    right = _Operand(b, config.tile_n, traits.b_k_major, config, ragged)
    tile_scales = promotion.TileScales(scales, config.tile_m, config.tile_n, left.tile_k)
    scale_rings = [nv.shared(tile, stages=config.stages) for tile in tile_scales.tiles]
    tiles = PersistentTileScheduler(out.shape, config.tile_m, config.tile_n)
    warp, steps = WarpTile(config), config.tile_k_bytes // STEP_BYTES

    offset = _, m, n = tiles.offset(tiles.first)
    batch, first, count = k_slice_of(offset[0], k_slices, nv.ceil_div(left.k, left.tile_k))
    end = first + count

    def load(stage: Index, k_tile: Index) -> None:
        left.load(stage, batch, m, k_tile, end)
        right.load(stage, batch, n, k_tile, end)
        tile_scales.load([ring[stage] for ring in scale_rings], (batch, m, n), k_tile, "block")
        nv.commit_copies()

    def read(stage: Index, step: int) -> tuple[nv.Fragment, nv.Fragment]:
        return nv.load_operands(*warp.operands(left.step(stage, step), right.step(stage, step)))

    follow_previous_kernel()
    for ahead in nv.unroll(range(config.stages), 1):
        load(ahead, first + nv.u32(ahead))
    nv.wait_copies(config.stages - 1)
    nv.sync_threads()

    acc, stage = warp.accumulator(), nv.u32(0)
    operands = read(stage, 0)
    for k_tile in nv.unroll(range(first, end), 1):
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
        load(free, nv.u32(k_tile) + config.stages)
        part += x @ y
        if traits.promotes:
            acc = warp.promoted(acc, part, factors)

    nv.wait_copies()
    nv.free_shared(left.ring, right.ring)
    subtile = warp.shape[0], config.subtile_columns(out.dtype.itemsize, 128)
    warp.store(acc.wait(), warp.staging(subtile, out.dtype), out, epilogue, offset)


def _fits(problem: Problem, config: MultistageConfig) -> bool:
    shared_bytes = mma_sync_costs.ring_bytes(problem, config)
    return mma_sync_costs.fits(problem, config, problem.promotes, shared_bytes)


def _cycles(problem: Problem, config: MultistageConfig) -> float:
    return mma_sync_costs.cycles(problem, config, mma_sync_costs.blocks_per_sm(problem, config))


def _launch(gemm: Gemm, problem: Problem, config: MultistageConfig) -> Launch:
    ragged = any(x.shape[2] * x.dtype.itemsize % VECTOR_BYTES for x in (gemm.a, gemm.b))
    arguments = gemm.a, gemm.b, gemm.out, gemm.scales, gemm.epilogue, config.k_slices
    constants = config._replace(k_slices=1), gemm.traits, ragged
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
