"""The choice of a grouped product's configuration, from its sizes and the number of groups."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.ends import Ends, TileTable
from nvdsl.ops.gemm import dispatch, sm80, sm90, sm100, sm120
from nvdsl.ops.gemm.backend import Backend
from nvdsl.ops.gemm.groups import Groups
from nvdsl.ops.gemm.operands import TILE_K_BYTES
from nvdsl.ops.gemm.problem import Gemm, Problem

Ragged = Literal["m", "k"]
_BACKENDS: tuple[Backend[Any], ...] = sm100.BACKEND, sm90.BACKEND, sm120.BACKEND, sm80.BACKEND


class Choice(NamedTuple):
    #: One of `matmul`'s.
    config: Any
    cluster_along_n: bool = False

    @property
    def cluster(self) -> tuple[int, int]:
        """Its blocks along M and along N."""
        blocks = getattr(self.config, "cluster", 1)
        return (1, blocks) if self.cluster_along_n else (blocks, 1)

    @property
    def rows(self) -> int:
        """Of a cluster's tile."""
        return int(self.config.tile_m * self.cluster[0])


def _likely(problem: Problem, groups: int, ragged: Ragged, choice: Choice) -> Problem:
    """The dense product with as many tiles and K tiles as random groups would have."""
    if ragged == "k":
        # On average a group leaves half of its last tile empty.
        return problem._replace(k_bytes=problem.k_bytes // groups + TILE_K_BYTES // 2)
    filled, columns = min(groups, problem.m), choice.config.tile_n * choice.cluster[1]
    tiles = max(nv.ceil_div(problem.m + filled * choice.rows // 2, choice.rows), filled)
    return problem._replace(m=tiles * choice.rows, n=nv.ceil_div(problem.n, columns) * columns)


@functools.lru_cache(maxsize=4096)
def ranked(problem: Problem, groups: int, ragged: Ragged) -> tuple[Choice, ...]:
    """The most promising first."""
    backend = next((b for b in _BACKENDS if all(map(problem.arch.has, b.features))), None)
    if backend is None:
        raise nv.ArgumentError(
            f"grouped_matmul has no kernel for {problem.arch}",
            "It needs tensor cores of sm_80 or later.",
        )
    choices = [
        Choice(config, ragged == "m" and backend is sm90.BACKEND)
        for config in backend.configs
        if getattr(config, "persistent", True)
        and backend.workspace_slices(config) == 1
        and backend.fits(problem, config)
    ]
    return tuple(
        sorted(choices, key=lambda c: backend.cost(_likely(problem, groups, ragged, c), c.config))
    )


def run(gemm: Gemm, ends: Ends, ragged: Ragged) -> None:
    problem = Problem.of(gemm)
    choice = ranked(problem, ends.groups, ragged)[0]
    table = TileTable.of(gemm.like, ends, choice.rows if ragged == "m" else None)
    if ragged == "m":
        # The grid is for the most tiles that there can be.
        problem = problem._replace(m=table.capacity * choice.rows)
    gemm = gemm._replace(groups=Groups(table, ends.groups, ragged, choice.cluster_along_n))
    dispatch.run_config(gemm, problem, choice.config)
