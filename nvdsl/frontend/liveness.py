"""Which variables are still needed after each branch and loop, so that only those are carried."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from nvdsl.frontend.jumps import Loop, LoopFlags
from nvdsl.frontend.syntax import FUNCTIONS, assigned_names, is_flag, own_nodes, read_names


@dataclass(frozen=True)
class Site:
    """What the trace needs to know about one `if` or loop."""

    live_after: frozenset[str]
    #: Variables that a closure or a `finally` may read at any time.
    captured: frozenset[str]
    #: For an `if`: the flag that is set on a path which has jumped.
    skip_flag: str = ""
    #: For a loop: the variables that it assigns, and those that a round needs at its start.
    assigned: frozenset[str] = frozenset()
    live_at_start: frozenset[str] = frozenset()
    flags: LoopFlags | None = None

    def needs(self, name: str) -> bool:
        return name in self.live_after or name in self.captured or is_flag(name)


def find_sites(body: list[ast.stmt]) -> dict[ast.AST, Site]:
    analysis = _Analysis(body)
    analysis.block(body, frozenset())
    return analysis.sites


class _Analysis:
    """The usual backward flow analysis, which is simple here as no jumps are left."""

    def __init__(self, body: list[ast.stmt]) -> None:
        late = (*FUNCTIONS, ast.ClassDef, ast.GeneratorExp, ast.Try, ast.Nonlocal)
        self._captured = frozenset(read_names(n for n in own_nodes(body) if isinstance(n, late)))
        self.sites: dict[ast.AST, Site] = {}

    def block(self, statements: list[ast.stmt], live: frozenset[str]) -> frozenset[str]:
        for statement in reversed(statements):
            live = self._statement(statement, live)
        return live

    def _statement(self, statement: ast.stmt, after: frozenset[str]) -> frozenset[str]:
        if isinstance(statement, ast.If):
            self.sites[statement] = Site(after, self._captured, getattr(statement, "skip_flag", ""))
            arms = self.block(statement.body, after) | self.block(statement.orelse, after)
            return arms | read_names([statement.test])
        if isinstance(statement, Loop):
            return self._loop(statement, after)
        if isinstance(statement, ast.With):
            targets = [item.optional_vars for item in statement.items if item.optional_vars]
            return self.block(statement.body, after) - assigned_names(targets) | read_names(
                statement.items
            )
        if isinstance(statement, ast.Assign):
            return after - assigned_names(statement.targets) | read_names([statement])
        # Anything else is taken to assign nothing for certain, and to read all that it names.
        live = after | read_names([statement])
        for owner in [
            statement,
            *getattr(statement, "handlers", ()),
            *getattr(statement, "cases", ()),
        ]:
            if not isinstance(owner, (*FUNCTIONS, ast.ClassDef)):
                for field in ("body", "orelse", "finalbody"):
                    self.block(getattr(owner, field, []), live)
        return live

    def _loop(self, loop: Loop, after: frozenset[str]) -> frozenset[str]:
        target = assigned_names([loop.target])
        # One pass finds what a round reads; the next lets the following round need that too.
        at_start = self.block(loop.body, after) - target | read_names([loop.target])
        self.block(loop.body, after | at_start)
        assigned = frozenset(assigned_names([loop.target, *loop.body]) - {loop.flags.skip})
        self.sites[loop] = Site(after, self._captured, "", assigned, at_start, loop.flags)
        return at_start | (frozenset() if loop.is_while else after) | read_names([loop.iter])
