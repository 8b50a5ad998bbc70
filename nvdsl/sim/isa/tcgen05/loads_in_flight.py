"""Completes a `tcgen05.ld` whose value has been used, though no `tcgen05.wait::ld` has come.

A register is never read before its load has filled it (PTX manual, 9.7.16.6.4.5), and CUTLASS and
FlashAttention-4 count on that. ptxas may move arithmetic past an arrival, so only a use that it
cannot move counts: a store, an exchange between lanes, or a predicate.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nvdsl.sim.checks.ordering import TCGEN05_LD
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction
from nvdsl.sim.engine.flow import Run, members
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, Array
from nvdsl.sim.ptx.sites import Site


class LoadsInFlight:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: For each load that is not yet used, its last tick in each warp.
        self.ticks: dict[Site, Array] = {}

    def issue(self, site: Site, warps: Array) -> None:
        ticks = self.ticks.setdefault(site, np.zeros(self.batch.size >> 5, int))
        ticks[warps] = self.batch.launch.timeline.now

    def use(self, sites: set[Site], warps: Array) -> None:
        for site in sites.intersection(self.ticks):
            ticks = self.ticks[site]
            self.batch.clocks.wait_for_warps(TCGEN05_LD, warps, ticks[warps])
            ticks[warps] = 0
            if not ticks.any():
                del self.ticks[site]


def _not_waited_for_at_once(decoded: list[Instruction]) -> list[Instruction]:
    loads, is_waited_for = [], False
    for ins in reversed(decoded):
        if ins.opcode.startswith(TCGEN05_LD):
            loads += [] if is_waited_for else [ins]
        elif not ins.is_pure:
            is_waited_for = ins.opcode == "tcgen05.wait::ld" and not ins.site.statement.guard
    return loads


def watch_tensor_memory_loads(decoded: list[Instruction]) -> None:
    """Finds the instructions that such a load's values reach."""
    loads = _not_waited_for_at_once(decoded)
    users = defaultdict(list)
    for ins in decoded if loads else ():
        for register in members(ins.uses):
            users[register].append(ins)
    sources: defaultdict[Instruction, set[Site]] = defaultdict(set)
    for load in loads:
        seen, pending = {load}, [load]
        while pending:
            reached = {ins for each in members(pending.pop().defines) for ins in users[each]} - seen
            seen |= reached
            for ins in reached:
                types = (ins.routine.registers[each] for each in members(ins.defines))
                if ins.is_pure and PRED not in types:
                    pending.append(ins)
                else:
                    sources[ins].add(load.site)
    for ins, sites in sources.items():
        if callable(last := ins.actions[-1]):
            ins.actions[-1] = _using(last, sites)
    for load in loads:
        if callable(last := load.actions[-1]):
            load.actions[-1] = _issuing(last, load.site)


def _issuing(run: Run, site: Site) -> Run:
    def watched(g: Group) -> None:
        run(g)
        g.batch.unit(LoadsInFlight).issue(site, g.lanes.warps)

    return watched


def _using(run: Run, sites: set[Site]) -> Run:
    def watched(g: Group) -> None:
        if (unit := g.batch.existing(LoadsInFlight)) and unit.ticks:
            unit.use(sites, g.lanes.warps)
        run(g)

    return watched
