"""One call of a rewritten function: the object that its control flow and its calls go through."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.builtins import comparisons, reductions, subscripts
from nvdsl.frontend.builtins.overloads import OVERLOADS
from nvdsl.frontend.builtins.stand_ins import Catchable
from nvdsl.frontend.captured_state.holders import UNSET, CellHolder
from nvdsl.frontend.control_flow import loops
from nvdsl.frontend.control_flow.aliases import clock
from nvdsl.frontend.control_flow.branches import Branch
from nvdsl.frontend.control_flow.object_graph import ObjectGraph
from nvdsl.frontend.control_flow.snapshots import Slot, Snapshot, python_state
from nvdsl.frontend.debugger.breakpoints import note_entry
from nvdsl.frontend.rewrite.liveness import Site
from nvdsl.frontend.rewrite.plain_functions import Checks
from nvdsl.frontend.rewrite.syntax import FRAME
from nvdsl.ir.builder import only_if
from nvdsl.ir.trace import current, is_own_file
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import logical_not, require
from nvdsl.language.core.conversion import convert, truth
from nvdsl.language.core.ranges import RunTimeIterable, as_run_time_range
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.assignment import Variable
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.printing import printf
from nvdsl.language.regions import end_region

_CONVERSIONS: dict[int, Callable[[Any], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def _variables(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames + code.co_cellvars + code.co_freevars


class Frame(Checks):
    """`closure` holds a cell for every variable of the function, and `own` names its locals."""

    def __init__(self, sites: Sequence[Site], closure: FunctionType, own: tuple[str, ...]) -> None:
        self._sites, self.own = sites, own
        self._cells = dict(
            zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True)
        )
        self._python, self._since = python_state(), next(clock)
        self._statement: Site | None = None
        self._choices: list[Branch] = []
        self._unset_at_jumps: dict[str, set[str]] = {}
        #: The iterators of the unrolled loops that are running.
        self.iterators: list[Any] = []
        note_entry(self)

    def _slot(self, name: str) -> Slot:
        return Slot(CellHolder(self._cells[name], name), None)

    def get(self, name: str) -> Any:
        return self._slot(name).get() if name in self._cells else UNSET

    def set(self, name: str, value: Any) -> None:
        self._slot(name).set(value)

    def snapshot(self, used: Iterable[str]) -> Snapshot:
        return Snapshot(self._cells, self.own, used, {})

    def _snapshot_in_expression(self, used: Iterable[str] | None = None) -> Snapshot:
        """Also covers a lambda's or a comprehension's variables, which have no cells."""
        running = next(f for f in current().frames() if FRAME in _variables(f.f_code))
        others = {n: v for n, v in running.f_locals.items() if n[0] not in "@."}
        if FRAME not in running.f_code.co_freevars:
            others = {n: v for n, v in others.items() if n not in self._cells}
            used = self._statement.used if used is None and self._statement else used
        return Snapshot(self._cells, self.own, used or (), others)

    # Aliases

    def at(self, site: int) -> None:
        """Called as each statement starts."""
        self._statement = self._sites[site]
        if self._python.aliases.table:
            self._python.aliases.check()
            self._forget_dead_aliases()

    def _live(self, is_in_statement: bool) -> list[tuple[str, Any]]:
        site = self._statement
        assert site is not None
        live = site.live_at_start | site.captured | (site.live_after if is_in_statement else set())
        cells = [(n, cell) for n, cell in self._cells.items() if n in live or n not in self.own]
        return [*cells, ("", self.iterators)]

    def _forget_dead_aliases(self) -> None:
        aliases, captured = self._python.aliases, self._python.captured.objects
        roots = own = self._live(is_in_statement=False)
        for running in current().frames():
            code = running.f_code
            frame = running.f_locals.get(FRAME) if FRAME in _variables(code) else None
            if isinstance(frame, Frame) and FRAME not in code.co_freevars:
                roots = roots if frame is self else roots + frame._live(is_in_statement=True)
            elif not is_own_file(code.co_filename):
                roots = roots + list(running.f_locals.items())
        graph = ObjectGraph(roots, captured, into_iterators=True)
        # A caller's unfinished expression may hold what was merged before this call began.
        aliases.keep_live(
            lambda key: bool(
                key in graph.objects
                or key in captured
                or aliases.table[key].since < self._since
                or graph.untracked
            )
        )
        if suspects := aliases.by_identity():
            visible = ObjectGraph(own, captured).objects.keys() | captured.keys()
            for alias in suspects:
                if id(alias.holder.owner) in visible and alias.others & visible:
                    raise aliases.refuse_both_names(alias)

    # Statements

    def branch(self, site: int, condition: Any) -> Branch:
        region = self._sites[site]
        return Branch(condition, region, lambda: self.snapshot(region.used))

    def assigned_to(self, name: str, target: Any) -> Any:
        """For `name[...] = value`. A fragment is a value, so its variable gets a new one."""
        if type(target) is Fragment and self.get(name) is target:
            return Variable(target, lambda new: self.set(name, new))
        return target

    def catchable(self, flag: str) -> Catchable:
        before = self.get(flag)
        return Catchable(lambda: before is False and self.get(flag) is not False)

    def binds(self, holds: Any, name: str) -> Any:
        """Whether a pattern binds a name. An unset name may as well be bound on every path."""
        return holds if self.get(name) is not UNSET else holds is not False

    def for_loop(self, site: int, iterable: Any) -> Iterator[Any]:
        if (loop := as_run_time_range(iterable)) is not None:
            return loops.over_range(self, self._sites[site], loop)
        if isinstance(iterable, RunTimeIterable):
            return loops.CursorLoop(self, self._sites[site], iterable).trace_body()
        return loops.unrolled(self, self._sites[site], iterable)

    def while_loop(self, site: int, is_unrolled: bool) -> Iterator[Any]:
        if is_unrolled:
            return loops.unrolled(self, self._sites[site], itertools.repeat(None))
        return loops.WhileLoop(self, self._sites[site]).trace_body()

    def watch_jumps(self, loop: str) -> Any:
        """Returns a set that gathers the variables which a jump in this loop leaves unset."""
        self._unset_at_jumps[loop] = set()
        return self._unset_at_jumps[loop]

    end_region = staticmethod(end_region)

    def note_jump(self, loop: str) -> None:
        if loop in self._unset_at_jumps:
            self._unset_at_jumps[loop].update(name for name in self.own if self.get(name) is UNSET)

    def check(self, condition: Any, text: str, message: Callable[[], Any] | None) -> None:
        """`assert`: on the device, unless it is known now to fail in every thread."""
        if condition is True:
            return
        trace = current()
        if condition is False and trace.scope is trace.body:
            explanation = printf.formatted(message()) if message else ""
            detail = f": {explanation}" if explanation and isinstance(explanation, str) else ""
            raise CompileError(f"the assertion `{text}` fails at compile time{detail}")
        if message is None:
            require(condition, text)
            return
        with only_if(raw(convert(logical_not(condition), types.bool_))):
            explanation = printf.formatted(message())
            if isinstance(explanation, printf.Text):
                # The device's assertion takes only fixed text.
                printf.device_print(explanation)
                explanation = text
            require(False, explanation)

    # Expressions

    truth = staticmethod(truth)
    indexable = staticmethod(subscripts.indexable)
    negate = staticmethod(logical_not)

    def choose(self, subject: Any, used: Iterable[str]) -> bool:
        branch = Branch(subject, None, lambda: self._snapshot_in_expression(used))
        self._choices.append(branch)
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

    def compare(self, name: str, left: Any, right: Any) -> Any:
        return comparisons.compare(name, left, right, self._snapshot_in_expression)

    def callee(self, function: Any) -> Any:
        if reductions.is_reduction(function):
            return functools.partial(reductions.reduce, self._snapshot_in_expression, function)
        return OVERLOADS.get(id(function)) or super().callee(function)

    def reduce_generated(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return reductions.reduce_generated(self.callee(function), function, *arguments, **options)

    @staticmethod
    def format_value(value: Any, conversion: int, spec: str) -> Any:
        return printf.formatted(value, spec, _CONVERSIONS.get(conversion))

    @staticmethod
    def join_text(*parts: Any) -> Any:
        return (
            "".join(parts) if all(isinstance(p, str) for p in parts) else printf.joined("", parts)
        )
