"""Accesses at the positions that index fragments give: gathers, scatters and atomics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.bounds import at_least
from nvdsl.language.core.conditions import all_of, when
from nvdsl.language.core.conversion import convert, for_fill, integer, python_float
from nvdsl.language.core.values import Value, is_fragment, raw, wrap
from nvdsl.language.fragments.access import read, reordered
from nvdsl.language.fragments.barriers import ordered, require_owners
from nvdsl.language.fragments.conversion import in_shared
from nvdsl.language.fragments.layouts import FragmentLayout, checked, coalesced_layout
from nvdsl.language.fragments.runs import Run, Window, contiguous_axis, for_each_run, registers
from nvdsl.language.fragments.slicing import indices, relabelled
from nvdsl.language.fragments.tiles import as_mask, fitted, layout_over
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
        if not any(map(is_fragment, parts)) and (view := tensor.at(*parts)).ndim:
            tensor, parts = view, [slice(None)] * view.ndim
        picked = [axis for axis, part in enumerate(parts) if not isinstance(part, slice)]
        if picked and (picked[-1] - picked[0] >= len(picked) or any(p is None for p in parts)):
            raise CompileError(
                "this subscript has a slice between its indices, or a None beside a fragment",
                "Give every axis an index fragment, such as f.row_indices.",
            )
        for axis in picked:
            _require_integers(parts[axis])
        self.tensor = tensor.at(*(p if isinstance(p, slice) else slice(None) for p in parts))
        self._indices, others = parts, [*filter(is_fragment, (*operands, mask))]
        conditions = []
        if len(picked) == len(parts):
            self.layout = values.common_layout([*others, *parts])
        else:
            self.layout = self._layout_with_slices(picked, others)
            conditions = self._index_slices(picked)
        conditions += [] if mask is None else [as_mask(mask, self.layout)]
        self._mask = all_of(conditions) if conditions else None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the indices alone."""
        return values.common_layout(self._indices).shape

    def _layout_with_slices(self, picked: list[int], others: Sequence[Value]) -> FragmentLayout:
        """The slices' axes stay on either side of those that the index fragments have."""
        block = values.common_layout([self._indices[axis] for axis in picked])
        extents = self.tensor._extents
        if picked:
            shape = (*extents[: picked[0]], *block.shape, *extents[picked[-1] + 1 :])
        else:
            block = values.common_layout(others)
            shape = layout_over(block, self.tensor).shape
        if None in shape:
            raise CompileError(
                f"this takes whole rows of {self.tensor!r} by an index fragment",
                "Give each slice a length that is known at compile time, as in x[ids, c : c + 64].",
            )
        given = [x._layout for x in others if x._layout.shape == shape]
        vector = contiguous_axis(self.tensor)[1]
        return given[0] if given else checked(coalesced_layout(shape, block.threads, vector, -1))

    def _index_slices(self, picked: list[int]) -> list[Any]:
        """Turns each slice into an index fragment. Gives the masks of those that may be clamped."""
        parts, masks = self._indices, []
        after = len(parts) - 1 - max(picked, default=-1)
        for axis, part in enumerate(parts):
            if isinstance(part, slice):
                own = axis if axis < len(parts) - after else axis - len(parts) + self.layout.rank
                parts[axis] = indices(self.layout, own)
                if not at_least(self.tensor.shape[axis], self.layout.shape[own]):
                    masks.append(parts[axis] < self.tensor.shape[axis])
            elif is_fragment(part):
                axes = [*range(part._layout.rank), *[None] * after]
                parts[axis] = relabelled(part, part._layout.transposed(axes))
        return masks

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

        if in_owners:
            require_owners(self.layout)
        is_mine = not in_owners or self.layout.is_owner()
        found = when(is_mine, lambda: for_each_run(runs.length, width, body, fill), like=fill)
        return None if fill is None else reordered(found, self.layout)

    def load(self, fill: Value) -> Any:
        return self.visit(lambda row: row.load(), [], fill, in_owners=False)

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


def _require_integers(part: Any) -> None:
    if not is_fragment(part):
        integer(part, "an index beside a fragment")
    elif not part.dtype.is_integer:
        raise CompileError(
            f"an index is {values.describe(part)}",
            "Give integers. Choose by a mask with nv.where, or pass mask= to nv.gather or "
            "nv.scatter.",
        )


def _require_fragment(what: str, index: Any) -> None:
    if values.fragment_among(index) is None:
        raise CompileError(f"{what} has no fragment among its indices", "Write x[i], in an `if`.")


def gather(tensor: Tensor, index: Any, *, mask: Any = None, fill: Any = 0) -> Fragment:
    """Reads `tensor[index]` at the positions that fragments give, as Triton's `tl.load` does.

    Args:
        tensor: A view of memory.
        index: A subscript with a fragment of integers in it, as in `(rows, columns)`. Fragments
            broadcast, and a negative index counts from the end. A slice has a length that is known
            at compile time, and does not stand between two indices.
        mask: A bool or a fragment of them. Where it is false, nothing is read.
        fill: What is given there: a number or a fragment.

    Limits:
        All the scope's threads call it. Where the mask is true an index must be in range, or the
        simulator reports it as `out-of-bounds`.
    """
    _require_fragment("this gather", index)
    elements = Elements(tensor, index, mask, [fill])
    gaps = fitted(for_fill(fill, tensor.dtype), tensor.dtype, elements.layout)
    with ordered(elements.layout, tensor, is_store=False, is_indexed=True):
        return elements.load(gaps)


def scatter(tensor: Tensor, index: Any, value: Any, *, mask: Any = None) -> None:
    """Writes `tensor[index] = value` at the positions that fragments give, as `tl.store` does.

    Args:
        tensor: A view of memory.
        index: As in `nv.gather`.
        value: A number, or a fragment that broadcasts to the indices' shape.
        mask: A bool or a fragment of them. Where it is false, nothing is written.

    Limits:
        Those of `nv.gather`. Two elements that go to one place are a `race`: use `nv.atomic_add`.
    """
    _require_fragment("this scatter", index)
    elements = Elements(tensor, index, mask, [value])
    if math.prod(elements.shape) < math.prod(elements.layout.shape):
        raise CompileError(
            f"this stores {elements.layout} at indices of the shape {elements.shape}",
            "Give each element a place of its own, or combine them with nv.atomic_add.",
        )
    stored = fitted(value, tensor.dtype, elements.layout)
    with ordered(elements.layout, tensor, is_store=True, is_indexed=True):
        elements.visit(lambda row, vector: row.store(vector), [stored], None)


def from_fragment(value: Value, subscript: Any) -> Any:
    """A part that is chosen at run time. Registers cannot be indexed, so it goes through a tile."""
    layout: FragmentLayout = value._layout
    if value._weak:
        return python_float(from_fragment(convert(value, value.dtype), subscript))
    with in_shared(value) as tile:
        if values.fragment_among(subscript) is not None:
            elements = Elements(tile, subscript, None, [])
            return elements.load(fitted(0, value.dtype, elements.layout))
        part = tile[subscript]
        if not isinstance(part, Tensor):
            return part
        if None in part._extents:
            raise CompileError(
                f"the length of this slice of {layout} is not known at compile time",
                "Write it as f[a : a + 8], with a constant after the plus.",
            )
        part = part._tile()
        axis, vector = contiguous_axis(part)
        found = checked(coalesced_layout(part.shape, layout.threads, vector, axis))
        return read(Window(part, [0] * part.ndim, part.shape), fitted(0, value.dtype, found))
