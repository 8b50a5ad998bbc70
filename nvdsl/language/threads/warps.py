"""Exchanges between the lanes of a warp. Every lane in `mask` must take part."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import named_type, nvvm, only_if
from nvdsl.ir.trace import WARP
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import (
    bitcast,
    convert,
    integer,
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


def _lane_offset(offset: Any) -> Any:
    """`shfl` reads five bits of it. One that leaves the warp becomes 0, to keep the lane's own."""
    if not isinstance(offset, Scalar):
        offset = static_integer(offset, "a shuffle's offset")
        return offset if offset < WARP else 0
    offset = integer(offset, "a shuffle's offset", types.u64 if offset.dtype.bits == 64 else u32)
    return where(offset < WARP, offset, 0)


def _shuffle(kind: str, value: Any, operand: Any, width: int, mask: Any) -> Any:
    device_target("a shuffle")
    # The segment mask above the clamp value: operand `c` in the PTX manual's "shfl.sync".
    clamp = (WARP - segment_width(width)) << 8 | (0 if kind == "up" else WARP - 1)
    operand = operand if kind == "idx" else _lane_offset(operand)
    lanes, source = raw_integer(mask, "the mask", u32), raw_integer(operand, "the lane")
    operands = source, raw_integer(clamp, "the clamp"), nvvm.ShflKind[kind]

    def exchange(word: Any) -> Any:
        return wrap(nvvm.shfl_sync(named_type("i32"), lanes, raw(word), *operands), u32)

    return map_numbers(lambda number: by_words(exchange, number), value)


def shuffle(
    value: Tree | Number, lane: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """Reads a value from any lane of the warp: CUDA's `__shfl_sync()`.

    Args:
        value: What this lane offers: a number of any type, a vector or a tuple of them.
        lane: The lane to read, within this one's group and modulo `width`.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        That lane's `value`.

    Limits:
        Just the lanes in `mask` call it, and `lane` is one of them. The simulator reports anything
        else as `illegal` or as a `deadlock`. A shuffle orders no memory access.
    """
    return _shuffle("idx", value, lane, width, mask)


def shuffle_up(
    value: Tree | Number, delta: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """Reads a value from a lower lane: CUDA's `__shfl_up_sync()`.

    Args:
        value: What this lane offers: a number of any type, a vector or a tuple of them.
        delta: How many lanes below to read; 0 or more.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        That lane's `value`, or this lane's own if its group has no such lane.

    Limits:
        Just the lanes in `mask` call it, and the lane that is read is one of them.
    """
    return _shuffle("up", value, delta, width, mask)


def shuffle_down(
    value: Tree | Number, delta: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """Reads a value from a higher lane: CUDA's `__shfl_down_sync()`.

    Args:
        value: What this lane offers: a number of any type, a vector or a tuple of them.
        delta: How many lanes above to read; 0 or more.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        That lane's `value`, or this lane's own if its group has no such lane.

    Limits:
        Just the lanes in `mask` call it, and the lane that is read is one of them.
    """
    return _shuffle("down", value, delta, width, mask)


def shuffle_xor(
    value: Tree | Number, bits: Integer, *, width: int = WARP, mask: Integer = FULL_MASK
) -> Tree:
    """Exchanges values between lanes in a butterfly: CUDA's `__shfl_xor_sync()`.

    Args:
        value: What this lane offers: a number of any type, a vector or a tuple of them.
        bits: The lane to read is `nv.lane_idx ^ bits`; 0 or more.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        That lane's `value`, or this lane's own if that lane lies past the end of this one's group.

    Limits:
        Just the lanes in `mask` call it, and the lane that is read is one of them.
    """
    return _shuffle("bfly", value, bits, width, mask)


def _vote(kind: str, predicate: Any, mask: Any) -> Any:
    device_target("a vote")
    dtype = u32 if kind == "ballot" else bool_
    operands = raw_integer(mask, "the mask", u32), raw(typed(truth(predicate)))
    result = types.register_type(dtype)
    return wrap(nvvm.vote_sync(result, *operands, nvvm.VoteSyncKind[kind]), dtype)


def ballot(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Collects one bit from each lane of the warp: CUDA's `__ballot_sync()`.

    Args:
        predicate: This lane's scalar, which is true unless it is 0.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        A u32 with a bit set for each of those lanes whose predicate is true.

    Limits:
        Just the lanes in `mask` call it.
    """
    return _vote("ballot", predicate, mask)


def warp_any(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Whether a predicate is true in any lane of the warp: CUDA's `__any_sync()`.

    Args:
        predicate: This lane's scalar, which is true unless it is 0.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Limits:
        Just the lanes in `mask` call it.
    """
    return _vote("any", predicate, mask)


def warp_all(predicate: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Whether a predicate is true in every lane of the warp: CUDA's `__all_sync()`.

    Args:
        predicate: This lane's scalar, which is true unless it is 0.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Limits:
        Just the lanes in `mask` call it.
    """
    return _vote("all", predicate, mask)


def match_any(value: Number, *, mask: Integer = FULL_MASK) -> Scalar:
    """Finds the lanes that hold this lane's value: CUDA's `__match_any_sync()`.

    Args:
        value: A scalar of any type. Bits are compared, so 0.0 and -0.0 differ.
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Returns:
        A u32 with a bit set for each of those lanes that has the same value.

    Limits:
        Just the lanes in `mask` call it.
    """
    device_target("nv.match_any")
    value = typed(value)
    if value._layout:
        raise CompileError(
            f"nv.match_any takes a scalar, and got {values.describe(value)}",
            "Match each element, and combine the masks with &.",
        )
    bits = value if value.dtype is bool_ else bitcast(value, types.UNSIGNED[value.dtype.bits])
    word = raw(convert(bits, types.u64 if value.dtype.bits == 64 else u32))
    kind = nvvm.MatchSyncKind.any
    return wrap(
        nvvm.match_sync(named_type("i32"), raw_integer(mask, "the mask", u32), word, kind), u32
    )


def elect_one() -> Scalar:
    """True in one lane of the warp, and always the same one: PTX's `elect.sync`.

    Each warp elects a lane. For one thread of the block, write
    `nv.warp_idx == 0 and nv.elect_one()`.

    Limits:
        The whole warp calls it.

    GPUs:
        All. Before sm_90 it is `nv.lane_idx == 0`.
    """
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
