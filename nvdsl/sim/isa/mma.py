"""`mma`: the tensor-core product of one warp."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl import config
from nvdsl.sim.checks.non_finite import check_products, defined_lanes
from nvdsl.sim.checks.undefined import by_element, whole
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import fragments, minifloats, rounding
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.dot_products import DotProducts, block_scaled, fused_product, product
from nvdsl.sim.isa.fragments import ELEMENTS, Element
from nvdsl.sim.ptx.scalars import B16, B32, B64, Array, Scalar, split

#: For each kind, the scale types with how many scales a row may have. The first is the default.
_SCALED_KINDS = {
    "kind::mxf8f6f4": [("ue8m0", 1)],
    "kind::mxf4": [("ue8m0", 2)],
    "kind::mxf4nvf4": [("ue8m0", 2), ("ue8m0", 4), ("ue4m3", 4)],
}

#: Gives each warp's D from its A, B and C.
Sums = Callable[[Array, Array, Array], Array]


class _BlockScales:
    """One operand's scales (PTX manual, "Block Scaling for mma.sync").

    Those of row `q` come from one lane of quad `q`, and those of row `q + 8` from the next lane.
    """

    def __init__(self, ins: Instruction, operand: int, rows: int, type_: str, count: int) -> None:
        self._data, self._register = ins.read(operand, B32), ins.registers(operand)
        self._selectors = [ins.read(each, B16) for each in ins.items(operand + 1, 2)]
        self._lanes, self._count = rows // 8, count
        self._table = minifloats.VALUES[type_]

    def _select(self, g: Group, table: Array) -> Array:
        """From each lane's four bytes to each warp's matrix of scales."""
        byte, thread = (g.spread(read(g))[::32].astype(int) for read in self._selectors)
        if (wrong := (byte % self._count != 0) | (byte > 3) | (thread * self._lanes > 3)).any():
            warp = int(wrong.argmax())
            cause = f"mma cannot select its block scales by {{{byte[warp]}, {thread[warp]}}}"
            remedy = (
                f"Give a byte below 4 that is a multiple of {self._count}, "
                f"and a thread below {4 // self._lanes}."
            )
            raise g.batch.error("illegal", cause, remedy, g.ids[32 * warp])
        quads = table.reshape(-1, 8, 4 // self._lanes, self._lanes, 4 // self._count, self._count)
        chosen = quads[np.arange(len(quads)), :, thread, :, byte // self._count]
        return np.asarray(chosen.swapaxes(1, 2).reshape(len(quads), -1, self._count))

    def values(self, g: Group) -> Array:
        return self._table.take(self._select(g, split(g.spread(self._data(g)), np.uint8)))

    def undefined_rows(self, g: Group, rows: Array | None) -> Array | None:
        """Adds the marks of the scales to those of the operand's rows."""
        if (marks := g.batch.undefined.read(g, self._register, 4)) is None:
            return rows
        own = whole(self._select(g, marks))
        return own if rows is None else np.maximum(rows, own)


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
    scales: tuple[_BlockScales, _BlockScales] | None = None,
) -> Callable[[Group], None]:
    """Gives what marks D of a warp's product. `distinct` counts the used registers of A and B."""
    d, a, b, c = map(ins.registers, range(4))
    a, b = (a[: distinct[0]], b[: distinct[1]]) if distinct else (a, b)
    nbytes = register_type(d_type).nbytes
    last = len(ins.operands)
    ins.carry(0, 1, 2, 3, *((last - 4, last - 2) if scales else ()))

    def follow(g: Group) -> None:
        if g.frame.marked:
            a_marks, b_marks, c_marks = (g.batch.undefined.read(g, x, nbytes) for x in (a, b, c))
            rows = fragments.undefined_rows(a_marks, m, nbytes)
            columns = fragments.undefined_rows(b_marks, n, nbytes)
            if scales:
                rows = scales[0].undefined_rows(g, rows)
                columns = scales[1].undefined_rows(g, columns)
            marks = fragments.undefined_sums(rows, columns, c_marks, (m, n), (c_type, d_type))
            g.batch.undefined.write(g, d, marks)

    return follow


def trap_sums(
    ins: Instruction, g: Group, d: Array, a: Array, b: Array, c: Array, d_type: Element
) -> None:
    """Call it once D's registers have their marks. The matrices are those of each warp."""
    if not (g.batch.launch.traps and d_type.is_float):
        return
    warps, rows, columns = np.ogrid[: len(d), : d.shape[1], : d.shape[2]]
    lanes = 32 * warps + 4 * (rows % 8) + columns % 8 // 2
    result, defined = fragments.to_result(d, d_type, False), defined_lanes(g, ins.registers(0))
    check_products(g.batch, result, a, b, c, g.ids[lanes], defined[lanes])


def warp_sums(ins: Instruction, a: Element, b: Element, d: Element, sparse: bool = False) -> Sums:
    """Claims the modifiers that say how `mma` or `wmma` adds."""
    gpu, mode = ins.kernel.program.gpu, ins.option(*rounding.MODES, default="rn")
    bitwise = ins.choice("xor", "and") if ins.flag("popc") else ""
    if a.bits == 64:
        return lambda x, y, z: fused_product(x, y, z, mode)
    if not (a.is_float and a.bits == 8 and gpu.target.number // 10 in (9, 10)):
        return DotProducts(gpu, a, b, d, sparse, bitwise)

    # For fp8 on these chips ptxas converts to f16, multiplies the first two of every four elements
    # and then the others, and adds C last. So unlike wgmma's, these sums are not short.
    halves = DotProducts(gpu, ELEMENTS["f16"], ELEMENTS["f16"], d, sparse)

    def as_f16(x: Array, y: Array, z: Array) -> Array:
        if config.sim_exact() and not sparse:
            order = np.argsort(np.arange(x.shape[-1]) & 2, kind="stable")
            x, y = x[..., order], y[..., order]
        return np.asarray(halves(x, y) + z)

    return as_f16


def _block_scales(ins: Instruction, kind: str) -> tuple[_BlockScales, _BlockScales]:
    ins.choice("block_scale")
    size = ins.option("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    form = ins.choice("ue8m0", "ue4m3"), int(size[-2]) if size else _SCALED_KINDS[kind][0][1]
    if form not in _SCALED_KINDS[kind]:
        raise Unsupported(f"`.{kind}` does not take {form[1]} scales of {form[0]} for a row")
    last = len(ins.operands)
    return _BlockScales(ins, last - 4, 16, *form), _BlockScales(ins, last - 2, 8, *form)


@instruction("mma")
def _multiply(ins: Instruction) -> None:
    m, n, k = fragments.shape(ins)
    sparse = bool(ins.option("sp", "sp::ordered_metadata"))
    layouts = ins.choice("row", "col"), ins.choice("row", "col")
    kind = ins.option("kind::f8f6f4", *_SCALED_KINDS)
    d_type, a_type, b_type, c_type = (fragments.element(ins) for _ in range(4))
    if kind.startswith("kind::mxf4"):
        a_type = b_type = fragments.PACKED_E2M1
    saturates = ins.flag("satfinite")
    if (m, n, k, a_type.name) == (8, 8, 4, "f16"):
        return _multiply_in_quads(ins, layouts, d_type, c_type)
    if layouts != ("row", "col") or n != 8 or m not in (8, 16) or k * a_type.bits % 128:
        raise Unsupported("no GPU has this shape or layout")
    ins.expect(4 + 2 * sparse + 4 * (kind in _SCALED_KINDS))
    scales = _block_scales(ins, kind) if kind in _SCALED_KINDS else None
    a = ins.read_table(1, register_type(a_type), _registers(m * k >> sparse, a_type))
    b = ins.read_table(2, register_type(b_type), _registers(n * k, b_type))
    c = ins.read_table(3, register_type(c_type), _registers(m * n, c_type))
    write = ins.write_table(0, register_type(d_type), _registers(m * n, d_type))
    metadata, selector = (ins.read(4, B32), ins.immediate(5)) if sparse else (None, 0)
    ins.site.flops = 2 * m * n * k // 32 * a_type.is_float
    sums = warp_sums(ins, a_type, b_type, d_type, sparse)
    follow = follow_undefined(ins, m, n, c_type, d_type, scales=scales)

    def run(g: Group) -> None:
        left = fragments.operand_matrix(a(g), a_type, m)
        if metadata:
            left = fragments.expand_sparse(left, g.spread(metadata(g)), selector, a_type)
        right = fragments.operand_matrix(b(g), b_type, n)
        before = fragments.accumulator_matrix(c(g), c_type, m)
        if scales:
            left = block_scaled(left, scales[0].values(g))
            right = block_scaled(right, scales[1].values(g))
            total = before + product(left, right)
        else:
            total = sums(left, right, before)
        write(g, fragments.pack_accumulators(fragments.to_accumulators(total), d_type, saturates).T)
        follow(g)
        trap_sums(ins, g, total, left, right, before, d_type)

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
        marks[(..., *at)] = np.maximum(
            marks[(..., *at)], by_element(c, c_type.bits // 8).reshape(-1, 32, 8)
        )
        elements = marks[(..., *positions[d_type.name])].reshape(-1, 8)
        g.batch.undefined.write(g, d_registers, elements.repeat(d_type.bits // 8, axis=1))

    def run(g: Group) -> None:
        values = fragments.ELEMENTS["f16"].values
        left = matrices(values(a(g)), layouts[0] == "row")
        right = matrices(values(b(g)), layouts[1] == "col")
        before = np.empty((len(left), 4, 8, 8), np.float32)
        before[(..., *positions[c_type.name])] = c_type.values(c(g)).reshape(-1, 32, 8)
        total = product(left, right) + before
        elements = total[(..., *positions[d_type.name])].reshape(-1, 8)
        write(g, fragments.pack_accumulators(elements.T, d_type).T)
        if g.frame.marked:
            follow(g)
        if g.batch.launch.traps:
            lanes, result = np.empty(total.shape, int), fragments.to_result(total, d_type, False)
            lanes[(slice(None), *positions[d_type.name])] = np.arange(g.size).reshape(-1, 32, 1)
            defined = defined_lanes(g, d_registers)
            check_products(g.batch, result, left, right, before, g.ids[lanes], defined[lanes])

    whole_warps(ins, run)
