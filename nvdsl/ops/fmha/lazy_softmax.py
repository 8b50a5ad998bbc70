"""FlashAttention-4's online softmax, for scores from tensor memory, where a thread has a row.

Any row max will do while P does not overflow. So a warp keeps its old ones, and leaves its output
alone, until a score passes them by `_SLACK`. The FMA pipes compute some of the exponentials.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.fmha.softmax import LOWEST, bias_for, capped, divisor_for, normaliser_for

#: How far an exponent may rise above that of the row max in use. In f16, 16 would overflow.
_SLACK = 8.0
#: So many neighbouring columns are shared between the two ways to an exponential.
_GROUP = 16
#: Of 2**x on [-0.5, 0.5], by degree, for the least relative error that leaves 2**0 exact.
_EXP2_COEFFICIENTS = {
    3: (0.6932830, 0.2422111, 0.0550087),
    5: (0.69314698, 0.24022242, 0.055507338, 0.009671518, 0.0013264742),
}
_ROUNDER = 1.5 * 2**23 + 127
# LLVM splits a packed FMA again if its results are used one by one.
_FMA_PAIR = """{ .reg .b64 x, a, b;
mov.b64 x, {$2, $3}; mov.b64 a, {$4, $4}; mov.b64 b, {$5, $5};
fma.rn.f32x2 x, x, a, b; mov.b64 {$0, $1}, x; }"""


class Polynomial(NamedTuple):
    """The exponentials that the FMA pipes compute."""

    #: Of every 16.
    columns: int
    #: 3 is within 1e-4, which rounding P hides. A log-sum-exp needs 5, which is within 2e-7.
    degree: int

    def exp2(self, x: nv.Vector) -> nv.Vector:
        """From -126.5 down it is 0, and a NaN stays."""
        x = nv.maximum(x, -127.0)
        # The sum's last bits are the nearest integer, biased as an f32's exponent is.
        rounded = x + _ROUNDER
        fraction = x - (rounded - _ROUNDER)
        power = nv.bitcast(nv.bitcast(rounded, nv.u32) << 23, nv.f32)
        value: Any = _EXP2_COEFFICIENTS[self.degree][-1]
        for coefficient in (1.0, *_EXP2_COEFFICIENTS[self.degree])[-2::-1]:
            value = nv.fma(fraction, value, coefficient)
        return power * value


class LazySoftmax(NamedTuple):
    """One row's state. As in `OnlineSoftmax`, exponents are to base 2, and `dtype` is V's."""

    row_max: nv.Scalar
    #: The exponent of a score is `score * row_scale - offset`.
    row_scale: nv.Scalar
    offset: nv.Scalar
    row_sum: nv.Scalar

    @staticmethod
    def first(scores: nv.Fragment, scale: nv.Scalar, dtype: nv.DType) -> LazySoftmax:
        return LazySoftmax._under(nv.fmax(_row_max(scores), LOWEST), scale, dtype)

    @staticmethod
    def _under(row_max: nv.Scalar, scale: nv.Scalar, dtype: nv.DType) -> LazySoftmax:
        row_scale = capped(scale, row_max)
        return LazySoftmax(
            row_max, row_scale, nv.fma(row_max, row_scale, lazy_bias_for(dtype)), nv.f32(0)
        )

    @nv.func
    def fitted(
        self,
        scores: nv.Fragment,
        scale: nv.Scalar,
        dtype: nv.DType,
        rescale_output: Callable[[nv.Scalar], None],
    ) -> LazySoftmax:
        """A state under which these scores do not overflow."""
        row_max, state = _row_max(scores), self
        # The exponent itself is tested, since it has the rounding error of `offset` too.
        if nv.warp_any(
            nv.fma(row_max, self.row_scale, -self.offset) >= _SLACK - lazy_bias_for(dtype)
        ):
            state = self._under(nv.fmax(self.row_max, row_max), scale, dtype)
            old_offset = nv.fma(self.row_max, state.row_scale, lazy_bias_for(dtype))
            rescale = nv.fast_exp2(old_offset - state.offset)
            rescale_output(rescale)
            state = state._replace(row_sum=self.row_sum * rescale)
        return state

    def weighed(
        self, scores: nv.Fragment, polynomial: Polynomial
    ) -> tuple[LazySoftmax, nv.Fragment]:
        """The state with these columns summed, and their P, in f32 and not yet normalised."""
        own = list(scores.registers)
        exponents: list[nv.Scalar] = []
        for pair in zip(own[::2], own[1::2], strict=True):
            operands = *pair, self.row_scale, -self.offset
            exponents += nv.ptx(_FMA_PAIR, *operands, returns=(nv.f32, nv.f32), pure=True)
        weights: list[nv.Scalar] = []
        for first in range(0, len(own), _GROUP):
            group = exponents[first : first + _GROUP]
            weights += map(nv.fast_exp2, group[: -polynomial.columns])
            weights += polynomial.exp2(nv.vector(group[-polynomial.columns :]))
        p = nv.from_registers(nv.vector(weights), like=scores)
        return self._replace(row_sum=self.row_sum + _folded(operator.add, p).sum()), p

    def normaliser(self, dtype: nv.DType) -> nv.Scalar:
        """What to multiply the output by."""
        exponent = nv.fma(self.row_max, self.row_scale, -self.offset)
        return normaliser_for(divisor_for(self.row_sum, exponent, dtype))


def lazy_bias_for(dtype: nv.DType) -> float:
    """Where one is needed, the slack comes on top of it."""
    return bias_for(dtype) and bias_for(dtype) + _SLACK


def _folded(combine: Callable[[nv.Vector, nv.Vector], nv.Vector], row: nv.Fragment) -> nv.Vector:
    """Four chains, which suit both the packed adds and the max of three."""
    own = row.registers
    return functools.reduce(combine, (own[first : first + 4] for first in range(0, len(own), 4)))


def _row_max(scores: nv.Fragment) -> nv.Scalar:
    return functools.reduce(nv.fmax, _folded(nv.fmax, scores))
