"""Registers of which only some bits are known.

ptxas writes a 16-bit value, or a predicate that it spills, over part of a register that holds junk.
"""

from __future__ import annotations

import copy
from itertools import product

from nvdsl.estimator.sass.operands import WORD, Value, is_predicate, some
from nvdsl.estimator.sass.slicing import Task
from nvdsl.estimator.trace.groups import Group, known_bits

_HALF = 0xFFFF
#: Each bit of a result comes from one bit of each operand, so zeros and ones show its reach.
_BITWISE = ("PRMT", "LOP3", "MOV", "SEL", "SGXT", "SHF", "P2R", "R2P", "LDL", "STL")
#: The lower half of a result comes from the lower halves alone.
_UPWARD = ("IMAD", "IADD", "IADD3", "VIADD")


def _unknown_bits(g: Group, name: str) -> Value:
    return g.unknown.get(name, False) * (WORD - g.values.get(known_bits(name), 0))


def _may_keep_some(g: Group, task: Task, names: list[str]) -> bool:
    """It is slow, so it is not tried for arithmetic on data that is wholly unknown."""
    i, opcode = task.step.instruction, task.step.instruction.opcode.replace("U", "")
    if opcode in ("PRMT", "SHF") and i.operands[2] in names:
        return False
    if opcode in ("PRMT", "P2R"):
        return any(known_bits(x) in g.values for x in names) or not {*i.operands[1::2]} <= {*names}
    if any(map(is_predicate, names)):
        return False
    sets_bits = opcode == "LOP3" and i.operands[0] == i.operands[1] and len(task.sources) == 1
    return sets_bits or (bool(names) and all(known_bits(name) in g.values for name in names))


def compute(g: Group, task: Task, doubt: Value) -> list[tuple[Value, Value]] | None:
    """Each result, with its unknown bits. `doubt` has the lanes that may keep their old values."""
    i, names = task.step.instruction, [name for name in task.sources if name in g.unknown]
    # The uniform datapath's are named alike, as UP2UR is for P2R.
    opcode = i.opcode.replace("U", "")
    is_upward = (opcode in _UPWARD and not i.has("HI", "WIDE", "64")) or i.has("S16x2", "U16x2")
    sources = [source for _, source in task.results if source]
    is_possible = (opcode in _BITWISE or is_upward) and len(sources) == len(task.results)
    if not (is_possible and _may_keep_some(g, task, names)):
        return None
    masks = [_unknown_bits(g, name) for name in names]
    # LOP3's predicate says whether any bit of its result is set.
    whole = task.step.meaning.margin if opcode == "LOP3" else None
    trial, outcomes = copy.copy(g), []
    for fills in product((0, WORD), repeat=len(names)):
        trial.values = {name: g.values[name] for name in task.sources}
        for name, mask, fill in zip(names, masks, fills, strict=True):
            value = g.values[name] * 1 & ~mask | fill & mask
            trial.values[name] = value != 0 if is_predicate(name) else value
        outcomes.append([(whole or source).read(trial) for source in sources])
    found = []
    for (name, _), source, (value, *others) in zip(
        task.results, sources, zip(*outcomes, strict=True), strict=True
    ):
        bits: Value = 0
        for other in others:
            bits = bits | (value ^ other) * 1
        for mask in masks if is_upward else ():
            bits = bits | (mask != 0) * (WORD - _HALF) | (mask & _HALF != 0) * _HALF
        value = source.read(trial) if whole else value
        if some(doubt):
            bits = bits | doubt * ((value ^ g.values[name]) * 1 | _unknown_bits(g, name))
        found.append((value, bits))
    return found
