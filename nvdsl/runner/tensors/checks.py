"""Run-time checks of tensors' sizes, without which a mismatch would read any memory.

The verifier sees only static sizes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from nvdsl.ir.bindings import ir, linalg
from nvdsl.ir.builder import arith, before, create, emit, only_if
from nvdsl.ir.rewriting import all_ops, operand_groups
from nvdsl.runner.expansions import ancestors, is_in_kernel
from nvdsl.runner.tensors.types import index, is_tensor, read_index, size_of, types_of


def compare(left: Any, predicate: str, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate[predicate], left, right)


def require(condition: Any, message: str) -> None:
    create("cf.assert", [condition], msg=ir.StringAttr.get(message))


def require_equal(left: Any, right: Any, message: str) -> None:
    require(compare(left, "eq", right), message)


def check_sizes(module: Any) -> None:
    for op in all_ops(module):
        rule = _check_loops if op.name.startswith("linalg.") else _RULES.get(op.name)
        tensors = list(filter(is_tensor, types_of(op))) if rule else []
        if not (rule and tensors and all(kind.has_rank for kind in tensors)) or is_in_kernel(op):
            continue
        # The sparse compiler takes no assertion in the body of an op.
        if not any(outer.name.startswith("linalg.") for outer in ancestors(op)):
            with before(op):
                rule(op)


def _is_static(op: Any) -> bool:
    return all(kind.has_static_shape for kind in filter(is_tensor, types_of(op)))


def _check_loops(op: Any) -> None:
    """Axes that one loop runs over have one size, and any other index is in bounds."""
    maps = [] if _is_static(op) else [each.value for each in linalg.get_indexing_maps(op) or ()]
    loops: dict[str, tuple[Any, str]] = {}
    windows = []
    for position, indexing in enumerate(maps):
        for axis, loop in enumerate(indexing.results):
            size, name = size_of(op.operands[position], axis), f"axis {axis} of operand {position}"
            if not re.fullmatch(r"d\d+", str(loop)):
                windows.append((ir.AffineMap.get(indexing.n_dims, 0, [loop]), size, name))
            elif str(loop) in loops:
                first, other = loops[str(loop)]
                require_equal(first, size, f"in {op.name}, {name} and {other} differ in size")
            else:
                loops[str(loop)] = size, name
    if windows and loops:
        last = [arith.subi(loops[f"d{n}"][0], index(1)) for n in range(len(loops))]
        with only_if(compare(functools.reduce(arith.minsi, last), "sge", index(0))):
            for indexing, size, name in windows:
                end = emit("affine.apply", last, size.type, map=ir.AffineMapAttr.get(indexing))
                require(compare(end, "ult", size), f"in {op.name}, {name} is too short")


def _require_inside(op: Any, tensor: Any, axis: int, position: Any) -> None:
    is_inside = compare(position, "ult", size_of(tensor, axis))
    require(is_inside, f"{op.name} is out of bounds on axis {axis}")


def _check_indices(op: Any) -> None:
    tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
    for axis, position in enumerate(indices):
        _require_inside(op, tensor, axis, position)


def _mixed(op: Any, name: str, dynamic: list[Any]) -> list[Any]:
    """A list of which the op has the static numbers in an attribute, and the rest as operands."""
    is_dynamic = ir.ShapedType.is_dynamic_size
    return [dynamic.pop(0) if is_dynamic(n) else index(n) for n in op.attributes[f"static_{name}"]]


def _check_slice(op: Any) -> None:
    *_, (tensor,), offsets, sizes, strides = operand_groups(op)
    if _is_static(op) and not (offsets or strides):
        return
    lists = (
        _mixed(op, "offsets", offsets),
        _mixed(op, "sizes", sizes),
        _mixed(op, "strides", strides),
    )
    for axis, (offset, size, stride) in enumerate(zip(*lists, strict=True)):
        with only_if(compare(size, "ne", index(0))):
            _require_inside(op, tensor, axis, offset)
            reach = arith.muli(arith.subi(size, index(1)), stride)
            _require_inside(op, tensor, axis, arith.addi(offset, reach))


def _check_cast(op: Any) -> None:
    for axis, size in enumerate(op.result.type.shape):
        if op.operands[0].type.is_dynamic_dim(axis) and not op.result.type.is_dynamic_dim(axis):
            message = f"in {op.name}, axis {axis} must have size {size}"
            require_equal(size_of(op.operands[0], axis), index(size), message)


def _check_concat(op: Any) -> None:
    joined = op.attributes["dim" if op.name == "tensor.concat" else "dimension"].value
    first, *others = op.operands
    for other in [] if _is_static(op) else others:
        for axis in set(range(first.type.rank)) - {joined}:
            message = f"the operands of {op.name} differ in size on axis {axis}"
            require_equal(size_of(first, axis), size_of(other, axis), message)


def _check_count(op: Any) -> None:
    if _is_static(op):
        return
    source, *shape = op.operands
    if op.name == "tensor.expand_shape":
        new = _mixed(op, "output_shape", shape)
    else:
        new = [read_index(shape[0], index(axis)) for axis in range(op.result.type.rank)]
    old = [size_of(source, axis) for axis in range(source.type.rank)]
    counts = (functools.reduce(arith.muli, sizes, index(1)) for sizes in (old, new))
    require_equal(next(counts), next(counts), f"{op.name} would change the number of elements")


_RULES: dict[str, Callable[[Any], None]] = {
    "sparse_tensor.concatenate": _check_concat,
    "tensor.cast": _check_cast,
    "tensor.concat": _check_concat,
    "tensor.expand_shape": _check_count,
    "tensor.extract": _check_indices,
    "tensor.extract_slice": _check_slice,
    "tensor.insert": _check_indices,
    "tensor.insert_slice": _check_slice,
    "tensor.reshape": _check_count,
}
