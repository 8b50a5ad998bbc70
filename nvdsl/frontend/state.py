"""A function's variables, and the objects they reach, at the edge of a run-time branch or loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.reach import AttributesHolder, CellHolder, Contents, Holder, Reach
from nvdsl.language.moulds import mutable_groups, same
from nvdsl.language.tracing import current, user_place

#: What a variable or an attribute holds when it holds nothing.
UNSET: Any = object()


class Slot(NamedTuple):
    """A place for one object: a variable, an element or an attribute."""

    holder: Holder
    key: Any
    #: The variable's name, if it is one of the traced function's own.
    variable: str | None = None

    def get(self) -> Any:
        return self.holder.read().get(self.key, UNSET)

    def set(self, value: Any) -> None:
        contents = self.holder.read()
        contents[self.key] = value
        if value is UNSET:
            del contents[self.key]
        self.holder.write(contents)

    @property
    def can_be_unset(self) -> bool:
        return isinstance(self.holder, CellHolder | AttributesHolder)

    @property
    def name(self) -> str:
        return self.key if isinstance(self.holder, AttributesHolder) else self.holder.label


@dataclass
class Surroundings:
    """What one trace knows beyond any single function's frame."""

    #: The objects that were there before the trace, and outlive it.
    outside: Reach
    #: Why each variable was left unset, to be told if it is then read.
    reasons: dict[str, tuple[str, str, Place]] = field(default_factory=dict)
    _frozen: list[tuple[Holder, Contents, Place]] = field(default_factory=list)

    def freeze(self, groups: Iterable[Any]) -> None:
        for group in groups:
            holder = Reach([("", group)], beyond=Reach([])).holders[0]
            self._frozen.append((holder, holder.read(), user_place()))

    def check_frozen(self) -> None:
        for holder, contents, place in self._frozen:
            if not holder.holds(contents):
                raise CompileError(
                    f"which {type(holder.owner).__name__} a variable names is decided here at run "
                    "time, and it is then changed in place while it has another name too",
                    "Build a new one in place of changing it, or use an array from nv.local(...).",
                    place,
                )


def surroundings() -> Surroundings:
    known: Surroundings = current().keep(Surroundings, lambda: Surroundings(Reach([])))
    return known


class State:
    """A snapshot, taken before a region is traced."""

    def __init__(
        self, cells: Mapping[str, CellType], own: Iterable[str], arguments: Iterable[int]
    ) -> None:
        outside = surroundings().outside
        self._reach = Reach(cells.items(), beyond=outside)
        self._arguments = set(arguments)
        names = {id(cells[name]): name for name in own if name in cells}
        self._before = [(holder, holder.read()) for holder in self._reach.holders]
        self._outside = [(holder, holder.read()) for holder in outside.holders]
        self.variables = {
            names[id(holder.owner)]: Slot(holder, None, names[id(holder.owner)])
            for holder in self._reach.holders
            if id(holder.owner) in names
        }
        self._slots = {slot.holder: slot for slot in self.variables.values()}

    def changes(self) -> dict[Slot, Any]:
        """What each slot that has changed holds now."""
        for holder, contents in self._outside:
            if not holder.holds(contents):
                now = holder.read()
                name = next(
                    (k for k in [*contents, *now] if not same(contents.get(k), now.get(k))), ""
                )
                raise _changed(holder.label or name, "which lives outside the kernel")
        changes = {}
        for holder, contents in self._before:
            if holder.holds(contents):
                continue
            now = holder.read()
            keeps_shape = list(now) == list(contents) or isinstance(
                holder, CellHolder | AttributesHolder
            )
            if not (holder.can_be_written and keeps_shape):
                raise _changed(
                    holder.label,
                    f"a {type(holder.owner).__name__} whose size or order is fixed at compile time",
                )
            for key in contents | now:
                if not same(value := now.get(key, UNSET), contents.get(key, UNSET)):
                    changes[self._slots.get(holder) or Slot(holder, key)] = value
        return changes

    def undo(self) -> None:
        for holder, contents in self._before:
            if not holder.holds(contents):
                holder.write(contents)

    def guard_aliases(self, sources: Iterable[Any], merged: Any, previous: Any = None) -> None:
        """A merge copies a list or dataclass, so a change through another name would be lost."""
        kept = {id(group): group for group in mutable_groups(merged)}
        known, visits = surroundings(), self._reach.visits
        # The slot's own old value is the one reference that the merge replaces.
        replaced = {id(group) for group in mutable_groups(previous)} - self._arguments
        shared = [
            group
            for source in sources
            for group in mutable_groups(source)
            if id(group) not in kept
            and (visits[id(group)] > (id(group) in replaced) or id(group) in known.outside.visits)
        ]
        if shared:
            known.freeze([*shared, *kept.values()])


def _changed(name: str, what: str) -> CompileError:
    return CompileError(
        f"this run-time branch or loop changes `{name}`, {what}",
        "Python runs its body once, while compiling. Keep run-time state in the kernel's own "
        "variables, or unroll the loop with nv.unroll.",
    )
