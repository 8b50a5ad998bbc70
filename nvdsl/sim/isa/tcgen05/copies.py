"""Copies from shared memory to tensor memory, and shifts of its rows (PTX manual, 9.7.16.9)."""

from __future__ import annotations

import numpy as np

from nvdsl.sim.checks.ordering import TCGEN05
from nvdsl.sim.engine.decoder import Instruction, Unsupported, instruction
from nvdsl.sim.engine.lanes import WARP, Group
from nvdsl.sim.isa.tcgen05.operands import address, cta_group
from nvdsl.sim.isa.tcgen05.packing import decompress, decompress_marks
from nvdsl.sim.isa.tcgen05.pipeline import Issue, issues
from nvdsl.sim.memory.tensor_memory import LANES, STRIP, Window
from nvdsl.sim.ptx.scalars import B64, Array

_LANES = np.arange(LANES)
#: By shape and multicast: the row of the tile that each lane gets.
_ROWS = {
    ("128x256b", ""): _LANES,
    ("128x128b", ""): _LANES,
    ("64x128b", "warpx2::02_13"): _LANES % 64,
    ("64x128b", "warpx2::01_23"): _LANES // 64 * WARP + _LANES % WARP,
    ("32x128b", "warpx4"): _LANES % WARP,
    # Only one lane of each quarter is written.
    ("4x256b", ""): _LANES // WARP,
}
_SOURCE_BITS = {"b6x16_p32": 6, "b4x16_p64": 4}


@instruction("tcgen05.cp")
def _copy(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05)
    ins.expect(2)
    size, shape = cta_group(ins), ins.choice(*dict(_ROWS.keys()))
    multicast = ins.option(*(each for _, each in _ROWS))
    if (rows := _ROWS.get((shape, multicast))) is None:
        raise Unsupported(f"its multicast does not suit the shape .{shape}")
    bits = _SOURCE_BITS[ins.choice(*_SOURCE_BITS)] if ins.flag("b8x16") else 8
    lines, length = int(rows.max()) + 1, int(shape[-4:-1]) // 8
    target, descriptors = address(ins, 0), ins.read(1, B64)

    def spread(tile: Array) -> Array:
        return tile.take(rows, axis=2).reshape(-1, STRIP, length)

    def run(g: Group) -> None:
        for issue, at, (start,) in issues(g, size, target(g)):
            data, marks = issue.read_shared(g.spread(descriptors(g))[at], lines, length)
            lanes = None
            if lines == 4:
                lane = start >> 16 & WARP - 1
                start -= lane << 16
                lanes = np.tile(np.arange(WARP) == lane, 4 * issue.blocks.size).reshape(-1, STRIP)
            window = issue.window("its destination", start, length // 4)
            values = spread(decompress(data, bits)).view(np.uint32)
            marks = None if marks is None else spread(decompress_marks(marks, bits))
            issue.memory.write(window, TCGEN05, values, marks, lanes)

    ins.do(run)


def shift_rows(issue: Issue, window: Window) -> None:
    """In each quarter, every lane but the last takes the next one's cells."""

    def shifted(cells: Array) -> Array:
        quarters = cells.reshape(-1, WARP, cells.shape[-1])
        return np.concatenate((quarters[:, 1:], quarters[:, -1:]), axis=1).reshape(cells.shape)

    values, marks = issue.memory.peek(window)
    issue.memory.write(window, TCGEN05, shifted(values), None if marks is None else shifted(marks))


@instruction("tcgen05.shift")
def _shift(ins: Instruction) -> None:
    ins.kernel.features.add(TCGEN05)
    ins.expect(1)
    ins.choice("down")
    size, target = cta_group(ins), address(ins, 0)

    def run(g: Group) -> None:
        for issue, _, (start,) in issues(g, size, target(g)):
            strips = (start >> 16) % LANES // WARP * 2 + np.arange(2)
            shift_rows(issue, issue.window("its matrix", start, 8, strips))

    ins.do(run)
