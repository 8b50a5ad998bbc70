"""Loads and stores of a short row that leave some of its elements alone.

With every element on, the access is the plain one, as wide as the alignment allows. PTX masks no
part of a vector access, so otherwise the elements go one at a time.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.builder import create, emit, integer_attribute
from nvdsl.ir.trace import current
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import logical_not, maximum, where
from nvdsl.language.core.bounds import at_least
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conditions import all_of, when
from nvdsl.language.core.conversion import convert, for_fill, integer, raw_index
from nvdsl.language.core.values import Value, Vector, VectorLayout, describe, raw, wrap
from nvdsl.language.memory import vector_access

if TYPE_CHECKING:
    from nvdsl.language.memory.tensors import Tensor


class MaskedRow:
    """The elements of a row, or the one element, that `mask` has on and `clip` has not cut off."""

    def __init__(self, view: Tensor, mask: Any, clip: bool) -> None:
        self._layout = VectorLayout(_length(view)) if view.ndim else None
        mask = _checked_mask(mask, self._layout)
        #: One condition for the whole row, and one for each of its elements.
        self._is_on: Any = True if isinstance(mask, Vector) else mask
        self._elements = mask if isinstance(mask, Vector) else None
        #: How many elements are in range, where that may be fewer than all.
        self._count: Any = None
        each = [] if self._elements is None else list(self._elements)
        is_wanted = functools.reduce(operator.or_, each) if each else self._is_on
        if clip:
            require_unwrapped(view, 0, is_wanted)
            self._is_on = all_of([self._is_on, view._subscript.is_in_range()])
        row = view._excused(True if clip else logical_not(is_wanted))
        self._is_whole = all_of([self._is_on, *each])
        if self._layout and not at_least(count := view.shape[0], length := self._layout.length):
            if clip:
                self._count = count
                self._is_whole = all_of([self._is_whole, count == length])
            else:
                ends = [where(on, number + 1, 0) for number, on in enumerate(each)]
                needed = functools.reduce(maximum, ends or [where(self._is_on, length, 0)])
                remedy = (
                    "Mask off what lies past the axis. A negative start counts from the end, so "
                    "start at 0 or later."
                )
                row._require_length(0, needed, remedy, exactly=False)
        self._row = row._resized([self._layout.length] if self._layout else [])

    def load(self, fill: Any, cache: Any) -> Any:
        row = self._row
        fill = vector_access.fitted(for_fill(fill, row.dtype), row, "this fills with")

        def one(number: int, is_on: Any, other: Any) -> Any:
            return when(is_on, lambda: row._read([number], cache=cache), like=other)

        def in_part() -> Any:
            mask = self._mask()
            if not self._has_masked_ops(cache):
                return vector_access.joined(list(map(one, range(len(mask)), mask, fill)))
            stored, parts = convert(fill, types.storage_dtype(row.dtype)), []
            for run, operands in self._runs(mask):
                other = stored[run]
                loaded = emit(
                    "vector.maskedload", [*operands, raw(other)], raw(other).type, **_aligned(row)
                )
                parts.append(wrap(loaded, other.dtype, other._layout))
            return convert(vector_access.joined(parts), row.dtype)

        return when(
            self._is_whole,
            lambda: row.load(cache=cache),
            in_part if self._is_partial else None,
            fill,
        )

    def store(self, value: Value, cache: Any) -> None:
        row = self._row
        value = vector_access.fitted(value, row, "this stores")

        def in_part() -> None:
            mask = self._mask()
            if not self._has_masked_ops(cache):
                for i, (on, scalar) in enumerate(zip(mask, values.elements(value), strict=True)):
                    when(on, functools.partial(row._write, [i], scalar, cache))
                return
            row._memory.storage.mark("written")
            stored = convert(value, types.storage_dtype(row.dtype))
            for run, operands in self._runs(mask):
                create("vector.maskedstore", [*operands, raw(stored[run])], **_aligned(row))

        when(
            self._is_whole,
            lambda: row.store(value, cache=cache),
            in_part if self._is_partial else None,
        )

    @property
    def _is_partial(self) -> bool:
        """Whether some elements may be on while others are off."""
        return self._is_on is not False and not (self._elements is None and self._count is None)

    def _mask(self) -> Any:
        """Built where it is used, off the usual path."""
        masks = [] if self._elements is None else [self._elements]
        if self._count is not None:
            kind = values.mlir_type(types.bool_, self._layout)
            inside = emit("vector.create_mask", [raw_index(self._count)], kind)
            masks.append(wrap(inside, types.bool_, self._layout))
        return all_of([*masks, self._is_on])

    def _has_masked_ops(self, cache: Any) -> bool:
        """MLIR's take no cache operator, and would keep a local array out of registers."""
        in_kernel, row = current().target is not None, self._row
        return in_kernel and row._is_contiguous(0) and row._memory.space != "local" and not cache

    def _runs(self, mask: Any) -> list[tuple[slice, list[Any]]]:
        """Each run of neighbours, with a masked op's memref, indices and mask."""
        row = self._row
        runs = vector_access.chunks(row) if row._shared_layout else [(0, len(mask))]
        found = []
        for first, count in runs:
            (buffer, indices), run = row._memref_at([first], count), slice(first, first + count)
            found.append((run, [buffer, *indices, raw(mask[run])]))
        return found


def _aligned(row: Tensor) -> dict[str, Any]:
    """Only to an element. Told more, LLVM may load the whole vector."""
    return {"alignment": integer_attribute(row.dtype.itemsize)}


def _length(row: Tensor) -> int:
    """What the slice says, also where the axis is known at compile time to end sooner."""
    part = row._subscript.slices.get(0, slice(None))
    ends = 0 if part.start is None else part.start, part.stop
    if (step := part.step or 1) < 0:
        raise CompileError(
            "a masked slice cannot run backwards", "Slice forwards, and reverse with v[::-1]."
        )
    if all(isinstance(end, int | np.integer) and end >= 0 for end in ends):
        return vector_access.length_of(row, -((int(ends[0]) - int(ends[1])) // step))
    return vector_access.length_of(row, row._extents[0])


def _checked_mask(mask: Any, layout: VectorLayout | None) -> Any:
    if mask is None or isinstance(mask, bool | np.bool_):
        return mask is None or bool(mask)
    if isinstance(mask, Value) and mask.dtype is types.bool_ and mask._layout in (None, layout):
        return mask
    each = f", or {layout} of them, as nv.arange(i, i + {layout.length}) < n is" if layout else ""
    raise CompileError(f"the mask is {describe(mask)}", f"Give one bool{each}.")


def require_unwrapped(row: Tensor, axis: int, is_wanted: Any = True) -> None:
    """`x[-1:7]` is empty in Python, so clipping would quietly skip all of a row's first vector."""
    part = row._subscript.slices.get(axis, slice(None))
    if not isinstance(part.start, Value) or part.stop is None:
        return
    if not (at_least(part.start, 0) and at_least(part.stop, part.start)):
        start, stop = (integer(end, "a slice's bound") for end in (part.start, part.stop))
        name = row._memory.storage.name
        check(
            (start <= stop) & ((start >= 0) | (stop < 0)) | logical_not(is_wanted),
            f"{OUT_OF_BOUNDS} in a clipped slice{f' of `{name}`' * bool(name)}, of which one bound "
            "counts from the end or has wrapped: it is {}:{}",
            "A slice is clipped only at the end of its axis. Start it at 0 or later.",
            *(start, stop),
            buffer=name or None,
        )
