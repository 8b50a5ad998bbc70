"""Reports barrier divergence: a barrier of the block that some of its threads branch around.

A thread that has exited counts as arrived (PTX manual, "bar"), and an early exit is right. So a
thread has skipped the barrier only if, while others wait there, it writes memory in the code after
the barrier and then exits, or it waits at a later barrier instead.
"""

from __future__ import annotations

import numpy as np

from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.lanes import Frame, Group
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

_NONE = -1


class BarrierDivergence:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.sites: list[Site] = []
        self.following: list[set[Site]] = []
        #: Where each `.aligned` barrier is, and the pairs of those in which one leads to the other.
        self.aligned: dict[int, tuple[Frame, int]] = {}
        self.sequences: list[tuple[int, int]] = []
        #: For each lane, as indices in `sites`: the barrier that it waits at, and one it skipped.
        self.waits_at, self.skipped = np.full((2, batch.size), _NONE)
        batch.exit_checks.append(self.check_exit)
        batch.store_checks.append(self.note_store)

    def wait(self, g: Group, aligned: bool) -> None:
        """The lanes have stopped at a barrier of their whole block."""
        if self.batch.site not in self.sites:
            self._add_site(g, aligned)
        index = self.sites.index(self.batch.site)
        self.waits_at[g.ids], self.skipped[g.ids] = index, _NONE
        by_block = self.waits_at.reshape(self.batch.blocks, -1)
        for first, second in self.sequences:
            if index in (first, second):
                ahead = (by_block == second) & (by_block == first).any(axis=1)[:, None]
                if ahead.any():
                    self._report(first, int(ahead.argmax()))

    def _add_site(self, g: Group, aligned: bool) -> None:
        index, frame, pc = len(self.sites), g.frame, g.pc
        self.sites.append(self.batch.site)
        if aligned:
            for other, (its_frame, its_pc) in self.aligned.items():
                if its_frame is frame and frame.routine.leads_to(*sorted((pc, its_pc))):
                    self.sequences.append((index, other) if pc < its_pc else (other, index))
            self.aligned[index] = frame, pc
        self.following.append(frame.routine.sites_after(pc))
        while frame.caller:
            frame, pc = frame.caller, frame.call_pc
            self.following[index] |= frame.routine.sites_after(pc)

    def leave(self, ids: Array) -> None:
        self.waits_at[ids] = self.skipped[ids] = _NONE

    def note_store(self, ids: Array) -> None:
        batch, location = self.batch, self.batch.site.statement.location
        if (location and location.merged) or self.waits_at.max() == _NONE:
            return
        for index, following in enumerate(self.following):
            if batch.site in following:
                blocks = (self.waits_at.reshape(batch.blocks, -1) == index).any(axis=1)
                self.skipped[ids[blocks[batch.block_of[ids]]]] = index

    def check_exit(self, g: Group) -> None:
        if (skipped := self.skipped[g.ids]).max() != _NONE:
            self._report(skipped.max(), g.ids[skipped.argmax()])

    def _report(self, index: int, lane: int) -> None:
        cause = (
            "deadlock: this barrier is in divergent code:"
            " other threads wait at it, and this one skips it"
        )
        remedy = "Move the barrier out of the branch, so that the whole block runs it."
        self.batch.fault(self.batch.error("deadlock", cause, remedy, lane, site=self.sites[index]))
