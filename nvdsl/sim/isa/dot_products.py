"""How tensor cores add up products.

The PTX manual leaves the order and the rounding open. The rule here is that of Khattak and
Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and it gives the sums that they recorded.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl import config
from nvdsl.sim.hardware import Gpu
from nvdsl.sim.isa import rounding
from nvdsl.sim.isa.fragments import Element
from nvdsl.sim.ptx.scalars import F64, Array

#: A subnormal factor is not normalised, so it has its type's least exponent.
_LEAST_EXPONENT = {
    "bf16": -126,
    "tf32": -126,
    "f32": -126,
    "f16": -14,
    "e5m2": -14,
    "e4m3": -6,
    "e3m2": -2,
    "e2m3": 0,
    "e2m1": 0,
}
#: The exponent of a zero, which takes no part in the alignment.
_NO_EXPONENT = -1000
_F32_FRACTION_BITS = 23


class Adder(NamedTuple):
    """A group of products and the running sum are aligned to their largest exponent, cut toward
    zero, and added with no further loss.
    """

    #: How many products are added at once.
    group: int
    #: The bits that each term keeps below the largest exponent.
    fraction_bits: int
    #: The terms are never aligned to an exponent below this.
    least_exponent: int


def _adder(gpu: Gpu, a_type: Element, d_type: Element) -> Adder:
    is_wide = gpu.target.number >= 90
    bits = 24 + is_wide
    least = (4 if d_type.name == "f16" else -108) - bits
    if a_type.bits <= 8 and gpu.target.number < 100:
        bits = 13
    return Adder((256 if is_wide else 128) // max(a_type.bits, 8), bits, least)


class DotProducts:
    """D = A·Bᵀ + C for one instruction. A and B are K-major, and leading axes are batches.

    Sums that keep as many bits as f32 has are close to the true ones, and BLAS makes those far more
    quickly. So they follow the hardware only under NVDSL_SIM_EXACT; fp8's short ones always do.
    """

    def __init__(
        self, gpu: Gpu, a: Element, b: Element, d: Element, sparse: bool = False, bitwise: str = ""
    ) -> None:
        self._types, self._bitwise = (a, b, d), bitwise
        self._adder: Adder | None = None
        if a.is_float:
            adder = _adder(gpu, a, d)
            # A sparse A comes here expanded, and its zeros are not among a group's products.
            self._adder = adder._replace(group=adder.group << sparse)

    def __call__(self, a: Array, b: Array, c: Array | None = None, scaled: bool = False) -> Array:
        """The sums, not yet rounded to D's type. `scaled` says that block scales were applied."""
        adder = self._adder
        if adder and not scaled and (adder.fraction_bits < 24 or config.sim_exact()):
            for k in range(0, a.shape[-1], adder.group):
                part = slice(k, k + adder.group)
                c = self._add_group(adder, a[..., part], b[..., part], c)
            assert c is not None
            return c
        total = product(a, b, self._bitwise)
        if c is not None:
            total += c
        return total

    def _add_group(self, adder: Adder, a: Array, b: Array, c: Array | None) -> Array:
        a_type, b_type, d_type = self._types
        # Along K first, so that each step below is an outer product of two contiguous rows.
        left = np.ascontiguousarray(np.moveaxis(a, -1, 0))[..., :, None]
        right = np.ascontiguousarray(np.moveaxis(b, -1, 0))[..., None, :]
        shape = np.broadcast_shapes(left.shape[1:], right.shape[1:])
        # An f16 sum is added in f32's format, and so is normalised.
        c = np.zeros(shape, np.float32) if c is None else c.astype(np.float32, copy=False)
        top = np.maximum(_exponents(c, "f32"), adder.least_exponent)
        for x, y in zip(_exponents(left, a_type.name), _exponents(right, b_type.name), strict=True):
            np.maximum(top, x + y, out=top)

        # In units of the last bit that is kept, every term is a small integer.
        is_short = adder.fraction_bits < _F32_FRACTION_BITS
        work = np.float32 if is_short else np.float64
        if is_short:
            # Below this no product of fp8 has a bit, and f32 could not hold the scale.
            tiny, top = top < -100, np.maximum(top, -100)
        scale = np.ldexp(work(1), adder.fraction_bits - top)
        total, term = np.trunc(c * scale), np.empty(shape, work)
        for x, y in zip(left.astype(work), right.astype(work), strict=True):
            np.multiply(x, y, out=term)
            term *= scale
            total += np.trunc(term, out=term)
        total /= scale
        total += 0  # A sum of zeros is +0.
        if is_short:
            total = np.where(tiny, c + 0, total)
        if d_type.name == "f16":
            return np.asarray(total.astype(np.float16), np.float32)
        return _cut(total, min(adder.fraction_bits, _F32_FRACTION_BITS))


def _exponents(values: Array, type_name: str) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, _LEAST_EXPONENT[type_name])
    return np.where(values == 0, _NO_EXPONENT, exponents).astype(np.int16)


def _cut(sums: Array, fraction_bits: int) -> Array:
    """Toward zero, to f32's range and so many bits. Overflow gives infinity all the same."""
    exponents = np.maximum(np.frexp(sums)[1] - 1, _LEAST_EXPONENT["f32"]) - fraction_bits
    return np.asarray(np.ldexp(np.trunc(np.ldexp(sums, -exponents)), exponents), np.float32)


def product(a: Array, b: Array, bitwise: str = "") -> Array:
    """`a` times `b`, both K-major. For bits, `xor` counts those that differ.

    The order of BLAS's sums depends on the place in the matrix, and the tensor cores' does not. So
    the sums are made in f64, where that order is all but lost in the one rounding.
    """
    wide = a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False).swapaxes(-1, -2)
    result: Array = wide.astype(a.dtype, copy=False)
    if bitwise == "xor":
        return np.asarray(a.sum(axis=-1)[..., None] + b.sum(axis=-1)[..., None, :] - 2 * result)
    return result


def block_scaled(values: Array, scales: Array) -> Array:
    """Each row's blocks along K, times that row's scales. Only f64 has the range."""
    blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
    return np.multiply(blocks, scales[..., None], dtype=np.float64).reshape(values.shape)


def fused_product(a: Array, b: Array, c: Array, mode: str) -> Array:
    """The f64 tensor cores round after each term, as a chain of `fma` would."""
    for k in range(a.shape[-1]):
        x, y = np.broadcast_arrays(a[..., k, None], b[..., None, :, k])
        c = rounding.fma(x.ravel(), y.ravel(), c.ravel(), F64, mode).reshape(c.shape)
    return c
