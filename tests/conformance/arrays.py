"""Inputs and blank outputs for the cases."""

import ml_dtypes
import numpy as np

DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"{kind}{bits}": f"uint{bits}" for kind in "ub" for bits in (8, 16, 32, 64)},
        **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "tf32": np.float32,
        "bf16": ml_dtypes.bfloat16,
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
    }.items()
}


def blank(shape, kind):
    """An output in which an element that was never written stands out."""
    array = np.empty(shape, DTYPES[kind])
    array.view(np.uint8)[...] = 0x5B
    return array


def normal(rng, shape, kind="f32"):
    return rng.standard_normal(shape).astype(DTYPES[kind])


def any_bits(rng, shape, kind):
    dtype = DTYPES[kind]
    return rng.integers(0, 256**dtype.itemsize, shape, f"u{dtype.itemsize}").view(dtype)


def summable(rng, shape, kind):
    """Integers whose products and sums are exact in any order, so results compare bit for bit."""
    if kind in ("s8", "u8"):
        return any_bits(rng, shape, kind)
    return rng.integers(-4, 5, shape).astype(DTYPES[kind])


def product(a, b):
    # Adding zero turns -0.0 into the +0.0 that an accumulator starting from zero gives.
    return a.astype(np.float64) @ b.astype(np.float64) + 0.0
