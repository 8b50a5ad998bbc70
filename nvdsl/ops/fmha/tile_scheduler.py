"""Which tiles of queries a block of an attention kernel computes.

The schedule is static, so it has no counter that streams or graphs could share by mistake. Each
persistent block takes one tile a round. Neighbours take one head's tiles, and share K and V in L2.

Under a causal mask a tile costs more the later it lies, so two rounds make a pair: a late tile of
one head, and the early one that complements it in the next. Pairs alone would leave some blocks a
whole pair short. So the last heads form a tail, whose tiles are dealt out longest first, forwards
and backwards in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv


class FastDivmod(NamedTuple):
    """Division of a u32 as a multiplication, by a reciprocal that is rounded down."""

    divisor: nv.u32
    reciprocal: nv.u64

    @classmethod
    def by(cls, divisor: int) -> FastDivmod:
        return cls._make((divisor, (2**64 - 1) // divisor))

    def divmod(self, x: nv.Scalar) -> tuple[nv.Scalar, nv.Scalar]:
        quotient = nv.u32(nv.multiply_high(nv.u64(x + 1), self.reciprocal))
        return quotient, x - quotient * self.divisor


class TileScheduler(NamedTuple):
    """Heads are counted through the whole batch.

    The host works out all that it can, since a kernel's parameters take up no registers.
    """

    tiles: nv.u32
    q_tiles: FastDivmod
    heads_per_batch: FastDivmod
    paired_rounds: nv.u32
    #: The pairs of tiles that the heads before the tail make.
    pairs: nv.u32
    tail_heads: FastDivmod
    first_tail_head: nv.u32
    #: Less this, an index in the tail's rounds is a rank among the tail's tiles.
    tail_offset: nv.u32

    @classmethod
    def of(cls, batches: int, heads: int, q_tiles: int, blocks: int) -> TileScheduler:
        tiles = batches * heads * q_tiles
        # This leaves two to four rounds to the tail, whose K and V then still fit in L2.
        pairs_per_block = max(tiles // (2 * blocks) - 1, 0)
        head_pairs = pairs_per_block * blocks // q_tiles
        fields: dict[str, Any] = {
            "tiles": tiles,
            "q_tiles": FastDivmod.by(q_tiles),
            "heads_per_batch": FastDivmod.by(heads),
            "paired_rounds": 2 * pairs_per_block,
            "pairs": head_pairs * q_tiles,
            "tail_heads": FastDivmod.by(batches * heads - 2 * head_pairs),
            "first_tail_head": 2 * head_pairs,
            "tail_offset": pairs_per_block * blocks + head_pairs * q_tiles,
        }
        return cls(**fields)

    @nv.func
    def for_each_tile(self, causal: bool, action: Callable[..., None]) -> None:
        """Calls `action(batch, head, tile)` for each of this block's tiles."""
        block, blocks = nv.u32(nv.block_idx.x), nv.u32(nv.grid_dim.x)
        turn, index = nv.u32(0), block
        while index < self.tiles:
            head, tile = self._causal_tile(turn, index) if causal else self.q_tiles.divmod(index)
            action(*self.heads_per_batch.divmod(head), nv.i32(tile))
            turn += 1
            index = turn * blocks + (blocks - 1 - block if causal and turn % 2 else block)

    @nv.func
    def tile_of_block(self, causal: bool) -> tuple[nv.Scalar, nv.Scalar, nv.Scalar]:
        """The batch, head and tile, in a grid with a block for each. The GPU deals out the tail."""
        index = nv.u32(nv.block_idx.x)
        head, from_last = self.q_tiles.divmod(index)
        if causal and head >= self.first_tail_head:
            head, tile = self._tail_tile(index - 2 * self.pairs)
        else:
            tile = self.q_tiles.divisor - 1 - from_last
        return *self.heads_per_batch.divmod(head), nv.i32(tile)

    @nv.func
    def _causal_tile(self, turn: nv.Scalar, index: nv.Scalar) -> tuple[Any, Any]:
        """The head and its tile in round `turn`."""
        pair = turn // 2 * nv.u32(nv.grid_dim.x) + nv.u32(nv.block_idx.x)
        if pair < self.pairs:
            head_pair, _ = self.q_tiles.divmod(pair)
            # Rotated, since pairs differ a little in cost and a block could always get the dearest.
            _, tile = self.q_tiles.divmod(pair + head_pair)
            return 2 * head_pair + turn % 2, tile if turn % 2 else self.q_tiles.divisor - 1 - tile
        if turn < self.paired_rounds:
            # The last paired rounds are filled up with the tail's longest and shortest tiles.
            rank = (self.tiles - 1 - pair if turn % 2 else pair) - self.pairs
        else:
            rank = index - self.tail_offset
        return self._tail_tile(rank)

    def _tail_tile(self, rank: nv.Scalar) -> tuple[Any, Any]:
        from_last, head = self.tail_heads.divmod(rank)
        return self.first_tail_head + head, self.q_tiles.divisor - 1 - from_last
