"""Read-only data that a kernel or a host program carries with it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import memref
from nvdsl.ir.trace import current


def constant_data(data: NDArray[np.integer]) -> Any:
    """A memref of these integers."""
    trace = current()

    def declare() -> Any:
        name = f"nvdsl_data_{len(trace.symbols.operations)}"
        kind = ir.MemRefType.get(data.shape, ir.IntegerType.get_signless(8 * data.itemsize))
        bindings.memref.global_(
            name,
            kind,
            sym_visibility="private",
            initial_value=ir.DenseElementsAttr.get(data),
            constant=True,
            ip=ir.InsertionPoint.at_block_begin(trace.symbols),
        )
        return memref.get_global(kind, name)

    return trace.hoisted(trace.constant_data, data.tobytes(), declare)


def c_string(text: bytes) -> Any:
    return constant_data(np.frombuffer(text + b"\0", np.uint8))
