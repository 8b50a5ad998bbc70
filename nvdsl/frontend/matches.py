"""Turns a `match` on plain values into `if`s, so that its subject may be a run-time number."""

from __future__ import annotations

import ast

from nvdsl.frontend.syntax import assign, load, placed

_SUBJECT = "@subject"


def _test(pattern: ast.pattern) -> ast.expr | None:
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(load(_SUBJECT), [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchAs):
        return _test(pattern.pattern) if pattern.pattern else ast.Constant(True)
    if isinstance(pattern, ast.MatchOr) and not any(map(_captures, pattern.patterns)):
        tests = [test for test in map(_test, pattern.patterns) if test]
        return ast.BoolOp(ast.Or(), tests) if len(tests) == len(pattern.patterns) else None
    return None


def _captures(pattern: ast.pattern) -> list[str]:
    return [node.name for node in ast.walk(pattern) if isinstance(node, ast.MatchAs) and node.name]


class LowerMatches(ast.NodeTransformer):
    """Any other pattern is left to Python, which can match only what is known at compile time."""

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            test, names = _test(case.pattern), _captures(case.pattern)
            if test is None or (names and case.guard and not isinstance(test, ast.Constant)):
                return [node]
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            bindings: list[ast.stmt] = [assign(name, load(_SUBJECT)) for name in names]
            before, inside = (bindings, []) if case.guard else ([], bindings)
            chain = placed([*before, ast.If(test, [*inside, *case.body], chain)], case.pattern)
        return placed([assign(_SUBJECT, node.subject), *chain], node)
