"""The operators of `paged_attention`. Its gradients are those of `attention`, on gathered keys."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from nvdsl.jit.fast_path import planned
from nvdsl.ops.paged import interface
from nvdsl.ops.pytorch.fmha import attention, attention_backward
from nvdsl.ops.pytorch.library import Gradient, like, operator

_paged_attention = planned(interface.paged_attention)


def _save(context: Any, result: Tensor, *args: Any) -> None:
    context.save_for_backward(*args[:5])
    context.options = args[5:]


def _gradients(context: Any, grad: Tensor) -> tuple[Tensor, ...]:
    needs_caches = any(context.needs_input_grad[1:3])
    found = paged_attention_backward(grad, *context.saved_tensors, *context.options, needs_caches)
    return found if needs_caches else found[:1]


@operator(
    lambda q, k_cache, v_cache, *_: q.new_empty((*q.shape[:-1], *v_cache.shape[-1:])),
    Gradient(_save, _gradients),
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: Number | None = None,
    window: int | None = None,
) -> Tensor:
    return _paged_attention(q, k_cache, v_cache, block_table, lengths, scale, window=window)


def _gradients_like(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return like(q), *(like(cache) if rest[-1] else cache.new_empty(0) for cache in (k, v))


@operator(_gradients_like)
def paged_attention_backward(
    grad: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: Number | None,
    window: int | None,
    cache_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if not (grad.numel() and k_cache.numel() and block_table.numel()):
        return tuple(x.zero_() for x in _gradients_like(grad, q, k_cache, v_cache, cache_gradients))
    block_table, lengths = block_table.to(q.device), lengths.to(q.device)
    slots, kv_ends = _visible_slots(block_table, lengths, k_cache.shape[:2], window)
    k, v = (cache[slots].transpose(0, 1)[None] for cache in (k_cache, v_cache))
    # The heads that share a KV head are the queries of one sequence.
    batch, group = len(q), q.shape[1] // k.shape[1]
    queries, grad = (
        x.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None] for x in (q, grad)
    )
    ends = torch.arange(group, (batch + 1) * group, group, device=q.device)
    options = False, scale, None, ends, kv_ends
    out, _, statistics = attention(queries, k, v, *options)
    dq, dk, dv = attention_backward(grad, None, queries, k, v, out, statistics, *options)

    def scattered(rows: Tensor, cache: Tensor) -> Tensor:
        if not cache_gradients:
            return cache.new_empty(0)
        # Sequences may share a page, so this is a sum.
        sums = cache.new_zeros(cache.shape, dtype=torch.float32)
        return sums.index_put_(slots, rows[0].transpose(0, 1).float(), True).to(cache.dtype)

    dq = dq[0].unflatten(1, (batch, group)).transpose(0, 1).flatten(1, 2).contiguous()
    return dq, scattered(dk, k_cache), scattered(dv, v_cache)


def _visible_slots(
    block_table: Tensor, lengths: Tensor, cache_shape: tuple[int, ...], window: int | None
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The page and the row in it of each key that a query sees, end to end; and their `ends`.

    The host does not know the lengths, so there is room for the longest. The spare keys lie past
    the last end, where they have no effect and a gradient of zero.
    """
    (pages, page_size), (batch, width) = cache_shape, block_table.shape
    most = min(width * page_size, window or width * page_size)
    ends = lengths.long().clamp(max=most).cumsum(0)
    keys = torch.arange(batch * most, device=ends.device)
    sequence = torch.searchsorted(ends, keys, right=True).clamp(max=batch - 1)
    is_spare = keys >= ends[-1]
    position = torch.where(is_spare, keys % most, lengths[sequence] - (ends[sequence] - keys))
    listed = block_table[sequence, position // page_size]
    return (torch.where(is_spare, keys // page_size % pages, listed), position % page_size), ends
