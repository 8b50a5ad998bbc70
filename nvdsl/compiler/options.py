"""What a compile can be asked for."""

from __future__ import annotations

from dataclasses import dataclass

from nvdsl.errors import ArgumentError

#: The architectures that both LLVM and ptxas know, each with the first PTX version that has it.
FIRST_PTX_VERSION = {
    "sm_75": (6, 3),
    "sm_80": (7, 0),
    "sm_86": (7, 1),
    "sm_87": (7, 4),
    "sm_88": (9, 0),
    "sm_89": (7, 8),
    "sm_90": (7, 8),
    "sm_90a": (8, 0),
    "sm_100": (8, 6),
    "sm_100a": (8, 6),
    "sm_100f": (8, 8),
    "sm_103": (8, 8),
    "sm_103a": (8, 8),
    "sm_103f": (8, 8),
    "sm_110": (9, 0),
    "sm_110a": (9, 0),
    "sm_110f": (9, 0),
    "sm_120": (8, 7),
    "sm_120a": (8, 7),
    "sm_120f": (8, 8),
    "sm_121": (8, 8),
    "sm_121a": (8, 8),
    "sm_121f": (8, 8),
}


@dataclass(frozen=True)
class Options:
    """The target, and any further arguments for ptxas."""

    arch: str = "sm_90a"
    ptxas_options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.arch not in FIRST_PTX_VERSION:
            raise ArgumentError(
                f"{self.arch!r} is not an architecture that nvdsl compiles for",
                f"Choose one of {', '.join(FIRST_PTX_VERSION)}.",
            )
        if isinstance(self.ptxas_options, str):
            raise ArgumentError(
                "ptxas_options is one string", f"Pass a tuple: ({self.ptxas_options!r},)."
            )
        object.__setattr__(self, "ptxas_options", tuple(self.ptxas_options))
