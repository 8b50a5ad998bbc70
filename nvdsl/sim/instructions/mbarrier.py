"""mbarriers. Their state is kept beside shared memory, which holds only a mark."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.batch import Batch
from nvdsl.sim.decoder import Instruction, instruction
from nvdsl.sim.departure import Visitors
from nvdsl.sim.instructions.access import SCOPES, state_space
from nvdsl.sim.lanes import Group, Lanes
from nvdsl.sim.ordering import ASYNC, CLUSTER_RELEASE, PLAIN, author
from nvdsl.sim.scalars import B64, PRED, U32, Array
from nvdsl.sim.sites import Site

_MARK = 0x6D62_6172_7269_6572
_MAX_COUNT = (1 << 20) - 1


@dataclass(eq=False)
class Mbarrier:
    #: In the batch's shared memory.
    offset: int
    block: int
    agent: int
    initialised: int
    expected: int
    pending: int
    #: What the arrivals so far have published, and what they had when the last phase ended.
    clock: Array
    published: Array
    #: The bytes of this phase: announced by threads, and delivered by copies.
    announced: int = 0
    delivered: int = 0
    phase: int = 0


def _blocks_and_agents(barriers: list[Mbarrier]) -> Array:
    return np.array([(each.block, each.agent) for each in barriers]).T


class Mbarriers:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.marks = batch.memory.shared.data.view(np.uint64)
        self.live: dict[int, Mbarrier] = {}
        self.agents: dict[int, int] = {}
        #: Barriers that some thread has waited for in vain since their last phase ended.
        self.awaited: dict[Mbarrier, tuple[Site, int]] = {}
        batch.rescues.append(self.forgive_byte_count)

    def offsets(self, space: str, addresses: Array, ids: Array) -> Array:
        parts = self.batch.memory.check(space, addresses, 8, ids, "uses an mbarrier of")
        if len(parts) > 1 or parts[0].space != "shared":
            raise self.batch.error("illegal", "an mbarrier must be in shared memory", "", ids[0])
        return parts[0].offsets

    def initialise(self, offsets: Array, counts: Array, ids: Array) -> None:
        batch, stride = self.batch, self.batch.memory.shared_stride
        batch.tick()
        stamps = batch.launch.timeline.stamp(batch.clocks.threads[ids])
        for offset, count, stamp, lane in zip(
            offsets.tolist(), counts.tolist(), stamps, ids, strict=True
        ):
            if not 0 < count <= _MAX_COUNT:
                cause = f"an mbarrier cannot expect {count} arrivals"
                raise batch.error("illegal", cause, f"Give a count of 1 to {_MAX_COUNT}.", lane)
            block, local = divmod(offset, stride)
            agent = batch.launch.timeline.mbarrier_agent(
                self.agents.setdefault(local, len(self.agents))
            )
            clock = np.zeros(batch.clocks.shape, np.int32)
            self.live[offset] = Mbarrier(offset, block, agent, stamp, count, count, clock, clock)
        self.marks[offsets >> 3] = _MARK
        batch.changes += 1

    def find(self, offsets: Array, ids: Array) -> tuple[list[Mbarrier], Array]:
        """The distinct barriers at these offsets, and each lane's index among them."""
        distinct, index = np.unique(offsets, return_inverse=True)
        found = []
        for position, offset in enumerate(distinct.tolist()):
            if offset not in self.live or self.marks[offset >> 3] != _MARK:
                self._refuse(offset, ids[(index == position).argmax()])
            found.append(self.live[offset])
        if self.batch.launch.checks_races:
            self._check_initialised(found, index, ids)
        return found, index

    def _refuse(self, offset: int, lane: int) -> None:
        buffer, where = self.describe(offset)
        if offset in self.live:
            cause, remedy = f"the {where} was overwritten", "Keep other data out of its 8 bytes."
            raise self.batch.error("illegal", cause, remedy, lane, buffer)
        cause = f"the {where} is used before `mbarrier.init`, or after `mbarrier.inval`"
        remedy = "Initialise it in one thread, then put a barrier before its first use."
        raise self.batch.error("uninitialized", cause, remedy, lane, buffer)

    def _check_initialised(self, found: list[Mbarrier], index: Array, ids: Array) -> None:
        batch, timeline = self.batch, self.batch.launch.timeline
        stamps = np.array([each.initialised for each in found])
        if stamps.max() <= batch.clocks.settled:
            return
        blocks = _blocks_and_agents(found)[0]
        released = batch.clocks.fences[CLUSTER_RELEASE, blocks] >= timeline.tick_of(stamps)
        visible = released[index] | (blocks[index] == batch.block_of[ids])
        ordered = batch.clocks.precede(stamps[index], ids)
        if not (ordered & visible).all():
            first = (ordered & visible).argmin()
            buffer, where = self.describe(found[index[first]].offset)
            missing = "fence" if ordered[first] else "barrier"
            cause = f"race: this thread uses the {where} with no {missing} since its initialisation"
            remedy = (
                "Put a barrier after `mbarrier.init`. If other blocks use it, that is"
                " `fence.mbarrier_init` and then a barrier of the cluster."
            )
            error = batch.error("race", cause, remedy, ids[first], buffer)
            site = timeline.sites[int(timeline.tick_of(stamps[index[first]]))]
            error.related.append(("initialised here", site.place))
            batch.fault(error)

    def describe(self, offset: int) -> tuple[str, str]:
        buffer, where = self.batch.memory.describe(self.batch.memory.shared, offset)
        return buffer, f"mbarrier at {where}"

    def each(self, offsets: Array, ids: Array) -> Iterator[tuple[Mbarrier, Array]]:
        """Each barrier, with the positions of the lanes that use it."""
        found, index = self.find(offsets, ids)
        order = np.argsort(index, kind="stable")
        return zip(found, np.split(order, np.bincount(index).cumsum()[:-1]), strict=True)

    def arrive(self, barrier: Mbarrier, ids: Array, count: int, nbytes: int = 0) -> None:
        if count > barrier.pending:
            buffer, where = self.describe(barrier.offset)
            cause = (
                f"the {where} gets {count} arrivals when phase {barrier.phase} has only"
                f" {barrier.pending} of {barrier.expected} left"
            )
            remedy = "Make the count of `mbarrier.init` match the threads that arrive."
            self.batch.fault(self.batch.error("illegal", cause, remedy, ids[0], buffer))
        barrier.announced += nbytes
        barrier.pending = max(barrier.pending - count, 0)
        self.settle(barrier)

    def publish(self, barrier: Mbarrier, ids: Array) -> None:
        clocks = self.batch.clocks.publish_for_warpgroup(np.unique(ids >> 5))
        barrier.clock = np.maximum(barrier.clock, clocks.max(axis=0))

    def authors(self, barriers: list[Mbarrier], index: Array) -> Array:
        """Who makes the accesses of a copy that completes on each barrier."""
        blocks, agents = _blocks_and_agents(barriers)
        return np.asarray(ASYNC | author(self.batch.first_block + blocks, agents, 0)[index])

    def note_copies(self, blocks: Array, barriers: list[Mbarrier]) -> None:
        """Each block's shared memory is in use until a copy completes on the barrier beside it."""
        self.batch.unit(Visitors).note_copies(blocks, *_blocks_and_agents(barriers))

    def deliver(self, barriers: list[Mbarrier], index: Array, nbytes: Array | int) -> None:
        """Completes copies whose accesses have all been made."""
        now, size = self.batch.launch.timeline.now, self.batch.launch.cluster_size
        totals = np.bincount(index, np.broadcast_to(nbytes, index.shape))
        self.note_copies(_blocks_and_agents(barriers)[0], barriers)
        for barrier, total in zip(barriers, totals.tolist(), strict=True):
            barrier.clock = barrier.clock.copy()
            barrier.clock[PLAIN, barrier.block % size, barrier.agent] = now
            barrier.delivered += int(total)
            self.settle(barrier)

    def settle(self, barrier: Mbarrier) -> None:
        self.batch.changes += 1
        if barrier.pending == 0 and barrier.announced == barrier.delivered:
            barrier.phase += 1
            barrier.pending, barrier.announced, barrier.delivered = barrier.expected, 0, 0
            barrier.published = barrier.clock
            self.awaited.pop(barrier, None)

    def explain(self, barrier: Mbarrier, site: Site, lane: int) -> KernelError:
        buffer, where = self.describe(barrier.offset)
        lacks = [f"{barrier.pending} of its {barrier.expected} arrivals"] * (barrier.pending > 0)
        if barrier.announced > barrier.delivered:
            lacks.append(
                f"{barrier.announced - barrier.delivered} of its {barrier.announced} bytes"
            )
        state = f"it lacks {' and '.join(lacks)}" if lacks else ""
        if barrier.delivered > barrier.announced:
            excess = f"it expects {barrier.announced} bytes but got {barrier.delivered}"
            state = f"{state}, and {excess}" if state else excess
        cause = (
            f"deadlock: this thread waits for phase {barrier.phase} (parity {barrier.phase & 1})"
            f" of the {where}; {state}"
        )
        remedy = "Check the barrier's count, the bytes that it expects, and the parity waited for."
        return self.batch.error("deadlock", cause, remedy, lane, buffer, site)

    def forgive_byte_count(self) -> bool:
        """Hardware ends a phase that expects too few bytes partway through the copy."""
        for barrier, (site, lane) in self.awaited.items():
            if barrier.pending == 0 and barrier.delivered > barrier.announced:
                self.batch.fault(self.explain(barrier, site, lane))
                barrier.announced = barrier.delivered
                self.settle(barrier)
                return True
        return False


def _located(ins: Instruction, operand: int) -> Callable[[Group], tuple[Mbarriers, Array]]:
    """Claims the common modifiers. The function gives the barriers and each lane's offset."""
    ins.kernel.features.add("mbarrier")
    ins.ignore("release", "acquire", "relaxed", "b64", *SCOPES)
    space = state_space(ins)
    address = ins.address(operand, space)

    def locate(g: Group) -> tuple[Mbarriers, Array]:
        unit = g.batch.unit(Mbarriers)
        return unit, unit.offsets(space, address(g), g.ids)

    return locate


@instruction("mbarrier.init")
def _initialise(ins: Instruction) -> None:
    ins.expect(2)
    locate, count = _located(ins, 0), ins.read(1, U32)

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        unit.initialise(offsets, g.spread(count(g)), g.ids)

    ins.do(run)


@instruction("mbarrier.inval")
def _invalidate(ins: Instruction) -> None:
    ins.expect(1)
    locate = _located(ins, 0)

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        for offset in offsets.tolist():
            unit.live.pop(offset, None)

    ins.do(run)


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _transaction(ins: Instruction) -> None:
    ins.expect(2)
    locate, nbytes = _located(ins, 0), ins.read(1, U32)
    sign = 1 if ins.opcode.endswith("expect_tx") else -1

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        for barrier, at in unit.each(offsets, g.ids):
            unit.arrive(barrier, g.ids[at], 0, sign * int(g.spread(nbytes(g))[at].sum()))

    ins.do(run)


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(ins: Instruction) -> None:
    """The state that it returns holds the phase, and above that the count that was pending."""
    ins.ignore("noComplete")
    expects, drops = ins.flag("expect_tx"), ins.opcode.endswith("drop")
    ins.expect(*((3,) if expects else (2, 3)))
    locate, write, one = _located(ins, 1), ins.write(0, B64), np.ones(1, np.uint32)
    operand = ins.read(2, U32) if len(ins.operands) == 3 else lambda g: one

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        values, states = g.spread(operand(g)).astype(int), np.empty(g.size, np.uint64)
        counts = np.ones_like(values) if expects else values
        if g.batch.launch.cluster_size > 1:
            g.batch.tick()
            g.batch.unit(Visitors).note_threads(offsets // g.batch.memory.shared_stride, g.ids)
        for barrier, at in unit.each(offsets, g.ids):
            unit.publish(barrier, g.ids[at])
            while len(at):
                # Lanes beyond those that end the phase arrive for the next.
                fitting = max(
                    int(np.searchsorted(counts[at].cumsum(), barrier.pending, "right")), 1
                )
                now, at = at[:fitting], at[fitting:]
                states[now] = barrier.pending << 32 | barrier.phase
                count = int(counts[now].sum())
                barrier.expected -= count * drops
                unit.arrive(barrier, g.ids[now], count, int(values[now].sum()) * expects)
        write(g, states)

    ins.do(run)


@instruction("mbarrier.pending_count")
def _pending_count(ins: Instruction) -> None:
    ins.compute(lambda state: state >> 32, U32, ins.type("b64"))


@instruction("mbarrier.test_wait", "mbarrier.try_wait")
def _wait(ins: Instruction) -> None:
    ins.expect(3, 4)
    locate, write = _located(ins, 1), ins.write(0, PRED)
    parity = ins.read(2, U32 if ins.flag("parity") else B64)

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        wanted, ids, lanes = g.spread(parity(g)) & 1, g.ids, g.lanes
        # Usually a warp asks one question, and its last lane can ask for it.
        by_warp = lanes.whole_warps and all(
            (each.reshape(-1, 32) == each[::32, None]).all() for each in (offsets, wanted)
        )
        if by_warp:
            offsets, wanted, ids = offsets[31::32], wanted[31::32], ids[31::32]
        barriers, index = unit.find(offsets, ids)
        done = np.array([each.phase & 1 for each in barriers])[index] != wanted
        if done.any():
            pairs = np.unique((ids[done] >> 5) * len(barriers) + index[done])
            clocks = np.stack([each.published for each in barriers])[pairs % len(barriers)]
            warps = Lanes(pairs // len(barriers) * 32)
            g.batch.clocks.learn(warps.warps, np.maximum.reduceat(clocks, warps.starts))
        if not done.all():
            barrier, lane = (
                barriers[index[done.argmin()]],
                ids[done.argmin()] & (-32 if by_warp else -1),
            )
            unit.awaited[barrier] = ins.site, lane
            g.polls(lambda g: unit.explain(barrier, ins.site, lane))
        write(g, done[:1] if done.all() else done.repeat(32) if by_warp else done)

    ins.do(run)


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(ins: Instruction) -> None:
    ins.expect(1)
    ins.kernel.features.add("cp.async")
    counts, locate = ins.flag("noinc"), _located(ins, 0)

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        for barrier, at in unit.each(offsets, g.ids):
            _, _, ranks, agents = g.batch.clocks.entry("cp.async", g.ids[at] >> 5)
            barrier.clock = barrier.clock.copy()
            # CUTLASS hands such copies to wgmma with no proxy fence, so both planes advance.
            barrier.clock[:, ranks, agents] = g.batch.launch.timeline.now
            unit.arrive(barrier, g.ids[at], len(at) * counts)

    ins.do(run)
