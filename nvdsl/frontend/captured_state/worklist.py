"""The state of the walk over captured state: what it has found, and what it has yet to follow."""

from __future__ import annotations

import collections
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nvdsl.errors import Place
from nvdsl.frontend.captured_state import implicit_calls, untracked
from nvdsl.frontend.captured_state.arrays import CapturedArrays
from nvdsl.frontend.captured_state.holders import Holder
from nvdsl.frontend.captured_state.namespaces import Namespaces
from nvdsl.frontend.captured_state.uses import ANY, COMPARED, Path
from nvdsl.ir.trace import PACKAGE
from nvdsl.language.core import kinds

#: The line to report if a use reaches an object that cannot be guarded. None inside a library,
#: where such an object is no error.
Blame = Place | None

#: These read variables whose names are computed.
REFUSED = {id(thing) for thing in (eval, exec, globals, locals, __import__, sys.modules)}
_REFUSED_NAMES = {"import_module", "_getframe", "currentframe", "__globals__", "__subclasses__"}
#: These read attributes whose names are computed.
REFLECTING = {
    *("getattr", "hasattr", "vars", "__getattribute__"),
    *("asdict", "astuple", "attrgetter", "methodcaller"),
}
#: These may run an instance's constructors.
_COPYING = {"type", "__class__", "replace", "copy", "deepcopy"}


@dataclass
class Escaped:
    value: Any
    label: str
    blame: Blame
    #: How many of the names that the code mentions have been looked up in it.
    names_done: int = 0
    #: Of an unknown kind, so that each name is taken as a path that is spelled out.
    is_foreign: bool = False


class Worklist:
    def __init__(self, entry: Any, read: Iterable[Any]) -> None:
        #: The kernel's or host program's function.
        self.entry = entry
        self.namespaces = Namespaces()
        self.objects: dict[int, Any] = {}
        #: The names that Python fills in at first use: cached properties.
        self.cached_names: set[str] = set()
        self.handles_missing = False
        self.arrays = CapturedArrays(read)
        #: The user's own functions, by id, and whether each introspects objects.
        self.functions: dict[int, bool] = {}
        #: Those functions' code objects that use `type(x)` or `x is True`.
        self.type_testing_code: set[CodeType] = set()
        #: The labels of models, by id. What calling one runs is followed only if it is called.
        self.models: dict[int, str] = {}
        #: The ids of the functions under one of nvdsl's decorators.
        self.decorated = {id(entry)}
        self.installed_functions = 0

        #: An object, the path that is taken from it, its label in errors, and the line.
        self.pending: collections.deque[tuple[Any, Path, str, Blame]] = collections.deque()
        #: Every attribute name that the code mentions. Each is looked up in each escaped object.
        self.names: list[tuple[str, Blame]] = []
        self.escaped: list[Escaped] = []
        #: Run again during the trace, which may import a module or fill a cache.
        self.later: list[Callable[[], None]] = []
        self._done: set[Any] = set()

    def is_new(self, *key: Any) -> bool:
        count = len(self._done)
        self._done.add(key)
        return len(self._done) > count

    def use(self, value: Any, path: Path, label: str, blame: Blame) -> None:
        if type(value) is str and "format" in path and re.search(r"{\w*\.", value):
            self.note_builtin("format", blame)
        if type(value) not in kinds.ATOMS and self.is_new(id(value), path, not blame):
            self.objects[id(value)] = value
            self.pending.append((value, path, label, blame))

    def use_all(self, values: Iterable[Any], label: str, blame: Blame) -> None:
        for value in values:
            self.use(value, (), label, blame)

    def mention(self, path: Iterable[Any], blame: Blame) -> None:
        for name in path:
            if isinstance(name, str) and self.is_new(name, not blame):
                self.names.append((name, blame))
                self.note_builtin(name, blame)

    def note_builtin(self, name: str, blame: Blame) -> None:
        """Accounts for a name such as `getattr` or `environ`, which reaches more than it spells."""
        if name in _REFUSED_NAMES and blame:
            raise untracked.hides_names(name, blame)
        if name in REFLECTING:
            self.mention([ANY], blame)
        elif name in ("format", "format_map"):
            self.mention([ANY], None)
        elif name in ("eq", "ne", "contains", "__eq__", "__contains__", "repr"):
            self.mention([COMPARED], None)
        elif name in _COPYING:
            self.mention(implicit_calls.CONSTRUCTORS, None)
        elif name in ("environ", "getenv"):
            self.namespaces.hold(Holder(os.environ, "os.environ"))

    def blame_for(self, function: FunctionType, line: int, blame: Blame) -> Blame:
        is_ours = blame and not self.is_installed(function)
        return Place(function.__code__.co_filename, line) if is_ours else None

    def is_installed(self, function: FunctionType) -> bool:
        """Whether it belongs to a package other than the kernel's own."""
        file = function.__code__.co_filename
        is_packaged = f"-packages{os.sep}" in file or file.startswith(PACKAGE)
        return is_packaged and package_of(function) != package_of(self.entry)


def is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and kinds.is_library(vars(value).get("__name__"))


def package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]
