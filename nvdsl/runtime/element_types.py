"""The types that an array's elements may have, as NumPy's dtypes."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.errors import ArgumentError

_PACKED_NAME = "float4_e2m1fn_x2"
#: PyTorch's byte of two fp4. ml_dtypes has no such type, so it is a record of one byte.
PACKED_FP4 = np.dtype([(_PACKED_NAME, np.uint8)])
ELEMENT_TYPES = frozenset(
    np.dtype(element)
    for element in (
        *"? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(),  # noqa: SIM905
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e8m0fnu,
        ml_dtypes.float6_e2m3fn,
        ml_dtypes.float6_e3m2fn,
        ml_dtypes.float4_e2m1fn,
        PACKED_FP4,
    )
)


def element_type(dtype: Any, name: str) -> np.dtype[Any]:
    try:
        # PyTorch spells its types as NumPy and ml_dtypes do.
        spelled = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        is_packed = isinstance(spelled, str) and spelled == _PACKED_NAME
        element: np.dtype[Any] = PACKED_FP4 if is_packed else np.dtype(spelled)
    except TypeError:
        raise ArgumentError(f"{name}: {dtype!r} is not a type", "Use one such as nv.f32.") from None
    if element in ELEMENT_TYPES:
        return element
    if not element.isnative:
        raise ArgumentError(
            f"{name} is big-endian ({element.str})",
            "Convert it with .astype(x.dtype.newbyteorder('=')).",
        )
    raise ArgumentError(
        f"{name} has elements of type {element}, which kernels do not have",
        "Use a bool, integer or real floating-point type of at most 64 bits.",
    )


def type_name(dtype: np.dtype[Any]) -> str:
    """The name that PyTorch uses too, and that `element_type` takes back."""
    return _PACKED_NAME if dtype == PACKED_FP4 else dtype.name
