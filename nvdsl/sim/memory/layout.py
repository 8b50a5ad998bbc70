"""Which addresses of a state space are in use, and by what."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from nvdsl.sim.ptx.scalars import Array, round_up
from nvdsl.sim.ptx.syntax import Variable

#: A name, a start and a size in bytes.
Range = tuple[str, int, int]


class Layout:
    def __init__(self, ranges: Iterable[Range]) -> None:
        self.ranges = sorted(ranges, key=lambda each: each[1:])
        self.starts = [start for _, start, _ in self.ranges]
        self.ends = [start + size for _, start, size in self.ranges]
        self.end = max(self.ends, default=0)

    def covers(self, low: int, high: int) -> bool:
        """Whether one range holds all of `low:high`."""
        index = bisect_right(self.starts, low) - 1
        return index >= 0 and high <= self.ends[index]

    def outside(self, addresses: Array, nbytes: int) -> Array:
        ends = np.array([np.iinfo(np.int64).min, *self.ends])
        last = ends[np.searchsorted(self.starts, addresses, side="right")]
        stray: Array = (addresses >= last) | (addresses + nbytes > last)
        return stray

    def nearest(self, address: int) -> Range | None:
        def distance(each: Range) -> int:
            _, start, size = each
            # Running off the end is the more common mistake.
            return 2 * (start - address) if address < start else max(0, address - start - size + 1)

        return min(self.ranges, key=distance, default=None)


def pack(variables: Iterable[Variable], start: int, gap: int = 0) -> dict[Variable, int]:
    """Gives each variable an address, in order, with `gap` unused bytes after it."""
    addresses = {}
    for variable in variables:
        addresses[variable] = start = round_up(start, variable.align)
        start += variable.nbytes + gap
    return addresses


def layout_of(addresses: dict[Variable, int]) -> Layout:
    return Layout((variable.name, start, variable.nbytes) for variable, start in addresses.items())
