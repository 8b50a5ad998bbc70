"""Kernels that both mypy and the simulator run over: see test_types.py."""

import math

from typing_extensions import assert_type

import nvdsl as nv

THREADS = 64


@nv.func
def leaky(x: nv.f32, slope: float = 0.5) -> float:
    return x if x > 0 else slope * x


@nv.kernel
def row_statistics(x: nv.Tensor, out: nv.Tensor, count: nv.Tensor, scale: float) -> None:
    """For each row: the norm of its leaky ReLU, and its largest element."""
    row, lane = nv.block_idx.x, nv.lane_idx
    assert_type(row * nv.block_dim.x + nv.thread_idx.x, nv.Scalar)
    assert_type(nv.ceil_div(nv.block_dim.x, 32), int)
    assert_type(nv.ceil_div(row, 2), nv.Scalar)

    # Variables that start as Python's numbers take run-time ones.
    squares, largest, positive = 0.0, -math.inf, 0
    for i in range(4 * nv.thread_idx.x, x.shape[1], 4 * THREADS):
        four = assert_type(x[row, i : i + 4].load(), nv.Vector)
        four = assert_type(nv.f32(four) * scale, nv.Vector)
        assert_type(nv.where(four > 0, four, 0.0), nv.Vector)
        assert_type(lane + nv.exp(-four[1:]), nv.Vector)
        for k in nv.unroll(range(4)):
            squares += leaky(assert_type(four[k], nv.Scalar)) ** 2
        largest = nv.maximum(largest, four.max())
        positive += (four > 0).sum()

    assert_type(nv.where(lane < 4, 1.0, 0.0), nv.Scalar)
    assert_type(nv.shuffle_xor(0.5 * lane, 1), nv.Scalar)
    assert_type(nv.popcount(nv.ballot(lane < 4)).astype(nv.i32), nv.Scalar)
    assert_type(nv.atomic_add(count, row, positive), nv.Scalar)
    assert_type(nv.ptx("mov.u32 $0, %laneid;", returns=nv.u32), nv.Scalar)
    assert_type(nv.rand(1, lane), nv.Scalar)
    last: int = nv.thread_idx.x
    last = min(last, 31)
    first, second = map(nv.u32, (0, 1))
    total = assert_type(nv.block_reduce(squares), nv.Scalar)
    out[row, first], out[row, second] = math.sqrt(total), nv.block_reduce(largest, "max")


@nv.kernel
def softmax_of_product(a: nv.Tensor, b: nv.Tensor, out: nv.Tensor) -> None:
    right = assert_type(nv.shared((16, 16), nv.f16), nv.Tensor)
    nv.load_fragment(b, (0, 0), (16, 16), scope="warp").store(right)
    nv.sync_threads()
    left = assert_type(nv.load_fragment(a, (0, 0), (16, 16), scope="warp"), nv.Fragment)
    acc = nv.accumulator((16, 16), nv.f32, scope="warp")
    acc += left @ right
    scores = assert_type(acc.wait(), nv.Fragment)
    assert_type(scores.T[:, :8], nv.Fragment)
    assert_type(scores.sum(axis=None), nv.Scalar)
    assert_type(a[scores.row_indices, 0], nv.Fragment)
    assert_type(scores.map(lambda v: nv.tanh(v) if v > 0 else 0.0), nv.Fragment)
    weights = assert_type(nv.exp(scores - scores.max()), nv.Fragment)
    weights /= weights.sum()
    weights.store(out)


def mistakes(x: nv.Tensor, f: nv.Fragment) -> None:
    """mypy reports an `ignore` that is not needed, so each of these must be found."""
    x[0:4].lod()  # type: ignore[attr-defined]
    x[0:4].load().summ()  # type: ignore[attr-defined]
    nv.exp(f).stor(x)  # type: ignore[attr-defined]
    nv.thread_idx.w  # type: ignore[attr-defined]  # noqa: B018
    nv.sqrt(x)  # type: ignore[arg-type]
