"""The comment `// nvdsl.free [address], bytes;`, which a kernel puts after a barrier.

It says that a range of shared memory is undefined again. Without it, a tensor that reuses the range
would seem to have been written.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nvdsl.sim.engine.batch import Batch
from nvdsl.sim.engine.decoder import Instruction, instruction
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import Array


class _Passes:
    """How often each thread has passed each such comment."""

    def __init__(self, batch: Batch) -> None:
        self.counts: dict[Instruction, Array] = defaultdict(lambda: np.zeros(batch.size, int))


@instruction("nvdsl.free")
def _free(ins: Instruction) -> None:
    ins.expect(2)
    address, nbytes = ins.address(0, "shared"), ins.immediate(1)

    def run(g: Group) -> None:
        batch, counts = g.batch, g.batch.unit(_Passes).counts[ins]
        (part,) = batch.memory.check("shared", g.spread(address(g)), nbytes, g.ids, "frees", 1)
        # Only a block's first thread acts: by the time a later one is here, it may have written.
        most = np.zeros(batch.blocks, int)
        np.maximum.at(most, batch.block_of, counts)
        is_first = counts[g.ids] == most[batch.block_of[g.ids]]
        counts[g.ids] += 1
        for offset in np.unique(part.offsets[is_first]):
            part.segment.flags()[offset : offset + nbytes] = 0
            if part.segment.marks is not None:
                part.segment.marks[offset : offset + nbytes] = 0

    ins.do(run)
