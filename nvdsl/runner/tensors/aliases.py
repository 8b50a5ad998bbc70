"""One-Shot Bufferize assumes that what a loop carries, or a call returns, shares no buffer.

Where that is not plain to see, this makes it so with a copy.
"""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before
from nvdsl.ir.rewriting import defining_op, find_ops, symbol_name
from nvdsl.runner.signature import ENTRY_PREFIX
from nvdsl.runner.tensors.types import copied, is_tensor

#: The operand that each op's first result may overwrite.
_DESTINATIONS = {
    "scf.for": 3,
    "scf.while": 0,
    "tensor.cast": 0,
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "vector.transfer_write": 1,
}


def separate_results(module: Any) -> None:
    origins: dict[Any, Any] = {}
    for scope in find_ops(module, "func.func", "scf.for", "scf.while"):
        if scope.name != "func.func" or not symbol_name(scope).startswith(ENTRY_PREFIX):
            for block in (block for region in scope.regions for block in region):
                _separate(scope, block, origins)


def _separate(scope: Any, block: Any, origins: dict[Any, Any]) -> None:
    end = block.operations[-1].operation
    arguments = list(block.arguments)
    tensors = [argument for argument in arguments if is_tensor(argument.type)]
    # A `for` has its counter first, and a `condition` its test.
    shift = (scope.name == "scf.for") - (end.name == "scf.condition")
    seen = []
    for position, value in enumerate(end.operands):
        if not isinstance(value.type, ir.RankedTensorType):
            continue
        origin = _origin(value, origins)
        if (source := defining_op(origin)) is not None:
            is_own = source.name == "bufferization.alloc_tensor" and source.block == block
        elif scope.name == "func.func":
            # MLIR aborts on a result that is one argument, and may be another.
            is_own = tensors == [origin]
        else:
            is_own = origin in arguments[position + shift :][:1]
        if not is_own or origin in seen:
            with before(end):
                end.operands[position] = copied(value)
        seen.append(origin)


def _origin(value: Any, known: dict[Any, Any]) -> Any:
    """The tensor whose buffer `value` has, unless it has a new one."""
    chain = []
    while value not in known:
        chain.append(value)
        if (earlier := _destination(value, known)) is None:
            known[value] = value
        else:
            value = earlier
    known.update(dict.fromkeys(chain, known[value]))
    return known[value]


def _destination(value: Any, known: dict[Any, Any]) -> Any:
    if (op := defining_op(value)) is None:
        return None
    number, operands = list(op.results).index(value), list(op.operands)
    if op.name == "scf.if":
        ends = (region.blocks[0].operations[-1] for region in op.regions)
        first, second = (_origin(end.operands[number], known) for end in ends)
        return first if first == second else None
    if op.name.startswith("linalg."):
        return operands[number - len(op.results)]
    position = _DESTINATIONS.get(op.name, len(operands)) + number
    return next((each for each in operands[position:][:1] if is_tensor(each.type)), None)
