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
        #: What is wrong, as text.
        self.cause = cause
        #: What to do about it, or "".
        self.remedy = remedy
        #: The `.file` and `.line` at fault, or None.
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
    """An `nv.Error` for a program that cannot be compiled, or not for this GPU."""


class MissingFeature(CompileError):
    """The kernel needs another GPU than the one it is compiled for."""


class ArgumentError(Error):
    """An `nv.Error` for a call's arguments, its launch shape or a setting."""


class DeviceError(Error):
    """An `nv.Error` for a driver or a device that failed, or that cannot do what was asked."""


class EstimateError(Error):
    """An `nv.Error` for a launch whose time cannot be estimated."""


class KernelError(Error):
    """An `nv.Error` for what a kernel did while it ran, such as a race or a failed `assert`.

    The simulator finds the faults that `compute-sanitizer` would. On a GPU a fault surfaces at the
    next synchronisation, and all later work in that context fails.
    """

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
        #: "out-of-bounds", "misaligned", "uninitialized", "race", "deadlock", "assert",
        #: "non-finite", "illegal" or "unsupported".
        self.kind = kind
        #: The `nv.block_idx` at fault as a tuple, or None if it is not known.
        self.block = block
        #: The same for `nv.thread_idx`.
        self.thread = thread
        #: The name of the array or the shared memory concerned, or None.
        self.buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.cause), self.__dict__


class PerformanceWarning(UserWarning):
    """The kernel is right, but slower than it was written to be, as when its registers spill."""


def with_article(noun: str) -> str:
    """For the name of a type, as in "an int", "an ndarray" and "a uint8"."""
    sounds_like_a_vowel = re.match(r"[aeio]|u(?!int|func|se|ni)|nd|f\d", noun, re.IGNORECASE)
    return f"an {noun}" if sounds_like_a_vowel else f"a {noun}"
