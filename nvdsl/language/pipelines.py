"""A ring of shared-memory slots between producers and consumers, as CUTLASS's pipelines are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm, only_if
from nvdsl.ir.trace import WARP, WARPGROUP, assigned_name
from nvdsl.language.copy.tma import fence_async_proxy
from nvdsl.language.core import types
from nvdsl.language.core.bounds import within
from nvdsl.language.core.conversion import choice, static_integer
from nvdsl.language.core.divergence import decided_count, reaching_threads
from nvdsl.language.core.indices import cluster_rank, lane_idx
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.core.values import Scalar, raw
from nvdsl.language.memory.allocation import Tile, shared_tiles, variable
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.completion import Release, released_after_products
from nvdsl.language.target import device_target, target
from nvdsl.language.threads.clusters import cluster_size, require_pair
from nvdsl.language.threads.mbarriers import MBarrier, MBarriers, PipelineState, initialize
from nvdsl.language.threads.synchronization import sync_warp
from nvdsl.language.tmem.issuer import must_commit, require_issuer

_NO_SLOT = -1


class Slot(PytreeNode):
    """One stage of a pipeline: its tiles, and the barrier at which they become full."""

    def __init__(self, ring: Pipeline, stage: Scalar) -> None:
        self._ring = ring
        self.stage = within(stage, 0, ring.stages - 1)

    def __repr__(self) -> str:
        return "a pipeline's slot"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._ring, [self.stage]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(fixed, parts[0])

    @property
    def tiles(self) -> tuple[Tensor, ...]:
        return tuple(stages.at(self.stage) for stages in self._ring.tiles)

    @property
    def full(self) -> MBarrier:
        full = self._ring.full[self.stage]
        return full.leader if self._ring._is_pair else full

    def commit(self) -> None:
        """Hands the slot on. Each of `producer_threads` calls it once it has started its copies.

        In a ring that TMA alone fills, the bytes do that, and this does nothing.
        """
        if self._ring._tma_bytes is not None:
            return
        self._ring._require_producers("commit a slot")
        full = self.full
        if target().has("tma"):
            # A consumer may read the thread's ordinary stores with wgmma or TMA.
            fence_async_proxy()
        # Without `.noinc`, this holds the phase open until the thread's `cp.async`s are done.
        nvvm.cp_async_mbarrier_arrive(full._pointer())
        full.arrive()

    def release(self) -> None:
        """Hands the slot back. Every consumer warp calls it once it has done reading.

        A thread whose products into tensor memory read the slot calls it once it has issued them.
        """
        ring = self._ring
        empty, blocks = ring.empty[self.stage], ring._blocks
        if must_commit([tiles._memory.storage for tiles in ring.tiles]) or ring._is_pair:
            ring._require_consumer_warps()
            if ring._is_pair:
                require_issuer("the release of a pair's slot")
            everywhere = None if blocks == 1 else 2**blocks - 1
            empty.arrive_after_products(multicast=everywhere)
            return
        sync_warp()
        empty._release(lane_idx < blocks, lane_idx % blocks if blocks > 1 else None)


class Pipeline:
    """Made by `nv.pipeline`. Each thread keeps its own place in it, as producer and as consumer."""

    def __init__(
        self,
        stages: int,
        tiles: Sequence[Tile],
        warps: int,
        producer_threads: int | None,
        blocks: int,
        is_pair: bool,
        has_consumer_warps: bool,
    ) -> None:
        name = assigned_name("pipeline")
        self.stages = stages
        #: For each tile, the tensor of all its stages.
        self.tiles = tuple(
            shared_tiles(f"{name}.tiles[{i}]", t, stages) for i, t in enumerate(tiles)
        )
        self.full = MBarriers(f"{name}.full", stages, producer_threads or 1, bool(producer_threads))
        # Of a pair, the leader alone consumes.
        consumers = warps * max(blocks // (1 + is_pair), 1)
        self.empty = MBarriers(f"{name}.empty", stages, consumers)
        self._tma_bytes = None if producer_threads else sum(tile.nbytes for tile in tiles)
        self._blocks, self._is_pair, self._has_consumer_warps = blocks, is_pair, has_consumer_warps
        # Every slot starts empty, so the producer's first round waits for the phase before 0.
        self._producer, self._consumer = PipelineState(stages, 1), PipelineState(stages, 0)
        self._producers_take_turns = False
        #: The stage of the slot that wgmmas in flight may still be reading.
        self._held = variable(_NO_SLOT, types.i32)
        initialize(self.full, self.empty)

    def reserve(self) -> Slot:
        """Waits for the next slot to be empty. For TMA, its barrier then expects all its bytes."""
        stage, phase = self._producer.advance()
        self.empty[stage].wait(phase)
        if self._tma_bytes is not None:
            self._require_producers("fill a slot")
            if self._is_pair:
                with only_if(raw(cluster_rank % 2 == 0)):
                    self.full[stage].arrive(expect_bytes=2 * self._tma_bytes)
            else:
                self.full[stage].arrive(expect_bytes=self._tma_bytes)
        return Slot(self, stage)

    def _require_consumer_warps(self) -> None:
        if not self._has_consumer_warps and reaching_threads().any(0).sum() <= WARP:
            raise CompileError(
                "the thread that issues products releases this slot, and the pipeline waits for "
                "whole warpgroups",
                "Pass consumer_warps=1 to nv.pipeline, and 1 more for each other warp that reads.",
            )

    def _require_producers(self, action: str) -> None:
        """Fewer may get here, since the others can arrive from another branch."""
        count, expected = decided_count(), self.full._arrivals
        if count is None or count <= expected:
            return
        if self._producers_take_turns and count % expected == 0:
            return
        is_tma = self._tma_bytes is not None
        given = (
            "takes one, as it has no producer_threads"
            if is_tma
            else f"has producer_threads={expected}"
        )
        raise CompileError(
            f"{count} threads {action} here, and this pipeline {given}",
            f"Pass producer_threads={count} to nv.pipeline, or let only "
            + ("one thread, which starts the TMA loads," if is_tma else f"{expected} of them")
            + " get here.",
        )

    def acquire(self) -> Slot:
        """Waits for the next slot to be full. It stays the consumer's until `slot.release()`."""
        if self._is_pair:
            require_issuer("the wait for a pair's slot")
        stage, phase = self._consumer.advance()
        self.full[stage].wait(phase)
        return Slot(self, stage)

    def skip(self, count: int | Scalar, *, producer: bool = False) -> None:
        """Passes over slots that other consumers take, or with `producer`, that others fill."""
        self._producers_take_turns |= choice(producer, "producer", (False, True))
        (self._producer if producer else self._consumer).skip(count)

    def drain(self) -> None:
        """Waits until every slot has been released. A producer calls it after its last one."""
        for _ in range(self.stages):
            stage, phase = self._producer.advance()
            self.empty[stage].wait(phase)

    @contextlib.contextmanager
    def produce(self) -> Iterator[tuple[Any, ...]]:
        """Gives an empty slot's tiles, and then the barrier to load them with."""
        slot = self.reserve()
        yield (*slot.tiles, slot.full)
        slot.commit()

    @contextlib.contextmanager
    def consume(self) -> Iterator[tuple[Tensor, ...]]:
        """Gives a full slot's tiles, and releases the slot once nothing reads it any more.

        If wgmmas are reading it, that is at the end of the next `consume` or at `acc.wait()`.
        """
        slot = self.acquire()

        def hold() -> None:
            self._release_held()
            self._held[()] = slot.stage

        ways = Release(slot.release, hold if self.stages > 1 else None, self._release_held)
        with released_after_products(ways):
            yield slot.tiles

    def _release_held(self) -> None:
        stage = self._held[()]
        with only_if(raw(stage != _NO_SLOT)):
            Slot(self, stage).release()
        self._held[()] = _NO_SLOT


def pipeline(
    stages: int,
    *tiles: Tile,
    consumers: int = 1,
    consumer_warps: int | None = None,
    producer_threads: int | None = None,
    multicast: bool = False,
    pair: bool = False,
) -> Pipeline:
    """A ring of `stages` slots that each hold the given tiles. It synchronises the block.

    `consumers` warpgroups read each slot, or else `consumer_warps` warps. One thread fills it by
    TMA, or else `producer_threads` threads with any mix of `cp.async`, TMA and ordinary stores.
    With `multicast`, a slot is empty only when it is so in every block of the cluster; end such a
    kernel with the producer's `drain()`, or with `nv.sync_cluster()`.

    A thread that issues products into tensor memory counts as one of `consumer_warps`. With `pair`,
    each block loads its own tiles, and that thread of the leader is the one consumer of both.
    """
    threads = device_target("nv.pipeline", "mbarrier").threads
    for tile in tiles:
        if not isinstance(tile, Tile):
            raise CompileError(
                f"a pipeline holds tiles, and got {sketch(tile)}",
                "Pass a tensor map's .tile, or nv.Tile(shape, dtype, swizzle).",
            )
    if choice(pair, "pair", (False, True)):
        require_pair("a pipeline for a pair")
        if producer_threads is not None or consumer_warps not in (None, 1) or consumers != 1:
            raise CompileError(
                "a pair's pipeline is filled by TMA, and read by one thread's products",
                "Leave out producer_threads and the consumers. For other tiles, make a second one.",
            )
        consumer_warps = 1
    has_consumer_warps = consumer_warps is not None
    if consumer_warps is None:
        consumer_warps = (
            static_integer(consumers, "consumers", 1, threads // WARPGROUP) * WARPGROUP // WARP
        )
    if producer_threads is None:
        device_target(
            "a pipeline without producer_threads, which TMA fills,",
            "tma",
            "Pass producer_threads= to fill it with cp.async. ",
        )
    else:
        static_integer(producer_threads, "producer_threads", 1, threads)
    return Pipeline(
        static_integer(stages, "stages", 1, 1024),
        tiles,
        static_integer(consumer_warps, "consumer_warps", 1, -(-threads // WARP)),
        producer_threads,
        cluster_size() if multicast else 1,
        pair,
        has_consumer_warps,
    )
