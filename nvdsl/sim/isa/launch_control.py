"""Cluster launch control: a cluster cancels one that has not started, and does its work.

A response is opaque to a kernel. Here it is the first block's x, y and z, and then 1; or all zeros
for a failure, which CUTLASS counts on when it writes a response itself.
"""

from __future__ import annotations

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import bulk
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.ptx.scalars import B32, PRED, Array, join, split

_RESPONSE_BYTES = 16
_AXES = {f"get_first_ctaid::{letter}": (axis,) for axis, letter in enumerate("xyz")}


class _Failures:
    """Reports a request by a block that has seen one fail (PTX manual, 9.7.13.17)."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: The epoch at which each thread first saw a failure.
        self.seen = np.zeros(batch.size, int)

    def see(self, ids: Array) -> None:
        batch, ids = self.batch, ids[self.seen[ids] == 0]
        batch.tick()
        self.seen[ids] = batch.launch.timeline.epoch(batch.clocks.threads[ids])

    def check(self, lane: int) -> None:
        batch, timeline = self.batch, self.batch.launch.timeline
        seen = self.seen.reshape(batch.blocks, -1)[batch.block_of[lane]]
        seen = seen[seen != 0]
        if len(seen) and len(known := seen[batch.clocks.precede(seen, np.full(len(seen), lane))]):
            cause = "this block tries to cancel another cluster after it has seen a try fail"
            error = batch.error("illegal", cause, "Stop asking for work at a failure.", lane)
            error.related.append(
                ("it fails here", timeline.sites[timeline.tick_of(known[0])].place)
            )
            batch.fault(error)


def _respond(batch: Batch, lane: int) -> tuple[int, ...]:
    if failures := batch.existing(_Failures):
        failures.check(lane)
    block = batch.launch.cancel_cluster(batch)
    return (0, 0, 0, 0) if block is None else (*block, 1)


@instruction("clusterlaunchcontrol.try_cancel")
def _try_cancel(ins: Instruction) -> None:
    ins.kernel.features.update(("mbarrier", "try_cancel"))
    for modifier in ("async", bulk.COMPLETE_TX, "b128"):
        ins.choice(modifier)
    space, multicasts = state_space(ins), ins.flag("multicast::cluster::all")
    ins.expect(2)
    target, barrier = ins.address(0, space), ins.address(1, space)

    def run(g: Group) -> None:
        batch = g.batch
        targets, barriers = (
            batch.memory.own_shared(space, g.spread(each(g)), g.ids) for each in (target, barrier)
        )
        everyone = np.array([(1 << batch.launch.cluster_size) - 1]) if multicasts else None
        plan = bulk.MbarrierCopies(g, barriers, everyone, "shared::cluster")
        responses = np.array([_respond(batch, lane) for lane in g.ids.tolist()], np.uint32)
        values = join(responses)[plan.issuers]
        bulk.write(batch, "shared::cluster", plan.spread(targets), values, plan.ids, plan.agents)
        plan.complete(_RESPONSE_BYTES)

    ins.do(run)


@instruction("clusterlaunchcontrol.query_cancel.is_canceled")
def _is_cancelled(ins: Instruction) -> None:
    ins.choice("pred")
    ins.expect(2)
    write, read = ins.write(0, PRED), ins.read(1, ins.type("b128"))

    def run(g: Group) -> None:
        cancelled = split(read(g), np.uint32)[:, 3] != 0
        if g.batch.launch.checks_races and not cancelled.all():
            g.batch.unit(_Failures).see(g.ids[~g.spread(cancelled)])
        write(g, cancelled)

    ins.do(run)


@instruction("clusterlaunchcontrol.query_cancel")
def _first_block(ins: Instruction) -> None:
    """After a failure the index is undefined, which is a fault only if it is used."""
    axes = _AXES.get(ins.choice("get_first_ctaid", *_AXES), (0, 1, 2, 3))
    ins.ignore("v4", "b32")
    ins.expect(2)
    write, read = ins.write_table(0, B32, len(axes)), ins.read(1, ins.type("b128"))
    registers = ins.registers(0)

    def run(g: Group) -> None:
        batch, words = g.batch, split(read(g), np.uint32)

        def origin(lane: int) -> KernelError:
            cause = "this is the block index of a cancel that failed, which is undefined"
            remedy = "Test `is_canceled` first."
            return batch.error("illegal", cause, remedy, lane, site=ins.site)

        write(g, words[:, axes])
        for register in registers:
            batch.undefined.mark(g, register, words[:, 3] == 0, origin)

    ins.evaluate(run)
