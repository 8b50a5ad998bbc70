"""Captured state: all that a kernel's code can use of what exists before it is traced.

The walk follows the paths that the bytecode spells out, such as `self.config.scale`, and watches
each step. What lies at a path's end escapes: any attribute that any of the code names may be taken
of it. Each use carries the place to blame for an object of an unknown kind, or None where such an
object is a library's own affair.
"""

from __future__ import annotations

import argparse
import builtins
import collections
import contextlib
import enum
import functools
import importlib.util
import inspect
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state import implicit_calls, untracked
from nvdsl.frontend.captured_state.arrays import LAYOUT, CapturedArrays, is_tensor
from nvdsl.frontend.captured_state.holders import (
    UNSET,
    AttributesHolder,
    CacheHolder,
    CellHolder,
    Contents,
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
from nvdsl.frontend.captured_state.namespaces import Namespaces, Tables
from nvdsl.frontend.captured_state.uses import ANY, COMPARED, Path, uses_in
from nvdsl.ir.trace import PACKAGE
from nvdsl.language.core import kinds
from nvdsl.language.printing.printf import has_run_time_part

Blame = Place | None

#: These read variables whose names are computed.
_REFUSED = {id(thing) for thing in (eval, exec, globals, locals, __import__, sys.modules)}
_REFUSED_NAMES = {"import_module", "_getframe", "currentframe", "__globals__", "__subclasses__"}
#: These read attributes whose names are computed.
_REFLECTING = {
    *("getattr", "hasattr", "vars", "__getattribute__"),
    *("asdict", "astuple", "attrgetter", "methodcaller"),
}
#: These may run an instance's constructors.
_COPYING = {"type", "__class__", "replace", "copy", "deepcopy"}
#: A small package of helpers is followed whole, and one like SymPy only at its edge.
_MAX_INSTALLED_FUNCTIONS = 64
_LOGGING = ("debug", "info", "warning", "error", "critical", "exception", "log")
_LOG_LEVEL = ("level", "disabled", "getEffectiveLevel()", "manager.disable")
_RANDOM = ("random", "numpy.random", "numpy.random.mtrand")


class Argument(NamedTuple):
    """A compile-time argument, or a compile-time member of one."""

    value: Any
    #: Its parameter's position, if it is the whole argument.
    position: int | None = None
    #: Whether `value` is the class of an argument that the trace makes again.
    is_class: bool = False


@dataclass
class _Escaped:
    value: Any
    label: str
    blame: Blame
    #: How many of the names that the code mentions have been looked up in it.
    names_done: int = 0
    #: Of an unknown kind, so that each name is taken as a path that is spelled out.
    is_foreign: bool = False


class Captured:
    def __init__(
        self, function: Any = None, arguments: Iterable[Argument] = (), read: Iterable[Any] = ()
    ) -> None:
        #: What each holder held when it was found.
        self.holders: dict[Holder, Contents] = {}
        self.objects: dict[int, Any] = {}
        #: The names that Python fills in at first use: cached properties.
        self.cached_names: set[str] = set()
        self.senses_absence = False
        self.arrays = CapturedArrays(read)
        #: The user's own functions, by id, and whether each inspects objects.
        self.functions: dict[int, bool] = {}
        #: Of those functions' code, what asks for a type or tests `is True`.
        self.inquiring: set[CodeType] = set()
        #: The labels of models, by id. What calling one runs is followed only if it is called.
        self.models: dict[int, str] = {}
        #: What only running the code has shown: a method of this class, and its arguments.
        self._learnt: list[tuple[Any, ...]] = []
        self._installed_functions = 0
        self._decorated = {id(function)}
        self._entry, self._arguments, self._spaces = function, list(arguments), Namespaces()
        self._pending: collections.deque[tuple[Any, Path, str, Blame]] = collections.deque()
        self._done: set[Any] = set()
        self._names: list[tuple[str, Blame]] = []
        self._escaped: list[_Escaped] = []
        #: Modules that are not imported yet, and caches: the trace may bring more to light there.
        self._later: list[Callable[[], None]] = []
        if function is not None:
            self._start(function, self._arguments)
            self._walk()

    @property
    def inspects(self) -> bool:
        """Whether code that is not rewritten asks what an object is."""
        undecorated = self.functions.keys() - self._decorated
        return bool(self.models) or any(map(self.functions.get, undecorated))

    def guarded(self) -> list[Holder]:
        """A launch need not look at random numbers, nor for attributes that nothing could miss."""
        ignored = (GeneratorHolder,) if self.senses_absence else (GeneratorHolder, AttributesHolder)
        return [holder for holder in self.holders if not isinstance(holder, ignored)]

    def again(self) -> Captured:
        """The same walk over what is there now."""
        captured = Captured(self._entry, self._arguments, self.arrays.read)
        for step, *arguments in self._learnt:
            step(captured, *arguments)
        return captured

    def watch(self, logger: logging.Logger) -> None:
        """For one that the code asks for by name."""
        self._learnt.append((Captured.watch, logger))
        self._use(logger, (), logger.name, None)
        self._walk()

    def call(self, model: Any, place: Place) -> None:
        self._learnt.append((Captured.call, model, place))
        label = self.models.get(id(model), "")
        # PyTorch's own code may call any layer inside.
        for name, part in model.named_modules() if is_torch_module(type(model)) else [("", model)]:
            names: list[tuple[str, Blame]] = [("__call__", place), ("forward", place)]
            self._look_up(part, names, f"{label}.{name}".rstrip("."), place)
        self._walk()

    def update(self) -> None:
        if self._later:
            later, self._later = self._later, []
            for look in later:
                look()
            self._walk()

    def _start(self, function: FunctionType, arguments: Iterable[Argument]) -> None:
        place = Place(function.__code__.co_filename, function.__code__.co_firstlineno)
        self._use(function, (), function.__name__, place)
        for value, position, is_class in arguments:
            if kinds.is_constant(value):
                continue
            if is_class:
                self.objects[id(value)] = value
                methods = implicit_calls.methods_of_instances(value)
                self._open(value, value.__name__, place, methods)
            elif position is None:
                self._use(value, (), "an argument", place)
            else:
                name = list(inspect.signature(function).parameters)[position]
                self._pass(function, name, value, name, place)

    def _walk(self) -> None:
        while self._pending or any(e.names_done < len(self._names) for e in self._escaped):
            while self._pending:
                value, path, label, blame = self._pending.popleft()
                if path:
                    self._step(value, path, label, blame)
                else:
                    self._escape(value, label, blame)
            for escaped in self._escaped:
                names, escaped.names_done = self._names[escaped.names_done :], len(self._names)
                look_up = self._take_as_paths if escaped.is_foreign else self._look_up
                look_up(escaped.value, names, escaped.label, escaped.blame)
        for holder in self._spaces.holders.values():
            if isinstance(holder, NamesHolder) or holder not in self.holders:
                self.holders[holder] = holder.read() | self.holders.get(holder, {})

    def _is_new(self, *key: Any) -> bool:
        count = len(self._done)
        self._done.add(key)
        return len(self._done) > count

    def _use(self, value: Any, path: Path, label: str, blame: Blame) -> None:
        if type(value) is str and "format" in path and re.search(r"{\w*\.", value):
            self._note("format", blame)
        if type(value) not in kinds.ATOMS and self._is_new(id(value), path, not blame):
            self.objects[id(value)] = value
            self._pending.append((value, path, label, blame))

    def _use_all(self, values: Iterable[Any], label: str, blame: Blame) -> None:
        for value in values:
            self._use(value, (), label, blame)

    def _mention(self, path: Iterable[Any], blame: Blame) -> None:
        for name in path:
            if isinstance(name, str) and self._is_new(name, not blame):
                self._names.append((name, blame))
                self._note(name, blame)

    def _note(self, name: str, blame: Blame) -> None:
        """What it means that code names a function of Python's."""
        if name in _REFUSED_NAMES and blame:
            raise untracked.hides_names(name, blame)
        if name in _REFLECTING:
            self._mention([ANY], blame)
        elif name in ("format", "format_map"):
            self._mention([ANY], None)
        elif name in ("eq", "ne", "contains", "__eq__", "__contains__", "repr"):
            self._mention([COMPARED], None)
        elif name in _COPYING:
            self._mention(implicit_calls.CONSTRUCTORS, None)
        elif name in ("environ", "getenv"):
            self._spaces.hold(Holder(os.environ, "os.environ"))

    def _blame(self, function: FunctionType, line: int, blame: Blame) -> Blame:
        is_ours = blame and not self._is_installed(function)
        return Place(function.__code__.co_filename, line) if is_ours else None

    def _is_installed(self, function: FunctionType) -> bool:
        """Whether it belongs to a package other than the kernel's own."""
        file = function.__code__.co_filename
        is_packaged = f"-packages{os.sep}" in file or file.startswith(PACKAGE)
        return is_packaged and _package(function) != _package(self._entry)

    # Paths

    def _step(self, value: Any, path: Path, label: str, blame: Blame) -> None:
        if type(value) is dict and path[0] == "get" and path[1:] and isinstance(path[1], tuple):
            path = path[1:]
        step, rest = path[0], path[1:]
        if _is_library_module(value):
            self._library_attribute(value, path, label, blame)
        elif kinds.is_constant(value):
            if isinstance(value, logging.Logger) and step not in _LOGGING:
                self._watch_path(value, path, label)
                self._use(value, (), label, blame)
            self._mention((name for name in path if name == ANY or name in _REFLECTING), blame)
        elif isinstance(step, tuple) and (item := self._item(value, step[0], label)):
            self._use(item[0], rest, f"{label}[{step[0]!r}]", blame)
        elif not (isinstance(step, str) and self._attribute(value, path, label, blame)):
            self._mention(path, blame)
            self._use(value, (), label, blame)

    def _watch_path(self, value: Any, path: Path, label: str) -> bool:
        """Has each launch read a library's attribute again, if the path leads to a plain value."""
        holder = PathsHolder(value, label)
        names = itertools.takewhile(lambda step: isinstance(step, str), path)
        for dotted in itertools.accumulate(names, "{}.{}".format):
            if holder.get(dotted) is not UNSET:
                self._spaces.hold(holder).watch(dotted)
                return True
        return False

    def _library_attribute(
        self, module: ModuleType, path: Path, label: str, blame: Blame, is_guess: bool = False
    ) -> None:
        if isinstance(name := path[0], str) and not module.__name__.startswith("nvdsl"):
            self._note(name, blame)
            # NumPy imports a submodule when it is first named.
            value = getattr(module, name, None) if not is_guess else vars(module).get(name)
            if type(value) in (int, float, bool, str, type(None)) and not is_guess:
                if name in vars(module):
                    self._spaces.table(vars(module), label).watch(name)
                else:
                    self._watch_path(module, path, label)
            is_own_affair = not (isinstance(value, ModuleType) or id(value) in _REFUSED)
            self._use(value, path[1:], f"{label}.{name}", None if is_own_affair else blame)

    def _item(self, value: Any, key: Any, label: str) -> tuple[Any] | None:
        if type(value) is dict and type(key) in kinds.ATOMS:
            return (self._spaces.table(value, label).watch(key),)
        if type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
            if holder := items_holder(value, label):
                self._spaces.hold(holder)
            return (value[key],)
        return None

    def _attribute(self, value: Any, path: Path, label: str, blame: Blame) -> bool:
        """Takes one step, and says whether that was all that the step can do to the object."""
        name, rest = path[0], path[1:]
        tables = self._spaces.tables(value, label, kinds.is_plain_attribute(value, name))
        if tables is None:
            is_array = (
                is_tensor(value) or isinstance(value, np.ndarray) or kinds.is_own(type(value))
            )
            return not is_array and self._watch_path(value, path, label)
        if name == ANY or tables.defines("__getattribute__"):
            return False
        if isinstance(value, enum.EnumType) and name in value.__members__:
            self._use(value[name], rest, f"{label}.{name}", blame)
            return True
        own = [member for table in tables.own if (member := table.watch(name)) is not UNSET]
        for member in own:
            self._use(member, rest, f"{label}.{name}", blame)
        for table in tables.classes:
            if (member := table.watch(name)) is not UNSET:
                self._member(value, member, path, label, blame)
                return True
        return bool(own) or not (tables.defines("__getattr__") or kinds.defines(type(value), name))

    def _member(self, value: Any, member: Any, path: Path, label: str, blame: Blame) -> None:
        """An attribute that an object has from a class."""
        name, rest, is_class = path[0], path[1:], isinstance(value, type)
        inner = f"{label}.{name}"
        if not hasattr(type(member), "__get__"):
            return self._use(member, rest, inner, blame)
        if isinstance(member, MemberDescriptorType) and not is_class:
            return self._use(self._spaces.field(value, name, label), rest, inner, blame)
        if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
            return self._use(getattr(value, name), rest, inner, blame)
        self._mention(rest, blame)
        if isinstance(member, functools.cached_property):
            self.cached_names.add(name)
        if isinstance(member, classmethod):
            self._call(member.__func__, value if is_class else type(value), label, blame)
        elif isinstance(member, staticmethod) or (
            is_class and not kinds.defines(type(value), name)
        ):
            if kinds.is_users_class(type(member)):
                self._use(value, (), label, blame)
            self._use(member, (), inner, None if isinstance(member, enum.property) else blame)
        elif type(member) in (property, functools.cached_property):
            for function in filter(None, kinds.wrapped_by(member) or ()):
                self._call(function, value, label, blame)
        else:
            self._call(member, value, label, blame)

    def _call(self, method: Any, receiver: Any, label: str, blame: Blame) -> None:
        function = kinds.decorated_by(method) or method
        self._use(method, (), label, blame)
        code = function.__code__ if kinds.is_users_function(function) else None
        if code and code.co_argcount and "super" not in code.co_names:
            self._pass(function, code.co_varnames[0], receiver, label, blame)
        else:
            self._use(receiver, (), label, blame)

    def _pass(self, function: Any, parameter: str, value: Any, label: str, blame: Blame) -> None:
        code = function.__code__
        self.objects[id(value)] = value
        if parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            return self._use(value, (), label, blame)
        for variable, path, line in uses_in(code).locals:
            if variable == parameter:
                self._use(value, path, label, self._blame(function, line, blame))

    # Escapes

    def _escape(self, value: Any, label: str, blame: Blame) -> None:
        kind = type(value)
        if id(value) in _REFUSED:
            if blame:
                raise untracked.hides_names(label, blame)
        elif kind is MethodType and kinds.is_users_function(value.__func__):
            self._call(value.__func__, value.__self__, label, blame)
        elif isinstance(value, logging.Logger):
            self._spaces.hold(PathsHolder(value, label)).names.update(_LOG_LEVEL)
        elif (parts := kinds.wrapped_by(value)) is not None or kinds.is_constant(value):
            self._note(getattr(value, "__name__", kind.__name__) if callable(value) else "", blame)
            self._use_all(parts or (), label, blame)
            if (
                parts is not None
                and type(owner := getattr(value, "__self__", 0)).__module__ in _RANDOM
            ):
                self._spaces.hold(GeneratorHolder(owner, label))
        elif kind is FunctionType or kinds.decorated_by(value):
            self._escape_function(value, label, blame)
        elif kind is kinds.Cache:
            self._use(value.__wrapped__, (), label, blame)
            self._spaces.hold(CacheHolder(value, label))
            self._use_results(value, label, blame, None)
        elif isinstance(value, ModuleType):
            self._open(value, label, blame, [] if _is_library_module(value) else ["__getattr__"])
        elif isinstance(value, type):
            self._open(value, label, blame, special_methods(value) + special_methods(kind))
            self._use_all(vars(value).get("_member_map_", {}).values(), label, blame)
        else:
            self._escape_instance(value, label, blame)

    def _escape_instance(self, value: Any, label: str, blame: Blame) -> None:
        kind = type(value)
        if holder := items_holder(value, label):
            parts = self._spaces.hold(holder).parts()
            for key, item in holder.read().items() if isinstance(value, dict | list) else ():
                if type(key) in kinds.ATOMS:
                    self._use(item, (), f"{label}[{key!r}]", blame)
            self._use_all(parts, label, blame)
        elif isinstance(value, tuple | frozenset):
            self._use_all(value, label, blame)
        if value is os.environ:
            return self._note("environ", blame)
        if blame and self.arrays.add(value, label):
            if is_tensor(value):
                self._spaces.hold(PathsHolder(value, label)).names.update(LAYOUT)
                self._open(value, label, blame, implicit_calls.methods_of_instances(kind))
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
        if implicit_calls.is_model(kind, self._entry.__name__):
            self.models[id(value)] = label
            names = [name for name in names if name != "__call__"]
            # One of PyTorch's lists of layers reads whatever it holds.
            names += [ANY] if is_torchs_own(kind, "__iter__") else []
        self._open(value, label, blame, names)
        # `==` and `repr` read these.
        fields = [*getattr(kind, "__match_args__", ()), *getattr(kind, "__dataclass_fields__", ())]
        fields += vars(value) if isinstance(value, SimpleNamespace) else ()
        self._look_up(value, [(name, None) for name in fields], label, None)

    def _open(self, value: Any, label: str, blame: Blame, implicit: list[str]) -> None:
        self._escaped.append(_Escaped(value, label, blame))
        names = [(name, None if name in implicit_calls.TEXTS else blame) for name in implicit]
        self._look_up(value, names, label, blame)

    def _look_up(
        self, value: Any, names: list[tuple[str, Blame]], label: str, escaped_at: Blame
    ) -> None:
        """Takes attributes of an object that has escaped. `super()` may reach any class's."""
        if _is_library_module(value):
            for name, blame in names:
                self._library_attribute(value, (name,), label, escaped_at and blame, is_guess=True)
            return
        own, classes = self._spaces.tables(value, label, is_tensor(value)) or Tables([], [])
        is_torchs = is_torch_module(type(value))
        for name, blame in names:
            blame = escaped_at and blame
            if name == COMPARED:
                if not isinstance(value, SimpleNamespace | argparse.Namespace):
                    continue
                name, blame = ANY, None
            if name == ANY or (is_torchs and name[0] != "_" and is_torchs_own(type(value), name)):
                if self._is_new(id(value), ANY, not blame):
                    self._look_up_all(value, own, classes, label, blame)
                continue
            for table in own:
                self._use(table.watch(name), (), f"{label}.{name}", blame)
            for table in classes:
                if (member := table.watch(name)) is not UNSET:
                    self._member(value, member, (name,), label, blame)

    def _take_as_paths(
        self, value: Any, names: list[tuple[str, Blame]], label: str, escaped_at: Blame
    ) -> None:
        present = {ANY, *dir(value)} if names else set()
        for name, blame in names:
            if name in present:
                self._use(value, (name,), label, escaped_at and blame)

    def _look_up_all(
        self,
        value: Any,
        own: list[NamesHolder],
        classes: list[NamesHolder],
        label: str,
        blame: Blame,
    ) -> None:
        for table in own:
            self._spaces.hold(Holder(table.owner, label))
        names = (n for table in own + classes for n in table.owner if n[:2] != "__")
        self._look_up(value, [(n, blame) for n in names if n[:4] != "_abc"], label, blame)

    def _escape_function(self, function: Any, label: str, blame: Blame) -> None:
        marks = vars(function)
        if any(name[0] != "_" for name in marks):
            self._open(function, label, blame, [])
        elif type(function) is FunctionType:
            self._spaces.hold(AttributesHolder(function, label))
        self._use(marks.get("__wrapped__"), (), label, blame)
        if type(function) is FunctionType:
            self._follow(function, blame)
            return
        self._decorated.add(id(function.__wrapped__))
        for instance in marks.get("_bound", ()):
            self._call(function, instance, label, blame)

    def _follow(self, function: FunctionType, blame: Blame) -> None:
        if self._is_installed(function) and id(function) not in self._decorated:
            self._installed_functions += 1
            if self._installed_functions > _MAX_INSTALLED_FUNCTIONS:
                return
        code, spaces, uses = function.__code__, self._spaces, uses_in(function.__code__)
        at = functools.partial(self._blame, function, blame=blame)
        spaces.field(function, "__code__", function.__name__)
        self._use_defaults(function, blame)
        self.senses_absence |= uses.senses_absence
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if at(0) and _package(function) != "nvdsl" and not any(name[0] == "@" for name in cells):
            self.functions[id(function)] = uses.inspects
            self.inquiring |= uses.inquiring
        self._mention(uses.stored, None)
        for attribute, line in uses.attributes.items():
            self._mention([attribute], at(line))
        for variable, path, line in uses.globals:
            value = spaces.table(function.__globals__, "").watch(variable)
            if value is UNSET and not _is_pythons(value := vars(builtins).get(variable)):
                spaces.table(vars(builtins), "builtins").watch(variable)
            self._use(value, path, variable, at(line))
        for variable, path, line in uses.cells:
            if variable[0] != "@":
                self.objects[id(cells[variable])] = cells[variable]
                value = spaces.hold(CellHolder(cells[variable], variable)).read().get(None)
                self._use(value, path, variable, at(line))
        for module, path, line in uses.imports:
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(
                    module, function.__globals__.get("__package__")
                )
            self._import(module, path, at(line))

    def _use_defaults(self, function: FunctionType, blame: Blame) -> None:
        code, name = function.__code__, function.__name__
        values = self._spaces.field(function, "__defaults__", name) or ()
        defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], values[::-1], strict=False))
        if code.co_kwonlyargcount and (
            named := self._spaces.field(function, "__kwdefaults__", name)
        ):
            defaults |= self._spaces.hold(Holder(named, name)).read()
        # A kernel's own defaults are arguments like any other.
        for parameter, default in defaults.items() if function is not self._entry else ():
            self._pass(function, parameter, default, parameter, blame)

    def _import(self, name: str, path: Path, blame: Blame) -> None:
        if name not in sys.modules:
            self._later.append(functools.partial(self._import, name, path, blame))
            return
        if not kinds.is_library(name):
            self._spaces.table(sys.modules, "sys.modules").watch(name)
        self._use(sys.modules[name], path, name, blame)
        if not path and "." in name:
            self._import(name.rpartition(".")[0], (), blame)

    def _use_results(self, cache: Any, label: str, blame: Blame, misses: int | None) -> None:
        """An object that a cache gives again and again may be changed between launches."""
        now = cache.cache_info().misses
        self._later.append(functools.partial(self._use_results, cache, label, blame, now))
        for result in kinds.cached_by(cache) if now != misses else ():
            if misses is not None and has_run_time_part(result):
                raise CompileError(
                    f"`{label}` keeps a run-time value in its cache",
                    "Take the cache off, and keep the value in a variable.",
                )
            if untracked.has_only_attributes(result):
                self._escaped.append(_Escaped(result, f"{label}(...)", blame, is_foreign=True))
            elif not (isinstance(result, tuple) and all(map(kinds.is_constant, result))):
                self._use(result, (), f"{label}(...)", blame)


def _is_pythons(builtin: Any) -> bool:
    return getattr(builtin, "__module__", None) == "builtins"


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and kinds.is_library(vars(value).get("__name__"))


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]
