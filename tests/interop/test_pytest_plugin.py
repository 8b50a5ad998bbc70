"""A user's own test suite, run by pytest with the plugin."""

import os
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from tests.driver import stand_in
from tests.interop.manual import python_blocks

SUITE = """
import pytest

def test_plain(nvdsl_device, nvdsl_torch_device):
    print("<plain", nvdsl_device.kind, nvdsl_torch_device, end=">")

@pytest.mark.nvdsl_sim
def test_checks(nvdsl_device, nvdsl_torch_device):
    print("<checks", nvdsl_device.kind, nvdsl_torch_device, end=">")

@pytest.mark.parametrize("arch", [
    pytest.param(arch, marks=pytest.mark.nvdsl_gpu(arch)) for arch in (None, "sm_80", "sm_90a")
])
def test_hardware(arch):
    print("<hardware", arch, end=">")
"""


#: By its entry point, where the tree is installed.
PLUGIN = "nvdsl" if entry_points(group="pytest11", name="nvdsl") else "nvdsl.pytest_plugin"


def run_suite(folder, environment, *options, suite=SUITE):
    (folder / "test_kernels.py").write_text(suite)
    # Other plugins only cost time.
    environment = environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "-s", "--strict-markers", *options]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done, re.findall("<(.*?)>", done.stdout)


def test_the_manuals_repository_passes_on_the_simulator(tmp_path):
    kernels, suite = python_blocks("testing.md")
    (tmp_path / "kernels.py").write_text(kernels)
    environment = os.environ | {"NVDSL_DEVICE": "cuda"}
    done, _ = run_suite(tmp_path, environment, "--nvdsl-device=sim", suite=suite)
    assert "3 passed, 1 skipped" in done.stdout, done.stdout


def test_on_a_gpu_only_what_it_cannot_run_is_skipped(tmp_path):
    done, ran = run_suite(tmp_path, stand_in.environment(gpus=[86]), "-rs")
    assert ran == ["plain cuda cuda", "checks sim cpu", "hardware None", "hardware sm_80"]
    assert "needs a GPU that runs sm_90a" in done.stdout


EACH_GPU = """
import pytest
import nvdsl as nv

@pytest.fixture
def chip():
    info = nv.device_info()
    return f"{info.kind}{info.compute_capability[0]}"

def test_plain(chip):
    print("<plain", chip, end=">")

@pytest.mark.nvdsl_needs("tcgen05")
def test_feature(chip):
    print("<feature", chip, end=">")

@pytest.mark.nvdsl_on("a100", "rtx5090")
def test_named(chip):
    print("<named", chip, end=">")

@pytest.mark.parametrize("case", [pytest.param(0, marks=pytest.mark.nvdsl_on("b200"))])
def test_case(chip, case):
    print("<case", chip, end=">")
"""


def test_one_run_covers_several_simulated_gpus(tmp_path):
    _, ran = run_suite(tmp_path, dict(os.environ), "--nvdsl-sim-gpu=a100,b200", suite=EACH_GPU)
    assert ran == ["plain sim8", "plain sim10", "feature sim10", "named sim8", "case sim10"]


def test_a_named_gpu_is_simulated_unless_it_is_there(tmp_path):
    _, ran = run_suite(tmp_path, stand_in.environment(gpus=[80]), suite=EACH_GPU)
    assert ran == ["plain cuda8", "named cuda8", "named sim12", "case sim10"]


def test_asking_for_a_gpu_that_is_not_there_fails_the_run(tmp_path):
    done, ran = run_suite(tmp_path, stand_in.environment(gpus=[]), "--nvdsl-device=cuda")
    assert (done.returncode, ran) == (pytest.ExitCode.USAGE_ERROR, [])
    assert "no NVIDIA driver with a GPU" in done.stderr
