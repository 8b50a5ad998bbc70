"""What a function's bytecode does with each variable: the attributes and items that it takes."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from nvdsl.frontend.bytecode import Step, steps_of

#: Stands for an attribute whose name is computed.
ANY = "*"
#: Stands for what `==` and `in` read of a namespace.
COMPARED = "=="
#: The steps from a variable to an object: an attribute's name, or a key in a tuple of one.
Path = tuple[Any, ...]

_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_GLOBAL_USES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_BY_NAME = ("getattr", "hasattr")
_INTROSPECTING = {"isinstance", "type", "id", "is_", "is_not", "isscalar", "getLogger"}
_HANDLING_MISSING = {*_BY_NAME, "vars", "dir", "__dict__", "suppress", "__exit__", "__getattr__"}


class Use(NamedTuple):
    """A path from a variable. The object at its end escapes."""

    variable: str
    path: Path
    line: int


@dataclass
class Uses:
    globals: list[Use] = field(default_factory=list)
    cells: list[Use] = field(default_factory=list)
    locals: list[Use] = field(default_factory=list)
    #: The attributes that are taken of local variables and of results, each with a line.
    attributes: dict[str, int] = field(default_factory=dict)
    #: The attributes that are assigned.
    stored: set[str] = field(default_factory=set)
    #: A module, with a dot for each level of a relative import; then a name that is taken from it.
    imports: list[Use] = field(default_factory=list)
    #: Whether the code can tell that an attribute is missing, and go on.
    handles_missing: bool = False
    #: Whether it asks what an object is, which a stand-in would answer wrongly.
    introspects: bool = False
    #: By line, the operands of its own `type(x)` and `x is True`. None is a computed one.
    type_tests: dict[int, list[Use | None]] = field(default_factory=dict)
    #: The code objects, this one or nested, that have such tests.
    type_testing_code: set[CodeType] = field(default_factory=set)

    def add_local(self, use: Use) -> None:
        self.locals.append(use)
        self.attributes |= {step: use.line for step in use.path if isinstance(step, str)}


def _path(steps: list[Step], at: int) -> tuple[Path, int]:
    """The path that starts at a step, and where it ends."""
    path: list[Any] = []
    while not (step := steps[at]).joins:
        following = steps[at + 1]
        if step.op == "LOAD_ATTR":
            path.append(ANY if step.value == "__dict__" else step.value)
            at += 1
            if step.value == "get" and _is_constant_argument(steps, at):
                return (*path, (following.value,)), at
        elif step.op == "LOAD_CONST" and following.op == "BINARY_SUBSCR" and not following.joins:
            path.append((step.value,))
            at += 2
        else:
            break
    return tuple(path), at


def _is_constant_argument(steps: list[Step], at: int) -> bool:
    """Whether a constant is all of a call's next argument, with at most a simple one after it."""
    first, second, third = steps[at : at + 3]
    is_simple = second.op in ("LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL")
    return first.op == "LOAD_CONST" and (second.op == "CALL" or (is_simple and third.op == "CALL"))


def _named_attribute(steps: list[Step], at: int) -> str:
    """In `getattr(path, ...`, the name if it is written out."""
    name = steps[at].value
    return name if type(name) is str and _is_constant_argument(steps, at) else ANY


def _type_tests(steps: list[Step]) -> dict[int, list[Use | None]]:
    found: dict[int, list[Use | None]] = {}
    #: By where it ends, each path from a local variable, and where it starts.
    operands = {}
    for at, step in enumerate(steps):
        if step.op in ("LOAD_FAST", "LOAD_DEREF"):
            path, end = _path(steps, at + 1)
            operands[end] = Use(step.value, path, step.line), at
    arguments = {
        start: use for end, (use, start) in operands.items() if steps[end][:2] == ("CALL", 1)
    }
    for at, step in enumerate(steps):
        if step[:2] == ("LOAD_GLOBAL", "type") and not steps[at + 1].op.startswith("CALL"):
            if not (use := arguments.get(at + 1)) or use[:2] != ("self", ()):
                found.setdefault(step.line, []).append(use)
        elif step.op == "IS_OP" and type(steps[at - 1].value) is bool:
            use = None if steps[at - 1].joins else operands.get(at - 1, (None,))[0]
            found.setdefault(step.line, []).append(use)
    return found


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    """The uses in a function, and in the functions that it defines."""
    uses, steps, at = Uses(), [*steps_of(code), *[Step("", None, 0)] * 3], 0
    uses.type_tests = _type_tests(steps)
    uses.type_testing_code = {code} if uses.type_tests else set()
    closed = {*code.co_cellvars, *code.co_freevars}

    def list_for(step: Step) -> Any:
        if step.op in _GLOBAL_USES:
            return uses.globals.append
        if step.op.endswith("DEREF"):
            return uses.cells.append if step.value in code.co_freevars else uses.add_local
        is_local = step.op == "LOAD_FAST" and step.value not in closed
        return uses.add_local if is_local else None

    while at < len(steps) - 3:
        step, at = steps[at], at + 1
        takes_name = step.op == "LOAD_GLOBAL" and step.value in _BY_NAME and list_for(steps[at])
        if takes_name:
            step, at = steps[at], at + 1
        if step.op == "LOAD_GLOBAL" and step.value[0] == "@":
            # pytest's `assert` explains a failure with such helpers, `locals` among them.
            at = _path(steps, at)[1]
            continue
        is_for_super = step.value == "__class__" and steps[at + 1].op == "LOAD_SUPER_ATTR"
        if is_for_super or (step.op == "STORE_DEREF" and step.value not in code.co_freevars):
            continue
        if add := list_for(step):
            path, at = _path(steps, at) if step.op.startswith("LOAD") else ((), at)
            if takes_name:
                path += (_named_attribute(steps, at),)
            elif steps[at].op in _ATTRIBUTE_STORES and add != uses.add_local:
                add(Use(step.value, (*path, steps[at].value), step.line))
            add(Use(step.value, path, step.line))
        elif step.op in _ATTRIBUTE_STORES:
            uses.stored.add(step.value)
        elif step.op in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            uses.attributes[ANY if step.value == "__dict__" else step.value] = step.line
        elif step.op == "IMPORT_NAME":
            module, names = "." * steps[at - 3].value + step.value, steps[at - 2].value
            paths = [(name,) for name in names or ()] or [()]
            uses.imports += [Use(module, path, step.line) for path in paths]
        elif step.op == "MATCH_CLASS":
            uses.attributes |= dict.fromkeys((*steps[at - 2].value, "__match_args__"), step.line)
            uses.handles_missing = True
        elif step.op == "SETUP_FINALLY" or (
            step.op == "PUSH_EXC_INFO" and steps[at].op != "WITH_EXCEPT_START"
        ):
            uses.handles_missing = True
        elif step.op == "CONTAINS_OP" or (step.op == "COMPARE_OP" and step.value in ("==", "!=")):
            if steps[at - 2].op != "LOAD_CONST" or steps[at - 1].joins:
                uses.attributes[COMPARED] = step.line
        elif step.op == "IS_OP":
            uses.introspects |= steps[at - 2][:2] != ("LOAD_CONST", None)
        uses.introspects |= step.op.startswith("MATCH")
    uses.handles_missing |= code.co_name in _HANDLING_MISSING or not _HANDLING_MISSING.isdisjoint(
        code.co_names
    )
    uses.introspects |= uses.handles_missing or not _INTROSPECTING.isdisjoint(code.co_names)
    for inner in (uses_in(c) for c in code.co_consts if isinstance(c, CodeType)):
        for use in inner.cells:
            (uses.cells.append if use.variable in code.co_freevars else uses.add_local)(use)
        uses.globals += inner.globals
        uses.imports += inner.imports
        uses.stored |= inner.stored
        uses.attributes |= inner.attributes
        uses.handles_missing |= inner.handles_missing
        uses.introspects |= inner.introspects
        uses.type_testing_code |= inner.type_testing_code
    for listed in uses.globals, uses.cells, uses.locals:
        listed[:] = {use[:2]: use for use in reversed(listed)}.values()
    return uses
