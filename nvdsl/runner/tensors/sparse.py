"""Brings ops on sparse tensors to the forms that MLIR's sparse compiler lowers rightly."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, create, emit
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import (
    all_ops,
    children,
    defining_op,
    find_ops,
    inline,
    operand_groups,
    parse_at,
    replace,
)
from nvdsl.runner.expansions import after, is_in_kernel, substitute
from nvdsl.runner.tensors.types import (
    block_sides,
    by_rows,
    converted,
    copied,
    dense,
    dynamic_sizes,
    has_sparse,
    is_sparse,
    types_of,
)

_ALLOCATIONS = ("tensor.empty", "bufferization.alloc_tensor")
_ZERO_IS_NEUTRAL = (".addf", ".addi", ".add", ".subf", ".subi", ".sub", ".ori", ".xori")
#: What the sparse compiler has no rule for, or no longer a rule once it has emitted its loops.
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
        if op.name == "tensor.insert" and not builds_tensors:
            _on_dense_tensors(op)
        elif rule := _RULES.get(op.name):
            rule(op)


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
    _on_dense_tensors(op)


def _drop_copy(op: Any) -> None:
    """`sparse-reinterpret-map` breaks it, and whatever writes a tensor copies it anyway."""
    if not _is_empty(op.result):
        replace(op, op.operands[0])


def _reshape(op: Any) -> None:
    if not (is_sparse(op.operands[0].type) and is_sparse(op.result.type)):
        _on_dense_tensors(op)


def _generic(op: Any) -> None:
    _drop_unread_outputs(op)
    if _is_one_block_wide(op.operands[-1].type) or not _may_skip_zeros(op):
        _on_dense_tensors(op)
    for position, operand in enumerate(op.operands):
        if _is_one_block_wide(operand.type):
            with before(op):
                op.operands[position] = by_rows(operand)


def _convert_elements_apart(op: Any) -> None:
    """MLIR changes either the format or the element type."""
    source, target = op.operands[0].type, op.result.type
    if source.element_type != target.element_type:
        stored, element = (source, target) if is_sparse(source) else (target, source)
        between = ir.RankedTensorType.get(source.shape, element.element_type, stored.encoding)
        with before(op):
            op.operands[0] = converted(op.operands[0], between)


def _is_one_block_wide(kind: Any) -> bool:
    """`sparse-reinterpret-map` folds such a level's loop away, and leaves an invalid op."""
    return any(kind.shape[axis] == side for axis, side in block_sides(kind).items())


def _outputs(generic: Any) -> range:
    return range(len(operand_groups(generic)[0]), len(generic.operands))


def _drop_unread_outputs(generic: Any) -> None:
    """New entries go only into an empty tensor. `arith` ops get an operand as their output."""
    arguments = generic.regions[0].blocks[0].arguments
    for position in _outputs(generic):
        output = generic.operands[position]
        if is_sparse(output.type) and not _is_empty(output) and not any(arguments[position].uses):
            with before(generic):
                generic.operands[position] = emit(
                    "tensor.empty", dynamic_sizes(output), output.type
                )


def _may_skip_zeros(generic: Any) -> bool:
    """The sparse compiler leaves an output as it is where it takes the new value for zero.

    That is right for `x += a * b`, and for an output that it first clears. It is not for `x *= a`.
    """
    *body, end = children(generic)
    if any(op.name.startswith("sparse_tensor.") for op in body):
        return True
    if any(map(_is_misread, body)):
        return False
    old = generic.regions[0].blocks[0].arguments[-1]
    is_reduction = "reduction" in str(generic.attributes["iterator_types"])
    if not is_reduction and (not any(old.uses) or is_sparse(generic.operands[-1].type)):
        return True
    update = defining_op(end.operands[0])
    if update is None or not update.name.endswith(_ZERO_IS_NEUTRAL) or len(list(old.uses)) != 1:
        return False
    return old in list(update.operands)[: 1 if ".sub" in update.name else 2]


def _is_misread(op: Any) -> bool:
    """A comparison is taken for false on two zeros, and a choice between arguments may abort."""
    if op.name == "arith.select":
        return all(defining_op(value) is None for value in list(op.operands)[1:])
    return bool(
        re.search(r"= arith.cmp. (\w?(eq|le|ge)|ord|true),", op.get_asm(use_local_scope=True))
    )


def _is_empty(tensor: Any) -> bool:
    source = defining_op(tensor)
    if source is None or source.name not in _ALLOCATIONS:
        return False
    return not any(operand.type == tensor.type for operand in source.operands)


def copy_what_is_written(module: Any) -> None:
    """The sparse compiler writes into an op's outputs, and keeps what `assemble` is given."""
    for op in find_ops(module, *_ALLOCATIONS):
        if is_sparse(op.result.type) and _is_empty(op.result):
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
                elif is_generic and not _is_empty(tensor):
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
            _on_dense_tensors(op)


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


def _on_dense_tensors(op: Any) -> None:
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
    "tensor.extract": _on_dense_tensors,
    "tensor.reshape": _reshape,
}
