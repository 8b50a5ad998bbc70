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
        "e3m2": ml_dtypes.float6_e3m2fn,
        "e2m1": ml_dtypes.float4_e2m1fn,
        "e8m0": ml_dtypes.float8_e8m0fnu,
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


def packed(codes, bits):
    """The low bits of each byte along the last axis, side by side, the first lowest."""
    single = np.unpackbits(codes.view(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(single.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def block_scaled(rng, shape, kind, scale_kind):
    """An operand's bytes, its scales along the last axis, and its values. Sums of them are exact.

    The scales differ from block to block, so a scale that is taken from the wrong place shows.
    """
    values = rng.choice([-4, -3, -2, -1, 0, 1, 2, 3, 4], shape).astype(DTYPES[kind])
    block, choices = (32, [0.25, 0.5, 1, 2]) if scale_kind == "e8m0" else (16, [0.5, 0.75, 1, 1.5])
    scales = rng.choice(choices, (*shape[:-1], shape[-1] // block))
    stored = packed(values, ml_dtypes.finfo(values.dtype).bits)
    wide = values.astype(np.float64) * scales.repeat(block, axis=-1)
    return stored, scales.astype(DTYPES[scale_kind]).view(np.uint8), wide


def scale_tiles(scales):
    """Scales as tensor cores take them: tiles of 128 rows by 4, with rows 32 apart side by side."""
    scales = np.pad(scales, [(0, -len(scales) % 128), (0, 0)])
    tiles = scales.reshape(len(scales) // 128, 4, 32, -1, 4)
    return tiles.transpose(0, 3, 2, 1, 4).copy()


def product(a, b):
    # Adding zero turns -0.0 into the +0.0 that an accumulator starting from zero gives.
    return a.astype(np.float64) @ b.astype(np.float64) + 0.0
