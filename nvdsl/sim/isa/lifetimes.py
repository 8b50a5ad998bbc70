"""`.pragma "nvdsl.free [address], bytes, threads"`, which ptxas ignores.

It says that a range of shared memory is undefined again, once so many threads have passed it.
Without it, a tensor that reuses the range would seem to have been written.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group


class _Frees:
    def __init__(self, batch: Batch) -> None:
        #: The threads that have passed, by the range's offset in the batch's shared memory.
        self.passed: Counter[int] = Counter()


@instruction("nvdsl.free")
def _free(ins: Instruction) -> None:
    ins.expect(3)
    address, nbytes, threads = ins.address(0, "shared"), ins.immediate(1), ins.immediate(2)

    def run(g: Group) -> None:
        passed = g.batch.unit(_Frees).passed
        (part,) = g.batch.memory.check("shared", g.spread(address(g)), nbytes, g.ids, "frees", 1)
        for offset, count in zip(*np.unique(part.offsets, return_counts=True), strict=True):
            passed[offset] += count
            if passed[offset] >= threads:
                del passed[offset]
                part.segment.flags()[offset : offset + nbytes] = 0
                if part.segment.marks is not None:
                    part.segment.marks[offset : offset + nbytes] = 0

    ins.do(run)
