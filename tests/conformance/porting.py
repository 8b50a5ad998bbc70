"""Moves a case to another GPU. An instruction means the same on every target that has it."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nvdsl.arch import architecture, native_target, ptx_runs_on
from nvdsl.compiler import toolchain
from tests.conformance.ptx_text import only_kernel, retargeted, target_of


class CannotRun(Exception):
    pass


def ptx_for(case, trial, capability):
    """The case's PTX, with this GPU's target in place of its own if ptxas accepts that."""
    ptx, target = case.ptx(), native_target(capability)
    if case.name.startswith("nvdsl-") or ptx_runs_on(own := target_of(ptx), capability):
        return ptx
    # ptxas sees neither a launch's cluster nor what its tensor maps hold.
    lacks_clusters = np.prod(trial.cluster) > 1 and capability < (9, 0)
    lacks_maps = architecture(own).compute_capability >= (10, 0) > capability
    ptx = retargeted(only_kernel(ptx, trial.kernel), target)
    if lacks_clusters or lacks_maps or not _assembles(ptx, target):
        raise CannotRun(f"it needs what {own} has and {target} lacks")
    return ptx


def _assembles(ptx, target):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "case.ptx").write_text(ptx)
        command = [toolchain.ptxas(), f"-arch={target}", "case.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
