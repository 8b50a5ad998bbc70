"""Spreads a vector over the registers that PTX lists one by one, such as wgmma's accumulator.

LLVM gives an operand of inline PTX one register, and `nvvm.wgmma.mma_async` takes a struct. Traced
as such, a product is hundreds of `llvm.extractvalue`s. So a trace keeps whole vectors, in two ways:

- In `llvm.inline_asm`, a vector of 32-bit elements under "r" or "f" is PTX's `{a, b, ...}`.
- An `unrealized_conversion_cast` goes between a vector and the struct of its elements.
"""

from __future__ import annotations

import re
from typing import Any

from nvdsl.compiler.pipeline import Step, run_passes
from nvdsl.ir.bindings import ir, llvm
from nvdsl.ir.builder import before, create, emit, pack_struct, struct_type, unpack_struct
from nvdsl.ir.rewriting import find_ops, replace
from nvdsl.ir.tensor_cores import elements

OPS = ("llvm.inline_asm", "builtin.unrealized_conversion_cast")
_OPERAND = re.compile(r"\$(\$|\d+)")


def spread_vectors(module: Any) -> None:
    # Casts that undo each other go first, and cost nothing.
    run_passes(module, [Step("reconcile-unrealized-casts")])
    for op in find_ops(module, *OPS):
        with before(op):
            if op.name == "llvm.inline_asm":
                if (spread := _spread_operands(op)) is not None:
                    pairs = zip(spread.results, op.results, strict=True)
                    replace(op, *(n if n.type == o.type else _gather(n, o.type) for n, o in pairs))
            elif len(op.operands) == len(op.results) == 1:
                source, kind = op.operands[0], op.result.type
                if _is_struct_of(source.type, kind):
                    replace(op, _gather(source, kind))
                elif _is_struct_of(kind, source.type):
                    replace(op, pack_struct(elements(source)))


def _gather(struct: Any, kind: Any) -> Any:
    return emit("vector.from_elements", unpack_struct(struct, _members(kind)), kind)


def _members(kind: Any) -> list[Any]:
    """The registers of a vector of 32-bit elements. Any other type is one register."""
    is_list = isinstance(kind, ir.VectorType) and str(kind.element_type) in ("f32", "i32")
    return [kind.element_type] * kind.shape[0] if is_list and kind.rank == 1 else [kind]


def _is_struct_of(struct: Any, vector: Any) -> bool:
    members = _members(vector) if isinstance(struct, llvm.StructType) else []
    return len(members) > 1 and struct == struct_type(members)


def _spread_operands(op: Any) -> Any:
    """A copy of inline PTX with a constraint for each register; None if it has no such vector."""
    constraints = op.attributes["constraints"].value.split(",")
    values = [*op.results, *op.operands]
    numbers: list[range] = []
    spread: list[str] = []
    # With several outputs the one result is a struct, and values no longer match constraints.
    if sum(not constraint.startswith("~") for constraint in constraints) != len(values):
        return None
    for value, constraint in zip(values, constraints, strict=False):
        if constraint.isdigit() and int(constraint) < len(numbers):
            own = list(map(str, numbers[int(constraint)]))
        else:
            own = [constraint] * (len(_members(value.type)) if constraint[-1:] in "rf" else 1)
        numbers.append(range(len(spread), len(spread) + len(own)))
        spread += own
    if len(spread) == len(values):
        return None

    def listed(operand: re.Match[str]) -> str:
        if not operand[1].isdigit() or int(operand[1]) >= len(numbers):
            return operand[0]
        names = [f"${number}" for number in numbers[int(operand[1])]]
        return names[0] if len(names) == 1 else f"{{{', '.join(names)}}}"

    attributes = {name: op.attributes[name] for name in op.attributes} | {
        "asm_string": ir.StringAttr.get(_OPERAND.sub(listed, op.attributes["asm_string"].value)),
        "constraints": ir.StringAttr.get(",".join(spread + constraints[len(values) :])),
    }
    is_list = [len(own) > 1 for own in numbers]
    results = [struct_type(_members(r.type)) if is_list[0] else r.type for r in op.results]
    inputs = zip(op.operands, is_list[len(results) :], strict=True)
    operands = [each for value, many in inputs for each in (elements(value) if many else [value])]
    return create(op.name, operands, results, **attributes)
