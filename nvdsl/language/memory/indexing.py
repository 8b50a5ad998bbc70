"""What a subscript selects along each axis of a tensor, as in NumPy.

Counting from the end, clamping and checking are each left out where the range analysis shows that
they would change nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.language.core import affine, types
from nvdsl.language.core.arithmetic import ceil_div, maximum, minimum, where
from nvdsl.language.core.bounds import MAX_SIZE, at_least, counts_from_start, equals
from nvdsl.language.core.checks import OUT_OF_BOUNDS, Emitted, check
from nvdsl.language.core.conditions import all_of
from nvdsl.language.core.conversion import convert, integer, static_integer
from nvdsl.language.core.values import Value, Vector, describe, expr_of

_REMEDY = "Check the index against the size, and guard the threads that fall outside."


class Axis(NamedTuple):
    size: Any
    #: The size that it has unless a slice was clamped; None if that is not known at compile time.
    extent: int | None
    number: int
    #: Of the array or the allocation.
    name: str

    def __str__(self) -> str:
        return f"axis {self.number}" + f" of `{self.name}`" * bool(self.name)


class Selection(NamedTuple):
    start: Any
    #: None where an integer index removes the axis.
    length: Any = None
    step: int = 1
    #: The length unless the slice is clamped, if that is known at compile time.
    extent: int | None = None
    #: What divides `start` unless it was counted from the end or clamped at run time.
    multiple: int | None = None
    check: Emitted | None = None


class Subscript:
    """What made a view. A masked access waives its checks, and a later use makes them again."""

    def __init__(self, checks: Iterable[Emitted] = ()) -> None:
        #: By the view's axes, the slices as they were written.
        self.slices: dict[int, slice] = {}
        self._checks = list(checks)
        self._state: Literal["unused", "relied on", "waived"] = "unused"

    def is_in_range(self) -> Any:
        return all_of(each.holds for each in self._checks)

    def use(self, excused: Any = False) -> None:
        """Its indices must be in range here, unless `excused` is true."""
        if self._state == "unused":
            self._state = "relied on" if excused is False else "waived"
            for each in self._checks if self._state == "waived" else ():
                each.operation.erase()
        if self._state == "waived" and excused is not True:
            for each in self._checks:
                check(each.holds | excused, *each.arguments, buffer=each.buffer)


def parts_of(subscript: Any) -> tuple[Any, ...]:
    return subscript if isinstance(subscript, tuple) else (subscript,)


def expand(subscript: Any, rank: int, what: str = "tensor") -> list[Any]:
    """One entry for each axis, with a None wherever a new axis goes."""
    parts = list(parts_of(subscript))
    given = sum(part is not None and part is not ... for part in parts)
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    if given > rank or len(ellipses) > 1:
        raise CompileError(
            f"the {what} has {rank} {'axis' if rank == 1 else 'axes'}, and got {given} indices",
            "Give one index for each axis.",
        )
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (rank - given)
    return parts


def select(part: Any, axis: Axis) -> Selection:
    return _select_slice(part, axis) if isinstance(part, slice) else _select_index(part, axis)


def _require_scalar(part: Any) -> None:
    if isinstance(part, Value) and part._layout:
        raise CompileError(
            f"an index is {describe(part)}, and must be one integer",
            "Read one element at a time, as in nv.vector([x[i] for i in indices])."
            if isinstance(part, Vector)
            else "A fragment of indices gives no view. Read or write x[indices] itself.",
        )
    if isinstance(part, list) or getattr(part, "ndim", None):
        raise CompileError(
            f"an index is {describe(part)}, and must be one integer",
            "Read one element at a time, as in x[indices[i]].",
        )
    if isinstance(part, bool | np.bool_) or getattr(part, "dtype", None) is types.bool_:
        raise CompileError(
            "an index is a bool, which NumPy reads as a mask", "Convert it with int(...)."
        )


def _select_index(part: Any, axis: Axis) -> Selection:
    _require_scalar(part)
    index, size = integer(part, "an index"), axis.size
    if isinstance(index, int):
        most = size if isinstance(size, int) else MAX_SIZE
        if not -most <= index < most:
            elements = f", which has {most} elements" * (most != MAX_SIZE)
            raise CompileError(
                f"index {index} is out of range for axis {axis.number}{elements}",
                "Correct the index, or the tensor's shape.",
            )
        part, start = index, size + index if index < 0 else index
        if isinstance(size, int):
            return Selection(start)
        multiple = expr_of(start if axis.extent is None else index % axis.extent).multiple
    else:
        start = index if counts_from_start(part, size) else where(index < 0, index + size, index)
        multiple = expr_of(index).multiple
    if at_least(start, 0) and at_least(size, start, by=1):
        return Selection(start, multiple=multiple)
    cause = f"{OUT_OF_BOUNDS} on {axis}: the index is {{}}, and the size is {{}}"
    inside = convert(start, types.u64) < convert(size, types.u64)
    emitted = check(inside, cause, _REMEDY, part, size, buffer=axis.name or None)
    return Selection(start, multiple=multiple, check=emitted)


def _select_slice(part: slice, axis: Axis) -> Selection:
    step = 1 if part.step is None else static_integer(part.step, "a slice's step", -(2**62))
    if step == 0:
        raise CompileError("a slice's step is 0", "Use any other step.")
    step = max(min(step, MAX_SIZE), -MAX_SIZE)
    size, ends = axis.size, [_end(end) for end in (part.start, part.stop)]
    if step == 1 and ends[0] is None and ends[1] is None:
        return Selection(0, size, 1, axis.extent)
    if not any(isinstance(known, Value) for known in (*ends, size)):
        chosen = range(size)[ends[0] : ends[1] : step]
        return Selection(max(chosen.start, 0), len(chosen), step, len(chosen))
    usual_size = size if axis.extent is None else axis.extent
    extent, multiple = _unclamped(ends[0], ends[1], step, usual_size)
    # The slice runs from `low` up to `high`, or else from `high` down to `low`. If `low` is past
    # the axis, the slice is empty, so only `high` needs a ceiling.
    floor, (low, high) = (0, ends) if step > 0 else (-1, ends[::-1])
    ceiling = size + floor
    high = ceiling if high is None else _lesser(_from_end(_signed(high), size, floor), ceiling)
    start = bottom = floor if low is None else _from_end(low, size, floor)
    if (signed := _signed(low)) is not low:
        bottom = signed
    start, distance = start if step > 0 else high, high - bottom
    if extent is not None and equals(distance, extent * abs(step)):
        return Selection(start, extent, step, extent, multiple)
    length = _greater(distance, 0)
    length = ceil_div(length, abs(step)) if abs(step) > 1 else length
    return Selection(start, length, step, extent, multiple)


def _end(end: Any) -> Any:
    """A slice's bound, in its own type."""
    if end is None or isinstance(position := integer(end, "a slice's bound"), Value):
        return end
    return max(min(position, MAX_SIZE), -MAX_SIZE - 1)


def _unclamped(start: Any, stop: Any, step: int, size: Any) -> tuple[int | None, int]:
    """A slice's length if its text shows that, as in `a : a + 4`, and what divides its start."""
    if not any(isinstance(known, Value) for known in (start, stop, size)):
        chosen = range(size)[start:stop:step]
        return len(chosen) or None, expr_of(chosen.start).multiple

    def position(end: Any, default: affine.AffineExpr) -> affine.AffineExpr:
        if isinstance(end, int) and end < 0:
            return affine.add(expr_of(size), expr_of(end))
        return default if end is None else expr_of(end)

    edges = (expr_of(0), expr_of(size)) if step > 0 else (position(-1, expr_of(0)), expr_of(-1))
    first, last = map(position, (start, stop), edges)
    distance = affine.subtract(last, first)
    length = 0 if distance.terms else -(-distance.constant // step)
    # x[a : a - 1] is not always empty: at a = 0 its stop counts from the end.
    return length if length > 0 else None, first.multiple


def _signed(end: Any) -> Any:
    """A u64 that would be negative as an i64 lies past every axis."""
    if getattr(end, "dtype", None) is not types.u64 or at_least(MAX_SIZE, end):
        return end
    return convert(minimum(end, MAX_SIZE), types.i64)


def _from_end(end: Any, size: Any, floor: int) -> Any:
    """A slice's bound as a position, which is at least `floor`."""
    position = integer(end, "a slice's bound")
    if at_least(end, 0):
        return position
    counted = _greater(position + size, floor)
    return counted if isinstance(end, int) else where(position < 0, counted, position)


def _lesser(position: Any, ceiling: Any) -> Any:
    if at_least(ceiling, position):
        return position
    return ceiling if at_least(position, ceiling) else minimum(position, ceiling)


def _greater(position: Any, floor: int) -> Any:
    return position if at_least(position, floor) else maximum(position, floor)
