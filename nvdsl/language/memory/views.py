"""Views that select or rearrange a tensor's elements, as in NumPy. None of them copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

from numpy.typing import DTypeLike
from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import require, where
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import integer, static_integer
from nvdsl.language.core.values import multiple_of
from nvdsl.language.memory import indexing
from nvdsl.language.memory.addresses import Addressed, is_same, is_zero, static_sides
from nvdsl.language.memory.indexing import Axis, Selection, Subscript

#: What selects along one axis: an integer, known at compile time or not, a slice, `...` or None.
Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
#: Marks the storage of an argument that is one column of a wider array.
COLUMN = "column"
_NEW_AXIS = Selection(0, 1)
_STAY_INSIDE = "Keep the slice inside its axis, or guard it with `if`."


class View(Addressed):
    def _axis(self, number: int) -> Axis:
        return Axis(self.shape[number], self._extents[number], number, self._memory.storage.name)

    def at(self, *subscript: Index) -> Self:
        """Indexes as `x[...]` does, but gives a view even of one element, as `&x[i]` would.

        So one element can have a mask or a cache hint: `x.at(i).load(cache="streaming")`.

        Args:
            *subscript: Integers, slices, `...` or None.
        """
        axes = map(self._axis, range(self.ndim))
        parts = indexing.expand(subscript, self.ndim)
        view = self._view([None if p is None else indexing.select(p, next(axes)) for p in parts])
        numbers = iter(range(self.ndim))
        given = [(None if p is None else next(numbers), p) for p in parts]
        for new, (old, part) in enumerate(g for g in given if isinstance(g[1], slice | None)):
            if old is not None:
                is_all = part.start is None and part.stop is None and part.step is None
                view._subscript.slices[new] = (
                    self._subscript.slices.get(old, part) if is_all else part
                )
        return view

    def _view(self, selections: Sequence[Selection | None]) -> Self:
        """None adds an axis."""
        layout, given = self._shared_layout, [each for each in selections if each]
        start, usual, origin = self._start, self._usual_multiple, list(self._origin)
        for axis, (each, stride) in enumerate(zip(given, self.strides, strict=True)):
            if layout and axis == layout.contiguous_axis:
                if each.step != 1:
                    raise CompileError(
                        "a swizzled tile's rows cannot be sliced with a step",
                        "Index the elements one at a time.",
                    )
                origin[axis] += each.start
                if each.length is None:
                    start, usual = start + layout.offset(origin), 1
            elif not is_zero(each.start):
                start += each.start * stride
                known = max(each.multiple or 1, multiple_of(each.start))
                usual = math.gcd(usual, known * multiple_of(stride))
        subview = self._subview
        moved = self._with(
            shape=tuple(each.length for each in given),
            extents=static_sides(
                [each.length if each.extent is None else each.extent for each in given]
            ),
            start=start,
            origin=tuple(origin),
            usual_multiple=usual,
            subview=subview and subview._replace(corner=subview.at([each.start for each in given])),
        )
        numbers = iter(range(self.ndim))
        kept = [(next(numbers), each) if each else (None, _NEW_AXIS) for each in selections]
        view = moved._along([(axis, each.step) for axis, each in kept if each.length is not None])
        view._subscript = Subscript(each.check for each in given if each.check)
        return view

    def _along(self, axes: Sequence[tuple[int | None, int]]) -> Self:
        """Keeps these axes, each with a step, in this order. None is a new axis."""

        def picked(values: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple(new if axis is None else values[axis] for axis, _ in axes)

        layout, subview, steps = self._shared_layout, self._subview, [step for _, step in axes]
        strides = tuple(a * b for a, b in zip(picked(self.strides, 0), steps, strict=True))
        if layout:
            is_contiguous = picked([a == layout.contiguous_axis for a in range(self.ndim)], False)
            layout = layout.view(strides, is_contiguous.index(True) if any(is_contiguous) else None)
        if subview:
            pairs = zip(picked(subview.axes, (0, 0)), steps, strict=True)
            subview = subview._replace(axes=tuple((axis, a * b) for (axis, a), b in pairs))
        return self._with(
            shape=picked(self.shape, 1),
            extents=picked(self._extents, 1),
            origin=picked(self._origin, 0),
            strides=strides,
            shared_layout=layout,
            subview=subview,
        )

    def _tile(self, checked: bool = True, remedy: str = _STAY_INSIDE) -> Self:
        """The view with its static lengths, as it is moved whole. No slice may be clamped."""
        shape = list(self.shape)
        for number, extent in enumerate(self._extents):
            if extent is not None and not is_same(shape[number], extent):
                if checked:
                    self._require_length(number, extent, remedy)
                shape[number] = extent
        return self if all(map(is_same, shape, self.shape)) else self._resized(shape)

    def _resized(self, shape: Sequence[Any]) -> Self:
        """The same axes with other lengths, unchecked."""
        return self._with(shape=tuple(shape), origin=self._origin)

    def _require_length(
        self, number: int, needed: Any, remedy: str = _STAY_INSIDE, exactly: bool = True
    ) -> None:
        length, _, _, name = self._axis(number)
        check(
            length == needed if exactly else length >= needed,
            f"{OUT_OF_BOUNDS} in a slice{f' of `{name}`' * bool(name)} that is moved whole: "
            "it needs {} elements, and its axis leaves it {}",
            remedy,
            *(needed, length),
            buffer=name or None,
        )

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with the axes in another order, as in NumPy.

        Args:
            *axes: The old axis for each new one, known at compile time. With none, they are
                reversed.
        """
        given = _unpacked(axes) or range(self.ndim)[::-1]
        order = [static_integer(a, "an axis", -self.ndim, self.ndim - 1) % self.ndim for a in given]
        if sorted(order) != list(range(self.ndim)):
            raise CompileError(
                f"{tuple(given)} is not an order of {self.ndim} axes", "Name each once."
            )
        return self._along([(axis, 1) for axis in order])

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Self:
        """A view of the same elements in another shape, in row-major order. It never copies.

        Args:
            *shape: The sides, or a tuple of them. They may be run-time values, and one may be the
                literal -1.

        Limits:
            The rows follow one another in memory, or the tensor is one column. Where only the run
            can tell, anything else stops the kernel with an assertion. A swizzled tile is refused.
        """
        self._require_unswizzled("reshaped")
        if (tile := self._tile()) is not self:
            return tile.reshape(*shape)
        sides = [integer(side, "a side") for side in _unpacked(shape)]
        unknown = [i for i, side in enumerate(sides) if isinstance(side, int) and side == -1]
        for side in filter(lambda side: not isinstance(side, int), sides):
            check(side >= 0, "a side is negative: it is {}", "Only a literal may be -1.", side)
        if unknown:
            sides[unknown[0]] = self.size // math.prod(
                s for i, s in enumerate(sides) if i != unknown[0]
            )
        if any(isinstance(side, int) and side < 0 for side in sides):
            raise CompileError("a side is negative", "Only one side may be -1.")
        _require_equal(math.prod(sides), self.size, "a reshape must keep the number of elements")
        axes = [(s, t) for s, t in zip(self.shape, self.strides, strict=True) if not is_same(s, 1)]
        step = expected = self._innermost_stride(axes)
        for side, stride in reversed(axes):
            message = "only a view whose rows follow one another can be reshaped"
            remedy = "Index it instead, as in x[:, 0] for a column, or pass a contiguous copy."
            _require_equal(stride, expected, message, remedy, unless=side <= 1)
            expected = expected * side
        strides = [step * math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
        return self._with(shape=tuple(sides), strides=tuple(strides))

    def _innermost_stride(self, axes: Sequence[tuple[Any, Any]]) -> Any:
        """That of the last axis whose side is not 1, which only the run may know."""
        if not axes:
            return 1
        side, stride = axes[-1]
        # A stride of 1 that is known at compile time is what allows wide accesses.
        is_row = is_same(stride, 1) and not self._memory.storage.is_marked(COLUMN)
        if is_row or isinstance(side, int) or len(axes) == 1:
            return stride
        return where(side == 1, self._innermost_stride(axes[:-1]), stride)

    def view(self, dtype: DTypeLike) -> Self:
        """A view of the same bytes as another type, as `reinterpret_cast` gives.

        Args:
            dtype: The new type. If its size differs, so does the length of the last axis.

        Limits:
            For another size, the last axis is contiguous, each row is known to be aligned to the
            new type and is a whole number of it, and the tile is not swizzled.
        """
        target = types.as_dtype(dtype)
        old, new = self.dtype.itemsize, target.itemsize
        if old == new:
            return self._with(dtype=target)
        self._require_unswizzled("viewed as a type of another size")
        tile = self._tile()
        if new > old and (aligned := tile._as_usually_aligned(new)) is not tile:
            cause = f"counted from the end, this slice does not start on {new} bytes"
            check(tile._offset % new == 0, cause, "Count from the start of the axis.")
            tile = aligned
        if tile is not self:
            return tile.view(dtype)
        by_vector = f"Or .load() a vector, and nv.bitcast it to {target}."
        if not self.ndim or not is_same(self.strides[-1], 1):
            raise CompileError(
                f"{self!r} has no last axis that is known to be contiguous",
                f"Slice that axis with no step, of an array that has none. {by_vector}",
            )
        if self._row_alignment() % new:
            raise CompileError(
                f"the rows of {self!r} are not known to start on {new} bytes",
                "Pass an aligned array, and state what divides a run-time start with "
                f"nv.assume_multiple. {by_vector}",
            )
        _require_equal(self.shape[-1] * old % new, 0, f"a row must be a whole number of {target}")

        def rescaled(count: Any) -> Any:
            return count // (new // old) if new > old else count * (old // new)

        return self._with(
            dtype=target,
            shape=(*self.shape[:-1], rescaled(self.shape[-1])),
            strides=(*map(rescaled, self.strides[:-1]), 1),
            start=rescaled(self._start),
            usual_multiple=max(rescaled(self._usual_multiple), 1),
        )

    def _require_unswizzled(self, verb: str) -> None:
        if self._shared_layout:
            raise CompileError(f"a swizzled tile cannot be {verb}", "Index or slice it instead.")


def _unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    if len(arguments) == 1 and arguments[0] is None:  # As `np.transpose(x)` passes.
        return ()
    return (
        arguments[0]
        if len(arguments) == 1 and isinstance(arguments[0], tuple | list)
        else arguments
    )


def _require_equal(
    left: Any, right: Any, rule: str, remedy: str = "Correct the shape.", unless: Any = False
) -> None:
    if is_same(left, right) or unless is True:
        return
    if isinstance(left, int) and isinstance(right, int) and unless is False:
        raise CompileError(f"{rule}, but this has {left} in place of {right}", remedy)
    require((left == right) | unless, f"{rule}. {remedy}")
