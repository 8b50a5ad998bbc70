"""The comments that a build for NVDSL_SIM_TRAP has.

`// nvdsl.trap.NAME.TYPES result, operands;` follows an operation of the source, and is tested in
place of the instructions that it became. Those between `.on` and `.off` are tested as they are.
"""

from __future__ import annotations

from nvdsl.sim.checks.non_finite import check_elements, defined_lanes
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Reader
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa import minifloats
from nvdsl.sim.ptx.scalars import B8


@instruction("nvdsl.trap.on", "nvdsl.trap.off")
def _switch(ins: Instruction) -> None:
    ins.kernel.traps_instructions = ins.opcode.endswith("on")
    ins.evaluate(lambda g: None)


def _reader(ins: Instruction, index: int) -> Reader:
    if not (name := ins.option(*minifloats.DTYPES)):
        return ins.read(index, ins.type())
    read = ins.read(index, B8)
    return lambda g: read(g).view(minifloats.DTYPES[name])


@instruction("nvdsl.trap")
def _result(ins: Instruction) -> None:
    name = ins.choice(*ins.modifiers[:1])
    readers = [_reader(ins, index) for index in range(len(ins.operands))]
    registers = [ins.register_index(index) for index in range(len(ins.operands))]

    def run(g: Group) -> None:
        result, *operands = (read(g)[:, None] for read in readers)
        check_elements(g.batch, name, g.ids, result, operands, defined_lanes(g, registers))

    ins.evaluate(run)
