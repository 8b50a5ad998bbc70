import itertools

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.ops import grouped_matmul
from nvdsl.ops.common.ends import TileTable
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.grouped import dispatch
from nvdsl.ops.grouped.dispatch import ranked
from nvdsl.ops.grouped.interface import weight_gradient
from tests.driver.bindings import captured, ok
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, new_stream
from tests.ops.support import exact, poisoned, target, wide
from tests.sweeps import sweep

#: Groups that are empty, that end within a tile or on its edge, and that take several.
SIZES = 0, 3, 0, 128, 261, 1, 0


def spans(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def product(a, b, ends):
    want = np.zeros((len(a), b.shape[2]))
    for rows, weights in zip(spans(ends), b, strict=True):
        want[rows] = wide(a[rows]) @ wide(weights)
    return want


def gradient(a, grad, ends):
    want = [wide(a[rows]).T @ wide(grad[rows]) for rows in spans(ends)]
    return np.reshape(want, (len(ends), a.shape[1], grad.shape[1]))


def rounded(x, dtype):
    return wide(x.astype(np.float32).astype(dtype))


def check(a, b, ends, dtype=None):
    """Holds the product to NumPy's, on operands whose sums are exact."""
    whole = poisoned((len(a) + 2, b.shape[2]), dtype or a.dtype)
    out = whole[1:-1]
    assert grouped_matmul(a, b, ends, out=out) is out
    assert_array_equal(wide(out), rounded(product(a, b, ends), out.dtype))
    assert np.isnan(wide(whole[[0, -1]])).all()


def check_gradient(a, grad, ends):
    got = weight_gradient(a, grad, ends)
    assert got.dtype == a.dtype
    assert_array_equal(wide(got), rounded(gradient(a, grad, ends), a.dtype))


def rows_with_nans(rng, ends, columns, dtype):
    """NaN fills the first group's last row, and the rows past the last end."""
    x = exact(rng, (ends[-1] + 7, columns), dtype)
    x[ends[ends > 0][0] - 1] = x[ends[-1] :] = np.nan
    return x


def check_forward(rng, dtype=nv.bf16, k_major=False, n=264):
    ends = np.cumsum(SIZES, dtype=np.int32)
    b = exact(rng, (len(ends), 72, n), dtype)
    b[np.equal(SIZES, 0)] = np.nan
    check(rows_with_nans(rng, ends, 72, dtype), b.mT.copy().mT if k_major else b, ends)


def check_backward(rng, dtype=nv.bf16):
    ends = np.cumsum(SIZES[:-2], dtype=np.int32)
    check_gradient(*(rows_with_nans(rng, ends, side, dtype) for side in (136, 72)), ends)


@pytest.fixture
def choose(monkeypatch):
    """Fixes the configuration, with so few SMs that each block takes several tiles."""
    problem_of = Problem.of
    monkeypatch.setattr(Problem, "of", lambda gemm: problem_of(gemm)._replace(sms=4))
    return lambda choice: monkeypatch.setattr(dispatch, "ranked", lambda *_: (choice,))


def choices(ragged):
    """Those of large experts first."""
    shape = (1, 16384, 4096, 8192) if ragged == "m" else (8, 4096, 4096, 32768)
    return ranked(Problem(target(), 132, *shape), 8, ragged)


@pytest.fixture
def as_large_experts(choose, monkeypatch):
    """The tests then share two kernels."""
    monkeypatch.setattr(dispatch, "ranked", lambda problem, groups, ragged: choices(ragged))


@pytest.mark.nvdsl_on("a100", "h100", "b200")
def test_the_product(rng, as_large_experts):
    check_forward(rng, n=264 if target().has("wgmma") else 72)


@pytest.mark.nvdsl_on("h100")
def test_the_weights_gradient(rng, as_large_experts):
    check_backward(rng)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_every_configuration_of_the_product(rng, choose):
    for choice in choices("m"):
        choose(choice)
        check_forward(rng)
        check_forward(rng, nv.f16, k_major=True, n=136)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_every_configuration_of_the_gradient(rng, choose):
    for choice in choices("k"):
        choose(choice)
        check_backward(rng, nv.f16)


@pytest.mark.parametrize(
    ("sizes", "spare", "k", "n"),
    [
        ([0, 0], 0, 16, 16),
        ([], 5, 16, 16),
        ([2, 3], 1, 0, 16),
        sweep([2, 3], 1, 16, 0),
        sweep([0, 0], 5, 16, 16),
        sweep([1], 0, 1, 1),
        sweep([0, 1] * 20, 0, 16, 16),
    ],
)
def test_sizes_at_their_limits(rng, as_large_experts, sizes, spare, k, n):
    ends, rows = np.cumsum(sizes, dtype=np.int32), sum(sizes) + spare
    a, b, grad = (exact(rng, s, nv.bf16) for s in ((rows, k), (len(sizes), k, n), (rows, n)))
    check(a, b, ends)
    check_gradient(a, grad, ends)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_any_strides_and_odd_sizes(rng):
    ends = np.array([9, 0, 9, 0, 30, 0])[::2]
    a, b, grad = (exact(rng, shape, nv.f16) for shape in ((21, 33), (3, 42, 13), (33, 13)))
    check(a.T, b[::-1, ::2], ends, nv.f32)
    check(a.T, np.broadcast_to(b[0, :21], (3, 21, 13)), ends, nv.f32)
    check_gradient(a.T, grad[::-1], ends)
    check_gradient(a.T, np.broadcast_to(np.float16(1), grad.shape), ends)
    check(a.T[:0], b[:, :21], 0 * ends)
    check_gradient(a.T[:0], grad[:0], 0 * ends)


def test_the_result_may_replace_a(rng, as_large_experts):
    ends = np.array([2, 5], np.int32)
    a, b = exact(rng, (6, 16), nv.bf16), exact(rng, (2, 16, 16), nv.bf16)
    want, on_device = product(a, b, ends), nv.to_device(a)
    grouped_matmul(on_device, nv.to_device(b), nv.to_device(ends), out=on_device)
    assert_array_equal(wide(on_device.numpy()), want)


@pytest.mark.sweep
@on_stand_in()
def test_a_graph_follows_the_ends_that_it_finds(driver):
    rng = np.random.default_rng(0)
    a, b = exact(rng, (6, 16), nv.f16), exact(rng, (2, 16, 16), nv.f16)
    ends = nv.to_device(np.int32([1, 2]))
    x, weights = ByInterface(a), nv.to_device(b)
    x.stream = new_stream()
    for _ in range(3):
        grouped_matmul(x, weights, ends)
    with captured(x.stream) as graph:
        got = grouped_matmul(x, weights, ends)
    nv.synchronize()
    ends.copy_from(np.int32([4, 5]))
    nv.synchronize()
    ok(cu.cuGraphLaunch(graph[0], x.stream))
    assert [dependent for *_, dependent in driver.launches] == [True] * 8
    assert_array_equal(got, product(a, b, [4, 5]))


@pytest.mark.parametrize("ends", [[4, 2], [-1, 3], [2, 7]])
@pytest.mark.nvdsl_sim
def test_bad_ends_leave_the_result_alone(as_large_experts, ends):
    a, b, ends = np.ones((6, 16), nv.bf16), np.ones((2, 16, 16), nv.bf16), np.int32(ends)
    out = poisoned(a.shape, nv.bf16)
    for call in lambda: grouped_matmul(a, b, ends, out=out), lambda: weight_gradient(a, a, ends):
        with pytest.raises(nv.KernelError, match="ends decreases, is negative, or passes"):
            call()
    assert np.isnan(wide(out)).all()


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_the_table_that_bad_ends_leave_starts_no_tile(as_large_experts, monkeypatch):
    monkeypatch.setattr(TileTable, "of", lambda *_: TileTable(nv.view(np.zeros((3, 8), np.int32))))
    a, b, out = np.ones((6, 16), nv.bf16), np.ones((2, 16, 16), nv.bf16), poisoned((6, 16), nv.bf16)
    grouped_matmul(a, b, np.int32([900, -900]), out=out)
    assert np.isnan(wide(out)).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"a": np.ones((6, 16), np.float32)}, "a has elements of float32"),
        ({"a": np.ones((6, 16), nv.bf16)}, "a is bfloat16 and b is float16"),
        ({"a": np.ones((6, 8), np.float16)}, r"a has shape \(6, 8\) and b"),
        ({"b": np.ones((16, 16), np.float16)}, r"b has shape \(16, 16\)"),
        ({"ends": np.ones(3, np.int32)}, "ends has 3 elements, and b has 2 groups"),
        ({"ends": np.ones(2)}, "ends has elements of float64"),
        ({"out": np.ones((5, 16), np.float16)}, "out is"),
        ({"dtype": nv.i32}, "dtype has elements of int32"),
        ({"dtype": "x"}, "dtype: 'x' is not a type"),
        ({"out": np.ones((6, 16))}, "out has elements of float64"),
    ],
)
def test_mistakes_are_named(change, words):
    given = {"a": np.ones((6, 16), np.float16), "b": np.ones((2, 16, 16), np.float16)}
    with pytest.raises(nv.ArgumentError, match=words):
        grouped_matmul(**given | {"ends": np.int32([2, 6])} | change)
