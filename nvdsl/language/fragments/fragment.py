"""Fragments: tiles in the registers of a warp, a warpgroup or a block."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import maximum, minimum, where
from nvdsl.language.core.conversion import convert, integer, typed, unhoisted
from nvdsl.language.core.signatures import Number
from nvdsl.language.core.values import Scalar, Value, Vector, VectorLayout, raw, wrap
from nvdsl.language.fragments import gather, reductions, slicing, tiles
from nvdsl.language.fragments.assignment import Identity, with_ellipsis
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.maps import map_fragment
from nvdsl.language.memory.tensors import Slicing, Tensor
from nvdsl.language.memory.views import _unpacked
from nvdsl.language.threads.reductions import combiner, promoted

if TYPE_CHECKING:
    from nvdsl.language.mma.accumulators import Product

Axes = int | tuple[int, ...]


class Fragment(Value):
    """A tile that is spread over the registers of a warp, a warpgroup or a block.

    It is like a `wmma::fragment` of any shape, or a Triton tensor, and behaves as a NumPy array
    does. It comes from `nv.load_fragment`, `nv.fragment`, `Accumulator.wait` or
    `TensorMemory.load`. nvdsl chooses its layout, and converts that where needed: in registers, by
    shuffles, or through shared memory.

    - Operators, `nv.where` and the maths functions act on each element, and broadcast.
    - `f[:, ::2]`, `f[3]` and `f[:, None]` are parts, and one element is a scalar. Run-time indices
      and index fragments pass through shared memory.
    - `f[:, :8] = g` and `f[f < 0] = 0` give the variable `f` a new value. Other names for those
      elements are refused from then on, unless they come from `Fragment.copy`.
    - `f @ b` is a product for an `nv.Accumulator`.
    - `print(f)` shows the whole tile once, as NumPy would.

    Limits:
        - All the threads of its scope run each operation. A store or an exchange is refused under a
          branch that may part them.
        - It has 1 to 4 axes, and at most 512 elements for each thread. If its sides do not divide
          among the threads, several hold each element, and the limit is 128.
        - It cannot be iterated, and has no truth value.

    GPUs:
        All. In a block of several warpgroups, a warpgroup's barrier or exchange through shared
        memory needs sm_80 or later.
    """

    _layout: FragmentLayout
    #: For a constant or a fragment of indices: makes it anew in another layout, at no cost.
    _remake: Callable[[FragmentLayout], Fragment] | None = None
    #: For one that is computed only if something uses it.
    _deferred: Callable[[], Any]
    #: What that is computed from: the same fragment, but right only in its owners.
    _in_owners: Fragment

    @property
    def shape(self) -> tuple[int, ...]:
        """The sides of the whole tile, which are known at compile time."""
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._layout.rank

    @property
    def size(self) -> int:
        """The number of elements in the whole tile."""
        return math.prod(self.shape)

    @property
    def registers(self) -> Vector:
        """The elements that this thread holds, as a vector. `nv.from_registers` is the way back."""
        vector: Vector = wrap(
            raw(self), self.dtype, VectorLayout(self._layout.length), weak=self._weak
        )
        return vector

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"{self._layout} cannot be iterated, since each thread holds only a part of it",
            "f.map(function) visits each element. f.sum(), f.max(), f.min(), f.any() and f.all() "
            "reduce each row.",
        )

    def __bool__(self) -> NoReturn:
        raise CompileError(
            f"the truth of {values.describe(self)} is ambiguous",
            "Choose element by element with nv.where, or branch on each with f.map(function).",
        )

    # Positions

    @property
    def indices(self) -> tuple[Fragment, ...]:
        """For each axis, the elements' positions, as an i32 fragment whose other sides are 1."""
        return tuple(map(self._indices, range(self.ndim)))

    @property
    def row_indices(self) -> Fragment:
        """The elements' positions along the last axis but one, as in `Fragment.indices`."""
        return self._indices(-2)

    @property
    def column_indices(self) -> Fragment:
        """The elements' positions along the last axis, as in `Fragment.indices`."""
        return self._indices(-1)

    def _indices(self, axis: int) -> Fragment:
        axis = slicing.axis_of(self._layout, axis)
        found: Fragment = slicing.indices(self._layout, axis)

        def remake(layout: FragmentLayout) -> Fragment:
            own = axis + layout.rank - self.ndim
            return values.broadcast(slicing.indices(layout, own), layout)

        # A side of 1 is broadcast, and keeps its index of 0.
        found._remake = remake if self.shape[axis] > 1 else None
        return found

    def mask_columns(self, end: Any, fill: Any, *, start: Any = None) -> Fragment:
        """A copy with `fill` outside a range of columns, as attention's masks need.

        It takes fewer registers than `nv.where` on `Fragment.column_indices`.

        Args:
            end: The first column to replace: an integer, a fragment with one for each row, or None.
            fill: What replaces them.
            start: The first column to keep, in the same forms.
        """
        masked: Fragment = self.copy()
        if end is not None:
            masked = where(self._columns_before(end, "the end"), masked, fill)
        if start is not None:
            masked = where(self._columns_before(start, "the start"), fill, masked)
        return masked

    def _columns_before(self, bound: Any, name: str) -> Any:
        columns = self.shape[-1]
        if not isinstance(bound, Value):
            bound = max(0, min(integer(bound, name), columns))
        elif bound.dtype is not types.i32:
            integer(values.elements(bound)[0], name)
            bound = minimum(maximum(bound, 0), min(columns, types.limits(bound.dtype).max))
        room = convert(bound, types.i32) - convert(self._layout.origin()[-1], types.i32)
        # Out of a loop, LLVM would hoist every comparison, and each would hold a register.
        room = values.map_elements(unhoisted, typed(room))
        return slicing.indices(self._layout, self.ndim - 1, 0) < room

    # Views and copies

    @overload
    def __getitem__(self, subscript: Slicing | tuple[EllipsisType, slice]) -> Fragment: ...
    @overload
    def __getitem__(self, subscript: Any) -> Any: ...
    def __getitem__(self, subscript: Any) -> Any:
        if not slicing.is_static(subscript):
            part = gather.from_fragment(self, subscript)
            if isinstance(part, Fragment) and values.fragment_among(subscript) is None:
                elements = np.empty(part.shape, np.bool_)
                part._identity = Identity(elements, self._identity.family, is_anywhere=True)
            return part
        return self._viewed(slicing.get(self, subscript), lambda a: a[with_ellipsis(subscript)])

    def __setitem__(self, subscript: Any, value: Any) -> None:
        raise CompileError(
            "a fragment's part can be assigned only through a variable, as in f[:, :8] = g",
            "Put it in a variable, and store that back. In a helper, this needs @nv.func.",
        )

    @property
    def T(self) -> Fragment:
        """The transpose. No element moves until something needs another layout."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Fragment:
        """The fragment with its axes in another order. No element moves until something needs that.

        Args:
            *axes: The old axis for each new one, known at compile time. With none, they are
                reversed.
        """
        order = _unpacked(axes) or range(self.ndim)[::-1]
        return self._viewed(slicing.transpose(self, order), lambda a: a.transpose(order))

    def reshape(self, *shape: Any) -> Fragment:
        """The same elements in another shape, in row-major order. Mostly, none of them moves.

        Args:
            *shape: 1 to 4 sides, or a tuple of them, known at compile time. One may be -1.
        """
        result = slicing.reshape(self, _unpacked(shape))
        return self._viewed(result, lambda a: a.reshape(result.shape))

    def copy(self) -> Fragment:
        """A fragment that assignments to this one's parts do not affect. It costs nothing."""
        copied: Fragment = slicing.relabelled(self, self._layout)
        copied._remake = self._remake
        return copied

    def __pos__(self) -> Fragment:
        return super().__pos__().copy()

    def __copy__(self, memo: Any = None) -> Fragment:
        return self.copy()

    __deepcopy__ = __copy__

    # Reductions

    @overload
    def reduce(self, op: Any, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def reduce(self, op: Any, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def reduce(self, op: Any, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """Combines the elements along an axis: in registers, then by shuffles, then among warps.

        Args:
            op: `"sum"`, `"product"`, `"min"`, `"max"`, `"and"`, `"or"`, `"xor"`, or a function of
                two fragments that is associative and commutes.
            axis: One axis, a tuple of them, or None for all, known at compile time. Unlike NumPy's,
                it is the last by default.
            keepdims: Whether the axis stays, as a side of 1. By default it does if another is left.

        Returns:
            A fragment, or if no axis stays, a scalar that every thread has. A `"sum"` or a
            `"product"` has 64 bits for integers and bools, and at least 32 for floats.

        Limits:
            All the scope's threads call it.
        """
        return self._reduce(op, axis, keepdims)

    def _reduce(self, op: Any, axis: Axes | None, keepdims: bool | None) -> Any:
        combine, terms = combiner(op), promoted(self, op)
        return reductions.reduce((terms,), lambda a, b: (combine(*a, *b),), axis, keepdims)[0]

    @overload
    def sum(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def sum(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def sum(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The sum along an axis, with 64 bits for integers and bools, and at least 32 for floats.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return self._reduce("sum", axis, keepdims)

    @overload
    def mean(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def mean(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def mean(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The mean along an axis. A float keeps its type, and an integer gives f64.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        dtype = self.dtype if self.dtype.is_float else types.f64
        total = convert(self, dtype)._reduce("sum", axis, keepdims)
        return convert(total / (self.size // getattr(total, "size", 1)), dtype)

    @overload
    def any(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def any(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def any(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """Whether any element along an axis is not 0.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return (self != 0)._reduce("max", axis, keepdims)

    @overload
    def all(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def all(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def all(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """Whether no element along an axis is 0.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return (self != 0)._reduce("min", axis, keepdims)

    @overload
    def max(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def max(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def max(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The greatest element along an axis, or NaN if there is one.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return self._reduce("max", axis, keepdims)

    @overload
    def min(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def min(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def min(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The least element along an axis, or NaN if there is one.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return self._reduce("min", axis, keepdims)

    @overload
    def argmax(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def argmax(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def argmax(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The position of the first greatest element along an axis, or of a NaN, as an i32.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return reductions.arg_extreme(self, operator.gt, axis, keepdims)

    @overload
    def argmin(self, axis: Axes = -1, *, keepdims: bool | None = None) -> Fragment: ...
    @overload
    def argmin(self, axis: None, *, keepdims: Literal[False] | None = None) -> Scalar: ...
    def argmin(self, axis: Axes | None = -1, *, keepdims: bool | None = None) -> Any:
        """The position of the first least element along an axis, or of a NaN, as an i32.

        Args:
            axis, keepdims: As in `Fragment.reduce`. By default the last axis becomes a side of 1.
        """
        return reductions.arg_extreme(self, operator.lt, axis, keepdims)

    def fold(self, op: Any = "sum") -> Fragment:
        """Combines every eighth column, leaving 8. In an accumulator's layout no element moves.

        So a loop can gather folds with no shuffle, and reduce them once at its end.

        Args:
            op: As in `Fragment.reduce`.

        Limits:
            It has a multiple of 8 columns. With fewer than 8, they stay as they are.
        """
        terms, columns = promoted(self, op), self.shape[-1]
        if columns > 8 and columns % 8:
            raise CompileError(
                f"{self._layout} cannot be folded", "Give it a multiple of 8 columns."
            )
        groups = [terms[..., first : first + 8] for first in range(0, columns, 8)]
        folded: Fragment = values.reduce_pairwise(combiner(op), groups)
        return folded

    # The rest

    @overload
    def map(self, function: Callable[..., Number], *others: Fragment | Number) -> Fragment: ...
    @overload
    def map(
        self, function: Callable[..., tuple[Any, ...]], *others: Fragment | Number
    ) -> tuple[Fragment, ...]: ...
    @overload
    def map(self, function: Callable[..., None], *others: Fragment | Number) -> None: ...
    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """Applies a function of scalars, which may branch, to each element.

        Args:
            function: Takes an element of this fragment and of each of `others`. It returns a
                number, a tuple of numbers or nothing.
            *others: Fragments or numbers, which broadcast with this one.

        Returns:
            A fragment, a tuple of them or None, as the function does.

        Limits:
            Each thread runs it on its own elements, so a variable that it changes is each thread's
            own. Stores, atomics and prints happen once for each element. If several threads hold
            each, a function with such effects cannot shuffle, vote or wait, and none can change a
            variable from outside it.
        """
        return map_fragment(function, (self, *others))

    def store(self, tensor: Tensor, origin: Any = None, *, mask: Any = None) -> None:
        """Writes the fragment to a tile of memory: `wmma::store_matrix_sync`, or `stmatrix`.

        It is converted to the tensor's type, but a float to an integer must be written out.

        Args:
            tensor: A view with as many axes, though the fragment's sides of 1 may be dropped.
            origin: The position of the first element, by default zeros. It may be a run-time one,
                and a negative one lies before the edge.
            mask: A bool or a fragment of them. Where it is false, nothing is written.

        Limits:
            All the scope's threads call it. In global memory it is clipped at the edges. In shared
            memory a tile with no mask must fit, or it is `out-of-bounds`.
        """
        tiles.store(self, tensor, origin, mask)

    def __matmul__(self, other: Tensor | Fragment) -> Product:
        from nvdsl.language.mma.accumulators import Product

        return Product(self, other)

    # What the layers below ask of a fragment

    def _broadcast_to(self, layout: Any) -> Any:
        return convert_layout(self, layout)

    def _assign_to(self, view: Tensor, mask: Any) -> None:
        tiles.assign(self, view, mask)

    def _load_beside(self, view: Tensor) -> Fragment:
        layout = tiles.layout_over(self._layout, view)
        return tiles.load(tiles.window_for(view, None, layout.shape, has_mask=False), layout)

    _gather, _scatter = staticmethod(gather.gather), staticmethod(gather.scatter)

    @functools.cached_property
    def _identity(self) -> Identity:
        return Identity(np.empty(self.shape, np.bool_))

    def _viewed(self, view: Any, take: Callable[[Any], Any]) -> Any:
        if isinstance(view, Fragment):
            view._identity = self._identity.view(take)
        return view

    def _before_use(self) -> None:
        if "_identity" in vars(self):
            self._identity.require_current()

    def _entering_merge(self) -> contextlib.AbstractContextManager[None]:
        return self._identity.crossing()

    def _note_merged(self) -> None:
        self._identity.note_merged()

    @functools.cached_property
    def _mlir(self) -> Any:
        return self._deferred()
