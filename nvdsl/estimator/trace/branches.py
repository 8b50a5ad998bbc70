"""Sends threads their ways at the end of a basic block, by a guess if its data is not known."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nvdsl.errors import EstimateError
from nvdsl.estimator.sass.flow import INSTRUCTION_BYTES, BasicBlock
from nvdsl.estimator.sass.operands import LANES, Value, narrow, select, size, some
from nvdsl.estimator.trace.groups import Group
from nvdsl.estimator.trace.interpreter import Interpreter

_MAX_CALL_DEPTH = 64


class Branches:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._code = interpreter, interpreter.code
        #: The branches that were guessed, by where their arms meet. Each has a hidden register,
        #: which is unknown in the threads that guessed.
        self._guessed: dict[BasicBlock, dict[str, BasicBlock]] = defaultdict(dict)

    def join(self, g: Group, block: BasicBlock) -> None:
        """What the arms of a guessed branch write is not known after them."""
        for marker, branch in self._guessed.get(block, {}).items():
            g.values.pop(marker, None)
            if (lanes := g.unknown.pop(marker, False)) is not False:
                for name in self._code.fork(branch).written & self._code.live[block]:
                    g.write(name, g.values[name], True, lanes)

    def split(self, g: Group, block: BasicBlock) -> list[tuple[Group, BasicBlock]]:
        i, ways = block.last, block.ways
        if i.opcode == "RET" and g.stack:
            ways = [*ways[:-1], g.stack[-1].successors[0]]
        elif i.opcode == "CALL" and not block.callee:
            guess = "a call through a pointer, or of printf or malloc, takes no time"
            self._interpreter.assume(guess, block.steps[-1])
        choice = self._choice(g, block, ways) if block.choice else 0
        if isinstance(choice, np.ndarray):
            masks = [((choice == at) & g.mask, way) for at, way in enumerate(ways)]
            masks = [(mask, way) for mask, way in masks if mask.any()]
            self._interpreter.meter.lanes += size(choice) * len(ways)
            parts = [(g, masks[0][1])]
            if len(masks) > 1:
                parts = [(g.part(x, self._code.live[way]), way) for x, way in masks if way.steps]
                self._interpreter.meter.add_copy(g)
        else:
            parts = [(g, ways[choice])]
        for part, way in parts:
            if way is block.callee:
                part.stack = (*part.stack, block)
                if len(part.stack) > _MAX_CALL_DEPTH:
                    raise EstimateError(
                        f"`{g.inputs.name}` cannot be estimated: this recursion goes more "
                        f"than {_MAX_CALL_DEPTH} calls deep, or its end depends on unknown data",
                        "Pass arrays that hold real data, or estimate a smaller problem.",
                        i.place,
                    )
            elif i.opcode == "RET" and way is ways[-1]:
                part.stack = part.stack[:-1]
        return parts

    def _choice(self, g: Group, block: BasicBlock, ways: list[BasicBlock]) -> Value:
        assert block.choice
        if block in self._code.settled:
            return self._code.settled[block]
        choice = block.choice.read(g)
        if block.last.opcode.startswith("BRX"):
            starts = [each.steps[0].site * INSTRUCTION_BYTES for each in ways]
            choice = sum((choice == x) * at for at, x in enumerate(starts) if x not in starts[:at])
        if (hidden := g.hidden(block.choice.registers)) is not False:
            choice = narrow(select(hidden, self._guess(g, block, ways, hidden), choice))
        if block.last.has("ANY") and np.ndim(choice):
            return (choice & g.mask).any(axis=2, keepdims=True)
        return choice

    def _guess(self, g: Group, block: BasicBlock, ways: list[BasicBlock], hidden: Value) -> Value:
        step, usual = block.steps[-1], self._code.usual_ways.get(block)
        leaves = [bool(block.loops) and block.loops[-1] not in way.loops for way in ways]
        if any(leaves) and usual is None and not block.callee:
            if not self._interpreter.data.polls(block.loops[-1]):
                raise EstimateError(
                    f"`{g.inputs.name}` cannot be estimated: how long this loop runs "
                    "depends on data that an estimate does not have, such as an nv.empty array's, "
                    "a kernel's results, the clock, or the result of a rare instruction",
                    "Pass arrays that hold real data, and estimate this launch by itself.",
                    block.last.place,
                )
            self._interpreter.assume("a wait for another thread's write takes one try", step)
            return leaves.index(True)
        fork, marker = self._code.fork(block), f"@guess{step.site}"
        if fork.join:
            self._guessed[fork.join][marker] = block
            g.write(marker, 0, hidden | g.unknown.get(marker, False), True)
        if usual is not None:
            return usual
        if not fork.is_short:
            self._interpreter.assume("a branch on unknown data runs its first arm", step)
            return 0
        # A warp's data differ, so it runs both pieces of a function such as tanh.
        return LANES % 2 if some(g.mask & (LANES % 2 == 1)) and len(ways) == 2 else 0
