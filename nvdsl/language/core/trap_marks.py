"""Names to NVDSL_SIM_TRAP the operations that MLIR sees only the parts of.

`compiler/passes/float_results.py` reads the marks, and every other build drops them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.ir.builder import assembly
from nvdsl.ir.trace import RESULT_MARKER, current
from nvdsl.language.core.values import raw


def mark(name: str, result: Any, *operands: Any, ptx_type: str = "") -> Any:
    """Returns `result`. `ptx_type` is its type, if MLIR has only its bits."""
    values = [raw(each) for each in (result, *operands)]
    assembly(f"{RESULT_MARKER}{name} {ptx_type}", ",".join("X" * len(values)), values, [])
    return result


def as_one_operation(
    name: str,
    compute: Callable[..., Any],
    *operands: Any,
    counted: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """Only `counted(result)` counts, and no NaN or infinity that `compute` makes and drops."""
    trace = current()
    if trace.target is None or trace.is_in_compound:
        return compute(*operands)
    trace.is_in_compound = True
    try:
        result = compute(*operands)
    finally:
        trace.is_in_compound = False
    mark(name, counted(result), *operands)
    return result
