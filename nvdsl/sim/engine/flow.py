"""A function's control-flow graph, in the order that lets diverged lanes meet again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nvdsl.errors import KernelError
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.memory.layout import Range
from nvdsl.sim.ptx.scalars import Array, Scalar
from nvdsl.sim.ptx.sites import Site
from nvdsl.sim.ptx.syntax import Function, Variable

Reader = Callable[[Group], Array]
Writer = Callable[[Group, Array], None]
Run = Callable[[Group], None]
#: Gives the marks of undefined bits that an instruction is about to write, by register.
Rule = Callable[[Group], dict[int, Array]]


class Gate(NamedTuple):
    """A step that blocks lanes, such as a barrier's wait."""

    #: A mask of the lanes that may, or None for all.
    ready: Callable[[Group], Array | None]
    #: The report if they never can.
    explain: Callable[[Group], KernelError]
    #: Hardware would most likely let them through, so a lenient run may too.
    yields: bool = False


def _only_gathering(g: Group) -> KernelError:
    return g.batch.error("deadlock", "this thread is at a breakpoint", "", g.ids[0])


#: Holds lanes only while others are on their way there, which the scheduler alone knows.
GATHER = Gate(lambda g: None, _only_gathering)


@dataclass(eq=False)
class Jump:
    targets: list[int]
    #: Gives each lane's index into `targets`; a predicate counts as 0 or 1.
    choose: Reader | None = None


@dataclass(eq=False)
class Call:
    #: The routines that the lanes call, each with a mask, or None for all lanes.
    callees: Callable[[Group], list[tuple[Routine, Array | None]]]
    #: Each is given the caller's group and the callee's.
    pass_arguments: Callable[[Group, Group], None]
    take_results: Callable[[Group, Group], None]


class Return(NamedTuple):
    #: Ends the thread, rather than the call.
    exits: bool


class Bypass(NamedTuple):
    """Where `applies`, the value of `decider` keeps `register` out of an instruction's result."""

    register: int
    decider: int
    applies: Reader


@dataclass(eq=False, slots=True)
class Step:
    """One instruction, or one part of an instruction that waits."""

    site: Site
    action: Run | Gate | Jump | Call | Return
    #: Sets of registers, a bit for each.
    uses: int = 0
    defines: int = 0
    guard: Reader | None = None
    #: Whether a profile counts it; only one step of an instruction is counted.
    counted: bool = True
    guard_register: int | None = None
    #: It only computes registers from registers of the same lane.
    is_pure: bool = False
    bypasses: tuple[Bypass, ...] = ()
    #: Registers whose undefined bits `rule` follows, or else the action itself.
    carried: int = 0
    rule: Rule | None = None
    #: The bytes that it reads of registers that are wider than their operand.
    widths: dict[int, int] = field(default_factory=dict)


class Operation(NamedTuple):
    run: Run
    site: Site
    guard: Reader | None
    #: Registers not needed afterwards. Dropping them keeps the working set in the CPU's cache.
    dead: tuple[int, ...]
    step: Step


@dataclass(eq=False)
class BasicBlock:
    steps: list[Step]
    successors: list[int] = field(default_factory=list)
    #: The registers that may be read before they are written, from here on.
    live: int = 0
    gate: Gate | None = None
    operations: list[Operation] = field(default_factory=list)
    end: Jump | Call | Return | None = None
    #: The last block of the outermost loop around this one, or else this one.
    loop_end: int = 0
    #: It ends by writing a flag, in a kernel that polls one.
    signals: bool = False


@dataclass(eq=False)
class Routine:
    """A function that is ready to run."""

    function: Function
    registers: list[Scalar]
    #: Where each local variable and call parameter lies in the frame.
    offsets: dict[Variable, int]
    stack: list[Range]
    stack_bytes: int
    stack_align: int
    blocks: list[BasicBlock] = field(default_factory=list)

    def polls(self) -> bool:
        """Whether a loop loads a flag."""
        return any(
            step.site.polls
            for index, block in enumerate(self.blocks)
            if block.loop_end > index or min(block.successors, default=index + 1) <= index
            for step in block.steps
        )

    def sites_after(self, start: int) -> set[Site]:
        """The instructions that follow a block, once any loop around it is over."""
        end = self.blocks[start].loop_end
        later = (self.blocks[index] for index in self.reachable(start) if index > end)
        return {step.site for block in later for step in block.steps}

    def reachable(self, start: int) -> set[int]:
        seen, pending = {start}, [start]
        while pending:
            fresh = set(self.blocks[pending.pop()].successors) - seen
            seen |= fresh
            pending += fresh
        return seen

    def selection(self, start: int) -> tuple[int, int] | None:
        """If the arms of a block's branch only compute registers: where they meet, and which."""
        pending, seen, defined = set(self.blocks[start].successors), set(), 0
        while len(pending) > 1:
            seen.add(index := min(pending))
            steps = self.blocks[index].steps
            if index <= start or not all(x.is_pure or isinstance(x.action, Jump) for x in steps):
                return None
            for step in steps:
                defined |= step.defines
            pending = (pending | set(self.blocks[index].successors)) - seen
        if not pending or (join := pending.pop()) <= start or not defined:
            return None
        return join, defined & self.blocks[join].live

    def leads_to(self, start: int, stop: int) -> bool:
        """Whether one block can follow another without going round a loop."""
        reached = {start}
        for index in range(start, stop):
            if index in reached:
                reached.update(each for each in self.blocks[index].successors if each > index)
        return stop in reached


def build_blocks(steps: list[Step]) -> list[BasicBlock]:
    """Orders the basic blocks. Jumps give indices in `steps`, whose last must be a `Return`."""
    leaders = {0}
    for index, step in enumerate(steps):
        if isinstance(step.action, Gate):
            leaders.add(index)
        elif step.site.signals or isinstance(step.action, Jump | Call | Return):
            leaders.add(index + 1)
            leaders.update(step.action.targets if isinstance(step.action, Jump) else ())
    starts = sorted(leaders | {len(steps)})
    blocks = {}
    for start, stop in pairwise(starts):
        blocks[start] = block = BasicBlock(steps[start:stop])
        first, last = block.steps[0].action, block.steps[-1].action
        block.gate = first if isinstance(first, Gate) else None
        block.end = last if isinstance(last, Jump | Call | Return) else None
        if not isinstance(last, Return):
            block.successors = last.targets if isinstance(last, Jump) else [stop]

    graph = {start: block.successors for start, block in blocks.items()}
    order: list[int] = []
    for component in components(graph, set(graph), [0]):
        order += _nested_order(graph, component)
        for start in component:
            blocks[start].loop_end = len(order) - 1
    rank = {start: position for position, start in enumerate(order)}
    ordered = [blocks[start] for start in order]
    for block in ordered:
        block.successors = [rank[start] for start in block.successors]
    _find_live_registers(ordered)
    return ordered


def _nested_order(graph: dict[int, list[int]], component: list[int]) -> list[int]:
    """Orders a loop so that each inner loop is contiguous and comes before its exits."""
    order, pending = [], [component]
    while pending:
        head, *rest = pending.pop()
        order.append(head)
        pending += reversed(components(graph, set(rest), graph[head]))
    return order


def components(graph: dict[int, list[int]], nodes: set[int], roots: list[int]) -> list[list[int]]:
    """Tarjan's strongly connected components, in topological order, each with its entry first."""
    found: list[list[int]] = []
    stack: list[int] = []
    position: dict[int, int] = {}
    low: dict[int, int] = {}
    # Later code is visited first so that, other things being equal, it is ordered last.
    path: list[tuple[int, Iterator[int]]] = [(-1, iter(sorted(roots, reverse=True)))]
    while path:
        node, successors = path[-1]
        following = next((each for each in successors if each in nodes), None)
        if following is None:
            path.pop()
            if path and low[node] == position[node]:
                found.append(stack[position[node] :])
                del stack[position[node] :]
                nodes.difference_update(found[-1])
            elif path:
                low[path[-1][0]] = min(low[path[-1][0]], low[node])
        elif following in position:
            low[node] = min(low[node], position[following])
        else:
            position[following] = low[following] = len(stack)
            stack.append(following)
            path.append((following, iter(sorted(graph[following], reverse=True))))
    return found[::-1]


def _find_live_registers(blocks: list[BasicBlock]) -> None:
    def live_after(block: BasicBlock) -> int:
        live = 0
        for successor in block.successors:
            live |= blocks[successor].live
        return live

    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            live = live_after(block)
            for step in reversed(block.steps):
                live = _live_before(step, live)
            changed |= live != block.live
            block.live = live
    for block in blocks:
        live = live_after(block)
        for step in reversed(block.steps):
            if callable(step.action):
                dead = tuple(members((step.uses | step.defines) & ~live))
                block.operations.append(Operation(step.action, step.site, step.guard, dead, step))
            live = _live_before(step, live)
        block.operations.reverse()


def _live_before(step: Step, live: int) -> int:
    return (live if step.guard else live & ~step.defines) | step.uses


def members(registers: int) -> Iterator[int]:
    while registers:
        index = registers.bit_length() - 1
        yield index
        registers ^= 1 << index
