"""Pads a tile in shared memory against bank conflicts, for the layouts that will access it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nvdsl.layout.registers import LANES, RegisterLayout

_BANKS, _BANK_BYTES, _WIDEST_ACCESS = 32, 4, 16


def padded_strides(
    shape: Sequence[int], itemsize: int, layouts: Sequence[RegisterLayout]
) -> tuple[int, ...]:
    """Tries each axis as the contiguous one, with each padding, for the fewest wavefronts."""
    options = [
        (axis, _strides(shape, axis, padding // itemsize))
        for axis in range(len(shape))[::-1]
        for padding in (0, 4, 8, 16, 32)
        # Short rows are not worth the memory.
        if padding % itemsize == 0 and 4 * padding <= shape[axis] * itemsize
    ]

    def cost(option: tuple[int, tuple[int, ...]]) -> int:
        return sum(_wavefronts(layout, option[0], option[1], itemsize) for layout in layouts)

    return min(options, key=cost)[1]


def _strides(shape: Sequence[int], contiguous: int, padding: int) -> tuple[int, ...]:
    strides, size = [1] * len(shape), shape[contiguous] + padding
    for axis in range(len(shape))[::-1]:
        if axis != contiguous:
            strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def _wavefronts(layout: RegisterLayout, axis: int, strides: Sequence[int], itemsize: int) -> int:
    """A wavefront serves 128 bytes of a warp's access, and one word of each bank."""
    others = [s for a, s in enumerate(strides) if a != axis and layout.shape[a] > 1]
    width = layout.vectorized(axis, math.gcd(_WIDEST_ACCESS // itemsize, *others))[0]
    words = max(width * itemsize // _BANK_BYTES, 1)
    starts = layout.coordinates[:LANES, 0] @ np.array(strides) * itemsize // _BANK_BYTES
    groups = (starts[:, None] + np.arange(words)).reshape(words, -1)
    each = sum(int(np.bincount(np.unique(group) % _BANKS).max()) for group in groups)
    return each * layout.length // width
