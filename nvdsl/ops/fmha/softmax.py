"""The online softmax of FlashAttention, on fragments of scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import numpy as np

import nvdsl as nv

LOWEST = float(np.finfo(np.float32).min)
_EXPONENT_BITS = 0xFF << 23
#: A number for each row; where a thread has one row, a scalar.
Rows = TypeVar("Rows", nv.Fragment, nv.Scalar)


class OnlineSoftmax(NamedTuple):
    """The state after the keys so far. Exponents are to base 2, with the scale folded in."""

    #: Of the scores before they are scaled.
    row_max: nv.Fragment
    #: Each thread's own part. The four threads of a row add theirs up only at the end.
    row_sum: nv.Fragment

    @staticmethod
    def start(rows: int, scope: Literal["warp", "warpgroup"] = "warpgroup") -> OnlineSoftmax:
        row_max = nv.fragment((rows, 1), nv.f32, LOWEST, scope=scope)
        return OnlineSoftmax(row_max, nv.fragment((rows, 8), nv.f32, scope=scope)[:, ::2])

    def step(
        self, scores: nv.Fragment, scale: nv.Scalar, dtype: nv.DType
    ) -> tuple[OnlineSoftmax, nv.Fragment, nv.Fragment]:
        """The state after these scores, the rescale of the output so far, and P in V's `dtype`."""
        state, rescale, exp = self.rescaled(scores, scale, dtype)
        weights = exp(scores)
        return state.plus(weights), rescale, dtype(weights)

    def rescaled(
        self, scores: nv.Fragment, scale: nv.Scalar, dtype: nv.DType
    ) -> tuple[OnlineSoftmax, nv.Fragment, Callable[[nv.Fragment], nv.Fragment]]:
        """The state under the new row max, the rescale of the output so far, and the exponential.

        That takes any columns of `scores` to P, in f32 and not yet normalised. `dtype` is V's.
        """
        bias = bias_for(dtype)
        row_max = nv.fmax(self.row_max, scores.reduce(nv.fmax))
        row_scale = capped(scale, row_max)
        old_offset, offset = (nv.fma(x, row_scale, bias) for x in (self.row_max, row_max))
        rescale = nv.fast_exp2(old_offset - offset)
        state = OnlineSoftmax(row_max, self.row_sum * rescale)
        return state, rescale, lambda part: nv.fast_exp2(nv.fma(part, row_scale, -offset))

    def plus(self, p: nv.Fragment) -> OnlineSoftmax:
        folded = p.fold("sum")
        return OnlineSoftmax(self.row_max, self.row_sum + (folded[:, ::2] + folded[:, 1::2]))

    def divisor(self, scale: nv.Scalar, dtype: nv.DType) -> nv.Fragment:
        """What the output so far is to be divided by."""
        row_scale = capped(scale, self.row_max)
        offset = nv.fma(self.row_max, row_scale, bias_for(dtype))
        return divisor_for(self.row_sum.sum(), nv.fma(self.row_max, row_scale, -offset), dtype)

    def normaliser(self, scale: nv.Scalar, dtype: nv.DType) -> nv.Fragment:
        """What to multiply the output by."""
        return normaliser_for(self.divisor(scale, dtype))


def divisor_for(row_sum: Rows, exponent: Rows, dtype: nv.DType) -> Rows:
    """The row sum, with the row max's weight, `exp2(exponent)`, rounded as it was in P.

    At huge scores that weight is no power of two. A row that one key takes whole must still give
    that key's value exactly, or the backward pass would multiply the error by the huge inputs.
    """
    weight = nv.fast_exp2(exponent)
    return nv.where(row_sum == 0, 0.0, row_sum + (nv.f32(dtype(weight)) - weight))


def normaliser_for(row_sum: Rows) -> Rows:
    """As in PyTorch, a row of all -inf gives zeros. NVDSL_SIM_TRAP would stop at 1 / 0."""
    return nv.fast_reciprocal(nv.where(row_sum == 0, math.inf, row_sum))


def bias_for(dtype: nv.DType) -> float:
    """With P at most 1, sums of bf16's largest values stay finite. f16's cannot overflow f32."""
    return 8.0 if dtype is nv.bf16 else 0.0


def capped(scale: nv.Scalar, row_max: Rows) -> Rows:
    """The scale, or if smaller, the power of two that takes `row_max` to between 2**27 and 2**28.

    `fma(score, scale, -offset)` leaves the rounding error of `offset` in every exponent. Below the
    cap that error is at most 8, and normalising cancels it; above, P would overflow. A power of
    two has no such error, and gives the same result: the next f32 below the row max already
    weighs only about 2**-16.
    """
    cap = (~nv.bitcast(row_max, nv.u32) & _EXPONENT_BITS) + (26 << 23)
    return nv.bitcast(nv.minimum(cap, nv.bitcast(scale, nv.u32)), nv.f32)
