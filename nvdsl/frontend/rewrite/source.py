"""Finding a function's syntax tree, in the text that its code was compiled from."""

from __future__ import annotations
import __future__

import ast
import collections
import dis
import functools
import linecache
import sys
import warnings
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.bytecode import instructions, steps_of

Definition = tuple[ast.FunctionDef | ast.Lambda, str | None]

_NAMING = {*dis.hasname, *dis.hasfree}
_OPERANDS = {*_NAMING, *dis.haslocal, *dis.hasconst}
_COMPUTING = ("LOAD_SMALL_INT", "BINARY", "UNARY", "COMPARE", "IS_OP", "CONTAINS", "BUILD")
_LEAVING = ("JUMP", "POP_JUMP", "RETURN")
_ANONYMOUS = ("<lambda>", "comp>", "<genexpr>")

#: The last few texts of each file: a factory's code may be older than the file.
_texts: dict[str, collections.deque[str]] = collections.defaultdict(
    lambda: collections.deque(maxlen=4)
)


class Source:
    def __init__(self, function: FunctionType) -> None:
        self.code = code = function.__code__
        self.place = Place(code.co_filename, code.co_firstlineno)
        linecache.checkcache(code.co_filename)
        lines = linecache.getlines(code.co_filename, function.__globals__)
        # From Python 3.13, the prompt and `python -c` keep their text apart, by code object.
        text = "".join(lines or getattr(linecache, "_getlines_from_code", lambda _: [])(code))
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
                found = [entry for entry in found if _is_this_lambda(entry, code)]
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
            "Define it in a file or a notebook cell, not through exec() or standard input. "
            "The prompt and `python -c` need Python 3.13. If its file was edited since its import, "
            "import it again.",
            self.place,
        )


def compile_again(source: str | ast.Module, filename: str = "<source>", flags: int = 0) -> Any:
    """Without the warnings that Python gave the first time, which a filter may make errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        warnings.filterwarnings("ignore", "invalid .*escape", DeprecationWarning)
        return compile(source, filename, "exec", flags, dont_inherit=True)


def _is_this_lambda(definition: Definition, code: CodeType) -> bool:
    """Tells apart lambdas that share a line by their bytecode, since Python may keep no columns."""
    node, class_name = definition
    scopes: Any = ast.parse(f"class {class_name or '_'}: lambda {','.join(code.co_freevars)}: 0")
    scopes.body[0].body[0].value.body = node
    found = compile_again(scopes)
    for _ in "class", "closure", "lambda":
        found = [each for each in found.co_consts if isinstance(each, CodeType)][-1]
    return bool(_meaning(found) == _meaning(code))


def _meaning(value: Any) -> Any:
    """Equal for two constants, or two code objects, that behave alike."""
    if not isinstance(value, CodeType):
        return value if isinstance(value, frozenset) else repr(value)
    # A nested function's qualified name is a constant in Python 3.10.
    steps = [s for s in steps_of(value) if not str(s.value).endswith(_ANONYMOUS)]
    return (
        value.co_varnames,
        (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount),
        value.co_flags & (CO_VARARGS | CO_VARKEYWORDS),
        [(step.op, _meaning(step.value)) for step in steps],
    )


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
        return compile_again(text, flags=flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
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
    if sys.version_info < (3, 11) and not is_pytests:
        # There, a function's code depends on nothing else in its file.
        return False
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
        last = None
        for step, line in instructions(each):
            if line is None or line in left_out or isinstance(step.argval, CodeType):
                continue
            # With no columns, the operand before it on the line stands for its place.
            place = getattr(step, "positions", (line, last if last and last[0] == line else None))
            if step.opcode in _OPERANDS and step.argval is not None:
                last = line, _meaning(step.argval)
            if step.opcode in dis.hasconst:
                value = each.co_consts[step.arg or 0]
                if type(value) is tuple and all(type(name) is str for name in value):
                    # Keyword names take their call's position, which depends on the imports.
                    found.add(value)
                elif value is not None:
                    found.add((place, type(value), value))
            elif step.opcode in dis.haslocal:
                # Python may fuse two of these, and drop the second's position.
                for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                    found.add((line, previous[1] if previous[0] == line else None, name))
                    previous = line, name
            elif step.opcode in _NAMING:
                found.add((place, step.argval))
            elif step.opname.startswith(_COMPUTING):
                found.add((place, step.opname, step.arg))
            elif step.opname.startswith(_LEAVING):
                found.add((place, "TRUE" in step.opname))
    return found
