"""`memref.generic_atomic_rmw` lowers to a `cmpxchg` of floats, and LLVM takes only integers."""

from __future__ import annotations

from typing import Any

from nvdsl.compiler.pipeline import Step
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, emit
from nvdsl.ir.rewriting import find_ops


def _swap_floats_as_bits(module: Any) -> None:
    for swap in find_ops(module, "llvm.cmpxchg"):
        kind = swap.operands[1].type
        if not isinstance(kind, ir.FloatType):
            continue
        bits = ir.IntegerType.get_signless(kind.width)
        with before(swap):
            for position in (1, 2):
                swap.operands[position] = emit("llvm.bitcast", [swap.operands[position]], bits)
        swap.result.set_type(ir.Type.parse(f"!llvm.struct<({bits}, i1)>"))
        for field in [use.owner.operation for use in swap.result.uses]:
            if field.result.type == kind:
                field.result.set_type(bits)
                with at(ir.InsertionPoint.after(field), swap.location):
                    number = emit("llvm.bitcast", [field.result], kind)
                field.result.replace_all_uses_except(number, number.owner.operation)


SWAP_FLOATS_AS_BITS = Step(
    "nvdsl-swap-floats-as-bits", _swap_floats_as_bits, ("memref.generic_atomic_rmw",)
)
