"""Traces a sample of a launch's blocks, and gives the work of the SM that ends last."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nvdsl.estimator.caches import Stream, Traffic
from nvdsl.estimator.gpus import Gpu
from nvdsl.estimator.launches import Array, KernelLaunch
from nvdsl.estimator.misses import (
    Requests,
    bound_by_arrays,
    grid_bytes,
    grid_requests,
    local_misses,
    misses_of,
    unknown_misses,
)
from nvdsl.estimator.replay.machine import BlockPaths, Workload
from nvdsl.estimator.replay.segments import cost, segments_of
from nvdsl.estimator.roles import roles_of
from nvdsl.estimator.sass.cubins import Kernel
from nvdsl.estimator.sass.flow import BasicBlock, Program
from nvdsl.estimator.sass.slicing import Slice
from nvdsl.estimator.trace.inputs import Inputs
from nvdsl.estimator.trace.interpreter import Assumptions
from nvdsl.estimator.trace.memories import Tickets
from nvdsl.estimator.trace.meter import OverBudget
from nvdsl.estimator.trace.paths import Paths
from nvdsl.estimator.trace.survey import Survey, reaches_l2
from nvdsl.estimator.trace.tracer import Tracer
from nvdsl.estimator.waves import busiest_share

#: In a `Meter`'s units: what one wave's survey may cost, and when no more waves are taken.
_WAVE_BUDGET = 150_000_000
_ENOUGH_WORK = 12_000_000
_MAX_WAVES = 8
#: A survey that is over its budget tries again with so many times fewer blocks.
_CUT = 8
#: Threads of the later blocks whose costs are sampled.
_SAMPLE_THREADS = 150_000
#: Then all are followed, so many threads at a time, within a budget that is larger if data matter.
_CENSUS_THREADS, _MAX_CENSUS = 600_000, 1 << 19
#: Clusters that steal work end no further apart than this, in mean tiles, if the tiles are alike.
_UNEVEN_TILES = 3
_EVEN_BUDGET, _UNEVEN_BUDGET = 10_000_000, 1_000_000_000


@functools.lru_cache(maxsize=64)
def _slices(program: Program) -> tuple[Slice, Slice, Slice]:
    """For paths alone, for L2's traffic too, and for every effect."""
    return (
        Slice(program, lambda step: False),
        Slice(program, reaches_l2),
        Slice(program, lambda step: True),
    )


_segments = functools.lru_cache(maxsize=64)(segments_of)


class Sample(NamedTuple):
    work: Workload
    #: A cluster that may outlast the rest, and how far into the grid it starts.
    straggler: tuple[float, Workload] | None
    #: The arrays that it used, and whether their contents may matter.
    arrays: list[range]
    needs_data: bool
    assumptions: Assumptions
    #: For a grid so uneven that no SM's share stands for it.
    totals: dict[str, float]


class Sampler:
    def __init__(self, kernel: Kernel, launch: KernelLaunch, gpu: Gpu, resident: int) -> None:
        self._kernel, self._launch, self._gpu, self._resident = kernel, launch, gpu, resident
        self._size = math.prod(launch.shape.cluster)
        self._threads = math.prod(launch.shape.block) * self._size
        self._clusters = math.prod(launch.shape.grid) // self._size
        #: With cluster launch control, one wave starts and takes over the rest.
        self._whole_grid, wave = self._clusters, gpu.clusters(self._size) * resident
        self._clusters = min(self._clusters, wave) if kernel.program.steals_work else self._clusters
        self._paths_only, self._with_l2, self._whole = _slices(kernel.program)
        self._segments = _segments(kernel.program, gpu)
        self._block_costs = {block: cost(each, gpu) for block, each in self._segments.items()}
        self._tickets = Tickets()
        self._assumptions: Assumptions = {}
        #: By cluster, for those that were surveyed; and by site.
        self._costs: dict[int, float] = {}
        self._arrays: dict[int, range] = {}
        #: Of the warps of the first waves and of the census.
        self._visits = Counter[BasicBlock]()

    def sample(self, cached: Collection[range], l1_bytes: int) -> Sample:
        """`cached` has the arrays that earlier launches left in L2."""
        launch, gpu, size, resident = self._launch, self._gpu, self._size, self._resident
        l2 = self._survey_waves()
        if self._clusters < self._whole_grid:
            l2 = self._after_stealing(l2)
        share = busiest_share(self._costs, self._clusters, gpu.clusters(size), resident)
        traced = list(dict.fromkeys([*share.clusters, *{share.straggler} - {None}]))
        inputs = self._inputs(np.array(traced))
        paths = self._trace(inputs)
        follows_data = self._paths_only.reads_arrays and len(set(self._costs.values())) > 1
        is_uneven = follows_data or share.straggler is not None
        is_counted = is_uneven and len(self._costs) == self._clusters
        if requests := grid_requests(paths, self._visits) if is_counted else {}:
            l2 = self._for_whole_grid(l2, np.array(traced), requests)
        bound_by_arrays(l2, self._arrays, self._stores(), cached, gpu.l2_bytes)
        visits = list(paths.visits)
        roles, mma_role = roles_of(paths.paths, visits)
        blocks = [
            BlockPaths(roles[at : at + inputs.warps], paths.paths[at : at + inputs.warps])
            for at in range(0, len(roles), inputs.warps)
        ]
        clusters = {each: blocks[at * size : (at + 1) * size] for at, each in enumerate(traced)}
        arrays = list(dict.fromkeys(self._arrays.values()))
        stacks = self._kernel.stack_bytes * inputs.warps * 32 * min(resident, len(share.clusters))
        local = local_misses(stacks, l1_bytes, gpu.l2_bytes / (share.parts * size))
        others = self._argument_arrays().difference(arrays) if paths.scattered else ()
        work = Workload(
            name=inputs.name,
            image=launch.image,
            visits=visits,
            segments=self._segments,
            clusters=[clusters[each] for each in share.clusters],
            resident=resident,
            repeated=share.repeated,
            mma_role=mma_role,
            misses=misses_of(paths, l1_bytes, l2, local, unknown_misses(others, gpu.l2_bytes)),
            sharers=share.parts * size,
        )
        straggler = None
        if share.straggler is not None:
            alone = [clusters[share.straggler]]
            lone = work._replace(clusters=alone, repeated=(0, 0, 0), sharers=size)
            straggler = share.straggler / self._clusters, lone
        totals = grid_bytes(requests, work.misses) if requests else {}
        for step in self._tickets.guessed:
            self._assumptions["this counter starts at 0", step.instruction.place] = None
        return Sample(work, straggler, arrays, self._whole.reads_arrays, self._assumptions, totals)

    def _for_whole_grid(
        self, traffic: dict[int, Traffic], traced: Array, requests: dict[int, Requests]
    ) -> dict[int, Traffic]:
        """An uneven grid's first waves run each instruction too seldom, too often, or never."""
        if requests.keys() - traffic.keys():
            self._survey(traced, stream := Stream(), is_sample=True)
            traffic = stream.traffic(self._gpu.l2_bytes, self._stores()) | traffic
        return {
            site: each.scaled(requests[site].executions / each.executions)
            for site, each in traffic.items()
            if site in requests and requests[site].executions
        }

    def _stores(self) -> set[int]:
        return {x.site for x in self._kernel.program.steps if x.effect and x.effect.writes}

    def _after_stealing(self, l2: dict[int, Traffic]) -> dict[int, Traffic]:
        """Surveys the whole grid anew if the first wave stops asking while work is left."""
        if self._clusters + self._tickets.cancellations < self._whole_grid:
            if self._tickets.cancellations:
                self._assumptions["no block takes over another's work", None] = None
            self._clusters, self._tickets, self._costs = self._whole_grid, Tickets(), {}
            return self._survey_waves()
        costs = list(self._costs.values())
        if max(costs) - min(costs) > _UNEVEN_TILES * sum(costs) / self._whole_grid:
            guess = "every block takes over as many tiles, though those with short ones take more"
            self._assumptions[guess, None] = None
        return l2

    def _argument_arrays(self) -> set[range]:
        parameters = (each[: len(each) // 8 * 8] for each in self._launch.parameters)
        words = np.frombuffer(b"".join(parameters), np.int64).tolist()
        return set(filter(None, map(self._launch.memory.extent, set(words))))

    def _inputs(self, clusters: Array) -> Inputs:
        blocks = clusters[:, None] * self._size + np.arange(self._size)
        return Inputs(self._kernel, self._launch, blocks.ravel(), self._clusters)

    def _trace(self, inputs: Inputs) -> Paths:
        cluster, rank = np.divmod(np.arange(len(inputs.numbers)), self._size)
        paths = Paths(inputs, (rank == 0) & (cluster < self._resident))
        Tracer(self._whole, inputs, paths, self._tickets, self._assumptions).run()
        for step in sorted(paths.scattered, key=lambda step: step.site):
            guess = "a copy with an unknown tensor map hits L2"
            if step.effect and step.effect.kind == "global":
                guess = "addresses from unknown data are scattered"
            self._assumptions[guess, step.instruction.place] = None
        return paths

    def _survey(self, clusters: Array, l2: Stream | None, is_sample: bool = False) -> int:
        """Notes the clusters' costs, and gives the trace's own. A sample may be surveyed again."""
        inputs = self._inputs(clusters)
        survey = Survey(len(inputs.numbers), self._block_costs, l2)
        code = self._paths_only if l2 is None else self._with_l2
        tracer = Tracer(code, inputs, survey, self._tickets, self._assumptions)
        # A sample for L2 has the clusters that were followed in full already.
        is_affordable = len(clusters) == 1 or (is_sample and l2 is not None)
        tracer.run(None if is_affordable else _WAVE_BUDGET)
        costs = survey.progress.reshape(-1, self._size).sum(axis=1)
        self._costs.update(zip(clusters.tolist(), costs.tolist(), strict=True))
        self._visits.update({} if is_sample else survey.visits)
        for site, address in survey.origins.items():
            if extent := self._launch.memory.extent(address):
                self._arrays[site] = extent
        return tracer.work

    def _survey_waves(self) -> dict[int, Traffic]:
        """The first waves, whole if that is affordable. The last stands for all that follow."""
        total = self._clusters
        wave = min(self._gpu.clusters(self._size) * self._resident, total)
        taken, done, work, l2 = wave, 0, 0, Stream()
        first_try = l2
        self._visits.clear()
        while done < min(total, _MAX_WAVES * taken) and work < _ENOUGH_WORK:
            start, clusters = len(l2), np.arange(done, min(done + taken, total))
            try:
                work += self._survey(clusters, l2)
                done += len(clusters)
            except OverBudget:
                taken, done, work, l2 = max(taken // _CUT, 1), 0, 0, Stream()
                self._tickets = Tickets()
                self._visits.clear()
        l2.weigh(start, 1 + (total - done) / len(clusters))
        self._survey_rest(done, min(total - done, 4 * taken, _SAMPLE_THREADS // self._threads))
        stores = self._stores()
        traffic = l2.traffic(self._gpu.l2_bytes * taken / wave, stores)
        if taken < wave:
            # Fewer blocks share less, so the whole wave counts as far as it was followed.
            for site, whole in first_try.traffic(self._gpu.l2_bytes, stores).items():
                if site in traffic:
                    traffic[site] = whole.scaled(traffic[site].executions / whole.executions)
        return traffic

    def _survey_rest(self, first: int, count: int) -> None:
        """For the costs alone: a sample, and then every block if that is affordable."""
        rest, needs_data = self._clusters - first, self._paths_only.reads_arrays
        # Evenly spaced blocks could all lie on one edge of a grid.
        strata = np.arange(count) + np.random.default_rng(0).random(count)
        later = np.unique(first + (strata * rest / max(count, 1)).astype(int))
        try:
            work = self._survey(later, None, is_sample=count < rest) if count else 0
            budget = _UNEVEN_BUDGET if needs_data else _EVEN_BUDGET
            batch = max(_CENSUS_THREADS // self._threads, 1)
            if 0 < count < rest <= _MAX_CENSUS:
                for start in range(first, self._clusters, batch):
                    # Much of a trace's work is the same for any number of blocks.
                    if work * (self._clusters - start) / batch > budget:
                        break
                    clusters = np.arange(start, min(start + batch, self._clusters))
                    spent = self._survey(clusters, None)
                    work, budget = min(work, spent) if needs_data else spent, budget - spent
        except OverBudget:
            if later[0] not in self._costs:
                self._survey_rest(first, count // _CUT)
        if needs_data and len(self._costs) < self._clusters:
            guess = "the blocks' work may depend on data, and a sample stands for them all"
            self._assumptions[guess, None] = None
