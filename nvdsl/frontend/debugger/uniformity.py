"""Which values of a traced kernel may differ between a block's threads: divergence analysis.

It only chooses between showing a number and an array, and a stop still compares the threads. By
going by the code and not by the values, a variable keeps its form from one stop to the next.
"""

from __future__ import annotations

from typing import Any

from nvdsl.ir.rewriting import all_ops

#: The ops that give all threads the same results for the same operands, by their names' start.
_UNIFORM = (
    *("arith.", "math.", "vector.", "scf.", "llvm.bitcast", "llvm.extractelement"),
    *("memref.dim", "memref.load", "memref.extract_", "memref.reinterpret_cast", "memref.view"),
    *("memref.get_global", "gpu.dynamic_shared_memory", "gpu.block_", "gpu.grid_", "gpu.cluster_"),
)
#: An `scf.for`'s operands before its initial values: start, stop and step.
_BOUNDS = 3


def divergent_values(function: Any) -> set[Any]:
    ops = (op for op in all_ops(function) if not op.name.startswith(_UNIFORM))
    pending, found = [result for op in ops for result in op.results], set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            for use in value.uses:
                pending += _dependents(use.owner.operation, use.operand_number)
    return found


def _dependents(op: Any, position: int) -> list[Any]:
    """The values that an operand flows into."""

    def argument(owner: Any, index: int, region: int = 0) -> Any:
        return owner.regions[region].blocks[0].arguments[index]

    parent = op.parent
    match op.name:
        case "scf.for" if position >= _BOUNDS:
            return [argument(op, position - _BOUNDS + 1), op.results[position - _BOUNDS]]
        case "scf.for" if position != 1:
            return [argument(op, 0), *op.results]
        case "scf.while":
            return [argument(op, position)]
        case "scf.condition" if position:
            return [argument(parent, position - 1, region=1), parent.results[position - 1]]
        case "scf.condition":
            return list(parent.results)
        case "scf.yield" if parent.name == "scf.while":
            return [argument(parent, position)]
        case "scf.yield" if parent.name == "scf.for":
            return [argument(parent, position + 1), parent.results[position]]
        case "scf.yield":
            return [parent.results[position]]
    return list(op.results)
