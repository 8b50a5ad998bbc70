"""Follows a path that the bytecode spells out, such as `self.config.scale`, step by step."""

from __future__ import annotations

import enum
import functools
import itertools
import logging
from types import DynamicClassAttribute, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from nvdsl.frontend.captured_state.arrays import is_tensor
from nvdsl.frontend.captured_state.holders import UNSET, PathsHolder, items_holder
from nvdsl.frontend.captured_state.uses import ANY, Path, uses_in
from nvdsl.frontend.captured_state.worklist import (
    REFLECTING,
    REFUSED,
    Blame,
    Worklist,
    is_library_module,
)
from nvdsl.language.core import kinds

_LOGGING = ("debug", "info", "warning", "error", "critical", "exception", "log")


def step(walk: Worklist, value: Any, path: Path, label: str, blame: Blame) -> None:
    if type(value) is dict and path[0] == "get" and path[1:] and isinstance(path[1], tuple):
        path = path[1:]
    first, rest = path[0], path[1:]
    if is_library_module(value):
        library_attribute(walk, value, path, label, blame)
    elif kinds.is_constant(value):
        if isinstance(value, logging.Logger) and first not in _LOGGING:
            _watch_path(walk, value, path, label)
            walk.use(value, (), label, blame)
        walk.mention((name for name in path if name == ANY or name in REFLECTING), blame)
    elif isinstance(first, tuple) and (item := _item(walk, value, first[0], label)):
        walk.use(item[0], rest, f"{label}[{first[0]!r}]", blame)
    elif not (isinstance(first, str) and _attribute(walk, value, path, label, blame)):
        walk.mention(path, blame)
        walk.use(value, (), label, blame)


def _watch_path(walk: Worklist, value: Any, path: Path, label: str) -> bool:
    """Guards a library object's attribute, if the path leads to a plain value."""
    holder = PathsHolder(value, label)
    names = itertools.takewhile(lambda step: isinstance(step, str), path)
    for dotted in itertools.accumulate(names, "{}.{}".format):
        if holder.get(dotted) is not UNSET:
            walk.namespaces.hold(holder).watch(dotted)
            return True
    return False


def library_attribute(
    walk: Worklist, module: ModuleType, path: Path, label: str, blame: Blame, is_guess: bool = False
) -> None:
    if isinstance(name := path[0], str) and not module.__name__.startswith("nvdsl"):
        walk.note_builtin(name, blame)
        # NumPy imports a submodule when it is first named.
        value = getattr(module, name, None) if not is_guess else vars(module).get(name)
        if type(value) in (int, float, bool, str, type(None)) and not is_guess:
            if name in vars(module):
                walk.namespaces.table(vars(module), label).watch(name)
            else:
                _watch_path(walk, module, path, label)
        is_internal = not (isinstance(value, ModuleType) or id(value) in REFUSED)
        walk.use(value, path[1:], f"{label}.{name}", None if is_internal else blame)


def _item(walk: Worklist, value: Any, key: Any, label: str) -> tuple[Any] | None:
    if type(value) is dict and type(key) in kinds.ATOMS:
        return (walk.namespaces.table(value, label).watch(key),)
    if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
        if holder := items_holder(value, label):
            walk.namespaces.hold(holder)
        return (value[key],)
    return None


def _attribute(walk: Worklist, value: Any, path: Path, label: str, blame: Blame) -> bool:
    """Follows one attribute. Returns False if the object must escape instead."""
    name, rest = path[0], path[1:]
    tables = walk.namespaces.tables(value, label, kinds.is_plain_attribute(value, name))
    if tables is None:
        is_array = is_tensor(value) or isinstance(value, np.ndarray) or kinds.is_own(type(value))
        return not is_array and _watch_path(walk, value, path, label)
    if name == ANY or tables.defines("__getattribute__"):
        return False
    if isinstance(value, enum.EnumMeta) and name in value.__members__:
        walk.use(value[name], rest, f"{label}.{name}", blame)
        return True
    own = [member for table in tables.own if (member := table.watch(name)) is not UNSET]
    for member in own:
        walk.use(member, rest, f"{label}.{name}", blame)
    for table in tables.classes:
        if (member := table.watch(name)) is not UNSET:
            class_member(walk, value, member, path, label, blame)
            return True
    return bool(own) or not (tables.defines("__getattr__") or kinds.defines(type(value), name))


def class_member(
    walk: Worklist, value: Any, member: Any, path: Path, label: str, blame: Blame
) -> None:
    """Follows an attribute that is found on the object's class."""
    name, rest, is_class = path[0], path[1:], isinstance(value, type)
    inner = f"{label}.{name}"
    if not hasattr(type(member), "__get__"):
        return walk.use(member, rest, inner, blame)
    if isinstance(member, MemberDescriptorType) and not is_class:
        return walk.use(walk.namespaces.field(value, name, label), rest, inner, blame)
    if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
        return walk.use(getattr(value, name), rest, inner, blame)
    walk.mention(rest, blame)
    if isinstance(member, functools.cached_property):
        walk.cached_names.add(name)
    if isinstance(member, classmethod):
        call_method(walk, member.__func__, value if is_class else type(value), label, blame)
    elif isinstance(member, staticmethod) or (is_class and not kinds.defines(type(value), name)):
        if kinds.is_users_class(type(member)):
            walk.use(value, (), label, blame)
        walk.use(member, (), inner, None if isinstance(member, DynamicClassAttribute) else blame)
    elif type(member) in (property, functools.cached_property):
        for function in filter(None, kinds.wrapped_by(member) or ()):
            call_method(walk, function, value, label, blame)
    else:
        call_method(walk, member, value, label, blame)


def call_method(walk: Worklist, method: Any, receiver: Any, label: str, blame: Blame) -> None:
    function = kinds.decorated_by(method) or method
    walk.use(method, (), label, blame)
    code = function.__code__ if kinds.is_users_function(function) else None
    if code and code.co_argcount and "super" not in code.co_names:
        pass_argument(walk, function, code.co_varnames[0], receiver, label, blame)
    else:
        walk.use(receiver, (), label, blame)


def pass_argument(
    walk: Worklist, function: Any, parameter: str, value: Any, label: str, blame: Blame
) -> None:
    code = function.__code__
    walk.objects[id(value)] = value
    if parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return walk.use(value, (), label, blame)
    for variable, path, line in uses_in(code).locals:
        if variable == parameter:
            walk.use(value, path, label, walk.blame_for(function, line, blame))
