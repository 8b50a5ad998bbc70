"""Turns a `match` into `if`s, since Python's own would look at stand-ins and not at their values.

A pattern becomes a nested tuple that starts with the name of its kind. patterns.py tests it.
"""

from __future__ import annotations

import ast
from typing import Any

from nvdsl.frontend.rewrite.syntax import FRAME, assign, assigned_names, load, located, method_call

_SUBJECT, _HOLDS, _BOUND = "@subject", "@holds", "@bound"


def _described(part: Any) -> ast.expr:
    if isinstance(part, ast.pattern):
        fields = (value for _, value in ast.iter_fields(part))
        return _described([type(part).__name__, *fields])
    if isinstance(part, list):
        return ast.Tuple(list(map(_described, part)), ast.Load())
    return part if isinstance(part, ast.expr) else ast.Constant(part)


def _binding(name: str) -> ast.stmt:
    return assign(name, ast.Subscript(load(_BOUND), ast.Constant(name), ast.Load()))


class LowerMatches(ast.NodeTransformer):
    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        # A class's own statements are left as they are.
        node.body = [self.visit(s) if isinstance(s, ast.FunctionDef) else s for s in node.body]
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        self.generic_visit(node)
        chain: list[ast.stmt] = []
        for case in reversed(node.cases):
            names = sorted(assigned_names([case.pattern]))
            outcome = ast.Tuple([ast.Name(n, ast.Store()) for n in (_HOLDS, _BOUND)], ast.Store())
            test = method_call(FRAME, "match", load(_SUBJECT), _described(case.pattern))
            if case.guard:
                # Python binds the names before it tests the guard, and they stay bound.
                tests = (method_call(FRAME, "binds", load(_HOLDS), name) for name in names)
                bindings = [ast.If(t, [_binding(n)], []) for t, n in zip(tests, names, strict=True)]
                guarded = ast.BoolOp(ast.And(), [load(_HOLDS), case.guard])
                chain = [*bindings, ast.If(guarded, case.body, chain)]
            else:
                chain = [ast.If(load(_HOLDS), [*map(_binding, names), *case.body], chain)]
            chain = located([ast.Assign([outcome], test), *chain], case.pattern)
        return located([assign(_SUBJECT, node.subject), *chain], node)
