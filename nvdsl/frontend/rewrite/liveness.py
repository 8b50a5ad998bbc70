"""Liveness analysis, so that only live variables become results of `scf` ops."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from nvdsl.frontend.rewrite.jumps import Loop, LoopFlags, blocks_of
from nvdsl.frontend.rewrite.syntax import (
    FUNCTIONS,
    TRIES,
    assigned_names,
    is_flag,
    own_nodes,
    read_names,
    read_paths,
    variables_of,
)


@dataclass(frozen=True)
class Site:
    """What the trace needs to know about one statement."""

    live_after: frozenset[str]
    #: Variables that a closure or a `finally` may read at any time.
    captured: frozenset[str]
    #: The names read: in the arms of an `if`, in all of a loop, or else in the statement's header.
    used: frozenset[str]
    #: For an `if`: the flag that is set on a path which has jumped.
    skip_flag: str = ""
    #: For a loop: the variables that it assigns.
    assigned: frozenset[str] = frozenset()
    #: Live-in of the statement; for a loop, of its body.
    live_at_start: frozenset[str] = frozenset()
    flags: LoopFlags | None = None

    def needs(self, name: str) -> bool:
        return name in self.live_after or name in self.captured or is_flag(name)


class Liveness:
    """The usual backward flow analysis, which is simple here as no jumps are left."""

    def __init__(self, body: list[ast.stmt]) -> None:
        late = (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp, *TRIES, ast.Nonlocal)
        self._captured = frozenset(read_names(n for n in own_nodes(body) if isinstance(n, late)))
        #: For each `if` and loop, as a region; and for each statement, as a whole.
        self.regions: dict[ast.AST, Site] = {}
        self.statements: dict[ast.AST, Site] = {}
        #: What is live wherever an exception may leave the block.
        self._on_exit: frozenset[str] = frozenset()
        self._header_reads = functools.cache(self._read_by_header)
        self._reads = functools.cache(self._read_by)
        self._block(body, frozenset())

    def _read_by_header(self, statement: ast.stmt) -> frozenset[str]:
        inner = {id(part) for block in blocks_of(statement) for part in block}
        children = (child for child in ast.iter_child_nodes(statement) if id(child) not in inner)
        return frozenset(read_paths(children if inner else [statement]))

    def _read_by(self, statement: ast.stmt) -> frozenset[str]:
        return self._header_reads(statement) | self._read_in_blocks(statement)

    def _read_in_blocks(self, statement: ast.stmt) -> frozenset[str]:
        return frozenset().union(*(self._reads(s) for block in blocks_of(statement) for s in block))

    def _block(self, statements: list[ast.stmt], live: frozenset[str]) -> frozenset[str]:
        for statement in reversed(statements):
            after, reads = live | self._on_exit, self._header_reads(statement)
            live = self._statement(statement, after) | variables_of(reads) | self._on_exit
            self.statements[statement] = Site(after, self._captured, reads, live_at_start=live)
        return live

    def _statement(self, statement: ast.stmt, after: frozenset[str]) -> frozenset[str]:
        if isinstance(statement, ast.If):
            used, flag = self._read_in_blocks(statement), getattr(statement, "skip_flag", "")
            self.regions[statement] = Site(after, self._captured, used, flag)
            return self._block(statement.body, after) | self._block(statement.orelse, after)
        if isinstance(statement, Loop):
            return self._loop(statement, after)
        if isinstance(statement, ast.Assign):
            return after - _bound(statement.targets)
        # Anything else assigns nothing for certain: a context manager may swallow an exception.
        outer, self._on_exit = self._on_exit, after | variables_of(self._header_reads(statement))
        live = after.union(*(self._block(block, after) for block in blocks_of(statement)))
        self._on_exit = outer
        if isinstance(statement, ast.With) and len(statement.items) == 1:
            return live - _bound([statement.items[0].optional_vars])
        return live

    def _loop(self, loop: Loop, after: frozenset[str]) -> frozenset[str]:
        # The first pass finds the body's live-in; the second adds it along the back edge.
        at_start = self._block(loop.body, after) - _bound([loop.target]) | read_names([loop.target])
        self._block(loop.body, after | at_start)
        assigned = frozenset(assigned_names([loop.target, *loop.body]) - {loop.flags.skip})
        self.regions[loop] = Site(
            after, self._captured, self._reads(loop), "", assigned, at_start, loop.flags
        )
        return at_start | (frozenset() if loop.is_while else after)


def _bound(targets: Iterable[ast.expr | None]) -> set[str]:
    """The variables that an assignment is sure to set."""
    names = set()
    for target in targets:
        if isinstance(target, ast.Name):
            names.add(target.id)
        elif isinstance(target, ast.Tuple | ast.List):
            names |= _bound(target.elts)
    return names
