"""MLIR's locations and diagnostics, in the user's terms."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.ir.bindings import ir

# Notes that print IR, or that repeat the call stack.
_NOISE = ("see current operation", "called from", "diagnostic emitted with trace")
# Errors that fail no pass: see `serialize._NO_TOOLKIT`; and `convert-vector-to-llvm` leaves an
# access to a `#gpu.address_space` to the next pass.
_HARMLESS = ("CUDA path:", "conversion of memref memory space")
_ILLEGAL = re.compile(r"failed to legalize operation ('[\w.]+').*", re.DOTALL)
_CURRENT_OP = re.compile(r'see current operation:\s+(?:%\S+ = )?"((?:nv)?gpu\.[\w.]+)"')
_collecting = threading.Lock()


def place_of(location: Any) -> Place | None:
    """The innermost source line in an MLIR location."""
    if location.is_a_file():
        return Place(location.filename, location.start_line) if location.start_line else None
    if location.is_a_callsite():
        inner = [location.callee, location.caller]
    elif location.is_a_fused():
        inner = location.locations
    else:
        inner = [location.child_loc] if location.is_a_name() else []
    return next(filter(None, map(place_of, inner)), None)


def error_at(op: Any, cause: str, remedy: str = "") -> CompileError:
    # What a pass makes may have no line.
    while not (place := place_of(op.location)) and op.operation.parent is not None:
        op = op.operation.parent
    return CompileError(cause, remedy, place)


@contextmanager
def errors_collected(context: Any) -> Iterator[None]:
    """For passes and translations. The bindings abort if one reports an error and succeeds."""
    errors = []

    def note(diagnostic: Any) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            errors.append(ir.DiagnosticInfo(diagnostic))
        return True

    with _collecting, context.attach_diagnostic_handler(note):
        context.emit_error_diagnostics = True
        try:
            yield
        except ir.MLIRError as failure:
            failure.error_diagnostics = errors
            raise
        except RuntimeError:
            # What a translation to LLVM IR raises, with no word of the cause.
            if not errors:
                raise
            raise CompileError(_cause(errors[0]), place=place_of(errors[0].location)) from None
        finally:
            context.emit_error_diagnostics = False


def _cause(diagnostic: Any) -> str:
    """Some verifiers leave the op's name to a note."""
    cause = _ILLEGAL.sub(r"\1 cannot be lowered", diagnostic.message)
    op = _CURRENT_OP.search("\n".join(note.message for note in diagnostic.notes))
    return f"'{op[1]}': {cause}" if op and op[1] not in cause else cause


@contextmanager
def as_compile_errors(fallback: Place | None = None) -> Iterator[None]:
    """Turns an MLIR failure into a `CompileError` at the line of its first diagnostic."""
    try:
        yield
    except ir.MLIRError as failure:
        found = [d for d in failure.error_diagnostics if not d.message.startswith(_HARMLESS)]
        if not found:
            raise CompileError(failure.message, place=fallback) from None
        first = found[0]
        error = CompileError(_cause(first), place=place_of(first.location) or fallback)
        for note in first.notes:
            if not note.message.startswith(_NOISE) and (place := place_of(note.location)):
                error.related.append((note.message, place))
        raise error from None
