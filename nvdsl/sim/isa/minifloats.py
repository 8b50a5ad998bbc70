"""Floats of a byte or less (PTX manual, "Alternate Floating-Point Data Formats")."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.sim.ptx.scalars import Array

#: ml_dtypes keeps each in the low bits of a byte.
DTYPES: dict[str, np.dtype[Any]] = {
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "ue4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6, "ue4m3": 7, "e4m3": 8, "e5m2": 8, "ue8m0": 8}


def _values(name: str) -> Array:
    codes = np.arange(256, dtype=np.uint8) & 2 ** BITS[name] - 1
    with np.errstate(invalid="ignore"):
        return np.asarray(codes.view(DTYPES[name]), np.float32)


#: By the byte that holds a code in its low bits. The other bits are padding.
VALUES = {name: _values(name) for name in DTYPES}
# The manual wants ue4m3's top bit clear. A negative scale must not pass for a positive one.
VALUES["ue4m3"][128:] = np.nan


def unpack(data: Array, bits: int) -> Array:
    """A byte for each code that is packed along the last axis of `data`, lowest first."""
    data = np.ascontiguousarray(data).view(np.uint8)
    if bits == 4:
        return np.stack((data & 15, data >> 4), axis=-1).reshape(*data.shape[:-1], -1)
    fields = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]
