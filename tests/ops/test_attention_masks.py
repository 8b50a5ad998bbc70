"""Windows, packed sequences, the log-sum-exp and wide heads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl.ops.fmha.arguments import masking_of
from nvdsl.ops.fmha.config import HEAD_DIMS
from nvdsl.ops.fmha.interface import attention_with_statistics
from tests.ops.attention_support import check, normal, reference, visible
from tests.ops.support import wide
from tests.sweeps import sweep

CAUSAL = pytest.mark.parametrize("causal", [False, True, "lower_right"])
#: Among them are sequences with no queries, with no keys, and with fewer keys than queries.
ENDS, KV_ENDS = np.array([0, 3, 3, 140, 150, 420]), np.array([2, 9, 20, 70, 70, 400])


def packed(rng, heads, head_dim, head_dim_v, dtype=nv.bf16):
    """NaN lies past the last ends, and in the keys that no query has."""
    q = normal(rng, 1, heads, 427, head_dim, dtype=dtype)
    k, v = (normal(rng, 1, 1, 411, dim, dtype=dtype) for dim in (head_dim, head_dim_v))
    q[:, :, 420:] = np.nan
    for x in k, v:
        x[:, :, np.r_[0:2, 9:20, 400:411]] = np.nan
    return q, k, v


@nv.kernel
def apply_mask(masking, queries: nv.i32, keys: nv.i32, transposed: nv.Const[bool], out, visits):
    mask = masking.of(queries, keys)
    mask = mask.T if transposed else mask
    row = nv.i32(nv.block_idx.x) * 16
    first, last = mask.tiles(row, 16, 8)
    for tile in range(first, last + 1):
        scores = nv.fragment((16, 8), nv.f32, scope="warp")
        mask.applied(scores, row, tile * 8).store(out, (row, tile * 8))
        if nv.lane_idx == 0:
            visits[nv.block_idx.x, tile] = 1 + mask.cuts(row, 16, tile * 8, 8)


@pytest.mark.parametrize("transposed", [sweep(False), True])
@pytest.mark.parametrize(
    ("causal", "window"),
    [sweep(True, None), sweep(False, 9), sweep(True, 1), ("lower_right", 30)],
)
def test_a_mask_visits_what_its_rows_see_and_no_more(causal, window, transposed):
    for queries, keys in (64, 64), (48, 112), (96, 32):
        seen = visible(queries, keys, causal, window)
        seen = seen.T if transposed else seen
        tiles = seen.reshape(len(seen) // 16, 16, -1, 8)
        out, visits = np.full(seen.shape, -np.inf, np.float32), np.zeros(tiles.shape[::2], np.int32)
        masking = masking_of(causal, window, queries, keys)
        apply_mask[len(tiles), 32](masking, queries, keys, transposed, out, visits)
        assert_array_equal(out == 0, seen)
        want = tiles.any((1, 3)) * (2 - tiles.all((1, 3)))
        has_keys = want.any(axis=1)
        assert_array_equal(visits[has_keys], want[has_keys])
        assert_array_equal(visits[~has_keys].sum(axis=1), 2)


@pytest.mark.nvdsl_on()
@pytest.mark.parametrize("dims", [HEAD_DIMS[0], *map(sweep, HEAD_DIMS[1:])], ids=str)
def test_everything_at_once(rng, use_sms, dims):
    use_sms(2)
    options = {"causal": "lower_right", "window": 150, "ends": ENDS, "kv_ends": KV_ENDS}
    check(*packed(rng, 1, *dims), return_lse=True, **options)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
@CAUSAL
def test_packed_sequences(rng, use_sms, causal):
    use_sms(2)
    check(*packed(rng, 2, 64, 64), causal=causal, ends=ENDS, kv_ends=KV_ENDS.astype(np.int32))


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
@CAUSAL
def test_windows(rng, use_sms, causal):
    use_sms(2)
    for queries, keys, window in (400, 400, 1), (400, 400, 129), (70, 530, 200), (450, 100, 33):
        q, (k, v) = normal(rng, 1, 1, queries, 64), normal(rng, 2, 1, 1, keys, 64)
        check(q, k, v, causal=causal, window=window, return_lse=True)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_the_last_query_sees_the_last_key(rng):
    for queries, keys in (1, 300), (130, 257), (200, 3), (3, 0):
        q, (k, v) = normal(rng, 1, 1, queries, 128), normal(rng, 2, 1, 1, keys, 128)
        check(q, k, v, causal="lower_right", return_lse=True)


@pytest.mark.nvdsl_on()
@pytest.mark.parametrize(
    ("head_dim", "head_dim_v", "causal"),
    [sweep(80, 80, True), sweep(192, 128, True), sweep(33, 250, False), sweep(256, 256, True)],
)
def test_wide_heads(rng, use_sms, head_dim, head_dim_v, causal):
    use_sms(1)
    q, k = normal(rng, 2, 1, 1, 270, head_dim)
    check(q, k, normal(rng, 1, 1, 270, head_dim_v), causal=causal)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_statistics_give_back_the_weights_of_huge_scores(rng):
    q, k = ((rng.integers(-3, 4, (1, 1, 150, 64)) * 64.0).astype(nv.f16) for _ in "qk")
    _, lse, (top, log_sum) = attention_with_statistics(q, k, k, True, -0.5, None, None, None)
    scores = np.where(visible(150, 150, True), -wide(q) @ wide(k).mT, -np.inf)
    weights = np.exp2((scores - top[..., None]) * 0.5 * np.log2(np.e) - log_sum[..., None])
    assert_allclose(weights.sum(-1), 1, rtol=1e-5)
    assert_allclose(lse, reference(q, k, k, True, -0.5)[1], rtol=3e-7)
