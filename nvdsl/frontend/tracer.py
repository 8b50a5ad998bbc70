"""Running a Python function under a trace, into a function of MLIR's."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nvdsl.errors import CompileError, Place
from nvdsl.frontend import unchecked_code
from nvdsl.frontend.captured_state.guards import Guards
from nvdsl.frontend.captured_state.holders import ArrayHolder, PrintOptionsHolder
from nvdsl.frontend.captured_state.walk import CapturedState
from nvdsl.frontend.control_flow.snapshots import PythonState
from nvdsl.frontend.diagnosis import explained
from nvdsl.ir.bindings import ir, new_context
from nvdsl.ir.target import Target
from nvdsl.ir.trace import Trace, current

# Making a context takes longer than tracing a small kernel, so all traces share one.
_context = functools.cache(new_context)
# What PTX cannot start a name with, and the names that it or the lowering gives other things.
_TAKEN = re.compile(
    r"[_\d].*|WARP_SZ|vprintf|(nvdsl_text|printfFormat|assert_(message|file|func))_\d+"
)


def symbol_for(name: str) -> str:
    """A Python name as PTX and C can spell it."""
    plain = re.sub(r"\W", "_", name.strip("<>"), flags=re.ASCII)
    return f"kernel_{plain}" if _TAKEN.fullmatch(plain) else plain


@contextlib.contextmanager
def new_module(place: Place) -> Iterator[Any]:
    with _context(), ir.Location.file(place.file, place.line, 0):
        module = ir.Module.create()
        module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
        yield module


def add_symbol(kind: str, name: str, parent: Any) -> tuple[Any, Any]:
    """A named operation at the end of a block, and its body."""
    attributes = {"sym_name": ir.StringAttr.get(name)}
    operation = ir.Operation.create(
        kind, None, None, attributes, None, 1, ip=ir.InsertionPoint(parent)
    )
    return operation, operation.regions[0].blocks.append()


def add_parameter(mlir_type: Any, name: str) -> Any:
    """A parameter of the function being traced. The IR is printed with its name."""
    return current().entry.add_argument(mlir_type, ir.Location.name(name, ir.Location.current))


def set_signature(function: Any) -> None:
    inputs = [argument.type for argument in function.regions[0].blocks[0].arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, []))


class Tracer:
    """One trace. `roots` are its function, if it has one, and then its compile-time arguments."""

    def __init__(self, place: Place, roots: Iterable[Any]) -> None:
        self._place = place
        function, *arguments = list(roots) or [None]
        self._captured = CapturedState(function, arguments)
        self._prints_matrices = False

    @contextlib.contextmanager
    def tracing(self, target: Target | None, symbols: Any, entry: Any) -> Iterator[Trace]:
        captured = self._captured
        known = PythonState(captured)
        trace = Trace(target, symbols, entry, known)
        with explained(self._place, trace, known.reasons), trace.active():
            with captured.arrays.watched(), unchecked_code.watched(captured.type_testing_code):
                yield trace
                trace.require_innermost(trace.body)
                known.check()
                captured.update()
            changed = [h for h, contents in captured.holders.items() if not h.holds(contents)]
            for holder in changed:
                if isinstance(holder, ArrayHolder):
                    raise CompileError(
                        f"this writes to `{holder.label}`, an array from outside the kernel",
                        "Pass it as an argument.",
                    )
            if changed:
                # What the trace has stored, such as a cached property, may lead to more.
                self._captured = captured.again()
            for each in captured, self._captured:
                each.arrays.read.clear()
            self._prints_matrices = trace.printed_matrices > 0

    def guards(self) -> Guards:
        """Made after the trace, so that what the trace itself changed causes no retrace."""
        options = [PrintOptionsHolder(np, "np.printoptions")] * self._prints_matrices
        return Guards([*self._captured.guarded(), *options])
