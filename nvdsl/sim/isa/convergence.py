"""How the lanes of a warp, or the warps of a warpgroup, wait for one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction
from nvdsl.sim.engine.flow import Gate, Reader, Run, Writer
from nvdsl.sim.engine.lanes import LANE_BITS, Frame, Group, Lanes, run_starts
from nvdsl.sim.ptx.scalars import B32, Array

FULL_MASK = np.array([0xFFFFFFFF], np.uint32)
#: Takes the lanes, the mask of those that take part and the operands. Gives the results.
Exchange = Callable[..., Sequence[Array]]


def absent_lanes(g: Group, masks: Array) -> Array:
    """For each lane, the running lanes of its mask that are somewhere else."""
    lanes = g.lanes
    return np.asarray(masks & (g.batch.alive[lanes.warps] & ~lanes.present)[lanes.warp_index])


def divergence(g: Group, absent: Array) -> KernelError:
    first = int(np.flatnonzero(absent)[0])
    cause = (
        f"deadlock: `{g.batch.site.opcode}` is in divergent code; it waits for lanes"
        f" {absent[first]:#010x} of this warp, which never reach it"
    )
    remedy = "Move it out of the branch, or make the condition the same for the whole warp."
    return g.batch.error("deadlock", cause, remedy, g.ids[first])


def converge(ins: Instruction, on_wait: Run = lambda g: None) -> None:
    """Holds each lane until all the running lanes of its warp are at the same instruction."""

    def ready(g: Group) -> Array | None:
        if g.size == g.batch.live or g.lanes.whole_warps:
            return None
        on_wait(g)
        return np.asarray(absent_lanes(g, FULL_MASK) == 0)

    ins.do(Gate(ready, lambda g: divergence(g, absent_lanes(g, FULL_MASK)), yields=True))


def converge_warpgroup(ins: Instruction) -> None:
    def missing(g: Group) -> Array:
        batch = g.batch
        keys = g.ids - g.ids % batch.stride % 128
        starts = run_starts(keys)
        counts = np.diff(starts, append=g.size)
        return np.asarray(128 - counts).repeat(counts)

    def explain(g: Group) -> KernelError:
        first = int(np.flatnonzero(missing(g))[0])
        cause = (
            f"deadlock: `{ins.site.opcode}` needs all 128 threads of a warpgroup,"
            f" and {missing(g)[first]} never reach it"
        )
        remedy = "Run it in whole warpgroups, under conditions that all their threads share."
        return g.batch.error("deadlock", cause, remedy, g.ids[first])

    def ready(g: Group) -> Array | None:
        aligned = g.batch.stride % 128 == 0 and g.lanes.whole_warpgroups
        return None if aligned and not (g.ids[::128] & 127).any() else missing(g) == 0

    ins.do(Gate(ready, explain))


def whole_warps(ins: Instruction, run: Callable[[Group], None]) -> None:
    """Adds an instruction that needs all 32 lanes."""

    def checked(g: Group) -> None:
        if not g.lanes.whole_warps:
            lane = g.lanes.warps[(g.lanes.present != FULL_MASK).argmax()] * 32
            cause = f"`{ins.site.opcode}` needs all 32 lanes of a warp, and some are missing"
            raise g.batch.error("illegal", cause, "Run it in whole warps only.", lane)
        run(g)

    ins.choice("sync")
    ins.ignore("aligned")
    converge(ins)
    ins.do(checked)


def collective(
    ins: Instruction, exchange: Exchange, sources: Sequence[Reader], targets: Sequence[Writer]
) -> None:
    """Adds an instruction among the lanes that its last operand names."""
    ins.choice("sync")
    masks = ins.read(len(ins.operands) - 1, B32)

    def compute(g: Group, mask: Array, *values: Array) -> Sequence[Array]:
        return exchange(g, _members(g, mask), *values)

    def operands(g: Group) -> list[Array]:
        return [read(g) for read in (masks, *sources)]

    def ready(g: Group) -> Array | None:
        rendezvous = g.batch.existing(_Rendezvous)
        if rendezvous is None or not rendezvous.holds(g):
            if g.size == g.batch.live or g.lanes.whole_warps:
                return None
            if not absent_lanes(g, masks(g)).any():
                return None
        return g.batch.unit(_Rendezvous).arrive(g, compute, operands(g))

    def run(g: Group) -> None:
        rendezvous = g.batch.existing(_Rendezvous)
        results = rendezvous and rendezvous.leave(g)
        for write, values in zip(targets, results or compute(g, *operands(g)), strict=True):
            write(g, values)

    ins.do(Gate(ready, lambda g: divergence(g, absent_lanes(g, masks(g))), yields=True))
    ins.do(run)


def _members(g: Group, mask: Array) -> Array:
    lanes = g.lanes
    if len(mask) == 1 and mask[0] == FULL_MASK[0] and lanes.whole_warps:
        return mask
    if not (own := mask & lanes.bits).all():
        lane, given = g.ids[own.argmin()], g.spread(mask)[own.argmin()]
        cause = (
            f"lane {lane & 31} runs `{g.batch.site.opcode}`, but is not in its mask {given:#010x}"
        )
        g.batch.fault(g.batch.error("illegal", cause, "Name each lane that runs it.", lane))
    return np.asarray((mask | lanes.bits) & lanes.present[lanes.warp_index])


class _Rendezvous:
    """Lanes in two arms of a branch may meet at two instructions of one kind.

    The PTX manual allows that under "shfl.sync". Hardware would also pair an instruction with one
    that comes after it, but that is a lane that skipped the first, and is reported.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: Each is an opcode, a frame and a block.
        self.positions: list[tuple[str, Frame, int]] = []
        #: Each lane's position, or -1; and whether it has its results.
        self.waits_at = np.full(batch.size, -1)
        self.served = np.zeros(batch.size, bool)
        self.operands: dict[str, list[Array]] = {}
        self.results: dict[str, list[Array]] = {}

    def holds(self, g: Group) -> bool:
        return bool(self.waits_at.take(g.ids).max() >= 0)

    def arrive(self, g: Group, compute: Exchange, operands: list[Array]) -> Array:
        """Runs the exchange for lanes whose partners have all arrived. Says which of `g` may go."""
        batch, opcode, warps = self.batch, self.batch.site.opcode, g.lanes.warps
        if (position := (opcode, g.frame, g.pc)) not in self.positions:
            self.positions.append(position)
        self.waits_at[g.ids] = self.positions.index(position)
        tables = self._store(self.operands, g.ids, operands)
        pairs = np.array([*(_can_meet(position, each) for each in self.positions), False])
        ids = warps[:, None] * 32 + np.arange(32)
        waiting = pairs[self.waits_at[ids]] & ~self.served[ids]
        absent = batch.alive[warps] & ~np.bitwise_or.reduce(waiting * LANE_BITS, axis=1)
        if len(ids := ids[waiting & (tables[0][ids] & absent[:, None] == 0)]):
            meeting = Group(batch, g.frame, Lanes(ids), g.pc)
            self._store(self.results, ids, compute(meeting, *(each[ids] for each in tables)))
            self.served[ids] = True
            batch.changes += 1
        return self.served.take(g.ids)

    def leave(self, g: Group) -> list[Array] | None:
        """The group's results, if it met others."""
        served = self.served.take(g.ids).all()
        self.waits_at[g.ids], self.served[g.ids] = -1, False
        return [each[g.ids] for each in self.results[self.batch.site.opcode]] if served else None

    def _store(
        self, store: dict[str, list[Array]], ids: Array, columns: Sequence[Array]
    ) -> list[Array]:
        if (opcode := self.batch.site.opcode) not in store:
            store[opcode] = [np.zeros(self.batch.size, each.dtype) for each in columns]
        for table, values in zip(store[opcode], columns, strict=True):
            table[ids] = values
        return store[opcode]


def _can_meet(one: tuple[str, Frame, int], other: tuple[str, Frame, int]) -> bool:
    if one[0] != other[0]:
        return False
    first, last = sorted((one[2], other[2]))
    return one[1] is not other[1] or first == last or not one[1].routine.leads_to(first, last)
