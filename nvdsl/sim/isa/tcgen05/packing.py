"""Elements of 4 and 6 bits in padded chunks of shared memory (PTX manual, 9.7.16.9.1).

A chunk of 16 bytes has 16 elements at its start. In tensor memory each has a byte, in which it
ends at bit 5.
"""

from __future__ import annotations

import numpy as np

from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.ptx.scalars import Array


def _bytes_of(data: Array, bits: int) -> tuple[Array, Array, Array]:
    """For each element, the bytes in which it starts and ends, and its first bit."""
    chunks, starts = data.reshape(*data.shape[:-1], -1, CHUNK), np.arange(CHUNK) * bits
    low, high = (chunks.take(each // 8, axis=-1) for each in (starts, starts + bits - 1))
    return low, high, (starts % 8).astype(np.uint16)


def decompress(data: Array, bits: int) -> Array:
    if bits >= 8:
        return data
    low, high, shifts = _bytes_of(data, bits)
    fields = (low | high.astype(np.uint16) << 8) >> shifts & 2**bits - 1
    return np.asarray(fields << 6 - bits, np.uint8).reshape(data.shape)


def decompress_marks(marks: Array, bits: int) -> Array:
    """The padding may be undefined."""
    return marks if bits >= 8 else np.maximum(*_bytes_of(marks, bits)[:2]).reshape(marks.shape)
