"""The instructions that pass values between the lanes of a warp, or the warps of a block."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import Meaning, decodes
from nvdsl.estimator.sass.operands import (
    ACTIVE,
    LANES,
    SIGN,
    WORD,
    Source,
    Value,
    apply,
    first_lane,
    from_lanes,
    literal,
    narrow,
    predicate,
    register,
    signed,
    wide,
    word,
)

if TYPE_CHECKING:
    from nvdsl.estimator.trace.groups import Group

#: Holds a barrier's reduction until B2R reads it.
_TALLY = "tally"


def _if_any_hidden(source: Source, axes: tuple[int, ...] = (2,)) -> Callable[[Group], Value]:
    def hidden(g: Group) -> Value:
        lanes = g.hidden(source.registers)
        return narrow((lanes & g.active).any(axes, keepdims=True)) if np.ndim(lanes) else lanes

    return hidden


def _moved(value: Source, lane: Source) -> tuple[Source, Callable[[Group], Value]]:
    """Another lane's value, and where it is unknown. A lane that is elsewhere gives nothing."""

    def hidden(g: Group) -> Value:
        lacking = g.hidden(value.registers) | g.active ^ True
        return from_lanes(lacking, lane.read(g)) | g.hidden(lane.registers)

    return apply(from_lanes, value, lane), hidden


@decodes("R2UR", "OR BROADCAST FILL")
def _to_uniform(i: Instruction) -> Meaning:
    *flag, result, source = i.operands
    value, hidden = _moved(word(source), apply(first_lane, ACTIVE))
    differs = apply(operator.ne, value, word(source))
    if i.has("OR"):
        differs = apply(operator.or_, differs, predicate(flag[0]))
    return Meaning({result: value, **dict.fromkeys(flag, differs)}, hidden=hidden)


@decodes("SHFL", "UP DOWN BFLY IDX")
def _shuffle(i: Instruction) -> Meaning:
    flag, result, value, b, c = i.operands
    mode = i.modifiers[0]

    def source_lane(b: Value, c: Value) -> Value:
        """As the PTX manual's shfl.sync has it; -1 if it is out of range."""
        b, segment = b & 31, c >> 8 & 31
        base, bound = LANES & segment, LANES & segment | c & 31 & ~segment
        moved = {"UP": LANES - b, "DOWN": LANES + b, "BFLY": LANES ^ b, "IDX": base | b & ~segment}
        lane = moved[mode]
        return np.where(lane >= bound if mode == "UP" else lane <= bound, lane, -1)

    lane = apply(source_lane, word(b), word(c))
    moved, hidden = _moved(word(value), apply(lambda x: narrow(np.where(x < 0, LANES, x)), lane))
    return Meaning({result: moved, flag: apply(lambda at: at >= 0, lane)}, hidden=hidden)


def _ballot(p: Value) -> Value:
    return narrow((p * (1 << LANES)).sum(axis=2, keepdims=True))


@decodes("VOTE VOTEU", "ANY ALL EQ")
def _vote(i: Instruction) -> Meaning:
    *result, flag, source = i.operands
    ayes = apply(lambda p, active: _ballot(p & active), predicate(source), ACTIVE)
    tests = {"ANY": lambda x, _: x != 0, "ALL": operator.eq, "EQ": lambda x, y: (x == y) | (x == 0)}
    outcome = apply(tests[i.modifiers[0]], ayes, apply(_ballot, ACTIVE))
    return Meaning({flag: outcome, **dict.fromkeys(result, ayes)}, hidden=_if_any_hidden(ayes))


@decodes("MATCH", "ANY ALL U64")
def _match(i: Instruction) -> Meaning:
    *flag, result, source = i.operands

    def peers(x: Value, active: Value) -> Value:
        mask = sum((x == from_lanes(x, lane)) * (1 << lane) for lane in range(32))
        return narrow(mask & _ballot(active))

    mask = apply(peers, wide(source) if i.has("U64") else word(source), ACTIVE)
    agree = apply(operator.eq, mask, apply(_ballot, ACTIVE))
    value = apply(operator.mul, mask, agree) if i.has("ALL") else mask
    return Meaning({result: value, **dict.fromkeys(flag, agree)}, hidden=_if_any_hidden(mask))


@decodes("REDUX CREDUX", "SUM MIN MAX OR XOR S32")
def _reduce(i: Instruction) -> Meaning:
    kinds: dict[str, Value] = {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}
    kinds |= {"OR": np.bitwise_or, "XOR": np.bitwise_xor}
    kind = next((kinds[each] for each in i.modifiers if each in kinds), np.bitwise_and)
    initial = {np.minimum: WORD, np.maximum: -SIGN, np.bitwise_and: WORD}.get(kind, 0)

    def reduce(x: Value, active: Value, members: Value = WORD) -> Value:
        x, total = signed(x) if i.has("S32") else x, 0
        for mask in np.unique(members).tolist():
            lanes = np.where(active & (mask >> LANES & 1 != 0), x, initial)
            total = total + (members == mask) * (kind.reduce(lanes, axis=2, keepdims=True) & WORD)
        return narrow(total)

    result, source, *members = i.operands
    total = apply(reduce, word(source), ACTIVE, *map(word, members))
    return Meaning({result: total}, hidden=_if_any_hidden(total))


@decodes("ELECT")
def _elect(i: Instruction) -> Meaning:
    leader = apply(first_lane, ACTIVE)
    return Meaning({i.operands[0]: apply(lambda at: at == LANES, leader), i.operands[1]: leader})


@decodes("BAR", None)
def _reduce_at_barrier(i: Instruction) -> Meaning:
    """It is known where all the threads that it counts come to it together."""
    if not i.has("RED"):
        return Meaning({})
    _, *count, text = i.operands
    vote, threads = predicate(text), word(count[0]) if count else literal(0)

    def total(g: Group, lanes: Value) -> Value:
        return narrow(g.spread(lanes & g.active).sum(axis=(1, 2), keepdims=True))

    def tally(g: Group) -> Value:
        ayes = total(g, vote.read(g))
        return ayes if i.has("POPC") else (ayes == total(g, True) if i.has("AND") else ayes > 0) * 1

    def hidden(g: Group) -> Value:
        expected = np.where(threads.read(g), threads.read(g), g.inputs.threads)
        return _if_any_hidden(vote, (1, 2))(g) | narrow(total(g, True) != expected)

    return Meaning({_TALLY: Source(vote.registers + threads.registers, tally)}, hidden=hidden)


@decodes("B2R", "RESULT")
def _read_barrier(i: Instruction) -> Meaning:
    result, *flag = i.operands
    tally = register(_TALLY)
    return Meaning({result: tally, **dict.fromkeys(flag, apply(lambda x: x != 0, tally))})
