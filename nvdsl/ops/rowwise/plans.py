"""How a row that is staged in shared memory is divided among threads and blocks."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.arrays import VECTOR_BYTES


class Plan(NamedTuple):
    #: The threads of a block that share a row: part of a warp, or else the whole block.
    lanes: int
    #: The most vectors of a row that each of them holds.
    vectors_per_lane: int
    #: The blocks of a cluster that share a row.
    cluster: int = 1
    #: The arrays whose rows are staged together.
    inputs: int = 1

    @property
    def threads(self) -> int:
        return max(self.lanes, 128)

    @property
    def rounds(self) -> int:
        """Short rows are taken several at a time, so that each thread has 64 bytes in flight."""
        return max(4 // (self.vectors_per_lane * self.inputs), 1)

    @property
    def rows(self) -> int:
        return self.threads // self.lanes * self.rounds

    @property
    def vectors(self) -> int:
        return self.lanes * self.vectors_per_lane * self.cluster

    def runs_on(self, arch: nv.Architecture) -> bool:
        vectors = self.rounds * self.inputs * self.vectors_per_lane * self.threads
        return (
            arch.has("cp.async")
            and (self.cluster == 1 or arch.has("clusters"))
            and vectors * VECTOR_BYTES < arch.max_shared_bytes_per_block
        )


#: A row takes the first that holds it and runs on the GPU. A block takes at most 64 KiB, so that
#: three fit on an SM, until the cluster can grow no more.
PLANS = (
    *(Plan(lanes, 1) for lanes in (1, 2, 4, 8)),
    *(Plan(8, 2), Plan(8, 4), Plan(16, 4), Plan(32, 4), Plan(32, 8)),
    *(Plan(128, 4), Plan(256, 4), Plan(256, 8)),
    *(Plan(256, 16, blocks) for blocks in (1, 2, 4, 8)),
    Plan(1024, 12, 8),
    *(Plan(lanes, 1, inputs=2) for lanes in (1, 2, 4, 8)),
    *(Plan(lanes, 2, inputs=2) for lanes in (8, 16, 32)),
    *(Plan(32, 4, inputs=2), Plan(128, 2, inputs=2), Plan(128, 4, inputs=2)),
    *(Plan(256, 4, blocks, inputs=2) for blocks in (1, 2, 4, 8)),
    *(Plan(256, 8, inputs=2), Plan(256, 8, 8, inputs=2), Plan(512, 8, 8, inputs=2)),
)


@functools.lru_cache(maxsize=1024)
def choose_plan(
    shape: tuple[int, int],
    strides: tuple[tuple[int, int], ...],
    vector_width: int,
    capability: tuple[int, int],
) -> tuple[Plan, bool] | None:
    """The plan and whether rows are ragged; None if the rows cannot be staged.

    `strides` are the result's, and then each input's.
    """
    rows, width = shape
    if width < vector_width or any(stride < 0 or step != 1 for stride, step in strides):
        return None
    # All their vectors have to start at the same columns.
    if rows > 1 and len({stride % vector_width for stride, _ in strides}) > 1:
        return None
    most_shift = vector_width - math.gcd(strides[0][0], vector_width) if rows > 1 else 0
    vectors = nv.ceil_div(width + most_shift, vector_width)
    ragged = bool(most_shift or width % vector_width)
    arch, inputs = nv.Architecture.of(capability), len(strides) - 1
    fitting = (plan for plan in PLANS if plan.inputs == inputs and vectors <= plan.vectors)
    return next(((plan, ragged) for plan in fitting if plan.runs_on(arch)), None)
