"""The mutable Python state that a function can reach.

A trace runs each branch and loop body once, so it must see all that they change; and a launch must
see whether anything that the trace read has changed since.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from nvdsl.language.moulds import same

Contents = dict[Any, Any]

_ATOMS = (int, float, str, bytes, type(None), range, np.generic, np.dtype)
_LIBRARIES = {
    *sys.stdlib_module_names,
    "numpy",
    "ml_dtypes",
    "torch",
    "jax",
    "cupy",
    "pytest",
    "_pytest",
}
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "replace"}


class Holder:
    """A mutable object, seen as a table of the things in it."""

    can_be_written = True

    def __init__(self, owner: Any, label: str) -> None:
        self.owner, self.label = owner, label

    def read(self) -> Contents:
        return dict(self.owner)

    def write(self, contents: Contents) -> None:
        self.owner.clear()
        self.owner.update(contents)

    def holds(self, contents: Contents) -> bool:
        now = self.read()
        return len(now) == len(contents) and all(
            k in now and same(v, now[k]) for k, v in contents.items()
        )


class CellHolder(Holder):
    def read(self) -> Contents:
        try:
            return {None: self.owner.cell_contents}
        except ValueError:
            return {}

    def write(self, contents: Contents) -> None:
        self.owner.cell_contents = contents.get(None)
        if not contents:
            del self.owner.cell_contents


class _ListHolder(Holder):
    def read(self) -> Contents:
        return dict(enumerate(self.owner))

    def write(self, contents: Contents) -> None:
        self.owner[:] = contents.values()


class NamesHolder(Holder):
    """Some of the names of a module, a class or an instance, present or not."""

    can_be_written = False

    def __init__(self, owner: Mapping[str, Any], label: str) -> None:
        super().__init__(owner, label)
        self.names: set[str] = set()

    def read(self) -> Contents:
        return {name: self.owner[name] for name in self.names if name in self.owner}


class AttributesHolder(Holder):
    def read(self) -> Contents:
        slots = (
            name
            for kind in type(self.owner).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, MemberDescriptorType) and not name.startswith("__")
        )
        present = {name: getattr(self.owner, name) for name in slots if hasattr(self.owner, name)}
        return present | getattr(self.owner, "__dict__", {})

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.owner, name)
        for name, value in contents.items():
            object.__setattr__(self.owner, name, value)


class FunctionHolder(Holder):
    """What a reloading notebook replaces in a function that keeps its identity."""

    can_be_written = False

    def read(self) -> Contents:
        return {"code": self.owner.__code__, "defaults": self.owner.__defaults__}

    def holds(self, contents: Contents) -> bool:
        function = self.owner
        return (
            function.__code__ is contents["code"] and function.__defaults__ is contents["defaults"]
        )


class _OpaqueHolder(Holder):
    """A set, an array or an iterator: a change to it can be noticed, but not undone."""

    can_be_written = False

    def read(self) -> Contents:
        owner = self.owner
        if isinstance(owner, np.ndarray | bytearray):
            return {"bytes": np.asarray(owner).tobytes()}
        if not isinstance(owner, Iterator):
            return dict(enumerate(owner))
        frame = getattr(owner, "gi_frame", None)
        position = repr(owner) if isinstance(owner, itertools.count) else frame and frame.f_lasti
        inner = dict(enumerate(gc.get_referents(owner)))
        return {"left": operator.length_hint(owner), "position": position, **inner}


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in _LIBRARIES or (
        package == "nvdsl" and not (module or "").startswith("nvdsl.ops")
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[dict[str, int], frozenset[str]]:
    """The outer variables that code uses, each with a line, and all the names that it mentions."""
    variables: dict[str, int] = {}
    mentioned = set(code.co_names)
    for instruction in dis.get_instructions(code):
        is_free = instruction.opname == "LOAD_DEREF" and instruction.argval in code.co_freevars
        if is_free or instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            line = instruction.positions and instruction.positions.lineno
            variables.setdefault(instruction.argval, line or code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_variables, inner_mentioned = names_in(constant)
            own = {*code.co_varnames, *code.co_cellvars}
            variables = {n: line for n, line in inner_variables.items() if n not in own} | variables
            mentioned |= inner_mentioned
    return variables, frozenset(mentioned)


class Reach:
    """The holders that can be reached from some objects, leaving out those of `beyond`."""

    def __init__(self, roots: Iterable[tuple[str, Any]], beyond: Reach | None = None) -> None:
        self.holders: list[Holder] = []
        #: How many references to each object were met, by its id.
        self.visits: collections.Counter[int] = collections.Counter()
        self._beyond = beyond.visits if beyond else None
        self._kept_alive: list[Any] = []
        self._namespaces: dict[int, NamesHolder] = {}
        self._attribute_tables: list[NamesHolder] = []
        self._mentioned: set[str] = set()
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            # An attribute can be read only by code that names it, and more code keeps being found.
            reflects = not self._mentioned.isdisjoint(_REFLECTION)
            for table in self._attribute_tables:
                special = (
                    n
                    for n, v in table.owner.items()
                    if n[:2] == "__" and isinstance(v, FunctionType)
                )
                self._watch(table, table.owner.keys() if reflects else [*self._mentioned, *special])

    def _watch(self, table: NamesHolder, names: Iterable[str]) -> None:
        for name in set(names) - table.names:
            table.names.add(name)
            if name in table.owner:
                self._pending.append((f"{table.label}.{name}".lstrip("."), table.owner[name]))

    def _add(self, holder: Holder) -> None:
        self.holders.append(holder)
        if isinstance(holder, _OpaqueHolder) and not isinstance(holder.owner, Iterator):
            return
        self._pending += [
            (holder.label, part) for part in holder.read().values() if not isinstance(part, _ATOMS)
        ]

    def _add_attributes(self, namespace: Mapping[str, Any], label: str) -> None:
        table = NamesHolder(namespace, label)
        self.holders.append(table)
        self._attribute_tables.append(table)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, _ATOMS) or (self._beyond is not None and id(value) in self._beyond):
            return
        self.visits[id(value)] += 1
        if self.visits[id(value)] > 1:
            return
        self._kept_alive.append(value)
        if isinstance(value, CellType):
            self._add(CellHolder(value, label))
        elif isinstance(value, list):
            self._add(_ListHolder(value, label))
        elif isinstance(value, dict):
            self._add(Holder(value, label))
        elif isinstance(value, set | collections.deque | bytearray | np.ndarray | Iterator):
            self._add(_OpaqueHolder(value, label))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif parts := _parts_of(value):
            self._pending += [(label, part) for part in parts]
        elif isinstance(value, ModuleType | type):
            self._visit_namespace(label, value)
        elif not type(value).__module__.startswith("nvdsl.") or not _is_library(
            type(value).__module__
        ):
            self._visit_instance(label, value)

    def _visit_function(self, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            return
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._pending += [(name, cell) for name, cell in cells if not name.startswith("@")]
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._pending += [("a default argument", default) for default in defaults]
        if self._beyond is None:
            self.holders.append(FunctionHolder(function, function.__name__))
            variables, mentioned = names_in(code)
            self._mentioned |= mentioned
            if id(function.__globals__) not in self._namespaces:
                self._namespaces[id(function.__globals__)] = table = NamesHolder(
                    function.__globals__, ""
                )
                self.holders.append(table)
            self._watch(
                self._namespaces[id(function.__globals__)], variables.keys() - set(code.co_freevars)
            )

    def _visit_namespace(self, label: str, value: ModuleType | type) -> None:
        if self._beyond is None and not _is_library(
            value.__module__ if isinstance(value, type) else value.__name__
        ):
            self._add_attributes(vars(value), label)
            self._pending += [(label, base) for base in getattr(value, "__bases__", ())]

    def _visit_instance(self, label: str, value: Any) -> None:
        self._pending.append((label, type(value)))
        if self._beyond is None and hasattr(value, "__dict__"):
            self._add_attributes(vars(value), label)
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            self._add(AttributesHolder(value, label))


def _parts_of(value: Any) -> Iterable[Any]:
    """What an object that cannot itself change refers to."""
    if isinstance(value, tuple | frozenset):
        return [type(value), *value]
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(owner := getattr(value, "__self__", None), list | dict | set):
        return [owner]
    # Kernels and helpers, static and class methods, and functools' caches.
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else ()
