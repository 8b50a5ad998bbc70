"""Loads of shared memory that a compiler has moved out of a branch.

LLVM turns `if c: v = s[0]` into a load by every thread, and a `selp`. So such a load races only in
the lanes whose `selp` takes its value, and the report waits until then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.flow import Reader, Run, members
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, Array
from nvdsl.sim.ptx.sites import Site

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch
    from nvdsl.sim.engine.decoder import Instruction


class _Pending(NamedTuple):
    lanes: Array
    ticks: Array
    #: Gives the report for a position in `lanes`.
    explain: Callable[[int], KernelError]


class _Load:
    def __init__(self, size: int) -> None:
        #: When each lane last ran the load, and last took its value.
        self.loaded, self.taken = np.zeros((2, size), int)
        self.pending: list[_Pending] = []


class Speculation:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.loads: dict[Site, _Load] = {}

    def load(self, site: Site, ids: Array) -> None:
        load = self.loads.get(site) or self.loads.setdefault(site, _Load(self.batch.size))
        load.loaded[ids] = self.batch.launch.timeline.now + 1
        load.pending = [
            each for each in load.pending if (each.ticks >= load.loaded[each.lanes]).any()
        ]

    def take(self, site: Site, ids: Array) -> None:
        if load := self.loads.get(site):
            load.taken[ids] = self.batch.launch.timeline.now
            for lanes, ticks, explain in load.pending:
                if (hit := (ticks >= load.loaded[lanes]) & np.isin(lanes, ids)).any():
                    self.batch.fault(explain(int(hit.argmax())))

    def postpone(self, reads: Array, explain: Callable[[int], KernelError]) -> Array:
        """Defers the reports on reads that no `selp` has taken yet. Says which those are."""
        batch, timeline = self.batch, self.batch.launch.timeline
        ticks, blocks, warps, lanes = timeline.unpack(reads)
        lanes += (blocks - batch.first_block) * batch.stride + warps * 32
        postponed = np.zeros(len(reads), bool)
        for tick in np.unique(ticks).tolist():
            if load := self.loads.get(timeline.sites[tick]):
                at = np.flatnonzero(ticks == tick)
                postponed[at := at[load.taken[lanes[at]] < tick]] = True

                def report(position: int, at: Array = at) -> KernelError:
                    return explain(at[position])

                load.pending.append(_Pending(lanes[at], ticks[at], report))
        return postponed


def _selects(load: Instruction, users: dict[int, list[Instruction]]) -> dict[Instruction, bool]:
    """Each `selp` that a load's value reaches, and whether as its first operand.

    It is empty if the value can also reach an instruction with side effects.
    """
    found: dict[Instruction, bool] = {}
    registers = [index for index in load.registers(0) if index is not None]
    for register in registers:
        for ins in users.get(register, ()):
            if ins.opcode == "selp" and not ins.site.statement.guard:
                first, second, condition = (ins.register_index(i) == register for i in (1, 2, 3))
                if first != second and not condition and found.setdefault(ins, first) == first:
                    continue
            if not ins.is_pure:
                return {}
            registers += [each for each in members(ins.defines) if each not in registers]
    return found


def watch_speculative_loads(decoded: list[Instruction]) -> None:
    users: dict[int, list[Instruction]] = {}
    if not any(ins.opcode == "selp" for ins in decoded):
        return
    for ins in decoded:
        guard = ins.site.statement.guard
        for register in (*members(ins.uses), ins.register_index(guard) if guard else None):
            users.setdefault(-1 if register is None else register, []).append(ins)
    for load in decoded:
        words = load.site.statement.words
        if words[:2] != ("ld", "shared") or not (selects := _selects(load, users)):
            continue
        _before(load, _noting(load.site))
        for select, is_first in selects.items():
            _before(select, _taking(load.site, select.read(3, PRED), is_first))


def _before(ins: Instruction, first: Run) -> None:
    run = ins.actions[-1]
    assert callable(run)

    def both(g: Group) -> None:
        if g.batch.launch.checks_races:
            first(g)
        run(g)

    ins.actions[-1] = both


def _noting(site: Site) -> Run:
    return lambda g: g.batch.unit(Speculation).load(site, g.ids)


def _taking(site: Site, condition: Reader, is_first: bool) -> Run:
    return lambda g: g.batch.unit(Speculation).take(site, g.ids[g.spread(condition(g)) == is_first])
