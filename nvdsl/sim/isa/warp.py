"""Instructions that exchange values between the lanes of a warp, and its barrier."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import FLOAT, INTEGER, Instruction, instruction
from nvdsl.sim.engine.flow import Gate, Writer
from nvdsl.sim.engine.lanes import LANE_BITS, Group
from nvdsl.sim.isa.atomic import REDUCTIONS
from nvdsl.sim.isa.convergence import FULL_MASK, collective, divergence
from nvdsl.sim.isa.floating import extreme
from nvdsl.sim.ptx.scalars import B32, PRED, U32, Array

_TRUE, _FALSE = np.ones(1, bool), np.zeros(1, bool)
_LANES = np.arange(32)
#: From a lane, the instruction's offset and the mask of its segment, to the lane that it reads.
_SOURCES: dict[str, Callable[[Array, Array, Array], Any]] = {
    "up": lambda lane, offset, segment: lane - offset,
    "down": lambda lane, offset, segment: lane + offset,
    "bfly": lambda lane, offset, segment: lane ^ offset,
    "idx": lambda lane, offset, segment: lane & segment | offset & ~segment,
}
_VOTES: dict[str, Callable[[Array, Array], Any]] = {
    "ballot": lambda votes, mask: votes,
    "all": np.equal,
    "any": lambda votes, mask: votes != 0,
    "uni": lambda votes, mask: (votes == 0) | (votes == mask),
}


def _value_and_flag(ins: Instruction) -> list[Writer]:
    value, flag = ins.pair(0)
    return [ins.write(value, B32), ins.write(flag, PRED)]


def _source_lanes(mode: str, lane: Array, offset: Array, clamp: Array) -> tuple[Array, Array]:
    segment = clamp >> 8 & 31
    bound, source = (
        lane & segment | clamp & 31 & ~segment,
        _SOURCES[mode](lane, offset & 31, segment),
    )
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid


@instruction("shfl")
def _shuffle(ins: Instruction) -> None:
    ins.expect(5)
    mode, target = ins.choice(*_SOURCES), ins.register_index(ins.pair(0)[0])
    value, offset, clamp = ins.read(1, ins.type("b32")), ins.read(2, U32), ins.read(3, U32)

    def exchange(g: Group, mask: Array, a: Array, b: Array, c: Array) -> tuple[Array, ...]:
        lanes = g.lanes
        if len(mask) == len(b) == len(c) == 1 and lanes.whole_warps:
            source, valid = _source_lanes(mode, _LANES, b, c)
            result = a if len(a) == 1 else a.reshape(-1, 32).take(source, axis=1).ravel()
            return result, _TRUE if valid.all() else np.tile(valid, g.size // 32), _FALSE
        source, valid = _source_lanes(mode, g.ids & 31, b, c)
        return lanes.by_warp(a)[lanes.warp_index, source], valid, mask & LANE_BITS[source] == 0

    def mark(g: Group, lanes: Array) -> None:
        if lanes is not _FALSE:
            cause = f"`{ins.site.opcode}` reads a lane that has exited, or is not in its mask"
            remedy = "Let the source lane run the shuffle too, and name it in the mask."
            origin = partial(g.batch.error, "illegal", cause, remedy, site=ins.site)
            g.batch.undefined.mark(g, target, lanes, origin)

    def route(g: Group) -> dict[int, Array]:
        ids = g.ids & -32 | _source_lanes(mode, g.ids & 31, offset(g), clamp(g))[0]
        assert source is not None
        return {} if target is None else {target: g.frame.marks[source].take(ids, axis=0)}

    source = ins.register_index(1)
    ins.carry(1, rule=route)
    collective(ins, exchange, [value, offset, clamp], [*_value_and_flag(ins), mark])


@instruction("vote")
def _vote(ins: Instruction) -> None:
    ins.expect(3)
    decide = _VOTES[ins.choice(*_VOTES)]
    type_ = ins.type("b32" if decide is _VOTES["ballot"] else "pred")

    def exchange(g: Group, mask: Array, truth: Array) -> tuple[Array]:
        lanes = g.lanes
        votes = np.bitwise_or.reduceat(lanes.bits * truth, lanes.starts)[lanes.warp_index]
        return (decide(votes & mask, mask),)

    collective(ins, exchange, [ins.read(1, PRED)], [ins.write(0, type_)])


@instruction("match")
def _match(ins: Instruction) -> None:
    ins.expect(3)
    wants_all = ins.choice("any", "all") == "all"

    def exchange(g: Group, mask: Array, values: Array) -> tuple[Array, Array]:
        values = g.spread(values)
        equal = g.lanes.by_warp(values)[g.lanes.warp_index] == values[:, None]
        alike = np.packbits(equal, axis=1, bitorder="little").view(np.uint32)[:, 0] & mask
        return alike * (alike == mask) if wants_all else alike, alike == mask

    collective(ins, exchange, [ins.read(1, ins.type("b32", "b64"))], _value_and_flag(ins))


@instruction("redux", kinds=FLOAT)
def _reduce_floats(ins: Instruction) -> None:
    ins.expect(3)
    largest, type_ = ins.choice("min", "max") == "max", ins.type("f32")
    by_magnitude, keeps_nan = ins.flag("abs"), ins.flag("NaN")

    def exchange(g: Group, mask: Array, values: Array) -> tuple[Array]:
        values = g.spread(np.abs(values) if by_magnitude else values)
        # A lane that the mask leaves out counts as a second copy of the lane's own value.
        table = g.lanes.by_warp(values)[g.lanes.warp_index]
        named = g.spread(mask) & g.lanes.present[g.lanes.warp_index]
        table = np.where(named[:, None] & LANE_BITS, table, values[:, None])
        while table.shape[1] > 1:
            table = extreme(table[:, ::2], table[:, 1::2], largest, keeps_nan)
        return (table[:, 0].copy(),)

    collective(ins, exchange, [ins.read(1, type_)], [ins.write(0, type_)])


@instruction("redux", kinds=INTEGER)
def _reduce(ins: Instruction) -> None:
    ins.expect(3)
    name, type_ = ins.choice("add", "min", "max", "and", "or", "xor"), ins.type("u32", "s32", "b32")
    combine, limits = REDUCTIONS[name], np.iinfo(type_.dtype)
    neutral = type_.dtype.type(
        {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)
    )
    assert isinstance(combine, np.ufunc)

    def exchange(g: Group, mask: Array, values: Array) -> tuple[Array]:
        table = g.lanes.by_warp(values)
        if len(mask) == 1 and g.lanes.whole_warps:
            return (combine.reduce(table, axis=1, dtype=type_.dtype).repeat(32),)
        named = np.where(mask[:, None] & LANE_BITS, table[g.lanes.warp_index], neutral)
        return (combine.reduce(named, axis=1, dtype=type_.dtype),)

    collective(ins, exchange, [ins.read(1, type_)], [ins.write(0, type_)])


@instruction("elect")
def _elect(ins: Instruction) -> None:
    ins.expect(2)

    def exchange(g: Group, mask: Array) -> tuple[Array, Array]:
        lowest = mask & -mask
        return np.bitwise_count(lowest - 1).astype(np.uint32), lowest == g.lanes.bits

    collective(ins, exchange, [], _value_and_flag(ins))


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
        if g.lanes.whole_warps and (masks(g) == FULL_MASK).all():
            g.batch.clocks.sync_warps(g.lanes.warps)
        else:
            g.batch.unit(_awaited_masks)[g.ids] = masks(g) | g.lanes.bits

    def absent(g: Group) -> Array:
        """Releases these warps' lanes whose masks are complete. Gives those that the rest await."""
        batch, warps = g.batch, g.lanes.warps
        table = batch.unit(_awaited_masks).reshape(-1, 32)
        awaited, alive = table[warps], batch.alive[warps, None]
        # Only lanes that give the same mask meet.
        alike = np.packbits(awaited[:, None] == awaited[:, :, None], axis=2, bitorder="little")
        missing = awaited & alive & ~alike.view(np.uint32)[:, :, 0]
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
    ins.do(Gate(ready, lambda g: divergence(g, absent(g)), yields=True))
