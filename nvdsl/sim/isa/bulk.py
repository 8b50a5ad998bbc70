"""Bulk copies of contiguous bytes, asynchronous remote stores, and what TMA shares with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nvdsl.sim.checks.non_finite import check_atomic_sums
from nvdsl.sim.checks.ordering import GPU, Access
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.hardware import OFFSET_MASK, RANK_SHIFT
from nvdsl.sim.isa.access import CACHE_HINTS, expect_with_policy, state_space, store
from nvdsl.sim.isa.async_copy import CommitGroups
from nvdsl.sim.isa.atomic import REDUCTIONS, atomic, reduced_type, reduction
from nvdsl.sim.isa.mbarrier import Mbarriers
from nvdsl.sim.ptx.scalars import B16, U32, Array, Scalar, join, split

CHUNK = 16
COMPLETE_TX = "mbarrier::complete_tx::bytes"
#: The two blocks of a pair have ranks that differ in their last bit.
_PEER_BIT = 1 << RANK_SHIFT


class BulkGroups(CommitGroups):
    """Commit groups of bulk stores. Reports a block that exits while one still reads its tile."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.batch = batch
        #: The tick of each thread's last bulk store, until it has waited for it.
        self.unread = np.zeros(batch.size, int)
        batch.exit_checks.append(self.check_exit)

    def check_exit(self, g: Group) -> None:
        batch = self.batch
        abandoned = (self.unread > 0) & (batch.running == 0)[batch.block_of]
        if abandoned.any() and batch.launch.checks_races:
            lane = int(abandoned.argmax())
            site = self.timeline.sites[self.unread[lane]]
            cause = "race: the block exits while this bulk store may still read its shared memory"
            remedy = "Commit the store, and wait for it (`cp.async.bulk.wait_group`) before exit."
            self.unread[abandoned] = 0
            batch.fault(batch.error("race", cause, remedy, lane, site=site))


class Reduce(NamedTuple):
    name: str
    type: Scalar


def _reduce(ins: Instruction) -> Reduce:
    return Reduce(name := ins.choice(*REDUCTIONS), reduced_type(ins, name))


def write(
    batch: Batch,
    space: str,
    addresses: Array,
    values: Array,
    ids: Array,
    agents: Array,
    reduce: Reduce | None = None,
    marks: Array | None = None,
    async_proxy: bool = True,
) -> None:
    access = Access(agents=agents, async_proxy=async_proxy)
    if reduce is None:
        return batch.memory.store(space, addresses, values, ids, access, marks)
    if marks is not None:
        batch.undefined.report(marks)
    size = reduce.type.nbytes
    count = values.itemsize // size
    operands, ids = split(values, reduce.type.storage).ravel(), ids.repeat(count)
    change = reduction(reduce.name, reduce.type, operands)
    addresses = (addresses[:, None] + np.arange(count) * size).ravel()
    access = access._replace(strength=GPU, agents=agents.repeat(count))
    seen = batch.memory.update(space, addresses, size, ids, change, access)
    if reduce.name == "add":
        check_atomic_sums(batch, ids, reduce.type, seen, operands)


def read_for_store(
    batch: Batch, addresses: Array, nbytes: int, ids: Array
) -> tuple[Array, Array | None]:
    """Reads the shared source of a copy that completes in a bulk group."""
    access = Access(agents=batch.clocks.async_agents("bulk read", ids), async_proxy=True)
    return batch.memory.fetch("shared", addresses, nbytes, ids, access)


class MbarrierCopies:
    """Copies into shared memory that complete on mbarriers, one for each block that they reach.

    With `.cta_group::2`, which is `paired`, the mbarrier may be in the other block of the pair.
    """

    def __init__(
        self, g: Group, barriers: Array, masks: Array | None, space: str, paired: bool = False
    ) -> None:
        self.batch = batch = g.batch
        #: For each copy, the position in the group of the lane that issued it.
        self.issuers = np.arange(g.size)
        self.ranks: Array | None = None
        if masks is not None:
            masks, size = g.spread(masks), batch.launch.cluster_size
            if (stray := masks >> size != 0).any():
                cause = f"the multicast mask {masks[stray.argmax()]:#x} exceeds a cluster of {size}"
                remedy = "Set only the bits of the cluster's ranks."
                raise batch.error("illegal", cause, remedy, g.ids[stray.argmax()])
            self.issuers, self.ranks = np.nonzero(masks[:, None] >> np.arange(size) & 1)
        self.ids = g.ids[self.issuers]
        self.unit, self.paired = batch.unit(Mbarriers), paired
        if len(self.ids):
            given = g.spread(barriers)
            self.addresses = self.spread(given)
            if paired:
                # A multicast signals, in each pair, the block of the given mbarrier's parity.
                self.addresses = self.addresses & ~_PEER_BIT | given[self.issuers] & _PEER_BIT
            offsets = self.unit.offsets(space, self.addresses, self.ids)
            self.barriers, self.index = self.unit.find(offsets, self.ids)
            self.agents = self.unit.agents(self.barriers)[self.index]

    def spread(self, addresses: Array) -> Array:
        """Maps each issuer's shared address into each block that its multicast reaches."""
        if self.ranks is None:
            return addresses
        return np.asarray(addresses[self.issuers] & OFFSET_MASK | self.ranks << RANK_SHIFT)

    def check_targets(self, targets: Array) -> None:
        """Each copy's mbarrier must be in the block that it writes to, or in that pair."""
        batch, ranks = self.batch, targets >> RANK_SHIFT
        theirs = self.addresses >> RANK_SHIFT
        if (apart := (ranks ^ theirs) > self.paired).any():
            at = apart.argmax()
            cause = (
                f"the copy writes to the block of rank {ranks[at]}, but its mbarrier is in that of"
                f" rank {theirs[at]}"
            )
            remedy = "Use that block's mbarrier. With `.cta_group::2` it may be its peer's."
            raise batch.error("illegal", cause, remedy, self.ids[at])
        if len(ids := self.ids[in_peer := ranks != theirs]):
            blocks = batch.block_of[ids] - batch.memory.ranks[ids] + ranks[in_peer]
            self.unit.note_copies(blocks, [self.barriers[each] for each in self.index[in_peer]])

    def complete(self, nbytes: Array | int) -> None:
        self.unit.complete_tx(self.barriers, self.index, nbytes)


def mbarrier_copies(
    ins: Instruction, barrier: int, space: str = "shared::cluster", skipped: int = 0
) -> Callable[[Group], MbarrierCopies]:
    """Decodes the mbarrier operand, and the multicast mask that may follow `skipped` others."""
    ins.kernel.features.add("mbarrier")
    ins.choice(COMPLETE_TX)
    paired = ins.option("cta_group::1", "cta_group::2") == "cta_group::2"
    multicasts = ins.flag("multicast::cluster")
    expect_with_policy(ins, barrier + 1 + skipped + multicasts)
    address = ins.address(barrier, space)
    mask = ins.read(barrier + 1 + skipped, B16) if multicasts else None
    return lambda g: MbarrierCopies(g, address(g), mask(g) if mask else None, space, paired)


def in_bulk_group(ins: Instruction, run: Callable[[Group], None]) -> None:
    ins.kernel.features.update(("bulk read", "bulk write"))
    ins.choice("bulk_group")

    def issue(g: Group) -> None:
        g.batch.unit(BulkGroups).unread[g.ids] = g.batch.tick()
        run(g)

    ins.do(issue)


def _chunks(g: Group, sizes: Array, ids: Array, unit: int = CHUNK) -> tuple[Array, Array]:
    """For each `unit` bytes of some copies, which copy it is part of and its offset."""
    if (odd := (sizes % unit != 0) | (sizes >> 20 != 0)).any():
        cause = f"a bulk copy cannot move {sizes[odd.argmax()]} bytes"
        raise g.batch.error(
            "misaligned", cause, f"Copy a multiple of {unit} bytes.", ids[odd.argmax()]
        )
    counts = sizes.astype(int) // unit
    copies = np.arange(len(sizes)).repeat(counts)
    return copies, (np.arange(len(copies)) - (counts.cumsum() - counts)[copies]) * unit


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk_copy(ins: Instruction) -> None:
    to, origin = state_space(ins), state_space(ins)
    if "generic" in (to, origin) or to == origin:
        raise Unsupported("it needs a source and a destination in different state spaces")
    ins.ignore("noftz", "relaxed", "cluster")
    reduce = _reduce(ins) if "reduce" in ins.opcode else None
    target, source, size = ins.address(0, to), ins.address(1, origin), ins.read(2, U32)

    def to_global(g: Group) -> None:
        copies, offsets = _chunks(g, g.spread(size(g)), g.ids)
        if len(ids := g.ids[copies]):
            sources, targets = (g.spread(each(g))[copies] + offsets for each in (source, target))
            nbytes = CHUNK
            if byte_mask:
                g.batch.memory.check("shared", sources, CHUNK, ids, "reads")
                at, byte = np.nonzero(g.spread(byte_mask(g))[copies, None] >> np.arange(CHUNK) & 1)
                sources, targets, ids, nbytes = sources[at] + byte, targets[at] + byte, ids[at], 1
        if len(ids):
            values, marks = read_for_store(g.batch, sources, nbytes, ids)
            agents = g.batch.clocks.async_agents("bulk write", ids)
            write(g.batch, to, targets, values, ids, agents, reduce, marks)

    def load(g: Group) -> None:
        plan = plan_copies(g)
        sizes = g.spread(size(g))[plan.issuers]
        copies, offsets = _chunks(g, sizes, plan.ids)
        if len(ids := plan.ids[copies]):
            agents, sources = plan.agents[copies], g.spread(source(g))[plan.issuers]
            access = Access(agents=agents, async_proxy=True)
            values, marks = g.batch.memory.fetch(
                origin, sources[copies] + offsets, CHUNK, ids, access
            )
            targets = plan.spread(g.spread(target(g)))[copies] + offsets
            write(g.batch, "shared::cluster", targets, values, ids, agents, reduce, marks)
            if origin != "global":
                barriers = [plan.barriers[each] for each in plan.index]
                plan.unit.note_copies(g.batch.block_of[plan.ids], barriers)
            plan.complete(sizes)

    if to == "global":
        is_masked = ins.flag("cp_mask")
        expect_with_policy(ins, 3 + is_masked)
        byte_mask = ins.read(len(ins.operands) - 1, B16) if is_masked else None
        in_bulk_group(ins, to_global)
    else:
        plan_copies = mbarrier_copies(ins, 3)
        ins.do(load)


@instruction("st.async", "red.async")
def _remote_store(ins: Instruction) -> None:
    if "release" in ins.modifiers:
        # To global memory, with no mbarrier: nothing can tell it from a release that is not async.
        return atomic(ins) if ins.opcode == "red.async" else store(ins)
    ins.ignore("weak", "relaxed", "cluster")
    space, count = state_space(ins), int(ins.option("v2", "v4", default="v1")[1])
    reduce = _reduce(ins) if ins.opcode == "red.async" else None
    type_ = reduce.type if reduce else ins.type()
    if count * type_.nbytes > CHUNK:
        raise Unsupported("it moves at most 16 bytes for each thread")
    target, plan_copies = ins.address(0, space), mbarrier_copies(ins, 2, space)
    source: Reader = ins.read_table(1, type_, count)
    registers = ins.registers(1)
    ins.carry(1)

    def run(g: Group) -> None:
        plan, marks = plan_copies(g), g.batch.undefined.read(g, registers, type_.nbytes)
        targets, values = g.spread(target(g)), join(source(g))
        write(g.batch, space, targets, values, g.ids, plan.agents, reduce, marks, async_proxy=False)
        plan.complete(count * type_.nbytes)

    ins.do(run)


@instruction("st.bulk")
def _clear(ins: Instruction) -> None:
    ins.ignore("weak")
    space = state_space(ins)
    ins.expect(3)
    if ins.immediate(2):
        raise ins.error("`st.bulk` can store only zeros")
    address, size = ins.address(0, space), ins.read(1, U32)

    def run(g: Group) -> None:
        memory = g.batch.memory
        starts = memory.own_shared(space, g.spread(address(g)), g.ids)
        lanes, offsets = _chunks(g, g.spread(size(g)), g.ids, 8)
        if len(lanes):
            memory.store("shared", starts[lanes] + offsets, np.zeros(1, np.uint64), g.ids[lanes])

    ins.do(run)


@instruction("cp.async.bulk.commit_group")
def _commit(ins: Instruction) -> None:
    ins.expect(0)
    ins.do(lambda g: g.batch.unit(BulkGroups).commit(g.ids))


@instruction("cp.async.bulk.wait_group")
def _wait(ins: Instruction) -> None:
    ins.expect(1)
    features = ("bulk read",) if ins.flag("read") else ("bulk read", "bulk write")
    pending = ins.immediate(0)

    def run(g: Group) -> None:
        groups = g.batch.unit(BulkGroups)
        groups.unread[g.ids] *= groups.unread[g.ids] > groups.finished(g.ids, pending)
        for feature in features:
            g.batch.clocks.wait_for_work(feature, g.lanes, groups.finished(g.ids, pending))

    ins.do(run)


@instruction("cp.async.bulk.prefetch")
def _prefetch(ins: Instruction) -> None:
    ins.ignore("tensor", "1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "L2::cache_hint")
    ins.ignore("tile::gather4", "im2col", "im2col::w", "im2col::w::128", *CACHE_HINTS)
    ins.bracketed(0)
    ins.do(lambda g: None)
