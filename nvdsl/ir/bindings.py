"""MLIR's Python bindings, imported at first use so that `import nvdsl` stays quick."""

from __future__ import annotations

import importlib
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


ir: Any = _LazyModule("mlir.ir")
passmanager: Any = _LazyModule("mlir.passmanager")
execution_engine: Any = _LazyModule("mlir.execution_engine")
rewrite: Any = _LazyModule("mlir.rewrite")
arith: Any = _LazyModule("mlir.dialects.arith")
func: Any = _LazyModule("mlir.dialects.func")
gpu: Any = _LazyModule("mlir.dialects.gpu")
linalg: Any = _LazyModule("mlir.dialects.linalg")
llvm: Any = _LazyModule("mlir.dialects.llvm")
memref: Any = _LazyModule("mlir.dialects.memref")
nvgpu: Any = _LazyModule("mlir.dialects.nvgpu")
nvvm: Any = _LazyModule("mlir.dialects.nvvm")
vector: Any = _LazyModule("mlir.dialects.vector")


def new_context() -> Any:
    """A context for one compile. Starting its thread pool would cost more than it saves."""
    context = ir.Context()
    context.enable_multithreading(False)
    return context
