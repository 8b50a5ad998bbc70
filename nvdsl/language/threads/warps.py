"""Exchanges between the lanes of a warp. Every lane in `mask` must take part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import named_type, nvvm, only_if
from nvdsl.ir.trace import WARP
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.conversion import (
    bitcast,
    convert,
    python_float,
    raw_integer,
    static_integer,
    truth,
    typed,
)
from nvdsl.language.core.divergence import reaching_groups
from nvdsl.language.core.indices import FULL_MASK, lane_idx
from nvdsl.language.core.signatures import Integer, Number, Tree
from nvdsl.language.core.types import bool_, u32
from nvdsl.language.core.values import Scalar, VectorLayout, expr_of, raw, wrap
from nvdsl.language.target import device_target


def map_numbers(function: Callable[..., Any], *trees: Any) -> Any:
    """Applies a function to the numbers at each place of tuples that are alike."""
    if not isinstance(trees[0], tuple):
        return function(*trees)
    parts = [map_numbers(function, *members) for members in zip(*trees, strict=True)]
    return tuple.__new__(type(trees[0]), parts)


def by_words(function: Callable[[Any], Any], value: Any) -> Any:
    """Splits a number of any type into 32-bit words, maps them, and joins the results."""

    def scalar(x: Any) -> Any:
        if x._weak:
            return python_float(scalar(convert(x, x.dtype)))
        if x.dtype is bool_:
            return function(convert(x, u32)) != 0
        if x.dtype.bits == 64:
            return bitcast(
                values.from_elements(list(map(function, bitcast(x, u32))), VectorLayout(2)), x.dtype
            )
        unsigned = types.UNSIGNED[x.dtype.bits]
        return bitcast(convert(function(convert(bitcast(x, unsigned), u32)), unsigned), x.dtype)

    return values.map_elements(scalar, typed(value))


def segment_width(width: int) -> int:
    if static_integer(width, "width", 1, WARP) & width - 1:
        raise CompileError(f"width is {width}", "Use a power of two up to 32.")
    return width


def _shuffle(kind: str, value: Any, operand: Any, width: int, mask: Any) -> Any:
    device_target("a shuffle")
    # The segment mask above the clamp value: operand `c` in the PTX manual's "shfl.sync".
    clamp = (WARP - segment_width(width)) << 8 | (0 if kind == "up" else WARP - 1)
    lanes, source = raw_integer(mask, "the mask", u32), raw_integer(operand, "the lane")
    operands = source, raw_integer(clamp, "the clamp"), nvvm.ShflKind[kind]

    def exchange(word: Any) -> Any:
        return wrap(nvvm.shfl_sync(named_type("i32"), lanes, raw(word), *operands), u32)

    return map_numbers(lambda number: by_words(exchange, number), value)


def shuffle(
    value: Tree | Number, lane: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """The value that `lane` holds, counting within each group of `width` lanes."""
    return _shuffle("idx", value, lane, width, mask)


def shuffle_up(
    value: Tree | Number, delta: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """The value of the lane `delta` below; a lane with none keeps its own."""
    return _shuffle("up", value, delta, width, mask)


def shuffle_down(
    value: Tree | Number, delta: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """The value of the lane `delta` above; a lane with none keeps its own."""
    return _shuffle("down", value, delta, width, mask)


def shuffle_xor(
    value: Tree | Number, bits: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """The value of lane `lane_idx ^ bits`."""
    return _shuffle("bfly", value, bits, width, mask)


def _vote(kind: str, predicate: Any, mask: Any) -> Any:
    device_target("a vote")
    dtype = u32 if kind == "ballot" else bool_
    operands = raw_integer(mask, "the mask", u32), raw(typed(truth(predicate)))
    result = types.register_type(dtype)
    return wrap(nvvm.vote_sync(result, *operands, nvvm.VoteSyncKind[kind]), dtype)


def ballot(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """A u32 with a bit set for each lane whose predicate is true."""
    return _vote("ballot", predicate, mask)


def warp_any(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Whether the predicate is true in any lane."""
    return _vote("any", predicate, mask)


def warp_all(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Whether the predicate is true in every lane."""
    return _vote("all", predicate, mask)


def match_any(value: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """A u32 with a bit set for each lane that holds the same bits as this one."""
    device_target("nv.match_any")
    value = typed(value)
    bits = value if value.dtype is bool_ else bitcast(value, types.UNSIGNED[value.dtype.bits])
    word = raw(convert(bits, types.u64 if value.dtype.bits == 64 else u32))
    kind = nvvm.MatchSyncKind.any
    return wrap(
        nvvm.match_sync(named_type("i32"), raw_integer(mask, "the mask", u32), word, kind), u32
    )


def elect_one() -> Scalar:
    """True in one lane of the warp, and always the same one. The whole warp must call it."""
    if not device_target("nv.elect_one").arch.has("elect"):
        return lane_idx == 0
    return wrap(nvvm.elect_sync(named_type("i1")), bool_, expr=affine.elected(expr_of(lane_idx)))


@contextlib.contextmanager
def one_lane(what: str) -> Iterator[None]:
    """For library code that each warp runs once, whether one of its lanes gets here or all."""
    lanes = reaching_groups(WARP).sum(1)
    if lanes.max(initial=0) <= 1:
        yield
    elif set(lanes.tolist()) <= {0, WARP}:
        # The lane acts for the others, so what they have read or written must be done.
        nvvm.bar_warp_sync(raw_integer(FULL_MASK, "the mask", u32))
        with only_if(raw(elect_one())):
            yield
    else:
        raise CompileError(
            f"one thread issues {what}, and part of a warp may get here",
            "Put it under `if nv.elect_one():`, or let the whole warp get here.",
        )
