"""Which tiles of queries a block of a persistent attention kernel computes."""

from __future__ import annotations

from collections.abc import Callable

import nvdsl as nv


def work_items(q_tiles: int, causal: bool) -> int:
    """For one head. A causal item pairs a late tile with an early one, so all cost the same."""
    return nv.ceil_div(q_tiles, 2) if causal else q_tiles


@nv.func
def for_each_tile(
    shape: tuple[nv.Scalar, nv.Scalar, nv.Scalar],
    tile_q: int,
    causal: bool,
    action: Callable[[nv.Scalar, nv.Scalar, nv.Scalar], None],
) -> None:
    """Calls `action(batch, head, first_query)`, for a `shape` of (batch, heads, length) in u32.

    Neighbouring blocks take one head's tiles, so its keys and values are read from L2.
    """
    batches, heads, length = shape
    q_tiles = nv.ceil_div(length, tile_q)
    items, index = work_items(q_tiles, causal), nv.u32(nv.block_idx.x)
    is_second_of_pair: bool | nv.Scalar = False
    while index < batches * heads * items:
        head, item = divmod(index, items)
        tile = nv.where(is_second_of_pair, item, q_tiles - 1 - item)
        batch, head = divmod(head, heads)
        action(batch, head, tile * tile_q)
        is_second_of_pair = causal and tile != item
        if not is_second_of_pair:
            index += nv.u32(nv.grid_dim.x)
