"""`python -m tests.hardware`, at small sizes on the stand-in driver."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.conformance import hardware
from tests.driver import stand_in
from tests.hardware import workloads
from tests.hardware.pool import ROOT, Pool
from tests.hardware.results import Results
from tests.hardware.stages import STAGES, cases

pytestmark = pytest.mark.nvdsl_sim

COMMAND = [sys.executable, "-m", "tests.hardware"]
WITH_MISHAPS = """
import sys
from tests.hardware import command, stages
stages.STAGES["smoke"] = stages.Stage(stages.cases("mishaps"), seconds_each=int(sys.argv.pop(1)))
sys.exit(command.main())
"""


def run(*command, **settings):
    environment = stand_in.environment(**settings)
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def results_of(folder, stage):
    return {name.rpartition("::")[2]: each for name, each in Results(folder, stage).cases.items()}


def outcomes(folder, stage):
    return {name: result["outcome"] for name, result in results_of(folder, stage).items()}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def hung(tmp_path, monkeypatch):
    """Gives the ids of the processes that have hung."""
    monkeypatch.setenv("HUNG_PROCESSES", str(path := tmp_path / "hung"))
    path.touch()
    return lambda: path.read_text().split()


def is_gone(process):
    try:
        return "zombie" in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return True


@pytest.mark.sweep
def test_every_stage(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    # The suite runs the rest of the corpus and of the tests itself, and the whole models.
    whole = [
        f"cases/{name}.py" for name in ("smoke", "benchmark", "streams", "pytorch", "jax_arrays")
    ]
    some = (
        "training.py*matmul_backward",
        "training.py*rms_norm_backward",
        "ptx-add_s32",
        "test_a_chapter_checks_itself*3",
        "L1-latency",
        "clock*light",
        "time*softmax",
    )
    patterns = [f"-k{each}" for each in (*whole, *some)]
    done = run(*COMMAND, "--out", tmp_path, "--small", "--jobs=1", *patterns)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all("passed" in outcomes(tmp_path, stage).values() for stage in STAGES)
    assert len(list(tmp_path.iterdir())) == 10
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")
    assert "ptx-add_s32" in hardware.recordings(tmp_path)[0].cases

    on_gpu = results_of(tmp_path, "frameworks")["test_a_graph_replays[torch-kernel]"]
    assert (on_gpu["outcome"], on_gpu["detail"]) == ("skipped", "PyTorch sees no GPU")
    timed = (results_of(tmp_path, stage).values() for stage in ("benchmark", "training"))
    rows = [result["figures"] for results in timed for result in results]
    assert all(row["ratios"] and row["targets"].keys() <= row["ratios"].keys() for row in rows)
    text = (tmp_path / "summary.md").read_text()
    figures = [line for line in (text + done.stdout).splitlines() if "/s" in line and "|" in line]
    assert len(figures) == 2 * len(rows) and all("not a measurement" in line for line in figures)

    quantity, clock, work = results_of(tmp_path, "estimates").values()
    for row in quantity["quantity"], clock["quantity"], work["time"]:
        assert "not a measurement" in text.partition(f"| {row['name']} |")[2].partition("\n")[0]
    # Read as a fixture, the file gives this process the error that the stage found.
    row = work["time"]
    assert workloads.errors(tmp_path) == {row["name"]: row["estimated_ms"] / row["ms"] - 1}


def test_a_mishap_costs_only_its_case_and_a_stopped_run_goes_on(tmp_path, hung):
    def command(seconds_each, *options):
        program = sys.executable, "-c", WITH_MISHAPS, str(seconds_each)
        return [*program, "smoke", "--out", tmp_path, "--jobs=1", *options]

    with subprocess.Popen(command(100), env=stand_in.environment(gpus=[86]), cwd=ROOT) as first:
        try:
            eventually(hung)
            before = results_of(tmp_path, "smoke")
        finally:
            first.terminate()
    assert [each["outcome"] for each in before.values()] == ["failed"] * 3 + ["not reached"] * 3
    assert "test_right" in (tmp_path / "summary.md").read_text().partition("Not reached")[2]
    with (tmp_path / "smoke.jsonl").open("a") as file:
        file.write('\n{"case": "cut sho')

    done = run(*command(6, "--resume"), gpus=[86])
    assert done.returncode == 1 and "1 passed, 4 failed, 1 skipped, 0 not reached" in done.stdout
    wrong, fault, crash, hang, beyond, right = results_of(tmp_path, "smoke").values()
    assert [wrong, fault, crash] == list(before.values())[:3]
    assert "[1, 1, 1, 1] == [2, 2, 2, 2]" in wrong["detail"]
    assert "ILLEGAL_ADDRESS" in fault["detail"] and "status -11" in crash["detail"]
    assert hang["detail"] == "no answer in 6 seconds" and "in test_hang" in hang["output"]
    assert "needs sm_90" in beyond["detail"]
    assert wrong["process"] == fault["process"] != right["process"]
    eventually(lambda: len(hung()) == 4 and all(map(is_gone, hung())))

    refused = run(*command(6), gpus=[90])
    assert refused.returncode == 1 and "Choose another folder" in refused.stderr
    assert results_of(tmp_path, "smoke")["test_right"] == right


def test_the_deadline_stops_every_worker(hung):
    with Pool(cases("mishaps"), stand_in.environment(), time.monotonic() + 200) as pool:
        (hang,) = [name for name in pool.collect()[1] if "hang" in name]
        results = pool.run([hang, hang.replace("hang", "right"), hang], jobs=2, seconds_each=100)
        assert next(results)["outcome"] == "passed"
        pool.deadline = time.monotonic() + 1
        assert list(results) == []
    eventually(lambda: hung() and all(map(is_gone, hung())))


def test_with_no_gpu_it_says_so(tmp_path):
    done = run(*COMMAND, "--out", tmp_path, gpus=[])
    assert done.returncode == 1 and "no NVIDIA driver with a GPU was found" in done.stderr
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())
