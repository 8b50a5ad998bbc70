"""Windows, packed sequences, the log-sum-exp and wide heads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.common.ends import Ends
from nvdsl.ops.fmha.arguments import masking_of
from nvdsl.ops.fmha.config import HEAD_DIMS, Config
from nvdsl.ops.fmha.interface import attention_with_statistics
from nvdsl.ops.fmha.packed_scheduler import PackedScheduler
from tests.ops.accuracy import as_tensor, assert_as_accurate
from tests.ops.attention_support import check, normal, reference, visible
from tests.ops.support import wide
from tests.sweeps import sweep

CAUSAL = pytest.mark.parametrize("causal", [False, True, "lower_right"])
#: Among them are sequences with no queries, with no keys, and with fewer keys than queries.
ENDS, KV_ENDS = np.array([0, 3, 3, 140, 150, 420]), np.array([2, 9, 20, 70, 70, 400])
EVERYTHING = {
    "causal": "lower_right",
    "window": 150,
    "ends": ENDS,
    "kv_ends": KV_ENDS,
    "return_lse": True,
}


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


@pytest.mark.nvdsl_on("h100", "a100")
def test_everything_at_once(rng, use_sms):
    use_sms(2)
    check(*packed(rng, 1, 64, 64), **EVERYTHING)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
@pytest.mark.parametrize("dims", HEAD_DIMS, ids=str)
def test_everything_at_each_head_dim(rng, use_sms, dims):
    use_sms(2)
    check(*packed(rng, 1, *dims), **EVERYTHING)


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
@pytest.mark.nvdsl_on("h100", "b200", "rtx5090")
def test_a_window_whose_tiles_are_rotated(rng, use_sms, monkeypatch):
    use_sms(3)
    monkeypatch.setattr("nvdsl.ops.fmha.tile_scheduler._FEWEST_ROTATED", 1)
    check(*normal(rng, 3, 2, 1, 300, 128), causal=True, window=100)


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


def test_the_widest_head(rng):
    check(*normal(rng, 3, 1, 1, 90, 256, dtype=nv.bf16), causal=True)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_the_widest_head_with_its_log_sum_exp(rng):
    check(*normal(rng, 3, 1, 1, 90, 256, dtype=nv.bf16), causal=True, return_lse=True)


def _extreme(rng, kind, dtype):
    q, k, v = rng.standard_normal((3, 1, 1, 1500 if kind == "long sums" else 200, 64))
    largest, least = (2.0**13, 2.0**-14) if dtype is nv.f16 else (2.0**120, 2.0**-100)
    arrays = {
        "ordinary": (q, k, v),
        "huge scores": (q * 40, k * 40, v),
        "huge values": (q, k, v * largest),
        "tiny values": (q * least, k, v * least),
        "constant rows": (q * 0 + 3, k * 0 + 3, v * 0 + 0.3),
        "long sums": (q / 8, k, v + 5),
    }[kind]
    return [x.astype(np.float32).astype(dtype) for x in (arrays[0][:, :, -70:], *arrays[1:])]


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
@pytest.mark.parametrize("dtype", [nv.f16, nv.bf16], ids=str)
@pytest.mark.parametrize(
    "kind", ["ordinary", "huge scores", "huge values", "tiny values", "constant rows", "long sums"]
)
def test_it_is_as_accurate_as_pytorch(rng, kind, dtype):
    torch = pytest.importorskip("torch")
    q, k, v = _extreme(rng, kind, dtype)
    options = {"causal": "lower_right", "window": k.shape[2] - 40}
    tensors = [as_tensor(x) for x in (q, k, v)]
    seen = visible(q.shape[2], k.shape[2], **options)
    bias = as_tensor(np.where(seen, 0, -np.inf), tensors[0].dtype)
    theirs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, attn_mask=bias)
    ours = ops.attention(q, k, v, return_lse=True, **options)
    for each in zip(ours, theirs, reference(q, k, v, **options), ("out", "lse"), strict=True):
        assert_as_accurate(*each)


@pytest.mark.parametrize("ends", [[], [0], [0, 0, 5]], ids=str)
def test_rows_past_the_last_end_are_zeros(rng, ends):
    q, k, v = normal(rng, 3, 1, 2, 9, 64, dtype=nv.bf16)
    ends = np.array(ends, np.int64)
    check(q, k, v, **EVERYTHING | {"window": 3, "ends": ends, "kv_ends": ends})


@pytest.mark.sweep
def test_values_of_no_columns_still_have_a_log_sum_exp(rng):
    check(*normal(rng, 2, 1, 1, 9, 64), normal(rng, 1, 1, 9, 0), return_lse=True)


@nv.kernel
def record_tiles(tiles, takers, counts):
    def take(batch, head, q_tile, sequence):
        at = head, sequence.q_start // 128 + q_tile
        takers[at] = nv.i32(nv.block_idx.x)
        nv.atomic_add(counts, at, 1)

    tiles.for_each_tile(take)


@pytest.mark.parametrize(
    "lengths", [[16] * 8, [1, 24, 0, 5, 11, 32, 1, 18, 7, 12, 1, 22], [3, 50, 9, 31] * 4], ids=len
)
def test_packed_tiles_are_dealt_once_and_evenly(lengths):
    """Lengths are in tiles. Under a causal mask, tile i of a sequence takes i + 1 steps."""
    heads, ends = 16, np.cumsum(lengths) * 128
    takers, counts = np.zeros((2, heads, sum(lengths)), np.int32)
    checked = Ends.checked(ends, "ends", int(ends[-1]))
    masking, config = masking_of(True, None, 0, 0), Config(128, 128, 128, 128, 2, 384)
    tiles = PackedScheduler.of(ends, checked, checked, heads, masking, config)
    record_tiles[132, 1](tiles, takers, counts)
    assert_array_equal(counts, 1)
    steps = np.concatenate([np.arange(n) + 1 for n in lengths])
    work = np.bincount(takers.ravel(), np.tile(steps, heads))
    assert work.max() <= 1.04 * work.mean()


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
def test_the_table_of_two_ends_of_int64_spills_nothing(launched):
    ends = [Ends.checked(x.astype(np.int64), "ends", 420) for x in (ENDS, KV_ENDS)]
    masking, config = masking_of(False, None, 0, 0), Config(128, 128, 128, 128, 2, 384)
    PackedScheduler.of(ENDS, *ends, 1, masking, config._replace(is_persistent=False))
    assert " 0 bytes spill stores" in launched[0].log


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"causal": "upper_left"}, "causal is not"),
        ({"causal": np.ones((4, 4), bool)}, "causal is not"),
        *(({"window": window}, "window is") for window in (0, -1, 2.0, True, (3, 0))),
        ({"return_lse": "yes"}, "return_lse is a str"),
        ({"deterministic": None}, "deterministic is"),
        ({"ends": np.array([4.0])}, "ends has elements of float64"),
        ({"ends": np.array([[4]])}, "ends has shape"),
        ({"ends": [4]}, "ends"),
        ({"kv_ends": np.array([4])}, "kv_ends is given without ends"),
        ({"ends": np.array([4]), "kv_ends": np.array([1, 4])}, "kv_ends has 2"),
        ({"ends": np.array([4]), "q": np.zeros((2, 1, 4, 8), nv.f16)}, "q has a batch of 2"),
        ({"q": np.broadcast_to(np.float16(0), (1, 1, 2**30, 8))}, "lengths of at most"),
    ],
)
def test_what_the_host_can_know_is_named(options, words):
    with pytest.raises(nv.ArgumentError, match=words):
        ops.attention(**dict.fromkeys("qkv", np.zeros((1, 1, 4, 8), nv.f16)) | options)


@pytest.mark.parametrize("name", ["ends", "kv_ends"])
@pytest.mark.parametrize("bad", [[5, 3], [-1, 4], [4, 10], [4, 2**32 + 5]], ids=str)
@pytest.mark.nvdsl_sim
def test_bad_ends_are_named_and_nothing_is_written(rng, name, bad):
    q, k, v, out = normal(rng, 4, 1, 1, 9, 64, dtype=nv.bf16)
    before, good = out.copy(), np.array([4, 9])
    options = EVERYTHING | {"window": 3, "ends": good, "kv_ends": good, name: np.array(bad)}
    with pytest.raises(nv.KernelError, match=rf"\b{name} decreases"):
        ops.attention(q, k, v, out=out, **options)
    assert_array_equal(out, before)
