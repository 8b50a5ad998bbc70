"""`nv.estimate` as users call it, and tuning by it. tests/estimator holds the model to account."""

import functools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runtime import devices
from nvdsl.tuning.estimates import collected_estimates
from nvdsl.tuning.state import may_keep_state
from tests.driver.kernels import INCREMENT
from tests.driver.stand_in import on_stand_in

pytestmark = pytest.mark.nvdsl_sim

SLOW, QUICK = 400, 1


@nv.kernel
def chase(x, trips, prints: nv.Const[bool] = True):
    """Each trip waits for a load, of x[0], which is 0."""
    at = x[0]
    for _ in range(trips):
        at = x[at]
    x[1] += 1 + at
    if prints:
        print("ran")


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    tuning = Path(os.environ["NVDSL_CACHE_DIR"], "tuning")
    if tuning.exists():
        tuning.rename(tmp_path / "earlier")


def stored(folder):
    files = Path(os.environ["NVDSL_CACHE_DIR"], "tuning", folder).glob("*.json")
    return [json.loads(path.read_bytes()) for path in files]


def test_the_launches_add_up_and_the_longest_says_why(tmp_path):
    x, stream = nv.zeros(2, nv.i32), nv.Stream()

    def both():
        chase[1, 1](x, QUICK)
        chase.configure(grid=1, block=1, stream=stream)(nv.zeros(2, nv.i32), SLOW)

    with collected_estimates() as collected:
        estimate = nv.estimate(both, clock_mhz=1000)
    short, long = estimate.launches
    assert collected == [estimate] and long.ms > 2 * short.ms
    assert estimate.ms == pytest.approx(short.ms + long.ms + estimate.gpu.timer_us / 1e3)
    assert estimate.cycles == pytest.approx(estimate.ms * 1e6)
    assert (estimate.limit, estimate.stalls) == (long.limit, long.stalls)
    for words in "An estimated", "2 of chase", "2 streams", "copies and fills":
        assert words in str(estimate)
    estimate.save(tmp_path / "x.html")
    estimate.save(tmp_path / "x.json")
    assert "chase" in (tmp_path / "x.html").read_text() and "chase" in estimate._repr_html_()
    assert json.loads((tmp_path / "x.json").read_bytes())["traceEvents"]
    assert_array_equal(x, 0)


def test_a_dict_gives_an_estimate_for_each():
    x, foreign = np.zeros(32, np.int32), nv.load_ptx(INCREMENT)["increment"]
    found = nv.estimate({"slow": lambda: chase[1, 1](x, SLOW), "ptx": lambda: foreign[1, 32](x, x)})
    assert found["slow"].ms > found["ptx"].ms > 0
    assert any("NumPy" in each for each in found["ptx"].assumptions)


def launch():
    chase[1, 1](np.zeros(2, np.int32), QUICK)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nv.estimate(None), "no function"),
        (lambda: nv.estimate({}), "no function"),
        (lambda: nv.estimate(lambda: 1), "launched no kernel"),
        (lambda: nv.estimate(launch, gpu="z80"), "z80"),
        (lambda: nv.estimate(launch, clock_mhz=-1), "clock"),
        (lambda: nv.estimate(lambda: nv.estimate(launch)), "within another estimate"),
        (lambda: nv.estimate(lambda: nv.benchmark(launch)), "within an estimate"),
        (lambda: nv.estimate(launch).save("x.txt"), "neither .html nor .json"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(nv.ArgumentError, match=words) as caught:
        mistake()
    assert caught.value.place.file == __file__


def plain(x, *, trips):
    x[2] += 1
    chase[1, 1](x, trips)


@pytest.mark.parametrize("target", [chase, plain])
def test_the_simulator_runs_only_what_is_estimated_best(target, capsys):
    tuned, x = nv.autotune(trips=[SLOW, QUICK])(target), np.zeros(3, np.int32)
    with devices.simulator().profile() as launches:
        (tuned[1, 1] if target is chase else tuned)(x)
    assert x.tolist() == [0, 1, target is plain] and len(launches) == 1
    assert capsys.readouterr().out == "ran\n"
    choice = pickle.loads(pickle.dumps(tuned.choice))
    assert choice == {"trips": QUICK} and choice.basis == "estimated" and "estimate" in str(choice)
    assert not stored("v1") and len(stored("estimated")) == 1


def test_an_estimated_choice_is_cached_and_other_launches_estimate_nothing(monkeypatch):
    nv.autotune(trips=[SLOW, QUICK])(chase)[1, 1](np.zeros(2, np.int32))
    monkeypatch.setattr("nvdsl.estimator.model.Estimator", None)
    (again := nv.autotune(trips=[SLOW, QUICK])(chase))[1, 1](np.zeros(2, np.int32))
    assert again.choice == {"trips": QUICK} and again.choice.basis == "estimated"
    launch()


def test_each_configurations_work_at_first_use_really_runs(capsys):
    @functools.cache
    def first_count(trips):
        chase[1, 1](counted := np.zeros(2, np.int32), trips)
        return int(counted[1])

    @nv.autotune(trips=[SLOW, QUICK])
    def step(x, *, trips):
        count = first_count(trips)
        chase[1, 1](x, trips)
        return count

    assert step(x := nv.zeros(2, nv.i32)) == first_count(SLOW) == 1
    assert step.choice == {"trips": QUICK} and step.choice.basis == "estimated"
    assert x.numpy().tolist() == [0, 1] and capsys.readouterr().out == "ran\n"


def reads_its_result(x, *, trips):
    chase[1, 1](x, trips, prints=False)
    return trips == QUICK or int(x[1])


def test_a_refused_read_names_its_line():
    with pytest.raises(nv.ArgumentError, match=r"int\(x\[1\]\)"):
        nv.estimate(lambda: reads_its_result(nv.zeros(2, nv.i32), trips=SLOW))


def test_with_no_estimate_the_default_runs():
    tuned = nv.autotune(trips=[SLOW, SLOW + 1])(reads_its_result)
    assert tuned(nv.zeros(2, nv.i32)) == 1
    assert tuned.choice == {"trips": SLOW} and tuned.choice.basis == "default"


@on_stand_in(counts_instructions=True)
def test_a_gpu_tunes_anew_and_times_only_what_may_win(driver):
    tuned, x = nv.autotune(trips=[SLOW, QUICK, QUICK + 1])(chase), nv.zeros(2, nv.i32)
    assert "no measurement chose" in str(nv.estimate(lambda: tuned[1, 1](x, prints=False)))
    assert tuned.choice.basis == "estimated" and "cuLaunchKernelEx" not in driver.calls
    assert not stored("v1")
    tuned[1, 1](x, prints=False)
    assert tuned.choice.basis == "measured" and x.numpy().tolist() == [0, 1]
    ((slow, *rest),) = (each["outcomes"] for each in stored("v1"))
    assert "not timed" in slow and all(ms > 0 for ms in rest)

    nv.autotune(trips=[SLOW, QUICK])(reads_its_result)(x)
    (outcomes,) = (each["outcomes"] for each in stored("v1") if len(each["outcomes"]) == 2)
    assert outcomes[0] > outcomes[1] > 0


@pytest.mark.sweep
@on_stand_in(counts_instructions=True)
def test_launches_that_may_overlap_are_timed_whatever_their_sum(driver):
    side, y = nv.Stream(), nv.zeros(2, nv.i32)

    @nv.autotune(trips=[SLOW, QUICK])
    def step(x, *, trips):
        chase.configure(grid=1, block=1, stream=side)(y, QUICK, prints=False)
        chase[1, 1](x, trips, prints=False)

    step(nv.zeros(2, nv.i32))
    assert [ms > 0 for ms in stored("v1")[0]["outcomes"]] == [True, True]


TABLE, SIZES, HOST, tuned_chase = {}, (1, 2), np.zeros(2), nv.autotune(trips=[1, 2])(plain)


def counter():
    count = 0

    def bump(x):
        nonlocal count
        count += 1

    return bump


@pytest.mark.parametrize(
    ("function", "may"),
    [
        (lambda x: [plain(np.zeros(size), trips=nv.ceil_div(size, 2)) for size in SIZES], False),
        (lambda x: tuned_chase(x), False),
        (lambda x: TABLE.setdefault(0, x), True),
        (lambda x, kept=[]: kept.append(x), True),
        (lambda x: HOST.fill(x), True),
        (lambda x: setattr(x, "packed", x), True),
        (lambda x: (lambda: TABLE)(), True),
        (functools.wraps(plain)(counter()), True),
    ],
)
def test_state_is_found_wherever_a_function_could_keep_it(function, may):
    assert may_keep_state(function, [HOST]) == may
    assert may_keep_state(function, [TABLE])
