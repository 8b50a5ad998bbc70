"""Reads the mbarriers of sm_80 to sm_89 as Hopper's SYNCS, which the trace and the replay know.

These chips keep an mbarrier with shared memory's own stores, atomics and loads, and the cubin lists
which those are. The upper word has the phase in its sign, and the lower the count, negated.
"""

from __future__ import annotations

import struct
from dataclasses import replace

from nvdsl.estimator.sass.flow import INSTRUCTION_BYTES
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import Meaning, decodes
from nvdsl.estimator.sass.operands import address

#: A record of EIATTR_MBARRIER_INSTR_OFFSETS: the instruction's offset, and its kind.
_RECORD = struct.Struct("<I8xB3x")
_INIT, _DROPS = 0, (3, 4)
_UPDATES = ("ATOMS", "ARRIVES")
_SIGN = "0x80000000"
#: The tables of the LOP3s that test a phase's bit: against a parity in a register, 0 and 1.
_PARITIES = {"0x48": None, "0xc0": "RZ", "0xc": _SIGN}


@decodes("MBARRIER_ADDRESS")
def _keep_address(i: Instruction) -> Meaning:
    """In place of a wait's load. The test that follows finds the address in the load's register."""
    return Meaning({i.operands[0]: address(i.operands[1])})


def with_syncs(instructions: list[Instruction], records: bytes) -> list[Instruction]:
    """Each instruction keeps its position and its control code."""
    result = [
        replace(i, modifiers=(*i.modifiers, "ARVCNT")) if i.opcode == "ARRIVES" else i
        for i in instructions
    ]
    for offset, kind in _RECORD.iter_unpack(records):
        at = offset // INSTRUCTION_BYTES
        if result[at].opcode == "NOP":
            # It marks the start of a sequence that counts the warp's lanes.
            at = next((x for x in range(at, len(result)) if result[x].opcode in _UPDATES), at)
        i, drops = result[at], ("OPTOUT",) * (kind in _DROPS)
        if i.opcode == "STS" and kind == _INIT:
            result[at] = _syncs(i, ("EXCH", "NEGATED"), "URZ", *i.operands)
        elif i.opcode == "ATOMS" and i.has("ARRIVE"):
            result[at] = _syncs(i, ("ARRIVE", "TRANS64", "A1T0", *drops), *i.operands, "RZ")
        elif i.opcode == "ATOMS" and i.has("ADD"):
            # A count of arrivals. It is negative before a cp.async's arrival that is not to count.
            state, upper, count = i.operands
            result[at] = _syncs(i, ("ARRIVE", "ART0", *drops), state, _lower(upper), count)
        elif i.opcode == "LDS":
            _read_wait(result, at)
    return result


def _syncs(i: Instruction, modifiers: tuple[str, ...], *operands: str) -> Instruction:
    return replace(i, opcode="SYNCS", modifiers=modifiers, operands=operands)


def _lower(upper_word: str) -> str:
    return f"{upper_word[:-1]}+-4]"


def _read_wait(instructions: list[Instruction], at: int) -> None:
    load = instructions[at]
    word, upper = load.operands
    later = range(at + 1, len(instructions))
    use = next((each for each in later if word in instructions[each].operands[1:]), at)
    match (test := instructions[use]).opcode, test.operands:
        case "LOP3", (done, "RZ", phase, mask, parity, table, "!PT") if (
            phase == word and mask == _SIGN and table in _PARITIES
        ):
            operands = word, _lower(upper)
            instructions[at] = replace(load, opcode="MBARRIER_ADDRESS", operands=operands)
            parity = _PARITIES[table] or parity
            instructions[use] = _syncs(test, ("PHASECHK",), done, f"[{word}]", parity)
        case _:
            # It then counts as a poll, which the estimate says that it had to guess.
            instructions[at] = replace(load, modifiers=(*load.modifiers, "STRONG"))
