"""What the API reference says of arguments at and past their limits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run

MISTAKES = {
    "multiple must be known at compile time": lambda x, n: nv.assume_multiple(n, n),
    "multiple is 0": lambda x, n: nv.assume_multiple(n, 0),
    "count of a shift is a float": lambda x, n: nv.funnel_shift(n, n, 1.5),
    "index must be known at compile time": lambda x, n: nv.arange(4)[n],
    "index 4 is out of range for a vector of 4": lambda x, n: nv.arange(4)[4],
    "match_any takes a scalar": lambda x, n: nv.match_any(nv.arange(4)),
    "offset is -1": lambda x, n: nv.shuffle_down(n, -1),
    "scan starts from": lambda x, n: nv.warp_scan((n, n), initial=0),
    "a number for each": lambda x, n: nv.block_scan(n, initial=(0, 0)),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    def kernel(x, n, mistake):
        mistake(x, n)

    with refused(words, line="lambda x, n"):
        run(kernel, np.zeros(8, np.float32), 3, nv.func(MISTAKES[words]), block=128)


def test_a_lane_keeps_its_value_if_the_offset_leaves_the_warp():
    def exchange(offsets, out):
        lane = nv.lane_idx
        for row, shuffle in enumerate((nv.shuffle_up, nv.shuffle_down, nv.shuffle_xor)):
            for i, offset in enumerate(offsets):
                out[row, i, lane] = shuffle(lane, offset)
            out[row, -1, lane] = shuffle(lane, 33)

    offsets, out = np.array([0, 5, 31, 32, 37, 2**32 + 1, 33]), np.zeros((3, 7, 32), np.int64)
    run(exchange, offsets[:-1].copy(), out, block=32)
    lanes, by = np.arange(32), offsets[:, None]
    sources = np.stack([lanes - by, lanes + by, lanes ^ by])
    assert_array_equal(out, np.where((sources >= 0) & (sources < 32), sources, lanes))
