"""The function that a layer of Transformers calls for its attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional

from nvdsl.ops.huggingface.masks import Mask, Packing, create_mask
from nvdsl.ops.huggingface.patterns import refusal

#: Models pass on every keyword that they get. These have no bearing on attention, or have had it
#: by way of the mask. Any other is refused unless it is None or False.
_HARMLESS = frozenset(
    {
        *("cache_position", "position_ids", "token_type_ids", "seq_idx", "use_cache"),
        *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch", "return_dict"),
        *("output_hidden_states", "output_router_logits", "max_length_q", "max_length_k"),
    }
)
#: It fits an f16, and its square is beyond any model's scores.
_HUGE = 2.0**15


def register(attention: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register("nvdsl", functools.partial(_forward, attention))
    transformers.AttentionMaskInterface.register("nvdsl", create_mask)


def _forward(
    attention: Callable[..., Any],
    /,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    deterministic: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, length, head dim), and gives (batch, length, heads, head dim)."""
    _check_options(query, dropout, options)
    mask = attention_mask
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = Mask(bool(causal) and "lower_right", sliding_window)
    _check_mask(mask, query, key)
    packing = mask.packing
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise refusal("one of cu_seq_lens_q and cu_seq_lens_k alone", "Pass both.")
        if mask.padding is not None or (packing is not None and packing.key_order is not None):
            raise refusal(
                "cu_seq_lens_q beside padding or a static cache", "Pass no mask or cache."
            )
        packing = Packing(cu_seq_lens_q[1:], cu_seq_lens_k[1:])

    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    key, value = key[:, :, : mask.keys], value[:, :, : mask.keys]
    if mask.padding is not None:
        query, key, value = _hiding(mask.padding.to(query.device), query, key, value, scale)
    attend = functools.partial(
        attention,
        causal=mask.causal,
        scale=scale,
        window=mask.window,
        deterministic=bool(deterministic),
    )
    if packing is None:
        return attend(query, key, value).transpose(1, 2).contiguous(), None
    ends, kv_ends, query_order, key_order, result_order = (
        x if x is None else x.to(query.device) for x in packing
    )
    packed = (
        _tokens(x, order).transpose(0, 1)[None]
        for x, order in ((query, query_order), (key, key_order), (value, key_order))
    )
    result = _tokens(attend(*packed, ends=ends, kv_ends=kv_ends), result_order)
    return result.unflatten(0, (query.shape[0], query.shape[2])).contiguous(), None


def _check_options(query: torch.Tensor, dropout: float, options: dict[str, Any]) -> None:
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise refusal(f"the option {name}")
    if dropout:
        raise refusal(
            f"an attention dropout of {dropout}", "Set it to 0 in the config, or call model.eval()."
        )
    if query.dtype.itemsize != 2 and not torch.is_autocast_enabled(query.device.type):
        raise refusal(
            f"a model in {query.dtype}", "Load it with dtype=torch.bfloat16, or use torch.autocast."
        )


def _check_mask(mask: Any, query: torch.Tensor, key: torch.Tensor) -> None:
    if not isinstance(mask, Mask):
        raise refusal(
            "a custom attention_mask",
            'Pass the model a 2D padding mask, or use attn_implementation="eager".',
        )
    sizes = query.shape[0], query.shape[2], key.shape[2]
    if mask.sizes is not None and mask.sizes != sizes:
        raise refusal(f"a mask for a batch, queries and keys of {mask.sizes}, given {sizes}")


def _tokens(x: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    """From (batch, heads, length, head dim) to (tokens, heads, head dim)."""
    x = x.transpose(1, 2).flatten(0, 1)
    return x if order is None else x.index_select(0, order)


def _hiding(
    padding: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> tuple[torch.Tensor, ...]:
    """Adds a feature that gives each padding key a huge negative score, and so no weight."""
    if query.shape[3] >= 256 or scale * _HUGE**2 < 2**10:
        raise refusal(
            f"a sliding window over padding between tokens, at a head dim of {query.shape[3]} "
            f"and a scale of {scale}",
            "Pad each sequence only at its ends.",
        )
    padding = padding[:, None, :, None]
    key, value = key.masked_fill(padding, 0), value.masked_fill(padding, 0)
    feature = (padding * -_HUGE).to(key.dtype).expand(*key.shape[:3], 1)
    return functional.pad(query, (0, 1), value=_HUGE), torch.cat([key, feature], 3), value
