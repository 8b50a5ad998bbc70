"""One row, as an operation such as softmax sees it, whichever kernel holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import nvdsl as nv

WARP = 32


class Row:
    """The part of one row that a block holds, of each of the operation's inputs.

    A term or a result is a function of their values, which come as vectors of `dtype`. After those
    it gets each array of `per_column`, at the same columns.
    """

    #: False for the spare rows of the last block.
    exists: nv.Scalar | bool = True

    def __init__(self, element: nv.DType, width: nv.Scalar, lanes: int, vector_width: int) -> None:
        self.dtype = nv.f64 if element is nv.f64 else nv.f32
        self.width = width
        self._element, self._lanes, self._vector_width = element, lanes, vector_width

    def max(self) -> nv.Scalar:
        """The largest element of this block's part of the only input."""
        # It is exact in the row's own type, where one instruction takes two 16-bit elements.
        lowest = nv.vector([-math.inf] * self._vector_width, self._element)
        return self._across_lanes(self.dtype(self._reduce(nv.maximum, lowest, ()).max()), "max")

    def sum(self, term: Callable[..., Any], *per_column: nv.Tensor) -> nv.Scalar:
        """The sum of `term` over this block's part."""

        def add(total: nv.Scalar, *values: nv.Vector) -> nv.Scalar:
            return total + term(*map(self.dtype, values)).sum()

        return self._across_lanes(self._reduce(add, self.dtype(0), per_column), "sum")

    def _across_lanes(self, own: nv.Scalar, op: str) -> nv.Scalar:
        if self._lanes <= WARP:
            return nv.warp_reduce(own, op, width=self._lanes)
        return nv.block_reduce(own, op)

    def all_gather(self, *numbers: nv.Scalar | float) -> list[nv.Vector]:
        """For each number, a vector of its value in each of the row's blocks. Call it once."""
        return [nv.vector([number]) for number in numbers]

    def write(self, result: Callable[..., Any], *per_column: nv.Tensor) -> None:
        raise NotImplementedError

    def add_to_columns(self, term: Callable[..., Any]) -> None:
        """Adds `term` to the sums over all rows, if the launch keeps those. Call it once."""
        raise NotImplementedError

    def _reduce(
        self, combine: Callable[..., Any], state: Any, per_column: Sequence[nv.Tensor]
    ) -> Any:
        """Passes each of this thread's vectors through `state = combine(state, *vectors)`."""
        raise NotImplementedError
