"""A batch's view of every state space. All accesses pass through here, and are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.block_exit import BlockExitCheck
from nvdsl.sim.checks.ordering import Access
from nvdsl.sim.checks.races import ORDINARY, RaceCheck
from nvdsl.sim.checks.shadow import Shadow
from nvdsl.sim.checks.undefined import place
from nvdsl.sim.engine.lanes import LOCAL_START, Frame
from nvdsl.sim.hardware import OFFSET_MASK, RANK_SHIFT, SHARED_START, WINDOW_BYTES, WINDOWS
from nvdsl.sim.memory.heap import Allocation, Segment
from nvdsl.sim.memory.layout import Layout, Range
from nvdsl.sim.ptx.scalars import UNITS, Array, round_up

if TYPE_CHECKING:
    from nvdsl.sim.engine.batch import Batch

#: As a state space: the lane's own block's shared memory, by addresses with no rank in them. A
#: matrix descriptor holds such an address.
SHARED_OFFSET = "shared offset"
_BOUNDS_REMEDY = "Check the index against the size, and guard the threads that fall outside."
_WINDOW_SPACES = {
    start // WINDOW_BYTES: "shared::cluster" if space == "shared" else space
    for space, start in WINDOWS.items()
}
#: Takes the units of a segment, the indices to change and which accesses these are. Changes them,
#: and returns what each access saw.
Update = Callable[[Array, Array, Array | slice], Array]
#: What an access counts for against the step limit, in line with what it costs to check.
_STEPS_PER_ACCESS = 16


class Part(NamedTuple):
    """Those of an instruction's accesses that fall in one segment."""

    segment: Segment
    space: str
    which: Array | slice
    offsets: Array


class Memory:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.launch = launch = batch.launch
        self.shared_stride = round_up(max(launch.shared_layout.end - SHARED_START, 0) + 1, 1024)
        self.shared = Segment(batch.blocks * self.shared_stride, written=False)
        if self.shared.written is not None:
            self.shared.written.reshape(batch.blocks, -1)[:, launch.kernel.zeroed] = 1
        self.shared_base = batch.block_of * self.shared_stride - SHARED_START
        self.in_cluster = launch.cluster_size > 1
        #: The rank of each lane's block in its cluster.
        self.ranks: Array = batch.block_of % launch.cluster_size
        self.shared_shadow = Shadow(len(self.shared.data), launch.timeline, batch.clocks.barriers)
        self.local_stride = 0
        self.local = Segment(0)

    def grow_stack(self, frame: Frame) -> None:
        stride = round_up(frame.top - LOCAL_START, 16)
        if stride > self.local_stride:
            old, segment = self.stacks, self.local
            self.local_stride = max(stride, 2 * self.local_stride)
            self.local = Segment(self.batch.size * self.local_stride)
            self.stacks[:, : old.shape[1]] = old
            if segment.marks is not None:
                at = np.flatnonzero(segment.flags() == 0)
                lanes, offsets = np.divmod(at, old.shape[1])
                self.local.store_marks(lanes * self.local_stride + offsets, segment.marks[at])

    @property
    def stacks(self) -> Array:
        return self.local.data.reshape(self.batch.size, self.local_stride)

    def load(
        self, space: str, addresses: Array, nbytes: int, ids: Array, access: Access = ORDINARY
    ) -> Array:
        """As `fetch`, but an undefined value is reported at once."""
        values, marks = self.fetch(space, addresses, nbytes, ids, access)
        if marks is not None:
            self.batch.undefined.report(marks)
        return values

    def fetch(
        self,
        space: str,
        addresses: Array,
        nbytes: int,
        ids: Array,
        access: Access = ORDINARY,
        used: int = 0,
    ) -> tuple[Array, Array | None]:
        """One unit for each lane in `ids`, or one for all if that is sure to be the same; and the
        marks of undefined bytes. If `used` has a bit for some bytes, only those are checked.
        """
        parts = self.resolve(space, addresses, nbytes, ids, "reads", used)
        result, marks = np.empty(len(ids) if len(parts) > 1 else 0, UNITS[nbytes]), None
        for part in parts:
            units = part.offsets >> nbytes.bit_length() - 1
            values = part.segment.data.view(UNITS[nbytes]).take(units)
            for start, size in _pieces(used, nbytes):
                pieces = (part.offsets + start) // size if used else units
                if check := self.race_check(part, pieces, size, ids, access):
                    check.read()
            found = self._marks(part, units, nbytes, ids, used)
            if len(parts) == 1:
                return values, found
            result[part.which], marks = values, place(marks, len(ids), part.which, found)
        return result, marks

    def store(
        self,
        space: str,
        addresses: Array,
        values: Array,
        ids: Array,
        access: Access = ORDINARY,
        marks: Array | None = None,
    ) -> None:
        """Shared and local memory keep `marks`. Elsewhere an undefined value is a fault."""
        values = _each(values.view(UNITS[values.itemsize]), len(ids))
        for part in self.resolve(space, _each(addresses, len(ids)), values.itemsize, ids, "writes"):
            self._store(part, values[part.which], ids, access)
            if marks is not None and (part.space == "global" or space == "param"):
                self.batch.undefined.report(marks[part.which])
            elif marks is not None:
                offsets = part.offsets[:, None] + np.arange(values.itemsize)
                part.segment.store_marks(offsets, marks[part.which])

    def _store(self, part: Part, values: Array, ids: Array, access: Access) -> None:
        nbytes = values.itemsize
        units, data = part.offsets >> nbytes.bit_length() - 1, part.segment.data.view(values.dtype)
        check = self.race_check(part, units, nbytes, ids, access)
        before = data.take(units) if check or access.strength else values
        data[units] = values
        if part.segment.written is not None:
            part.segment.written.view(values.dtype)[units] = _ONES[nbytes]
        self.batch.changes += not access.strength or not _same(before, values).all()
        if check:
            check.store(lambda: _same(before, values), lambda: _same(data.take(units), values))

    def update(
        self, space: str, addresses: Array, nbytes: int, ids: Array, change: Update, access: Access
    ) -> Array:
        """An atomic read-modify-write by each lane in turn. Returns what each one saw."""
        result = np.empty(len(ids), UNITS[nbytes])
        for part in self.resolve(space, _each(addresses, len(ids)), nbytes, ids, "updates"):
            units = part.offsets >> nbytes.bit_length() - 1
            data = part.segment.data.view(UNITS[nbytes])
            if check := self.race_check(part, units, nbytes, ids, access):
                check.update()
            if (marks := self._marks(part, units, nbytes, ids)) is not None:
                self.batch.undefined.report(marks)
            before = data.take(units)
            result[part.which] = change(data, units, part.which)
            self.batch.changes += not _same(before, data.take(units)).all()
        return result

    def race_check(
        self, part: Part, units: Array, nbytes: int, ids: Array, access: Access
    ) -> RaceCheck | None:
        """Ticks the clock and makes the race check of a part, if its memory can race."""
        batch, launch, space = self.batch, self.launch, part.space
        if not launch.checks_races or space not in ("shared", "global"):
            return None
        shadow = self.shared_shadow if space == "shared" else launch.shadow_of(part.segment)
        if not isinstance(part.which, slice):
            agents = None if access.agents is None else access.agents[part.which]
            ids, access = ids[part.which], access._replace(agents=agents)
        batch.tick()
        if space == "shared" and launch.cluster_size > 1:
            blocks = _each(part.offsets, len(ids)) // self.shared_stride
            batch.unit(BlockExitCheck).check_access(blocks, ids, by_threads=access.agents is None)
        return RaceCheck(batch, shadow, _each(units, len(ids)), nbytes, ids, access, part.segment)

    def _marks(
        self, part: Part, units: Array, nbytes: int, ids: Array, used: int = 0
    ) -> Array | None:
        """The marks that were stored with the part's bytes, and new ones for unwritten bytes."""
        site, segment, written = self.batch.site, part.segment, part.segment.written
        if written is None or (flags := written.view(UNITS[nbytes]).take(units).view("u1")).all():
            return None
        ids = ids[part.which]
        offsets, marks = _each(part.offsets, len(ids)), np.zeros((len(ids), nbytes), int)
        wanted = (used or -1) >> np.arange(nbytes) & 1 == 1
        undefined = np.broadcast_to((flags.reshape(-1, nbytes) == 0) & wanted, marks.shape)
        if segment.marks is not None:
            marks = segment.marks[offsets[:, None] + np.arange(nbytes)] * undefined
        unwritten = undefined & (marks == 0)
        at = np.flatnonzero(unwritten.any(axis=1))
        lanes, firsts = ids[at], offsets[at] + unwritten[at].argmax(axis=1)

        def origin(position: int) -> KernelError:
            buffer, where = self.describe(segment, int(firsts[position]))
            cause = f"`{site.opcode}` reads {where}, which nothing has written"
            remedy = "Write it first. If another thread does, put a barrier between the two."
            return self.batch.error("uninitialized", cause, remedy, lanes[position], buffer, site)

        if len(at):
            marks[at] += self.batch.undefined.create(len(at), origin)[:, None] * unwritten[at]
        return marks if marks.any() else None

    def describe(self, segment: Segment, offset: int) -> tuple[str, str]:
        """The name of the buffer at an offset, and words for that place."""
        if isinstance(segment, Allocation):
            name, start = segment.name, segment.start - segment.origin
            return name, f"byte {offset - start} of `{name}`"
        address = offset % self.shared_stride + SHARED_START
        name, start, _ = self.launch.shared_layout.nearest(address) or ("shared memory", 0, 0)
        return name, f"byte {address - start} of shared `{name}`"

    def resolve(
        self, space: str, addresses: Array, nbytes: int, ids: Array, verb: str, used: int = 0
    ) -> list[Part]:
        if used:
            # A widened load must be aligned as a whole, but only its used bytes need exist.
            skip = (used & -used).bit_length() - 1
            parts = self.check(space, addresses + skip, used.bit_length() - skip, ids, verb, 1)
            parts = [part._replace(offsets=part.offsets - skip) for part in parts]
            for part in parts:
                self._check_aligned(part, nbytes, ids, verb)
        else:
            parts = self.check(space, addresses, nbytes, ids, verb)
        self.batch.steps += _STEPS_PER_ACCESS
        if verb != "reads":
            for check in self.batch.store_checks:
                check(ids)
        if self.launch.profile:
            self.launch.profile.count_access(self.batch.site, parts, nbytes, ids)
        return parts

    def check(
        self, space: str, addresses: Array, nbytes: int, ids: Array, verb: str, align: int = 0
    ) -> list[Part]:
        """Finds where each access falls, and refuses those out of bounds or misaligned."""
        parts = list(self._parts(space, addresses, nbytes, ids, verb, slice(None)))
        align = align or nbytes
        if align > 1 and np.bitwise_or.reduce(addresses) & align - 1:
            for part in parts:
                self._check_aligned(part, align, ids, verb)
        return parts

    def own_shared(self, space: str, addresses: Array, ids: Array) -> Array:
        """Generic or shared addresses, which must be in the lanes' own blocks, as shared ones."""
        addresses = addresses - WINDOWS["shared"] if space == "generic" else addresses
        self.check("shared", addresses, 1, ids, "uses")
        return addresses

    def _check_aligned(self, part: Part, align: int, ids: Array, verb: str) -> None:
        origin = part.segment.origin if isinstance(part.segment, Allocation) else 0
        if len(odd := np.flatnonzero(part.offsets + origin & align - 1)):
            buffer, where = None, f"{part.space} memory"
            if part.space in ("shared", "global"):
                buffer, where = self.describe(part.segment, int(part.offsets[odd[0]]))
            cause = (
                f"`{self.batch.site.opcode}` {verb} {where},"
                f" at an address that is not a multiple of {align}"
            )
            remedy = f"Align the buffer and the offset to {align} bytes."
            raise self.batch.error("misaligned", cause, remedy, ids[part.which][odd[0]], buffer)

    def _parts(
        self, space: str, addresses: Array, nbytes: int, ids: Array, verb: str, which: Array | slice
    ) -> Iterator[Part]:
        low, high = int(addresses.min()), int(addresses.max())
        if space in ("generic", "global"):
            window = low // WINDOW_BYTES
            allocation = self.launch.heap.at_or_below(low)
            if allocation and high + nbytes <= allocation.end:
                yield Part(allocation, "global", which, addresses - allocation.origin)
                return
            if space == "global" or window not in _WINDOW_SPACES or high // WINDOW_BYTES != window:
                yield from self._scattered(space, addresses, nbytes, ids, verb, which)
                return
            space, start = _WINDOW_SPACES[window], window * WINDOW_BYTES
            addresses, low, high = addresses - start, low - start, high - start
        if space == "param" and low >= LOCAL_START:
            space = "local"
        if space in ("param", "const"):
            yield self._read_only(space, addresses, nbytes, ids, verb, which)
        elif space == "local":
            layout = self.batch.frame.layout
            if not layout.covers(low, high + nbytes):
                self._check_bounds(layout, "local", addresses, nbytes, ids, verb)
            yield Part(self.local, space, which, ids * self.local_stride + addresses - LOCAL_START)
        else:
            base = self.shared_base.take(ids)
            if space != SHARED_OFFSET and low >= 0 and (high >> RANK_SHIFT or self.in_cluster):
                if (addresses >> RANK_SHIFT != self.ranks.take(ids)).any():
                    base = self._remote_base(space, addresses, ids)
                addresses = addresses & OFFSET_MASK
                low, high = int(addresses.min()), int(addresses.max())
            layout = self.launch.shared_layout
            if not layout.covers(low, high + nbytes):
                padded = low >= SHARED_START and high + nbytes <= SHARED_START + self.shared_stride
                self._check_bounds(layout, "shared", addresses, nbytes, ids, verb, padded)
            yield Part(self.shared, "shared", which, base + addresses)

    def _read_only(
        self, space: str, addresses: Array, nbytes: int, ids: Array, verb: str, which: Array | slice
    ) -> Part:
        kernel = self.launch.kernel
        if verb != "reads":
            cause = f"`{self.batch.site.opcode}` {verb} {space} memory, which is read-only"
            raise self.batch.error("illegal", cause, "Copy it to a local variable first.", ids[0])
        layout = kernel.param_layout if space == "param" else kernel.program.const_layout
        if not layout.covers(int(addresses.min()), int(addresses.max()) + nbytes):
            self._check_bounds(layout, space, addresses, nbytes, ids, verb)
        segment = self.launch.parameters if space == "param" else kernel.program.constants
        return Part(segment, space, which, addresses)

    def _remote_base(self, space: str, addresses: Array, ids: Array) -> Array:
        batch, size = self.batch, self.launch.cluster_size
        own, rank = batch.block_of[ids], addresses >> RANK_SHIFT
        blocks = own - own % size + rank
        stray = np.broadcast_to(rank >= size, blocks.shape) | (space == "shared") & (blocks != own)
        if stray.any():
            first = stray.argmax()
            address = _each(addresses, len(ids))[first]
            cause = f"{address:#x} is not an address in the {space} window of this block"
            if space != "shared":
                cause += f", whose cluster has {size} block{'s' * (size > 1)}"
            raise batch.error("out-of-bounds", cause, _BOUNDS_REMEDY, ids[first])
        if (gone := batch.running[blocks] == 0).any():
            other = self.launch.block_at(batch.first_block + int(blocks[gone.argmax()]))
            cause = (
                f"`{batch.site.opcode}` reaches the shared memory of block {other}, which exited"
            )
            remedy = "Keep every block alive until its cluster is done: end with a cluster barrier."
            batch.fault(batch.error("race", cause, remedy, ids[gone.argmax()]))
        return np.asarray(blocks * self.shared_stride - SHARED_START)

    def _scattered(
        self, space: str, addresses: Array, nbytes: int, ids: Array, verb: str, which: Array | slice
    ) -> Iterator[Part]:
        """Takes one allocation or window at a time."""
        addresses, pending = _each(addresses, len(ids)), np.arange(len(ids))
        while len(pending):
            left = addresses[pending]
            first = int(left[0])
            allocation = self.launch.heap.at_or_below(first)
            if space == "generic" and first // WINDOW_BYTES in _WINDOW_SPACES:
                inside = left // WINDOW_BYTES == first // WINDOW_BYTES
                at = pending[inside]
                yield from self._parts(space, left[inside], nbytes, ids[at], verb, at)
            elif allocation and first + nbytes <= allocation.end:
                inside = (left >= allocation.start) & (left <= allocation.end - nbytes)
                yield Part(allocation, "global", pending[inside], left[inside] - allocation.origin)
            else:
                error = self._global_error(first, nbytes, ids[pending[0]], verb)
                if not allocation or first + nbytes > allocation.padded_end:
                    raise error
                self.batch.fault(error)
                inside = (left >= allocation.start) & (left <= allocation.padded_end - nbytes)
                yield Part(allocation, "global", pending[inside], left[inside] - allocation.origin)
            pending = pending[~inside]

    def _global_error(self, address: int, nbytes: int, lane: int, verb: str) -> KernelError:
        near = self.launch.heap.nearest(address)
        found = (near.name, near.start, near.end - near.start) if near else None
        return self._bounds_error("global", found, address, nbytes, lane, verb)

    def _check_bounds(
        self,
        layout: Layout,
        space: str,
        addresses: Array,
        nbytes: int,
        ids: Array,
        verb: str,
        padded: bool = False,
    ) -> None:
        if (stray := layout.outside(addresses, nbytes)).any():
            address = int(addresses[stray.argmax()])
            near = layout.nearest(address)
            error = self._bounds_error(space, near, address, nbytes, ids[stray.argmax()], verb)
            if not padded:
                raise error
            self.batch.fault(error)

    def _bounds_error(
        self, space: str, near: Range | None, address: int, nbytes: int, lane: int, verb: str
    ) -> KernelError:
        if near:
            name, start, size = near
            kind = "" if space == "global" else f"{space} "
            where = f"offset {address - start} of {kind}`{name}`, which has {size} bytes"
        else:
            where = f"address {address % 2**64:#x}, which is in no live {space} allocation"
        cause = f"out of bounds: `{self.batch.site.opcode}` {verb} {nbytes} bytes at {where}"
        return self.batch.error("out-of-bounds", cause, _BOUNDS_REMEDY, lane, near and near[0])

    def read_string(self, address: int, lane: int) -> bytes:
        """A C string at a generic address."""
        ids = np.array([lane])
        (part,) = self.check("generic", np.array([address]), 1, ids, "reads")
        rest = part.segment.data[part.offsets[0] :]
        length = int((rest[:4096] == 0).argmax() if 0 in rest[:4096] else (rest == 0).argmax())
        self.check("generic", np.array([address + length]), 1, ids, "reads")
        return rest[:length].tobytes()


_ONES = {nbytes: np.ones(nbytes, np.uint8).view(unit)[0] for nbytes, unit in UNITS.items()}


@cache
def _pieces(used: int, nbytes: int, start: int = 0) -> tuple[tuple[int, int], ...]:
    """The used bytes of a unit as aligned runs, each a start and a size. 0 means all of them."""
    everything = (1 << nbytes) - 1
    bits = (used or -1) >> start & everything
    if bits in (0, everything):
        return ((start, nbytes),) if bits else ()
    half = nbytes // 2
    return _pieces(used, half, start) + _pieces(used, half, start + half)


def _each(values: Array, count: int) -> Array:
    return values if len(values) == count else values.repeat(count)


def _same(first: Array, second: Array) -> Array:
    if first.itemsize < 16:
        return np.asarray(first == second)
    halves = first.view(np.uint64) == np.ascontiguousarray(second).view(np.uint64)
    return np.asarray(halves[::2] & halves[1::2])
