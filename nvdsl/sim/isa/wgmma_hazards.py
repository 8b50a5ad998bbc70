"""Checks that a wgmma's registers are fenced before it, and left alone until it is waited for.

The rules are in the PTX manual, under "wgmma.fence". Compilers copy an accumulator in flight from
one register to another, and ptxas removes the copy, so a copy only hands on the state. They also
move arithmetic past a fence, and ptxas moves it back, so any fence since the last commit will do.
"""

from __future__ import annotations

import numpy as np

from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction
from nvdsl.sim.engine.flow import Run, members
from nvdsl.sim.engine.lanes import Frame, Group, Lanes
from nvdsl.sim.isa.async_copy import CommitGroups
from nvdsl.sim.isa.breakpoints import NOTE
from nvdsl.sim.ptx.scalars import Array

#: For each register and warp: the ticks of the last wgmmas to write it and to read it, and
#: whether a wgmma was the last to write it.
_WRITTEN, _READ, _CLEAN = range(3)


class InFlight:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.groups = CommitGroups(batch)
        warps = batch.size >> 5
        self.issued, self.retired = np.zeros((2, warps), int)
        self.fenced = np.zeros(warps, bool)
        self.tables: dict[Frame, Array] = {}
        self.busy = False
        #: The last wgmma's lanes and registers, until it is committed.
        self.chain: tuple[Lanes, list[int], list[int]] | None = None

    def table(self, g: Group) -> Array:
        if g.frame not in self.tables:
            shape = (len(g.frame.routine.registers), 3, len(self.issued))
            self.tables[g.frame] = np.zeros(shape, np.int32)
        return self.tables[g.frame]

    def fence(self, g: Group) -> None:
        self.fenced[g.lanes.warps] = True

    def commit(self, g: Group) -> None:
        self.groups.commit(g.lanes.warps * 32)
        self.fenced[g.lanes.warps] = False
        self.chain = None

    def wait(self, g: Group, pending: int) -> None:
        warps = g.lanes.warps
        ticks = self.groups.finished(warps * 32, pending)
        self.retired[warps] = np.maximum(self.retired[warps], ticks)
        self.batch.clocks.wait_for_warps("wgmma", warps, ticks)
        self.busy = bool((self.issued > self.retired).any())

    def issue(self, g: Group, accumulators: list[int], operands: list[int]) -> None:
        if self.chain == (chain := (g.lanes, accumulators, operands)):
            return
        self.chain = chain
        batch, warps, table = self.batch, g.lanes.warps, self.table(g)
        rows, sources = np.array(accumulators)[:, None], np.array(operands, int)[:, None]
        if not self.fenced[warps].all():
            clean = table[np.concatenate((rows, sources)), _CLEAN, warps].all(axis=0)
            if (unfenced := ~self.fenced[warps] & ~clean).any():
                cause = "race: wgmma uses registers written since the last `wgmma.fence`"
                remedy = "Put a `wgmma.fence` before the first wgmma of each group."
                batch.fault(batch.error("race", cause, remedy, warps[unfenced.argmax()] * 32))
        if operands:
            self.check(g, table[sources, _WRITTEN, warps], "reads an accumulator that", "writing")
        self.issued[warps] = now = batch.launch.timeline.now
        table[rows, _WRITTEN, warps] = table[sources, _READ, warps] = now
        table[rows, _CLEAN, warps] = table[sources, _CLEAN, warps] = 1
        self.busy = True

    def check(self, g: Group, ticks: Array, does: str, doing: str) -> None:
        batch, warps = self.batch, g.lanes.warps
        if (early := ticks > self.retired[warps]).any():
            row, column = np.argwhere(early)[0]
            cause = f"race: `{batch.site.opcode}` {does} a wgmma is still {doing}"
            remedy = "Commit the wgmma's group, and wait for it (`wgmma.wait_group`) first."
            error = batch.error("race", cause, remedy, g.ids[g.lanes.starts[column]])
            site = batch.launch.timeline.sites[ticks[row, column]]
            error.related.append(("the wgmma", site.place))
            batch.fault(error)


def watch_wgmma_registers(decoded: list[Instruction]) -> None:
    """Adds the checks to each instruction that touches a register that some wgmma uses."""
    watched = 0
    for ins in decoded:
        for registers in ins.wgmma_registers:
            watched |= sum(1 << index for index in set(registers))
    copies, before = [ins for ins in decoded if ins.is_copy and watched], 0
    while watched != before:
        before = watched
        for ins in copies:
            watched |= ins.defines if ins.uses & watched else 0
    for ins in decoded:
        last, is_exempt = ins.actions[-1], ins.wgmma_registers or ins.opcode == NOTE
        if (ins.uses | ins.defines) & watched and not is_exempt and callable(last):
            ins.actions[-1] = _watch(last, ins.uses & watched, ins.defines & watched, ins.is_copy)


def _watch(run: Run, uses: int, defines: int, is_copy: bool) -> Run:
    read, written = list(members(uses)), list(members(defines))

    def checked(g: Group) -> None:
        if (unit := g.batch.existing(InFlight)) and g.batch.launch.checks_races:
            table = unit.table(g)
            warps = slice(None) if g.size == g.batch.size else g.lanes.warps
            if is_copy and read:
                table[written[0]][:, warps] = table[read[0]][:, warps]
                return run(g)
            if unit.busy and read:
                unit.check(
                    g, table[read, _WRITTEN][:, warps], "reads an accumulator that", "writing"
                )
            if unit.busy and written:
                unit.check(
                    g, table[written, _WRITTEN][:, warps], "changes an accumulator that", "writing"
                )
                unit.check(g, table[written, _READ][:, warps], "changes an operand that", "reading")
            for register in written:
                table[register][:, warps] = 0
        run(g)

    return checked
