"""Follows what a captured function uses: its globals, closure, defaults and imports."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import sys
from types import FunctionType
from typing import Any

from nvdsl.frontend.captured_state import paths
from nvdsl.frontend.captured_state.holders import UNSET, CellHolder, Holder
from nvdsl.frontend.captured_state.uses import Path, uses_in
from nvdsl.frontend.captured_state.worklist import Blame, Worklist, package_of
from nvdsl.language.core import kinds

#: A small package of helpers is followed whole, and one like SymPy only at its edge.
_MAX_INSTALLED_FUNCTIONS = 64


def follow(walk: Worklist, function: FunctionType, blame: Blame) -> None:
    if walk.is_installed(function) and id(function) not in walk.decorated:
        walk.installed_functions += 1
        if walk.installed_functions > _MAX_INSTALLED_FUNCTIONS:
            return
    code, spaces, uses = function.__code__, walk.namespaces, uses_in(function.__code__)
    at = functools.partial(walk.blame_for, function, blame=blame)
    spaces.field(function, "__code__", function.__name__)
    _use_defaults(walk, function, blame)
    walk.handles_missing |= uses.handles_missing
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if at(0) and package_of(function) != "nvdsl" and not any(name[0] == "@" for name in cells):
        walk.functions[id(function)] = uses.introspects
        walk.type_testing_code |= uses.type_testing_code
    walk.mention(uses.stored, None)
    for attribute, line in uses.attributes.items():
        walk.mention([attribute], at(line))
    for variable, path, line in uses.globals:
        value = spaces.table(function.__globals__, "").watch(variable)
        if value is UNSET and not _is_pythons(value := vars(builtins).get(variable)):
            spaces.table(vars(builtins), "builtins").watch(variable)
        walk.use(value, path, variable, at(line))
    for variable, path, line in uses.cells:
        if variable[0] != "@":
            walk.objects[id(cells[variable])] = cells[variable]
            value = spaces.hold(CellHolder(cells[variable], variable)).read().get(None)
            walk.use(value, path, variable, at(line))
    for module, path, line in uses.imports:
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name(module, function.__globals__.get("__package__"))
        _import(walk, module, path, at(line))


def _use_defaults(walk: Worklist, function: FunctionType, blame: Blame) -> None:
    code, name = function.__code__, function.__name__
    values = walk.namespaces.field(function, "__defaults__", name) or ()
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], values[::-1], strict=False))
    if code.co_kwonlyargcount and (
        named := walk.namespaces.field(function, "__kwdefaults__", name)
    ):
        defaults |= walk.namespaces.hold(Holder(named, name)).read()
    # A kernel's own defaults are arguments like any other.
    for parameter, default in defaults.items() if function is not walk.entry else ():
        paths.pass_argument(walk, function, parameter, default, parameter, blame)


def _import(walk: Worklist, name: str, path: Path, blame: Blame) -> None:
    if name not in sys.modules:
        walk.later.append(functools.partial(_import, walk, name, path, blame))
        return
    if not kinds.is_library(name):
        walk.namespaces.table(sys.modules, "sys.modules").watch(name)
    walk.use(sys.modules[name], path, name, blame)
    if not path and "." in name:
        _import(walk, name.rpartition(".")[0], (), blame)


def _is_pythons(builtin: Any) -> bool:
    return getattr(builtin, "__module__", None) == "builtins"
