"""Programs that are correct by construction.

A chain passes some cells from one group of threads to the next, each time by a random mechanism.
A program interleaves a few chains.
"""

from dataclasses import replace
from itertools import count

from tests.race_fuzz.statements import CELL, LEVELS, SCOPES, Place, Program, Shape, Statement

_NAMED_BARRIERS = 15


class Writer:
    """Chains yield runs of statements. No thread can hang, however the runs are interleaved."""

    def __init__(self, rng):
        self.rng = rng
        blocks, cluster = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (2, 2), (2, 2), (4, 2)])
        is_wide = blocks <= 2 and rng.random() < 0.15
        lanes = range(32) if is_wide else sorted(rng.sample(range(32), rng.randint(1, 3)))
        self.shape = Shape(blocks, cluster, rng.randint(1, 2 if is_wide else 4), tuple(lanes))
        self.offsets = {space: count(0, CELL) for space in ("global", "shared", "mbarrier")}
        self.links, self.named = count(), count(1)
        #: How many more flags may have several writers. The model tries each order of them.
        self.contests = 2 if rng.random() < 0.1 and not is_wide else 1
        #: Waits that let no block end while its copies are in flight.
        self.ending = []

    def new(self, space, thread):
        owner = 0 if space == "global" else self.shape.unit("cta", thread)
        return Place(space, owner, next(self.offsets[space]))

    def some(self, threads, most=4):
        if self.rng.random() < 0.3:
            level = self.rng.choice(("warp", "cta"))
            near = self.shape.around(level, [self.rng.choice(threads)])
            return [each for each in near if each in threads]
        return sorted(self.rng.sample(threads, self.rng.randint(1, min(most, len(threads)))))

    def scope(self, threads):
        enough = [each for each in SCOPES if self.shape.within(each, threads)]
        return enough[0] if self.rng.random() < 0.7 else self.rng.choice(enough)

    def flag_for(self, threads):
        in_shared = self.shape.within("cluster", threads) and self.rng.random() < 0.5
        return self.new("shared" if in_shared else "global", self.rng.choice(threads))

    def patterned(self, statement, scope):
        """The statement with its own order, or relaxed beside a fence."""
        statement = replace(statement, scope=scope)
        if self.rng.random() < 0.6:
            return [statement]
        order = self.rng.choice((statement.order, "acq_rel"))
        fence = Statement("fence", dict.fromkeys(statement.at), order, scope, optional=True)
        relaxed = replace(statement, order="relaxed")
        return [fence, relaxed] if statement.order == "release" else [relaxed, fence]

    def barrier(self, op, threads, level, link, number=0, order="acq_rel"):
        at = {each: Place("barrier", self.shape.unit(level, each), link) for each in threads}
        return Statement(op, at, order, "cluster" if level == "cluster" else "cta", number)

    # Each of these orders all that `old` has done before all that `new` will do.

    def by_warp_barrier(self, old, new, link):
        both = sorted({*old, *new})
        threads = both if self.rng.random() < 0.5 else self.shape.around("warp", both)
        return [self.barrier("bar.warp.sync", threads, "warp", link)]

    def by_block_barrier(self, old, new, link):
        threads = self.rng.choice((self.shape.threads, self.shape.around("cta", old)))
        return [self.barrier("bar.sync", threads, "cta", link)]

    def by_named_barrier(self, old, new, link):
        if (number := next(self.named)) > _NAMED_BARRIERS:
            return self.by_block_barrier(old, new, link)
        waiting = self.shape.around("warp", self.rng.choice((new, old + new)))
        arriving = [each for each in self.shape.around("warp", old) if each not in waiting]
        return [
            self.barrier(op, threads, "cta", link, number)
            for op, threads in (("bar.arrive", arriving), ("bar.sync", waiting))
            if threads
        ]

    def by_cluster_barrier(self, old, new, link):
        threads = self.rng.choice((self.shape.threads, self.shape.around("cluster", old)))
        arrive = self.barrier("cluster.arrive", threads, "cluster", link, order="release")
        wait = self.barrier("cluster.wait", threads, "cluster", link, order="acquire")
        return [*self.patterned(arrive, "cluster"), wait]

    def by_mbarrier(self, old, new, link):
        barrier, scope = self.new("mbarrier", new[0]), self.mbarrier_scope(old + new)
        arrive = Statement("arrive", dict.fromkeys(old, barrier), "release", optional=True)
        wait = Statement("try_wait", dict.fromkeys(new, barrier), "acquire", optional=True)
        return self.patterned(arrive, scope) + self.patterned(wait, scope)

    def mbarrier_scope(self, threads):
        return "cta" if self.shape.within("cta", threads) else "cluster"

    def spin(self, threads, flag, value, scope):
        at = dict.fromkeys(threads, flag)
        spin = self.patterned(Statement("spin", at, "acquire", value=value, optional=True), scope)
        return spin + [Statement("ld", at, optional=True)] * (self.rng.random() < 0.15)

    def by_flags(self, old, new, link):
        statements = []
        if len(old) > 3:
            statements = [self.barrier("bar.sync", self.shape.around("cta", old), "cta", link)]
            old = list({self.shape.unit("cta", each): each for each in old}.values())
        for thread in old:
            flag, scope = self.flag_for([thread, *new]), self.scope([thread, *new])
            op = self.rng.choice(("st", "st", "red", "atom.exch"))
            statements += self.patterned(Statement(op, {thread: flag}, "release", value=1), scope)
            statements += self.spin(new, flag, 1, scope)
        return statements

    def by_spokesmen(self, old, new, link):
        """Each side fences for itself, and one thread beyond a barrier handles the flag."""

        def spokesman(threads):
            level = "warp" if self.shape.within("warp", threads) else "cta"
            return self.rng.choice(self.shape.around(self.rng.choice((level, "cta")), threads))

        def meeting(first, second):
            ways = [self.by_block_barrier, self.by_named_barrier]
            ways += [self.by_warp_barrier] * 2 * self.shape.within("warp", first + second)
            return self.rng.choice(ways)(first, second, next(self.links))

        sender, receiver = spokesman(old), spokesman(new)
        flag, scope = self.flag_for(old + new), self.scope(old + new)
        return [
            Statement("fence", dict.fromkeys(old), "acq_rel", scope, optional=True),
            *meeting(old, [sender]),
            Statement(self.rng.choice(("st", "red")), {sender: flag}, "relaxed", scope, 1),
            Statement("spin", {receiver: flag}, "relaxed", scope, 1, optional=True),
            *meeting([receiver], new),
            Statement("fence", dict.fromkeys(new), "acq_rel", scope, optional=True),
        ]

    def by_counter(self, old, new, link):
        self.contests -= 1
        flag, scope = self.flag_for(old + new), self.scope(old + new)
        op = self.rng.choice(("red", "atom.add"))
        add = Statement(op, dict.fromkeys(old, flag), "release", value=1)
        return self.patterned(add, scope) + self.spin(new, flag, len(old), scope)

    def by_relay(self, old, new, link):
        """A release that is read only through a later write of the same flag."""
        self.contests -= 1
        relay = self.rng.choice(old if self.rng.random() < 0.3 else self.shape.threads)
        threads = [*old, relay, *new]
        flag, go, scope = self.flag_for(threads), self.flag_for(threads), self.scope(threads)
        op = "st" if [relay] == old else self.rng.choice(("red", "atom.add"))
        return [
            Statement("st", {old[0]: flag}, "release", scope, 1),
            Statement("spin", {relay: flag}, "relaxed", scope, 1),
            Statement(op, {relay: flag}, "relaxed", scope, 2 if op == "st" else 1),
            # This orders nothing, but keeps the readers from seeing the first value.
            Statement("st", {relay: go}, "relaxed", scope, 1),
            Statement("spin", dict.fromkeys(new, go), "relaxed", scope, 1),
            *self.spin(new, flag, 2, scope),
        ]

    def hand_over(self, old, new):
        if len(old) == 1 and old == new:
            return
        if self.rng.random() < 0.2:
            level = self.rng.choice(LEVELS)
            middle = [self.rng.choice(self.shape.around(level, self.rng.choice((old, new))))]
            yield from self.hand_over(old, middle)
            old = middle
        warp, block, cluster = (self.shape.within(each, old + new) for each in LEVELS[:3])
        ways = {
            self.by_warp_barrier: 3 * warp,
            self.by_block_barrier: block,
            self.by_named_barrier: 2 * block,
            self.by_cluster_barrier: cluster and self.shape.cluster > 1,
            self.by_mbarrier: 2 * (cluster and self.shape.within("cta", new)),
            self.by_flags: 2,
            self.by_spokesmen: self.shape.within("cta", old) and self.shape.within("cta", new),
            self.by_counter: 2 * (self.contests > 0 and 1 < len(old) <= 3),
            self.by_relay: self.contests > 0 and len(old) == 1,
        }
        (way,), link = self.rng.choices(list(ways), ways.values()), next(self.links)
        yield [replace(each, link=link) for each in way(old, new, link)]

    # Each of these has some threads use the cells, and says which threads know that it is done.

    def plain(self, op, at):
        size = self.rng.choice((1, 4, 4, 4, 8, 16))
        shift = self.rng.choice((0, 0, self.rng.randrange(0, CELL, size)))
        at = {thread: cell._replace(offset=cell.offset + shift) for thread, cell in at.items()}
        return Statement(op, at, size=size, optional=True)

    def read(self, threads, cells):
        return [self.plain("ld", {each: self.rng.choice(cells) for each in threads})], threads

    def write(self, threads, cells):
        at = dict(zip(threads, self.rng.sample(cells, len(cells)), strict=False))
        return [self.plain("st", at)], threads

    def add(self, threads, cells):
        at = {each: self.rng.choice(cells) for each in threads}
        return [Statement("red", at, "relaxed", self.scope(threads), 1, optional=True)], threads

    def under_lock(self, threads, cells):
        self.contests -= 1
        rivals = self.rng.sample(threads, min(len(threads), 3))
        at, scope = dict.fromkeys(rivals, self.flag_for(rivals)), self.scope(rivals)
        return [
            *self.patterned(Statement("lock", at, "acquire"), scope),
            self.plain("st", dict.fromkeys(rivals, cells[0])),
            *self.patterned(Statement(self.rng.choice(("st", "atom.exch")), at, "release"), scope),
        ], threads

    def copy(self, threads, cells):
        """A copy to or from the cells, whose other end is new memory."""
        space = cells[0].space
        local = [
            t for t in threads if space == "global" or self.shape.unit("cta", t) == cells[0].owner
        ]
        if not local:
            return self.read(threads, cells)
        own = dict(zip(local, cells, strict=False))
        other = {each: self.new("shared" if space == "global" else "global", each) for each in own}
        shared, far = (other, own) if space == "global" else (own, other)
        op, everyone = (
            self.rng.choice(("cp.async.load", "bulk.load", "bulk.store")),
            dict.fromkeys(own),
        )
        at, source = (far, shared) if op == "bulk.store" else (shared, far)
        copy, statements = Statement(op, at, size=CELL, source=source), []
        if op != "cp.async.load":
            spaces = ("", "global" if space == "global" else "shared::cta")
            statements = [
                Statement("fence.proxy", everyone, scope=self.rng.choice(spaces), optional=True)
            ]
        if op == "bulk.store" or (op == "cp.async.load" and self.rng.random() < 0.6):
            return statements + self.in_group(copy, space == "shared"), threads
        if not self.shape.within("cta", own):
            return self.read(threads, cells)
        barrier = self.new("mbarrier", local[0])
        waiters = self.some(self.shape.around("cta", own))
        wait = Statement(
            "try_wait", dict.fromkeys(waiters, barrier), "acquire", "cta", optional=True
        )
        self.ending.append(replace(wait, optional=False))
        return [*statements, *self.on_mbarrier(copy, barrier), wait], sorted({*threads, *waiters})

    def in_group(self, copy, only_the_source):
        engine, everyone = copy.op.rpartition(".")[0], dict.fromkeys(copy.at)
        commit, later = (
            Statement(f"{engine}.commit", everyone, optional=True),
            self.rng.randint(0, 1),
        )
        wait = "wait_read" if engine == "bulk" and only_the_source else "wait"
        self.ending += [replace(commit, optional=False), Statement(f"{engine}.wait", everyone)]
        wait = Statement(f"{engine}.{wait}", everyone, value=later, optional=True)
        return [replace(copy, optional=True), *[commit] * (1 + later), wait]

    def on_mbarrier(self, copy, barrier, phase=0, scope="cta"):
        at = dict.fromkeys(copy.at, barrier)
        if copy.op == "cp.async.load":
            return [copy, Statement("cp.async.arrive", at, value=phase)]
        expect = Statement("expect", at, "release", scope, phase)
        return [expect, replace(copy, mbarrier=barrier, value=phase)]

    def chain(self):
        level = self.rng.choice(("warp", "cta", "cta", "cluster", "cluster", "gpu", "gpu"))
        cast = self.shape.around(level, [self.rng.choice(self.shape.threads)])
        space = "shared" if level != "gpu" and self.rng.random() < 0.7 else "global"
        home, width = self.rng.choice(cast), self.rng.choice((1, 1, 2, len(self.shape.lanes)))
        cells, holders = [self.new(space, home) for _ in range(width)], None
        for _ in range(self.rng.randint(2, 4)):
            threads = self.some(cast)
            if holders:
                yield from self.hand_over(holders, threads)
            uses = self.read, self.write, self.add, self.copy, self.under_lock
            (use,) = self.rng.choices(uses, (4, 5, 1, 3, self.contests > 0 and len(threads) > 1))
            statements, holders = use(threads, cells)
            yield statements

    def pipeline(self):
        """A producer fills stages, and consumers give them back, through pairs of mbarriers."""
        rng, shape = self.rng, self.shape
        consumers = self.some(shape.around("cta", [rng.choice(shape.threads)]), most=6)
        op = rng.choice(("bulk.load", "bulk.load", "cp.async.load", "st"))
        producer = rng.choice(
            shape.around("cta" if op == "cp.async.load" else "cluster", consumers)
        )
        scope, depth = self.mbarrier_scope([producer, *consumers]), rng.randint(1, 2)
        stages = [self.new("shared", consumers[0]) for _ in range(depth)]
        # Barriers that go through several phases hang if a wait is dropped, so some have one each.
        rounds = depth + rng.randint(1, 3)
        ring = rng.choice((depth, rounds))
        full = [self.new("mbarrier", consumers[0]) for _ in range(ring)]
        empty = [self.new("mbarrier", producer) for _ in range(ring)]
        elects = len(consumers) > 1 and rng.random() < 0.5

        def wait(threads, barriers, turn):
            at = dict.fromkeys(threads, barriers[turn % ring])
            return Statement("try_wait", at, "acquire", scope, turn // ring, optional=ring > depth)

        def arrive(threads, barriers, turn):
            at = dict.fromkeys(threads, barriers[turn % ring])
            return Statement("arrive", at, "release", scope, turn // ring, optional=ring > depth)

        for turn in range(rounds):
            at = {producer: stages[turn % depth]}
            statements = [wait([producer], empty, turn - depth)] if turn >= depth else []
            if op == "st":
                statements += [self.plain(op, at), arrive([producer], full, turn)]
            else:
                copy = Statement(op, at, size=CELL, source={producer: self.new("global", 0)})
                statements += self.on_mbarrier(copy, full[turn % ring], turn // ring, scope)
            statements += [wait(consumers, full, turn), *self.read(consumers, [at[producer]])[0]]
            if turn >= rounds - ring:
                self.ending.append(replace(wait(consumers, full, turn), optional=False))
            leaders = consumers
            if elects:
                leaders, link = (
                    list({each // 32: each for each in consumers}.values()),
                    next(self.links),
                )
                warps = self.barrier("bar.warp.sync", shape.around("warp", consumers), "warp", link)
                statements.append(replace(warps, link=link if ring > depth else None))
            yield [*statements, arrive(leaders, empty, turn)]


def correct_program(rng):
    writer, statements = Writer(rng), []
    kinds = rng.choices((writer.chain, writer.pipeline), (4, 1), k=rng.choice((1, 1, 2, 2, 3)))
    chains = [each() for each in kinds]
    while chains:
        chain = rng.choice(chains)
        if (run := next(chain, None)) is None:
            chains.remove(chain)
        statements += run or []
    shape, roles = writer.shape, rng.choice((1, 2, 4))
    roles = [rng.randrange(roles) for _ in range(shape.blocks * shape.warps)]
    return Program(shape, statements + writer.ending, roles)
