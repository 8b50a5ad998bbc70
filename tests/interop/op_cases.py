"""Each op on small tensors, beside the same in PyTorch's own ops. It needs PyTorch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from nvdsl import ops


class Case(NamedTuple):
    call: Callable
    reference: Callable
    #: For a length of n: the shape of each float input, and the values of each array of indices.
    layout: Callable
    is_row_op: bool = False

    def inputs(self, device, n=24, dtype=torch.float16):
        return [
            torch.randn(each, dtype=dtype, device=device, requires_grad=True)
            if isinstance(each, tuple)
            else torch.tensor(each, dtype=torch.int32, device=device)
            for each in self.layout(n)
        ]

    def autocast_type(self, device, inputs):
        """What PyTorch's like op gives under autocast to f16."""
        with torch.no_grad(), torch.autocast(device, torch.float16):
            return self.reference(*inputs).dtype if self.is_row_op else torch.float16

    def check(self, inputs, result, grad=None, gradients=None):
        """Holds a result, and the gradients that autograd gives for it, to those of float64."""
        wide = [
            x.detach().double().requires_grad_() if x.is_floating_point() else x for x in inputs
        ]
        assert_close(result, want := self.reference(*wide))
        if pairs := [(x, w) for x, w in zip(inputs, wide, strict=True) if x.requires_grad]:
            ours, theirs = zip(*pairs, strict=True)
            grad = torch.randn_like(result) if grad is None else grad
            gradients = gradients or torch.autograd.grad(result, ours, grad)
            wanted = torch.autograd.grad(want, theirs, grad.double())
            for got, each in zip(gradients, wanted, strict=True):
                assert_close(got, each)


class Operators(TorchDispatchMode):
    """The calls of `torch.ops.nvdsl`."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "nvdsl":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def assert_close(got, want):
    """To two units in the last place of f16, at the largest value. The ops' tests are finer."""
    torch.testing.assert_close(got.double(), want, rtol=0, atol=2e-3 * want.abs().max().item())


def grouped_matmul(a, b, ends):
    spans = itertools.pairwise([0, *ends.tolist()])
    rows = torch.cat([a[start:end] @ w for (start, end), w in zip(spans, b, strict=True)])
    return F.pad(rows, (0, 0, 0, len(a) - len(rows)))


def attention(q, k, v, visible, scale=None):
    """The result and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def with_lse(out, lse):
    return out + lse[..., None].to(out.dtype)


def packed_attention(q, k, v, ends, kv_ends):
    """With a window of 7, aligned to the lower right, and a scale of 0.3."""
    visible = torch.zeros(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    spans = (itertools.pairwise([0, *each.tolist()]) for each in (ends, kv_ends))
    for rows, columns in zip(*spans, strict=True):
        block = visible[slice(*rows), slice(*columns)]
        diagonal = block.shape[1] - block.shape[0]
        block[:] = torch.ones_like(block).tril(diagonal).triu(diagonal - 6)
    return with_lse(*attention(q, k, v, visible, 0.3))


def our_packed_attention(q, k, v, ends, kv_ends):
    options = {"window": 7, "ends": ends, "kv_ends": kv_ends, "return_lse": True}
    return with_lse(*ops.attention(q, k, v, "lower_right", 0.3, **options))


def paged_attention(q, k_cache, v_cache, block_table, lengths, window=None):
    rows, page_size = [], k_cache.shape[1]
    for query, pages, length in zip(q, block_table, lengths.tolist(), strict=True):
        at = torch.arange(length, device=q.device)[-(window or length) :]
        k, v = (
            x[pages[at // page_size], at % page_size].transpose(0, 1) for x in (k_cache, v_cache)
        )
        rows.append(attention(query[:, None], k, v, at >= 0)[0][:, 0])
    return torch.stack(rows)


CASES = {
    "matmul": Case(lambda x, w: ops.matmul(x, w.T), F.linear, lambda n: [(2, n, 32), (16, 32)]),
    "grouped_matmul": Case(
        ops.grouped_matmul, grouped_matmul, lambda n: [(n, 32), (3, 32, 16), [5, 5, n - 2]]
    ),
    "attention": Case(
        lambda q, k, v: ops.attention(q, k, v, causal=True),
        causal_attention,
        lambda n: [(1, 2, n, 32), (1, 1, n, 32), (1, 1, n, 16)],
    ),
    "packed attention": Case(
        our_packed_attention,
        packed_attention,
        lambda n: [(1, 2, n, 32), *[(1, 1, 2 * n, 32)] * 2, [5, n], [9, 2 * n]],
    ),
    # Page 3 is shared, and the table has rubbish past each length.
    "paged_attention": Case(
        ops.paged_attention,
        paged_attention,
        lambda n: [
            *((4, 4, 32), (n, 16, 2, 32), (n, 16, 2, 32)),
            *([[3, 9, 1], [-7, 999, 0], [3, 20, -1], [5, 2**30, 0]], [41, 0, 17, 1]),
        ],
    ),
    "softmax": Case(ops.softmax, lambda x: x.softmax(-1), lambda n: [(n, 40)], is_row_op=True),
    "rms_norm": Case(
        lambda x, w: ops.rms_norm(x, w, 0.25),
        lambda x, w: F.rms_norm(x, w.shape, w, 0.25),
        lambda n: [(n, 40), (40,)],
        is_row_op=True,
    ),
}
