"""Runs a batch's groups, earliest in the program first, so that diverged lanes reconverge.

A group that cannot go on is parked: at a gate, such as a barrier, or at the head of a spin loop.
When nothing else can run, all parked groups are tried again, which is a round. If a round changes
nothing at all, no later one will either, and that is a deadlock.

Under a seed, warps are also held back at random. Without one, the first block is delayed before it
writes a flag, since lockstep would hide a grid barrier that opens early. Any writer of a flag then
waits a round, so that spinning threads see each of its values.
"""

from __future__ import annotations

import zlib
from enum import Enum, auto

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.flow import GATHER, BasicBlock, Call, Jump, members
from nvdsl.sim.engine.lanes import LOCAL_START, Frame, Group, Lanes, Subgroup
from nvdsl.sim.hardware import MAX_STACK_BYTES
from nvdsl.sim.ptx.scalars import Array

#: A loop that polls and also changes things still lets others run this often.
_POLLS_PER_TURN = 16
#: Rounds of polling after which other batches and streams get a turn.
_ROUNDS_PER_TURN = 256
#: The first block's delay: a round for the others to wait after their writes, and one to poll.
_ROUNDS_LATE = 2
_STEPS_PER_WATCHDOG = 2000
#: A read of unwritten memory is reported this late, in case a write comes that makes it a race.
_WATCHDOGS_FOR_A_LATE_WRITE = 25
_MAX_CALL_DEPTH = 1024
#: A breakpoint waits no longer for a thread whose spin loop changes memory, and so is never idle.
_ROUNDS_TO_GATHER = 256

Key = tuple[int, ...]


class Outcome(Enum):
    DONE = auto()
    #: Still polling, and perhaps getting somewhere.
    BUSY = auto()
    #: Only a change from outside can help.
    STUCK = auto()


def _key(g: Group) -> Key:
    return (*g.frame.path, g.pc)


def _checksum(g: Group) -> int:
    """A checksum of the lanes, and of their live registers."""
    checksum, frame = zlib.crc32(g.ids.tobytes()), g.frame
    for register in members(frame.routine.blocks[g.pc].live):
        checksum = zlib.crc32(g.spread(g[register]).tobytes(), checksum)
    while frame.caller:
        frame = frame.caller
        for values in frame.registers.values():
            checksum = zlib.crc32(values[g.ids].tobytes(), checksum)
    return checksum


def _endless_loop(g: Group) -> KernelError:
    cause = "deadlock: this thread is in an endless loop, in which nothing changes"
    remedy = "Check the loop's condition. To wait for another thread, use an atomic or a barrier."
    site = g.frame.routine.blocks[g.pc].steps[-1].site
    return g.batch.error("deadlock", cause, remedy, g.ids[0], site=site)


class Scheduler:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.launch = batch.launch
        first = Group(batch, batch.frame, batch.everyone, 0)
        self.ready: dict[Key, Group] = {_key(first): first}
        self.parked: dict[Key, Group] = {}
        self.held: list[Group] = []
        self.shuffles = False
        #: After an idle round, the count of changes.
        self.idle_at = -1
        #: Where the first block is delayed, and until which round.
        self.due: dict[Key, int] = {}
        self.round = 0
        self.polls = 0
        self.watchdog_at = min(_STEPS_PER_WATCHDOG, self.launch.step_limit)
        self.patience = _WATCHDOGS_FOR_A_LATE_WRITE
        #: The states that the watchdog has seen since the count of changes was `quiet_since`.
        self.states: set[tuple[Key, int]] = set()
        self.quiet_since = -1
        #: Gates that are to let their lanes through once, whatever they wait for.
        self.forced: set[Key] = set()
        #: The breakpoints that lanes wait at, and until which round.
        self.gathering: dict[Key, int] = {}

    def run(self) -> Outcome:
        batch, idle, rounds, fingerprint = self.batch, 0, 0, None
        while True:
            changes, polls = batch.changes, batch.memory_polls
            self.ready, self.parked = self.ready or self.parked, {}
            # No shuffling in idle rounds: a deadlock is found by two of them being equal.
            self.shuffles = self.launch.schedule.seed is not None and not idle
            self.idle_at, self.due = (changes, {}) if idle else (-1, self.due)
            self.round += 1
            while self.ready or self._resume(changes):
                self._advance(self.ready.pop(min(self.ready)))
            if not self.parked:
                return Outcome.DONE
            idle = idle + 1 if batch.changes == changes else 0
            # A fingerprint is costly, so only rounds 2 and 3, 4 and 5, 8 and 9, ... are compared.
            if idle > 1 and (idle & -2).bit_count() == 1:
                previous, fingerprint = fingerprint, self._fingerprint()
                if idle % 2 and previous == fingerprint:
                    return Outcome.STUCK
            rounds += batch.memory_polls != polls
            if rounds >= _ROUNDS_PER_TURN:
                return Outcome.BUSY

    def _hold(self, g: Group) -> bool:
        if (mask := self.launch.schedule.held_back(g)) is None or not mask.any():
            return False
        if mask.all():
            self.held.append(g)
        else:
            behind, ahead = g.divide([(mask, g.pc), (~mask, g.pc)])
            self.held.append(behind)
            self._add(ahead, self.ready)
        return True

    @property
    def delays(self) -> bool:
        is_idle = self.batch.changes == self.idle_at
        return bool(self.launch.timeline.levels) and not (self.shuffles or is_idle)

    def _delay(self, g: Group) -> bool:
        key, mask = _key(g), g.ids < self.batch.stride
        if not (mask.any() and self.batch.running[1:].any()):
            return False
        if self.due.setdefault(key, self.round + _ROUNDS_LATE) <= self.round:
            del self.due[key]
            return False
        if mask.all():
            self._add(g, self.parked)
            return True
        behind, ahead = g.divide([(mask, g.pc), (~mask, g.pc)])
        self._add(behind, self.parked)
        self._add(ahead, self.ready)
        return True

    def _lets_pollers_see(self) -> bool:
        """Whether a flag's writer yields. If not, a wait for too low a count would see only the
        last.
        """
        return self.launch.schedule.random.random() < 0.5 if self.shuffles else self.delays

    def _resume(self, changes: int) -> bool:
        """Lets one of the held groups go on, or one that waits and may be done waiting."""
        if not self.held:
            return False
        waiting = sorted(self.parked) if self.batch.changes != changes else []
        index = int(self.launch.schedule.random.integers(len(self.held) + len(waiting)))
        g = self.parked.pop(waiting[index]) if index < len(waiting) else None
        self._add(self.held.pop(index - len(waiting)) if g is None else g, self.ready)
        return True

    def _fingerprint(self) -> list[tuple[Key, int]]:
        return [(key, _checksum(g)) for key, g in sorted(self.parked.items())]

    def _add(self, g: Group, table: dict[Key, Group]) -> None:
        key = _key(g)
        table[key] = table[key].merge(g) if key in table else g

    def _advance(self, g: Group) -> None:
        """Runs a group until it ends, splits, waits, or overtakes another."""
        batch, blocks = self.batch, g.frame.routine.blocks
        batch.frame = g.frame
        while True:
            block = blocks[g.pc]
            if self.shuffles and self._hold(g):
                return
            if batch.steps > self.watchdog_at:
                self._watchdog(g, block)
            if block.gate:
                if (passed := self._pass_gate(g, block)) is None:
                    return
                g = passed
            elif block.signals and self.delays and self._delay(g):
                return
            self._execute(g, block)
            end, origin = block.end, g.pc
            batch.site = block.steps[-1].site
            if end and g.frame.marked:
                batch.undefined.follow(g, block.steps[-1])
            if end is None or isinstance(end, Jump):
                choices = end.choose(g) if end and end.choose else None
                if choices is not None and len(choices) > 1 and (choices != choices[0]).any():
                    self._diverge(g, block, choices)
                    return
                g.pc = block.successors[0 if choices is None else int(choices[0])]
                if g.poll and g.pc <= origin and self._yields(g):
                    self._add(g, self.parked)
                    return
                if block.signals and self._lets_pollers_see():
                    self._add(g, self.parked)
                    return
                if self.ready and _key(g) >= min(self.ready):
                    self._add(g, self.ready)
                    return
            elif isinstance(end, Call):
                return self._call(g, block, end)
            elif end.exits or g.frame.caller is None:
                return batch.retire(g)
            else:
                return self._return(g, g.frame.caller)

    def _execute(self, g: Group, block: BasicBlock) -> None:
        batch, profile, frame = self.batch, self.launch.profile, g.frame
        for run, site, guard, dead, step in block.operations:
            batch.site = site
            if frame.marked and frame.marked & (step.uses | step.defines):
                batch.undefined.follow(g, step)
            active: Group | None = g
            if guard is None or (count := np.count_nonzero(mask := guard(g))) == len(mask):
                run(g)
            elif count:
                active = Subgroup(g, mask)
                run(active)
                active.write_back()
            else:
                active = None
            if profile and step.counted:
                profile.count_instruction(site, g, active)
            for register in dead:
                g.pop(register, None)
            if frame.marked and frame.marked & (step.uses | step.defines):
                batch.undefined.forget(g, dead)
        if profile:
            for step in block.steps:
                if step.counted and not callable(step.action):
                    profile.count_instruction(step.site, g, g)
        batch.steps += len(block.steps)

    def _watchdog(self, g: Group, block: BasicBlock) -> None:
        batch, launch = self.batch, self.launch
        if launch.unwritten_read:
            self.patience -= 1
            if not self.patience:
                raise launch.unwritten_read
        if batch.steps > launch.step_limit:
            raise self._out_of_steps(g, block)
        if self.quiet_since != batch.changes:
            self.quiet_since, self.states = batch.changes, set()
        elif (state := (_key(g), _checksum(g))) not in self.states:
            self.states.add(state)
        elif not g.poll:
            # The same state has come round again, so only another thread can end this loop.
            g.polls(_endless_loop)
        self.watchdog_at = min(batch.steps + _STEPS_PER_WATCHDOG, launch.step_limit)
        launch.show_progress()

    def _out_of_steps(self, g: Group, block: BasicBlock) -> KernelError:
        limit = self.launch.step_limit
        cause = f"the kernel is still running after {limit} steps, and may be in an endless loop"
        remedy = "If it is only long, raise the limit with NVDSL_SIM_STEP_LIMIT."
        error = self.batch.error("deadlock", cause, remedy, g.ids[0], site=block.steps[-1].site)
        waits = [*([g.last_poll(g)] if g.last_poll else []), *self.reports()]
        error.related += [(wait.cause, wait.place) for wait in waits[:8] if wait.place]
        return error

    def _pass_gate(self, g: Group, block: BasicBlock) -> Group | None:
        assert block.gate
        key = _key(g)
        if key in self.parked:
            g = self.parked.pop(key).merge(g)
        self.batch.site = block.steps[0].site
        if block.gate is GATHER and self._gathers(g):
            self.parked[key] = g
            return None
        mask = block.gate.ready(g)
        if mask is None or mask.all() or key in self.forced:
            self.forced.discard(key)
            return g
        if not mask.any():
            self.parked[key] = g
            return None
        passed, self.parked[key] = g.divide([(mask, g.pc), (~mask, g.pc)])
        return passed

    def _gathers(self, g: Group) -> bool:
        """Whether a breakpoint waits for more lanes, of its own blocks or of earlier ones.

        It gives up after an idle round, since they then need these lanes to go on.
        """
        key, routine, stride = _key(g), g.frame.routine, self.batch.stride
        more = any(
            other.frame is g.frame
            and other.ids[0] // stride <= g.ids[-1] // stride
            and g.pc in routine.reachable(other.pc)
            for other in (*self.parked.values(), *self.held)
        )
        until = self.gathering.pop(key, self.round + _ROUNDS_TO_GATHER)
        if more and self.batch.changes != self.idle_at and self.round < until:
            self.gathering[key] = until
        return key in self.gathering

    def _yields(self, g: Group) -> bool:
        self.polls += 1
        if g.polled_at == self.batch.changes or self.polls % _POLLS_PER_TURN == 0:
            g.last_poll, g.poll = g.poll, None
            return True
        g.poll = None
        return False

    def _diverge(self, g: Group, block: BasicBlock, choices: Array) -> None:
        taken = (0, 1) if choices.dtype == bool else np.unique(choices).tolist()
        for part in g.divide([(choices == each, block.successors[each]) for each in taken]):
            waits = part.poll and part.pc <= g.pc and self._yields(part)
            self._add(part, self.parked if waits else self.ready)

    def _call(self, g: Group, block: BasicBlock, call: Call) -> None:
        caller = g.frame
        g.save_live(caller.routine.blocks[block.successors[0]].live)
        for routine, mask in call.callees(g):
            if (frame := caller.callees.get((g.pc, routine))) is None:
                frame = caller.callees[g.pc, routine] = Frame(routine, caller, g.pc)
                if (
                    len(frame.path) > 2 * _MAX_CALL_DEPTH
                    or frame.top - LOCAL_START > MAX_STACK_BYTES
                ):
                    cause = f"stack overflow, {len(frame.path) // 2} calls deep"
                    raise self.batch.error("illegal", cause, "Bound the recursion.", g.ids[0])
                self.batch.memory.grow_stack(frame)
            source = g if mask is None else Subgroup(g, mask)
            inner = Group(self.batch, frame, source.lanes, 0)
            inner.poll, inner.polled_at = g.poll, g.polled_at
            call.pass_arguments(source, inner)
            self._add(inner, self.ready)

    def _return(self, g: Group, caller: Frame) -> None:
        block = caller.routine.blocks[g.frame.call_pc]
        assert isinstance(block.end, Call)
        outer = Group(self.batch, caller, Lanes(g.ids), block.successors[0])
        outer.poll, outer.polled_at = g.poll, g.polled_at
        block.end.take_results(outer, g)
        self._add(outer, self.ready)

    def reports(self) -> list[KernelError]:
        """What each parked group waits for."""
        found = []
        for _, g in sorted(self.parked.items()):
            block = g.frame.routine.blocks[g.pc]
            self.batch.frame, self.batch.site = g.frame, block.steps[0].site
            if block.gate and (mask := block.gate.ready(g)) is not None and not mask.all():
                found.append(block.gate.explain(g))
            else:
                found.append((g.last_poll or _endless_loop)(g))
        return found

    def force(self) -> bool:
        """Lets lanes past a wait that hardware would likely get past, and reports it."""
        for key, g in sorted(self.parked.items()):
            block = g.frame.routine.blocks[g.pc]
            if block.gate and block.gate.yields and self.launch.on_fault:
                self.batch.site = block.steps[0].site
                self.batch.fault(block.gate.explain(g))
                self.forced.add(key)
                return True
        return any(recover() for recover in self.batch.deadlock_recoveries)
