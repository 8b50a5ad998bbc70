"""Read-only bytes that a kernel or a host program carries with it."""

from __future__ import annotations

from typing import Any

from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import linkage, llvm, named_type, pointer_type
from nvdsl.ir.trace import current


def constant_data(data: bytes) -> Any:
    """A pointer to them, aligned to 8 bytes."""
    trace = current()

    def declare() -> Any:
        name = f"nvdsl_data_{len(trace.symbols.operations)}"
        bindings.llvm.GlobalOp(
            named_type(f"!llvm.array<{len(data)} x i8>"),
            name,
            linkage(llvm.Linkage.Internal),
            constant=True,
            value=ir.StringAttr.get(data),
            alignment=8,
            ip=ir.InsertionPoint.at_block_begin(trace.symbols),
        )
        return llvm.mlir_addressof(pointer_type(), name)

    return trace.hoisted(trace.constant_data, data, declare)
