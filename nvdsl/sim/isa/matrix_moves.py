"""`ldmatrix`, `stmatrix` and `movmatrix`: a warp's matrices, between rows and fragments."""

from __future__ import annotations

from functools import cache

import numpy as np

from nvdsl.sim.checks.undefined import whole
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.isa import minifloats
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.ptx.scalars import B32, UNITS, Array, split

_ROW_BYTES = 16
#: A row of 16 elements of so many bits, with padding after them.
_PACKED_ROWS = {"b4x16_p64": 4, "b6x16_p32": 6}


@cache
def _order(shape: str, transposes: bool, count: int) -> tuple[int, Array]:
    """The bytes of the pieces that move whole, and which piece of a warp's rows each lane has.

    The table is by lane, register and piece. Lane `4q + p` has the `p`th quarter of row `q`, or if
    the matrix is transposed, of column `q` and then of column `q + 8`.
    """
    unit = 4 if not transposes else 2 if shape == "m8n8" else 1
    rows = np.arange(count * (16 if shape == "m16n16" else 8) * _ROW_BYTES // unit)
    matrices = rows.reshape(count, -1, _ROW_BYTES // unit)
    if not transposes:
        return unit, matrices.reshape(count, WARP, 1).swapaxes(0, 1)
    # By q, p, matrix, the half of the columns, and the row within the quarter.
    pieces = matrices.reshape(count, 4, -1, 2 // unit, 8).transpose(4, 1, 0, 3, 2)
    return unit, pieces.reshape(WARP, -1, 4 // unit)


def _to_lanes(rows: Array, unit: int, order: Array) -> Array:
    """From a row of bytes, or of their marks, for each address to one for each lane."""
    pieces = rows.reshape(-1, order.size, unit)
    if rows.dtype == np.uint8:
        pieces = pieces.view(UNITS[unit])
    return pieces.take(order.ravel(), axis=1).view(rows.dtype).reshape(len(pieces) * WARP, -1)


def _to_rows(lanes: Array, unit: int, order: Array) -> Array:
    return _to_lanes(lanes, unit, np.argsort(order, axis=None)).reshape(-1, _ROW_BYTES)


def _unpacked_marks(marks: Array, bits: int) -> Array:
    """An element is undefined if a byte that holds some of it is. The padding does not count."""
    first = np.arange(16) * bits
    return whole(np.stack((marks[:, first // 8], marks[:, (first + bits - 1) // 8]), axis=-1))


@instruction("ldmatrix", "stmatrix")
def _move_matrices(ins: Instruction) -> None:
    """Lane `i` has the address of row `i`, counted through all the matrices."""
    loads, transposes = ins.opcode == "ldmatrix", ins.flag("trans")
    shape = ins.choice("m8n8", *(("m16n16", "m8n16") if loads else ("m16n8",)))
    packed = 0
    if loads and shape != "m8n8" and ins.flag("b8x16"):
        packed = _PACKED_ROWS[ins.choice(*_PACKED_ROWS)]
    else:
        ins.type("b16" if shape == "m8n8" else "b8")
    count, space = int(ins.choice("x1", "x2", "x4")[1]), state_space(ins)
    unit, order = _order(shape, transposes, count)
    addressed = order.size * unit // _ROW_BYTES
    if addressed > WARP or (shape != "m8n8" and transposes == (shape == "m8n16")):
        raise Unsupported("no GPU has this form")
    ins.expect(2)
    address, registers = ins.address(int(loads), space), ins.registers(int(not loads))

    def rows(g: Group) -> tuple[Array, Array]:
        addresses, ids = (
            each.reshape(-1, WARP)[:, :addressed].ravel() for each in (g.spread(address(g)), g.ids)
        )
        return addresses, ids

    def load(g: Group) -> None:
        addresses, ids = rows(g)
        g.batch.clocks.sync_warps(g.lanes.warps)
        values, marks = g.batch.memory.fetch(space, addresses, _ROW_BYTES, ids)
        g.batch.clocks.sync_warps(g.lanes.warps)
        data = split(values, np.uint8)
        if packed:
            data = minifloats.unpack(data[:, : 2 * packed], packed)
            marks = None if marks is None else _unpacked_marks(marks, packed)
        write(g, _to_lanes(data, unit, order).view(np.uint32))
        if marks is not None:
            g.batch.undefined.write(g, registers, _to_lanes(marks, unit, order))

    def store(g: Group) -> None:
        addresses, ids = rows(g)
        data = _to_rows(np.ascontiguousarray(read(g)).view(np.uint8), unit, order)
        if (marks := g.batch.undefined.read(g, registers, 4)) is not None:
            marks = _to_rows(marks, unit, order)
        g.batch.clocks.sync_warps(g.lanes.warps)
        g.batch.memory.store(space, addresses, data.view(UNITS[16]).ravel(), ids, marks=marks)
        g.batch.clocks.sync_warps(g.lanes.warps)

    if loads:
        write = ins.write_table(0, B32, order.shape[1])
    else:
        read = ins.read_table(1, B32, order.shape[1])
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
    unit, order = _order("m8n8", True, 1)

    def run(g: Group) -> None:
        data = _to_lanes(split(g.spread(read(g)), np.uint8), unit, order)
        marks = g.batch.undefined.read(g, source, 4)
        write(g, data.view(np.uint32).ravel())
        g.batch.undefined.write(g, target, None if marks is None else _to_lanes(marks, unit, order))

    whole_warps(ins, run)
