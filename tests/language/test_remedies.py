"""Each mistake is refused, and then its remedy is followed."""

import array
import collections
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.language.core.values import describe
from tests.language.support import refused, run

X = (np.arange(256, dtype=np.float32).reshape(16, 16) % 23) ** 2
NEGATE = "neg.f32 $0, $1;"


def whole(tensor, columns=16):
    return nv.load_fragment(tensor, (0, 0), (16, columns), scope="warp")


def with_a_row_cleared(f):
    f[nv.block_idx.x + 3] = 0
    return f


CASES = {
    "run-time part": (
        with_a_row_cleared,
        "Choose by position",
        lambda f: nv.where(f.row_indices == nv.block_idx.x + 3, 0, f),
        X * (np.arange(16) != 3)[:, None],
    ),
    "any": (
        lambda f: any(f == 0),
        r"f.any\(\)",
        lambda f: (f == 0).any(),
        (X == 0).any(1)[:, None],
    ),
    "builtin": (
        lambda f: f.map(math.sqrt),
        "from a lambda",
        lambda f: f.map(lambda v: math.sqrt(v)),
        np.sqrt(X),
    ),
    "ptx": (
        lambda f: nv.ptx(NEGATE, f, returns=nv.f32),
        "f.map",
        lambda f: f.map(lambda v: nv.ptx(NEGATE, v, returns=nv.f32)),
        -X,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_remedy_works(case):
    mistake, words, remedy, want = CASES[case]

    def kernel(x, out, function):
        function(whole(x)).store(out)

    out = np.zeros(want.shape, np.float32)
    with refused(words):
        run(kernel, X.copy(), out, nv.func(mistake), block=32)
    run(kernel, X.copy(), out, nv.func(remedy), block=32)
    assert_array_equal(out, want)


MISSING = {
    "sum of a view": (lambda x: x[0:4].sum(), r"Write sum\(x", lambda x: sum(x[0:4]), 14),
    "item": (lambda x: x[2].item(), r"leave .item\(\) out", lambda x: x[2], 4),
    "sqrt": (lambda x: x[3].sqrt(), r"Write nv.sqrt\(v\)", lambda x: nv.sqrt(x[3]), 3),
    "astype of a view": (
        lambda x: x[0:4].astype(nv.i32).max(),
        "Read it first",
        lambda x: x[0:4].load().astype(nv.i32).max(),
        9,
    ),
    "misspelt": (lambda x: x.shap[0], "Did you mean `shape`", lambda x: x.shape[0], 16),
    "CUDA's spelling": (
        lambda x: x[nv.blockIdx.x + 2],
        "Did you mean `nv.block_idx`",
        lambda x: x[nv.block_idx.x + 2],
        4,
    ),
    "unknown": (lambda x: x[0:4].load().prod(), "It has astype, dtype", lambda x: x[1] * x[2], 4),
}


@pytest.mark.parametrize("case", MISSING)
def test_a_missing_attribute_gets_a_remedy(case):
    mistake, words, remedy, want = MISSING[case]

    def kernel(x, out, function):
        out[0] = function(x)

    out = np.zeros(1, np.float32)
    with refused(f"(?s)has no attribute.*{words}", "lambda x"):
        run(kernel, X[0].copy(), out, nv.func(mistake))
    run(kernel, X[0].copy(), out, nv.func(remedy))
    assert out[0] == want


def undecorated_maths(tile, v):
    clipped = np.where(tile > 9, np.maximum(tile, 100), np.clip(tile, 1, 4))
    return np.transpose(clipped) + round(v) + int(v) + math.sqrt(v * v)


def test_an_undecorated_function_has_a_kernels_maths():
    def kernel(x, v):
        undecorated_maths(whole(x), v).store(x)

    run(kernel, x := X.copy(), np.float32(2.75), block=32)
    assert_array_equal(x, undecorated_maths(X, 2.75))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (array.array("i"), "an array"),
        (np.ones(2), "an ndarray"),
        (collections.UserDict(), "a UserDict"),
    ],
)
def test_a_type_is_named_with_its_article(value, words):
    assert describe(value) == words


@pytest.mark.nvdsl_sim
def test_a_ragged_operand_is_padded_by_load_fragment():
    def square(x, out, read):
        total = nv.accumulator((16, 16), nv.f64, scope="warp") + read(x) @ read(x)
        total.wait().store(out)

    x, out = X[:13, :13].astype(np.float64), np.zeros((13, 13))
    with refused("nv.load_fragment", "read(x) @", nv.KernelError):
        run(square, x, out, nv.func(lambda x: x[:16, :16]), block=32)
    run(square, x, out, whole, block=32)
    assert_array_equal(out, x @ x)


@pytest.mark.nvdsl_sim
def test_a_rank_outside_the_cluster_is_named():
    def pass_on(blocks):
        ready = nv.mbarrier()
        ready.arrive(block=(nv.cluster_rank + 1) % blocks)
        ready.wait(0)
        nv.sync_cluster()

    with refused("cluster of 2: the block's rank is 2", "ready.arrive", nv.KernelError):
        run(pass_on, 3, grid=2, cluster=2)
    run(pass_on, 2, grid=2, cluster=2)


@pytest.mark.filterwarnings("error")
def test_a_float_past_its_annotation_is_quietly_infinite():
    @nv.kernel
    def put(out, value: nv.f16):
        out[0] = value

    out = nv.zeros(1, np.float32)
    for value in 1e9, -1e9, np.float64(1e9):
        put[1, 1](out, value)
        assert out.numpy()[0] == np.sign(value) * np.inf
