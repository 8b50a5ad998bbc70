"""What One-Shot Bufferize needs before and after it, so that tensors stay values."""

from __future__ import annotations

from typing import Any

from nvdsl.host_program.lowering.temporaries import TEMPORARY
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, create, emit, memref
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops, attribute, find_ops, replace
from nvdsl.runner.expansions import after, is_in_kernel, substitute
from nvdsl.runner.tensors.types import copied, is_sparse, is_tensor, types_of

_USERS_OWN = "bufferization.manual_deallocation"
_TO_BUFFER, _TO_TENSOR = "bufferization.to_buffer", "bufferization.to_tensor"


def lower_globals(module: Any) -> None:
    """`ml_program`'s become memrefs. The stock bufferisation stores an uninitialised buffer."""

    def buffer(op: Any, tensor: Any) -> Any:
        kind = ir.MemRefType.get(tensor.shape, tensor.element_type)
        return memref.get_global(kind, op.attributes["global"].value)

    for op in find_ops(module, "ml_program.global"):
        kind, value = op.attributes["type"].value, attribute(op, "value")
        is_static = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
        if not is_static or is_sparse(kind) or value is None:
            raise error_at(op, f"'{op.name}' needs a dense tensor of a static shape as its value")
        with before(op):
            own = ir.TypeAttr.get(ir.MemRefType.get(kind.shape, kind.element_type))
            create(
                "memref.global",
                [],
                sym_name=op.attributes["sym_name"],
                type=own,
                initial_value=value,
            )
        op.erase()
    for op in find_ops(module, "ml_program.global_load", "ml_program.global_load_const"):
        with before(op):
            replace(op, emit(_TO_TENSOR, [buffer(op, op.result.type)], op.result.type))
    for op in find_ops(module, "ml_program.global_store"):
        with before(op):
            operands = [op.operands[0], buffer(op, op.operands[0].type)]
            create("bufferization.materialize_in_destination", operands, writable=ir.UnitAttr.get())
        op.erase()


def separate_memrefs(module: Any) -> None:
    """Keeps the file's memrefs apart from its tensors. The analysis sees no access of a memref."""
    for op in find_ops(module, "memref.alloc"):
        op.attributes[_USERS_OWN] = ir.UnitAttr.get()
    for op in find_ops(module, "bufferization.dealloc_tensor"):
        op.erase()
    for op in find_ops(module, _TO_BUFFER):
        if isinstance(op.operands[0].type, ir.RankedTensorType) and not is_in_kernel(op):
            with before(op):
                op.operands[0] = copied(op.operands[0])
    for op in find_ops(module, _TO_TENSOR):
        if "restrict" not in op.attributes:
            op.attributes["restrict"] = ir.UnitAttr.get()
            if isinstance(op.result.type, ir.RankedTensorType):
                with after(op):
                    substitute(op.result, copied(op.result))


def mark_accesses(module: Any) -> None:
    """Every tensor that is written through its memref is by now a copy, so none needs another."""
    for op in find_ops(module, _TO_BUFFER):
        op.attributes["read_only"] = ir.UnitAttr.get()
    for op in find_ops(module, _TO_TENSOR):
        if "restrict" not in op.attributes:
            op.attributes["restrict"] = op.attributes["writable"] = ir.UnitAttr.get()


def refuse_tensors(module: Any) -> None:
    left = [op for op in all_ops(module) if any(map(is_tensor, types_of(op)))]
    # These two are only the edges of what was left.
    for op in sorted(left, key=lambda op: op.name in (_TO_BUFFER, _TO_TENSOR)):
        kind = next(filter(is_tensor, types_of(op)))
        raise error_at(
            op,
            f"'{op.name}' on {kind} cannot be bufferised",
            "Write it with the ops of linalg, tensor and scf.",
        )


def mark_temporaries(module: Any) -> None:
    for op in find_ops(module, "memref.alloc"):
        if _USERS_OWN in op.attributes:
            del op.attributes[_USERS_OWN]
        elif is_in_kernel(op):
            raise error_at(
                op,
                "this needs a new tensor, and a kernel cannot allocate one",
                "Make the tensor before the launch, or work on a memref.",
            )
        else:
            op.attributes[TEMPORARY] = ir.UnitAttr.get()
