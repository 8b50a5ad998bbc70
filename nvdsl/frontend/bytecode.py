"""A code object's instructions, in one spelling for every version of Python."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_SYNONYMS = {
    "CALL_FUNCTION": "CALL",
    "CALL_METHOD": "CALL",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    # An inlined comprehension sets a variable's value aside, and does not use it.
    "LOAD_FAST_AND_CLEAR": "DELETE_FAST",
}
_WITHOUT_MEANING = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"}


class Step(NamedTuple):
    op: str
    value: Any
    line: int
    #: Whether a jump leads here, so that what is on the stack may come from elsewhere.
    joins: bool = False


def instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, int | None]]:
    """Each instruction as this Python spells it, with its line if it has one."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    return ((each, lines.get(each.offset)) for each in dis.get_instructions(code))


def steps_of(code: CodeType) -> list[Step]:
    """A jump's value is the index of the step that it leads to."""
    steps: list[Step] = []
    joins, line, index_at, jumps = False, code.co_firstlineno, {}, []
    for each, own_line in instructions(code):
        joins, line, index_at[each.offset] = (
            joins or each.is_jump_target,
            own_line or line,
            len(steps),
        )
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            jumps.append(len(steps))
        for op, value in _parts(each):
            steps.append(Step(op, value, line, joins))
            joins = False
    for at in jumps:
        steps[at] = steps[at]._replace(value=index_at[steps[at].value])
    return steps


def _parts(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    op, value = instruction.opname, instruction.argval
    if op in _WITHOUT_MEANING:
        return []
    if op == "BINARY_OP" and instruction.argrepr == "[]":
        return [("BINARY_SUBSCR", None)]
    if "FAST" in op and isinstance(value, tuple):
        # A superinstruction, such as STORE_FAST_LOAD_FAST.
        verbs = [word for word in op.split("_") if word in ("LOAD", "STORE")]
        return [(f"{verb}_FAST", name) for verb, name in zip(verbs, value, strict=True)]
    return [(_SYNONYMS.get(op, op), value)]


def is_remainder(code: CodeType, offset: int) -> bool:
    """Whether the instruction there is a `%` or a `%=`."""
    return any(
        each.offset == offset and (each.argrepr in ("%", "%=") or each.opname.endswith("_MODULO"))
        for each in dis.get_instructions(code)
    )


def has_handlers(code: CodeType) -> bool:
    """Whether the code has a `try` or a `with`."""
    return any(s.op in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for s in steps_of(code))


def is_under_a_handler(code: CodeType, offset: int) -> bool:
    """Whether a `try` or a `with` encloses the instruction there."""
    if sys.version_info >= (3, 11):
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined, unused-ignore]
        # One handler may lead to another, as that of a `yield from` does.
        while entry := next((each for each in entries if each.start <= offset < each.end), None):
            if dis.opname[code.co_code[offset := entry.target]] == "PUSH_EXC_INFO":
                return True
        return False
    return any(
        each.opname in ("SETUP_FINALLY", "SETUP_WITH") and each.offset < offset < each.argval
        for each in dis.get_instructions(code)
    )
