"""`cp.async`, and commit groups (PTX manual, "Async-group mechanism").

Data moves when a copy is issued. A kernel that fails to wait is caught by the race checks.
"""

from __future__ import annotations

import numpy as np

from nvdsl.sim.checks.ordering import Access
from nvdsl.sim.checks.undefined import place
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa.access import CACHE_HINTS, expect_with_policy
from nvdsl.sim.ptx.scalars import PRED, U32, UNITS, Array, split
from nvdsl.sim.ptx.syntax import Register

#: A wait that leaves more groups than this pending waits for nothing.
_DEPTH = 64


class CommitGroups:
    """The ticks at which each thread committed its latest groups."""

    def __init__(self, batch: Batch) -> None:
        self.count = np.zeros(batch.size, int)
        self.ticks = np.zeros((_DEPTH, batch.size), np.int32)
        self.timeline = batch.launch.timeline

    def commit(self, ids: Array) -> None:
        self.ticks[self.count[ids] % _DEPTH, ids] = self.timeline.now
        self.count[ids] += 1

    def finished(self, ids: Array, pending: int) -> Array:
        """The tick up to which each thread's work is done, if so many groups may be left."""
        last = self.count[ids] - pending - 1
        return np.asarray(self.ticks[last % _DEPTH, ids] * ((last >= 0) & (pending < _DEPTH)))


class _CopyGroups(CommitGroups):
    pass


@instruction("cp.async")
def _copy(ins: Instruction) -> None:
    ins.kernel.features.add("cp.async")
    ins.choice("ca", "cg")
    ins.choice("shared", "shared::cta")
    ins.choice("global")
    ins.ignore(*CACHE_HINTS)
    limited = expect_with_policy(ins, 3, 4) == 4
    target, source, nbytes = ins.address(0, "shared"), ins.address(1, "global"), ins.immediate(2)
    if nbytes not in (4, 8, 16):
        raise ins.error(f"`cp.async` copies 4, 8 or 16 bytes, not {nbytes}")
    fourth = ins.symbol(3) if limited else None
    has_ignore_src = isinstance(fourth, Register) and fourth.type is PRED
    limit = ins.read(3 if limited else 2, PRED if has_ignore_src else U32)

    def run(g: Group) -> None:
        batch, memory, ids = g.batch, g.batch.memory, g.ids
        sizes = g.spread(~limit(g) * nbytes if has_ignore_src else limit(g))
        if (sizes > nbytes).any():
            cause = f"`cp.async` is to read {sizes.max()} bytes for a copy of {nbytes}"
            raise batch.error("illegal", cause, "Clamp the source size.", ids[sizes.argmax()])
        agents, addresses = batch.clocks.async_agents("cp.async", ids), g.spread(source(g))
        if len(at := np.flatnonzero(sizes % nbytes)):
            memory.check("global", addresses[at], 1, ids[at], "reads", align=nbytes)
        access = Access(agents=agents)
        values, marks = fetch_prefixes(batch, addresses, sizes, nbytes, ids, access)
        memory.store("shared", target(g), values, ids, access, marks)

    ins.do(run)


def fetch_prefixes(
    batch: Batch, addresses: Array, sizes: Array, nbytes: int, ids: Array, access: Access
) -> tuple[Array, Array | None]:
    """Units of global memory of which only the first `sizes` bytes are read; the rest is zero."""
    values, marks = np.zeros(len(ids), UNITS[nbytes]), None

    def fetch(rows: Array, offsets: Array | int, size: int) -> tuple[Array, Array | None]:
        assert access.agents is not None
        own = access._replace(agents=access.agents[rows])
        return batch.memory.fetch("global", addresses[rows] + offsets, size, ids[rows], own)

    if len(at := np.flatnonzero(sizes == nbytes)):
        values[at], found = fetch(at, 0, nbytes)
        marks = place(marks, len(ids), at, found)
    if len(at := np.flatnonzero(sizes % nbytes)):
        common = int(np.bitwise_or.reduce(sizes[at]))
        piece = common & -common
        rows, pieces = np.nonzero(np.arange(0, nbytes, piece) < sizes[at, None])
        split(values, UNITS[piece])[at[rows], pieces], found = fetch(
            at[rows], pieces * piece, piece
        )
        if found is not None:
            marks = np.zeros((len(ids), nbytes), int) if marks is None else marks
            marks.reshape(len(ids), -1, piece)[at[rows], pieces] = found
    return values, marks


@instruction("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _copy_groups(ins: Instruction) -> None:
    commits, waits = not ins.opcode.endswith("wait_group"), "wait" in ins.opcode
    ins.expect(int(not commits))
    pending = 0 if commits else ins.immediate(0)

    def run(g: Group) -> None:
        groups = g.batch.unit(_CopyGroups)
        if commits:
            groups.commit(g.ids)
        if waits:
            g.batch.clocks.wait_for_work("cp.async", g.lanes, groups.finished(g.ids, pending))

    ins.do(run)
