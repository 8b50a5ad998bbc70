"""Values that a GPU would leave arbitrary: unwritten memory, a quotient by zero, a missing lane.

Correct code makes such values and drops them. Triton divides in lanes that it then masks, and CUB
and CUTLASS load one element too many. So the value is marked, the mark follows it through
arithmetic and shuffles, and the report comes when it reaches a store, an address or a branch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.flow import Step, members
from nvdsl.sim.lanes import Group
from nvdsl.sim.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.batch import Batch

#: Gives the report on where a lane's value came from.
Origin = Callable[[int], KernelError]


class UndefinedValues:
    """A mark names an origin, counting from 1, and the lane that it was in. 0 is no mark."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.origins: list[Origin] = []

    def mark(self, g: Group, register: int | None, lanes: Array, origin: Origin) -> None:
        """Marks what the running instruction writes to a register, in a mask of its lanes."""
        if register is not None and lanes.any():
            self.origins.append(origin)
            marks = len(self.origins) * self.batch.size + g.ids
            self._set(g, register, np.where(lanes, marks, self._get(g, register)))

    def follow(self, g: Group, step: Step) -> None:
        """Call it before a step that uses or defines a marked register."""
        active = step.guard(g) if step.guard else np.ones(1, bool)
        found, uses, routed = np.zeros(g.size, int), step.uses & g.frame.marked, None
        if (route := step.route) and route.source in g.frame.marks:
            routed = g.frame.marks[route.source].take(route.lanes(g))
            uses &= ~(1 << route.source)
        for register in members(uses):
            matters = active | (register == step.guard_register)
            for bypass in step.bypasses:
                if bypass.register == register:
                    matters = matters & (~bypass.applies(g) | (self._get(g, bypass.decider) != 0))
            found = np.maximum(found, self._get(g, register) * matters)
        if not step.is_pure and found.any():
            origin, lane = divmod(int(found[found != 0][0]), self.batch.size)
            error = self.origins[origin - 1](lane)
            if step.site.place != error.place:
                error.related.append(("the value is used here", step.site.place))
            self.batch.fault(error)
            found[:] = 0
        for register in members(step.defines):
            self._set(g, register, np.maximum(found, self._get(g, register) * ~active))
        if route and routed is not None:
            self._set(g, route.target, routed)

    def forget(self, g: Group, registers: tuple[int, ...]) -> None:
        for register in registers:
            self._set(g, register, np.zeros(1, int))

    def _get(self, g: Group, register: int) -> Array:
        marks = g.frame.marks.get(register)
        return np.zeros(1, int) if marks is None else marks.take(g.ids)

    def _set(self, g: Group, register: int, values: Array) -> None:
        frame = g.frame
        if register not in frame.marks:
            if not values.any():
                return
            frame.marks[register] = np.zeros(self.batch.size, int)
            frame.marked |= 1 << register
        frame.marks[register][g.ids] = values
        if not frame.marks[register].any():
            del frame.marks[register]
            frame.marked ^= 1 << register
