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
    "a side is negative": lambda x, n: x.reshape(-2, -4),
    "stages is 0": lambda x, n: nv.shared(8, nv.f32, stages=0),
    "needs a number, and got a list": lambda x, n: x[:4].store([]),
    "scope='warp' starts from a warpgroup's": lambda x, n: nv.accumulator(
        nv.fragment((64, 8), nv.f32), scope="warp"
    ),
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


def flatten(x, out):
    for i, value in enumerate(x.reshape(-1)):
        out[i] = value


@pytest.mark.parametrize(
    "part", [np.s_[0, :, 2:3], np.s_[0, ::-2, 2:3], np.s_[:, :, 1:2], np.s_[0, :, 3::5], np.s_[1]]
)
def test_a_column_can_be_reshaped(part):
    x = np.arange(40).reshape(2, 4, 5)[part]
    out = np.zeros(x.size, np.int64)
    nv.kernel(flatten)[1, 1](x, out)
    assert_array_equal(out, x.reshape(-1))


def test_a_host_programs_column_can_be_reshaped():
    kernel = nv.kernel(flatten)

    @nv.host
    def program(matrix, column, out):
        kernel[1, 1](matrix[:, 1:2], out[0])
        kernel[1, 1](column, out[1])
        kernel[1, 1](column.reshape(-1), out[2])

    x, out = np.arange(20).reshape(4, 5), np.zeros((3, 4), np.int64)
    program(x, x[:, 3:4], out)
    assert_array_equal(out, x.T[[1, 3, 3]])


def test_a_reshaped_matrix_keeps_its_wide_loads():
    @nv.kernel
    def first(x, out):
        out[:4] = x.reshape(-1)[:4].load()

    x = nv.to_device(np.zeros((4, 4), np.float32))
    assert "ld.global.nc.v4" in first.compile(x, np.zeros(4, np.float32), block=1).ptx


@pytest.mark.nvdsl_sim
def test_a_negative_side_is_reported_at_run_time():
    def square(x, n):
        x.reshape(n, n)[0, 0] = 1

    with refused("a side is negative: it is -3", error=nv.KernelError):
        run(square, np.zeros(9), -3)


def test_len_in_a_plain_helper():
    def plain(x):
        return len(x)

    def count(x, length):
        x[0] = length(x)

    x = np.zeros(5, np.int64)
    with refused(r"length of a global tensor.*\n(.*\n)*.*x.shape\[0\].*@nv.func", line="len(x)"):
        run(count, x, plain)
    run(count, x, nv.func(plain))
    assert x[0] == 5


def test_a_tile_may_be_one_side():
    assert nv.Tile(8, nv.f32) == nv.Tile([8], nv.f32) == nv.Tile((8,), nv.f32)
    assert nv.Tile(8, nv.f32).nbytes == np.zeros(8, np.float32).nbytes


def test_a_fragments_product_is_as_wide_as_numpys():
    def multiply(x, out):
        out[nv.lane_idx] = nv.load_fragment(x[:32], scope="warp").reduce("product")

    x, out = np.full(32, 3, np.int8), np.zeros(32, np.int64)
    run(multiply, x, out, block=32)
    assert (out == x.prod()).all()


def test_an_accumulator_converts_the_fragment_that_it_starts_from():
    def add(out):
        start = nv.fragment((16, 8), nv.f16, 2048, scope="warp")
        a, b = (nv.fragment(shape, nv.f16, 0.25, scope="warp") for shape in ((16, 16), (16, 8)))
        (nv.accumulator(start, nv.f32) + a @ b).wait().store(out)

    out = np.zeros((16, 8), np.float32)
    run(add, out, block=32)
    # No f16 is 2049.
    assert (out == 2048 + 16 * 0.25**2).all()


@pytest.mark.nvdsl_on("h100")
@pytest.mark.parametrize("row", [2**32, -(2**32)])
def test_a_literal_coordinate_past_32_bits_lies_outside(row):
    def load(source, out):
        tile, loaded = nv.shared(source.tile), nv.mbarrier()
        loaded.arrive(expect_bytes=tile.nbytes)
        source.load(tile, (row, 0), loaded)
        loaded.wait(0)
        out[0] = tile[0, 0]

    out = np.ones(1, np.float32)
    run(load, nv.TensorMap(nv.to_device(np.ones((8, 32), np.float32)), box=(8, 32)), out)
    assert out[0] == 0
