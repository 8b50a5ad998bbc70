"""Keeps negative strides from being miscompiled, on the GPU and on the host.

MLIR lowers `memref.load` and `memref.store` to `base + sum(index * stride)` with `nuw` on every
step. A negative stride breaks that promise, and LLVM then deletes or moves accesses. So accesses
that may have one are marked in their location, which the ops that they lower to inherit, and
those ops are then made again with only the signed promises.
"""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.rewriting import children, defining_op, find_ops, replace

_MARK = "signed strides"
_MEMREF_OPERAND = {"memref.load": 0, "memref.store": 1}
# The flags are properties, which Python can neither read nor set. It can copy an op that has them.
_SIGNED_OPS = """
llvm.func @signed(%base: !llvm.ptr, %i: i64) {
  %0 = llvm.getelementptr inbounds %base[%i] : (!llvm.ptr, i64) -> !llvm.ptr, i8
  %1 = llvm.mul %i, %i overflow<nsw> : i64
  %2 = llvm.add %i, %i overflow<nsw> : i64
  llvm.return
}
"""


def mark_signed_strides(module: Any) -> None:
    for access in find_ops(module, *_MEMREF_OPERAND):
        kind = access.operands[_MEMREF_OPERAND[access.name]].type
        if isinstance(kind.layout, ir.AffineMapAttr) and kind.affine_map == _identity(kind.rank):
            continue
        # MLIR's value for a dynamic stride is negative too.
        if not isinstance(kind.layout, ir.StridedLayoutAttr) or min([0, *kind.layout.strides]) < 0:
            access.location = ir.Location.name(_MARK, access.location)


def _identity(rank: int) -> Any:
    return ir.AffineMap.get_identity(rank)


def allow_signed_strides(module: Any) -> None:
    addresses = [op for op in find_ops(module, "llvm.getelementptr") if _is_marked(op)]
    if not addresses:
        return
    holder = ir.Operation.parse(_SIGNED_OPS)
    signed = {op.name: op for op in children(holder)}
    for address in addresses:
        # With one operand it adds a constant offset, and has no flags.
        if len(address.operands) == 2:
            _remake(address, signed)


def _is_marked(op: Any) -> bool:
    location = op.location
    return bool(location.is_a_name() and location.name_str == _MARK)


def _remake(op: Any, signed: dict[str, Any]) -> None:
    """Replaces `op`, and the marked arithmetic that it uses, by ops without `nuw`."""
    copy = signed[op.name].clone(ir.InsertionPoint(op)).operation
    copy.location = op.location.child_loc
    copy.result.set_type(op.result.type)
    for name in op.attributes:
        copy.attributes[name] = op.attributes[name]
    for position, operand in enumerate(op.operands):
        copy.operands[position] = operand
    replace(op, copy.result)
    for position in range(len(copy.operands)):
        source = defining_op(copy.operands[position])
        if source is not None and source.name in ("llvm.mul", "llvm.add") and _is_marked(source):
            _remake(source, signed)
