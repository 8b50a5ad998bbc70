"""Turns `break`, `continue` and `return` into flags, since `scf` has no jumps.

A jump sets its flags, and whatever follows a statement that may have jumped goes under an `if` on
them. On compile-time conditions the flags stay Python bools, and cost nothing.
"""

from __future__ import annotations

import ast
import copy
import itertools
from dataclasses import dataclass

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.rewrite.syntax import (
    FRAME,
    RESULT,
    RETURNED,
    TRIES,
    assign,
    load,
    located,
    method_call,
    own_nodes,
)


@dataclass
class LoopFlags:
    #: Set to leave the loop.
    stop: str
    #: Set to skip the rest of this iteration.
    skip: str
    can_stop: bool = False


class Loop(ast.For):
    """A loop with no jumps and no `else`. A `while` runs until its stop flag is set."""

    flags: LoopFlags
    is_while: bool


def lower_jumps(body: list[ast.stmt], filename: str) -> list[ast.stmt]:
    for node in own_nodes(body):
        for statement in filter(may_jump, getattr(node, "finalbody", ())):
            raise CompileError(
                "this jumps out of a `finally`, which would cancel an exception or another jump",
                "Move the `return`, `break` or `continue` after it.",
                Place(filename, statement.lineno),
            )
    if not any(isinstance(node, ast.Return) for node in own_nodes(body)):
        return _Lowering().block(body)
    lowered = _Lowering().block([*body, *located([ast.Return(None)], body[-1])])
    return located([assign(RETURNED, False), *lowered, ast.Return(load(RESULT))], body[-1])


def _breaks(statements: list[ast.stmt], kinds: tuple[type, ...] = (ast.Break,)) -> bool:
    """Whether the statements hold a jump that belongs to the loop around them."""
    for statement in statements:
        if isinstance(statement, kinds):
            return True
        inner = (
            [statement.orelse]
            if isinstance(statement, ast.For | ast.While)
            else blocks_of(statement)
        )
        if any(_breaks(block, kinds) for block in inner):
            return True
    return False


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    owners = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [getattr(owner, field) for owner in owners for field in fields if hasattr(owner, field)]


def may_jump(statement: ast.stmt) -> bool:
    returns = any(isinstance(node, ast.Return) for node in own_nodes([statement]))
    return returns or _breaks([statement], (ast.Break, ast.Continue))


def _is_true(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) and bool(test.value)


class _Lowering:
    def __init__(self) -> None:
        self._loops: list[LoopFlags] = []
        self._numbers = itertools.count()

    @property
    def _skip(self) -> str:
        return self._loops[-1].skip if self._loops else RETURNED

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            jumps = may_jump(statement)
            never_ends = (
                isinstance(statement, ast.While)
                and _is_true(statement.test)
                and not _breaks(statement.body)
            )
            lowered += located(self._statement(statement), statement)
            rest = statements[position + 1 :]
            if jumps and never_ends:
                return lowered + located(self._leave_function(), statement)
            if isinstance(statement, ast.Return | ast.Break | ast.Continue):
                break
            if jumps and rest:
                return lowered + located([self._unless(self._skip, rest)], rest[0])
        return lowered

    def _unless(self, flag: str, statements: list[ast.stmt]) -> ast.stmt:
        # Each arm assigns the flag the value that it has there, which makes it a Python bool again.
        return self._marked(
            ast.If(load(flag), [assign(flag, True)], [assign(flag, False), *self.block(statements)])
        )

    def _marked(self, branch: ast.stmt) -> ast.stmt:
        branch.skip_flag = self._skip  # type: ignore[attr-defined]
        return branch

    def _leave_function(self) -> list[ast.stmt]:
        flags = [RETURNED]
        for loop in self._loops:
            loop.can_stop = True
            flags += [loop.stop, loop.skip]
        return [assign(flag, True) for flag in flags]

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, ast.Return):
            return [assign(RESULT, statement.value or ast.Constant(None)), *self._leave_function()]
        if isinstance(statement, ast.Break | ast.Continue):
            loop = self._loops[-1]
            loop.can_stop |= isinstance(statement, ast.Break)
            flags = [loop.skip, loop.stop] if isinstance(statement, ast.Break) else [loop.skip]
            noted = ast.Expr(method_call(FRAME, "note_jump", loop.stop))
            return [noted, *(assign(flag, True) for flag in flags)]
        if isinstance(statement, ast.For | ast.While):
            return self._loop(statement)
        if isinstance(statement, TRIES) and statement.orelse and any(map(may_jump, statement.body)):
            blocks, statement.orelse = (
                blocks_of(statement),
                [self._unless(self._skip, statement.orelse)],
            )
            blocks.pop(1)
            located(statement.orelse, statement)
        else:
            blocks = blocks_of(statement)
        for block in blocks:
            block[:] = self.block(block)
        return [self._marked(statement)]

    def _loop(self, statement: ast.For | ast.While) -> list[ast.stmt]:
        number = next(self._numbers)
        flags = LoopFlags(f"@stop{number}", f"@skip{number}")
        self._loops.append(flags)
        body = [assign(flags.skip, False), *self.block(statement.body)]
        self._loops.pop()
        lowered: list[ast.stmt] = [assign(flags.stop, False)]
        if isinstance(statement, ast.For):
            loop, broke = Loop(statement.target, statement.iter, body, []), flags.stop
            lowered.append(loop)
        else:
            # Loop rotation: the test goes before the loop and at the end of each iteration.
            # It sets the stop flag too, so `else` needs a flag of its own.
            broke, test = f"@stop{number}.early", statement.test
            ending = assign(flags.stop, ast.UnaryOp(ast.Not(), copy.deepcopy(test)))
            noted: ast.stmt = assign(broke, True) if statement.orelse else ast.Pass()
            last = ast.If(load(flags.stop), [assign(flags.stop, True), noted], [ending])
            last.skip_flag = flags.stop  # type: ignore[attr-defined]
            target, is_unrolled = ast.Name("@iteration", ast.Store()), _is_unrolled(test)
            loop = Loop(target, ast.Constant(is_unrolled), [*body, last], [])
            lowered += [assign(broke, False), self._marked(ast.If(test, [loop], []))]
        loop.flags, loop.is_while = flags, isinstance(statement, ast.While)
        if statement.orelse:
            otherwise = self.block(statement.orelse)
            lowered.append(self._marked(ast.If(load(broke), [ast.Pass()], otherwise)))
        return lowered


def _is_unrolled(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and ast.unparse(test.func).rpartition(".")[2] == "unroll"
