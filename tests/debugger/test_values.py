"""What each kind of local is at a breakpoint."""

# ruff: noqa: F841, B007

import collections
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.language.core.types import _BY_NUMPY
from tests.language.support import run, small_integers

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class State:
    total: object
    steps: int


def assert_shows(found, expected, where=True):
    """Unlike NumPy's own assertion, it fails on an element that is masked and should not be."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    assert_array_equal(~np.ma.getmaskarray(found), np.broadcast_to(where, expected.shape))
    assert_array_equal(np.where(where, np.ma.getdata(found), 0), np.where(where, expected, 0))


def test_scalars_vectors_and_containers(stops):
    def kernel(x, scale, n):
        t = nv.thread_idx.x
        v, four, odd = x[t] * scale, x[4 * t : 4 * t + 4].load(), t % 2 == 1
        own = nv.local((2, 2), nv.i32)
        own[t % 2, 1] = t
        items, pair, table = [v, 7], Pair(t, t + 1), {"t": t, "name": "text"}
        state, queue = State(v, 3), collections.deque([t])
        items.append(items[0] + 1)
        breakpoint()
        items.append(0)

    x, t = np.arange(16, dtype=np.float32), np.arange(4)
    run(kernel, x, 0.5, 9, block=4)
    (at,) = stops
    assert (at.v.dtype, at.odd.dtype, at.own.dtype) == (np.float32, np.bool_, np.int32)
    for found, expected in [
        *[(at.t, t), (at.v, t / 2), (at.four, x.reshape(4, 4)), (at.odd, t % 2 == 1), (at.x, x)],
        *[(at.items[2], t / 2 + 1), (at.queue[0], t)],
        *[(at.pair.high, t + 1), (at.table["t"], t), (at.state.total, t / 2)],
        (at.own, [[[0, i * (i % 2 == 0)], [0, i * (i % 2)]] for i in t]),
    ]:
        assert_shows(found, expected)
    assert (len(at.items), at.items[1], at.table["name"], at.state.steps) == (3, 7, "text", 3)
    assert type(at.state) is State
    with pytest.raises(ValueError, match="read-only"):
        at.x[0] = 1


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(numpy, id=own.__name__, marks=[pytest.mark.sweep] * (own is not nv.bf16))
        for numpy, own in _BY_NUMPY.items()
    ],
)
def test_every_element_type(stops, dtype):
    def kernel(x):
        t = nv.thread_idx.x
        tile = nv.shared(4, x.dtype)
        if t < 3:
            v, three = x[t], x[t : t + 3].load()
            tile[t] = v
            breakpoint()

    bits = np.arange(1, 7) % (2 if dtype == np.bool_ else 8)
    x = bits.astype(f"u{dtype.itemsize}").view(dtype)
    run(kernel, x, block=4)
    (at,) = stops
    assert at.x.tobytes() == x.tobytes()
    for found in at.v, at.tile, at.three[:, 0]:
        assert found.dtype == dtype
        assert found.data[:3].tobytes() == x[:3].tobytes()
        assert repr(found).startswith(f"masked([{x[0]!s}, {x[1]!s}, {x[2]!s}, --]")
    assert at.three.data[2].tobytes() == x[2:5].tobytes()


def test_what_no_thread_decides_is_one_number(stops):
    def kernel(x, table, scale, n):
        t, top = nv.thread_idx.x, nv.block_idx.x * 4
        rows, start, half = slice(top, top + 4), table[nv.block_idx.x], nv.f32(n) / 2
        equal_by_chance, total, count = x[t], 0, 0
        for k in range(n):
            if t == 3:
                break
            for inner in range(k):
                total, count = total + x[t], count + 1
            if top == 4:
                breakpoint()

    run(kernel, np.ones(4, np.int64), np.array([7, 9]), 0.25, 3, grid=2, block=4)
    assert len(stops) == 3
    for k, at in enumerate(stops):
        assert repr((at.top, at.start, at.scale, at.k)) == repr((4, 9, 0.25, k))
        assert (at.rows, repr(at.half)) == (slice(4, 8), repr(np.float32(1.5)))
        assert_shows(at.equal_by_chance, [1] * 4, np.arange(4) < 3)
        assert_shows(at.total, [sum(range(k + 1))] * 4, np.arange(4) < 3)
    assert [at.inner for at in stops[1:]] == [0, 1]


def test_variables_that_are_dead_or_set_on_some_paths(stops):
    def kernel(x):
        t = nv.thread_idx.x
        replaced = -1
        if t < 2:
            one_path, replaced, differs = x[t], t * 10, (t, t)
        else:
            differs = x[t]
        if t > 100:
            never = t
        for k in range(t):
            last = k * 100
        breakpoint()

    run(kernel, x := np.arange(4, dtype=np.float32) + 5, block=4)
    (at,), t = stops, np.arange(4)
    assert_shows(at.one_path, x, t < 2)
    assert_shows(at.replaced, [0, 10, -1, -1])
    assert_shows(at.k, t - 1, t > 0)
    assert_shows(at.last, (t - 1) * 100, t > 0)
    assert_shows(at.differs["2 threads from 0"][1], t, t < 2)
    assert_shows(at.differs["2 threads from 2"], x, t >= 2)
    assert not hasattr(at, "never")


def test_a_loop_shows_what_python_would(stops):
    def loop(x, n):
        total, previous = 0, -1
        for k in range(n):
            breakpoint()
            previous = later = x[k]
            total += later

    x = np.array([3, 5, 8])
    loop(x, 3)
    run(loop, x, 3)
    assert len(stops) == 6
    for python, kernel in zip(stops[:3], stops[3:], strict=True):
        assert vars(python).keys() == vars(kernel).keys()
        for name in vars(python).keys() - {"nv"}:
            assert_array_equal(getattr(kernel, name), getattr(python, name), name)


def test_a_helper_forgets_its_earlier_call(stops):
    @nv.func
    def helper(k):
        if k == 0:
            first = k
        breakpoint()

    def kernel(n):
        for k in range(n):
            helper(k)

    run(kernel, 2)
    assert [hasattr(at, "first") for at in stops] == [True, False]


def test_views_of_global_memory(stops):
    def kernel(x, fresh):
        t = nv.thread_idx.x
        corner, turned, element = x[nv.block_idx.x + 1 :, 2:], x.T[::-1], x.at(1, 2)
        of_warp, of_thread, ragged = x[nv.warp_idx], x[t % 3, :2], x[0, : t % 3]
        if t < 2:
            fresh[t] = 1
        breakpoint()

    x, t = np.arange(48, dtype=np.int16).reshape(4, 12)[:, ::-2], np.arange(64)
    nv.kernel(kernel)[1, 64](x, nv.empty(3, nv.f64))
    (at,) = stops
    assert_shows(at.x, x)
    assert_shows(at.corner, x[1:, 2:])
    assert_shows(at.turned, x.T[::-1])
    assert_shows(at.element, x[1, 2])
    assert_shows(at.of_warp, x[:2])
    assert_shows(at.of_thread, x[t % 3, :2])
    assert_shows(at.ragged, [x[0, :2]] * 64, np.arange(2) < t[:, None] % 3)
    assert str(at.ragged[:3]) == "[[-- --]\n [11 --]\n [11  9]]"
    assert_shows(at.fresh, [1, 1, 0], [True, True, False])


def test_swizzled_and_staged_tiles(stops):
    def kernel(x, stage):
        tiles = nv.shared((16, 64), nv.f16, swizzle=64, stages=2)
        for row in range(16):
            tiles[stage, row, nv.thread_idx.x] = x[row, nv.thread_idx.x]
        tile = tiles[stage]
        part, turned, row, column = tile[8:, 24:40], tile.T, tile[3], tile[:, 37]
        unwritten = tiles[0, 0, nv.thread_idx.x]
        breakpoint()

    x = np.arange(1024, dtype=np.float16).reshape(16, 64)
    run(kernel, x, 1, block=64)
    (at,) = stops
    assert_shows(at.tiles, [x, x], np.array([False, True])[:, None, None])
    assert_shows(at.part, x[8:, 24:40])
    assert_shows(at.turned, x.T)
    assert_shows(at.row, x[3])
    assert_shows(at.column, x[:, 37])
    assert at.unwritten.mask.all()


def test_what_has_no_value_says_why(stops):
    def kernel(x):
        tile = nv.shared(32, nv.f32)
        nv.free_shared(tile)
        f = nv.load_fragment(x, (0, 0), (16, 8), scope="warp")
        stale = f
        f[:8] = 0
        breakpoint()

    run(kernel, np.ones((16, 8), np.float32), block=32)
    assert "nv.free_shared" in repr(stops[0].tile)
    assert "assigned to" in repr(stops[0].stale)
    assert_shows(stops[0].f, np.arange(16)[:, None].repeat(8, 1) >= 8)


def test_a_fragment_is_whole_under_a_condition_on_one_thread(stops):
    def kernel(x, n):
        f = nv.load_fragment(x, (16 * nv.warp_idx, 0), (16, 8), scope="warp")
        for _ in range(n):
            f = f * 2
            sums = f.sum(axis=1)
            if nv.thread_idx.x == 37:
                breakpoint()
        breakpoint()

    x = np.arange(256, dtype=np.float32).reshape(32, 8)
    run(kernel, x, 2, block=64)
    assert_shows(stops[0].f, 2 * x[16:])
    assert_shows(stops[1].sums.ravel(), 4 * x[16:].sum(1))
    assert_shows(stops[2].f, 4 * x.reshape(2, 16, 8))
    assert_shows(stops[2].sums.ravel(), 4 * x.sum(1))


@pytest.mark.sweep
def test_a_fragment_that_only_its_owners_have_computed(stops):
    def kernel(x, count):
        def counted(v):
            nv.atomic_add(count, 0, 1)
            return v + 1

        mapped = nv.load_fragment(x, (0, 0), (16, 8), scope="warp").sum(axis=1).map(counted)
        breakpoint()

    x = np.arange(128, dtype=np.float32).reshape(16, 8)
    run(kernel, x, np.zeros(1, np.int32), block=32)
    assert_shows(stops[0].mapped.ravel(), x.sum(1) + 1)


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("h100", nv.f32)]
    + [pytest.param(*c, marks=pytest.mark.sweep) for c in [("h100", nv.f16), ("rtx5090", nv.f32)]],
)
def test_one_role_of_a_pipelined_product(stops, rng, monkeypatch, gpu, dtype):
    def kernel(a, b, c):
        ring = nv.pipeline(2, a.tile, b.tile)
        if nv.thread_idx.x == 128:
            for step in range(3):
                slot = ring.reserve()
                a.load(slot.tiles[0], (0, step * 64), slot.full)
                b.load(slot.tiles[1], (0, step * 64), slot.full)
        elif nv.warpgroup_idx == 0:
            acc = nv.accumulator((64, 8), dtype)
            for step in range(3):
                with ring.consume() as (left, right):
                    acc += left @ right.T
                    breakpoint()
            acc.wait().store(c)

    monkeypatch.setenv("NVDSL_SIM_GPU", gpu)
    a, b = (small_integers(rng, (rows, 192), np.float16) for rows in (64, 8))
    c = np.zeros((64, 8), dtype)
    nv.kernel(kernel)[1, 160](nv.TensorMap(a, (64, 64)), nv.TensorMap(b, (8, 64)), c)
    assert_array_equal(c, a @ b.T)
    assert len(stops) == 3
    for step, at in enumerate(stops):
        end = 64 * step + 64
        assert at.step == step
        assert_shows(at.b, b)
        assert_shows(at.left, a[:, end - 64 : end])
        assert_shows(at.ring.tiles[1][step % 2], b[:, end - 64 : end])
        assert_shows(at.acc, a[:, :end] @ b[:, :end].T)


@pytest.mark.sweep
def test_tensor_maps_that_are_ragged_or_made_in_the_kernel(stops):
    def kernel(ragged, x, workspace):
        own = nv.TensorMap(x[2:], (2, 4), None, workspace=workspace)
        breakpoint()

    x = np.arange(96, dtype=np.float32).reshape(6, 16)
    ragged = nv.TensorMap(x[1:, :8], (2, 4), None, ragged_axis=0)
    nv.kernel(kernel)[1, 32](ragged, x, nv.empty(128, nv.u8))
    assert_shows(stops[0].ragged, x[1:, :8])
    assert_shows(stops[0].own, x[2:])


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(
    ("rows", "dtype"), [(64, np.float16), pytest.param(128, np.float32, marks=pytest.mark.sweep)]
)
def test_tensor_memory(stops, rng, rows, dtype):
    def kernel(x):
        stages = nv.tensor_memory((rows, 32), dtype, stages=2)
        stages[1].store(nv.load_fragment(x, (0, 0), (rows, 32)))
        columns = stages[1][:, 8:24]
        breakpoint()

    x = rng.standard_normal((rows, 32)).astype(dtype)
    run(kernel, x, block=128)
    assert_shows(stops[0].stages, [x, x], np.array([False, True])[:, None, None])
    assert_shows(stops[0].columns, x[:, 8:24])


def test_indices_and_shared_memory_in_a_cluster_of_two_dimensional_blocks(stops):
    def kernel():
        rank = nv.thread_rank
        tile = nv.shared(32, nv.i64)
        tile[rank] = rank + 100 * nv.block_idx.y
        nv.sync_cluster()
        other = nv.remote(tile, 1 - nv.cluster_rank)
        breakpoint()
        nv.sync_cluster()

    run(kernel, grid=(1, 4), block=(8, 4), cluster=(1, 2))
    y, x = np.indices((4, 8))
    assert [tuple(at.nv.block_idx) for at in stops] == [(0, block, 0) for block in range(4)]
    for block, at in enumerate(stops):
        assert (at.nv.cluster_rank, at.nv.cluster_idx.y) == (block % 2, block // 2)
        assert_shows(at.rank, 8 * y + x)
        assert_shows(at.nv.thread_idx.x, x)
        assert_shows(at.nv.thread_idx.y, y)
        assert_shows(at.tile, np.arange(32) + 100 * block)
        assert_shows(at.other, np.arange(32) + 100 * (block ^ 1))
