"""What tcgen05's instructions say of their sizes, and the code that allocates tensor memory."""

from __future__ import annotations

import re
from typing import NamedTuple

from nvdsl.estimator.sass.listing import Instruction

MMAS = ("UTCHMMA", "UTCQMMA", "UTCOMMA", "UTCIMMA")
#: The allocator hands out tensor memory in these parts, of 32 columns each.
PARTS = 16
#: Of a row of either operand, whatever its type.
K_BYTES = 32
_TF32 = 2
#: ptxas puts no more instructions than this between the ends of a pair's handshake.
_HANDSHAKE = 40


class Mma(NamedTuple):
    """M and N are those of all the blocks that take part."""

    m: int
    n: int
    #: Of a dense product. A sparse one has twice as much, and reads twice as much of B.
    k: int
    is_sparse: bool


def mma_of(i: Instruction, descriptor: int) -> Mma:
    """From its instruction descriptor (PTX manual, 9.7.16.4.2)."""
    k = {"UTCHMMA": 16, "UTCOMMA": 64}.get(i.opcode, 32)
    if i.opcode == "UTCHMMA" and descriptor >> 7 & 7 == _TF32:
        k = 8
    return Mma((descriptor >> 24 & 31) << 4, (descriptor >> 17 & 63) << 3, k, bool(descriptor & 4))


def copied_bytes(i: Instruction) -> int:
    """What UTCCP reads of shared memory."""
    shape = re.search(r"(\d+)dp(\d+)bit", " ".join(i.modifiers))
    rows, bits = map(int, shape.groups()) if shape else (128, 256)
    return rows * bits // 8


def moved_words(i: Instruction) -> int:
    """The registers of each thread that LDTM writes, or that STTM reads."""
    repeats = next((int(each[1:]) for each in i.modifiers if each[0] == "x"), 1)
    return repeats * (4 if i.has("16dp256bit") else 2 if i.has("16dp128bit") else 1)


def handshake_sites(instructions: list[Instruction]) -> set[int]:
    """Where a pair's leader tells the follower which columns it got.

    They use an mbarrier in reserved shared memory that no instruction initialises, and a word there
    for its phase, which each loads first and flips last. A trace needs none of it.
    """
    if not any(i.opcode == "UTCATOMSWS" and i.has("2CTA") for i in instructions):
        return set()
    sites: set[int] = set()
    for end, flip in enumerate(instructions):
        if flip.opcode == "ATOMS" and flip.has("XOR") and flip.operands[1].endswith("0x10]"):
            for start in range(end, max(end - _HANDSHAKE, 0), -1):
                load = instructions[start]
                if load.opcode == "LDS" and load.operands[1].endswith("0x10]"):
                    sites.update(range(start, end + 1))
                    break
    return sites
