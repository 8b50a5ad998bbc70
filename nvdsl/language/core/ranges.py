"""What a run-time loop iterates over, and the mark that unrolls a loop instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol, TypeVar, overload

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.trace import tracing
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import ceil_div, maximum, where
from nvdsl.language.core.conversion import integer, static_integer
from nvdsl.language.core.values import Value
from nvdsl.language.memory.tensors import Tensor

T = TypeVar("T")

MAX_UNROLL = 10_000


def counter_itself(counter: Any) -> Any:
    return counter


@dataclass(frozen=True, eq=False)
class Range:
    """A `range` whose bounds may be run-time values."""

    start: Any
    stop: Any
    step: Any = 1
    #: Makes the loop's variable from its counter.
    item: Callable[[Any], Any] = counter_itself
    unroll_factor: int | None = None
    #: A type that holds both bounds. Counting in 32 bits saves instructions in every iteration.
    counter_type: types.DType = types.i64

    @property
    def length(self) -> Any:
        distance = where(self.step > 0, self.stop - self.start, self.start - self.stop)
        return maximum(ceil_div(distance, abs(self.step)), 0)

    def __reversed__(self) -> Any:
        last = self.start + (self.length - 1) * self.step
        return replace(self, start=last, stop=self.start - self.step, step=-self.step)

    def nth(self, position: Any) -> Any:
        return self.item(self.start + position * self.step)

    def enumerated(self, first: Any) -> Range:
        return Range(0, self.length, 1, lambda n: (first + n, self.nth(n)))

    def __bool__(self) -> NoReturn:
        raise CompileError(
            "whether this range is empty is known only at run time", "Test its len()."
        )

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError(
            "a range with run-time bounds cannot be compared", "Compare the bounds themselves."
        )

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "this range's length is known only at run time",
            "Loop over it with a `for` statement, or make its bounds compile-time values.",
        )


class Cursor(Protocol):
    """One loop's way through a `RunTimeIterable`."""

    def item(self) -> Any:
        """Traced at the start of each iteration."""

    def advance(self) -> Any:
        """Traced at the end of each iteration: whether there is another."""


class RunTimeIterable:
    """Has at least one item, and finds out only at run time whether another follows."""

    def _start(self) -> Cursor:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise CompileError(
            f"the length of {self!r} is known only at run time",
            "Loop over it directly with a `for` statement, in a kernel or an @nv.func.",
        )


def make_range(*bounds: Any) -> Any:
    if not any(isinstance(bound, Value) for bound in bounds):
        return range(*bounds)
    given = [integer(bound, "a bound of range()") for bound in bounds]
    if len(given) > 3 or (len(given) == 3 and isinstance(given[2], int) and given[2] == 0):
        raise CompileError(
            "range() takes a start, a stop and a step that is not 0", "Correct the call."
        )
    loop = Range(0, *given) if len(given) == 1 else Range(*given)
    narrow = (dtype for dtype in (types.i32, types.u32) if all(_holds(dtype, b) for b in bounds))
    return replace(loop, counter_type=next(narrow, types.i64))


def _holds(dtype: types.DType, bound: Any) -> bool:
    if isinstance(bound, Value):
        return bool(np.can_cast(bound.dtype._numpy, dtype._numpy))
    return types.fits(int(bound), dtype)


def as_run_time_range(iterable: Any) -> Range | None:
    if isinstance(iterable, range):
        return Range(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Tensor) and iterable.ndim:
        return Range(0, iterable.shape[0], 1, iterable.__getitem__)
    return iterable if isinstance(iterable, Range) else None


def of_run_time_length(iterable: Any) -> Range | None:
    """The loop over an iterable that Python itself cannot go through."""
    has_length = isinstance(iterable, range) or (
        isinstance(iterable, Tensor) and iterable.ndim and not isinstance(iterable.shape[0], Value)
    )
    return None if has_length else as_run_time_range(iterable)


@overload
def unroll(iterable: Iterable[T], factor: int | None = None) -> Iterable[T]: ...
@overload
def unroll(iterable: T) -> T: ...
def unroll(iterable: Any, factor: int | None = None) -> Any:
    """Unrolls a loop, as CUDA's `#pragma unroll` does.

    In `for i in nv.unroll(range(4))`, `i` is a Python int, so it can index a tuple or a vector.
    Outside a kernel the call gives its argument back.

    Args:
        iterable: What a `for` goes through, or the condition of a `while`. Without `factor`, the
            number of iterations is known at compile time.
        factor: Keeps a loop over a `range` or a tensor a run-time one, and repeats its body so many
            times: 1 to 1,024, known at compile time.

    Limits:
        A loop is unrolled at most 10,000 times, and a trace has at most 100,000 operations.
    """
    if tracing() is None:
        return iterable
    if factor is not None:
        loop = as_run_time_range(iterable)
        if loop is None:
            raise CompileError(
                "only a range or a tensor is unrolled by a factor", "Leave the factor out."
            )
        return replace(loop, unroll_factor=static_integer(factor, "the factor", 1, 1024))
    if isinstance(iterable, range) and len(iterable) > MAX_UNROLL:
        raise too_long(f"{len(iterable):,}")
    if isinstance(iterable, Value) and not iterable._layout:
        raise CompileError(
            "an unrolled loop's condition must be known at compile time", "Leave nv.unroll out."
        )
    unrolled: Iterator[Any] = iter(iterable) if hasattr(iterable, "__iter__") else iterable
    return unrolled


def too_long(count: str) -> CompileError:
    return CompileError(
        f"this unrolls a loop {count} times, and the limit is {MAX_UNROLL:,}",
        "Use a plain `for i in range(n)`, which stays a loop.",
    )
