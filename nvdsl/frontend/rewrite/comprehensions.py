"""From Python 3.12, a comprehension runs in its function's frame.

Its variable cannot then be told from a variable of the function that has the same name, and a
run-time branch would miss what changes in it. Such a comprehension gets a frame of its own again.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Set

from nvdsl.frontend.rewrite.syntax import assigned_names, load

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp


def unshadowed(node: Comprehension, variables: Set[str]) -> ast.expr:
    targets = assigned_names(clause.target for clause in node.generators)
    if sys.version_info < (3, 12) or variables.isdisjoint(targets):
        return node
    parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
    names = [f"@part{at}" for at in range(len(parts))]
    target = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
    items = ast.GeneratorExp(ast.Tuple(parts, ast.Load()), node.generators)
    return type(node)(*map(load, names), [ast.comprehension(target, items, [], 0)])  # type: ignore[arg-type, call-arg, unused-ignore]
