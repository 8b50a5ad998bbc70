"""A kernel's basic blocks and loops, in an order that lets diverged lanes reconverge."""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

from nvdsl.estimator.sass import floats, integers, lanes, wide_integers  # noqa: F401 (decoders)
from nvdsl.estimator.sass.effects import Effect, effect_of, size_of
from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import Meaning, meaning_of
from nvdsl.estimator.sass.operands import (
    Source,
    apply,
    following,
    is_predicate,
    literal,
    predicate,
    register,
    word,
)
from nvdsl.estimator.sass.tcgen05 import handshake_sites
from nvdsl.sim.engine.flow import components

INSTRUCTION_BYTES = 16
_JUMPS = ("BRA", "BRX", "BRXU", "CALL", "RET", "EXIT", "BPT")
_STACK_SLOT = re.compile(r"\[R1(?:\+(0x\w+))?\]")


@dataclass(frozen=True, eq=False)
class Step:
    #: Its position in the kernel.
    site: int
    instruction: Instruction
    meaning: Meaning
    effect: Effect | None
    guard: Source | None


@dataclass(eq=False)
class BasicBlock:
    steps: list[Step]
    #: The next block comes first, and then a branch's target.
    successors: list[BasicBlock] = field(default_factory=list)
    #: If there is a choice: whether the branch is taken, or the address that it goes to.
    choice: Source | None = None
    callee: BasicBlock | None = None
    #: For a return, the blocks after the calls of its function.
    returns_to: list[BasicBlock] = field(default_factory=list)
    order: int = -1
    #: The loops that hold it, outermost first.
    loops: tuple[Loop, ...] = ()

    @property
    def last(self) -> Instruction:
        return self.steps[-1].instruction

    @property
    def ways(self) -> list[BasicBlock]:
        """Where a call or a branch leads, by the value of `choice`."""
        return (
            [*self.successors[: bool(self.choice)], self.callee] if self.callee else self.successors
        )


@dataclass(frozen=True, eq=False)
class Loop:
    head: BasicBlock
    blocks: list[BasicBlock]


def waits(step: Step) -> bool:
    i = step.instruction
    blocks = i.opcode == "UCGABAR_WAIT" or i.has("PHASECHK") or i.opcode == "BAR"
    return step.effect is not None and blocks and not i.has("ARV")


class Program:
    def __init__(self, instructions: list[Instruction], labels: dict[str, int]) -> None:
        instructions = _with_member_masks(instructions)
        self.only_spills = _only_spills(instructions)
        spills = ("LDL", "STL") if self.only_spills else ()
        self.steps = [
            Step(
                site,
                i,
                _spill(i) if i.opcode in spills else meaning_of(i),
                effect_of(i),
                predicate(i.guard) if i.guard else None,
            )
            for site, i in enumerate(instructions)
        ]
        for site in handshake_sites(instructions):
            self.steps[site] = _without_effect(self.steps[site])
        #: Whether its blocks take over others that have not started, by cluster launch control.
        self.steals_work = any(i.opcode == "UGETNEXTWORKID" for i in instructions)
        self._labels = labels
        # A wait ends its block, so that a trace can stop there for another warp.
        ends = [each for each in self.steps if each.instruction.opcode in _JUMPS or waits(each)]
        jumps = (each for each in ends if each.instruction.opcode != "RET")
        self._targets = {labels.get(x, 0) for each in jumps for x in each.instruction.targets}
        starts = sorted({0, len(instructions), *self._targets, *(each.site + 1 for each in ends)})
        self._at = {start: BasicBlock(self.steps[start:end]) for start, end in pairwise(starts)}
        #: Where an exit leads.
        self.end = BasicBlock([])
        for block in self._at.values():
            self._link(block)
        self.blocks: list[BasicBlock] = []
        self._graph = {
            start: [each.steps[0].site for each in block.successors if each.steps]
            for start, block in self._at.items()
        }
        #: The blocks of each, by its entry.
        self.functions: dict[BasicBlock, list[BasicBlock]] = {}
        self._order_functions()

    def _link(self, block: BasicBlock) -> None:
        step, i = block.steps[-1], block.last
        after = self._at.get(step.site + 1, self.end)
        conditions = [predicate(text) for text in i.operands if is_predicate(text)]
        conditions += [step.guard] if step.guard else []
        block.successors = [after]
        if i.opcode.startswith("BRX"):
            block.successors = [self._at[self._labels[label]] for label in i.targets]
            block.choice = word(i.operands[0].split()[0])
        elif i.opcode == "CALL":
            if not i.operands and i.targets[0] in self._labels:
                block.callee, block.choice = self._at[self._labels[i.targets[0]]], step.guard
        elif i.opcode in _JUMPS and not i.has("DIV"):
            target = self._at[self._labels[i.targets[0]]] if i.opcode == "BRA" else self.end
            block.successors = [after, target] if conditions else [target]
            if len(conditions) == 1 and i.guard and self._has_just_waited(step.site, i.guard):
                block.successors = [after if i.guard[0] == "!" else target]
            elif conditions:
                block.choice = functools.reduce(functools.partial(apply, operator.and_), conditions)

    def _has_just_waited(self, site: int, guard: str) -> bool:
        """A trace's waits succeed, so the loops that try them again are left out."""
        for at in reversed(range(site)):
            if at + 1 in self._targets:
                break
            if guard.lstrip("!") in (step := self.steps[at]).meaning.results:
                return step.instruction.has("PHASECHK") and not step.guard
        return False

    def _order_functions(self) -> None:
        functions = self.functions
        entries = [self._at[0]]
        for entry in entries:
            start, first = entry.steps[0].site, len(self.blocks)
            self._order(set(self._graph), [start], ())
            functions[entry] = self.blocks[first:]
            called = (each.callee for each in functions[entry] if each.callee)
            entries += [each for each in dict.fromkeys(called) if each not in entries]
        for caller in self.blocks:
            for block in functions[caller.callee] if caller.callee else ():
                if block.last.opcode == "RET":
                    block.returns_to += caller.successors

    def _order(self, starts: set[int], roots: list[int], loops: tuple[Loop, ...]) -> None:
        for first, *rest in components(self._graph, starts, roots):
            block = self._at[first]
            block.order, block.loops = len(self.blocks), loops
            self.blocks.append(block)
            if rest or first in self._graph[first]:
                block.loops = (*loops, Loop(block, [self._at[at] for at in (first, *rest)]))
                self._order(set(rest), self._graph[first], block.loops)


def _without_effect(step: Step) -> Step:
    """What it would load is 0."""
    results = {name: value or literal(0) for name, value in step.meaning.results.items()}
    return replace(step, effect=None, meaning=step.meaning._replace(results={**results}))


def _with_member_masks(instructions: list[Instruction]) -> list[Instruction]:
    """After WARPSYNC.EXCLUSIVE each set of lanes runs by itself, so REDUX gets its mask."""
    return instructions[:1] + [
        replace(i, operands=i.operands + last.operands)
        if last.has("EXCLUSIVE") and i.opcode.endswith("REDUX")
        else i
        for last, i in pairwise(instructions)
    ]


def _only_spills(instructions: list[Instruction]) -> bool:
    """Whether local memory is one frame of whole words at fixed places, like more registers."""
    frames = sum(i.operands[:1] == ("R1",) and "R1" in i.operands[1:] for i in instructions)
    escapes = any("R1" in i.operands[1:] and i.operands[0] != "R1" for i in instructions)
    accesses = (i for i in instructions if i.opcode in ("LDL", "STL"))
    return frames <= 1 and not escapes and all(map(_slots, accesses))


def _slots(i: Instruction) -> list[str]:
    found = _STACK_SLOT.fullmatch(i.operands[i.opcode == "LDL"])
    words = range(size_of(i) // 4)
    return [f"stack{int(found[1] or '0', 0) // 4 + at}" for at in words] if found else []


def _spill(i: Instruction) -> Meaning:
    slots = enumerate(_slots(i))
    if i.opcode == "STL":
        return Meaning({slot: word(following(i.operands[1], at)) for at, slot in slots})
    return Meaning({following(i.operands[0], at): register(slot) for at, slot in slots})
