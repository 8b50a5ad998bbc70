"""Run-time loops: a body traced into `scf.for` or `scf.while`.

Each is a generator that a Python `for` runs, and that yields once for each trace of the body. The
body is traced again only if it turns out to widen a variable, or to change an element or attribute.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.frontend.captured_state.holders import UNSET
from nvdsl.frontend.control_flow.aliases import Merge, Path
from nvdsl.frontend.control_flow.branches import Branch, leave_mismatched, leave_unset
from nvdsl.frontend.control_flow.generators import refuse_pending_cleanup
from nvdsl.frontend.control_flow.snapshots import Slot, python_state
from nvdsl.frontend.debugger.breakpoints import note_dropped
from nvdsl.frontend.rewrite.liveness import Site
from nvdsl.frontend.rewrite.syntax import RESULT, is_flag
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, intrinsic, unroll_annotation
from nvdsl.ir.trace import Scope, current
from nvdsl.language.core import affine, types
from nvdsl.language.core.arithmetic import logical_not, require, where
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.ranges import MAX_UNROLL, Range, RunTimeIterable, too_long
from nvdsl.language.core.treedefs import Mismatch, TreeDef, join, treedef_of
from nvdsl.language.core.values import expr_of, raw, wrap

if TYPE_CHECKING:
    from nvdsl.frontend.control_flow.frames import Frame

_MAX_TRACES = 16


def unrolled(frame: Frame, site: Site, items: Any) -> Iterator[Any]:
    """An unrolled loop. After a run-time `break`, each later iteration goes under an `if`."""
    assert site.flags is not None
    trace, stop, remaining = current(), site.flags.stop, iter(items)
    guard_site = Site(site.live_after | site.live_at_start, site.captured, site.used, stop)
    snapshot = functools.partial(frame.snapshot, site.used)
    frame.iterators.append(remaining)
    guards: list[Branch] = []
    for count in itertools.count():
        guards.append(guard := Branch(frame.get(stop), guard_site, snapshot))
        if guard.then():
            frame.set(stop, True)
        guard.otherwise()
        frame.set(stop, False)
        scope, operations = trace.scope, trace.operations
        if (item := next(remaining, UNSET)) is UNSET:
            break
        # A generator's later items may use values that it just made, so their `if`s nest in this.
        stays_open = trace.operations > operations
        if count == MAX_UNROLL:
            raise too_long(f"more than {MAX_UNROLL:,}")
        trace.count()
        yield item
        trace.require_innermost(scope)
        if not stays_open:
            guards.pop().end()
        if frame.get(stop) is True:
            break
        if frame.get(stop) is not False:
            refuse_pending_cleanup(remaining)
    for guard in reversed(guards):
        guard.end()
    frame.iterators.pop()


def over_range(frame: Frame, site: Site, loop: Range) -> Iterator[Any]:
    assert site.flags is not None
    start, stop, step = loop.start, loop.stop, loop.step
    require(step != 0, "range() got a step of 0")

    def in_range(counter: Any) -> Any:
        return where(step > 0, counter < stop, counter > stop)

    runs = in_range(start)
    if runs is False:
        return
    needs_live_outs = runs is True and any(
        site.needs(name) and frame.get(name) is UNSET for name in site.assigned if not is_flag(name)
    )
    if isinstance(step, int) and 0 < step < 2**31 and not (site.flags.can_stop or needs_live_outs):
        yield from _ForLoop(frame, site, loop).trace_body()
        return
    # A guarded do-while: unlike `scf.for`, it can stop early and give what only its body assigns.
    guard = Branch(runs, site, functools.partial(frame.snapshot, site.used))
    guard.then()
    yield from WhileLoop(frame, site, loop, in_range).trace_body()
    guard.otherwise()
    guard.end()


class _Loop:
    """Finds the loop-carried values and their types. A subclass builds the op."""

    def __init__(self, frame: Frame, site: Site, loop: Range | None) -> None:
        assert site.flags is not None
        self._frame, self._site, self._range, self._flags = frame, site, loop, site.flags
        if python_state().breakpoints:
            self._drop_dead_variables()
        self._before = frame.snapshot(site.used)
        self._carried: dict[Slot, TreeDef] = {}
        self._mismatched: dict[Slot, tuple[Any, Any]] = {}
        for name in sorted(site.assigned):
            slot = self._before.variables.get(name)
            if slot and self._must_carry(name) and (value := slot.get()) is not UNSET:
                self._carried[slot] = treedef_of(value).loop_carried()
                # Carrying an accumulator's sum from the start saves retracing a GEMM's main loop.
                if isinstance(value, PytreeNode) and value._is_mutable:
                    total = self._before.attributes_of(value)[0]
                    self._carried[total] = treedef_of(total.get()).loop_carried()

    def _drop_dead_variables(self) -> None:
        """A breakpoint in the body would show their values from before the loop in every round."""
        names = sorted(filter(str.isidentifier, self._site.assigned.intersection(self._frame.own)))
        note_dropped({name: self._frame.get(name) for name in names})
        for name in names:
            if not self._must_carry(name):
                self._frame.set(name, UNSET)

    def _must_carry(self, name: str | None) -> bool:
        # Every iteration starts with the flags clear, so they need not be carried.
        return not name or (
            not is_flag(name) and (name in self._site.live_at_start or self._site.needs(name))
        )

    def _open(self, initial: list[Any]) -> Any:
        """Makes the operation, and returns its body: the counter, if any, then `initial`."""
        raise NotImplementedError

    def _close(
        self, scope: Scope, counter: Any, carried: list[Any], live_out: list[Any]
    ) -> list[Any]:
        """Ends the body, and returns what `carried` and `live_out` are after the loop."""
        raise NotImplementedError

    _operation: Any
    _has_live_outs = False
    _counter_type: types.DType = types.i64

    def trace_body(self) -> Iterator[Any]:
        """Yields the loop variable for each trace, until the carried types stop changing."""
        trace, aliases = current(), python_state().aliases
        # The state at the end of each trace so far. Any of them may start an iteration.
        ends: list[Path] = []
        for _ in range(_MAX_TRACES):
            before = {slot: slot.get() for slot in self._carried}
            start = {slot: treedef_of(value) for slot, value in before.items()}
            body = self._open(
                [m for s, treedef in self._carried.items() for m in treedef.flatten(start[s])]
            )
            scope, arguments = trace.enter(body), iter(body.arguments)
            counter = self._counter(next(arguments)) if self._range is not None else None
            scope.counter = counter
            merge = self._merge(self._carried, start, ends)
            entered, pattern = merge.unflatten(arguments), merge.pattern(self._before)
            self._assign(entered, merge)
            unset_at_jumps = self._frame.watch_jumps(self._flags.stop)
            yield self._range.item(counter) if self._range is not None else None
            trace.leave(scope)
            self._stopped = self._frame.get(self._flags.stop)
            final = before | self._before.changes()
            treedefs = {slot: treedef_of(value) for slot, value in final.items()}
            ends.append(Path(treedefs, aliases.table))
            self._before.undo()
            if (
                self._widen(final, treedefs)
                and self._merge(self._carried, start, ends).pattern(self._before) == pattern
            ):
                break
            self._operation.erase()
        else:
            raise CompileError(
                "the types of this loop's variables change in every iteration",
                "Convert them to one type before the loop.",
            )
        _refuse_stale_locals(self._carried, scope)
        live_out = self._live_outs(final, treedefs, unset_at_jumps)
        with trace.inside(scope):
            note_dropped({s.variable: value for s, value in final.items() if s.variable})
            flattened = [
                [m for s, treedef in group.items() for m in treedef.flatten(treedefs[s])]
                for group in (self._carried, live_out)
            ]
        merge = self._merge(self._carried | live_out, start, ends)
        after = merge.unflatten(iter(self._close(scope, counter, *flattened)))
        # A variable that only a compile-time branch would have assigned stays what it was.
        kept = {s: before[s] for s in entered if final[s] is entered[s]}
        dead = {s: UNSET for s in final if s.variable and not self._site.needs(s.variable)}
        self._assign(after | kept | dead, merge)

    def _merge(
        self, treedefs: dict[Slot, TreeDef], start: dict[Slot, TreeDef], ends: list[Path]
    ) -> Merge:
        paths = [Path({**start, **end.treedefs}, end.table) for end in ends]
        return Merge(python_state().aliases, treedefs, [Path(start, self._before.aliases), *paths])

    def _counter(self, mlir: Any) -> Any:
        assert self._range is not None
        expr = affine.counter(
            *map(expr_of, (self._range.start, self._range.stop, self._range.step))
        )
        return convert(wrap(mlir, self._counter_type, expr=expr), types.i64)

    def _assign(self, contents: dict[Slot, Any], merge: Merge) -> None:
        for slot, value in contents.items():
            slot.set(value)
        for slot, pair in self._mismatched.items():
            # If the body left it unset, keep the reason that was recorded there.
            is_explained = pair[1] is UNSET and slot.can_be_unset
            slot.set(UNSET) if is_explained else leave_mismatched(slot, *pair)
        merge.finish()

    def _widen(self, final: dict[Slot, Any], treedefs: dict[Slot, TreeDef]) -> bool:
        """Widens what is carried to hold what the body left. Returns whether nothing had to."""
        settled = True
        for slot, value in final.items():
            if (
                slot in self._mismatched
                or slot.get() is UNSET
                or not self._must_carry(slot.variable)
            ):
                continue
            carried = self._carried.get(slot) or treedef_of(slot.get())
            try:
                widened = join(carried, treedefs[slot])
            except Mismatch:
                self._mismatched[slot] = slot.get(), value
                self._carried.pop(slot, None)
                settled = False
                continue
            if widened != carried:
                self._carried[slot] = widened
                settled = False
        return settled

    def _live_outs(
        self, final: dict[Slot, Any], treedefs: dict[Slot, TreeDef], unset_at_jumps: set[str]
    ) -> dict[Slot, TreeDef]:
        """Variables that the body defines and that are live after it, but not carried."""
        live_out = {}
        for slot, value in final.items():
            name = slot.variable
            if slot in self._carried or slot in self._mismatched or value is UNSET:
                continue
            if name and (name == self._flags.skip or not self._site.needs(name)):
                continue
            if name and self._has_live_outs and (name not in unset_at_jumps or name == RESULT):
                live_out[slot] = treedefs[slot].live_out(self._before)
            elif slot.get() is UNSET:
                leave_unset(
                    slot,
                    "is set only inside a run-time loop, which may end before it sets it",
                    "Give it a value before the loop.",
                )
        return live_out


class _ForLoop(_Loop):
    """An `scf.for`, for a range with a positive static step and no `break`."""

    def _open(self, initial: list[Any]) -> Any:
        loop = self._range
        assert loop is not None
        # With a larger step, a 32-bit counter could overflow.
        self._counter_type = loop.counter_type if loop.step == 1 else types.i64
        bounds = [raw(convert(b, self._counter_type)) for b in (loop.start, loop.stop, loop.step)]
        results, attributes = [value.type for value in initial], _annotation(loop)
        if not self._counter_type.is_signed:
            attributes["unsignedCmp"] = ir.UnitAttr.get()
        self._operation = create("scf.for", bounds + initial, results, regions=1, **attributes)
        return self._operation.regions[0].blocks.append(bounds[0].type, *results)

    def _close(
        self, scope: Scope, counter: Any, carried: list[Any], live_out: list[Any]
    ) -> list[Any]:
        with current().inside(scope):
            create("scf.yield", carried)
        return list(self._operation.results)


class WhileLoop(_Loop):
    """An `scf.while`. It runs once, and then until the stop flag is set or the range is done."""

    _has_live_outs = True

    def __init__(
        self,
        frame: Frame,
        site: Site,
        loop: Range | None = None,
        in_range: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(frame, site, loop)
        self._in_range = in_range

    def _open(self, initial: list[Any]) -> Any:
        self._initial = (
            [raw(convert(self._range.start, types.i64)), *initial]
            if self._range is not None
            else initial
        )
        self._operation = create("scf.while", self._initial, regions=2)
        return self._operation.regions[0].blocks.append(*(value.type for value in self._initial))

    def _close(
        self, scope: Scope, counter: Any, carried: list[Any], live_out: list[Any]
    ) -> list[Any]:
        trace = current()
        with trace.inside(scope):
            again = logical_not(self._stopped)
            if self._range is None:
                # MLIR would delete a loop that writes nothing, even one that never ends.
                intrinsic("llvm.sideeffect", [])
            if self._range is not None and self._in_range:
                following = counter + self._range.step
                again = again & self._in_range(following)
                if not isinstance(self._range.step, int) or abs(self._range.step) >= 2**31:
                    # A counter that wraps would otherwise look as if it were still in range.
                    again &= (following > counter) == (self._range.step > 0)
                carried = [raw(following), *carried]
            create("scf.condition", [raw(convert(again, types.bool_)), *carried, *live_out])
        results = [value.type for value in carried + live_out]
        # An operation's results are fixed when it is made, and only now are they known.
        operation = create(
            "scf.while", self._initial, results, regions=2, **_annotation(self._range)
        )
        self._operation.regions[0].blocks[0].append_to(operation.regions[0])
        self._operation.erase()
        back_edge = operation.regions[1].blocks.append(*results)
        back_scope = trace.enter(back_edge)
        create("scf.yield", list(back_edge.arguments)[: len(carried)])
        trace.leave(back_scope)
        return list(operation.results)[1 if self._range is not None else 0 :]


class CursorLoop(WhileLoop):
    """Over a `RunTimeIterable`, such as a work queue. Other threads count on it to finish."""

    def __init__(self, frame: Frame, site: Site, items: RunTimeIterable) -> None:
        super().__init__(frame, site)
        self._items, self._cursor = items, items._start()

    def trace_body(self) -> Iterator[Any]:
        for _ in super().trace_body():
            yield self._cursor.item()

    def _close(
        self, scope: Scope, counter: Any, carried: list[Any], live_out: list[Any]
    ) -> list[Any]:
        if self._stopped is not False:
            raise CompileError(
                f"this loop may leave {self._items!r} early, and its other items would be lost",
                "Use `continue` in place of `break` or `return`.",
                scope.place,
            )
        with current().inside(scope):
            self._stopped = logical_not(self._cursor.advance())
        return super()._close(scope, counter, carried, live_out)


def _refuse_stale_locals(carried: dict[Slot, TreeDef], body: Scope) -> None:
    """`nv.local` in a loop is one allocation, which the next iteration would overwrite."""
    for slot, treedef in carried.items():
        if any(storage.is_marked(body) for storage in treedef.storages()):
            raise CompileError(
                f"`{slot.name}` keeps an nv.local array of one iteration for the next",
                "Make the arrays before the loop, and copy or swap them in it.",
            )


def _annotation(loop: Range | None) -> dict[str, Any]:
    if loop is None or loop.unroll_factor is None:
        return {}
    return {"loop_annotation": unroll_annotation(loop.unroll_factor)}
