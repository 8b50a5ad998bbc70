"""Undecorated functions and generators keep Python's control flow, but get a kernel's checks.

Without them, `isinstance`, `is`, `match` and `except` there would see the stand-ins themselves.
They also get its `round`, `math.exp`, `np.where` and the like, but Python's `print` and `range`.
"""

from __future__ import annotations

import ast
import functools
import operator
from types import CodeType, FunctionType, MethodType
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.builtins import comparisons
from nvdsl.frontend.builtins.overloads import OVERLOADS, VALUE_OVERLOADS
from nvdsl.frontend.builtins.stand_ins import CHECKED, Catchable
from nvdsl.frontend.control_flow.patterns import Matcher
from nvdsl.frontend.control_flow.snapshots import python_state
from nvdsl.frontend.rewrite.recompile import recompiled, with_code
from nvdsl.frontend.rewrite.source import Source
from nvdsl.frontend.rewrite.syntax import FRAME, located, method_call
from nvdsl.ir.trace import tracing, user_place
from nvdsl.runtime.launch import cache_put

_REPLACED = CHECKED | {
    **VALUE_OVERLOADS,
    id(isinstance): OVERLOADS[id(isinstance)],
    id(operator.is_): comparisons.is_,
    id(operator.is_not): comparisons.is_not,
}

_checked_code: dict[tuple[CodeType, str], CodeType | None] = {}


class Checks:
    """The run-time side of `AddChecks`: the methods that its output calls."""

    identical = staticmethod(comparisons.is_)

    @staticmethod
    def match(subject: Any, pattern: Any) -> tuple[Any, dict[str, Any]]:
        matcher = Matcher()
        return matcher.test(subject, pattern), matcher.bound

    def catchable(self, flag: str) -> Catchable:
        return Catchable(lambda: False)

    def binds(self, holds: Any, name: str) -> Any:
        return holds

    @staticmethod
    def stored() -> None:
        if tracing():
            python_state().aliases.check()

    def callee(self, function: Any) -> Any:
        if not tracing():
            return function
        if function is map or function is functools.reduce:
            return lambda first, *rest, **options: function(self.callee(first), *rest, **options)
        known = python_state()
        known.aliases.check()
        if isinstance(function, MethodType):
            return MethodType(Checks.callee(self, function.__func__), function.__self__)
        if id(function) in known.captured.functions:
            return functools.partial(_call, function)
        if id(function) in known.captured.models:
            known.captured.call(function, user_place())
        return _REPLACED.get(id(function), function)

    #: A generator inside a kernel shares the kernel's `Frame`, which overrides `callee`.
    plain_callee = callee


def _call(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a captured function. It is rewritten only if the trace has something to check."""
    known = python_state()
    has_overload = not known.captured.objects.keys().isdisjoint(VALUE_OVERLOADS.keys())
    needs_checks = has_overload or known.captured.introspects or known.aliases.table
    return (_with_checks(function) if needs_checks else function)(*args, **kwargs)


def _with_checks(function: FunctionType) -> FunctionType:
    key = function.__code__, function.__code__.co_filename
    if key not in _checked_code:
        try:
            code = recompiled(Source(function), AddChecks().visit, FRAME)
        except CompileError:
            # An undecorated function needs no source.
            code = None
        cache_put(_checked_code, key, code)
    checked = _checked_code.get(key)
    return with_code(function, checked, Checks()) if checked else function


def catchable(node: Any) -> ast.stmt:
    item = ast.withitem(method_call(FRAME, "catchable", getattr(node, "skip_flag", "")))
    node.body = located([ast.With([item], node.body)], node)
    return node  # type: ignore[no-any-return]


class AddChecks(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = located([method_call(FRAME, "plain_callee", node.func)], node)[0]
        return node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) > 1 or not isinstance(node.ops[0], ast.Is | ast.IsNot):
            return node
        test = method_call(FRAME, "identical", node.left, node.comparators[0])
        is_plain = isinstance(node.ops[0], ast.Is)
        return located([test if is_plain else ast.UnaryOp(ast.Not(), test)], node)[0]

    def visit_Assign(self, node: ast.stmt) -> list[ast.AST]:
        return [self.generic_visit(node), *located([ast.Expr(method_call(FRAME, "stored"))], node)]

    visit_AugAssign = visit_AnnAssign = visit_Delete = visit_Assign

    def visit_With(self, node: ast.stmt) -> ast.stmt:
        return catchable(self.generic_visit(node))

    visit_Try = visit_TryStar = visit_With
