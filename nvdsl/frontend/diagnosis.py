"""Turning whatever a trace raises into an error at the user's line."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from types import TracebackType

from nvdsl.errors import CompileError, Error, KernelError, Place
from nvdsl.language.indexing import OUT_OF_BOUNDS
from nvdsl.language.tracing import is_own_file, user_place

_MAX_CALLERS = 3
_ARRAY_HINT = "NumPy cannot compute with run-time values. Use nvdsl's functions, such as nv.sqrt."


@contextlib.contextmanager
def explained(definition: Place, reasons: Mapping[str, tuple[str, str, Place]]) -> Iterator[None]:
    """`reasons` says why a run-time branch or loop left a variable unset."""
    try:
        yield
    except Exception as raised:
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(raised.__traceback__)
            if not is_own_file(frame.f_code.co_filename) and not _is_installed(frame.f_globals)
        ]
        places = list(dict.fromkeys(Place(f.f_code.co_filename, line) for f, line in frames))
        error = raised if isinstance(raised, Error) else _translated(raised, reasons)
        if error.place is None:
            error.place = places.pop() if places else definition
            error.related += [("called from here", p) for p in places[::-1][:_MAX_CALLERS]]
        if error is raised:
            raise
        if isinstance(raised, RecursionError) or error.related:
            raise error from None
        users_own = None
        for frame, line in reversed(frames):
            users_own = TracebackType(users_own, frame, frame.f_lasti, line)
        raise error from raised.with_traceback(users_own)


def _is_installed(namespace: Mapping[str, object]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in ("mlir", "numpy")


def _translated(raised: Exception, reasons: Mapping[str, tuple[str, str, Place]]) -> Error:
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
    remedy = "Python raised this while compiling, when both sides of a run-time branch are run."
    is_ufunc = isinstance(raised, TypeError) and "ufunc" in str(raised)
    return CompileError(f"{type(raised).__name__}: {raised}", _ARRAY_HINT if is_ufunc else remedy)


def for_the_caller(error: Error) -> Error:
    """The error as it leaves nvdsl: with a place, and without the frames that led to it."""
    error.place = error.place or user_place()
    if isinstance(error, KernelError) and error.kind == "assert" and OUT_OF_BOUNDS in error.cause:
        error.kind = "out-of-bounds"
    return error.with_traceback(None)
