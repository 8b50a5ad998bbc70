"""Moving a short row between memory and a vector, with the widest accesses that are aligned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, either
from nvdsl.ir.trace import current
from nvdsl.language.core import values
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.types import f32
from nvdsl.language.core.values import MAX_VECTOR_LENGTH, Value, VectorLayout, raw, wrap
from nvdsl.language.memory.buffers import LoadHint, StoreHint

if TYPE_CHECKING:
    from nvdsl.language.memory.tensors import Tensor


def length_of(row: Tensor, length: Any) -> int:
    """Checks that a view is a row, and that a vector can have this length."""
    if row.ndim != 1:
        raise CompileError(
            f"this reads or writes all of {row!r} at once, which only a row allows",
            "Take it a row at a time, with `for row in x` or as in x[i, j : j + 4]. Threads move a "
            "tile together with nv.copy, nv.fill or nv.load_fragment.",
        )
    if length is None:
        raise CompileError(
            "this slice is empty, or its length is not known at compile time",
            "Write it as x[a : a + 4], with a constant after the plus, or loop over its elements.",
        )
    return static_integer(length, "the vector's length", 1, MAX_VECTOR_LENGTH)


def _layout_of(row: Tensor) -> VectorLayout | None:
    return VectorLayout(length_of(row, row._extents[0])) if row.ndim else None


def fitted(value: Value, row: Tensor, what: str) -> Any:
    """A number or a vector, with the shape of a row or of one element."""
    if value._layout not in (None, layout := _layout_of(row)):
        raise CompileError(f"{what} {values.describe(value)} in {row!r}", "Give both one length.")
    return values.broadcast(value, layout)


def joined(parts: Sequence[Value]) -> Any:
    """One vector of the elements of these numbers and vectors."""
    if len(parts) == 1 and parts[0]._layout:
        return parts[0]
    scalars = [scalar for part in parts for scalar in values.elements(part)]
    return values.from_elements(scalars, VectorLayout(len(scalars)))


def chunks(row: Tensor) -> list[tuple[int, int]]:
    """The widest accesses, as (first element, count), that cover a one-dimensional view."""
    length = length_of(row, row._extents[0])
    widest = row._alignment() // row.dtype.itemsize if row._is_contiguous(0) else 1
    found, first = [], 0
    while first < length:
        count = min(widest, 1 << (length - first).bit_length() - 1)
        found.append((first, count))
        first += count
    return found


def _may_be_wider(row: Tensor) -> bool:
    return bool(current().target) and chunks(row._as_usually_aligned()) != chunks(row)


def _by_alignment(row: Tensor, move: Callable[[Tensor], list[Any]], kinds: list[Any]) -> list[Any]:
    """A start that may have counted from the end is tested, so the usual accesses stay wide."""
    if not _may_be_wider(row):
        return move(row)
    aligned = row._as_usually_aligned()
    is_aligned = raw(row._offset % aligned._alignment() == 0)
    return either(is_aligned, lambda: move(aligned), lambda: move(row), kinds)


def load(row: Tensor, cache: LoadHint | None) -> Any:
    """`row` may also be one element."""
    if (layout := _layout_of(row)) is None:
        return row._read([], cache=cache)

    def read(view: Tensor) -> list[Any]:
        parts = [view._read([first], n if n > 1 else None, cache) for first, n in chunks(view)]
        vector = raw(joined(parts))
        if view is row and row.dtype == f32 and _may_be_wider(row):
            # Where f32x2 exists, LLVM would make one unaligned load of this and the wide one.
            return assembly("", "=f,0", [vector], [vector.type], pure=True)
        return [vector]

    (loaded,) = _by_alignment(row, read, [values.mlir_type(row.dtype, layout)])
    return wrap(loaded, row.dtype, layout)


def store(row: Tensor, value: Value, cache: StoreHint | None) -> None:
    """`row` may also be one element."""
    vector = fitted(value, row, "this stores")
    if not row.ndim:
        row._write([], vector, cache)
        return

    def write(view: Tensor) -> list[Any]:
        for first, n in chunks(view):
            view._write([first], vector[first : first + n] if n > 1 else vector[first], cache)
        return []

    _by_alignment(row, write, [])
