"""What a subscript selects along each axis of a tensor."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from nvdsl.errors import CompileError
from nvdsl.language import forms, types
from nvdsl.language.arithmetic import ceil_div, maximum, require
from nvdsl.language.conversion import convert, integer, static_integer
from nvdsl.language.tracing import current
from nvdsl.language.values import Value, form_of

#: Starts the message of a failed bounds check, by which a launch tells it from a user's assert.
OUT_OF_BOUNDS = "index out of bounds"


class Selection(NamedTuple):
    start: Any
    #: None where an integer index removes the axis.
    length: Any
    step: int = 1


def bounds_are_checked_by_default() -> bool:
    return os.environ.get("NVDSL_CHECK_BOUNDS", "0") not in ("", "0")


def expand(subscript: Any, rank: int) -> list[Any]:
    """One entry for each axis, with a None wherever a new axis goes."""
    parts = list(subscript) if isinstance(subscript, tuple) else [subscript]
    given = sum(part is not None and part is not ... for part in parts)
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    if given > rank or len(ellipses) > 1:
        raise CompileError(
            f"the tensor has {rank} {'axis' if rank == 1 else 'axes'}, and got {given} indices",
            "Give one index for each axis.",
        )
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (rank - given)
    return parts


def select(part: Any, size: Any, axis: int) -> Selection:
    if isinstance(part, slice):
        return _select_slice(part, size, axis)
    if isinstance(part, bool) or getattr(part, "dtype", None) is types.bool_:
        raise CompileError(
            "an index is a bool, which NumPy reads as a mask", "Convert it with int(...)."
        )
    index = integer(part, "an index")
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise CompileError(
            f"index {index} is out of range for axis {axis}, which has {size} elements",
            "Correct the index, or the tensor's shape.",
        )
    index = _from_end(index, size)
    _check(index, 1, size, axis)
    return Selection(index, None)


def _from_end(index: Any, size: Any) -> Any:
    return size + index if isinstance(index, int) and index < 0 else index


def _select_slice(part: slice, size: Any, axis: int) -> Selection:
    step = 1 if part.step is None else static_integer(part.step, "a slice's step", -(2**62))
    if step == 0:
        raise CompileError("a slice's step is 0", "Use any other step.")
    ends = [
        None if end is None else integer(end, "a slice's bound") for end in (part.start, part.stop)
    ]
    if not any(isinstance(known, Value) for known in (*ends, size)):
        chosen = range(size)[ends[0] : ends[1] : step]
        return Selection(chosen.start, len(chosen), step)
    if step == 1 and ends[0] is None and ends[1] is None:
        return Selection(0, size)
    defaults = (0, size) if step > 0 else (size - 1, -1)
    start, stop = (
        d if e is None else _from_end(e, size) for e, d in zip(ends, defaults, strict=True)
    )
    # Taken before any conversion to i64, which would hide that the two ends are related.
    first, last = (
        given if isinstance(given, Value) else end
        for given, end in zip((part.start, part.stop), (start, stop), strict=True)
    )
    difference = forms.add(form_of(last), forms.scale(form_of(first), -1))
    distance = stop - start if difference.terms else difference.constant
    length = maximum(ceil_div(distance if step > 0 else -distance, abs(step)), 0)
    if _is_checked():
        reach = (length - 1) * abs(step) + 1
        _check(start if step > 0 else start - reach + 1, reach, size, axis, unless=length == 0)
    return Selection(start, length, step)


def _is_checked() -> bool:
    target = current().target
    return target is None or target.check_bounds


def _check(start: Any, length: Any, size: Any, axis: int, unless: Any = False) -> None:
    if _is_checked():
        start = convert(start, types.i64)
        require((start >= 0) & (start <= size - length) | unless, f"{OUT_OF_BOUNDS} on axis {axis}")
