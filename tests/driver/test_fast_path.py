"""A repeated launch takes the fast path, which must do just what the general path would."""

import collections
import ctypes
import dataclasses
import gc
import os
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.device import Device
from nvdsl.runtime import devices
from tests.driver.bindings import captured, current_context, enter_gpu
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, Tensor, new_stream, pretend_pytorch

pytestmark = pytest.mark.nvdsl_sim


class Watch:
    """Counts the launches that take the general path."""

    def __init__(self, patch=setattr):
        self.general, run = 0, nv.Kernel._run

        def counted(*args):
            self.general += 1
            return run(*args)

        patch(nv.Kernel, "_run", counted)


@pytest.fixture
def watch(monkeypatch):
    return Watch(monkeypatch.setattr)


def add(x, y, amount):
    if nv.thread_idx.x < y.shape[0]:
        y[nv.thread_idx.x] = x[nv.thread_idx.x] + amount


def numbers(count=8, dtype=np.float32):
    return nv.to_device(np.arange(count, dtype=dtype))


def test_other_arrays_sizes_and_numbers_take_the_fast_path(watch):
    kernel = nv.kernel(add)
    for size in range(2, 9):
        y = nv.zeros(size, nv.f32)
        kernel[1, 32](numbers(size), y, size / 2)
        assert_array_equal(y, np.arange(size) + size / 2)
    kernel[0, 32](y, y, 1.0)
    assert_array_equal(y, np.arange(8) + 4)
    assert watch.general == 2


Pair = collections.namedtuple("Pair", "array number")


@dataclasses.dataclass
class Options:
    shift: nv.i8
    unroll: nv.Const[int] = 1


def takes_everything(a, pair, options, half: nv.f16, flag, *more, width: nv.Const = 2, **named):
    a[0, 0] = nv.f32(half) + pair.number + options.shift + flag + more[0] + named["last"]


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVDSL_DEVICE", "sim")
        return nv.zeros((12, 16), nv.f32), nv.kernel(takes_everything)


def outcome(kernel, args, kwargs):
    """The code that a call launches, its shape and its parameters' bytes; or its refusal."""
    seen, simulator = [], devices.simulator()

    def launch(function, shape, table, stream):
        sizes = [8] * 14 + [4, 1, 2, 1, 4, 8]
        pointers = (ctypes.c_void_p * len(sizes)).from_address(table)
        seen.append((function, shape, list(map(ctypes.string_at, pointers, sizes))))

    with pytest.MonkeyPatch.context() as patch:
        # Undoing setattr would leave a bound method on the instance, hiding later patches.
        patch.setitem(vars(simulator), "launch", launch)
        try:
            kernel(*args, **kwargs)
        except nv.ArgumentError as error:
            return error.cause
    return seen


WINDOWS = st.sampled_from(
    [np.s_[:4], np.s_[4:9], np.s_[2:6, :8], np.s_[9:, 4:], np.s_[9:, 1:], np.s_[::-2], np.s_[5:5]]
)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    WINDOWS,
    st.sampled_from([np.s_[:4], np.s_[10:, 8:]]),
    st.floats(),
    st.integers(-130, 130),
    st.floats(-7e4, 7e4),
    st.booleans(),
    st.integers(-(2**63) - 1, 2**63),
)
def test_it_packs_what_the_general_path_packs(pool, first, second, real, small, half, flag, large):
    memory, kernel = pool
    args = memory[first], Pair(memory[second], real), Options(small), half, flag, np.float32(1.5)
    configured = kernel[3, 32]
    geometry = nv.runtime.launch.geometry_of(3, 32, None, 0)
    quick = outcome(configured, args, {"last": large})
    assert quick == outcome(kernel._launch, ((geometry, None), args, {"last": large}), {})
    assert kernel._cache.entries or isinstance(quick, str) or not memory[first].size


def test_overlap_is_looked_at_in_each_call(watch):
    @nv.kernel
    def write_then_read(a, b, out):
        before = b[0]
        a[0] = 5
        out[0] = b[0] - before

    for _ in range(2):
        x, out = nv.zeros(8, nv.i32), nv.zeros(4, nv.i32)
        write_then_read[1, 1](x[4:], x[:4], out)
        assert out.numpy()[0] == 0
        write_then_read[1, 1](x, x[:4], out)
        assert out.numpy()[0] == 5
    assert watch.general == 2


def test_a_tensor_map_of_new_sizes_takes_the_fast_path(watch):
    kernel = nv.kernel(round_trip)
    for rows in [4, 2, 3] * 2:
        values = np.arange(8 * rows, dtype=np.float32).reshape(rows, 8) + rows
        arrays = nv.to_device(values), nv.zeros((4, 8), nv.f32)
        kernel[1, 1](*(nv.TensorMap(each, box=(4, 8), swizzle=None) for each in arrays))
        assert_array_equal(arrays[1], np.pad(values, [(0, 4 - rows), (0, 0)]))
    assert watch.general == 1


@pytest.mark.parametrize("count", [2, 9])
def test_overlapping_arrays_each_keep_their_own_address(watch, count):
    @nv.kernel
    def mark(*arrays):
        for number, array in enumerate(arrays):
            array[0] += 1 << number

    for step in [0, 1, 2, 20] * 2:
        x, expected = nv.zeros(1024, nv.i32), np.zeros(1024, np.int32)
        mark[1, 1](*(x[4 * step * at :][:80] for at in range(count)))
        np.add.at(expected, 4 * step * np.arange(count), 1 << np.arange(count))
        assert_array_equal(x, expected)
    assert watch.general == 2


def test_a_number_that_does_not_fit_is_refused_after_one_that_did():
    @nv.kernel
    def kernel(out, small: nv.u8):
        out[0] = small

    out = nv.zeros(1, nv.i32)
    for refused in 256, -1:
        kernel[1, 1](out, 255)
        with pytest.raises(nv.ArgumentError, match="does not fit"):
            kernel[1, 1](out, refused)
        assert out.numpy()[0] == 255


def test_alignment_and_strides_are_looked_at_in_each_call(watch):
    @nv.kernel
    def copy_four(x, y):
        y[0:4] = x[0:4].load()

    x, y = numbers(16), nv.zeros(4, nv.f32)
    for window in [np.s_[4:], np.s_[1:], np.s_[::2], np.s_[::-1]] * 2:
        copy_four[1, 1](x[window], y)
        assert_array_equal(y, np.arange(16)[window][:4])
    assert watch.general == 4


OFFSET = 1


@nv.func
def helper():
    return 10


def test_what_the_kernel_read_is_checked_in_each_call(watch, monkeypatch):
    closed, table, holder = 100, [1000], SimpleNamespace(value=0)

    @nv.kernel
    def kernel(out):
        out[0] = OFFSET + helper() + closed + table[0] + holder.value + abs(0)

    def result():
        out = nv.zeros(1, nv.i32)
        for _ in range(3):
            kernel[1, 1](out)
        return out.numpy()[0]

    assert result() == 1111
    monkeypatch.setitem(globals(), "OFFSET", 2)
    assert result() == 1112
    monkeypatch.setitem(globals(), "helper", lambda: 20)
    assert result() == 1122
    closed = 200
    assert result() == 1222
    table[0] = 2000
    assert result() == 2222
    holder.value = 10_000
    assert result() == 12222
    monkeypatch.setitem(globals(), "abs", lambda _: 1)
    assert result() == 12223
    closed = int("200")
    holder.value = int("10000")
    assert (result(), watch.general) == (12223, 7)
    monkeypatch.delitem(globals(), "OFFSET")
    with pytest.raises(nv.CompileError, match="OFFSET"):
        result()


@pytest.mark.parametrize("earlier_launches", [0, 2])
def test_a_host_program_checks_what_a_configured_kernel_read(earlier_launches):
    value, out = 0, nv.zeros(1, nv.i32)

    @nv.kernel
    def kernel(out):
        out[0] = value

    for _ in range(earlier_launches):
        kernel[1, 1](out)
    configured = kernel[1, 1]

    @nv.host
    def program(out):
        configured(out)

    for value in range(4):
        program(out)
        assert out.numpy()[0] == value


def test_constants_that_python_finds_equal_stay_apart(watch):
    @nv.kernel
    def measure(out, value: nv.Const):
        out[0] = len(repr(value))

    out, changing = nv.zeros(1, nv.i32), [1]
    for value in [1, True, 1.0, -0.0, (1,), (1.0,), changing] * 2:
        measure[1, 1](out, value)
        assert out.numpy()[0] == len(repr(value))
    changing.append(2)
    measure[1, 1](out, changing)
    assert (out.numpy()[0], watch.general) == (len("[1, 2]"), 8)


def test_each_pattern_of_arguments_gets_its_own_binder(watch):
    @nv.kernel
    def kernel(out, tens=1, *, ones=2, function=None):
        out[0] = (function or nv.f32)(10 * tens + ones)

    out = nv.zeros(1, nv.f32)
    kernel[1, 1](out)
    held = kernel[1, 1]
    forms = [
        ((), {}, 12),
        ((3,), {}, 32),
        ((0.5,), {}, 7),
        ((), {"ones": 4}, 14),
        ((), {"tens": 4}, 42),
        ((), {"ones": 5, "tens": 6}, 65),
        ((), {"function": nv.func(lambda x: -x)}, -12),
    ]
    for args, kwargs, expected in forms * 2:
        held(out, *args, **kwargs)
        assert out.numpy()[0] == expected
    assert watch.general == len(forms)
    with pytest.raises(nv.ArgumentError, match="multiple values for argument 'tens'"):
        held(out, 1, tens=1)


def test_a_method_launches_with_its_own_instance(watch):
    class Filler:
        def __init__(self, value):
            self.value = value

        @nv.kernel
        def fill(self, out):
            out[0] = self.value

    out = nv.zeros(1, nv.i32)
    for filler in [Filler(3), Filler(4)] * 2:
        filler.fill[1, 1](out)
        assert out.numpy()[0] == filler.value
    assert watch.general == 2


def test_refusals_and_faults_still_come_at_the_callers_line(monkeypatch):
    kernel, x, y = nv.kernel(add), numbers(), numbers()
    kernel[1, 32](x, y, 1)
    kernel[1, 32](x, y, 1)
    locked = nv.view(numbers())
    locked.writable = False
    for grid, args, words in [
        (1.0, (x, y, 1), "the grid is 1.0"),
        ((1.0,), (x, y, 1), r"the grid is \(1.0,\)"),
        (1, (x, y, 2**63), "does not fit i64"),
        (1, (x, locked, 1), "y is read-only"),
        (1, (x, y), "missing 1 required"),
    ]:
        with pytest.raises(nv.ArgumentError, match=words) as raised:
            kernel[grid, 32](*args)
        assert raised.value.place.file == __file__
    with pytest.raises(nv.ArgumentError, match="stream is a str") as raised:
        kernel.configure(grid=1, block=32, stream="mine")(x, y, 1)
    assert raised.value.place.file == __file__
    with pytest.raises(nv.KernelError, match="the index is 4"):
        kernel[1, 32](x[:4], y, 1)
    monkeypatch.setenv("NVDSL_CHECK_BOUNDS", "1")
    with pytest.raises(nv.KernelError, match="assertion failed") as raised:
        kernel[1, 32](x[:4], y, 1)
    assert raised.value.kind == "out-of-bounds"


def test_an_array_is_not_kept_alive():
    kernel = nv.kernel(add)
    kernel[1, 32](numbers(), numbers(), 1)
    x = numbers()
    kernel[1, 32](x, numbers(), 1)
    memory = weakref.ref(x._view.owner)
    del x
    gc.collect()
    assert memory() is None


def test_threads_do_not_share_a_block_of_parameters(monkeypatch):
    kernel, x = nv.kernel(add), numbers()
    outputs = [numbers() for _ in range(4)]
    simulator, all_packed = devices.simulator(), threading.Barrier(len(outputs), timeout=30)
    kernel[1, 32](x, outputs[0], 0)

    def prepare(*args):
        queue = Device.prepare(simulator, *args)
        return lambda: (all_packed.wait(), queue())

    monkeypatch.setattr(simulator, "prepare", prepare)
    threads = [
        threading.Thread(target=kernel[1, 32], args=(x, y, n)) for n, y in enumerate(outputs)
    ]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for n, y in enumerate(outputs):
        assert_array_equal(y, np.arange(8) + n)


def round_trip(source: nv.TensorMap, destination: nv.TensorMap):
    tile, loaded = nv.shared(source.tile), nv.mbarrier()
    loaded.arrive(expect_bytes=source.tile.nbytes)
    source.load(tile, (0, 0), loaded)
    loaded.wait(phase=0)
    destination.store(tile, (0, 0))
    nv.wait_stores()


@on_stand_in()
def test_a_tensor_map_is_encoded_once_for_each_layout(driver):
    kernel, watch = nv.kernel(round_trip), Watch()
    values = [np.full((4, 8), n, np.float32) for n in range(2)]
    sources, out = list(map(nv.to_device, values)), nv.zeros((4, 8), nv.f32)

    def mapped(array):
        return nv.TensorMap(array, box=(4, 8), swizzle=None)

    for source, expected in [*zip(sources, values, strict=True)] * 3:
        kernel[1, 1](mapped(source), mapped(out))
        assert_array_equal(out, expected)
    assert (driver.calls.count("cuTensorMapEncodeTiled"), watch.general) == (1, 1)
    assert driver.calls.count("cuTensorMapReplaceAddress") == 3
    with pytest.raises(nv.ArgumentError, match="would write on past its end"):
        kernel[1, 1](mapped(sources[0]), mapped(out[:, :6]))


@on_stand_in(gpus=(90, 90))
def test_pytorchs_stream_and_device_are_looked_up_in_each_call(driver):
    current, kernel, watch = pretend_pytorch(), nv.kernel(add), Watch()
    for gpu in 1, 0:
        x = Tensor(np.zeros(4, np.int32), gpu)
        for count in 1, 2, 3:
            enter_gpu(gpu)
            current[gpu] = new_stream()
            theirs = enter_gpu(0)
            kernel[1, 4](x, x, 1)
            assert current_context() == theirs
            assert_array_equal(x.read(), count - 1)
            assert_array_equal(x.read(current[gpu]), count)
    current[0] = new_stream()
    with captured(current[0]) as graph:
        kernel[1, 4](x, x, 10)
    assert_array_equal(x.read(current[0]), 3)
    nv.runtime.cuda.cu.cuGraphLaunch(graph[0], current[0])
    assert_array_equal(x.read(current[0]), 13)
    assert watch.general == 2


@on_stand_in()
def test_a_tensor_that_changes_in_place_is_read_again(driver):
    pretend_pytorch()
    kernel, x, y = nv.kernel(add), *(Tensor(np.arange(8, dtype=np.int32)) for _ in "xy")
    for _ in range(2):
        kernel[1, 8](x, y, 0)
        mapped = nv.TensorMap(x, box=4, swizzle=None)
    x.shape, y.shape, x.strides = (4,), (4,), (2,)
    kernel[1, 8](x, y, 0)
    assert_array_equal(y.read(), [0, 2, 4, 6])
    with pytest.raises(nv.ArgumentError, match="TMA needs 1"):
        nv.TensorMap(x, box=4, swizzle=None)
    for name, value, words in [("negated", True, "negated"), ("address", 0, "no memory")]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(nv.ArgumentError, match=words):
            patch.setattr(x, name, value)
            kernel[1, 8](x, y, 0)
    os.environ["NVDSL_DEVICE"] = "sim"
    with pytest.raises(nv.ArgumentError, match="NVDSL_DEVICE is sim"):
        kernel[1, 8](x, y, 0)
    memory = weakref.ref(x)
    del x, patch
    gc.collect()
    assert memory() is not None
    del mapped
    gc.collect()
    assert memory() is None


@on_stand_in()
def test_arrays_busy_on_two_streams_are_both_waited_for(driver):
    kernel, watch = nv.kernel(add), Watch()
    x, y, z = (ByInterface(np.zeros(4, np.int32)) for _ in range(3))
    for count in 1, 2, 3:
        x.stream = z.stream = new_stream()
        y.stream = new_stream()
        kernel[1, 4](x, z, count)
        kernel.configure(grid=1, block=4, stream=y.stream)(z, y, 1)
        assert_array_equal(y.read(y.stream), count + 1)
    assert watch.general == 1
