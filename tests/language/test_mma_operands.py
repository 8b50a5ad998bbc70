"""Operands and starts of any layout, on either side of a product."""

import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers


def loaded(source, shape, way, scope):
    """As a tile in memory, or as a fragment in one of three layouts."""
    rows, columns = shape
    if way == "memory":
        return source[:rows, :columns]
    if way == "transposed":
        return nv.load_fragment(source.T, (0, 0), (columns, rows), scope=scope).T
    if way == "flat":
        like = nv.fragment(rows * columns, nv.i32, scope=scope).reshape(shape)
        return nv.load_fragment(source, (0, 0), shape, like=like)
    return nv.load_fragment(source, (0, 0), shape, scope=scope)


@pytest.mark.parametrize(
    ("dtype", "total", "shape", "ways"),
    [
        (nv.f16, nv.f32, (32, 16, 32), ("memory", "plain", "plain")),
        (nv.bf16, nv.f32, (16, 32, 32), ("plain", "transposed", "transposed")),
        (nv.f16, nv.f16, (16, 16, 16), ("transposed", "flat", "flat")),
        (nv.f32, nv.f32, (16, 8, 16), ("flat", "plain", "plain")),
        (nv.f64, nv.f64, (16, 16, 8), ("plain", "transposed", "plain")),
        (nv.i8, nv.i32, (16, 16, 32), ("plain", "plain", "transposed")),
    ],
    ids=str,
)
def test_a_warp_takes_fragments_on_both_sides(rng, dtype, total, shape, ways):
    m, n, k = shape

    def multiply(a, b, c, out):
        left, right = loaded(a, (m, k), ways[0], "warp"), loaded(b, (k, n), ways[1], "warp")
        (nv.accumulator(loaded(c, (m, n), ways[2], "warp")) + left @ right).wait().store(out)

    a, b = small_integers(rng, (m, k), dtype), small_integers(rng, (k, n), dtype)
    c = small_integers(rng, (m, n), total)
    out = np.zeros_like(c)
    run(multiply, a, b, c, out, block=32)
    np.testing.assert_array_equal(out, c + a.astype(np.float64) @ b.astype(np.float64))


def test_a_warpgroup_converts_its_left_operand_and_its_start(rng):
    def multiply(a, b, c):
        tile = nv.shared((32, 64), nv.f16, swizzle=128)
        nv.copy(tile, b[:32, :64])
        nv.fence_async_proxy()
        nv.sync_threads()
        acc = nv.accumulator(loaded(c, (128, 64), "transposed", "warpgroup"))
        acc += loaded(a, (128, 32), "flat", "warpgroup") @ tile
        acc.wait().store(c)

    a, b = small_integers(rng, (128, 32), np.float16), small_integers(rng, (32, 64), np.float16)
    c = small_integers(rng, (128, 64), np.float32)
    expected = c + a.astype(np.float64) @ b
    run(multiply, a, b, c, block=128)
    np.testing.assert_array_equal(c, expected)


def test_a_product_by_a_transpose_moves_nothing():
    @nv.kernel
    def gram(x, out):
        f = nv.load_fragment(x, (0, 0), (16, 32), scope="warp")
        (nv.accumulator((16, 16), scope="warp") + f @ f.T).wait().store(out)

    compiled = gram.compile(np.zeros((16, 32), nv.bf16), np.zeros((16, 16), np.float32), block=32)
    assert compiled.mlir.count("nvgpu.mma.sync") == 4
    assert "shfl" not in compiled.ptx
    assert ".shared" not in compiled.ptx


def test_bytes_keep_their_signs_and_sums_wrap(rng):
    def multiply(a, b, c):
        acc = nv.accumulator(nv.load_fragment(c, (0, 0), (16, 8), scope="warp"))
        (acc + a[:16, :32] @ b[:32, :8]).wait().store(c)

    a, b = rng.integers(0, 256, (16, 32), np.uint8), rng.integers(-128, 128, (32, 8), np.int8)
    c = np.full((16, 8), 2**31 - 1, np.int32)
    expected = c + a.astype(np.int32) @ b
    run(multiply, a, b, c, block=32)
    np.testing.assert_array_equal(c, expected)


def zeros(shape, dtype=nv.f16, scope="warp"):
    return nv.fragment(shape, dtype, scope=scope)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda: (
                nv.accumulator((64, 8))
                + zeros((64, 16), scope="warpgroup") @ zeros((16, 8), scope="warpgroup")
            ),
            r"(?s)reads its right operand from shared memory.*nv\.shared",
        ),
        (
            lambda: nv.accumulator(zeros((16, 8))) + zeros((16, 16)) @ zeros((16, 8), nv.f32),
            "mma.sync cannot multiply f16 by f32",
        ),
        (
            lambda: nv.accumulator(zeros((16, 8), nv.i32)) + zeros((16, 16)) @ zeros((16, 8)),
            "(?s)cannot be summed in i32.*f32 or f16",
        ),
        (
            lambda: nv.accumulator(zeros((16, 8))) + zeros((16, 24)) @ zeros((24, 8)),
            "(?s)is 24.*multiple of 16",
        ),
        (
            lambda: (
                nv.accumulator(zeros((16, 8))) + zeros((16, 16)) @ zeros((16, 8), scope="warpgroup")
            ),
            "the right operand is a warpgroup's",
        ),
        (lambda: zeros((16, 16)) @ zeros(16), "with two axes"),
        (lambda: nv.accumulator((64, 8), nv.f64), "(?s)wgmma cannot sum in f64.*f32, f16 or i32"),
        (lambda: nv.accumulator((48, 8)), "rows a multiple of 64"),
        (lambda: nv.accumulator(zeros((16, 1))), "cannot be 16x1"),
        (lambda: nv.accumulator((64, 8), scope="block"), "scope is 'block'"),
    ],
)
def test_what_no_instruction_takes_is_refused(misuse, message):
    def kernel():
        misuse()

    with refused(message):
        run(kernel, block=128)
