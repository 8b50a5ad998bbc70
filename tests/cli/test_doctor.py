import sys
from pathlib import Path

import pytest

from tests.driver import stand_in

DOCTOR = [sys.executable, "-m", "nvdsl", "doctor"]


@pytest.mark.nvdsl_sim
def test_it_succeeds_with_no_gpu(nvdsl):
    status, out, _ = nvdsl("doctor")
    assert status == 0 and "PROBLEM" not in out
    assert "Simulated NVIDIA H100 SXM, and matches NumPy" in out


@pytest.mark.parametrize("setting", ["NVDSL_PTXAS", "NVDSL_CACHE_DIR", "NVDSL_DEVICE"])
def test_a_problem_comes_with_its_remedy(nvdsl, monkeypatch, setting):
    Path("file").touch()
    monkeypatch.setenv(setting, "file/below")
    status, out, _ = nvdsl("doctor")
    assert status == 1 and "PROBLEM" in out and setting in out and "Set " in out


def test_it_lists_the_gpus_and_runs_on_one():
    done = stand_in.run(DOCTOR, gpus=(90, 86))
    assert done.returncode == 0 and "cuLaunchKernelEx" in done.calls
    assert "for CUDA 13.0" in done.stdout and "1: Stand-in GPU 1, sm_86" in done.stdout


def test_an_old_driver_is_a_problem():
    done = stand_in.run(DOCTOR, version=12040)
    assert done.returncode == 1 and "PROBLEM: it is for CUDA 12.4" in done.stdout
