"""What a compile can be asked for."""

from __future__ import annotations

from dataclasses import dataclass, field

from nvdsl import config
from nvdsl.arch import architecture, native_target
from nvdsl.errors import ArgumentError


def compile_target(arch: str | None = None) -> str:
    """What is compiled for when no device decides: `arch`, or else the simulator's GPU."""
    if arch is None:
        return native_target(config.SIM_GPUS[config.sim_gpu()])
    return architecture(arch).name


@dataclass(frozen=True)
class Options:
    """The target, and any further arguments for ptxas."""

    arch: str = field(default_factory=compile_target)
    ptxas_options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "arch", architecture(self.arch).name)
        if isinstance(self.ptxas_options, str):
            raise ArgumentError(
                "ptxas_options is one string", f"Pass a tuple: ({self.ptxas_options!r},)."
            )
        object.__setattr__(self, "ptxas_options", tuple(self.ptxas_options))
