import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run

NUMPY = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.mark.parametrize("dtype", [nv.i8, nv.f16, nv.f64], ids=str)
def test_shuffles(dtype):
    def exchange(x, out):
        i, v = nv.lane_idx, x[nv.lane_idx]
        out[0, i], out[1, i] = nv.shuffle(v, 3, width=8), nv.shuffle_xor(v, 5)
        out[2, i], out[3, i] = nv.shuffle_up(v, 2), nv.shuffle_down(v, 3, width=16)

    lane, out = np.arange(32), np.zeros((4, 32), dtype)
    run(exchange, lane.astype(dtype), out, block=32)
    up, down = np.where(lane < 2, lane, lane - 2), np.where(lane % 16 > 12, lane, lane + 3)
    np.testing.assert_array_equal(out, [lane // 8 * 8 + 3, lane ^ 5, up, down])


def test_votes():
    def vote(out):
        i = nv.lane_idx
        out[i, 0], out[i, 1] = nv.ballot(i % 2), nv.match_any(i // 16)
        out[i, 2], out[i, 3] = nv.warp_any(i == 7), nv.warp_all(i != 7)
        out[i, 4], out[i, 5] = nv.sync_threads_count(i < 5), nv.warp_reduce(nv.elect_one())

    out = np.zeros((32, 6), np.int64)
    run(vote, out, block=32)
    assert out[20].tolist() == [0xAAAAAAAA, 0xFFFF0000, 1, 0, 5, 1]


@pytest.mark.parametrize(("dtype", "threads"), [(nv.i32, 96), (nv.u64, 70), (nv.u32, 20)], ids=str)
def test_reductions_and_scans(rng, dtype, threads):
    def combine(x, out):
        i = nv.thread_idx.x
        for row, op in enumerate(NUMPY):
            out[row, 0, i], out[row, 1, i] = nv.warp_reduce(x[i], op), nv.warp_scan(x[i], op)
            out[row, 2, i], out[row, 3, i] = nv.block_reduce(x[i], op), nv.block_scan(x[i], op)

    x = (rng.integers(-1000, 1000, threads) | 5).astype(dtype)
    out = np.zeros((len(NUMPY), 4, threads), dtype)
    run(combine, x, out, block=threads)
    for actual, ufunc in zip(out, NUMPY.values(), strict=True):
        scans = [
            ufunc.accumulate(x[first : first + 32], dtype=x.dtype)
            for first in range(0, threads, 32)
        ]
        whole = ufunc.accumulate(x, dtype=x.dtype)
        totals = np.concatenate([np.full_like(scan, scan[-1]) for scan in scans])
        np.testing.assert_array_equal(
            actual, [totals, np.concatenate(scans), np.full_like(x, whole[-1]), whole]
        )


def test_the_users_own_function_need_not_commute(rng):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def recur(a, b, out):
        i = nv.thread_rank
        for _ in range(2):
            out[0, i] = nv.block_scan((a[i], b[i]), compose, initial=(1, 0))[1]
            out[1, i] = nv.block_reduce((a[i], b[i]), compose)[1]

    a, b, out = rng.choice([-1, 1], 128), rng.integers(-9, 9, 128), np.zeros((2, 128), np.int64)
    run(recur, a, b, out, block=(16, 8))
    states = [0]
    for factor, term in zip(a, b, strict=True):
        states.append(states[-1] * factor + term)
    np.testing.assert_array_equal(out, [states[:-1], [states[-1]] * 128])


@pytest.mark.parametrize(
    "dtype", [nv.i32, nv.u64, nv.i16, nv.f16, nv.bf16, nv.f32, nv.f64], ids=str
)
def test_atomic_arithmetic(rng, dtype):
    def gather(x, out):
        v = x[nv.block_idx.x, nv.thread_idx.x]
        nv.atomic_add(out, 0, v)
        nv.atomic_min(out, 1, v, order="acq_rel")
        nv.atomic_max(out, 2, v, scope="system")

    x, out = rng.integers(1, 5, (2, 24)).astype(dtype), np.array([0, 9, 0, 0], dtype)
    run(gather, x, out, grid=2, block=24)
    assert out.astype(float).tolist() == [x.astype(float).sum(), x.min(), x.max(), 0]


def test_a_lock_and_atomic_bits():
    def count(state):
        if nv.thread_idx.x == 0:
            while nv.atomic_compare_exchange(state, 0, 0, 1, order="acquire") != 0:
                nv.sleep(20)
            state[1] += 1
            nv.atomic_store(state, 0, 0, order="release")
        nv.atomic_or(state, 2, 1 << nv.thread_idx.x)
        nv.atomic_and(state, 3, ~(1 << nv.block_idx.x))
        nv.atomic_xor(state, 4, nv.thread_idx.x + 1)

    state = np.array([0, 0, 0, 255, 0])
    run(count, state, grid=5, block=4)
    assert state.tolist() == [0, 5, 15, 224, 4]


def test_a_fence_publishes_to_the_last_block(rng):
    def total(x, partial, done, out):
        partial[nv.block_idx.x] = x[nv.block_idx.x] * 2
        nv.fence()
        if nv.atomic_add(done, 0, 1) == nv.grid_dim.x - 1:
            nv.fence()
            for value in partial:
                out[0] += value

    x, out = rng.integers(99, size=6), np.zeros(1, np.int64)
    run(total, x, np.zeros_like(x), np.zeros(1, np.int32), out, grid=6)
    assert out[0] == 2 * x.sum()


def test_named_barriers():
    def hand_over(out):
        box = nv.shared(32, nv.i64)
        if nv.warp_idx == 0:
            box[nv.lane_idx] = nv.lane_idx
            nv.barrier_arrive(1, 64)
        elif nv.warp_idx == 1:
            nv.barrier_sync(1, 64)
            out[nv.lane_idx] = box[31 - nv.lane_idx]

    out = np.zeros(32, np.int64)
    run(hand_over, out, block=96)
    assert out.tolist() == list(range(32))[::-1]


def test_print_shows_what_python_shows(capfd):
    def show(whole, real, single):
        for i in range(4):
            n, x, s = whole[i], real[i], single[i]
            print(n, x, s, n > 0, (n, 1), "100%", sep="|")
            print(f"{n:6d} {n:+} {n:x} {n:<4}. {x:.3f} {x:10.2e} {s:g} é", end="!\n")

    arrays = (
        np.array([-255, 0, 7, 2**40]),
        np.array([0.1, 2.0, -1e20, np.nan]),
        np.float32([0.1, 3, 1e-5, -np.inf]),
    )
    run(show, *arrays)
    on_device = capfd.readouterr().out
    show(arrays[0].tolist(), *arrays[1:])
    assert on_device == capfd.readouterr().out


@pytest.mark.nvdsl_sim
def test_assert_stops_the_kernel_and_leaves_the_arrays():
    @nv.kernel
    def checked(x):
        x[nv.thread_idx.x] += 1
        assert x[nv.thread_idx.x] < 3, "too large"

    x = np.arange(3)
    with refused("too large", "assert x[", nv.KernelError) as caught:
        checked[1, 3](x)
    assert (caught.value.kind, caught.value.thread) == ("assert", (2, 0, 0))
    assert x.tolist() == [0, 1, 2]
