"""Attention's gradients, by whichever main loop the GPU takes, against PyTorch in float64."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.ops.fmha.backward import schedule
from nvdsl.ops.fmha.backward.interface import attention_backward
from nvdsl.ops.fmha.interface import attention_with_statistics
from tests.ops.accuracy import as_tensor, assert_as_accurate

torch = pytest.importorskip("torch")
NAMES = "dq", "dk", "dv"


@pytest.fixture(autouse=True)
def _poisoned_workspaces(monkeypatch):
    """So that an element that nothing writes shows."""
    empty_like = nv.empty_like

    def filled(*arguments):
        array = empty_like(*arguments)
        if array.size:
            nv.view(array).as_numpy().view(np.uint8)[...] = 0xFF
        return array

    monkeypatch.setattr(nv, "empty_like", filled)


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


def visible(queries, keys, causal=False, window=None, ends=None, kv_ends=None):
    mask = np.zeros((queries, keys), bool)
    q_ends = [queries] if ends is None else ends
    k_ends = [keys] if ends is None else ends if kv_ends is None else kv_ends
    for q0, q1, k0, k1 in zip([0, *q_ends], q_ends, [0, *k_ends], k_ends, strict=False):
        behind = np.subtract.outer(np.arange(q1 - q0), np.arange(k1 - k0))
        behind += (k1 - k0) - (q1 - q0) if causal == "lower_right" else 0
        mask[q0:q1, k0:k1] = (abs(behind) < (window or np.inf)) & ((behind >= 0) | (not causal))
    return torch.tensor(mask)


def pytorchs(q, k, v, grad, dtype=None, grad_lse=None, scale=None, **masking):
    """By its fused op, which needs one head dim and one batch. That has no log-sum-exp."""
    leaves = [as_tensor(x, dtype).requires_grad_() for x in (q, k, v)]
    mask, width = visible(q.shape[2], k.shape[2], **masking), max(q.shape[3], v.shape[3])
    scale = q.shape[3] ** -0.5 if scale is None else scale
    a, b, c = (
        torch.nn.functional.pad(x, (0, width - x.shape[3])).expand(len(q), -1, -1, -1)
        for x in leaves
    )
    out = torch.nn.functional.scaled_dot_product_attention(
        a, b, c, mask, scale=scale, enable_gqa=True
    )
    results, grads = [out[..., : v.shape[3]]], [as_tensor(grad, dtype)]
    if grad_lse is not None:
        scores = (a @ b.repeat_interleave(a.shape[1] // b.shape[1], 1).mT).double() * scale
        results.append(scores.masked_fill(~mask, -1e300).logsumexp(-1))
        grads.append(as_tensor(grad_lse, torch.float64))
    return torch.autograd.grad(results, leaves, grads)


def check(*arrays, deterministic=False, **options):
    ours = gradients(*arrays, deterministic=deterministic, **options)
    theirs, exact = (pytorchs(*arrays, dtype, **options) for dtype in (None, torch.float64))
    for each in zip(ours, theirs, exact, NAMES, strict=True):
        assert_as_accurate(*each)
    return ours


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_ragged_lengths(dim, causal):
    check(*inputs(150, 139, dim), causal=causal)


def test_packed_and_deterministic():
    ends, kv_ends = np.array([70, 70, 75, 200, 210]), np.array([140, 150, 150, 290, 300])
    arrays = inputs(220, 310, 40, 24, heads=(4, 2))
    check(*arrays, causal="lower_right", window=100, ends=ends, kv_ends=kv_ends, deterministic=True)
