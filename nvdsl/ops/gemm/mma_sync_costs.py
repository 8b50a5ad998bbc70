"""Which configurations of the mma.sync kernels fit a problem, and which to expect the fastest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypeVar

import nvdsl as nv
from nvdsl.ops.gemm import promotion
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.gemm.warp_tile import STEP_BYTES, Tiling

TilingT = TypeVar("TilingT", bound=Tiling)

# A model of the A100 in cycles, quick enough to rank configurations at a call. It is fitted to
# `nv.estimate`: see `python -m benchmarks.gemm_estimates model --gpu a100`. On a GeForce the tensor
# cores, L2 and DRAM all do less in an SM's cycle, so the ranking is much the same.
_LAUNCH, _LOAD_LATENCY = 3000, 900
#: For one warp alone: a step's chain from ldmatrix to mma.sync, and a K tile's barrier.
_STEP_LATENCY, _BARRIER = 40, 60
#: For each SM. The tensor cores' rate is in elements of the tile times bytes of K.
_MMA_RATE, _SHARED_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 2048, 128, 36, 9.5
#: The elements of a tile that are stored in a cycle, without and with an epilogue function.
_STORE_RATE = 10, 6
#: What two pipes that are both busy cost each other.
_CONTENTION = 0.15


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
    latency = max(
        _LOAD_LATENCY / (config.stages - 1), k_bytes // STEP_BYTES * _STEP_LATENCY + _BARRIER
    )
    main_loop = k_tiles * max(on_busiest_sm * (first + _CONTENTION * second), rounds * latency)
    fused = problem.has_epilogue_function or problem.epilogue_reads > 0
    # Blocks that share an SM hide one another's first loads and last stores.
    ends = rounds * (_LOAD_LATENCY + rows * columns / _STORE_RATE[fused])
    read = problem.batches * (problem.m + problem.n) * problem.k_bytes
    total = _LAUNCH + max(main_loop, read / _DRAM_BYTES_PER_CYCLE / problem.sms) + ends
    if config.k_slices > 1:
        partial_bytes = 4 * blocks * rows * columns
        total += _LAUNCH + _LOAD_LATENCY + 2 * partial_bytes / _L2_BYTES_PER_CYCLE / problem.sms
    return total
