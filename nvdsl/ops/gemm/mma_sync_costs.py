"""Which configurations of the mma.sync kernels fit a problem, and which to expect the fastest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeVar

import nvdsl as nv
from nvdsl.ops.gemm import promotion
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.gemm.warp_tile import Tiling

TilingT = TypeVar("TilingT", bound=Tiling)

# A model of the A100 in cycles, quick enough to rank configurations at a call. It is fitted to
# `nv.estimate`: see `python -m benchmarks.gemm_estimates model --gpu a100`. On a GeForce the tensor
# cores, L2 and DRAM all do less in an SM's cycle, so the ranking is much the same.
_LAUNCH, _LOAD_LATENCY, _REDUCTION = 3500, 1040, 4800
#: For each SM. The tensor cores' rate is in elements of the tile times bytes of K.
_MMA_RATE, _SHARED_BYTES_PER_CYCLE = 2048, 128
_L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 64, 12.9
#: The share of the second busiest pipe's time that is not hidden, also with one warp a scheduler.
_CONTENTION, _LONE_CONTENTION = 0.26, 0.41
#: The elements of a tile that are stored in a cycle, and how much longer an epilogue takes.
_STORE_RATE, _FUSED = 5.9, 1.5


def with_k_slices(configs: Iterable[TilingT]) -> list[TilingT]:
    """The count is a run-time value, so these share their kernels."""
    slices = 1, 2, 3, 4, 6, 8, 16, 32
    return [config._replace(k_slices=each) for config in configs for each in slices]


def tiles(problem: Problem, config: Tiling) -> int:
    """Each slice of K counts as one."""
    matrix = nv.ceil_div(problem.m, config.tile_m) * nv.ceil_div(problem.n, config.tile_n)
    return problem.batches * config.k_slices * matrix


def ring_bytes(problem: Problem, config: Tiling) -> int:
    per_row = config.tile_k_bytes + 4 * (problem.scaling is not None)
    return config.stages * (config.tile_m + config.tile_n) * per_row


def is_split_sensibly(problem: Problem, config: Tiling) -> bool:
    """Split-K is only for SMs that would idle."""
    return config.k_slices == 1 or (
        tiles(problem, config) <= 4 * problem.sms
        and problem.k_bytes >= config.k_slices * 2 * config.tile_k_bytes
    )


def fits(problem: Problem, config: Tiling, promotes: bool, shared_bytes: int) -> bool:
    """Promotion needs registers for two accumulators."""
    return (
        is_split_sensibly(problem, config)
        and shared_bytes <= problem.arch.max_shared_bytes_per_block
        and promotion.takes_scales(problem, config.tile_m, config.tile_n)
        and math.prod(config.warp_shape) <= (64 * 32 if promotes else 64 * 64)
    )


def blocks_per_sm(problem: Problem, config: Tiling) -> int:
    arch = problem.arch
    by_memory = arch.shared_bytes_per_sm // (
        ring_bytes(problem, config) + arch.reserved_shared_bytes
    )
    registers = min(64 + math.prod(config.warp_shape) // 32 * (2 + problem.promotes), 256)
    return max(min(by_memory, arch.registers_per_sm // (32 * config.warps * registers)), 1)


def cycles(problem: Problem, config: Tiling, resident: int) -> float:
    """With at most so many blocks `resident` on an SM."""
    blocks, k_bytes = tiles(problem, config), config.tile_k_bytes
    on_busiest_sm = nv.ceil_div(blocks, problem.sms)
    rounds = nv.ceil_div(on_busiest_sm, resident)
    k_tiles = nv.ceil_div(problem.k_bytes, k_bytes * config.k_slices)
    rows, columns = min(problem.m, config.tile_m), min(problem.n, config.tile_n)
    through_shared = config.warps * sum(config.warp_shape) + config.tile_m + config.tile_n
    *_, second, first = sorted([
        config.tile_m * config.tile_n * k_bytes / _MMA_RATE,
        through_shared * k_bytes / _SHARED_BYTES_PER_CYCLE,
        (rows + columns) * k_bytes / _L2_BYTES_PER_CYCLE,
    ])  # fmt: skip
    # Blocks that share an SM are out of step, so one fills the gaps that another leaves.
    together = min(on_busiest_sm, resident)
    contention = _LONE_CONTENTION if together * config.warps <= 4 else _CONTENTION / together
    busy = on_busiest_sm * (first + contention * second)
    main_loop = k_tiles * max(busy, rounds * _LOAD_LATENCY / (config.stages - 1))
    is_fused = problem.has_epilogue_function or problem.epilogue_reads > 0
    stores = on_busiest_sm * rows * columns / _STORE_RATE * (_FUSED if is_fused else 1)
    ends = rounds * _LOAD_LATENCY + stores / math.sqrt(together)
    read = problem.batches * (problem.m + problem.n) * problem.k_bytes
    dram = read / _DRAM_BYTES_PER_CYCLE / problem.sms
    # A soft maximum, so that a kernel that could only just keep up with DRAM loses a tie.
    total = _LAUNCH + math.pow((main_loop + ends) ** 6 + dram**6, 1 / 6)
    if config.k_slices > 1:
        total += _REDUCTION + 4 * blocks * rows * columns / _L2_BYTES_PER_CYCLE / problem.sms
    return total
