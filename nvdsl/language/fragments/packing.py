"""fp4 as tensor cores and PyTorch keep it: two neighbours to a byte, the first in the low half."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nvdsl.errors import ArgumentError, CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import bitcast, convert
from nvdsl.language.core.types import f4e2m1, f4e2m1x2, u8
from nvdsl.language.core.values import Value, Vector, VectorLayout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import checked
from nvdsl.layout.digits import Digit, along
from nvdsl.runtime.element_types import type_name

Numbers = TypeVar("Numbers", Vector, Fragment, NDArray[Any])


def pack_fp4(numbers: Numbers) -> Numbers:
    """Rounds to fp4, and packs two neighbours into each byte, the first in the low four bits.

    Args:
        numbers: A vector, a fragment or, on the host, a NumPy array. Its last axis has an even
            length. Values past ±6 saturate, and NaN gives 6.

    Returns:
        The same kind of value, of `nv.f4e2m1x2`, with a last axis of half the length.
    """
    if not isinstance(numbers, Vector | Fragment | np.ndarray) or not numbers.shape:
        raise _error(numbers, "nv.pack_fp4", "Pass a vector, a fragment or a NumPy array.")
    if numbers.shape[-1] % 2:
        raise _error(numbers, "nv.pack_fp4", "Give its last axis an even length.")
    if isinstance(numbers, np.ndarray):
        if numbers.dtype == f4e2m1x2.dtype:
            raise _error(numbers, "nv.pack_fp4", "It is packed already.")
        # As in a kernel, NaN saturates. ml_dtypes would make it 0.
        nibbles = np.nan_to_num(numbers.astype(np.float32), nan=6).astype(f4e2m1).view(np.uint8)
        return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(f4e2m1x2)
    bits = bitcast(convert(numbers, f4e2m1), u8)
    if isinstance(bits, Vector):
        return bitcast(bits[::2] | bits[1::2] << 4, f4e2m1x2)
    return bitcast(bits[..., ::2] | bits[..., 1::2] << 4, f4e2m1x2)


def unpack_fp4(packed: Numbers, dtype: DTypeLike = f4e2m1) -> Numbers:
    """The two fp4 numbers in each byte. It undoes `nv.pack_fp4`.

    Args:
        packed: A scalar, a vector, a fragment or a NumPy array, of `nv.f4e2m1x2`.
        dtype: The type to convert them to.

    Returns:
        The same kind of value, with a last axis of twice the length. A scalar gives a vector of
        two.
    """
    given: Any = packed
    if not isinstance(given, Value | np.ndarray) or given.dtype != f4e2m1x2.dtype:
        remedy = "Pass values or a NumPy array of f4e2m1x2. nv.bitcast or .view makes bytes so."
        raise _error(given, "nv.unpack_fp4", remedy)
    target = types.as_dtype(dtype)
    if isinstance(packed, np.ndarray):
        bits = np.atleast_1d(packed).view(np.uint8)
        nibbles = np.stack([bits & 15, bits >> 4], -1).reshape(*bits.shape[:-1], 2 * bits.shape[-1])
        return nibbles.view(f4e2m1).astype(np.float32).astype(target)
    halves = [
        half for byte in values.elements(bitcast(given, u8)) for half in (byte & 15, byte >> 4)
    ]
    layout = _doubled(packed) if isinstance(packed, Fragment) else VectorLayout(len(halves))
    return convert(bitcast(values.from_elements(halves, layout), f4e2m1), target)


def _doubled(fragment: Fragment) -> Any:
    """The layout in which each register has become two neighbours along the last axis."""
    layout = fragment._layout
    register, lane, warp = (
        [Digit(size, (*step[:-1], 2 * step[-1])) for size, step in digits]
        for digits in (layout.register, layout.lane, layout.warp)
    )
    shape = *layout.shape[:-1], 2 * layout.shape[-1]
    pair = along(layout.rank - 1, layout.rank, 2)
    return checked(layout.with_digits(shape, [pair, *register], lane, warp))


def _error(given: Any, name: str, remedy: str) -> Exception:
    if isinstance(given, np.ndarray):
        return ArgumentError(
            f"{name} got an array of {given.shape} {type_name(given.dtype)}", remedy
        )
    kind = CompileError if isinstance(given, Value) else ArgumentError
    return kind(f"{name} got {values.describe(given)}", remedy)
