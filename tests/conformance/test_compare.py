"""The whole path of the GPU comparison, with the stand-in driver in the GPU's place."""

import subprocess
import sys

import pytest

from tests.conformance import hardware
from tests.conformance.corpus import CASES
from tests.driver import stand_in
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_sim


def compare(*arguments, **settings):
    command = [sys.executable, "-m", "tests.conformance.compare", *arguments]
    environment = stand_in.environment(**settings)
    return subprocess.run(
        command, env=environment, cwd=stand_in.ROOT, capture_output=True, text=True
    )


def test_saved_outputs_are_checked_from_then_on(tmp_path):
    done = compare("triton-softmax", "cuda-wgmma-k_128", "ptx-add_s32", "--save", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 are identical" in done.stdout
    (recording,) = hardware.recordings(tmp_path)
    assert set(recording.cases) == {"triton-softmax", "ptx-add_s32"}, "the third is too large"

    case = CASES["ptx-add_s32"]
    hardware.verify(case, [recording])
    recording.cases[case.name][1][0][40] ^= 1
    with pytest.raises(AssertionError, match=r"1 of \d+ elements"):
        hardware.verify(case, [recording])
    assert recording.outputs_for(case.name, CASES["ptx-sub_s32"].trial()) is None


@pytest.mark.parametrize(
    ("gpu", "tally"),
    [
        (100, "4 passed, 0 failed, 1 skipped"),
        sweep(80, "1 passed, 0 failed, 4 skipped"),
        sweep(120, "3 passed, 0 failed, 2 skipped"),
    ],
)
def test_another_gpu_runs_each_case_whose_instructions_it_has(gpu, tally):
    names = "ptx-add_s32", "cuda-im2col_load-4", "cuda-wgmma-k_128", "cuda-im2col_wide-W"
    done = compare(*names, "gluon-product_pair", gpus=[gpu])
    assert done.returncode == 0 and tally in done.stdout, done.stdout + done.stderr


@pytest.mark.sweep
def test_a_fault_is_reported_and_the_stand_in_cannot_pass_for_hardware():
    # Each new process meets the failure at its first tensor map, which only the first case has.
    failure = {"fail_at": "cuTensorMapEncodeTiled", "failure": "ILLEGAL_INSTRUCTION"}
    done = compare("cuda-tma_load-1-None", "ptx-add_s32", "--save", **failure)
    assert "1 failed on the GPU" in done.stdout and "1 are identical" in done.stdout
    assert done.returncode == 1 and "not hardware" in done.stderr
