"""Each mistake with a fragment is refused, and then its remedy is followed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run

X = (np.arange(256, dtype=np.float32).reshape(16, 16) % 23) ** 2
NEGATE = "neg.f32 $0, $1;"


def whole(tensor, columns=16):
    return nv.load_fragment(tensor, (0, 0), (16, columns), scope="warp")


def staged(f):
    tile = nv.shared(f.shape, f.dtype)
    f.store(tile)
    nv.sync_threads()
    return tile


CASES = {
    "run-time index": (
        lambda f: f[nv.block_idx.x + 3],
        "index that",
        lambda f: nv.load_fragment(staged(f), (nv.block_idx.x + 3, 0), (1, 16), scope="warp"),
        X[3:4],
    ),
    "any": (
        lambda f: any(f == 0),
        r"f.max\(\) is any",
        lambda f: (f == 0).max(),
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
