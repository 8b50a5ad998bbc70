"""Memory as it would be after work that did not run: patches over the real bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.device import Device, TensorMapFields

Array = NDArray[Any]


class Unknown(NamedTuple):
    #: The kernel that did not run, or "" if nothing has written the bytes.
    kernel: str = ""
    #: Works out what a small launch would have written, as `Patch.read` gives it.
    simulate: Callable[[Array, int], Array | None] | None = None


class Patch(NamedTuple):
    """The byte at an address `a` from `low` to `high` is that of `content` at `a - origin`."""

    low: int
    high: int
    #: An array's bytes repeat, as a fill's pattern does. A device stands for its real memory.
    content: Array | Device | Unknown
    origin: int = 0

    def cut(self, low: int, high: int) -> Patch:
        return self._replace(low=max(low, self.low), high=min(high, self.high))

    def moved(self, distance: int) -> Patch:
        return Patch(
            self.low + distance, self.high + distance, self.content, self.origin + distance
        )

    def read(self, addresses: Array, nbytes: int) -> Array | None:
        if isinstance(self.content, Unknown):
            simulate = self.content.simulate
            return simulate(addresses - self.origin, nbytes) if simulate else None
        if isinstance(self.content, Device):
            return self.content.peek(addresses - self.origin, nbytes)
        offsets = (addresses - self.origin)[:, None] + np.arange(nbytes)
        rows: Array = self.content[offsets % len(self.content)]
        return rows


@dataclasses.dataclass(frozen=True)
class Overlay:
    """A `DeviceMemory`. A change makes a new one, so that each launch keeps its own."""

    #: The real memory behind each array, the most recently used last.
    arrays: tuple[Patch, ...] = ()
    #: In order of address, and apart from one another.
    patches: tuple[Patch, ...] = ()
    maps: Mapping[bytes, TensorMapFields] = dataclasses.field(default_factory=dict)
    #: What keeps the memory alive, and its addresses from being given out again.
    owners: object = None

    def with_array(self, array: Patch) -> Overlay:
        others = (each for each in self.arrays if each[:2] != array[:2])
        return dataclasses.replace(self, arrays=(*others, array))

    def without_array(self, address: int) -> Overlay:
        others = tuple(each for each in self.arrays if each.low != address)
        return dataclasses.replace(self, arrays=others)

    def with_patches(self, low: int, high: int, *new: Patch) -> Overlay:
        """With `new` in place of what lay from `low` to `high`."""
        before = (each.cut(0, low) for each in self.patches if each.low < low)
        after = (each.cut(high, each.high) for each in self.patches if each.high > high)
        return dataclasses.replace(self, patches=(*before, *new, *after))

    def array_at(self, address: int) -> Patch | None:
        return next((a for a in reversed(self.arrays) if a.low <= address < a.high), None)

    def pieces(self, real: Patch) -> Iterator[Patch]:
        """The patches that lie on `real`, and `real` itself between them."""
        done = real.low
        for patch in self.patches:
            if patch.high > done and patch.low < real.high:
                if patch.low > done:
                    yield real.cut(done, patch.low)
                yield patch.cut(done, real.high)
                done = patch.high
        if done < real.high:
            yield real.cut(done, real.high)

    def extent(self, address: int) -> range | None:
        array = self.array_at(address)
        return range(array.low, array.high) if array else None

    def read(self, addresses: Array, nbytes: int) -> Array | None:
        addresses = np.asarray(addresses).astype(np.int64).ravel()
        rows, pending = np.empty((len(addresses), nbytes), np.uint8), np.arange(len(addresses))
        while len(pending):
            left = addresses[pending]
            if not (array := self.array_at(int(left[0]))) or left[0] + nbytes > array.high:
                return None
            inside = (array.low <= left) & (left <= array.high - nbytes)
            if (found := self._read_array(array, left[inside], nbytes)) is None:
                return None
            rows[pending[inside]], pending = found, pending[~inside]
        return rows

    def _read_array(self, array: Patch, addresses: Array, nbytes: int) -> Array | None:
        pieces = list(self.pieces(array))
        if len(pieces) == 1:
            return pieces[0].read(addresses, nbytes)
        # A row may lie across two pieces, so it is read byte by byte.
        each_byte = (addresses[:, None] + np.arange(nbytes)).ravel()
        which = np.searchsorted([piece.high for piece in pieces], each_byte, "right")
        data = np.empty((len(each_byte), 1), np.uint8)
        for index in np.flatnonzero(np.bincount(which)):
            chosen = which == index
            if (found := pieces[index].read(each_byte[chosen], 1)) is None:
                return None
            data[chosen] = found
        return data.reshape(-1, nbytes)

    def tensor_map(self, encoded: bytes) -> TensorMapFields | None:
        return self.maps.get(bytes(encoded))
