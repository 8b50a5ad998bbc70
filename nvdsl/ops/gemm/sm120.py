"""The GEMM of GeForce Blackwell: a producer issues TMA loads, and eight consumer warps mma.sync.

The kernel is persistent, so the next tile's loads run under an epilogue. No barrier ties the
consumers together, and so of a scheduler's two, one multiplies while the other reads operands.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP
from nvdsl.ops.gemm import mma_sync_costs
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.groups import Groups, tile_scheduler
from nvdsl.ops.gemm.operands import Operand, operand_map
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from nvdsl.ops.gemm.producer import Producer
from nvdsl.ops.gemm.warp_tile import Tiling, WarpTile

_CONSUMER_WARPS = 8
_THREADS = WARPGROUP + 32 * _CONSUMER_WARPS
#: The row of an epilogue subtile: two sectors, which leaves the rest of 99 KiB to the ring.
_STAGING_ROW_BYTES = 64


class WarpSpecialisedConfig(Tiling):
    """Each block takes tile after tile. A short K tile gives the ring more stages."""


CONFIGS = (
    WarpSpecialisedConfig(128, 256, 64, 2, 4, stages=3),
    WarpSpecialisedConfig(256, 128, 64, 4, 2, stages=3),
    *mma_sync_costs.with_k_slices([
        WarpSpecialisedConfig(128, 128, 64, 2, 4, stages=5),
        WarpSpecialisedConfig(64, 128, 128, 2, 4, stages=3),
        WarpSpecialisedConfig(64, 64, 128, 2, 4, stages=5),
        WarpSpecialisedConfig(32, 64, 128, 2, 4, stages=6),
        WarpSpecialisedConfig(16, 128, 128, 1, 8, stages=4),
    ]),
)  # fmt: skip


@nv.kernel
def warp_specialised_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.Tensor | nv.TensorMap,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    k_slices: nv.u32,
    config: nv.Const[Tiling],
    traits: nv.Const[Traits],
    groups: Groups | None,
) -> None:
    """These tensor cores sum fp8 as they do f16, so only block scales need a second accumulator."""
    prefetch(a, b)
    left = Operand(a, config.tile_m, traits.a_k_major, config.tile_k_bytes)
    right = Operand(b, config.tile_n, traits.b_k_major, config.tile_k_bytes)
    producer = Producer(left, right, scales, config.stages, _CONSUMER_WARPS)
    tiles = tile_scheduler(groups, out.shape, (config.tile_m, config.tile_n, left.tile_k), k_slices)
    k_tiles = nv.ceil_div(left.k, left.tile_k)
    follow_previous_kernel()
    tiles.read_groups()

    if nv.warpgroup_idx == 0:
        nv.set_registers(40)
        if nv.warp_idx == 0 and producer.takes_part():
            index = tiles.first
            while index < tiles.count:
                producer.load(tiles.work(index, k_tiles))
                index += tiles.stride
    else:
        nv.set_registers(232)
        warp = WarpTile(config)
        staging = warp.staging(_subtile(config, out.dtype.itemsize), out.dtype)
        index = tiles.first
        while index < tiles.count:
            work = tiles.work(index, k_tiles)
            acc = warp.accumulator()
            for _ in nv.unroll(range(nv.i32(work.k_tiles)), 1):
                with producer.pipeline.consume() as (tile_a, tile_b, *scale_tiles):
                    x, y = warp.operands(left.matrix(tile_a), right.matrix(tile_b))
                    if scale_tiles:
                        part = warp.accumulator() + x @ y
                        acc = warp.promoted(acc, part, warp.read_scales(scale_tiles))
                    else:
                        acc += x @ y
            warp.store(acc.wait(), staging, out, epilogue, work.offset, work.m_end)
            index += tiles.stride
        # Shared memory has to outlive the stores that read it.
        nv.wait_stores(reads_only=True)


def _subtile(config: Tiling, itemsize: int) -> tuple[int, int]:
    return WARP_M, config.subtile_columns(itemsize, _STAGING_ROW_BYTES)


def _stores_by_tma(config: Tiling) -> bool:
    """Threads store a skinny result, so that any `out` will do with no second kernel."""
    return config.tile_m > 32


def _fits(problem: Problem, config: WarpSpecialisedConfig) -> bool:
    staging_and_barriers = _CONSUMER_WARPS * WARP_M * _STAGING_ROW_BYTES + 1024
    shared_bytes = mma_sync_costs.ring_bytes(problem, config) + staging_and_barriers
    return mma_sync_costs.fits(problem, config, problem.scaling is not None, shared_bytes)


def _launch(gemm: Gemm, problem: Problem, config: WarpSpecialisedConfig) -> Launch:
    traits, k_bytes = gemm.traits._replace(promotes=False), config.tile_k_bytes
    maps = (
        operand_map(gemm.a, config.tile_m, traits.a_k_major, 1, k_bytes, gemm.is_ragged("mk")),
        operand_map(gemm.b, config.tile_n, traits.b_k_major, 1, k_bytes, gemm.is_ragged("k")),
    )
    out: nv.ArrayView | nv.TensorMap = gemm.out
    if _stores_by_tma(config):
        rows, columns = _subtile(config, gemm.out.dtype.itemsize)
        swizzle, axis = columns * gemm.out.dtype.itemsize, 1 if gemm.is_ragged("m") else None
        out = nv.TensorMap(gemm.out, (1, rows, columns), swizzle, ragged_axis=axis)
    arguments = *maps, out, gemm.scales, gemm.epilogue, config.k_slices
    constants = config._replace(k_slices=1), traits, gemm.groups
    grid = min(mma_sync_costs.tiles(problem, config), problem.sms)
    return Launch(warp_specialised_gemm, (*arguments, *constants), grid, _THREADS)


BACKEND = Backend(
    features=("tma", "setmaxnreg", "mma.sync"),
    configs=CONFIGS,
    fits=_fits,
    cost=lambda problem, config: mma_sync_costs.cycles(problem, config, resident=1),
    launch=_launch,
    stores_by_tma=_stores_by_tma,
    workspace_slices=lambda config: config.k_slices,
)
