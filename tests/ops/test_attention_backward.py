"""Attention's gradients, by whichever main loop the GPU takes, against PyTorch in float64."""

import math
import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.ops.fmha.backward import schedule
from nvdsl.ops.fmha.backward.interface import attention_backward
from nvdsl.ops.fmha.interface import attention_with_statistics
from tests.ops.accuracy import as_tensor, assert_as_accurate
from tests.ops.attention_support import sequences, visible
from tests.ops.support import wide
from tests.sweeps import all_but_first, sweep

torch = pytest.importorskip("torch")
F = torch.nn.functional
NAMES = "dq", "dk", "dv"


@pytest.fixture(autouse=True)
def allocated(monkeypatch):
    """The bytes of each new array. It is filled with NaNs, so that what nothing writes shows."""
    sizes, empty_like = [], nv.empty_like

    def filled(*arguments):
        view = nv.view(array := empty_like(*arguments))
        sizes.append(math.prod(view.shape) * view.dtype.itemsize)
        if sizes[-1]:
            view.as_numpy().view(np.uint8)[...] = 0xFF
        return array

    monkeypatch.setattr(nv, "empty_like", filled)
    return sizes


@pytest.fixture
def unsplit(monkeypatch):
    """As with many tiles, where one block sums over all the heads that share its keys."""
    monkeypatch.setattr(schedule, "_SPLIT_ROUNDS", 0)


def inputs(queries, keys, dim=64, dim_v=None, heads=(1, 1), batches=(1, 1), dtype=nv.bf16):
    """q, k, v and the result's gradient."""
    rng, dim_v = np.random.default_rng(queries + keys), dim if dim_v is None else dim_v
    of_q, of_k = (batches[0], heads[0], queries), (batches[1], heads[1], keys)
    shapes = (*of_q, dim), (*of_k, dim), (*of_k, dim_v), (*of_q, dim_v)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def gradients(q, k, v, grad, grad_lse=None, deterministic=False, **options):
    names = "scale", "window", "ends", "kv_ends"
    options = options.pop("causal", False), *map(options.get, names)
    out, _, statistics = attention_with_statistics(q, k, v, *options)
    return attention_backward(grad, grad_lse, q, k, v, out, statistics, *options, deterministic)


def exact(q, k, v, grad, grad_lse, scale, mask):
    """By the definition, since PyTorch's one log-sum-exp fails at huge scores even in float64."""
    q, k, v = leaves = [as_tensor(x, torch.float64).requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * scale).masked_fill(~mask, -1e300)
    results = scores.softmax(-1) * mask @ v, scores.logsumexp(-1)
    return torch.autograd.grad(results, leaves, [torch.tensor(wide(x)) for x in (grad, grad_lse)])


def pytorchs(q, k, v, grad, grad_lse, scale, mask):
    """By its fused op, which needs one head dim and one batch, and has no log-sum-exp."""
    leaves, width = [as_tensor(x).requires_grad_() for x in (q, k, v)], max(q.shape[3], v.shape[3])
    q, k, padded_v = (F.pad(x, (0, width - x.shape[3])).expand(len(q), -1, -1, -1) for x in leaves)
    out = F.scaled_dot_product_attention(q, k, padded_v, mask, scale=scale, enable_gqa=True)
    results, grads = [out[..., : v.shape[3]]], [as_tensor(grad)]
    if grad_lse.any():
        scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
        results.append(scores.masked_fill(~mask, -1e30).logsumexp(-1))
        grads.append(as_tensor(grad_lse))
    return torch.autograd.grad(results, leaves, grads)


def check(q, k, v, grad, grad_lse=None, **options):
    ours = gradients(q, k, v, grad, grad_lse, **options)
    mask = np.zeros((q.shape[2], k.shape[2]), bool)
    for part in sequences(q, k, options.get("ends"), options.get("kv_ends")):
        mask[part] = visible(*mask[part].shape, options.get("causal"), options.get("window"))
    grad_lse = np.zeros(q.shape[:3]) if grad_lse is None else grad_lse
    arguments = (
        q,
        k,
        v,
        grad,
        grad_lse,
        options.get("scale", q.shape[3] ** -0.5),
        torch.tensor(mask),
    )
    for each in zip(ours, pytorchs(*arguments), exact(*arguments), NAMES, strict=True):
        assert_as_accurate(*each)
        assert np.isfinite(wide(each[0])).all()
    return ours


def assert_same(got, want):
    for a, b, name in zip(got, want, NAMES, strict=True):
        assert_array_equal(a.view(np.uint16), b.view(np.uint16), name)


# The default run compiles one kernel, with every option. Most sweeps take the plain one.
def every_option(ends, kv_ends=None, window=100):
    ends, kv_ends = (np.array(x, np.int32) for x in (ends, ends if kv_ends is None else kv_ends))
    options = {"causal": "lower_right", "window": window, "scale": -0.2, "deterministic": True}
    return options | {"ends": ends, "kv_ends": kv_ends}


def narrow_f16(queries, keys):
    return inputs(queries, keys, 40, 24, heads=(2, 1), dtype=nv.f16)


PACKED = every_option([70, 70, 75, 200, 210, 230], [140, 150, 150, 290, 300, 300])


@pytest.mark.sweep
@pytest.mark.parametrize("lengths", [(150, 139), (1, 130), (129, 2), (256, 256)], ids=str)
def test_ragged_lengths(lengths):
    check(*inputs(*lengths))


@pytest.mark.sweep
@pytest.mark.parametrize("kv_batch", [1, 2])
def test_one_block_sums_over_the_heads_and_batches_that_share_its_keys(kv_batch, unsplit):
    check(*inputs(70, 20, heads=(4, 2), batches=(2, kv_batch)))


@pytest.mark.sweep
@pytest.mark.parametrize("kv_batch", [1, 3])
@pytest.mark.parametrize("rounds", [0.03, 0.1, 2])
def test_few_tiles_are_split_into_uneven_parts(kv_batch, rounds, monkeypatch):
    monkeypatch.setattr(schedule, "_SPLIT_ROUNDS", rounds)
    check(*inputs(20, 20, heads=(10, 2), batches=(3, kv_batch)))


def test_packed_sequences_with_every_option():
    """Some are empty, some have no keys or no queries, and rows lie past the last end."""
    q, k, v, grad = arrays = narrow_f16(240, 310)
    dq, dk, dv = clean = check(*arrays, **PACKED)
    assert not any(
        x.any() for x in (dq[:, :, 70:75], dq[:, :, 210:], dk[:, :, 300:], dv[:, :, 300:])
    )

    # NaNs in one sequence, and past the last end, reach no other row.
    for x, other, end in (q, 75, 230), (grad, 75, 230), (k, 150, 300), (v, 150, 300):
        x[:, :, other : other + 50] = x[:, :, end:] = np.nan
    rows, keys = np.r_[:75, 200:240], np.r_[:150, 290:310]
    kept = (
        [x[:, :, at] for x, at in zip(each, (rows, keys, keys), strict=True)]
        for each in (clean, gradients(*arrays, **PACKED))
    )
    assert_same(*kept)


@pytest.mark.sweep
@pytest.mark.parametrize("window", [1, 64, 129])
def test_windows_at_the_edges_of_tiles(window):
    check(*narrow_f16(200, 270), **every_option([200], [270], window))


@pytest.mark.parametrize("seed", [1, sweep(2), sweep(3)])
def test_the_bits_do_not_depend_on_the_order_of_blocks(seed, monkeypatch):
    """The sums of dQ are large and cancel, so that their order shows in 16 bits."""
    q, k, v, grad = narrow_f16(20, 270)
    k[..., :8], q[..., :8] = 30000, 0
    options = every_option([20], [270], window=269)
    want = gradients(q, k, v, grad, **options)
    monkeypatch.setenv("NVDSL_SIM_SEED", str(seed))
    assert_same(gradients(q, k, v, grad, **options), want)


@pytest.mark.parametrize("ends", all_but_first([[20, 10], [-1, 10], [10, 31]]), ids=str)
@pytest.mark.nvdsl_sim
def test_bad_ends_are_an_error(ends):
    q, k, v, grad = narrow_f16(30, 30)
    statistics = np.zeros((2, *q.shape[:3]), np.float32)
    with pytest.raises(nv.KernelError, match="kv_ends"):
        options = every_option([10, 30], ends, window=9)
        attention_backward(grad, None, q, k, v, grad, statistics, **options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dims", "dtype", "options"),
    [
        ((128, 128), nv.bf16, {"causal": True}),
        ((100, 72), nv.f16, {"window": 70, "deterministic": True}),
        ((256, 192), nv.bf16, {"causal": True, "ends": np.array([100, 139])}),
        ((1, 3), nv.f16, {"causal": "lower_right"}),
    ],
    ids=["128", "100", "256", "1"],
)
def test_head_dims_and_masks(dims, dtype, options, unsplit):
    """With vast scores, both passes must get the same bits, whatever instructions they use."""
    for lengths, scale in ((139, 270), dims[0] ** -0.5), ((150, 139), 1e9):
        check(*inputs(*lengths, *dims, heads=(2, 1), dtype=dtype), scale=scale, **options)


#: What q, k, v and the result's gradient are multiplied by, and the scale.
EXTREMES = {
    "huge scores": (30, 30, 1, 1, None),
    "vast scores": (1e6, 1e6, 1, 1, None),
    "huge scale": (1, 1, 1, 1, 1e20),
    "peaked": (3, 3, 1, 1, None),
    "no scale": (1, 1, 1, 1, 0.0),
    "constant rows": (0, 1, 1, 1, None),
    "huge values": (1, 1, 1e18, 1e17, None),
    "tiny values": (1, 1, 1e-15, 1e-15, None),
    "tiny inputs, huge scale": (1e-15, 1e-15, 1, 1, 1e29),
    "huge inputs, tiny scale": (1e15, 1e15, 1, 1, 1e-31),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_inputs(name):
    *factors, scale = EXTREMES[name]
    arrays = [(wide(x) * by).astype(x.dtype) for x, by in zip(inputs(60, 90), factors, strict=True)]
    check(*arrays, scale=1 / 8 if scale is None else scale)


@pytest.mark.parametrize("offset", [-1e4, sweep(1e4)])
def test_scores_that_are_huge_and_close_together(offset):
    """Only some rows are so, and their tile also holds ordinary ones."""
    q, k, v, grad = narrow_f16(70, 90)
    q[..., 0], k[..., 0] = 0, 8
    q[:, :, 5::7, 0] = offset
    check(q, k, v, grad, **every_option([70], [90], window=80))


@pytest.mark.sweep
@pytest.mark.parametrize("by", [2e-3, 50])
def test_the_ends_of_f16s_range(by):
    q, k, v, grad = narrow_f16(50, 130)
    check(q, k, v * by, grad * by, **every_option([50], [130]))


@pytest.mark.sweep
@pytest.mark.parametrize("lengths", [(3, 3000), (3000, 3)], ids=str)
def test_long_sums_of_one_sign(lengths):
    check(*(abs(x) for x in inputs(*lengths)))


@pytest.mark.sweep
def test_the_gradient_of_the_log_sum_exp():
    """A row with no key has an lse of -inf, whose gradient may well be NaN."""
    arrays, options = narrow_f16(50, 30), every_option([50], [30], window=20)
    grad_lse = np.random.default_rng(0).standard_normal((50, 2, 1), np.float32).T
    want = check(*arrays, grad_lse=grad_lse, **options)
    grad_lse[..., :20] = np.nan
    assert_same(gradients(*arrays, grad_lse, **options), want)


@pytest.mark.sweep
def test_any_strides(unsplit):
    q, k, v, _ = inputs(20, 30, heads=(2, 2), batches=(2, 2))
    grad = np.broadcast_to(np.array(0.5, q.dtype), q.shape)
    heads_inside = q.swapaxes(1, 2).copy().swapaxes(1, 2)
    got = gradients(heads_inside, k[:, :, ::-1].copy()[:, :, ::-1], v.mT.copy().mT, grad)
    assert_same(got, check(q, k, v, grad.copy()))
    assert all(x.flags.c_contiguous for x in got)


@pytest.mark.parametrize(
    "shape",
    [{"queries": 0}, {"keys": 0}, {"batches": (0, 1)}, {"heads": (0, 2)}],
    ids=str,
)
def test_empty_arrays(shape):
    q, k, v, grad = inputs(**{"queries": 3, "keys": 5} | shape)
    statistics = np.zeros((2, *q.shape[:3]), np.float32)
    results = attention_backward(grad, None, q, k, v, grad, statistics)
    for got, x in zip(results, (q, k, v), strict=True):
        assert got.shape == x.shape and not wide(got).any()


@pytest.mark.sweep
def test_values_of_no_columns_leave_the_gradient_of_the_log_sum_exp():
    check(*inputs(20, 30, dim_v=0), grad_lse=np.ones((1, 1, 20), np.float32))


@pytest.mark.sweep
def test_memory_is_linear_in_the_length(allocated):
    """With 64 columns, an f32 dQ takes as much as two results."""
    for length in 128, 384:
        q, k, v, grad = inputs(length, length)
        out, _, statistics = attention_with_statistics(q, k, v, False, None, None, None, None)
        allocated.clear()
        attention_backward(grad, None, q, k, v, out, statistics)
        assert 3 * q.nbytes < sum(allocated) < 5.2 * q.nbytes


@pytest.mark.parametrize("name", ["grad", "grad_lse", "out", "statistics"])
def test_a_wrong_array_is_refused_by_name(name):
    q, k, v, grad = inputs(4, 4)
    rows = np.zeros((2, 1, 1, 4), np.float32)
    good = {"grad": grad, "grad_lse": rows[0], "out": grad, "statistics": rows}
    for wrong in good[name][..., :3], good[name].astype(np.float64):
        with pytest.raises(nv.ArgumentError, match=f"{name} has"):
            attention_backward(q=q, k=k, v=v, **good | {name: wrong})


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200")
def test_packed_rows_that_are_not_whole_vectors():
    q, k, v, grad = np.random.default_rng(0).standard_normal((4, 1, 1, 40, 100)).astype(nv.f16)
    check(q, k, v, grad, ends=np.array([15, 40]))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(int(os.environ.get("NVDSL_TEST_ATTENTION_SEEDS", 5))))
def test_random_mixtures_of_options(seed):
    """Each is a compile of its own, of both passes, and any of them could spill."""
    pick = random.Random(f"{seed} {nv.device_info().name}").choice
    dim = pick([33, 64, 72, 100, 128, 128, 192, 250, 256])
    queries, keys = pick([(70, 70), (37, 150), (140, 45)])
    options = {"causal": pick([False, True, "lower_right"]), "window": pick([None, 20])}
    options |= {"deterministic": pick([False, True]), "scale": pick([0.1, 0.1, -0.1])}
    if pick([False, True]):
        options |= {"ends": np.array([9, queries - 2]), "kv_ends": np.array([30, keys])}
    dim_v, heads, dtype = pick([dim, dim, 7, 128]), pick([(1, 1), (2, 1)]), pick([nv.f16, nv.bf16])
    check(*inputs(queries, keys, dim, dim_v, heads, dtype=dtype), **options)
