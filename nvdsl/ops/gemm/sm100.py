"""Blackwell's GEMM kernels, whose sums are in tensor memory.

`persistent_gemm` is for results with tiles enough for every SM, and `split_k_gemm` for the rest.
"""

from __future__ import annotations

from collections.abc import Callable

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.tensor_maps import prefetch
from nvdsl.ops.common.tile_writer import WARPGROUP, TileWriter, output_map
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import sm100_configs, split_k
from nvdsl.ops.gemm.backend import Backend, Launch
from nvdsl.ops.gemm.block_scales import BlockScales
from nvdsl.ops.gemm.epilogue import Epilogue
from nvdsl.ops.gemm.groups import Groups, tile_scheduler
from nvdsl.ops.gemm.operands import operand_map
from nvdsl.ops.gemm.problem import Gemm, Problem, Traits
from nvdsl.ops.gemm.sm100_main_loop import TILE_M, MainLoop, Tcgen05Config, read
from nvdsl.ops.gemm.tile_scheduler import WorkTile, split_k_tile

#: A row of an epilogue subtile is one of the 128-byte swizzle.
_SUBTILE_BYTES = 128
#: Of `Epilogue.reads`: scales by row and by column.
_FEW_READS = 2


@nv.func
def _write(
    sums: nv.TensorMemory,
    writer: TileWriter,
    epilogue: Epilogue | None,
    work: WorkTile,
    column: Index,
) -> None:
    batch, m, n = work.offset
    n += column
    if epilogue and (epilogue.function or epilogue.reads > _FEW_READS):
        # In place, a few columns at a time, so that any function and operands fit the registers.
        width = 32 if epilogue.reads <= 6 else 16 if epilogue.reads <= 12 else 8
        for start in nv.unroll(range(0, sums.shape[1], width), 1):
            part = epilogue.of_fragment(read(sums, start, width), batch, m, n + start)
            sums[:, start : start + width] = writer.dtype(part)
        epilogue = None
    for start in nv.unroll(range(0, sums.shape[1], writer.columns), 1):
        part = read(sums, start, writer.columns)
        part = epilogue.of_fragment(part, batch, m, n + start) if epilogue else part
        writer.write(writer.dtype(part), (batch, m, n + start), work.m_end)


@nv.kernel
def persistent_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    scales: BlockScales | None,
    out: nv.TensorMap,
    epilogue: Epilogue | None,
    config: nv.Const[Tcgen05Config],
    traits: nv.Const[Traits],
    groups: Groups | None,
) -> None:
    """Each block, or pair, takes tile after tile. One's epilogue overlaps the next's products."""
    prefetch(a, b, out)
    loop, writer = MainLoop(a, b, scales, config, traits), TileWriter(out, config.consumers)
    tiles = tile_scheduler(groups, out.shape, (TILE_M, config.tile_n, loop.a.tile_k))
    follow_previous_kernel()
    tiles.read_groups()

    def for_each_tile(role: Callable[..., None]) -> None:
        index = tiles.first
        while index < tiles.count:
            role(tiles.work(index, loop.k_tiles))
            index += tiles.stride

    def consume(work: WorkTile) -> None:
        loop.consume(
            work.k_tiles, lambda sums, column: _write(sums, writer, epilogue, work, column)
        )

    if nv.warpgroup_idx == 0:
        nv.set_registers(56)
        loop.run_producers(for_each_tile)
    else:
        nv.set_registers(224)
        for_each_tile(consume)
        writer.finish()


# Unless told, ptxas spills a register or two for the sake of a third block on an SM.
@nv.kernel(blocks_per_sm=1)
def split_k_gemm(
    a: nv.TensorMap,
    b: nv.TensorMap,
    scales: BlockScales | None,
    out: nv.Tensor,
    epilogue: Epilogue | None,
    config: nv.Const[Tcgen05Config],
    traits: nv.Const[Traits],
    swap_ab: nv.Const[bool],
) -> None:
    """A cluster takes one tile, and each of its blocks a slice of K.

    Only a tile's N can be small. So for a small M the host swaps A and B, and the kernel computes
    the result's transpose.
    """
    prefetch(a, b)
    loop = MainLoop(a, b, scales, config, traits)
    shape = (config.tile_n, TILE_M) if swap_ab else (TILE_M, config.tile_n)
    partial = split_k.partial_tile(*shape)

    (batch, m, n), k_slice = split_k_tile(loop.a.mn, loop.b.mn, TILE_M, config.tile_n)
    k_tiles = nv.ceil_div(loop.k_tiles, config.cluster)
    follow_previous_kernel()

    def write(sums: nv.TensorMemory, first: Index) -> None:
        width = min(32, config.tile_n)
        for start in nv.unroll(range(0, config.tile_n, width), 1):
            part = sums[:, start : start + width].load()
            part.store(partial.T if swap_ab else partial, (0, start))

    if nv.warpgroup_idx == 0:
        first = nv.i32(k_slice) * k_tiles
        loop.run_producers(
            lambda role: role(WorkTile((batch, m, n), nv.i32(batch), first, k_tiles))
        )
    else:
        loop.consume(k_tiles, write)
    offset = (batch, n, m) if swap_ab else (batch, m, n)
    split_k.reduce_and_store(partial, out, epilogue, offset, k_slice)


def _launch(gemm: Gemm, problem: Problem, config: Tcgen05Config) -> Launch:
    a, b, scales, traits = gemm.a, gemm.b, gemm.scales, gemm.traits
    if swap_ab := sm100_configs.swaps_ab(problem, config):
        a, b, scales = b, a, scales and scales.swapped()
        traits = Traits(traits.b_k_major, traits.a_k_major, traits.promotes)
    operands = (
        operand_map(a, TILE_M, traits.a_k_major, ragged=gemm.is_ragged("mk")),
        operand_map(b, config.loaded_n, traits.b_k_major, ragged=gemm.is_ragged("k")),
        scales,
    )
    # These tensor cores sum fp8 with all of f32's bits, so one kernel serves both ways.
    common = gemm.epilogue, config, traits._replace(promotes=False)
    shape = sm100_configs.grid(problem, config), (1 + config.consumers) * WARPGROUP, config.cluster
    if not config.persistent:
        return Launch(split_k_gemm, (*operands, gemm.out, *common, swap_ab), *shape)
    out = output_map(
        gemm.out, _SUBTILE_BYTES // gemm.out.dtype.itemsize, TILE_M, gemm.is_ragged("m")
    )
    return Launch(persistent_gemm, (*operands, out, *common, gemm.groups), *shape)


BACKEND = Backend(
    features=("tcgen05",),
    configs=sm100_configs.CONFIGS,
    fits=sm100_configs.fits,
    cost=sm100_configs.cost,
    launch=_launch,
    stores_by_tma=lambda config: config.persistent,
)
