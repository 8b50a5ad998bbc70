"""TMA copies that stop at an end of their own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv

pytestmark = pytest.mark.nvdsl_needs("tma")
ROWS = 8
#: Whole, cut short, empty, reversed, at each edge of 21 rows, and outside them.
SPANS = [(0, 21), (3, 7), (5, 5), (9, 2), (0, 1), (17, 21), (17, 99), (21, 30), (-8, 4), (4, -3)]


@nv.kernel
def load_spans(source, spans, out):
    tile, full = nv.shared(source.tile), nv.mbarrier()
    first, end = spans[nv.block_idx.x, 0], spans[nv.block_idx.x, 1]
    if nv.thread_idx.x == 0:
        full.arrive(expect_bytes=source.tile.nbytes)
        source.load(tile, (1, first, 0), full, end=end)
    full.wait(0)
    nv.copy(out[nv.block_idx.x], tile[0])


@nv.kernel
def store_span(target, first, end, reduce: nv.Const[str | None]):
    tile = nv.shared(target.tile)
    for row in range(ROWS):
        tile[row, nv.thread_idx.x] = 1 + row
    nv.fence_async_proxy()
    nv.sync_threads()
    if nv.thread_idx.x == 0:
        target.store(tile, (first, 0), end=end, reduce=reduce)
        nv.wait_stores()


def loaded(x, spans):
    want = np.zeros((len(spans), ROWS, x.shape[2]), x.dtype)
    for tile, (first, end) in zip(want, spans, strict=True):
        rows = x[1, first : max(min(end, first + ROWS), 0)] if first >= 0 else x[1, :0]
        tile[: len(rows)] = rows
    return want


@nv.host
def load_in_a_host_program(x, spans, out):
    load_spans[len(spans), 32](nv.TensorMap(x, (1, ROWS, 64), ragged_axis=1), spans, out)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_rows_past_the_end_load_as_zeros(rng, index_type):
    spans = np.array(
        SPANS + [(2**32, 2**32 + 4), (2, 2**32)] * (index_type is np.int64), index_type
    )
    x = rng.random((21, 2, 64), np.float32).transpose(1, 0, 2)
    for run in load_in_a_host_program, load_in_a_host_program.__wrapped__:
        run(x, spans, out := np.ones((len(spans), ROWS, 64), np.float32))
        assert_array_equal(out, loaded(x, spans))


@pytest.mark.parametrize("length", [21, 1])
def test_a_repeated_launch_follows_each_new_address(rng, length):
    spans, out = nv.to_device(np.array(SPANS, np.int32)), nv.empty((len(SPANS), ROWS, 64), nv.f32)
    hosts = rng.random((3, 2, length, 64), np.float32)
    for x, on_device in zip(hosts, [nv.to_device(each) for each in hosts], strict=True):
        load_in_a_host_program.__wrapped__(on_device, spans, out)
        assert_array_equal(out.numpy(), loaded(x, SPANS))


@pytest.mark.parametrize("reduce", [None, "add"])
@pytest.mark.parametrize(("first", "end"), [(0, 3), (2, 21), (17, 99), (6, 6), (30, 40)])
def test_rows_past_the_end_are_not_stored(first, end, reduce):
    x = np.full((21, 32), 100, np.float32)
    want = x.copy()
    rows = want[first : min(end, first + ROWS)]
    rows[:] = np.arange(1, 1 + len(rows))[:, None] + 100 * bool(reduce)
    store_span[1, 32](nv.TensorMap(x, (ROWS, 32), ragged_axis=0), first, end, reduce)
    assert_array_equal(x, want)


@pytest.mark.nvdsl_sim
def test_a_box_across_row_0_is_reported():
    x = np.zeros((21, 32), np.float32)
    with pytest.raises(nv.KernelError, match="across row 0: it starts at -3"):
        store_span[1, 32](nv.TensorMap(x, (ROWS, 32), ragged_axis=0), -3, 9, None)


def test_an_end_needs_a_ragged_map():
    with pytest.raises(nv.CompileError, match="ragged_axis="):
        store_span[1, 32](nv.TensorMap(np.zeros((21, 32), np.float32), (ROWS, 32)), 0, 3, None)


@pytest.mark.parametrize(("rank", "axis"), [(2, 1), (2, -1), (2, 2), (2, 0.0), (2, False), (5, 0)])
def test_a_bad_ragged_axis_is_refused(rank, axis):
    shape = (*[1] * (rank - 1), 32)
    with pytest.raises(nv.ArgumentError, match="ragged"):
        nv.TensorMap(np.zeros(shape, np.float32), shape, ragged_axis=axis)
