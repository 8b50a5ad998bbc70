"""Asking what the current kernel is compiled for, and requiring a feature of it."""

from __future__ import annotations

from nvdsl import config
from nvdsl.arch import Architecture, Feature, architecture, where_found
from nvdsl.errors import CompileError, MissingFeature
from nvdsl.ir.target import Target
from nvdsl.ir.trace import current


def device_target(what: str, needs: Feature | None = None, instead: str = "") -> Target:
    """The current kernel's target. `what` names, for errors, the thing that `needs` a feature.

    `instead` starts the remedy.
    """
    found = current().target
    if found is None:
        raise CompileError(
            f"{what} exists only on the device, and this is a host program",
            "Move it into a kernel.",
        )
    if needs and not found.arch.has(needs):
        raise MissingFeature(
            f"{what} needs {where_found(needs)}, and the target is {found.arch}",
            f'{instead}Test nv.target().has("{needs}") first, or compile for a GPU that has it'
            f"{_simulated_with(needs)}.",
        )
    return found


def _simulated_with(feature: Feature) -> str:
    having = [name for name, chip in config.SIM_GPUS.items() if Architecture.of(chip).has(feature)]
    return f", or simulate one with NVDSL_DEVICE=sim NVDSL_SIM_GPU={having[0]}" if having else ""


def target() -> Architecture:
    """The `nv.Architecture` that is being compiled for, in place of CUDA's `__CUDA_ARCH__`.

    It is a compile-time value, so `if nv.target().has("wgmma"):` traces only one branch.

    Limits:
        Only in a kernel, a host program or what they call. Elsewhere, use `Architecture.of`.
    """
    trace = current()
    return trace.target.arch if trace.target else architecture(trace.launch_arch)
