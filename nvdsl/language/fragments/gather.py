"""Accesses at the positions that index fragments give: gathers, scatters and atomics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.conversion import convert, integer, typed
from nvdsl.language.core.values import Value, is_fragment, raw, wrap
from nvdsl.language.fragments.access import reordered
from nvdsl.language.fragments.barriers import ordered
from nvdsl.language.fragments.layouts import FragmentLayout, checked, coalesced_layout
from nvdsl.language.fragments.runs import (
    Run,
    all_of,
    contiguous_axis,
    for_each_run,
    registers,
    when,
)
from nvdsl.language.fragments.slicing import indices, relabelled
from nvdsl.language.fragments.tiles import as_mask, fitted
from nvdsl.language.memory import indexing
from nvdsl.language.memory.indexing import Selection
from nvdsl.language.memory.tensors import Tensor, require_tensor

if TYPE_CHECKING:
    from nvdsl.language.fragments.fragment import Fragment


class Elements:
    """The elements of a tensor that a subscript picks, as NumPy's advanced indexing does."""

    def __init__(self, tensor: Any, subscript: Any, mask: Any, operands: Sequence[Any]) -> None:
        tensor = require_tensor(tensor, "what is indexed")
        parts = indexing.expand(subscript, tensor.ndim)
        picked = [axis for axis, part in enumerate(parts) if not isinstance(part, slice)]
        if picked and (picked[-1] - picked[0] >= len(picked) or any(p is None for p in parts)):
            raise CompileError(
                "this subscript has a slice between its indices, or a None beside a fragment",
                "Give every axis an index fragment, such as f.row_indices.",
            )
        for axis in picked:
            is_integers = is_fragment(parts[axis]) and parts[axis].dtype.is_integer
            if is_fragment(parts[axis]) and not is_integers:
                raise CompileError(
                    f"an index is {values.describe(parts[axis])}",
                    "Give integers. To leave elements out, pass mask= to nv.gather or nv.scatter.",
                )
            parts[axis] = parts[axis] if is_integers else _scalar_index(parts[axis])
        self.tensor = tensor.at(*(p if isinstance(p, slice) else slice(None) for p in parts))
        if len(picked) < len(parts):
            self.layout = self._with_slices(parts, picked, operands)
        else:
            self.layout = values.common_layout([*filter(is_fragment, (*operands, *parts, mask))])
        self._indices = parts
        # A slice that its axis has clamped is ragged, as a tile is.
        clamped = [
            parts[a] < self.tensor.shape[a]
            for a in range(len(parts))
            if a not in picked and not isinstance(self.tensor.shape[a], int)
        ]
        mask = all_of([as_mask(mask, self.layout) if mask is not None else True, *clamped])
        self._mask = None if mask is True else values.broadcast(typed(mask), self.layout)

    def _with_slices(self, parts: list[Any], picked: list[int], operands: Sequence[Any]) -> Any:
        """Turns each slice into an index fragment along an axis of its own."""
        block = values.common_layout([parts[axis] for axis in picked])
        extents = self.tensor._extents
        before, after = (extents[: picked[0]], extents[picked[-1] + 1 :]) if picked else ((), ())
        if block is None or None in (*before, *after):
            raise CompileError(
                f"this takes whole rows of {self.tensor!r}, by index fragments or with a fragment",
                "Give each slice a length that is known at compile time, as in x[ids, c : c + 64].",
            )
        shape = (*before, *block.shape, *after)
        given = [x._layout for x in operands if is_fragment(x) and x._layout.shape == shape]
        vector = contiguous_axis(self.tensor)[1]
        layout = given[0] if given else checked(coalesced_layout(shape, block.threads, vector, -1))
        for axis, part in enumerate(parts):
            if isinstance(part, slice):
                parts[axis] = indices(
                    layout, axis if axis < picked[0] else axis - len(parts) + len(shape)
                )
            elif is_fragment(part):
                axes = [*range(part._layout.rank), *[None] * len(after)]
                parts[axis] = relabelled(part, part._layout.transposed(axes))
        return layout

    def visit(
        self,
        move: Callable[..., Any],
        operands: Sequence[Value],
        fill: Value | None,
        widest: int = 16,
        in_owners: bool = True,
    ) -> Any:
        """Calls `move` with each row of memory and the operands' vectors for it."""
        axis, most = contiguous_axis(self.tensor)
        width, runs = self._vectorized(axis, min(most, widest))

        def spread(value: Any) -> Any:
            return (
                reordered(values.broadcast(value, self.layout), runs)
                if is_fragment(value)
                else value
            )

        positions, mask = list(map(spread, self._indices)), spread(self._mask)
        operands, fill = list(map(spread, operands)), spread(fill)

        def body(first: Any) -> Any:
            at = [registers(p, first, width) if is_fragment(p) else [p] * width for p in positions]
            wanted = [True] * width if mask is None else list(registers(mask, first, width))
            return self._run(at, axis, wanted).visit(
                lambda row, i: move(row, *(registers(x, first + i, len(row)) for x in operands)),
                None if fill is None else registers(fill, first, width),
            )

        is_mine = not in_owners or self.layout.is_owner()
        found = when(
            is_mine, lambda: for_each_run(runs.length, width, body, fill), lambda: fill, fill
        )
        return None if fill is None else reordered(found, self.layout)

    def _vectorized(self, axis: int, most: int) -> tuple[int, FragmentLayout]:
        """Runs lie along an axis of the result where only the index of `axis` varies."""
        rank = self.layout.rank
        shapes = [
            x._layout.expanded(rank).shape if is_fragment(x) else (1,) * rank for x in self._indices
        ]
        for each in range(rank)[::-1]:
            if [a for a, shape in enumerate(shapes) if shape[each] > 1] == [axis]:
                return self.layout.vectorized(each, most)
        return 1, self.layout

    def _run(self, at: Sequence[Any], axis: int, wanted: Sequence[Any]) -> Run:
        """Whether the indices are neighbours is tested here, and LLVM often folds the test away."""
        tensor, width = self.tensor, len(wanted)

        def row(i: int, start: Any = None) -> Tensor:
            found = [
                Selection(start, width)
                if a == axis and start is not None
                else indexing.select(index[i], tensor._axis(a))
                for a, index in enumerate(at)
            ]
            return tensor._view(found if start is not None else [None, *found])

        def parts() -> Iterator[Run]:
            return (Run(wanted[i], lambda i=i: row(i)) for i in range(width))  # type: ignore[misc]

        if width == 1:
            return next(parts())
        first, *rest = (convert(index, types.i64) for index in at[axis])
        tests = [first % width == 0, first >= 0, first <= tensor.shape[axis] - width]
        tests += [index - first == step for step, index in enumerate(rest, 1)]
        aligned = wrap(raw(first), types.i64, expr=affine.opaque(width))
        return Run(all_of([*wanted, *tests]), lambda: row(0, aligned), parts)


def _scalar_index(part: Any) -> Any:
    integer(part, "an index beside a fragment")
    return part


def _require_fragment(what: str, index: Any) -> None:
    if values.fragment_among(index) is None:
        raise CompileError(f"{what} has no fragment among its indices", "Write x[i], in an `if`.")


def gather(tensor: Tensor, index: Any, *, mask: Any = None, fill: Any = 0) -> Fragment:
    """`tensor[index]` for index fragments. Where `mask` is false it is `fill`, unread."""
    _require_fragment("this gather", index)
    elements = Elements(tensor, index, mask, [fill])
    with ordered(elements.layout, tensor, is_store=False):
        gaps = fitted(fill, tensor.dtype, elements.layout)
        return elements.visit(lambda row: row.load(), [], gaps, in_owners=False)


def scatter(tensor: Tensor, index: Any, value: Any, *, mask: Any = None) -> None:
    """`tensor[index] = value` for index fragments, leaving out where `mask` is false."""
    _require_fragment("this scatter", index)
    elements = Elements(tensor, index, mask, [value])
    stored = fitted(value, tensor.dtype, elements.layout)
    with ordered(elements.layout, tensor, is_store=True):
        elements.visit(lambda row, vector: row.store(vector), [stored], None)
