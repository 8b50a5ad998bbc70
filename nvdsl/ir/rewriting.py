"""What nvdsl's own passes need from MLIR's bindings."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import Any

from nvdsl.ir.bindings import ir, rewrite


def find_ops(root: Any, *names: str) -> list[Any]:
    """The ops of these names inside `root`, inner ops first and otherwise in order.

    A pattern that never applies lets MLIR do the walk, so Python sees only the ops it asked for.
    """
    found: list[Any] = []

    def note(op: Any, rewriter: Any) -> bool:
        found.append(op.operation)
        return True

    patterns = rewrite.RewritePatternSet(root.context)
    for name in names:
        patterns.add(name, note)
    rewrite.walk_and_apply_patterns(root.operation, patterns.freeze())
    return found


def all_ops(root: Any) -> list[Any]:
    """Every op inside `root` and then `root`, inner ops first. Slow on a large kernel."""
    found: list[Any] = []

    def note(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(note)
    return found


def bytecode(op: Any) -> bytes:
    """A valid `op` with its locations. It is written several times faster than text."""
    op.operation.write_bytecode(written := io.BytesIO())
    return written.getvalue()


def op_names(root: Any) -> set[str]:
    return {op.name for op in all_ops(root)}


def children(op: Any, *names: str) -> list[Any]:
    """The ops directly in the body of a module, or just those of the given names."""
    ops = (child.operation for child in op.operation.regions[0].blocks[0].operations)
    return [child for child in ops if not names or child.name in names]


def symbol_name(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def attribute(op: Any, name: str) -> Any:
    """The attribute `name` of `op`, or None."""
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401


def enum_name(op: Any, name: str) -> str:
    """The member of an enumeration that an attribute holds, as MLIR spells it."""
    return str(re.findall(r"(\w+)>", str(op.attributes[name]))[-1])


def defining_op(value: Any) -> Any:
    """The op whose result is `value`; None for a block's argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def constant_of(value: Any) -> int | None:
    op = defining_op(value)
    is_constant = op is not None and op.name in ("arith.constant", "index.constant")
    return op.attributes["value"].value if is_constant else None


def operand_groups(op: Any) -> list[list[Any]]:
    operands = iter(op.operands)
    return [[next(operands) for _ in range(n)] for n in op.attributes["operandSegmentSizes"]]


def defined_values(op: Any) -> list[Any]:
    """The results of `op`, and the arguments of its own blocks."""
    blocks = [block for region in op.regions for block in region.blocks]
    return [*op.results, *(argument for block in blocks for argument in block.arguments)]


def module_of(ops: Iterable[Any], location: Any) -> Any:
    """A new `builtin.module` that holds copies of `ops`."""
    module = ir.Module.create(location)
    for op in ops:
        op.operation.clone(ir.InsertionPoint(module.body))
    return module


def replace(op: Any, *values: Any) -> None:
    """Puts `values` in the place of the results of `op`, and erases it."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def parse_at(text: str, op: Any) -> Any:
    """The op that `text` spells, with the location of `op` on all that is in it."""
    parsed = ir.Operation.parse(text)
    for inner in all_ops(parsed):
        inner.location = op.location
    return parsed


def inline(function: Any, op: Any, *more: Any) -> None:
    """Replaces `op` by the body of a function of its operands and `more`, with its results."""
    *body, end = children(function)
    arguments = function.regions[0].blocks[0].arguments
    for argument, operand in zip(arguments, [*op.operands, *more], strict=True):
        argument.replace_all_uses_with(operand)
    for inner in body:
        inner.move_before(op)
    results = list(end.operands)
    end.erase()
    replace(op, *results)
