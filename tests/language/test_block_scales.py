"""Products of fp8, fp6 and fp4, with block scales and without, against NumPy on ml_dtypes."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.arch import ARCHITECTURES
from nvdsl.language.mma.table import INSTRUCTIONS
from tests.language.support import refused, run
from tests.sweeps import sweep

MXFP8 = nv.f8e4m3, nv.f8e5m2, nv.f8e8m0
MXFP4 = nv.f4e2m1x2, nv.f4e2m1x2, nv.f8e8m0
NVFP4 = nv.f4e2m1x2, nv.f4e2m1x2, nv.f8e4m3


def operand(rng, rows, k, dtype, scale_type):
    """As stored, its scales, and what they stand for. Every sum of products is exact in f32."""
    numbers = rng.choice([-6, -3, -1.5, -1, -0.5, 0, 0.5, 1, 2, 4], (rows, k))
    stored = numbers.astype(nv.f4e2m1 if dtype is nv.f4e2m1x2 else dtype)
    if dtype is nv.f4e2m1x2:
        codes = stored.view(np.uint8)
        stored = (codes[:, 0::2] + 16 * codes[:, 1::2]).view(dtype)
    if scale_type is None:
        return stored, None, numbers
    block, choices = (16, [0.5, 1, 1.5, 3]) if scale_type is nv.f8e4m3 else (32, [0.5, 1, 2, 4])
    scales = rng.choice(choices, (rows, k // block))
    return stored, scales.astype(scale_type), numbers * scales.repeat(block, 1)


def interleaved(scales):
    """By the formula in cuBLAS's manual."""
    padded = np.pad(scales.view(np.uint8), [(0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)])
    atoms = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4)
    return atoms.reshape(*atoms.shape[:2], 2, 256).copy().view(scales.dtype)


def test_interleaved_scales_are_cublass(rng):
    scales = rng.integers(0, 255, (2, 130, 7), np.uint8).view(nv.f8e8m0)
    expected = np.stack([interleaved(each).view(np.uint8) for each in scales])
    assert_array_equal(nv.interleave_scales(scales).view(np.uint8), expected)
    with pytest.raises(nv.ArgumentError, match="float32"):
        nv.interleave_scales(np.ones((4, 4), np.float32))


@nv.func
def in_shared(source, shape, swizzle=None):
    """Threads fill it, so that an error cannot cancel against TMA's."""
    tile = nv.shared(shape, source.dtype, swizzle=swizzle)
    if swizzle:
        nv.copy(tile, source[: shape[0], : shape[1]])
    else:
        for i in range(nv.thread_rank, tile.size, nv.block_dim.x):
            tile.reshape(-1)[i] = source.reshape(-1)[i]
    return tile


@nv.kernel
def in_registers(a, sa, b, sb, out, shapes: nv.Const, homes: nv.Const, scope, cut: nv.Const):
    def placed(source, shape, home):
        if home == "fragment":
            return nv.load_fragment(source, (0, 0), shape, scope=scope)
        return in_shared(source, shape, 32 if home == "swizzled" else None)

    left, right = placed(a, shapes[0], homes[0]), placed(b, shapes[2], homes[0])
    if sa is not None:
        left = nv.scaled(left, placed(sa, shapes[1], homes[1]))
        right = nv.scaled(right, placed(sb, shapes[3], homes[1]))
    nv.sync_threads()
    if cut:
        start = nv.block_idx.x * cut[0]
        left, right = left[start : start + cut[0], cut[1] :], right[:, cut[1] :]
    acc = nv.accumulator((left.shape[0], right.shape[0]), scope=scope) + left @ right.T
    acc.wait().store(out, (nv.block_idx.x * left.shape[0], 0))


def problem(rng, dtypes, shape, is_interleaved, skipped=0):
    (a, sa, left), (b, sb, right) = (
        operand(rng, rows, shape[2], dtype, dtypes[2])
        for rows, dtype in zip(shape, dtypes[:2], strict=False)
    )
    arrays = (a, interleaved(sa), b, interleaved(sb)) if is_interleaved else (a, sa, b, sb)
    shapes = tuple(None if x is None else x.shape for x in arrays)
    return arrays, shapes, left[:, skipped:] @ right[:, skipped:].T


@pytest.mark.nvdsl_on("rtx5090")
@pytest.mark.parametrize(
    ("dtypes", "shape", "homes", "scope", "cut"),
    [
        (NVFP4, (64, 40, 128), ("swizzled", "interleaved"), "warp", (32, 0)),
        (MXFP4, (128, 16, 192), ("plain", "plain"), "warpgroup", None),
        sweep(
            (nv.f4e2m1, nv.f6e3m2, nv.f8e8m0), (32, 32, 64), ("fragment", "fragment"), "warp", None
        ),
        sweep(MXFP8, (48, 24, 160), ("plain", "interleaved"), "warp", (16, 32)),
        sweep(MXFP4, (192, 136, 256), ("swizzled", "interleaved"), "warpgroup", (64, 32)),
        sweep(MXFP8, (256, 32, 128), ("swizzled", "interleaved"), "warpgroup", (128, 0)),
        sweep(NVFP4, (64, 64, 128), ("fragment", "fragment"), "warpgroup", None),
        sweep(NVFP4, (32, 8, 128), ("plain", "plain"), "warp", (16, 32)),
        sweep((nv.f6e2m3, nv.f8e4m3, nv.f8e8m0), (16, 8, 32), ("plain", "plain"), "warp", None),
        sweep((nv.f6e2m3, nv.f4e2m1, None), (64, 16, 64), ("swizzled",), "warpgroup", None),
        sweep((nv.f8e5m2, nv.f6e3m2, None), (16, 8, 32), ("fragment",), "warp", None),
    ],
    ids=str,
)
def test_mma_sync(rng, dtypes, shape, homes, scope, cut):
    skipped = cut[1] * (1 + (dtypes[0] is nv.f4e2m1x2)) if cut else 0
    arrays, shapes, expected = problem(rng, dtypes, shape, "interleaved" in homes, skipped)
    out, grid = np.zeros(shape[:2], np.float32), shape[0] // cut[0] if cut else 1
    block = 32 if scope == "warp" else 128
    run(in_registers, *arrays, out, shapes, homes, scope, cut, grid=grid, block=block)
    assert_array_equal(out, expected)


@nv.kernel
def in_tensor_memory(a, sa, b, sb, out, shapes: nv.Const, skipped: nv.Const = 0):
    blocks, n, rank = nv.cluster_dim.x, shapes[2][0], nv.block_idx.x
    tile_a = in_shared(a[128 * rank :], (128, shapes[0][1]), 32)
    tile_b = in_shared(b[n // blocks * rank :], (n // blocks, shapes[2][1]), 32)
    left = nv.scaled(tile_a, in_shared(sa[rank], (1, *shapes[1][1:])))
    right = nv.scaled(tile_b, in_shared(sb, shapes[3])).T
    acc, done = nv.tensor_memory((128, n), pair=blocks == 2), nv.mbarrier()
    nv.fence_async_proxy()
    nv.sync_cluster()
    if nv.warp_idx == 0 and nv.cluster_rank == 0:
        acc[...] = left[:, skipped : skipped + 32] @ right[skipped : skipped + 32]
        acc += left[:, skipped + 32 :] @ right[skipped + 32 :]
        done.arrive_after_products()
    done.wait(0)
    acc.load().store(out, (128 * rank, 0))


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(
    ("dtypes", "shape", "skipped"),
    [
        (NVFP4, (256, 160, 192), 0),
        (MXFP8, (128, 24, 192), 32),
        sweep(MXFP4, (128, 136, 320), 0),
        sweep(MXFP4, (256, 32, 256), 32),
        sweep(NVFP4, (128, 8, 256), 64),
    ],
    ids=str,
)
def test_tcgen05(rng, dtypes, shape, skipped):
    numbers = skipped * (1 + (dtypes[0] is nv.f4e2m1x2))
    arrays, shapes, expected = problem(rng, dtypes, shape, True, numbers)
    out, blocks = np.zeros(shape[:2], np.float32), shape[0] // 128
    run(in_tensor_memory, *arrays, out, shapes, skipped, grid=blocks, block=128, cluster=blocks)
    assert_array_equal(out, expected)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize("dtypes", [NVFP4, MXFP8], ids=str)
def test_a_in_tensor_memory_and_fp8_that_is_n_major(rng, dtypes):
    def multiply(a, sa, b, sb, out):
        left = nv.tensor_memory(shapes[0], a.dtype)
        left.store(nv.load_fragment(a, (0, 0), shapes[0]))
        is_n_major = b.dtype is not nv.f4e2m1x2
        right = in_shared(b.T, shapes[2][::-1], 32).T if is_n_major else in_shared(b, shapes[2], 32)
        x, y = nv.scaled(left, in_shared(sa, shapes[1])), nv.scaled(right, in_shared(sb, shapes[3]))
        acc, done = nv.tensor_memory((128, 32)), nv.mbarrier()
        nv.fence_async_proxy()
        nv.sync_threads()
        if nv.warp_idx == 0:
            acc[...] = x @ y.T
            done.arrive_after_products()
        done.wait(0)
        acc.load().store(out)

    arrays, shapes, expected = problem(rng, dtypes, (128, 32, 128), True)
    out = np.zeros((128, 32), np.float32)
    run(multiply, *arrays, out, block=128)
    assert_array_equal(out, expected)


@nv.kernel
def one_product(out, dtypes: nv.Const, scope):
    a, b, scales, total = dtypes
    left, right = nv.shared((128, 32), a, swizzle=32), nv.shared((16, 32), b, swizzle=32)
    if scales is not None:
        atoms = nv.shared((1, 1, 2, 256), scales)
        left, right = nv.scaled(left, atoms), nv.scaled(right, atoms)
    if scope == "thread":
        acc = nv.tensor_memory((128, 16), total)
        if nv.warp_idx == 0:
            acc += left @ right.T
    else:
        (nv.accumulator((128, 16), total, scope=scope) + left @ right.T).wait().store(out)


def compiled(dtypes, scope, arch):
    return one_product.compile(np.zeros((128, 16), dtypes[3]), dtypes, scope, arch=arch, block=128)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_row_compiles_or_names_the_target_and_what_it_needs(arch):
    target = ARCHITECTURES[arch]
    for row in INSTRUCTIONS:
        for a, b, total in set(itertools.product(row.inputs[:1], row.inputs[-1:], row.sums)):
            rivals = [r for r in INSTRUCTIONS if r.scope == row.scope and total in r.sums]
            arguments = (a, b, row.scales, total), row.scope, arch
            if any(r.takes(a, b, row.scales) and target.has(r.feature) for r in rivals):
                assert b"ELF" in compiled(*arguments).cubin[:4]
            else:
                with refused(rf"needs sm_\d+.*, and the target is {arch}\b"):
                    compiled(*arguments)


@pytest.mark.parametrize(
    ("dtypes", "scope", "arch", "message"),
    [
        (
            NVFP4,
            "warp",
            "sm_100a",
            "(?s)block_scale.*sm_121a, and the target is sm_100a.*nv.tensor_m",
        ),
        (MXFP8, "warpgroup", "sm_90a", "scales of f8e8m0 needs sm_120a.*the target is sm_90a"),
        (MXFP4, "thread", "sm_120a", "needs sm_100a.*the target is sm_120a"),
        ((nv.f6e2m3, nv.f6e2m3, nv.f8e8m0), "thread", "sm_100a", "f8e4m3 holds every value"),
        ((nv.f4e2m1, nv.f4e2m1, nv.f8e4m3), "warp", "sm_120a", "nv.pack_fp4"),
        ((*NVFP4[:2], None), "warp", "sm_120a", "needs block scales"),
    ],
)
def test_what_a_target_lacks_is_refused(dtypes, scope, arch, message):
    with refused(message):
        compiled((*dtypes, nv.f32), scope, arch)


def tile(*shape, dtype=nv.f8e4m3):
    return nv.shared(shape, dtype)


def mxfp8():
    return nv.scaled(tile(16, 64), tile(16, 2, dtype=nv.f8e8m0))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nv.scaled(tile(16, 64), tile(16, 2)), "take 16x4 scales of f8e4m3.*are 16x2"),
        (lambda: nv.scaled(tile(256, 64), tile(1, 1, 2, 256)), "take 256x4.*are 128x4"),
        (lambda: nv.scaled(tile(16, 64), tile(1, 1, 512)), "interleaved scales of"),
        (lambda: nv.scaled(tile(16, 64), tile(16, 2, dtype=nv.f32)), "of f8e8m0"),
        (lambda: nv.scaled(tile(16, 64), tile(16, 4), (0, 0)), "only interleaved"),
        (lambda: mxfp8() @ mxfp8(), "right operand's blocks do not lie along K"),
        (lambda: mxfp8() @ tile(64, 8), "which has no scales"),
        (lambda: tile(16, 64) @ mxfp8().T, "nv.scaled, or neither"),
        (lambda: mxfp8()[:, 16:48], "may cut through them"),
        (lambda: mxfp8() @ nv.scaled(tile(8, 64), tile(8, 4)).T, "Give both one type"),
    ],
)
def test_mistakes_are_refused(misuse, message):
    def kernel():
        misuse()

    with refused(message):
        run(kernel, block=32)


@pytest.mark.nvdsl_sim
def test_an_origin_is_checked_as_an_index_is():
    def kernel(row):
        nv.scaled(tile(16, 64), tile(1, 1, 2, 256), (row, 0))

    with refused("16 of 128 rows from 120", error=nv.KernelError):
        run(kernel, 120, block=32)
