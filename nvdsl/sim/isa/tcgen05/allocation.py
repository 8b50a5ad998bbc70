"""Allocating and freeing tensor memory (PTX manual, 9.7.16.7).

Each block has all 512 columns to itself. On a GPU, blocks that share an SM wait for one another's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Gate, Reader
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.tcgen05.operands import blocks_of, cta_group, of_warps
from nvdsl.sim.memory.tensor_memory import COLUMNS, TensorMemory
from nvdsl.sim.ptx.scalars import U32, Array
from nvdsl.sim.ptx.sites import Site

_SIZES = (32, 64, 128, 256, 512)


@dataclass
class Request:
    """One warp's `tcgen05.alloc` or `tcgen05.dealloc`."""

    site: Site
    lane: int
    block: int
    columns: int
    #: How many of its kind the block has made before. A pair's requests meet in this order.
    number: int
    #: The first column, once an allocation is served.
    start: int | None = None


class Allocator:
    def __init__(self, batch: Batch) -> None:
        self.batch, self.memory = batch, batch.unit(TensorMemory)
        self.requests: defaultdict[tuple[str, int], list[Request]] = defaultdict(list)
        #: By the warp's first lane.
        self.waiting: dict[int, Request] = {}
        self.relinquished: dict[int, Site] = {}
        batch.exit_checks.append(self.check_exit)

    def fault(self, request: Request, cause: str, remedy: str, what: str, other: Site) -> None:
        error = self.batch.error("illegal", cause, remedy, request.lane, site=request.site)
        error.related.append((what, other.place))
        self.batch.fault(error)

    def request(self, kind: str, lane: int, columns: int) -> Request:
        """The warp's request, which is made when it first gets here."""
        if lane in self.waiting:
            return self.waiting[lane]
        batch, block = self.batch, int(self.batch.block_of[lane])
        if columns not in _SIZES:
            cause = f"`{batch.site.opcode}` is given {columns} columns"
            raise batch.error("illegal", cause, "Give a power of two from 32 to 512.", lane)
        earlier = self.requests[kind, block]
        request = self.waiting[lane] = Request(batch.site, lane, block, columns, len(earlier))
        if kind == "alloc" and block in self.relinquished:
            cause = "`tcgen05.alloc` comes after the block has given up its right to allocate"
            remedy = "Move `tcgen05.relinquish_alloc_permit` after the last allocation."
            self.fault(request, cause, remedy, "relinquished here", self.relinquished[block])
        if kind == "alloc" and earlier and columns > earlier[-1].columns:
            cause = f"`tcgen05.alloc` asks for {columns} columns after one of {earlier[-1].columns}"
            remedy = "A block's allocations must not grow: make the largest first."
            self.fault(request, cause, remedy, "the earlier allocation", earlier[-1].site)
        earlier.append(request)
        batch.changes += 1
        return request

    def partner(self, kind: str, request: Request) -> Request | None:
        theirs = self.requests[kind, request.block ^ 1]
        return theirs[request.number] if request.number < len(theirs) else None

    def is_served(self, kind: str, request: Request, paired: bool) -> bool:
        """The manual lets the first warp of a pair wait for the other, so here it always does."""
        both = [request]
        if paired:
            if (other := self.partner(kind, request)) is None:
                return False
            if other.columns != request.columns:
                cause = (
                    f"the blocks of a pair {kind}ate {request.columns} and {other.columns} columns"
                )
                error = self.batch.error("illegal", cause, "Give both the same.", request.lane)
                error.related.append(("the peer's", other.site.place))
                raise error
            both.append(other)
        if kind == "dealloc" or request.start is not None:
            return True
        taken = self.memory.allocated[[each.block for each in both]].any(axis=0)
        if (taken := taken.reshape(-1, request.columns).any(axis=1)).all():
            return False
        for each in both:
            each.start = start = int(taken.argmin()) * request.columns
            self.memory.allocate(each.block, slice(start, start + request.columns))
        self.batch.changes += 1
        return True

    def held(self, block: int) -> list[Request]:
        """The allocations of which the block still has some columns."""
        latest = {each.start: each for each in self.requests["alloc", block]}
        allocated = self.memory.allocated[block]
        return [
            each
            for start, each in latest.items()
            if start is not None and allocated[start : start + each.columns].any()
        ]

    def explain(self, kind: str, request: Request, paired: bool) -> KernelError:
        batch, opcode, peer = self.batch, request.site.opcode, request.block ^ 1
        if paired and self.partner(kind, request) is None:
            cause = (
                f"deadlock: `{opcode}` waits for a warp of its peer, block"
                f" {batch.launch.block_at(batch.first_block + peer)}, which"
                f" {'never runs it' if batch.running[peer] else 'has exited'}"
            )
            remedy = "One warp of each block of the pair must run it, between the same barriers."
            return batch.error("deadlock", cause, remedy, request.lane)
        held = int(self.memory.allocated[request.block].sum())
        cause = (
            f"deadlock: `{opcode}` waits for {request.columns} columns of tensor memory, and this"
            f" block holds {held} of the {COLUMNS}"
        )
        remedy = "Allocate in one warp only, and fewer columns; or deallocate first."
        error = batch.error("deadlock", cause, remedy, request.lane)
        error.related += [("allocated here", each.site.place) for each in self.held(request.block)]
        return error

    def free(self, request: Request, start: int) -> None:
        if start not in (each.start for each in self.held(request.block)):
            cause = f"`tcgen05.dealloc` is given {start:#x}, where no allocation starts"
            remedy = "Free each allocation once, in one warp, at the address that it was given."
            error = self.batch.error("illegal", cause, remedy, request.lane)
            if earlier := self.memory.freed.get((request.block, start)):
                error.related.append(("deallocated here", earlier[0].place))
            raise error
        self.memory.free(request.block, slice(start, start + request.columns), request.lane)
        self.batch.changes += 1

    def check_exit(self, g: Group) -> None:
        batch, allocated = self.batch, self.memory.allocated
        for block in np.flatnonzero((batch.running == 0) & allocated.any(axis=1)).tolist():
            cause = (
                f"leak: the block exits with {allocated[block].sum()} columns of tensor memory"
                " still allocated"
            )
            remedy = "Free them all with `tcgen05.dealloc`, on every path to the exit."
            request, allocated[block] = self.held(block)[0], False
            self.fault(request, cause, remedy, "the block exits here", batch.site)


def _blocking(
    ins: Instruction, kind: str, operand: Reader, finish: Callable[[Group, Array], None]
) -> None:
    """`finish` takes each warp's first operand, once the warps have been served."""
    ins.choice("b32")
    size, columns = cta_group(ins), ins.read(1, U32)

    def requests(g: Group) -> list[Request]:
        blocks_of(g, g.ids[:1], size)
        counts = of_warps(g, columns(g), "numbers of columns").tolist()
        lanes, allocator = g.ids[::WARP].tolist(), g.batch.unit(Allocator)
        return [allocator.request(kind, *each) for each in zip(lanes, counts, strict=True)]

    def ready(g: Group) -> Array:
        allocator = g.batch.unit(Allocator)
        served = [allocator.is_served(kind, each, size == 2) for each in requests(g)]
        return np.repeat(served, WARP)

    def explain(g: Group) -> KernelError:
        request = requests(g)[int(ready(g).argmin()) // WARP]
        return g.batch.unit(Allocator).explain(kind, request, size == 2)

    def run(g: Group) -> None:
        g.batch.tick()
        g.batch.clocks.sync_warps(g.lanes.warps)
        finish(g, of_warps(g, operand(g), "addresses"))

    whole_warps(ins, lambda g: None)
    ins.do(Gate(ready, explain))
    ins.do(run)


@instruction("tcgen05.alloc")
def _allocate(ins: Instruction) -> None:
    ins.expect(2)
    space = state_space(ins)

    def finish(g: Group, addresses: Array) -> None:
        batch, lanes = g.batch, g.ids[::WARP]
        starts = [batch.unit(Allocator).waiting.pop(lane).start for lane in lanes.tolist()]
        batch.memory.store(space, addresses, np.array(starts, np.uint32), lanes)
        # The store is the whole warp's, so any of its lanes may read the address at once.
        batch.clocks.sync_warps(g.lanes.warps)

    _blocking(ins, "alloc", ins.address(0, space), finish)


@instruction("tcgen05.dealloc")
def _deallocate(ins: Instruction) -> None:
    ins.expect(2)

    def finish(g: Group, addresses: Array) -> None:
        allocator = g.batch.unit(Allocator)
        for lane, start in zip(g.ids[::WARP].tolist(), addresses.tolist(), strict=True):
            allocator.free(allocator.waiting.pop(lane), start)

    _blocking(ins, "dealloc", ins.read(0, U32), finish)


@instruction("tcgen05.relinquish_alloc_permit")
def _relinquish(ins: Instruction) -> None:
    ins.expect(0)
    cta_group(ins)

    def run(g: Group) -> None:
        blocks = g.batch.block_of[g.ids[::WARP]].tolist()
        g.batch.unit(Allocator).relinquished.update(dict.fromkeys(blocks, ins.site))

    whole_warps(ins, run)
