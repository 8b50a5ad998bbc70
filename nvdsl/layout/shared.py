"""Where the elements of a tile lie in shared memory: digits for each axis, then an XOR swizzle.

A swizzled tile is made of swizzle atoms, each 8 rows of one swizzle width. The atoms of all the
rows come first, and then those of the next columns. See the PTX manual, "Shared Memory Layout and
Swizzling". A coordinate may be an int, a NumPy array or a run-time integer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from nvdsl.layout.digits import Digit, Digits, apply, size_of

#: A swizzle exchanges chunks of this many bytes.
CHUNK_BYTES = 16
ATOM_ROWS = 8
#: TMA needs a tile to start on this many bytes.
TILE_ALIGNMENT = 128
#: A chunk moves by the number of its 128-byte line, which starts this many bits above its own.
_SWIZZLE_SHIFT = 3


@dataclass(frozen=True)
class SharedLayout:
    #: Steps count elements. As in CuTe, an axis's last digit takes all that the others leave.
    axes: tuple[Digits, ...]
    itemsize: int
    #: In bytes; 0 for none. At 16 no chunk moves, but the tile is still made of atoms.
    swizzle_width: int = 0

    @classmethod
    def of_tile(
        cls,
        shape: Sequence[int],
        itemsize: int,
        swizzle_width: int | None = None,
        stages: Sequence[int] = (),
    ) -> Self:
        """Tiles as TMA and wgmma take them, one after the other along the first axes, `stages`.

        A row must be a whole number of swizzle widths.
        """
        width = swizzle_width or 0
        *rows, columns = shape
        atom_columns = width // itemsize or columns
        unit = _alignment(width) // itemsize
        atom_step = -(-math.prod(rows) * atom_columns // unit) * unit
        row = Digit(atom_columns, (1,)), Digit(columns // atom_columns, (atom_step,))
        outer = _row_major(stages, row[1].size * atom_step)
        axes = (*outer, *_row_major(rows, atom_columns), row if width else row[:1])
        return cls(axes, itemsize, width)

    @property
    def alignment(self) -> int:
        """The swizzle is computed from the address itself, so a tile starts on a whole atom."""
        return _alignment(self.swizzle_width)

    @property
    def nbytes(self) -> int:
        end = max(size * step[0] for axis in self.axes for size, step in axis) * self.itemsize
        return -(-end // self.alignment) * self.alignment

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, within an atom."""
        return tuple(axis[0].step[0] for axis in self.axes)

    @property
    def contiguous_axis(self) -> int | None:
        """The axis that runs along the rows of the atoms; None in a view that has dropped it."""
        return next((number for number, axis in enumerate(self.axes) if len(axis) > 1), None)

    @property
    def atom_stride(self) -> int:
        """The bytes from one atom to the next along the contiguous axis."""
        assert self.contiguous_axis is not None
        return self.axes[self.contiguous_axis][1].step[0] * self.itemsize

    def offset(self, coordinates: Sequence[Any]) -> Any:
        """In elements, before the swizzle, which is how TMA and wgmma take an address."""
        offset = 0
        for (*low, last), coordinate in zip(self.axes, coordinates, strict=True):
            (within,) = apply(low, coordinate, 1)
            offset = offset + (coordinate // size_of(low) * last.step[0] + within)
        return offset

    def swizzle(self, offset: Any) -> Any:
        """Where the element at `offset` lies. On bytes, this is CuTe's Swizzle<B, 4, 3>."""
        mask = max(self.swizzle_width - CHUNK_BYTES, 0) // self.itemsize
        return offset ^ (offset >> _SWIZZLE_SHIFT & mask) if mask else offset

    def view(self, strides: Sequence[Any], contiguous_axis: int | None) -> Self:
        """The same atoms under other axes. It keeps no lengths, so like views compare equal."""
        axes: list[Digits] = [(Digit(1, (stride,)),) for stride in strides]
        if contiguous_axis is not None:
            assert self.contiguous_axis is not None
            within, across = self.axes[self.contiguous_axis]
            axes[contiguous_axis] = within, Digit(1, across.step)
        return replace(self, axes=tuple(axes))


def _alignment(swizzle_width: int) -> int:
    return max(TILE_ALIGNMENT, ATOM_ROWS * swizzle_width)


def _row_major(shape: Sequence[int], step: int) -> list[Digits]:
    steps = (step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return [(Digit(side, (each,)),) for side, each in zip(shape, steps, strict=True)]
