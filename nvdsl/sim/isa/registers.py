"""`setmaxnreg`: warps hand registers to one another through their block's pool.

Each warp is served alone. PTX asks a warpgroup to run one instruction together, but Triton gives
the warps of a warpgroup different roles, each with an instruction of its own.
"""

from __future__ import annotations

import math

import numpy as np

from nvdsl.errors import KernelError
from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.flow import Gate
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.isa.convergence import converge
from nvdsl.sim.ptx.scalars import Array


class _RegisterFile:
    """The registers for each thread of each warp.

    Only ptxas knows how many a thread starts with. This assumes the most that the kernel's
    directives and its block allow, so a request that hangs here also hangs on a GPU.
    """

    def __init__(self, batch: Batch) -> None:
        directives = batch.launch.kernel.function.directives
        bound = directives.get("maxntid") or directives.get("reqntid") or (0,)
        threads = max(math.prod(bound), batch.stride) * max(
            (1, *directives.get("minnctapersm", ()))
        )
        most = batch.launch.kernel.program.gpu.info.registers_per_sm // threads // 8 * 8
        self.batch = batch
        self.start = min(most, 256, *directives.get("maxnreg", ()))
        self.held = np.full((batch.blocks, batch.launch.warps_per_block), self.start)

    def spare(self) -> Array:
        """Each block's pool, which includes what warps held when they exited."""
        running = self.batch.alive.reshape(self.held.shape) != 0
        return np.asarray((self.start - self.held * running).sum(axis=1))

    def resize(self, g: Group, count: int) -> Array:
        """Serves each warp that it can, and says which lanes now have `count`."""
        extra = np.zeros_like(self.held)
        extra.flat[g.lanes.warps] = count - self.held.flat[g.lanes.warps]
        served = (extra != 0) & ((extra < 0) | (extra.cumsum(axis=1) <= self.spare()[:, None]))
        self.held[served] = count
        self.batch.changes += bool(served.any())
        return np.asarray(self.held.take(g.ids >> 5) == count)

    def explain(self, g: Group, count: int) -> KernelError:
        cause = (
            f"deadlock: this warp waits for {count} registers a thread, but each starts with at"
            f" most {self.start}, and the other warps do not give back enough"
        )
        remedy = "Ask for fewer, or let another warpgroup give back more."
        return self.batch.error("deadlock", cause, remedy, g.ids[0])


@instruction("setmaxnreg")
def _set_registers(ins: Instruction) -> None:
    ins.choice("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        ins.choice(modifier)
    ins.expect(1)
    if (count := ins.immediate(0)) not in range(24, 257, 8):
        raise ins.error(f"`setmaxnreg` takes a multiple of 8 from 24 to 256, not {count}")
    converge(ins)
    ins.do(
        Gate(
            lambda g: g.batch.unit(_RegisterFile).resize(g, count),
            lambda g: g.batch.unit(_RegisterFile).explain(g, count),
        )
    )
