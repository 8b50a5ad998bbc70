"""The work that one thread issues for its block or its pair, and `tcgen05.commit`, which tracks it.

As for TMA, the data moves at issue, under an agent of its own that only the commit makes known.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.block_exit import BlockExitCheck
from nvdsl.sim.checks.ordering import COMPLETED, TCGEN05, Access
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group, run_starts
from nvdsl.sim.hardware import OFFSET_MASK, RANK_SHIFT, Target
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.matrix_descriptors import ABSOLUTE_LBO, ATOMS_OF_32_BYTES, chunk_addresses
from nvdsl.sim.isa.mbarrier import Mbarriers
from nvdsl.sim.isa.tcgen05.operands import alike, blocks_of, cta_group
from nvdsl.sim.memory.tensor_memory import STRIPS, TensorMemory, Window
from nvdsl.sim.ptx.scalars import B16, Array

ALL_STRIPS = np.arange(STRIPS)


class LastIssues:
    """For each thread, the tick of its last MMA, copy or shift."""

    def __init__(self, batch: Batch) -> None:
        self.ticks = np.zeros(batch.size, int)


class Issue(NamedTuple):
    """One instruction of several threads, each in a CTA group of its own."""

    batch: Batch
    ids: Array
    #: For each thread, the blocks that it works on.
    blocks: Array

    @property
    def memory(self) -> TensorMemory:
        return self.batch.unit(TensorMemory)

    def error(self, cause: str, remedy: str) -> KernelError:
        return self.batch.error(
            "illegal", f"`{self.batch.site.opcode}` {cause}", remedy, self.ids[0]
        )

    def needs_sm_103(self, what: str) -> None:
        if (target := self.batch.launch.kernel.program.target) != Target(103, "a"):
            raise self.error(f"is given {what}", f"That needs sm_103a, and the target is {target}.")

    def window(self, what: str, address: int, columns: int, strips: Array = ALL_STRIPS) -> Window:
        """Columns of these strips in every block. The address must name the first one's lane."""
        lane, column = divmod(address, 1 << 16)
        if lane != strips[0] * 16:
            raise self.error(
                f"is given an address in lane {lane} of tensor memory for {what}",
                f"It must start in lane {strips[0] * 16}: the upper 16 bits of an address.",
            )
        found = (self.blocks[:, :, None] * STRIPS + strips).ravel()
        ids = self.ids.repeat(len(found) // len(self.ids))
        return Window(found, slice(column, column + columns), ids)

    def read_shared(
        self,
        descriptors: Array,
        lines: int,
        length: int,
        mn_major: bool = False,
        wide: bool = False,
    ) -> tuple[Array, Array | None]:
        """A tile's bytes and their marks, by thread, block and line. `wide` is for tf32."""
        batch, listed = self.batch, descriptors.tolist()
        for descriptor in set(listed):
            self._check_descriptor(descriptor, mn_major, wide)
        addresses = np.array([chunk_addresses(each, lines, length, mn_major) for each in listed])
        ranks = self.blocks % batch.launch.cluster_size
        addresses = addresses[:, None] | ranks[:, :, None, None] << RANK_SHIFT
        count, agents = addresses[0].size, batch.clocks.async_agents(TCGEN05, self.ids)
        access = Access(agents=agents.repeat(count), async_proxy=True, by_pair=len(ranks[0]) > 1)
        values, marks = batch.memory.fetch(
            "shared::cluster", addresses.ravel(), CHUNK, self.ids.repeat(count), access
        )
        shape = *addresses.shape[:3], -1
        return values.view(np.uint8).reshape(shape), None if marks is None else marks.reshape(shape)

    def _check_descriptor(self, descriptor: int, mn_major: bool, wide: bool) -> None:
        given, mode = f"is given the shared memory descriptor {descriptor:#018x}", descriptor >> 61
        if mode in (3, 5, 7):
            remedy = "Bits 61 to 63 are 0 for none, and 6, 4 or 2 for 32, 64 or 128 bytes."
            raise self.error(f"{given}, whose swizzling mode {mode} does not exist", remedy)
        if bool(descriptor & ATOMS_OF_32_BYTES) != (mn_major and wide):
            remedy = (
                "Transposed tf32 needs mode 1, 128 bytes with 32-byte atoms; nothing else has it."
            )
            raise self.error(f"{given}, whose swizzling mode {mode} does not suit the tile", remedy)
        if descriptor & ABSOLUTE_LBO and (mn_major or mode != 2 or descriptor >> 49 & 7):
            remedy = "That needs a K-major tile, the 128-byte swizzle and a base offset of 0."
            raise self.error(f"{given}, whose bit 52 makes LBO an address", remedy)
        if descriptor & ABSOLUTE_LBO:
            self.needs_sm_103("a shared memory descriptor whose bit 52 makes LBO an address")
        if descriptor >> 46 & 7 != 1 or descriptor >> 53 & 0xFF:
            remedy = "Unlike wgmma's, it has 1 in bits 46 to 48; and it has 0 in bits 53 to 60."
            self.batch.fault(self.error(f"{given}, whose fixed bits are wrong", remedy))


def issues(g: Group, size: int, *operands: Array) -> Iterator[tuple[Issue, Array, tuple[int, ...]]]:
    """Gathers the threads that give the same operands. Gives their positions in `g` too."""
    batch, blocks = g.batch, blocks_of(g, g.ids, size)
    for (_, *values), at in alike(g.ids % (size * batch.stride), *operands):
        issue = Issue(batch, g.ids[at], blocks[at])
        if size > 1:
            _check_peer(issue)
        batch.tick()
        yield issue, at, tuple(values)
        batch.unit(LastIssues).ticks[issue.ids] = batch.launch.timeline.now
        if batch.launch.checks_races:
            agents = batch.clocks.async_agents(TCGEN05, issue.ids).repeat(size)
            batch.unit(BlockExitCheck).note_copies(issue.blocks.ravel(), agents)


def _check_peer(issue: Issue) -> None:
    batch = issue.batch
    if (gone := batch.running[issue.blocks] == 0).any():
        peer = batch.launch.block_at(batch.first_block + int(issue.blocks[gone][0]))
        cause = f"race: `{batch.site.opcode}` works on a pair whose block {peer} has exited"
        remedy = "Keep both blocks alive until the pair is done: end with a cluster barrier."
        batch.fault(batch.error("race", cause, remedy, issue.ids[gone.any(axis=1).argmax()]))


def _multicast(g: Group, addresses: Array, masks: Array) -> tuple[Array, Array]:
    """The same place in each block of the mask, and the thread that names it."""
    size = g.batch.launch.cluster_size
    if (stray := masks >> size != 0).any():
        cause = f"the multicast mask {masks[stray.argmax()]:#x} exceeds a cluster of {size}"
        remedy = "Set only the bits of the cluster's ranks."
        raise g.batch.error("illegal", cause, remedy, g.ids[stray.argmax()])
    at, ranks = np.nonzero(masks[:, None] >> np.arange(size) & 1)
    return addresses[at] & ~(0xFFFFFFFF ^ OFFSET_MASK) | ranks << RANK_SHIFT, g.ids[at]


@instruction("tcgen05.commit")
def _commit(ins: Instruction) -> None:
    ins.kernel.features.update(("mbarrier", TCGEN05))
    ins.choice("mbarrier::arrive::one")
    ins.ignore("b64")
    size, space, multicasts = cta_group(ins), state_space(ins), ins.flag("multicast::cluster")
    ins.expect(1 + multicasts)
    address, mask = ins.address(0, space), ins.read(1, B16) if multicasts else None

    def run(g: Group) -> None:
        batch, clocks, unit = g.batch, g.batch.clocks, g.batch.unit(Mbarriers)
        blocks_of(g, g.ids, size)
        addresses, ids = g.spread(address(g)), g.ids
        if mask:
            addresses, ids = _multicast(g, addresses, g.spread(mask(g)))
        if not len(ids):
            return
        offsets, ticks = unit.offsets(space, addresses, ids), batch.unit(LastIssues).ticks[ids]
        batch.tick()

        def publish(at: Array, slots: Array) -> None:
            # The arrival is the tensor core's, so even a wait at the block's scope sees it all.
            clock, warps = clocks.publish(ids[at], np.arange(len(at))), ids[at] >> 5
            first = clocks.timeline.first_column[TCGEN05]
            work = clock.rows[:, COMPLETED, :, first : first + clocks.timeline.warps]
            np.maximum(work, batch.unit(TensorMemory).races.behind[warps], out=work)
            own = np.arange(len(at)), clocks.rank[warps], clocks.own[warps]
            work[own] = np.maximum(work[own], ticks[at])
            starts = run_starts(slots)
            clocks.add(unit.order.pending, slots[starts], clocks.reduce(clock, starts))

        for barrier, at in unit.arrive_in_turn(offsets, ids, np.ones(len(ids), int), publish):
            unit.arrive(barrier, ids[at], len(at))
        blocks = offsets // batch.memory.shared_stride
        if batch.launch.checks_races and (remote := blocks != batch.block_of[ids]).any():
            # Commits with no work between them arrive together, so a wait for one is enough.
            agents = clocks.async_agents(TCGEN05, ids[remote])
            batch.unit(BlockExitCheck).note_copies(blocks[remote], agents, ticks[remote])

    ins.do(run)
