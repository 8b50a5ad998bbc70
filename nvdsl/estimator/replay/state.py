"""The warps, blocks, units and events of a replay."""

from __future__ import annotations

import heapq
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from nvdsl.estimator.replay.segments import PIPES
from nvdsl.estimator.sass.effects import RANK_SHIFT
from nvdsl.estimator.sass.flow import Step
from nvdsl.estimator.sass.listing import SCOREBOARDS

SCHEDULERS = 4
#: Each SM's units follow its schedulers' pipes. The LSU's queue is apart from the array's, which
#: wgmma and tcgen05 also read.
SM_UNITS = (
    "lsu",
    "shared",
    "tma",
    "reads",
    "writes",
    "l2",
    "dram",
    "dram reads",
    "atomics",
    "dispatch",
)
LSU, SHARED, TMA, READS, WRITES, L2, DRAM, DRAM_READS, ATOMICS, DISPATCH = range(
    SCHEDULERS * len(PIPES), SCHEDULERS * len(PIPES) + len(SM_UNITS)
)
UNITS_PER_SM = DISPATCH + 1
ISSUE, TENSOR = PIPES.index("issue"), PIPES.index("tensor")


class Cause(NamedTuple):
    """What a warp may wait for, and the instruction that started it."""

    awaited: str
    origin: Step | None = None


class Op(NamedTuple):
    """A segment, with what its first instruction did on one visit."""

    waits: tuple[int, ...]
    action: Action | None
    detail: Any
    cycles: float
    pipes: tuple[tuple[int, float], ...]
    step: Step
    flops: float
    #: The reads of its busier register bank.
    reads: float


@dataclass(eq=False, slots=True)
class Barrier:
    """A named barrier, a cluster's barrier or an mbarrier."""

    expected: int = 0
    arrived: int = 0
    pending_bytes: int = 0
    phase: int = 0
    #: When waiters see the last phase's end, and what ended it.
    seen_at: float = 0
    cause: Cause = field(default=Cause("a barrier"))
    waiters: list[tuple[Warp, Op, float]] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Block:
    cluster: Cluster
    live_warps: int
    #: The first of its SM's units.
    sm: int
    named: dict[int, Barrier] = field(default_factory=lambda: defaultdict(Barrier))
    mbarriers: dict[int, Barrier] = field(default_factory=lambda: defaultdict(Barrier))

    @property
    def pair(self) -> list[Block]:
        """The leader and the follower, of which it is one."""
        leader = self.sm // UNITS_PER_SM & ~1
        return self.cluster.blocks[leader : leader + 2]


@dataclass(eq=False, slots=True)
class Cluster:
    #: Which of the places for a block on each SM it has.
    slot: int
    blocks: list[Block] = field(default_factory=list)
    barrier: Barrier = field(default_factory=Barrier)


@dataclass(eq=False, slots=True)
class Warp:
    block: Block
    role: str
    path: array[int]
    #: The first of its scheduler's pipes.
    scheduler: int
    #: Its name on the timeline, if it is shown.
    track: str | None
    #: The next visit of its path, and what is left of the present one, last first.
    position: int = 0
    ops: list[Op] = field(default_factory=list)
    #: Whether the last of those has had its wait and its action.
    is_resuming: bool = False
    scoreboards: list[float] = field(default_factory=lambda: [0.0] * SCOREBOARDS)
    causes: list[Cause] = field(default_factory=lambda: [Cause("memory")] * SCOREBOARDS)
    #: By kind of asynchronous work: when that issued so far ends, and the committed groups' ends.
    issued: dict[str, tuple[float, Cause]] = field(default_factory=dict)
    groups: dict[int | str, deque[tuple[float, Cause]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=64))
    )
    #: The phase in which it last arrived at each barrier.
    arrived_in: dict[Barrier, int] = field(default_factory=dict)
    #: The bytes that it has told an mbarrier to expect, and not yet asked for.
    expected_bytes: int = 0
    #: When its last store is done.
    stored_at: float = 0

    def hold(self, step: Step, read: float, written: float, cause: Cause) -> None:
        """Sets an instruction's scoreboards until it has read its sources, and until it is done."""
        i = step.instruction
        for scoreboard, until in ((i.read_scoreboard, read), (i.write_scoreboard, written)):
            if scoreboard is not None and until > self.scoreboards[scoreboard]:
                self.scoreboards[scoreboard], self.causes[scoreboard] = until, cause
        if i.write_scoreboard is not None:
            self.groups[i.write_scoreboard].append((written, cause))

    def issue(self, kind: str, done: float, cause: Cause) -> None:
        if kind not in self.issued or done > self.issued[kind][0]:
            self.issued[kind] = done, cause

    def block_at(self, address: int) -> Block:
        """The block that a shared::cluster address lies in."""
        blocks = self.block.cluster.blocks
        return blocks[(address >> RANK_SHIFT) % len(blocks)]


#: Gives the time at which the warp goes on, or None if something will wake it.
Action = Callable[[Warp, Op, float], float | None]
#: A warp to run, or something that arrives.
Event = Warp | Callable[[], None]


class Events:
    def __init__(self) -> None:
        self.queue: list[tuple[float, int, Event]] = []
        self._order = count()

    def add(self, when: float, event: Event) -> None:
        heapq.heappush(self.queue, (when, next(self._order), event))

    def in_order(self) -> Iterator[tuple[float, Event]]:
        while self.queue:
            when, _, event = heapq.heappop(self.queue)
            yield when, event
