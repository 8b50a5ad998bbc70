"""What lies between a branch and the place where its arms meet, for when its data is not known."""

from __future__ import annotations

import re
from typing import NamedTuple

from nvdsl.estimator.sass.flow import BasicBlock, Program

#: Division and roots call these for subnormals and infinities, and f64 sines for huge angles.
_SLOW_PATH = re.compile(r"slowpath|mediumpath|_f64_full")
#: From here up, libdevice's f32 sines reduce their angle by a loop over a table.
_HUGE_ANGLE = "105615"
#: Instructions, in all the arms. The pieces of a function such as tanh or pow have fewer.
_SHORT = 128


class Fork(NamedTuple):
    #: None if the arms never meet.
    join: BasicBlock | None
    #: The registers that the arms write, which depend on the way that was taken.
    written: frozenset[str]
    #: Whether the arms are a little arithmetic, and nothing else.
    is_short: bool


def fork_of(program: Program, branch: BasicBlock) -> Fork:
    """Blocks are in topological order, so the arms meet when one block is left to walk."""

    def position(block: BasicBlock) -> float:
        is_behind = block.order <= branch.order
        return max(x.order for x in block.loops[-1].blocks) + 0.5 if is_behind else block.order

    pending = {way for way in branch.successors if not _traps(way)}
    arms, is_plain = set[BasicBlock](), not branch.callee
    while True:
        is_plain &= program.end not in pending
        pending -= {program.end, *arms}
        if len(pending) <= 1:
            break
        arms.add(block := min(pending, key=position))
        pending.update(block.successors)
    counted = [block for block in arms if not _calls_slow_path(block)]
    steps = [step for block in counted for step in block.steps]
    is_plain &= all(x.loops == branch.loops and not x.callee and x is not branch for x in counted)
    is_plain &= all(step.effect is None and step.instruction.opcode != "CALL" for step in steps)
    is_plain &= not any(step.instruction.opcode.endswith("MMA") for step in steps)
    called = [each.callee for each in (branch, *arms) if each.callee]
    for entry in called:
        arms.update(program.functions[entry])
        called += {x.callee for x in program.functions[entry] if x.callee} - {*called}
    written = {name for block in arms for step in block.steps for name in step.meaning.results}
    return Fork(
        next(iter(pending), None), frozenset(written - {"R1"}), is_plain and len(steps) <= _SHORT
    )


def usual_way(program: Program, branch: BasicBlock) -> int | None:
    """Of two ways, the one that avoids a trap or a math function's slow path."""
    if len(branch.successors) != 2 or not branch.choice:
        return None
    rare = [_traps(way) or _calls_slow_path(way) for way in branch.successors]
    if branch.last.opcode == "BPT" or any(rare):
        return int(rare[0])
    (flag, *others), guard = branch.choice.registers or ("",), branch.last.guard
    for step in reversed(program.steps[: branch.steps[-1].site] if guard and not others else ()):
        if flag in step.meaning.results:
            test = step.instruction
            if test.opcode == "FSETP" and test.operands[3:] == (_HUGE_ANGLE, "PT"):
                return int(test.modifiers[0].startswith("G") != (guard == flag))
            break
    return None


def _calls_slow_path(block: BasicBlock) -> bool:
    return bool(block.callee and _SLOW_PATH.search(block.last.targets[0]))


def _traps(block: BasicBlock) -> bool:
    while block.steps and not block.choice:
        calls_trap = block.callee and block.callee.last.opcode == "BPT" and not block.callee.choice
        if block.last.opcode == "BPT" or calls_trap or _fails_assertion(block):
            return True
        if block.successors[0].order <= block.order:
            break
        block = block.successors[0]
    return False


def _fails_assertion(block: BasicBlock) -> bool:
    """Of the driver's functions only __assertfail has a fifth argument, which is always 1."""
    values = {x: value for step in block.steps for x, value in step.meaning.results.items()}
    is_set = all((value := values.get(x)) and not value.registers for x in ("R12", "R13"))
    return block.last.opcode == "CALL" and block.last.has("ABS") and is_set
