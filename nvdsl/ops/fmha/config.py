"""What the interface knows of an architecture's kernel."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import nvdsl as nv
from nvdsl.ops.fmha.mask import Causal

#: Of Q and K, and of V. The copies pad any others with zeros, up to the first pair that holds them.
HEAD_DIMS = (64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)


class Problem(NamedTuple):
    """What a kernel is compiled for. The head dims are a pair of `HEAD_DIMS`."""

    head_dim: int
    head_dim_v: int
    causal: Causal = False
    is_windowed: bool = False
    is_packed: bool = False
    has_statistics: bool = False


class Config(NamedTuple):
    #: The tiles' widths, which may be more than the problem's.
    head_dim: int
    head_dim_v: int
    tile_q: int
    tile_kv: int
    #: Of K, and of V.
    stages: int
    threads: int
    blocks_per_sm: int = 1
    #: If not, each tile of queries has a block of its own.
    is_persistent: bool = True


class MainLoop(Protocol):
    """An architecture's module."""

    @property
    def flash_attention(self) -> nv.Kernel:
        """Takes `(*operands, statistics, tiles, masking, scale, prescale, config)`.

        Exponents are `scores * prescale * scale`. `scale` is above zero, and includes log2(e).
        """

    def config_for(self, arch: nv.Architecture, problem: Problem) -> Config | None:
        """None leaves the problem to the next main loop."""

    def operands(self, problem: Problem, config: Config, *views: nv.ArrayView) -> tuple[Any, ...]:
        """Q, K, V and the output, as the kernel takes them."""


def swizzle_for(head_dim: int) -> int:
    """The widest that divides a row of 16-bit numbers."""
    return 64 if head_dim % 64 else 128
