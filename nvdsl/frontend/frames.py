"""One call of a rewritten function: the object that its control flow and its calls go through."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend import comparisons, loops, reductions
from nvdsl.frontend.branches import Branch
from nvdsl.frontend.liveness import Site
from nvdsl.frontend.reach import CellHolder
from nvdsl.frontend.state import UNSET, Slot, State
from nvdsl.frontend.substitutes import SUBSTITUTES
from nvdsl.language import printing, types
from nvdsl.language.arithmetic import logical_not, require
from nvdsl.language.builder import only_if
from nvdsl.language.conversion import convert, truth
from nvdsl.language.moulds import mutable_groups
from nvdsl.language.ranges import as_run_time_range
from nvdsl.language.tracing import current
from nvdsl.language.values import raw

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


class Frame:
    """`probe` is a closure over every variable of the function, and `own` names its locals."""

    def __init__(self, sites: Sequence[Site], probe: FunctionType, own: tuple[str, ...]) -> None:
        self._sites, self._own = sites, own
        self._cells = dict(zip(probe.__code__.co_freevars, probe.__closure__ or (), strict=True))
        self._arguments = [id(group) for name in own for group in mutable_groups(self.get(name))]
        self._choices: list[Branch] = []
        self._unset_at_jumps: dict[str, set[str]] = {}

    def _slot(self, name: str) -> Slot:
        return Slot(CellHolder(self._cells[name], name), None)

    def get(self, name: str) -> Any:
        return self._slot(name).get() if name in self._cells else UNSET

    def set(self, name: str, value: Any) -> None:
        self._slot(name).set(value)

    def snapshot(self) -> State:
        return State(self._cells, self._own, self._arguments)

    # Statements

    def branch(self, site: int, condition: Any) -> Branch:
        return Branch(condition, self._sites[site], self.snapshot)

    def for_loop(self, site: int, iterable: Any) -> Iterator[Any]:
        if (loop := as_run_time_range(iterable)) is not None:
            return loops.over_range(self, self._sites[site], loop)
        return loops.unrolled(self, self._sites[site], iterable)

    def while_loop(self, site: int, is_unrolled: bool) -> Iterator[Any]:
        if is_unrolled:
            return loops.unrolled(self, self._sites[site], itertools.repeat(None))
        return loops.OpenLoop(self, self._sites[site]).rounds()

    def watch_jumps(self, loop: str) -> Any:
        """Returns a set that gathers the variables which a jump in this loop leaves unset."""
        self._unset_at_jumps[loop] = set()
        return self._unset_at_jumps[loop]

    def note_jump(self, loop: str) -> None:
        if loop in self._unset_at_jumps:
            self._unset_at_jumps[loop].update(name for name in self._own if self.get(name) is UNSET)

    def check(self, condition: Any, text: str, message: Callable[[], Any] | None) -> None:
        """`assert`: on the device, unless it is known now to fail in every thread."""
        if condition is True:
            return
        trace = current()
        if condition is False and trace.scope is trace.body:
            explanation = printing.formatted(message()) if message else ""
            detail = f": {explanation}" if explanation and isinstance(explanation, str) else ""
            raise CompileError(f"the assertion `{text}` fails at compile time{detail}")
        if message is None:
            require(condition, text)
            return
        with only_if(raw(convert(logical_not(condition), types.bool_))):
            explanation = printing.formatted(message())
            if isinstance(explanation, printing.Text):
                # The device's assertion takes only fixed text.
                printing.device_print(explanation)
                explanation = text
            require(False, explanation)

    # Expressions

    truth = staticmethod(truth)
    negate = staticmethod(logical_not)

    def choose(self, subject: Any) -> bool:
        self._choices.append(branch := Branch(subject, None, self.snapshot))
        return branch.then()

    def otherwise(self) -> bool:
        return self._choices[-1].otherwise()

    def tested(self) -> Any:
        """What `a and b` or `a or b` gives when it stops at `a`."""
        return self._choices[-1].subject

    def give(self, value: Any) -> None:
        self._choices[-1].results.append(value)

    def chosen(self, *arms: Any) -> Any:
        return self._choices.pop().end()

    def hold(self, operand: Any) -> Any:
        """Keeps the middle of a chained comparison, which is evaluated once."""
        self._held = operand
        return operand

    def held(self) -> Any:
        return self._held

    def compare(self, operator: str, left: Any, right: Any) -> Any:
        return comparisons.compare(operator, left, right, self.snapshot)

    def callee(self, function: Any) -> Any:
        if reductions.is_reduction(function):
            return functools.partial(reductions.reduce, self.snapshot, function)
        return SUBSTITUTES.get(id(function), function)

    def reduce_generated(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return reductions.reduce_generated(self.callee(function), function, *arguments, **options)

    @staticmethod
    def format_value(value: Any, conversion: int, spec: str) -> Any:
        return printing.formatted(value, spec, _CONVERSIONS.get(conversion))

    @staticmethod
    def join_text(*parts: Any) -> Any:
        return (
            "".join(parts) if all(isinstance(p, str) for p in parts) else printing.joined("", parts)
        )
