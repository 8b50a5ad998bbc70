"""PTX's scalar types, and the NumPy types that stand for them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

#: What holds a register or a memory unit of so many bytes. NumPy has no 128-bit integer, and
#: copies a complex number bit for bit.
UNITS: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.uint8),
    2: np.dtype(np.uint16),
    4: np.dtype(np.uint32),
    8: np.dtype(np.uint64),
    16: np.dtype(np.complex128),
}


@dataclass(frozen=True, eq=False)
class Scalar:
    name: str
    kind: Literal["bits", "unsigned", "signed", "float", "pred"]
    #: What an instruction computes with; for a packed type, the integer that holds both halves.
    dtype: np.dtype[Any]
    #: The type of each half of a packed pair.
    half: Scalar | None = None

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.nbytes

    @property
    def storage(self) -> np.dtype[Any]:
        return self.dtype if self.kind == "pred" else UNITS[self.nbytes]


def _scalars() -> dict[str, Scalar]:
    found = [Scalar("pred", "pred", np.dtype(np.bool_)), Scalar("b128", "bits", UNITS[16])]
    for size in (1, 2, 4, 8):
        found += [
            Scalar(f"b{8 * size}", "bits", UNITS[size]),
            Scalar(f"u{8 * size}", "unsigned", UNITS[size]),
            Scalar(f"s{8 * size}", "signed", np.dtype(f"i{size}")),
        ]
    floats = {
        "e4m3": ml_dtypes.float8_e4m3fn,
        "e5m2": ml_dtypes.float8_e5m2,
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "tf32": np.float32,
        "f32": np.float32,
        "f64": np.float64,
    }
    found += [Scalar(name, "float", np.dtype(dtype)) for name, dtype in floats.items()]
    found += [
        Scalar(f"{half.name}x2", half.kind, UNITS[2 * half.nbytes], half)
        for half in found
        if half.name in ("e4m3", "e5m2", "f16", "bf16", "f32", "u16", "s16")
    ]
    return {scalar.name: scalar for scalar in found}


SCALARS = _scalars()
PRED, B8, B16, B32, B64 = (SCALARS[name] for name in ("pred", "b8", "b16", "b32", "b64"))
U32, S32, U64, S64 = (SCALARS[name] for name in ("u32", "s32", "u64", "s64"))
F16, BF16, F32, F64 = (SCALARS[name] for name in ("f16", "bf16", "f32", "f64"))


def integer(bits: int, signed: bool) -> Scalar:
    return SCALARS[f"{'s' if signed else 'u'}{bits}"]


def split(values: Array, dtype: npt.DTypeLike) -> Array:
    """The narrower elements packed in each value, lowest first, along a new last axis."""
    return np.ascontiguousarray(values)[..., None].view(dtype)


def join(elements: Array) -> Array:
    """The inverse of `split`: packs the last axis into one unit."""
    unit = UNITS[elements.shape[-1] * elements.itemsize]
    return np.ascontiguousarray(elements).view(unit)[..., 0]


def columns(arrays: list[Array]) -> Array:
    """Sets per-lane arrays side by side. An array of one value stands for all lanes."""
    table = np.empty((max(map(len, arrays)), len(arrays)), arrays[0].dtype)
    for index, array in enumerate(arrays):
        table[:, index] = array
    return table


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
