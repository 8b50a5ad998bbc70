"""Keeps sparse tensors values, though the sparse compiler writes its outputs in place."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, create, emit
from nvdsl.ir.rewriting import (
    children,
    defining_op,
    find_ops,
    inline,
    operand_groups,
    parse_at,
)
from nvdsl.runner.expansions import after
from nvdsl.runner.tensors.types import (
    copied,
    dynamic_sizes,
    has_sparse,
    is_sparse,
)

_ALLOCATIONS = ("tensor.empty", "bufferization.alloc_tensor")


def _outputs(generic: Any) -> range:
    return range(len(operand_groups(generic)[0]), len(generic.operands))


def drop_unread_outputs(generic: Any) -> None:
    """New entries go only into an empty tensor. `arith` ops get an operand as their output."""
    arguments = generic.regions[0].blocks[0].arguments
    for position in _outputs(generic):
        output = generic.operands[position]
        if is_sparse(output.type) and not is_empty(output) and not any(arguments[position].uses):
            with before(generic):
                generic.operands[position] = emit(
                    "tensor.empty", dynamic_sizes(output), output.type
                )


def is_empty(tensor: Any) -> bool:
    source = defining_op(tensor)
    if source is None or source.name not in _ALLOCATIONS:
        return False
    return not any(operand.type == tensor.type for operand in source.operands)


def copy_what_is_written(module: Any) -> None:
    """The sparse compiler writes into an op's outputs, and keeps what `assemble` is given."""
    for op in find_ops(module, *_ALLOCATIONS):
        if is_sparse(op.result.type) and is_empty(op.result):
            for user, position in [(use.owner, use.operand_number) for use in op.result.uses]:
                user.operands[position] = op.clone(ir.InsertionPoint(user)).result
            op.erase()
    names = "linalg.generic", "sparse_tensor.assemble", "sparse_tensor.disassemble"
    for op in filter(has_sparse, find_ops(module, *names)):
        is_generic = op.name == "linalg.generic"
        for position in _outputs(op) if is_generic else range(len(op.operands)):
            tensor = op.operands[position]
            with before(op):
                if not is_sparse(tensor.type):
                    op.operands[position] = copied(tensor)
                elif is_generic and not is_empty(tensor):
                    # An output straight from `alloc_tensor` is taken for empty, even a copy.
                    op.operands[position] = emit(
                        "sparse_tensor.load", [copied(tensor)], tensor.type
                    )
                    if _samples_a_sum(op):
                        _add_afterwards(op, tensor)


def _samples_a_sum(generic: Any) -> bool:
    """Whether it is SDDMM in place: a `reduce` that adds a `unary` of the output's pattern."""
    old = generic.regions[0].blocks[0].arguments[-1]
    users = {use.owner.operation.name: use.owner.operation for use in old.uses}
    if set(users) != {"sparse_tensor.reduce", "sparse_tensor.unary"}:
        return False
    reduce, present = users["sparse_tensor.reduce"], users["sparse_tensor.unary"].regions[0]
    is_sum = [op.name for op in children(reduce)[:-1]] in (["arith.addf"], ["arith.addi"])
    return is_sum and not any(any(block.arguments[0].uses) for block in present.blocks)


def _add_afterwards(generic: Any, original: Any) -> None:
    """The sum starts from the output's value in some orders of the loops, and in others not."""
    element = original.type.element_type
    kind = f"memref<?x{element}>"

    def on_values(text: str, *tensors: Any) -> None:
        values = [emit("sparse_tensor.values", [each], ir.Type.parse(kind)) for each in tensors]
        parameters = ", ".join(f"%v{n}: {kind}" for n in range(len(values)))
        function = parse_at(f"func.func @f({parameters}) {{ {text} return }}", generic)
        inline(function, create("func.call", values))

    zero = "0" if isinstance(element, ir.IntegerType) else "0.0"
    fill = f"linalg.fill ins(%zero : {element}) outs(%v0 : {kind})"
    on_values(f"%zero = arith.constant {zero} : {element} {fill}", generic.operands[-1])
    with after(generic):
        add = f"linalg.add ins(%v0, %v1 : {kind}, {kind}) outs(%v0 : {kind})"
        on_values(add, generic.result, original)
