"""The configurations of Hopper's GEMM, and which to expect the fastest for a shape."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.gemm import promotion
from nvdsl.ops.gemm.operands import TILE_K_BYTES
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.gemm.sm90_main_loop import Config, CooperativeConfig, PingPongConfig

#: As many stages as shared memory allows; for an N of 16 or 32, with two blocks on an SM.
CONFIGS: tuple[Config, ...] = (
    CooperativeConfig(True, 256, stages=4, cluster=2),
    CooperativeConfig(True, 192, stages=4, cluster=2),
    CooperativeConfig(True, 128, stages=6, cluster=2),
    CooperativeConfig(True, 128, stages=6, cluster=1),
    *(
        CooperativeConfig(False, tile_n, stages, cluster)
        for tile_n, stages in ((128, 5), (64, 7), (32, 4), (16, 5))
        for cluster in (1, 2, 3, 4, 8)
    ),
    PingPongConfig(128, 192, stages=5, cluster=2),
    PingPongConfig(128, 128, stages=6, cluster=2),
)

# A model of the H100 in cycles, quick enough to rank configurations at a call. It is fitted to
# `nv.estimate` at this clock: see `python -m benchmarks.gemm_estimates model`.
CLOCK_MHZ = 1600
_LAUNCH_AND_FIRST_LOAD = 4900
#: From the release of a stage until it is full again.
_STAGE_LATENCY = 1800
#: The elements of a tile to which the tensor cores add a K tile in a cycle.
_ELEMENTS_PER_CYCLE = 32
_PROMOTION_PER_K_TILE = 25
_SM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE, _DRAM_BYTES_PER_CYCLE = 64, 6250, 2025
#: So much of a result stays in L2 when the kernel ends.
_DIRTY_BYTES = 10 << 20
#: For each column of a tile: to store it, and the part of that which the next tile does not hide.
_STORE, _EXPOSED_STORE = 26, 4.5
#: For each column: a typical epilogue function, and each of `Epilogue.reads`.
_FUNCTION, _READ = 10, 4.5
#: For each column of a partial tile: to add it up, and to fetch it from another block.
_REDUCE, _FETCH = 12, 16
#: The barriers of split-K, for a cluster and for each of its blocks.
_CLUSTER_SYNCS, _SYNCS_PER_BLOCK = 1300, 240
#: A cluster lies within one GPC, so clusters of more than two blocks leave some SMs idle.
_SHARE_OF_SMS_FOR_LARGE_CLUSTERS = 0.91
#: A ranking adds this share of the time for which an SM loads. So a near tie goes to the larger
#: tile, which draws less power, and to more SMs, none of which must then load at its peak rate.
_LOAD_PENALTY = 0.15


def _blocks_per_sm(config: Config) -> int:
    return 2 if config.tile_n <= 32 else 1


def swaps_ab(problem: Problem, config: Config) -> bool:
    return not config.persistent and problem.m < problem.n


def tiles(problem: Problem, config: Config) -> int:
    """How many tiles there are, counting a cluster's as one."""
    m, n = (problem.n, problem.m) if swaps_ab(problem, config) else (problem.m, problem.n)
    tile_m = config.tile_m * (config.cluster if config.persistent else 1)
    return problem.batches * math.ceil(m / tile_m) * math.ceil(n / config.tile_n)


def _waves(problem: Problem, config: Config) -> int:
    sms = problem.sms * (_SHARE_OF_SMS_FOR_LARGE_CLUSTERS if config.cluster > 2 else 1)
    return math.ceil(tiles(problem, config) / max(sms // config.cluster, 1))


def grid(problem: Problem, config: Config) -> int:
    at_most = problem.sms // config.cluster if config.persistent else math.inf
    return int(min(tiles(problem, config), at_most)) * config.cluster


def _takes_scales(problem: Problem, config: Config) -> bool:
    """They lengthen each stage, and the widest split-K tile has no shared memory to spare."""
    most_columns = 128 if config.persistent else 64
    tile = config.tile_m, config.tile_n
    return config.tile_n <= most_columns and promotion.takes_scales(problem, *tile)


def fits(problem: Problem, config: Config) -> bool:
    """Whether the accumulator leaves registers for a second one, or for the operands."""
    if problem.scaling and not _takes_scales(problem, config):
        return False
    if isinstance(config, PingPongConfig):
        return not problem.promotes and (config.tile_n <= 128 or problem.epilogue_reads <= 2)
    return config.tile_n <= 192 or not problem.promotes


def _k_tiles(problem: Problem, config: Config) -> int:
    k_slices = 1 if config.persistent else config.cluster
    return nv.ceil_div(problem.k_bytes, TILE_K_BYTES * k_slices)


def _filled(problem: Problem, config: Config) -> tuple[int, int]:
    """The rows and columns of a tile that lie within the result."""
    m, n = (problem.n, problem.m) if swaps_ab(problem, config) else (problem.m, problem.n)
    return min(m, config.tile_m), min(n, config.tile_n)


def _main_loop(problem: Problem, config: Config, waves: int) -> float:
    """For one tile."""
    rows, columns = _filled(problem, config)
    sharers = config.cluster if config.persistent else 1
    blocks = tiles(problem, config) * config.cluster / waves
    k_tile = max(
        config.tile_m * config.tile_n / _ELEMENTS_PER_CYCLE,
        (rows + columns) * TILE_K_BYTES / _SM_BYTES_PER_CYCLE,
        blocks * (rows + columns / sharers) * TILE_K_BYTES / _L2_BYTES_PER_CYCLE,
        _STAGE_LATENCY / config.stages / min(_blocks_per_sm(config), waves),
    )
    return _k_tiles(problem, config) * (k_tile + problem.promotes * _PROMOTION_PER_K_TILE)


def cycles(problem: Problem, config: Config) -> float:
    waves = _waves(problem, config)
    main_loop = _main_loop(problem, config, waves)
    fused = _FUNCTION * problem.has_epilogue_function + _READ * problem.epilogue_reads
    if isinstance(config, PingPongConfig):
        # Half as many threads run an epilogue, and only its excess over a main loop shows.
        last = config.tile_n * (_STORE + 2 * fused)
        between = max(last - main_loop, 0) / 2
    elif config.persistent:
        between, last = (config.tile_n * (store + fused) for store in (_EXPOSED_STORE, _STORE))
    else:
        slices = config.cluster
        per_column = _REDUCE + (_FETCH * (slices - 1) + _STORE + 2 * fused) / slices
        syncs = _CLUSTER_SYNCS + slices * _SYNCS_PER_BLOCK if slices > 1 else 0
        reduction = math.prod(_filled(problem, config)) / config.tile_m * per_column + syncs
        # Each new block fills its pipeline anew, and DRAM is idle meanwhile.
        refills = (waves - 1) // _blocks_per_sm(config)
        between, last = 0, waves * reduction + refills * _STAGE_LATENCY
    busy = waves * main_loop + (waves - 1) * between
    # Taken to be of a 16-bit type.
    written = max(2 * problem.batches * problem.m * problem.n - _DIRTY_BYTES, 0)
    read = problem.batches * (problem.m + problem.n) * problem.k_bytes
    dram = (read + written) / _DRAM_BYTES_PER_CYCLE
    return _LAUNCH_AND_FIRST_LOAD + max(busy, dram) + last


def cost(problem: Problem, config: Config) -> float:
    k_tile = (config.tile_m + config.tile_n) * TILE_K_BYTES / _SM_BYTES_PER_CYCLE
    loading = _waves(problem, config) * _k_tiles(problem, config) * k_tile
    return cycles(problem, config) + _LOAD_PENALTY * loading
