"""Where a tensor's elements lie, and the views that select or rearrange them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Self, SupportsIndex, TypeAlias

from numpy.typing import DTypeLike

from nvdsl.errors import CompileError
from nvdsl.language.core import affine, types
from nvdsl.language.core.arithmetic import require
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import integer, static_integer
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, expr_of, multiple_of, raw, wrap
from nvdsl.language.memory import indexing
from nvdsl.language.memory.buffers import Memory, Position
from nvdsl.language.memory.indexing import Axis, Selection, Subscript
from nvdsl.layout.shared import SharedLayout
from nvdsl.runtime.spans import VECTOR_BYTES

#: What selects along one axis: an integer, known at compile time or not, a slice, `...` or None.
Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


def is_same(left: Any, right: Any) -> bool:
    """Whether two integers are known at compile time to be equal."""
    return expr_of(left) == expr_of(right)


class _Subview(NamedTuple):
    """A view in the coordinates of its memory's own memref, so the IR can say `%x[%i, %j]`."""

    corner: tuple[Any, ...]
    #: For each axis of the view, the memref's axis and the step along it.
    axes: tuple[tuple[int, int], ...]

    def at(self, indices: Sequence[Any]) -> tuple[Any, ...]:
        coordinates = list(self.corner)
        for index, (axis, step) in zip(indices, self.axes, strict=True):
            if step:
                coordinates[axis] += index * step
        return tuple(coordinates)


class View(PytreeNode):
    """The shape and the addresses of a `Tensor`, which adds reading and writing."""

    def __init__(
        self,
        memory: Memory,
        dtype: DType,
        shape: Sequence[Any],
        strides: Sequence[Any],
        *,
        start: Any = 0,
        whole: bool = False,
        shared_layout: SharedLayout | None = None,
    ) -> None:
        """`whole` says that the memory's own memref has just this shape."""
        self.dtype = dtype
        self.shape: tuple[Any, ...] = tuple(shape)
        #: In elements.
        self.strides: tuple[Any, ...] = tuple(strides)
        self._memory, self._whole = memory, whole
        #: The offset of the first element, in elements.
        self._start = start
        #: Of a swizzled tile, for this view's axes.
        self._shared_layout = (
            shared_layout if shared_layout and shared_layout.swizzle_width else None
        )
        #: Where the view starts in that layout. Only the contiguous axis needs it: a move along
        #: any other is a plain offset, and goes into `_start`.
        self._origin: tuple[Any, ...] = (0,) * self.ndim
        own_axes = tuple((axis, 1) for axis in range(self.ndim))
        self._subview = _Subview(self._origin, own_axes) if whole else None
        #: The shape that it is moved with as a vector or a tile: 4 for `x[a : a + 4]`, which
        #: `shape` clamps. None where that is not known at compile time.
        self._extents = _static(shape)
        #: What divides `_start` unless a run-time index was negative. It is only a guess, and is
        #: tested before it is used.
        self._usual_multiple = multiple_of(start)
        self._subscript = Subscript()

    def _with(self, **changes: Any) -> Self:
        """A view that differs from this one in some fields, named without their underscore."""
        self._subscript.use()
        return self._copy(changes)

    def _excused(self, condition: Any) -> Self:
        """The view, whose own subscript need not be in range where `condition` is true."""
        self._subscript.use(excused=condition)
        return self._copy({})

    def _copy(self, changes: dict[str, Any]) -> Self:
        own: dict[str, Any] = vars(self) | {"_subscript": Subscript(), "_whole": False}
        if changes.keys() & {"memory", "strides", "start"}:
            own["_subview"] = None
        if "shape" in changes:
            own |= {"_extents": _static(changes["shape"]), "_origin": (0,) * len(changes["shape"])}
        for name, value in changes.items():
            assert name in own or f"_{name}" in own, name
            own[name if name in own else f"_{name}"] = value
        view = object.__new__(type(self))
        vars(view).update(own)
        view._usual_multiple = max(view._usual_multiple, multiple_of(view._start))
        return view

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        sides = "x".join("?" if side is None else str(side) for side in self._extents)
        return f"a {self._memory.space} tensor of {sides or 'one'} {self.dtype}"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        layout = self._shared_layout
        fixed = self.dtype, layout and layout.view([0] * self.ndim, layout.contiguous_axis)
        extents = tuple(-1 if extent is None else extent for extent in self._extents)
        place = self._memory, self._start, self._origin, self._usual_multiple
        return fixed, (*place, self.shape, self.strides, extents)

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        (dtype, layout), (memory, start, origin, usual, shape, strides, extents) = fixed, parts
        layout = layout and layout.view(strides, layout.contiguous_axis)
        view = cls(memory, dtype, shape, strides, start=start, shared_layout=layout)
        return view._with(
            origin=origin, extents=_static(extents), usual_multiple=multiple_of(usual)
        )

    # Views

    def _axis(self, number: int) -> Axis:
        return Axis(self.shape[number], self._extents[number], number, self._memory.storage.name)

    def at(self, *subscript: Index) -> Self:
        """Like `x[...]`, but always a view: `x.at(i).load(cache="streaming")`."""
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
            elif not _is_zero(each.start):
                start += each.start * stride
                known = max(each.multiple or 1, multiple_of(each.start))
                usual = math.gcd(usual, known * multiple_of(stride))
        subview = self._subview
        moved = self._with(
            shape=tuple(each.length for each in given),
            extents=_static(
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

    def _tile(self, checked: bool = True) -> Self:
        """The view with its static lengths, as it is moved whole. No slice may be clamped."""
        shape = list(self.shape)
        for number, extent in enumerate(self._extents):
            if extent is not None and not is_same(shape[number], extent):
                if checked:
                    self._require_length(number, extent)
                shape[number] = extent
        return self if all(map(is_same, shape, self.shape)) else self._resized(shape)

    def _resized(self, shape: Sequence[Any]) -> Self:
        """The same axes with other lengths, unchecked."""
        return self._with(shape=tuple(shape), origin=self._origin)

    def _require_length(self, number: int, needed: Any, exactly: bool = True) -> None:
        length, _, _, name = self._axis(number)
        check(
            length == needed if exactly else length >= needed,
            f"{OUT_OF_BOUNDS} in a slice{f' of `{name}`' * bool(name)} that is moved whole: "
            "it needs {} elements, and its axis leaves it {}",
            "Guard it with `if`, or clip it: .load(fill=0) and .store(v, clip=True).",
            *(needed, length),
            buffer=name or None,
        )

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """Reorders the axes; with no arguments, reverses them."""
        given = _unpacked(axes) or range(self.ndim)[::-1]
        order = [static_integer(a, "an axis", -self.ndim, self.ndim - 1) % self.ndim for a in given]
        if sorted(order) != list(range(self.ndim)):
            raise CompileError(
                f"{tuple(given)} is not an order of {self.ndim} axes", "Name each once."
            )
        return self._along([(axis, 1) for axis in order])

    def reshape(self, *shape: SupportsIndex | Sequence[SupportsIndex]) -> Self:
        """The same elements in another shape, of which one side may be -1. It never copies."""
        self._require_unswizzled("reshaped")
        if (tile := self._tile()) is not self:
            return tile.reshape(*shape)
        sides = [integer(side, "a side") for side in _unpacked(shape)]
        unknown = [i for i, side in enumerate(sides) if isinstance(side, int) and side == -1]
        if unknown:
            sides[unknown[0]] = self.size // math.prod(
                s for i, s in enumerate(sides) if i != unknown[0]
            )
        if any(isinstance(side, int) and side < 0 for side in sides):
            raise CompileError("a side is negative", "Only one side may be -1.")
        _require_equal(math.prod(sides), self.size, "a reshape must keep the number of elements")
        axes = [(s, t) for s, t in zip(self.shape, self.strides, strict=True) if not is_same(s, 1)]
        step = expected = axes[-1][1] if axes else 1
        for side, stride in reversed(axes):
            message = "only a view whose rows follow one another can be reshaped"
            _require_equal(stride, expected, message, unless=side <= 1)
            expected = expected * side
        strides = [step * math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
        return self._with(shape=tuple(sides), strides=tuple(strides))

    def view(self, dtype: DTypeLike) -> Self:
        """The same bytes as another type. If its size differs, so does the last axis."""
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
        if not self.ndim or not is_same(self.strides[-1], 1) or self._row_alignment() % new:
            raise CompileError(
                f"{self!r} is not known to have contiguous rows that start on {new} bytes",
                f"Pass an aligned array, or .load() a vector and nv.bitcast it to {target}.",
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

    # Addresses

    @property
    def _offset(self) -> Any:
        """`_start` in bytes."""
        return self._start * self.dtype.itemsize

    def _unswizzled_start(self, indices: Sequence[Any]) -> Any:
        """An element's offset in elements, before any swizzle."""
        self._subscript.use()
        if self._shared_layout:
            coordinates = [a + b for a, b in zip(self._origin, indices, strict=True)]
            return self._start + self._shared_layout.offset(coordinates)
        pairs = zip(indices, self.strides, strict=True)
        return sum((i * stride for i, stride in pairs if not _is_zero(i)), self._start)

    def _position(self, indices: Sequence[Any]) -> Position:
        start, layout = self._unswizzled_start(indices), self._shared_layout
        coordinates = self._subview.at(indices) if self._subview else None
        dtype = types.storage_dtype(self.dtype)
        return Position(dtype, layout.swizzle(start) if layout else start, coordinates)

    def _memref_at(self, indices: Sequence[Any], count: int = 1) -> tuple[Any, list[Any]]:
        """The first of `count` neighbours, as nvgpu's ops take it: a memref, and its indices."""
        return self._memory.locate(self._position(indices), count)

    def _logical_offset(self, indices: Sequence[Any]) -> Any:
        """An element's byte offset before the swizzle, which is how TMA and wgmma take it."""
        return self._unswizzled_start(indices) * self.dtype.itemsize

    def _byte_offset(self, indices: Sequence[Any]) -> Any:
        return self._position(indices).offset

    def _pointer(self) -> Any:
        return self._memory.pointer(self._byte_offset([0] * self.ndim))

    def _is_contiguous(self, axis: int) -> bool:
        """Whether neighbours along an axis are neighbours in memory, at least within 16 bytes."""
        layout = self._shared_layout
        return layout.contiguous_axis == axis if layout else is_same(self.strides[axis], 1)

    def _alignment(self, indices: Sequence[Any] = ()) -> int:
        """The alignment, up to 16 bytes, that an element is known to have."""
        size = self.dtype.itemsize
        steps = [
            multiple_of(i) * multiple_of(s) for i, s in zip(indices, self.strides, strict=False)
        ]
        multiple = math.gcd(multiple_of(self._start), *map(multiple_of, self._origin), *steps)
        return max(math.gcd(VECTOR_BYTES, self._memory.alignment, multiple * size), size)

    def _row_alignment(self) -> int:
        """The alignment that the first element of every row is known to have."""
        return self._alignment([0 if is_same(side, 1) else 1 for side in self.shape[:-1]])

    def _as_usually_aligned(self, most: int = VECTOR_BYTES) -> Self:
        """The view with the alignment that it has unless a run-time index was negative."""
        size, start = self.dtype.itemsize, self._start
        usual = math.gcd(self._usual_multiple * size, most, self._memory.alignment) // size
        if not isinstance(start, Value) or usual <= multiple_of(start):
            return self
        aligned = wrap(raw(start), start.dtype, expr=affine.with_multiple(expr_of(start), usual))
        return self._with(start=aligned, subview=self._subview)


_NEW_AXIS = Selection(0, 1)


def _is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def _static(sides: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(side if isinstance(side, int) and side >= 0 else None for side in sides)


def _unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    return (
        arguments[0]
        if len(arguments) == 1 and isinstance(arguments[0], tuple | list)
        else arguments
    )


def _require_equal(left: Any, right: Any, rule: str, unless: Any = False) -> None:
    if is_same(left, right) or unless is True:
        return
    if isinstance(left, int) and isinstance(right, int) and unless is False:
        raise CompileError(f"{rule}, but this has {left} in place of {right}", "Correct the shape.")
    require((left == right) | unless, rule)
