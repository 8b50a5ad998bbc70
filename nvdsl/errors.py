"""What nvdsl raises. A message gives the place, its source line, the cause and the remedy."""

from __future__ import annotations

import linecache
import re
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

FaultKind = Literal[
    "out-of-bounds",
    "misaligned",
    "uninitialized",
    "race",
    "deadlock",
    "assert",
    "non-finite",
    "illegal",
    "unsupported",
]


#: During a trace, every error that is made, so that one which user code catches still counts.
error_log: ContextVar[list[Error] | None] = ContextVar("nvdsl_errors", default=None)


class Place(NamedTuple):
    """A line of source. `text` is given only when there is no file to read it from."""

    file: str
    line: int
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The source line, indented on a line of its own; nothing if it cannot be had."""
        text = (self.text or linecache.getline(self.file, self.line)).strip()
        return f"\n    {text}" if text else ""


class Error(Exception):
    """The base of every error that nvdsl raises."""

    def __init__(self, cause: str, remedy: str = "", place: Place | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.place = place
        #: Other lines that take part, each after the words that introduce it.
        self.related: list[tuple[str, Place]] = []
        if (log := error_log.get()) is not None:
            log.append(self)

    def __str__(self) -> str:
        lines = [f"{self.place}: {self.cause}{self.place.excerpt()}" if self.place else self.cause]
        lines += [f"{place}: {role}{place.excerpt()}" for role, place in self.related]
        return "\n".join([*lines, self.remedy]).rstrip()


class CompileError(Error):
    """The program says something that cannot be compiled."""


class MissingFeature(CompileError):
    """The kernel needs another GPU than the one it is compiled for."""


class ArgumentError(Error):
    """A call's arguments, launch shape or settings are not acceptable."""


class DeviceError(Error):
    """The driver or the device failed."""


class EstimateError(Error):
    """A launch's time cannot be estimated."""


class KernelError(Error):
    """A kernel did something wrong while it ran."""

    def __init__(
        self,
        kind: FaultKind,
        cause: str,
        remedy: str = "",
        place: Place | None = None,
        *,
        block: tuple[int, int, int] | None = None,
        thread: tuple[int, int, int] | None = None,
        buffer: str | None = None,
    ) -> None:
        super().__init__(cause, remedy, place)
        self.kind = kind
        self.block = block
        self.thread = thread
        self.buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.cause), self.__dict__


class PerformanceWarning(UserWarning):
    """The kernel is right, but ptxas could not compile it the way it was written."""


def with_article(noun: str) -> str:
    """For the name of a type, as in "an int", "an ndarray" and "a uint8"."""
    sounds_like_a_vowel = re.match(r"[aeio]|u(?!int|func|se|ni)|nd|f\d", noun, re.IGNORECASE)
    return f"an {noun}" if sounds_like_a_vowel else f"a {noun}"
