"""Reductions, shuffles and queries that the stock lowering refuses."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import aggregate, at, before, create, emit, extract
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import (
    all_ops,
    attribute,
    children,
    defined_values,
    find_ops,
    inline,
    parse_at,
    replace,
)

_WARP = 32

# Reduces each cluster of lanes that are `stride` apart. A full warp uses butterfly shuffles. Those
# would lose the partial results of inactive lanes, so otherwise each lane reads every active lane
# of its cluster. f32 and addf are placeholders for the op's type and operator, replaced after
# parsing, because a shuffle of another type does not verify until it is split.
_SUBGROUP_REDUCE = """
func.func @reduce(%x: f32) -> f32 {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %last = arith.constant 31 : i32
  %all = arith.constant -1 : i32
  %stride = arith.constant {stride} : i32
  %span = arith.constant {span} : i32
  {members}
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
_LANES_HERE = '%members = llvm.call_intrinsic "llvm.nvvm.activemask"() : () -> i32'
# `activemask` may omit lanes that have not yet converged, so a uniform op computes its mask.
_LANES_OF_THE_WARP = """
  %tx = nvvm.read.ptx.sreg.tid.x : i32
  %ty = nvvm.read.ptx.sreg.tid.y : i32
  %tz = nvvm.read.ptx.sreg.tid.z : i32
  %nx = nvvm.read.ptx.sreg.ntid.x : i32
  %ny = nvvm.read.ptx.sreg.ntid.y : i32
  %nz = nvvm.read.ptx.sreg.ntid.z : i32
  %zy = arith.muli %tz, %ny : i32
  %row = arith.addi %zy, %ty : i32
  %before = arith.muli %row, %nx : i32
  %thread = arith.addi %before, %tx : i32
  %plane = arith.muli %nx, %ny : i32
  %threads = arith.muli %plane, %nz : i32
  %last_in_warp = arith.ori %thread, %last : i32
  %last_in_block = arith.subi %threads, %one : i32
  %beyond = arith.subi %last_in_warp, %last_in_block : i32
  %missing = arith.maxsi %beyond, %zero : i32
  %members = arith.shrui %all, %missing : i32
"""
_QUERY = """
func.func @query() -> index {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %last = arith.constant 31 : i32
  %all = arith.constant -1 : i32
  %width = arith.constant 32 : i32
  {position}
  %answer = {answer} : i32
  %result = arith.index_castui %answer : i32 to index
  return %result : index
}}
"""
QUERIES = {
    "gpu.subgroup_id": "arith.divui %thread, %width",
    "gpu.num_subgroups": "arith.ceildivui %threads, %width",
    "gpu.subgroup_size": "arith.constant 32",
}


def expand_queries(module: Any) -> None:
    for op in find_ops(module, *QUERIES):
        text = _QUERY.format(position=_LANES_OF_THE_WARP, answer=QUERIES[op.name])
        inline(parse_at(text, op), op)


def expand_reductions(module: Any) -> None:
    """MLIR lowers `gpu.subgroup_reduce` only for some i32 cases. Its `gpu.all_reduce` has a race:
    several lanes store to one slot, with different values unless the warps are a power of two."""
    for op in find_ops(module, "gpu.subgroup_reduce"):
        size, stride = attribute(op, "cluster_size"), op.attributes["cluster_stride"].value
        span = _WARP if size is None else size.value * stride
        if span > _WARP:
            raise error_at(op, f"this cluster spans {span} lanes, and a warp has {_WARP}")
        members = _LANES_OF_THE_WARP if "uniform" in op.attributes else _LANES_HERE
        _expand(op, stride, span, members, _WITHIN_THE_WARP)
    for op in find_ops(module, "gpu.all_reduce"):
        if op.result.type.width > 64:
            raise error_at(op, f"gpu.all_reduce takes up to 64 bits, and this is {op.result.type}")
        (unit,) = children(module, "gpu.module")
        if _SLOTS not in ir.SymbolTable(unit):
            unit.regions[0].blocks[0].append(ir.Operation.parse(_DECLARE_SLOTS))
        _expand(op, 1, _WARP, _LANES_OF_THE_WARP, _ACROSS_WARPS)


def _expand(op: Any, stride: int, span: int, members: str, finish: str) -> None:
    text = _SUBGROUP_REDUCE.format(
        stride=stride, span=span, outside=~(span - stride), members=members, finish=finish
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
    inline(function, op)


def _combine(op: Any, left: Any, right: Any) -> Any:
    kind = op.result.type
    if "op" not in op.attributes:
        return _apply_region(op, left, right)
    (name,) = re.findall(r"(\w+)>", str(op.attributes["op"]))
    element = kind.element_type if isinstance(kind, ir.VectorType) else kind
    if name in ("add", "mul", "and", "or", "xor"):
        name += "f" if isinstance(element, ir.FloatType) else "i"
    return emit(f"arith.{name}", [left, right], kind)


def _apply_region(op: Any, *operands: Any) -> Any:
    copy = op.clone().operation
    holder = create("scf.execute_region", [], [op.result.type], regions=1)
    for block in list(copy.regions[0].blocks):
        block.append_to(holder.regions[0])
    copy.erase()
    entry = holder.regions[0].blocks[0]
    for operand in operands:
        entry.arguments[0].replace_all_uses_with(operand)
        entry.erase_argument(0)
    for end in find_ops(holder, "gpu.yield"):
        with at(ir.InsertionPoint(end)):
            create("scf.yield", [*end.operands])
        end.erase()
    return holder.result


def split_shuffles(module: Any) -> None:
    """`shfl.sync` moves 32 bits, and MLIR hands it values of any size, on which LLVM aborts."""
    for op in find_ops(module, "nvvm.shfl.sync"):
        if str(op.operands[1].type) not in ("i32", "f32"):
            with before(op):
                replace(op, _shuffle_words(op))


def _shuffle_words(op: Any) -> Any:
    mask, value, offset, clamp = op.operands
    i32 = ir.IntegerType.get_signless(32)
    kind = value.type
    is_vector = isinstance(kind, ir.VectorType)
    bits = kind.shape[0] * kind.element_type.width if is_vector else kind.width
    count = -(-bits // 32)
    exact, padded = map(ir.IntegerType.get_signless, (bits, 32 * count))
    words = emit("llvm.bitcast", [value], exact)
    words = words if exact == padded else emit("llvm.zext", [words], padded)
    words = emit("llvm.bitcast", [words], ir.VectorType.get([count], i32))
    with_flag = "return_value_and_is_valid" in op.attributes
    moved_type = ir.Type.parse("!llvm.struct<(i32, i1)>") if with_flag else i32
    attributes = {name: op.attributes[name] for name in op.attributes}
    for number in range(count):
        position = emit("llvm.mlir.constant", [], i32, value=ir.IntegerAttr.get(i32, number))
        word = emit("llvm.extractelement", [words, position], i32)
        moved = emit(op.name, [mask, word, offset, clamp], moved_type, **attributes)
        word = extract(moved, i32, 0) if with_flag else moved
        words = emit("llvm.insertelement", [words, word, position], words.type)
    result = emit("llvm.bitcast", [words], padded)
    result = result if exact == padded else emit("llvm.trunc", [result], exact)
    result = emit("llvm.bitcast", [result], kind)
    if not with_flag:
        return result
    flag = extract(moved, ir.IntegerType.get_signless(1), 1)
    return aggregate(op.result.type, {(0,): result, (1,): flag})
