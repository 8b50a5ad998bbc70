"""The way of dQ on Hopper: from the consumers' registers, through a ring, to its sums by TMA.

The sums keep the order of the registers, so the stores to shared memory are 16 bytes wide and have
no bank conflicts. The postprocess kernel undoes that.
"""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.common.ping_pong import PingPongBarriers
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP, WARPGROUP_M
from nvdsl.ops.common.types import Index
from nvdsl.ops.fmha.backward.config import Config
from nvdsl.ops.fmha.backward.schedule import KeyTile, Step

CONSUMERS = 2
#: The registers in one store, and the elements in the longest row of a box.
_VECTOR, _BOX_ROW = 4, 256


def half_shape(rows: int, columns: int) -> tuple[int, int]:
    """A consumer has 64 rows of a tile. If those are all, it has half of their columns."""
    return WARPGROUP_M, rows * columns // (CONSUMERS * WARPGROUP_M)


def half_of(
    rows: int, columns: int, consumer: nv.Scalar
) -> tuple[tuple[Index, Index], tuple[int, int]]:
    """The origin and the shape of a consumer's half of a tile."""
    height, width = half_shape(rows, columns)
    return (consumer * height, 0) if height < rows else (0, consumer * width), (height, width)


def dq_position(config: Config, row: nv.Fragment, column: nv.Fragment) -> nv.Fragment:
    """See the PTX manual's "Register Fragments" of wgmma's accumulator."""
    height, width = half_shape(config.tile_q, config.head_dim)
    vector = (row // height + column // width) * (width // 8) + column % width // 8
    thread = row % height // WARP_M * 32 + row % 8 * 4 + column % 8 // 2
    return (vector * WARPGROUP + thread) * _VECTOR + row % WARP_M // 8 * 2 + column % 2


def sums_map(config: Config, dq_sums: nv.ArrayView) -> nv.TensorMap:
    """Its box is a slot of the ring. Head dim 256 leaves room only for small ones."""
    elements = WARPGROUP * (16 if config.head_dim == 256 else 32)
    tile = dq_sums.strides[0]
    rows = dq_sums.as_strided((dq_sums.shape[0], tile // _BOX_ROW, _BOX_ROW), (tile, _BOX_ROW, 1))
    return nv.TensorMap(rows, (1, elements // _BOX_ROW, _BOX_ROW), swizzle=None)


class DqRing:
    """The consumers take turns to fill it with their halves of dQ, in one piece or several.

    A writer warp empties it, so that no consumer waits for global memory, nor for another block.
    """

    def __init__(self, sums: nv.TensorMap, config: Config) -> None:
        self._sums = sums
        self._pieces = config.tile_q * config.head_dim // CONSUMERS // math.prod(sums.box)
        self._ring = nv.pipeline(2, sums.tile, consumer_warps=1, producer_threads=WARPGROUP)
        # A phase is only a parity, so consumers that skip whole rounds need barriers as well.
        self._ping_pong = PingPongBarriers(CONSUMERS) if self._pieces > 1 else None

    def start(self, consumer: nv.Scalar) -> None:
        self._ring.skip(consumer * self._pieces, producer=True)
        if self._ping_pong:
            self._ping_pong.start()

    def put(self, half: nv.Fragment) -> None:
        """A consumer's part of a step."""
        vectors = [half.registers[i : i + _VECTOR] for i in range(0, len(half.registers), _VECTOR)]
        count = len(vectors) // self._pieces
        if self._ping_pong:
            self._ping_pong.wait()
        for first in range(0, len(vectors), count):
            with self._ring.produce() as (piece, _):
                own = piece.reshape(count, WARPGROUP, _VECTOR)[:, nv.thread_rank % WARPGROUP]
                for i in range(count):
                    own[i] = vectors[first + i]
        if self._ping_pong:
            self._ping_pong.signal_next()
        self._ring.skip(self._pieces, producer=True)

    def finish(self) -> None:
        if self._ping_pong:
            self._ping_pong.finish()

    @nv.func
    def add_to_sums(self, tile: KeyTile, at: Step, deterministic: bool) -> None:
        """The writer's part of a step."""
        if deterministic and nv.elect_one():
            tile.wait_turn(at)
            nv.fence_async_proxy("global")
        for consumer in nv.unroll(range(CONSUMERS)):
            self._add_half(at, consumer * self._pieces)
        if deterministic and nv.elect_one():
            nv.wait_stores()
            nv.fence_async_proxy("global")
            tile.pass_turn(at)

    @nv.func
    def _add_half(self, at: Step, first_piece: int) -> None:
        """Each piece's store starts before the last one's is waited for."""

        def start(piece: int) -> nv.Slot:
            slot, row = self._ring.acquire(), (first_piece + piece) * self._sums.box[1]
            if nv.elect_one():
                self._sums.store(slot.tiles[0], (at.slot, row, 0), reduce="add")
            return slot

        slot = start(0)
        for piece in nv.unroll(range(1, self._pieces)):
            following = start(piece)
            nv.wait_stores(pending=1, reads_only=True)
            slot.release()
            slot = following
        nv.wait_stores(reads_only=True)
        slot.release()
