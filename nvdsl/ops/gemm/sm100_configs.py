"""The configurations of Blackwell's GEMM, and which to expect the fastest for a shape."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.gemm.block_scales import FP8_128
from nvdsl.ops.gemm.operands import TILE_K_BYTES
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.gemm.sm100_main_loop import TILE_M, Tcgen05Config

#: As many stages as shared memory allows; for an N of 16 or 32, with two blocks on an SM.
CONFIGS = (
    Tcgen05Config(True, 256, stages=6, cluster=2),
    # For block scales, which need room too.
    Tcgen05Config(True, 256, stages=5, cluster=2),
    Tcgen05Config(True, 128, stages=7, cluster=2),
    Tcgen05Config(True, 128, stages=5, cluster=1),
    *(
        Tcgen05Config(False, tile_n, stages, cluster)
        for tile_n, stages in ((128, 4), (64, 7), (32, 4), (16, 5))
        for cluster in (1, 2, 3, 4, 8)
    ),
)

# A model of the B200 in cycles, quick enough to rank configurations at a call. It is fitted to
# `nv.estimate` at this clock: see `python -m benchmarks.gemm_estimates model`.
CLOCK_MHZ = 1600
_LAUNCH_AND_FIRST_LOAD = 6100
#: From the release of a stage until it is full again.
_STAGE_LATENCY = 1050
#: The elements of a tile to which the tensor cores add a K tile in a cycle.
_ELEMENTS_PER_CYCLE = 64
_SM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 81, 11300, 4400
#: For each column of a tile: to store it, a typical epilogue function, and each of its reads.
_STORE, _FUNCTION, _READ = 10, 26, 3
#: For each column of a partial tile: to add it up, and to fetch it from another block.
_REDUCE, _FETCH = 26, 28
#: The barriers of split-K, for a cluster and for each of its blocks.
_CLUSTER_SYNCS, _SYNCS_PER_BLOCK = 1250, 150
#: A cluster lies within one GPC, so clusters of more than two blocks leave some SMs idle.
_SHARE_OF_SMS_FOR_LARGE_CLUSTERS = 0.9
#: A ranking adds this share of the time for which an SM loads, so a near tie goes to larger tiles.
_LOAD_PENALTY = 0.15


def swaps_ab(problem: Problem, config: Tcgen05Config) -> bool:
    return not config.persistent and problem.m < problem.n


def _sides(problem: Problem, config: Tcgen05Config) -> tuple[int, int]:
    return (problem.n, problem.m) if swaps_ab(problem, config) else (problem.m, problem.n)


def _tiles(problem: Problem, config: Tcgen05Config) -> int:
    """How many tiles there are, counting a cluster's as one."""
    (m, n), tile_m = _sides(problem, config), TILE_M * (1 + config.is_pair)
    return problem.batches * nv.ceil_div(m, tile_m) * nv.ceil_div(n, config.tile_n)


def grid(problem: Problem, config: Tcgen05Config) -> int:
    at_most = problem.sms // config.cluster if config.persistent else math.inf
    return int(min(_tiles(problem, config), at_most)) * config.cluster


def fits(problem: Problem, config: Tcgen05Config) -> bool:
    if problem.scaling is not None and problem.scaling.format is not FP8_128:
        return False
    return config.tile_n < 256 or config.stages == (5 if problem.scaling else 6)


def _waves(problem: Problem, config: Tcgen05Config) -> int:
    sms = problem.sms * (_SHARE_OF_SMS_FOR_LARGE_CLUSTERS if config.cluster > 2 else 1)
    return math.ceil(_tiles(problem, config) / max(sms // config.cluster, 1))


def _k_tiles(problem: Problem, config: Tcgen05Config) -> int:
    return nv.ceil_div(problem.k_bytes, TILE_K_BYTES * (1 if config.persistent else config.cluster))


def cycles(problem: Problem, config: Tcgen05Config) -> float:
    (m, n), waves = _sides(problem, config), _waves(problem, config)
    rows, columns = min(m, TILE_M), min(n, config.tile_n)
    loaded = (rows + min(n, config.loaded_n)) * TILE_K_BYTES
    blocks, resident = _tiles(problem, config) * config.cluster / waves, 1 + (config.tile_n <= 32)
    main_loop = _k_tiles(problem, config) * max(
        TILE_M * config.tile_n / _ELEMENTS_PER_CYCLE,
        loaded / _SM_BYTES_PER_CYCLE,
        blocks * loaded / _L2_BYTES_PER_CYCLE,
        _STAGE_LATENCY / config.stages / min(resident, waves),
    )
    fused: float = _FUNCTION * problem.has_epilogue_function + _READ * problem.epilogue_reads
    if config.persistent:
        last = config.tile_n * (_STORE + fused)
        busy = main_loop + (waves - 1) * max(main_loop, last)
    else:
        slices = config.cluster
        per_column = (_REDUCE + _FETCH * (slices - 1) + 2 * fused) / slices + _STORE
        syncs = _CLUSTER_SYNCS + slices * _SYNCS_PER_BLOCK if slices > 1 else 0
        # Each new block fills its pipeline anew, and DRAM is idle meanwhile.
        refills = (waves - 1) // resident * _STAGE_LATENCY
        last = waves * (rows * columns / TILE_M * per_column + syncs) + refills
        busy = waves * main_loop
    dram = problem.batches * (m + n) * problem.k_bytes / _DRAM_BYTES_PER_CYCLE
    return _LAUNCH_AND_FIRST_LOAD + max(busy, dram) + last


def cost(problem: Problem, config: Tcgen05Config) -> float:
    k_tile = (TILE_M + config.loaded_n) * TILE_K_BYTES / _SM_BYTES_PER_CYCLE
    loading = _waves(problem, config) * _k_tiles(problem, config) * k_tile
    return cycles(problem, config) + _LOAD_PENALTY * loading
