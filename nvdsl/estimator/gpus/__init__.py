"""The GPUs that can be estimated, and where each of their parameters comes from.

docs/estimates.md has the sources in full. "Fitted" marks what was set from the fitted part of
benchmarks/published, for all kernels alike, and "assumed" what no source was found for. A row that
starts from another GPU's assumes that GPU's value for each parameter that it does not restate.
"""

from __future__ import annotations

from nvdsl.arch import architecture
from nvdsl.device import DeviceInfo
from nvdsl.errors import ArgumentError
from nvdsl.estimator.gpus.ampere import A100
from nvdsl.estimator.gpus.blackwell import B200
from nvdsl.estimator.gpus.geforce import RTX_4090, RTX_5090
from nvdsl.estimator.gpus.hopper import H100
from nvdsl.estimator.gpus.parameters import Gpu

__all__ = ["GPUS", "H100", "Gpu", "model_of", "name_of"]

#: By the names that NVDSL_SIM_GPU takes.
GPUS = {"a100": A100, "rtx4090": RTX_4090, "h100": H100, "b200": B200, "rtx5090": RTX_5090}


def name_of(gpu: object) -> str:
    """The key in `GPUS` that a user means."""
    if not isinstance(gpu, str) or gpu.lower() not in GPUS:
        raise ArgumentError(
            f"there is no model of the GPU {gpu!r}", f"Choose from: {', '.join(GPUS)}."
        )
    return gpu.lower()


def model_of(info: DeviceInfo) -> str | None:
    """The key of the GPU that has a device's architecture, if one does."""
    own = info.compute_capability
    return next(
        (name for name, x in GPUS.items() if architecture(x.target).compute_capability == own), None
    )
