"""Tensors: views of global, shared or local memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from nvdsl.errors import CompileError
from nvdsl.ir.builder import memref
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.arithmetic import require
from nvdsl.language.core.checks import OUT_OF_BOUNDS, Emitted, check
from nvdsl.language.core.conversion import convert, for_store, integer, raw_index, static_integer
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, VectorLayout, expr_of, multiple_of, raw, wrap
from nvdsl.language.memory import indexing, vector_access
from nvdsl.language.memory.buffers import Memory
from nvdsl.language.memory.indexing import Axis, Selection
from nvdsl.runtime.spans import VECTOR_BYTES


def swizzled(offset: Any, span: int) -> Any:
    """Where the byte at `offset` of a tile lies."""
    return offset ^ (offset >> 3 & span - VECTOR_BYTES) if span > VECTOR_BYTES else offset


class Swizzle(NamedTuple):
    """Hopper's layout of a tile: one axis is cut into panels that are `span` bytes wide.

    Within a panel, each row's 16-byte chunks are exchanged by the row's number, so that a column
    touches every bank.
    """

    span: int
    panel_bytes: int
    #: The axis that is cut; None once an index has removed it.
    axis: int | None
    #: Where the view starts along that axis, in elements.
    start: Any = 0


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Tensor:
        self.store(operation(self.load(), other.load() if isinstance(other, Tensor) else other))
        return self

    return method


def _refuse_arithmetic(self: Tensor, other: Any = None) -> NoReturn:
    raise CompileError(
        f"this computes with {self!r}, which is a view of memory", self._not_a_number
    )


def is_same(left: Any, right: Any) -> bool:
    """Whether two integers are known at compile time to be equal."""
    return expr_of(left) == expr_of(right)


class Tensor(PytreeNode):
    """A view of memory. An index for every axis reads or writes an element; less gives a view."""

    _not_a_number = (
        "Give an index for every axis, or read a short slice into a vector with .load()."
    )
    __array_ufunc__ = None

    def __init__(
        self,
        memory: Memory,
        dtype: DType,
        shape: Sequence[Any],
        strides: Sequence[Any],
        offset: Any = 0,
        swizzle: Swizzle | None = None,
        whole: bool = False,
        extents: Sequence[Any] | None = None,
        multiple: Any = 1,
    ) -> None:
        self.dtype = dtype
        self.shape: tuple[Any, ...] = tuple(shape)
        #: In elements.
        self.strides: tuple[Any, ...] = tuple(strides)
        self._memory = memory
        #: In bytes.
        self._offset = offset
        self._swizzle = swizzle
        #: Whether the memory's own memref has just this shape.
        self._whole = whole
        #: The shape that it is moved with as a vector or a tile: 4 for `x[a : a + 4]`, which
        #: `shape` clamps. None where that is not known at compile time.
        self._extents: tuple[Any, ...] = tuple(
            side if isinstance(side, int) and side >= 0 else None for side in extents or shape
        )
        #: What divides the offset unless a run-time index was negative. It is only a guess, and
        #: is tested before it is used.
        self._usual_multiple = max(multiple_of(multiple), multiple_of(offset))
        #: Those of the subscript that made this view.
        self._checks: list[Emitted] = []

    def _with(self, **changes: Any) -> Tensor:
        """A view that differs from this one in some of the constructor's arguments."""
        own = {
            "memory": self._memory,
            "dtype": self.dtype,
            "shape": self.shape,
            "strides": self.strides,
            "offset": self._offset,
            "swizzle": self._swizzle,
            "extents": None if "shape" in changes else self._extents,
            "multiple": self._usual_multiple,
        }
        return Tensor(**own | changes)

    def __copy__(self, memo: Any = None) -> NoReturn:
        raise CompileError(
            f"this copies {self!r}, and there is no memory to copy it to",
            "Read a short row into a vector with .load(), or fill an array from nv.local(...). "
            "x[...] is another view of the same memory.",
        )

    __deepcopy__ = __copy__

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        sides = "x".join("?" if side is None else str(side) for side in self._extents)
        return f"a {self._memory.space} tensor of {sides or 'one'} {self.dtype}"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        swizzle = self._swizzle
        fixed = self.dtype, swizzle and swizzle._replace(start=0)
        return fixed, (
            self._memory,
            self.shape,
            self.strides,
            self._offset,
            swizzle and swizzle.start,
            tuple(-1 if extent is None else extent for extent in self._extents),
            self._usual_multiple,
        )

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        (dtype, swizzle), (memory, shape, strides, offset, start, extents, multiple) = fixed, parts
        swizzle = swizzle and swizzle._replace(start=start)
        return cls(memory, dtype, shape, strides, offset, swizzle, False, extents, multiple)

    # Views

    def _axis(self, number: int) -> Axis:
        return Axis(self.shape[number], self._extents[number], number, self._memory.storage.name)

    def at(self, *subscript: Any) -> Tensor:
        """Like `x[...]`, but always a view: `x.at(i).load(cache="streaming")`."""
        axes = map(self._axis, range(self.ndim))
        parts = indexing.expand(subscript, self.ndim)
        return self._view([None if p is None else indexing.select(p, next(axes)) for p in parts])

    def _view(self, selections: Sequence[Selection | None]) -> Tensor:
        """None adds an axis."""
        axes: list[tuple[Any, Any, Any]] = []
        offset, usual, swizzle, axis = self._offset, self._usual_multiple, self._swizzle, 0
        cut_axis = swizzle.axis if swizzle else None
        for selection in selections:
            if selection is None:
                axes.append((1, 0, 1))
                continue
            start, length, step, extent, multiple, _ = selection
            stride, size = self.strides[axis], self.dtype.itemsize
            if swizzle and axis == cut_axis:
                if step != 1:
                    raise CompileError(
                        "a swizzled tile's rows cannot be sliced with a step",
                        "Index the elements one at a time.",
                    )
                if length is None:
                    offset += self._panel_offset(swizzle.start + start)
                    swizzle, usual = swizzle._replace(axis=None, start=0), 1
                else:
                    swizzle = swizzle._replace(axis=len(axes), start=swizzle.start + start)
            elif not (isinstance(start, int) and start == 0):
                offset += start * stride * size
                known = max(multiple or 1, multiple_of(start))
                usual = math.gcd(usual, known * multiple_of(stride) * size)
            if length is not None:
                axes.append((length, stride * step, length if extent is None else extent))
            axis += 1
        shape, strides, extents = zip(*axes, strict=True) if axes else ((), (), ())
        view = Tensor(
            self._memory, self.dtype, shape, strides, offset, swizzle, False, extents, usual
        )
        view._checks = [each.check for each in selections if each and each.check]
        return view

    def _tile(self, checked: bool = True) -> Tensor:
        """The view with its static lengths, as it is moved whole. No slice may be clamped."""
        shape = list(self.shape)
        for number, extent in enumerate(self._extents):
            if extent is not None and not is_same(shape[number], extent):
                if checked:
                    self._require_length(number, extent)
                shape[number] = extent
        return self if all(map(is_same, shape, self.shape)) else self._with(shape=shape)

    def _require_length(self, number: int, needed: Any, exactly: bool = True) -> None:
        length, _, _, name = self._axis(number)
        check(
            length == needed if exactly else length >= needed,
            f"{OUT_OF_BOUNDS} in a slice{f' of `{name}`' * bool(name)} that is moved whole: "
            "it needs {} elements, and its axis leaves it {}",
            "Guard it with `if`, and take the last elements one at a time.",
            *(needed, length),
            buffer=name or None,
        )

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def transpose(self, *axes: Any) -> Tensor:
        """Reorders the axes; with no arguments, reverses them."""
        given = _unpacked(axes) or range(self.ndim)[::-1]
        order = [static_integer(a, "an axis", -self.ndim, self.ndim - 1) % self.ndim for a in given]
        if sorted(order) != list(range(self.ndim)):
            raise CompileError(
                f"{tuple(given)} is not an order of {self.ndim} axes", "Name each once."
            )
        swizzle = self._swizzle
        if swizzle and swizzle.axis is not None:
            swizzle = swizzle._replace(axis=order.index(swizzle.axis))
        shape, strides, extents = (
            [side[axis] for axis in order] for side in (self.shape, self.strides, self._extents)
        )
        return self._with(shape=shape, strides=strides, swizzle=swizzle, extents=extents)

    def reshape(self, *shape: Any) -> Tensor:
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
        return self._with(shape=sides, strides=strides)

    def view(self, dtype: Any) -> Tensor:
        """The same bytes as another type. If its size differs, so does the last axis."""
        dtype = types.as_dtype(dtype)
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return self._with(dtype=dtype)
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
                f"Pass an aligned array, or .load() a vector and nv.bitcast it to {dtype}.",
            )
        _require_equal(self.shape[-1] * old % new, 0, f"a row must be a whole number of {dtype}")
        shape = (*self.shape[:-1], self.shape[-1] * old // new)
        strides = (*(stride * old // new for stride in self.strides[:-1]), 1)
        return self._with(dtype=dtype, shape=shape, strides=strides)

    def _require_unswizzled(self, verb: str) -> None:
        if self._swizzle:
            raise CompileError(f"a swizzled tile cannot be {verb}", "Index or slice it instead.")

    # Addresses

    def _panel_offset(self, column: Any) -> Any:
        assert self._swizzle is not None
        width = self._swizzle.span // self.dtype.itemsize
        return column // width * self._swizzle.panel_bytes + column % width * self.dtype.itemsize

    def _logical_offset(self, indices: Sequence[Any]) -> Any:
        """An element's byte offset before the swizzle, which is how TMA and wgmma take it."""
        offset, swizzle = self._offset, self._swizzle
        for axis, (index, stride) in enumerate(zip(indices, self.strides, strict=True)):
            if swizzle and axis == swizzle.axis:
                offset += self._panel_offset(swizzle.start + index)
            elif not (isinstance(index, int) and index == 0):
                offset += index * (stride * self.dtype.itemsize)
        return offset

    def _byte_offset(self, indices: Sequence[Any]) -> Any:
        offset = self._logical_offset(indices)
        return swizzled(offset, self._swizzle.span) if self._swizzle else offset

    def _alignment(self, indices: Sequence[Any] | None = None) -> int:
        """The alignment, up to 16 bytes, that an element is known to have."""
        size, swizzle = self.dtype.itemsize, self._swizzle
        steps = [
            multiple_of(i) * multiple_of(s) * size
            for i, s in zip(indices or (), self.strides, strict=False)
        ]
        steps += [multiple_of(swizzle.start) * size] if swizzle else []
        known = math.gcd(VECTOR_BYTES, self._memory.alignment, multiple_of(self._offset), *steps)
        return max(known, size)

    def _as_usually_aligned(self, most: int = VECTOR_BYTES) -> Tensor:
        """The view with the alignment that it has unless a run-time index was negative."""
        usual = math.gcd(self._usual_multiple, most, self._memory.alignment)
        if not isinstance(self._offset, Value) or usual <= multiple_of(self._offset):
            return self
        expr = affine.with_multiple(expr_of(self._offset), usual)
        return self._with(offset=wrap(raw(self._offset), self._offset.dtype, expr=expr))

    def _row_alignment(self) -> int:
        """The alignment that the first element of every row is known to have."""
        return self._alignment([0 if is_same(side, 1) else 1 for side in self.shape[:-1]])

    def _pointer(self) -> Any:
        return self._memory.pointer(self._byte_offset([0] * self.ndim))

    # Reading and writing

    def _element_indices(self, subscript: Any) -> list[Any] | None:
        parts = subscript if isinstance(subscript, tuple) else (subscript,)
        if len(parts) != self.ndim or any(
            p is None or p is ... or isinstance(p, slice) for p in parts
        ):
            return None
        return [indexing.select(part, self._axis(axis)).start for axis, part in enumerate(parts)]

    def __getitem__(self, subscript: Any) -> Any:
        indices = self._element_indices(subscript)
        if indices is None:
            return self.at(*subscript) if isinstance(subscript, tuple) else self.at(subscript)
        return self._read(indices)

    def __setitem__(self, subscript: Any, value: Any) -> None:
        _refuse_fragment(value)
        indices = self._element_indices(subscript)
        if indices is None:
            self[subscript].store(value)
        elif isinstance(value, Value) and value._layout:
            raise CompileError(
                f"this stores {values.describe(value)} in one element", "Store it in a slice."
            )
        else:
            self._write(indices, for_store(value, self.dtype))

    def _read(self, indices: Sequence[Any], count: int | None = None, cache: Any = None) -> Any:
        stored, alignment = types.storage_dtype(self.dtype), self._alignment(indices)
        if self._whole and count is None and cache is None:
            positions = list(map(raw_index, indices))
            loaded = wrap(
                memref.load(self._memory.mlir, positions, **self._hint(alignment)), stored
            )
        else:
            loaded = self._memory.load(self._byte_offset(indices), stored, count, alignment, cache)
        return convert(loaded, self.dtype)

    def _write(self, indices: Sequence[Any], value: Value, cache: Any = None) -> None:
        value, alignment = convert(value, types.storage_dtype(self.dtype)), self._alignment(indices)
        if self._whole and value._layout is None and cache is None:
            self._memory.storage.mark("written")
            positions = list(map(raw_index, indices))
            memref.store(raw(value), self._memory.mlir, positions, **self._hint(alignment))
        else:
            self._memory.store(self._byte_offset(indices), value, alignment, cache)

    def _hint(self, alignment: int) -> dict[str, int]:
        """With it, LLVM can merge neighbouring accesses into one wide one."""
        return {"alignment": alignment} if alignment > self.dtype.itemsize else {}

    def load(self, *, cache: str | None = None) -> Any:
        """Reads a short row as a vector, with the widest accesses that are aligned."""
        return vector_access.load(self._tile(), cache) if self.ndim else self._read([], cache=cache)

    def store(self, value: Any, *, cache: str | None = None) -> None:
        """Writes a vector, or one number repeated, to a short row."""
        _refuse_fragment(value)
        if isinstance(value, Tensor):
            if self._is_same_view(value):
                return
            value = value.load()
        elif isinstance(value, tuple | list):
            scalars = [for_store(item, self.dtype) for item in value]
            value = values.from_elements(scalars, VectorLayout(len(scalars)))
        vector_access.store(self._tile(), for_store(value, self.dtype), cache)

    def _is_same_view(self, other: Tensor) -> bool:
        mine, theirs = ((t._offset, *t.shape, *t.strides) for t in (self, other))
        alike = self._memory is other._memory and self.dtype is other.dtype and not self._swizzle
        return alike and len(mine) == len(theirs) and all(map(is_same, mine, theirs))

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__, __ipow__ = _in_place(operator.xor), _in_place(operator.pow)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_arithmetic
    __eq__ = __ne__ = __bool__ = _refuse_arithmetic
    __hash__ = object.__hash__

    def __matmul__(self, other: Tensor) -> Any:
        from nvdsl.language.mma.accumulators import Product

        return Product(self._tile(), other._tile() if isinstance(other, Tensor) else other)

    def __len__(self) -> int:
        if not self.ndim:
            raise CompileError(f"{self!r} has no length", "Read it with x[()].")
        return operator.index(self._first_extent())

    def __iter__(self) -> Iterator[Any]:
        if self.ndim and self._extents[0] is None:
            raise CompileError(
                f"the length of {self!r} is known only at run time",
                "Loop over it, or over range(len(x)), with a `for` statement.",
            )
        rows = self._with(shape=(len(self), *self.shape[1:]), extents=self._extents)
        return map((self if rows.shape[0] is self.shape[0] else rows).__getitem__, range(len(rows)))

    def _first_extent(self) -> Any:
        """For Python itself, which unpacks or unrolls a slice only by its static length."""
        if (extent := self._extents[0]) is None:
            return self.shape[0]
        self._require_length(0, extent)
        return extent


def _refuse_fragment(value: Any) -> None:
    if isinstance(value, Value) and not isinstance(value._layout, VectorLayout | None):
        raise CompileError(
            f"this assigns {values.describe(value)}, which no one thread holds",
            "Write fragment.store(x, (row, column)).",
        )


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


def require_tensor(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise CompileError(
            f"{what} must be a tensor, and is {values.describe(value)}",
            "Pass the array or a slice of it; x.at(i) is a view of one element.",
        )
    return value
