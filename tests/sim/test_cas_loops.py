"""A plain load may race with atomics only as the first guess of a compare-and-swap."""

import numpy as np
import pytest

import nvdsl as nv
from tests.sim.support import reported


@nv.func
def triple(x, index, old):
    while (seen := nv.atomic_compare_exchange(x, index, old, old * 3)) != old:
        old = seen


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_loops_that_start_from_a_plain_load(dtype):
    @nv.kernel
    def powers(x):
        t, staged = nv.thread_idx.x, nv.shared(2, x.dtype)
        if t < 2:
            staged[t] = 1
        nv.sync_threads()
        triple(x, t % 2, x[t % 2])
        triple(x, 1, x[1])
        triple(staged, 1, staged[1])
        triple(staged, t % 2, staged[t % 2])
        nv.sync_threads()
        if t < 2:
            nv.atomic_add(x, 2 + t, staged[t])

    x = np.array([1, 1, 0, 0], dtype)
    powers[2, 4](x)
    assert x.tolist() == [3**4, 3**12, 2 * 3**2, 2 * 3**6]


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("mistake", ["other address", "new value", "test", "store"])
def test_any_other_plain_access_races_with_a_swap(mistake):
    @nv.kernel
    def swap(x, mistake: nv.Const[str]):
        if mistake == "other address":
            nv.atomic_compare_exchange(x, 0, x[1], 5)
            nv.atomic_compare_exchange(x, 1, 0, 5)
        elif mistake == "new value":
            nv.atomic_compare_exchange(x, 0, 0, x[0] + 1)
        elif mistake == "test":
            if x[0] < 5:
                nv.atomic_compare_exchange(x, 0, 0, 1)
        elif nv.block_idx.x == 0:
            triple(x, 0, x[0])
        else:
            x[0] = 2

    with reported("race", "", buffer="x"):
        swap[2, 1](np.zeros(2, np.int32), mistake)
