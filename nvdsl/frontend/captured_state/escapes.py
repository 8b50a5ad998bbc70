"""Follows an object that escapes: it is passed on, so the bytecode does not show what reads it.

Any attribute that any of the captured code names may then be read from it.
"""

from __future__ import annotations

import argparse
import functools
import logging
import os
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.captured_state import function_bodies, implicit_calls, paths, untracked
from nvdsl.frontend.captured_state.arrays import LAYOUT, is_tensor
from nvdsl.frontend.captured_state.holders import (
    UNSET,
    AttributesHolder,
    CacheHolder,
    GeneratorHolder,
    Holder,
    NamesHolder,
    PathsHolder,
    items_holder,
)
from nvdsl.frontend.captured_state.implicit_calls import (
    is_torch_module,
    is_torchs_own,
    special_methods,
)
from nvdsl.frontend.captured_state.namespaces import Tables
from nvdsl.frontend.captured_state.uses import ANY, COMPARED
from nvdsl.frontend.captured_state.worklist import (
    REFUSED,
    Blame,
    Escaped,
    Worklist,
    is_library_module,
)
from nvdsl.language.core import kinds
from nvdsl.language.printing.printf import has_run_time_part

_LOG_LEVEL = ("level", "disabled", "getEffectiveLevel()", "manager.disable")
_RANDOM = ("random", "numpy.random", "numpy.random.mtrand")


def escape(walk: Worklist, value: Any, label: str, blame: Blame) -> None:
    kind = type(value)
    if id(value) in REFUSED:
        if blame:
            raise untracked.hides_names(label, blame)
    elif kind is MethodType and kinds.is_users_function(value.__func__):
        paths.call_method(walk, value.__func__, value.__self__, label, blame)
    elif isinstance(value, logging.Logger):
        walk.namespaces.hold(PathsHolder(value, label)).names.update(_LOG_LEVEL)
    elif (parts := kinds.wrapped_by(value)) is not None or kinds.is_constant(value):
        walk.note_builtin(
            getattr(value, "__name__", kind.__name__) if callable(value) else "", blame
        )
        walk.use_all(parts or (), label, blame)
        if parts is not None and type(owner := getattr(value, "__self__", 0)).__module__ in _RANDOM:
            walk.namespaces.hold(GeneratorHolder(owner, label))
    elif kind is FunctionType or kinds.decorated_by(value):
        _escape_function(walk, value, label, blame)
    elif kind is kinds.Cache:
        walk.use(value.__wrapped__, (), label, blame)
        walk.namespaces.hold(CacheHolder(value, label))
        _use_cached_results(walk, value, label, blame, None)
    elif isinstance(value, ModuleType):
        expose(walk, value, label, blame, [] if is_library_module(value) else ["__getattr__"])
    elif isinstance(value, type):
        expose(walk, value, label, blame, special_methods(value) + special_methods(kind))
        walk.use_all(vars(value).get("_member_map_", {}).values(), label, blame)
    else:
        _escape_instance(walk, value, label, blame)


def _escape_instance(walk: Worklist, value: Any, label: str, blame: Blame) -> None:
    kind = type(value)
    if holder := items_holder(value, label):
        parts = walk.namespaces.hold(holder).parts()
        for key, item in holder.read().items() if isinstance(value, dict | list) else ():
            if type(key) in kinds.ATOMS:
                walk.use(item, (), f"{label}[{key!r}]", blame)
        walk.use_all(parts, label, blame)
    elif isinstance(value, tuple | frozenset):
        walk.use_all(value, label, blame)
    if value is os.environ:
        return walk.note_builtin("environ", blame)
    if blame and walk.arrays.add(value, label):
        if is_tensor(value):
            walk.namespaces.hold(PathsHolder(value, label)).names.update(LAYOUT)
            expose(walk, value, label, blame, implicit_calls.methods_of_instances(kind))
        return
    if not kinds.is_plain(kind):
        if (
            blame
            and not untracked.is_log(value)
            and (holder is None or isinstance(value, kinds.CONTAINERS))
        ):
            raise untracked.refusal(value, label, blame)
        return
    names = [*implicit_calls.methods_of_instances(kind), "_value_"]
    if implicit_calls.is_model(kind, walk.entry.__name__):
        walk.models[id(value)] = label
        names = [name for name in names if name != "__call__"]
        # One of PyTorch's lists of layers reads whatever it holds.
        names += [ANY] if is_torchs_own(kind, "__iter__") else []
    expose(walk, value, label, blame, names)
    # `==` and `repr` read these.
    fields = [*getattr(kind, "__match_args__", ()), *getattr(kind, "__dataclass_fields__", ())]
    fields += vars(value) if isinstance(value, SimpleNamespace) else ()
    look_up(walk, value, [(name, None) for name in fields], label, None)


def _escape_function(walk: Worklist, function: Any, label: str, blame: Blame) -> None:
    marks = vars(function)
    if any(name[0] != "_" for name in marks):
        expose(walk, function, label, blame, [])
    elif type(function) is FunctionType:
        walk.namespaces.hold(AttributesHolder(function, label))
    walk.use(marks.get("__wrapped__"), (), label, blame)
    if type(function) is FunctionType:
        function_bodies.follow(walk, function, blame)
        return
    walk.decorated.add(id(function.__wrapped__))
    for instance in marks.get("_bound", ()):
        paths.call_method(walk, function, instance, label, blame)


def _use_cached_results(
    walk: Worklist, cache: Any, label: str, blame: Blame, misses: int | None
) -> None:
    """An object that a cache gives again and again may be changed between launches."""
    now = cache.cache_info().misses
    walk.later.append(functools.partial(_use_cached_results, walk, cache, label, blame, now))
    for result in kinds.cached_by(cache) if now != misses else ():
        if misses is not None and has_run_time_part(result):
            raise CompileError(
                f"`{label}` keeps a run-time value in its cache",
                "Take the cache off, and keep the value in a variable.",
            )
        if untracked.has_only_attributes(result):
            walk.escaped.append(Escaped(result, f"{label}(...)", blame, is_foreign=True))
        elif not (isinstance(result, tuple) and all(map(kinds.is_constant, result))):
            walk.use(result, (), f"{label}(...)", blame)


def expose(walk: Worklist, value: Any, label: str, blame: Blame, implicit: list[str]) -> None:
    walk.escaped.append(Escaped(value, label, blame))
    names = [(name, None if name in implicit_calls.TEXTS else blame) for name in implicit]
    look_up(walk, value, names, label, blame)


def look_up(
    walk: Worklist, value: Any, names: list[tuple[str, Blame]], label: str, escaped_at: Blame
) -> None:
    """Takes attributes of an object that has escaped. `super()` may reach any class's."""
    if is_library_module(value):
        for name, blame in names:
            paths.library_attribute(
                walk, value, (name,), label, escaped_at and blame, is_guess=True
            )
        return
    own, classes = walk.namespaces.tables(value, label, is_tensor(value)) or Tables([], [])
    is_torchs = is_torch_module(type(value))
    for name, blame in names:
        blame = escaped_at and blame
        if name == COMPARED:
            if not isinstance(value, SimpleNamespace | argparse.Namespace):
                continue
            name, blame = ANY, None
        if name == ANY or (is_torchs and name[0] != "_" and is_torchs_own(type(value), name)):
            if walk.is_new(id(value), ANY, not blame):
                _look_up_all(walk, value, own, classes, label, blame)
            continue
        for table in own:
            walk.use(table.watch(name), (), f"{label}.{name}", blame)
        for table in classes:
            if (member := table.watch(name)) is not UNSET:
                paths.class_member(walk, value, member, (name,), label, blame)


def take_as_paths(
    walk: Worklist, value: Any, names: list[tuple[str, Blame]], label: str, escaped_at: Blame
) -> None:
    present = {ANY, *dir(value)} if names else set()
    for name, blame in names:
        if name in present:
            walk.use(value, (name,), label, escaped_at and blame)


def _look_up_all(
    walk: Worklist,
    value: Any,
    own: list[NamesHolder],
    classes: list[NamesHolder],
    label: str,
    blame: Blame,
) -> None:
    for table in own:
        walk.namespaces.hold(Holder(table.owner, label))
    names = (n for table in own + classes for n in table.owner if n[:2] != "__")
    look_up(walk, value, [(n, blame) for n in names if n[:4] != "_abc"], label, blame)
