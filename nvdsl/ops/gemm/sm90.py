"""Hopper's GEMM kernels, each with a producer and two consumer warpgroups.

`persistent_gemm` and `ping_pong_gemm` are for results with tiles enough for every SM, and
`split_k_gemm` for the rest.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.ping_pong import PingPongBarriers
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, WARPGROUP_M, TileWriter, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import sm90_configs, split_k
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.groups import Groups, tile_scheduler
from nvdsl.ops.gemm.operands import TILE_K_BYTES, operand_map
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from nvdsl.ops.gemm.sm90_main_loop import (
    CONSUMERS,
    Config,
    CooperativeConfig,
    MainLoop,
    PingPongConfig,
)
from nvdsl.ops.gemm.tile_scheduler import PersistentTileScheduler, WorkTile, split_k_tile

_PERSISTENT_THREADS = (1 + CONSUMERS) * WARPGROUP
_SPLIT_K_THREADS = CONSUMERS * WARPGROUP + 32
#: What a block may have, less its mbarriers.
_SHARED_BYTES = 226 * 1024
#: The most elements of an epilogue's operands that a thread can hold beside its accumulator.
_OPERAND_REGISTERS = 64


@nv.func
def _produce(loop: MainLoop, tiles: PersistentTileScheduler) -> None:
    """It runs ahead of the consumers, from one tile into the next."""
    if nv.warp_idx == 0 and loop.producer.takes_part():
        index = tiles.first
        while index < tiles.count:
            loop.producer.load(tiles.work(index, loop.k_tiles))
            index += tiles.stride
        if nv.cluster_dim.x > 1:
            # A block must outlive the other's arrivals at its mbarriers.
            loop.pipeline.drain()


@nv.kernel
def persistent_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.TensorMap,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    config: nv.Const[CooperativeConfig],
    traits: nv.Const[Traits],
    groups: Groups | None,
) -> None:
    """Each block takes tile after tile, and each consumer half the rows of every one."""
    prefetch(a, b, out)
    loop, writer = MainLoop(a, b, scales, config, traits), TileWriter(out, CONSUMERS)
    tiles = tile_scheduler(groups, out.shape, (config.tile_m, config.tile_n, loop.a.tile_k))
    follow_previous_kernel()
    tiles.read_groups()

    if nv.warpgroup_idx == 0:
        nv.set_registers(40)
        _produce(loop, tiles)
    else:
        nv.set_registers(232)
        row = (nv.warpgroup_idx - 1) * WARPGROUP_M
        # The pipeline leaves shared memory for only one epilogue subtile. A tile's last subtile
        # waits in registers, and is stored under the next tile's first wgmma.
        subtile = nv.fragment((WARPGROUP_M, writer.columns), out.dtype)
        offset: tuple[Index, Index, Index] = (nv.i32(0),) * 3
        end: Index | None = None if out.ragged_axis is None else nv.i32(0)

        def write_last_subtile() -> None:
            if index != tiles.first:
                writer.write(subtile, offset, end)

        index = tiles.first
        while index < tiles.count:
            work = tiles.work(index, loop.k_tiles)
            acc = loop.mma(row, work.k_tiles, write_last_subtile)
            (batch, m, n), end = work.offset, work.m_end
            for start in nv.unroll(range(0, config.tile_n, writer.columns)):
                if start:
                    writer.write(subtile, offset, end)
                part = acc[:, start : start + writer.columns]
                offset = batch, m + nv.i32(row), n + start
                subtile = out.dtype(epilogue.of_fragment(part, *offset) if epilogue else part)
            index += tiles.stride
        write_last_subtile()
        writer.finish()


@nv.kernel
def ping_pong_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.TensorMap,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    config: nv.Const[PingPongConfig],
    traits: nv.Const[Traits],
    groups: Groups | None,
) -> None:
    """The consumers take a block's tiles in turn, so one's epilogue overlaps the other's wgmmas."""
    prefetch(a, b, out)
    loop, writer = MainLoop(a, b, scales, config, traits), TileWriter(out, CONSUMERS)
    tiles = tile_scheduler(groups, out.shape, (config.tile_m, config.tile_n, loop.a.tile_k))
    follow_previous_kernel()
    tiles.read_groups()

    if nv.warpgroup_idx == 0:
        nv.set_registers(24)
        _produce(loop, tiles)
    else:
        nv.set_registers(240)
        turns, index = PingPongBarriers(CONSUMERS), tiles.first

        def pass_turn() -> None:
            if index + tiles.stride < tiles.count:
                turns.signal_next()

        if nv.warpgroup_idx == CONSUMERS:
            index += tiles.stride
        while index < tiles.count:
            work = tiles.work(index, loop.k_tiles)
            batch, m, n = work.offset
            if index != tiles.first:
                # A phase is only a parity, so a consumer must not look at its slots too early.
                loop.pipeline.skip(tiles.work(index - tiles.stride, loop.k_tiles).k_tiles)
                turns.wait()
            acc = loop.mma(0, work.k_tiles, after_last=pass_turn)
            for row in nv.unroll(range(0, config.tile_m, WARPGROUP_M)):
                for column in nv.unroll(range(0, config.tile_n, writer.columns)):
                    part = acc[row : row + WARPGROUP_M, column : column + writer.columns]
                    offset = batch, m + row, n + column
                    part = epilogue.of_fragment(part, *offset) if epilogue else part
                    writer.write(out.dtype(part), offset, work.m_end)
            index += CONSUMERS * tiles.stride
        writer.finish()


@nv.kernel
def split_k_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    out: nv.Tensor,
    scales: BlockScales | None,
    epilogue: Epilogue | None,
    config: nv.Const[CooperativeConfig],
    traits: nv.Const[Traits],
    swap_ab: nv.Const[bool],
) -> None:
    """A cluster takes one tile, and each of its blocks a slice of K.

    Only a tile's N can be small. So for a small M the host swaps A and B, and the kernel computes
    the result's transpose.
    """
    prefetch(a, b)
    loop = MainLoop(a, b, scales, config, traits)
    shape = (config.tile_n, config.tile_m) if swap_ab else (config.tile_m, config.tile_n)
    partial = split_k.partial_tile(*shape)

    (batch, m, n), k_slice = split_k_tile(loop.a.mn, loop.b.mn, config.tile_m, config.tile_n)
    k_tiles = nv.ceil_div(loop.k_tiles, config.cluster)
    follow_previous_kernel()
    if nv.warpgroup_idx < CONSUMERS:
        row = nv.warpgroup_idx * WARPGROUP_M
        loop.mma(row, k_tiles).store(partial.T if swap_ab else partial, (row, 0))
    elif loop.producer.takes_part():
        loop.producer.load(WorkTile((batch, m, n), batch, nv.i32(k_slice) * k_tiles, k_tiles))
    offset = (batch, n, m) if swap_ab else (batch, m, n)
    split_k.reduce_and_store(partial, out, epilogue, offset, k_slice)


def _launch(gemm: Gemm, problem: Problem, config: Config) -> Launch:
    a, b, scales, traits = gemm.a, gemm.b, gemm.scales, gemm.traits
    if swap_ab := sm90_configs.swaps_ab(problem, config):
        a, b, traits = b, a, Traits(traits.b_k_major, traits.a_k_major, traits.promotes)
        scales = scales and scales.swapped()
    sharers = 1, config.cluster if config.persistent else 1
    of_a, of_b = sharers[::-1] if gemm.groups and gemm.groups.cluster_along_n else sharers
    maps = (
        operand_map(a, config.tile_m, traits.a_k_major, of_a, ragged=gemm.is_ragged("mk")),
        operand_map(b, config.tile_n, traits.b_k_major, of_b, ragged=gemm.is_ragged("k")),
    )
    grid, common = sm90_configs.grid(problem, config), (scales, gemm.epilogue, config, traits)
    if not config.persistent:
        arguments = *maps, gemm.out, *common, swap_ab
        return Launch(split_k_gemm, arguments, grid, _SPLIT_K_THREADS, config.cluster)
    kernel = ping_pong_gemm if isinstance(config, PingPongConfig) else persistent_gemm
    columns = _subtile(problem, config, gemm.out.dtype.itemsize)
    out = output_map(gemm.out, columns, ragged=gemm.is_ragged("m"))
    return Launch(
        kernel, (*maps, out, *common, gemm.groups), grid, _PERSISTENT_THREADS, config.cluster
    )


def _subtile(problem: Problem, config: Config, itemsize: int) -> int:
    """The columns of an epilogue subtile: as many as shared memory and the registers allow."""
    per_row, reads = TILE_K_BYTES + 4 * (problem.scaling is not None), problem.epilogue_reads
    left = _SHARED_BYTES - config.stages * (config.tile_m + config.tile_n) * per_row
    fitting = min(
        left // (CONSUMERS * WARPGROUP_M * itemsize), 8 * _OPERAND_REGISTERS // max(reads, 1)
    )
    span = 128 // itemsize
    return max((c for c in range(span, fitting + 1, span) if config.tile_n % c == 0), default=span)


BACKEND = Backend(
    features=("wgmma",),
    configs=sm90_configs.CONFIGS,
    fits=sm90_configs.fits,
    cost=sm90_configs.cost,
    launch=_launch,
    stores_by_tma=lambda config: config.persistent,
)
