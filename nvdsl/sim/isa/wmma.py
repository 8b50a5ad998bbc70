"""`wmma`, whose fragments are opaque.

Accumulators and operands are laid out as for `mma` on an H100, in tiles of 8 rows. A fragment with
more registers than that needs repeats itself.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import fragments
from nvdsl.sim.isa.access import state_space
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.fragments import ELEMENTS, Element
from nvdsl.sim.isa.mma import follow_undefined, register_type, trap_sums, warp_sums
from nvdsl.sim.ptx.scalars import U32, UNITS, Array


class Fragment(NamedTuple):
    #: "a", "b", or "c" for an accumulator.
    role: str
    type: Element
    #: Both A and B are taken as K-major.
    rows: int
    width: int

    @property
    def distinct(self) -> int:
        return self.rows * self.width * self.type.bits // 32 // register_type(self.type).bits

    @property
    def registers(self) -> int:
        return 8 if self.role != "c" and self.type.name == "f16" else self.distinct

    def positions(self, per_byte: int) -> tuple[Array, Array]:
        """The row and the column of each element, or each byte of them, for each lane."""
        numbers = np.arange(self.rows * self.width // per_byte)
        if self.role == "c":
            found = fragments.to_accumulators(numbers.reshape(1, self.rows, -1)).T
        else:
            packed = max(32 // self.type.bits // per_byte, 1)
            tiles = numbers.reshape(self.rows // 8, 8, -1, 4, packed)
            found = tiles.transpose(1, 3, 2, 0, 4).reshape(32, -1)
        rows, columns = np.divmod(found, self.width // per_byte)
        return rows, columns


def _fragment(role: str, type_: Element, m: int, n: int, k: int) -> Fragment:
    fragment = Fragment(role, type_, *{"a": (m, k), "b": (n, k), "c": (m, n)}[role])
    if m % 8 or n % 8 or not fragment.distinct or (role != "c" and k * type_.bits % 128):
        raise Unsupported("there is no such shape")
    return fragment


@instruction("wmma.load", "wmma.store")
def _move(ins: Instruction) -> None:
    role, loads = ins.choice("a", "b", "c", "d").replace("d", "c"), ins.opcode.endswith("load")
    along_rows = (ins.choice("row", "col") == "row") != (role == "b")
    space, fragment = (
        state_space(ins),
        _fragment(role, fragments.element(ins), *fragments.shape(ins)),
    )
    ins.expect(2, 3)
    bits, type_ = fragment.type.bits, register_type(fragment.type)
    nbytes, address = max(bits // 8, 1), ins.address(int(loads), space)
    major, minor = fragment.positions(max(8 // bits, 1))[:: 1 if along_rows else -1]
    registers, copies = ins.registers(int(not loads)), fragment.registers // fragment.distinct
    dense = np.array([fragment.width if along_rows else fragment.rows])
    stride = ins.read(2, U32) if len(ins.operands) == 3 else lambda g: dense

    def places(g: Group) -> tuple[Array, Array]:
        base, pitch = g.spread(address(g)), g.spread(stride(g)).astype(int) * bits // 8
        for starts in (base, base + pitch):
            g.batch.memory.check(space, starts, 1, g.ids, "reads" if loads else "writes", align=16)
        addresses = base.reshape(-1, 32, 1) + pitch.reshape(-1, 32, 1) * major + minor * nbytes
        g.batch.clocks.sync_warps(g.lanes.warps)
        return addresses.ravel(), g.ids.repeat(major.shape[1])

    def load(g: Group) -> None:
        addresses, ids = places(g)
        values, marks = g.batch.memory.fetch(space, addresses, nbytes, ids)
        g.batch.clocks.sync_warps(g.lanes.warps)
        write(g, np.tile(values.reshape(g.size, -1).view(type_.dtype), copies))
        if marks is not None:
            g.batch.undefined.write(g, registers, np.tile(marks.reshape(g.size, -1), copies))

    def store(g: Group) -> None:
        addresses, ids = places(g)
        values, marks = (
            read(g).view(UNITS[nbytes]),
            g.batch.undefined.read(g, registers, type_.nbytes),
        )
        marks = None if marks is None else marks.reshape(-1, nbytes)
        g.batch.memory.store(space, addresses, values.ravel(), ids, marks=marks)
        g.batch.clocks.sync_warps(g.lanes.warps)

    if loads:
        write = ins.write_table(0, type_, fragment.registers)
    else:
        read = ins.read_table(1, type_, fragment.registers)
        ins.carry(1)
    whole_warps(ins, load if loads else store)


@instruction("wmma.mma")
def _multiply(ins: Instruction) -> None:
    ins.ignore("row", "col")
    ins.expect(4)
    m, n, k = fragments.shape(ins)
    types = [fragments.element(ins) for each in list(ins.modifiers) if each in ELEMENTS]
    if len(types) == 2:
        types[1:1] = [ELEMENTS["f16"]] * 2
    if len(types) != 4:
        raise Unsupported("it needs two or four types")
    d, a, b, c = (
        _fragment(role, type_, m, n, k) for role, type_ in zip("cabc", types, strict=True)
    )
    saturates, sums = ins.flag("satfinite"), warp_sums(ins, a.type, b.type, d.type)
    write = ins.write_table(0, register_type(d.type), d.registers)
    read_a, read_b, read_c = (
        ins.read_table(index, register_type(each.type), each.registers)
        for index, each in enumerate((a, b, c), 1)
    )
    ins.site.flops = 2 * m * n * k // 32 * a.type.is_float
    follow = follow_undefined(ins, m, n, c.type, d.type, (a.distinct, b.distinct))

    def run(g: Group) -> None:
        left = fragments.operand_matrix(read_a(g)[:, : a.distinct], a.type, m)
        right = fragments.operand_matrix(read_b(g)[:, : b.distinct], b.type, n)
        before = fragments.accumulator_matrix(read_c(g), c.type, m)
        total = sums(left, right, before)
        write(g, fragments.pack_accumulators(fragments.to_accumulators(total), d.type, saturates).T)
        follow(g)
        trap_sums(ins, g, total, left, right, before, d.type)

    whole_warps(ins, run)
