"""Which tiles of queries a block computes, where all sequences have one length.

The schedule is static, so it has no counter that streams or graphs could share by mistake. Each
persistent block takes one tile a round. Neighbours take one head's tiles, and share K and V in L2.

Under a causal mask a tile costs more the later it lies, so two rounds make a pair: a late tile of
one head, and the early one that complements it in the next. Pairs alone would leave some blocks a
whole pair short. So the last heads form a tail, whose tiles are dealt out longest first, forwards
and backwards in turn. Under a window, pairs differ in cost, so long sequences take a `Rotation`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import nvdsl as nv
from nvdsl.ops.common.types import Shape
from nvdsl.ops.fmha.mask import Sequence

#: A tile of queries: its batch, its head, its number within its sequence, and that sequence.
Work: TypeAlias = tuple[nv.Scalar, nv.Scalar, nv.Scalar, Sequence]
#: With fewer tiles to a head, a block would spend too long passing over heads.
_FEWEST_ROTATED = 32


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


class Rotation(NamedTuple):
    """Deals out tiles of any costs, a head at a time, which keeps that head's K and V in L2.

    A head's tiles are laid round the blocks, as round a circle, with a cost that rises and then
    falls. Each head turns that pattern further, so every block gets an even sample of the costs.
    """

    heads: nv.u32
    #: From one head to the next, in 2**-32 of the circle.
    turn: nv.u32

    @classmethod
    def of(cls, heads: int) -> Rotation:
        # Near the golden section, long and short tiles alternate, so the blocks stay at one head.
        steps = next(n for n in itertools.count(heads * 3 // 8) if math.gcd(n, heads) == 1)
        return cls._make((heads, nv.ceil_div(steps * 2**32, heads)))

    @nv.func
    def for_each_place(self, places: nv.Scalar, action: Callable[..., None]) -> None:
        """Calls `action(head, place)` for each of this block's places in the pattern."""
        block, blocks, head = nv.u32(nv.block_idx.x), nv.u32(nv.grid_dim.x), nv.u32(0)
        while head < self.heads:
            place = block + nv.multiply_high(head * self.turn, blocks)
            place = place if place < blocks else place - blocks
            while place < places:
                action(head, place)
                place += blocks
            head += 1


class DenseScheduler(NamedTuple):
    """Heads are counted through the whole batch.

    The host works out all that it can, since a kernel's parameters take up no registers.
    """

    causal: nv.Const[bool]
    q_length: nv.i32
    kv_length: nv.i32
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
    rotation: Rotation | None

    @classmethod
    def of(
        cls,
        q: Shape,
        kv_length: int,
        tile_q: int,
        blocks: int,
        causal: bool,
        is_windowed: bool = False,
    ) -> DenseScheduler:
        batches, heads, q_tiles = q[0], q[1], nv.ceil_div(q[2], tile_q)
        tiles = batches * heads * q_tiles
        # This leaves two to four rounds to the tail, whose K and V then still fit in L2.
        pairs_per_block = max(tiles // (2 * blocks) - 1, 0)
        head_pairs = pairs_per_block * blocks // q_tiles
        is_rotated = is_windowed and q_tiles >= _FEWEST_ROTATED
        fields: dict[str, Any] = {
            "causal": causal,
            "q_length": q[2],
            "kv_length": kv_length,
            "tiles": tiles,
            "q_tiles": FastDivmod.by(q_tiles),
            "heads_per_batch": FastDivmod.by(heads),
            "paired_rounds": 2 * pairs_per_block,
            "pairs": head_pairs * q_tiles,
            "tail_heads": FastDivmod.by(batches * heads - 2 * head_pairs),
            "first_tail_head": 2 * head_pairs,
            "tail_offset": pairs_per_block * blocks + head_pairs * q_tiles,
            "rotation": Rotation.of(batches * heads) if is_rotated else None,
        }
        return cls(**fields)

    @nv.func
    def for_each_tile(self, action: Callable[..., None]) -> None:
        """Calls `action(*work)` for each of a persistent block's tiles."""
        if self.rotation is not None:
            q_tiles = self.q_tiles.divisor

            def take(head: nv.Scalar, place: nv.Scalar) -> None:
                tile = min(2 * place, 2 * (q_tiles - place) - 1) if self.causal else place
                action(*self._work(head, tile))

            self.rotation.for_each_place(q_tiles, take)
            return
        block, blocks, causal = nv.u32(nv.block_idx.x), nv.u32(nv.grid_dim.x), self.causal
        turn, index = nv.u32(0), block
        while index < self.tiles:
            head, tile = self._causal_tile(turn, index) if causal else self._full_tile(index)
            action(*self._work(head, tile))
            turn += 1
            index = turn * blocks + (blocks - 1 - block if causal and turn % 2 else block)

    @nv.func
    def for_tile_of_block(self, action: Callable[..., None]) -> None:
        """The same in a grid with a block for each tile. The GPU deals out the tail."""
        index = nv.u32(nv.block_idx.x)
        head, from_last = self.q_tiles.divmod(index)
        if self.causal and head >= self.first_tail_head:
            head, tile = self._tail_tile(index - 2 * self.pairs)
        else:
            tile = self.q_tiles.divisor - 1 - from_last
        action(*self._work(head, tile))

    def _work(self, head: nv.Scalar, tile: nv.Scalar) -> Work:
        sequence = Sequence(self.q_length, self.kv_length)
        return *self.heads_per_batch.divmod(head), nv.i32(tile), sequence

    def _full_tile(self, index: nv.Scalar) -> tuple[Any, Any]:
        """Rotated about once a round, or a block could always get a head's partial tile."""
        head, tile = self.q_tiles.divmod(index)
        return head, self.q_tiles.divmod(tile + (index - tile) // 128)[1]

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


class TileScheduler(Protocol):
    """What a main loop takes: a `DenseScheduler` or a `PackedScheduler`."""

    @property
    def tiles(self) -> Any: ...

    def for_each_tile(self, action: Callable[..., None]) -> None: ...

    def for_tile_of_block(self, action: Callable[..., None]) -> None: ...
