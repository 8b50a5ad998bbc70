"""What the interface knows of an architecture's kernel."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import nvdsl as nv


class Config(NamedTuple):
    head_dim: int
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
        """Takes `(*operands, tiles, scale, prescale, causal, config)`.

        Exponents are `scores * prescale * scale`. `scale` is above zero, and includes log2(e).
        """

    def config_for(self, arch: nv.Architecture, head_dim: int) -> Config: ...

    def operands(self, config: Config, *views: nv.ArrayView) -> tuple[Any, ...]:
        """Q, K, V and the output, as the kernel takes them."""
