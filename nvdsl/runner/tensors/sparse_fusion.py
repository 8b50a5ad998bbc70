"""Runs `pre-sparsification-rewrite`, but for the fusions that it gets wrong."""

from __future__ import annotations

from typing import Any

from nvdsl.compiler.pipeline import Step, run_steps
from nvdsl.ir.builder import before, create, emit, segments
from nvdsl.ir.rewriting import defining_op, find_ops, operand_groups
from nvdsl.runner.tensors.sparse_outputs import is_empty
from nvdsl.runner.tensors.types import copied, has_sparse, is_sparse

#: Only a result with one use is fused. The file's own ops of this name are gone by now.
_SECOND_USE = "bufferization.dealloc_tensor"


def fuse(module: Any) -> None:
    # The op that feeds it would get a sparse output unchecked, or a shape that its output lacks.
    for op in filter(has_sparse, find_ops(module, "sparse_tensor.convert", "tensor.cast")):
        with before(op):
            create(_SECOND_USE, [op.operands[0]])
    for op in filter(has_sparse, find_ops(module, "linalg.generic")):
        for source in map(defining_op, operand_groups(op)[0]):
            if source is None or source.name != "linalg.generic":
                continue
            if not is_sparse(op.operands[-1].type):
                _prepare_sampling(source, op)
    run_steps(module, [Step("pre-sparsification-rewrite")])
    for op in find_ops(module, _SECOND_USE):
        op.erase()


def _prepare_sampling(product: Any, sampling: Any) -> None:
    """For a dense result, MLIR crashes unless both outputs come from `alloc_tensor`."""
    start, output = product.operands[-1], sampling.operands[-1]
    if not (start.type == output.type and start.type.has_static_shape and is_empty(output)):
        with before(sampling):
            create(_SECOND_USE, [product.results[0]])
        return
    if (source := defining_op(start)) is not None and source.name == "arith.constant":
        with before(product):
            product.operands[-1] = copied(start)
    with before(sampling):
        sampling.operands[-1] = emit(
            "bufferization.alloc_tensor", [], output.type, **segments(0, 0, 0)
        )
