"""Cuts a basic block into segments, each of which a warp can issue without waiting for memory."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.sass.flow import BasicBlock, Program, Step
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.tcgen05 import MMAS, moved_words

#: Warps take turns at the pipes by segments, so longer ones would hide how they interleave.
_MAX_CYCLES = 48
#: From a variable-latency instruction's issue until it has read its registers.
READ_CYCLES = 6

#: What each of an SM's four schedulers has to itself.
PIPES = ("issue", "fma", "imad", "alu", "xu", "fp64", "uniform", "tensor", "tmem", "bank0", "bank1")
_OPCODES = {
    "fma": "FFMA FADD FMUL HFMA2 HADD2 HMUL2 FFMA2 FADD2 FMUL2",
    "fma imad": "IMAD VIADD IDP",
    "alu": "IADD3 LOP3 PLOP3 SHF SEL ISETP FSETP FSET FMNMX FSEL PRMT MOV LEA F2FP I2FP IABS P2R "
    "R2P IMNMX VIMNMX VIMNMX3 VIADDMNMX SGXT BMSK VOTE HSETP2 HSET2 HMNMX2 CS2R IADD FMNMX3",
    "tmem": "LDTM STTM",
    "xu": "MUFU F2I I2F F2F FRND POPC FLO BREV",
    "fp64": "DFMA DADD DMUL DSETP",
}
_PIPES_OF = {opcode: pipes.split() for pipes, some in _OPCODES.items() for opcode in some.split()}
_FLOPS = {"FFMA": 2, "FADD": 1, "FMUL": 1, "DFMA": 2, "DADD": 1, "DMUL": 1}
_FLOPS |= {"HFMA2": 4, "HADD2": 2, "HMUL2": 2, "FFMA2": 4, "FADD2": 2, "FMUL2": 2}
#: A tcgen05 MMA's size is not known before a trace, so a block's cost counts each as this.
_TCGEN05_COST = 400
#: An MMA's operands, by the first letter of its opcode.
_MMA_OPERANDS = {"H": "f16", "D": "f64", "I": "i8", "Q": "f8", "O": "f4", "B": "b1"}


class Segment(NamedTuple):
    #: The first instruction, which alone may wait for memory or have an effect.
    step: Step
    waits: tuple[int, ...]
    #: How long it takes a warp that has the scheduler to itself, and holds each pipe.
    cycles: float
    pipes: dict[str, float]
    flops: float


def mma_shape(i: Instruction) -> tuple[int, int, int]:
    found = re.fullmatch(
        r"(64|16|8)x?(8(?!x)|\d+(?=x))x?(\d+)", next(x for x in i.modifiers if x[0].isdigit())
    )
    assert found, i.modifiers
    m, n, k = map(int, found.groups())
    return m, n, k


def mma_kind(i: Instruction) -> str:
    """A key of `Gpu.mma_rates`, such as "tf32", "f8 to f16" or "scaled f4"."""
    kind = "tf32" if i.has("TF32") else "i4" if i.has("S4", "U4") else _MMA_OPERANDS[i.opcode[0]]
    if i.has("SF"):
        return f"scaled {kind}"
    return f"{kind} to f16" if i.has("F16") and not i.has("F32") else kind


def mma_work(i: Instruction, gpu: Gpu) -> tuple[float, float]:
    """One warp's operations in an MMA, and the cycles of its scheduler's tensor core."""
    flops = 2 * math.prod(mma_shape(i)) / (4 if i.opcode.endswith("GMMA") else 1)
    rate = gpu.mma_rates.get(mma_kind(i), 1) * (2 if i.has("SP") else 1)
    if not i.opcode.endswith("GMMA") and i.opcode != "DMMA":
        rate *= gpu.mma_sync_share
    return flops, flops / (gpu.tensor_flops / 4 * rate)


def segments_of(program: Program, gpu: Gpu) -> dict[BasicBlock, list[Segment]]:
    held: set[int | None] = {
        scoreboard
        for step in program.steps
        for scoreboard in (step.instruction.write_scoreboard, step.instruction.read_scoreboard)
        if step.effect and scoreboard is not None
    }
    return {block: _cut(block, set(held), gpu) for block in program.blocks}


def _cut(block: BasicBlock, held: set[int | None], gpu: Gpu) -> list[Segment]:
    """`held` has the scoreboards that an effect may hold. The others' times are known here."""
    segments: list[Segment] = []
    now, cached = 0.0, dict[int, str]()
    backlog = {"bank0": 0.0, "bank1": 0.0}
    ready: dict[int | None, float] = defaultdict(float)
    free: dict[str, float] = defaultdict(float)
    for step in block.steps:
        i, start = step.instruction, now
        waits = tuple(each for each in i.waits if each in held)
        held.difference_update(waits)
        if not segments or waits or step.effect or segments[-1].cycles >= _MAX_CYCLES:
            segments.append(Segment(step, waits, 0, defaultdict(float), 0))
        segment, uses = segments[-1], _pipes(i, gpu)
        now = max([now, *(ready[each] for each in i.waits)])
        begins, latency = now, gpu.pipe_latencies["other"]
        for pipe in uses.keys() & gpu.pipe_latencies.keys():
            begins, latency = max(now, free[pipe]), gpu.pipe_latencies[pipe]
            free[pipe] = begins + uses[pipe]
            latency += uses[pipe] * (pipe == "tmem")
        if step.effect:
            held.update((i.write_scoreboard, i.read_scoreboard))
        else:
            ready[i.read_scoreboard] = begins + READ_CYCLES
            ready[i.write_scoreboard] = begins + latency
        if uses.keys() & {"fma", "alu", "xu"}:
            uses |= _bank_reads(i, cached)
        # An instruction has a few cycles to get its operands, and then holds up the scheduler.
        backlog = {bank: max(left - 1, 0) + uses.get(bank, 0) for bank, left in backlog.items()}
        conflict = max(*backlog.values(), gpu.operand_cycles) - gpu.operand_cycles
        backlog = {bank: max(left - conflict, 0) for bank, left in backlog.items()}
        uses["issue"] += conflict
        for pipe, cycles in uses.items():
            segment.pipes[pipe] += cycles
        flops = mma_work(i, gpu)[0] if "tensor" in uses else 32 * _FLOPS.get(i.opcode, 0)
        now += max(i.stall, uses["issue"])
        if step is block.steps[-1] and i.targets and block.successors[-1].order <= block.order:
            now += gpu.branch_latency
        cycles = segment.cycles + now - start
        segments[-1] = segment._replace(cycles=cycles, flops=segment.flops + flops)
    return segments


def _bank_reads(i: Instruction, cached: dict[int, str]) -> dict[str, float]:
    """Odd and even registers are in two banks. `cached` is the reuse cache, by operand."""
    read: set[int] = set()
    for at, text in enumerate(i.operands[1:], 1):
        if found := re.search(r"(?<!U)R(\d+)", text):
            if cached.pop(at, None) != found[1]:
                read.update(range(int(found[1]), int(found[1]) + 1 + (".F32x2" in text)))
            if at in i.reused:
                cached[at] = found[1]
    return dict(Counter(f"bank{number % 2}" for number in read))


def _pipes(i: Instruction, gpu: Gpu) -> dict[str, float]:
    if i.opcode.endswith("MMA") and not i.opcode.endswith("GMMA") and i.opcode not in MMAS:
        return {"issue": 1, "tensor": mma_work(i, gpu)[1]}
    pipes = _PIPES_OF.get(i.opcode) or ["uniform"] * (
        i.opcode[1:] in _PIPES_OF and i.opcode[0] == "U"
    )
    return {"issue": 1} | {pipe: gpu.pipe_intervals[pipe] * _passes(i) for pipe in pipes}


def _passes(i: Instruction) -> int:
    """Through its pipe, which takes a word of each lane at a time."""
    if i.opcode in ("LDTM", "STTM"):
        return moved_words(i)
    if i.opcode in ("IADD", "MOV", "SEL", "ISETP", "IMNMX"):
        return 1 + i.has("64", "U64", "S64")
    is_double = i.opcode == "IMAD" and i.has("WIDE", "HI")
    return 1 + (is_double or i.opcode in ("FFMA2", "FADD2", "FMUL2"))


def cost(segments: list[Segment], gpu: Gpu) -> float:
    """A rough measure of a basic block's work, which only ever compares blocks of one launch."""
    total = 0.0
    for segment in segments:
        step = segment.step
        total += max(segment.pipes.values())
        if step.instruction.opcode.endswith("GMMA"):
            total += mma_work(step.instruction, gpu)[1]
        elif step.instruction.opcode in MMAS:
            total += _TCGEN05_COST
        elif step.effect and step.effect.kind == "global":
            total += 8 * step.effect.nbytes
    return total
