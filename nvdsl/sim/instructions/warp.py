"""Instructions that the lanes of a warp execute together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.batch import Batch
from nvdsl.sim.decoder import Instruction, instruction
from nvdsl.sim.flow import Gate, Reader
from nvdsl.sim.instructions.atomic import REDUCTIONS
from nvdsl.sim.lanes import LANE_BITS, Group, run_starts
from nvdsl.sim.scalars import B32, PRED, U32, Array

_FULL = np.array([0xFFFFFFFF], np.uint32)
#: What a shuffle from a lane that does not exist gives: a NaN, so that any use of it shows.
_POISON = np.uint32(0xFFFFFFFF)


def _absent(g: Group, masks: Array) -> Array:
    """For each lane, the running lanes of its mask that are somewhere else."""
    lanes = g.lanes
    return np.asarray(masks & (g.batch.alive[lanes.warps] & ~lanes.present)[lanes.warp_index])


def _divergence(g: Group, absent: Array) -> KernelError:
    first = int(np.flatnonzero(absent)[0])
    cause = (
        f"deadlock: `{g.batch.site.opcode}` is in divergent code; it waits for lanes"
        f" {absent[first]:#010x} of this warp, which never reach it"
    )
    remedy = "Move it out of the branch, or make the condition the same for the whole warp."
    return g.batch.error("deadlock", cause, remedy, g.ids[first])


def converge(ins: Instruction, masks: Reader = lambda g: _FULL) -> None:
    """Holds each lane until the running lanes of its mask are at the same instruction."""

    def ready(g: Group) -> Array | None:
        return None if g.size == g.batch.live or g.lanes.whole_warps else _absent(g, masks(g)) == 0

    ins.do(Gate(ready, lambda g: _divergence(g, _absent(g, masks(g))), yields=True))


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
            lane = g.lanes.warps[(g.lanes.present != _FULL).argmax()] * 32
            cause = f"`{ins.site.opcode}` needs all 32 lanes of a warp, and some are missing"
            raise g.batch.error("illegal", cause, "Run it in whole warps only.", lane)
        run(g)

    ins.choice("sync")
    ins.ignore("aligned")
    converge(ins)
    ins.do(checked)


def _members(ins: Instruction, operand: int) -> Reader:
    """Waits for the lanes that the mask operand names. The reader gives those that take part."""
    ins.choice("sync")
    ins.expect(operand + 1)
    masks = ins.read(operand, B32)
    converge(ins, masks)

    def members(g: Group) -> Array:
        mask, lanes = masks(g), g.lanes
        if len(mask) == 1 and mask[0] == _FULL[0] and lanes.whole_warps:
            return mask
        if not (own := mask & lanes.bits).all():
            lane, given = g.ids[own.argmin()], g.spread(mask)[own.argmin()]
            cause = (
                f"lane {lane & 31} runs `{ins.site.opcode}`, but is not in its mask {given:#010x}"
            )
            g.batch.fault(g.batch.error("illegal", cause, "Name each lane that runs it.", lane))
        return np.asarray((mask | lanes.bits) & lanes.present[lanes.warp_index])

    return members


def _ballot(g: Group, truth: Array) -> Array:
    lanes = g.lanes
    return np.bitwise_or.reduceat(lanes.bits * truth, lanes.starts)[lanes.warp_index]


def _source_lanes(mode: str, lane: Array, b: Array, c: Array) -> tuple[Array, Array]:
    b, segment = b & 31, c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    if mode == "up":
        source = lane - b
    else:
        source = (
            lane + b
            if mode == "down"
            else lane ^ b
            if mode == "bfly"
            else lane & segment | b & ~segment
        )
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid


@instruction("shfl")
def _shuffle(ins: Instruction) -> None:
    mode, members = ins.choice("up", "down", "bfly", "idx"), _members(ins, 4)
    value, offset, clamp = ins.read(1, ins.type("b32")), ins.read(2, U32), ins.read(3, U32)
    write, write_valid = ins.write(ins.pair(0)[0], B32), ins.write(ins.pair(0)[1], PRED)

    def run(g: Group) -> None:
        mask, a, b, c, lanes = members(g), value(g), offset(g), clamp(g), g.lanes
        if len(mask) == len(b) == len(c) == 1 and lanes.whole_warps:
            source, valid = _source_lanes(mode, np.arange(32), b, c)
            write(g, a if len(a) == 1 else a.reshape(-1, 32).take(source, axis=1).ravel())
            write_valid(g, valid[:1] if valid.all() else np.tile(valid, g.size // 32))
            return
        source, valid = _source_lanes(mode, g.ids & 31, b, c)
        result = lanes.by_warp(a)[lanes.warp_index, source]
        if (outside := mask & LANE_BITS[source] == 0).any():
            if (running := outside & (g.batch.alive[g.ids >> 5] & LANE_BITS[source] != 0)).any():
                first = running.argmax()
                cause = f"`{ins.site.opcode}` reads lane {source[first]}, which is not in its mask"
                remedy = "Name the source lane in the mask, and let it run the shuffle too."
                g.batch.fault(g.batch.error("illegal", cause, remedy, g.ids[first]))
            if g.batch.launch.on_fault is None:
                result[outside] = _POISON
        write(g, result)
        write_valid(g, valid)

    ins.do(run)


_VOTES: dict[str, Callable[[Array, Array], Any]] = {
    "ballot": lambda votes, mask: votes,
    "all": np.equal,
    "any": lambda votes, mask: votes != 0,
    "uni": lambda votes, mask: (votes == 0) | (votes == mask),
}


@instruction("vote")
def _vote(ins: Instruction) -> None:
    decide, members = _VOTES[ins.choice(*_VOTES)], _members(ins, 2)
    write, read = ins.write(0, ins.type("pred", "b32")), ins.read(1, PRED)
    ins.do(lambda g: write(g, decide(_ballot(g, read(g)) & (mask := members(g)), mask)))


@instruction("match")
def _match(ins: Instruction) -> None:
    wants_all, members = ins.choice("any", "all") == "all", _members(ins, 2)
    read = ins.read(1, ins.type("b32", "b64"))
    write, write_all = ins.write(ins.pair(0)[0], B32), ins.write(ins.pair(0)[1], PRED)

    def run(g: Group) -> None:
        mask, values = members(g), g.spread(read(g))
        equal = g.lanes.by_warp(values)[g.lanes.warp_index] == values[:, None]
        alike = np.packbits(equal, axis=1, bitorder="little").view(np.uint32)[:, 0] & mask
        write(g, alike * (alike == mask) if wants_all else alike)
        write_all(g, alike == mask)

    ins.do(run)


@instruction("redux")
def _reduce(ins: Instruction) -> None:
    name, members = ins.choice("add", "min", "max", "and", "or", "xor"), _members(ins, 2)
    type_ = ins.type("u32", "s32", "b32")
    write, read, combine = ins.write(0, type_), ins.read(1, type_), REDUCTIONS[name]
    limits = np.iinfo(type_.dtype)
    neutral = type_.dtype.type(
        {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)
    )
    assert isinstance(combine, np.ufunc)

    def run(g: Group) -> None:
        mask, table = members(g), g.lanes.by_warp(read(g))
        if len(mask) == 1 and g.lanes.whole_warps:
            write(g, combine.reduce(table, axis=1, dtype=type_.dtype).repeat(32))
        else:
            named = np.where(mask[:, None] & LANE_BITS, table[g.lanes.warp_index], neutral)
            write(g, combine.reduce(named, axis=1, dtype=type_.dtype))

    ins.do(run)


@instruction("elect")
def _elect(ins: Instruction) -> None:
    members = _members(ins, 1)
    write_lane, write = ins.write(ins.pair(0)[0], B32), ins.write(ins.pair(0)[1], PRED)

    def run(g: Group) -> None:
        mask = members(g)
        lowest = mask & -mask
        write_lane(g, np.bitwise_count(lowest - 1).astype(np.uint32))
        write(g, lowest == g.lanes.bits)

    ins.do(run)


@instruction("activemask")
def _active_mask(ins: Instruction) -> None:
    ins.expect(1)
    write = ins.write(0, ins.type("b32"))
    ins.do(lambda g: write(g, g.lanes.present[g.lanes.warp_index]))


def _awaited_masks(batch: Batch) -> Array:
    """The mask that each lane waits for at a `bar.warp.sync`, or 0."""
    return np.zeros(batch.size, np.uint32)


@instruction("bar.warp")
def _sync_warp(ins: Instruction) -> None:
    """Unlike other warp instructions, lanes may meet at different ones."""
    ins.choice("sync")
    ins.expect(1)
    masks = ins.read(0, B32)

    def arrive(g: Group) -> None:
        if g.lanes.whole_warps and (masks(g) == _FULL).all():
            g.batch.clocks.sync_warps(g.lanes.warps)
        else:
            g.batch.unit(_awaited_masks)[g.ids] = masks(g) | g.lanes.bits

    def absent(g: Group) -> Array:
        """Releases every lane of these warps that can go, and says whom the group's rest await."""
        batch, warps = g.batch, g.lanes.warps
        table = batch.unit(_awaited_masks).reshape(-1, 32)
        awaited, alive = table[warps], batch.alive[warps, None]
        waiting = np.bitwise_or.reduce((awaited != 0) * LANE_BITS, axis=1)
        missing = awaited & alive & ~waiting[:, None]
        if (done := (awaited != 0) & (missing == 0)).any():
            ids = (warps[:, None] * 32 + np.arange(32))[done]
            batch.clocks.sync_lanes(ids, awaited[done])
            batch.clocks.sync_warps(warps[(done & (alive & ~awaited == 0)).any(axis=1)])
            table.ravel()[ids] = 0
            batch.changes += 1
        return np.asarray(missing[g.lanes.warp_index, g.ids & 31])

    def ready(g: Group) -> Array | None:
        return absent(g) == 0 if g.batch.unit(_awaited_masks).take(g.ids).any() else None

    ins.do(arrive)
    ins.do(Gate(ready, lambda g: _divergence(g, absent(g)), yields=True))
