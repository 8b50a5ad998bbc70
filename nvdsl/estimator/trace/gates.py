"""Barriers, as far as a trace needs them: to order warps that pass values in shared memory."""

from __future__ import annotations

from collections import Counter

import numpy as np

from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.effects import (
    RANK_SHIFT,
    RESPONSE_BYTES,
    arrivals_of,
    bytes_expected,
    initial_count,
    signalled,
)
from nvdsl.estimator.sass.flow import Step, waits
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.operands import (
    LANES,
    Value,
    first_lane,
    from_lanes,
    is_predicate,
    narrow,
    select,
    selected,
    some,
)
from nvdsl.estimator.trace.groups import Group
from nvdsl.estimator.trace.inputs import Inputs

#: Hidden registers of a waiting thread: which counter it watches, and the phase that frees it.
_COUNTER, _GOAL = "@counter", "@goal"
#: Whether a thread's warp has stored known data in shared memory since its last arrival.
_HAS_NEWS = "@news"
#: All barriers are followed for this many instructions.
_WARM_UP = 500
#: An instruction that has met open barriers this often has been through all of its stages.
_STAGES = 24
#: The named barriers and this one take counters below any mbarrier's address.
_CLUSTER_BARRIER = 16


class Gates:
    """Each barrier counts its phases, and the arrivals in this one. Copies complete at once.

    A main loop's barriers would keep it from being skipped. So once a trace has seen which barriers
    announce its data, it lets the others of such loops stand open.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._counters = inputs, inputs.shared_bytes // 8
        self._phases, self._arrivals, self._expected = np.zeros(
            (3, len(inputs.numbers) * self._counters), np.int32
        )
        self._updates = 0
        #: Barriers by their place in a block.
        self._announcing: set[int] = set()
        self._open: set[int] = set()
        self._times_open = Counter[Step]()

    @property
    def keeps_order(self) -> bool:
        return self._open.isdisjoint(self._announcing)

    @staticmethod
    def is_for_all(i: Instruction) -> bool:
        return i.opcode == "BAR" and sum(not is_predicate(each) for each in i.operands) == 1

    def note_access(self, g: Group, writes: bool) -> None:
        """Known data is announced by the wait before its use, and the arrival after its store."""
        places, _ = selected(g.values[_COUNTER] % self._counters, g.active)
        self._announcing |= set(np.unique(places).tolist()) - self._open
        if writes:
            g.values[_HAS_NEWS] = narrow(g.values[_HAS_NEWS] | g.warps_of(g.active)[:, :, None])

    def update(self, g: Group, step: Step, is_in_main_loop: bool) -> bool:
        """Says whether the instruction was one of a barrier that is being followed."""
        assert step.effect
        i, inputs, blocks = step.instruction, self._inputs, g.blocks.reshape(-1, 1, 1)
        if self._times_open[step] > _STAGES:
            return False
        operands = {name: source.read(g) for name, source in step.effect.operands.items()}
        if step.effect.kind == "mbarrier":
            blocks = inputs.block_at(blocks, operands["address"])
            place = operands["address"] % (1 << RANK_SHIFT) // 8 % self._counters
        elif step.effect.kind == "barrier":
            place = from_lanes(operands["name"], first_lane(g.active))
        elif i.opcode.startswith("UCGABAR"):
            blocks, place = inputs.block_at(blocks, 0), _CLUSTER_BARRIER
        else:
            return False
        if not self._follows(g, step, place, is_in_main_loop):
            self._times_open[step] += is_in_main_loop
            return False
        counter, warps = blocks * self._counters + place, g.warps_of(g.active)[:, :, None]
        if step.effect.kind == "mbarrier":
            goal = self._mbarrier(g, step, counter, operands["value"])
        elif step.effect.kind == "barrier":
            threads = from_lanes(operands["threads"], first_lane(g.active))
            goal = self._phases[counter] + 1
            self._arrive(g, counter, warps, select(threads, threads // 32, inputs.warps))
        else:
            goal = self._phase_under_way(counter)
            self._arrive(g, counter, warps * (not waits(step)), inputs.warps * inputs.cluster)
        if waits(step):
            g.values[_COUNTER], g.values[_GOAL] = counter, goal * g.active
        return True

    def _follows(self, g: Group, step: Step, place: Value, is_in_main_loop: bool) -> bool:
        places = set(np.unique(selected(place, g.active)[0]).tolist())
        self._updates += 1
        arrives = step.instruction.opcode == "BAR" or not waits(step)
        if step.instruction.opcode == "UGETNEXTWORKID":
            self._announcing |= places
        if arrives and some((news := g.values.get(_HAS_NEWS, False)) & g.active):
            self._announcing |= places
            if not waits(step):
                g.values[_HAS_NEWS] = narrow(news & ~g.warps_of(g.active)[:, :, None])
        if is_in_main_loop and self._updates > _WARM_UP and self._announcing:
            for each in places - self._announcing - self._open:
                self._open.add(each)
                self._phases[each :: self._counters] = 1 << 30
        return self._open.isdisjoint(places)

    def _mbarrier(self, g: Group, step: Step, counter: Array, value: Value) -> Value:
        """For a wait, gives the phase that frees it."""
        assert step.effect
        if waits(step):
            if g.hidden(step.effect.operands["value"].registers) is not False:
                # The state came from this thread's own arrival.
                return self._phase_under_way(counter)
            return self._phases[counter] + (self._phases[counter] % 2 == value >> 31)
        if step.instruction.has("EXCH"):
            at, count, active = np.broadcast_arrays(counter, initial_count(value), g.active)
            self._phases[at[active]] = self._arrivals[at[active]] = 0
            self._expected[at[active]] = count[active]
            return 0
        i, inputs, lanes = step.instruction, self._inputs, g.active & (LANES >= 0)
        each = arrivals_of(i, value)
        if inputs.steals_work and i.opcode != "UTCBAR":
            # A response to try_cancel is data, so the arrival that expects it waits for it.
            expected = bytes_expected(i, value)
            each = each + (expected == -RESPONSE_BYTES) * 1 - (expected == RESPONSE_BYTES)
        each = each * (lanes & (first_lane(g.active) == LANES) if step.effect.lanes == 1 else lanes)
        block, place = np.divmod(counter, self._counters)
        own = block % inputs.cluster << RANK_SHIFT
        for address, is_named in signalled(i, own, value, inputs.cluster):
            at, amount = inputs.block_at(block, address) * self._counters + place, each * is_named
            amount = amount if at.shape[2] > 1 else amount.sum(2, keepdims=True)
            self._arrive(g, at, amount, self._expected[at])
        return 0

    def _phase_under_way(self, counter: Array) -> Value:
        return self._phases[counter] + (self._arrivals[counter] > 0)

    def _arrive(self, g: Group, counter: Array, amount: Value, expected: Value) -> None:
        amounts = g.spread(amount, counter.shape[2])
        arrives = amounts != 0
        at, expected = (g.spread(x, counter.shape[2])[arrives] for x in (counter, expected))
        np.add.at(self._arrivals, at, amounts[arrives].astype(np.int32))
        ended, self._arrivals[at] = np.divmod(self._arrivals[at], np.maximum(expected, 1))
        self._phases[at] += ended

    def open_lanes(self, g: Group) -> Value:
        is_open = self._phases[g.values[_COUNTER]] >= g.values[_GOAL]
        return bool(is_open.all()) or (bool(is_open.any()) and is_open)
