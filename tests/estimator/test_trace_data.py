"""Where a path depends on data, a trace uses the data, or says that it cannot."""

import numpy as np
import pytest

import nvdsl as nv
from examples.histogram import histogram
from examples.sparse_matvec import Csr, matvec
from tests.estimator.differential import agree

pytestmark = pytest.mark.nvdsl_sim


def unknown(array):
    return nv.empty(array.shape, array.dtype)


def assumptions(function):
    return " ".join(nv.estimate(function).assumptions)


def test_a_sparse_matrix_has_its_own_row_lengths(rng):
    starts = np.cumsum([0, *rng.integers(0, 200, 21)]).astype(np.uint32)
    columns, x, y = rng.integers(0, 99, starts[-1], np.uint32), np.ones(99), np.empty(21)
    matrix = Csr(starts, columns, np.ones(len(columns)))
    agree(lambda: matvec[6, 128](matrix, x, y))
    assert "scattered" in assumptions(
        lambda: matvec[6, 128](matrix._replace(columns=unknown(columns)), x, y)
    )
    with pytest.raises(nv.EstimateError, match="how long this loop runs depends on data"):
        nv.estimate(lambda: matvec[6, 128](matrix._replace(row_starts=unknown(starts)), x, y))


def test_a_histogram_of_unknown_data_is_an_assumption(rng):
    data, counts = rng.integers(0, 256, 2000, np.uint8), np.zeros(256, np.uint32)
    assert "unknown data" not in assumptions(lambda: histogram[2, 256](data, counts))
    assert "bank conflicts" in assumptions(lambda: histogram[2, 256](unknown(data), counts))


@nv.kernel
def decides(x, halves, mask, out):
    row, thread = nv.block_idx.x, nv.thread_idx.x
    if nv.block_reduce(x[row, thread]) > 0:
        out[row, thread, 0] = 1
    if nv.sync_threads_count(x[row, thread] > 1) % 2:
        out[row, thread, 1] = 2
    if mask[row, thread]:
        out[row, thread, 2] = 3
    if halves[row, thread] > nv.bf16(0.5):
        out[row, thread, 3] = 4
    # A zero takes the slow paths of roots and of division.
    if 1 / nv.sqrt(x[row, thread] * mask[row, thread]) > 3:
        out[row, thread, 4] = 5
    order = nv.local(4, nv.i32)
    for at in range(4):
        order[(at + thread) % 4] = at
    out[row, thread, 5 + order[nv.i32(mask[row, thread])]] = 6


def test_branches_on_reductions_masks_and_floats(rng):
    x = rng.standard_normal((6, 64), np.float32)
    halves, mask = x[::-1].astype(nv.bf16), rng.random(x.shape) < 0.5
    out = np.zeros((6, 64, 9), np.int32)
    agree(lambda: decides[6, 64](x, halves, mask, out))
    assert "unknown data" in assumptions(lambda: decides[6, 64](unknown(x), halves, mask, out))


@nv.kernel
def scheduled(counter, lengths, out):
    """Warp 0 draws each tile, and passes it to the others."""
    slot = nv.shared(1, nv.i32)
    while True:
        if nv.thread_idx.x == 0:
            slot[0] = nv.atomic_add(counter, 0, 1)
        nv.sync_threads()
        tile = slot[0]
        nv.sync_threads()
        if tile >= len(lengths):
            break
        for step in range(lengths[tile]):
            out[tile, step, nv.thread_idx.x] = 1
            nv.barrier_sync(1, 64)


def test_a_dynamic_tile_scheduler(rng):
    lengths, out = rng.integers(40, 99, 21, np.int32), np.zeros((21, 99, 64), np.int32)
    agree(lambda: scheduled[3, 64](np.zeros(1, np.int32), lengths, out))
    known, unknown = (
        nv.estimate(lambda each=counter: scheduled[3, 64](each, lengths, out)).launches[0]
        for counter in (nv.zeros(1, np.int32), nv.empty(1, np.int32))
    )
    assert unknown.cycles == known.cycles
    assert any("counter starts at 0" in each for each in unknown.assumptions)


@nv.kernel
def searches(x, out):
    last = 0
    for at in range(len(x)):
        last = x[at]
    for at in range(last):
        out[at] = 1
    for at in range(len(x)):
        if x[at] < 0:
            break
        out[at + 10] = 2


def test_a_loop_keeps_its_last_element_and_its_early_exit():
    x, out = np.zeros(300, np.int32), np.zeros(310, np.int32)
    x[170], x[-1] = -1, 7
    agree(lambda: searches[1, 1](x, out))
    with pytest.raises(nv.EstimateError, match="depends on data"):
        nv.estimate(lambda: searches[1, 1](unknown(x), out))


@nv.kernel
def overwrites(x, source, out, at, in_shared):
    """Each loop's length was known once, and has been overwritten."""
    tile = nv.shared(4, nv.i32)
    if in_shared:
        tile[0] = 1
        tile[source[0] & 3] = 100
        length = tile[0]
    else:
        for step in range(len(x)):
            x[step] = step
        length = x[at]
    for step in range(length):
        out[step] = 1


@pytest.mark.parametrize("in_shared", [0, 1])
def test_overwritten_data_is_not_used(in_shared):
    x, out = np.zeros(2000, np.int32), np.zeros(2000, np.int32)
    with pytest.raises(nv.EstimateError, match="depends on data"):
        nv.estimate(lambda: overwrites[1, 1](x, nv.empty(1, np.int32), out, 1000, in_shared))


@nv.kernel
def activations(x, angles, out):
    at = nv.block_idx.x * 128 + nv.thread_idx.x
    value, angle = x[at], angles[at]
    assert value == value
    gelu = value * (1 + nv.erf(value)) + value * nv.tanh(value) + nv.log1p(nv.exp(value))
    scale = nv.sqrt(nv.block_reduce(value * value))
    out[at] = (gelu * nv.sin(angle) + value * nv.cos(angle)) / scale + value**2.5


def test_math_on_unknown_data_needs_no_assumption():
    x = nv.empty(1 << 16, nv.f32)
    assert not assumptions(lambda: activations[512, 128](x, x, unknown(x)))


@nv.kernel
def waits(flag, out):
    ready = nv.shared(1, nv.i32)
    ready[0] = 0
    nv.sync_threads()
    if nv.warp_idx == 0:
        while nv.atomic_load(ready, 0) == 0:
            pass
        while nv.atomic_load(flag, 0) == 0:
            nv.sleep(100)
        print("done")
    nv.sync_warp()
    if nv.warp_idx == 1:
        nv.atomic_store(ready, 0, 1)
    out[nv.thread_idx.x] = 1


def test_a_wait_for_another_thread_is_an_assumption():
    guesses = assumptions(lambda: waits[2, 64](np.zeros(1, np.int32), np.zeros(64, np.int32)))
    assert guesses.count("takes one try") == 2 and "printf" in guesses
