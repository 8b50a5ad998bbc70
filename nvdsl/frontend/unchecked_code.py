"""Catches `type(v)` and `v is True` on a run-time value, in code that is not rewritten.

An explicit call runs a checked copy of its function. What Python calls by itself, such as
a property, an operator or a `key=`, runs the original, so `sys.settrace` stops it there.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any

from nvdsl.errors import CompileError, Place
from nvdsl.frontend.captured_state.holders import UNSET
from nvdsl.frontend.captured_state.uses import Use, uses_in
from nvdsl.frontend.control_flow.object_graph import ObjectGraph
from nvdsl.language.core.values import Value
from nvdsl.language.printing.printf import has_run_time_part


@contextlib.contextmanager
def watched(codes: set[CodeType]) -> Iterator[None]:
    if not codes:
        yield
        return
    outer = sys.gettrace()
    sys.settrace(lambda frame, *_: _on_event if frame.f_code in codes else None)
    try:
        yield
    finally:
        sys.settrace(outer)


def _on_event(frame: FrameType, event: str, argument: Any) -> Any:
    code, line = frame.f_code, frame.f_lineno
    type_tests = uses_in(code).type_tests.get(line, ()) if event == "line" else ()
    if any(_may_be_run_time(use, frame.f_locals) for use in type_tests):
        name = getattr(code, "co_qualname", code.co_name)
        raise CompileError(
            f"`{name}` asks which Python object a run-time value is",
            "Put @nv.func on it, or write isinstance() or == in place of type() or `is`.",
            Place(code.co_filename, line),
        )
    return _on_event


def _may_be_run_time(operand: Use | None, variables: dict[str, Any]) -> bool:
    if operand and (value := _stored_at(operand, variables)) is not UNSET:
        return isinstance(value, Value)
    graph = ObjectGraph(variables.items(), (), into_iterators=True)
    held = (part for holder in graph.holders for part in holder.parts())
    return has_run_time_part([*graph.objects.values(), *held])


def _stored_at(use: Use, variables: dict[str, Any]) -> Any:
    """What lies at the end of a path, unless it takes running code to find out."""
    value = variables.get(use.variable, UNSET)
    for name in use.path:
        found = inspect.getattr_static(value, name, UNSET) if isinstance(name, str) else UNSET
        if isinstance(found, MemberDescriptorType):
            found = getattr(value, name, UNSET)
        elif hasattr(type(found), "__get__"):
            return UNSET
        value = found
    return value
