"""Brings ops on sparse tensors to the forms that MLIR's sparse compiler lowers rightly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.compiler.pipeline import Step, run_steps
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import (
    all_ops,
    defining_op,
    find_ops,
    replace,
)
from nvdsl.runner.expansions import after, ancestors, is_in_kernel, substitute
from nvdsl.runner.tensors.sparse_indices import indices_as_inputs
from nvdsl.runner.tensors.sparse_limits import is_lowered_rightly, unusable_blocks
from nvdsl.runner.tensors.sparse_outputs import drop_unread_outputs, is_empty
from nvdsl.runner.tensors.types import (
    by_rows,
    converted,
    dense,
    has_sparse,
    is_sparse,
    levels,
    types_of,
)

#: What the sparse compiler leaves as it is, once it has emitted its loops.
_DENSE_ONLY = (
    *("linalg.", "vector.", "arith.select", "tensor.extract_slice", "tensor.insert_slice"),
    *("tensor.pad", "tensor.concat", "tensor.generate", "tensor.splat", "tensor.from_elements"),
)


def prepare(module: Any) -> None:
    # Without this op to end it, an insertion is not one of a series into an empty tensor.
    loads = find_ops(module, "sparse_tensor.load")
    builds_tensors = any("hasInserts" in op.attributes for op in loads)
    for op in filter(has_sparse, all_ops(module)):
        if is_in_kernel(op):
            raise error_at(op, f"'{op.name}' on a sparse tensor works only on the host")
        if op.name == "tensor.insert" and not (builds_tensors and _is_being_built(op.operands[1])):
            on_dense_tensors(op)
        elif rule := _RULES.get(op.name):
            rule(op)


def _is_being_built(tensor: Any) -> bool:
    source = defining_op(tensor)
    passes_on = (
        "scf.",
        "func.",
        "tensor.insert",
        "sparse_tensor.compress",
        "sparse_tensor.foreach",
    )
    return source is None or is_empty(tensor) or source.name.startswith(passes_on)


def _refuse_file(op: Any) -> None:
    if not all(is_sparse(value.type) for value in op.operands):
        raise error_at(
            op,
            f"'{op.name}' needs MLIR's sparse runtime library, which nvdsl does not have",
            "Pass arrays to the entry, and use sparse_tensor.assemble or disassemble.",
        )


def _constant(op: Any) -> None:
    kind = op.result.type
    text = str(op.attributes["value"]).removesuffix(str(kind))
    op.attributes["value"] = ir.Attribute.parse(f"{text}{dense(kind)}")
    on_dense_tensors(op)


def _drop_copy(op: Any) -> None:
    """`sparse-reinterpret-map` breaks it, and whatever writes a tensor copies it anyway."""
    if not is_empty(op.result):
        replace(op, op.operands[0])


def _reshape(op: Any) -> None:
    """MLIR reshapes only sparse tensors whose levels are their axes, in order."""
    for kind in op.operands[0].type, op.result.type:
        order = [expression for expression, _ in levels(kind)]
        if not is_sparse(kind) or order != [f"d{axis}" for axis in range(kind.rank)]:
            on_dense_tensors(op)
            return


def _generic(op: Any) -> None:
    op = indices_as_inputs(op)
    drop_unread_outputs(op)
    blocks = unusable_blocks(op)
    if len(op.operands) - 1 in blocks or not is_lowered_rightly(op):
        on_dense_tensors(op)
        return
    with before(op):
        for position in blocks:
            op.operands[position] = by_rows(op.operands[position])


def _convert_elements_apart(op: Any) -> None:
    """MLIR changes either the format or the element type."""
    source, target = op.operands[0].type, op.result.type
    if source.element_type != target.element_type:
        stored, element = (source, target) if is_sparse(source) else (target, source)
        between = ir.RankedTensorType.get(source.shape, element.element_type, stored.encoding)
        with before(op):
            op.operands[0] = converted(op.operands[0], between)


def densify_the_rest(module: Any) -> None:
    for op in all_ops(module):
        if op.name.startswith(_DENSE_ONLY) and has_sparse(op) and not _is_sparse_slice(op):
            if own := [i for i in all_ops(op) if i.name.startswith("sparse_tensor.")]:
                raise error_at(
                    op,
                    f"the sparse compiler cannot lower this '{op.name}', and its body has "
                    f"'{own[-1].name}', which has no meaning on dense tensors",
                    "Give it one dense output, or one from tensor.empty.",
                )
            on_dense_tensors(op)


def lower_to_buffers(module: Any) -> None:
    """`sparse-tensor-codegen` frees a row's workspace after every loop, the file's own included."""
    run_steps(module, [Step("sparse-tensor-codegen{create-sparse-deallocs=false}")])
    for op in find_ops(module, "memref.dealloc"):
        source = defining_op(op.operands[0])
        if source is not None and op.parent in ancestors(source.parent):
            op.move_before(source.block.operations[-1])


def refuse_the_rest(module: Any) -> None:
    for op in all_ops(module):
        if has_sparse(op) and op.name != "builtin.unrealized_conversion_cast":
            kind = next(filter(is_sparse, types_of(op)))
            raise error_at(
                op,
                f"the sparse compiler cannot lower '{op.name}' on {kind}",
                "Make the tensor dense with sparse_tensor.convert.",
            )


def _is_sparse_slice(op: Any) -> bool:
    return op.name == "tensor.extract_slice" and "slice(" in str(op.result.type)


def on_dense_tensors(op: Any) -> None:
    with before(op):
        for position, operand in enumerate(op.operands):
            op.operands[position] = converted(operand, dense(operand.type))
    for result in op.results:
        if is_sparse(kind := result.type):
            result.set_type(dense(kind))
            with after(op):
                substitute(result, converted(result, kind))


_RULES: dict[str, Callable[[Any], None]] = {
    "arith.constant": _constant,
    "bufferization.alloc_tensor": _drop_copy,
    "linalg.generic": _generic,
    "sparse_tensor.convert": _convert_elements_apart,
    "sparse_tensor.new": _refuse_file,
    "sparse_tensor.out": _refuse_file,
    "tensor.collapse_shape": _reshape,
    "tensor.expand_shape": _reshape,
    "tensor.extract": on_dense_tensors,
    "tensor.reshape": _reshape,
}
