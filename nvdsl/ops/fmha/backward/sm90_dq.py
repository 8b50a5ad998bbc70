"""The way of dQ on Hopper: from the consumers' registers, through a ring, to its sums by TMA.

The sums keep the order of the registers, so the stores to shared memory are 16 bytes wide and have
no bank conflicts. The postprocess kernel undoes that.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARP_M, WARPGROUP, WARPGROUP_M
from nvdsl.ops.fmha.backward.config import Config
from nvdsl.ops.fmha.backward.schedule import KeyTile, Step

CONSUMERS = 2
#: The registers in one store, and the elements in the longest row of a box.
_VECTOR, _BOX_ROW = 4, 256


def half_shape(config: Config) -> tuple[int, int]:
    """Of a consumer's half of a tile of dQ."""
    return WARPGROUP_M, config.tile_q * config.head_dim // (CONSUMERS * WARPGROUP_M)


def dq_position(config: Config, row: nv.Fragment, column: nv.Fragment) -> nv.Fragment:
    """See the PTX manual's "Register Fragments" of wgmma's accumulator."""
    height, width = half_shape(config)
    vector = (row // height + column // width) * (width // 8) + column % width // 8
    thread = row % height // WARP_M * 32 + row % 8 * 4 + column % 8 // 2
    return (vector * WARPGROUP + thread) * _VECTOR + row % WARP_M // 8 * 2 + column % 2


def sums_map(config: Config, dq_sums: nv.ArrayView) -> nv.TensorMap:
    """Its box is a slot of the ring. Head dim 256 leaves room only for small ones."""
    elements = WARPGROUP * (16 if config.head_dim == 256 else 32)
    tile = dq_sums.strides[0]
    shape = dq_sums.shape[0], CONSUMERS, tile // CONSUMERS // _BOX_ROW, _BOX_ROW
    halves = dq_sums.as_strided(shape, (tile, tile // CONSUMERS, _BOX_ROW, 1))
    return nv.TensorMap(halves, (1, 1, elements // _BOX_ROW, _BOX_ROW), swizzle=None)


class DqRing:
    """Each consumer fills one of the two slots. A writer warp empties them, so that no consumer
    waits for global memory, nor for its turn.
    """

    def __init__(self, sums: nv.TensorMap, config: Config) -> None:
        self._sums, self._rows = sums, WARPGROUP_M * half_shape(config)[1] // _BOX_ROW
        self._ring = nv.pipeline(CONSUMERS, sums.tile, consumer_warps=1, producer_threads=WARPGROUP)

    def start(self, consumer: nv.Scalar) -> None:
        self._ring.skip(consumer, producer=True)

    def put(self, half: nv.Fragment) -> None:
        """A consumer's part of a step."""
        registers, count = half.registers, self._sums.box[2] * _BOX_ROW // WARPGROUP
        for first in range(0, len(registers), count):
            with self._ring.produce() as (slot, _):
                vectors = slot.reshape(-1, WARPGROUP, _VECTOR)[:, nv.thread_rank % WARPGROUP]
                for i in range(count // _VECTOR):
                    vectors[i] = registers[first + i * _VECTOR :][:_VECTOR]
            self._ring.skip(CONSUMERS - 1, producer=True)

    @nv.func
    def add_to_sums(self, tile: KeyTile, at: Step, deterministic: bool) -> None:
        """The writer's part of a step."""
        if deterministic and nv.elect_one():
            tile.wait_turn(at)
            nv.fence_async_proxy("global")
        for row in nv.unroll(range(0, self._rows, self._sums.box[2]), 1):
            for consumer in range(CONSUMERS):
                with self._ring.consume() as (slot,):
                    if nv.elect_one():
                        self._sums.store(slot, (at.slot, consumer, row, 0), reduce="add")
                        nv.wait_stores(reads_only=True)
        if deterministic and nv.elect_one():
            nv.wait_stores()
            nv.fence_async_proxy("global")
            tile.pass_turn(at)
