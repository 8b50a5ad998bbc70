"""Turns a pattern, a padding mask and a cache's sizes into arguments for `attention`.

A model does this once for all its layers. As with Transformers' own back ends, the host looks at
the padding to skip work, but not while it compiles or captures a graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.nn import functional
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from nvdsl.ops.huggingface.patterns import pattern_of, refusal

_OWN_ATTENTION = "a model that reads or changes the attention mask itself"


class Packing(NamedTuple):
    """Lays a batch's sequences end to end."""

    ends: torch.Tensor
    kv_ends: torch.Tensor
    #: Permutations of the batch's tokens: two that move the padding last, and one that undoes the
    #: first. With no padding there are none.
    query_order: torch.Tensor | None = None
    key_order: torch.Tensor | None = None
    result_order: torch.Tensor | None = None


class Mask:
    """What the layers get as their `attention_mask`.

    It is neither a tensor nor None, so that a model with attention of its own cannot misread it.
    """

    #: With a static cache `generate` makes the masks, and the model passes on any that is not 2D.
    ndim = 4

    def __init__(
        self,
        causal: bool | str,
        window: int | None,
        sizes: tuple[int, int, int] | None = None,
        keys: int | None = None,
    ) -> None:
        self.causal, self.window = causal, window
        #: The batch, queries and keys that it is for, unless it fits any.
        self.sizes = sizes
        #: The keys from here on are a static cache's empty slots.
        self.keys = keys
        self.packing: Packing | None = None
        #: Where padding cannot be packed away, which keys are padding: (batch, keys).
        self.padding: torch.Tensor | None = None

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise refusal(_OWN_ATTENTION)

    def __getitem__(self, _: Any) -> NoReturn:
        raise refusal(_OWN_ATTENTION)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(refusal(f"{_OWN_ATTENTION}, as by .{name}")))


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """The function for `AttentionMaskInterface`. An offset is a first query's or key's position."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if use_vmap:
        raise refusal("a mask overlay (and_mask_function or or_mask_function)")
    if attention_mask is not None and attention_mask.ndim != 2:
        raise refusal(f"a {attention_mask.ndim}D attention_mask", "Pass a 2D padding mask.")
    causal, window, sequence_ids = pattern_of(mask_function)
    if not causal and window is None and attention_mask is None and sequence_ids is None:
        return Mask(False, None)

    # A causal mask uses the keys up to its last query. A static cache counts them on the device.
    used = q_offset + q_length - kv_offset if causal or window else kv_length
    # This is how `generate` asks for a compiled step's mask, whose shapes must not change.
    is_compiled_step = causal and q_length == 1 and not allow_is_causal_skip
    is_counted = not (is_compiled_step or (isinstance(used, torch.Tensor) and is_tracing(used)))
    if isinstance(used, torch.Tensor) and is_counted:
        used = int(used)
    keys = used if is_counted else kv_length
    if causal and not q_length <= keys <= kv_length:
        raise refusal("a causal mask whose queries are not among its keys")
    if window and not causal and not q_length == keys == kv_length:
        raise refusal("a window on both sides whose queries are not its keys")
    mask = Mask(
        causal and (keys == q_length or "lower_right"),
        window if window is not None and window < keys else None,
        (batch_size, q_length, kv_length),
        keys,
    )

    real = None
    if attention_mask is not None:
        real = functional.pad(
            attention_mask.bool(), (0, max(kv_offset + keys - attention_mask.shape[1], 0))
        )
        real = real[:, kv_offset : kv_offset + keys]
        if is_counted and not is_tracing(real) and real.all():
            real = None
    if not is_counted:
        is_used = (torch.arange(keys, device=device) < used).expand(batch_size, -1)
        real = is_used if real is None else real & is_used
    if sequence_ids is not None:
        if real is not None or not q_length == keys == kv_length:
            raise refusal("a packed batch with padding or a cache")
        mask.packing = _packing_of_sequences(sequence_ids)
    elif real is not None:
        _leave_out_padding(mask, real, q_length, used)
    return mask


def _packing_of_sequences(sequence_ids: torch.Tensor) -> Packing:
    is_last = functional.pad(sequence_ids.diff() != 0, (0, 1), value=True).flatten()
    ends = torch.arange(1, len(is_last) + 1, device=is_last.device)
    if is_tracing(ends) and not torch.compiler.is_compiling():
        # A captured graph has fixed shapes, so every token gets a sequence, and most are empty.
        ends = ends.where(is_last, len(ends)).sort().values
    else:
        # This waits, but the backward pass needs a tile of workspace for each sequence.
        ends = ends[is_last]
    return Packing(ends, ends)


def _leave_out_padding(mask: Mask, real: torch.Tensor, queries: int, used: Any) -> None:
    """`real` says which keys are not padding. A causal mask's last query is key `used - 1`."""
    batch, keys = real.shape
    positions = torch.arange(keys, device=real.device)
    if queries == 1 or not (mask.causal or mask.window):
        # All queries of a sequence see the same keys.
        if mask.window is not None:
            real = real & (positions >= used - mask.window)
        mask.causal, mask.window = False, None
        mask.packing = _packing_of_tokens(real.new_ones(batch, queries), real)
        return
    if mask.window is not None:
        # A window counts the padding within it, so closing a gap would bring more keys into view.
        starts = real & ~functional.pad(real, (1, -1))
        has_no_gap = (starts.sum(1) <= 1).all()
        if is_tracing(real):
            torch._assert_async(
                has_no_gap,
                'in a graph, attn_implementation="nvdsl" cannot honour a sliding window over '
                "an attention_mask that has padding between its tokens",
            )
        elif not has_no_gap:
            mask.padding = ~real
            return
    if queries == keys:
        # Aligned by their first rows, queries past the last key see what eager attention's do.
        # That matters, since `generate` continues from the last query even if it is padding.
        kept = real | (real.cumsum(1) == real.sum(1, keepdim=True))
    else:
        kept = real.index_select(1, positions[:queries] + (used - queries))
    mask.packing = _packing_of_tokens(kept, real)


def _packing_of_tokens(queries: torch.Tensor, keys: torch.Tensor) -> Packing:
    """Keeps the queries and the keys that are marked."""
    query_order, key_order = ((~x).flatten().byte().argsort(stable=True) for x in (queries, keys))
    ends, kv_ends = (x.sum(1).cumsum(0) for x in (queries, keys))
    return Packing(ends, kv_ends, query_order, key_order, query_order.argsort())
