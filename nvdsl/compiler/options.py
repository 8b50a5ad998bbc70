"""What a compile can be asked for."""

from __future__ import annotations

from dataclasses import dataclass

from nvdsl.arch import DEFAULT, architecture
from nvdsl.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    """The target, and any further arguments for ptxas."""

    arch: str = DEFAULT.name
    ptxas_options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "arch", architecture(self.arch).name)
        if isinstance(self.ptxas_options, str):
            raise ArgumentError(
                "ptxas_options is one string", f"Pass a tuple: ({self.ptxas_options!r},)."
            )
        object.__setattr__(self, "ptxas_options", tuple(self.ptxas_options))
