"""Other libraries' GPU arrays: their device, their stream and graphs, on the stand-in driver."""

import os
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.runtime import devices
from nvdsl.runtime.arrays import require_view, to_device
from tests.driver.bindings import captured, current_context, enter_gpu, ok
from tests.driver.kernels import INCREMENT
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByDlpack, ByInterface, Tensor, new_stream, pretend_pytorch

ZEROS = np.zeros(4, np.int32)
PROTOCOLS = [ByInterface, ByDlpack]


def increment(x, y, stream=None):
    nv.load_ptx(INCREMENT)["increment"].configure(grid=1, block=4, stream=stream)(x, y)


def fill_later(array, value, stream):
    ok(cu.cuMemsetD32Async(array.address, value, 4, stream))


@pytest.mark.parametrize("kind", PROTOCOLS)
@on_stand_in(gpus=(90, 90))
def test_the_launch_goes_to_the_arrays_gpu_with_no_copy(driver, kind):
    x, elsewhere = kind(ZEROS, gpu=1), kind(ZEROS, gpu=0)
    devices.gpu(1)
    driver.calls.clear()
    increment(x, x)
    assert not [call for call in driver.calls if call.startswith("cuMem") or "Synchron" in call]
    assert_array_equal(x.read(), 1)
    assert require_view(nv.empty_like(x, 7), "result").device.info.index == 1
    with pytest.raises(nv.ArgumentError, match="x is on GPU 1, but y is on GPU 0"):
        increment(x, elsewhere)
    os.environ["NVDSL_DEVICE"] = "sim"
    with pytest.raises(nv.ArgumentError, match="x is on GPU 1, but NVDSL_DEVICE is sim"):
        increment(x, x)


@pytest.mark.parametrize("kind", PROTOCOLS)
@on_stand_in()
def test_the_launch_follows_work_that_is_pending_on_the_arrays(driver, kind):
    x, y = kind(ZEROS), ByInterface(ZEROS)
    x.stream, y.stream, chosen = new_stream(), None, new_stream()
    fill_later(x, 5, x.stream)
    increment(x, y, stream=chosen)
    assert_array_equal(y.read(chosen), 6)
    fill_later(x, 8, x.stream)
    assert_array_equal(to_device(x).numpy(), 8)


@on_stand_in()
def test_arrays_that_are_busy_on_two_streams_are_both_waited_for(driver):
    x, y = ByInterface(ZEROS), ByInterface(ZEROS)
    x.stream, y.stream = new_stream(), new_stream()
    fill_later(x, 5, x.stream)
    fill_later(y, 9, y.stream)
    increment(x, y)
    assert_array_equal(y.read(x.stream), 6)
    ok(cu.cuCtxSynchronize())
    assert_array_equal(y.read(), 6)


@pytest.mark.parametrize("named", [False, True])
@on_stand_in()
def test_a_graph_is_captured_after_warming_up_on_another_stream(driver, named):
    x, capturing = ByInterface(ZEROS), new_stream()
    x.stream = new_stream()
    increment(x, x)
    assert_array_equal(x.read(x.stream), 1)
    if not named:
        x.stream = capturing
    with captured(capturing) as graph:
        increment(x, x, stream=capturing if named else None)
    for _ in range(3):
        ok(cu.cuGraphLaunch(graph[0], capturing))
    assert_array_equal(x.read(capturing), 4)


@on_stand_in()
def test_the_interface_gives_narrow_floats_and_strides(driver):
    values = np.arange(6).astype(ml_dtypes.bfloat16)
    x = ByInterface(values)
    assert to_device(x).numpy().tobytes() == values.tobytes()
    assert require_view(x, "x").dtype == values.dtype
    backwards = {"data": (x.address + 10, True), "strides": (-4,), "shape": (3,), "typestr": "<f2"}
    view = require_view(SimpleNamespace(__cuda_array_interface__=backwards), "x")
    assert (view.strides, view.low, view.writable) == ((-2,), x.address + 2, False)
    for change, complaint in [({"mask": x}, "masked"), ({"strides": (3,)}, "multiples of their 2")]:
        with pytest.raises(nv.ArgumentError, match=complaint):
            require_view(SimpleNamespace(__cuda_array_interface__=backwards | change), "x")


@on_stand_in(gpus=(90, 90))
def test_pytorchs_stream_is_looked_up_at_each_launch(driver):
    x, current = Tensor(ZEROS, gpu=1), pretend_pytorch()
    mapped = nv.TensorMap(x, box=4, swizzle=None)
    for count in (1, 2):
        current[1] = new_stream()
        theirs = enter_gpu(0)
        increment(x, x)
        assert current_context() == theirs
        assert_array_equal(x.read(), count - 1)
        assert_array_equal(x.read(current[1]), count)
        assert mapped._source.current_stream() == current[1]


@on_stand_in()
def test_a_jax_array_is_not_given_back_while_a_kernel_reads_it(driver):
    sys.modules["jax"] = SimpleNamespace(Array=ByDlpack)
    x, y, stream = ByDlpack(ZEROS), ByInterface(ZEROS), new_stream()
    increment(x, y, stream)
    fill_later(x, 7, 0)
    x.read()
    assert_array_equal(y.read(stream), 1)
