"""Compiling a changed copy of a function's syntax tree, with the function's lines and variables."""

from __future__ import annotations

import ast
import pickle
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from nvdsl.frontend.rewrite import syntax
from nvdsl.frontend.rewrite.matches import LowerMatches
from nvdsl.frontend.rewrite.source import Source, compile_again
from nvdsl.frontend.rewrite.syntax import located

_RENAMED = "@function"


def recompiled(
    source: Source, change: Callable[[ast.FunctionDef], ast.stmt], hidden: str
) -> CodeType:
    """`hidden` names one more free variable, which `with_code` fills."""
    original, (node, class_name) = source.code, source.definition()
    # The wrappers never run. They make Python compile closure variables and mangle private names.
    inner = change(_bare_definition(node))
    if class_name:
        inner = ast.ClassDef(class_name, [], [], [inner], [])  # type: ignore[call-arg, unused-ignore]
    outer = ast.FunctionDef(
        "@outer", syntax.parameters([*original.co_freevars, hidden]), [inner], []
    )  # type: ignore[call-overload, unused-ignore]
    if class_name and class_name not in original.co_freevars:
        outer.body.insert(0, ast.Global([class_name]))
    module = ast.fix_missing_locations(ast.Module(located([outer], node), []))
    code: CodeType = compile_again(module, original.co_filename)
    while code.co_name != _RENAMED:
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_name=original.co_name)


def with_code(function: FunctionType, code: CodeType, hidden: Any) -> FunctionType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] if name in cells else CellType(hidden) for name in code.co_freevars)
    result = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    result.__qualname__, result.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    return result


def _bare_definition(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    """A copy without the parts that Python has already evaluated."""
    # Pickling copies a tree in a fraction of deepcopy's time.
    node = LowerMatches().visit(pickle.loads(pickle.dumps(node)))
    body = located([ast.Return(node.body)], node) if isinstance(node, ast.Lambda) else node.body
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    for argument in ast.iter_child_nodes(node.args):
        argument.annotation = None  # type: ignore[attr-defined]
    definition: ast.FunctionDef = ast.FunctionDef(_RENAMED, node.args, body, [])  # type: ignore[call-overload, unused-ignore]
    return ast.copy_location(definition, node)
