"""Lowers the ops that move values between the lanes of a warp to `shfl.sync`, for any type."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvdsl.compiler.passes.lanes import (
    active_lanes,
    ballot,
    first_lane,
    i32,
    special_register,
)
from nvdsl.ir.bindings import ir, llvm
from nvdsl.ir.builder import (
    aggregate,
    arith,
    before,
    cast,
    create,
    either,
    emit,
    extract,
    named_type,
    nvvm,
    poison,
)
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import children, constant_of, defining_op, enum_name, find_ops, replace
from nvdsl.ir.tensor_cores import elements, from_elements
from nvdsl.ir.trace import WARP

_CAST = "builtin.unrealized_conversion_cast"
_NUMBER = re.compile(r"(?:i|f|bf)(\d+)")
_ARRAY = re.compile(r"!llvm\.array<(\d+) x (.*)>")


def expand_shuffles(module: Any) -> None:
    for op in find_ops(module, *RULES):
        with before(op):
            replace(op, *RULES[op.name](op))


def _from_lane(members: Any, value: Any, lane: Any, mode: str = "idx") -> Any:
    """`split_shuffles` later makes it valid for the value's type."""
    clamp = i32(0 if mode == "up" else WARP - 1)
    return nvvm.shfl_sync(value.type, members, value, lane, clamp, nvvm.ShflKind[mode])


def _is_below(left: Any, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ult, left, right)


def _is_equal(left: Any, right: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.eq, left, right)


def _check_width(op: Any, width: int | None) -> None:
    if width is not None and not 0 < width <= WARP:
        raise error_at(
            op,
            f"'{op.name}' spans {width} lanes, and a warp has {WARP}",
            f"Give it a width from 1 to {WARP}.",
        )


def _broadcast(op: Any) -> list[Any]:
    value, *lane = op.operands
    members = active_lanes(op)
    if not lane:
        return [_from_lane(members, value, first_lane(members))]
    if (number := constant_of(lane[0])) is not None and not 0 <= number < WARP:
        cause = f"'{op.name}' reads lane {number}, and a warp has {WARP}"
        raise error_at(op, cause, f"Name a lane from 0 to {WARP - 1}.")
    return [_from_lane(members, value, lane[0])]


#: By `gpu.shuffle`'s mode: PTX's, and the lane that is read, of the own lane and the offset.
_MODES: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "xor": ("bfly", lambda lane, offset: arith.xori(lane, offset)),
    "up": ("up", lambda lane, offset: arith.subi(lane, offset)),
    "down": ("down", lambda lane, offset: arith.addi(lane, offset)),
    "idx": ("idx", lambda lane, offset: offset),
}


def _shuffle(op: Any) -> list[Any]:
    """The stock lowering clamps `up` wrongly below a width of 32, and wraps an offset at 32."""
    value, offset, width = op.operands
    _check_width(op, constant_of(width))
    mode, source_of = _MODES[enum_name(op, "mode")]
    source = source_of(special_register("laneid"), offset)
    if constant_of(width) == WARP and constant_of(offset) in range(WARP):
        return [_from_lane(i32(-1), value, offset, mode), _is_below(source, width)]
    return _among_first_lanes(arith.minui(width, i32(WARP)), value, source)


def _rotate(op: Any) -> list[Any]:
    offset, width = (op.attributes[name].value for name in ("offset", "width"))
    _check_width(op, width)
    source = arith.andi(arith.addi(special_register("laneid"), i32(offset)), i32(width - 1))
    return _among_first_lanes(i32(width), op.operands[0], source)


def _among_first_lanes(width: Any, value: Any, source: Any) -> list[Any]:
    """The value of lane `source` and true, or where either lane is past `width` the own one."""
    lane = special_register("laneid")
    takes_part = _is_below(lane, width)
    is_valid = arith.andi(takes_part, _is_below(source, width))

    def exchange() -> list[Any]:
        members = arith.shrui(i32(-1), arith.subi(i32(WARP), width))
        return [_from_lane(members, value, arith.select(is_valid, source, lane))]

    return [*either(takes_part, exchange, lambda: [value], [value.type]), is_valid]


class _Subgroup:
    """The `warp_size` neighbouring lanes that run a `gpu.warp_execute_on_lane_0` together."""

    def __init__(self, op: Any) -> None:
        size = op.attributes["warp_size"].value
        if size < 1 or WARP % size:
            cause = f"'{op.name}' has a warp size of {size}, and a warp has {WARP} lanes"
            raise error_at(op, cause, f"Use {WARP}, or a smaller power of two.")
        first = arith.andi(special_register("laneid"), i32(-size))
        neighbours = arith.shli(arith.shrui(i32(-1), i32(WARP - size)), first)
        self.members = arith.andi(active_lanes(op), neighbours)
        self._id = op.operands[0]

    def has_id(self, number: int) -> Any:
        return _is_equal(self._id, arith.constant(self._id.type, number))

    def _read(self, value: Any, number: int) -> Any:
        # The program chooses the IDs, which need not be the hardware's.
        lane = first_lane(arith.andi(ballot(self.members, self.has_id(number)), self.members))
        return _from_lane(self.members, value, lane)

    def gather(self, value: Any, whole: Any) -> Any:
        if value.type == whole:
            return value
        scalars: dict[int, Any] = {}
        for number, share in enumerate(_shares(whole.shape, value.type.shape)):
            scalars.update(zip(share, elements(self._read(value, number)), strict=True))
        return from_elements([scalars[at] for at in sorted(scalars)], whole.shape)

    def distribute(self, value: Any, part: Any) -> Any:
        whole = self._read(value, 0)
        if whole.type == part:
            return whole
        scalars = elements(whole)
        own, *others = (
            from_elements([scalars[at] for at in share], part.shape)
            for share in _shares(whole.type.shape, part.shape)
        )
        for number, other in enumerate(others, 1):
            own = arith.select(self.has_id(number), other, own)
        return own


def _shares(whole: Sequence[int], part: Sequence[int]) -> NDArray[np.int_]:
    """Each lane's elements of a distributed vector: one block, with the blocks in row order."""
    split = [size for all_, own in zip(whole, part, strict=True) for size in (all_ // own, own)]
    axes = np.arange(len(split)).reshape(-1, 2).T.ravel()
    return np.arange(math.prod(whole)).reshape(split).transpose(axes).reshape(-1, math.prod(part))


def _on_lane_0(op: Any) -> list[Any]:
    subgroup = _Subgroup(op)
    for argument, value in zip(op.regions[0].blocks[0].arguments, op.operands[1:], strict=True):
        argument.replace_all_uses_with(subgroup.gather(value, argument.type))
    *body, end = children(op)
    kinds = [value.type for value in end.operands]

    def serial() -> list[Any]:
        for inner in body:
            ir.InsertionPoint.current.block.append(inner)
        return list(end.operands)

    # The region reads what the other lanes have stored, and they read what it stores.
    nvvm.bar_warp_sync(subgroup.members)
    results = either(subgroup.has_id(0), serial, lambda: [*map(poison, kinds)], kinds)
    nvvm.bar_warp_sync(subgroup.members)
    return [*map(subgroup.distribute, results, op.results.types)]


RULES: dict[str, Callable[[Any], list[Any]]] = {
    "gpu.subgroup_broadcast": _broadcast,
    "gpu.shuffle": _shuffle,
    "gpu.rotate": _rotate,
    "gpu.warp_execute_on_lane_0": _on_lane_0,
}


def split_shuffles(module: Any) -> None:
    """`shfl.sync` moves 32 bits, and LLVM aborts on any other size.

    This follows the conversion to LLVM, where a value of any type is a cast of plain data.
    """
    for op in find_ops(module, "nvvm.shfl.sync"):
        value = op.operands[1]
        if str(value.type) in ("i32", "f32") or op.result.type != value.type:
            continue
        while (source := defining_op(value)) is not None and source.name == _CAST:
            if len(source.operands) != 1:
                break
            value = source.operands[0]
        with before(op):
            replace(op, cast(_moved(op, value), op.result.type))


def _moved(op: Any, value: Any) -> Any:
    kind = value.type
    if (members := _members(kind)) is not None:
        fields = {(n,): _moved(op, extract(value, each, n)) for n, each in enumerate(members)}
        return aggregate(kind, fields)
    if isinstance(kind, llvm.PointerType):
        address = emit("llvm.ptrtoint", [value], named_type("i64"))
        return emit("llvm.inttoptr", [_moved(op, address)], kind)
    count, element = 1, kind
    if isinstance(kind, ir.VectorType):
        count, element = kind.shape[0], kind.element_type
    if not (number := _NUMBER.fullmatch(str(element))):
        cause = f"a value of type {kind} cannot be moved between lanes"
        raise error_at(op, cause, "Move numbers or vectors of them.")
    return _moved_bits(op, value, count * int(number[1]))


def _members(kind: Any) -> list[Any] | None:
    if array := _ARRAY.fullmatch(str(kind)):
        # The bindings have no class for an array, whose element is spelled as a struct's is.
        return [*named_type(f"!llvm.struct<({array[2]})>").body] * int(array[1])
    return list(kind.body) if isinstance(kind, llvm.StructType) else None


def _moved_bits(op: Any, value: Any, bits: int) -> Any:
    mask, _, offset, clamp = op.operands
    word, count = named_type("i32"), -(-bits // 32)
    exact, padded = map(ir.IntegerType.get_signless, (bits, 32 * count))
    words = emit("llvm.bitcast", [value], exact)
    words = words if exact == padded else emit("llvm.zext", [words], padded)
    words = emit("llvm.bitcast", [words], ir.VectorType.get([count], word))
    for number in range(count):
        position = emit("llvm.mlir.constant", [], word, value=ir.IntegerAttr.get(word, number))
        own = emit("llvm.extractelement", [words, position], word)
        moved = create(op.name, [mask, own, offset, clamp], [word], kind=op.attributes["kind"])
        words = emit("llvm.insertelement", [words, moved.result, position], words.type)
    result = emit("llvm.bitcast", [words], padded)
    result = result if exact == padded else emit("llvm.trunc", [result], exact)
    return emit("llvm.bitcast", [result], value.type)
