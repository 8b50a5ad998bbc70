"""An `if`: decided by Python where it can be, and otherwise traced both ways into `scf.if`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nvdsl.errors import CompileError
from nvdsl.frontend.captured_state.holders import UNSET, AttributesHolder, CellHolder
from nvdsl.frontend.control_flow.aliases import Merge, Path, Table
from nvdsl.frontend.control_flow.snapshots import Slot, Snapshot, python_state
from nvdsl.frontend.debugger.breakpoints import note_dropped
from nvdsl.frontend.rewrite.liveness import Site
from nvdsl.frontend.rewrite.syntax import RESULT, RETURNED, is_flag
from nvdsl.ir.builder import create, poison
from nvdsl.ir.trace import Scope, current, user_place
from nvdsl.language.core.bounds import record_select
from nvdsl.language.core.conversion import truth
from nvdsl.language.core.pytrees import sketch
from nvdsl.language.core.treedefs import Mismatch, TreeDef, join, treedef_of
from nvdsl.language.core.values import raw

#: Tracing a run-time branch takes about as long as this many operations.
_BRANCH_COST = 20


class _Arm(NamedTuple):
    scope: Scope
    changes: dict[Slot, Any]
    aliases: Table
    has_returned: bool
    has_jumped: bool


def leave_unset(slot: Slot, cause: str, remedy: str) -> None:
    """Unsets a slot that cannot be merged. It is an error only if the program then reads it."""
    if not slot.can_be_unset:
        part = "the attribute" if isinstance(slot.holder, AttributesHolder) else "an element of"
        raise CompileError(f"{part} `{slot.name}` {cause}", remedy)
    slot.set(UNSET)
    python_state().reasons[slot.name] = cause, remedy, user_place()


def leave_mismatched(slot: Slot, first: Any, second: Any) -> None:
    leave_unset(
        slot,
        f"is {sketch(first)} on one run-time path and {sketch(second)} on another",
        "Give it the same kind of value, of the same shape, on every path.",
    )


class Branch:
    """Driven as `if b.then(): ...`, `if b.otherwise(): ...`, `b.end()`."""

    def __init__(self, subject: Any, site: Site | None, snapshot: Callable[[], Snapshot]) -> None:
        self.subject = subject
        self._condition = truth(subject)
        self._is_static = isinstance(self._condition, bool)
        self._site, self._snapshot = site, snapshot
        self._arms: list[_Arm] = []
        #: For a conditional expression: the value of each arm that ran.
        self.results: list[Any] = []

    def then(self) -> bool:
        if self._is_static:
            return bool(self._condition)
        current().count(_BRANCH_COST)
        self._before = self._snapshot()
        self._operation = create("scf.if", [raw(self._condition)], regions=2)
        return self._begin_arm()

    def otherwise(self) -> bool:
        if self._is_static:
            return not self._condition
        self._end_arm()
        return self._begin_arm()

    def _begin_arm(self) -> bool:
        block = self._operation.regions[len(self._arms)].blocks.append()
        self._scope = current().enter(block, (self._condition, not self._arms))
        return True

    def _end_arm(self) -> None:
        current().leave(self._scope)
        variables = self._before.variables
        has_returned, has_skipped = (
            flag in variables and variables[flag].get() is True
            for flag in (RETURNED, self._site and self._site.skip_flag)
        )
        changes, aliases = self._before.changes(), python_state().aliases.table
        self._before.undo()
        self._arms.append(
            _Arm(self._scope, changes, aliases, has_returned, has_returned or has_skipped)
        )

    def end(self) -> Any:
        """Merges the arms. For a conditional expression, it returns the value."""
        if self._is_static:
            return self.results[0] if self.results else None
        self._end_arm()
        held: dict[Slot | None, list[Any]] = {}
        dead: dict[Slot, list[Any]] = {}
        for slot in self._arms[0].changes | self._arms[1].changes:
            in_arms = [arm.changes.get(slot, slot.get()) for arm in self._arms]
            if slot.variable and self._site and not self._site.needs(slot.variable):
                dead[slot] = in_arms
            else:
                held[slot] = in_arms
        if self.results:
            held[None] = self.results
        paths = [self._path(position, held) for position in (0, 1)]
        joined = {slot: self._join(slot, held[slot], paths) for slot in held}
        treedefs = {slot: treedef for slot, treedef in joined.items() if treedef}
        if python_state().breakpoints:
            self._note_dropped(dead | {s: v for s, v in held.items() if s and not joined[s]})
        merge = Merge(python_state().aliases, treedefs, paths)
        merged = merge.unflatten(iter(self._yield(treedefs, paths)))
        for key, value in merged.items():
            record_select(value, self._condition, *held[key])
            if key is not None:
                key.set(value)
        for slot in dead:
            slot.set(UNSET)
        merge.finish()
        return merged.get(None)

    def _note_dropped(self, dropped: dict[Slot, list[Any]]) -> None:
        for position, arm in enumerate(self._arms):
            with current().inside(arm.scope):
                note_dropped({s.variable: v[position] for s, v in dropped.items() if s.variable})

    def _path(self, position: int, held: dict[Slot | None, list[Any]]) -> Path:
        """The treedefs of an arm's results, with its changes to objects replayed."""
        arm = self._arms[position]
        in_place = {s: v for s, v in arm.changes.items() if not isinstance(s.holder, CellHolder)}
        for changed, value in in_place.items():
            changed.set(value)
        treedefs = {
            slot: treedef_of(values[position])
            for slot, values in held.items()
            if values[position] is not UNSET
            and not (slot and arm.has_returned and self._dies_with_return(slot))
        }
        if in_place:
            self._before.undo()
        return Path(treedefs, arm.aliases)

    def _join(self, slot: Slot | None, held: list[Any], paths: list[Path]) -> TreeDef | None:
        for arm, value in zip(self._arms, held, strict=True):
            if (
                slot
                and value is UNSET
                and not (slot.variable and (arm.has_jumped or slot.variable == RESULT))
            ):
                leave_unset(
                    slot,
                    "is set on only some paths through a run-time branch or loop",
                    "Give it a value before that, or on every path.",
                )
                return None
        present = [treedef for path in paths if (treedef := path.treedefs.get(slot))]
        if len(present) < 2:
            return present[0].live_out(self._before) if present else None
        try:
            return join(*present)
        except Mismatch:
            if slot is None:
                raise CompileError(
                    "this chooses at run time between {} and {}".format(*map(sketch, held)),
                    "Give both sides the same kind of value, or use an `if` statement.",
                ) from None
            leave_mismatched(slot, *held)
            return None

    def _dies_with_return(self, slot: Slot) -> bool:
        name = slot.variable
        return bool(
            name
            and name != RESULT
            and not is_flag(name)
            and self._site
            and name not in self._site.captured
        )

    def _yield(self, treedefs: dict[Slot | None, TreeDef], paths: list[Path]) -> list[Any]:
        for arm, path in zip(self._arms, paths, strict=True):
            with current().inside(arm.scope):
                yielded: list[Any] = []
                for slot, treedef in treedefs.items():
                    source = path.treedefs.get(slot)
                    yielded += (
                        treedef.flatten(source) if source else map(poison, treedef.mlir_types())
                    )
                create("scf.yield", yielded)
        if not yielded:
            return []
        # An operation's results are fixed when it is made, and only now are they known.
        operation = create("scf.if", [raw(self._condition)], [m.type for m in yielded], regions=2)
        for old, new in zip(self._operation.regions, operation.regions, strict=True):
            old.blocks[0].append_to(new)
        self._operation.erase()
        return list(operation.results)
