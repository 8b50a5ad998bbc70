"""The holders of captured state: one for each container, and for each table of attributes."""

from __future__ import annotations

import enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from nvdsl.frontend.captured_state.holders import UNSET, FieldsHolder, Holder, NamesHolder
from nvdsl.frontend.captured_state.implicit_calls import TORCH_TABLES, is_torch_module
from nvdsl.language.core import kinds

H = TypeVar("H", bound=Holder)


class Tables(NamedTuple):
    """Where an object's attributes are looked for, in order."""

    own: list[NamesHolder]
    classes: list[NamesHolder]

    def defines(self, name: str) -> bool:
        return any(name in table.owner for table in self.own + self.classes)


class Namespaces:
    def __init__(self) -> None:
        self.holders: dict[tuple[type, int], Any] = {}

    def hold(self, holder: H) -> H:
        """Registers a holder. If its object already has one, that is returned."""
        known: H = self.holders.setdefault((type(holder), id(holder.owner)), holder)
        return known

    def table(self, owner: Any, label: str) -> NamesHolder:
        """The holder for a dict, or for a class's namespace."""
        if (key := (NamesHolder, id(owner))) not in self.holders:
            self.holders[key] = NamesHolder(
                vars(owner) if isinstance(owner, type) else owner, label
            )
        table: NamesHolder = self.holders[key]
        return table

    def field(self, owner: Any, name: str, label: str) -> Any:
        return self.hold(FieldsHolder(owner, label)).watch(name)

    def tables(self, value: Any, label: str, of_any_kind: bool = False) -> Tables | None:
        """None for an object that may also have state outside its attributes."""
        kind, own = type(value), []
        classes = (*value.__mro__, *kind.__mro__) if isinstance(value, type) else kind.__mro__
        if isinstance(value, (ModuleType, FunctionType, kinds.Cache)) or kinds.decorated_by(value):
            own = [vars(value)]
        elif not isinstance(value, type):
            if not (of_any_kind or kinds.is_plain(kind)):
                return None
            if kinds.is_users_class(kind) and not isinstance(value, tuple | enum.Enum):
                self.field(value, "__class__", label)
            if kind.__dictoffset__:
                own = [self.field(value, "__dict__", label)]
            if is_torch_module(kind):
                own += [self.table(own[0], label).watch(name) for name in TORCH_TABLES]
        return Tables(
            [self.table(table, label) for table in own if table is not UNSET],
            [self.table(base, base.__name__) for base in classes if kinds.is_users_class(base)],
        )
