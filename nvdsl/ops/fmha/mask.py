"""Which keys a query attends to: those of its sequence that lie in a band along the diagonal."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

import nvdsl as nv
from nvdsl.ops.common.types import Index

Causal: TypeAlias = bool | Literal["lower_right"]


class Sequence(NamedTuple):
    """Where one sequence lies along the length axis of the queries, and of the keys."""

    q_length: nv.Scalar
    kv_length: nv.Scalar
    q_start: Index = 0
    kv_start: Index = 0
    #: For the `end` of a ragged copy. None unless sequences are packed.
    q_end: nv.Scalar | None = None
    kv_end: nv.Scalar | None = None


class Masking(NamedTuple):
    """A call's options, as a kernel's argument."""

    causal: nv.Const[Causal]
    #: An i32.
    window: Index | None

    def of(self, q_length: nv.Scalar, kv_length: nv.Scalar) -> Mask:
        """The mask of a sequence, with a row for each query."""
        diagonal = kv_length - q_length if self.causal == "lower_right" else 0
        lower = None if self.window is None else diagonal + 1 - self.window
        return Mask(q_length, kv_length, lower, diagonal + 1 if self.causal else self.window)


class Mask(NamedTuple):
    """Row i sees the columns from `i + lower` up to, but not including, `i + upper`.

    A side with no bound is None, and costs nothing. Positions are i32, from the sequence's start.
    Rows past the last are not masked, since nothing stores their results.
    """

    rows: nv.Scalar
    columns: nv.Scalar
    lower: Index | None
    upper: Index | None

    @property
    def T(self) -> Mask:
        """Which queries see each key."""
        lower, upper = (None if side is None else 1 - side for side in (self.upper, self.lower))
        return Mask(self.columns, self.rows, lower, upper)

    def cuts_only_last_tile(self, rows: int, width: int) -> bool:
        """At compile time, for so many rows that start on a multiple of their count."""
        is_static = not isinstance(self.upper, nv.Scalar)
        is_main_diagonal = is_static and self.upper == 1 and width % rows == 0
        return self.lower is None and (self.upper is None or is_main_diagonal)

    def seen_by_any(self, first_row: Index, rows: int) -> tuple[Index, nv.Scalar]:
        """The start and end of the columns that these rows see. The end may precede the start."""
        return self._start(first_row), self._end(nv.minimum(first_row + rows, self.rows) - 1)

    def seen_by_all(self, first_row: Index, rows: int) -> tuple[Index, nv.Scalar]:
        """The start and end of the columns that need no mask for these rows."""
        return self._start(first_row + rows - 1), self._end(first_row)

    def tiles(self, first_row: Index, rows: int, width: int) -> tuple[Index, nv.Scalar]:
        """The first and the last tile of columns that these rows see.

        Where they see none it is still one tile, masked whole, so no main loop has an empty case.
        """
        start, end = self.seen_by_any(first_row, rows)
        last = nv.i32(nv.u32(nv.maximum(end - 1, 0)) // width)
        return 0 if self.lower is None else nv.minimum(nv.i32(nv.u32(start) // width), last), last

    def cuts(self, first_row: Index, rows: int, first_column: Index, columns: int) -> nv.Scalar:
        """Whether it hides any of this tile."""
        start, end = self.seen_by_all(first_row, rows)
        is_cut = first_column + columns > end
        return is_cut if self.lower is None else is_cut | (first_column < start)

    @nv.func
    def applied(
        self, scores: nv.Fragment, first_row: Index, first_column: Index, is_last: bool = False
    ) -> nv.Fragment:
        """With -inf for what is hidden. A tile that crosses no edge costs a branch for each.

        The last tile of a row nearly always crosses the diagonal, so `is_last` spares that branch.
        """
        rows, columns = scores.shape
        start, end = self.seen_by_all(first_row, rows)
        own_rows = scores.row_indices + (first_row - first_column)
        if (is_last and self.upper is not None) or first_column + columns > end:
            own_end: nv.Scalar | nv.Fragment = self.columns - first_column
            own_end = own_end if self.upper is None else min(own_end, own_rows + self.upper)
            scores = scores.mask_columns(own_end, -math.inf)
        if self.lower is not None and first_column < start:
            scores = scores.mask_columns(None, -math.inf, start=own_rows + self.lower)
        return scores

    def _start(self, row: Index) -> Index:
        return 0 if self.lower is None else nv.maximum(row + self.lower, 0)

    def _end(self, row: Index) -> nv.Scalar:
        return self.columns if self.upper is None else nv.minimum(row + self.upper, self.columns)


@nv.func
def kv_head_of(
    q: nv.Tensor | nv.TensorMap, k: nv.Tensor | nv.TensorMap, batch: nv.Scalar, head: nv.Scalar
) -> tuple[nv.Scalar, nv.Scalar]:
    """The batch and the head of the keys and values that a head of queries attends to."""
    return min(batch, nv.u32(k.shape[0]) - 1), head // (nv.u32(q.shape[1]) // nv.u32(k.shape[1]))
