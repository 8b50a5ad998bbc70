"""The plain load that starts a compare-and-swap loop, as in CUDA's guide and LLVM's expansions.

Its value is only a guess, which the swap checks. So it counts as a relaxed load.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from nvdsl.sim.engine.flow import members
from nvdsl.sim.ptx.scalars import SCALARS
from nvdsl.sim.ptx.syntax import Address, Name, Number, Operand, Register

if TYPE_CHECKING:
    from nvdsl.sim.engine.decoder import Instruction

Writers = dict[int, list["Instruction"]]
#: How many instructions an address is followed back through.
_DEPTH = 8
#: A compiler may compute one address twice, in 32 and in 64 bits, and adds with `or` where it can.
_LINEAR = ("mov", "cvt", "cvta", "add", "or", "shl", "mul")


def relax_initial_loads(decoded: list[Instruction]) -> None:
    swaps = [x for x in decoded if x.opcode == "atom" and "cas" in x.site.statement.words]
    writers: Writers = {}
    for ins in decoded if swaps else ():
        for register in members(ins.defines):
            writers.setdefault(register, []).append(ins)
    for swap in (each for each in swaps if each.defines and len(each.operands) > 3):
        nbytes = max(SCALARS[word].nbytes for word in swap.site.statement.words if word in SCALARS)
        terms, start = _sum(swap, swap.operands[1], writers)
        for load in _sources(swap.register_index(2), writers):
            if load.relax:
                # LLVM may load the value in parts.
                its_terms, offset = _sum(load, load.operands[1], writers)
                if its_terms == terms and start <= offset < start + nbytes:
                    load.relax()


def _sources(register: int | None, writers: Writers) -> list[Instruction]:
    """The instructions whose results reach a register through pure ones."""
    found, registers = [], [] if register is None else [register]
    for each in registers:
        for ins in writers.get(each, ()):
            if ins.is_pure:
                registers += [used for used in members(ins.uses) if used not in registers]
            else:
                found.append(ins)
    return found


def _sum(
    ins: Instruction, operand: Operand, writers: Writers, depth: int = _DEPTH
) -> tuple[Counter[object], int]:
    """An address as a sum of multiples of registers and variables, and a constant."""
    operand = operand.base if isinstance(operand, Address) else operand
    if isinstance(operand, Number):
        return Counter(), int(operand.value)
    symbol, offset = ins.symbol(operand), operand.offset if isinstance(operand, Name) else 0
    sources = writers.get(symbol.index, []) if isinstance(symbol, Register) else []
    if not depth or len(sources) != 1 or sources[0].opcode not in _LINEAR:
        return Counter([symbol or operand]), offset
    source = sources[0]
    parts = [_sum(source, each, writers, depth - 1) for each in source.operands[1:]]
    if source.opcode in ("shl", "mul"):
        (terms, constant), (variable, factor) = parts
        if variable or "hi" in source.site.statement.words:
            return Counter([symbol]), offset
        factor = 1 << factor % 64 if source.opcode == "shl" else factor
        parts = [(Counter({term: n * factor for term, n in terms.items()}), constant * factor)]
    total: Counter[object] = Counter()
    for terms, _ in parts:
        total.update(terms)
    return total, offset + sum(n for _, n in parts)
