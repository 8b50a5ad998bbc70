"""Reports access to the shared memory of a block that may not have started, or may have exited."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.ordering import COMPLETED, TCGEN05
from nvdsl.sim.engine.lanes import Group, run_starts
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch


class BlockExitCheck:
    """For each block, the last epoch at which each thread or copy of its cluster used its memory.

    When the block exits, all of those must happen before one of its own threads.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.threads = np.zeros((batch.blocks, batch.launch.cluster_size * batch.stride), int)
        self.copies: list[dict[int, int]] = [{} for _ in range(batch.blocks)]
        self.present = np.ones(batch.blocks, bool)
        batch.exit_checks.append(self.check_exit)

    def check_access(self, blocks: Array, ids: Array, by_threads: bool = True) -> None:
        """Records accesses to these blocks' shared memory. Each must follow its block's start."""
        batch, clocks = self.batch, self.batch.clocks
        if not len(remote := np.flatnonzero(blocks != batch.block_of.take(ids))):
            return
        remote = remote[run_starts(ids[remote] * batch.blocks + blocks[remote])]
        blocks, ids, timeline = blocks[remote], ids[remote], clocks.timeline
        if by_threads:
            self.threads[blocks, ids % self.threads.shape[1]] = timeline.epoch(clocks.threads[ids])
        starts = timeline.agent(batch.first_block + blocks, timeline.start_column, 0)
        started = clocks.precede(starts | 1 << timeline.tick_shift, ids, COMPLETED)
        if not started.all():
            block = batch.launch.block_at(batch.first_block + int(blocks[started.argmin()]))
            cause = (
                f"race: `{batch.site.opcode}` reaches the shared memory of block {block},"
                " which may not have started"
            )
            remedy = "Pass a barrier of the cluster first."
            batch.fault(batch.error("race", cause, remedy, ids[started.argmin()]))

    def note_copies(self, blocks: Array, agents: Array, ticks: Array | None = None) -> None:
        """The agents' work, up to now or up to `ticks`, uses these blocks' shared memory."""
        timeline = self.batch.launch.timeline
        epochs = timeline.epoch(agents) if ticks is None else agents | ticks << timeline.tick_shift
        for block, agent, epoch in np.stack((blocks, agents, epochs), axis=1).tolist():
            self.copies[block][agent] = epoch

    def check_exit(self, g: Group) -> None:
        batch, clocks = self.batch, self.batch.clocks
        gone = np.flatnonzero((batch.running == 0) & self.present)
        if not len(gone) or not batch.launch.checks_races:
            return
        self.present[gone] = False
        index, _ = where = np.nonzero(self.threads[gone])
        copies = [
            (at, each) for at, block in enumerate(gone) for each in self.copies[block].values()
        ]
        pairs = np.array(copies, int).reshape(-1, 2).T
        index, epochs = np.hstack((pairs, (index, self.threads[gone][where])))
        warps = gone[index] * clocks.timeline.warps
        over = clocks.covers(clocks.of_blocks(gone), index, warps, epochs, COMPLETED)
        if not over.all():
            self._report(int(gone[index[over.argmin()]]), epochs[over.argmin()])

    def _report(self, block: int, epoch: Array) -> None:
        batch, timeline = self.batch, self.batch.launch.timeline
        tick, accessor, column, lane = (int(each) for each in timeline.unpack(epoch))
        site = timeline.sites[tick]
        if timeline.feature_of(column) == TCGEN05:
            lane = block * batch.stride
            cause = (
                f"race: the block exits while `{site.opcode}` of block"
                f" {batch.launch.block_at(accessor)}, or its commit, may still use its memory"
            )
            remedy = (
                "Wait for that block's last `tcgen05.commit` first, or end with a cluster barrier."
            )
        elif timeline.feature_of(column):
            lane = block * batch.stride
            cause = "race: the block exits while this copy may still use its shared memory"
            remedy = "Keep the block alive until the copy's mbarrier has been waited for."
        else:
            lane += (accessor - batch.first_block) * batch.stride + column * 32
            cause = (
                f"race: `{site.opcode}` reaches the shared memory of block"
                f" {batch.launch.block_at(batch.first_block + block)}, which may have exited"
            )
            remedy = "Keep every block alive until its cluster is done: end with a cluster barrier."
        batch.fault(batch.error("race", cause, remedy, lane, site=site))
