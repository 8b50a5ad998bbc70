"""Kernels that reduce each row of a matrix and then rewrite it, as softmax and RMS norm do.

An operation is a function of one `Row`. The row is copied to shared memory, so global memory is
read once and written once however often the operation looks at it. Each thread reads back only
the 16-byte pieces that it copied itself, which takes no barrier and few registers, and so an SM
has enough blocks to keep loading while some of them compute.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES, copy, flattened, packed, scratch

_WARP = 32
_STREAMING_THREADS = 256


class Plan(NamedTuple):
    """How threads share rows."""

    #: The threads of a block that share a row: part of a warp, or else the whole block.
    lanes: int
    #: The most pieces of a row that each of them holds.
    depth: int
    #: The blocks of a cluster that share a row.
    blocks: int = 1

    @property
    def threads(self) -> int:
        return max(self.lanes, 128)

    @property
    def rounds(self) -> int:
        """Short rows are taken several in turn, so that each thread has 64 bytes in flight."""
        return max(4 // self.depth, 1)

    @property
    def rows(self) -> int:
        return self.threads // self.lanes * self.rounds

    @property
    def pieces(self) -> int:
        return self.lanes * self.depth * self.blocks


#: By the length of row that they hold. A block takes at most 64 KiB, so that three fit on an SM,
#: until the cluster can grow no more.
PLANS = (
    *(Plan(lanes, 1) for lanes in (1, 2, 4, 8)),
    *(Plan(8, 2), Plan(8, 4), Plan(16, 4), Plan(32, 4), Plan(32, 8)),
    *(Plan(128, 4), Plan(256, 4), Plan(256, 8)),
    *(Plan(256, 16, blocks) for blocks in (1, 2, 4, 8)),
    Plan(1024, 12, 8),
)


class Row:
    """The part of one row that a block holds. Its values come as vectors of `dtype`."""

    def __init__(self, element: nv.DType, width: Any, lanes: int, length: int) -> None:
        self.dtype = nv.f64 if element is nv.f64 else nv.f32
        self.width = width
        self._element, self._lanes, self._length = element, lanes, length

    def max(self) -> Any:
        """The largest element of this block's part."""
        # It is exact in the row's own type, where one instruction takes two 16-bit elements.
        lowest = nv.vector([-math.inf] * self._length, self._element)
        return self._over_lanes(self.dtype(self._fold(nv.maximum, lowest).max()), "max")

    def sum(self, term: Callable[[Any], Any]) -> Any:
        """The sum of `term(x)` over this block's part."""
        own = self._fold(lambda total, x: total + term(self.dtype(x)).sum(), self.dtype(0))
        return self._over_lanes(own, "sum")

    def _over_lanes(self, own: Any, op: str) -> Any:
        if self._lanes <= _WARP:
            return nv.warp_reduce(own, op, width=self._lanes)
        return nv.block_reduce(own, op)

    @nv.func
    def from_all_blocks(self, *numbers: Any) -> list[Any]:
        """For each number, a vector of what every block that shares the row has. Call it once."""
        blocks = nv.cluster_dim.x
        if blocks == 1:
            return [nv.vector([number]) for number in numbers]
        inbox = nv.shared((len(numbers), blocks), self.dtype)
        # The other half of the kernel's first arrival: only a running block can be written to.
        nv.cluster_wait()
        if nv.thread_idx.x < blocks:
            nv.remote(inbox, nv.thread_idx.x)[:, nv.cluster_rank] = numbers
        nv.sync_cluster()
        return [line.load() for line in nv.unroll(inbox)]

    def write(self, result: Callable[..., Any], *beside: nv.Tensor) -> None:
        """Writes `result(x, ...)`, given the elements of `beside` that are in the same columns."""
        raise NotImplementedError

    def _fold(self, combine: Callable[[Any, Any], Any], state: Any) -> Any:
        """Passes each of this thread's pieces through `state = combine(state, piece)`."""
        raise NotImplementedError


class _StagedRow(Row):
    """A row that is cut where memory has its 16-byte boundaries.

    If it is `ragged`, its first and last pieces reach into its neighbours.
    """

    def __init__(self, x: _Matrix, out: _Matrix, row: Any, held: Any, plan: Plan, ragged: bool):
        length = held.shape[-1]
        super().__init__(x.flat.dtype, x.width, plan.lanes, length)
        self._held, self._plan, self._ragged = held, plan, ragged
        shift = nv.i32(row * x.stride % length) if ragged else 0
        self._x, self._out = (
            matrix.flat[nv.assume_multiple(nv.u64(row * matrix.stride - shift), length) :]
            for matrix in (x, out)
        )
        self._shift, self._end = shift, nv.where(row < x.rows, x.width + shift, 0)
        block = nv.cluster_rank if plan.blocks > 1 else 0
        self._first = nv.i32(block * plan.lanes + nv.thread_idx.x % plan.lanes) * length

    @nv.func
    def _for_each_piece(self, action: Callable[[Any, Any, Any], Any], state: Any = None) -> Any:
        plan = self._plan
        # Ragged edges take much code, which is not worth repeating.
        for index in nv.unroll(range(plan.depth), 1 if self._ragged else plan.depth):
            at = self._first + nv.i32(index) * (plan.lanes * plan.blocks * self._length)
            if at < self._end:
                state = action(self._held[index], at, state)
        return state

    def _is_edge(self, at: Any) -> Any:
        return self._ragged and (at < self._shift) | (at + self._length > self._end)

    def start_loading(self) -> None:
        def load(piece: Any, at: Any, _: None) -> None:
            count = self._end - at if self._ragged else None
            nv.copy_async(piece, self._x[at : at + self._length], count=count)

        self._for_each_piece(load)

    @nv.func
    def pad(self, padding: float) -> None:
        """Replaces what the edge pieces hold of other rows."""

        def overwrite(piece: Any, at: Any, _: None) -> None:
            if self._is_edge(at):
                for i in nv.unroll(range(self._length)):
                    if not self._shift <= at + i < self._end:
                        piece[i] = padding

        self._for_each_piece(overwrite)

    def _fold(self, combine: Callable[[Any, Any], Any], state: Any) -> Any:
        return self._for_each_piece(lambda piece, _, before: combine(before, piece.load()), state)

    @nv.func
    def write(self, result: Callable[..., Any], *beside: nv.Tensor) -> None:
        length = self._length

        def store(piece: Any, at: Any, _: None) -> None:
            x, column = self.dtype(piece.load()), at - self._shift
            if self._is_edge(at):
                columns = [min(max(column + i, 0), self.width - 1) for i in range(length)]
                y = result(
                    x, *(nv.vector([line[nv.u32(c)] for c in columns], x.dtype) for line in beside)
                )
                for i in nv.unroll(range(length)):
                    if columns[i] == column + i:
                        self._out[at + i] = y[i]
            else:
                others = (self.dtype(line[column : column + length].load()) for line in beside)
                self._out[at : at + length] = result(x, *others)

        self._for_each_piece(store)


class _Matrix(NamedTuple):
    flat: nv.Tensor
    rows: Any
    width: Any
    stride: Any


def staged_rows(
    x: nv.Tensor,
    out: nv.Tensor,
    rows: int,
    width: nv.i32,
    x_stride: int,
    out_stride: int,
    plan: nv.Const[Plan],
    ragged: nv.Const[bool],
    padding: nv.Const[float],
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    if plan.blocks > 1:
        nv.cluster_arrive(relaxed=True)
    matrices = _Matrix(x, rows, width, x_stride), _Matrix(out, rows, width, out_stride)
    length = VECTOR_BYTES // x.dtype.itemsize
    held = nv.shared((plan.rounds, plan.depth, plan.threads, length), x.dtype)

    def row_of(turn: Any) -> _StagedRow:
        within = (turn * plan.threads + nv.thread_idx.x) // plan.lanes
        row = nv.block_idx.x // plan.blocks * plan.rows + within
        return _StagedRow(*matrices, row, held[turn, :, nv.thread_idx.x], plan, ragged)

    for turn in range(plan.rounds):
        row_of(turn).start_loading()
    nv.commit_copies()
    nv.wait_copies()
    for turn in range(plan.rounds):
        row = row_of(turn)
        if ragged:
            row.pad(padding)
        operation(row, *arguments)


# Left to itself, ptxas would spill to reach 32 registers, and shared memory limits the blocks.
_LEAN, _ROOMY = (nv.kernel(staged_rows, max_registers=most) for most in (48, 64))


class _StreamedRow(Row):
    """A row of any stride and length, which is read again for each pass."""

    def __init__(self, x: nv.Tensor, out: nv.Tensor, row: Any, lanes: int) -> None:
        super().__init__(x.dtype, x.shape[1], lanes, 1)
        last = x.shape[0] - 1
        self._x, self._out = (matrix[nv.u64(nv.minimum(row, last))] for matrix in (x, out))
        self._first, self._end = nv.thread_idx.x % lanes, nv.where(row <= last, self.width, 0)

    @nv.func
    def _fold(self, combine: Callable[[Any, Any], Any], state: Any) -> Any:
        for column in range(self._first, self._end, self._lanes):
            state = combine(state, nv.vector([self._x[column]]))
        return state

    @nv.func
    def write(self, result: Callable[..., Any], *beside: nv.Tensor) -> None:
        for column in range(self._first, self._end, self._lanes):
            self._out[column] = result(*(self.dtype(line[column]) for line in (self._x, *beside)))


@nv.kernel
def streamed_rows(
    x: nv.Tensor,
    out: nv.Tensor,
    lanes: nv.Const[int],
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    row = (nv.block_idx.x * _STREAMING_THREADS + nv.thread_idx.x) // lanes
    operation(_StreamedRow(x, out, row, lanes), *arguments)


@functools.lru_cache(maxsize=1024)
def _staging(
    shape: tuple[int, int], x_strides: tuple[int, int], out_strides: tuple[int, int], length: int
) -> tuple[Plan, bool] | None:
    """The plan and whether rows are ragged; None where pieces of x and out would not line up."""
    (rows, width), (x_stride, x_step), (out_stride, out_step) = shape, x_strides, out_strides
    if width < length or (x_step, out_step) != (1, 1) or min(x_stride, out_stride) < 0:
        return None
    if rows > 1 and (x_stride - out_stride) % length:
        return None
    most_shift = length - math.gcd(x_stride, length) if rows > 1 else 0
    pieces = nv.ceil_div(width + most_shift, length)
    ragged = bool(most_shift or width % length)
    return next(((plan, ragged) for plan in PLANS if pieces <= plan.pieces), None)


def for_each_row(
    like: Any,
    x: nv.ArrayView,
    out: nv.ArrayView,
    padding: float,
    operation: Callable[..., None],
    *arguments: Any,
) -> None:
    """Runs `operation(row, *arguments)` along the last axis. `padding` must not affect it."""
    if 0 in x.shape:
        return
    target = flattened(out, 1)
    if target is None or any(
        isinstance(given, nv.ArrayView) and out.overlaps(given) for given in (x, *arguments)
    ):
        result = scratch(like, out.shape, out.dtype)
        for_each_row(like, x, result, padding, operation, *arguments)
        copy(out, result)
        return
    source = flattened(x, 1)
    if source is None:
        for_each_row(like, packed(like, x), out, padding, operation, *arguments)
        return

    rows, width = source.shape
    staging = _staging(
        source.shape, source.strides, target.strides, VECTOR_BYTES // x.dtype.itemsize
    )
    if staging is None or (source.address | target.address) % VECTOR_BYTES:
        lanes = 1 if width <= 16 else _WARP if width <= 2048 else _STREAMING_THREADS
        grid = nv.ceil_div(rows, _STREAMING_THREADS // lanes)
        streamed_rows[grid, _STREAMING_THREADS](source, target, lanes, operation, *arguments)
        return
    plan, ragged = staging
    strides = source.strides[0], target.strides[0]
    flat = [v.as_strided(((rows - 1) * v.strides[0] + width,), (1,)) for v in (source, target)]
    launch = _launcher(nv.ceil_div(rows, plan.rows), plan, x.dtype.itemsize)
    launch(*flat, rows, width, *strides, plan, ragged, padding, operation, *arguments)


@functools.lru_cache(maxsize=1024)
def _launcher(clusters: int, plan: Plan, itemsize: int) -> Callable[..., None]:
    # f64 needs more registers, and deep plans run out of shared memory first.
    kernel = _ROOMY if itemsize == 8 or plan.depth > 8 else _LEAN
    return kernel.configure(grid=clusters * plan.blocks, block=plan.threads, cluster=plan.blocks)
