"""The backward slice of a kernel: the instructions that its branches and addresses depend on.

In a GEMM that is a few integer instructions, so a trace never multiplies a matrix.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from nvdsl.estimator.sass.effects import GENERIC
from nvdsl.estimator.sass.flow import BasicBlock, Program, Step
from nvdsl.estimator.sass.forks import fork_of, usual_way
from nvdsl.estimator.sass.operands import Source, is_predicate


class Task(NamedTuple):
    """What a trace does at one instruction."""

    step: Step
    #: The results that something needs, and all the registers that they are made from.
    results: tuple[tuple[str, Source | None], ...]
    sources: frozenset[str]
    #: Whether it reads memory for those results, or changes memory that the slice reads.
    moves_data: bool
    is_observed: bool
    #: The results whose old values nothing needs, even where its guard is false.
    replaces: frozenset[str] = frozenset()


class Slice:
    def __init__(
        self,
        program: Program,
        observes: Callable[[Step], bool],
        decides: Callable[[BasicBlock], bool] = lambda branch: True,
    ) -> None:
        self.program, self._observes, self._decides = program, observes, decides
        self.live: dict[BasicBlock, frozenset[str]] = dict.fromkeys(program.blocks, frozenset())
        self.live[program.end] = frozenset()
        self.tasks: dict[BasicBlock, list[Task]] = {}
        #: The state spaces that it reads, and whose stores it must therefore follow.
        self.spaces: set[str] = set()
        #: Whether it reads global memory, if only through the read-only cache.
        self.reads_arrays = False
        self.fork = functools.cache(functools.partial(fork_of, program))
        self.usual_ways = {
            x: way for x in program.blocks if (way := usual_way(program, x)) is not None
        }
        #: The branches that always go their usual way, since nothing needs the other's results.
        self.settled = dict(self.usual_ways)
        windows = any("SR_SWINHI" in step.instruction.operands for step in program.steps)
        self._generic = {"global", *["shared"] * windows, *["local"] * (not program.only_spills)}
        followed = None
        while followed != self.spaces:
            followed = set(self.spaces)
            self._solve()

    @property
    def communicates(self) -> bool:
        """Whether warps must be traced in the order that their barriers give."""
        return "shared" in self.spaces

    def _solve(self) -> None:
        seen: dict[BasicBlock, tuple[frozenset[str], bool]] = {}
        changed = True
        while changed:
            changed = False
            for block in reversed(self.program.blocks):
                after = [*block.successors, *block.returns_to, *filter(None, [block.callee])]
                if block in self.settled:
                    fork = self.fork(block)
                    if fork.join and fork.written & self.live[fork.join]:
                        del self.settled[block]
                    else:
                        after = [block.successors[self.settled[block]]]
                live = frozenset().union(*(self.live[each] for each in after))
                if seen.get(block) != (state := (live, block in self.settled)):
                    seen[block], changed = state, True
                    self.live[block] = self._live_before(block, live)

    def _live_before(self, block: BasicBlock, after: frozenset[str]) -> frozenset[str]:
        """ptxas reuses registers, so one that is needed only under a guard is marked with it."""
        needed: dict[str, str | None] = dict.fromkeys(after)
        if block.choice and block not in self.settled and self._decides(block):
            needed.update(dict.fromkeys(block.choice.registers))
        tasks = []
        for step in reversed(block.steps):
            guard = step.instruction.guard
            opposite = guard and (guard[1:] if guard[0] == "!" else f"!{guard}")
            if guard in ("!PT", "!UPT"):
                continue
            written = step.meaning.results
            if any(map(is_predicate, written)):
                stale = [x for x, when in needed.items() if when and when.lstrip("!") in written]
                needed.update(dict.fromkeys(stale))
            results = [x for x in written if x in needed and not (guard and needed[x] == opposite)]
            uses = [needed[name] for name in results]
            for name in results:
                if guard is None or needed[name] == guard:
                    del needed[name]
                elif needed[name] is None:
                    needed[name] = opposite
            if task := self._task(step, results):
                tasks.append(task._replace(replaces=frozenset(results).difference(needed)))
                is_local = not (task.is_observed or task.moves_data or step.meaning.hidden)
                when = guard or (uses[0] if is_local and len(set(uses)) == 1 else None)
                for name in self._operands(task):
                    needed[name] = when if needed.get(name, when) == when else None
                needed.update(dict.fromkeys(step.guard.registers if step.guard else ()))
        self.tasks[block] = tasks[::-1]
        return frozenset(needed)

    def _task(self, step: Step, names: list[str]) -> Task | None:
        i, effect = step.instruction, step.effect
        results = tuple((name, step.meaning.results[name]) for name in names)
        sources = [source for _, source in results if source]
        moved: list[Source] = []
        observed = effect is not None and self._observes(step)
        if effect:
            spaces = self._generic if i.opcode in GENERIC else {effect.kind}
            spaces = {"global"} if effect.kind == "tma" else spaces
            is_access = effect.kind in ("global", "shared", "local") and i.opcode != "LDSM"
            reads = is_access and len(sources) < len(results)
            if reads or (i.opcode == "LDGSTS" and self.communicates):
                # No kernel writes what it loads through the read-only cache.
                self.spaces |= set() if i.has("CONSTANT") else spaces
                self.reads_arrays |= "global" in spaces
            if effect.destination and self.communicates:
                moved += [effect.destination, *effect.operands.values()]
            if reads or (effect.writes and spaces & self.spaces):
                # Global memory only forgets what is overwritten.
                keeps = reads or spaces & self.spaces != {"global"}
                moved += [*effect.operands.values(), *(effect.data if keeps else ())]
            syncs = effect.kind in ("mbarrier", "barrier") or i.opcode.startswith("UCGABAR")
            observed |= self.communicates and syncs
        if not (results or moved or observed):
            return None
        registers = frozenset(name for source in sources + moved for name in source.registers)
        return Task(step, results, registers, bool(moved), observed)

    def _operands(self, task: Task) -> set[str]:
        effect = task.step.effect
        is_read = effect and task.is_observed and effect.kind != "local"
        observed = effect.operands.values() if effect and is_read else ()
        return {*task.sources, *(name for source in observed for name in source.registers)}
