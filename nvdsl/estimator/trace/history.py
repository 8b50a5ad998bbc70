"""What a trace has lately computed, and how far each instruction's results go on in a line."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nvdsl.estimator.sass.operands import WORD, Value, is_predicate, narrow, select, some
from nvdsl.estimator.sass.slicing import Task
from nvdsl.estimator.trace.groups import Group

FOR_EVER = 1 << 62
#: The lanes of results that are kept. An entry itself takes the room of about a hundred.
_MAX_LANES = 12_000_000
_ENTRY_LANES = 100
#: Given operands that move by constant steps, these give results that do, until they wrap.
_AFFINE = ("MOV", "IADD", "IADD3", "VIADD", "IMAD", "LEA", "SEL", "ISETP", "SHFL", "R2UR")


class Computed(NamedTuple):
    task: Task
    group: Group
    #: The lanes that were active, and had known operands.
    lanes: Value
    operands: dict[str, Value]
    results: list[Value]

    def state(self, operands: dict[str, Value]) -> Group:
        g = copy.copy(self.group)
        g.values, g.active = operands, self.lanes
        return g


class History:
    """Positions count from the start of the trace, though old entries are dropped."""

    def __init__(self) -> None:
        self.path: list[Hashable] = []
        self._entries: list[tuple[Computed, int]] = []
        self._dropped = self._lanes = 0

    def __len__(self) -> int:
        return self._dropped + len(self._entries)

    def add(self, computed: Computed, lanes: int) -> None:
        self._entries.append((computed, self._lanes))
        self._lanes += lanes + _ENTRY_LANES
        if self._lanes - self._entries[0][1] > _MAX_LANES:
            count = len(self._entries) // 4 + 1
            self._dropped += count
            del self._entries[:count]

    def between(self, start: int, end: int) -> list[Computed] | None:
        if start < self._dropped:
            return None
        return [each for each, _ in self._entries[start - self._dropped : end - self._dropped]]

    def truncate(self, end: int) -> None:
        del self._entries[max(end - self._dropped, 0) :]
        self._dropped = min(self._dropped, end)


class Line:
    """One instruction in two periods of a loop, and what they predict for later ones."""

    def __init__(self, earlier: Computed, last: Computed) -> None:
        self._earlier, self._last = earlier, last
        self._operand_steps = {
            name: self._step(earlier.operands[name], value) for name, value in last.operands.items()
        }
        self._steps = list(map(self._step, earlier.results, last.results))
        self.moves = any(map(some, self._operand_steps.values()))

    def _step(self, earlier: Value, last: Value) -> Value:
        step = 0 if last is earlier else last * 1 - earlier
        return narrow(step * self._last.lanes) if isinstance(step, np.ndarray) else step

    def reach(self) -> int:
        """The periods until a result wraps, or a comparison changes its outcome."""
        earlier, last, times = self._earlier, self._last, FOR_EVER
        for (name, _), value, step in zip(
            last.task.results, last.results, self._steps, strict=True
        ):
            if some(step):
                times = min(times, 0 if is_predicate(name) else room_to_wrap(value, step))
        if source := last.task.step.meaning.margin:
            before, margin = (source.read(each.state(each.operands)) for each in (earlier, last))
            slope = self._step(before, margin)
            times = min(times, _room(abs(margin) - 1, abs(slope) * (margin * np.sign(slope) <= 0)))
        return times

    def straight_for(self, times: int) -> int:
        """At most `times`. Each doubling changes another bit, so a mask's edge shows."""
        i = self._last.task.step.instruction
        if i.opcode.removeprefix("U") in _AFFINE and not i.has("HI"):
            return times
        good, bad = 0, 1
        while good < times and self._holds_after(bad := min(bad, times)):
            good, bad = bad, 2 * bad
        while good < times and bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._holds_after(middle) else (good, middle)
        return good

    def _holds_after(self, times: int) -> bool:
        last = self._last
        g = last.state(
            {
                name: last.operands[name] + step * times if some(step) else last.operands[name]
                for name, step in self._operand_steps.items()
            }
        )
        return self._gives([source and source.read(g) for _, source in last.task.results], times)

    def predicts(self, later: Computed, times: int) -> bool:
        return later.task is self._last.task and self._gives(later.results, times)

    def _gives(self, results: list[Value], times: int) -> bool:
        rows = zip(results, self._last.results, self._steps, strict=True)
        return not any(
            found is not None and some((found != last + step * times) & self._last.lanes)
            for found, last, step in rows
        )


def room_to_wrap(value: Value, step: Value) -> int:
    return _room(select(step > 0, WORD - value, value), abs(step))


def _room(distance: Value, step: Value) -> int:
    """How many whole steps fit, in the lane where that is least."""
    return int(np.min(select(step > 0, distance // (step + (step == 0)), FOR_EVER)))
