"""Reductions over a warp and over a block."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.compiler.passes.lanes import active_lanes, block_size, thread_index
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, emit, inlined
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import (
    all_ops,
    attribute,
    children,
    defined_values,
    enum_name,
    find_ops,
    inline,
    parse_at,
    replace,
)
from nvdsl.ir.trace import WARP

# Reduces each cluster of lanes that are `stride` apart. A full warp uses butterfly shuffles. Those
# would lose the partial results of inactive lanes, so otherwise each lane reads every active lane
# of its cluster. f32 and addf are placeholders for the op's type and operator, replaced after
# parsing, because a shuffle of another type does not verify until it is split.
_SUBGROUP_REDUCE = """
func.func @reduce(%x: f32, %members: i32, %thread: i32, %threads: i32) -> f32 {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %last = arith.constant 31 : i32
  %all = arith.constant -1 : i32
  %stride = arith.constant {stride} : i32
  %span = arith.constant {span} : i32
  %whole = arith.cmpi eq, %members, %all : i32
  %result = scf.if %whole -> f32 {{
    %total, %end = scf.while (%sum = %x, %step = %stride) : (f32, i32) -> (f32, i32) {{
      %more = arith.cmpi ult, %step, %span : i32
      scf.condition(%more) %sum, %step : f32, i32
    }} do {{
    ^bb0(%sum: f32, %step: i32):
      %other = nvvm.shfl.sync bfly %all, %sum, %step, %last : f32 -> f32
      %next = arith.addf %sum, %other : f32
      %twice = arith.shli %step, %one : i32
      scf.yield %next, %twice : f32, i32
    }}
    scf.yield %total : f32
  }} else {{
    %lane = nvvm.read.ptx.sreg.laneid : i32
    %outside = arith.constant {outside} : i32
    %first = arith.andi %lane, %outside : i32
    %no = arith.constant false
    %total, %any = scf.for %offset = %zero to %span step %stride
        iter_args(%sum = %x, %begun = %no) -> (f32, i1) : i32 {{
      %peer = arith.addi %first, %offset : i32
      %bits = arith.shrui %members, %peer : i32
      %present = arith.trunci %bits : i32 to i1
      %source = arith.select %present, %peer, %lane : i32
      %other = nvvm.shfl.sync idx %members, %x, %source, %last : f32 -> f32
      %both = arith.addf %sum, %other : f32
      %with_peer = arith.select %begun, %both, %other : f32
      %next = arith.select %present, %with_peer, %sum : f32
      %now_begun = arith.ori %begun, %present : i1
      scf.yield %next, %now_begun : f32, i1
    }}
    scf.yield %total : f32
  }}
  {finish}
}}
"""
_WITHIN_THE_WARP = "return %result : f32"
# The second barrier lets the next iteration of a loop reuse the slots.
_ACROSS_WARPS = """
  %slots = builtin.unrealized_conversion_cast to !llvm.ptr<3>
  %width = arith.constant 32 : i32
  %warp = arith.divui %thread, %width : i32
  %warps = arith.ceildivui %threads, %width : i32
  %own_lane = arith.andi %thread, %last : i32
  %leads = arith.cmpi eq, %own_lane, %zero : i32
  scf.if %leads {
    %slot = llvm.getelementptr %slots[%warp] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i64
    llvm.store %result, %slot : f32, !llvm.ptr<3>
  }
  gpu.barrier
  %start = llvm.load %slots : !llvm.ptr<3> -> f32
  %of_block = scf.for %w = %one to %warps step %one iter_args(%sum = %start) -> f32 : i32 {
    %slot = llvm.getelementptr %slots[%w] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i64
    %part = llvm.load %slot : !llvm.ptr<3> -> f32
    %next = arith.addf %sum, %part : f32
    scf.yield %next : f32
  }
  gpu.barrier
  return %of_block : f32
"""
_SLOTS = "nvdsl_all_reduce"
_DECLARE_SLOTS = f"""
llvm.mlir.global internal @{_SLOTS}() {{addr_space = 3 : i32}} : !llvm.array<32 x i64>
"""
OPS = ("gpu.subgroup_reduce", "gpu.all_reduce")


def expand_reductions(module: Any) -> None:
    """MLIR lowers `gpu.subgroup_reduce` only for some i32 cases. Its `gpu.all_reduce` has a race:
    several lanes store to one slot, with different values unless the warps are a power of two."""
    for op in find_ops(module, "gpu.subgroup_reduce"):
        size, stride = attribute(op, "cluster_size"), op.attributes["cluster_stride"].value
        span = WARP if size is None else size.value * stride
        if not 0 < span <= WARP:
            cause = f"a cluster of '{op.name}' spans {span} lanes, and a warp has {WARP}"
            raise error_at(op, cause, f"Keep its size times its stride within {WARP}.")
        _expand(op, stride, span, _WITHIN_THE_WARP)
    for op in find_ops(module, "gpu.all_reduce"):
        if op.result.type.width > 64:
            cause = f"'{op.name}' takes up to 64 bits, and this is {op.result.type}"
            raise error_at(op, cause, "Reduce a narrower type.")
        (unit,) = children(module, "gpu.module")
        if _SLOTS not in ir.SymbolTable(unit):
            unit.regions[0].blocks[0].append(ir.Operation.parse(_DECLARE_SLOTS))
        # It has barriers, so every thread of the block must get here.
        op.attributes["uniform"] = ir.UnitAttr.get()
        _expand(op, 1, WARP, _ACROSS_WARPS)


def _expand(op: Any, stride: int, span: int, finish: str) -> None:
    if re.search(r"f\d+E", str(kind := op.result.type)):
        cause = f"'{op.name}' cannot reduce {kind}, which has no arithmetic"
        raise error_at(op, cause, "Reduce f16 or a wider float.")
    text = _SUBGROUP_REDUCE.format(
        stride=stride, span=span, outside=~(span - stride), finish=finish
    )
    function = parse_at(text, op)
    for inner in all_ops(function):
        for value in defined_values(inner):
            if isinstance(value.type, ir.F32Type):
                value.set_type(op.result.type)
    for stand_in in find_ops(function, "arith.addf", "builtin.unrealized_conversion_cast"):
        with at(ir.InsertionPoint(stand_in), op.location):
            if stand_in.name == "arith.addf":
                value = _combine(op, *stand_in.operands)
            else:
                name = ir.FlatSymbolRefAttr.get(_SLOTS)
                value = emit("llvm.mlir.addressof", [], stand_in.result.type, global_name=name)
            replace(stand_in, value)
    with before(op):
        inline(function, op, active_lanes(op), thread_index(), block_size())


def _combine(op: Any, left: Any, right: Any) -> Any:
    kind = op.result.type
    if "op" not in op.attributes:
        return inlined(op, [left, right], [kind], "gpu.yield").result
    name = enum_name(op, "op")
    element = kind.element_type if isinstance(kind, ir.VectorType) else kind
    if name in ("add", "mul", "and", "or", "xor"):
        name += "f" if isinstance(element, ir.FloatType) else "i"
    return emit(f"arith.{name}", [left, right], kind)
