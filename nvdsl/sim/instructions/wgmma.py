"""The tensor-core instructions of a warpgroup."""

from __future__ import annotations

import operator
from functools import lru_cache

import numpy as np

from nvdsl.sim.batch import Batch
from nvdsl.sim.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.flow import members
from nvdsl.sim.instructions import fragments
from nvdsl.sim.instructions.bulk import CHUNK
from nvdsl.sim.instructions.convergence import converge_warpgroup
from nvdsl.sim.instructions.fragments import Element
from nvdsl.sim.instructions.tma import swizzle
from nvdsl.sim.instructions.wgmma_hazards import InFlight
from nvdsl.sim.lanes import WARPGROUP, Group
from nvdsl.sim.races import Access
from nvdsl.sim.scalars import B32, B64, PRED, Array
from nvdsl.sim.syntax import Vector

_SPANS = (0, 128, 64, 32)
_START_BITS = 0x3FFF


@lru_cache(maxsize=512)
def _chunk_offsets(descriptor: int, rows: int, depth: int, transposed: bool) -> Array:
    """Where an operand's 16-byte chunks lie, from its start and before the swizzle.

    The result is by row and then along the `depth` bytes of K; if transposed, by K and then along
    the rows. Either way 8 lines of one span make an atom, and the descriptor's two offsets step
    from atom to atom.
    """
    leading, stride = ((descriptor >> shift & _START_BITS) * CHUNK for shift in (16, 32))
    span = _SPANS[descriptor >> 62]
    lines, length = (depth // 2, rows * 2) if transposed else (rows, depth)
    line, byte = np.arange(lines)[:, None], np.arange(0, length, CHUNK)
    if not span:
        down, along = (leading, stride) if transposed else (stride, leading)
        return line % 8 * CHUNK + line // 8 * down + byte // CHUNK * along
    return line % 8 * span + line // 8 * stride + byte % span + byte // span * leading


def _shared_operand(
    g: Group,
    descriptors: Array,
    type_: Element,
    rows: int,
    depth: int,
    transposed: bool,
    is_a: bool,
) -> Array:
    """A matrix for each warpgroup, with K along its rows."""
    batch, leaders = g.batch, g.ids[::WARPGROUP]
    if len(descriptors) > 1:
        table = descriptors.reshape(-1, WARPGROUP)
        # Only uniform registers can hold a descriptor, so each warp has one.
        if (table != table[:, :1]).any():
            lane = g.ids[(table != table[:, :1]).argmax()]
            cause = "the threads of a warpgroup give wgmma different matrix descriptors"
            raise batch.error("illegal", cause, "Compute it from what they all share.", lane)
        descriptors = table[:, 0]
    places = []
    for descriptor in descriptors.tolist():
        start, base = (descriptor & _START_BITS) * CHUNK, (descriptor >> 49 & 7) << 7
        offsets = _chunk_offsets(descriptor & ~_START_BITS, rows, depth, transposed)
        places.append(swizzle(offsets + (start - base), _SPANS[descriptor >> 62]) + base)
    addresses = np.broadcast_to(np.stack(places), (len(leaders), *places[0].shape))
    # Each warp reads its own 16 rows of A. All read B, and each is held to a quarter of it.
    line, chunk = np.indices(places[0].shape)
    warp = (chunk // 2 if transposed else line // 16) if is_a else (line + chunk) % 4
    ids = (leaders[:, None] + warp.ravel() * 32).ravel()
    authors = batch.clocks.async_authors("wgmma", leaders).repeat(warp.size)
    access = Access(authors=authors, async_proxy=True)
    chunks = batch.memory.load("shared", addresses.ravel(), CHUNK, ids, access)
    values = type_.values(chunks.reshape(addresses.shape))
    return values.swapaxes(1, 2) if transposed else values


class _Accumulators:
    """The last result of each chain of wgmmas, so that the next need not gather its registers."""

    def __init__(self, batch: Batch) -> None:
        self.recent: dict[int, tuple[list[Array], Array]] = {}

    def gather(self, g: Group, registers: list[int]) -> Array:
        values = [g[index] for index in registers]
        rows, table = self.recent.get(registers[0], ((), None))
        if table is None or len(rows) != len(values) or not all(map(operator.is_, rows, values)):
            table = np.empty((len(values), g.size), np.uint32)
            for row, each in zip(table, values, strict=True):
                row[:] = each
        return table

    def scatter(self, g: Group, registers: list[int], table: Array) -> None:
        self.recent[registers[0]] = (rows := list(table)), table
        g.update(zip(registers, rows, strict=True))


def _collective(ins: Instruction) -> None:
    ins.choice("sync")
    ins.choice("aligned")
    converge_warpgroup(ins)


@instruction("wgmma.mma_async")
def _multiply(ins: Instruction) -> None:
    ins.kernel.features.add("wgmma")
    _collective(ins)
    sparse = ins.flag("sp")
    m, n, k = fragments.shape(ins)
    d_type, a_type, b_type = (fragments.element(ins) for _ in range(3))
    saturates, bitwise = ins.flag("satfinite"), ins.choice("and") if ins.flag("popc") else ""
    depth = k * b_type.bits // 8
    if (
        m != 64
        or n % 8
        or n > 256
        or depth != 32 << sparse
        or d_type.name not in ("f16", "f32", "s32")
    ):
        raise Unsupported("an H100 has no such shape")
    in_registers = isinstance(ins.operand(1), Vector)
    first = 3 + 2 * sparse
    flags = 2 * a_type.is_float + (2 - in_registers) * (a_type.bits == 16)
    ins.expect(first + 1 + flags)
    a_sign, b_sign, *transposes = [*map(ins.immediate, range(first + 1, len(ins.operands)))] or (
        1,
        1,
    )
    *_, transposes_a, transposes_b = 0, 0, *transposes
    read_a = ins.read_table(1, B32, 4) if in_registers else ins.read(1, B64)
    a_registers = list(members(ins.uses)) if in_registers else []
    read_b, keeps = ins.read(2, B64), ins.read(first, PRED)
    metadata, selector = (ins.read(3, B32), ins.immediate(4)) if sparse else (None, 0)
    items = ins.items(0, n * d_type.bits // 64)
    registers = [ins.register(each, B32).index for each in items]
    for each in items:
        ins.read(each, B32)
        ins.write(each, B32)
    ins.wgmma_registers = (registers, a_registers)
    ins.site.flops = n * k * a_type.is_float

    def run(g: Group) -> None:
        batch = g.batch
        batch.tick()
        batch.clocks.sync_warps(g.lanes.warps)
        if batch.launch.checks_races:
            batch.unit(InFlight).issue(g, registers, a_registers)
        if in_registers:
            a = fragments.operand_matrix(read_a(g), a_type, 16)
        else:
            a = _shared_operand(g, read_a(g), a_type, m, 32, bool(transposes_a), is_a=True)
        if metadata:
            a = fragments.expand_sparse(
                a.reshape(g.size // 32, 16, -1), g.spread(metadata(g)), selector, a_type
            )
        b = _shared_operand(g, read_b(g), b_type, n, depth, bool(transposes_b), is_a=False)
        a = a.reshape(-1, m, k) if a_sign == b_sign else -a.reshape(-1, m, k)
        total = fragments.to_accumulators(fragments.product(a, b, bitwise).reshape(-1, 16, n))
        accumulators, kept = batch.unit(_Accumulators), keeps(g)
        if kept.any():
            before = fragments.unpack_accumulators(accumulators.gather(g, registers), d_type)
            total += before if kept.all() else np.where(kept, before, 0)
        accumulators.scatter(g, registers, fragments.pack_accumulators(total, d_type, saturates))

    ins.do(run)


@instruction("wgmma.fence")
def _fence(ins: Instruction) -> None:
    _collective(ins)
    ins.do(lambda g: g.batch.unit(InFlight).fence(g))


@instruction("wgmma.commit_group", "wgmma.wait_group")
def _groups(ins: Instruction) -> None:
    _collective(ins)
    if ins.opcode.endswith("commit_group"):
        ins.do(lambda g: g.batch.unit(InFlight).commit(g))
    else:
        pending = ins.immediate(0)
        ins.do(lambda g: g.batch.unit(InFlight).wait(g, pending))
