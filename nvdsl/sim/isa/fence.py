"""Fences: of memory, of the async proxy, and of tensor maps."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.sim.checks.flags import Fences
from nvdsl.sim.checks.ordering import SCOPES
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.mbarrier import Mbarriers
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch
    from nvdsl.sim.memory.state_spaces import Part

_RESTRICTIONS = ("sync_restrict::shared::cta", "sync_restrict::shared::cluster")


@instruction("fence", "membar")
def _fence(ins: Instruction) -> None:
    """`.sc` orders no more than `.acq_rel` here: which of two such fences is first is chance."""
    scope = ins.choice(*SCOPES, "gl").replace("gl", "gpu")
    order = ins.option("sc", "acq_rel", "acquire", "release")
    if ins.flag("mbarrier_init"):
        ins.do(lambda g: g.batch.unit(Mbarriers).fence_initialisations(g.ids))
        return
    ins.ignore(*_RESTRICTIONS)
    releases, acquires = order != "acquire", order != "release"
    ins.kernel.features.update(
        [f"release {scope}"] * releases, [f"acquire {scope}", "acquiring fence"] * acquires
    )

    def run(g: Group) -> None:
        if g.batch.launch.checks_races:
            g.batch.unit(Fences).fence(g.ids, SCOPES[scope], releases, acquires)

    ins.do(run)


@instruction("fence.proxy", "membar.proxy")
def _proxy_fence(ins: Instruction) -> None:
    proxy = ins.choice("async", "async::generic", "alias", "tensormap::generic")
    space = state_space(ins).partition("::")[0]
    acquires = ins.option("acquire", "release") == "acquire"
    ins.ignore(*SCOPES, *_RESTRICTIONS)
    if proxy.startswith("async"):
        spaces = ("shared", "global") if space == "generic" else (space,)
        ins.kernel.features.update(f"{each} proxy fence" for each in spaces)
        ins.do(lambda g: g.batch.clocks.proxy_fence(g.lanes, spaces))
    elif proxy.startswith("tensormap") and acquires:
        address = ins.address(0, "generic")
        ins.do(lambda g: g.batch.unit(TensorMapFences).acquire(g.spread(address(g)), g.ids))
    else:
        ins.do(lambda g: None)


class TensorMapFences:
    """A block must fence a new tensor map before TMA uses it (PTX manual, "membar")."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: By a map's address and a block, the epochs of the fences that followed its last write.
        self.fences: defaultdict[tuple[int, int], Array] = defaultdict(lambda: np.zeros(0, int))

    def _writes(self, part: Part) -> Array:
        shadow = self.batch.launch.shadow_of(part.segment)
        writes = np.unique(shadow.writes(int(part.offsets[0]), TENSOR_MAP_BYTES))
        return writes.compress(writes != 0)

    def _since(self, key: tuple[int, int], writes: Array) -> Array:
        tick_of, fences = self.batch.launch.timeline.tick_of, self.fences[key]
        return np.asarray(fences[tick_of(fences) > tick_of(writes).max()])

    def acquire(self, addresses: Array, ids: Array) -> None:
        batch, clocks = self.batch, self.batch.clocks
        batch.tick()
        for address in np.unique(addresses).tolist():
            lanes = ids[addresses == address]
            (part,) = batch.memory.check("generic", np.array([address]), 1, lanes[:1], "fences")
            if part.space != "global" or not len(writes := self._writes(part)):
                continue
            seen = clocks.precede(np.tile(writes, len(lanes)), lanes.repeat(len(writes)))
            lanes = lanes[seen.reshape(len(lanes), -1).all(axis=1)]
            for block in np.unique(batch.block_of[lanes]).tolist():
                epochs = clocks.timeline.epoch(
                    clocks.threads[lanes[batch.block_of[lanes] == block]]
                )
                self.fences[address, block] = np.append(
                    self._since((address, block), writes), epochs
                )

    def check(self, address: int, part: Part, ids: Array) -> None:
        batch, clocks = self.batch, self.batch.clocks
        if not len(writes := self._writes(part)):
            return
        for lane in ids.tolist():
            fences = self._since((address, int(batch.block_of[lane])), writes)
            if not clocks.precede(fences, np.full(len(fences), lane)).any():
                buffer, where = batch.memory.describe(part.segment, int(part.offsets[0]))
                cause = (
                    f"race: TMA uses the tensor map at {where} with no fence since it was written"
                )
                remedy = (
                    "If several warps write a map there, let only one, or give each its own bytes. "
                    "Run `fence.proxy.tensormap::generic.acquire` in this block after the write."
                )
                error = batch.error("race", cause, remedy, lane, buffer)
                site = clocks.timeline.sites[clocks.timeline.tick_of(writes).max()]
                error.related.append(("written here", site.place))
                return batch.fault(error)
