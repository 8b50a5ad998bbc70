"""Moving a short row between memory and a vector, with the widest accesses that are aligned."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import either
from nvdsl.ir.trace import current
from nvdsl.language.core import values
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.values import Value, VectorLayout, raw, wrap

if TYPE_CHECKING:
    from nvdsl.language.memory.tensors import Tensor

MAX_VECTOR_LENGTH = 256


def chunks(row: Tensor) -> list[tuple[int, int]]:
    """The widest accesses, as (first element, count), that cover a one-dimensional view."""
    if row.ndim != 1:
        raise CompileError(
            f"this reads or writes all of {row!r} at once, which only a row allows",
            "Take it a row at a time, with `for row in x` or as in x[i, j : j + 4].",
        )
    if isinstance(row.shape[0], Value):
        raise CompileError(
            "this slice's length is not known at compile time",
            "Write it as x[a : a + 4], with a constant after the plus, or loop over its elements.",
        )
    length = static_integer(row.shape[0], "the vector's length", 1, MAX_VECTOR_LENGTH)
    widest = row._alignment() // row.dtype.itemsize if row._is_contiguous(0) else 1
    found, first = [], 0
    while first < length:
        count = min(widest, 1 << (length - first).bit_length() - 1)
        found.append((first, count))
        first += count
    return found


def _by_alignment(row: Tensor, move: Callable[[Tensor], list[Any]], kinds: list[Any]) -> list[Any]:
    """A start that may have counted from the end is tested, so the usual accesses stay wide."""
    aligned = row._as_usually_aligned() if current().target else row
    if chunks(aligned) == chunks(row):
        return move(row)
    is_aligned = raw(row._offset % aligned._alignment() == 0)
    return either(is_aligned, lambda: move(aligned), lambda: move(row), kinds)


def load(row: Tensor, cache: str | None) -> Any:
    layout = VectorLayout(sum(count for _, count in chunks(row)))

    def read(view: Tensor) -> list[Any]:
        parts = [view._read([first], n if n > 1 else None, cache) for first, n in chunks(view)]
        if len(parts) == 1 and parts[0]._layout:
            return [raw(parts[0])]
        scalars = [scalar for part in parts for scalar in values.elements(part)]
        return [raw(values.from_elements(scalars, layout))]

    (loaded,) = _by_alignment(row, read, [values.mlir_type(row.dtype, layout)])
    return wrap(loaded, row.dtype, layout)


def store(row: Tensor, value: Any, cache: str | None) -> None:
    """`row` may also be one element."""
    layout = VectorLayout(sum(count for _, count in chunks(row))) if row.ndim else None
    if value._layout not in (None, layout):
        raise CompileError(
            f"this stores {values.describe(value)} in {row!r}",
            "Give both one length.",
        )
    if not row.ndim:
        row._write([], value, cache)
        return
    vector = values.broadcast(value, layout)

    def write(view: Tensor) -> list[Any]:
        for first, n in chunks(view):
            view._write([first], vector[first : first + n] if n > 1 else vector[first], cache)
        return []

    _by_alignment(row, write, [])
