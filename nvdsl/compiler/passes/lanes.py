"""Where a thread is in its warp and its block, and which lanes run an op with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import (
    arith,
    assembly,
    before,
    emit,
    integer_attribute,
    intrinsic,
    named_type,
    nvvm,
)
from nvdsl.ir.rewriting import attribute, constant_of, find_ops, replace
from nvdsl.ir.trace import WARP

_COUNT = "nvdsl.active_masks"


def i32(number: int) -> Any:
    return arith.constant(named_type("i32"), number)


def as_index(value: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), value)


def special_register(name: str) -> Any:
    return emit(f"nvvm.read.ptx.sreg.{name}", [], named_type("i32"))


def thread_index() -> Any:
    """The thread's number in its block, by which threads are grouped into warps."""
    index = special_register("tid.z")
    for axis in "yx":
        rows = arith.muli(index, special_register(f"ntid.{axis}"))
        index = arith.addi(rows, special_register(f"tid.{axis}"))
    return index


def block_size() -> Any:
    x, y, z = (special_register(f"ntid.{axis}") for axis in "xyz")
    return arith.muli(arith.muli(x, y), z)


def ballot(members: Any, condition: Any) -> Any:
    return nvvm.vote_sync(members.type, members, condition, nvvm.VoteSyncKind.ballot)


def first_lane(mask: Any) -> Any:
    return emit("llvm.intr.cttz", [mask], mask.type, is_zero_poison=ir.BoolAttr.get(False))


def active_lanes(op: Any) -> Any:
    """The mask of the lanes that run `op`.

    `activemask` may omit lanes that have not yet converged. So where all get to `op`, a vote waits
    for them, and leaves out only those that a partial warp lacks.
    """
    if "uniform" in op.attributes or _is_reached_by_all(op):
        return ballot(i32(-1), arith.constant(named_type("i1"), 1))
    # LLVM would merge those of a branch's two arms. Comments that differ keep each in its own.
    comment = f"// lanes of {op.name} {_next_number(op)}"
    assembly(comment, "", [], [])
    mask = intrinsic("llvm.nvvm.activemask", [], named_type("i32"))
    return assembly(comment, "=r,0", [mask], [mask.type])[0]


def _next_number(op: Any) -> int:
    """Counts within a module, so that one input always gives the same PTX."""
    while op.name != "gpu.module":
        op = op.parent
    number = 0 if (last := attribute(op, _COUNT)) is None else last.value + 1
    op.attributes[_COUNT] = integer_attribute(number)
    return int(number)


def _is_reached_by_all(op: Any) -> bool:
    parent = op.parent
    if op.block != parent.regions[0].blocks[0]:
        return False
    if parent.name == "scf.for":
        return all(map(_is_uniform, parent.operands[:3])) and _is_reached_by_all(parent)
    return _is_kernel(parent)


def _is_uniform(value: Any) -> bool:
    is_argument = isinstance(value.owner, ir.Block)
    return (
        _is_kernel(value.owner.owner.operation) if is_argument else constant_of(value) is not None
    )


def _is_kernel(op: Any) -> bool:
    return bool(op.name == "gpu.func" and "gpu.kernel" in op.attributes)


QUERIES: dict[str, Callable[[], Any]] = {
    "gpu.subgroup_id": lambda: arith.divui(thread_index(), i32(WARP)),
    "gpu.num_subgroups": lambda: arith.ceildivui(block_size(), i32(WARP)),
    "gpu.subgroup_size": lambda: i32(WARP),
}


def expand_queries(module: Any) -> None:
    for op in find_ops(module, *QUERIES):
        with before(op):
            replace(op, as_index(QUERIES[op.name]()))
