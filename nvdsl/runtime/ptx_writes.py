"""Which parameters a piece of PTX may write through, as autograd and tuning need to know."""

from __future__ import annotations

import collections
import re

_STATEMENT = re.compile(r"\s*(?:(?:[{}]|[\w$%]+:|@!?[\w$%]+)\s*)*([a-z][\w.:]*)(.*)", re.DOTALL)
#: These end with their line, not with a semicolon.
_DEBUG_LINE = re.compile(r"\.(?:loc|file)\s.*")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_$%][\w$]*")
_RESULTS = re.compile(r"\s*(\{[^}]*\}|[^,]*)(.*)", re.DOTALL)
#: An address that one of these is given may be written, there or wherever it is passed on to.
_WRITES = re.compile(
    r"(st|atom|red|call|cp|tensormap|multimem\.(st|red)|wmma\.store|sust|sured|discard)\b"
)
_COPIES_TO_SHARED = re.compile(r"cp\..*(shared.*\.global|prefetch)")
#: These give data, not an address, so tracking stops at them.
_READS = re.compile(r"(ldu?(?!.*\.param)|setp|tex|wmma\.load|multimem)\b")


def written_names(body: str) -> set[str]:
    """All the names, of parameters among them, whose values may reach a write.

    It ignores the order of the statements, and so may give too many, but never too few.
    """
    sources: dict[str, list[str]] = collections.defaultdict(list)
    pending: list[str] = []
    for statement in _DEBUG_LINE.sub("", body).split(";"):
        if not (match := _STATEMENT.match(statement)):
            continue
        opcode, operands = match.groups()
        if _WRITES.match(opcode):
            pending += [] if _COPIES_TO_SHARED.match(opcode) else _NAME.findall(operands)
        elif not _READS.match(opcode) and (parts := _RESULTS.match(operands)):
            for result in _NAME.findall(parts[1]):
                sources[result] += _NAME.findall(parts[2])
    reached = set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += sources[name]
    return reached
