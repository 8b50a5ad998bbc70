"""Launches keep their order with each library's streams, and can be captured in its graphs."""

import gc

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.driver.bindings import ok
from tests.hardware.cases.kernels import LENGTH, OPS, double, quadruple, ramp, repeated
from tests.hardware.cases.libraries import LIBRARIES, CuPy, Torch, handle, hold
from tests.interop.producers import new_stream

ZEROS = np.zeros(LENGTH, np.float32)


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]()


@repeated
def test_a_launch_goes_to_the_current_stream(library):
    source, x, y = map(library.array, (ramp(), ZEROS, ZEROS))
    with library.using(stream := library.new_stream()):
        hold(stream)
        library.copy(x, source)
        double(x, y)
        assert_array_equal(library.read(y), 2 * ramp())


@repeated
def test_a_launch_on_another_stream_waits_for_the_current_one(library):
    source, x, y = map(library.array, (ramp(), ZEROS, ZEROS))
    other = library.new_stream()
    with library.using(stream := library.new_stream()):
        hold(stream)
        library.copy(x, source)
        double(x, y, other)
    with library.using(other):
        assert_array_equal(library.read(y), 2 * ramp())


@repeated
def test_the_current_stream_waits_for_a_launch_on_another(library):
    later, x, y = map(library.array, (ramp(5), ramp(), ZEROS))
    other = library.new_stream()
    with library.using(library.new_stream()):
        hold(other)
        double(x, y, other)
        library.copy(x, later)
        assert_array_equal(library.read(y), 2 * ramp())


@repeated
def test_a_launch_waits_for_the_stream_that_last_wrote_a_device_array(library):
    x, middle, y = nv.to_device(ramp()), nv.zeros(LENGTH, nv.f32), library.array(ZEROS)
    hold(other := nv.Stream())
    double(x, middle, other)
    with library.using(library.new_stream()):
        double(middle, y)
        assert_array_equal(library.read(y), 4 * ramp())


@repeated
def test_a_copy_waits_for_the_stream_that_last_wrote_a_device_array():
    x, y, first, second = nv.to_device(ramp()), nv.zeros(LENGTH, nv.f32), nv.Stream(), nv.Stream()
    hold(first)
    double(x, y, first)
    assert_array_equal(y.numpy(second), 2 * ramp())


@repeated
def test_a_device_arrays_interface_names_the_stream_to_wait_for():
    x, y, result = nv.to_device(ramp()), nv.zeros(LENGTH, nv.f32), ZEROS.copy()
    reader = new_stream()
    hold(stream := nv.Stream())
    double(x, y, stream)
    interface = y.__cuda_array_interface__
    if interface.get("stream"):
        ok(cu.cuStreamSynchronize(interface["stream"]))
    ok(cu.cuMemcpyAsync(result.ctypes.data, interface["data"][0], result.nbytes, reader))
    assert_array_equal(result, 2 * ramp())


@repeated
def test_cupy_takes_a_device_array_that_is_still_being_written():
    library, x, y = CuPy(), nv.to_device(ramp()), nv.zeros(LENGTH, nv.f32)
    hold(stream := nv.Stream())
    double(x, y, stream)
    with library.new_stream():
        assert_array_equal(library.cupy.asarray(y).get(), 2 * ramp())


def test_pytorch_takes_a_device_array_with_no_copy():
    torch, x = Torch().torch, nv.to_device(ramp())
    torch.as_tensor(x, device="cuda").mul_(3)
    torch.cuda.synchronize()
    assert_array_equal(x.numpy(), 3 * ramp())


@repeated
def test_a_temporary_lasts_until_its_stream_has_used_it(library):
    xs, ys = ([library.array(ramp(start)) for start in (0, 9)] for _ in range(2))
    streams = library.new_stream(), library.new_stream()
    hold(streams[0])
    for stream, x, y in zip(streams, xs, ys, strict=True):
        with library.using(stream):
            quadruple(x, y)
    for stream, start, y in zip(streams, (0, 9), ys, strict=True):
        with library.using(stream):
            assert_array_equal(library.read(y), 4 * ramp(start))


def test_a_temporary_does_not_make_the_host_wait(library, on_hardware):
    if not on_hardware:
        pytest.skip("the stand-in cannot say whether a stream is busy")
    x, y = library.array(ramp()), library.array(ZEROS)
    with library.using(stream := library.new_stream()):
        quadruple(x, y)
        hold(stream, 4000)
        quadruple(x, y)
        assert cu.cuStreamQuery(handle(stream))[0] == cu.CUresult.CUDA_ERROR_NOT_READY


@pytest.mark.parametrize(
    ("launch", "factor"), [(double, 2), (quadruple, 4)], ids=["kernel", "host"]
)
def test_a_graph_replays(library, launch, factor):
    x, y = library.array(ZEROS), library.array(ZEROS)
    launch(x, y)
    replay = library.capture(lambda: launch(x, y))
    for start in range(3):
        library.copy(x, source := library.array(ramp(start)))
        replay()
        assert_array_equal(library.read(y), factor * library.read(source))


def test_a_graph_keeps_its_device_arrays(library):
    inputs, y = [nv.to_device(ramp())], library.array(ZEROS)
    double(inputs[0], library.array(ZEROS))
    nv.synchronize()
    replay = library.capture(lambda: double(inputs.pop(), y))
    gc.collect()
    _in_its_place = [nv.to_device(ramp(7)) for _ in range(8)]
    replay()
    assert_array_equal(library.read(y), 2 * ramp())


def fresh_calls(library, op, rng, small):
    """Five sets of inputs, and of arrays that end with the output. No two share an address."""
    inputs = [op.inputs(rng, small) for _ in range(5)]
    blank = np.full(op.expected(inputs[0]).shape, np.nan, np.float16)
    return inputs, [[*map(library.array, each), library.array(blank)] for each in inputs]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_on_fresh_arrays(library, op, rng, small):
    inputs, calls = fresh_calls(library, op, rng, small)
    with library.using(stream := library.new_stream()):
        for *arrays, out in calls:
            hold(stream, 20)
            op.call(*arrays, out=out)
        for values, (*_, out) in zip(inputs, calls, strict=True):
            op.check(library.read(out), values)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_in_a_graph(library, op, rng, small):
    _, (first, *calls) = fresh_calls(library, op, rng, small)
    op.call(*first[:-1], out=first[-1])
    nv.synchronize()
    replay = library.capture(lambda: [op.call(*arrays, out=out) for *arrays, out in calls])
    for _ in range(1 if small else 3):
        inputs, sources = fresh_calls(library, op, rng, small)
        for targets, arrays in zip(calls, sources, strict=False):
            for target, source in zip(targets, arrays, strict=True):
                library.copy(target, source)
        replay()
        for values, (*_, out) in zip(inputs, calls, strict=False):
            op.check(library.read(out), values)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@pytest.mark.parametrize("library", ["torch", "cupy"], indirect=True)
def test_an_op_returns_the_librarys_kind(library, op, rng, small):
    inputs, calls = fresh_calls(library, op, rng, small)
    results = [op.call(*arrays) for *arrays, _ in calls]
    for values, result in zip(inputs, results, strict=True):
        assert type(result) is type(calls[0][0])
        op.check(library.read(result), values)
