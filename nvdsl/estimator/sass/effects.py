"""The instructions that touch memory or synchronise, and the operands that say where."""

from __future__ import annotations

from typing import Literal, NamedTuple

from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.operands import (
    Source,
    Value,
    address,
    apply,
    following,
    is_predicate,
    literal,
    predicate,
    signed,
    wide,
    word,
)
from nvdsl.estimator.sass.tcgen05 import MMAS

Kind = Literal["global", "shared", "local", "tma", "mbarrier", "barrier", "tcgen05", "other"]

#: A shared::cluster address has its block's rank above this bit.
RANK_SHIFT = 24
GENERIC = ("LD", "ST", "ATOM", "RED")
_MEMORY: dict[Kind, tuple[str, ...]] = {
    # A generic address is taken for a global one until its value shows otherwise.
    "global": ("LDG", "STG", "ATOMG", "REDG", "LDGSTS", *GENERIC),
    "shared": ("LDS", "STS", "LDSM", "STSM", "ATOMS"),
    "local": ("LDL", "STL"),
}
_TMA = ("UTMALDG", "UTMASTG", "UTMAREDG", "UBLKCP", "UBLKRED")
#: These have no operand that matters, but the replay must know whether they ran.
_OTHERS = (
    *("ACQBULK", "DEPBAR", "LDGDEPBAR", "MEMBAR", "NANOSLEEP", "SHFL", "UTMACMDFLUSH"),
    *("UCGABAR_ARV", "UCGABAR_WAIT"),
)
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "F64": 8, "S64": 8, "U64": 8, "128": 16}
_SIZES |= {"F32x2": 8, "F16x4": 8, "BF16x4": 8, "F32x4": 16, "F16x8": 16, "BF16x8": 16}
_SIZES |= {"256": 32}
#: Of the answer to `clusterlaunchcontrol.try_cancel`.
RESPONSE_BYTES = 16


class Effect(NamedTuple):
    kind: Kind
    #: By name. An access has an "address"; see the functions below for the rest.
    operands: dict[str, Source]
    #: What each lane moves.
    nbytes: int = 0
    #: Whether it changes the memory that its kind names; for "tma", global memory.
    writes: bool = False
    #: The lanes that have an address, if not all do.
    lanes: int = 32
    #: What a store writes or an atomic applies, word by word, if it comes from registers.
    data: tuple[Source, ...] = ()
    #: Where an asynchronous copy puts its data in shared memory.
    destination: Source | None = None


def effect_of(i: Instruction) -> Effect | None:
    if i.guard in ("!PT", "!UPT"):
        return None
    brackets = [text for text in i.operands if text.startswith(("[", "desc["))]
    for kind, opcodes in _MEMORY.items():
        if i.opcode in opcodes:
            return _access(i, kind, brackets)
    if i.opcode in _TMA:
        return _tma(i, *(text.strip("[]") for text in brackets[:2]))
    if i.opcode in ("STAS", "REDAS"):
        pair = brackets[0].strip("[]").partition(".")[0]
        operands = {"address": word(following(pair, 1)), "value": literal(size_of(i))}
        return Effect("mbarrier", operands, size_of(i), destination=word(pair))
    if i.opcode == "UGETNEXTWORKID":
        operands = {"address": address(brackets[1]), "value": literal(RESPONSE_BYTES)}
        return Effect(
            "mbarrier", operands, RESPONSE_BYTES, lanes=1, destination=address(brackets[0])
        )
    if i.opcode.startswith("UTC"):
        return _tcgen05(i)
    if i.opcode in ("SYNCS", "ARRIVES") and not i.has("CCTL"):
        value = literal(0) if i.operands[-1] in brackets else word(i.operands[-1])
        if i.has("NEGATED"):
            value = apply(lambda x: x % (1 << 20) << 1, value)
        return Effect("mbarrier", {"address": address(brackets[0]), "value": value})
    if i.opcode == "BAR":
        return _named_barrier(*(text for text in i.operands if not is_predicate(text)))
    if i.opcode == "NANOSLEEP":
        return None if i.has("SYNCS") else Effect("other", {"nanoseconds": word(i.operands[0])})
    is_wgmma = i.opcode.endswith("GMMA") or (i.opcode == "WARPGROUP" and i.has("DEPBAR"))
    return Effect("other", {}) if is_wgmma or i.opcode in _OTHERS else None


def is_atomic(i: Instruction) -> bool:
    return i.opcode.startswith(("ATOM", "RED")) and i.opcode not in ("REDUX", "REDAS")


def size_of(i: Instruction) -> int:
    return next((_SIZES[each] for each in i.modifiers if each in _SIZES), 4)


def eight_registers(i: Instruction) -> list[str | None]:
    """Of a 256-bit access, word by word. A word that its mask leaves out takes no register."""
    mask = int(i.operands[3], 0) if len(i.operands) > 3 else 255
    # A load names its upper half first.
    halves = i.operands[1::-1] if i.opcode.startswith("LD") else i.operands[1:3]
    return [
        following(first, (kept & (1 << at) - 1).bit_count()) if kept >> at & 1 else None
        for first, kept in zip(halves, (mask & 15, mask >> 4), strict=True)
        for at in range(4)
    ]


def _access(i: Instruction, kind: Kind, brackets: list[str]) -> Effect:
    writes = not i.opcode.startswith("LD")
    operands = {"address": address(brackets[-1], is_wide=kind == "global")}
    if i.opcode == "LDGSTS":
        operands["destination"] = address(brackets[0])
        if is_predicate(i.operands[-1]):
            operands["reads"] = predicate(i.operands[-1])
    if i.opcode.endswith("SM"):
        matrices = 4 if i.has("4") else 2 if i.has("2") else 1
        return Effect(kind, operands, 16, writes, lanes=8 * matrices)
    words = -(-size_of(i) // 4) if writes and not i.has("POPC") else 0
    data = tuple(word(following(i.operands[-1], at)) for at in range(words))
    if words and i.has("256"):
        data = tuple(word(name or "RZ") for name in eight_registers(i))
    return Effect(kind, operands, size_of(i), writes, 32, data, operands.get("destination"))


def _named_barrier(name: str, threads: str = "0") -> Effect:
    """If both come from registers, one register holds them, with the name in its low bits."""
    count = apply(lambda x: x >> 16, word(name)) if name == threads != "0" else word(threads)
    return Effect("barrier", {"name": apply(lambda x: x & 15, word(name)), "threads": count})


def _tma(i: Instruction, first: str, second: str) -> Effect:
    """The first operand starts a run of uniform registers: the place, any mbarrier, a corner."""
    loads = i.opcode == "UTMALDG" or i.modifiers[0] == "S"
    operands = {"barrier": word(following(first, 1))} if loads else {}
    if i.opcode.startswith("UBLK"):
        operands["nbytes"] = apply(lambda x: (x & 0xFFFF) * 16, word(i.operands[2]))
        if i.has("G"):
            operands["address"] = wide(second if loads else first)
    else:
        operands["map"] = wide(second)
        # A gather or a scatter has a column and four rows.
        for axis in range(5 if i.has("GATHER4", "SCATTER4") else int(i.modifiers[0][0])):
            operands[f"corner{axis}"] = word(following(first, 1 + loads + axis))
    if i.has("MULTICAST"):
        operands["receivers"] = apply(lambda x: x >> 16, word(i.operands[2]))
    return Effect("tma", operands, writes=not loads, destination=word(first) if loads else None)


def _tcgen05(i: Instruction) -> Effect:
    """A commit's value has a bit for each block that it goes to, or none if it is no multicast."""
    if i.opcode == "UTCBAR":
        receivers = word(i.operands[2]) if i.has("MULTICAST") else literal(0)
        return Effect("mbarrier", {"address": address(i.operands[0]), "value": receivers}, lanes=1)
    if i.opcode in MMAS:
        descriptor = next(text for text in i.operands if text.startswith("idesc"))
        return Effect("tcgen05", {"descriptor": address(descriptor)})
    return Effect("tcgen05", {"parts": word(i.operands[2])} if i.has("FIND_AND_SET") else {})


def signalled(
    i: Instruction, address: Value, value: Value, blocks: int
) -> list[tuple[Value, Value]]:
    """Each mbarrier that it may update in a cluster of `blocks`, and whether it does."""
    if not i.has("MULTICAST", "BROADCAST"):
        return [(address, True)]
    mask, offset = -1 if i.has("BROADCAST") else value, address % (1 << RANK_SHIFT)
    return [(offset | rank << RANK_SHIFT, mask >> rank & 1 != 0) for rank in range(blocks)]


def initial_count(low: Value) -> Value:
    """The arrivals that an mbarrier expects, from the lower word that initialises it."""
    return (1 << 20) - (low >> 1 & (1 << 21) - 1)


def arrivals_of(i: Instruction, value: Value) -> Value:
    """What each lane adds to an mbarrier's arrivals. In `A1T0`, A is those and T the bytes."""
    if i.opcode != "SYNCS":
        return int(i.has("ARVCNT") or i.opcode == "UTCBAR")
    return signed(value) if i.has("ART0") else int(not i.has("A0T1", "A0TR", "A0TX"))


def bytes_expected(i: Instruction, value: Value) -> Value:
    """What each lane adds to an mbarrier's transaction count."""
    if i.opcode != "SYNCS":
        return 0 if arrivals_of(i, value) else -1 if i.has("TRANSCNT") else -value
    return (
        0 if i.has("A1T0", "ART0") else 1 if i.has("A0T1") else -value if i.has("A0TX") else value
    )
