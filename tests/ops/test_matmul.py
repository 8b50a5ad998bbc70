"""`matmul`'s interface, on the GPU that is chosen."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from tests.driver.bindings import captured, ok
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, new_stream
from tests.ops.support import BOTH_SIZES, biased_relu, check, exact, poisoned, target, wide
from tests.sweeps import sweep


@pytest.mark.nvdsl_needs("fp8")
def test_fp8_gives_bf16_and_takes_any_layout(rng):
    a, b = exact(rng, (33, 7), nv.f8e4m3).T, exact(rng, (33, 9), nv.f8e4m3)
    got = ops.matmul(a, b, scale_a=0.5, scale_b=np.array(4, np.float32))
    assert got.dtype == nv.bf16
    assert_array_equal(wide(got), wide(a) @ wide(b) * 2)


@BOTH_SIZES
@pytest.mark.parametrize("bias_shape", [sweep((150,)), sweep((70, 1)), (70, 150)])
def test_an_epilogue_is_fused(rng, force, size, bias_shape):
    force(size)
    a, b = exact(rng, (70, 40), nv.f16), exact(rng, (40, 150), nv.f16)
    bias = exact(rng, bias_shape, nv.f16)
    got = ops.matmul(a, b, epilogue=biased_relu, operands=(bias, 0.25))
    sums = wide(a) @ wide(b) + bias
    assert_array_equal(got, np.where(sums > 0, sums, sums / 4))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[((1, 1), (1, 1)), ((3, 5), (5, 7)), ((1, 515), (515, 300)), ((300, 9), (9, 1))],
        *[((4, 0), (0, 6)), ((0, 8), (8, 6)), ((0, 3, 8), (8, 6))],
        *[((24,), (24,)), ((24,), (2, 24, 5)), ((2, 5, 24), (24,))],
        *[((3, 20, 24), (3, 24, 16)), ((3, 20, 24), (24, 16)), ((2, 1, 9, 8), (3, 8, 10))],
    ],
)
def test_numpys_shapes(rng, a, b):
    check(exact(rng, a, nv.f16), exact(rng, b, nv.f16))


@BOTH_SIZES
def test_views_that_tma_cannot_take(rng, force, size):
    force(size)
    a, b = exact(rng, (2, 41, 67), nv.f16), exact(rng, (2, 66, 75), nv.f16)
    a, b, whole = a[:, ::-1, 1:], b[:, :, ::2], poisoned((2, 41, 40), nv.f16)
    ops.matmul(a, b, out=whole[:, :, 1:39])
    assert_array_equal(whole[:, :, 1:39], wide(a) @ wide(b))
    assert np.isnan(whole[:, :, [0, 39]]).all()


def test_the_result_may_replace_a_factor(rng):
    a = exact(rng, (200, 200), nv.f16)
    want = wide(a) @ wide(a)
    assert_array_equal(ops.matmul(a, a, out=a), want)


def test_device_arrays_give_a_device_array(rng):
    a, b = rng.standard_normal((2, 96, 96)).astype(np.float16)
    got = ops.matmul(nv.to_device(a), nv.to_device(b).T)
    assert isinstance(got, nv.DeviceArray)
    assert_allclose(got.numpy(), wide(a) @ wide(b).T, rtol=1e-3, atol=1e-3)


def chain(a, b):
    """Each product reads the one before as a factor and as an operand, one by way of a copy."""
    first = ops.matmul(a, b)
    second = ops.matmul(first[:, 1:], b[1:], epilogue=biased_relu, operands=(first, 1.0))
    return ops.matmul(second, b, out=first)


@BOTH_SIZES
def test_overlapping_launches_keep_their_order(rng, force, launched, size):
    force(size)
    a, b = exact(rng, (64, 64), nv.f16), np.eye(64, dtype=np.float16)[::-1].copy()
    first = wide(a) @ b
    got = chain(nv.to_device(a), nv.to_device(b))
    assert_array_equal(got.numpy(), (first[:, 1:] @ b[1:] + first) @ b)
    overlap = target().has("griddepcontrol")
    assert all(("griddepcontrol.wait" in binary.ptx) == overlap for binary in launched)


@on_stand_in()
def test_launches_overlap_when_replayed_and_in_a_graph(driver):
    a = exact(np.random.default_rng(0), (16, 16), nv.f16)
    x = ByInterface(a)
    x.stream = new_stream()
    for _ in range(3):
        ops.matmul(x, x)
    with captured(x.stream) as graph:
        got = ops.matmul(x, x)
    ok(cu.cuGraphLaunch(graph[0], x.stream))
    assert [dependent for *_, dependent in driver.launches] == [True] * 4
    assert_array_equal(got, wide(a) @ wide(a))


HALF = np.zeros((4, 4), np.float16)


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (HALF, HALF[:3], {}, "as many columns"),
        (HALF, HALF.astype(nv.bf16), {}, "one type"),
        (HALF.astype(np.float32), HALF, {}, "a has elements of float32"),
        (HALF, [[1.0]], {}, "not an array"),
        (HALF, HALF, {"out": HALF[:2]}, "out is"),
        (HALF, HALF, {"scale_a": np.ones(3)}, "does not broadcast"),
        (np.broadcast_to(HALF[0], (2**31, 4)), HALF, {}, "no side above 2,146,435,072"),
        (HALF, HALF, {"operands": (1.0,)}, "must be a function"),
    ],
)
def test_mistakes_are_named(a, b, options, words):
    with pytest.raises(nv.ArgumentError, match=words):
        ops.matmul(a, b, **options)


@pytest.mark.nvdsl_on("a100")
def test_fp8_is_refused_where_there_is_none():
    a = np.zeros((4, 4), nv.f8e4m3)
    with pytest.raises(nv.ArgumentError, match="tensor cores of sm_80 have no fp8"):
        ops.matmul(a, a)


@on_stand_in(gpus=(75,))
def test_turing_is_refused(driver):
    with pytest.raises(nv.ArgumentError, match=r"on sm_75\s+It needs tensor cores of sm_80"):
        ops.matmul(HALF, HALF)
