"""Reductions and scans over a warp or a block."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm, only_if
from nvdsl.ir.trace import WARP
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import AS_IN_PYTHON, maximum, minimum, where
from nvdsl.language.core.conversion import choice, convert, for_sum, raw_integer, typed
from nvdsl.language.core.indices import FULL_MASK, lane_idx, thread_rank
from nvdsl.language.core.pytrees import sketch
from nvdsl.language.core.signatures import Number, Tree
from nvdsl.language.core.trap_marks import as_one_operation
from nvdsl.language.core.values import Scalar, VectorLayout, raw, wrap
from nvdsl.language.memory.shared_plan import reserve_shared
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.synchronization import sync_threads
from nvdsl.language.threads.warps import (
    map_numbers,
    segment_width,
    shuffle,
    shuffle_up,
    shuffle_xor,
)
from nvdsl.runtime.spans import VECTOR_BYTES

Combine = Callable[[Any, Any], Any]

OPERATORS: dict[str, Combine] = {
    "sum": operator.add,
    "product": operator.mul,
    "min": minimum,
    "max": maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def combiner(op: str | Combine) -> Combine:
    if op is min or op is max:
        return functools.partial(_lexicographic, op)
    if callable(op):
        return op
    combine = choice(op, "op", OPERATORS)
    return lambda left, right: map_numbers(combine, left, right)


def _lexicographic(function: Any, old: Any, new: Any) -> Any:
    """Python's `min` or `max`, which compare tuples by the first members that differ."""
    if not isinstance(old, tuple):
        return AS_IN_PYTHON[function](old, new)
    pairs: list[tuple[Any, Any]] = []
    map_numbers(lambda a, b: pairs.append((a, b)), old, new)
    is_better: Any = False
    for a, b in reversed(pairs):
        is_better = where(a == b, is_better, b > a if function is max else b < a)
    return _select(is_better, new, old)


def promoted(value: Any, op: str | Combine) -> Any:
    """Gives literals a type, and widens what is summed or multiplied."""

    def prepare(number: Any) -> Any:
        return for_sum(typed(number)) if op in ("sum", "product") else typed(number)

    return map_numbers(prepare, value)


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return map_numbers(lambda a, b: where(condition, a, b), if_true, if_false)


def _combined(op: str | Combine, left: Any, right: Any, is_used: Any) -> Any:
    """Every thread computes it, but NVDSL_SIM_TRAP counts an overflow only where it is used."""
    if op not in ("sum", "product"):
        return combiner(op)(left, right)
    combine = OPERATORS[op]

    def each(a: Any, b: Any) -> Any:
        if not a.dtype.is_float:
            return combine(a, b)
        return as_one_operation(
            combine.__name__, combine, a, b, counted=lambda v: where(is_used, v, 0)
        )

    return map_numbers(each, left, right)


def _inclusive_scan(value: Any, op: str | Combine, width: int, is_used: Any = True) -> Any:
    position = lane_idx % segment_width(width)
    for step in range(width.bit_length() - 1):
        below, has_below = shuffle_up(value, 1 << step, width=width), position >= 1 << step
        value = _select(has_below, _combined(op, below, value, has_below & is_used), value)
    return value


def _require_alike(initial: Any, value: Any) -> None:
    if map_numbers(lambda _: 0, initial) != map_numbers(lambda _: 0, value):
        raise CompileError(
            f"the scan starts from {sketch(initial)}, and its values are {sketch(value)}",
            "Give `initial` a number for each of the value's.",
        )


def _live_lanes() -> Any:
    """How many lanes this warp has: under 32 only in a block's last, partial warp."""
    threads = device_target("a reduction or scan").threads
    return WARP if threads % WARP == 0 else minimum(threads - (thread_rank - lane_idx), WARP)


def _try_redux(value: Any, op: Any) -> Any:
    """`redux.sync`, which does 32-bit integers in one instruction; None where it cannot."""
    fits = isinstance(value, Scalar) and not value.dtype.is_float and value.dtype.bits <= 32
    if (
        not fits
        or callable(op)
        or op == "product"
        or not device_target("a reduction").arch.has("redux")
    ):
        return None
    if op == "sum" and value.dtype.bits == 32:
        # The result has 64 bits and `redux.sync` wraps at 32, so sum each 16-bit half alone.
        return (for_sum(_redux(value >> 16, op)) << 16) + for_sum(_redux(value & 0xFFFF, op))
    if op == "sum":
        return for_sum(_redux(convert(value, types.i32), op))
    return _redux(value, op) if value.dtype.bits == 32 else None


def _redux(value: Any, op: str) -> Any:
    unsigned = op in ("min", "max") and not value.dtype.is_signed
    kind = nvvm.ReduxKind["U" * unsigned + ("ADD" if op == "sum" else op.upper())]
    mask = raw_integer(FULL_MASK, "the mask", types.u32)
    return wrap(nvvm.redux_sync(raw(value).type, raw(value), kind, mask), value.dtype)


def warp_reduce(value: Tree | Number, op: str | Combine = "sum", *, width: int = WARP) -> Tree:
    """Combines one value from each lane of the warp: CUB's `WarpReduce`.

    Args:
        value: This lane's number, vector or tuple of them.
        op: `"sum"`, `"product"`, `"min"`, `"max"`, `"and"`, `"or"`, `"xor"`, or an associative
            function of two values. It need not commute: lower lanes are on its left.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.

    Returns:
        The group's result, in every lane. A `"sum"` or a `"product"` has 64 bits for integers, and
        at least 32 for floats.

    Limits:
        The whole warp calls it, which may be a block's last, partial one. A function that branches
        needs `@nv.func`.

    GPUs:
        All. From sm_80 on, a whole warp's small integers use `redux.sync`.
    """
    combine, live = combiner(op), _live_lanes()
    if not isinstance(live, int):
        # A butterfly would read lanes that a partial warp lacks, and a scan does not.
        last = minimum(lane_idx | segment_width(width) - 1, live - 1)
        return shuffle(warp_scan(value, op, width=width), last)
    if width == WARP and (result := _try_redux(value, op)) is not None:
        return result
    value = promoted(value, op)
    for step in range(segment_width(width).bit_length() - 1):
        other = shuffle_xor(value, 1 << step)
        if callable(op):
            # It may not commute, so the lower lane's value goes on the left in both lanes.
            upper = lane_idx & 1 << step != 0
            value, other = _select(upper, other, value), _select(upper, value, other)
        value = combine(value, other)
    return value


def warp_scan(
    value: Tree | Number,
    op: str | Combine = "sum",
    *,
    initial: Tree | Number | None = None,
    width: int = WARP,
) -> Tree:
    """A prefix sum, or another scan, over the lanes of the warp: CUB's `WarpScan`.

    Args:
        value: This lane's number, vector or tuple of them.
        op: As in `nv.warp_reduce`.
        initial: Makes the scan exclusive: it starts from this, and leaves out the lane's own value.
            It is a tuple if `value` is.
        width: The size of each group of lanes: a power of two up to 32, known at compile time.

    Returns:
        The combination of the group's values up to this lane, with `nv.warp_reduce`'s types.

    Limits:
        The whole warp calls it.
    """
    combine, value = combiner(op), _inclusive_scan(promoted(value, op), op, width)
    if initial is None:
        return value
    _require_alike(initial, value)
    is_first = lane_idx % segment_width(width) == 0
    return _select(is_first, initial, combine(initial, shuffle_up(value, 1, width=width)))


def _share_warp_totals(total: Any, is_leader: Any, warps: int) -> Callable[[Any], Any]:
    """Each warp's leader stores its total in shared memory. Gives a reader of them by warp."""

    def publish(number: Any) -> Tensor:
        if number._layout and not isinstance(number._layout, VectorLayout):
            raise CompileError("a fragment cannot be reduced over a block", "Use its own methods.")
        shape = (warps, number._layout.length) if number._layout else (warps,)
        memory = reserve_shared("warp_totals", shape, number.dtype, VECTOR_BYTES)
        totals = Tensor(memory, number.dtype, shape, (*shape[1:], 1), whole=True)
        with only_if(raw(is_leader)):
            totals.at(thread_rank // WARP).store(number)
        return totals

    tables = map_numbers(publish, total)
    sync_threads()
    return lambda warp: map_numbers(lambda table: table.at(warp).load(), tables)


def _scan_of_warp_totals(total: Any, op: str | Combine, is_leader: Any, warps: int) -> Any:
    """In lane `w` of every whole warp, the combination of the totals of warps 0 to `w`."""
    read = _share_warp_totals(total, is_leader, warps)
    own = read(minimum(lane_idx, warps - 1))
    # The next round of a loop must not overwrite the totals before every warp has read them.
    sync_threads()
    return _inclusive_scan(own, op, 1 << (warps - 1).bit_length(), is_used=lane_idx < warps)


def _warp_prefixes(total: Any, op: str | Combine, is_leader: Any, warp: Any) -> Any:
    """The combination of the totals of warps 0 to `warp`."""
    threads = device_target("a reduction or scan").threads
    warps = -(-threads // WARP)
    if threads % WARP == 0:
        return shuffle(_scan_of_warp_totals(total, op, is_leader, warps), warp)
    # The last warp may have fewer lanes than the block has warps, so each thread works alone.
    read = _share_warp_totals(total, is_leader, warps)
    prefix = read(0)
    for other in range(1, warps):
        prefix = _select(other <= warp, _combined(op, prefix, read(other), other <= warp), prefix)
    sync_threads()
    return prefix


def block_reduce(value: Tree | Number, op: str | Combine = "sum") -> Tree:
    """Combines one value from each thread of the block: CUB's `BlockReduce`.

    Args:
        value: This thread's number, vector or tuple of them. A fragment has its own
            `Fragment.reduce`.
        op: As in `nv.warp_reduce`. Threads are in the order of `nv.thread_rank`.

    Returns:
        The result, in every thread, with `nv.warp_reduce`'s types.

    Limits:
        Every thread of the block calls it. With several warps it has two barriers, and each call in
        the source takes shared memory for one value a warp.
    """
    total, threads = warp_reduce(value, op), device_target("nv.block_reduce").threads
    if threads <= WARP:
        return total
    return _warp_prefixes(total, op, lane_idx == 0, (threads - 1) // WARP)


def block_scan(
    value: Tree | Number, op: str | Combine = "sum", *, initial: Tree | Number | None = None
) -> Tree:
    """A prefix sum, or another scan, over the threads of the block: CUB's `BlockScan`.

    Args:
        value: This thread's number, vector or tuple of them.
        op: As in `nv.warp_reduce`. Threads are in the order of `nv.thread_rank`.
        initial: Makes the scan exclusive: it starts from this, and leaves out the thread's own
            value. It is a tuple if `value` is.

    Returns:
        The combination of the values up to this thread, with `nv.warp_reduce`'s types.

    Limits:
        Every thread of the block calls it. It has the barriers and the shared memory of
        `nv.block_reduce`.
    """
    if device_target("nv.block_scan").threads <= WARP:
        return warp_scan(value, op, initial=initial)
    combine, within, warp = combiner(op), warp_scan(value, op), thread_rank // WARP
    before = _warp_prefixes(within, op, lane_idx == _live_lanes() - 1, maximum(warp - 1, 0))
    inclusive = _select(warp == 0, within, _combined(op, before, within, warp != 0))
    if initial is None:
        return inclusive
    _require_alike(initial, inclusive)
    previous = _select(lane_idx == 0, before, shuffle_up(inclusive, 1))
    return _select(thread_rank == 0, initial, combine(initial, previous))
