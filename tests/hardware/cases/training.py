"""Trains a whole model. Then checks each backward pass, and times it beside its peers."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")
timing = pytest.importorskip("tests.hardware.timing")


def pytest_generate_tests(metafunc):
    from benchmarks.gpu_cases import backward_cases

    if "case" in metafunc.fixturenames:
        timing.parametrize(metafunc, backward_cases)


@pytest.mark.nvdsl_gpu("sm_80")
def test_a_mixture_of_experts(small, record_property):
    """The example checks itself against PyTorch, and prints both times for a step."""
    command = [sys.executable, "examples/train_moe.py", *["--tiny"] * small]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    record_property("printed", done.stdout[-2000:])
    assert done.returncode == 0, done.stdout


def test_case(case, small, on_hardware, nvdsl_device, record_property):
    record_property("figures", timing.figures_of(case, small, on_hardware, nvdsl_device))
