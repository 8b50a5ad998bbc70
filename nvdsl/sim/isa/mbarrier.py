"""mbarriers (PTX manual, "mbarrier").

Their state is kept in Python objects. Shared memory holds only a magic number, which shows whether
a barrier was overwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.checks.block_exit import BlockExitCheck
from nvdsl.sim.checks.ordering import COMPLETED, SCOPES, STORE, TCGEN05, Access
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group, lengths, run_starts
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.mbarrier_order import MbarrierOrder
from nvdsl.sim.memory.state_spaces import Part
from nvdsl.sim.ptx.scalars import B64, PRED, U32, Array
from nvdsl.sim.ptx.sites import Site

_MAGIC = 0x6D62_6172_7269_6572
_MAX_COUNT = (1 << 20) - 1


@dataclass(eq=False)
class Mbarrier:
    #: In the batch's shared memory.
    offset: int
    block: int
    #: Its place in `MbarrierOrder`.
    slot: int
    expected: int
    pending: int
    #: The epochs of its initialisation, and of the `fence.mbarrier_init` after that.
    initialised: int
    fenced: int = 0
    #: This phase's tx-count is the difference of these two, in bytes.
    expected_tx: int = 0
    completed_tx: int = 0
    phase: int = 0


def _slots(barriers: list[Mbarrier], index: Array) -> Array:
    return np.array([each.slot for each in barriers])[index]


class Mbarriers:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.words = batch.memory.shared.data.view(np.uint64)
        self.live: dict[int, Mbarrier] = {}
        self.order = MbarrierOrder(batch)
        #: A number for each place in a block at which copies have completed.
        self.numbers: dict[int, int] = {}
        #: For a deadlock's report: the barriers whose current phase some thread is waiting for.
        self.awaited: dict[Mbarrier, tuple[Site, int]] = {}
        #: Threads whose next initialisation counts as fenced too. Each of CUTLASS's kernels for a
        #: pair makes the barrier for freeing tensor memory after its last fence.
        self.early_fencers: set[int] = set()
        batch.deadlock_recoveries.append(self.recover_from_low_tx_count)

    def offsets(self, space: str, addresses: Array, ids: Array) -> Array:
        parts = self.batch.memory.check(space, addresses, 8, ids, "uses an mbarrier of")
        if len(parts) > 1 or parts[0].space != "shared":
            raise self.batch.error("illegal", "an mbarrier must be in shared memory", "", ids[0])
        return parts[0].offsets

    def check_as_data(self, offsets: Array, ids: Array, writes: bool) -> None:
        """Checks races with other uses of the 8 bytes: `init` and `inval` write, the rest read."""
        memory = self.batch.memory
        if "mbarrier.inval" in self.batch.launch.kernel.features:
            part = Part(memory.shared, "shared", slice(None), offsets)
            if check := memory.race_check(part, offsets >> 3, 8, ids, Access()):
                differs, agrees = np.zeros(len(ids), bool), np.ones(len(ids), bool)
                check.store(differs.copy, agrees.copy) if writes else check.note_read()

    def initialise(self, offsets: Array, counts: Array, ids: Array) -> None:
        batch, stride = self.batch, self.batch.memory.shared_stride
        timeline = batch.launch.timeline
        self.check_as_data(offsets, ids, writes=True)
        batch.tick()
        epochs = timeline.epoch(batch.clocks.threads[ids], STORE)
        for offset, count, epoch, lane in np.stack((offsets, counts, epochs, ids), 1).tolist():
            if not 0 < count <= _MAX_COUNT:
                cause = f"an mbarrier cannot expect {count} arrivals"
                raise batch.error("illegal", cause, f"Give a count of 1 to {_MAX_COUNT}.", lane)
            slot = self.order.reset(offset)
            barrier = self.live[offset] = Mbarrier(
                offset, offset // stride, slot, count, count, epoch
            )
            if (agent := epoch & timeline.agent_mask) in self.early_fencers:
                self.early_fencers.remove(agent)
                barrier.fenced = int(timeline.epoch(np.asarray(agent)))
        self.words[offsets >> 3] = _MAGIC
        batch.changes += 1

    def fence_initialisations(self, ids: Array) -> None:
        """After this fence, any arrival passes on the lanes' own `mbarrier.init`s."""
        timeline = self.batch.launch.timeline
        self.batch.tick()
        agents = set(self.batch.clocks.threads[ids].tolist())
        if TCGEN05 in self.batch.launch.kernel.features:
            self.early_fencers |= agents
        for barrier in self.live.values():
            if not barrier.fenced and (own := barrier.initialised & timeline.agent_mask) in agents:
                barrier.fenced = int(timeline.epoch(np.asarray(own)))

    def find(self, offsets: Array, ids: Array) -> tuple[list[Mbarrier], Array]:
        """The distinct barriers at these offsets, and each lane's index among them."""
        offsets = np.broadcast_to(offsets, ids.shape)
        starts = run_starts(offsets)
        distinct, index = np.unique(offsets[starts], return_inverse=True)
        index = index.repeat(lengths(starts, len(ids)))
        found = []
        for position, offset in enumerate(distinct.tolist()):
            if offset not in self.live or self.words[offset >> 3] != _MAGIC:
                self._refuse(offset, ids[(index == position).argmax()])
            found.append(self.live[offset])
        if self.batch.launch.checks_races:
            self._check_initialised(found, index, ids)
            self.check_as_data(offsets, ids, writes=False)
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
        initialised, fenced = np.array([(each.initialised, each.fenced) for each in found]).T
        if initialised.max() <= batch.clocks.settled:
            return
        ordered = batch.clocks.precede(fenced[index], ids) & (fenced[index] != 0)
        if not ordered.all():
            ordered |= batch.clocks.precede(initialised[index], ids)
        if not ordered.all():
            first = ordered.argmin(keepdims=True)
            epoch, lane = initialised[index[first]], ids[first]
            buffer, where = self.describe(found[index[first[0]]].offset)
            missing = "fence" if batch.clocks.precede(epoch, lane, COMPLETED)[0] else "barrier"
            cause = f"race: this thread uses the {where} with no {missing} since its initialisation"
            remedy = (
                "Put a barrier after `mbarrier.init`. If other blocks use it, that is"
                " `fence.mbarrier_init` and then a barrier of the cluster."
            )
            error = batch.error("race", cause, remedy, lane[0], buffer)
            site = timeline.sites[int(timeline.tick_of(epoch[0]))]
            error.related.append(("initialised here", site.place))
            batch.fault(error)

    def describe(self, offset: int) -> tuple[str, str]:
        buffer, where = self.batch.memory.describe(self.batch.memory.shared, offset)
        return buffer, f"mbarrier at {where}"

    def check_access(self, offsets: Array, ids: Array) -> None:
        batch = self.batch
        if batch.launch.cluster_size > 1 and batch.launch.checks_races:
            batch.tick()
            batch.unit(BlockExitCheck).check_access(offsets // batch.memory.shared_stride, ids)

    def arrive(self, barrier: Mbarrier, ids: Array, count: int, nbytes: int = 0) -> None:
        if count > barrier.pending:
            buffer, where = self.describe(barrier.offset)
            cause = (
                f"the {where} gets {count} arrival{'s' * (count != 1)} when phase {barrier.phase}"
                f" has only {barrier.pending} of {barrier.expected} left"
            )
            remedy = "Make the count of `mbarrier.init` match the threads that arrive."
            self.batch.fault(self.batch.error("illegal", cause, remedy, ids[0], buffer))
        barrier.expected_tx += nbytes
        barrier.pending = max(barrier.pending - count, 0)
        self.settle(barrier)

    def arrive_in_turn(
        self, offsets: Array, ids: Array, counts: Array, publish: Callable[[Array, Array], None]
    ) -> Iterator[tuple[Mbarrier, Array]]:
        """Each barrier, with the positions of the lanes that arrive in one phase of it.

        `publish` takes those positions and their slots, before any phase ends.
        """
        barriers, index = self.find(offsets, ids)
        left = np.argsort(index, kind="stable")
        while len(left):
            starts, totals = run_starts(index[left]), counts[left].cumsum()
            totals -= (totals - counts[left])[starts].repeat(lengths(starts, len(left)))
            fits = totals <= np.array([each.pending for each in barriers])[index[left]]
            fits[starts] = True
            now, left = left[fits], left[~fits]
            publish(now, _slots(barriers, index[now]))
            for at in np.split(now, run_starts(index[now])[1:]):
                yield barriers[index[at[0]]], at

    def agents(self, barriers: list[Mbarrier]) -> Array:
        """The agent of the copies that complete on each barrier."""
        batch, found = self.batch, []
        for each in barriers:
            number = self.numbers.setdefault(
                each.offset % batch.memory.shared_stride, len(self.numbers)
            )
            found.append(
                batch.launch.timeline.mbarrier_agent(batch.first_block + each.block, number)
            )
        return np.array(found)

    def note_copies(self, blocks: Array, barriers: list[Mbarrier]) -> None:
        """Each block's shared memory is in use until a copy completes on the barrier beside it."""
        self.batch.unit(BlockExitCheck).note_copies(blocks, self.agents(barriers))

    def complete_tx(self, barriers: list[Mbarrier], index: Array, nbytes: Array | int) -> None:
        """Completes copies whose accesses have all been made."""
        totals, agents = (
            np.bincount(index, np.broadcast_to(nbytes, index.shape)),
            self.agents(barriers),
        )
        blocks, slots = np.array([(each.block, each.slot) for each in barriers]).T
        self.batch.unit(BlockExitCheck).note_copies(blocks, agents)
        self.order.complete_copies(slots, agents)
        for barrier, total in zip(barriers, totals.tolist(), strict=True):
            barrier.completed_tx += int(total)
            self.settle(barrier)

    def settle(self, barrier: Mbarrier) -> None:
        """Ends the phase, if it is due (PTX manual, "Phase Completion of the mbarrier object")."""
        self.batch.changes += 1
        if barrier.pending == 0 and barrier.expected_tx == barrier.completed_tx:
            barrier.phase += 1
            barrier.pending, barrier.expected_tx, barrier.completed_tx = barrier.expected, 0, 0
            self.order.end_phase(barrier.slot)
            self.awaited.pop(barrier, None)

    def explain(self, barrier: Mbarrier, site: Site, lane: int) -> KernelError:
        buffer, where = self.describe(barrier.offset)
        lacks = [f"{barrier.pending} of its {barrier.expected} arrivals"] * (barrier.pending > 0)
        if barrier.expected_tx > barrier.completed_tx:
            lacks.append(
                f"{barrier.expected_tx - barrier.completed_tx} of its {barrier.expected_tx} bytes"
            )
        state = f"it lacks {' and '.join(lacks)}" if lacks else ""
        if barrier.completed_tx > barrier.expected_tx:
            excess = f"it expects {barrier.expected_tx} bytes but got {barrier.completed_tx}"
            state = f"{state}, and {excess}" if state else excess
        cause = (
            f"deadlock: this thread waits for phase {barrier.phase} (parity {barrier.phase & 1})"
            f" of the {where}; {state}"
        )
        remedy = (
            "The arrivals must come from other threads, or before this wait. Check that they do, "
            "and the barrier's count, the bytes that it expects, and the parity waited for."
        )
        return self.batch.error("deadlock", cause, remedy, lane, buffer, site)

    def recover_from_low_tx_count(self) -> bool:
        """Reports a phase that expects too few bytes, and ends it, as hardware does mid-copy."""
        for barrier, (site, lane) in self.awaited.items():
            if barrier.pending == 0 and barrier.completed_tx > barrier.expected_tx:
                self.batch.fault(self.explain(barrier, site, lane))
                barrier.expected_tx = barrier.completed_tx
                self.settle(barrier)
                return True
        return False


def _semantics(ins: Instruction, order: str) -> Access:
    """`order` is "release" or "acquire", which the instruction is unless it says `.relaxed`."""
    scope = SCOPES[ins.option(*SCOPES, default="cta")]
    order = ins.option(order, "relaxed", default=order)
    ins.kernel.features.update(["relaxed barrier"] * (order == "relaxed"))
    return Access(scope, acquires=order == "acquire", releases=order == "release")


def _located(ins: Instruction, operand: int) -> Callable[[Group], tuple[Mbarriers, Array]]:
    """Claims the common modifiers. The function gives the barriers and each lane's offset."""
    ins.kernel.features.add("mbarrier")
    ins.ignore("b64")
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
    ins.kernel.features.add("mbarrier.inval")

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        unit.check_as_data(offsets, g.ids, writes=True)
        for offset in offsets.tolist():
            unit.live.pop(offset, None)

    ins.do(run)


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _transaction(ins: Instruction) -> None:
    ins.expect(2)
    ins.ignore("relaxed", *SCOPES)
    locate, nbytes = _located(ins, 0), ins.read(1, U32)
    sign = 1 if ins.opcode.endswith("expect_tx") else -1

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        unit.check_access(offsets, g.ids)
        barriers, index = unit.find(offsets, g.ids)
        totals = np.bincount(index, g.spread(nbytes(g))).tolist()
        for barrier, total in zip(barriers, totals, strict=True):
            barrier.expected_tx += sign * int(total)
            unit.settle(barrier)

    ins.do(run)


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(ins: Instruction) -> None:
    """The state that it returns holds the phase, and above that the count that was pending."""
    ins.ignore("noComplete")
    access = _semantics(ins, "release")
    expects, drops = ins.flag("expect_tx"), ins.opcode.endswith("drop")
    ins.expect(*((3,) if expects else (2, 3)))
    locate, write, one = _located(ins, 1), ins.write(0, B64), np.ones(1, np.uint32)
    operand = ins.read(2, U32) if len(ins.operands) == 3 else lambda g: one

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        values, states = g.spread(operand(g)).astype(int), np.empty(g.size, np.uint64)
        counts = np.ones_like(values) if expects else values
        remote = offsets // g.batch.memory.shared_stride != g.batch.block_of.take(g.ids)

        def publish(at: Array, slots: Array) -> None:
            unit.order.arrive(g.ids[at], slots, remote[at], access)

        unit.check_access(offsets, g.ids)
        for barrier, at in unit.arrive_in_turn(offsets, g.ids, counts, publish):
            states[at] = barrier.pending << 32 | barrier.phase
            count = int(counts[at].sum())
            barrier.expected -= count * drops
            unit.arrive(barrier, g.ids[at], count, int(values[at].sum()) * expects)
        write(g, states)

    ins.do(run)


@instruction("mbarrier.pending_count")
def _pending_count(ins: Instruction) -> None:
    ins.compute(lambda state: state >> 32, U32, ins.type("b64"))


@instruction("mbarrier.test_wait", "mbarrier.try_wait")
def _wait(ins: Instruction) -> None:
    ins.expect(3, 4)
    access = _semantics(ins, "acquire")
    locate, write = _located(ins, 1), ins.write(0, PRED)
    parity = ins.read(2, U32 if ins.flag("parity") else B64)

    def run(g: Group) -> None:
        unit, offsets = locate(g)
        barriers, index = unit.find(offsets, g.ids)
        done = np.array([each.phase & 1 for each in barriers])[index] != parity(g) & 1
        if done.any():
            unit.order.wait(g.ids[done], _slots(barriers, index[done]), access)
        if not done.all():
            barrier, lane = barriers[index[done.argmin()]], g.ids[done.argmin()]
            unit.awaited[barrier] = ins.site, lane
            g.polls(lambda g: unit.explain(barrier, ins.site, lane))
        write(g, done[:1] if done.all() else done)

    ins.do(run)


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(ins: Instruction) -> None:
    ins.expect(1)
    ins.kernel.features.update(("cp.async", "shared proxy fence"))
    counts, locate = ins.flag("noinc"), _located(ins, 0)

    def run(g: Group) -> None:
        unit, offsets = locate(g)

        def publish(at: Array, slots: Array) -> None:
            unit.order.complete_cp_async(g.ids[at], slots)

        for barrier, at in unit.arrive_in_turn(offsets, g.ids, np.full(g.size, counts), publish):
            unit.arrive(barrier, g.ids[at], len(at) * counts)

    ins.do(run)
