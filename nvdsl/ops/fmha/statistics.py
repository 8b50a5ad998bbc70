"""What the forward pass keeps of each row's softmax: for the caller, and for the backward pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.softmax import OnlineSoftmax, bias_for, capped


class Statistics(NamedTuple):
    """Arrays of f32: `nv.ArrayView`s on the host, and `nv.Tensor`s in a kernel."""

    #: The natural log-sum-exp, as (batch, heads, length).
    lse: Any
    #: Two such arrays, since one rounded sum is too coarse for huge scores. They are a score `m` at
    #: or near the row's max, and log2 of the sum of `exp2((score - m) * capped(scale, m))`.
    #: A row that sees no key has the lowest f32, and -inf.
    terms: Any

    @nv.func
    def write(
        self,
        at: tuple[Index, Index, Index],
        row_max: nv.Scalar,
        row_sum: nv.Scalar,
        scale: nv.Scalar,
        bias: float,
    ) -> None:
        """One row's, whose exponents had the offset `row_max * capped(scale, row_max) + bias`."""
        row_scale = capped(scale, row_max)
        # As the main loop had it, so that the bias and the offset's rounding error both cancel.
        weight = nv.fast_exp2(nv.fma(row_max, row_scale, -nv.fma(row_max, row_scale, bias)))
        log_sum = nv.log2(nv.fma(row_sum - weight, nv.fast_reciprocal(weight), 1))
        log_sum = nv.where(row_sum == 0, -math.inf, log_sum)
        place = tuple(map(nv.u32, at))
        self.terms[0][place], self.terms[1][place] = row_max, log_sum
        self.lse[place] = nv.fma(row_max, scale * math.log(2), log_sum * math.log(2))

    @nv.func
    def write_rows(
        self,
        first: tuple[Index, Index, Index],
        end: Index,
        softmax: OnlineSoftmax,
        scale: nv.Scalar,
        dtype: nv.DType,
    ) -> None:
        """A fragment's rows, from `first` but not from `end` on. `dtype` is V's."""
        batch, head, first_row = first

        def write_row(row_max: nv.Scalar, row_sum: nv.Scalar, row: nv.Scalar) -> None:
            if row < end:
                self.write((batch, head, row), row_max, row_sum, scale, bias_for(dtype))

        rows = softmax.row_max.row_indices + first_row
        softmax.row_max.map(write_row, softmax.row_sum.sum(), rows)
