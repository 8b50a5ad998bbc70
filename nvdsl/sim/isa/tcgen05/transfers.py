"""Loads and stores between a warp's registers and tensor memory (PTX manual, 9.7.16.8)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nvdsl.sim.checks.ordering import TCGEN05_LD, TCGEN05_ST
from nvdsl.sim.checks.undefined import place, whole
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.isa.convergence import whole_warps
from nvdsl.sim.isa.floating import canonical_nan
from nvdsl.sim.isa.tcgen05.operands import address, alike, of_warps
from nvdsl.sim.memory.tensor_memory import STRIP, STRIPS, TensorMemory, Window
from nvdsl.sim.ptx.scalars import B32, Array

#: For each shape: the digits of a lane and a column, slowest first, with -1 for the repeats of
#: `.num`; the order in which they make a thread and a register; and the registers of a repeat.
#: `.16x32bx2` is two accesses, which count as lanes 0 to 15 and 16 to 31 here.
_SHAPES = {
    "32x32b": ((32, -1), (0, 1), 1),
    "16x32bx2": ((32, -1), (0, 1), 1),
    "16x64b": ((2, 8, -1, 2), (1, 3, 0, 2), 1),
    "16x128b": ((2, 8, -1, 4), (1, 3, 2, 0), 2),
    "16x256b": ((2, 8, -1, 4, 2), (1, 3, 2, 0, 4), 4),
}
_REPEATS = [f"x{1 << power}" for power in range(8)]


class Transfer:
    """The cells that one load or store moves, and the register that each belongs to."""

    def __init__(self, ins: Instruction, operand: int, packs: bool) -> None:
        shape, repeats = ins.choice(*_SHAPES), int(ins.choice(*_REPEATS)[1:])
        digits, self.order, each = _SHAPES[shape]
        self.digits = [repeats if size < 0 else size for size in digits]
        self.registers, self.packs = repeats * each, packs
        if self.registers > 128:
            raise Unsupported("it would move more than 128 registers")
        self.address = address(ins, operand)
        #: The column offset of each access, and its strips and columns.
        self.offsets = [0, ins.immediate(operand + 1)] if shape == "16x32bx2" else [0]
        self.strips = 2 if shape == "32x32b" else 1
        self.columns = self.registers * 2 // (self.strips * len(self.offsets)) << packs

    def windows(self, g: Group) -> Iterator[tuple[Array, list[Window]]]:
        """The warps that can go together, with a window for each access."""
        batch, leaders = g.batch, g.ids[::WARP]
        batch.tick()
        batch.clocks.sync_warps(g.lanes.warps)
        lanes, columns = np.divmod(of_warps(g, self.address(g), "addresses"), 1 << 16)
        warps = leaders % batch.stride >> 5
        self._check_lanes(g, lanes, warps % 4 * WARP)
        first = batch.block_of[leaders] * STRIPS + (warps % 4 * WARP + lanes % WARP) // STRIP
        for (column, _), at in alike(columns, warps // 4):
            strips = (first[at, None] + np.arange(self.strips)).ravel()
            ids, starts = leaders[at].repeat(self.strips), [column + by for by in self.offsets]
            yield at, [Window(strips, slice(each, each + self.columns), ids) for each in starts]

    def _check_lanes(self, g: Group, lanes: Array, quarters: Array) -> None:
        batch, count = g.batch, self.strips * STRIP
        if not (bad := (lanes % count != 0) | (lanes // WARP * WARP != quarters)).any():
            return
        at = bad.argmax()
        first, lane = lanes[at], g.ids[at * WARP]
        uses = f"`{batch.site.opcode}` uses lanes {first} to {first + count - 1} of tensor memory"
        if first % count:
            remedy = f"Start at a multiple of {count} lanes."
            raise batch.error("misaligned", uses, remedy, lane, "tensor memory")
        cause = f"{uses}, and this warp can reach only {quarters[at]} to {quarters[at] + WARP - 1}"
        remedy = "Add `(warp % 4 * 32) << 16` to the address, where `warp` counts within the block."
        batch.fault(batch.error("out-of-bounds", cause, remedy, lane, "tensor memory"))

    def to_registers(self, parts: list[Array]) -> Array:
        """From each window's cells, or their marks, to a table by warp, thread and register.

        All have a last axis for the parts of 32 bits.
        """
        cells = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        units = cells.shape[-1]
        if self.packs:
            cells = cells[..., : units // 2]
        digits = cells.reshape(-1, *self.digits, units)
        moved = digits.transpose(0, *(axis + 1 for axis in self.order), -1)
        return moved.reshape(-1, WARP, self.registers, units)

    def to_cells(self, table: Array) -> list[Array]:
        """The inverse of `to_registers`, but with one last axis for columns and their parts."""
        units = table.shape[-1]
        digits = table.reshape(-1, *(self.digits[axis] for axis in self.order), units)
        cells = digits.transpose(0, *np.argsort(self.order) + 1, -1)
        if self.packs:
            halves = cells.reshape(-1, units // 2)
            cells = np.hstack((halves, np.zeros_like(halves)))
        cells = np.ascontiguousarray(cells)
        return list(
            cells.reshape(-1, len(self.offsets), STRIP, self.columns * units).swapaxes(0, 1)
        )

    @property
    def unit(self) -> type[np.unsignedinteger]:
        return np.uint16 if self.packs else np.uint32


def _load(transfer: Transfer, g: Group) -> tuple[Array, Array | None]:
    """A row of registers for each lane, and a row of marks."""
    memory, warps, count = g.batch.unit(TensorMemory), g.size // WARP, transfer.registers
    table, marks = np.empty((warps, WARP, count), np.uint32), None
    for at, windows in transfer.windows(g):
        found = [memory.read(window, TCGEN05_LD) for window in windows]
        parts = [np.ascontiguousarray(cells)[..., None].view(transfer.unit) for cells, _ in found]
        table[at] = np.ascontiguousarray(transfer.to_registers(parts)).view(np.uint32)[..., 0]
        if any(each is not None for _, each in found):
            parts = [
                np.zeros((*cells.shape, 4), int) if each is None else each.reshape(*cells.shape, 4)
                for cells, each in found
            ]
            marks = place(marks, warps, at, transfer.to_registers(parts).reshape(len(at), -1))
    return table.reshape(g.size, count), None if marks is None else marks.reshape(g.size, -1)


@instruction("tcgen05.ld")
def _plain_load(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05_LD)
    ins.choice("b32")
    transfer = Transfer(ins, 1, ins.flag("pack::16b"))
    ins.expect(1 + len(transfer.offsets))
    write, registers = ins.write_table(0, B32, transfer.registers), ins.registers(0)

    def run(g: Group) -> None:
        table, marks = _load(transfer, g)
        write(g, table)
        g.batch.undefined.write(g, registers, marks)

    whole_warps(ins, run)


@instruction("tcgen05.ld.red")
def _reducing_load(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05_LD)
    transfer, type_ = Transfer(ins, 2, packs=False), ins.type("f32", "u32", "s32")
    ins.expect(2 + len(transfer.offsets))
    largest = ins.choice("min", "max") == "max"
    is_float = type_.kind == "float"
    absolute, keeps_nan = is_float and ins.flag("abs"), is_float and ins.flag("NaN")
    write, registers = ins.write_table(0, B32, transfer.registers), ins.registers(0)
    write_reduced, reduced = ins.write(1, type_), ins.registers(1)

    def reduce(values: Array) -> Array:
        if not is_float:
            return np.asarray(values.max(axis=1) if largest else values.min(axis=1))
        values = np.abs(values) if absolute else values
        # As integers in this order, -0 is below +0.
        keys, nans = values.view(np.int32), np.isnan(values)
        keys = (keys ^ keys >> 31 & 0x7FFFFFFF).astype(int) * (1 if largest else -1)
        best = np.where(nans, 2**32 if keeps_nan else -(2**32), keys).argmax(axis=1)
        return canonical_nan(values[np.arange(len(values)), best])

    def run(g: Group) -> None:
        table, marks = _load(transfer, g)
        write(g, table)
        write_reduced(g, reduce(table.view(type_.dtype)))
        g.batch.undefined.write(g, registers, marks)
        marks = None if marks is None else whole(marks)[:, None].repeat(4, axis=1)
        g.batch.undefined.write(g, reduced, marks)

    whole_warps(ins, run)


@instruction("tcgen05.st")
def _store(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05_ST)
    ins.choice("b32")
    transfer = Transfer(ins, 0, ins.flag("unpack::16b"))
    source = len(transfer.offsets)
    ins.expect(source + 1)
    read, registers = ins.read_table(source, B32, transfer.registers), ins.registers(source)
    ins.carry(source)

    def run(g: Group) -> None:
        memory, shape = g.batch.unit(TensorMemory), (g.size // WARP, WARP, transfer.registers, -1)
        table = read(g).view(transfer.unit).reshape(shape)
        marks = g.batch.undefined.read(g, registers, 4)
        for at, windows in transfer.windows(g):
            values = transfer.to_cells(table[at])
            marked = None if marks is None else transfer.to_cells(marks.reshape(shape)[at])
            for index, window in enumerate(windows):
                cells = values[index].view(np.uint32)
                memory.write(window, TCGEN05_ST, cells, None if marked is None else marked[index])

    whole_warps(ins, run)


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(ins: Instruction) -> None:
    ins.expect(0)
    work = TCGEN05_LD if ins.opcode.endswith("ld") else TCGEN05_ST

    def run(g: Group) -> None:
        now, clocks = g.batch.tick(), g.batch.clocks
        clocks.sync_warps(g.lanes.warps)
        clocks.wait_for_warps(work, g.lanes.warps, now)

    whole_warps(ins, run)


@instruction("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(ins: Instruction) -> None:
    """It only keeps ptxas from moving code."""
    ins.expect(0)
    ins.do(lambda g: None)
