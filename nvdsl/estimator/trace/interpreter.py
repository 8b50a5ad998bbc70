"""Runs the slice of one basic block, for one group of threads."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

from nvdsl.errors import Place
from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.flow import BasicBlock, Step, waits
from nvdsl.estimator.sass.operands import WORD, Value, is_predicate, narrow, size, some
from nvdsl.estimator.sass.slicing import Slice, Task
from nvdsl.estimator.trace import bits
from nvdsl.estimator.trace.data import Data
from nvdsl.estimator.trace.gates import Gates
from nvdsl.estimator.trace.groups import Group, fingerprint, known_bits
from nvdsl.estimator.trace.history import Computed, History
from nvdsl.estimator.trace.inputs import Unknown
from nvdsl.estimator.trace.meter import TASK_WORK

#: Each guess, with the line where it was made.
Assumptions = dict[tuple[str, Place | None], None]


class Recorder(Protocol):
    #: Unset while a loop's later iteration is only tried.
    is_recording: bool
    #: For each block, how much it has done.
    progress: Array

    def observe(self, g: Group, step: Step) -> None:
        """Before the instruction runs, if any lane is active."""

    def leave(self, g: Group, block: BasicBlock) -> Hashable:
        """After a basic block. Two visits that would take the same time give the same value."""

    def mark(self) -> Any:
        """How much has been recorded."""

    def repeat(self, before: Any, start: Any, times: int) -> None:
        """What came since `start` repeated what came since `before`, and comes `times` more."""


class Interpreter:
    def __init__(
        self,
        code: Slice,
        data: Data,
        gates: Gates | None,
        recorder: Recorder,
        assumptions: Assumptions,
    ) -> None:
        self.code, self.data, self.recorder = code, data, recorder
        self._gates, self._assumptions = gates, assumptions
        self.meter, self.history = data.meter, History()
        readers = (x for x, tasks in code.tasks.items() if any(map(_loads_shared, tasks)))
        reading = {loop for block in readers for loop in block.loops}
        #: The blocks of loops that need nothing from shared memory.
        self._main_loops = {x for x in code.tasks if x.loops and x.loops[-1] not in reading}

    def assume(self, guess: str, step: Step) -> None:
        self._assumptions[guess, step.instruction.place] = None

    def execute(self, g: Group, block: BasicBlock, skips_barrier: bool) -> bool:
        """Says whether the threads must then wait at a gate."""
        tasks, repeats = self.code.tasks[block], bool(block.loops or g.stack)
        self.meter.add_visit(g, block, len(tasks))
        is_gated = False
        for task in tasks:
            step, g.active, guard, doubt = task.step, g.mask, True, False
            if step.guard:
                doubt = g.hidden(step.guard.registers)
                guard = step.guard.read(g) | doubt
                if not some(g.mask & guard):
                    continue
                if some(g.mask & (guard ^ True)):
                    g.active = g.mask & guard
                else:
                    guard = True
            if task.is_observed:
                self._observe(g, step, doubt)
                is_skipped = skips_barrier and waits(step)
                if self._gates and not is_skipped:
                    is_followed = self._gates.update(g, step, block in self._main_loops)
                    self.data.changes += is_followed
                    is_gated = is_followed and waits(step)
            if task.moves_data:
                self._access(g, task, guard, doubt)
            elif task.results:
                self._compute(g, task, guard, doubt, repeats)
        g.active = g.mask
        self.history.path.append((block.order, g.key, self.recorder.leave(g, block)))
        return is_gated

    def _observe(self, g: Group, step: Step, doubt: Value) -> None:
        assert step.effect
        if doubt is not False:
            self.assume("an access that depends on unknown data is made", step)
        kind, address = step.effect.kind, step.effect.operands.get("address")
        if kind == "shared" and address and g.hidden(address.registers) is not False:
            self.assume("shared addresses from unknown data have no bank conflicts", step)
        if self._gates and kind == "mbarrier" and address:
            # So that a pipeline's period is its whole ring, and not a few stages in a line.
            self.history.path.append(fingerprint(address.read(g)))
        self.meter.steps += TASK_WORK * (50 if kind == "global" else 20 if kind == "tma" else 5)
        if kind == "global":
            self.meter.lanes += len(g.blocks) * len(g.warps) * 32
        self.recorder.observe(g, step)

    def _access(self, g: Group, task: Task, guard: Value, doubt: Value) -> None:
        words, hidden = self.data.access(g, task, doubt)
        names = [name for name in task.step.meaning.results if not is_predicate(name)]
        loaded = dict(zip(names, words, strict=False))
        for name, source in task.results:
            if source:
                g.write(name, source.read(g), doubt, guard)
            elif is_predicate(name):
                # A generic atomic's predicate says that it was done.
                g.write(name, True, doubt, guard)
            else:
                g.write(name, loaded.get(name, 0), hidden | doubt, guard)

    def _compute(self, g: Group, task: Task, guard: Value, doubt: Value, repeats: bool) -> None:
        meaning, values = task.step.meaning, list[Value]([None] * len(task.results))
        if meaning.hidden:
            hidden = meaning.hidden(g)
            hidden = hidden if some(hidden & g.active) else False
        else:
            hidden = not g.unknown.keys().isdisjoint(task.sources) and g.hidden(task.sources)
        is_known = hidden is False and doubt is False
        if not is_known and (partial := bits.compute(g, task, doubt)):
            for (name, _), (value, unknown) in zip(task.results, partial, strict=True):
                lanes = _written_lanes(g, task, name, guard)
                g.write(name, value, hidden := narrow(unknown != 0), lanes)
                if hidden is not False and not is_predicate(name) and some(unknown != WORD):
                    g.write(known_bits(name), narrow(WORD - unknown), False, lanes)
            if repeats:
                # Nothing is known of how such a value moves, so it must stand still.
                self.history.path.append(tuple(fingerprint(x & WORD - y) for x, y in partial))
            return
        if hidden is not True:
            try:
                values = [source and source.read(g) for _, source in task.results]
            except Unknown:
                hidden = True
            self.meter.lanes += (count := sum(map(size, values)))
            self.meter.steps += TASK_WORK * (1 + 2 * (count > len(values)))
            if repeats and values[0] is not None:
                operands = {name: g.values[name] for name in task.sources}
                counted = g.active if hidden is False else g.active & (hidden ^ True)
                self.history.add(Computed(task, g, counted, operands, values), count)
        for (name, _), value in zip(task.results, values, strict=True):
            lanes = guard is True or _written_lanes(g, task, name, guard)
            g.write(name, value is not None and value, value is None or hidden | doubt, lanes)


def _written_lanes(g: Group, task: Task, name: str, guard: Value) -> Value:
    if guard is True or name in task.replaces:
        return True
    # A uniform register has one value for a warp, whichever lanes write it.
    return narrow(g.active.any(axis=2, keepdims=True)) if name[0] == "U" else guard


def _loads_shared(task: Task) -> bool:
    return task.step.instruction.opcode in ("LDS", "ATOMS", "LD", "ATOM") and bool(task.results)
