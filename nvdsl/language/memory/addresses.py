"""Where a tensor's elements lie in its buffer, and what is known of their alignment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from typing_extensions import Self

from nvdsl.language.core import affine, types
from nvdsl.language.core.conversion import raw_index
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, expr_of, multiple_of, raw, wrap
from nvdsl.language.memory.buffers import Memory, Position
from nvdsl.language.memory.indexing import Subscript
from nvdsl.layout.shared import SharedLayout
from nvdsl.runtime.spans import VECTOR_BYTES

#: No tile in shared memory has more elements.
_SHARED_WINDOW = 1 << 18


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


class Addressed(PytreeNode):
    """The shape and the addresses of a `Tensor`. `View` adds slicing, and `Tensor` the accesses."""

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
        """The `nv.DType` of its elements."""
        self.shape: tuple[Any, ...] = tuple(shape)
        """The length of each axis. An argument's, and a clamped slice's, are run-time ones."""
        self.strides: tuple[Any, ...] = tuple(strides)
        """The step along each axis, in elements, where NumPy's is in bytes."""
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
        self._extents = static_sides(shape)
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
            own |= {
                "_extents": static_sides(changes["shape"]),
                "_origin": (0,) * len(changes["shape"]),
            }
        for name, value in changes.items():
            assert name in own or f"_{name}" in own, name
            own[name if name in own else f"_{name}"] = value
        view = object.__new__(type(self))
        vars(view).update(own)
        view._usual_multiple = max(view._usual_multiple, multiple_of(view._start))
        return view

    @property
    def ndim(self) -> int:
        """The number of axes, which is known at compile time."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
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
            origin=origin, extents=static_sides(extents), usual_multiple=multiple_of(usual)
        )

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
        return sum((i * stride for i, stride in pairs if not is_zero(i)), self._start)

    def _position(self, indices: Sequence[Any]) -> Position:
        start, layout = self._unswizzled_start(indices), self._shared_layout
        coordinates = self._subview.at(indices) if self._subview else None
        dtype = types.storage_dtype(self.dtype)
        return Position(dtype, layout.swizzle(start) if layout else start, coordinates)

    def _memref_at(self, indices: Sequence[Any], count: int = 1) -> tuple[Any, list[Any]]:
        """The first of `count` neighbours, as nvgpu's ops take it: a memref, and its indices."""
        return self._memory.locate(self._position(indices), count)

    def _memref_past(
        self, indices: Sequence[Any], step: Sequence[Any], count: int
    ) -> tuple[Any, list[Any]]:
        """`_memref_at` for `indices + step`, where `step` is a constant once a loop is unrolled.

        As much of it as can be is added last, so that the loop's accesses share address registers.
        """
        dtype, layout = types.storage_dtype(self.dtype), self._shared_layout
        if not layout:
            past = sum(a * b for a, b in zip(step, self.strides, strict=True) if not is_zero(a))
            position = Position(dtype, self._unswizzled_start(indices) + past)
            return self._memory.locate(position, count)
        # Whole swizzle atoms may be added after the swizzle.
        atom = layout.alignment // layout.itemsize
        atoms = [
            each - each % layout.axes[axis][0].size
            if axis == layout.contiguous_axis
            else (0 if multiple_of(each) * multiple_of(self.strides[axis]) % atom else each)
            for axis, each in enumerate(step)
        ]
        start = 0 if multiple_of(self._start) % atom else self._start
        rest = [i + (a - b) for i, a, b in zip(indices, step, atoms, strict=True)]
        position = Position(dtype, start + layout.swizzle(self._unswizzled_start(rest) - start))
        # As an index they end up in the instruction. LLVM would reorder a sum, or make it an `or`.
        return self._memory.window(position, (_SHARED_WINDOW,)), [raw_index(layout.offset(atoms))]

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


def is_zero(value: Any) -> bool:
    return isinstance(value, int) and value == 0


def static_sides(sides: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(side if isinstance(side, int) and side >= 0 else None for side in sides)
