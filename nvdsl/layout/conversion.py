"""Plans how elements get from one register layout to another without leaving their warps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nvdsl.layout.digits import Table, apply, digits_of
from nvdsl.layout.registers import LANES, RegisterLayout, flatten

#: A shuffle reads one register, so where lanes want different ones it takes a shuffle for each,
#: and a select. Past this many, shared memory is cheaper.
_MOST_CHOICES = 4

#: An integer for each thread.
ByThread = tuple[int, ...]


class Move(NamedTuple):
    """Where each thread finds one of its registers."""

    register: ByThread
    #: None where every thread holds the element itself.
    lane: ByThread | None


def plan_permutation(source: RegisterLayout, wanted: Table) -> list[int] | None:
    """The registers that hold `wanted`, if every thread holds them, and in the same ones."""
    offsets = wanted - source.coordinates[:, :1]
    registers = source.registers_at(offsets[0])
    return registers if -1 not in registers and (offsets == offsets[0]).all() else None


def plan_moves(source: RegisterLayout, wanted: Table) -> list[Move] | None:
    """`wanted` has coordinates in the source, by thread and register. None if warps exchange."""
    held, elements = flatten(source.coordinates, source.shape), flatten(wanted, source.shape)
    threads = np.arange(source.threads)[:, None]
    register_of, lane_of = np.empty((2, math.prod(source.shape)), np.int64)
    register_of[held], lane_of[held] = np.arange(source.length), threads % LANES
    # Of the lanes that hold copies, each thread asks the one that shares its own bits.
    distinct = sum(source.lane_bits())
    registers, lanes = register_of[elements], lane_of[elements] & distinct
    lanes |= threads % LANES & ~distinct
    if (held[threads // LANES * LANES + lanes, registers] != elements).any():
        return None
    is_own = (lanes == threads % LANES).all(0)
    moves = [
        Move(tuple(register), None if own else tuple(lane))
        for register, lane, own in zip(registers.T.tolist(), lanes.T.tolist(), is_own, strict=True)
    ]
    tables = {table for move in moves for table in move if table}
    is_cheap = all(len(set(move.register)) <= _MOST_CHOICES for move in moves)
    return moves if is_cheap and all(look_up(t, 0) is not None for t in tables) else None


def look_up(table: ByThread, thread: Any) -> Any:
    """`table[thread]` as arithmetic, for a run-time thread; None if there is no short way."""
    if min(table) == max(table):
        return table[0]
    entries = np.array(table)
    if (digits := digits_of(entries[:, None] - table[0])) is not None:
        return table[0] + apply(digits, thread, 1)[0]
    if table != table[:LANES] * (len(table) // LANES):
        return None
    # Each bit of the result is a bit of a 32-bit mask.
    bits = range(max(table).bit_length())
    masks = [sum((entry >> b & 1) << i for i, entry in enumerate(table[:LANES])) for b in bits]
    return sum((mask >> thread % LANES & 1) << bit for bit, mask in enumerate(masks) if mask)
