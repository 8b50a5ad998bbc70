"""A benign race, which Triton emits for a tensor with fewer elements than threads.

To update such a tensor in place, several threads load each element, and a guard lets one of them
store it. The others' loads race with the store, but their values are never used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.engine.flow import Routine
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch


def are_benign(batch: Batch, reads: Array, writes: Array, writers: Array) -> Array:
    """For each read and the write that it races with, whether the reader drops its value.

    `writers` are the epochs of the running store. A thread among them does use what it read.
    """
    timeline = batch.launch.timeline
    read, write = timeline.unpack(reads), timeline.unpack(writes)
    excused = (read.block == write.block) & ~np.isin(
        reads & timeline.agent_mask, writers & timeline.agent_mask
    )
    for load, store in np.unique([read.tick[excused], write.tick[excused]], axis=1).T:
        sites = timeline.sites[load], timeline.sites[store]
        if not _updates_in_place(batch.frame.routine, *sites):
            excused &= (read.tick != load) | (write.tick != store)
    return np.asarray(excused)


def _updates_in_place(routine: Routine, load: Site, store: Site) -> bool:
    """Whether a load's values reach only guarded stores, and `store` goes to the load's address."""
    first, second = load.statement, store.statement
    if (first.words[0], second.words[0]) != ("ld", "st") or first.operands[1] != second.operands[0]:
        return False
    steps = [step for block in routine.blocks for step in block.steps]
    reached, before = sum(step.defines for step in steps if step.site is load), -1
    while reached != before:
        before = reached
        for step in steps:
            reached |= step.defines if step.uses & reached else 0
    sinks = {step.site for step in steps if step.uses & reached and not step.is_pure}
    return store in sinks and all(
        (each.statement.words[0] == "st" and each.statement.guard) or each.opcode.startswith("shfl")
        for each in sinks
    )
