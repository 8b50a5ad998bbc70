"""Where a matrix descriptor of wgmma or tcgen05 puts its tile in shared memory.

The two have the same fields (PTX manual, "Matrix Descriptor Format" and 9.7.16.4.1), and tcgen05
gives a meaning to two bits that wgmma ignores.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.tma import swizzle
from nvdsl.sim.ptx.scalars import Array

#: The 128-byte swizzle that moves pieces of 32 bytes.
ATOMS_OF_32_BYTES = 1 << 61
#: LBO is the address at which a row goes on past the end of its swizzle atom.
ABSOLUTE_LBO = 1 << 52
TCGEN05_BITS = ATOMS_OF_32_BYTES | ABSOLUTE_LBO
_SWIZZLE_WIDTHS = (0, 128, 64, 32)
_FIELD = 0x3FFF


@lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, lines: int, length: int, mn_major: bool) -> Array:
    """The addresses of a tile's 16-byte chunks, for `lines` of `length` bytes.

    A line runs along K if the tile is K-major, and along M or N if it is transposed, or MN-major.
    Either way a swizzle atom is 8 lines of the swizzle width, and LBO and SBO, the leading and
    stride byte offsets, step from atom to atom.
    """
    start, lbo, sbo = ((descriptor >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    width, base = _SWIZZLE_WIDTHS[descriptor >> 62], (descriptor >> 49 & 7) << 7
    line, byte = np.arange(lines)[:, None], np.arange(0, length, CHUNK)
    if descriptor & ATOMS_OF_32_BYTES:
        offsets = line % 4 * 128 + line // 4 * sbo + byte % 128 + byte // 128 * lbo + start - base
        return swizzle(offsets, 128, atom=32) + base
    if descriptor & ABSOLUTE_LBO:
        past = start % 128 + byte - 128
        along = np.where(past < 0, byte, lbo // 128 * 128 + past - start)
        offsets = line % 8 * width + line // 8 * sbo + along
    elif width:
        offsets = line % 8 * width + line // 8 * sbo + byte % width + byte // width * lbo
    else:
        down, across = (lbo, sbo) if mn_major else (sbo, lbo)
        offsets = line % 8 * CHUNK + line // 8 * down + byte // CHUNK * across
    return swizzle(offsets + (start - base), width) + base
