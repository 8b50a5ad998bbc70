"""What a loop of cp.async and mma.sync needs of the language, if it is to be short."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run, small_integers


@nv.kernel
def read_ahead(a, b, out):
    """Each step multiplies what the step before it has read."""
    tile_a, tile_b = (nv.shared((32, 128), x.dtype, swizzle=128) for x in (a, b))
    nv.copy(tile_a, a[:32, :128])
    nv.copy(tile_b, b[:32, :128])
    acc = nv.accumulator((32, 32), out.dtype, scope="warp")
    operands = nv.load_operands(tile_a[:, :32], tile_b[:, :32].T)
    for k in nv.unroll(range(32, a.shape[1] + 1, 32), 1):
        k = k % 128
        (x, y), operands = (
            operands,
            nv.load_operands(tile_a[:, k : k + 32], tile_b[:, k : k + 32].T),
        )
        acc += x @ y
    acc.wait().store(out)


@pytest.mark.parametrize(("dtype", "total"), [(nv.bf16, nv.f32), (nv.i8, nv.i32)], ids=str)
def test_operands_are_read_ahead_by_ldmatrix_alone(rng, dtype, total):
    (a, b), out = small_integers(rng, (2, 32, 128), dtype), np.zeros((32, 32), total)
    run(read_ahead, a, b, out, block=32)
    assert_array_equal(out, a.astype(float) @ b.astype(float).T)
    ptx = read_ahead.compile(a, b, out, block=32).ptx
    assert "ldmatrix" in ptx and not re.search(r"shfl|ld\.shared", ptx)


@pytest.mark.parametrize(
    ("rows", "depth", "words"), [(8, 16, "rows a multiple of 16"), (16, 8, "a multiple of 16")]
)
def test_operands_that_no_instruction_takes_are_refused(rows, depth, words):
    def kernel():
        tile = nv.shared((rows, depth), nv.f16)
        nv.load_operands(tile, tile.T)

    with refused(words, "load_operands"):
        run(kernel, block=32)


def test_blackwell_does_not_carry_the_sums_of_mma_sync_in_pairs():
    """ptxas would copy each of them in every iteration."""
    a, out = np.zeros((32, 128), nv.bf16), np.zeros((32, 32), np.float32)
    ptx = read_ahead.compile(a, a.copy(), out, block=32, arch="sm_120a").ptx
    sums = set(re.findall(r"%r\d+", "".join(re.findall(r"mma\.sync[^;]*(\{[^}]*\});", ptx))))
    unpacked = set(re.findall(r"%r\d+", "".join(re.findall(r"mov\.b64\s+(\{[^}]*\})", ptx))))
    assert len(sums) >= 32 and not sums & unpacked


def test_a_column_is_copied_in_the_background(rng):
    @nv.kernel
    def column(x, k: nv.u32, out):
        tile = nv.shared((32, 1), nv.f32)
        nv.copy(tile, x[:32, k : k + 1])
        out[nv.thread_idx.x] = tile[nv.thread_idx.x, 0]

    x, out = rng.random((20, 7), np.float32), np.ones(32, np.float32)
    run(column, x, 3, out, block=32)
    assert_array_equal(out, np.pad(x[:, 3], (0, 12)))
    assert "cp.async" in column.compile(x, 3, out, block=32).ptx
