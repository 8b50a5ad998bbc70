"""Values that a GPU would leave arbitrary: unwritten memory, a quotient by zero, a missing lane.

Correct code makes such values and drops them. Triton divides in lanes that it then masks, CUB loads
one element too many, and a GEMM multiplies padding that it then clips. So each undefined bit is
marked, the mark follows it through registers, shared and local memory, and the report comes when it
reaches global memory, an atomic, an address, or a branch that does more than choose values.

There is a mark for each byte: the number of its origin, above 8 bits that say which of the byte's
bits are undefined. 0 is no mark. A table of marks has a row of bytes for each lane or access, and
None stands for a table with no marks.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.flow import Jump, Operation, Step, members
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

ALL_BITS = 0xFF
#: Gives the report on one of the values that an instruction made.
Origin = Callable[[int], KernelError]


def whole(marks: Array) -> Array:
    """One mark for the bytes along the last axis: a number is all undefined if any bit is."""
    found: Array = reduce(np.maximum, np.moveaxis(marks, -1, 0))
    return np.asarray(found | (found != 0) * ALL_BITS)


def by_element(marks: Array, nbytes: int) -> Array:
    """From a row of marks for bytes to a row for elements of `nbytes`."""
    return whole(marks.reshape(len(marks), -1, nbytes))


def _union(first: Array, second: Array) -> Array:
    return np.asarray(np.maximum(first, second) | (first | second) & ALL_BITS)


def place(table: Array | None, rows: int, at: Array | slice, marks: Array | None) -> Array | None:
    """Puts marks in some rows of a table, which is made when it is first needed."""
    if marks is not None:
        table = np.zeros((rows, marks.shape[1]), int) if table is None else table
        table[at] = marks
    return table


def _follow_selection(g: Group, branch: Step) -> None:
    """A branch whose arms only compute registers is a select, as in libdevice's `erf`.

    From now on it writes its condition's mark to a hidden register, and a step where its arms meet
    passes that on to all that either arm may have written.
    """
    routine = g.frame.routine
    if (found := routine.selection(g.pc)) is None:
        return
    (join, chosen), hidden = found, len(routine.registers)
    routine.registers.append(PRED)
    branch.defines = 1 << hidden

    def keep(g: Group) -> dict[int, Array]:
        return {each: g.batch.undefined.get(g, each) for each in members(chosen)}

    def nothing(g: Group) -> None:
        pass

    step = Step(branch.site, nothing, chosen | 1 << hidden, chosen, counted=False, is_pure=True)
    step.carried, step.rule = chosen, keep
    routine.blocks[join].operations.insert(0, Operation(nothing, step.site, None, (hidden,), step))


class UndefinedValues:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: Each origin has a run of numbers, which starts at its entry here.
        self._starts = [1]
        self._origins: list[Origin] = []

    def create(self, count: int, origin: Origin) -> Array:
        """New marks for `count` values. `origin` is given a position among them."""
        start = self._starts[-1]
        self._starts.append(start + count)
        self._origins.append(origin)
        return np.arange(start, start + count) << 8 | ALL_BITS

    def report(self, marks: Array) -> None:
        """Reports the first undefined value, if any, as used by the running instruction."""
        if marks.any():
            number = int(marks[marks != 0][0]) >> 8
            index = bisect_right(self._starts, number) - 1
            error = self._origins[index](number - self._starts[index])
            if self.batch.site.place != error.place:
                error.related.append(("the value is used here", self.batch.site.place))
            self.batch.fault(error)

    def mark(self, g: Group, register: int | None, lanes: Array, origin: Origin) -> None:
        """Marks what the running instruction writes, in a mask of lanes. `origin` gets the lane."""
        if register is not None and lanes.any():
            lanes = g.spread(lanes)
            ids, marks = g.ids[lanes], self.get(g, register)
            marks[lanes] = self.create(len(ids), lambda at: origin(ids[at]))[:, None]
            self._set(g, register, marks)

    def table(self, g: Group, registers: Sequence[int | None], nbytes: int) -> Array:
        """The marks of the low `nbytes` of each register, side by side. None is a constant."""
        table = np.zeros((g.size, len(registers), nbytes), int)
        for index, register in enumerate(registers):
            if register is not None and register in g.frame.marks:
                table[:, index] = self.get(g, register)[:, :nbytes]
        return table.reshape(g.size, -1)

    def read(self, g: Group, registers: Sequence[int | None], nbytes: int) -> Array | None:
        """As `table`, but None if no byte is marked."""
        if not g.frame.marked or g.frame.marks.keys().isdisjoint(registers):
            return None
        return table if (table := self.table(g, registers, nbytes)).any() else None

    def write(
        self, g: Group, registers: Sequence[int | None], marks: Array | None, signed: bool = False
    ) -> None:
        """The inverse of `read`. A wider register is extended, with the sign if `signed`."""
        if marks is None:
            return self.forget(g, registers)
        for register, low in zip(registers, np.hsplit(marks, len(registers)), strict=True):
            if register is not None:
                sign = whole(low[:, -1:] * (low[:, -1:] >> 7 & signed))
                spare = g.frame.routine.registers[register].nbytes - low.shape[1]
                self._set(g, register, np.hstack((low, sign[:, None].repeat(spare, axis=1))))

    def forget(self, g: Group, registers: Sequence[int | None]) -> None:
        for register in g.frame.marks.keys() & registers if g.frame.marked else ():
            self._set(g, register, np.zeros(1, int))

    def follow(self, g: Group, step: Step) -> None:
        """Call it before a step that uses or defines a marked register."""
        active = step.guard(g) if step.guard else np.ones(1, bool)
        found = np.zeros(g.size, int)
        for register in members(step.uses & g.frame.marked & ~step.carried):
            matters = active | (register == step.guard_register)
            for bypass in step.bypasses:
                if bypass.register == register:
                    doubted = whole(self.get(g, bypass.decider)) != 0
                    matters = matters & (~bypass.applies(g) | doubted)
            marks = self.get(g, register)[:, : step.widths.get(register)]
            found = np.maximum(found, whole(marks) * matters)
        if isinstance(step.action, Jump) and not step.defines and found.any():
            _follow_selection(g, step)
        if not (step.is_pure or (isinstance(step.action, Jump) and step.defines)):
            self.report(found)
            found[:] = 0
        if step.carried and not (step.rule or step.is_pure):
            return
        results = step.rule(g) if step.rule and step.carried & g.frame.marked else {}
        for register in members(step.defines):
            marks = results.get(register, np.zeros((1, 1), int))
            if step.guard:
                marks = np.where(active[:, None], marks, self.get(g, register))
            self._set(g, register, _union(marks, found[:, None]) if found.any() else marks)

    def get(self, g: Group, register: int) -> Array:
        if register in g.frame.marks:
            return g.frame.marks[register].take(g.ids, axis=0)
        return np.zeros((g.size, g.frame.routine.registers[register].nbytes), int)

    def _set(self, g: Group, register: int, marks: Array) -> None:
        frame, any_marked = g.frame, marks.any()
        if register not in frame.marks:
            if not any_marked:
                return
            shape = self.batch.size, frame.routine.registers[register].nbytes
            frame.marks[register] = np.zeros(shape, int)
            frame.marked |= 1 << register
        table, everyone = frame.marks[register], g.size == self.batch.size
        if any_marked or not everyone:
            table[slice(None) if everyone else g.ids] = marks
        if not any_marked and (everyone or not table.any()):
            del frame.marks[register]
            frame.marked ^= 1 << register
