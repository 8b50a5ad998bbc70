"""Shadow memory: for each cell of a segment, the accesses that a later one could race with.

A weak write that races with nothing follows all earlier accesses to its cell, so they can be
dropped. What is kept is that write, and every access since.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl.sim.checks.flags import ReleaseSequences
from nvdsl.sim.checks.history import BUDGET, History
from nvdsl.sim.checks.ordering import CLUSTER, GPU, Timeline
from nvdsl.sim.ptx.scalars import Array

#: What one deferred instruction counts for against `BUDGET`, in accesses.
_ENTRY_COST = 32
#: From this many accesses on, it pays to look for an earlier read's pattern in a new one.
_LONG = 4096


class _Read(NamedTuple):
    """One instruction's weak reads, of the units `start + units` in epochs `timestamp + agents`."""

    start: int
    units: Array
    nbytes: int
    agents: Array
    timestamp: int

    def sharing_arrays_of(self, other: _Read) -> _Read | None:
        """The same read as `other` shifted, if it is that, so that the two can share arrays."""
        if len(self.units) != len(other.units):
            return None
        units, agents = self.units - other.units, self.agents - other.agents
        if (units != units[0]).any() or (agents != agents[0]).any():
            return None
        start, timestamp = self.start + int(units[0]), self.timestamp + int(agents[0])
        return _Read(start, other.units, self.nbytes, other.agents, timestamp)


class Shadow:
    def __init__(self, nbytes: int, timeline: Timeline, barriers: Array | None = None) -> None:
        self.nbytes = nbytes
        self.timeline = timeline
        #: For shared memory, each block's last epoch before a barrier of all its threads.
        self.barriers = barriers
        #: Cells are as wide as the narrowest access so far.
        self.cell = 0
        #: Epochs by cell: "write" is the last weak write, "overwritten" the last of another value,
        #: "reader" a weak read, and "remote reader" one from another cluster. "sequence" is the
        #: number of the cell's release sequence, and "sequence end" its last write.
        self.tables: dict[str, Array] = {}
        #: Most memory that is read is never written, so weak reads are only listed until a write
        #: comes. Then the table "reader" takes one for each cell, and `readers` the others.
        self.deferred: list[_Read] = []
        self.deferred_count = 0
        #: The same, after a loop's reads have been made to share their arrays.
        self.packed: list[_Read] = []
        self.patterns: dict[bytes, Array] = {}
        self.readers = History(timeline, self._is_live_read)
        # A barrier does not settle an atomic for TMA, which also needs a proxy fence.
        self.strong = History(
            timeline, self._since_write if timeline.first_column else self.is_live
        )
        #: Unordered weak writes of the value that the table "write" stored.
        self.duplicates = History(timeline, self.is_live)
        self.sequences = ReleaseSequences()
        #: A bit for each size of strong access so far. With two, the table "words" has them by
        #: cell.
        self.words = 0

    def __getitem__(self, name: str) -> Array:
        """A table with an integer for each cell, which takes no memory until it is written."""
        if name not in self.tables:
            self.tables[name] = np.zeros(self.nbytes // self.cell, int)
        return self.tables[name]

    def cells(self, units: Array, nbytes: int, *beside: Array) -> tuple[Array, ...]:
        """The cells that the units cover, and each of `beside` repeated to match."""
        if nbytes < self.cell or not self.cell:
            factor, self.cell = self.cell // nbytes, nbytes
            self.tables = {name: table.repeat(factor) for name, table in self.tables.items()}
            for history in self.readers, self.strong, self.duplicates:
                history.split(factor, self.nbytes // nbytes)
        count = nbytes // self.cell
        if count == 1:
            return units, *beside
        cells = (units[:, None] * count + np.arange(count)).ravel()
        return cells, *(each.repeat(count) for each in beside)

    def _since_write(self, cells: Array, epochs: Array) -> Array:
        if "write" not in self.tables:
            return np.ones(len(cells), bool)
        return self.timeline.tick_of(epochs) >= self.timeline.tick_of(self["write"].take(cells))

    def is_live(self, cells: Array, epochs: Array) -> Array:
        """Whether each access came after its cell's write, and after its block's last barrier."""
        found = self._since_write(cells, epochs)
        if self.barriers is not None and self.barriers.any():
            per_block = self.nbytes // self.cell // len(self.barriers)
            found &= epochs > self.barriers.take(cells // per_block)
        return found

    def _is_live_read(self, cells: Array, epochs: Array) -> Array:
        found = self.is_live(cells, epochs)
        return (
            found & (self["remote reader"].take(cells) == 0)
            if "remote reader" in self.tables
            else found
        )

    def add_read(
        self, units: Array, nbytes: int, agents: Array, timestamp: int, settled: int
    ) -> None:
        read = _Read(0, units, nbytes, agents, timestamp)
        may_repeat = self.deferred and self.barriers is None and len(units) >= _LONG
        moved = read.sharing_arrays_of(self.deferred[-1]) if may_repeat else None
        self.deferred.append(moved or read)
        self.deferred_count += _ENTRY_COST + (0 if moved else len(units))
        if self.deferred_count > BUDGET:
            self._pack(settled)
            size = sum(map(len, self.patterns.values())) + _ENTRY_COST * len(self.packed)
            if size > max(2 * BUDGET, self.nbytes // 4):
                self.index_reads(settled)

    def _pack(self, settled: int) -> None:
        def shared(values: Array) -> Array:
            key = values.astype(int, copy=False).tobytes()
            return self.patterns.setdefault(key, np.frombuffer(key, int))

        for start, units, nbytes, agents, timestamp in self.deferred:
            if agents[0] + timestamp > settled:
                start, pattern = start + int(units[0]), shared(units - units[0])
                self.packed.append(_Read(start, pattern, nbytes, shared(agents), timestamp))
        self.deferred, self.deferred_count = [], 0

    def index_reads(self, settled: int) -> None:
        reads = self.packed + self.deferred
        self.packed, self.patterns, self.deferred, self.deferred_count = [], {}, [], 0
        for start, units, nbytes, agents, timestamp in reads:
            if agents[0] + timestamp > settled:
                units = units + start if start else units
                self._index(*self.cells(units, nbytes, agents + timestamp))

    def _index(self, cells: Array, epochs: Array) -> None:
        if "remote reader" in self.tables:
            at = np.flatnonzero(self["remote reader"].take(cells) == 0)
            cells, epochs = cells.take(at), epochs.take(at)
        reader = self["reader"]
        previous = reader.take(cells)
        reader[cells] = epochs
        if previous.any():
            others = (previous ^ epochs) & self.timeline.agent_mask != 0
            self._spill(cells, previous, others & (previous != 0))
        self._spill(cells, epochs, reader.take(cells) != epochs)

    def _spill(self, cells: Array, epochs: Array, chosen: Array) -> None:
        if not chosen.any():
            return
        timeline, at = self.timeline, np.flatnonzero(chosen)
        at = at[self.is_live(cells.take(at), epochs.take(at))]
        cells, epochs = cells.take(at), epochs.take(at)
        if self.barriers is None and not timeline.levels:
            # With no releases, any write races with one of two clusters' reads, so keep just two.
            both = timeline.block_of(epochs), timeline.block_of(self["reader"].take(cells))
            if (far := timeline.distance(*both) == GPU).any():
                self["remote reader"][cells[far]] = epochs[far]
                cells, epochs = cells[~far], epochs[~far]
        self.readers.add(cells, epochs)

    def add_strong(self, cells: Array, epochs: Array) -> Array:
        """Records strong accesses. Gives the positions of those whose scope needs checking."""
        timeline = self.timeline
        self.strong.add(cells, epochs)
        widest = GPU if self.barriers is None else min(timeline.cluster_size, CLUSTER)
        if timeline.narrowest_scope >= widest:
            return cells[:0]
        blocks = timeline.block_of(epochs)
        # Each counts from the far end, so that 0 stands for a cell with no strong access.
        np.maximum.at(last := self["last block"], cells, blocks)
        np.maximum.at(first := self["first block"], cells, timeline.blocks - blocks)
        np.maximum.at(narrowest := self["scope"], cells, GPU - timeline.strength_of(epochs))
        reach = timeline.distance(timeline.blocks - first.take(cells), last.take(cells))
        return np.flatnonzero(reach > GPU - narrowest.take(cells))

    def mixes_sizes(self, cells: Array, words: int) -> Array:
        """The positions at which an earlier strong access may have had another size."""
        if self.words in (0, words):
            self.words = words
            return cells[:0]
        if "words" not in self.tables:
            self["words"][:] = self.words * self.strong.has(np.arange(self.nbytes // self.cell))
        self.words |= words
        self["words"][cells] |= words
        return np.flatnonzero(self["words"].take(cells) != words)

    def add_write(self, cells: Array, epochs: Array) -> None:
        self["write"][cells] = epochs
        for history in self.readers, self.strong, self.duplicates:
            history.forget(cells)
        if "sequence" in self.tables:
            self["sequence"][cells] = 0

    def writes(self, offset: int, nbytes: int) -> Array:
        """The last weak write to each cell of a range."""
        if "write" not in self.tables:
            return np.zeros(1, int)
        return self["write"][offset // self.cell : (offset + nbytes) // self.cell]
