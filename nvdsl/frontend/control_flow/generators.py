"""When a loop is left early, Python closes its generator. No trace can do that at run time."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.frontend.bytecode import is_under_a_handler
from nvdsl.frontend.control_flow.object_graph import ObjectGraph
from nvdsl.frontend.control_flow.snapshots import python_state


def refuse_pending_cleanup(items: Iterator[Any]) -> None:
    """Call it where a run-time value decides whether the next item is taken."""
    graph = ObjectGraph([("", items)], python_state().captured.objects, into_iterators=True)
    for part in graph.objects.values():
        if isinstance(part, GeneratorType) and _waits_under_a_handler(part):
            part.close()  # Otherwise its `finally` would run after the trace.
            raise CompileError(
                f"this may leave the generator `{part.__name__}` at run time, inside a `try` or a "
                "`with`",
                "Take that out of the generator, and put it around this statement.",
            )


def _waits_under_a_handler(generator: Any) -> bool:
    return inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED and is_under_a_handler(
        generator.gi_code, generator.gi_frame.f_lasti
    )
