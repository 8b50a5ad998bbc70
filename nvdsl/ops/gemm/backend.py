"""What an architecture adds to `matmul`: its configurations, and the launch of each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import nvdsl as nv
from nvdsl.ops.gemm.problem import Gemm, Problem

#: A named tuple of numbers. Stored tuning results hold its fields, in order.
Config = tuple[Any, ...]
ConfigT = TypeVar("ConfigT", bound=Config)


class Launch(NamedTuple):
    kernel: nv.Kernel
    arguments: tuple[Any, ...]
    grid: int
    block: int
    cluster: int = 1

    def run(self) -> None:
        _configured(self.kernel, self.grid, self.block, self.cluster)(*self.arguments)

    def compile(self, arch: str) -> nv.CompiledKernel:
        shape: dict[str, Any] = {"block": self.block, "cluster": self.cluster}
        return self.kernel.compile(*self.arguments, **shape, arch=arch)


@functools.lru_cache(maxsize=4096)
def _configured(kernel: nv.Kernel, grid: int, block: int, cluster: int) -> Callable[..., None]:
    return kernel.configure(grid=grid, block=block, cluster=cluster)


@dataclass(frozen=True, eq=False)
class Backend(Generic[ConfigT]):
    #: What a target must have, as `nv.Architecture.has` names it.
    features: tuple[Any, ...]
    configs: tuple[ConfigT, ...]
    #: Whether a configuration can run the problem: its types, its scales, and the SM's limits.
    fits: Callable[[Problem, ConfigT], bool]
    #: Lower is faster. It only ranks this backend's configurations.
    cost: Callable[[Problem, ConfigT], float]
    launch: Callable[[Gemm, Problem, ConfigT], Launch]
    #: Whether the kernel needs an `out` that TMA can store to. Any other is then copied.
    stores_by_tma: Callable[[ConfigT], bool] = lambda config: False
    #: With S above 1, `out` is a workspace of f32, there is no epilogue, and the kernel leaves the
    #: sum over slice s of K in batch `batch * S + s`. A second kernel adds those up.
    workspace_slices: Callable[[ConfigT], int] = lambda config: 1
