"""The words for a race: both accesses, what is missing between them, and the remedy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.ordering import ASYNC, COMPLETED, LOAD, TCGEN05, TCGEN05_LD, TCGEN05_ST
from nvdsl.sim.ptx.scalars import Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

_REMEDIES = {
    "": "Order them with a barrier or with a release and an acquire, or make both atomic.",
    "cp.async": "Wait for the copy's group, then put a barrier before other threads' accesses.",
    "bulk read": "Wait until the bulk store has read its source (`cp.async.bulk.wait_group.read`),"
    " then put a barrier before other threads' accesses.",
    "bulk write": "Wait for the bulk store's group (`cp.async.bulk.wait_group`) first.",
    "wgmma": "Wait for the wgmma (`wgmma.wait_group`), then pass a barrier or release the stage,"
    " before its operand is refilled.",
    TCGEN05: "Commit that work to an mbarrier (`tcgen05.commit`), and wait for the right phase"
    " before its operands are refilled, or its tensor memory is used or freed.",
    TCGEN05_LD: "Wait for the load (`tcgen05.wait::ld`), then pass a barrier or release the stage,"
    " before its columns are written or freed.",
    TCGEN05_ST: "Wait for the store (`tcgen05.wait::st`), then pass a barrier if another warp is to"
    " use its columns.",
    "mbarrier": "Wait for the right phase of the copy's mbarrier first, and let that phase expect"
    " all of the copy's bytes.",
    "proxy": "TMA and tensor cores follow a thread's writes only after a proxy fence"
    " (`fence.proxy.async`): put one for that state space, shared or global, after the writes and"
    " before the barrier.",
    "scope": "Give both atomics a scope that includes the other's block.",
    "size": "Atomics are atomic only among those of one size. Use one type for these bytes.",
    "release": "The barrier or the arrival between them publishes no writes. Make it release and"
    " acquire, at the cluster's scope if it is between blocks.",
}
_BETWEEN = {"proxy": "no proxy fence", "size": "a difference in size and no synchronisation"}


def race_report(
    batch: Batch,
    site: Site,
    lane: int,
    epoch: Array,
    earlier: Array,
    where: tuple[str, str],
    lack: str,
) -> KernelError:
    """`where` is a buffer's name and a place in it. `lack` is a key of the remedies, if known."""
    launch, timeline = batch.launch, batch.launch.timeline
    tick, block, column, its_lane = (int(each) for each in timeline.unpack(earlier))
    its_site, feature = timeline.sites[tick], timeline.feature_of(column)
    verb = "reads" if timeline.operation_of(epoch) == LOAD else "writes"
    verb = "frees" if site.opcode.startswith("tcgen05.dealloc") else verb
    done = "read" if timeline.operation_of(earlier) == LOAD else "written"
    between = _BETWEEN.get(lack, "no wait" if feature else "no synchronisation")
    if feature:
        other = f"is {'' if lack else 'being '}{done} by `{its_site.opcode}`"
    else:
        thread = launch.thread_at(column * 32 + its_lane)
        other = f"is {done} by thread {thread} of block {launch.block_at(block)}"
    if not lack and timeline.strength_of(epoch) and timeline.strength_of(earlier):
        lack, between = "scope", "too narrow a scope and no synchronisation"
    elif (
        not (lack or feature)
        and timeline.generic_proxy
        and batch.clocks.precede(np.array([earlier]), np.array([lane]), COMPLETED)[0]
    ):
        lack, between = "release", "no release and acquire"
    actor = "this thread" if epoch < ASYNC else f"`{site.opcode}`"
    cause = f"race: {actor} {verb} {where[1]}, which {other} with {between} between them"
    error = batch.error("race", cause, _REMEDIES[lack or feature], lane, where[0], site)
    error.related.append((f"{done} here (PTX line {its_site.ptx.line})", its_site.place))
    return error
