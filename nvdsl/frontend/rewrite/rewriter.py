"""Rewrites a function so that its control flow asks a `Frame` what to do.

Blocks are not moved into functions, so scopes, line numbers and tracebacks stay the user's.
"""

from __future__ import annotations

import ast
import copy
import inspect
from types import FunctionType
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.builtins import reductions
from nvdsl.frontend.control_flow.frames import Frame
from nvdsl.frontend.rewrite import syntax
from nvdsl.frontend.rewrite.comprehensions import Comprehension, unshadowed
from nvdsl.frontend.rewrite.jumps import Loop, blocks_of, lower_jumps
from nvdsl.frontend.rewrite.liveness import Liveness, Site
from nvdsl.frontend.rewrite.plain_functions import AddChecks, catchable
from nvdsl.frontend.rewrite.recompile import recompiled, with_code
from nvdsl.frontend.rewrite.regions import extend_regions
from nvdsl.frontend.rewrite.source import Source
from nvdsl.frontend.rewrite.syntax import FRAME, load, located, method_call

_NEW_FRAME = "@new_frame"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_rewritten(function: FunctionType) -> bool:
    return _NEW_FRAME in function.__code__.co_freevars


def rewritten(function: FunctionType, source: Source) -> FunctionType:
    original = function.__code__
    if original.co_flags & _SUSPENDS:
        raise CompileError(
            f"{function.__name__} is a generator or a coroutine",
            "Make it a plain function.",
            source.place,
        )
    sites: list[Site] = []
    code = recompiled(source, _Rewriter(sites, function).function, _NEW_FRAME)
    return with_code(function, code, lambda *described: Frame(sites, *described))


def _frame(method: str, *arguments: Any) -> ast.Call:
    return method_call(FRAME, method, *arguments)


def _reduction_arguments(call: ast.Call) -> list[ast.expr] | None:
    """For `sum(term for item in items)` and its like: the arguments of `reduce_generated`."""
    name = call.func.id if isinstance(call.func, ast.Name) else None
    generator = call.args[0] if call.args and name in reductions.BY_NAME else None
    if not isinstance(generator, ast.GeneratorExp) or len(generator.generators) > 1:
        return None
    clause, term = generator.generators[0], generator.elt
    # In a lambda, `:=` would set the wrong variable.
    has_walrus = any(isinstance(node, ast.NamedExpr) for node in ast.walk(generator))
    if has_walrus or (clause.ifs and name not in reductions.NEUTRAL):
        return None
    for condition in reversed(clause.ifs):
        term = located([ast.IfExp(condition, term, load("@neutral"))], condition)[0]
    terms = ast.GeneratorExp(term, [ast.comprehension(clause.target, load("@items"), [], 0)])
    generate = ast.Lambda(syntax.parameters(["@items", "@neutral"]), terms)
    return [call.func, clause.iter, *located([generate], generator), *call.args[1:]]


def _is_bookkeeping(statement: ast.stmt) -> bool:
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    sets_flag = isinstance(target, ast.Name) and syntax.is_flag(target.id)
    return sets_flag and isinstance(statement.value, ast.Constant)  # type: ignore[attr-defined]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, sites: list[Site], original: FunctionType) -> None:
        self._sites, self._original = sites, original
        self._filename = original.__code__.co_filename
        self._regions: dict[ast.AST, Site] = {}
        self._statements: dict[ast.AST, Site] = {}
        #: Of the function that is being rewritten, and of those around it.
        self._variables = set(original.__code__.co_freevars)

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        declarations = [
            n for n in syntax.own_nodes(node.body) if isinstance(n, ast.Global | ast.Nonlocal)
        ]
        outer = {name for declaration in declarations for name in declaration.names}
        extend_regions(node.body, self._original)
        body = lower_jumps(node.body, self._filename)
        liveness = Liveness(body)
        self._regions |= liveness.regions
        self._statements |= liveness.statements
        own = {*syntax.parameter_names(node), *syntax.assigned_names(body)} - outer
        # Naming a variable in a closure makes it a cell, which the frame can read and write.
        named = sorted((own | outer | syntax.read_names(body)) - {FRAME, "super", "__class__"})
        closure = syntax.thunk(ast.Tuple([load(name) for name in named], ast.Load()))
        start = syntax.assign(
            FRAME,
            ast.Call(
                load(_NEW_FRAME), [closure, ast.Tuple(list(map(ast.Constant, own)), ast.Load())], []
            ),
        )
        around, self._variables = self._variables, self._variables | own
        node.body = [*copy.deepcopy(declarations), *located([start], node), *self._block(body)]
        self._variables = around
        return node

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        for statement in statements:
            if not _is_bookkeeping(statement):
                site = self._site(self._statements[statement])
                block += located([ast.Expr(_frame("at", site))], statement)
            result = self.visit(statement)
            block += result if isinstance(result, list) else [result]
        return block

    def _site(self, site: Site) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def visit(self, node: ast.AST) -> Any:
        result = super().visit(node)
        if result is not node:
            located(result if isinstance(result, list) else [result], node)
        return result

    # Statements

    def visit_Global(self, node: ast.AST) -> ast.stmt:
        # Declarations were moved to the top, ahead of the frame's closure.
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        if any(isinstance(n, ast.Yield | ast.YieldFrom) for n in syntax.own_nodes(node.body)):
            return AddChecks().visit(node)  # type: ignore[no-any-return]
        return self.function(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.stmt:
        raise CompileError(
            "a kernel cannot define a coroutine", "", Place(self._filename, node.lineno)
        )

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        node.body = [
            self.visit(part) if isinstance(part, ast.FunctionDef) else part for part in node.body
        ]
        return node

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        site = self._site(self._regions[node])
        branch = f"@branch{site}"
        return [
            syntax.assign(branch, _frame("branch", site, self._truth(node.test))),
            ast.If(method_call(branch, "then"), self._block(node.body), []),
            ast.If(method_call(branch, "otherwise"), self._block(node.orelse) or [ast.Pass()], []),
            ast.Expr(method_call(branch, "end")),
        ]

    def visit_Loop(self, node: Loop) -> ast.stmt:
        iterations = _frame(
            "while_loop" if node.is_while else "for_loop",
            self._site(self._regions[node]),
            self.visit(node.iter),
        )
        return ast.For(self.visit(node.target), iterations, self._block(node.body), [])

    def visit_With(self, node: ast.stmt) -> ast.stmt:
        blocks = [(block, block[:]) for block in blocks_of(node)]
        for block, _ in blocks:
            block.clear()
        self.generic_visit(node)
        for block, statements in blocks:
            block += self._block(statements)
        return catchable(node)

    visit_Try = visit_TryStar = visit_With

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        text = ast.unparse(node.test)
        message = syntax.thunk(self.visit(node.msg)) if node.msg else None
        return ast.Expr(_frame("check", self._truth(node.test), text, message))

    # Expressions

    def _truth(self, node: ast.expr) -> ast.expr:
        """For a condition. Only its truth matters, so `a and b` needs no common type."""
        if isinstance(node, ast.BoolOp):
            chain = self._short_circuit(node.op, [self._truth(value) for value in node.values])
            return located([chain], node)[0]  # type: ignore[no-any-return]
        return located([_frame("truth", self.visit(node))], node)[0]  # type: ignore[no-any-return]

    def _choice(self, test: ast.expr, if_true: ast.expr, if_false: ast.expr) -> ast.expr:
        used = tuple(sorted(syntax.read_paths([if_true, if_false])))
        arms = [(_frame("choose", test, used), if_true), (_frame("otherwise"), if_false)]
        return _frame(
            "chosen", *(ast.BoolOp(ast.And(), [taken, _frame("give", v)]) for taken, v in arms)
        )

    def _short_circuit(self, operator: ast.boolop, operands: list[ast.expr]) -> ast.expr:
        if len(operands) == 1:
            return operands[0]
        rest, first = self._short_circuit(operator, operands[1:]), _frame("tested")
        if isinstance(operator, ast.And):
            return self._choice(operands[0], rest, first)
        return self._choice(operands[0], first, rest)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._short_circuit(node.op, [self.visit(value) for value in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self._choice(self._truth(node.test), self.visit(node.body), self.visit(node.orelse))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _frame("negate", self._truth(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        left, links = self.visit(node.left), []
        for position, (operator, comparator) in enumerate(
            zip(node.ops, node.comparators, strict=True)
        ):
            right = self.visit(comparator)
            right = _frame("hold", right) if position < len(node.ops) - 1 else right
            links.append(_frame("compare", type(operator).__name__, left, right))
            left = _frame("held")
        return self._short_circuit(ast.And(), list(links))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if arguments := _reduction_arguments(node):
            return self.generic_visit(
                ast.Call(_frame("reduce_generated").func, arguments, node.keywords)
            )
        self.generic_visit(node)
        node.func = located([_frame("callee", node.func)], node)[0]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_one_index = not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple)
        self.generic_visit(node)
        if is_one_index and isinstance(node.ctx, ast.Load):
            node.value = located([_frame("indexable", node.value)], node)[0]
        elif isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name):
            node.value = located([_frame("assigned_to", node.value.id, node.value)], node)[0]
        return node

    def visit_ListComp(self, node: Comprehension) -> ast.expr:
        self.generic_visit(node)
        return unshadowed(node, self._variables)

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return _frame("join_text", *(self.visit(part) for part in node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _frame("format_value", self.visit(node.value), node.conversion, spec)
