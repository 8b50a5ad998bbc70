import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.fmha import interface
from nvdsl.ops.fmha.arguments import Arguments
from nvdsl.ops.fmha.config import Problem
from nvdsl.ops.fmha.tile_scheduler import DenseScheduler
from tests.ops.attention_support import check, normal, reference
from tests.ops.support import opcodes, wide
from tests.sweeps import sweep


def cases(usual, *axes):
    """Every combination, of which only the `usual` ones run without --sweeps."""
    return [case if case in usual else sweep(*case) for case in itertools.product(*axes)]


@pytest.mark.nvdsl_on()
@pytest.mark.parametrize(("width", "length"), [(64, 70), sweep(128, 139)])
def test_each_gpu_with_several_tiles_a_block(rng, use_sms, width, length):
    use_sms(1)
    q = normal(rng, 1, 2, length, width, dtype=nv.bf16)
    check(q, *normal(rng, 2, 1, 1, length, width, dtype=nv.bf16), causal=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [nv.f16, nv.bf16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("width", [64, 128])
def test_every_configuration_with_several_tiles_a_block(rng, use_sms, width, causal, dtype):
    use_sms(2)
    q = normal(rng, 1, 3, 403, width, dtype=dtype)
    check(q, *normal(rng, 2, 1, 1, 403, width, dtype=dtype), causal=causal)


@pytest.mark.nvdsl_on("b200")
@pytest.mark.parametrize(
    ("dtype", "rise"), cases([(nv.bf16, 5)], [nv.f16, nv.bf16], [5, 7.9, 20, 2**40]), ids=str
)
def test_scores_that_rise_from_step_to_step(rng, dtype, rise):
    """Exponents rise by up to `rise` with each tile of keys, in every other warp's rows."""
    q, k = np.zeros((2, 1, 1, 384, 64), dtype)
    q[..., 0] = rng.integers(1, 5, 384) / 4 * (np.arange(384) // 32 % 2)
    k[..., 0] = 2 - np.arange(384) // 128
    check(q, k, normal(rng, *k.shape, dtype=dtype), causal=True, scale=rise * np.log(2))


@pytest.mark.nvdsl_on("b200")
def test_every_column_passes_on_a_nan_and_hides_what_is_masked(rng):
    """Some columns' exponentials are a polynomial's."""
    q, k, v = normal(rng, 3, 1, 2, 16, 64, dtype=nv.bf16)
    v[0, 0, 15], k[0, 1, 15] = 2.0**126, np.nan
    got = ops.attention(q, k, v, causal=True)
    want, _ = reference(*(x[:, :, :15] for x in (q, k, v)), causal=True)
    assert_allclose(wide(got[:, :, :15]), want, rtol=1.6e-2, atol=1.6e-2)
    assert np.isnan(wide(got[0, 1, 15])).all()


def test_a_tile_of_nan_does_not_reach_the_next(rng, use_sms):
    use_sms(2)
    q, k, v = normal(rng, 3, 1, 6, 5, 64)
    k[:, 0], v[:, 1] = np.nan, np.inf
    got = ops.attention(q, k, v)
    assert not np.isfinite(got[:, :2]).any()
    assert_allclose(got[:, 2:], reference(q[:, 2:], k[:, 2:], v[:, 2:])[0], atol=2e-3)


@nv.kernel
def record_tiles(tiles, takers, counts):
    def take(*work):
        takers[work[:3]] = nv.i32(nv.block_idx.x)
        nv.atomic_add(counts, work[:3], 1)

    tiles.for_each_tile(take)


@pytest.mark.parametrize("shape", [(4, 16, 64), (64, 32, 3), (3, 7, 40), (1, 5, 209), (7, 131, 1)])
def test_the_causal_schedule_deals_each_tile_once_and_evenly(shape):
    takers, counts = (np.zeros(shape, np.int32) for _ in range(2))
    record_tiles[132, 1](DenseScheduler.of(shape, 0, 1, 132, True), takers, counts)
    assert_array_equal(counts, 1)
    work = np.bincount(takers.ravel(), np.resize(np.arange(shape[2]) + 1, takers.size))
    # No block is late by more than a quarter of the longest tile.
    assert work.max() - work.mean() <= shape[2] / 4 + 1


@pytest.mark.parametrize("shape", [(2, 16, 64), (1, 32, 137), (3, 7, 40)])
def test_the_schedule_of_a_window_deals_each_tile_once_and_evenly(shape):
    takers, counts = (np.zeros(shape, np.int32) for _ in range(2))
    record_tiles[132, 1](DenseScheduler.of(shape, 0, 1, 132, True, True), takers, counts)
    assert_array_equal(counts, 1)
    steps = np.minimum(np.arange(shape[2]), 20) + 1
    work = np.bincount(takers.ravel(), np.resize(steps, takers.size))
    assert work.max() - work.mean() <= steps.max() / 2


@nv.kernel
def record_blocks(tiles, takers):
    def take(*work):
        takers[work[:3]] = nv.i32(nv.block_idx.x)

    tiles.for_tile_of_block(take)


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_for_each_tile_takes_each_once_and_ends_on_the_shortest(causal):
    takers = np.full((3, 7, 10), -1, np.int32)
    record_blocks[takers.size, 1](DenseScheduler.of(takers.shape, 0, 1, 8, causal), takers)
    assert_array_equal(np.sort(takers, axis=None), np.arange(takers.size))
    assert (np.diff(takers) < 0).all()
    assert not causal or takers[-1, -2:, 0].tolist() == [takers.size - 2, takers.size - 1]


@pytest.mark.parametrize("width", [64, sweep(128)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (257, 3), (128, 129), (193, 176)])
def test_any_lengths(rng, width, causal, queries, keys):
    check(normal(rng, 1, 1, queries, width), *normal(rng, 2, 1, 1, keys, width), causal=causal)


def test_grouped_heads_in_a_projections_layout(rng):
    q, k, v = (normal(rng, 2, 37, heads, 64).transpose(0, 2, 1, 3) for heads in (6, 2, 2))
    check(q, k, v, causal=True)


def test_other_widths_and_unaligned_views(rng):
    check(*normal(rng, 2, 1, 2, 20, 38)[..., 1:], normal(rng, 1, 2, 20, 13))


@pytest.mark.sweep
@pytest.mark.parametrize("width", [1, 101])
def test_one_row_of_an_odd_width_takes_the_usual_copies(rng, launched, width):
    check(*(normal(rng, 1, 1, 1, width) for _ in "qkv"))
    assert re.search("LDGSTS|UTMALDG", launched[0].sass)


@pytest.mark.parametrize("scale", [0.0, sweep(-0.3), 4.0])
def test_any_scale(rng, scale):
    check(*normal(rng, 3, 1, 1, 150, 64), causal=True, scale=scale)


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [
        *((nv.f16, size, None) for size in (2**9, 2**12, 2**13)),
        *((nv.f16, 1, scale) for scale in (3e6, 1e12, 1e36)),
        sweep(nv.f16, 1, -1e12),
        *((nv.bf16, 2**58, scale) for scale in (None, 0.0, 1e-36)),
        sweep(nv.bf16, 2**58, -1.0),
        sweep(nv.bf16, 2**-66, 3e38),
    ],
    ids=str,
)
def test_extreme_scores(rng, dtype, size, scale):
    """Whole numbers times a power of two make the scores exact, and leave ties among them."""
    q, k = ((rng.integers(-3, 4, (1, 1, 150, 64)) * float(size)).astype(dtype) for _ in "qk")
    check(q, k, normal(rng, 1, 1, 150, 64, dtype=dtype), causal=True, scale=scale)


@pytest.mark.parametrize("scale", [0.0, 1e5, 3e6])
def test_the_mean_of_the_largest_values_is_finite(rng, scale):
    v = np.full((1, 1, 1, 64), 2.0**126).astype(nv.bf16).repeat(3, axis=2)
    got = ops.attention(
        normal(rng, 1, 1, 64, 64, dtype=nv.bf16),
        normal(rng, *v.shape, dtype=nv.bf16),
        v,
        True,
        scale,
    )
    assert_allclose(wide(got), 2.0**126, rtol=2**-7)


def test_no_keys_give_zeros(rng):
    assert_array_equal(ops.attention(normal(rng, 1, 1, 5, 64), *normal(rng, 2, 1, 1, 0, 64)), 0)


def test_it_is_pytorchs_attention(rng):
    torch = pytest.importorskip("torch")
    q, k, v = (
        torch.from_numpy(normal(rng, 1, heads, n, 64)) for heads, n in [(4, 9), *[(2, 14)] * 2]
    )
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, scale=0.2, enable_gqa=True
    )
    got = ops.attention(q, k, v, causal=True, scale=0.2)
    torch.testing.assert_close(got, want.half(), rtol=2e-3, atol=2e-3)


@pytest.mark.nvdsl_on("h100")
def test_the_exponentials_overlap_a_product(rng, launched):
    """The scores are waited for alone, and the values' product only after half the exponentials."""
    check(*normal(rng, 3, 1, 1, 8, 128, dtype=nv.bf16), causal=True)
    steps = "".join(re.findall(r"HGMMA|DEPBAR|EX2", " ".join(opcodes(launched[0]))))
    assert "HGMMA" * 16 + "DEPBAR" + "EX2" * 32 in steps
    # Descriptors that ptxas cannot keep in uniform registers cost a move for each product.
    products = re.search(r"HGMMA.*HGMMA", " ".join(opcodes(launched[0])))[0]
    assert products.count("R2UR") < 8


@pytest.mark.sweep
@pytest.mark.nvdsl_on("h100")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("width", "scale"), [(64, 0.1), (128, 0.1), (96, 0.1), (101, -0.1)])
@pytest.mark.parametrize(
    ("name", "native"),
    [
        *((name, "HMMA") for name in ("sm_80", "sm_86", "sm_89", "sm_120a", "sm_121a")),
        ("sm_90a", "HGMMA"),
        *((name, "UTCHMMA") for name in ("sm_100a", "sm_103a")),
    ],
)
def test_every_chips_products_are_native_with_no_spill(name, native, width, scale, causal):
    arch, x = nv.Architecture.of(name), nv.view(np.zeros((1, 1, 8, 128), nv.f16)[..., :width])
    out = nv.view(np.zeros((1, 1, 8, -(-width // 8) * 8), nv.f16))
    arguments = Arguments.checked(x, x, x, causal, scale)
    main_loop, _, call = interface.kernel_call(x, arguments, out, None, 2, arch)
    config = call[-1]
    kernel = main_loop.flash_attention.compile(*call, block=config.threads, arch=name)
    assert {op.partition(".")[0] for op in opcodes(kernel) if "MMA" in op} == {native}
    assert kernel.resources.stack_bytes == 0 and "Performance Loss" not in kernel.log
    shared_bytes = kernel.resources.shared_bytes + arch.reserved_shared_bytes
    assert config.blocks_per_sm * shared_bytes <= arch.shared_bytes_per_sm


def test_a_gpu_without_such_tensor_cores_is_named():
    with pytest.raises(nv.CompileError, match=r"mma\.sync, which sm_75 lacks"):
        interface.main_loop_for(nv.Architecture.of("sm_75"), Problem(64, 64))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(4, 64)] * 3, "batch, heads, length, head dim"),
        ([(1, 3, 4, 64), *[(1, 2, 4, 64)] * 2], "multiple"),
        ([(1, 1, 4, 257)] * 3, "head dim from 1 to 256"),
        ([(1, 1, 4, 64), (1, 1, 4, 64), (1, 1, 5, 64)], "length of v"),
    ],
)
def test_mistakes_are_named(shapes, words):
    with pytest.raises(nv.ArgumentError, match=words):
        ops.attention(*(np.zeros(shape, np.float16) for shape in shapes))
