"""Turning whatever a trace raises into an error at the user's line."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import TracebackType

from nvdsl.errors import CompileError, Error, KernelError, Place, error_log
from nvdsl.frontend.bytecode import has_handlers, is_remainder
from nvdsl.frontend.missing_attributes import missing_attribute, missing_name
from nvdsl.ir.trace import Trace, is_own_file, user_place
from nvdsl.language.core.checks import OUT_OF_BOUNDS
from nvdsl.language.core.values import Value
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Product
from nvdsl.language.printing.printf import Text

_MAX_CALLERS = 3
_CONVERSIONS = ("__index__", "__float__", "__str__")
_ARRAY_HINT = "NumPy cannot compute with run-time values. Use nvdsl's functions, such as nv.sqrt."
#: The remedy for a TypeError or an AttributeError, by a word of its message.
_HINTS = {
    "ufunc": _ARRAY_HINT,
    Product.__name__: Product._not_a_number,
    Text.__name__: Text._remedy,
}

#: Why a run-time branch or loop left each name unset: a cause, a remedy and the place.
Reasons = Mapping[str, tuple[str, str, Place]]


@contextlib.contextmanager
def _refusals_are_final() -> Iterator[None]:
    """Re-raises an nvdsl error that user code caught: plain Python would not have raised it."""
    log: list[Error] = []
    token = error_log.set(log)
    try:
        yield
    except Exception as raised:
        first = next((error for error in log if error is raised or _was_swallowed(error)), raised)
        if first is raised:
            raise
    else:
        first = next(filter(_was_swallowed, log), None)  # type: ignore[assignment]
    finally:
        error_log.reset(token)
    if first is not None:
        raise first from None


def _was_swallowed(error: Error) -> bool:
    """A traceback starts in the frame that caught it, unless C code did."""
    if error.__traceback__ is None:
        return True
    code = error.__traceback__.tb_frame.f_code
    return not (is_own_file(code.co_filename) and has_handlers(code))


@contextlib.contextmanager
def explained(definition: Place, trace: Trace, reasons: Reasons) -> Iterator[None]:
    try:
        with _refusals_are_final():
            yield
    except Exception as raised:
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(raised.__traceback__)
            if not is_own_file(frame.f_code.co_filename) and not _is_installed(frame.f_globals)
        ]
        places = list(dict.fromkeys(Place(f.f_code.co_filename, line) for f, line in frames))
        error = raised if isinstance(raised, Error) else translated(raised, trace, reasons)
        if _is_from_percent_format(raised.__traceback__):
            error.cause = "the % operator cannot format a run-time value"
            error.remedy = 'Use an f-string, as in print(f"{value:4}").'
        if error.place is None:
            error.place = places.pop() if places else definition
            error.related += [("called from here", p) for p in places[::-1][:_MAX_CALLERS]]
        if error is raised:
            if (outer := error_log.get()) is not None:
                outer.append(error)
            raise
        if isinstance(raised, RecursionError) or error.related:
            raise error from None
        users_own = None
        for frame, line in reversed(frames):
            users_own = TracebackType(users_own, frame, frame.f_lasti, line)
        raise error from raised.with_traceback(users_own)


def _is_from_percent_format(step: TracebackType | None) -> bool:
    """Whether a `%` in the user's code asked a run-time value for its number or its text."""
    while step and (called := step.tb_next):
        code, asked = step.tb_frame.f_code, called.tb_frame.f_code
        if is_own_file(asked.co_filename) and asked.co_name in _CONVERSIONS:
            return is_remainder(code, step.tb_lasti)
        step = called
    return False


def _is_installed(namespace: Mapping[str, object]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in ("mlir", "numpy")


def translated(raised: BaseException, trace: Trace, reasons: Reasons) -> Error:
    if isinstance(raised, RecursionError):
        return CompileError(
            "these calls nest past Python's recursion limit",
            "Helpers are inlined, so recursion needs an end that is known at compile time. "
            "Otherwise write a loop.",
        )
    quoted = re.findall(r"'([^']+)'", str(raised))
    name = quoted[-1] if quoted and isinstance(raised, NameError | AttributeError) else ""
    if name in reasons:
        cause, remedy, place = reasons[name]
        subject = "the returned value" if name.startswith("@") else f"`{name}`"
        error = CompileError(f"{subject} {cause}", remedy)
        error.related.append(("the paths part here", place))
        return error
    if (
        isinstance(raised, AttributeError)
        and isinstance(raised.obj, Value | Tensor)
        and raised.name
    ):
        return missing_attribute(raised.obj, raised.name)
    if isinstance(raised, AttributeError) and raised.obj is sys.modules["nvdsl"] and raised.name:
        return missing_name(sys.modules["nvdsl"], raised.name)
    hints = [hint for word, hint in _HINTS.items() if word in str(raised)]
    if hints and isinstance(raised, TypeError | AttributeError):
        remedy = hints[0]
    elif trace.scope is trace.body:
        remedy = "Python raised this while it ran the function to compile it. Correct this line."
    else:
        remedy = (
            "Python raised this while compiling, when a run-time branch or loop runs whatever its "
            "condition. Correct this line; to stop a kernel when it runs, use `assert`."
        )
    return CompileError(f"{type(raised).__name__}: {raised}", remedy)


def for_the_caller(error: Error) -> Error:
    """The error as it leaves nvdsl: with a place, and without the frames that led to it."""
    error.place = error.place or user_place()
    if isinstance(error, KernelError) and error.kind == "assert" and OUT_OF_BOUNDS in error.cause:
        error.kind = "out-of-bounds"
    return error.with_traceback(None)
