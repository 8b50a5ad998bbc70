"""Refuses introspection, such as `hasattr`, that would see a stand-in and not its value."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from nvdsl.errors import CompileError, Error
from nvdsl.frontend.control_flow.aliases import identity_is_unknown
from nvdsl.frontend.control_flow.snapshots import python_state
from nvdsl.frontend.diagnosis import translated
from nvdsl.ir.trace import current, tracing
from nvdsl.language.core.ranges import Range
from nvdsl.language.core.types import python_type
from nvdsl.language.core.values import Scalar, Value, describe
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.printing.printf import Text

_STAND_IN = re.compile(r"\b(Scalar|Deferred|_Builtin|Vector|Fragment|Tensor|Range|Text)\b")
#: TypeErrors that a real number raises too. Programs catch them to detect a sequence.
_NOT_A_SEQUENCE = re.compile(
    r"(Scalar|Deferred|_Builtin)'? (has no len|object is not \w+able)|non-iterable"
)


def counterparts(value: Any) -> tuple[type, ...]:
    """The classes that a stand-in's value may have when Python runs the same code."""
    if isinstance(value, Scalar):
        return value.dtype._numpy.type, python_type(value.dtype)
    if isinstance(value, Value | Tensor):
        return (np.ndarray,)
    return (range,) if isinstance(value, Range) else (str,) if isinstance(value, Text) else ()


def checked_getattr(value: Any, name: str, /, *default: Any) -> Any:
    # Programs look for `shape` and its like to tell an array from one of Python's numbers.
    kinds = counterparts(value)[-1:]
    if default and any(hasattr(kind, name) for kind in kinds) and not hasattr(value, name):
        raise CompileError(
            f"Python's {kinds[0].__name__} has `{name}`, and a run-time value ({describe(value)}) "
            "does not",
            "Test with isinstance(), or use what the language has in its place.",
        )
    return getattr(value, name, *default)


def _hasattr(value: Any, name: str, /) -> bool:
    return checked_getattr(value, name, _hasattr) is not _hasattr


def _id(value: Any, /) -> int:
    if id(value) in python_state().aliases.copies:
        raise identity_is_unknown(value)
    return id(value)


def _of_an_object(function: Any) -> Any:
    def call(*arguments: Any) -> Any:
        if not arguments:
            raise CompileError(
                f"`{function.__name__}()` hides which variables this code uses",
                "Name them in the code, or keep them in a dict.",
            )
        return function(*arguments)

    return call


def _get_logger(name: str | None = None) -> logging.Logger:
    python_state().captured.watch(logger := logging.getLogger(name))
    return logger


#: By the original's identity.
CHECKED: dict[int, Any] = {
    id(getattr): checked_getattr,
    id(hasattr): _hasattr,
    id(id): _id,
    id(logging.getLogger): _get_logger,
    id(vars): _of_an_object(vars),
    id(dir): _of_an_object(dir),
}


class Catchable:
    """Wraps the body of a `try` or a `with`, so that it cannot catch what only tracing raises."""

    def __init__(self, has_jumped: Callable[[], bool]) -> None:
        self._has_jumped = has_jumped

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: Any, raised: BaseException | None, trail: TracebackType | None
    ) -> None:
        if raised is None or isinstance(raised, Error) or not tracing():
            return
        reasons = python_state().reasons
        if self._has_jumped():
            raise CompileError(
                f"{raised!r} is raised on the way out of a `return`, `break` or `continue`",
                "Move the jump after the `finally` or the `with` that raises it.",
            ).with_traceback(trail) from None
        if _is_ours(raised, reasons):
            raise translated(raised, current(), reasons).with_traceback(trail) from None


def _is_ours(raised: BaseException, unset: Any) -> bool:
    text = str(raised)
    if isinstance(raised, NameError):
        return any(f"'{name}'" in text for name in unset)
    if isinstance(raised, AttributeError):
        return any(hasattr(kind, raised.name or "") for kind in counterparts(raised.obj))
    is_about_one = isinstance(raised, TypeError) and _STAND_IN.search(text)
    return bool(is_about_one) and not _NOT_A_SEQUENCE.search(text)
