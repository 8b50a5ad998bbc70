"""Register layouts: which element of a tile each (register, lane, warp) holds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import Self

from nvdsl.layout.digits import (
    Digit,
    Digits,
    Table,
    along,
    apply,
    coalesce,
    digits_of,
    size_of,
    tabulate,
)

LANES = 32


@dataclass(frozen=True)
class RegisterLayout:
    """An element's coordinates are the sum of what the three lists of digits give.

    Along each axis the digits count every position once. A digit of a lane or a warp may also have
    no step, and then several threads hold each element.
    """

    shape: tuple[int, ...]
    register: Digits
    lane: Digits
    warp: Digits = ()

    def __post_init__(self) -> None:
        for level in ("register", "lane", "warp"):
            object.__setattr__(self, level, coalesce(getattr(self, level)))

    @classmethod
    def accumulator(cls, rows: int, columns: int, warps: int) -> Self:
        """That of mma.sync and wgmma (PTX manual, "Matrix Fragments for wgmma.mma_async")."""
        register = (
            Digit(2, (0, 1)),
            Digit(2, (8, 0)),
            Digit(columns // 8, (0, 8)),
            Digit(rows // (16 * warps), (16 * warps, 0)),
        )
        lane = Digit(4, (0, 2)), Digit(8, (1, 0))
        return cls((rows, columns), register, lane, (Digit(warps, (16, 0)),))

    @classmethod
    def tensor_memory(cls, rows: int, columns: int, lanes: int, width: int, packed: int) -> Self:
        """That of tcgen05.ld and tcgen05.st (PTX manual, "Data Movement Shape").

        A warp has a quarter of the rows. It moves `lanes` of them by `width` 32-bit columns at a
        time, each of `packed` elements: 32 by 1 is .32x32b, and 16 by 8 is .16x256b.
        """
        across = min(width, 4)
        run, down = width // across * packed, LANES // across
        register = (
            Digit(run, (0, 1)),
            Digit(lanes // down, (down, 0)),
            Digit(columns // (across * run), (0, across * run)),
            Digit(rows // 4 // lanes, (lanes, 0)),
        )
        lane = Digit(across, (0, run)), Digit(down, (1, 0))
        return cls((rows, columns), register, lane, (Digit(4, (rows // 4, 0)),))

    @classmethod
    def blocked(cls, shape: Sequence[int], warps: int, vector: int) -> Self:
        """Neighbouring threads hold neighbouring runs of up to `vector` along the last axis."""
        rank, covered = len(shape), [1] * len(shape)

        def deal(count: int, axes: Sequence[int]) -> Digits:
            digits = []
            for axis in axes:
                size = math.gcd(count, shape[axis] // covered[axis])
                digits.append(along(axis, rank, size, covered[axis]))
                covered[axis], count = covered[axis] * size, count // size
            return *digits, Digit(count, (0,) * rank)

        axes = range(rank)[::-1]
        run, lane, warp = deal(vector, axes[:1])[:-1], deal(LANES, axes), deal(warps, axes)
        return cls(tuple(shape), run + deal(math.prod(shape), axes)[:-1], lane, warp)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def length(self) -> int:
        """How many elements one thread holds."""
        return size_of(self.register)

    @property
    def warps(self) -> int:
        return size_of(self.warp)

    @property
    def threads(self) -> int:
        return LANES * self.warps

    @property
    def copies(self) -> int:
        """How many threads hold each element."""
        return self.length * self.threads // math.prod(self.shape)

    @property
    def is_replicated(self) -> bool:
        return self.copies > 1

    @property
    def is_replicated_across_warps(self) -> bool:
        return not all(any(digit.step) for digit in self.warp)

    @functools.cached_property
    def offsets(self) -> Table:
        """For each register, its coordinates relative to the thread's first element."""
        return tabulate(self.register, self.rank)

    @functools.cached_property
    def coordinates(self) -> Table:
        """Indexed by thread, register and axis."""
        return tabulate(self.lane + self.warp, self.rank)[:, None] + self.offsets

    def origin_of(self, lane: Any, warp: Any) -> tuple[Any, ...]:
        """The coordinates of a thread's first element."""
        parts = apply(self.lane, lane, self.rank), apply(self.warp, warp, self.rank)
        return tuple(a + b for a, b in zip(*parts, strict=True))

    def registers_at(self, offsets: Table) -> list[int]:
        """The register at each offset from a thread's first element, or -1 where it has none."""
        return [self._register_at.get(tuple(offset), -1) for offset in offsets.tolist()]

    @functools.cached_property
    def _register_at(self) -> dict[tuple[int, ...], int]:
        return {tuple(offset): number for number, offset in enumerate(self.offsets.tolist())}

    def lane_bits(self, axis: int | None = None) -> list[int]:
        """The bits of the lane's number that move along an axis, or along any."""
        bits = [1 << bit for bit in range(LANES.bit_length() - 1)]
        steps = [apply(self.lane, bit, self.rank) for bit in bits]
        moves = [any(step) if axis is None else step[axis] for step in steps]
        return list(itertools.compress(bits, moves))

    def is_valid(self) -> bool:
        digits = self.register + self.lane + self.warp
        if any(np.count_nonzero(step) > 1 for _, step in digits):
            return False
        for axis, side in enumerate(self.shape):
            counted = coalesce(sorted((d for d in digits if d.step[axis]), key=lambda d: d.step))
            if counted != coalesce([along(axis, self.rank, side)]):
                return False
        return size_of(self.lane) == LANES and all(any(step) for _, step in self.register)

    def with_digits(self, shape: Sequence[int], *levels: Sequence[Digit]) -> Self:
        """`levels` are the digits of the register, the lane and the warp."""
        register, lane, warp = map(tuple, levels)
        register = tuple(digit for digit in register if any(digit.step))
        return dataclasses.replace(
            self, shape=tuple(shape), register=register, lane=lane, warp=warp
        )

    def transposed(self, axes: Sequence[int | None]) -> Self:
        """The axes in a new order. None adds a side of 1, and a side of 1 may be left out."""

        def pick(vector: Sequence[int], new: int) -> tuple[int, ...]:
            return tuple(new if axis is None else vector[axis] for axis in axes)

        levels = self.register, self.lane, self.warp
        return self.with_digits(
            pick(self.shape, 1), *([Digit(n, pick(step, 0)) for n, step in ds] for ds in levels)
        )

    def expanded(self, rank: int) -> Self:
        """With leading sides of 1, as NumPy broadcasts."""
        return self.transposed([*[None] * (rank - self.rank), *range(self.rank)])

    def resized(self, axis: int, side: int, stride: int = 1) -> Self:
        """A layout for `side` of the positions along an axis, taken `stride` apart.

        Digits keep their order, so that a slice or a concatenation stays in its threads if it can.
        """
        levels = [[[digit] for digit in ds] for ds in (self.register, self.lane, self.warp)]
        places = sorted(
            (place[0].step[axis], level, position)
            for level, digits in enumerate(levels)
            for position, place in enumerate(digits)
            if place[0].step[axis]
        )
        covered, zero = 1, (0,) * self.rank
        for count, (_, level, position) in enumerate(places, 1):
            size = whole = levels[level][position][0].size
            if level == 0:
                skipped = math.gcd(size, stride)
                stride, size = stride // skipped, size // skipped
            takes_rest = level == 0 and count == len(places)
            size = side // covered if takes_rest else math.gcd(size, side // covered)
            left_over = Digit(whole // size if level else 1, zero)
            levels[level][position] = [along(axis, self.rank, size, covered), left_over]
            covered *= size
        levels[0].append([along(axis, self.rank, side // covered, covered)])
        shape = (*self.shape[:axis], side, *self.shape[axis + 1 :])
        return self.with_digits(shape, *([d for place in ds for d in place] for ds in levels))

    def reduced_to(self, shape: Sequence[int]) -> Self:
        """For a shape that broadcasts to this one's, so that doing so moves nothing."""
        layout, extra = self, self.rank - len(shape)
        for axis, side in enumerate((1,) * extra + tuple(shape)):
            layout = layout if side == layout.shape[axis] else layout.resized(axis, side)
        return layout.transposed(range(extra, self.rank))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """The same elements in the same registers, in row-major order; None if no digits say so."""
        levels = []
        for digits in self.register, self.lane, self.warp:
            flat = flatten(tabulate(digits, self.rank), self.shape)
            if (found := digits_of(np.stack(np.unravel_index(flat, shape), -1))) is None:
                return None
            levels.append(found)
        layout = self.with_digits(shape, *levels)
        return layout if layout.is_valid() else None

    def outer(self, other: Self) -> Self | None:
        """The layout of a column by a row, if the two use different digits of the threads."""
        lane, warp = (
            digits_of(tabulate(mine, self.rank) + tabulate(theirs, self.rank))
            for mine, theirs in ((self.lane, other.lane), (self.warp, other.warp))
        )
        if lane is None or warp is None:
            return None
        column, row = sorted((self, other), key=lambda layout: layout.shape[-1])
        register = itertools.chain(*itertools.zip_longest(row.register, column.register))
        shape = np.maximum(self.shape, other.shape).tolist()
        layout = self.with_digits(shape, list(filter(None, register)), lane, warp)
        return layout if layout.is_valid() else None

    def vectorized(self, axis: int, most: int) -> tuple[int, Self]:
        """The longest run of neighbours along an axis, up to `most`, that each thread holds.

        Also gives the layout with its registers reordered, so that each run's are consecutive.
        """
        unit = sorted((d for d in self.register if d.step[axis]), key=lambda digit: digit.step)
        first = (coalesce(unit) or [along(axis, self.rank, 1)])[0]
        width = math.gcd(first.size, most) if first.step[axis] == 1 else 1
        if width == 1:
            return 1, self
        kept = []
        for size, step in self.register:
            # The part of this digit that lies within the run.
            taken = math.gcd(size, max(width // step[axis], 1)) if step[axis] else 1
            kept.append(Digit(size // taken, tuple(taken * s for s in step)))
        register = along(axis, self.rank, width), *kept
        layout = self.with_digits(self.shape, register, self.lane, self.warp)
        return (width, layout) if layout.is_valid() else (1, self)


def flatten(coordinates: Table, shape: Sequence[int]) -> Table:
    """Row-major positions, for coordinates along the last axis of a table."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return coordinates @ np.array(strides, np.int64)
