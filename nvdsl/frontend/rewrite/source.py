"""Finding a function's syntax tree, in the text that its code was compiled from."""

from __future__ import annotations
import __future__

import ast
import collections
import dis
import functools
import linecache
from types import CodeType, FunctionType
from typing import Any

from nvdsl.errors import CompileError, Place

Definition = tuple[ast.FunctionDef | ast.Lambda, str | None]

_NAMING = {*dis.hasname, *dis.hasfree}
_COMPUTING = ("LOAD_SMALL_INT", "BINARY", "UNARY", "COMPARE", "IS_OP", "CONTAINS", "BUILD")
_LEAVING = ("JUMP", "POP_JUMP", "RETURN")

#: The last few texts of each file: a factory's code may be older than the file.
_texts: dict[str, collections.deque[str]] = collections.defaultdict(
    lambda: collections.deque(maxlen=4)
)


class Source:
    def __init__(self, function: FunctionType) -> None:
        self.code = code = function.__code__
        self.place = Place(code.co_filename, code.co_firstlineno)
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        known = _texts[code.co_filename]
        if text not in known:
            known.appendleft(text)
        self._texts = list(known)

    def definition(self) -> Definition:
        """The function's node, which is shared and must not be changed, and its class's name."""
        code, has_changed = self.code, False
        for text in self._texts:
            found = _definitions(text).get((code.co_name, code.co_firstlineno), [])
            if len(found) > 1:
                found = [entry for entry in found if _encloses(entry[0], code)][-1:]
            if found and _compiles_to(text, found[0][0], code):
                return found[0]
            has_changed |= bool(found)
        if has_changed:
            raise CompileError(
                f"the source of {code.co_name} is not the code that Python imported",
                "Import its file again if it was edited. An import hook that rewrites functions, "
                "such as a type checker's, must leave this one out.",
                self.place,
            )
        raise CompileError(
            f"the source of {code.co_name} is not available, and nvdsl needs it for control flow",
            "Define it in a file or a notebook cell, not through exec(), `python -c` or "
            "standard input. If its file was edited since its import, import it again.",
            self.place,
        )


def _encloses(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    """Tells apart lambdas that share a line."""
    assert isinstance(node, ast.Lambda)
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    spans = [span for span in code.co_positions() if span[3]]
    return all(start <= (a or 0, c or 0) and (b or 0, d or 0) <= end for a, b, c, d in spans)


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], list[Definition]]:
    """Every function of a file, by its name and the first line that its code object reports."""
    found: dict[tuple[str, int], list[Definition]] = {}
    tree = _compiled(text, ast.PyCF_ONLY_AST)
    pending: list[tuple[ast.AST, str | None]] = [(tree, None)] if tree else []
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


@functools.lru_cache(maxsize=32)
def _compiled(text: str, flags: int) -> Any:
    try:
        # A notebook's cell may use `await`.
        return compile(text, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError):
        return None


def _nested(code: CodeType) -> list[CodeType]:
    """The code and all that it defines."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(each for constant in inner for each in _nested(constant))]


def _compiles_to(text: str, node: ast.AST, code: CodeType) -> bool:
    module = _compiled(text, code.co_flags & __future__.annotations.compiler_flag)
    candidates = [
        other
        for other in (_nested(module) if module else ())
        if (other.co_name, other.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    if code in candidates:
        return True
    # pytest compiles its own statements in place of each `assert`.
    asserts = [n for n in ast.walk(node) if isinstance(n, ast.Assert)]
    is_pytests = any("@pytest_ar" in each.co_names for each in _nested(code))
    left_out = {line for n in asserts for line in range(n.lineno, (n.end_lineno or 0) + 1)}
    outline = functools.partial(_outline, left_out=left_out if is_pytests else set())
    return outline(code) in map(outline, candidates)


def _outline(code: CodeType, left_out: set[int]) -> set[Any]:
    """What the code names and computes, and where.

    The exact bytecode also depends on the rest of the file, and a notebook compiles each statement
    separately.
    """
    found: set[Any] = set()
    for each in _nested(code):
        if each.co_firstlineno in left_out:
            continue
        count = each.co_argcount + each.co_kwonlyargcount
        found.add((each.co_firstlineno, each.co_varnames[:count]))
        previous: tuple[int, Any] = (0, None)
        for step in dis.get_instructions(each):
            line = step.positions and step.positions.lineno
            if line is None or line in left_out or isinstance(step.argval, CodeType):
                continue
            if step.opcode in dis.hasconst:
                value = each.co_consts[step.arg or 0]
                if type(value) is tuple and all(type(name) is str for name in value):
                    # Keyword names take their call's position, which depends on the imports.
                    found.add(value)
                elif value is not None:
                    found.add((step.positions, type(value), value))
            elif step.opcode in dis.haslocal:
                # Python may fuse two of these, and drop the second's position.
                for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                    found.add((line, previous[1] if previous[0] == line else None, name))
                    previous = line, name
            elif step.opcode in _NAMING:
                found.add((step.positions, step.argval))
            elif step.opname.startswith(_COMPUTING):
                found.add((step.positions, step.opname, step.arg))
            elif step.opname.startswith(_LEAVING):
                found.add((step.positions, "TRUE" in step.opname))
    return found
