"""The data that a trace reads where a path or an address depends on it. No array is changed."""

from __future__ import annotations

import numpy as np

from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.effects import GENERIC, RANK_SHIFT, Effect, is_atomic, signalled
from nvdsl.estimator.sass.flow import BasicBlock, Loop, Step
from nvdsl.estimator.sass.operands import (
    LANES,
    WORD,
    Value,
    extend,
    first_lane,
    narrow,
    selected,
    some,
)
from nvdsl.estimator.sass.slicing import Slice, Task
from nvdsl.estimator.trace import accesses
from nvdsl.estimator.trace.gates import Gates
from nvdsl.estimator.trace.groups import Group, fingerprint
from nvdsl.estimator.trace.inputs import Inputs
from nvdsl.estimator.trace.memories import (
    GlobalMemory,
    Loaded,
    SharedMemory,
    Tickets,
    forget_local,
    load_local,
    store_local,
)
from nvdsl.estimator.trace.meter import TASK_WORK, Meter

_NOTHING: Loaded = [], True


class Data:
    def __init__(
        self, code: Slice, inputs: Inputs, gates: Gates | None, tickets: Tickets, progress: Array
    ) -> None:
        self._code, self._gates, self.meter = code, gates, Meter()
        self._global = GlobalMemory(inputs, tickets, progress)
        self._shared = SharedMemory(inputs) if code.communicates else None
        #: Counts the accesses that gave new data or changed some. No loop is skipped over them.
        self.changes = 0
        #: The address that each load last read known data from.
        self._last_read: dict[Step, object] = {}
        #: The bytes of each copy, or 0 if its tensor map is not known.
        self._copied: dict[Step, int] = {}
        #: The loads that give nothing: those that wait for a flag, and those that cost too much.
        self._flags: set[Step] = set()
        self._rationed: set[Step] | None = None

    def access(self, g: Group, task: Task, doubt: Value) -> Loaded:
        """Does a load, a store or an atomic. `doubt` has the lanes that may not."""
        step, effect = task.step, task.step.effect
        assert effect
        if step.instruction.opcode == "UGETNEXTWORKID":
            self._cancel_cluster(g, step)
            return _NOTHING
        if effect.kind in ("tma", "mbarrier"):
            self._overwrite(g, step)
            return _NOTHING
        if step in self._flags or step in (self._rationed or ()):
            return _NOTHING
        source, i = effect.operands["address"], step.instruction
        if g.hidden(source.registers) is not False:
            self._forget(g, step)
            return _NOTHING
        address, space = source.read(g), str(effect.kind)
        if i.opcode in GENERIC:
            inside = {x: some(g.inputs.is_in(x, address) & g.active) for x in _SPACES}
            space, *others = (x for x in _SPACES if inside[x])
            if others:
                self._forget(g, step)
                return _NOTHING
        self.meter.steps += 20 * TASK_WORK
        self.meter.lanes += np.broadcast(address, g.active).size * (2 + effect.nbytes // 2)
        words, hidden = _SPACES[space](self, g, task, address, doubt)
        if effect.destination and self._shared:
            # An address's low bits count the bytes that are filled with zeros.
            self._copy(g, effect, words, narrow(hidden | doubt | (address % effect.nbytes != 0)))
        if hidden is True:
            return _NOTHING
        place = hash((g.key, fingerprint(address), fingerprint(g.active)))
        self.changes += effect.writes or self._last_read.get(step) != place
        self._last_read[step] = place
        if effect.nbytes < 4:
            words = [extend(words[0], 8 * effect.nbytes, i.has("S8", "S16"))]
        return words, hidden

    def _in_global(self, g: Group, task: Task, address: Value, doubt: Value) -> Loaded:
        step, effect = task.step, task.step.effect
        assert effect
        reads = effect.operands.get("reads")
        lanes = g.active & reads.read(g) if reads else g.active
        amounts = _amounts(g, step, doubt) if task.results else None
        if amounts is not None:
            draws = int(np.count_nonzero(g.spread(lanes)))
            self.meter.lanes += TASK_WORK * draws
            if draws <= len(g.blocks) * len(g.warps) and step in self._last_read:
                self.meter.note_scheduler(g.inputs, step, draws)
            if (old := self._global.draw(g, step, address, amounts)) is not None:
                bound = effect.data[0].read(g) if step.instruction.has("INC") else WORD
                return [narrow(old % (bound + 1))], False
        if effect.writes:
            self._global.overwrite(step, address, lanes)
            return _NOTHING
        if some(g.inputs.is_in("param", address) & lanes):
            count, nbytes = -(-effect.nbytes // 4), min(effect.nbytes, 4)
            return [g.inputs.parameter(address + 4 * at, nbytes) for at in range(count)], False
        is_strong = step.instruction.has("STRONG")
        words = self._global.load(address, lanes, effect.nbytes, is_strong)
        return _NOTHING if words is None else (words, False)

    def _in_shared(self, g: Group, task: Task, address: Value, doubt: Value) -> Loaded:
        step, effect, shared = task.step, task.step.effect, self._shared
        assert effect
        if not (shared and self._gates and self._gates.keeps_order):
            return _NOTHING
        blocks = g.blocks.reshape(-1, 1, 1)
        if effect.kind == "global":
            blocks = g.inputs.block_at(blocks, address & WORD)
        place = blocks, address % (1 << RANK_SHIFT)
        loaded = _NOTHING
        if not effect.writes:
            _, hidden = loaded = shared.load(*place, g.active, effect.nbytes)
        elif (amounts := _amounts(g, step, doubt)) is not None and not _wraps(step):
            _, hidden = loaded = shared.add(*place, g.spread(g.active), amounts)
        else:
            words, hidden = _stored(g, step, doubt)
            lanes = g.active & (effect.lanes > LANES) if effect.lanes < 32 else g.active
            self.changes += shared.store(*place, lanes, effect.nbytes, words, hidden)
        if hidden is not True:
            self._gates.note_access(g, effect.writes)
        return loaded

    def _in_local(self, g: Group, task: Task, address: Value, doubt: Value) -> Loaded:
        effect = task.step.effect
        assert effect
        self.meter.steps += 10 * TASK_WORK * len(np.unique(address))
        if not effect.writes:
            return load_local(g, address & WORD, effect.nbytes)
        store_local(g, address & WORD, effect.nbytes, *_stored(g, task.step, doubt))
        return _NOTHING

    def _copy(self, g: Group, effect: Effect, words: list[Value], hidden: Value) -> None:
        assert effect.destination and self._shared
        if g.hidden(effect.destination.registers) is not False:
            self.changes += self._shared.forget()
            return
        place = g.blocks.reshape(-1, 1, 1), effect.destination.read(g) % (1 << RANK_SHIFT)
        self.changes += self._shared.store(*place, g.active, effect.nbytes, words, hidden)

    def _cancel_cluster(self, g: Group, step: Step) -> None:
        """The response holds x, then y and z in one word, then whether it succeeded."""
        assert step.effect and step.effect.destination and self._shared and self._gates
        inputs, lanes = g.inputs, g.spread(g.active & (first_lane(g.active) == LANES))
        self.meter.note_scheduler(inputs, step, int(np.count_nonzero(lanes)))
        cluster = inputs.not_started.start + self._global.cancel(g, lanes)
        x, y, z = inputs.first_block(cluster)
        words = [x, y | z << 16, cluster < inputs.not_started.stop, 0]
        blocks, address = g.blocks.reshape(-1, 1, 1), step.effect.destination.read(g)
        for place, _ in signalled(step.instruction, address, 0, inputs.cluster):
            where = inputs.block_at(blocks, place), place % (1 << RANK_SHIFT)
            self._shared.store(*where, lanes, step.effect.nbytes, words, False)
        self._gates.note_access(g, False)
        self.changes += 1

    def _overwrite(self, g: Group, step: Step) -> None:
        """A bulk or remote copy, whose data is not followed."""
        assert step.effect
        effect = step.effect
        if effect.destination and not (self._shared and self._shared.holds_data):
            return
        if not effect.destination:
            box = accesses.box_of(g, effect)
            return self._global.overwrite_arrays(box.address if box else 0, g.active)
        if "nbytes" in effect.operands or step not in self._copied:
            box = accesses.box_of(g, effect) if effect.kind == "tma" else None
            self._copied[step] = int(np.max(box.nbytes)) if box else effect.nbytes
        nbytes = self._copied[step]
        if self._shared and nbytes and g.hidden(effect.destination.registers) is False:
            starts, _ = selected(effect.destination.read(g) % (1 << RANK_SHIFT), g.active)
            for start in set(starts.tolist()):
                self.changes += self._shared.forget(slice(start, start + nbytes))
        else:
            self._forget(g, step)

    def _forget(self, g: Group, step: Step) -> None:
        """For a write that may go anywhere."""
        assert step.effect
        effect = step.effect
        spaces = _SPACES if step.instruction.opcode in GENERIC else [effect.kind]
        if self._shared and (effect.destination or (effect.writes and "shared" in spaces)):
            self.changes += self._shared.forget()
        if effect.writes and "local" in spaces:
            forget_local(g)

    def forget_stores(self, loop: Loop) -> None:
        """After iterations were skipped, whose stores to global memory were not seen."""
        self._global.overwrite_all([task.step for task in self._accesses(loop)])

    def _accesses(self, loop: Loop) -> list[Task]:
        return [
            task for block in loop.blocks for task in self._code.tasks[block] if task.moves_data
        ]

    def polls(self, loop: Loop) -> bool:
        """Whether the loop reads what another thread is to change, as a lock or a barrier does."""
        steps = [task.step for task in self._accesses(loop) if task.results]
        return any(step in self._flags or _may_poll(step) for step in steps)

    def stop_trusting(self, loop: Loop) -> bool:
        """A loop that spins on known data waits for another thread. Says whether this one does."""
        steps = {task.step for task in self._accesses(loop) if task.step in self._last_read}
        flags = {x for x in steps if x.instruction.opcode == "LDS" or _may_poll(x)} - self._flags
        self._flags |= flags
        if flags and self._shared:
            self._shared.forget()
        return bool(flags)

    def ration(self) -> bool:
        """From now on, reads only what decides addresses and loops. Says whether that is less."""
        if self._rationed is not None:
            return False
        program = self._code.program
        needed = Slice(program, lambda step: True, _leaves_loop)
        kept = {task.step for tasks in needed.tasks.values() for task in tasks if task.moves_data}
        self._rationed = {x for x in self._last_read if x.effect and not x.effect.writes} - kept
        return bool(self._rationed)


_SPACES = {"global": Data._in_global, "shared": Data._in_shared, "local": Data._in_local}


def _leaves_loop(branch: BasicBlock) -> bool:
    return bool(branch.loops) and any(branch.loops[-1] not in x.loops for x in branch.successors)


def _may_poll(step: Step) -> bool:
    i = step.instruction
    if is_atomic(i):
        return not i.has("ADD", "INC") or i.operands[-1] == "RZ"
    return i.has("STRONG")


def _wraps(step: Step) -> bool:
    return step.instruction.has("INC") and not step.instruction.has("POPC")


def _stored(g: Group, step: Step, doubt: Value) -> Loaded:
    assert step.effect
    if not (data := step.effect.data) or is_atomic(step.instruction):
        return _NOTHING
    hidden = g.hidden(name for each in data for name in each.registers) | doubt
    return _NOTHING if hidden is True else ([each.read(g) for each in data], hidden)


def _amounts(g: Group, step: Step, doubt: Value) -> Value | None:
    """What an atomic adds to a 32-bit counter, if it does and that is known."""
    assert step.effect
    i, data = step.instruction, step.effect.data
    is_counter = is_atomic(i) and i.has("ADD", "INC") and not i.has("RN") and len(data) < 2
    if not is_counter or doubt is not False or (data and g.hidden(data[0].registers) is not False):
        return None
    return 1 if i.has("INC") else data[0].read(g)
