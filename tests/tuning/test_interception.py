"""What an estimate is told of a function's launches, and that the function changes nothing."""

import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.tuning.interception import launches_of
from nvdsl.tuning.watching import simulated_launches
from tests.driver.box_kernels import copy_box
from tests.driver.kernels import CLUSTER_SIZE, INCREMENT
from tests.driver.stand_in import on_stand_in

VALUES = np.arange(8, dtype=np.int32)


@nv.kernel
def add(x, y):
    y[nv.thread_idx.x] += x[nv.thread_idx.x]


@nv.host
def add_by_way_of_zeros(x, y):
    zeros = nv.zeros(8, nv.i32)
    zeros[3] = 7
    add[1, 8](x, zeros)
    add[1, 8](zeros, y)


def seen(launch, count=8):
    """The first elements of each array, or None."""
    words = (int.from_bytes(each, "little") for each in launch.parameters)
    starts = dict.fromkeys(filter(launch.memory.extent, words))
    rows = (launch.memory.read(at + 4 * np.arange(count, dtype=np.uint64), 4) for at in starts)
    return [None if each is None else each.view(np.int32).ravel().tolist() for each in rows]


def check_each_path(home):
    x, y = home(VALUES.copy()), home(2 * VALUES)
    foreign = nv.load_ptx(INCREMENT)["increment"]
    add[1, 8](x, y)

    def twice(launch):
        return [seen(each) for each in launches_of(lambda: (launch(x, y), launch(y, x)))]

    known, tripled = VALUES.tolist(), (3 * VALUES).tolist()
    assert twice(add[1, 8]) == [[known, tripled], [(4 * VALUES).tolist(), known]]
    assert twice(add[2**13, 8]) == twice(foreign[2**13, 8]) == [[known, tripled], [None, known]]
    assert twice(add_by_way_of_zeros)[:3] == [
        [known, [0, 0, 0, 7, 0, 0, 0, 0]],
        [[0, 1, 2, 10, 4, 5, 6, 7], tripled],
        [None, [0, 0, 0, 7, 0, 0, 0, 0]],
    ]
    assert_array_equal(x, VALUES)
    add[1, 8](x, y)
    assert_array_equal(y, 4 * VALUES)


@pytest.mark.parametrize("home", [np.asarray, nv.to_device])
def test_each_path_shows_its_data_and_changes_none(home):
    check_each_path(home)


def check_copies():
    x, y, host = nv.zeros(8, nv.i32), nv.zeros(8, nv.i32), np.full(8, 9, np.int32)

    def work():
        x[2:6].copy_from(buffer := VALUES[:4] + 1)
        buffer[:] = 0
        y[:4].copy_from(x[4:])
        assert y.numpy().tolist() == [3, 4, 0, 0, 0, 0, 0, 0]
        x.copy_to(host)
        add[1, 8](x, y)
        add[1, 8](host, nv.empty(8, nv.i32))

    uploaded = [0, 0, 1, 2, 3, 4, 0, 0]
    assert list(map(seen, launches_of(work))) == [[uploaded, [3, 4] + [0] * 6], [uploaded, None]]
    assert_array_equal([x.numpy(), y.numpy(), host - 9], 0)


def test_later_launches_see_copies_that_never_happen():
    check_copies()


def test_python_may_change_a_host_array_between_launches():
    x, y, foreign = VALUES.copy(), VALUES.copy(), nv.load_ptx(INCREMENT)["increment"]
    launches = launches_of(lambda: (foreign[1, 8](x, y), x.fill(5), foreign[1, 8](x, y)))
    assert [seen(each)[0] for each in launches] == [VALUES.tolist(), [5] * 8]


def check_reads():
    values = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    x = nv.to_device(values)
    (launch,) = launches_of(lambda: (x[5:9].copy_from(values[:4]), add[1, 8](x, x)))
    values[5:9], start = values[:4], nv.view(x).address
    offsets = np.append(np.random.default_rng(1).integers(0, len(x) - 3, 30_000), [3, 7])
    assert_array_equal(launch.memory.read(start + offsets, 4), values[offsets[:, None] + range(4)])
    assert launch.memory.extent(start + 100) == range(start, start + len(x))
    for offset in -1, len(x) - 3, 1 << 40:
        assert launch.memory.read(start + np.array([0, offset]), 4) is None


def test_reads_give_the_real_bytes_within_an_array():
    check_reads()


def check_tensor_maps():
    x, y = nv.to_device(VALUES), nv.zeros(8, nv.i32)
    mapped = nv.TensorMap(x, 4, None)
    for _ in range(2):
        copy_box[1, 4](mapped, y)
    for given in mapped, nv.TensorMap(VALUES, 4, None):
        (launch,) = launches_of(lambda given=given: copy_box[1, 4](given, y))
        fields = launch.memory.tensor_map(launch.parameters[0])
        assert (fields.sizes, fields.box) == ((8,), (4,))
        assert launch.memory.read(np.array([fields.address]), 32).tobytes() == VALUES.tobytes()


@pytest.mark.nvdsl_sim
def test_tensor_maps_resolve_to_their_fields():
    check_tensor_maps()


@on_stand_in()
def test_a_gpu_is_intercepted_as_the_simulator_is(driver):
    for home in np.asarray, nv.to_device:
        check_each_path(home)
    check_copies()
    check_reads()
    check_tensor_maps()
    x, _ = nv.zeros(8, nv.i32), driver.calls.clear()
    assert len(launches_of(lambda: add[1, 8](x, x))) == 1
    assert "cuLaunchKernelEx" not in driver.calls


@pytest.mark.nvdsl_sim
def test_unwritten_memory_is_not_known_and_stays_unwritten():
    x, y = nv.empty(8, nv.i32), nv.empty(8, nv.i32)
    x[:4].copy_from(VALUES[:4])
    (launch,) = launches_of(lambda: add[1, 8](x, y))
    assert seen(launch) == [None, None] and seen(launch, 4) == [[0, 1, 2, 3], None]
    with pytest.raises(nv.KernelError, match="writ"):
        add[1, 4](x, y)


@pytest.mark.nvdsl_sim
def test_a_declared_cluster_is_in_the_shape_and_a_bad_shape_is_refused():
    ptx = CLUSTER_SIZE.replace(" y) {", " y) .reqnctapercluster 2 {")
    kernel, y = nv.load_ptx(ptx)["cluster_size"], np.zeros(4, np.int32)
    assert launches_of(lambda: kernel[4, 1](y))[0].shape.cluster == (2, 1, 1)
    with pytest.raises(nv.ArgumentError, match="limit is 64"):
        launches_of(lambda: nv.load_ptx(INCREMENT)["reserve"][1, 128](y))


@nv.host
def first_sum(x, y):
    add[1, 8](x, y)
    return y[0]


@pytest.mark.parametrize("read", [lambda x, y: (add[1, 8](x, y), int(y[0])), first_sum])
def test_reading_a_result_is_refused(read):
    x, y = nv.to_device(VALUES), nv.zeros(8, nv.i32)
    with pytest.raises(nv.ArgumentError, match="`add` is to write, and an estimate runs no"):
        launches_of(lambda: read(x, y))
    add[1, 8](x, y)
    assert_array_equal(y, VALUES)


def test_a_loop_that_waits_on_a_host_array_ends(monkeypatch):
    monkeypatch.setattr("nvdsl.tuning.interception.MAX_UNGUARDED_WRITES", 5)
    y = np.zeros(8, np.int32)

    def work():
        while y[1] < 3:
            add[1, 8](VALUES, y)

    with pytest.raises(nv.ArgumentError, match="would never end"):
        launches_of(work)


def test_an_array_that_the_function_keeps_is_right_or_refused():
    kept, y = [], nv.zeros(8, nv.i32)
    add[1, 8](nv.zeros(8, nv.i32), y)

    def work():
        kept.extend([nv.to_device(VALUES), nv.zeros(8, nv.i32)])
        add[1, 8](*kept)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launches_of(work)
    upload, result = kept
    assert_array_equal(upload, VALUES)
    for read in result.numpy, lambda: add[1, 8](result, y):
        with pytest.raises(nv.ArgumentError, match="`add` did not run"):
            read()
    assert seen(launches_of(lambda: add[1, 8](result, y))[0])[0] is None
    add[1, 8](upload, result)
    assert_array_equal(result, VALUES)


def test_other_threads_really_launch():
    y = np.zeros(8, np.int32)
    thread = threading.Thread(target=lambda: add[1, 8](VALUES, y))
    assert launches_of(lambda: (thread.start(), thread.join())) == []
    assert_array_equal(y, VALUES)


def test_an_ops_plan_is_neither_used_nor_spoilt():
    x = nv.zeros((2, 8), nv.f32)
    for _ in range(3):
        assert len(launches_of(lambda: ops.softmax(x))) == 1
        assert_array_equal(ops.softmax(x), 1 / 8)


def test_autograd_is_told_of_no_write():
    torch = pytest.importorskip("torch")
    weight = torch.ones(8, requires_grad=True)
    y = weight.exp()
    launches_of(lambda: (add[1, 8](torch.ones(8), y), ops.softmax(weight, out=y)))
    y.sum().backward()
    assert torch.equal(weight.grad, torch.ones(8).exp())


@pytest.mark.nvdsl_sim
def test_large_arrays_are_not_copied(monkeypatch):
    monkeypatch.setattr("nvdsl.sim.Simulator.copy", None)
    x, foreign = np.empty(1 << 24, np.int32), nv.load_ptx(INCREMENT)["increment"]
    on_device = nv.empty(x.shape, x.dtype)
    launches_of(lambda: (add[1, 8](x[::2], x), foreign[1, 8](x, x)))
    tracemalloc.start()
    try:
        assert len(launches_of(lambda: (on_device.copy_from(x), add[1, 8](on_device, x[:8])))) == 1
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.nvdsl_sim
def test_a_simulated_launch_is_seen_with_its_real_data():
    y, found = np.zeros(8, np.int32), []
    with simulated_launches(lambda launch: found.append(seen(launch)[1])):
        for _ in range(2):
            add[1, 8](VALUES, y)
    assert found == [[0] * 8, VALUES.tolist()]
    assert_array_equal(y, 2 * VALUES)


@nv.kernel
def count_up(trips, out):
    for i in range(trips[0]):
        out[0] = out[0] * 3 + i


@pytest.mark.parametrize("home", [np.asarray, nv.to_device])
def test_a_loop_may_run_as_long_as_a_small_launch_says(home):
    def cycles(*steps):
        trips, out = home(np.zeros(8, np.int32)), home(np.zeros(8, np.int32))

        def work():
            for step in steps:
                add[1, 8](home(np.full(8, step, np.int32)), trips)
            count_up[1, 1](trips, out)

        return nv.estimate(work).launches[-1].cycles

    assert cycles(4000) > cycles(40) + 4000
    with pytest.raises(nv.EstimateError):
        cycles(40, 40)
