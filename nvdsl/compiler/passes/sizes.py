"""Corrects what the stock lowering believes about a kernel's sizes."""

from __future__ import annotations

from typing import Any

from nvdsl.compiler.passes.lanes import as_index
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, before, emit, memref, named_type
from nvdsl.ir.rewriting import all_ops, replace


def correct_sizes(module: Any) -> None:
    for op in all_ops(module):
        if op.name == "gpu.dynamic_shared_memory":
            _give_size(op)
        elif op.name.startswith("gpu.") and "upper_bound" in op.attributes:
            # LLVM miscompiles by a wrong bound and aborts on a large one. It knows the hardware's.
            del op.attributes["upper_bound"]


def _give_size(op: Any) -> None:
    """The stock lowering gives it a size of zero."""
    kind, dynamic = op.result.type, ir.ShapedType.get_dynamic_size()
    with before(op):
        (size,) = assembly(
            "mov.u32 $0, %dynamic_smem_size;", "=r", [], [named_type("i32")], pure=True
        )
        start = emit(op.name, [], kind)
        replace(
            op, memref.reinterpret_cast(kind, start, [], [as_index(size)], [], [0], [dynamic], [1])
        )
