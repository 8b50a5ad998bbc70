"""A block's shared memory goes when the block does, so all that reaches into it must be over."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.lanes import Group
from nvdsl.sim.ordering import PLAIN
from nvdsl.sim.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.batch import Batch


class Visitors:
    """For each block, the last tick at which each agent of its cluster reached into it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.ticks = np.zeros((batch.blocks, *batch.clocks.shape[1:]), np.int32)
        batch.exit_checks.append(self.check_exit)

    def note_threads(self, blocks: Array, ids: Array) -> None:
        """The lanes are using the shared memory of these blocks."""
        batch, remote = self.batch, blocks != self.batch.block_of.take(ids)
        warps, clocks = ids[remote] >> 5, batch.clocks
        self.ticks[blocks[remote], clocks.rank[warps], clocks.own[warps]] = clocks.timeline.now

    def note_copies(self, blocks: Array, owners: Array, agents: Array) -> None:
        """Copies to or from these blocks complete on mbarriers, each an agent of its owner."""
        clocks = self.batch.clocks
        self.ticks[blocks, owners % clocks.cluster_size, agents] = clocks.timeline.now

    def check_exit(self, g: Group) -> None:
        batch, timeline = self.batch, self.batch.launch.timeline
        gone = np.flatnonzero(batch.running == 0)
        if not len(gone) or not batch.launch.checks_races:
            return
        known = batch.clocks.known[:, PLAIN].reshape(batch.blocks, -1, *self.ticks.shape[1:])
        ticks = self.ticks[gone]
        self.ticks[gone] = 0
        if not len(late := np.argwhere(ticks > known[gone].max(axis=1))):
            return
        position, rank, agent = late[0].tolist()
        block, site = int(gone[position]), timeline.sites[ticks[position, rank, agent]]
        if timeline.feature_of(agent):
            lane = block * batch.stride
            cause = "race: the block exits while this copy may still use its shared memory"
            remedy = "Keep the block alive until the copy's mbarrier has been waited for."
        else:
            lane = (block - block % batch.launch.cluster_size + rank) * batch.stride + agent * 32
            cause = (
                f"race: `{site.opcode}` reaches the shared memory of block"
                f" {batch.launch.block_at(batch.first_block + block)}, which may have exited"
            )
            remedy = "Keep every block alive until its cluster is done: end with a cluster barrier."
        batch.fault(batch.error("race", cause, remedy, lane, site=site))
