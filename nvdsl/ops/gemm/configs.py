"""The configurations of a matrix product, and which to expect the fastest for a shape."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.gemm.sm90 import STEP_BYTES, TILE_ROWS, Config

#: Each ring is as deep as shared memory allows; for 16 and 32 columns, with two blocks on an SM.
CONFIGS = (
    Config(True, 256, stages=4, blocks=2),
    Config(True, 192, stages=4, blocks=2),
    Config(True, 128, stages=6, blocks=2),
    Config(True, 128, stages=6, blocks=1),
    *(
        Config(False, columns, stages, blocks)
        for columns, stages in ((128, 5), (64, 7), (32, 4), (16, 5))
        for blocks in (1, 2, 3, 4, 8)
    ),
)

# A model of the H100 in clock cycles, good enough to rank configurations and for nothing else.
_CYCLES_PER_COLUMN = 4
#: Whatever its width, a step pays for its barriers, and in power for reading A.
_CYCLES_PER_STEP = 64
_L2_BYTES_PER_SM_CYCLE = 44
_DRAM_BYTES_PER_CYCLE = 1750
_CYCLES_BETWEEN_TILES = 400
_CYCLES_TO_FILL_AND_DRAIN = 2000
_CYCLES_TO_MEET = 800
_SPLIT_CYCLES_PER_COLUMN = 24
#: A cluster lies within one group of SMs, and larger clusters than pairs leave some over.
_SHARE_OF_SMS_FOR_LARGE_CLUSTERS = 0.91


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth_bytes: int
    promotes: bool
    sms: int

    def transposes(self, config: Config) -> bool:
        return not config.persistent and self.rows < self.columns

    def tiles(self, config: Config) -> int:
        """How many pieces of work there are for clusters."""
        rows, columns = (self.rows, self.columns)[:: -1 if self.transposes(config) else 1]
        height = TILE_ROWS * (config.blocks if config.persistent else 1)
        return self.batches * math.ceil(rows / height) * math.ceil(columns / config.columns)

    def grid(self, config: Config) -> int:
        at_most = self.sms // config.blocks if config.persistent else math.inf
        return int(min(self.tiles(config), at_most)) * config.blocks

    def cycles(self, config: Config) -> float:
        sharing, splitting = (config.blocks, 1) if config.persistent else (1, config.blocks)
        sms = self.sms * (_SHARE_OF_SMS_FOR_LARGE_CLUSTERS if config.blocks > 2 else 1)
        rounds = math.ceil(self.tiles(config) / max(sms // config.blocks, 1))
        loading = (TILE_ROWS + config.columns / sharing) * STEP_BYTES / _L2_BYTES_PER_SM_CYCLE
        step = max(_CYCLES_PER_STEP + _CYCLES_PER_COLUMN * config.columns, loading)
        busy = rounds * nv.ceil_div(self.depth_bytes, STEP_BYTES * splitting) * step
        if config.persistent:
            idle = _CYCLES_TO_FILL_AND_DRAIN + rounds * _CYCLES_BETWEEN_TILES
        else:
            adding = _SPLIT_CYCLES_PER_COLUMN * config.columns + _CYCLES_TO_MEET * (splitting > 1)
            idle = rounds * (_CYCLES_TO_FILL_AND_DRAIN + adding)
        memory = self.batches * (self.rows + self.columns) * self.depth_bytes
        # Neither limit is reached while the other is close.
        return math.hypot(busy, memory / _DRAM_BYTES_PER_CYCLE) + idle


@functools.lru_cache(maxsize=4096)
def ranked(problem: Problem) -> tuple[Config, ...]:
    """The configurations that can run a problem, the most promising first."""
    # Promotion takes a second set of sums, for which only the narrower tiles leave registers.
    possible = (c for c in CONFIGS if c.columns <= 128 or not problem.promotes)
    return tuple(sorted(possible, key=problem.cycles))
