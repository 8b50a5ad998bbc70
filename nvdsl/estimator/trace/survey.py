"""The first trace: whole waves of blocks, for what each block costs and what misses L2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from nvdsl.estimator.caches import Stream
from nvdsl.estimator.launches import Array
from nvdsl.estimator.sass.flow import BasicBlock, Step
from nvdsl.estimator.trace.accesses import request_of
from nvdsl.estimator.trace.groups import Group

Mark = tuple[Array, int, Counter[BasicBlock]]


def reaches_l2(step: Step) -> bool:
    return step.effect is not None and step.effect.kind in ("global", "tma")


class Survey:
    """A `Recorder`. With no stream, it only adds up the costs."""

    def __init__(self, blocks: int, costs: Mapping[BasicBlock, float], l2: Stream | None) -> None:
        self.is_recording = True
        self.progress: Array = np.zeros(blocks)
        #: How many warps went through each basic block.
        self.visits = Counter[BasicBlock]()
        #: An address that each instruction used.
        self.origins: dict[int, int] = {}
        self._costs, self._l2 = costs, l2
        self._requests: list[Hashable] = []
        self._warps: dict[int, Array] = {}

    def observe(self, g: Group, step: Step) -> None:
        if self._l2 is not None and reaches_l2(step) and (request := request_of(g, step)):
            self._requests.append((step.site, request.executions, len(request.keys)))
            self.origins[step.site] = request.origin
            if self.is_recording:
                self._l2.add(request)

    def leave(self, g: Group, block: BasicBlock) -> Hashable:
        if self.is_recording:
            if g.key not in self._warps:
                self._warps[g.key] = g.warps_of(g.mask).sum(axis=1)
            self.progress[g.blocks] += self._warps[g.key] * self._costs[block]
            self.visits[block] += int(self._warps[g.key].sum())
        requests, self._requests = tuple(self._requests), []
        return requests

    def mark(self) -> Mark:
        return self.progress.copy(), len(self._l2 or ()), self.visits.copy()

    def repeat(self, before: Mark, start: Mark, times: int) -> None:
        self.progress += (self.progress - start[0]) * times
        self.visits.update({x: count * times for x, count in (self.visits - start[2]).items()})
        if self._l2 is not None:
            self._l2.repeat(before[1], start[1], times)
