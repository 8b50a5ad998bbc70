"""The comments of a debug build, which order nothing and count as no use of a register.

`// nvdsl.debug.note number, words...;` keeps each thread's words. `// nvdsl.debug.stop number;`
hands each block that gets there to the launch's `on_stop`, with its notes and its memory.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nvdsl.device import TENSOR_MAP_BYTES, Dim3, LaunchShape, Note, TensorMapFields
from nvdsl.errors import Error
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import GATHER
from nvdsl.sim.engine.lanes import LOCAL_START, Group
from nvdsl.sim.hardware import OFFSET_MASK, RANK_SHIFT, SHARED_START, WINDOWS
from nvdsl.sim.memory import tensor_map
from nvdsl.sim.memory.heap import Segment
from nvdsl.sim.memory.tensor_memory import COLUMNS, LANES, TensorMemory
from nvdsl.sim.ptx.scalars import B32, Array

NOTE = "nvdsl.debug.note"


class _Notes:
    def __init__(self, batch: Batch) -> None:
        self.size, self.time = batch.size, 0
        self.table: dict[int, Note] = {}

    def blank(self, count: int) -> Note:
        words = np.zeros((self.size, count), np.uint32)
        undefined = np.ones((self.size, 4 * count), np.bool_)
        return Note(words, undefined, np.zeros(self.size, int), np.zeros(self.size, int))


@dataclass
class _Stop:
    batch: Batch
    #: The block's position in the batch.
    position: int
    number: int
    block: Dim3
    shape: LaunchShape
    threads: Array

    def note(self, number: int) -> Note:
        notes, first = self.batch.unit(_Notes), self.position * self.batch.stride
        note = notes.table.get(number) or notes.blank(0)
        return Note(*(part[first : first + len(self.threads)] for part in note))

    def memory(self, space: str, address: int, thread: int) -> tuple[Array, Array | None, int]:
        batch, memory, index = self.batch, self.batch.memory, self.position
        if space == "global":
            if (found := batch.launch.heap.at_or_below(address)) is None:
                return _window(Segment(0), 0, 0, 0)
            start, size = found.start - found.origin, found.end - found.start
            return _window(found, start, size, address - found.start)
        if space == "local":
            size, offset = memory.local_stride, address - WINDOWS["local"] - LOCAL_START
            return _window(memory.local, (index * batch.stride + thread) * size, size, offset)
        if space == "tensor":
            # The PTX manual, "Tensor Memory Addressing".
            size, (lane, column) = LANES * COLUMNS * 4, divmod(address, 1 << 16)
            segment = batch.unit(TensorMemory).segment
            return _window(segment, index * size, size, (lane * COLUMNS + column) * 4)
        rank, blocks = address >> RANK_SHIFT, batch.launch.cluster_size
        size = memory.shared_stride if 0 <= rank < blocks else 0
        start = (index - index % blocks + rank) * size
        return _window(memory.shared, start, size, (address & OFFSET_MASK) - SHARED_START)

    def tensor_map(self, address: int, thread: int) -> TensorMapFields | None:
        memory, ids = self.batch.memory, np.array([self.position * self.batch.stride + thread])
        try:
            (part,) = memory.check(
                "generic", np.array([address]), TENSOR_MAP_BYTES, ids, "reads", 1
            )
            return tensor_map.decode(bytes(part.segment.data[part.offsets[0] :][:TENSOR_MAP_BYTES]))
        except Error:
            return None


def _window(segment: Segment, start: int, size: int, at: int) -> tuple[Array, Array | None, int]:
    part = slice(start, start + size)
    return segment.data[part], None if segment.written is None else segment.written[part], at


@instruction(NOTE)
def _note(ins: Instruction) -> None:
    number, positions = ins.immediate(0), range(1, len(ins.operands))
    readers = [ins.read(position, B32) for position in positions]
    registers = list(map(ins.register_index, positions))

    def run(g: Group) -> None:
        if g.batch.launch.on_stop is None:
            return
        notes = g.batch.unit(_Notes)
        if number not in notes.table:
            notes.table[number] = notes.blank(len(readers))
        note, notes.time = notes.table[number], notes.time + 1
        for column, read in enumerate(readers):
            note.words[g.ids, column] = read(g)
        marks = g.batch.undefined.read(g, registers, 4)
        note.undefined[g.ids] = False if marks is None else marks != 0
        note.passes[g.ids] += 1
        note.times[g.ids] = notes.time

    ins.evaluate(run)


@instruction("nvdsl.debug.stop")
def _stop(ins: Instruction) -> None:
    ins.expect(1)
    number = ins.immediate(0)

    def run(g: Group) -> None:
        batch, launch = g.batch, g.batch.launch
        if launch.on_stop is None:
            return
        launch.hide_progress()
        here = np.zeros((batch.blocks, batch.stride), np.bool_)
        here.flat[g.ids] = True
        for position in np.flatnonzero(here.any(axis=1)).tolist():
            block, threads = (
                batch.where(position * batch.stride)[0],
                here[position, : launch.threads],
            )
            launch.on_stop(_Stop(batch, position, number, block, launch.shape, threads))

    ins.do(GATHER)
    ins.evaluate(run)
