"""Lanes that run together, and their registers.

A group keeps the values that it works on in arrays of its own, so an instruction costs the same
whether or not threads have diverged. The arrays are never changed in place, and one of length 1
stands for a value that all lanes share. When groups part or meet, the registers still in use pass
through their frame, which has a slot for every lane of the batch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.memory.layout import Layout
from nvdsl.sim.ptx.scalars import Array, round_up

if TYPE_CHECKING:
    from nvdsl.errors import KernelError
    from nvdsl.sim.engine.batch import Batch
    from nvdsl.sim.engine.flow import Routine

WARP = 32
WARPGROUP = 128
LANE_BITS = np.uint32(1) << np.arange(WARP, dtype=np.uint32)
#: Local addresses start here, which tells them from the addresses of kernel parameters.
LOCAL_START = 0x100_0000


class Frame:
    """One activation of a function, shared by all lanes that reach it through the same calls."""

    def __init__(self, routine: Routine, caller: Frame | None = None, call_pc: int = 0) -> None:
        self.routine = routine
        self.caller = caller
        self.call_pc = call_pc
        #: Sorts a callee's code just after its call.
        self.path: tuple[int, ...] = (*caller.path, call_pc, id(routine)) if caller else ()
        self.base: int = round_up(caller.top, routine.stack_align) if caller else LOCAL_START
        self.top: int = self.base + routine.stack_bytes
        own = [(name, self.base + start, size) for name, start, size in routine.stack]
        self.layout: Layout = Layout([*(caller.layout.ranges if caller else []), *own])
        self.registers: dict[int, Array] = {}
        #: By register, the marks of its undefined bytes; and those registers, a bit for each.
        self.marks: dict[int, Array] = {}
        self.marked = 0
        self.callees: dict[tuple[int, Routine], Frame] = {}


class Lanes:
    """A sorted set of a batch's lanes, and what follows from it."""

    def __init__(self, ids: Array) -> None:
        self.ids = ids

    @cached_property
    def whole_warps(self) -> bool:
        return self.whole(WARP)

    @cached_property
    def whole_warpgroups(self) -> bool:
        return self.whole(WARPGROUP)

    def whole(self, width: int) -> bool:
        """Whether the lanes are runs of `width` that each start with a warp."""
        first, last = self.ids[::width], self.ids[width - 1 :: width]
        return len(self.ids) % width == 0 and not ((last - first - width + 1) | first & 31).any()

    @cached_property
    def starts(self) -> Array:
        """The position of each warp's first lane."""
        if self.whole_warps:
            return np.arange(0, len(self.ids), WARP)
        return run_starts(self.ids >> 5)

    @cached_property
    def warps(self) -> Array:
        return self.ids[self.starts] >> 5

    @cached_property
    def warp_index(self) -> Array:
        """For each lane, the position of its warp in `warps`."""
        return np.repeat(np.arange(len(self.starts)), lengths(self.starts, len(self.ids)))

    @cached_property
    def bits(self) -> Array:
        return LANE_BITS.take(self.ids & 31)

    @cached_property
    def present(self) -> Array:
        """For each warp, a bit for each of its lanes that is here."""
        return np.asarray(np.bitwise_or.reduceat(self.bits, self.starts))

    def by_warp(self, values: Array) -> Array:
        """One row of 32 for each warp, with zeros for absent lanes."""
        if self.whole_warps and len(values) > 1:
            return values.reshape(-1, WARP)
        table = np.zeros((len(self.starts), WARP), values.dtype)
        table[self.warp_index, self.ids & 31] = values
        return table


def lengths(starts: Array, total: int) -> Array:
    return np.asarray(np.concatenate((starts[1:], (total,))) - starts)


def run_starts(keys: Array) -> Array:
    """The positions at which a new run of equal keys starts."""
    return np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1])))


class Group(dict[int, Array]):
    """Lanes at one point of the program. Maps a register's index to its values."""

    def __init__(self, batch: Batch, frame: Frame, lanes: Lanes, pc: int) -> None:
        self.batch = batch
        self.frame = frame
        self.lanes = lanes
        self.ids = lanes.ids
        self.size = len(lanes.ids)
        self.pc = pc
        #: Values as they came from the frame, which need not go back.
        self.fetched: dict[int, Array] = {}
        #: Set when the lanes read what another thread may change. Gives the report of a deadlock.
        self.poll: Callable[[Group], KernelError] | None = None
        self.polled_at = 0
        #: The poll that the group was parked for.
        self.last_poll: Callable[[Group], KernelError] | None = None

    def __missing__(self, register: int) -> Array:
        stored = self.frame.registers.get(register)
        if stored is None:
            return np.zeros(1, self.frame.routine.registers[register].storage)
        self[register] = self.fetched[register] = values = stored.take(self.ids)
        return values

    def spread(self, values: Array) -> Array:
        """Broadcasts a uniform value to one for each lane."""
        return values if len(values) == self.size else values.repeat(self.size, axis=0)

    def polls(self, explain: Callable[[Group], KernelError]) -> None:
        """Call it before the access, so that a change that the access makes counts as progress."""
        self.polled_at = self.batch.changes
        self.poll = explain

    def save(self, register: int) -> None:
        values = self[register]
        if self.fetched.get(register) is not values:
            stored = self.frame.registers.get(register)
            if stored is None:
                stored = self.frame.registers[register] = np.zeros(self.batch.size, values.dtype)
            stored[self.ids] = values
            self.fetched[register] = values

    def save_live(self, live: int) -> None:
        for register in self:
            if live >> register & 1:
                self.save(register)

    def divide(self, parts: list[tuple[Array, int]]) -> list[Group]:
        """Makes a group of each mask, to go on at the given block."""
        blocks = self.frame.routine.blocks
        groups = []
        for mask, pc in parts:
            group = Group(self.batch, self.frame, Lanes(self.ids[mask]), pc)
            group.poll, group.polled_at = self.poll, self.polled_at
            live = blocks[pc].live
            for register, values in self.items():
                if live >> register & 1:
                    if len(values) == 1:
                        group[register] = values
                    else:
                        self.save(register)
            groups.append(group)
        return groups

    def merge(self, other: Group) -> Group:
        ids = np.concatenate((self.ids, other.ids))
        ids.sort(kind="stable")
        everyone = self.batch.everyone
        lanes = everyone if len(ids) == len(everyone.ids) else Lanes(ids)
        merged = Group(self.batch, self.frame, lanes, self.pc)
        poller = self if self.poll else other
        merged.poll, merged.polled_at = poller.poll, poller.polled_at
        merged.last_poll = self.last_poll or other.last_poll
        live = self.frame.routine.blocks[self.pc].live
        for one, another in ((self, other), (other, self)):
            for register, values in one.items():
                if live >> register & 1:
                    theirs = another.get(register)
                    if (
                        theirs is not None
                        and len(values) == len(theirs) == 1
                        and values[0] == theirs[0]
                    ):
                        merged[register] = values
                    else:
                        one.save(register)
        return merged


class Subgroup(Group):
    """The lanes of a group whose guard is true, for the length of one instruction."""

    def __init__(self, parent: Group, mask: Array) -> None:
        self.parent = parent
        self.positions = np.flatnonzero(mask)
        super().__init__(parent.batch, parent.frame, Lanes(parent.ids[self.positions]), parent.pc)

    def __missing__(self, register: int) -> Array:
        values = self.parent[register]
        return values if len(values) == 1 else values.take(self.positions)

    def polls(self, explain: Callable[[Group], KernelError]) -> None:
        self.parent.polls(explain)

    def write_back(self) -> None:
        for register, values in self.items():
            merged = self.parent.spread(self.parent[register]).copy()
            merged[self.positions] = values
            self.parent[register] = merged
