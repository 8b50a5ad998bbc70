"""mx and nvfp4 on Blackwell: a persistent GEMM on tcgen05.mma.block_scale.

The scales take columns of tensor memory too, so two accumulators of 256 do not fit. The consumers
read a whole sum into registers instead, and its epilogue runs under the next tile's products.
"""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, TileWriter, output_map
from nvdsl.ops.gemm import scaled_operands
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.operands import TILE_K_BYTES
from nvdsl.ops.gemm.problem import Gemm, Problem
from nvdsl.ops.gemm.scaled_operands import Maps, ScaledOperand
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler

_TILE_M, _CONSUMERS = 128, 2
#: The columns of a sum that are read, and that go through the epilogue, at a time.
_PART = 16
_SUBTILE_BYTES = 128


class ScaledTcgen05Config(NamedTuple):
    """Stored tuning results hold these fields, in order."""

    tile_n: int
    stages: int
    #: 2 for a pair.
    cluster: int
    #: The blocks that share a tile's K, and add up through a workspace.
    k_slices: int = 1


#: As many stages as fit beside nvfp4's scales, which are the largest.
CONFIGS = (
    ScaledTcgen05Config(256, stages=5, cluster=2),
    ScaledTcgen05Config(128, stages=6, cluster=2),
    *(ScaledTcgen05Config(128, 5, 1, k_slices) for k_slices in (1, 2, 3, 4, 6, 8, 16)),
)


@nv.kernel
def block_scaled_gemm(
    a: Maps,
    b: Maps,
    out: nv.TensorMap,
    epilogue: Epilogue | None,
    k_slices: nv.i32,
    config: nv.Const[ScaledTcgen05Config],
) -> None:
    prefetch(*a, *b, out)
    left, right, pair = ScaledOperand(a), ScaledOperand(b), config.cluster == 2
    ring = nv.pipeline(config.stages, *left.tiles, *right.tiles, consumer_warps=1, pair=pair)
    shape, stages = (_TILE_M, config.tile_n), 1 if config.tile_n == 256 else 2
    sums = nv.accumulator_pipeline(stages, shape, consumers=_CONSUMERS, pair=pair)
    writer = TileWriter(out, _CONSUMERS)
    tiles = PersistentTileScheduler(out.shape, *shape)
    # TMA fills with zeros past the end of K, so a K tile too many does no harm.
    k_tiles = nv.maximum(nv.ceil_div(left.k_groups, k_slices), 1)
    follow_previous_kernel()

    index = tiles.first
    if nv.warpgroup_idx == 0:
        nv.set_registers(56)
        if nv.warp_idx == 0 and nv.elect_one():
            # Each block of a pair has half of B, and the scales of all of it.
            half = nv.i32(nv.cluster_rank) * (config.tile_n // 2) if pair else 0
            while index < tiles.count:
                batch, m, n = tiles.offset(index)
                batch, k_slice = divmod(batch, k_slices)
                for k_tile in nv.unroll(range(k_slice * k_tiles, (k_slice + 1) * k_tiles), 1):
                    with ring.produce() as (*slot, full):
                        left.load(slot[:2], full, batch, m, k_tile)
                        right.load(slot[2:], full, batch, n, k_tile, half)
                index += tiles.stride
        elif nv.warp_idx == 1 and nv.cluster_rank == 0 and nv.elect_one():
            while index < tiles.count:
                with sums.produce() as acc:
                    for step in nv.unroll(range(k_tiles), 1):
                        with ring.consume() as slot:
                            product = left.matrix(slot[:2]) @ right.matrix(slot[2:]).T
                            acc.add(product, overwrite=step == 0)
                index += tiles.stride
    else:
        nv.set_registers(224)
        columns = config.tile_n // _CONSUMERS
        first = nv.i32(nv.warpgroup_idx - 1) * columns
        while index < tiles.count:
            batch, m, n = tiles.offset(index)
            with sums.consume() as acc:
                total = acc[:, first : first + columns].load("16x256b")
            for start in nv.unroll(range(0, columns, writer.columns)):
                parts = []
                for at in nv.unroll(range(start, start + writer.columns, _PART)):
                    part = total[:, at : at + _PART]
                    part = (
                        epilogue.of_fragment(part, batch, m, n + first + at) if epilogue else part
                    )
                    parts.append(out.dtype(part))
                writer.write(nv.concatenate(parts, axis=1), (batch, m, n + first + start))
            index += tiles.stride
        writer.finish()


# A model of the B200 in cycles, which only ranks the configurations.
_LAUNCH, _STORE_PER_COLUMN = 5500, 12
_SM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 64, 9000


def _blocks(problem: Problem, config: ScaledTcgen05Config) -> int:
    down = nv.ceil_div(problem.m, _TILE_M * config.cluster) * config.cluster
    return problem.batches * config.k_slices * down * nv.ceil_div(problem.n, config.tile_n)


def _fits(problem: Problem, config: ScaledTcgen05Config) -> bool:
    """Split-K is only for SMs that would idle."""
    return scaled_operands.takes(problem) and (
        config.k_slices == 1
        or (
            _blocks(problem, config) <= 2 * problem.sms
            and problem.k_bytes >= config.k_slices * 2 * TILE_K_BYTES
        )
    )


def _cost(problem: Problem, config: ScaledTcgen05Config) -> float:
    blocks = _blocks(problem, config)
    loaded = (min(problem.m, _TILE_M) + config.tile_n // config.cluster) * TILE_K_BYTES
    k_tile = max(
        2 * config.tile_n,
        loaded / _SM_BYTES_PER_CYCLE,
        min(blocks, problem.sms) * loaded / _L2_BYTES_PER_CYCLE,
    )
    k_tiles = nv.ceil_div(problem.k_bytes, TILE_K_BYTES * config.k_slices)
    ends = _STORE_PER_COLUMN * config.tile_n + _LAUNCH * (config.k_slices > 1)
    return nv.ceil_div(blocks, problem.sms) * k_tiles * k_tile + ends


def _launch(gemm: Gemm, problem: Problem, config: ScaledTcgen05Config) -> Launch:
    rows = _TILE_M, config.tile_n // config.cluster
    a, b = scaled_operands.maps(gemm, rows, (_TILE_M, config.tile_n), TILE_K_BYTES)
    out = output_map(gemm.out, _SUBTILE_BYTES // gemm.out.dtype.itemsize, _TILE_M)
    arguments = a, b, out, gemm.epilogue, config.k_slices, config._replace(k_slices=1)
    grid = min(_blocks(problem, config), problem.sms - problem.sms % config.cluster)
    return Launch(block_scaled_gemm, arguments, grid, (1 + _CONSUMERS) * WARPGROUP, config.cluster)


BACKEND = Backend(
    features=("tcgen05",),
    configs=CONFIGS,
    fits=_fits,
    cost=_cost,
    launch=_launch,
    stores_by_tma=lambda config: True,
    workspace_slices=lambda config: config.k_slices,
)
