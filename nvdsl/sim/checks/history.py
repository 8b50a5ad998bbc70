"""An overflow table for shadow memory: any number of epochs for each cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.causality import index_ranges
from nvdsl.sim.checks.clocks import Precede
from nvdsl.sim.checks.ordering import Timeline
from nvdsl.sim.engine.lanes import lengths, run_starts
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.checks.clocks import Clocks

#: How many accesses are buffered before they are sorted and pruned.
BUDGET = 1 << 21
_PAIRS_AT_ONCE = 1 << 18
#: Takes earlier epochs, and beside each the position of a new access to its cell. One access's
#: epochs come together, oldest first. Says which of them are faults.
FaultTest = Callable[[Array, Array, Precede], Array]


def _by_cell(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """A stable sort. Sorting packed keys is several times faster than `argsort`."""
    cells, epochs = (np.concatenate(each) for each in zip(*parts, strict=True))
    shift = len(cells).bit_length()
    keys = np.sort(cells << shift | np.arange(len(cells)))
    return keys >> shift, epochs.take(keys & (1 << shift) - 1)


class History:
    """A log-structured merge of sorted runs, so that a search costs little at any size."""

    def __init__(self, timeline: Timeline, is_live: Callable[[Array, Array], Array]) -> None:
        self.timeline = timeline
        #: Says which epochs of these cells a later access could still race with.
        self.is_live = is_live
        self.pending: list[tuple[Array, Array]] = []
        self.runs: list[tuple[Array, Array]] = []
        self.unsorted, self.limit, self.settled = 0, BUDGET, 0
        #: Whether each cell has any accesses in `runs`.
        self.occupied = np.zeros(0, bool)

    def __bool__(self) -> bool:
        return bool(self.pending or self.runs)

    def add(self, cells: Array, epochs: Array) -> None:
        if len(cells):
            self.pending.append((cells, epochs))
            self.unsorted += len(cells) + 64
            if self.unsorted > BUDGET:
                self._sort()

    def forget(self, cells: Array) -> None:
        if self.runs:
            self.occupied[cells] = False

    def settle(self, settled: int) -> None:
        """Drops the instructions that came before a barrier of all the threads."""
        if settled > self.settled:
            self.settled = settled
            self.pending = [each for each in self.pending if each[1].max() > settled]

    def split(self, factor: int, cells: int) -> None:
        """Each cell has become `factor` cells, which makes `cells` in all."""

        def finer(cells: Array, epochs: Array) -> tuple[Array, Array]:
            return (cells[:, None] * factor + np.arange(factor)).ravel(), epochs.repeat(factor)

        self.pending = [finer(*each) for each in (*self.runs, *self.pending)]
        self.runs, self.occupied = [], np.zeros(cells, bool)

    def _sort(self) -> None:
        parts, self.pending, self.unsorted = self.pending, [], 0
        size = sum(len(cells) for cells, _ in parts)
        while self.runs and len(self.runs[-1][0]) <= 2 * size:
            parts.insert(0, self.runs.pop())
            size += len(parts[0][0])
        for index, (cells, epochs) in enumerate(parts):
            at = np.flatnonzero(self.is_live(cells, epochs))
            parts[index] = cells.take(at), epochs.take(at)
        cells, epochs = _by_cell(parts)
        if len(cells) > self.limit:
            cells, epochs = self._thinned(cells, epochs)
            self.limit = max(BUDGET, 2 * len(cells))
        if len(cells):
            self.runs.append((cells, epochs))
            self.occupied[cells] = True

    def _thinned(self, cells: Array, epochs: Array) -> tuple[Array, Array]:
        """Keeps each agent's last access of each kind.

        With no releases, nothing can follow a block that has exited, so all those count as one
        agent.
        """
        timeline = self.timeline
        keys = epochs & (1 << timeline.tick_shift) - 1
        if not timeline.levels:
            keys |= timeline.agent_mask * timeline.exited[timeline.block_of(epochs)]
        starts = run_starts(cells)
        keys |= np.arange(len(starts)).repeat(lengths(starts, len(cells))) << timeline.tick_shift
        order = np.argsort(keys)
        at = np.sort(np.maximum.reduceat(order, run_starts(keys[order])))
        return cells[at], epochs[at]

    def has(self, cells: Array) -> Array:
        if self.pending:
            self._sort()
        return self.occupied.take(cells)

    def find(self, cells: Array) -> tuple[Array, Array]:
        """The live accesses to these cells, by cell and then oldest first."""
        cells, parts = np.sort(cells), []
        cells = cells[run_starts(cells)]
        for keys, epochs in self.runs:
            starts = keys.searchsorted(cells)
            at = index_ranges(starts, keys.searchsorted(cells, "right") - starts)
            at = at[self.is_live(keys.take(at), epochs.take(at))]
            parts.append((keys.take(at), epochs.take(at)))
        return parts[0] if len(parts) == 1 else _by_cell(parts)

    def faults(
        self, clocks: Clocks, cells: Array, ids: Array, is_fault: FaultTest
    ) -> Iterator[tuple[Array, Array]]:
        """Pairs each new access with the earlier ones to its cell. Gives those that are faults."""
        if not self or not len(at := np.flatnonzero(self.has(cells))) or not self.runs:
            return
        found, epochs = self.find(wanted := cells[at])
        starts = found.searchsorted(wanted)
        counts = found.searchsorted(wanted, "right") - starts

        def ask(which: Array, precede: Precede) -> Iterator[tuple[Array, Array]]:
            if len(which := which[counts[which] > 0]):
                for part in np.split(
                    which, run_starts(counts[which].cumsum() // _PAIRS_AT_ONCE)[1:]
                ):
                    earlier = epochs.take(index_ranges(starts[part], counts[part]))
                    part = part.repeat(counts[part])
                    if (bad := is_fault(earlier, at.take(part), precede)).any():
                        yield part[bad], earlier[bad]

        suspects = np.arange(len(at))
        if counts.sum() > 4 * len(found) + 4096:
            # There are too many pairs. Try one lane for each block first: a barrier mostly orders
            # them all.
            keys = wanted * clocks.batch.blocks + clocks.batch.block_of[ids[at]]
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
            doubted = np.zeros(len(first), bool)
            for positions, _ in ask(first, clocks.precede_all(ids[at])):
                doubted[inverse[positions]] = True
            suspects = suspects[doubted[inverse]]
        for positions, earlier in ask(suspects, clocks.precede):
            yield at[positions], earlier
