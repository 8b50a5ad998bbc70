"""What a call of an op would launch on a simulated GPU. Nothing runs."""

import contextlib
import os
from unittest import mock

from nvdsl.compiler import Binary
from nvdsl.config import DEVICE_VARIABLE, SIM_GPU_VARIABLE
from nvdsl.ops.gemm import dispatch
from nvdsl.ops.gemm.problem import Problem
from nvdsl.runtime.observers import Observer, observed_by


def simulating(gpu: str) -> contextlib.AbstractContextManager:
    return mock.patch.dict(os.environ, {DEVICE_VARIABLE: "sim", SIM_GPU_VARIABLE: gpu})


class _DryRun(Observer):
    is_dry_run = True

    def __init__(self) -> None:
        self.builds = []

    def skipped(self, build) -> None:
        self.builds.append(build)


def binaries(call) -> list[Binary]:
    with observed_by(_DryRun()) as dry_run:
        call()
    return [build.binary for build in dry_run.builds]


def problem_of(call) -> Problem:
    """Of a call of `matmul`."""
    with mock.patch.object(dispatch, "_run") as run, observed_by(_DryRun()):
        call()
    return run.call_args.args[1]


def in_configuration(call, config):
    """A call of `matmul` that takes this configuration. It must have no plan yet."""

    def forced():
        with mock.patch.object(dispatch, "ranked", lambda problem: (config,)):
            return call()

    return forced
