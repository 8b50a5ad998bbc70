"""fp8 with f32 scales in blocks of 128."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.gemm.block_scales import FP8_128, Scaling
from tests.ops.support import configurations, exact, wide
from tests.sweeps import sweep

pytestmark = pytest.mark.nvdsl_needs("fp8")
WITH_FP8 = pytest.mark.nvdsl_on("rtx4090", "h100", "b200", "rtx5090")


def scales(rng, *shape):
    """Of few bits, so that every sum is exact, and so varied that none can stand for another."""
    return (rng.integers(1, 8, shape) * 2.0 ** rng.integers(-2, 2, shape)).astype(np.float32)


def operands(rng, m, n, k, block_n, batch=(), batch_of_b=()):
    a, b = exact(rng, (*batch, m, k), nv.f8e4m3), exact(rng, (*batch_of_b, n, k), nv.f8e5m2).mT
    blocks = -(-k // 128)
    return a, b, scales(rng, *batch, m, blocks), scales(rng, *batch_of_b, blocks, -(-n // block_n))


def product(a, b, of_a, of_b, block_n):
    k, n = b.shape[-2:]
    left = wide(a) * of_a.repeat(128, -1)[..., :k]
    return left @ (wide(b) * of_b.repeat(128, -2).repeat(block_n, -1)[..., :k, :n])


def check(a, b, of_a, of_b, block_n):
    got = ops.matmul(a, b, block_scales=(of_a, of_b), dtype=nv.f32)
    assert_array_equal(got, product(a, b, of_a, of_b, block_n))


@WITH_FP8
@pytest.mark.parametrize("block_n", [sweep(1), 128])
def test_each_gpu(rng, force, block_n):
    force("large")
    check(*operands(rng, 133, 264, 400, block_n), block_n)


@pytest.mark.sweep
@WITH_FP8
@pytest.mark.parametrize("block_n", [1, 128])
def test_every_configuration(rng, force, block_n):
    for config in configurations(itemsize=1, promotes=True, scaling=Scaling(FP8_128, 1, block_n)):
        force(config)
        check(*operands(rng, config.tile_m + 5, 264, 128 * 9 + 16, block_n), block_n)


@pytest.mark.parametrize("block_n", [1, sweep(128)])
@pytest.mark.parametrize(("batch", "batch_of_b"), [((), ()), ((3,), ()), ((2, 1), (3,))])
def test_batches_broadcast(rng, block_n, batch, batch_of_b):
    check(*operands(rng, 5, 136, 272, block_n, batch, batch_of_b), block_n)


def test_a_shared_b_may_have_scales_for_each_batch(rng):
    a, b, of_a, _ = operands(rng, 5, 136, 272, 1, (3,))
    check(a, b, of_a, scales(rng, 3, 3, 136), 1)


def test_scales_take_any_strides_and_join_the_other_factors(rng):
    a, b, of_a, of_b = operands(rng, 20, 136, 272, 128)
    pair = np.asfortranarray(of_a), of_b[::-1].copy()[::-1]
    by_row = scales(rng, 20, 1)
    got = ops.matmul(a, b, block_scales=pair, scale_a=by_row, scale_b=0.5, dtype=nv.f32)
    want = product(a, b, of_a, of_b, 128).astype(np.float32) * by_row * 0.5
    assert_array_equal(got, want)


def test_vectors_have_vectors_of_scales_and_an_empty_k_has_none(rng):
    a, b, of_a, of_b = operands(rng, 5, 136, 272, 1)
    want = product(a, b, of_a, of_b, 1)
    assert_array_equal(ops.matmul(a[0], b, block_scales=(of_a[0], of_b), dtype=nv.f32), want[0])
    got = ops.matmul(a, b[:, 0], block_scales=(of_a, of_b[:, 0]), dtype=nv.f32)
    assert_array_equal(got, want[:, 0])
    got = ops.matmul(a[:, :0], b[:0], block_scales=(of_a[:, :0], of_b[:0]), dtype=nv.f32)
    assert_array_equal(got, np.zeros((5, 136)))


def test_the_result_may_replace_the_scales(rng):
    a, b, of_a, of_b = operands(rng, 5, 3, 272, 1)
    want = product(a, b, of_a, of_b, 1)
    assert_array_equal(ops.matmul(a, b, block_scales=(of_a, of_b), out=of_a), want)


A, B = np.zeros((4, 256), nv.f8e4m3), np.zeros((256, 200), nv.f8e4m3)
OF_A, OF_B = np.ones((4, 2), np.float32), np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("a", "b", "given", "words"),
    [
        (A, B, OF_A, "not a pair"),
        (A, B, (OF_A, None), r"block_scales\[1\]"),
        (A, B, (OF_A, OF_B.astype(np.float64)), "float32 for fp8 in blocks of 128"),
        (A.astype(nv.f16), B.astype(nv.f16), (OF_A, OF_B), "a is float16"),
        (A, B, (OF_A[:, :1], OF_B), r"Give it the shape \(4, 2\)"),
        (A, B, (OF_A, OF_B[:, :1]), r"\(2, 200\) or \(2, 2\)"),
        (A, B, (np.ones((3, 4, 2), np.float32), OF_B), "does not broadcast"),
    ],
)
def test_mistakes_are_named(a, b, given, words):
    with pytest.raises(nv.ArgumentError, match=words):
        ops.matmul(a, b, block_scales=given)
