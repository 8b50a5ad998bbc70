"""The races of a program, by brute force from chapter 8 of the PTX manual.

Each operation of each thread is an event, and keeps the set of all events that precede it in
causality order, as the bits of an integer. Every conflicting pair is then tested, in every order
that the program's flags and locks allow.

Two things are left open, so there is a strict reading and a lenient one:

- A thread that spins may, or may not, see the values before the one that it waits for.
- CUTLASS relies on more than PTX promises: that an arrival which does not synchronise still orders
  reads and finished copies, and that `cp.async` needs no proxy fence. Nor does PTX say that a
  cluster's barrier may stand within a pattern, as below.

In both, as in every TMA pipeline, a thread's read needs no proxy fence before a copy overwrites it.
And as in CUDA's samples, a barrier of a warp or a block may stand between the two halves of a
release or acquire pattern, which are then a fence in one thread and an access in another.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations
from operator import or_
from typing import NamedTuple

from tests.race_fuzz.statements import CELL, Place, Statement

RELEASES = ("release", "acq_rel")
ACQUIRES = ("acquire", "acq_rel")
ARRIVALS = ("bar.sync", "bar.arrive", "bar.warp.sync", "cluster.arrive", "arrive", "expect")
WAITS = ("bar.sync", "bar.warp.sync", "cluster.wait", "try_wait")
SPINS = ("spin", "lock")
FLAG_WRITES = ("st", "red", "atom.add", "atom.exch", "lock")


class Hang(Exception):
    pass


class Verdict(NamedTuple):
    #: Whether every execution has a race, however the manual is read.
    certain: bool
    #: The pairs of statements that race in some execution, by some reading.
    possible: set[frozenset[int]]


@dataclass(eq=False)
class Event:
    bit: int
    thread: int
    number: int
    statement: Statement
    place: Place | None
    before: int
    writes: bool = False
    #: The copy that makes it, if any: "cp.async" or "bulk".
    engine: str = ""
    #: The writes that precede it in observation order (8.9.2).
    observed: list["Event"] = field(default_factory=list)
    observed_bits: int = 0
    #: The first operations of the release patterns that this write ends (8.8).
    heads: list["Event"] = field(default_factory=list)

    @property
    def closure(self):
        """What precedes all that follows it. 8.9.5: an observed write need not precede the read."""
        return self.before | self.bit | self.observed_bits


@dataclass
class Thread:
    #: What is left of its program, last first: each is a number, a statement and what to do.
    todo: list[tuple[int, Statement, str]] = field(default_factory=list)
    before: int = 0
    releases: list[Event] = field(default_factory=list)
    strong_reads: list[Event] = field(default_factory=list)
    #: The releasing fences and the strong reads of the threads that it has met at barriers.
    met_fences: frozenset[Event] = frozenset()
    met_reads: frozenset[Event] = frozenset()
    #: By engine, its copies' events in groups. The last group is not yet committed.
    groups: dict[str, list[list[Event]]] = field(default_factory=lambda: defaultdict(lambda: [[]]))


def _union(sets):
    return reduce(or_, sets, 0)


class Execution:
    def __init__(self, program, lenient):
        self.shape, self.lenient = program.shape, lenient
        self.threads = defaultdict(Thread)
        self.events, self.proxy_fences, self.thread_writes = [], [], 0
        self.values, self.last_write = Counter(), {}
        #: By barrier and phase, the arrivals so far and how many there are to be.
        self.arrivals, self.expected = defaultdict(list), Counter()
        #: The order of the writes to flags that have several.
        self.history = []
        #: The threads of a block all learn the same from a barrier, so it is worked out once.
        self.awaited, self.acquired = {}, {}
        #: By barrier, the releasing fences and strong reads before it.
        self.halves = defaultdict(lambda: (frozenset(), frozenset()))
        awaited, written = set(), Counter()
        for number, statement in reversed(list(enumerate(program.statements))):
            op = statement.op
            steps = ["wait"] * (op in WAITS) + ["arrive"] * (op in ARRIVALS) or [op]
            for thread, place in statement.at.items():
                self.threads[thread].todo += [(number, statement, each) for each in steps]
                if op in (*ARRIVALS, "cp.async.arrive", "bulk.load"):
                    self.expected[statement.mbarrier or place, statement.value] += 1
                awaited.update([place] * (op in SPINS or op.startswith("atom")))
                written[place] += op in FLAG_WRITES
        self.contended = {place for place in awaited if written[place] > 1}

    def ready(self, thread):
        _, statement, step = self.threads[thread].todo[-1]
        place = statement.at[thread]
        if step == "wait":
            phase = place, statement.value
            return len(self.arrivals[phase]) == self.expected[phase] > 0
        return step not in SPINS or self.values[place] == statement.value

    def run(self, choices):
        """Follows `choices` where the order of threads matters. Gives the next, if any are left."""
        choices = list(choices)
        while True:
            contenders, moved = [], False
            for thread, state in self.threads.items():
                while state.todo and self.ready(thread):
                    _, statement, step = state.todo[-1]
                    if step in FLAG_WRITES and statement.at[thread] in self.contended:
                        contenders.append(thread)
                        break
                    self.step(thread, *state.todo.pop())
                    moved = True
            if moved:
                continue
            if not contenders and any(each.todo for each in self.threads.values()):
                raise Hang
            if not contenders or not choices:
                return contenders
            self.contend(choices.pop(0))

    def contend(self, thread):
        number, statement, _ = self.threads[thread].todo[-1]
        place = statement.at[thread]
        for other, state in self.threads.items():
            if self.lenient and other != thread and state.todo and state.todo[-1][2] in SPINS:
                theirs, spin, step = state.todo[-1]
                if spin.at[other] == place and not self.ready(other):
                    self.access(other, theirs, spin, self.values[place] if step == "lock" else None)
        self.history.append((place, number, thread))
        self.step(thread, *self.threads[thread].todo.pop())

    def event(self, thread, number, statement, place=None, writes=False, engine=""):
        state, bit = self.threads[thread], 1 << len(self.events)
        event = Event(bit, thread, number, statement, place, state.before, writes, engine)
        self.events.append(event)
        if not engine:
            state.before |= bit
        return event

    def morally_strong(self, first, second):
        """8.7: both are strong, and each one's scope includes the other's thread."""
        threads = first.thread, second.thread
        return all(
            each.statement.order and self.shape.within(each.statement.scope, threads)
            for each in (first, second)
        )

    def release(self, event):
        state = self.threads[event.thread]
        if event.statement.order in RELEASES:
            state.releases.append(event)
        event.heads = [each for each in state.releases if each.place in (None, event.place)]
        event.heads += state.met_fences

    def acquire(self, event):
        """8.9.4: the release patterns that this thread's reads observe synchronise with `event`."""
        state = self.threads[event.thread]
        reads = [*state.strong_reads, *(() if event.place else state.met_reads)]
        for read in reads if event.statement.order in ACQUIRES else ():
            if read.observed and event.place in (None, read.place):
                key = id(read.observed), self.shape.unit("cta", event.thread), event.statement.scope
                if key not in self.acquired:
                    heads = (head for write in read.observed for head in write.heads)
                    self.acquired[key] = _union(
                        x.closure for x in heads if self.morally_strong(x, event)
                    )
                event.before |= self.acquired[key]
        state.before |= event.before

    def access(self, thread, number, statement, stored):
        op, place = statement.op, statement.at[thread]
        event = self.event(thread, number, statement, place, writes=stored is not None)
        source = self.last_write.get(place)
        if op != "st" and source and self.morally_strong(source, event):
            event.observed = [source, *source.observed]
        if op not in ("st", "red"):
            event.observed_bits = _union(each.bit for each in event.observed)
            self.threads[thread].strong_reads.append(event)
            self.acquire(event)
            self.threads[thread].before |= event.closure
        if event.writes:
            self.release(event)
            self.thread_writes |= event.bit
            self.values[place], self.last_write[place] = stored, event

    def step(self, thread, number, statement, step):
        state, place, value = self.threads[thread], statement.at[thread], statement.value
        engine, _, action = step.rpartition(".")
        if step in ("ld", "spin"):
            self.access(thread, number, statement, None)
        elif step in FLAG_WRITES:
            total = self.values[place] + value
            stored = {"lock": 1, "red": total, "atom.add": total}.get(step, value)
            self.access(thread, number, statement, stored)
        elif step == "fence":
            self.acquire(event := self.event(thread, number, statement))
            self.release(event)
        elif step == "fence.proxy":
            self.proxy_fences.append(self.event(thread, number, statement))
        elif step == "arrive":
            self.release(event := self.event(thread, number, statement, place))
            self.arrivals[place, value].append((event, 0))
            if self.passes_halves(statement):
                self.pass_halves(state, place)
        elif step == "wait":
            if self.passes_halves(statement):
                fences, reads = self.halves[place]
                state.met_fences |= fences
                state.met_reads |= reads
            self.wait(self.event(thread, number, statement, place))
        elif action in ("load", "store"):
            read = self.event(thread, number, statement, statement.source[thread], False, engine)
            write = self.event(thread, number, statement, place, True, engine)
            if statement.mbarrier:
                self.arrivals[statement.mbarrier, value].append((write, read.bit | write.bit))
            else:
                state.groups[engine][-1] += [read, write]
        elif action == "arrive":
            copies = sum(each.bit for group in state.groups[engine] for each in group)
            event = self.event(thread, number, statement, place, engine=engine)
            self.arrivals[place, value].append((event, copies))
        elif action == "commit":
            state.groups[engine].append([])
        else:
            for group in state.groups[engine][: -1 - value]:
                state.before |= sum(x.bit for x in group if action == "wait" or not x.writes)

    def passes_halves(self, statement):
        return statement.op.startswith(("bar.", "cluster.") if self.lenient else "bar.")

    def pass_halves(self, state, barrier):
        fences, reads = self.halves[barrier]
        own_fences = (each for each in state.releases if not each.place)
        own_reads = (x for x in state.strong_reads if not x.statement.op.startswith("bar."))
        self.halves[barrier] = (
            fences.union(state.met_fences, own_fences),
            reads.union(state.met_reads, own_reads),
        )

    def wait(self, event):
        key = event.number, event.place, self.shape.unit("cta", event.thread)
        if key not in self.awaited:
            self.awaited[key] = self.observed_by_wait(event)
        event.observed, done = self.awaited[key]
        event.before |= done
        self.threads[event.thread].strong_reads.append(event)
        self.acquire(event)

    def observed_by_wait(self, event):
        """An arrival is a write that the wait reads. A copy's releases only that copy (8.9.1)."""
        place, wait, observed, done = event.place, event.statement, [], 0
        phases = range(wait.value + 1) if place.space == "mbarrier" else [wait.value]
        for arrival, copies in (each for phase in phases for each in self.arrivals[place, phase]):
            if self.lenient:
                done |= copies | arrival.before & ~self.thread_writes
            if not arrival.engine:
                observed += [arrival] * self.morally_strong(arrival, event)
            elif wait.order in ACQUIRES and self.shape.within(
                wait.scope, (arrival.thread, event.thread)
            ):
                done |= copies
        return observed, done

    def ordered(self, first, second):
        if not second.before & first.bit:
            return False
        exempt = ("bulk", "cp.async") if self.lenient else ("bulk",)
        if second.engine != "bulk" or not first.writes or first.engine in exempt:
            return True
        return any(
            fence.before & first.bit
            and second.before & fence.bit
            and fence.statement.scope.partition("::")[0] in ("", first.place.space)
            for fence in self.proxy_fences
        )

    def races(self):
        """8.7.1: conflicting, not in causality order, and not morally strong."""
        cells = defaultdict(list)
        for event in self.events:
            if (place := event.place) and place.space in ("global", "shared"):
                cells[place._replace(offset=place.offset // CELL)].append(event)
        return {
            frozenset((first.number, second.number))
            for events in cells.values()
            for first, second in combinations(events, 2)
            if (first.writes or second.writes)
            and first.place.offset < second.place.offset + second.statement.size
            and second.place.offset < first.place.offset + first.statement.size
            and not self.ordered(first, second)
            and not self.morally_strong(first, second)
            and not (self.lenient and self.copy_between(first, second, events))
        }

    def copy_between(self, first, second, events):
        """What a finished copy has overwritten is as done as the copy."""
        copies = (each for each in events if each.engine and each.writes)
        return any(self.ordered(first, each) and self.ordered(each, second) for each in copies)


def _races_of_each_execution(program, lenient):
    pending, seen = [()], set()
    while pending:
        execution = Execution(program, lenient)
        contenders = execution.run(choices := pending.pop())
        # Writes to different flags commute.
        state = tuple(sorted(execution.history, key=lambda write: write[0]))
        if state not in seen:
            seen.add(state)
            pending += [(*choices, each) for each in contenders]
            if not contenders:
                yield execution.races()


def judge(program):
    found = list(_races_of_each_execution(program, lenient=False))
    if any(found):
        found += _races_of_each_execution(program, lenient=True)
    return Verdict(all(found), set().union(*found))
