"""The GPU benchmark's whole path, at tiny sizes."""

import json
import subprocess
import sys

import pytest

from tests.driver.stand_in import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")


def test_a_dry_run_checks_times_and_reports_every_case(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run", "--output", tmp_path / "run"]
    subprocess.run(command, cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert len(rows) == 38
    assert all(row["ratios"] and row["targets"].keys() <= row["ratios"].keys() for row in rows)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "fault", [lambda out: out[-1, -1].fill_(torch.nan), lambda x: x.mul_(1.01)]
)
def test_a_wrong_result_is_not_timed(fault):
    from benchmarks.gpu import run_case
    from benchmarks.gpu_cases import Cases

    case = next(iter(Cases("cpu", tiny=True, tune=False)))
    case.ours = lambda a, b, out: fault(out.copy_(a.double() @ b.double()))
    assert run_case(case, 1, 0)["failure"].startswith("wrong")
