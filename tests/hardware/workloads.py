"""The work whose estimates are set beside measured times, and the fixtures that keep those."""

import functools
import itertools
import statistics
from pathlib import Path

import numpy as np

import nvdsl as nv
from benchmarks.published.catalogue import POINTS
from nvdsl import ops
from nvdsl.estimator.gpus import GPUS
from tests.hardware.results import Refused, Results, is_stand_in
from tutorials import ch5_warp_specialised_gemm as chapter5

#: A folder for each run, which holds its estimates.jsonl.
FIXTURES = Path(__file__).parent / "measured"
MEAN_ERROR, WORST_ERROR = 0.10, 0.25


def _random(*shape):
    """Zeros would draw less power, and so raise the clock."""
    values = np.random.default_rng(0).standard_normal(2**16, np.float32).astype(nv.bf16)
    return nv.to_device(np.resize(values, shape))


def matmul(m, n, k):
    a, b, out = _random(m, k), _random(k, n), nv.empty((m, n), nv.bf16)
    return lambda: ops.matmul(a, b, out=out)


def _chapter_5(m, n, k):
    arguments = chapter5.arguments(_random(m, k), _random(k, n), c := nv.empty((m, n), nv.bf16))
    return lambda: chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS](*arguments)


def _attention(heads, length, width, causal):
    q, k, v, out = (_random(1, heads, length, width) for _ in range(4))
    return lambda: ops.attention(q, k, v, causal=bool(causal), out=out)


def _softmax(rows, width):
    x, out = _random(rows, width), nv.empty((rows, width), nv.bf16)
    return lambda: ops.softmax(x, out=out)


def _rms_norm(rows, width):
    x, weights, out = _random(rows, width), _random(width), nv.empty((rows, width), nv.bf16)
    return lambda: ops.rms_norm(x, weights, out=out)


_OURS = {
    matmul: [(4096, 4096, 4096), (8192, 8192, 8192), (16, 12288, 4096), (256, 4096, 14336)],
    _chapter_5: [(4096, 4096, 4096)],
    _attention: [(64, 4096, 128, 0), (64, 4096, 128, 1), (128, 4096, 64, 1)],
    _softmax: [(32768, 4096), (1024, 50257)],
    _rms_norm: [(32768, 4096), (512, 4096)],
}


def workloads(small, gpu):
    """By name, what makes each one's arrays and gives its work.

    The published cases are those of `gpu`, and their sizes are never small.
    """
    groups = {}
    for make, every in _OURS.items():
        for sizes in [[1, *(min(size, 64) for size in every[0][1:])]] if small else every:
            name = f"{make.__name__.lstrip('_')} {'x'.join(map(str, sizes))}"
            groups.setdefault("ours", []).append((name, functools.partial(make, *sizes)))
    for point in [] if small else [each for each in POINTS if each.gpu == gpu]:
        groups.setdefault(point.family, []).append((point.name, point.prepare))
    # The groups take turns, so that a short run has a figure for each.
    return dict(filter(None, itertools.chain(*itertools.zip_longest(*groups.values()))))


def model_of(name, arch, sm_count):
    """The name of this GPU's model, if it has one. The stand-in plays any of its architecture."""

    def fits(key, gpu):
        is_named = key in name.lower().replace(" ", "") and gpu.sms == sm_count
        return gpu.target == arch and (is_named or is_stand_in(name))

    return next((key for key, gpu in GPUS.items() if fits(key, gpu)), None)


def errors(folder):
    """Today's estimate of each workload that a run timed, over its time, less one."""
    results = Results(folder, "estimates")
    machine = results.machine
    if not (gpu := machine and model_of(machine["gpu"], machine["arch"], machine["sm_count"])):
        raise Refused(f"{results.path} has no times from a GPU that there is a model of.")
    known, found = workloads(machine["small"], gpu), {}
    for row in (result["time"] for result in results.cases.values() if "time" in result):
        estimate = nv.estimate(known[row["name"]](), gpu=gpu, clock_mhz=row["mhz"])
        found[row["name"]] = estimate.ms / row["ms"] - 1
    return found


def require_near(errors):
    sizes = list(map(abs, errors.values()))
    far = {name: f"{error:+.0%}" for name, error in errors.items() if abs(error) > WORST_ERROR}
    assert not far, f"estimates are more than {WORST_ERROR:.0%} off: {far}"
    assert (mean := statistics.fmean(sizes)) <= MEAN_ERROR, f"the mean error is {mean:.0%}"
