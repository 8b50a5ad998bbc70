"""Which of the operations that have been traced do more than compute a value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.trace import RESULT_MARKER, current
from nvdsl.language.core.checks import is_check

#: The starts of the names of ops that no thread can see repeated. Any other op has an effect.
_PURE = (
    *("arith.", "math.", "vector.", "scf.", "ub.", "builtin.", "cf.assert", "nvvm.mapa"),
    *("llvm.getelementptr", "llvm.extractvalue", "llvm.insertvalue", "llvm.mlir."),
    *("llvm.bitcast", "llvm.addrspacecast", "llvm.ptrtoint", "llvm.inttoptr"),
    *("llvm.call_intrinsic", "llvm.intr.assume", "llvm.intr.trunc", "llvm.intr.bitreverse"),
    *("llvm.intr.ct", "llvm.intr.fshl"),
    *("memref.load", "memref.reinterpret_cast", "memref.view", "memref.extract_"),
)
_VECTOR_STORES = ("vector.store", "vector.maskedstore")
_UNOBSERVABLE = "nvdsl.unobservable"
#: The start of the inline PTX that `breakpoint()` leaves for the simulator.
DEBUG_MARKER = "// nvdsl.debug."


@contextlib.contextmanager
def unobservable() -> Iterator[None]:
    """For ops whose effects the kernel cannot see, and which must not change what it means."""
    block = current().scope.insertion_point.block
    first = len(block.operations)
    yield
    for position in range(first, len(block.operations)):
        block.operations[position].attributes[_UNOBSERVABLE] = ir.UnitAttr.get()


def impure_ops(views: Iterable[Any]) -> Iterator[Any]:
    """Of these operations and of those in their regions."""
    for view in views:
        op = view.operation
        is_pure_ptx = op.name == "llvm.inline_asm" and (
            "has_side_effects" not in op.attributes
            or op.attributes["asm_string"].value.startswith((DEBUG_MARKER, RESULT_MARKER))
        )
        is_pure = op.name.startswith(_PURE) and op.name not in _VECTOR_STORES
        if not (is_pure or is_pure_ptx or is_check(op) or _UNOBSERVABLE in op.attributes):
            yield op
        for region in op.regions:
            for inner in region.blocks:
                yield from impure_ops(inner.operations)
