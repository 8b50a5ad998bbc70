"""mx and nvfp4 on GeForce Blackwell: `sm120.py`'s roles and epilogue, on mma.sync.block_scale."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP
from nvdsl.ops.gemm import mma_sync_costs, scaled_operands
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.block_scales import ATOM_ROWS
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.problem import Gemm, Problem
from nvdsl.ops.gemm.scaled_operands import Maps, ScaledOperand
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler, k_slice_of
from nvdsl.ops.gemm.warp_tile import Tiling, WarpTile

_CONSUMER_WARPS = 8
_THREADS = WARPGROUP + 32 * _CONSUMER_WARPS
_STAGING_ROW_BYTES = 64


class ScaledTiling(Tiling):
    """With as many stages as fit beside nvfp4's scales, which are the largest."""


CONFIGS = (
    ScaledTiling(128, 256, 64, 2, 4, stages=3),
    *mma_sync_costs.with_k_slices(
        [ScaledTiling(128, 128, 64, 2, 4, stages=4), ScaledTiling(32, 128, 128, 2, 4, stages=3)]
    ),
)


@nv.kernel
def block_scaled_gemm(
    a: Maps,
    b: Maps,
    out: nv.TensorMap,
    epilogue: Epilogue | None,
    k_slices: nv.u32,
    config: nv.Const[Tiling],
) -> None:
    prefetch(*a, *b, out)
    left, right = ScaledOperand(a), ScaledOperand(b)
    ring = nv.pipeline(config.stages, *left.tiles, *right.tiles, consumer_warps=_CONSUMER_WARPS)
    tiles = PersistentTileScheduler(out.shape, config.tile_m, config.tile_n)
    follow_previous_kernel()

    index = tiles.first
    if nv.warpgroup_idx == 0:
        nv.set_registers(40)
        if nv.warp_idx == 0 and nv.elect_one():
            while index < tiles.count:
                batch, m, n = tiles.offset(index)
                batch, first, count = map(nv.i32, k_slice_of(batch, k_slices, left.k_groups))
                for k_tile in nv.unroll(range(first * left.group, (first + count) * left.group), 1):
                    with ring.produce() as (*slot, full):
                        left.load(slot[:2], full, batch, m, k_tile)
                        right.load(slot[2:], full, batch, n, k_tile)
                index += tiles.stride
    else:
        nv.set_registers(232)
        warp = WarpTile(config)
        staging = warp.staging((WARP_M, out.box[-1]), out.dtype)
        while index < tiles.count:
            offset, acc = tiles.offset(index), warp.accumulator()
            for _ in nv.unroll(range(nv.i32(k_slice_of(offset[0], k_slices, left.k_groups)[2])), 1):
                for place in nv.unroll(range(left.group)):
                    with ring.consume() as slot:
                        matrices = left.matrix(slot[:2], place), right.matrix(slot[2:], place)
                        x, y = warp.operands(*matrices)
                        acc += x @ y
            warp.store(acc.wait(), staging, out, epilogue, offset)
            index += tiles.stride
        # Shared memory has to outlive the stores that read it.
        nv.wait_stores(reads_only=True)


def _fits(problem: Problem, config: ScaledTiling) -> bool:
    """A tile's rows start where an atom's do, so a shorter tile must be the only one."""
    return (
        scaled_operands.takes(problem)
        and (config.tile_m == ATOM_ROWS or problem.m <= config.tile_m)
        and mma_sync_costs.is_split_sensibly(problem, config)
    )


def _launch(gemm: Gemm, problem: Problem, config: ScaledTiling) -> Launch:
    sides, size = (config.tile_m, config.tile_n), gemm.out.dtype.itemsize
    a, b = scaled_operands.maps(gemm, sides, sides, config.tile_k_bytes)
    columns = config.subtile_columns(size, _STAGING_ROW_BYTES)
    out = nv.TensorMap(gemm.out, (1, WARP_M, columns), columns * size)
    arguments = a, b, out, gemm.epilogue, config.k_slices, config._replace(k_slices=1)
    grid = min(mma_sync_costs.tiles(problem, config), problem.sms)
    return Launch(block_scaled_gemm, arguments, grid, _THREADS)


BACKEND = Backend(
    features=("mma.block_scale",),
    configs=CONFIGS,
    fits=_fits,
    cost=lambda problem, config: mma_sync_costs.cycles(problem, config, resident=1),
    launch=_launch,
    stores_by_tma=lambda config: True,
    workspace_slices=lambda config: config.k_slices,
)
