"""Which of the orders that a GPU may choose a launch takes.

By default a batch's warps run in lockstep, which is quickest, and only their turns at an atomic are
shuffled. Under `NVDSL_SIM_SEED`, warps also fall behind, and batches start out of order.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nvdsl import config
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import Array

#: A batch falls into about so many parts at most, since each costs as much to run as the whole.
_PARTS = 8
#: At the start of a block of code, the chance that some warps are held back.
_HOLD_CHANCE = 0.3


class Schedule:
    def __init__(self) -> None:
        self.seed = config.sim_seed()

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng(0 if self.seed is None else self.seed + 1)

    def atomic_order(self, g: Group) -> Array | slice:
        """The order in which the lanes get at an atomic."""
        lanes = g.lanes
        if len(lanes.starts) == 1:
            return slice(None) if self.seed is None else self.random.permutation(g.size)
        order = self.random.permutation(len(lanes.starts))
        if self.seed is not None:
            return np.argsort(order[lanes.warp_index] + self.random.random(g.size))
        if lanes.whole_warps:
            return np.asarray((order[:, None] * 32 + np.arange(32)).ravel())
        return np.argsort(order[lanes.warp_index], kind="stable")

    def held_back(self, g: Group) -> Array | None:
        """A mask of the lanes that are to let the others run first."""
        if self.random.random() > _HOLD_CHANCE:
            return None
        warps = len(g.lanes.starts)
        if warps * _PARTS <= g.batch.size >> 5:
            return np.ones(g.size, bool)
        return np.asarray((self.random.random(warps) < 0.5)[g.lanes.warp_index])

    def batches(self, blocks: range, size: int) -> list[range]:
        """The last starts first."""
        found = [blocks[start : start + size] for start in range(0, len(blocks), size)]
        if self.seed is None:
            return found[::-1]
        return [found[index] for index in self.random.permutation(len(found))]
