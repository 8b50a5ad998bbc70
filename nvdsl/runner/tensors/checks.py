"""Run-time checks of tensors' sizes, without which a mismatch would read any memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nvdsl.ir.bindings import ir, linalg
from nvdsl.ir.builder import arith, before, create
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops
from nvdsl.runner.expansions import ancestors, is_in_kernel
from nvdsl.runner.tensors.types import index, is_sparse, is_tensor, levels, size_of, types_of


def _require(left: Any, relation: str, right: Any, message: str) -> None:
    holds = arith.cmpi(arith.CmpIPredicate[relation], left, right)
    create("cf.assert", [holds], msg=ir.StringAttr.get(message))


def require_equal(left: Any, right: Any, message: str) -> None:
    _require(left, "eq", right, message)


def check_sizes(module: Any) -> None:
    for op in all_ops(module):
        rule = _check_loops if op.name.startswith("linalg.") else _RULES.get(op.name)
        if rule and any(map(is_tensor, types_of(op))) and not is_in_kernel(op):
            with before(op):
                rule(op)


def _check_loops(op: Any) -> None:
    """Axes that one loop runs over have one size. The verifier sees only static sizes."""
    first: dict[str, tuple[int, int]] = {}
    for position, indexing in enumerate(linalg.get_indexing_maps(op) or ()):
        for axis, loop in enumerate(map(str, indexing.value.results)):
            if not re.fullmatch(r"d\d+", loop):
                continue
            other, other_axis = first.setdefault(loop, (position, axis))
            pairs = [(op.operands[other], other_axis), (op.operands[position], axis)]
            if (other, other_axis) != (position, axis) and any(
                v.type.is_dynamic_dim(a) for v, a in pairs
            ):
                require_equal(
                    *(size_of(*pair) for pair in pairs),
                    f"in {op.name}, axis {axis} of operand {position} and axis {other_axis} of "
                    f"operand {other} differ in size",
                )


def _check_indices(op: Any) -> None:
    # The sparse compiler takes no assertion in the body of an op.
    if any(outer.name.startswith("linalg.") for outer in ancestors(op)):
        return
    tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
    for axis, position in enumerate(indices):
        _require(
            position, "ult", size_of(tensor, axis), f"{op.name} is out of bounds on axis {axis}"
        )


def _check_blocks(op: Any) -> None:
    """MLIR rounds the count of blocks down, and then writes past them."""
    source, kind = op.operands[0], op.result.type
    for expression, _ in levels(kind) if is_sparse(kind) else ():
        if block := re.fullmatch(r"d(\d+) floordiv (\d+)", expression):
            axis, side = map(int, block.groups())
            message = f"axis {axis} of a block-sparse tensor must be a multiple of {side}"
            if source.type.is_dynamic_dim(axis):
                require_equal(arith.remui(size_of(source, axis), index(side)), index(0), message)
            elif source.type.shape[axis] % side:
                raise error_at(op, f"{message}, and is {source.type.shape[axis]}")


_RULES: dict[str, Callable[[Any], None]] = {
    "tensor.extract": _check_indices,
    "tensor.insert": _check_indices,
    "sparse_tensor.convert": _check_blocks,
}
