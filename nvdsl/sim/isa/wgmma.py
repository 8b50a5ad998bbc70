"""The tensor-core instructions of a warpgroup."""

from __future__ import annotations

from operator import is_

import numpy as np

from nvdsl.sim.checks.non_finite import check_products, defined_lanes
from nvdsl.sim.checks.ordering import WARPGROUP_LANE, Access
from nvdsl.sim.checks.undefined import whole
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.flow import members
from nvdsl.sim.engine.lanes import WARP, WARPGROUP, Group
from nvdsl.sim.isa import fragments
from nvdsl.sim.isa.bulk import CHUNK
from nvdsl.sim.isa.convergence import converge_warpgroup
from nvdsl.sim.isa.dot_products import DotProducts
from nvdsl.sim.isa.matrix_descriptors import TCGEN05_BITS, chunk_addresses
from nvdsl.sim.isa.wgmma_hazards import InFlight
from nvdsl.sim.memory.state_spaces import SHARED_OFFSET
from nvdsl.sim.ptx.scalars import B32, B64, PRED, SCALARS, Array
from nvdsl.sim.ptx.syntax import Vector


def _shared_operand(
    g: Group, descriptors: Array, rows: int, k_bytes: int, transposed: bool, is_a: bool
) -> tuple[Array, Array | None]:
    """Each warpgroup's chunks of an operand, in the order of `chunk_addresses`; and the marks of
    undefined values, for each warp and each of its rows along K.
    """
    batch, leaders = g.batch, g.ids[::WARP]
    table = g.spread(descriptors).reshape(-1, WARPGROUP)
    if len(descriptors) > 1 and (differs := table != table[:, :1]).any():
        cause = "the threads of a warpgroup give wgmma different matrix descriptors"
        remedy = "Compute it from what they all share."
        raise batch.error("illegal", cause, remedy, g.ids[differs.argmax()])
    tile = (k_bytes // 2, rows * 2) if transposed else (rows, k_bytes)
    addresses = np.array(
        [chunk_addresses(each & ~TCGEN05_BITS, *tile, transposed) for each in table[:, 0].tolist()]
    )
    # Each warp reads its own 16 rows of A, and all of B.
    _, lines, chunks = addresses.shape
    warps = np.array([leaders, batch.clocks.async_agents("wgmma", leaders)])
    if not is_a:
        warps[1] |= WARPGROUP_LANE
        ids, agents = warps[:, ::4].repeat(lines * chunks, axis=1)
    elif transposed:
        ids, agents = warps.reshape(2, -1, 1, 4).repeat(lines, axis=2).repeat(2).reshape(2, -1)
    else:
        ids, agents = warps.repeat(lines * chunks // 4, axis=1)
    access = Access(agents=agents, async_proxy=True, by_warpgroup=not is_a)
    values, marks = batch.memory.fetch(SHARED_OFFSET, addresses.ravel(), CHUNK, ids, access)
    if marks is not None:
        if transposed:
            marks = marks.reshape(len(table), lines, rows, 2).swapaxes(1, 2)
        marks = whole(marks.reshape(len(table), rows, -1).max(axis=2, keepdims=True))
        marks = marks.reshape(-1, 16) if is_a else marks.repeat(4, axis=0)
    return values.reshape(addresses.shape), marks


def _by_lane(
    a: Array, b: Array, b_is_transposed: bool, c: Array | None
) -> tuple[Array, Array, Array | None]:
    """Orders the operands so that each accumulator is a column, and nothing need be transposed.

    As (2, lanes, -1), element `[h, lane, 2j + e]` of the sums is accumulator `4j + 2h + e`.
    """
    groups, _, k = a.shape
    a = a.reshape(groups, 4, 2, 8, k).transpose(2, 0, 1, 3, 4).reshape(2, groups, 32, k)
    if b_is_transposed:
        pairs = b.view(np.uint64).reshape(groups, k, -1, 4).swapaxes(2, 3)
        b = np.ascontiguousarray(pairs).view(b.dtype).reshape(groups, k, -1).swapaxes(1, 2)
    else:
        b = b.reshape(groups, -1, 4, 2 * k).swapaxes(1, 2).reshape(groups, -1, k)
    return a, b, None if c is None else c.reshape(2, groups, 32, -1)


class _Accumulators:
    """The last result of each chain of wgmmas, so that the next need not gather its registers.

    Registers come here in the order of the columns of `_by_lane`.
    """

    def __init__(self, batch: Batch) -> None:
        self.recent: dict[tuple[int, int], tuple[list[Array], Array]] = {}

    def gather(self, g: Group, registers: list[int]) -> Array:
        values = list(map(g.__getitem__, registers))
        columns, table = self.recent.get((registers[0], g.ids[0]), ((), None))
        if table is not None and len(columns) == len(values) and all(map(is_, columns, values)):
            return table
        rows = np.empty((len(values), g.size), np.uint32)
        for row, each in zip(rows, values, strict=True):
            row[:] = each
        return rows.reshape(2, -1, g.size).swapaxes(1, 2)

    def scatter(self, g: Group, registers: list[int], table: Array) -> None:
        columns = [*table[0].T, *table[1].T]
        self.recent[registers[0], g.ids[0]] = columns, table
        g.update(zip(registers, columns, strict=True))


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
    k_bytes = k * b_type.bits // 8
    if (
        m != 64
        or n % 8
        or n > 256
        or k_bytes != 32 << sparse
        or d_type.name not in (("f16", "f32") if a_type.is_float else ("s32",))
        or (a_type.bits, a_type.is_float) != (b_type.bits, b_type.is_float)
    ):
        raise Unsupported("no GPU has this shape with these types")
    in_registers = isinstance(ins.operand(1), Vector)
    first = 3 + 2 * sparse
    flags = 2 * a_type.is_float + (2 - in_registers) * (a_type.bits == 16)
    ins.expect(first + 1 + flags)
    a_sign, b_sign, *transposes = [*map(ins.immediate, range(first + 1, first + 1 + flags))] or (
        1,
        1,
    )
    *_, transposes_a, transposes_b = False, False, *map(bool, transposes)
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
    ins.carry(*range(1 + in_registers))
    a_in_order = ins.registers(1)

    sums = DotProducts(ins.kernel.program.gpu, a_type, b_type, d_type, sparse, bitwise)
    pair = 1 if d_type.name == "f16" else 2
    by_column = np.reshape(registers, (-1, 2, pair)).swapaxes(0, 1).ravel().tolist()
    d_dtype = SCALARS[d_type.name].dtype

    def operand_a(g: Group) -> tuple[Array, Array | None]:
        if in_registers:
            a = fragments.operand_matrix(read_a(g), a_type, 16)
            marks = fragments.undefined_rows(g.batch.undefined.read(g, a_in_order, 4), 16)
        else:
            chunks, marks = _shared_operand(g, read_a(g), m, 32, transposes_a, is_a=True)
            a = a_type.values(chunks).swapaxes(1, 2) if transposes_a else a_type.values(chunks)
        if metadata:
            a = a.reshape(g.size // 32, 16, -1)
            a = fragments.expand_sparse(a, g.spread(metadata(g)), selector, a_type)
        return a.reshape(-1, m, k) if a_sign == b_sign else -a.reshape(-1, m, k), marks

    def run(g: Group) -> None:
        batch = g.batch
        batch.tick()
        batch.clocks.sync_warps(g.lanes.warps)
        if batch.launch.checks_races:
            batch.unit(InFlight).issue(g, registers, a_registers)
        a, a_marks = operand_a(g)
        b, b_marks = _shared_operand(g, read_b(g), n, k_bytes, transposes_b, is_a=False)
        accumulators, kept, before = batch.unit(_Accumulators), keeps(g), None
        if kept.any():
            before = accumulators.gather(g, by_column)
            before = (before if pair == 2 else np.ascontiguousarray(before)).view(d_dtype)
            before = before if kept.all() else np.where(kept[:, None], before, 0)
        operands = _by_lane(a, b_type.values(b), transposes_b, before)
        total = fragments.to_result(sums(*operands), d_type, saturates)
        accumulators.scatter(g, by_column, total.reshape(2, g.size, -1).view(np.uint32))
        c_marks = batch.undefined.read(g, registers, 4)
        c_marks = None if c_marks is None else c_marks * kept[:, None]
        marks = fragments.undefined_sums(a_marks, b_marks, c_marks, (16, n), (d_type, d_type))
        batch.undefined.write(g, registers, marks)
        if batch.launch.traps and d_type.is_float:
            lanes = np.arange(g.size).repeat(n // 4).reshape(-1, 32, n)
            check_products(
                batch, total, *operands, g.ids[lanes], defined_lanes(g, registers)[lanes]
            )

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
