"""Checks each access against the earlier ones to its bytes (PTX manual, section 8.7.1).

Two accesses race if one is a write, neither happens before the other, and they are not morally
strong (section 8.7): both strong, of one size, and with scopes that include each other. Compilers
rely on two exceptions: weak writes of one value, and the loads in `benign_races.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.benign_races import are_benign
from nvdsl.sim.checks.causality import index_ranges
from nvdsl.sim.checks.clocks import Precede
from nvdsl.sim.checks.history import FaultTest, History
from nvdsl.sim.checks.ordering import ASYNC, ATOM, COMPLETED, GPU, LOAD, RED, STORE, Access
from nvdsl.sim.checks.race_reports import race_report
from nvdsl.sim.checks.shadow import Shadow
from nvdsl.sim.checks.speculation import Speculation
from nvdsl.sim.checks.stream_order import WAIT_FIRST, Footprint, Kind, Task
from nvdsl.sim.engine.lanes import lengths, run_starts
from nvdsl.sim.memory.heap import Allocation, Segment
from nvdsl.sim.ptx.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

ORDINARY = Access()
_NONE = np.zeros(0, int)
#: Fewer cells than this are quicker to check one by one than to look for runs in.
_SHORT = 256


@dataclass
class RaceCheck:
    """The race check of one instruction's accesses to one segment of memory."""

    batch: Batch
    shadow: Shadow
    #: Offsets into the segment, in multiples of `nbytes`.
    units: Array
    nbytes: int
    ids: Array
    access: Access
    segment: Segment

    def __post_init__(self) -> None:
        self.clocks, self.timeline = self.batch.clocks, self.shadow.timeline
        self.space = "global" if isinstance(self.segment, Allocation) else "shared"
        self.settled = self.clocks.settled if self.space == "shared" else 0

    def _begin(self, operation: int) -> tuple[Array, int]:
        """Checks against other kernels and copies. Gives the agents, and the timestamp."""
        self.operation, agents = operation, self.access.agents
        if isinstance(self.segment, Allocation) and (task := self.batch.launch.task):
            self._check_streams(task, self.segment)
        agents = self.clocks.agents(self.ids) if agents is None else agents
        return agents, self.timeline.timestamp(operation, self.access.strength)

    def _check_streams(self, task: Task, allocation: Allocation) -> None:
        kind = Kind(self.operation != LOAD, self.access.strength == GPU, self.access.read_only)
        task.footprint(allocation, kind).add(self.units, self.nbytes, self.batch.site)

        def make(cause: str, remedy: str, position: int, buffer: str) -> KernelError:
            cause = f"race: `{self.batch.site.opcode}` {cause}"
            return self.batch.error("race", cause, remedy, self.ids[position], buffer)

        starts = partial(np.multiply, self.units, self.nbytes)
        before_wait = partial(self.clocks.may_overlap_prerequisites, self.ids)
        if race := task.race(allocation, kind, starts, self.nbytes, before_wait):
            self.batch.fault(task.explain(allocation, kind, race, make))
        may_be_reused = kind.writes and task.may_share_with_prerequisite(allocation)
        if may_be_reused and (early := before_wait()).any():
            cause = (
                f"writes `{allocation.name}`, which may reuse memory that was freed while the"
                " previous kernel, which uses it, may still be running"
            )
            self.batch.fault(make(cause, WAIT_FIRST, int(early.argmax()), allocation.name))
        if clash := task.read_only_clash(allocation, kind, self.units, self.nbytes):
            self._report_read_only(*clash)

    def _report_read_only(self, other: Footprint, position: int, offset: int) -> None:
        buffer, where = self.batch.memory.describe(self.segment, offset)
        if other.kind.writes:
            cause = f"reads {where} through the read-only cache, but this launch has written it"
        else:
            cause = f"writes {where}, which this launch has read through the read-only cache"
        cause = f"`{self.batch.site.opcode}` {cause}"
        remedy = "That cache does not see the launch's writes. Use an ordinary load, with no `.nc`."
        error = self.batch.error("illegal", cause, remedy, self.ids[position], buffer)
        error.related += other.places(offset)
        self.batch.fault(error)

    def _spread(self, agents: Array, timestamp: int) -> None:
        """Expands the accesses into shadow cells, and looks up each cell's last write."""
        spread = self.shadow.cells(self.units, self.nbytes, self.ids, agents | timestamp)
        self.cells, self.lanes, self.epochs = spread
        self.written = self.shadow["write"].take(self.cells)
        if not self.timeline.first_column:
            self.shadow.strong.settle(self.settled)

    def note_read(self) -> tuple[Array, int]:
        self.shadow.add_read(self.units, self.nbytes, *(when := self._begin(LOAD)), self.settled)
        return when

    def read(self) -> None:
        if self.access.strength:
            return self._strong(LOAD)
        when = self.note_read()
        if "write" in self.shadow.tables:
            self._spread(*when)
            self._check_read()

    def _check_read(self) -> None:
        if self.access.by_warpgroup:
            # Only one cell of each run need be checked, but that for all four warps.
            differs = (self.written[1:] != self.written[:-1]) | (self.lanes[1:] != self.lanes[:-1])
            at = np.flatnonzero(np.append(True, differs | bool(self.shadow.strong)))
            self.cells, self.epochs, self.written, lanes = (
                each.take(at).repeat(4)
                for each in (self.cells, self.epochs, self.written, self.lanes)
            )
            self.lanes = lanes + np.arange(len(lanes)) % 4 * 32
        self._check_read_after_write()
        self._check_strong()
        self._check_proxy_fence()

    def update(self) -> None:
        self._strong(ATOM if self.access.returns else RED)

    def store(self, unchanged: Callable[[], Array], kept: Callable[[], Array]) -> None:
        """For each unit, `unchanged` says that it held the value before, and `kept` after."""
        if self.access.strength:
            return self._strong(STORE)
        shadow = self.shadow
        shadow.index_reads(self.settled)
        self._spread(*self._begin(STORE))
        cells, epochs, count = self.cells, self.epochs, self.nbytes // shadow.cell
        repeats = np.zeros(len(cells), bool)
        if self.written.max() > self.settled:
            same = unchanged().repeat(count) & (self.written | epochs < ASYNC)
            repeats = self._check_write_after_write(same & (self.written != 0))
        self._check_write_after_reads(repeats)
        self._check_strong()
        self._check_proxy_fence()
        if repeats.any():
            shadow.duplicates.add(cells[repeats], epochs[repeats])
            shadow.add_write(cells[~repeats], epochs[~repeats])
        else:
            shadow.add_write(cells, epochs)
        winners = shadow["write"].take(cells)
        if len(lost := np.flatnonzero((winners != epochs) & ~repeats)):
            differs = lost[~kept()[lost // count]]
            self._report(differs, winners[differs])
            shadow.duplicates.add(cells[lost], epochs[lost])

    def _strong(self, operation: int) -> None:
        shadow = self.shadow
        if operation != LOAD:
            shadow.index_reads(self.settled)
        self._spread(*self._begin(operation))
        if operation == LOAD:
            self._check_read_after_write()
        else:
            nothing = np.zeros(len(self.cells), bool)
            self._check_write_after_write(nothing)
            self._check_write_after_reads(nothing)
        self._check_proxy_fence()
        if (words := self.batch.site.words) and len(mixed := shadow.mixes_sizes(self.cells, words)):
            self._check_strong(mixed, by_size=True)
        if len(doubtful := shadow.add_strong(self.cells, self.epochs)):
            self._check_strong(doubtful)
        if self.timeline.levels and self.access.agents is None:
            self._synchronise()

    def _synchronise(self) -> None:
        """Adds a strong access to its cell's release sequence, and releases or acquires."""
        shadow, flags, timeline = self.shadow, self.shadow.sequences, self.timeline
        table, step = shadow["sequence"], self.nbytes // shadow.cell
        cells, epochs = self.cells[::step], self.epochs[::step]
        # A sequence passes only between accesses whose scopes include each other (section 8.9.2).
        last = shadow["sequence end"].take(cells)
        scopes = np.minimum(timeline.strength_of(last), self.access.strength)
        apart = timeline.distance(timeline.block_of(last), timeline.block_of(epochs)) > scopes
        sequences = table.take(cells) * ~apart
        if self.operation != LOAD:
            fresh = cells if self.operation == STORE else cells[sequences == 0]
            table[fresh] = numbers = flags.start(len(fresh))
            sequences = numbers if self.operation == STORE else table.take(cells)
            shadow["sequence end"][cells] = epochs
        where = self.batch, self.ids, cells * shadow.cell
        if self.operation in (LOAD, ATOM):
            flags.read(*where, sequences, self.access)
        if self.operation != LOAD:
            flags.write(*where, sequences, self.access)

    def _unordered(self, earlier: Array) -> Array:
        """The positions at which `earlier` does not happen before this access."""
        if earlier.max() <= self.settled:
            return _NONE
        clocks, ids, starts = self.clocks, self.lanes, None
        if len(ids) > _SHORT and (self.access.agents is not None or self.nbytes > self.shadow.cell):
            # A tile's cells mostly repeat one pair of epoch and lane, so ask once for each run.
            differs = (earlier[1:] != earlier[:-1]) | (ids[1:] != ids[:-1])
            starts = np.append(0, np.flatnonzero(differs) + 1)
            earlier, ids = earlier.take(starts), ids.take(starts)
        own = earlier & self.timeline.agent_mask == clocks.threads.take(ids)
        if not len(at := np.flatnonzero((earlier > self.settled) & ~own)):
            return _NONE
        proxy = COMPLETED if self.access.by_pair else None
        at = at[~clocks.precede(earlier.take(at), ids.take(at), proxy)]
        if starts is None or not len(at):
            return at
        return index_ranges(starts[at], lengths(starts, len(self.lanes))[at])

    def _search(
        self, history: History, is_fault: FaultTest, at: Array | None = None
    ) -> tuple[Array, Array]:
        """The first faults in a history, as positions and as the earlier epochs."""
        cells, ids = (each if at is None else each[at] for each in (self.cells, self.lanes))

        def among(earlier: Array, positions: Array, precede: Precede) -> Array:
            return is_fault(earlier, positions if at is None else at[positions], precede)

        for positions, earlier in history.faults(self.clocks, cells, ids, among):
            return positions if at is None else at[positions], earlier
        return _NONE, _NONE

    def _check_read_after_write(self) -> None:
        if not len(bad := self._unordered(self.written)):
            return
        if self.shadow.duplicates and not self.access.strength:
            bad = self._follow_no_duplicate(bad)
        bad = bad[~are_benign(self.batch, self.epochs[bad], self.written[bad], writers=_NONE)]
        self._report(bad, self.written[bad])

    def _follow_no_duplicate(self, bad: Array) -> Array:
        """Keeps the reads that follow none of the writes of their value: any one is enough."""
        duplicates, timeline = self.shadow.duplicates, self.timeline
        if not duplicates.has(self.cells[bad]).all():
            return bad[~duplicates.has(self.cells[bad])]
        cells, writers = duplicates.find(self.cells[bad])
        own, theirs = (
            cells << timeline.strength_shift | epochs & timeline.agent_mask
            for cells, epochs in ((self.cells[bad], self.epochs[bad]), (cells, writers))
        )
        bad = bad[~np.isin(own, theirs)]

        def is_fault(earlier: Array, at: Array, precede: Precede) -> Array:
            starts = run_starts(at)
            followed = np.logical_or.reduceat(precede(earlier, self.lanes[at]), starts)
            return np.asarray(~followed.repeat(lengths(starts, len(at))))

        return self._search(duplicates, is_fault, bad)[0]

    def _check_write_after_write(self, same: Array) -> Array:
        """Gives a mask of the writes that only repeat an unordered write of the same value."""
        shadow, repeats = self.shadow, np.zeros(len(same), bool)
        if len(bad := self._unordered(self.written)) and self.access.async_proxy:
            earlier = self.written[bad]
            is_over = self.clocks.precede(earlier, self.lanes[bad], COMPLETED)
            bad = bad[~(is_over & self._hold_tensor_memory_addresses(earlier))]
        if len(bad):
            repeats[bad] = same[bad]
            self._report(bad := bad[~same[bad]], self.written[bad])
        if shadow.duplicates:
            shadow.duplicates.settle(self.settled)
            repeats |= same & shadow.duplicates.has(self.cells)
            faults = self._search(
                shadow.duplicates,
                lambda earlier, at, precede: ~precede(earlier, self.lanes[at]),
                np.flatnonzero(~repeats),
            )
            self._report(*faults)
        if repeats.any() and "overwritten" in shadow.tables:
            older = shadow["overwritten"].take(self.cells) * repeats
            self._report(bad := self._unordered(older), older[bad])
        at = np.flatnonzero(~same & (self.written > self.settled))
        if len(at) and not self.access.strength:
            shadow["overwritten"][self.cells.take(at)] = self.written.take(at)
        return repeats

    def _check_write_after_reads(self, repeats: Array) -> None:
        def counts(reads: Array, at: Array) -> Array:
            """A write that repeats a value can only race with the reads of the value before."""
            tick_of = self.timeline.tick_of
            found = (tick_of(reads) > tick_of(self.written[at])) != repeats[at]
            if len(left := np.flatnonzero(found)):
                writes = self.epochs[at[left]]
                found[left] = ~are_benign(self.batch, reads[left], writes, writers=self.epochs)
            return np.asarray(found)

        def is_fault(reads: Array, at: Array, precede: Precede) -> Array:
            found = ~precede(reads, self.lanes.take(at))
            found[found] = counts(reads[found], at[found])
            return np.asarray(found)

        for name in "reader", "remote reader":
            if name in self.shadow.tables:
                reads = self.shadow[name].take(self.cells)
                if len(bad := self._unordered(reads)):
                    self._report(bad := bad[counts(reads[bad], bad)], reads[bad])
        if self.shadow.readers:
            self._report(*self._search(self.shadow.readers, is_fault))

    def _check_strong(self, positions: Array | None = None, by_size: bool = False) -> None:
        """Checks against earlier strong accesses: of another size (8.7.2), or out of scope."""
        timeline, strength = self.timeline, self.access.strength

        def is_fault(earlier: Array, at: Array, precede: Precede) -> Array:
            operations, ordered = timeline.operation_of(earlier), precede(earlier, self.lanes[at])
            found = ~ordered & ((operations != LOAD) | (self.operation != LOAD))
            if by_size:
                found &= ~np.isin(timeline.words_of(earlier), (0, self.batch.site.words))
            elif strength:
                blocks = timeline.block_of(earlier), timeline.block_of(self.epochs[at])
                scopes = np.minimum(timeline.strength_of(earlier), strength)
                found &= timeline.distance(*blocks) > scopes
            if found.any():
                # A write also precedes whatever follows a read that observed it (section 8.9.5).
                is_past = timeline.tick_of(earlier) < timeline.now
                observers = np.flatnonzero(ordered & is_past & np.isin(operations, (LOAD, ATOM)))
                if timeline.generic_proxy:
                    # A relaxed arrival orders the read, but not what it has seen.
                    lanes = self.lanes[at[observers]]
                    observers = observers[
                        self.clocks.precede(earlier[observers], lanes, timeline.generic_proxy)
                    ]
                ends = np.union1d(run_starts(at), np.flatnonzero(operations == STORE))
                writes = np.flatnonzero(found & (operations != LOAD))
                observer, end = (
                    np.append(each, len(at))[each.searchsorted(writes, "right")]
                    for each in (observers, ends)
                )
                found[writes] = observer >= end
            return np.asarray(found)

        if self.shadow.strong:
            self._report(*self._search(self.shadow.strong, is_fault, positions), "size" * by_size)

    def _hold_tensor_memory_addresses(self, writes: Array) -> Array:
        """Triton lets TMA overwrite what `tcgen05.alloc` stored with no fence and no release."""
        sites = (self.timeline.sites[tick] for tick in self.timeline.tick_of(writes).tolist())
        return np.array([site.opcode.startswith("tcgen05.alloc") for site in sites])

    def _check_proxy_fence(self) -> None:
        """The async proxy must not use a generic write with no proxy fence between (8.9.5)."""
        if not self.access.async_proxy:
            return
        timeline, proxy = self.timeline, self.timeline.async_proxies.get(self.space)

        def is_fault(writes: Array, at: Array, precede: Precede) -> Array:
            found = timeline.is_generic_proxy(writes) & (timeline.operation_of(writes) != LOAD)
            if proxy is not None and found.any():
                found[found] = ~self.clocks.precede(writes[found], self.lanes[at[found]], proxy)
            if found.any() and self.operation != LOAD:
                found[found] = ~self._hold_tensor_memory_addresses(writes[found])
            return np.asarray(found)

        may_be_generic = "cp.async" in timeline.first_column or self.written.min() < ASYNC
        if may_be_generic and self.written.any():
            everywhere = np.arange(len(self.cells))
            bad = everywhere[is_fault(self.written, everywhere, self.clocks.precede)]
            self._report(bad, self.written[bad], "proxy")
        if self.shadow.strong:
            self._report(*self._search(self.shadow.strong, is_fault), "proxy")

    def _report(self, bad: Array, earlier: Array, lack: str = "") -> None:
        """`earlier` has an epoch for each position in `bad`. `lack` is as for `race_report`."""
        if not len(bad):
            return
        site, offsets = self.batch.site, self.cells[bad] * self.shadow.cell
        lanes, epochs, segment = self.lanes[bad], self.epochs[bad], self.segment

        def explain(at: int) -> KernelError:
            where = self.batch.memory.describe(segment, int(offsets[at]))
            return race_report(self.batch, site, lanes[at], epochs[at], earlier[at], where, lack)

        postponed = np.zeros(1, bool)
        if speculation := self.batch.existing(Speculation):
            postponed = speculation.postpone(epochs if self.operation == LOAD else earlier, explain)
        if not postponed.all():
            self.batch.fault(explain(int(postponed.argmin())))
