import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run

THREADS = {"warp": 32, "warpgroup": 128}
ROWS = {"warp": 16, "warpgroup": 64}


@pytest.mark.parametrize("scope", THREADS)
@pytest.mark.parametrize(("tall", "wide"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_an_effect_happens_once_and_every_holder_gets_its_result(rng, scope, tall, wide):
    whole = ROWS[scope], 8
    shape = whole[0] if tall else 1, whole[1] if wide else 1

    def kernel(counters, seen):
        group = nv.thread_idx.x // THREADS[scope]
        ones = nv.fragment(shape, nv.i32, 1, scope=scope)
        for turn in range(2):
            before = ones.map(
                lambda one, r, c: nv.atomic_add(counters, (group, r, c), one),
                ones.row_indices,
                ones.column_indices,
            )
            (before + nv.fragment(whole, nv.i32, scope=scope)).store(seen[turn, group])

    start = rng.integers(100, size=(2, *shape), dtype=np.int32)
    counters, seen = start.copy(), np.zeros((2, 2, *whole), np.int32)
    run(kernel, counters, seen, block=2 * THREADS[scope])
    assert_array_equal(counters, start + 2)
    assert_array_equal(seen, np.broadcast_to([start, start + 1], seen.shape))


def test_a_function_may_store_and_print_and_return_nothing(capsys):
    def kernel(x, totals):
        def add(value, row):
            if row % 8 == 0:
                print(row)
            totals[row] += value

        sums = nv.load_fragment(x, (0, 0), (16, 8), scope="warp").sum()
        assert sums.map(add, sums.row_indices) is None

    x, totals = np.arange(128, dtype=np.float32).reshape(16, 8), np.ones(16, np.float32)
    run(kernel, x, totals, block=32)
    assert_array_equal(totals, x.sum(1) + 1)
    assert sorted(capsys.readouterr().out.split()) == ["0", "8"]


def test_nothing_is_passed_on_for_a_pure_function_or_an_unused_result():
    @nv.kernel
    def kernel(x, table):
        row = nv.load_fragment(x, (0, 0), (1, 8))
        row = row.map(lambda v, c: nv.fast_exp(v) if v > 0 else table[c], row.column_indices)
        row = row.map(lambda v: nv.f32(nv.f8e4m3(v**3)))
        row.map(lambda v, c: nv.atomic_add(x, (1, c), v), row.column_indices)

    ptx = kernel.compile(nv.zeros((2, 8), nv.f32), nv.zeros(8, nv.f32), block=128).ptx
    assert "atom." in ptx
    assert not any(word in ptx for word in ("shfl", "bar", ".shared"))


def test_an_effect_beside_a_shuffle_is_refused():
    def kernel(x):
        nv.fragment((64, 1), nv.f32).map(lambda v: nv.atomic_add(x, 0, nv.shuffle(v, 0)))

    with refused("waits for other threads", ".map("):
        run(kernel, np.zeros(1, np.float32), block=128)


@pytest.mark.parametrize(("dtype", "term"), [(np.int8, 100), (np.bool_, 1), (np.float16, 6e4)])
@pytest.mark.parametrize("columns", [1, 24])
def test_sums_are_wide(dtype, term, columns):
    def kernel(x, out):
        total = nv.load_fragment(x, (0, 0), (16, columns), scope="warp").sum()
        assert total.dtype is (nv.f32 if x.dtype.is_float else nv.i64)
        total.store(out)

    out = np.zeros((16, 1))
    run(kernel, np.full((16, columns), term, dtype), out, block=32)
    assert_array_equal(out, term * columns)


def test_a_variable_is_each_threads_own():
    def kernel(x, out):
        total = nv.f32(0)

        def add(value):
            nonlocal total
            total += value

        nv.load_fragment(x, (0, 0), (16, 8), scope="warp").map(add)
        nv.atomic_add(out, 0, total)

    x, out = np.arange(128, dtype=np.float32).reshape(16, 8), np.zeros(1, np.float32)
    run(kernel, x, out, block=32)
    assert out[0] == x.sum()


@pytest.mark.parametrize("name", ["count", "seen", "self"])
@pytest.mark.parametrize("shape", [(16, 1), (1, 8)])
def test_a_change_that_every_holder_would_make_is_refused(name, shape):
    def kernel():
        count, seen = 0, []

        def tally(value):
            nonlocal count
            count += 1

        function = {"count": tally, "seen": lambda v: seen.append(1), "self": [].append}[name]
        nv.fragment(shape, nv.f32, scope="warp").map(function)

    with refused(f"changes `{name}`", ".map("):
        run(kernel, block=32)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("scope", THREADS)
@pytest.mark.parametrize(("tall", "wide"), [(1, 0), (0, 1), (0, 0)])
def test_a_side_of_one_is_updated_in_place_and_read_back(rng, groups, scope, tall, wide):
    whole = ROWS[scope], 8
    shape = whole[0] if tall else 1, whole[1] if wide else 1

    def kernel(x, seen, turns):
        group = nv.thread_idx.x // THREADS[scope]
        for _ in range(turns):
            (2 * nv.load_fragment(x[group], (0, 0), shape, scope=scope)).store(x[group])
        last = nv.load_fragment(x[group], (0, 0), shape, scope=scope)
        (last + nv.fragment(whole, nv.i32, scope=scope)).store(seen[group])

    start = rng.integers(100, size=(groups, *shape), dtype=np.int32)
    x, seen = start.copy(), np.zeros((groups, *whole), np.int32)
    run(kernel, x, seen, 3, block=groups * THREADS[scope])
    assert_array_equal(x, 8 * start)
    assert_array_equal(seen, np.broadcast_to(x, seen.shape))


def test_one_array_may_be_both_the_source_and_the_destination():
    @nv.kernel
    def double(x, y):
        (2 * nv.load_fragment(x, (0, 0), (64, 1))).store(y)

    x = nv.to_device(np.ones((64, 1), np.float32))
    double[1, 128](x, x)
    assert_array_equal(x, 2)
    assert "bar" not in double.compile(x, x.copy(), block=128).ptx


def test_one_thread_may_update_what_it_holds():
    def kernel(x):
        if nv.thread_idx.x == 0:
            (nv.load_fragment(x, (0, 0), (1, 1)) + 1).store(x)
        nv.sync_warp()

    run(kernel, x := np.ones((1, 1), np.float32), block=128)
    assert x == 2
