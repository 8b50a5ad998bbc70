"""Aliasing of mutable objects across a merge of run-time paths.

Where paths that hold different lists meet, the variable gets a copy made of merged elements. At run
time the copy is one of the originals. So for as long as the program can still reach both, neither
may change, and `is` has no answer.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.holders import AttributesHolder, Contents, Holder, items_holder
from nvdsl.ir.trace import user_place
from nvdsl.language.core import kinds
from nvdsl.language.core.treedefs import NodeDef, TreeDef
from nvdsl.language.core.values import describe

#: Timestamps for function calls and merges.
clock = itertools.count()


class Alias(NamedTuple):
    """An object that at run time may be one of `others`."""

    holder: Holder
    contents: Contents
    others: frozenset[int]
    place: Place
    since: int


class _Copy(NamedTuple):
    value: Any
    is_mutable: bool


#: By the object's id. A table is replaced, never changed, so a region can put the old one back.
Table = Mapping[int, Alias]


class Aliases:
    def __init__(self) -> None:
        self.table: Table = {}
        #: Every object that a merge has made, by its id.
        self.copies: dict[int, _Copy] = {}
        #: The statement that is running, while the table has entries.
        self.place: Place | None = None

    def check(self) -> None:
        for alias in self.table.values():
            if not alias.holder.holds(alias.contents):
                raise self._refusal(
                    alias,
                    "this changes {}, and which of its names see that is known only at run time",
                    "Build a new one in place of changing it, copy it where it is chosen, or use "
                    "an array from nv.local(...).",
                )

    def keep_live(self, is_live: Callable[[int], bool]) -> None:
        live = set(filter(is_live, self.table))
        self.table = {
            key: alias._replace(others=alias.others & live)
            for key, alias in self.table.items()
            if key in live and alias.others & live
        }
        self.place = user_place()

    def by_identity(self) -> list[Alias]:
        """Those that compare by identity, so that `==` would tell a copy from its original."""
        return [a for a in self.table.values() if kinds.compares_by_identity(a.holder.owner)]

    def refuse_both_names(self, alias: Alias) -> CompileError:
        return self._refusal(
            alias,
            "{} that is chosen at run time is still used under another name",
            "Make its class a dataclass, or choose between its attributes.",
        )

    def require_known(self, left: Any, right: Any) -> None:
        """For `left is right`."""
        if left is right or type(left) is not type(right):
            return
        alias = self.table.get(id(left))
        # The originals of an immutable copy, such as a view, are not recorded.
        is_unrecorded = any(
            id(x) in self.copies and not self.copies[id(x)].is_mutable for x in (left, right)
        )
        if is_unrecorded or (alias and id(right) in alias.others):
            raise identity_is_unknown(left)

    def _refusal(self, alias: Alias, cause: str, remedy: str) -> CompileError:
        error = CompileError(cause.format(describe(alias.holder.owner)), remedy, self.place)
        if alias.place != self.place:
            error.related.append(("it is chosen here", alias.place))
        return error


def identity_is_unknown(value: Any) -> CompileError:
    return CompileError(
        f"this needs the identity of {describe(value)}, which is known only at run time",
        "Keep the condition that chose it in a variable, and test that.",
    )


class Path(NamedTuple):
    """One predecessor of a merge. A treedef is None where the value is dead on this path."""

    treedefs: Mapping[Any, TreeDef | None]
    table: Table


class Merge:
    """Builds the merged objects from an op's results, and records what they may alias."""

    def __init__(self, aliases: Aliases, treedefs: Mapping[Any, TreeDef], paths: Sequence[Path]):
        self._aliases, self._treedefs, self._paths = aliases, treedefs, paths
        #: The mutable copies, by their originals' ids, so that two names for one object share one.
        self._made: dict[tuple[int, ...], Any] = {}
        #: For each mutable copy in turn, its original on each path.
        self._originals = [
            originals
            for key, treedef in treedefs.items()
            for originals in _copies(treedef, self._at(key))
        ]

    def _at(self, key: Any) -> list[TreeDef | None]:
        return [path.treedefs.get(key) for path in self._paths]

    def unflatten(self, mlir: Iterator[Any]) -> dict[Any, Any]:
        originals = iter(self._originals)
        return {
            key: self._unflatten(treedef, mlir, originals)
            for key, treedef in self._treedefs.items()
        }

    def _unflatten(
        self, treedef: TreeDef, mlir: Iterator[Any], originals: Iterator[list[Any]]
    ) -> Any:
        if not isinstance(treedef, NodeDef) or treedef.keeps_identity:
            return treedef.unflatten(mlir)
        made = treedef.node.unflatten(
            [self._unflatten(child, mlir, originals) for child in treedef.children]
        )
        if treedef.is_mutable:
            made = self._made.setdefault(tuple(map(id, next(originals))), made)
        self._aliases.copies[id(made)] = _Copy(made, treedef.is_mutable)
        return made

    def _reaches(self, originals: list[Any]) -> list[set[int]]:
        """On each path, the objects that a copy may be."""
        return [
            set() if value is None else {id(value), *_others(path.table, value)}
            for value, path in zip(originals, self._paths, strict=True)
        ]

    def _pairs(self) -> Iterator[tuple[int, int]]:
        """The copies that may be one object."""
        for first, originals in enumerate(self._originals):
            reaches = self._reaches(originals)
            for second, others in enumerate(self._originals[:first]):
                if any(id(other) in reach for other, reach in zip(others, reaches, strict=True)):
                    yield first, second

    def pattern(self, older: Container[int]) -> Any:
        """The aliasing among copies and `older` objects. A loop is retraced until it is stable."""
        keys = [tuple(map(id, originals)) for originals in self._originals]
        reaches = [set().union(*self._reaches(originals)) for originals in self._originals]
        known = [{key for key in reach if key in older} for reach in reaches]
        return list(map(keys.index, keys)), list(self._pairs()), known

    def finish(self) -> None:
        """Records the aliases, once the merged values are all in their places."""
        known = {key: alias for path in self._paths for key, alias in path.table.items()}
        objects = {key: alias.holder.owner for key, alias in known.items()}
        edges = [(k, o) for path in self._paths for k, a in path.table.items() for o in a.others]
        made = [self._made[tuple(map(id, originals))] for originals in self._originals]
        for copy, originals in zip(made, self._originals, strict=True):
            objects |= {id(value): value for value in (copy, *originals)}
            edges += [(id(copy), key) for reach in self._reaches(originals) for key in reach]
        edges += [(id(made[a]), id(made[b])) for a, b in self._pairs() if made[a] is not made[b]]
        others = collections.defaultdict(set)
        for first, second in edges:
            others[first].add(second)
            others[second].add(first)
        table = {}
        for key, keys in others.items():
            holder = items_holder(objects[key], "") or AttributesHolder(objects[key], "")
            place, since = known[key][3:] if key in known else (user_place(), next(clock))
            table[key] = Alias(holder, holder.read(), frozenset(keys), place, since)
        self._aliases.table = table
        if table:
            self._aliases.place = user_place()


def _others(table: Table, value: Any) -> frozenset[int]:
    return table[id(value)].others if id(value) in table else frozenset()


def _copies(treedef: TreeDef, sources: list[TreeDef | None]) -> Iterator[list[Any]]:
    if not isinstance(treedef, NodeDef) or treedef.keeps_identity:
        return
    count = len(treedef.children)
    groups = [s if isinstance(s, NodeDef) and len(s.children) == count else None for s in sources]
    for position, child in enumerate(treedef.children):
        yield from _copies(child, [group and group.children[position] for group in groups])
    if treedef.is_mutable:
        yield [group and group.example for group in groups]
