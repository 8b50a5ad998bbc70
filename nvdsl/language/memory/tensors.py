"""Tensors: views of global, shared or local memory, which a kernel reads and writes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, overload

from typing_extensions import TypeVar, Unpack

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import choice, convert, for_store
from nvdsl.language.core.signatures import Integer, Number
from nvdsl.language.core.values import Scalar, Value, Vector, VectorLayout
from nvdsl.language.memory import indexing, vector_access
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.buffers import LoadHint, StoreHint
from nvdsl.language.memory.masked_access import MaskedRow
from nvdsl.language.memory.views import Index, View

if TYPE_CHECKING:
    from nvdsl.language.fragments.fragment import Fragment
    from nvdsl.language.mma.accumulators import Product

#: What `load` gives. A type checker does not know a tensor's rank, but a slice has an axis.
Loaded = TypeVar("Loaded", covariant=True, default=Any)
Mask: TypeAlias = bool | Scalar | Vector
Slicing: TypeAlias = (
    slice
    | tuple[slice, Unpack[tuple[Index, ...]]]
    | tuple[Integer, slice, Unpack[tuple[Index, ...]]]
    | tuple[Integer, Integer, slice, Unpack[tuple[Index, ...]]]
)
_CLIP = "Guard it with `if`, or clip it: .load(fill=0) and .store(v, clip=True)."


def _in_place(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Tensor:
        old = other._load_beside(self) if values.is_fragment(other) else self.load()
        self.store(operation(old, other.load() if isinstance(other, Tensor) else other))
        return self

    return method


def _refuse_arithmetic(self: Tensor, other: Any = None) -> NoReturn:
    raise CompileError(
        f"this computes with {self!r}, which is a view of memory", self._not_a_number
    )


class Tensor(View, Generic[Loaded]):
    """A view of global, shared or local memory: a pointer with a shape and strides.

    An array argument is one, and so is what `nv.shared` and `nv.local` give. Subscripts are
    NumPy's, so a negative index counts from the end and a slice is clamped.

    - `x[i, j]` reads or writes an element.
    - `x[i]`, `x[a:b]` and `x[..., None]` are views. A step is known at compile time.
    - `x[a : a + 4] = v` is `Tensor.store`, and `+=` and its like load first. A fragment can be
      assigned to a tile, too.
    - `x[ids]`, with a fragment of indices, is `nv.gather` or `nv.scatter`.
    - `len(x)` is `x.shape[0]`, and `for row in x` is a run-time loop.
    - `a @ b` is a product for an `nv.Accumulator`. There is no other arithmetic on a view.

    Limits:
        An index past its own axis is undefined on a GPU, unless the kernel has `check_bounds=True`.
        The simulator reports it as `out-of-bounds`. In a helper, `len` of a run-time size needs
        `@nv.func`.
    """

    _not_a_number = (
        "Give an index for every axis, read a short slice into a vector with .load(), or read a "
        "tile with nv.load_fragment."
    )
    __array_ufunc__ = None

    def __copy__(self, memo: Any = None) -> NoReturn:
        raise CompileError(
            f"this copies {self!r}, and there is no memory to copy it to",
            "Read a short row into a vector with .load(), or fill an array from nv.local(...). "
            "x[...] is another view of the same memory.",
        )

    __deepcopy__ = __copy__

    def _element_indices(self, subscript: Any) -> list[Any] | None:
        parts = indexing.parts_of(subscript)
        if len(parts) != self.ndim or any(
            p is None or p is ... or isinstance(p, slice) for p in parts
        ):
            return None
        return [indexing.select(part, self._axis(axis)).start for axis, part in enumerate(parts)]

    @overload
    def __getitem__(self, subscript: Slicing) -> Tensor[Vector]: ...
    @overload
    def __getitem__(
        self,
        subscript: Fragment | tuple[Fragment, Unpack[tuple[Any, ...]]] | tuple[Integer, Fragment],
    ) -> Fragment: ...
    @overload
    def __getitem__(self, subscript: Any) -> Any: ...
    def __getitem__(self, subscript: Any) -> Any:
        if (fragment := values.fragment_among(subscript)) is not None:
            return fragment._gather(self, subscript)
        indices = self._element_indices(subscript)
        if indices is None:
            return self.at(*indexing.parts_of(subscript))
        return self._read(indices)

    def __setitem__(self, subscript: Any, value: Any) -> None:
        if (fragment := values.fragment_among(subscript)) is not None:
            fragment._scatter(self, subscript, value)
            return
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
        loaded = self._memory.read(self._position(indices), count, self._alignment(indices), cache)
        return convert(loaded, self.dtype)

    def _write(self, indices: Sequence[Any], value: Value, cache: Any = None) -> None:
        stored = convert(value, types.storage_dtype(self.dtype))
        self._memory.write(self._position(indices), stored, self._alignment(indices), cache)

    def load(
        self,
        *,
        mask: Mask | None = None,
        fill: Number | Vector | None = None,
        cache: LoadHint | None = None,
    ) -> Loaded:
        """Reads a short row into this thread's registers, by loads of up to 16 bytes (`ld.v4`).

        Args:
            mask: One bool, or a vector of them. Elements that it has off are not read, and may be
                out of range.
            fill: What those elements give: a number or a vector, by default 0. With no mask, it is
                given for the elements that are out of range.
            cache: For global memory, `"all"` (`.ca`), `"global"` (`.cg`), `"streaming"` (`.cs`),
                `"last_use"` (`.lu`), `"volatile"` (`.cv`) or `"read_only"` (`.nc`, CUDA's `__ldg`).

        Returns:
            An `nv.Vector`, or an `nv.Scalar` for a view of one element.

        Limits:
            The view has one axis of 1 to 256 elements, whose number is known at compile time, as in
            `x[i : i + 8]`. Without `mask` or `fill`, all are in range. Accesses are only as wide as
            is known to be aligned: see `nv.assume_multiple`. The simulator reports a `"read_only"`
            load of bytes that the launch writes as `illegal`.
        """
        if mask is None and fill is None:
            return vector_access.load(self._tile(remedy=_CLIP), cache)
        return MaskedRow(self, mask, clip=mask is None).load(0 if fill is None else fill, cache)

    def store(
        self,
        value: Number | Value | Tensor | Sequence[Number],
        *,
        mask: Mask | None = None,
        clip: bool = False,
        cache: StoreHint | None = None,
    ) -> None:
        """Writes a short row from this thread's registers, by stores of up to 16 bytes (`st.v4`).

        Args:
            value: A vector, a list or a row of the same length, or one number for every element. It
                is converted, but a float to an integer must be written out. A fragment fills a
                tile.
            mask: One bool, or a vector of them. Elements that it has off are not written, and may
                be out of range.
            clip: If true, the elements that are out of range are left out. Known at compile time.
            cache: For global memory, `"write_back"` (`.wb`), `"global"` (`.cg`), `"streaming"`
                (`.cs`) or `"write_through"` (`.wt`).

        Limits:
            Those of `Tensor.load`. A row of memory as the value takes no mask or clip, and a
            fragment no cache hint.
        """
        is_masked = choice(clip, "clip", (False, True)) or mask is not None
        if values.is_fragment(value):
            if cache is not None:
                raise CompileError("a fragment's store takes no cache hint", "Leave it out.")
            value._assign_to(self, mask)
            return
        if isinstance(value, Tensor):
            if self._is_same_view(value):
                return
            if is_masked:
                raise CompileError(
                    f"a masked or clipped store takes a vector or a number, and got {value!r}",
                    "Read it first: y[i : i + 8].store(x[i : i + 8].load(fill=0), clip=True).",
                )
            value = value.load()
        elif isinstance(value, tuple | list) and value:
            scalars = [for_store(item, self.dtype) for item in value]
            value = values.from_elements(scalars, VectorLayout(len(scalars)))
        if is_masked:
            MaskedRow(self, mask, clip).store(for_store(value, self.dtype), cache)
        else:
            vector_access.store(self._tile(remedy=_CLIP), for_store(value, self.dtype), cache)

    def _is_same_view(self, other: Tensor) -> bool:
        mine, theirs = ((t._start, *t.shape, *t.strides) for t in (self, other))
        alike = self._memory is other._memory and self.dtype is other.dtype
        is_plain = not (self._shared_layout or other._shared_layout)
        return alike and is_plain and len(mine) == len(theirs) and all(map(is_same, mine, theirs))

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

    def __matmul__(self, other: Tensor | Fragment) -> Product:
        from nvdsl.language.mma.accumulators import Product

        return Product(self, other)

    def __len__(self) -> int:
        if not self.ndim:
            raise CompileError(f"{self!r} has no length", "Read it with x[()].")
        if isinstance(length := self._first_extent(), Value):
            raise CompileError(
                f"the length of {self!r} is known only at run time, and Python needs it now",
                "Write x.shape[0] for len(x), or if this line is in a helper, put @nv.func on it.",
            )
        return operator.index(length)

    def __iter__(self) -> Iterator[Any]:
        if self.ndim and self._extents[0] is None:
            raise CompileError(
                f"the length of {self!r} is known only at run time",
                "Loop over it, or over range(len(x)), with a `for` statement.",
            )
        rows = self._resized((len(self), *self.shape[1:]))._with(extents=self._extents)
        return map(rows.__getitem__, range(len(rows)))

    def _first_extent(self) -> Any:
        """For Python itself, which unpacks or unrolls a slice only by its static length."""
        if (extent := self._extents[0]) is None:
            return self.shape[0]
        self._require_length(0, extent)
        return extent


def require_tensor(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise CompileError(
            f"{what} must be a tensor, and is {values.describe(value)}",
            "Pass the array or a slice of it; x.at(i) is a view of one element.",
        )
    return value
