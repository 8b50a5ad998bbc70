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
    """One stage of an `nv.Pipeline`, from `Pipeline.reserve` or `Pipeline.acquire`.

    A variable may carry one through a run-time branch or loop.

    GPUs:
        sm_80 and later.
    """

    def __init__(self, ring: Pipeline, stage: Scalar) -> None:
        self._ring = ring
        self.stage = within(stage, 0, ring.stages - 1)
        """Its number in the ring, from 0, as a run-time value."""

    def __repr__(self) -> str:
        return "a pipeline's slot"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._ring, [self.stage]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(fixed, parts[0])

    @property
    def tiles(self) -> tuple[Tensor, ...]:
        """Its shared tensors, one for each tile that `nv.pipeline` was given."""
        return tuple(stages.at(self.stage) for stages in self._ring.tiles)

    @property
    def full(self) -> MBarrier:
        """The mbarrier that TMA's loads into it take. In a pair, that is the leader's."""
        full = self._ring.full[self.stage]
        return full.leader if self._ring._is_pair else full

    def commit(self) -> None:
        """Hands the slot to the consumers, without waiting: CUTLASS's `producer_commit`.

        The slot is full once the producers' stores and copies are done. In a ring that TMA alone
        fills, the bytes see to that, and this does nothing.

        Limits:
            Each of the `producer_threads` calls it, once it has started its copies.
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
        """Hands the slot back to the producer: CUTLASS's `consumer_release`.

        Limits:
            Every consumer warp calls it, with all its lanes, once it has done reading. It does not
            wait for wgmma: call `nv.wait_products` first. A thread whose products into tensor
            memory read the slot calls it once it has issued them.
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
    """A ring of slots in shared memory between producers and consumers, from `nv.pipeline`.

    Each slot has a "full" and an "empty" mbarrier. Every thread keeps its own stage and phase, as a
    producer and as a consumer, so a ring carries on from one loop to the next.

    Limits:
        Each consumer takes or skips every slot, in order. A thread that has both roles runs at most
        `stages` slots ahead of itself. The simulator reports a miscount as a `deadlock` or a
        `race`.

    GPUs:
        sm_80 and later.
    """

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
        """The number of slots."""
        self.tiles = tuple(
            shared_tiles(f"{name}.tiles[{i}]", t, stages) for i, t in enumerate(tiles)
        )
        """For each tile, the shared tensor of all its stages, which are its first axis."""
        self.full = MBarriers(f"{name}.full", stages, producer_threads or 1, bool(producer_threads))
        """The `nv.MBarriers` that consumers wait at, one for each stage."""
        # Of a pair, the leader alone consumes.
        consumers = warps * max(blocks // (1 + is_pair), 1)
        self.empty = MBarriers(f"{name}.empty", stages, consumers)
        """The `nv.MBarriers` that producers wait at, one for each stage."""
        self._tma_bytes = None if producer_threads else sum(tile.nbytes for tile in tiles)
        self._blocks, self._is_pair, self._has_consumer_warps = blocks, is_pair, has_consumer_warps
        # Every slot starts empty, so the producer's first round waits for the phase before 0.
        self._producer, self._consumer = PipelineState(stages, 1), PipelineState(stages, 0)
        self._producers_take_turns = False
        #: The stage of the slot that wgmmas in flight may still be reading.
        self._held = variable(_NO_SLOT, types.i32)
        initialize(self.full, self.empty)

    def reserve(self) -> Slot:
        """Waits for the next slot to be empty: CUTLASS's `producer_acquire`.

        Returns:
            The `nv.Slot` to fill, and then to `Slot.commit`. In a ring that TMA alone fills, its
            barrier now expects all its tiles' bytes.

        Limits:
            One thread calls it, or all the `producer_threads`.
        """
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
        """Waits for the next slot to be full: CUTLASS's `consumer_wait`.

        This is the consumer's call. What CUTLASS calls acquiring is `Pipeline.reserve`.

        Returns:
            The `nv.Slot`, which stays the consumer's until `Slot.release`.

        Limits:
            Every consumer thread calls it. In a pair, that is the leader's thread that issues
            products.
        """
        if self._is_pair:
            require_issuer("the wait for a pair's slot")
        stage, phase = self._consumer.advance()
        self.full[stage].wait(phase)
        return Slot(self, stage)

    def skip(self, count: int | Scalar, *, producer: bool = False) -> None:
        """Passes over slots that other consumers take, without waiting.

        Args:
            count: How many, which may be a run-time value.
            producer: If true, it passes over slots that other producers fill. Groups of
                `producer_threads` then take turns, and their number divides `stages`.
        """
        self._producers_take_turns |= choice(producer, "producer", (False, True))
        (self._producer if producer else self._consumer).skip(count)

    def drain(self) -> None:
        """Waits until every slot has been released: CUTLASS's `producer_tail`.

        No other block then still has to reach this one's barriers, so with `multicast` it may exit.

        Limits:
            It is the producer's last call on the ring.
        """
        for _ in range(self.stages):
            stage, phase = self._producer.advance()
            self.empty[stage].wait(phase)

    @contextlib.contextmanager
    def produce(self) -> Iterator[tuple[Any, ...]]:
        """A `with` block that reserves the next slot, and commits it at its end.

        Yields:
            The slot's tiles, and then the mbarrier that TMA's loads take.

        Limits:
            One thread enters it, and loads every tile by TMA. Or all the `producer_threads` do, and
            use any mix of stores, `nv.copy(..., wait=False)`, `nv.copy_async` and TMA.
        """
        slot = self.reserve()
        yield (*slot.tiles, slot.full)
        slot.commit()

    @contextlib.contextmanager
    def consume(self) -> Iterator[tuple[Tensor, ...]]:
        """A `with` block that acquires the next slot, and releases it once nothing reads it.

        That is at the block's end. If wgmmas read the slot, it is at the end of the next `consume`
        or at `Accumulator.wait`. If products into tensor memory do, the tensor cores release it.

        Yields:
            A tuple of the slot's tiles.

        Limits:
            Every consumer thread enters it.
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
    """Makes a ring of shared tiles with its mbarriers: CUTLASS's `PipelineTmaAsync`.

    Every argument is known at compile time.

    Args:
        stages: The number of slots: 1 to 1,024, as far as shared memory holds them.
        *tiles: What each slot holds: `nv.Tile` or `TensorMap.tile`.
        consumers: How many warpgroups read each slot.
        consumer_warps: How many warps do, in place of `consumers`. A thread that issues products
            into tensor memory counts as one.
        producer_threads: How many threads fill each slot. Without it, one thread fills it by TMA.
        multicast: If true, a slot is empty only when it is so in every block of the cluster. End
            such a kernel with `Pipeline.drain` or `nv.sync_cluster`.
        pair: If true, each block of a pair loads its own tiles by TMA, and one thread of the leader
            consumes both. It takes no count of consumers or producers.

    Limits:
        Every thread of the block calls it. It synchronises the block, or the cluster.

    GPUs:
        sm_80 and later. Without `producer_threads` it needs sm_90 or later. `pair` needs sm_100,
        sm_103 or sm_110.

    Example::

        ring = nv.pipeline(3, m.tile, consumer_warps=1)
        if nv.thread_rank == 32:
            with ring.produce() as (tile, full):
                m.load(tile, (8, 0), full)
        elif nv.warp_idx == 0:
            with ring.consume() as (tile,):
                out[nv.lane_idx] = tile[0, nv.lane_idx]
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
