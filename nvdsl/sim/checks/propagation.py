"""Which bits of an instruction's result depend on the undefined bits of its operands.

An instruction with no rule from here gives a result that is all undefined if any operand's bit is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.sim.checks.undefined import ALL_BITS, whole
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import PRED, UNITS, Array, Scalar, join, split

if TYPE_CHECKING:
    from nvdsl.sim.engine.decoder import Instruction

#: Maps the undefined bits of each source register to those of each result, as rows of bytes.
Reach = Callable[[Group, dict[int, Array]], list[Array]]


def _follow(ins: Instruction, operands: Sequence[int], reach: Reach) -> None:
    def rule(g: Group) -> dict[int, Array]:
        sources = [each for each in g.frame.marks if ins.carried >> each & 1]
        tables = {each: g.batch.undefined.get(g, each) for each in sources}
        bits = reach(g, {each: marks.astype(np.uint8) for each, marks in tables.items()})
        if not any(each.any() for each in bits):
            return {}
        # A register may hold bytes of several origins, so see where each of them goes.
        left = np.hstack(list(tables.values()))
        origin = whole(left)[:, None]
        origins = [origin] * len(bits)
        while (left := left * (left | ALL_BITS != origin)).any():
            origin = whole(left)[:, None]
            own = {each: marks * (marks | ALL_BITS == origin) for each, marks in tables.items()}
            reached = reach(g, {each: marks.astype(np.uint8) for each, marks in own.items()})
            origins = [np.where(x, origin, y) for x, y in zip(reached, origins, strict=True)]
        return {
            target: (origin & ~ALL_BITS | mask) * (mask != 0)
            for target, origin, mask in zip(_targets(ins), origins, bits, strict=True)
        }

    ins.carry(*operands, rule=rule)


def _targets(ins: Instruction) -> list[int]:
    return [each for each in ins.registers(0) if each is not None]


def bitwise(ins: Instruction, *operands: int, mixes: bool = False) -> None:
    """Each bit of the result depends on at most one bit of each of these operands.

    So the instruction is tried with the undefined bits clear and then set, to see what changes. If
    it `mixes` operands as `xor` does, two changes could cancel, and every combination is tried.
    """
    run = ins.actions[-1]
    assert callable(run)

    def attempt(g: Group, masks: dict[int, Array], fills: Sequence[int]) -> list[Array]:
        trial = Group(g.batch, g.frame, g.lanes, g.pc)
        trial.update(g)
        for (register, mask), fill in zip(masks.items(), fills, strict=True):
            values = g.spread(g[register])
            mask = mask & 1 if values.dtype == bool else mask
            data = split(values, np.uint8)
            trial[register] = join(data | mask if fill else data & ~mask).view(values.dtype)
        run(trial)
        return [split(g.spread(trial[each]), np.uint8) for each in _targets(ins)]

    def reach(g: Group, masks: dict[int, Array]) -> list[Array]:
        corners = list(product((0, 1), repeat=len(masks)))
        first, *others = (
            attempt(g, masks, fills) for fills in (corners if mixes else (corners[0], corners[-1]))
        )
        return [
            reduce(np.bitwise_or, (other[index] ^ values for other in others))
            for index, values in enumerate(first)
        ]

    _follow(ins, operands, reach)


def by_masks(ins: Instruction, function: Callable[..., Array], *sources: Scalar) -> None:
    """`function` takes the lanes and each source's undefined bits, and gives the result's.

    If the result is a pair of predicates, it gives a row of two truths.
    """

    def reach(g: Group, masks: dict[int, Array]) -> list[Array]:
        given = [
            join(masks[register][:, : type_.nbytes])
            if (register := ins.register_index(operand)) is not None and register in masks
            else np.zeros(g.size, type_.storage)
            for operand, type_ in enumerate(sources, 1)
        ]
        results, found = function(g, *given).reshape(g.size, -1).T, []
        for target, result in zip(ins.registers(0), results, strict=False):
            if target is not None:
                type_ = ins.routine.registers[target]
                found.append(split(result.astype(bool if type_ is PRED else type_.storage), "u1"))
        return found

    _follow(ins, range(1, len(sources) + 1), reach)


def undefined_halves(masks: Sequence[Array], type_: Scalar) -> Array:
    """Whether the low and the high element of packed operands has an undefined bit in any."""
    return np.asarray(split(reduce(np.bitwise_or, masks), UNITS[type_.nbytes // 2]) != 0)


def pack_halves(halves: Array, type_: Scalar) -> Array:
    return join(halves * ~np.zeros(1, UNITS[type_.nbytes // 2]))


def by_halves(ins: Instruction, result: Scalar, *sources: Scalar) -> None:
    """Each half of a packed result comes from that half of the sources, or from one of two."""

    def reach(g: Group, *masks: Array) -> Array:
        if sources[0].half:
            return pack_halves(undefined_halves(masks, sources[0]), result)
        return pack_halves(np.stack(masks[::-1], axis=1) != 0, result)

    by_masks(ins, reach, *sources)


def carried_up(mask: Array) -> Array:
    """In a sum or a product, a bit affects only the bits from there up."""
    return np.asarray(mask | -mask)
