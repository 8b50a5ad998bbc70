"""The mutable objects that are reachable from some variables, and were made during the trace."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Container, Iterable, Iterator
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from nvdsl.frontend.captured_state.holders import (
    AttributesHolder,
    CellHolder,
    ClassHolder,
    Holder,
    PublicAttributesHolder,
    items_holder,
)
from nvdsl.language.core import kinds


class ObjectGraph:
    """The walk stops at the ids in `captured`, and enters iterators only with `into_iterators`."""

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        captured: Container[int],
        into_iterators: bool = False,
    ) -> None:
        self.holders: list[Holder] = []
        self.objects: dict[int, Any] = {}
        #: The objects of unknown kinds, each with the variable that leads to it.
        self.untracked: list[tuple[str, Any]] = []
        self._into_iterators = into_iterators
        pending = list(roots)
        # Breadth first, so that each object is labelled by the nearest variable.
        for label, value in pending:
            if id(value) in self.objects or id(value) in captured:
                continue
            self.objects[id(value)] = value
            if type(value) is FunctionType and kinds.is_users_function(value):
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                pending += [(name, cell) for name, cell in cells if name[0] != "@"]
            pending += [(label, p) for p in self._parts(label, value) if not kinds.is_constant(p)]

    def _add(self, holder: Holder) -> list[Any]:
        self.holders.append(holder)
        return holder.parts()

    def _parts(self, label: str, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is CellType:
            return self._add(CellHolder(value, label))
        if kinds.is_constant(value) or (
            isinstance(value, ModuleType) and value.__name__ in sys.modules
        ):
            return ()
        if (parts := kinds.wrapped_by(value)) is not None:
            is_made = kind is functools.partial or (kind is FunctionType and value.__closure__)
            return *parts, *(self._add(AttributesHolder(value, label)) if is_made else ())
        if kind is FunctionType:
            return value.__kwdefaults__, *self._add(AttributesHolder(value, label))
        if function := kinds.decorated_by(value):
            return function, *self._add(PublicAttributesHolder(value, label))
        if isinstance(value, type):
            return kind, *value.__bases__, *self._add(ClassHolder(value, label))
        items = items_holder(value, label)
        if kinds.is_plain(kind):
            parts = (
                self._add(items) if items else value if isinstance(value, tuple | frozenset) else ()
            )
            has_attributes = kind.__dictoffset__ or kinds.slots_of(kind)
            return (
                kind,
                *parts,
                *(self._add(AttributesHolder(value, label)) if has_attributes else ()),
            )
        if items and not isinstance(value, kinds.CONTAINERS):
            return self._add(items)
        if self._into_iterators and isinstance(value, Iterator):
            return _held_by(value)
        self.untracked.append((label, value))
        return ()


def _held_by(iterator: Iterator[Any]) -> Iterator[Any]:
    for part in gc.get_referents(iterator):
        if isinstance(part, FrameType):
            # In Python 3.10 a generator's variables belong to its frame.
            outside = {id(part.f_globals), id(part.f_builtins), id(part.f_back)}
            yield from (each for each in gc.get_referents(part) if id(each) not in outside)
        else:
            yield part
