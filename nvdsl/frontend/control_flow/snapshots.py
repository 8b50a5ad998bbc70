"""Snapshots of variables and objects, to find and undo what a traced region changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.holders import (
    UNSET,
    AttributesHolder,
    CacheHolder,
    CellHolder,
    Contents,
    Holder,
    NamesHolder,
)
from nvdsl.frontend.captured_state.walk import CapturedState
from nvdsl.frontend.control_flow.aliases import Aliases
from nvdsl.frontend.control_flow.object_graph import ObjectGraph
from nvdsl.frontend.debugger.breakpoints import Breakpoints
from nvdsl.ir.trace import current, user_place
from nvdsl.language.core import kinds
from nvdsl.language.core.pytrees import same
from nvdsl.language.core.values import describe
from nvdsl.language.printing.printf import has_run_time_part


class Slot(NamedTuple):
    """A place for one object: a variable, an element or an attribute."""

    holder: Holder
    key: Any
    #: The variable's name, if it is one of the traced function's own.
    variable: str | None = None

    def get(self) -> Any:
        value = self.holder.read().get(self.key, UNSET)
        return self.default() if value is UNSET else value

    def default(self) -> Any:
        """What Python reads while the slot is empty: a class's value for its instances."""
        if type(self.holder) is not AttributesHolder:
            return UNSET
        kind = type(self.holder.owner)
        owner = next((base for base in kind.__mro__ if self.key in vars(base)), None)
        if owner is None or hasattr(type(value := vars(owner)[self.key]), "__get__"):
            return UNSET
        python_state().defaults[kind, self.key] = value, user_place()
        return value

    def set(self, value: Any) -> None:
        contents = self.holder.read()
        contents[self.key] = value
        if value is UNSET:
            del contents[self.key]
        self.holder.write(contents)

    @property
    def can_be_unset(self) -> bool:
        """Whether every read of the empty slot is sure to end the trace."""
        if not isinstance(self.holder, AttributesHolder):
            return isinstance(self.holder, CellHolder)
        owner = self.holder.owner
        falls_back = isinstance(owner, type) or kinds.defines(type(owner), self.key)
        return not (falls_back or python_state().captured.handles_missing)

    @property
    def name(self) -> str:
        return self.key if isinstance(self.holder, AttributesHolder) else self.holder.label


@dataclass
class PythonState:
    """What a trace knows about Python's objects, across all its function calls."""

    captured: CapturedState
    aliases: Aliases = field(default_factory=Aliases)
    #: Why each variable was left unset, for the error if it is read.
    reasons: dict[str, tuple[str, str, Place]] = field(default_factory=dict)
    #: Class attributes that a merge has copied into an instance.
    defaults: dict[tuple[type, str], tuple[Any, Place]] = field(default_factory=dict)
    #: The kernel and the helpers that have been called.
    entered: set[object] = field(default_factory=set)
    #: None unless the code that it can reach names `breakpoint`.
    breakpoints: Breakpoints | None = None

    def check(self) -> None:
        self.aliases.check()
        for (kind, name), (value, place) in self.defaults.items():
            if not same(getattr(kind, name, UNSET), value):
                raise CompileError(
                    f"`{kind.__name__}.{name}` is changed, and whether an instance has its own "
                    f"`{name}` is decided here at run time",
                    f"Set `{name}` in __init__.",
                    place,
                )

    def watch(self, root: Any) -> Callable[[], str | None]:
        """Returns a function that names any object reachable from `root` that has since changed."""
        graph = ObjectGraph([("self", root)], self.captured.objects)
        before = [(holder, holder.read()) for holder in graph.holders]
        return lambda: next((h.label for h, held in before if not h.holds(held)), None)


def python_state() -> PythonState:
    return current().python_state


class Snapshot:
    """Every variable and reachable object, as they were before a region was traced.

    `used` names what the region reads, as `variable` or `variable.attribute`. `others` are the
    variables that have no cell, since they belong to a lambda or a comprehension.
    """

    def __init__(
        self,
        cells: Mapping[str, CellType],
        own: Iterable[str],
        used: Iterable[str],
        others: Mapping[str, Any],
    ) -> None:
        self._python = known = python_state()
        known.check()
        known.captured.update()
        self._graph = ObjectGraph([*cells.items(), *others.items()], known.captured.objects)
        if self._graph.untracked:
            roots = [*(_root(path, cells) for path in used), *others.items()]
            for name, value in ObjectGraph(roots, known.captured.objects).untracked:
                raise _untracked(name, value)
        names = {id(cells[name]): name for name in own if name in cells}
        self._before = [(holder, holder.read()) for holder in self._graph.holders]
        self._outside = {holder: holder.read() for holder in known.captured.holders}
        self.aliases = known.aliases.table
        self.variables = {
            names[id(holder.owner)]: Slot(holder, None, names[id(holder.owner)])
            for holder in self._graph.holders
            if id(holder.owner) in names
        }
        self._slots = {slot.holder: slot for slot in self.variables.values()}

    def __contains__(self, key: object) -> bool:
        """Whether the object with this id is older than the region."""
        return key in self._graph.objects or key in self._python.captured.objects

    def attributes_of(self, instance: Any) -> list[Slot]:
        held = (pair for pair in self._before if pair[0].owner is instance)
        return [Slot(holder, key) for holder, contents in held for key in contents]

    def changes(self) -> dict[Slot, Any]:
        """What each slot that has changed holds now."""
        self._python.check()
        for holder, first in self._python.captured.holders.items():
            if not holder.holds(contents := self._outside.get(holder, first)):
                self._refuse_outside_change(holder, contents)
        changes = {}
        for holder, contents in self._before:
            if holder.holds(contents):
                continue
            now = holder.read()
            keeps_shape = isinstance(holder, CellHolder | AttributesHolder) or (
                len(now) == len(contents) and all(map(same, now, contents))
            )
            if not (holder.can_be_written and keeps_shape):
                fixed = "size and order are" if holder.can_be_written else "contents are"
                raise _changed(
                    holder.label, f"{describe(holder.owner)} whose {fixed} fixed at compile time"
                )
            for key in contents | now:
                if not same(value := now.get(key, UNSET), contents.get(key, UNSET)):
                    slot = self._slots.get(holder) or Slot(holder, key)
                    changes[slot] = slot.default() if value is UNSET else value
        return changes

    def _refuse_outside_change(self, holder: Holder, contents: Contents) -> None:
        if isinstance(holder, CacheHolder) and holder.limit:
            return  # It may have dropped an entry, and made it again.
        if not isinstance(holder, NamesHolder):
            raise _changed(holder.label, "which lives outside the kernel")
        for name, old in contents.items():
            new = holder.get(name)
            # Python fills in a submodule or a cached property at its first use.
            is_lazy = isinstance(new, ModuleType) or name in self._python.captured.cached_names
            if not same(old, new) and (old is not UNSET or not is_lazy or has_run_time_part(new)):
                label = f"{holder.label}.{name}".lstrip(".")
                raise _changed(label, "which lives outside the kernel")

    def undo(self) -> None:
        for holder, contents in self._before:
            if not holder.holds(contents):
                holder.write(contents)
        self._python.aliases.table = self.aliases


def _root(path: str, cells: Mapping[str, CellType]) -> tuple[str, Any]:
    """For `name.attribute`: the attribute if reading it runs no code, else the variable."""
    name, _, attribute = path.partition(".")
    value = CellHolder(cells[name], name).read().get(None) if name in cells else None
    kind: Any = type(value)
    members = (vars(base).get(attribute) for base in kind.__mro__)
    runs_code = any(
        inspect.isdatadescriptor(m) and not inspect.ismemberdescriptor(m) for m in members
    )
    has_hooks = not all(
        isinstance(hook, WrapperDescriptorType)
        for hook in (kind.__getattribute__, kind.__setattr__, kind.__delattr__)
    )
    if kinds.is_record(kind) and not (runs_code or has_hooks):
        own = kinds.attributes_of(value)
        return (path, own[attribute]) if attribute in own else (name, value)
    return name, value


def _changed(name: str, what: str) -> CompileError:
    return CompileError(
        f"this run-time branch or loop changes `{name}`, {what}",
        "Python runs its body once, while compiling. Keep run-time state in the kernel's own "
        "variables, or unroll the loop with nv.unroll.",
    )


def _untracked(name: str, value: Any) -> CompileError:
    return CompileError(
        f"this run-time branch or loop uses or changes `{name}`, which is or holds "
        f"{describe(value)}, whose changes nvdsl cannot see",
        "Python runs its body once, while compiling. Before it, put what it needs in variables, a "
        "tuple, a list, a dict or a plain object.",
    )
