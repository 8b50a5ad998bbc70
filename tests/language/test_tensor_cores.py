import numpy as np
import pytest

import nvdsl as nv
from tests.language.support import refused, run, small_integers


@nv.func
def fill(tile, source):
    """Threads write the swizzled tile themselves, so an error cannot cancel against TMA's."""
    for i in range(nv.thread_idx.x, tile.size, nv.block_dim.x):
        tile[i // tile.shape[1], i % tile.shape[1]] = source[i // tile.shape[1], i % tile.shape[1]]


@nv.func
def staged(source, shape, transposed, swizzle):
    tile = nv.shared(shape[::-1] if transposed else shape, source.dtype, swizzle=swizzle)
    fill(tile, source.T if transposed else source)
    return tile.T if transposed else tile


@nv.kernel
def product(
    a, b, c, shape: nv.Const, flips: nv.Const, swizzle: nv.Const, scope, a_in_registers: nv.Const
):
    m, n, k = shape
    if a_in_registers:
        left = nv.load_fragment(a, (0, 0), (m, k), scope=scope)
    else:
        left = staged(a, (m, k), flips[0], swizzle)
    right = staged(b, (k, n), flips[1], swizzle)
    if scope == "warpgroup":
        nv.fence_async_proxy()
    nv.sync_threads()
    acc = nv.accumulator((m, n), c.dtype, scope=scope)
    acc += left @ right
    acc += left @ right
    acc.wait().store(c)


def check_product(rng, dtype, total, shape, flips, swizzle, scope, a_in_registers):
    arch = nv.Architecture.of(nv.device_info().compute_capability)
    if dtype in (nv.f8e4m3, nv.f8e5m2) and not arch.has("fp8"):
        pytest.skip("the GPU has no fp8")
    m, n, k = shape
    a, b = small_integers(rng, (m, k), dtype), small_integers(rng, (k, n), dtype)
    c = np.zeros((m, n), total)
    block = 128 if scope == "warpgroup" else 32
    run(product, a, b, c, shape, flips, swizzle, scope, a_in_registers, block=block)
    np.testing.assert_array_equal(c, 2 * a.astype(np.float64) @ b.astype(np.float64))


CASE = "dtype", "total", "shape", "flips", "swizzle", "a_in_registers"
WGMMA_CASES = [
    (nv.f16, nv.f32, (64, 8, 64), (False, True), 128, False),
    (nv.f16, nv.f32, (64, 128, 32), (True, False), 128, False),
    (nv.bf16, nv.f32, (128, 64, 64), (True, False), 64, False),
    (nv.bf16, nv.f32, (64, 48, 32), (False, False), 32, False),
    (nv.f16, nv.f32, (64, 24, 32), (True, True), 16, False),
    (nv.f16, nv.f32, (64, 24, 32), (False, False), 16, False),
    (nv.f16, nv.f16, (64, 32, 64), (False, True), 64, False),
    (nv.f32, nv.f32, (64, 16, 64), (False, True), 128, False),
    (nv.f8e4m3, nv.f32, (64, 16, 128), (False, True), 128, False),
    (nv.i8, nv.i32, (64, 32, 64), (False, True), 64, False),
    (nv.bf16, nv.f32, (64, 64, 32), (False, False), 128, True),
    (nv.f32, nv.f32, (64, 8, 16), (False, True), 32, True),
    (nv.f8e5m2, nv.f32, (64, 8, 32), (False, True), 32, True),
    (nv.u8, nv.i32, (64, 8, 32), (False, True), 32, True),
]


@pytest.mark.parametrize(CASE, WGMMA_CASES, ids=str)
def test_wgmma(rng, dtype, total, shape, flips, swizzle, a_in_registers):
    check_product(rng, dtype, total, shape, flips, swizzle, "warpgroup", a_in_registers)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("a100", "rtx4090", "b200", "rtx5090")
@pytest.mark.parametrize(CASE, WGMMA_CASES, ids=str)
def test_all_that_wgmma_takes_is_portable(rng, dtype, total, shape, flips, swizzle, a_in_registers):
    check_product(rng, dtype, total, shape, flips, swizzle, "warpgroup", a_in_registers)


@pytest.mark.nvdsl_on("rtx4090")
def test_a_warpgroup_with_no_wgmma(rng):
    check_product(rng, nv.f8e4m3, nv.f16, (128, 72, 32), (False, True), 32, "warpgroup", False)


@pytest.mark.parametrize(
    CASE,
    [
        (nv.f16, nv.f32, (32, 24, 32), (False, False), None, False),
        (nv.bf16, nv.f32, (32, 32, 32), (True, True), 64, False),
        (nv.f16, nv.f16, (16, 16, 16), (False, True), None, True),
        (nv.f32, nv.f32, (16, 16, 16), (False, False), None, False),
        (nv.f32, nv.f32, (16, 16, 16), (False, True), None, True),
        (nv.f64, nv.f64, (16, 16, 8), (False, False), None, False),
        (nv.f64, nv.f64, (16, 8, 8), (False, True), None, True),
        (nv.i8, nv.i32, (16, 16, 32), (False, True), None, False),
    ],
    ids=str,
)
def test_mma_sync(rng, dtype, total, shape, flips, swizzle, a_in_registers):
    check_product(rng, dtype, total, shape, flips, swizzle, "warp", a_in_registers)


def test_a_feature_that_the_target_lacks_names_both():
    a = np.zeros((64, 64), np.float16)
    arguments = a, a, a, (64, 64, 64), (False, False), 64
    with refused("by f8e4m3 needs sm_89 or later, and the target is sm_80", "acc += left"):
        product.compile(*[a.astype(nv.f8e4m3)] * 2, *arguments[2:], "warp", False, arch="sm_80")
    with refused("mma.sync needs sm_80 or later, and the target is sm_75", "nv.accumulator"):
        product.compile(*arguments, "warp", False, arch="sm_75", block=32)
    assert "HMMA" in product.compile(*arguments, "warp", False, arch="sm_80", block=32).sass


def test_one_step_of_attention(rng):
    def attend(q, k, v, out):
        tile_q, tile_k = staged(q, (64, 64), False, 128), staged(k, (64, 64), False, 128)
        tile_v = staged(v, (64, 64), False, 128)
        nv.fence_async_proxy()
        nv.sync_threads()
        scores = (nv.accumulator((64, 64)) + tile_q @ tile_k.T).wait() / 8
        scores = nv.where(scores.column_indices <= scores.row_indices, scores, -np.inf)
        weights = nv.exp(scores - scores.max(axis=1))
        mixed = nv.accumulator((64, 64)) + weights.astype(nv.f16) @ tile_v
        (mixed.wait() / weights.sum(axis=1)).store(out)

    q, k, v = rng.standard_normal((3, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    run(attend, q, k, v, out, block=128)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.T / 8))
    np.testing.assert_allclose(out, weights @ v / weights.sum(1, keepdims=True), atol=3e-3)


@pytest.mark.parametrize("check_bounds", [False, True])
def test_fragments_are_clipped_and_broadcast(rng, check_bounds):
    @nv.kernel(check_bounds=check_bounds)
    def biased(x, bias, out, row_maxima):
        tile = nv.load_fragment(x, (0, 0), (64, 16)) + nv.load_fragment(
            bias[None, :], (0, 0), (1, 16)
        )
        tile = tile.map(lambda value: value if value > 0 else 0.5 * value)
        tile.store(out)
        tile[:, :8].max().store(row_maxima[:, None])

    x, bias = small_integers(rng, (50, 13), np.float32), small_integers(rng, 13, np.float32)
    out, row_maxima = np.zeros_like(x), np.zeros(50, np.float32)
    run(biased, x, bias, out, row_maxima, block=128)
    expected = np.where(x + bias > 0, x + bias, 0.5 * (x + bias))
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(row_maxima, expected[:, :8].max(axis=1))


def test_the_second_warpgroup_stores_rows_0_to_63_of_its_view():
    def rows(out):
        if nv.warpgroup_idx == 1:
            zeros = nv.fragment((64, 8), nv.i32)
            (zeros + zeros.row_indices).store(out)

    out = np.full((128, 8), -1, np.int32)
    run(rows, out, block=256)
    np.testing.assert_array_equal(out[:, 3], [*range(64), *[-1] * 64])


def test_stmatrix_stages_a_tma_store(rng):
    @nv.kernel
    def through_shared(x, out: nv.TensorMap):
        tile = nv.shared(out.tile)
        nv.load_fragment(x, (0, 0), (64, 128)).store(tile)
        nv.fence_async_proxy()
        nv.sync_threads()
        if nv.thread_idx.x == 0:
            out.store(tile, (0, 0))
            nv.wait_stores()

    x, out = rng.standard_normal((64, 128), np.float32), np.zeros((64, 128), np.float16)
    through_shared[1, 128](x, nv.TensorMap(out, box=(64, 128)))
    np.testing.assert_array_equal(out, x.astype(np.float16))
    assert "stmatrix" in through_shared.compile(x, nv.TensorMap(out, box=(64, 128))).ptx


def test_an_accumulator_in_flight_cannot_be_read():
    def early(out):
        nv.accumulator((64, 8)).store(out)

    with refused("in flight cannot be read", "store(out)"):
        run(early, np.zeros((64, 8), np.float32), block=128)


def test_cp_async_fills_the_tail_with_zeros(rng):
    def copy(x, out):
        tile, start = nv.shared(128, x.dtype), nv.thread_idx.x * 4
        nv.copy_async(tile[start : start + 4], x[start : start + 4], count=x.shape[0] - start)
        nv.commit_copies()
        nv.wait_copies()
        out[start : start + 4] = tile[start : start + 4]

    x, out = rng.standard_normal(101, np.float32), np.ones(128, np.float32)
    run(copy, x, out, block=32)
    np.testing.assert_array_equal(out, np.pad(x, (0, 27)))
