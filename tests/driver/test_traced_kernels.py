"""nvdsl's own kernels and host programs, as cubins, through the CUDA back end."""

import os

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runtime import devices
from nvdsl.runtime.arrays import allocate_zeros
from tests.conformance.corpus import CHAPTERS
from tests.driver.bindings import captured, current_context, enter_gpu, ok
from tests.driver.box_kernels import add_box
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, new_stream

ONES = np.ones(4, np.int32)


@nv.kernel
def add(x, y):
    y[nv.thread_idx.x] += x[nv.thread_idx.x]


@nv.host
def add_twice(x, y):
    doubled = nv.zeros(4, nv.i32)
    add[1, 4](x, doubled)
    add[1, 4](x, doubled)
    add[1, 4](doubled, y)


#: Each adds to y: the amount, and the call.
CALLS = {
    "kernel": (1, lambda x, y: add[1, 4](x, y)),
    "tensor map": (1, lambda x, y: add_box[1, 4](nv.TensorMap(x, 4, swizzle=None), y)),
    "host program": (2, lambda x, y: add_twice(x, y)),
}


@on_stand_in()
def test_the_chapters_run(driver):
    for case in CHAPTERS[:5]:
        case.run().check()
    assert driver.calls.count("cuLaunchKernelEx") == 5 and not driver.leaks()


@pytest.mark.parametrize("name", CALLS)
@on_stand_in()
def test_whichever_driver_call_fails_nothing_leaks_and_nothing_is_half_done(driver, name):
    amount, call = CALLS[name]
    call(ONES, ONES.copy())
    driver.calls.clear()
    call(ONES, ONES.copy())
    steps, failed = list(driver.calls), set()
    for position, step in enumerate(steps):
        y = ONES.copy()
        driver.fail(position)
        held = len(driver.leaks())
        try:
            call(ONES, y)
        except nv.DeviceError as error:
            assert "out of memory" in str(error)
            failed.add(driver.failed[-1])
            copied_back = "cuMemcpyAsync" not in steps[position:]
            assert set(y) == {1} or (copied_back and set(y) == {1 + amount}), (position, y)
        else:
            # Only a failure to give something back can go unsaid.
            assert_array_equal(y, 1 + amount)
        driver.fail(None)
        # What the driver refuses to take back stays with it. Each call first asks for the context.
        refused = any(each.endswith(("FreeAsync", "Destroy")) for each in steps[position:][:2])
        assert len(driver.leaks()) <= held + refused, (position, step, driver.leaks())
    assert {"cuMemAllocAsync", "cuMemcpyAsync", "cuLaunchKernelEx", "cuStreamSynchronize"} <= failed
    y = ONES.copy()
    call(ONES, y)
    assert_array_equal(y, 1 + amount)


@on_stand_in()
def test_a_failure_to_load_is_not_remembered(driver):
    y = ONES.copy()
    for step in ("cuDevicePrimaryCtxRetain", "cuModuleLoadDataEx", "cuModuleGetFunction"):
        driver.fail(step)
        with pytest.raises(nv.DeviceError, match="out of memory"):
            add[1, 4](ONES, y)
    add[1, 4](ONES, y)
    assert_array_equal(y, 2)


@on_stand_in()
def test_a_kernel_that_faults_leaves_host_arrays_as_they_were(driver):
    y = ONES.copy()
    with pytest.raises(nv.KernelError, match="error is sticky") as fault:
        add[1, 512](ONES, y)
    assert fault.value.kind == "out-of-bounds"
    assert_array_equal(y, 1)


@nv.kernel
def demand_zeros(x):
    assert x[0] == 0, "x is not zéro"


@on_stand_in()
def test_a_failed_assert_shows_its_message(driver):
    with pytest.raises(nv.KernelError, match="x is not zéro") as fault:
        demand_zeros[1, 1](ONES)
    assert fault.value.kind == "assert"


@pytest.mark.parametrize("name", CALLS)
@on_stand_in(gpus=(90, 90))
def test_arrays_on_the_second_gpu_run_there(driver, name):
    amount, call = CALLS[name]
    x, y, theirs = ByInterface(ONES, gpu=1), ByInterface(ONES, gpu=1), enter_gpu(0)
    call(x, y)
    assert current_context() == theirs
    assert_array_equal(y.read(), 1 + amount)
    with pytest.raises(nv.ArgumentError, match="x is on GPU 1, but y is on GPU 0"):
        call(x, allocate_zeros(4, np.int32, devices.gpu(0)))


@pytest.mark.parametrize("name", CALLS)
@on_stand_in()
def test_a_graph_captured_on_the_frameworks_stream_does_the_work(driver, name):
    amount, call = CALLS[name]
    x, y = ByInterface(ONES), ByInterface(ONES)
    x.stream = y.stream = new_stream()
    call(x, y)
    assert_array_equal(y.read(y.stream), 1 + amount)
    x.stream = y.stream = new_stream()
    with captured(y.stream) as graph:
        call(x, y)
    for _ in range(2):
        ok(cu.cuGraphLaunch(graph[0], y.stream))
    assert_array_equal(y.read(y.stream), 1 + 3 * amount)


@on_stand_in(gpus=(86,))
def test_an_older_gpu_runs_what_it_can_and_the_simulator_the_rest(driver):
    os.environ["NVDSL_DEVICE"] = "auto"
    y = ONES.copy()
    for name in ("kernel", "tensor map"):
        CALLS[name][1](ONES, y)
    assert_array_equal(y, 3)
    assert driver.calls.count("cuLaunchKernelEx") == 1
