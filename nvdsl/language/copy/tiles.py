"""`nv.copy` and `nv.fill`: the threads of a scope move a tile together."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.language.copy.cp_async import commit_copies, start_copy, wait_copies
from nvdsl.language.copy.instructions import candidates
from nvdsl.language.copy.tma import fence_async_proxy
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import maximum, minimum, where
from nvdsl.language.core.bounds import at_least
from nvdsl.language.core.conditions import all_of, when
from nvdsl.language.core.conversion import convert, for_fill, for_store, unhoisted
from nvdsl.language.core.indices import thread_rank
from nvdsl.language.core.values import Value, VectorLayout, multiple_of
from nvdsl.language.fragments import access, tiles
from nvdsl.language.fragments.barriers import fenced, require_all
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import ThreadScope, checked, coalesced_layout, scope_threads
from nvdsl.language.fragments.runs import Window, contiguous_axis, for_each_run
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import target
from nvdsl.layout.digits import along, apply, size_of, split
from nvdsl.runtime.spans import VECTOR_BYTES

#: With more runs than this, a thread keeps its loop, or else their addresses would spill.
_MOST_UNROLLED = 16
_RUNS_A_LINE = 128 // VECTOR_BYTES


def copy(
    destination: Tensor,
    source: Tensor | Fragment,
    *,
    scope: ThreadScope = "block",
    fill: Any = 0,
    wait: bool = True,
) -> None:
    """Copies a tile with all the threads of a scope, as `cooperative_groups::memcpy_async` does.

    Accesses are coalesced, and as wide as is aligned. The type is converted as for a store, and the
    two sides may overlap. A slice may run past its array's edge, where the source gives `fill` and
    the destination takes nothing.

    Args:
        destination: A view of global or shared memory.
        source: Another with the same shape, or a fragment, which is copied in its own scope.
        scope: The threads that share the work: `"block"`, `"warpgroup"` or `"warp"`.
        fill: One number.
        wait: If true, there is a barrier before and after, and then wgmma and TMA may read the
            tile. If false there is neither, unless the sides may overlap or global memory is
            transposed, and copies may be in flight as after `nv.copy_async`. Known at compile time.

    Limits:
        All the scope's threads call it, and they are whole warps. On one side at least, each length
        is known at compile time, as in `x[m : m + 64, k : k + 32]`.

    GPUs:
        All. From sm_80 on, global to shared is `cp.async` if the type stays, the fill is 0 and rows
        start on 4 bytes. A warpgroup's barriers in a larger block need sm_80 or later.
    """
    if values.is_fragment(destination):
        raise CompileError("the destination is a fragment", "Write f = nv.load_fragment(source).")
    destination = require_tensor(destination, "the destination")
    if isinstance(source, Fragment):
        with _waiting(source._layout.threads, destination, wait):
            tiles.assign(source, destination)
        return
    source = require_tensor(source, "the source")
    threads, shape = scope_threads(scope, "nv.copy"), _tile_shape(destination, source)
    reads, writes = (Window(t, (0,) * len(shape), shape) for t in (source, destination))
    gap = _number(fill, source)
    # Global memory needs coalesced accesses more than shared memory does.
    axis, vector = contiguous_axis(source if source._memory.space == "global" else destination)
    with _waiting(threads, destination, wait):
        if _is_zero(fill) and (width := _async_width(source, writes, shape)):
            runs = _Runs(shape, threads, width, axis, source.dtype.itemsize)
            _copy_async(source, destination, shape, runs)
            if wait:
                commit_copies()
                wait_copies()
            return
        if _needs_fragment(source, destination):
            layout = checked(coalesced_layout(shape, threads, vector, axis))
            tile = access.read(reads, values.broadcast(gap, layout))
            with fenced(threads):
                tiles.write(writes, for_store(tile, destination.dtype))
            return
        runs = _Runs(shape, threads, vector, axis)

        def read(offset: Sequence[Any], is_inside: bool) -> Any:
            gaps = values.broadcast(gap, VectorLayout(runs.width))
            run = reads.run(offset, axis, runs.width, is_inside)
            return run.visit(lambda row, _: row.load(), gaps)

        _write_all(writes, runs, read, all_of([reads.is_inside, writes.is_inside]))


def fill(
    destination: Tensor, value: Any, *, scope: ThreadScope = "block", wait: bool = True
) -> None:
    """Writes one number all over a tile, with all the threads of a scope.

    Args:
        destination: A view of global or shared memory, whose lengths are known at compile time.
            What lies past the array's edge is left out.
        value: One number. It is not a float if the tensor holds integers.
        scope: The threads that share the work: `"block"`, `"warpgroup"` or `"warp"`.
        wait: Whether there is a barrier before and after. Known at compile time.

    Limits:
        All the scope's threads call it, and they are whole warps.

    GPUs:
        All. A warpgroup's barriers in a larger block need sm_80 or later.
    """
    destination = require_tensor(destination, "the destination")
    threads, shape = scope_threads(scope, "nv.fill"), _tile_shape(destination, destination)
    writes, number = Window(destination, (0,) * len(shape), shape), _number(value, destination)
    axis, vector = contiguous_axis(destination)
    runs = _Runs(shape, threads, vector, axis)
    with _waiting(threads, destination, wait):
        numbers = values.broadcast(number, VectorLayout(runs.width))
        _write_all(writes, runs, lambda *_: numbers, writes.is_inside)


@contextlib.contextmanager
def _waiting(threads: int, destination: Tensor, wait: bool) -> Iterator[None]:
    if isinstance(wait, Value):
        raise CompileError("wait must be known at compile time", "Pass True or False.")
    require_all(threads, "a copy or a fill")
    with fenced(threads) if wait else contextlib.nullcontext():
        yield
        # So that wgmma and TMA may read the tile too.
        if wait and destination._memory.space == "shared" and target().has("tma"):
            fence_async_proxy()


def _needs_fragment(source: Tensor, destination: Tensor) -> bool:
    """Views of one buffer may overlap, so all is read first. A transpose is coalesced by a
    change of layout.
    """
    storages = source._memory.storage, destination._memory.storage
    spaces = {source._memory.space, destination._memory.space}
    is_transposed = contiguous_axis(source)[0] != contiguous_axis(destination)[0]
    may_overlap = storages[0] is storages[1] or all(s.is_marked("overlapping") for s in storages)
    return may_overlap or (is_transposed and spaces == {"global"})


def _number(value: Any, tensor: Tensor) -> Value:
    number: Value = for_fill(value, tensor.dtype)
    if number._layout is not None:
        raise CompileError(f"the fill is {values.describe(value)}", "Give one number.")
    return number


def _is_zero(fill: Any) -> bool:
    """-0.0 has other bits than those that cp.async fills in."""
    return values.is_literal(fill) and repr(fill) in ("0", "0.0", "False")


def _tile_shape(destination: Tensor, source: Tensor) -> list[int]:
    views = destination, source
    sides = [
        max(a or 0, b or 0) for a, b in zip(destination._extents, source._extents, strict=False)
    ]
    if destination.ndim != source.ndim or not sides or 0 in sides:
        raise CompileError(
            f"this moves {source!r}" + f" to {destination!r}" * (source is not destination),
            "A tile needs lengths that are known at compile time, as in x[m : m + 64, n : n + 32], "
            "and both sides need the same number of axes.",
        )
    if any(view._memory.space == "local" for view in views):
        raise CompileError(
            "the threads share a copy out, and each has an nv.local array of its own",
            "Assign a row at a time, or use a fragment.",
        )
    for view in views:
        for axis, side in enumerate(sides):
            tiles.require_room(view, axis, side)
    return sides


class _Runs:
    """A tile, cut into runs along an axis and dealt out to the threads in turn."""

    def __init__(
        self, shape: Sequence[int], threads: int, vector: int, axis: int, itemsize: int = 0
    ) -> None:
        self.axis, self.width, self._threads = axis, math.gcd(vector, shape[axis]), threads
        others = [each for each in range(len(shape))[::-1] if each != axis]
        # With a line to every eight threads, a thread has fewer rows, each of which is an address.
        runs = shape[axis] // self.width
        is_in_lines = runs % _RUNS_A_LINE == 0 and self.width * itemsize == VECTOR_BYTES
        first = _RUNS_A_LINE if is_in_lines else runs
        self._digits = (
            along(axis, len(shape), first, self.width),
            *(along(each, len(shape), shape[each]) for each in others),
            along(axis, len(shape), runs // first, first * self.width),
        )

    def for_each(self, body: Callable[[Sequence[Any], Sequence[Any]], Any]) -> None:
        """Calls `body` for each of this thread's runs, with the two parts of its offset.

        The first is the thread's, and the second the turn's, which unrolling makes a constant.
        """
        count, threads, rank = size_of(self._digits), self._threads, len(self._digits) - 1

        def turn(first: Any) -> None:
            own = thread_rank % threads
            if parts := split(self._digits, threads):
                body(apply(parts[0], own, rank), apply(parts[1], first // threads, rank))
            else:
                index = first + own
                when(index < count, lambda: body(apply(self._digits, index, rank), [0] * rank))

        turns = -(-count // threads)
        for_each_run(turns * threads, threads, turn, unroll=turns <= _MOST_UNROLLED)


def _write_all(
    writes: Window, runs: _Runs, read: Callable[[Sequence[Any], bool], Any], is_inside: Any
) -> None:
    def write(is_inside: bool, own: Sequence[Any], step: Sequence[Any]) -> None:
        offset = [a + b for a, b in zip(own, step, strict=True)]
        vector = read(offset, is_inside)
        run = writes.run(offset, runs.axis, runs.width, is_inside)
        run.visit(lambda row, i: row.store(vector[i : i + len(row)]))

    whole, ragged = (functools.partial(write, case) for case in (True, False))
    when(is_inside, lambda: runs.for_each(whole), lambda: runs.for_each(ragged))


def _async_width(source: Tensor, writes: Window, shape: Sequence[int]) -> int:
    """How many elements one cp.async can move; 0 if it cannot serve."""
    destination, size = writes.tensor, source.dtype.itemsize
    (axis, read), (other, written) = (contiguous_axis(t, True) for t in (source, destination))
    if source.dtype is not destination.dtype or writes.is_inside is not True:
        return 0
    rows = candidates(source._memory.space, destination._memory.space, source.dtype)
    width = math.gcd(read, written, shape[axis]) if axis == other else 1
    return width if any(width * size in row.widths for row in rows) else 0


def _copy_async(source: Tensor, destination: Tensor, shape: Sequence[int], runs: _Runs) -> None:
    """The instruction itself fills in zeros for what it is told not to read."""
    axis, width = runs.axis, runs.width
    ragged = [a for a, side in enumerate(shape) if not at_least(source.shape[a], side)]
    # Reading all of a run or none costs a predicate, and a count costs several instructions.
    may_be_cut = axis in ragged and multiple_of(source.shape[axis]) % width

    def count(own: Sequence[Any], step: Sequence[Any]) -> Any:
        """Each axis's test goes into the next one's room, so that a run needs one comparison."""
        read, is_inside = convert(width, types.i32), True
        for each in sorted(ragged, key=lambda each: each != axis):
            room = convert(source.shape[each] - own[each], types.i32)
            room = room if is_inside is True else where(is_inside, room, 0)
            # LLVM would widen the comparison to 64 bits again, and take the tests apart.
            room, first = unhoisted(room), convert(step[each], types.i32)
            if each == axis and may_be_cut:
                read = maximum(minimum(room - first, width), 0)
            else:
                is_inside = first < room
        return read if is_inside is True else where(is_inside, read, 0)

    def start(own: Sequence[Any], step: Sequence[Any]) -> None:
        to, origin = (tensor._memref_past(own, step, width) for tensor in (destination, source))
        start_copy(to, origin, width, source.dtype.itemsize, count(own, step) if ragged else None)

    runs.for_each(start)
