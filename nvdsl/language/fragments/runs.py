"""A thread's part of a tile, moved a run of neighbouring elements at a time.

Loads, stores, gathers, atomics and tile copies all go through here. A run that is whole takes one
vector access, and one that is cut by an edge or a mask goes element by element.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, inside, unroll_annotation, vector
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.bounds import at_least
from nvdsl.language.core.conditions import all_of, when
from nvdsl.language.core.conversion import convert, raw_index
from nvdsl.language.core.values import Value, VectorLayout, multiple_of, raw, wrap
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.indexing import Selection
from nvdsl.language.memory.tensors import Tensor
from nvdsl.runtime.spans import VECTOR_BYTES

#: Accesses a row of memory, which starts at the given element of its run. It may return a vector.
Move = Callable[[Tensor, int], Any]


class Run(NamedTuple):
    is_whole: Any
    whole: Callable[[], Tensor]
    #: A run for each element; None where a run is either whole or left out.
    parts: Callable[[], Iterable[Run]] | None = None

    def visit(self, move: Move, fill: Any = None, first: int = 0) -> Any:
        """Returns what `move` does, with the elements of the vector `fill` in the gaps."""

        def one_by_one(parts: Callable[[], Iterable[Run]]) -> Any:
            found = [
                part.visit(move, None if fill is None else fill[i : i + 1], i)
                for i, part in enumerate(parts())
            ]
            if fill is not None:
                return values.from_elements([part[0] for part in found], fill._layout)

        in_part = functools.partial(one_by_one, self.parts) if self.parts else None
        return when(self.is_whole, lambda: move(self.whole(), first), in_part, fill)


def for_each_run(
    length: int, width: int, body: Callable[[Any], Any], fill: Any = None, unroll: bool = True
) -> Any:
    """Calls `body` with each run's first register, and puts what it returns in a copy of `fill`.

    It is one loop in the trace. LLVM unrolls it, which makes each register's number a constant.
    """
    carried = [] if fill is None else [raw(fill)]
    kinds = [mlir.type for mlir in carried]
    setting = unroll_annotation(None if unroll else 4)
    bounds = [raw(values.constant(bound, types.i64)) for bound in (0, length, width)]
    loop = create("scf.for", bounds + carried, kinds, regions=1, loop_annotation=setting)
    block = loop.regions[0].blocks.append(bounds[0].type, *kinds)
    with inside(block):
        counter, *carried = block.arguments
        known = affine.Symbol(multiple_of(width), bounds=(0, length - width))
        first = wrap(counter, types.i64, expr=affine.of(known))
        found = body(first)
        for i, scalar in enumerate(found if carried else ()):
            carried = [vector.insert(raw(scalar), carried[0], [raw_index(first + i)], _dynamic())]
        create("scf.yield", carried)
    return None if fill is None else wrap(loop.results[0], fill.dtype, fill._layout)


def registers(value: Value, first: Any, count: int) -> Any:
    """Some of a thread's registers as a vector, from a run-time number on."""
    mlir = (vector.extract(raw(value), [raw_index(first + i)], _dynamic()) for i in range(count))
    return values.from_elements([wrap(each, value.dtype) for each in mlir], VectorLayout(count))


def _dynamic() -> list[int]:
    return [ir.ShapedType.get_dynamic_size()]


def contiguous_axis(tensor: Tensor, is_certain: bool = False) -> tuple[int, int]:
    """The axis along which elements are neighbours in memory, and how many one access can move.

    Unless it `is_certain`, the count is for a view that no negative index has made.
    """
    for axis in range(tensor.ndim)[::-1]:
        if tensor._is_contiguous(axis) and not is_same(tensor.shape[axis], 1):
            order = sorted(range(tensor.ndim), key=lambda other: other == axis)
            rows = tensor.transpose(order)
            rows = rows if is_certain else rows._as_usually_aligned()
            return axis, min(rows._row_alignment(), VECTOR_BYTES) // tensor.dtype.itemsize
    return tensor.ndim - 1, 1


def row_at(tensor: Tensor, position: Sequence[Any], axis: int, count: int) -> Tensor:
    """`count` elements along an axis. Nothing is counted from the end, clamped or checked."""
    return tensor._view(
        [Selection(p, count if a == axis else None) for a, p in enumerate(position)]
    )


class Window:
    """A tile's place in a tensor, whose edges it may overhang."""

    def __init__(
        self, tensor: Tensor, origin: Sequence[Any], shape: Sequence[int], fits: bool = False
    ) -> None:
        """`fits` promises that it overhangs none."""
        self.tensor, self.origin, self.shape = tensor, origin, shape
        axes = () if fits else zip(origin, shape, tensor.shape, strict=True)
        tests = [all_of(_edge_tests(*axis)) for axis in axes]
        self._ragged = [axis for axis, test in enumerate(tests) if test is not True]
        self.is_inside = all_of(tests)

    def contiguous_axis(self, is_certain: bool = False) -> tuple[int, int]:
        tile = self.tensor._view(list(map(Selection, self.origin, self.shape)))
        return contiguous_axis(tile, is_certain)

    def run(
        self, offset: Sequence[Any], axis: int, width: int, is_inside: bool, mask: Any = None
    ) -> Run:
        """The run at `offset` in the tile. `is_inside` says that the whole tile is."""
        position = [start + at for start, at in zip(self.origin, offset, strict=True)]
        tensor, ragged = self.tensor, [] if is_inside else self._ragged
        start, size = position[axis], tensor.shape[axis]
        is_in_row = all_of(_within(position[a], tensor.shape[a]) for a in ragged if a != axis)
        may_be_cut = axis in ragged and (multiple_of(start) % width or multiple_of(size) % width)
        if may_be_cut:
            fits = (start >= 0) & (start <= size - width)
        else:
            fits = axis not in ragged or _within(start, size)

        def parts() -> Iterator[Run]:
            # A flat address, made ahead of the elements' branches, which would each repeat it.
            row = row_at(tensor, position, axis, width)._with(subview=None)
            for i in range(width):
                wanted = is_in_row, _within(start + i, size) if may_be_cut else fits
                view = functools.partial(row_at, row, [i], 0, 1)
                yield Run(all_of([*wanted, mask is None or mask[i]]), view)

        # At an edge, testing for a whole pair costs more code than its vector access saves.
        is_worth_testing = not may_be_cut or width != 2
        return Run(
            all_of([is_worth_testing, is_in_row, fits, *(() if mask is None else mask)]),
            lambda: row_at(tensor, position, axis, width),
            parts if width > 1 and (may_be_cut or mask is not None) else None,
        )


def _within(position: Any, size: Any) -> Any:
    if isinstance(position, int) and isinstance(size, int):
        return 0 <= position < size
    # As an unsigned number, a negative position is past the end.
    return convert(convert(position, types.i64), types.u64) < convert(size, types.u64)


def _edge_tests(start: Any, extent: int, side: Any) -> Iterator[Any]:
    """Those of the conditions for fitting along an axis that the range analysis cannot show."""
    if not at_least(start, 0):
        yield start >= 0
    if not at_least(side, start, by=extent):
        # The first is the cheaper, but could wrap.
        yield start + extent <= side if at_least(2**62, start) else start <= side - extent
