"""Atomics. Lanes that meet at one address take their turns in the order of the schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.checks.non_finite import check_atomic_sums
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group, run_starts
from nvdsl.sim.isa import rounding
from nvdsl.sim.isa.access import (
    expect_with_policy,
    note_poll,
    note_strong,
    semantics,
    state_space,
)
from nvdsl.sim.isa.bits import LOGIC
from nvdsl.sim.isa.floating import extreme, has_nan, with_gpu_nans
from nvdsl.sim.isa.integer import lanewise
from nvdsl.sim.memory.state_spaces import Update
from nvdsl.sim.ptx.scalars import F32, Array, Scalar, split

Combine = Callable[[Array, Array], Any]

REDUCTIONS: dict[str, Combine] = {
    **LOGIC,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _replace(old: Array, new: Array) -> Array:
    return new


def can_reduce(name: str, type_: Scalar) -> bool:
    if type_.kind == "float":
        return name in ("add", "min", "max") and (type_.half or type_).bits >= 16
    return type_.kind != "pred" and (type_.bits <= 64 or name in ("exch", "cas"))


def reduced_type(ins: Instruction, name: str) -> Scalar:
    if not can_reduce(name, type_ := ins.type()):
        raise Unsupported(f"there is no atomic `.{name}` of .{type_.name}")
    return type_


def reduction(name: str, type_: Scalar, operands: Array) -> Update:
    combine = REDUCTIONS.get(name, _replace)
    if type_.kind == "float" and name in ("min", "max"):
        combine = lambda a, b: extreme(a, b, name == "max")  # noqa: E731
    is_sum = type_.kind == "float" and name == "add"

    def update(data: Array, units: Array, which: Array | slice) -> Array:
        cells, values = data.view(type_.dtype), operands[which].view(type_.dtype)
        before = cells[units]
        seen = _in_turn(lanewise(combine, type_), cells, units, values)
        # NumPy's quick running sum makes the host's NaNs, so a sum that has one is made again.
        if is_sum and has_nan(cells[units].view((type_.half or type_).dtype)):
            cells[units] = before
            seen = _in_turn(lanewise(with_gpu_nans(np.add), type_), cells, units, values)
        return seen.view(data.dtype)

    return update


def _in_turn(combine: Combine, data: Array, units: Array, operands: Array) -> Array:
    order = np.argsort(units, kind="stable")
    units, operands = units[order], operands[order]
    starts = run_starts(units)
    lengths, seen = np.diff(starts, append=len(units)), np.empty_like(operands)
    if isinstance(combine, np.ufunc) and len(starts) < lengths.max():
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            chain = np.concatenate((data[units[start], None], operands[start : start + length]))
            chain = combine.accumulate(chain, dtype=chain.dtype)
            seen[start : start + length], data[units[start]] = chain[:-1], chain[-1]
    elif combine is _replace:
        seen[1:] = operands[:-1]
        seen[starts], data[units] = data[units[starts]], operands
    else:
        for turn in range(lengths.max()):
            at = starts[lengths > turn] + turn
            seen[at] = data[units[at]]
            data[units[at]] = combine(seen[at], operands[at])
    result = np.empty_like(seen)
    result[order] = seen
    return result


def _compare_and_swap(expected: Array, new: Array) -> Update:
    def swap(data: Array, units: Array, which: Array | slice) -> Array:
        wanted, values = split(expected[which], np.uint8), new[which]
        seen, pending = data[units], np.argsort(units, kind="stable")
        # In each round the first lane that can change an address does; those before it are done.
        while len(pending):
            at = units[pending]
            seen[pending] = current = data[at]
            bytes_now = split(current, np.uint8)
            wins = (bytes_now == wanted[pending]).all(axis=1)
            wins &= (bytes_now != split(values[pending], np.uint8)).any(axis=1)
            starts, earlier = run_starts(at), wins.cumsum() - wins
            earlier -= earlier[starts].repeat(np.diff(starts, append=len(at)))
            winners = pending[wins & (earlier == 0)]
            data[units[winners]] = values[winners]
            pending = pending[earlier > 0]
        return np.asarray(seen)

    return swap


@instruction("atom", "red")
def atomic(ins: Instruction) -> None:
    returns = ins.opcode == "atom"
    space, name = state_space(ins), ins.choice(*REDUCTIONS, *["exch", "cas"] * returns)
    access = semantics(ins, "relaxed")._replace(returns=returns)
    ins.ignore("noftz")
    count, type_ = int(ins.option("v2", "v4", "v8", default="v1")[1]), reduced_type(ins, name)
    note_strong(ins, access, type_)
    expect_with_policy(ins, 2 + returns + (name == "cas"))
    address, operand = ins.address(returns, space), ins.read_table(returns + 1, type_, count)
    new = ins.read(3, type_) if name == "cas" else None
    write, poll = ins.write_table(0, type_, count) if returns else None, note_poll(ins)
    offsets, flushes = np.arange(count) * type_.nbytes, type_ is F32 and space == "global"
    ins.site.flops = count * (type_.kind == "float")

    def run(g: Group) -> None:
        memory, turns = g.batch.memory, g.batch.launch.schedule.atomic_order(g)
        ids, addresses, values = (
            g.ids[turns],
            g.spread(address(g))[turns],
            operand(g)[turns].ravel(),
        )
        values = rounding.flush(values) if flushes else values
        if new:
            change = _compare_and_swap(values, g.spread(new(g))[turns])
        else:
            change = reduction(name, type_, values)
        if count > 1:
            memory.check(space, addresses, count * type_.nbytes, ids, "updates")
            addresses = (addresses[:, None] + offsets).ravel()
        if write:
            poll(g)
        seen = memory.update(space, addresses, type_.nbytes, ids.repeat(count), change, access)
        if name == "add":
            check_atomic_sums(g.batch, ids.repeat(count), type_, seen, values)
        if write:
            results = np.empty((g.size, count), seen.dtype)
            results[turns] = seen.reshape(-1, count)
            write(g, results)

    ins.do(run)
