"""Small tools for syntax trees, and the hidden variables that the rewrite adds.

Hidden names start with "@", which no name of the user's can.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

FRAME = "@frame"
RETURNED = "@returned"
RESULT = "@result"

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
#: Python 3.10 has no `except*`.
TRIES: tuple[type[ast.Try], ...] = (ast.Try, getattr(ast, "TryStar", ast.Try))
_LEAVES = (ast.Name, ast.Constant, *FUNCTIONS, ast.ClassDef)


def is_flag(name: str) -> bool:
    """Whether a variable records a `break`, `continue` or `return`."""
    return name == RETURNED or name.startswith(("@stop", "@skip"))


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr | bool) -> ast.Assign:
    return ast.Assign(
        [ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value)
    )


def method_call(owner: str, method: str, *arguments: Any) -> ast.Call:
    nodes = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments]
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), nodes, [])


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(parameters([]), body)


def parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def located(nodes: list[Any], original: ast.AST) -> list[Any]:
    """Gives new nodes the first line of the one that they replace, for tracebacks and for MLIR."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not hasattr(node, "lineno"):
            node.lineno = node.end_lineno = original.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0
            pending += ast.iter_child_nodes(node)
    return nodes


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Walks a function's own scope: it yields a nested function or class, but not its insides."""
    pending = list(nodes)
    for node in pending:
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, _LEAVES):
            pending += ast.iter_child_nodes(node)


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return names


def read_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Every name that the nodes may read, nested functions included."""
    return variables_of(read_paths(nodes))


def variables_of(paths: Iterable[str]) -> set[str]:
    return {path.partition(".")[0] for path in paths}


def read_paths(nodes: Iterable[ast.AST]) -> set[str]:
    """As `read_names`, but gives `name.attribute` where only that attribute is read."""
    names = set()
    pending = list(nodes)
    for node in pending:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.add(node.value.id + ("" if node.attr[:2] == "__" else f".{node.attr}"))
            continue
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Store):
                names.add(node.id)
            continue
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            names.update(node.names)
        pending += ast.iter_child_nodes(node)
    return names


def parameter_names(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
