"""What a trace knows of global, shared and local memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.flow import Step
from nvdsl.estimator.sass.operands import WORD, Value, narrow, selected, some
from nvdsl.estimator.trace.groups import Group
from nvdsl.estimator.trace.inputs import Inputs

#: The words that an access read, and the lanes where they are not known.
Loaded = tuple[list[Value], Value]
#: Each word of local memory is a hidden register.
_LOCAL = "@local"
_SECTOR_SHIFT = 5
#: What a trace has done to a sector.
_DRAWN_FROM, _OVERWRITTEN = 1, 2
#: Stands for the address of the counter that cluster launch control draws from.
_LAUNCHER = -1


class Tickets:
    """Counters that atomics add to, as a dynamic tile scheduler's. They last for a whole launch.

    A block that is traced again draws the tickets that it drew before.
    """

    def __init__(self) -> None:
        self.added: dict[int, int] = defaultdict(int)
        self.drawn: dict[tuple[int, int, int, int], int] = {}
        #: The steps that drew from a counter whose start is not known.
        self.guessed: dict[Step, None] = {}

    @property
    def cancellations(self) -> int:
        """The tries to take over a cluster that has not started."""
        return self.added[_LAUNCHER]


class GlobalMemory:
    """The launch's arrays, less what the trace has overwritten."""

    def __init__(self, inputs: Inputs, tickets: Tickets, progress: Array) -> None:
        self._inputs, self._memory = inputs, inputs.launch.memory
        self._tickets, self._progress = tickets, progress
        self._draws: dict[tuple[int, int, int], int] = defaultdict(int)
        self._sectors: dict[range, Array] = {}
        #: The arrays that each store has gone to, and those of which nothing is known any more.
        self._targets: dict[Step, set[range]] = defaultdict(set)
        self._lost: set[range] = set()
        self._is_shared = False

    def _by_array(self, addresses: Array) -> Iterator[tuple[range, Array]]:
        """Each array, with the sectors of it that hold some of the addresses."""
        while len(addresses) and (extent := self._memory.extent(int(addresses[0]))):
            inside = (addresses >= extent.start) & (addresses < extent.stop)
            yield extent, addresses[inside] - extent.start >> _SECTOR_SHIFT
            addresses = addresses[~inside]

    def _mark(self, extent: range, sectors: Array, state: int) -> None:
        if extent not in self._sectors:
            self._sectors[extent] = np.zeros((len(extent) >> _SECTOR_SHIFT) + 1, np.int8)
        self._sectors[extent][sectors] = state

    def overwrite(self, step: Step, address: Value, lanes: Value) -> None:
        for extent, sectors in self._by_array(selected(address, lanes)[0]):
            self._targets[step].add(extent)
            self._mark(extent, sectors, _OVERWRITTEN)

    def overwrite_arrays(self, address: Value, lanes: Value) -> None:
        self._lost.update(extent for extent, _ in self._by_array(selected(address, lanes)[0]))

    def overwrite_all(self, stores: Iterable[Step]) -> None:
        self._lost.update(extent for step in stores for extent in self._targets.get(step, ()))

    def _is_spoilt(self, addresses: Array, spoilt_by: int) -> bool:
        for extent, sectors in self._by_array(addresses) if self._sectors or self._lost else ():
            if extent in self._lost:
                return True
            if extent in self._sectors and self._sectors[extent][sectors].max() >= spoilt_by:
                return True
        return False

    def _read(self, addresses: Array, nbytes: int, spoilt_by: int) -> Array | None:
        if self._is_spoilt(addresses, spoilt_by):
            return None
        found = self._memory.read(addresses, nbytes)
        return None if found is None else np.ascontiguousarray(found).view(f"u{min(nbytes, 4)}")

    def load(
        self, address: Value, lanes: Value, nbytes: int, is_strong: bool
    ) -> list[Value] | None:
        """Lanes that do not read get zeros."""
        addresses, lanes = selected(address, lanes)
        # Blocks that are not traced write to the same arrays, which shows once they synchronise.
        spoilt_by = 0 if is_strong or self._is_shared else _DRAWN_FROM
        if (rows := self._read(addresses, nbytes, spoilt_by)) is None:
            self._is_shared |= is_strong
            return None
        return _scattered(rows, lanes)

    def draw(self, g: Group, step: Step, address: Value, amounts: Value) -> Array | None:
        """Adds to counters. One that the whole grid shares starts at 0, unless that is known."""
        addresses, active = selected(address, g.spread(g.active))
        if (first := self._read(addresses, 4, _OVERWRITTEN)) is None:
            if len(np.unique(addresses)) != 1 or self._is_spoilt(addresses, _OVERWRITTEN):
                return None
            self._tickets.guessed[step], first = None, np.zeros((len(addresses), 1), np.uint32)
        for extent, sectors in self._by_array(addresses):
            self._mark(extent, sectors, _DRAWN_FROM)
        old = np.zeros(active.shape, np.int64)
        old[active] = first[:, 0] + self._take(g, active, addresses, amounts) & WORD
        return old

    def cancel(self, g: Group, active: Array) -> Array:
        """For each of these threads, how many tries to cancel a cluster came before its own."""
        before = np.zeros(active.shape, np.int64)
        before[active] = self._take(g, active, np.full(np.count_nonzero(active), _LAUNCHER), 1)
        return before

    def _take(self, g: Group, active: Array, addresses: Array, amounts: Value) -> Array:
        """The block that has done the least so far would get there first."""
        blocks, warps, lanes = np.nonzero(active)
        blocks, threads = g.blocks[blocks], g.warps[warps] * 32 + lanes
        columns = self._inputs.numbers[blocks], threads, addresses, g.spread(amounts)[active]
        rows = list(zip(*(each.tolist() for each in columns), strict=True))
        tickets, taken = self._tickets, [0] * len(rows)
        for at in np.argsort(self._progress[blocks], kind="stable").tolist():
            block, thread, counter, amount = rows[at]
            self._draws[block, thread, counter] += 1
            key = block, thread, counter, self._draws[block, thread, counter]
            if key not in tickets.drawn:
                tickets.drawn[key] = tickets.added[counter]
                tickets.added[counter] += amount
            taken[at] = tickets.drawn[key]
        return np.array(taken)


class SharedMemory:
    """Each block's bytes. An address is a block's position and an offset."""

    def __init__(self, inputs: Inputs) -> None:
        self._size = inputs.shared_bytes + 16
        self._bytes = np.zeros((len(inputs.numbers), self._size), np.uint8)
        self._is_known = np.zeros(self._bytes.shape, bool)
        #: The offsets that any block may know. Most stores are of tiles, and meet none of them.
        self._in_use = np.zeros(self._size, bool)
        self.holds_data = False

    def _meets_data(self, offset: Value, nbytes: int) -> bool:
        # An access is aligned, so it lies within one row.
        in_use = self._in_use.reshape(-1, nbytes) if self.holds_data else None
        return in_use is not None and some(in_use.take(offset // nbytes, axis=0, mode="clip"))

    def _index(self, block: Array, offset: Value, lanes: Value) -> tuple[Array, Array]:
        return selected(block * self._size + offset % (self._size - 16), lanes)

    def load(self, block: Array, offset: Value, lanes: Value, nbytes: int) -> Loaded:
        if not self._meets_data(offset, nbytes):
            return [], True
        starts, lanes = self._index(block, offset, lanes)
        at = starts[:, None] + np.arange(nbytes)
        lacking = ~self._is_known.ravel()[at].all(axis=1)
        if lacking.all():
            return [], True
        hidden = np.zeros(lanes.shape, bool)
        hidden[lanes] = lacking
        return _scattered(self._bytes.ravel()[at].view(f"u{min(nbytes, 4)}"), lanes), narrow(hidden)

    def store(
        self,
        block: Array,
        offset: Value,
        lanes: Value,
        nbytes: int,
        words: list[Value],
        hidden: Value,
    ) -> bool:
        """Says whether that changed anything."""
        if hidden is True and not self._meets_data(offset, nbytes):
            return False
        lanes, hidden, *words = np.broadcast_arrays(lanes, hidden, *words)
        starts, lanes = self._index(block, offset, lanes)
        at = starts[:, None] + np.arange(nbytes)
        is_known = ~np.broadcast_to(hidden, lanes.shape)[lanes][:, None]
        changes = some(self._is_known.ravel()[at] != is_known)
        self._is_known.ravel()[at] = is_known
        if is_known.any():
            rows = np.stack([np.broadcast_to(each, lanes.shape)[lanes] for each in words], axis=1)
            data = rows.astype(np.uint32).view(np.uint8)[:, :nbytes]
            changes |= some(self._bytes.ravel()[at] != data)
            self._bytes.ravel()[at] = data
            self._in_use[at[is_known[:, 0]] % self._size] = self.holds_data = True
        return changes

    def add(self, block: Array, offset: Value, lanes: Array, amounts: Value) -> Loaded:
        """An atomic, in the order of the threads."""
        first, hidden = self.load(block, offset, lanes, 4)
        if hidden is True:
            return [], True
        starts, added = self._index(block, offset, lanes)[0], selected(amounts, lanes)[0]
        order = np.argsort(starts, kind="stable")
        before = np.cumsum(added[order]) - added[order]
        old, ordered = np.zeros(lanes.shape, np.int64), starts[order]
        old[lanes] = (before - before[np.searchsorted(ordered, ordered)])[np.argsort(order)]
        np.add.at(self._bytes.ravel().view(np.uint32), starts // 4, added.astype(np.uint32))
        return [narrow(first[0] + old & WORD)], hidden

    def forget(self, offsets: slice = slice(None)) -> bool:
        """In every block. Says whether anything was known there."""
        if not self._in_use[offsets].any():
            return False
        self._is_known[:, offsets] = self._in_use[offsets] = False
        return True


def _local_words(g: Group, address: Value, nbytes: int) -> Iterator[tuple[int, str, Value]]:
    """For each word that an access reaches: which of a lane's it is, its name, and those lanes."""
    for start in np.unique(selected(address // 4, g.active)[0]).tolist():
        for at in range(-(-nbytes // 4)):
            yield at, f"{_LOCAL}{start + at}", narrow((address // 4 == start) & g.active)


def load_local(g: Group, address: Value, nbytes: int) -> Loaded:
    words, hidden = [0] * -(-nbytes // 4), False
    for at, name, lanes in _local_words(g, address, nbytes):
        words[at] = words[at] + (g.values.get(name, 0) >> 8 * (address % 4)) * lanes
        hidden = hidden | g.unknown.get(name, name not in g.values) & lanes
    return words, narrow(hidden) if some(g.active & (hidden ^ True)) else True


def store_local(g: Group, address: Value, nbytes: int, words: list[Value], hidden: Value) -> None:
    for at, name, lanes in _local_words(g, address, nbytes):
        value, lacking = words[at] if words else 0, hidden
        if nbytes < 4:
            mask = (1 << 8 * nbytes) - 1 << 8 * (address % 4)
            value = g.values[name] & ~mask | value << 8 * (address % 4) & mask
            lacking = hidden | g.unknown.get(name, False)
        g.write(name, value, lacking, lanes)


def forget_local(g: Group) -> None:
    g.unknown.update({name: True for name in g.values if name.startswith(_LOCAL)})


def _scattered(rows: Array, lanes: Array) -> list[Value]:
    words = np.zeros((rows.shape[1], *lanes.shape), np.int64)
    words[:, lanes] = rows.T
    return [narrow(each) for each in words]
