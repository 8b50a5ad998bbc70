"""The arithmetic and the command of the benchmark against published times."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import nvdsl as nv
from benchmarks.published import aten_kernels, jobs, report, scores
from benchmarks.published.catalogue import FITTED, POINTS
from benchmarks.published.points import Family, Peak, fitted_kernels
from benchmarks.published.scores import PAIRINGS, Prediction, Row
from nvdsl import config
from nvdsl.estimator.gpus import GPUS
from tests.driver.stand_in import ROOT

pytestmark = pytest.mark.nvdsl_sim

TOP_MHZ = {"a100": 1410, "rtx4090": 2850, "h100": 1980, "b200": 1965, "rtx5090": 3090}


def point(**fields):
    defaults = {"family": Family.SIMT_GEMM, "problem": "p", "flops": 1e9, "peak": Peak.FP32}
    return dataclasses.replace(POINTS[0], **defaults | {"compulsory_bytes": 1} | fields)


def row(published_ms, estimated_ms, fitted=False, **fields):
    prediction = Prediction(estimated_ms, 1000, "latency", 0)
    return Row(point(published_ms=published_ms, **fields), fitted, prediction)


def test_every_third_kernel_of_a_family_is_fitted():
    points = [point(kernel=name) for name in "aabcdde"]
    points.insert(1, point(kernel="x", family=Family.ATTENTION))
    points.insert(2, point(kernel="b", gpu="a100"))
    assert fitted_kernels(points) == {("h100", "a"), ("h100", "d"), ("h100", "x"), ("a100", "b")}


def test_no_held_out_kernel_has_become_fitted():
    assert sorted(kernel for gpu, kernel in FITTED if gpu == "h100") == sorted([
        "Gluon pipelined, 2 stages of 128",
        "Gluon persistent, 2 stages of 128",
        "Gluon overlapped, 3 stages of 64",
        "fast.cu 4",
        "fast.cu 7",
        "fast.cu 10",
        "h100_gemm wgmma shapes",
        "fast.cu 1",
        "h100_gemm coalesced f32",
        "h100_gemm shared tiles bf16",
        "h100_gemm 2D register tiles f32",
        "h100_gemm vectorised bf16",
        "FlashAttention-3 causal 64",
        "FlashAttention-3 full 128",
        "fast.cu sum",
        "pyptx swiglu",
        "Liger rms_norm",
    ])  # fmt: skip


@pytest.mark.parametrize(
    ("gpu", "fitted"),
    [
        ("a100", ["learn-cuda v1", "learn-cuda v4", "learn-cuda v6b", "gpu-benches read",
                  "gpu-benches scale", "pyptx rms_norm", "Liger layer_norm"]),
        ("b200", ["pyptx 1SM", "learn-cuda v1a", "learn-cuda v2b", "learn-cuda v5",
                  "learn-cuda v7b", "Gluon pipelined, 2 stages of 128",
                  "Liger layer_norm", "Gluon softmax"]),
        ("rtx4090", ["mma-matmul 1.0", "mma-matmul 2.1"]),
        ("rtx5090", ["learn-cuda v1", "learn-cuda v4", "learn-cuda v6b"]),
    ],
)  # fmt: skip
def test_nor_on_the_other_gpus(gpu, fitted):
    assert {kernel for own, kernel in FITTED if own == gpu} == set(fitted)


@pytest.mark.parametrize("gpu", GPUS)
def test_a_models_evidence_counts_its_held_out_points(gpu):
    held_out = [x for x in POINTS if x.gpu == gpu and x.kernel_on_gpu not in FITTED]
    assert (evidence := GPUS[gpu].evidence) is None or evidence.points == len(held_out)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("rtx4090", "rtx5090")
def test_a_models_evidence_is_what_the_benchmark_gives():
    """These two need no other package. The command compares all five."""
    gpu = config.sim_gpu()
    held_out = [x for x in POINTS if x.gpu == gpu and x.kernel_on_gpu not in FITTED]
    score = scores.score([Row(x, False, scores.predict(x)) for x in held_out], scores.estimate_ms)
    assert score[:2] == pytest.approx(GPUS[gpu].evidence[1:], abs=0.01)


def test_no_published_time_beats_the_roofline_at_the_top_clock():
    assert len({(each.gpu, each.name) for each in POINTS}) == len(POINTS)
    for each in POINTS:
        at_best = Row(each, False, Prediction(0, each.clock_mhz or TOP_MHZ[each.gpu], "", 0))
        assert scores.roofline_ms(at_best) < each.published_ms, each.name


def test_the_simple_predictors():
    assert scores.roofline_ms(row(1, 1, flops=256 * 132 * 2e6)) == pytest.approx(2)
    assert scores.roofline_ms(row(1, 1, compulsory_bytes=6.7e9)) == pytest.approx(2)
    assert scores.baseline_ms(row(1, 1, compulsory_bytes=3.03e9)) == pytest.approx(1.0062)


def test_errors_do_not_cancel():
    score = scores.score([row(1, 1.1), row(2, 1.4)], scores.estimate_ms)
    assert score[:2] == pytest.approx((0.2, 0.3))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([row(1, 1), row(2, 3)], [(1, 1), (1, 1), (1, 1)]),
        ([row(2, 1), row(1, 3)], [(0, 1), (0, 1), (0, 1)]),
        ([row(1, 1), row(2, 1)], [(0, 1), (0, 1), (0, 1)]),
        ([row(1, 2), row(1.09, 1)], [(0, 0), (0, 0), (0, 0)]),
        ([row(1, 1), row(2, 5, problem="q", flops=4e9)], [(1, 1), (0, 1), (0, 0)]),
        ([row(1, 1), row(2, 2, problem="q", family=Family.ATTENTION)], [(1, 1), (0, 0), (0, 0)]),
    ],
    ids=["right", "wrong", "tie", "near", "throughput", "two families"],
)
def test_pairs(rows, expected):
    assert [scores.order(rows, scores.estimate_ms, x) for x in PAIRINGS.values()] == expected


def verdicts(text):
    table = text.split("## Targets\n\n")[1].split("\n\n")[0]
    return [line.split("|")[3].strip() for line in table.splitlines()[2:]]


def test_targets_are_judged_on_the_held_out_points():
    rows = [row(1, 9, fitted=True), row(1, 1.24), row(2, 2.02)]
    assert verdicts(report.markdown("h100", rows)) == ["no", "yes", "yes", "yes", "yes"]


def test_no_target_is_met_by_leaving_a_point_out():
    failures = [(point(kernel="hard"), "it depends on data")]
    text = report.markdown("h100", [row(1, 1), row(2, 2)], failures)
    assert "- hard, p: it depends on data" in text and "yes" not in verdicts(text)


@pytest.mark.parametrize("columns", [1024, 8192])
def test_row_max(rng, columns):
    """Cross entropy's own check cannot see it, since any shift of a row gives the same loss."""
    x, out = rng.standard_normal((16, columns), np.float32), nv.empty(16, np.float32)
    aten_kernels.row_max(out, nv.to_device(x), [-1])
    np.testing.assert_array_equal(out.numpy(), x.max(1))


def run(*options):
    command = [sys.executable, "-m", "benchmarks.published", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_command_checks_a_kernel():
    done = run("--check", "--name", "FAST.CU SUM")
    assert (done.returncode, done.stdout) == (0, "- h100, fast.cu sum: agrees with NumPy\n")


def test_the_command_refuses_filters_that_leave_nothing():
    done = run("--part", "held-out", "--name", "fast.cu sum")
    assert done.returncode == 2 and "no point passes" in done.stderr


@pytest.mark.sweep
def test_a_kernel_that_spills_uniform_registers_has_an_estimate(monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_GPU", "b200")
    (spilling,) = (each for each in POINTS if each.kernel == "learn-cuda v1a")
    assert jobs.predict(spilling).ms == pytest.approx(spilling.published_ms, rel=0.25)
