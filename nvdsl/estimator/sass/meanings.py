"""What an instruction does to registers, and the table of decoders that say so.

NVIDIA does not document SASS, so the tests hold the decoders to the simulator on other compilers'
kernels. An instruction or a modifier that no decoder claims gives an unknown value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nvdsl.estimator.sass.effects import eight_registers, size_of
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.operands import (
    Source,
    Value,
    apply,
    following,
    is_predicate,
    is_register,
    predicate,
)
from nvdsl.estimator.sass.tcgen05 import moved_words

if TYPE_CHECKING:
    from nvdsl.estimator.trace.groups import Group

COMPARISONS = {
    name: getattr(operator, name.lower()) for name in ["EQ", "NE", "LT", "LE", "GT", "GE"]
}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
#: These write two runs of registers.
_TEXTURES = ("TEX", "TLD", "TLD4", "TXD", "TXQ")
_PAIRS = ("LEPC", "CS2R", "CS2UR", "FADD2", "FMUL2", "FFMA2", *_TEXTURES)


class Meaning(NamedTuple):
    #: Each register that is written, with its new value, or None if that cannot be had.
    results: dict[str, Source | None]
    #: For a comparison, a number whose sign decides it.
    margin: Source | None = None
    #: The lanes whose results are unknown, if those are not the lanes with an unknown source.
    hidden: Callable[[Group], Value] | None = None


Decoder = Callable[[Instruction], Meaning]
_DECODERS: dict[str, tuple[Decoder, set[str] | None]] = {}


def decodes(opcodes: str, modifiers: str | None = "") -> Callable[[Decoder], Decoder]:
    """None claims every modifier. An opcode such as IADD.64 names that one's 64-bit forms."""

    def register(decoder: Decoder) -> Decoder:
        claimed = None if modifiers is None else set(modifiers.split())
        _DECODERS.update(dict.fromkeys(opcodes.split(), (decoder, claimed)))
        return decoder

    return register


def meaning_of(i: Instruction) -> Meaning:
    # The uniform datapath has the same instructions, with a U before each.
    name = i.opcode if i.opcode in _DECODERS else i.opcode.removeprefix("U")
    is_wide = i.has("64", "U64", "S64") and f"{name}.64" in _DECODERS
    decoder, claimed = _DECODERS.get(f"{name}.64" if is_wide else name, (unknown, None))
    i = i if name == i.opcode else replace(i, opcode=name)
    try:
        meaning = (decoder if claimed is None or claimed.issuperset(i.modifiers) else unknown)(i)
    except (ValueError, IndexError, KeyError, StopIteration):
        # Operands in a form that the decoder has not met.
        meaning = unknown(i)
    kept = {x: value for x, value in meaning.results.items() if not x.endswith(("Z", "T"))}
    return meaning._replace(results=kept)


def unknown(i: Instruction) -> Meaning:
    """Results come first: any predicates, a run of registers, and any predicates for carries."""
    names: list[str] = []
    if i.opcode in ("LDG", "LD") and i.has("256"):
        return Meaning({x or f"unused{at}": None for at, x in enumerate(eight_registers(i))})
    runs = 0 if "SETP" in i.opcode or i.opcode == "FCHK" else 2 if i.opcode in _TEXTURES else 1
    for text in i.operands:
        if is_predicate(text):
            names.append(text)
        elif runs and (is_register(text) or text.endswith("RZ")):
            names += [following(text, step) for step in range(_result_words(i))]
            runs -= 1
        else:
            break
    return Meaning(dict.fromkeys(names))


def _result_words(i: Instruction) -> int:
    if i.opcode.endswith("MMA"):
        shape = next(each for each in i.modifiers if each[0].isdigit())
        # Halves are packed in pairs. The accumulator's type comes before the operands'.
        size = 8 if i.opcode == "DMMA" else 2 if i.has("F16") and not i.has("F32") else 4
        if i.opcode.endswith("GMMA"):
            return int(shape.split("x")[1]) * size // 8
        return size if shape.startswith("16") else size // 2
    if i.opcode == "LDTM":
        return moved_words(i)
    if i.opcode == "LDSM":
        if i.has("MT1616"):
            return 4 if i.has("2") else 2
        return 4 if i.has("4") else 2 if i.has("2") else 1
    is_pair = i.has("WIDE", "TRANS64") or i.opcode in _PAIRS or i.opcode[0] == "D"
    return 2 if is_pair else max(size_of(i) // 4, 1)


def compared(i: Instruction, holds: Source, other: str) -> Source:
    """A comparison's outcome, joined to another predicate as the instruction says."""
    if other in ("PT", "UPT") and i.has("AND"):
        return holds
    connect = next(_CONNECTIVES[each] for each in i.modifiers if each in _CONNECTIVES)
    return apply(connect, holds, predicate(other))
