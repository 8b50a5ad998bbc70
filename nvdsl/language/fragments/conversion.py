"""Moving elements between layouts: in registers, else by shuffles, else through shared memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly
from nvdsl.ir.trace import WARP, Scope, current
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.conversion import bitcast, convert, python_float
from nvdsl.language.core.indices import lane_idx, thread_rank
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, VectorLayout, raw
from nvdsl.language.fragments import access
from nvdsl.language.fragments.barriers import fenced, require_all
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.runs import Window, for_each_run, registers
from nvdsl.language.fragments.state import fragment_state
from nvdsl.language.memory.shared_plan import reserve_shared
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.warps import shuffle
from nvdsl.layout.banks import padded_strides
from nvdsl.layout.conversion import ByThread, Move, look_up, plan_moves, plan_permutation
from nvdsl.runtime.spans import VECTOR_BYTES

#: Starts the comment that marks a conversion in the PTX, for its readers and for the profile.
CONVERSION_MARK = "layout conversion through shared memory"
#: A larger fragment passes in rounds, so as to leave shared memory to the kernel's own tiles.
_MOST_SCRATCH_BYTES = 18 * 1024

#: From the coordinates in a result to those in its source, for NumPy arrays and run-time integers.
SourceOf = Callable[[Sequence[Any]], Sequence[Any]]


def convert_layout(value: Value, layout: FragmentLayout, is_inherent: bool = False) -> Any:
    """The fragment in another layout, of its own shape or of one that it broadcasts to.

    A conversion that `is_inherent` in an operation is not marked, since no layout would avoid it.
    """
    source: FragmentLayout = value._layout
    if source == layout:
        return value
    if (remake := getattr(value, "_remake", None)) is not None:
        raw(value)  # It counts as used.
        return remake(layout)
    if source.shape == layout.shape:
        return rearrange(value, layout, None, is_inherent)
    narrow = convert_layout(value, layout.reduced_to(source.shape))
    extra = layout.rank - source.rank
    return rearrange(
        narrow, layout, lambda at: [c % n for c, n in zip(at[extra:], source.shape, strict=True)]
    )


def rearrange(
    value: Value, layout: FragmentLayout, source_of: SourceOf | None, is_inherent: bool = False
) -> Any:
    """A fragment of `layout` whose elements come from `value`, where `source_of` says."""
    wanted = layout.coordinates
    if source_of is not None:
        found = source_of(list(np.moveaxis(wanted, -1, 0)))
        wanted = np.stack([np.broadcast_to(c, wanted.shape[:2]) for c in found], -1)
    source: FragmentLayout = value._layout
    if (order := plan_permutation(source, wanted)) is not None:
        return values.permute(value, order, layout)
    if value._weak:
        return python_float(rearrange(convert(value, value.dtype), layout, source_of))
    if value.dtype is types.bool_:
        return rearrange(convert(value, types.u8), layout, source_of, is_inherent) != 0
    if (moves := plan_moves(source, wanted)) is not None:
        return _within_warps(value, layout, moves)
    return through_shared(value, layout, source_of, is_inherent)


def _within_warps(value: Value, layout: FragmentLayout, moves: list[Move]) -> Any:
    if any(move.lane for move in moves):
        require_all(WARP, f"a change of layout of {value._layout}")
    scalars = values.elements(value)
    each = math.gcd(len(scalars), max(4 // value.dtype.itemsize, 1))
    by_thread = functools.cache(lambda table: look_up(table, thread_rank))

    @functools.cache
    def word_from(lanes: ByThread, word: int) -> list[Any]:
        """Narrow elements travel together."""
        if each == 1:
            return [shuffle(scalars[word], by_thread(lanes))]
        held = values.from_elements(scalars[word * each : (word + 1) * each], VectorLayout(each))
        packed = bitcast(held, types.UNSIGNED[each * value.dtype.bits])
        return values.elements(bitcast(shuffle(packed, by_thread(lanes)), value.dtype))

    def fetch(move: Move) -> Any:
        result = None
        for r in sorted(set(move.register)):
            found = word_from(move.lane, r // each)[r % each] if move.lane else scalars[r]
            result = (
                found if result is None else where(by_thread(move.register) == r, found, result)
            )
        return result

    return values.from_elements(list(map(fetch, moves)), layout)


def through_shared(
    value: Value, layout: FragmentLayout, source_of: SourceOf | None, is_inherent: bool
) -> Any:
    """The owners write their elements to a tile, from which each thread reads what it needs."""
    source: FragmentLayout = value._layout
    require_all(source.threads, f"a change of layout of {source}")
    shape, size = list(source.shape), value.dtype.itemsize
    longest = shape.index(max(shape))
    rounds = -(-math.prod(shape) * size // _MOST_SCRATCH_BYTES)
    shape[longest] = -(-shape[longest] // rounds)
    if rounds > 1:
        shape[longest] += -shape[longest] % VECTOR_BYTES
    tile = _scratch(shape, value.dtype, [source, layout] if source_of is None else [source])
    if not is_inherent:
        _mark(value)
    result = values.broadcast(values.constant(0, value.dtype), layout)
    for start in range(0, source.shape[longest], shape[longest]):
        origin = [-start * (axis == longest) for axis in range(source.rank)]
        window = Window(tile, origin, source.shape)
        access.write(window, value)
        with fenced(source.threads):
            result = (
                access.read(window, result)
                if source_of is None
                else _pick(window, result, source_of)
            )
    return result


@contextlib.contextmanager
def in_shared(value: Value) -> Iterator[Tensor]:
    """The whole fragment as a tile, which its threads may read."""
    layout: FragmentLayout = value._layout
    require_all(layout.threads, f"a run-time subscript of {layout}")
    tile = _scratch(layout.shape, value.dtype, [layout])
    _mark(value)
    access.write(Window(tile, [0] * layout.rank, layout.shape), value)
    with fenced(layout.threads):
        yield tile


def _mark(value: Value) -> None:
    """Only inline PTX can put a comment there."""
    nbytes = math.prod(value._layout.shape) * value.dtype.itemsize
    assembly(f"// {CONVERSION_MARK}: {nbytes} bytes", "", [], [])


def _pick(window: Window, fill: Value, source_of: SourceOf) -> Any:
    layout: FragmentLayout = fill._layout

    def load(register: Any) -> Any:
        run = window.run(source_of(layout.position(register)), 0, 1, is_inside=False)
        return run.visit(lambda row, _: row.load(), registers(fill, register, 1))

    return for_each_run(layout.length, 1, load, fill)


def _scratch(shape: Sequence[int], dtype: DType, layouts: Sequence[FragmentLayout]) -> Tensor:
    """A tile for each group of threads. Every use ends in a barrier, so the next may reuse it."""
    threads, strides = layouts[0].threads, padded_strides(shape, dtype.itemsize, layouts)
    needed = (
        max(side * stride for side, stride in zip(shape, strides, strict=True)) * dtype.itemsize
    )
    needed += -needed % VECTOR_BYTES
    buffers = fragment_state().scratch
    if not any(group == threads and size >= needed for group, size in buffers):
        groups = -(-device_target("a fragment").threads // threads)
        with current().prologue():
            memory = reserve_shared("fragment", (groups * needed,), types.u8, VECTOR_BYTES)
        buffers[threads, needed] = memory
    size = min(size for group, size in buffers if group == threads and size >= needed)
    start = thread_rank // threads * (size // dtype.itemsize)
    return Tensor(buffers[threads, size], dtype, shape, strides, start=start)


def from_owners(owned: Value) -> Any:
    """What only a fragment's owners have computed, in all its threads, if something uses it."""
    layout, trace = owned._layout, current()
    if not layout.is_replicated:
        return owned

    def pass_on() -> Any:
        # Straight after the owners' work, where all the threads are.
        after = ir.InsertionPoint.after(raw(owned).owner)
        with trace.inside(Scope(trace, owned._scope, after)):
            stored = convert(owned, types.storage_dtype(owned.dtype))
            if layout.is_replicated_across_warps:
                stored = through_shared(stored, layout, None, is_inherent=True)
            else:
                stored = shuffle(stored, lane_idx & sum(layout.lane_bits()))
            return raw(convert(stored, owned.dtype))

    result = values.wrap(None, owned.dtype, layout, weak=owned._weak)
    result._deferred, result._in_owners = pass_on, owned
    del result._mlir
    return result
