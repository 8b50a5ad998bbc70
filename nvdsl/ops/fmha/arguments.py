"""The checks of `attention`'s arguments, which its forward and backward passes share."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.ends import Ends
from nvdsl.ops.common.types import Array, Number, Shape
from nvdsl.ops.fmha.config import HEAD_DIMS
from nvdsl.ops.fmha.mask import Causal, Masking

MAX_HEAD_DIM = max(HEAD_DIMS[-1])
#: A position plus a window must fit an i32.
MAX_LENGTH = 10**9
#: A scale of 0 would turn a masked score into NaN.
#: With the least f32, every exponent still rounds to 0.
_LEAST_SCALE, _MOST_SCALE = 2.0**-149, float(np.finfo(np.float32).max)


class Arguments(NamedTuple):
    q: nv.ArrayView
    k: nv.ArrayView
    v: nv.ArrayView
    masking: Masking
    scale: float
    #: Both are None unless sequences are packed.
    ends: Ends | None
    kv_ends: Ends | None

    @classmethod
    def checked(
        cls,
        q: Array,
        k: Array,
        v: Array,
        causal: Causal = False,
        scale: Number | None = None,
        window: int | None = None,
        ends: Array | None = None,
        kv_ends: Array | None = None,
    ) -> Arguments:
        named = (q, "q"), (k, "k"), (v, "v")
        query, key, value = (arrays.checked(x, name, arrays.FLOAT16S) for x, name in named)
        if not query.dtype == key.dtype == value.dtype:
            raise nv.ArgumentError(
                f"q, k and v are {query.dtype}, {key.dtype} and {value.dtype}",
                "Give them one type.",
            )
        result_shape(query.shape, key.shape, value.shape)
        scale = checked_scale(scale, query.shape[3])
        masking = masking_of(causal, window, query.shape[2], key.shape[2])
        return cls(query, key, value, masking, scale, *_ends(query, key, ends, kv_ends))

    @property
    def result_shape(self) -> Shape:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def kernel_scales(self) -> tuple[float, int]:
        return factors_of(self.scale)


def checked_scale(scale: Number | None, head_dim: int) -> float:
    number: float = head_dim**-0.5 if scale is None else arrays.number(scale, "scale")
    if not math.isfinite(number):
        raise nv.ArgumentError(f"scale is {number}", "Pass a finite number.")
    return number


def factors_of(scale: float) -> tuple[float, int]:
    """Two factors of `scale * log2(e)`: a positive f32, and its sign with any excess."""
    scale *= math.log2(math.e)
    prescale = (-1 if scale < 0 else 1) * (2 if abs(scale) > _MOST_SCALE else 1)
    return min(max(scale / prescale, _LEAST_SCALE), _MOST_SCALE), prescale


@functools.lru_cache(maxsize=1024)
def result_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    def refuse(remedy: str) -> nv.ArgumentError:
        return nv.ArgumentError(f"q, k and v have shapes {q}, {k} and {v}", remedy)

    if not len(q) == len(k) == len(v) == 4:
        raise refuse("Give each as (batch, heads, length, head dim).")
    if k[:3] != v[:3] or q[3] != k[3]:
        raise refuse("Give k the batch, heads and length of v, and the head dim of q.")
    if k[0] not in (q[0], 1):
        raise refuse("Give k and v the batch size of q, or 1.")
    if q[1] != k[1] and (k[1] == 0 or q[1] % k[1]):
        raise refuse("Make the heads of q a multiple of those of k and v.")
    if q[3] == 0 or max(q[3], v[3]) > MAX_HEAD_DIM:
        raise refuse(f"Use a head dim from 1 to {MAX_HEAD_DIM}.")
    if max(q[2], k[2]) > MAX_LENGTH:
        raise refuse(f"Use lengths of at most {MAX_LENGTH:,}.")
    return (*q[:3], v[3])


def flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_):
        raise nv.ArgumentError(f"{name} is a {type(value).__name__}", "Pass True or False.")
    return bool(value)


def checked_window(window: object) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, int | np.integer):
        raise nv.ArgumentError(f"window is a {type(window).__name__}", "Pass an int, or None.")
    if window < 1:
        raise nv.ArgumentError(f"window is {window}", "Pass 1 or more, or None for no window.")
    return int(window)


def masking_of(causal: Causal, window: int | None, q_length: int, kv_length: int) -> Masking:
    if isinstance(causal, int | np.bool_):
        causal = bool(causal)
    elif not isinstance(causal, str) or causal != "lower_right":
        raise nv.ArgumentError(
            'causal is not True, False or "lower_right"',
            "Attention takes no other mask. See also window= and ends=.",
        )
    window = checked_window(window)
    if window is None or window >= max(q_length, kv_length):
        return Masking(causal, None)
    return Masking._make((causal, np.int32(window)))


def _ends(
    q: nv.ArrayView, k: nv.ArrayView, ends: Array | None, kv_ends: Array | None
) -> tuple[Ends | None, Ends | None]:
    if ends is None:
        if kv_ends is not None:
            raise nv.ArgumentError("kv_ends is given without ends", "Pass the queries' ends too.")
        return None, None
    if q.shape[0] != 1:
        raise nv.ArgumentError(
            f"ends is given, and q has a batch of {q.shape[0]}",
            "Lay the sequences end to end along the length axis, in a batch of 1.",
        )
    of_keys = (ends, "ends") if kv_ends is None else (kv_ends, "kv_ends")
    first, second = Ends.checked(ends, "ends", q.shape[2]), Ends.checked(*of_keys, k.shape[2])
    if first.groups != second.groups:
        raise nv.ArgumentError(
            f"ends has {first.groups} elements, and kv_ends has {second.groups}",
            "Give both one for each sequence.",
        )
    return first, second
