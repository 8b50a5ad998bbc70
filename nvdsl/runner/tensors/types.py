"""Dense and sparse tensor types, and the ops that make a tensor like another."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, emit, segments
from nvdsl.ir.rewriting import all_ops, defined_values

#: A step's `only_for` may name these beside ops, since any dialect's op can take a tensor.
ANY_TENSOR, SPARSE_TENSOR = "<tensor>", "<sparse tensor>"


def is_tensor(kind: Any) -> bool:
    return isinstance(kind, ir.RankedTensorType | ir.UnrankedTensorType)


def is_sparse(kind: Any) -> bool:
    return isinstance(kind, ir.RankedTensorType) and str(kind.encoding).startswith("#sparse_tensor")


def types_of(op: Any) -> list[Any]:
    return [value.type for value in (*op.operands, *op.results)]


def has_sparse(op: Any) -> bool:
    return any(map(is_sparse, types_of(op)))


def tensors_in(module: Any) -> set[str]:
    """Which of `ANY_TENSOR` and `SPARSE_TENSOR` a module has."""
    kinds = {value.type for op in all_ops(module) for value in defined_values(op)}
    # What `nvdsl compile --after` gave may have only the sizes of a sparse tensor left.
    if any(is_sparse(kind) or str(kind).startswith("!sparse_tensor.") for kind in kinds):
        return {ANY_TENSOR, SPARSE_TENSOR}
    return {ANY_TENSOR} if any(map(is_tensor, kinds)) else set()


def dense(kind: Any) -> Any:
    return ir.RankedTensorType.get(kind.shape, kind.element_type) if is_sparse(kind) else kind


def levels(kind: Any) -> list[tuple[str, str]]:
    """Each level's expression and format, such as `("d0", "compressed(nonunique)")`."""
    text = str(kind.encoding).partition("->")[2]
    return re.findall(r"(d\d+[^:,]*?) : (?:#\S+ ?[^>]*>, )?(\w+(?:\([^)]*\))?)", text)


def block_sides(kind: Any) -> dict[int, int]:
    """By axis, for a block-sparse type."""
    pairs = re.findall(r"d(\d+) floordiv (\d+)", str(kind.encoding)) if is_sparse(kind) else []
    return {int(axis): int(side) for axis, side in pairs}


def indices_of(generic: Any) -> list[list[str]]:
    """For each operand, the expression that indexes each axis."""
    return [[*map(str, each.value.results)] for each in generic.attributes["indexing_maps"]]


def index(number: int) -> Any:
    return arith.constant(ir.IndexType.get(), number)


def size_of(value: Any, axis: int) -> Any:
    if not value.type.is_dynamic_dim(axis):
        return index(value.type.shape[axis])
    name = "tensor.dim" if is_tensor(value.type) else "memref.dim"
    return emit(name, [value, index(axis)], ir.IndexType.get())


def read_index(tensor: Any, *at: Any) -> Any:
    value = emit("tensor.extract", [tensor, *at], tensor.type.element_type)
    return value if value.type == at[0].type else arith.index_castui(at[0].type, value)


def dynamic_sizes(value: Any) -> list[Any]:
    kind = value.type
    return [size_of(value, axis) for axis in range(kind.rank) if kind.is_dynamic_dim(axis)]


def converted(tensor: Any, kind: Any) -> Any:
    return tensor if tensor.type == kind else emit("sparse_tensor.convert", [tensor], kind)


def by_rows(tensor: Any, first: int = 0) -> Any:
    """`tensor` as CSR, or its like in other ranks, with the axis `first` as the rows."""
    kind = tensor.type
    axes = [f"d{axis}" for axis in range(kind.rank)]
    rest = "".join(f", {axis} : compressed" for axis in axes if axis != axes[first])
    order = f"({', '.join(axes)}) -> ({axes[first]} : dense{rest})"
    encoding = ir.Attribute.parse(f"#sparse_tensor.encoding<{{map = {order}}}>")
    return converted(tensor, ir.RankedTensorType.get(kind.shape, kind.element_type, encoding))


def copied(tensor: Any) -> Any:
    return emit("bufferization.alloc_tensor", [tensor], tensor.type, **segments(0, 1, 0))
