"""Here the stand-in driver's events count instructions, so the fastest kernel is known."""

import contextlib
import copy
import functools
import io
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.driver.bindings import captured, ok
from tests.driver.kernels import INCREMENT
from tests.driver.stand_in import on_stand_in
from tests.sweeps import all_but_first

SLOW, QUICK = 400, 1


@nv.kernel
def increment(x, waste: nv.Const[int], room: nv.Const[int] = 32):
    staged = nv.shared(room, nv.i32)
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    for _ in range(waste):
        nv.sleep(1)
    if i < len(x):
        staged[nv.thread_idx.x % room] = x[i]
        # A run on what an earlier one left would stop here.
        assert x[i] == 0
        x[i] = staged[nv.thread_idx.x % room] + 1


def tuned_increment():
    return nv.autotune(waste=[SLOW, QUICK, SLOW + 1])(increment)


def stored():
    return sorted(Path(os.environ["NVDSL_CACHE_DIR"]).glob("tuning/v1/*.json"))


@pytest.fixture(autouse=True)
def nothing_is_tuned_yet():
    shutil.rmtree(Path(os.environ["NVDSL_CACHE_DIR"], "tuning"), ignore_errors=True)


def launches_during(driver, work):
    start = len(driver.calls)
    work()
    return driver.calls[start:].count("cuLaunchKernelEx")


@pytest.mark.parametrize("on_device", [True, False])
@on_stand_in(counts_instructions=True)
def test_the_fastest_wins_and_runs_once(driver, on_device):
    tuned, x = tuned_increment(), nv.zeros(20, nv.i32) if on_device else np.zeros(20, np.int32)
    tuned[1, 32](x)
    assert tuned.choice == {"waste": QUICK} and tuned.choice.basis == "measured"
    assert_array_equal(x, 1)


@on_stand_in(counts_instructions=True)
def test_a_choice_is_kept_for_its_shape_class(driver):
    tuned_increment()[1, 32](nv.zeros(20, nv.i32))
    again = tuned_increment()
    assert launches_during(driver, lambda: again[1, 32](nv.zeros(31, nv.i32))) == 1
    assert again.choice == {"waste": QUICK}
    assert launches_during(driver, lambda: again[1, 32](nv.zeros(9, nv.i32))) > 1
    assert len(stored()) == 2


@on_stand_in(counts_instructions=True)
def test_version_1_of_the_results_still_opens(driver):
    """The file names a slow configuration, which no tuning would choose.

    It belongs to `increment` as that is written here, so leave that kernel as it is.
    """
    folder = Path(os.environ["NVDSL_CACHE_DIR"], "tuning")
    shutil.copytree(Path(__file__).with_name("v1"), folder / "v1")
    tuned = tuned_increment()
    tuned[1, 32](nv.zeros(20, nv.i32))
    assert tuned.choice == {"waste": SLOW + 1}


@pytest.mark.parametrize(
    "damage",
    all_but_first([b'{"version": 1, "choice": 3}', b"", b"[]", b"\xff", b"[" * 5000]),
    ids=len,
)
@on_stand_in(counts_instructions=True)
def test_a_damaged_result_is_tuned_anew(driver, damage):
    tuned_increment()[1, 32](nv.zeros(20, nv.i32))
    stored()[0].write_bytes(damage)
    tuned_increment()[1, 32](nv.zeros(20, nv.i32))
    assert json.loads(stored()[0].read_bytes())["choice"] == 1


@on_stand_in(counts_instructions=True)
def test_launch_shapes_are_tuned_and_those_that_fail_dropped(driver):
    configs = [{"room": 100_000, "block": 32}, {"room": 32, "block": 2048}, {"block": 16}]
    tuned, x = nv.autotune(configs)(increment), nv.zeros(40, nv.i32)
    tuned[lambda config: nv.ceil_div(40, config["block"])](x, QUICK)
    assert tuned.choice == {"block": 16}
    assert_array_equal(x, 1)
    shared, threads, milliseconds = json.loads(stored()[0].read_bytes())["outcomes"]
    assert "shared memory" in shared and "2048" in threads and milliseconds > 0


@on_stand_in(counts_instructions=True)
def test_if_nothing_fits_the_defaults_error_is_raised(driver):
    with pytest.raises(nv.CompileError, match="400000 bytes of shared memory"):
        nv.autotune(room=[100_000, 200_000])(increment)[1, 32](nv.zeros(4, nv.i32), QUICK)
    assert not stored()


@on_stand_in(counts_instructions=True)
def test_all_that_a_function_overwrites_is_restored(driver):
    captured_array = nv.zeros(4, nv.i32)

    @nv.host
    def by_program(y):
        y[0] += 1

    @nv.autotune(waste=[SLOW, QUICK])
    def launcher(x, others, *, waste):
        result = nv.zeros(4, nv.i32)
        for array in (x, captured_array, result):
            increment[1, 4](array, waste)
        by_program(others["y"])
        return result

    x, y = nv.zeros(4, nv.i32), nv.zeros(1, nv.i32)
    for array in (launcher(x, {"y": y}), x, y, captured_array):
        assert_array_equal(array, 1)
    assert launcher.choice == {"waste": QUICK}


@on_stand_in(counts_instructions=True)
def test_an_interrupt_leaves_the_arrays_as_they_were(driver):
    calls = []

    @nv.autotune(waste=[QUICK, SLOW])
    def launcher(x, waste):
        increment[1, 4](x, waste)
        calls.append(waste)
        if len(calls) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launcher(x := nv.zeros(4, nv.i32))
    assert_array_equal(x, 0)


@on_stand_in(counts_instructions=True)
def test_a_key_replaces_the_shape_class(driver):
    tuned = nv.autotune(waste=[SLOW, QUICK], key=lambda x: len(x) % 2)(increment)
    for length in (2, 30, 3):
        tuned[1, 32](nv.zeros(length, nv.i32))
    assert sorted(json.loads(path.read_bytes())["shape_class"] for path in stored()) == [
        "(0)",
        "(1)",
    ]


@on_stand_in(counts_instructions=True)
def test_a_capture_takes_the_default_and_keeps_nothing(driver):
    tuned, x, stream = tuned_increment(), nv.zeros(4, nv.i32), nv.Stream()
    handle = stream.__cuda_stream__()[1]
    with captured(handle) as graph:
        tuned.configure(grid=1, block=4, stream=stream)(x)
    assert tuned.choice == {"waste": SLOW} and not stored()
    ok(cu.cuGraphLaunch(graph[0], handle))
    assert_array_equal(x, 1)


def test_a_given_value_is_not_tuned():
    tuned = tuned_increment()
    for args, kwargs, waste in [((7,), {}, 7), ((), {"waste": 8}, 8)]:
        tuned[1, 4](x := np.zeros(4, np.int32), *args, **kwargs)
        assert tuned.choice == {"waste": waste} and tuned.choice.basis == "given"
        assert_array_equal(x, 1)
    assert not stored()


@nv.autotune(waste=[QUICK, SLOW])
def tuned_by_name(x, *, waste):
    increment[1, 4](x, waste)


def test_it_pickles_and_copies_as_a_function_does():
    assert (
        pickle.loads(pickle.dumps(tuned_by_name)) is copy.deepcopy(tuned_by_name) is tuned_by_name
    )
    pickle.loads(pickle.dumps(tuned_increment()))[1, 4](x := np.zeros(4, np.int32), QUICK)
    assert_array_equal(x, 1)


def test_a_host_program_takes_the_default():
    tuned = tuned_increment()
    nv.host(lambda x: tuned[1, 4](x))(x := np.zeros(4, np.int32))
    assert_array_equal(x, 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: nv.autotune(wast=[1])(increment), "no parameter wast"),
        (lambda: nv.autotune(waste=[]), "no configurations"),
        (lambda: nv.autotune(waste=1), "no configurations"),
        (lambda: nv.autotune(increment), "no configurations"),
        (lambda: nv.autotune(waste=[1], key=["x"]), "key is"),
        (lambda: tuned_increment()(np.zeros(1)), "launched, not called"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(nv.ArgumentError, match=words) as caught:
        mistake()
    assert caught.value.place.file == __file__


@nv.host
def by_launch(x, waste: nv.Const[int]):
    increment[1, 4](x, waste)


@nv.host
def by_store(x, waste: nv.Const[int]):
    x[0:4] = x[0:4].load() + 1


@nv.host
def first_element(x):
    return x[0]


def after_a_result(x, waste):
    if first_element(x) == 0:
        by_launch(x, waste)


WRITERS = {
    "a host program's launch": by_launch,
    "a host program's store": by_store,
    "a write that depends on a result": after_a_result,
    "foreign PTX": lambda x, _: nv.load_ptx(INCREMENT)["increment"][1, 4](x, x),
    "a copy": lambda x, _: x.copy_from(x.numpy() + 1),
}


@pytest.mark.parametrize("writer", all_but_first(WRITERS, 2))
@on_stand_in(counts_instructions=True)
def test_state_that_is_no_argument_is_written_once(driver, writer):
    states = [nv.zeros(4, nv.i32), np.zeros(4, np.int32)][: 1 if writer == "a copy" else 2]

    @nv.autotune([{"waste": SLOW}, {"waste": QUICK}, {"waste": QUICK, "block": 2048}])
    def step(*, waste, block=4):
        for state in states:
            WRITERS[writer](state, waste)
        increment[1, block](nv.zeros(4, nv.i32), QUICK)

    step()
    assert stored()
    for state in states:
        assert_array_equal(state, 1)


@on_stand_in(counts_instructions=True)
def test_trials_print_nothing(driver):
    @nv.kernel
    def say(x, word: nv.Const[str]):
        print(word)

    @nv.host
    def program(x, word: nv.Const[str]):
        print("host")
        say[1, 1](x, word)

    @nv.autotune(word=["one", "two"])
    def tuned(x, *, word):
        program(x, word)

    with contextlib.redirect_stdout(io.StringIO()) as text:
        tuned(nv.zeros(1, nv.i32))
    assert text.getvalue().split() == ["host", tuned.choice["word"]]


@pytest.mark.parametrize("after_a_result", [False, True])
@on_stand_in(counts_instructions=True)
def test_an_upload_at_first_use_is_not_undone(driver, after_a_result):
    table = functools.cache(lambda: nv.to_device(np.int32([5, 6, 7, 8])))

    @nv.autotune(waste=[SLOW, QUICK])
    def step(x, *, waste):
        if after_a_result:
            first_element(x)
        by_store(table(), waste)

    step(nv.zeros(4, nv.i32))
    assert_array_equal(table(), [6, 7, 8, 9])


@nv.kernel
def add_to(x, y):
    y[nv.thread_idx.x] += x[nv.thread_idx.x] + 1


@nv.host
def add_by_program(x, y):
    add_to[1, 4](x, y)


@pytest.mark.parametrize(
    ("home", "by_program"), [("new", False), ("old", True), ("argument", False)]
)
@on_stand_in(counts_instructions=True)
def test_a_launch_at_first_use_is_made_once(driver, home, by_program):
    add = add_by_program if by_program else add_to[1, 4]
    fives, total = nv.to_device(np.int32([5] * 4)), nv.zeros(4, nv.i32)
    old, argument = nv.zeros(4, nv.i32), nv.zeros(4, nv.i32)

    @functools.cache
    def table():
        made = {"new": nv.zeros(4, nv.i32), "old": old, "argument": argument}[home]
        add(fives, made)
        return made

    # The same kernel also runs at every call, both before and after its one use for the table.
    @nv.autotune([{"block": 2048}, {"block": 4}, {"block": 8}])
    def step(argument, *, block):
        add(fives, total)
        add(table(), staged := nv.zeros(4, nv.i32))
        add(staged, total)
        increment[1, block](nv.zeros(4, nv.i32), QUICK)

    step(argument)
    assert stored()
    assert_array_equal(table(), 6)
    assert_array_equal(total, 6 + 8)


def after_reading(source, target):
    first_element(source)
    add_to[1, 4](source, target)


PACKERS = {
    "a kernel": add_to[1, 4],
    "foreign PTX": lambda x, y: nv.load_ptx(INCREMENT)["increment"][1, 4](x, y),
    "a launch after a result": after_reading,
    "a copy": lambda x, y: y.copy_from(x.numpy() + 1),
}


@pytest.mark.parametrize("packer", all_but_first(PACKERS))
@on_stand_in(counts_instructions=True)
def test_each_configurations_own_first_use_is_kept(driver, packer):
    """Each packs what a recurring launch has made into its own row, and reads it back at once."""
    fives, tables, total = (
        nv.to_device(np.int32([5] * 4)),
        nv.zeros((2, 4), nv.i32),
        nv.zeros(4, nv.i32),
    )
    firsts = {}

    @nv.autotune([{"waste": SLOW, "row": 0}, {"waste": QUICK, "row": 1}])
    def step(tables, x, *, waste, row):
        add_to[1, 4](fives, sixes := nv.zeros(4, nv.i32))
        if row not in firsts:
            PACKERS[packer](sixes, tables[row])
            firsts[row] = tables[row].numpy()[0]
        add_to[1, 4](tables[row], total)
        increment[1, 4](x, waste)
        return waste

    x = nv.zeros(4, nv.i32)
    assert step(tables, x) == QUICK
    assert firsts == {0: 7, 1: 7}
    for array, value in [(tables, 7), (total, 8), (x, 1)]:
        assert_array_equal(array, value)


def after_its_reader(x, y, is_first):
    add_to[1, 4](x, y)
    if is_first:
        add_to[1, 4](y, x)


def in_its_place(x, y, is_first):
    if is_first:
        add_to[1, 4](x, y)
    else:
        add_to[1, 4](y, y)


def warming_up(x, y, is_first):
    for _ in range(3 if is_first else 1):
        add_to[1, 4](x, y)


def by_numpy(x, y, is_first):
    if is_first:
        x[:] = 9
    add_to[1, 4](x, y)


def on_a_flag(x, y, is_first):
    if first_element(x) == 0:
        add_to[1, 4](y, x)
        add_to[1, 4](x, y)


@pytest.mark.parametrize(
    "work", all_but_first([after_its_reader, in_its_place, warming_up, by_numpy, on_a_flag])
)
@on_stand_in(counts_instructions=True)
def test_a_first_run_that_cannot_be_repeated_is_the_call(driver, work):
    @nv.kernel
    def say(y):
        print(y[0])

    def history(decorate, is_nested):
        x, y, calls = np.zeros(4, np.int32), nv.zeros(4, nv.i32), itertools.count()

        @decorate
        def step(x, *, waste=QUICK):
            work(x, y, next(calls) == 0)
            say[1, 1](y)
            return y.numpy()[0]

        call = decorate(lambda x, *, waste=QUICK: step(x)) if is_nested else step
        with contextlib.redirect_stdout(io.StringIO()) as text:
            return [(call(x), x.tolist()) for _ in range(2)], text.getvalue()

    for is_nested in (False, True):
        shutil.rmtree(Path(os.environ["NVDSL_CACHE_DIR"], "tuning"), ignore_errors=True)
        assert history(nv.autotune(waste=[1, 2]), is_nested) == history(lambda f: f, is_nested)
