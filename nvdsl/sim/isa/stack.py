"""`alloca`, which takes bytes from an area that the function's frame sets aside for it."""

from __future__ import annotations

import numpy as np

from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import B8, U64
from nvdsl.sim.ptx.syntax import Function, Name, Number, Statement, Variable

_AREA = "dynamic stack"
_TOP = "top of the dynamic stack"
#: Eight times the whole stack that the driver gives a thread unless asked for more.
_AREA_BYTES = 8 << 10


def reserve_dynamic_stack(function: Function) -> None:
    """Gives a function that needs it the area, and a first instruction that empties it."""
    body, scope = function.body or [], function.scope
    if _AREA not in scope.names and any(each.words[0] == "alloca" for each in body):
        scope.names[_AREA] = area = Variable(_AREA, "local", B8, _AREA_BYTES, 16, function.line)
        function.variables.append(area)
        empty = Statement(("stackrestore", "u64"), (Number(0),), None, scope, function.line, None)
        function.prologue.append(empty)


@instruction("alloca")
def _allocate(ins: Instruction) -> None:
    ins.expect(2, 3)
    type_, top = ins.type("u32", "u64"), ins.hidden_register(_TOP, U64)
    align = np.uint64(max(ins.immediate(2) % 2**32, 8) if len(ins.operands) == 3 else 8)
    size, area, used = ins.read(1, type_), ins.read(Name(_AREA), U64), ins.read(top, U64)
    write, write_top = ins.write(0, type_), ins.write(top, U64)

    def run(g: Group) -> None:
        start = (area(g) + used(g) + align - 1) // align * align
        end = start - area(g) + size(g)
        if (over := np.maximum(end, size(g)) > _AREA_BYTES).any():
            cause = f"stack overflow: `alloca` takes more than {_AREA_BYTES} bytes in one call"
            raise g.batch.error("illegal", cause, "Use global memory.", g.ids[over.argmax()])
        write(g, start.astype(type_.dtype))
        write_top(g, end)

    ins.do(run)


@instruction("stacksave", "stackrestore")
def _save_or_restore(ins: Instruction) -> None:
    ins.expect(1)
    type_, top = ins.type("u32", "u64"), ins.hidden_register(_TOP, U64)
    if ins.opcode == "stacksave":
        read, write, dtype = ins.read(top, U64), ins.write(0, type_), type_.dtype
    else:
        read, write, dtype = ins.read(0, type_), ins.write(top, U64), U64.dtype
    ins.evaluate(lambda g: write(g, read(g).astype(dtype)))
