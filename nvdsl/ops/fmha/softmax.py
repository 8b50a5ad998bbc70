"""The online softmax of FlashAttention, on fragments of scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

import nvdsl as nv

_LOWEST = float(np.finfo(np.float32).min)
_EXPONENT_BITS = 0xFF << 23
#: How far an exponent may rise above that of the row max in use. In f16, 16 would overflow.
_SLACK = 8.0

Exponential: TypeAlias = Callable[[nv.Fragment], nv.Fragment]


class OnlineSoftmax(NamedTuple):
    """The state after the keys so far. Exponents are to base 2, with the scale folded in."""

    #: Of the scores before they are scaled.
    row_max: nv.Fragment
    #: Each thread's own part. The four threads of a row add theirs up only at the end.
    row_sum: nv.Fragment

    @staticmethod
    def start(rows: int, scope: Literal["warp", "warpgroup"] = "warpgroup") -> OnlineSoftmax:
        row_max = nv.fragment((rows, 1), nv.f32, _LOWEST, scope=scope)
        return OnlineSoftmax(row_max, nv.fragment((rows, 8), nv.f32, scope=scope)[:, ::2])

    def step(
        self, scores: nv.Fragment, scale: nv.Scalar, dtype: nv.DType
    ) -> tuple[OnlineSoftmax, nv.Fragment, nv.Fragment]:
        """The state after these scores, the rescale of the output so far, and P in V's `dtype`."""
        state, rescale, exp = self.rescaled(scores, scale, dtype)
        weights = exp(scores)
        return state.plus(weights), rescale, dtype(weights)

    def rescaled(
        self, scores: nv.Fragment, scale: nv.Scalar, dtype: nv.DType, slack: float = 0
    ) -> tuple[OnlineSoftmax, nv.Fragment, Exponential]:
        """The state under the new row max, the rescale of the output so far, and the exponential.

        That takes any columns of `scores` to P, in f32 and not yet normalised. `dtype` is V's.
        """
        bias = _bias(dtype, slack)
        row_max = nv.fmax(self.row_max, scores.reduce(nv.fmax))
        row_scale = _capped(scale, row_max)
        old_offset, offset = (nv.fma(x, row_scale, bias) for x in (self.row_max, row_max))
        rescale = nv.fast_exp2(old_offset - offset)
        state = OnlineSoftmax(row_max, self.row_sum * rescale)
        return state, rescale, lambda part: nv.fast_exp2(nv.fma(part, row_scale, -offset))

    @nv.func
    def lazily_rescaled(
        self,
        scores: nv.Fragment,
        scale: nv.Scalar,
        dtype: nv.DType,
        rescale_output: Callable[[nv.Fragment], None],
    ) -> tuple[OnlineSoftmax, nv.Fragment]:
        """The state and the scores' exponents, with FlashAttention-4's conditional rescaling.

        Any row max will do, while P does not overflow. So a warp keeps its old ones until a score
        passes them by `_SLACK`, and only then rescales its output.
        """
        bias = _bias(dtype, _SLACK)

        def exponents(state: OnlineSoftmax, x: nv.Fragment) -> nv.Fragment:
            row_scale = _capped(scale, state.row_max)
            return nv.fma(x, row_scale, -nv.fma(state.row_max, row_scale, bias))

        # Each thread tests its own scores, which takes no shuffle.
        folded = scores.fold(nv.fmax)
        own_max, state = nv.fmax(folded[:, ::2], folded[:, 1::2]), self
        if nv.warp_any(any((exponents(self, own_max) >= _SLACK - bias).registers)):
            state, rescale, _ = self.rescaled(own_max, scale, dtype, _SLACK)
            rescale_output(rescale)
        return state, exponents(state, scores)

    def plus(self, p: nv.Fragment) -> OnlineSoftmax:
        folded = p.fold("sum")
        return OnlineSoftmax(self.row_max, self.row_sum + (folded[:, ::2] + folded[:, 1::2]))

    def normaliser(self) -> nv.Fragment:
        """What to multiply the output by. As in PyTorch, a row of all -inf gives zeros."""
        row_sum = self.row_sum.sum()
        return nv.where(row_sum == 0, 0.0, nv.fast_reciprocal(row_sum))


def _bias(dtype: nv.DType, slack: float) -> float:
    """With P at most 1, sums of bf16's largest values stay finite. f16's cannot overflow f32."""
    return 8.0 + slack if dtype is nv.bf16 else 0.0


def _capped(scale: nv.Scalar, row_max: nv.Fragment) -> nv.Fragment:
    """The scale, or if smaller, the power of two that takes `row_max` to between 2**27 and 2**28.

    `fma(score, scale, -offset)` leaves the rounding error of `offset` in every exponent. Below the
    cap that error is at most 8, and normalising cancels it; above, P would overflow. A power of
    two has no such error, and gives the same result: the next f32 below the row max already
    weighs only about 2**-16.
    """
    cap = (~nv.bitcast(row_max, nv.u32) & _EXPONENT_BITS) + (26 << 23)
    return nv.bitcast(nv.minimum(cap, nv.bitcast(scale, nv.u32)), nv.f32)
