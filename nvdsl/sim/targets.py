"""A module's target, and the instructions that each target has."""

from __future__ import annotations

import re

from nvdsl.errors import DeviceError
from nvdsl.sim.hardware import GPUS, Gpu, Target
from nvdsl.sim.ptx.syntax import Module

_NAME = re.compile(r"(?:sm|compute)_(\d{2,3})([af]?)")


def target_of(module: Module, gpu: Gpu) -> Target:
    """Refuses, as the driver does, a module that is not for this GPU."""
    named = next(filter(None, map(_NAME.fullmatch, module.target)), None)
    target = Target(int(named[1]), named[2]) if named else gpu.target
    if not gpu.runs(target):
        others = [name for name, other in GPUS.items() if other.runs(target)]
        raise DeviceError(
            f"the PTX is for {target}, and the {gpu.info.name} is {gpu.target}",
            f"Set NVDSL_SIM_GPU to {' or '.join(others)}."
            if others
            else f"No simulated GPU runs {target}. Compile for {gpu.target}.",
        )
    return target
