"""Finding a function's syntax tree."""

from __future__ import annotations

import ast
import functools
import linecache
from types import CodeType, FunctionType

from nvdsl.errors import CompileError, Place


class Source:
    """A function's file as it read when the function was decorated, whatever is saved later."""

    def __init__(self, function: FunctionType) -> None:
        self.code = code = function.__code__
        linecache.checkcache(code.co_filename)
        self._lines = linecache.getlines(code.co_filename, function.__globals__)
        self.place = Place(code.co_filename, code.co_firstlineno)

    def definition(self) -> tuple[ast.FunctionDef | ast.Lambda, str | None]:
        """The function's node, which is shared and must not be changed, and its class's name."""
        code = self.code
        found = _definitions("".join(self._lines)).get((code.co_name, code.co_firstlineno), [])
        if len(found) > 1:
            found = [entry for entry in found if _encloses(entry[0], code)][-1:]
        if not found:
            raise CompileError(
                f"the source of {code.co_name} cannot be had, and its control flow is read there",
                "Define it in a file or a notebook cell, not through exec(), `python -c` or "
                "standard input. If its file was edited since its import, import it again.",
                self.place,
            )
        return found[0]


def _encloses(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Tells apart lambdas that share a line."""
    assert isinstance(node, ast.Lambda)
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [span for span in code.co_positions() if span[3]]
    return all(start <= (a or 0, c or 0) and (b or 0, d or 0) <= end for a, b, c, d in spans)


_Definitions = dict[tuple[str, int], list[tuple[ast.FunctionDef | ast.Lambda, str | None]]]


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> _Definitions:
    """Every function of a file, by its name and the first line that its code object reports."""
    found: _Definitions = {}
    try:
        pending: list[tuple[ast.AST, str | None]] = [(ast.parse(text), None)]
    except SyntaxError:
        return found
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((node.name, first), []).append((node, owner))
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append((node, owner))
        inner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return found
