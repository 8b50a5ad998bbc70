"""The GPU benchmark's own command, and its check. tests/hardware runs each of its cases."""

import json
import subprocess
import sys

import pytest

from tests.driver.stand_in import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")
gpu_cases = pytest.importorskip("benchmarks.gpu_cases")
timing = pytest.importorskip("tests.hardware.timing")
pytestmark = pytest.mark.nvdsl_sim
TINY = gpu_cases.Setup("cpu", tiny=True, tune=False)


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
    case = next(gpu_cases.forward_cases(TINY))
    case.ours = lambda a, b, out: fault(out.copy_(a.double() @ b.double()))
    with pytest.raises(AssertionError, match="wrong, by"):
        timing.run_case(case, 1, 0)


def test_a_wrong_gradient_is_not_timed():
    case = next(gpu_cases.backward_cases(TINY))
    case.ours = lambda a, b, grad: (grad @ b.T, 1.05 * a.T @ grad)
    with pytest.raises(AssertionError, match="wrong, by"):
        timing.run_case(case, 1, 0)


def test_the_peers_do_the_work_that_is_checked():
    """Each passes our check, so neither a peer nor a reference has another mask or other groups."""
    torch.manual_seed(0)
    peers = {"SDPA/FLASH_ATTENTION", "SDPA/mask", "grouped_mm"}
    cases = *gpu_cases.forward_cases(TINY), *gpu_cases.backward_cases(TINY)
    checked = set()
    for case in {
        (case.group, case.name): case for case in cases if "lse" not in case.name
    }.values():
        for name in peers & case.peers.keys():
            peer = case.peers[name]
            case.ours = peer if case.is_backward else lambda *x, peer=peer: x[-1].copy_(peer(*x))
            assert timing.check(case) <= 1, (case.group, case.name)
            checked.add(name)
    assert checked == peers
