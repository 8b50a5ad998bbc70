"""The `estimates` stage's parts that need no GPU, and the times that it has measured on one."""

import re

import numpy as np
import pytest

from nvdsl.compiler import Binary
from nvdsl.estimator.gpus import GPUS
from nvdsl.tuning.interception import launches_of
from tests.hardware import clock, workloads
from tests.hardware.quantities import FEWEST_STEPS, QUANTITIES
from tests.hardware.results import Results, is_stand_in
from tests.sweeps import all_but_first

pytestmark = pytest.mark.nvdsl_sim

#: What each one's main loop must hold, and the most other instructions for each of those.
LOOPS = {
    "L1 latency": (r"LDG.E.64 ", 0.5),
    "L2 latency": (r"LDG.E.64.STRONG.GPU", 0.5),
    "DRAM latency": (r"LDG.E.64 ", 0.5),
    "shared latency": (r"LDS R", 0.5),
    "TMA latency from L2": (r"UTMALDG", 25),
    "DRAM read bandwidth": (r"LDG.E.128.STRONG.GPU", 12),
    "DRAM copy bandwidth": (r"(LDG|STG).E.128", 8),
    "L2 bandwidth": (r"LDG.E.128.STRONG.GPU", 12),
    "shared bandwidth": (r"LDS.128", 3),
    "TMA bandwidth of one SM": (r"UTMALDG", 25),
    "wgmma rate": (r"HGMMA.64x256x16", 3),
    "wgmma and its tail": (r"WARPGROUP.DEPBAR.LE gsb0, 0x0", 4),
    "tcgen05 rate": (r"UTCHMMA", 8),
    "mma.sync rate": (r"HMMA.16816", 0.5),
    "ex2 latency": (r"MUFU.EX2", 0.5),
    "ex2 interval": (r"MUFU.EX2", 0.5),
    "mbarrier hand-off": (r"SYNCS.ARRIVE", 4),
    "named barrier hand-off": (r"BAR\.", 0.5),
}


def gpu_of(name):
    return "b200" if QUANTITIES[name].needs == "tcgen05" else "h100"


def count(pattern, instructions):
    return sum(bool(re.search(pattern, each)) for each in instructions)


def main_loop(image, pattern):
    sass = Binary(image.ptx, image.cubin, "").sass
    # Waits that fail branch to code after the kernel's end, which branches back.
    loops = re.findall(
        r"(?=^(\.L_x_\d+):(.*?(?:@\S+ +BRA|BRA\.U \S+) `\(\1\)))", sass, re.DOTALL | re.MULTILINE
    )
    bodies = [re.findall(r"/\*\w{4}\*/ +(.*)", body) for _, body in loops if "EXIT" not in body]
    return max(bodies, key=lambda body: count(pattern, body))


@pytest.mark.parametrize("name", all_but_first(QUANTITIES, 3))
def test_a_microbenchmark_is_right_and_does_little_else(name, monkeypatch):
    monkeypatch.setenv("NVDSL_SIM_GPU", gpu_of(name))
    probe = QUANTITIES[name].probe(FEWEST_STEPS, 1)
    probe.work()
    probe.check()
    if name in LOOPS:
        pattern, others = LOOPS[name]
        loop = main_loop(launches_of(probe.work)[0].image, pattern)
        assert len(loop) <= (1 + others) * count(pattern, loop)
        assert not count("S2U?R", loop), "a slow read of a special register is in the loop"


@pytest.mark.parametrize("name", all_but_first(QUANTITIES, 3))
def test_a_microbenchmarks_estimate_gives_back_the_models_quantity(name):
    quantity, gpu = QUANTITIES[name], GPUS[gpu_of(name)]
    value = quantity.estimated(gpu_of(name), min(max(quantity.steps // 8, 4), 64), gpu.sms)
    assert value == pytest.approx(quantity.in_table(gpu), rel=0.1)


def test_the_clock_is_read_on_one_sm_at_a_time():
    before = [(5, 10**9, 100), (2, 7, 100), (9, 0, 100)]
    after = [(2, 7 + 3000, 2100), (4, 0, 2100), (5, 10**9 + 3000, 2100)]
    assert clock.megahertz(np.array([[before, after]] * 2)) == 1500


def test_far_estimates_are_refused():
    workloads.require_near({"a": 0.2, "b": -0.05, "c": 0})
    for errors in {"a": 0.2, "b": -0.05}, {"a": -0.26, "b": 0, "c": 0}:
        with pytest.raises(AssertionError):
            workloads.require_near(errors)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("path", sorted(workloads.FIXTURES.glob("*/estimates.jsonl")), ids=str)
def test_estimates_are_near_measured_times(path):
    machine = Results(path.parent, "estimates").machine
    assert not (is_stand_in(machine["gpu"]) or machine["small"]), "these times measure nothing"
    workloads.require_near(workloads.errors(path.parent))
