"""Run-time checks of tensors' sizes, without which a mismatch would read any memory.

The verifier sees only static sizes.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from nvdsl.ir.bindings import ir, linalg
from nvdsl.ir.builder import arith, before, create, emit, only_if
from nvdsl.ir.rewriting import all_ops, operand_groups
from nvdsl.runner.expansions import ancestors, is_in_kernel
from nvdsl.runner.tensors.types import (
    dynamic_sizes,
    index,
    is_tensor,
    read_index,
    size_of,
    types_of,
)

_UNCHECKED = "nvdsl.unchecked"


def compare(left: Any, predicate: str, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate[predicate], left, right)


def require(condition: Any, message: str) -> None:
    create("cf.assert", [condition], msg=ir.StringAttr.get(message))


def require_equal(left: Any, right: Any, message: str) -> None:
    require(compare(left, "eq", right), message)


def check_sizes(module: Any) -> None:
    for op in all_ops(module):
        has_rule = op.name.startswith("linalg.") or (
            op.name in _RULES and any(map(is_tensor, types_of(op)))
        )
        if not has_rule or is_in_kernel(op) or not all(kind.has_rank for kind in _shapes(op)):
            continue
        if any(outer.name.startswith("linalg.") for outer in ancestors(op)):
            op.attributes[_UNCHECKED] = ir.UnitAttr.get()
        else:
            _check(op)


def check_bodies(module: Any) -> None:
    """Comes after the sparse compiler, which takes no assertion in the body of an op."""
    for op in all_ops(module):
        if _UNCHECKED in op.attributes:
            del op.attributes[_UNCHECKED]
            _check(op)


def _check(op: Any) -> None:
    # An `scf.forall.in_parallel` holds nothing but its insertions.
    with before(op.parent if op.name == "tensor.parallel_insert_slice" else op):
        _RULES.get(op.name, _check_loops)(op)


def _shapes(op: Any) -> list[Any]:
    return [kind for kind in types_of(op) if isinstance(kind, ir.ShapedType)]


def _is_static(op: Any) -> bool:
    return all(kind.has_static_shape for kind in _shapes(op))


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
                used = re.findall(r"d(\d+)", str(indexing.results[0]))
                ends = ([index(0)] * (str(n) in used) + [end] for n, end in enumerate(last))
                for corner in itertools.product(*ends):
                    at = emit("affine.apply", corner, size.type, map=ir.AffineMapAttr.get(indexing))
                    require(compare(at, "ult", size), f"in {op.name}, {name} is too short")


def _require_inside(op: Any, tensor: Any, axis: int, position: Any) -> None:
    is_inside = compare(position, "ult", size_of(tensor, axis))
    require(is_inside, f"{op.name} is out of bounds on axis {axis}")


def _check_indices(op: Any) -> None:
    tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
    for axis, position in enumerate(indices):
        _require_inside(op, tensor, axis, position)


def _check_transfer(op: Any) -> None:
    """An axis is read or written unmasked if it is `in_bounds`, or if the vector lacks it."""
    *_, (tensor,), indices = (groups := operand_groups(op))[: 2 + op.name.endswith("write")]
    if (
        groups[-1]
        or op.parent.name == "vector.mask"
        or isinstance(tensor.type.element_type, ir.VectorType)
    ):
        return
    vector = next(kind for kind in types_of(op) if isinstance(kind, ir.VectorType))
    axes = map(str, op.attributes["permutation_map"].value.results)
    lengths = {
        axis: length * is_inside.value
        for axis, length, is_inside in zip(
            axes, vector.shape, op.attributes["in_bounds"], strict=True
        )
    }
    for axis, start in enumerate(indices):
        if length := lengths.get(f"d{axis}", 1):
            _require_inside(op, tensor, axis, start)
            _require_inside(op, tensor, axis, arith.addi(start, index(length - 1)))


def _check_copy(op: Any) -> None:
    source, target = op.operands
    for axis in () if _is_static(op) else range(source.type.rank):
        message = f"the operands of {op.name} differ in size on axis {axis}"
        require_equal(size_of(source, axis), size_of(target, axis), message)


def _mixed(op: Any, name: str, dynamic: list[Any]) -> list[Any]:
    """A list of which the op has the static numbers in an attribute, and the rest as operands."""
    is_dynamic = ir.ShapedType.is_dynamic_size
    return [dynamic.pop(0) if is_dynamic(n) else index(n) for n in op.attributes[f"static_{name}"]]


def _check_slice(op: Any) -> None:
    *inserted, (tensor,), offsets, sizes, strides = operand_groups(op)
    if _is_static(op) and not (offsets or strides):
        return
    for (source,) in inserted:
        for own, size in zip(dynamic_sizes(source), sizes, strict=True):
            require_equal(own, size, f"in {op.name}, the source and the slice differ in size")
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


def _require_result_size(op: Any, axis: int, *parts: Any) -> None:
    """A static size in the result's type is only a promise."""
    if not op.result.type.is_dynamic_dim(axis):
        size = op.result.type.shape[axis]
        message = f"in {op.name}, axis {axis} must have size {size}"
        require_equal(functools.reduce(arith.addi, parts), index(size), message)


def _check_cast(op: Any) -> None:
    for axis in range(op.result.type.rank):
        if op.operands[0].type.is_dynamic_dim(axis):
            _require_result_size(op, axis, size_of(op.operands[0], axis))


def _check_pad(op: Any) -> None:
    (source,), low, high = operand_groups(op)
    for axis, pads in enumerate(zip(_mixed(op, "low", low), _mixed(op, "high", high), strict=True)):
        message = f"the padding of axis {axis} is negative"
        require(compare(arith.minsi(*pads), "sge", index(0)), message)
        _require_result_size(op, axis, size_of(source, axis), *pads)


def _check_concat(op: Any) -> None:
    joined = op.attributes["dim" if op.name == "tensor.concat" else "dimension"].value
    first, *others = op.operands
    if _is_static(op):
        return
    _require_result_size(op, joined, *(size_of(each, joined) for each in op.operands))
    for axis in set(range(first.type.rank)) - {joined}:
        for other in others:
            message = f"the operands of {op.name} differ in size on axis {axis}"
            require_equal(size_of(first, axis), size_of(other, axis), message)
        _require_result_size(op, axis, size_of(first, axis))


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
    "bufferization.materialize_in_destination": _check_copy,
    "sparse_tensor.concatenate": _check_concat,
    "tensor.cast": _check_cast,
    "tensor.concat": _check_concat,
    "tensor.expand_shape": _check_count,
    "tensor.extract": _check_indices,
    "tensor.extract_slice": _check_slice,
    "tensor.insert": _check_indices,
    "tensor.insert_slice": _check_slice,
    "tensor.pad": _check_pad,
    "tensor.parallel_insert_slice": _check_slice,
    "tensor.reshape": _check_count,
    "vector.transfer_read": _check_transfer,
    "vector.transfer_write": _check_transfer,
}
