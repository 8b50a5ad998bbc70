"""Rewrites the ops on tensors that the stock passes refuse, or get wrong."""

from __future__ import annotations

from typing import Any

from nvdsl.compiler.pipeline import Step, run_steps
from nvdsl.ir.builder import before, emit
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import find_ops, operand_groups, replace
from nvdsl.runner.expansions import apply_script
from nvdsl.runner.tensors.sparse import on_dense_tensors
from nvdsl.runner.tensors.types import index, is_tensor, types_of

_FOR_EACH = """
  %all = transform.structured.match ops{{["{name}"]}} in %root
      : (!transform.any_op) -> !transform.op<"{name}">
  transform.foreach %all : !transform.op<"{name}"> {{
  ^bb0(%op: !transform.op<"{name}">):
    %new:{count} = transform.structured.{rewrite} %op : (!transform.op<"{name}">) -> ({results})
  }}
"""
#: The transform op that takes each apart, and the ops that it makes.
_REWRITES = {
    "linalg.softmax": ("decompose_interface", ["linalg.generic"]),
    "linalg.pack": ("lower_pack", ["tensor.pad", "tensor.expand_shape", "linalg.transpose"]),
    "linalg.unpack": (
        "lower_unpack",
        ["tensor.empty", "linalg.transpose", "tensor.collapse_shape", "tensor.extract_slice"],
    ),
}


def decompose(module: Any) -> None:
    # Bufferisation would change the function's type, and not this op's.
    for op in find_ops(module, "func.constant"):
        if any(map(is_tensor, (*op.result.type.inputs, *op.result.type.results))):
            raise error_at(op, f"'{op.name}' cannot be bufferised", "Call the function by name.")
    for op in find_ops(module, *_REWRITES):
        on_dense_tensors(op)
    for name in dict.fromkeys(op.name for op in find_ops(module, *_REWRITES)):
        rewrite, made = _REWRITES[name]
        results = ", ".join(f'!transform.op<"{each}">' for each in made)
        script = _FOR_EACH.format(name=name, rewrite=rewrite, count=len(made), results=results)
        apply_script(module, script)


def convert_elementwise(module: Any) -> None:
    """The stock pass forgets the encoding of a result whose element type is new."""
    run_steps(module, [Step("convert-elementwise-to-linalg")])
    for op in find_ops(module, "linalg.generic"):
        for result, output in zip(op.results, operand_groups(op)[1], strict=False):
            output.set_type(result.type)


def lift_branches(module: Any) -> None:
    """The analysis overwrites a tensor that a loop of `cf` branches still needs."""
    if any(any(map(is_tensor, types_of(op))) for op in find_ops(module, "affine.for", "affine.if")):
        run_steps(module, [Step("lower-affine")])
    if find_ops(module, "cf.br", "cf.cond_br", "cf.switch"):
        run_steps(module, [Step("lift-cf-to-scf")])
    for op in find_ops(module, "ub.poison"):
        if is_tensor(kind := op.result.type):
            with before(op):
                sizes = [index(0) for axis in range(kind.rank) if kind.is_dynamic_dim(axis)]
                replace(op, emit("tensor.empty", sizes, kind))
