"""What the backward pass's interface knows of an architecture's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import nvdsl as nv

#: The copies pad any other with zeros, up to the next of these.
HEAD_DIMS = 64, 128, 256


class Config(NamedTuple):
    head_dim: int
    tile_q: int
    tile_kv: int
    #: Of Q and dO.
    stages: int
    threads: int
    blocks_per_sm: int = 1
    #: If not, or if the `Form` does not allow it, each tile of keys has a block of its own.
    is_persistent: bool = False
    #: `(config, row, column)` to an offset in a tile of `dq_sums`. By default that is row-major.
    dq_position: Callable[..., Any] | None = None


class Form(NamedTuple):
    """The options of a call that a kernel is compiled for."""

    #: The sign of the scale, and any of it that an f32 cannot hold.
    prescale: int
    deterministic: bool
    packed: bool

    @property
    def allows_persistence(self) -> bool:
        """Tickets need a block for each tile. So do unknown lengths, to be dealt out evenly."""
        return not (self.deterministic or self.packed)


class Scales(NamedTuple):
    #: Above zero, and with log2(e). Exponents are `scores * prescale * exponent`.
    exponent: nv.f32
    #: The caller's scale, by which dQ and dK are multiplied once they are summed.
    gradient: nv.f32


class MainLoop(Protocol):
    """An architecture's module."""

    @property
    def flash_attention_backward(self) -> nv.Kernel:
        """Takes `(*operands, schedule, scales, form, config)`.

        For each tile of keys it sums dK and dV over the tile's steps, and stores them, even if
        there is no step. Each step adds its unscaled dQ to a whole tile of `dq_sums`.
        """

    def config_for(self, arch: nv.Architecture, head_dim: int, form: Form) -> Config | None:
        """None leaves the head dim to the next main loop."""

    @property
    def operands(self) -> Callable[..., tuple[Any, ...]]:
        """`(config, q, k, v, grad, dk, dv, dq_sums, terms, packed)`, as the kernel takes them.

        TMA can load or store each. `dk` and `dv` have the type of `k`, or are partial sums in f32.
        """
