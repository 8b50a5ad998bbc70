"""Lowers `nvgpu.mma.sync` on bf16, which MLIR verifies and has no rule for."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before
from nvdsl.ir.rewriting import find_ops, replace
from nvdsl.ir.tensor_cores import nvvm_mma_sync

OP = "nvgpu.mma.sync"


def lower_bf16(module: Any) -> None:
    for op in find_ops(module, OP):
        a, b, d = op.operands
        shape = [side.value for side in op.attributes["mmaShape"]]
        if isinstance(a.type.element_type, ir.BF16Type):
            with before(op):
                replace(op, nvvm_mma_sync(shape, ("bf16", "bf16"), a, b, d))
