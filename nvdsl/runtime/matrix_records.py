"""Puts printed matrices together from the records that `language/printing/matrices.py` sends.

Threads print their own parts, in any order, so that a kernel needs no barrier and no memory for it.
Each record starts with `MARK`, which the user's own text has doubled:

    matrix N of block B thread T is {description} from SOURCE shape ROWS COLUMNS
    matrix N of block B thread T has POSITION=VALUE POSITION=VALUE ...
    line of block B thread T: the user's text, with a reference for each matrix, and then `END`

T is the first of the threads that send the matrix. N has the print's place in the kernel in its
high half, and counts that thread's visits in its low half. A position of -1 is padding.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nvdsl.runtime.matrix_text import LOST, Description

#: A noncharacter: Unicode reserves it for a program's internal use.
MARK = "\ufdd0"
VISIT_BITS = 32

# As printf's formats.
MATRIX = f"{MARK}matrix %llx of block %lld thread %lld"
LINE = f"{MARK}line of block %lld thread %lld: "
REFERENCE = f"{MARK}<matrix %llx of thread %lld>"
END = f"{MARK};"

_REFERENCE = re.compile(f"{MARK}{MARK}|{MARK}<matrix ([0-9a-f]+) of thread ([0-9]+)>")
_RECORD = re.compile(
    rf"""{MARK}(?:
        (?P<mark>{MARK})
      | matrix\ (?P<number>[0-9a-f]+)\ of\ block\ (?P<block>\d+)\ thread\ (?P<thread>\d+)\ (?:
            is\ (?P<description>{{.*}})\ from\ (?P<source>-?\d+)\ shape(?P<shape>(?:\ \d+)+)
          | has(?P<elements>(?:\ -?\d+=\S+)+)
        )\n
      | line\ of\ block\ (?P<line_block>\d+)\ thread\ (?P<line_thread>\d+):\ (?P<text>
            [^{MARK}]*(?:{MARK}[{MARK}<][^{MARK}]*)*
        ){END}
    )""",
    re.VERBOSE,
)
_INCOMPLETE = (
    f"nvdsl: some printed elements did not arrive, and show as {LOST} or not at all. The driver's "
    "printf buffer overflowed, or only some of the threads that hold them got to the print.\n"
)


@dataclass
class _Matrix:
    description: Description | None = None
    #: The place in the kernel, and the address or the threads that the elements come from.
    source: tuple[int, str] | None = None
    elements: dict[int, str] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return self.description is not None and len(self.elements) == self.description.count

    def text(self) -> str:
        return self.description.text(self.elements) if self.description else LOST


class _Line(NamedTuple):
    block: str
    thread: str
    parts: list[str | _Matrix]

    @property
    def matrices(self) -> list[_Matrix]:
        return [part for part in self.parts if isinstance(part, _Matrix)]


class Assembler:
    """Passes on one launch's output in order, with each matrix as text in place of its records."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._matrices: defaultdict[tuple[str, ...], _Matrix] = defaultdict(_Matrix)
        #: A line whose matrices are not whole yet, and all that came after it.
        self._waiting: deque[str | _Line] = deque()
        #: For each line of a block, how often each thread has printed it.
        self._printed: defaultdict[Any, Counter[str]] = defaultdict(Counter)

    def write(self, text: str) -> None:
        """`text` is that of whole calls of printf."""
        done = 0
        for record in _RECORD.finditer(text):
            self._waiting.append(text[done : record.start()])
            done = record.end()
            if record["number"]:
                self._add(record)
            else:
                self._waiting.append(record["mark"] or self._line(record))
        self._waiting.append(text[done:])
        self._pass_on(waits=True)

    def close(self) -> None:
        lines = (line for line in self._waiting if isinstance(line, _Line))
        if any(not matrix.is_whole for line in lines for matrix in line.matrices) or any(
            matrix.description is None for matrix in self._matrices.values()
        ):
            self._waiting.append(_INCOMPLETE)
        self._pass_on(waits=False)
        self._matrices.clear()
        self._printed.clear()

    def _add(self, record: re.Match[str]) -> None:
        key = record.group("number", "block", "thread")
        if self._matrices[key].is_whole:
            # A graph's replays come out with the next launch, and each counts from 0.
            del self._matrices[key]
        matrix = self._matrices[key]
        if record["elements"]:
            pairs = (pair.split("=") for pair in record["elements"].split())
            matrix.elements.update((int(at), value) for at, value in pairs if at != "-1")
        else:
            shape = list(map(int, record["shape"].split()))
            matrix.description = Description(shape, **json.loads(record["description"]))
            matrix.source = int(record["number"], 16) >> VISIT_BITS, record["source"]

    def _line(self, record: re.Match[str]) -> _Line:
        block, thread, text = record.group("line_block", "line_thread", "text")
        parts: list[str | _Matrix] = []
        done = 0
        for found in _REFERENCE.finditer(text):
            part = self._matrices[found[1], block, found[2]] if found[1] else MARK
            parts += text[done : found.start()], part
            done = found.end()
        return _Line(block, thread, [*parts, text[done:]])

    def _pass_on(self, waits: bool) -> None:
        texts = []
        while self._waiting:
            first = self._waiting[0]
            if waits and isinstance(first, _Line) and not all(m.is_whole for m in first.matrices):
                break
            texts.append(self._once(first) if isinstance(first, _Line) else first)
            self._waiting.popleft()
        if text := "".join(texts):
            self._write(text)

    def _once(self, line: _Line) -> str:
        """Each warp that gets to the print of a tile sends it. Only what is new is shown."""
        text = "".join(part if isinstance(part, str) else part.text() for part in line.parts)
        counts = self._printed[line.block, text, tuple(matrix.source for matrix in line.matrices)]
        is_new = counts[line.thread] == max(counts.values(), default=0)
        counts[line.thread] += 1
        return text if is_new else ""
