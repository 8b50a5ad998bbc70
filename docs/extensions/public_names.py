"""The public names and their members, with the docstring and the signature of each."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sphinx.pycode import ModuleAnalyzer

import nvdsl as nv

#: A reference page lists its names in such blocks.
LISTING = re.compile(r"^```api\n(.*?)^```", re.MULTILINE | re.DOTALL)
NAMES = [f"nv.{name}" for name in nv.__all__ if name != "ops"]
NAMES += [f"nv.ops.{name}" for name in nv.ops.__all__]

#: These are in the reference if they have a docstring of their own.
_OPERATORS = ("__call__", "__getitem__", "__setitem__", "__iter__", "__iadd__", "__matmul__")

Kind = Literal["function", "class", "exception", "data", "method", "property", "attribute"]


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    value: Any
    doc: str
    members: tuple[Entry, ...] = ()

    def section(self, title: str) -> str | None:
        found = re.search(rf"^{title}:\n((?: .*\n|\n)*)", self.doc + "\n", re.MULTILINE)
        return found and found[1]

    @property
    def signature(self) -> inspect.Signature | None:
        """None for what users do not call, such as a class that only nvdsl constructs."""
        if self.kind in ("function", "method"):
            function, skipped = self.value, self.kind == "method"
        elif self.kind == "class" and self.section("Args") is not None:
            function, skipped = self.value.__init__, True
        else:
            return None
        if isinstance(function, staticmethod | classmethod):
            function, skipped = function.__func__, isinstance(function, classmethod)
        parameters = [*inspect.signature(function).parameters.values()][skipped:]
        return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


@functools.cache
def _comments(module: str) -> dict[tuple[str, str], str]:
    """The `#:` comment above each assignment or the string below it, by class and name."""
    found = ModuleAnalyzer.for_module(module).find_attr_docs()
    return {key: inspect.cleandoc("\n" + "\n".join(lines)) for key, lines in found.items()}


def _constant_doc(name: str) -> str:
    home = re.search(rf"^from (\S+) import (\([^)]*|.*)\b{name}\b", inspect.getsource(nv), re.M)
    return _comments(home[1]).get(("", name), "") if home else ""


def _member(name: str, owners: list[type]) -> Entry:
    value = next((vars(owner)[name] for owner in owners if name in vars(owner)), None)
    is_property = isinstance(value, property | functools.cached_property)
    if is_property or inspect.isroutine(value):
        docs = [vars(owner)[name].__doc__ for owner in owners if name in vars(owner)]
        kind: Kind = "property" if is_property else "method"
    else:
        docs, kind = [], "attribute"
    docs += [_comments(owner.__module__).get((owner.__qualname__, name)) for owner in owners]
    return Entry(name, kind, value, inspect.cleandoc(next(filter(None, docs), "")))


def _members(cls: type) -> Iterator[Entry]:
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("nvdsl.")]
    if issubclass(cls, nv.Error):
        # What they all share stands once, under `nv.Error`.
        owners = [cls]
    names: dict[str, None] = {}
    for owner in owners:
        # The analyser also sees what `__init__` assigns, and keeps the source's order.
        _comments(owner.__module__)
        tags = ModuleAnalyzer.for_module(owner.__module__).tagorder
        written = [tag.rpartition(".") for tag in tags]
        own = [name for scope, _, name in written if scope == owner.__qualname__]
        names |= dict.fromkeys([*own, *vars(owner)])
    for name in names:
        if not name.startswith("_") or name in _OPERATORS:
            member = _member(name, owners)
            is_shown = name not in _OPERATORS or (member.doc and member.value.__name__ == name)
            if is_shown and ":meta private:" not in member.doc:
                yield member


@functools.cache
def entry(name: str) -> Entry:
    """`name` is one of `NAMES`."""
    path = name.split(".")[1:]
    value = functools.reduce(getattr, path, nv)
    if inspect.isfunction(value):
        return Entry(name, "function", value, inspect.getdoc(value) or "")
    if isinstance(value, nv.DType):
        return Entry(name, "data", value, inspect.cleandoc(value.__doc__ or ""))
    if not inspect.isclass(value):
        return Entry(name, "data", value, _constant_doc(path[-1]))
    kind: Kind = "exception" if issubclass(value, Exception) else "class"
    members = sorted(_members(value), key=lambda member: member.kind == "method")
    return Entry(name, kind, value, inspect.cleandoc(value.__doc__ or ""), tuple(members))
