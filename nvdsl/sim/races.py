"""Shadow memory: the last write and two readers of each cell, checked against each new access."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.sim.ordering import ASYNC, COMPARE_AND_SWAP, FENCED, STRONG, WEAK, Timeline
from nvdsl.sim.replicas import are_replicas
from nvdsl.sim.scalars import Array

if TYPE_CHECKING:
    from nvdsl.sim.batch import Batch

#: Reads of memory that nothing has written are only listed: so many, or one for each word.
_DEFERRED_READS = 1 << 22
_REMEMBERED_TWINS = 64
_NONE = np.zeros(0, int)

_FLAG_REMEDY = "Order them with a barrier, or make both atomic."
_REMEDIES = {
    "": _FLAG_REMEDY,
    "cp.async": "Wait for the copy's group, then put a barrier before other threads' accesses.",
    "bulk read": "Wait until the bulk store has read its source (`cp.async.bulk.wait_group.read`),"
    " then put a barrier before other threads' accesses.",
    "bulk write": "Wait for the bulk store's group (`cp.async.bulk.wait_group`) first.",
    "wgmma": "Wait for the wgmma (`wgmma.wait_group`), then pass a barrier or release the stage,"
    " before its operand is refilled.",
    "mbarrier": "Wait for the right phase of the copy's mbarrier first, and let that phase expect"
    " all of the copy's bytes.",
}


class Access(NamedTuple):
    """How memory is accessed."""

    strength: int = WEAK
    acquires: bool = False
    #: For asynchronous work, its agents. The lanes are then those that issued it.
    authors: Array | None = None
    #: A read by TMA or wgmma, which sees threads' writes only after a proxy fence.
    async_proxy: bool = False


ORDINARY = Access()


class Touch(NamedTuple):
    """One instruction's accesses to one segment."""

    batch: Batch
    #: Offsets into the segment, in multiples of `nbytes`.
    units: Array
    nbytes: int
    ids: Array
    access: Access
    is_shared: bool
    #: Gives the name of the buffer at an offset, and words for the place in it.
    describe: Callable[[int], tuple[str, str]]


class Shadow:
    def __init__(self, nbytes: int, timeline: Timeline) -> None:
        self.nbytes = nbytes
        self.timeline = timeline
        #: Cells are as wide as the narrowest access so far.
        self.cell = 0
        self.write = self.reader = self.other_reader = np.zeros(0, np.int64)
        self.has_other_readers = False
        self.deferred: list[tuple[Array, int, Array]] = []
        self.deferred_count = 0
        #: Writes that were excused for storing the same value: offsets, width and stamps.
        self.twins: deque[tuple[Array, int, Array]] = deque(maxlen=_REMEMBERED_TWINS)

    def _cells(self, units: Array, nbytes: int, *beside: Array) -> tuple[Array, ...]:
        """The cells that the units cover, and each of `beside` repeated to match."""
        if not self.cell:
            self.write, self.reader, self.other_reader = np.zeros((3, self.nbytes // nbytes), int)
            self.cell = nbytes
        elif nbytes < self.cell:
            tables = (self.write, self.reader, self.other_reader)
            self.write, self.reader, self.other_reader = (
                table.repeat(self.cell // nbytes) for table in tables
            )
            self.cell = nbytes
        count = nbytes // self.cell
        if count == 1:
            return units, *beside
        cells = (units[:, None] * count + np.arange(count)).ravel()
        return cells, *(each.repeat(count) for each in beside)

    def _stamps(self, touch: Touch) -> Array:
        authors = touch.access.authors
        if authors is None:
            authors = touch.batch.clocks.threads.take(touch.ids)
        return self.timeline.stamp(authors, touch.access.strength)

    def read(self, touch: Touch) -> None:
        stamps = self._stamps(touch)
        if not self.cell and self.deferred_count < max(_DEFERRED_READS, self.nbytes // 4):
            self.deferred.append((touch.units, touch.nbytes, stamps))
            self.deferred_count += len(stamps)
            return
        self._record_deferred()
        cells, ids, stamps = self._cells(touch.units, touch.nbytes, touch.ids, stamps)
        written = self.write.take(cells)
        if len(bad := self._unordered(touch, written, ids, writes=False)):
            bad = bad[~self._wrote_twin(cells[bad], stamps[bad])]
            bad = bad[~are_replicas(touch.batch, stamps[bad], written[bad], writers=_NONE)]
            self._report(touch, bad, cells, ids, written, "reads", "written")
        if touch.access.async_proxy:
            self._check_proxy_fence(touch, cells, ids, written)
        if touch.access.strength:
            flags = self.timeline.tick_of(written) * (self.timeline.strength_of(written) != WEAK)
            touch.batch.clocks.observe(ids, flags, touch.access.acquires)
        self._record_read(cells, stamps)

    def last_write(self, offset: int, nbytes: int) -> int:
        """The tick at which the launch last wrote any of these bytes, or 0."""
        cells = (
            slice(offset // self.cell, (offset + nbytes) // self.cell) if self.cell else slice(0)
        )
        return int(self.timeline.tick_of(self.write[cells]).max(initial=0))

    def _record_deferred(self) -> None:
        for units, nbytes, stamps in self.deferred:
            self._record_read(*self._cells(units, nbytes, stamps))
        self.deferred.clear()

    def _record_read(self, cells: Array, stamps: Array) -> None:
        """Keeps the latest reader and another: this instruction's first, or the one before."""
        previous = self.reader.take(cells)
        self.reader[cells] = stamps
        if previous.any():
            displaced = (previous != 0) & ((previous ^ stamps) & self.timeline.author_mask != 0)
            self._record_other(cells, previous, displaced)
        self._record_other(cells, stamps, self.reader.take(cells) != stamps)

    def _record_other(self, cells: Array, stamps: Array, chosen: Array) -> None:
        if chosen.any():
            at = np.flatnonzero(chosen)[::-1]
            self.other_reader[cells.take(at)] = stamps.take(at)
            self.has_other_readers = True

    def store(
        self, touch: Touch, unchanged: Callable[[], Array], kept: Callable[[], Array]
    ) -> None:
        """Writes of one value do not conflict.

        For each unit, `unchanged` says whether memory held its value before the instruction, and
        `kept` whether memory holds it afterwards.
        """
        self._record_deferred()
        cells, ids, stamps = self._cells(touch.units, touch.nbytes, touch.ids, self._stamps(touch))
        count = touch.nbytes // self.cell
        written = self.write.take(cells)
        twins = bad = self._unordered(touch, written, ids, writes=True)
        if len(bad):
            same = unchanged()[bad // count] & ((written[bad] | stamps[bad]) < ASYNC)
            self._report(touch, bad[~same], cells, ids, written, "writes", "written")
            twins = bad[same]
            self.twins.append((cells[twins] * self.cell, self.cell, written[twins]))
        for readers in (self.reader, self.other_reader)[: 1 + self.has_other_readers]:
            read = readers.take(cells)
            if len(bad := self._unordered(touch, read, ids, writes=True)):
                bad = np.setdiff1d(bad, twins)
                bad = bad[~are_replicas(touch.batch, read[bad], stamps[bad], writers=stamps)]
                self._report(touch, bad, cells, ids, read, "writes", "read")
        self.write[cells] = stamps
        if not touch.access.strength:
            winners = self.write.take(cells)
            if len(lost := np.flatnonzero(winners != stamps)):
                differs = lost[~kept()[lost // count]]
                self._report(touch, differs, cells, ids, winners, "writes", "written")
                self.twins.append((cells[lost] * self.cell, self.cell, stamps[lost]))

    def _unordered(self, touch: Touch, earlier: Array, ids: Array, writes: bool) -> Array:
        """The positions at which the earlier access conflicts with this one."""
        clocks, timeline = touch.batch.clocks, self.timeline
        settled = clocks.settled if touch.is_shared else 0
        if earlier.max() <= settled:
            return _NONE
        # A tile is mostly one long run of the same question.
        if touch.access.authors is not None or touch.nbytes > self.cell:
            starts = np.flatnonzero((earlier[1:] != earlier[:-1]) | (ids[1:] != ids[:-1])) + 1
            stamps, lanes = (np.append(each.take(starts), each[0]) for each in (earlier, ids))
        else:
            stamps, lanes = earlier, ids
        asked = (stamps > settled) & ((stamps & timeline.author_mask) != clocks.threads.take(lanes))
        if not asked.any() or clocks.precede(stamps[asked], lanes[asked]).all():
            return _NONE
        at = np.flatnonzero(earlier > settled)
        earlier, ids = earlier.take(at), ids.take(at)
        theirs, mine = timeline.strength_of(earlier), touch.access.strength
        excused = clocks.precede(earlier, ids) | ((theirs >= STRONG) & (mine >= STRONG))
        # Compilers start a compare-and-swap loop with a plain load, whose value is only a guess.
        excused |= mine == COMPARE_AND_SWAP if writes else theirs == COMPARE_AND_SWAP
        return at[~excused]

    def _wrote_twin(self, cells: Array, stamps: Array) -> Array:
        """Whether each reader itself stored the value that it reads."""
        found = np.zeros(len(cells), bool)
        mask, factor = self.timeline.author_mask, self.timeline.author_mask + 1
        for offsets, width, writers in self.twins:
            mine = (cells * self.cell & -width) * factor + (stamps & mask)
            found |= np.isin(mine, offsets * factor + (writers & mask))
        return found

    def _check_proxy_fence(self, touch: Touch, cells: Array, ids: Array, written: Array) -> None:
        # Fences of global memory are not followed: any one in the kernel is taken to do.
        if not touch.is_shared and "global proxy fence" in touch.batch.launch.kernel.features:
            return
        if "cp.async" not in self.timeline.first_agent and written.min() >= ASYNC:
            return
        bad = np.flatnonzero(self.timeline.is_generic_proxy(written))
        if len(bad):
            if touch.is_shared:
                bad = bad[~touch.batch.clocks.precede(written[bad], ids[bad], FENCED)]
            remedy = (
                "TMA and wgmma see a thread's writes only after a proxy fence"
                " (`fence.proxy.async`): put one after the writes, before the barrier."
            )
            between = "no proxy fence"
            self._report(touch, bad, cells, ids, written, "reads", "written", between, remedy)

    def _report(
        self,
        touch: Touch,
        bad: Array,
        cells: Array,
        ids: Array,
        earlier: Array,
        verb: str,
        participle: str,
        between: str = "no synchronisation",
        remedy: str = "",
    ) -> None:
        if not len(bad):
            return
        batch, first = touch.batch, bad[0]
        tick, _, block, agent, lane = (int(each) for each in self.timeline.unpack(earlier[first]))
        site, feature = self.timeline.sites[tick], self.timeline.feature_of(agent)
        buffer, where = touch.describe(int(cells[first]) * self.cell)
        if feature and remedy:
            other = f"is {participle} by `{site.opcode}`"
        elif feature:
            other, between = f"is being {participle} by `{site.opcode}`", "no wait"
        else:
            thread, index = batch.launch.thread_at(agent * 32 + lane), batch.launch.block_at(block)
            other = f"is {participle} by thread {thread} of block {index}"
        actor = "this thread" if touch.access.authors is None else f"`{batch.site.opcode}`"
        cause = f"race: {actor} {verb} {where}, which {other} with {between} between them"
        error = batch.error("race", cause, remedy or _REMEDIES[feature], ids[first], buffer)
        error.related.append((f"{participle} here (PTX line {site.ptx.line})", site.place))
        batch.fault(error)
