"""The GPU benchmark's own command, and its check. tests/hardware runs each of its cases."""

import json
import subprocess
import sys

import pytest

from tests.driver.stand_in import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")
pytestmark = pytest.mark.nvdsl_sim


def test_a_dry_run_of_one_group(tmp_path):
    options = "chapter5", "--dry-run", "--output", tmp_path / "run"
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "run.json").read_text())
    (row,) = report["rows"]
    assert report["gpu"].startswith("Stand-in") and row["ratios"]["cuBLAS"] > 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "fault", [lambda out: out[-1, -1].fill_(torch.nan), lambda x: x.mul_(1.01)]
)
def test_a_wrong_result_is_not_timed(fault):
    from benchmarks.gpu_cases import Cases
    from tests.hardware.cases.benchmark import run_case

    case = next(iter(Cases("cpu", tiny=True, tune=False)))
    case.ours = lambda a, b, out: fault(out.copy_(a.double() @ b.double()))
    with pytest.raises(AssertionError, match="wrong, by"):
        run_case(case, 1, 0)
