"""Work on an array happens in the program's order, on whichever streams.

The stand-in runs only what is waited for, and refuses a free that work may outlast.
"""

import gc
import random
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.driver.bindings import captured, enter_gpu, ok
from tests.driver.kernels import INCREMENT
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import (
    ByDlpack,
    ByInterface,
    Tensor,
    new_stream,
    pretend_pytorch,
)

ZEROS = np.zeros(4, np.int32)


@nv.kernel
def mix(x, y):
    y[nv.thread_idx.x] = 3 * y[nv.thread_idx.x] + x[nv.thread_idx.x] + 1


@nv.host
def mix_by_program(x, y):
    staged = nv.zeros(4, nv.i32)
    mix[1, 4](x, staged)
    staged[0:4] = staged[0:4].load() - 1
    mix[1, 4](staged, y)


def mix_on(stream, x, y):
    mix.configure(grid=1, block=4, stream=stream)(x, y)


def read_as_a_consumer(array):
    interface, values = array.__cuda_array_interface__, np.empty(array.shape, array.dtype)
    ok(
        cu.cuMemcpyAsync(
            values.ctypes.data, interface["data"][0], values.nbytes, interface["stream"]
        )
    )
    return values


def waits(driver):
    return [call for call in driver.calls if "Synchronize" in call]


@pytest.mark.parametrize("pools", [True, False])
@on_stand_in()
def test_any_mix_of_streams_gives_the_programs_order(driver, pools):
    driver.settings.memory_pools = pools
    enter_gpu(0)
    choose, increment = random.Random(0).choice, nv.load_ptx(INCREMENT)["increment"]
    pairs = [(nv.zeros(12, nv.i32), np.zeros(12, np.int32)) for _ in range(3)]
    ours, theirs = [nv.Stream(), nv.Stream()], [new_stream(), new_stream()]
    for step in range(400):
        stream = choose([None, *ours, *theirs])
        first, second = random.Random(step).sample(range(3), 2)
        (x, x_now), (y, y_now) = (
            [each[start : start + 4] for each in pairs[index]]
            for index, start in ((first, choose(range(9))), (second, choose(range(9))))
        )
        match choose(range(12)):
            case 0:
                mix_by_program.configure(stream=stream)(x, y)
                y_now[:] = 3 * y_now + x_now + 1
            case 1:
                increment.configure(grid=1, block=4, stream=stream)(x, y)
                y_now[:] = x_now + 1
            case 2:
                y.copy_from(x, stream)
                y_now[:] = x_now
            case 3:
                pairs[first] = nv.to_device(pairs[first][0], stream), pairs[first][1].copy()
            case 4:
                seen = read_as_a_consumer(y) if step % 2 else y.numpy(ours[0])
                assert_array_equal(seen, y_now)
            case 5:
                ok(cu.cuStreamDestroy(theirs.pop(0)))
                ours, theirs = [ours[1], nv.Stream()], [*theirs, new_stream()]
            case _:
                mix_on(stream, x, y)
                y_now[:] = 3 * y_now + x_now + 1
    for array, expected in pairs:
        assert_array_equal(read_as_a_consumer(array), expected)
    del pairs, ours, stream, x, y, array
    gc.collect()
    assert driver.leaks() == ["Stream"] * len(theirs)


@on_stand_in()
def test_the_interface_names_the_last_stream_and_keeps_it_alive(driver):
    x, stream = nv.zeros(4, nv.i32), nv.Stream()
    assert x.__cuda_array_interface__["stream"] == 1
    mix_on(stream, x, x)
    named = x.__cuda_array_interface__["stream"]
    assert named == stream.__cuda_stream__()[1]
    del stream
    mix_on(None, x, x)
    ok(cu.cuMemsetD32Async(nv.view(x).address, 9, 1, named))
    mix_on(None, x, x)
    assert_array_equal(read_as_a_consumer(x), [37, 21, 21, 21])
    assert x[:0].__cuda_array_interface__["data"] == (0, False)


@on_stand_in()
def test_a_library_that_ignores_the_named_stream_is_still_waited_for(driver):
    x, current = nv.zeros(4, nv.i32), SimpleNamespace(ptr=new_stream())
    cuda = SimpleNamespace(get_current_stream=lambda _: current)
    sys.modules["cupy"] = SimpleNamespace(cuda=cuda)
    address = x.__cuda_array_interface__["data"][0]
    nv.synchronize()
    ok(cu.cuMemsetD32Async(address, 9, 4, current.ptr))
    del x
    assert not driver.allocations


@on_stand_in()
def test_slices_on_two_streams_do_not_wait_for_each_other(driver):
    x, first, second = nv.zeros(8, nv.i32), nv.Stream(), nv.Stream()
    mix_on(first, x[:4], x[:4])
    mix_on(second, x[4:], x[4:])
    second.synchronize()
    assert_array_equal(peek(x), [0] * 4 + [1] * 4)


@pytest.mark.parametrize("kind", [ByInterface, Tensor])
@on_stand_in()
def test_an_owners_stream_waits_for_a_launch_elsewhere(driver, kind):
    current, x, stream = pretend_pytorch(), kind(ZEROS), nv.Stream()
    x.stream = current[0] = new_stream()
    for expected in 1, 5:
        mix_on(stream, x, x)
        assert_array_equal(x.read(x.stream), expected)
    mix_by_program.configure(stream=stream)(x, x)
    assert_array_equal(x.read(x.stream), 21)
    nv.zeros(4, nv.i32).copy_to(x, stream)
    assert_array_equal(x.read(x.stream), 0)


@on_stand_in()
def test_a_device_array_beside_another_librarys_follows_to_its_stream(driver):
    x, y = nv.zeros(4, nv.i32), ByInterface(ZEROS)
    y.stream = new_stream()
    for expected in 2, 12:
        mix[1, 4](x, x)
        mix[1, 4](x, y)
        assert_array_equal(y.read(y.stream), expected)


@on_stand_in()
def test_temporaries_and_results_block_nothing(driver):
    x, y, rows = nv.zeros(4, nv.i32), nv.zeros(4, nv.i32), nv.zeros((16, 16), nv.f16)

    @nv.host
    def program(x, y):
        for _ in range(3):
            mix[1, 4](x, staged := nv.zeros(4, nv.i32))
            mix[1, 4](staged, y)

    driver.calls.clear()
    for _ in range(3):
        program(x, y)
        nv.ops.softmax(rows)
    assert not waits(driver) and not {"cuMemAlloc", "cuMemFree"} & {*driver.calls}
    assert len(driver.allocations) == 3
    assert_array_equal(y, 3**9 - 1)
    assert driver.contexts[0].release_threshold > 0


@on_stand_in()
def test_memory_that_the_driver_may_still_use_outlives_its_last_name(driver):
    x, stream = nv.zeros(4, nv.i32), nv.Stream()
    source, lent = nv.pinned(4, nv.i32), ByDlpack(ZEROS + 2)
    source[:] = 5
    x.copy_from(source, stream)
    mix_on(stream, lent, x)
    memory = weakref.ref(source)
    del source, lent
    assert memory() is not None
    assert_array_equal(x.numpy(stream), 18)
    assert memory() is None and not nv.runtime.devices.gpu(0).keep_alive._kept


@pytest.mark.parametrize("blocking", [False, True])
@on_stand_in()
def test_a_graph_keeps_its_arrays_and_what_is_dropped_meanwhile_waits(driver, blocking):
    x, y, doomed = (nv.zeros(4, nv.i32) for _ in range(3))
    mix_on(nv.Stream(), x, x)
    stream = int(ok(cu.cuStreamCreate(int(not blocking))))
    with captured(stream) as graph:
        staged = nv.empty(4, nv.i32)
        staged.copy_from(x, stream)
        mix_on(stream, staged, y)
        del staged, doomed, x
    for _ in range(2):
        ok(cu.cuGraphLaunch(graph[0], stream))
    assert_array_equal(y.numpy(), 8)
    assert len(driver.allocations) == 3
    ok(cu.cuGraphExecDestroy(graph[0]))
    nv.synchronize()
    assert len(driver.allocations) == 1


@on_stand_in()
def test_a_capture_keeps_the_order_between_its_streams(driver):
    x, main, side = nv.zeros(4, nv.i32), nv.Stream(), nv.Stream()
    mix_on(main, x, x)
    with captured(main._handle):
        side.wait(main.record())
        mix_on(main, x, x)
        driver.calls.clear()
        mix_on(side, x, x)
        assert driver.calls.index("cuStreamWaitEvent") < driver.calls.index("cuLaunchKernelEx")
        main.wait(side.record())
    mix_on(side, x, x)
    assert_array_equal(x.numpy(side), 5)


@on_stand_in()
def test_zeros_made_in_a_capture_are_zeros_in_each_replay_or_refused(driver):
    current, y, stream = pretend_pytorch(), Tensor(ZEROS), new_stream()
    mix[1, 4](nv.zeros(4, nv.i32), nv.zeros(4, nv.i32))
    current[0] = stream
    with captured(stream) as graph:
        mix[1, 4](y, total := nv.zeros(4, nv.i32))
    for _ in range(2):
        ok(cu.cuGraphLaunch(graph[0], stream))
    assert_array_equal(total.numpy(), 1)

    current[0] = 0
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    with pytest.raises(nv.DeviceError, match="which stream is being captured"):
        nv.zeros(4, nv.i32)
    driver.broken_rules.clear()


def peek(array):
    """Waits for the default stream alone."""
    seen = np.empty(array.shape, array.dtype)
    ok(cu.cuMemcpyDtoH(seen, nv.view(array).address, seen.nbytes))
    return seen


@on_stand_in()
def test_a_stream_waits_for_an_arrays_use_and_not_for_later_work(driver):
    x, other, first, second = nv.zeros(4, nv.i32), nv.zeros(4, nv.i32), nv.Stream(), nv.Stream()
    for array in x, x, x, other:
        mix_on(first, array, array)
    mix_on(second, x, x)
    assert_array_equal(x.numpy(second), 85)
    assert_array_equal(peek(other), 0)


@on_stand_in()
def test_pytorchs_stream_follows_an_array_that_is_handed_over(driver):
    current, x = pretend_pytorch(), nv.zeros(4, nv.i32)
    for _ in range(30):
        mix_on(nv.Stream(), nv.zeros(4, nv.i32), x)
        current[0], seen = new_stream(), np.empty(4, np.int32)
        address = x.__cuda_array_interface__["data"][0]
        ok(cu.cuMemcpyAsync(seen.ctypes.data, address, seen.nbytes, current[0]))
        assert_array_equal(seen, 1)
        x.copy_from(ZEROS)
    assert len(x._view.owner.exported_to) <= 10


@on_stand_in()
def test_work_is_not_drawn_into_the_capture_of_a_stream_that_was_once_named(driver):
    x, named, other = nv.zeros(4, nv.i32), nv.Stream(), nv.Stream()
    mix_on(named, x, x)
    assert x.__cuda_array_interface__["stream"] == named._handle
    with captured(named._handle):
        mix_on(other, x, x)
    assert_array_equal(x.numpy(other), 5)


@on_stand_in()
def test_pinned_memory_is_ordered_with_its_copies(driver):
    fives, x, y = nv.to_device(ZEROS + 5), nv.zeros(4, nv.i32), nv.zeros(4, nv.i32)
    pinned, first, second = nv.pinned((2, 4), nv.i32), nv.Stream(), nv.Stream()
    fives.copy_to(pinned[0], first)
    x.copy_from(pinned[0], second)
    assert_array_equal(x.numpy(second), 5)
    fives.copy_to(pinned[1], first)
    mix[1, 4](pinned[1], y)
    assert_array_equal(y, 6)
    x.copy_from(pinned[1], first)
    mix[1, 4](ZEROS, pinned[1])
    assert_array_equal(x, 5)
