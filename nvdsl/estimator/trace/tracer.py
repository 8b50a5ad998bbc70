"""Runs a slice for many blocks in lockstep, earliest in the program first."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from nvdsl.estimator.sass.flow import BasicBlock
from nvdsl.estimator.sass.operands import Value, some
from nvdsl.estimator.sass.slicing import Slice
from nvdsl.estimator.trace.branches import Branches
from nvdsl.estimator.trace.data import Data
from nvdsl.estimator.trace.gates import Gates
from nvdsl.estimator.trace.groups import Group
from nvdsl.estimator.trace.inputs import Inputs
from nvdsl.estimator.trace.interpreter import Assumptions, Interpreter, Recorder
from nvdsl.estimator.trace.loops import SteadyLoops
from nvdsl.estimator.trace.memories import Tickets

#: Groups, by their place in the order in which they run.
Queue = dict[tuple[int, ...], tuple[Group, BasicBlock]]


class Tracer:
    def __init__(
        self,
        code: Slice,
        inputs: Inputs,
        recorder: Recorder,
        tickets: Tickets,
        assumptions: Assumptions,
    ) -> None:
        self._code, self._inputs = code, inputs
        self._gates = Gates(inputs) if code.communicates else None
        data = Data(code, inputs, self._gates, tickets, recorder.progress)
        self._interpreter = Interpreter(code, data, self._gates, recorder, assumptions)
        self._branches = Branches(self._interpreter)

    @property
    def work(self) -> int:
        """What the trace has cost, in lanes of array operations."""
        return self._interpreter.meter.total

    def run(self, budget: int | None = None) -> None:
        """Raises `OverBudget` if its arrays take more work than `budget`."""
        self._interpreter.meter.budget, inputs = budget, self._inputs
        g = Group(inputs, np.arange(len(inputs.numbers)), np.arange(inputs.warps), inputs.mask)
        entry = self._code.program.blocks[0]
        g.unknown = {name: True for name in self._code.live[entry] if not name.startswith("SR_")}
        with np.errstate(all="ignore"):
            self._follow(g, entry)

    def _follow(self, g: Group, start: BasicBlock, iterations: int = 0) -> Group | None:
        """Runs to the end. Or runs `iterations` of the loop at `start`, if all of `g` does them."""
        ready: Queue = {self._place(g, start): (g, start)}
        # At a barrier; and until other lanes of their warps, which are at one, have caught up.
        parked: Queue = {}
        ahead: Queue = {}
        loops, first, left = SteadyLoops(self._interpreter, self._follow), g, iterations
        while ready or parked or ahead:
            if parked or ahead:
                self._wake(ready, parked, ahead)
            g, block = ready.pop(min(ready))
            if parked and some(lanes := _ahead_of(g, block, parked.values())):
                self._move(g, block, lanes, ahead, ready)
                continue
            is_tried = iterations and g.stack == first.stack
            if is_tried and block is start:
                if g.key != first.key or not left:
                    return g if g.key == first.key else None
                left -= 1
            elif is_tried and start.loops[-1] not in block.loops:
                return None
            elif block.loops and block.loops[-1].head is block:
                loops.arrive(g, block)
            self._branches.join(g, block)
            # A barrier of the whole block holds nobody back if all its threads are here.
            is_idle = not (ready or parked or ahead) and Gates.is_for_all(block.last)
            is_gated = self._interpreter.execute(g, block, is_idle)
            for part, way in self._branches.split(g, block):
                if way.steps:
                    self._add(part, way, parked if is_gated else ready)
        return None

    def _place(self, g: Group, block: BasicBlock) -> tuple[int, ...]:
        # Where warps wait for each other, inner loops go first so that blocks stay together.
        places = (*g.stack, block)
        if self._gates:
            return tuple(part for each in places for part in (-len(each.loops), each.order))
        return tuple(each.order for each in places)

    def _add(self, g: Group, block: BasicBlock, queue: Queue) -> None:
        place = self._place(g, block)
        if place in queue:
            g = queue[place][0].merged(g, self._code.live[block])
            self._interpreter.meter.add_copy(g)
        queue[place] = g, block

    def _move(self, g: Group, block: BasicBlock, lanes: Value, to: Queue, others: Queue) -> None:
        """Queues some of a group's lanes, and the others."""
        if not some(rest := g.mask & (lanes ^ True)):
            return self._add(g, block, to)
        live = self._code.live[block]
        self._add(g.part(rest, live), block, others)
        self._add(g.part(g.mask & lanes, live), block, to)

    def _wake(self, ready: Queue, parked: Queue, ahead: Queue) -> None:
        assert self._gates
        for place, (g, _) in list(parked.items()):
            lanes = self._gates.open_lanes(g)
            if lanes is not False and some(g.mask & lanes):
                self._move(*parked.pop(place), lanes, ready, parked)
        for place, (g, block) in list(ahead.items()):
            behind = [*parked.values(), *(x for x in ready.values() if x[1] is not block)]
            if some(g.mask & (lanes := _ahead_of(g, block, behind) ^ True)):
                self._move(*ahead.pop(place), lanes, ready, ahead)
        if not ready:
            # It waits for threads that have exited, or the replay will report it.
            self._add(*parked.pop(min(parked)), ready)


def _ahead_of(g: Group, block: BasicBlock, others: Iterable[tuple[Group, BasicBlock]]) -> Value:
    """The lanes whose warps have others earlier in the program. A warp has only one path."""
    lanes: Value = False
    if np.shape(g.mask)[2:] == (32,):
        warps = set(g.warps.tolist())
        for other, place in others:
            is_earlier = place.order <= block.order and other.stack == g.stack
            if is_earlier and not warps.isdisjoint(other.warps.tolist()):
                present = np.zeros((len(g.inputs.numbers), g.inputs.warps), bool)
                present[np.ix_(other.blocks, other.warps)] = other.warps_of(other.mask)
                lanes = lanes | present[np.ix_(g.blocks, g.warps)][:, :, None] & g.mask
    return lanes
