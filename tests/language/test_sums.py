"""Every way to sum gives one type, which is NumPy's or wider."""

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import run


@pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")
@pytest.mark.parametrize(
    ("dtype", "terms"),
    [
        (np.bool_, [True]),
        (np.int8, [-100, -90]),
        (np.uint16, [60_000]),
        (np.int32, [-(2**31), -7, -(2**30)]),
        (np.uint32, [2**32 - 1]),
        (np.float16, [2048, 1, 1, 1]),
        (nv.bf16, [256, 1, 1, 1]),
    ],
)
def test_all_sums_agree(dtype, terms):
    def sums(x, out, n):
        i = nv.thread_idx.x
        totals = [
            *(sum(x[:n]), sum(x[:64]), sum(x[0:64].load()), x[0:64].load().sum()),
            *(sum(x[j] for j in range(n)), sum([x[j] for j in range(1, 64)], start=x[0])),
            nv.block_reduce(x[i]),
            nv.warp_reduce(x[nv.lane_idx]) + nv.warp_reduce(x[nv.lane_idx + 32]),
            nv.block_scan(x[i]),
        ]
        assert len({total.dtype for total in totals}) == 1
        if i == 63:
            out[0:9] = totals

    x, out = np.resize(np.array(terms, dtype), 64), np.zeros(9)
    run(sums, x, out, 64, block=64)
    assert out.tolist() == [x.astype(np.float64).sum()] * 9


def test_pythons_max_reduces_pairs(rng):
    def best(x, out):
        i = nv.thread_idx.x
        out[i, 0], out[i, 1] = nv.block_reduce((x[i], i), max)
        out[i, 2] = nv.block_reduce(x[i], min)

    x, out = rng.integers(0, 9, 96).astype(np.float32), np.zeros((96, 3))
    run(best, x, out, block=96)
    assert (out == [*max(zip(x, range(96), strict=True)), x.min()]).all()


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.bool_])
def test_a_fragment_reduces_as_numpy_does(rng, dtype):
    @nv.func
    def results(f):
        rows = f.mean(1, keepdims=False), f.any(1, keepdims=False), f.all(1, keepdims=False)
        columns = np.mean(f, axis=0), np.any(f, axis=0), np.all(f, axis=0)
        return *rows, *columns, np.mean(f), np.max(f), np.argmin(f)

    def kernel(x, out):
        f = nv.load_fragment(x, (0, 0), (6, 6), scope="warp")
        for row, result in nv.unroll(enumerate(results(f))):
            (nv.fragment((6,), nv.f64, scope="warp") + result).store(out[row])

    x, out = rng.integers(-2, 3, (6, 6)).astype(dtype), np.zeros((9, 6))
    x[:, 1], x[2] = 1, 0
    run(kernel, x, out, block=32)
    np.testing.assert_array_equal(out, [np.broadcast_to(each, 6) for each in results(x)])


def test_row_sums_are_added_atomically_to_a_vector(rng):
    def kernel(x, out):
        nv.atomic_add(out[:16], ..., nv.load_fragment(x, (0, 0), (16, 8), scope="warp").sum(1))

    x, out = rng.integers(-9, 9, (16, 8)).astype(np.float32), np.zeros(16, np.float32)
    run(kernel, x, out, grid=2, block=32)
    np.testing.assert_array_equal(out, 2 * x.sum(1))
