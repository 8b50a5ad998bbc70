"""The tensor-core instructions of one warp: `mma`, and the loads and stores of its fragments."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.sim.checks.undefined import by_element
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import fragments, rounding
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.fragments import Element
from nvdsl.sim.ptx.scalars import B32, B64, F64, UNITS, Array, Scalar, split


def _transposed(rows: Array) -> Array:
    """Transposes each 8 by 8 matrix of 16-bit elements, given as eight 16-byte rows."""
    tiles = split(rows, np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1)
    return np.ascontiguousarray(tiles).view(UNITS[16]).ravel()


def _transposed_marks(marks: Array) -> Array:
    return marks.reshape(-1, 8, 8, 2).swapaxes(1, 2).reshape(marks.shape)


@instruction("ldmatrix", "stmatrix")
def _move_matrices(ins: Instruction) -> None:
    """Lane `8i + r` has the address of row `r` of matrix `i`: register `i` of lanes `4r` on."""
    ins.choice("m8n8")
    ins.type("b16")
    ins.expect(2)
    count, space, loads = (
        int(ins.choice("x1", "x2", "x4")[1]),
        state_space(ins),
        ins.opcode[0] == "l",
    )
    transposes = ins.flag("trans")
    arrange, arrange_marks = (_transposed, _transposed_marks) if transposes else (np.asarray,) * 2
    address, registers = ins.address(int(loads), space), ins.registers(int(not loads))

    def rows(g: Group) -> tuple[Array, Array]:
        addresses, ids = (
            each.reshape(-1, 32)[:, : 8 * count].ravel() for each in (g.spread(address(g)), g.ids)
        )
        return addresses, ids

    def load(g: Group) -> None:
        addresses, ids = rows(g)
        g.batch.clocks.sync_warps(g.lanes.warps)
        data, marks = g.batch.memory.fetch(space, addresses, 16, ids)
        words = arrange(data).view(np.uint32)
        g.batch.clocks.sync_warps(g.lanes.warps)
        write(g, words.reshape(-1, count, 32).transpose(1, 0, 2).reshape(count, -1).T)
        if marks is not None:
            by_lane = arrange_marks(marks).reshape(-1, count, 32, 4).swapaxes(1, 2)
            g.batch.undefined.write(g, registers, by_lane.reshape(g.size, -1))

    def store(g: Group) -> None:
        addresses, ids = rows(g)
        words = np.ascontiguousarray(read(g).reshape(-1, 32, count).transpose(0, 2, 1))
        if (marks := g.batch.undefined.read(g, registers, 4)) is not None:
            marks = arrange_marks(marks.reshape(-1, 32, count, 4).swapaxes(1, 2).reshape(-1, 16))
        g.batch.clocks.sync_warps(g.lanes.warps)
        values = arrange(words.view(UNITS[16]).ravel())
        g.batch.memory.store(space, addresses, values, ids, marks=marks)
        g.batch.clocks.sync_warps(g.lanes.warps)

    if loads:
        write = ins.write_table(0, B32, count)
    else:
        read = ins.read_table(1, B32, count)
        ins.carry(1)
    whole_warps(ins, load if loads else store)


@instruction("movmatrix")
def _transpose_matrix(ins: Instruction) -> None:
    for modifier in ("m8n8", "trans", "b16"):
        ins.choice(modifier)
    ins.expect(2)
    write, read = ins.write(0, B32), ins.read(1, B32)
    target, source = ins.registers(0), ins.registers(1)
    ins.carry(0, 1)

    def run(g: Group) -> None:
        write(
            g, _transposed(np.ascontiguousarray(g.spread(read(g))).view(UNITS[16])).view(np.uint32)
        )
        marks = g.batch.undefined.read(g, source, 4)
        g.batch.undefined.write(g, target, None if marks is None else _transposed_marks(marks))

    whole_warps(ins, run)


def register_type(type_: Element) -> Scalar:
    return B64 if type_.bits == 64 else B32


def _registers(elements: int, type_: Element) -> int:
    """How many each lane needs for its share of a matrix."""
    return elements * type_.bits // 32 // register_type(type_).bits


def follow_undefined(
    ins: Instruction,
    m: int,
    n: int,
    c_type: Element,
    d_type: Element,
    distinct: tuple[int, int] | None = None,
) -> Callable[[Group], None]:
    """Gives what marks D of a warp's product. `distinct` counts the used registers of A and B."""
    d, a, b, c = map(ins.registers, range(4))
    a, b = (a[: distinct[0]], b[: distinct[1]]) if distinct else (a, b)
    nbytes = register_type(d_type).nbytes
    ins.carry(0, 1, 2, 3)

    def follow(g: Group) -> None:
        if g.frame.marked:
            a_marks, b_marks, c_marks = (g.batch.undefined.read(g, x, nbytes) for x in (a, b, c))
            rows = fragments.undefined_rows(a_marks, m, nbytes)
            columns = fragments.undefined_rows(b_marks, n, nbytes)
            marks = fragments.undefined_sums(rows, columns, c_marks, (m, n), (c_type, d_type))
            g.batch.undefined.write(g, d, marks)

    return follow


def fused_product(a: Array, b: Array, c: Array, mode: str) -> Array:
    """The f64 tensor cores round after each term, as a chain of `fma` would."""
    for step in range(a.shape[-1]):
        left, right = np.broadcast_arrays(a[..., step, None], b[..., None, :, step])
        x, y = (fragments.to_accumulators(each).ravel() for each in (left, right))
        c = rounding.fma(x, y, c.ravel(), F64, mode).reshape(c.shape)
    return c


@instruction("mma")
def _multiply(ins: Instruction) -> None:
    m, n, k = fragments.shape(ins)
    sparse = bool(ins.option("sp", "sp::ordered_metadata"))
    layouts = ins.choice("row", "col"), ins.choice("row", "col")
    d_type, a_type, b_type, c_type = (fragments.element(ins) for _ in range(4))
    saturates, mode = ins.flag("satfinite"), ins.option(*rounding.MODES, default="rn")
    bitwise = ins.choice("xor", "and") if ins.flag("popc") else ""
    if (m, n, k, a_type.name) == (8, 8, 4, "f16"):
        return _multiply_in_quads(ins, layouts, d_type, c_type)
    if layouts != ("row", "col") or n != 8 or m not in (8, 16) or k * a_type.bits % 128:
        raise Unsupported("an H100 has no such shape or layout")
    ins.expect(6 if sparse else 4)
    a = ins.read_table(1, register_type(a_type), _registers(m * k >> sparse, a_type))
    b = ins.read_table(2, register_type(b_type), _registers(n * k, b_type))
    c = ins.read_table(3, register_type(c_type), _registers(m * n, c_type))
    write = ins.write_table(0, register_type(d_type), _registers(m * n, d_type))
    metadata, selector = (ins.read(4, B32), ins.immediate(5)) if sparse else (None, 0)
    ins.site.flops = 2 * m * n * k // 32 * a_type.is_float
    follow = follow_undefined(ins, m, n, c_type, d_type)

    def run(g: Group) -> None:
        left = fragments.operand_matrix(a(g), a_type, m)
        if metadata:
            left = fragments.expand_sparse(left, g.spread(metadata(g)), selector, a_type)
        right = fragments.operand_matrix(b(g), b_type, n)
        total = fragments.unpack_accumulators(np.ascontiguousarray(c(g).T), c_type)
        if a_type.bits == 64:
            total = fused_product(left, right, total, mode)
        else:
            total = total + fragments.to_accumulators(fragments.product(left, right, bitwise))
        write(g, fragments.pack_accumulators(total, d_type, saturates).T)
        follow(g)

    whole_warps(ins, run)


def _multiply_in_quads(
    ins: Instruction, layouts: tuple[str, str], d_type: Element, c_type: Element
) -> None:
    """Volta's shape: lanes `4i` to `4i + 3` and the four 16 above them share a product."""
    ins.expect(4)
    a, b = (ins.read_table(index, B32, 2) for index in (1, 2))
    c, write = ins.read_table(3, B32, c_type.bits // 4), ins.write_table(0, B32, d_type.bits // 4)
    lane, index = np.arange(32)[:, None], np.arange(8)
    quad, low, high = lane >> 2 & 3, lane & 3, lane >> 4 << 2
    positions = {
        "f16": (quad, low + high, index),
        "f32": (quad, (lane & 1) + (index & 2) + high, (index & 4) + (lane & 2) + (index & 1)),
    }

    d_registers, *sources = map(ins.registers, range(4))
    ins.carry(0, 1, 2, 3)

    def matrices(values: Array, k_major: bool) -> Array:
        tiles = values.reshape(-1, 2, 4, 4, 4)
        return tiles.transpose(0, 2, 1, *((3, 4) if k_major else (4, 3))).reshape(-1, 4, 8, 4)

    def follow(g: Group) -> None:
        a, b, c = (g.batch.undefined.table(g, each, 4) for each in sources)
        rows = matrices(by_element(a, 2), layouts[0] == "row").max(axis=3)
        columns = matrices(by_element(b, 2), layouts[1] == "col").max(axis=3)
        marks, at = np.maximum(rows[..., None], columns[..., None, :]), positions[c_type.name]
        marks[:, *at] = np.maximum(
            marks[:, *at], by_element(c, c_type.bits // 8).reshape(-1, 32, 8)
        )
        elements = marks[:, *positions[d_type.name]].reshape(-1, 8)
        g.batch.undefined.write(g, d_registers, elements.repeat(d_type.bits // 8, axis=1))

    def run(g: Group) -> None:
        values = fragments.ELEMENTS["f16"].values
        total = fragments.product(
            matrices(values(a(g)), layouts[0] == "row"), matrices(values(b(g)), layouts[1] == "col")
        )
        total[:, *positions[c_type.name]] += c_type.values(c(g)).reshape(-1, 32, 8)
        elements = total[:, *positions[d_type.name]].reshape(-1, 8)
        write(g, fragments.pack_accumulators(elements.T, d_type).T)
        if g.frame.marked:
            follow(g)

    whole_warps(ins, run)
