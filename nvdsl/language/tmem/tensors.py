"""`nv.tensor_memory`: matrices in tensor memory, and views of their columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from numpy.typing import DTypeLike
from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir.trace import assigned_name
from nvdsl.language.core import types
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import choice, convert, static_integer, truth
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.core.signatures import Number
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, multiple_of
from nvdsl.language.fragments import tiles
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.indexing import Axis, expand, select
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.accumulators import Product
from nvdsl.language.target import device_target
from nvdsl.language.tmem import access
from nvdsl.language.tmem.allocation import COLUMN_BITS, LANES, allocation, as_pointer, reserve

#: Each matrix starts on a multiple of so many columns, as tcgen05.cp's 128 bits need.
_ALIGNMENT = 4


class TensorMemory(PytreeNode):
    """A matrix in Blackwell's tensor memory (TMEM), or several stages of one.

    It comes from `nv.tensor_memory` or an `nv.AccumulatorPipeline`.

    - `t[stage]` is one matrix, and `t[:, n : n + 32]` some of its columns. `stage` and `n` may be
      run-time values.
    - `t += a @ b` and `t[...] = a @ b` are `TensorMemory.add`.
    - `t[...] = f` is `TensorMemory.store`.
    - `t @ b` is a product whose left operand it is.

    Limits:
        Rows cannot be sliced, and a slice is whole columns of 32 bits. There is no other
        arithmetic.

    GPUs:
        sm_100, sm_103 and sm_110, on an `a` or `f` target.
    """

    _not_a_number = "Read it into a fragment with .load()."

    def __init__(
        self, shape: tuple[int, ...], dtype: DType, stage_columns: int, column: int | Scalar
    ) -> None:
        self.shape = shape
        """Its stages if it has any, its rows and its columns, known at compile time."""
        self.dtype = dtype
        """The `nv.DType` of its elements."""
        #: In 32-bit columns: from one stage to the next, and from the allocation's start.
        self._stage_columns, self._column = stage_columns, column

    @property
    def ndim(self) -> int:
        """2, or with stages 3."""
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype} in tensor memory"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return (self.shape, self.dtype, self._stage_columns), [self._column]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        shape, dtype, stage_columns = fixed
        return cls(shape, dtype, stage_columns, parts[0])

    def _address(self) -> Scalar:
        return allocation().base + convert(self._column, types.u32)

    def _pointer(self, column: int = 0) -> Any:
        """Of a 32-bit column, as nvvm's ops take it."""
        return as_pointer(self._address() + column)

    def _matrix(self) -> tuple[int, int]:
        if self.ndim != 2:
            raise CompileError(f"{self!r} is several matrices", "Choose one, as in t[stage].")
        return self.shape[0], self.shape[1]

    # Views

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[TensorMemory]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, subscript: Any) -> TensorMemory:
        parts = expand(subscript, self.ndim, "tensor in tensor memory")
        if len(parts) != self.ndim or not self._is_sliced_by_columns(parts):
            raise CompileError(
                f"{self!r} has a view of one stage or of neighbouring columns, and of nothing else",
                "Write t[stage] or t[:, a:b], and index the fragment that .load() gives.",
            )
        shape, column = self.shape, self._column
        if self.ndim == 3 and not isinstance(parts[0], slice):
            stage = select(parts[0], Axis(shape[0], shape[0], 0, "")).start
            shape, column = shape[1:], column + stage * self._stage_columns
        start, count = self._columns_of(parts[-1])
        return TensorMemory((*shape[:-1], count), self.dtype, self._stage_columns, column + start)

    def _is_sliced_by_columns(self, parts: list[Any]) -> bool:
        *stage, rows, columns = parts
        whole = [rows, *(part for part in stage if isinstance(part, slice))]
        return (
            all(isinstance(part, slice) for part in (*whole, columns))
            and all(part.start is part.stop is part.step is None for part in whole)
            and columns.step is None
        )

    def _columns_of(self, part: slice) -> tuple[int | Scalar, int]:
        """The first 32-bit column of a slice, and its number of elements."""
        size, packed = self.shape[-1], COLUMN_BITS // self.dtype.bits
        chosen = select(part, Axis(size, size, self.ndim - 1, ""))
        if not chosen.extent:
            raise CompileError(
                f"this slice of {self!r} is empty, or its length is known only at run time",
                "Write it as t[:, n : n + 32].",
            )
        if not isinstance(chosen.length, int):
            check(
                chosen.length == chosen.extent,
                f"{OUT_OF_BOUNDS} in tensor memory: {chosen.extent} of {size} columns from {{}}",
                "Keep the slice within the tensor.",
                chosen.start,
            )
        if (chosen.multiple or multiple_of(chosen.start)) % packed or chosen.extent % packed:
            raise CompileError(
                f"a column of tensor memory holds {packed} of {self.dtype}, and this slice may "
                "cut through one",
                f"Start and end it on multiples of {packed}; nv.assume_multiple states what the "
                "compiler cannot see.",
            )
        return chosen.start // packed, chosen.extent

    def view(self, dtype: DTypeLike) -> TensorMemory:
        """The same columns as another type. As in NumPy, a narrower one has more to a row.

        Args:
            dtype: A type of 8, 16 or 32 bits.
        """
        element = _element_type(dtype)
        shape = *self.shape[:-1], self.shape[-1] * self.dtype.bits // element.bits
        return TensorMemory(shape, element, self._stage_columns, self._column)

    # Registers

    def load(self, layout: access.Shape | None = None) -> Fragment:
        """Reads the matrix into the calling warpgroup's registers, and waits for it: `tcgen05.ld`.

        Args:
            layout: With `"32x32b"` a thread holds a row; it needs 128 rows, and is their default.
                With `"16x256b"` and `"16x128b"` four threads share a row, which is a multiple of so
                many bits. For 64 rows the default is the first of those if the type has 32 bits,
                and else the second.

        Returns:
            An `nv.Fragment`.

        Limits:
            A whole warpgroup calls it, once it has waited for the products' commit; otherwise the
            simulator reports a `race`. A thread has 255 registers, so read a wide sum in slices.
        """
        return access.load(access.choose(layout, *self._matrix(), self.dtype), self._address())

    def store(self, value: Fragment | Number, *, wait: bool = True) -> None:
        """Writes the matrix from the calling warpgroup's registers: `tcgen05.st`.

        Args:
            value: A warpgroup's fragment, which is converted and broadcast, or one number.
            wait: If false, the store is done only once a later one of this warp has waited. Known
                at compile time.

        Limits:
            A whole warpgroup calls it. A barrier comes between it and another thread's product.
        """
        chosen = access.matching(value, *self._matrix(), self.dtype)
        fragment = tiles.fitted(value, self.dtype, chosen.layout)
        access.store(chosen, self._address(), fragment, choice(wait, "wait", (False, True)))

    def __setitem__(
        self, subscript: Any, value: Product | Fragment | TensorMemory | Number
    ) -> None:
        view = self[subscript]
        if isinstance(value, Product):
            view.add(value, overwrite=True)
        elif not isinstance(value, TensorMemory):
            view.store(value)
        elif not view._is_same(value):
            # `t[:, a:b] += a @ b` ends by assigning the view to itself.
            raise CompileError(
                "this copies from tensor memory to tensor memory",
                "Go through a warpgroup's registers: t[...] = u.load().",
            )

    def _is_same(self, other: TensorMemory) -> bool:
        alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return alike and is_same(self._column, other._column)

    # Products

    def __matmul__(self, other: Tensor) -> Product:
        self._matrix()
        return Product(self, other)

    def add(self, product: Product, *, overwrite: bool | Scalar = False) -> None:
        """Starts adding a product to the matrix, or replacing it with one: `tcgen05.mma`.

        `MBarrier.arrive_after_products`, or a pipeline's commit, tells other threads that it is
        done.

        Args:
            product: `a @ b`, where `b` is a swizzled tile in shared memory, and `a` is one too or
                is in tensor memory. f16, bf16, fp8 and f32 (as tf32, K-major) sum in f32, and i8
                and u8 in i32.
            overwrite: Whether it replaces the old value, which may be a run-time value.

        Limits:
            - One thread calls it, or one whole warp; in a pair, of the leader. Code that several
              warps may reach is refused.
            - K is a multiple of 32 bytes.
            - N is at most 256, in steps of 8. The step doubles for a pair, and again for a `b` of 8
              bits that is N-major. Integers take steps of 16 above 32, and of 32 in a pair.

        GPUs:
            sm_100, sm_103 and sm_110, on an `a` or `f` target. Integers need sm_100a or sm_110a.
        """
        if not isinstance(product, Product):
            raise CompileError(
                f"only a product is added to tensor memory, and this is {sketch(product)}",
                "Work on the fragment that .load() gives, and .store() it back.",
            )
        self._matrix()
        row = product.instruction("thread", self.dtype)
        product._require_same_tiles()
        row.issue(row, self, product.a, product.b, truth(overwrite), *product.scales)

    def __iadd__(self, product: Product) -> Self:  # type: ignore[misc]
        self.add(product)
        return self

    def _refuse_arithmetic(self, *operands: Any) -> NoReturn:
        raise CompileError(
            f"this computes with {self!r}",
            "Read it into a fragment with .load(). One thread adds a product with `+=`.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __neg__ = __bool__ = _refuse_arithmetic

    def wait(self) -> NoReturn:
        """:meta private:"""
        raise CompileError(
            "a sum in tensor memory is waited for at an mbarrier",
            "The thread that issues the products calls barrier.arrive_after_products(). A "
            "warpgroup waits at that barrier, and then calls .load().",
        )


def _element_type(dtype: DTypeLike) -> DType:
    element = types.as_dtype(dtype)
    if element is types.bool_ or COLUMN_BITS % element.bits:
        raise CompileError(
            f"tensor memory has columns of {COLUMN_BITS} bits, which cannot hold {element}",
            "Use a number of 8, 16 or 32 bits.",
        )
    return element


def tensor_memory(
    shape: tuple[int, int],
    dtype: DTypeLike = types.f32,
    *,
    stages: int | None = None,
    pair: bool = False,
) -> TensorMemory:
    """Declares a matrix in tensor memory, whose contents start undefined: `tcgen05.alloc`.

    nvdsl adds up a kernel's matrices, allocates at its start, and frees at its end. Every argument
    is known at compile time.

    Args:
        shape: 128 or 64 rows, each of which is a whole number of 32-bit columns.
        dtype: A type of 8, 16 or 32 bits. Narrower ones are packed into the columns.
        stages: Adds a first axis of so many matrices.
        pair: If true, products span a pair of blocks (`cta_group::2`), and `shape` is one block's
            share, of 128 rows. The cluster's x is even, and all the kernel's matrices say the same.

    Limits:
        It is made outside any run-time loop, in a block of whole warps. An SM has 512 columns. A
        kernel's total is rounded up to a power of two, and a block waits until so many are free.

    GPUs:
        sm_100, sm_103 and sm_110, on an `a` or `f` target.

    Example::

        total, done = nv.tensor_memory((128, 128)), nv.mbarrier()
        if nv.thread_rank == 0:
            total[...] = a @ b.T
            done.arrive_after_products()
        done.wait(0)
        total.load().store(out)
    """
    return named(assigned_name("tensor memory"), shape, dtype, stages, pair)


def named(name: str, shape: Any, dtype: DTypeLike, stages: int | None, pair: bool) -> TensorMemory:
    device_target("tensor memory", "tcgen05")
    element, allowed = _element_type(dtype), (LANES,) if pair else (LANES // 2, LANES)
    sides = shape if isinstance(shape, tuple | list) else (shape,)
    sides = tuple(static_integer(side, "a side of the shape", 1) for side in sides)
    if len(sides) != 2 or sides[0] not in allowed or sides[1] * element.bits % COLUMN_BITS:
        raise CompileError(
            f"tensor memory cannot hold {'x'.join(map(str, sides))} of {element}"
            + " in each block of a pair" * bool(pair),
            f"Give it {' or '.join(map(str, allowed))} rows, each of whole 32-bit columns. For "
            "more rows, pass stages=, and give each stage its own.",
        )
    outer = () if stages is None else (static_integer(stages, "stages", 1),)
    columns = -(-sides[1] * element.bits // COLUMN_BITS // _ALIGNMENT) * _ALIGNMENT
    first = reserve(name, columns * (stages or 1), choice(pair, "pair", (False, True)))
    return TensorMemory((*outer, *sides), element, columns, first)
