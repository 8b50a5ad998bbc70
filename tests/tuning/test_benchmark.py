import gc

import pytest

import nvdsl as nv
from tests.driver.stand_in import on_stand_in


@nv.kernel
def idle(x, steps):
    for _ in range(steps):
        nv.sleep(1)


@on_stand_in(counts_instructions=True)
def test_contenders_are_interleaved_and_each_gets_its_own_time(driver):
    x, order, stream = nv.zeros(1, nv.i32), [], nv.Stream()

    def work(steps):
        order.append(steps)
        idle.configure(grid=1, block=1, stream=stream)(x, steps)

    works = {"long": lambda: work(500), "short": lambda: work(1)}
    timings = nv.benchmark(works, rounds=3, stream=stream)
    assert order[-6:] == [1, 500, 500, 1, 1, 500]
    assert len(timings["long"].samples_ms) == 3
    assert timings["long"].median_ms > timings["short"].median_ms
    x = stream = None
    gc.collect()
    assert not driver.leaks()


@pytest.mark.parametrize("flush_l2", [True, False])
@on_stand_in(counts_instructions=True)
def test_l2_is_flushed_before_each_round(driver, flush_l2):
    nv.benchmark(lambda: None, rounds=2, flush_l2=flush_l2)
    assert sum(call.startswith("cuMemset") for call in driver.calls) == 3 * flush_l2


@pytest.mark.nvdsl_sim
def test_the_simulator_invents_no_time():
    with pytest.raises(nv.DeviceError, match="no clock"):
        nv.benchmark(lambda: None)


def test_a_call_in_place_of_a_function_is_refused():
    with pytest.raises(nv.ArgumentError, match="lambda"):
        nv.benchmark(None)


@on_stand_in(counts_instructions=True)
def test_events_time_what_lies_between_them(driver):
    stream = nv.Stream()
    start = stream.record()
    idle.configure(grid=1, block=1, stream=stream)(nv.zeros(1, nv.i32), 500)
    middle, end = stream.record(), stream.record()
    assert middle.ms_since(start) >= 0.5
    assert end.ms_since(middle) == 0
