"""A ring of accumulators between the thread that issues products and the warpgroups that read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import DTypeLike
from typing_extensions import Self

from nvdsl.ir.trace import WARP, WARPGROUP, assigned_name
from nvdsl.language.core import types
from nvdsl.language.core.bounds import within
from nvdsl.language.core.conversion import static_integer
from nvdsl.language.core.indices import lane_idx
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.values import Scalar
from nvdsl.language.fragments.barriers import require_all
from nvdsl.language.fragments.layouts import scope_threads
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import leader_rank
from nvdsl.language.threads.mbarriers import MBarriers, PipelineState, initialize
from nvdsl.language.threads.synchronization import sync_warp
from nvdsl.language.tmem.issuer import require_issuer
from nvdsl.language.tmem.tensors import TensorMemory, named


class AccumulatorSlot(PytreeNode):
    """One stage of an `nv.AccumulatorPipeline`, from its `reserve` or `acquire`.

    GPUs:
        sm_100, sm_103 and sm_110, on an `a` or `f` target.
    """

    def __init__(self, ring: AccumulatorPipeline, stage: Scalar) -> None:
        self._ring = ring
        self.stage = within(stage, 0, ring.stages - 1)
        """Its number in the ring, from 0, as a run-time value."""

    def __repr__(self) -> str:
        return "an accumulator pipeline's slot"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._ring, [self.stage]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(fixed, parts[0])

    @property
    def acc(self) -> TensorMemory:
        """Its sum, an `nv.TensorMemory`."""
        return self._ring.accumulators[self.stage]

    def commit(self) -> None:
        """Hands the sum on once its products are done, without waiting: `tcgen05.commit`.

        Limits:
            The thread that issued the products calls it, or its whole warp.
        """
        require_issuer("an accumulator's commit")
        self._ring.full[self.stage].arrive_after_products()

    def release(self) -> None:
        """Hands the slot back to the thread that issues products.

        Limits:
            Every thread of each consumer warpgroup calls it, after its last load.
        """
        require_all(WARPGROUP, "releasing an accumulator")
        sync_warp()
        block = leader_rank() if self._ring._is_pair else None
        self._ring.empty[self.stage]._release(lane_idx == 0, block)


class AccumulatorPipeline:
    """A ring of sums in tensor memory, from `nv.accumulator_pipeline`.

    One thread adds products to a sum while warpgroups read an earlier one. Every thread keeps its
    own stage and phase, so a ring carries on from one loop to the next.

    GPUs:
        sm_100, sm_103 and sm_110, on an `a` or `f` target.
    """

    def __init__(self, name: str, accumulators: TensorMemory, consumers: int, pair: bool) -> None:
        self.accumulators = accumulators
        """The `nv.TensorMemory` of all the stages, which are its first axis."""
        self.stages = len(accumulators)
        """The number of sums."""
        self._is_pair = pair
        warps = consumers * WARPGROUP // WARP * (1 + pair)
        self.full = MBarriers(f"{name}.full", self.stages, 1)
        """The `nv.MBarriers` that consumers wait at, one for each stage."""
        self.empty = MBarriers(f"{name}.empty", self.stages, warps)
        """The `nv.MBarriers` that the producer waits at, one for each stage."""
        self._producer = PipelineState(self.stages, 1)
        self._consumer = PipelineState(self.stages, 0)
        initialize(self.full, self.empty)

    def reserve(self) -> AccumulatorSlot:
        """Waits until the next sum has been read: CUTLASS's `producer_acquire`.

        Returns:
            Its `nv.AccumulatorSlot`. It holds its old value, so the first product overwrites.

        Limits:
            One thread calls it, or one whole warp; in a pair, of the leader.
        """
        require_issuer("the products of an accumulator pipeline")
        stage, phase = self._producer.advance()
        self.empty[stage].wait(phase)
        return AccumulatorSlot(self, stage)

    def acquire(self) -> AccumulatorSlot:
        """Waits until the next sum's products are done: CUTLASS's `consumer_wait`.

        Returns:
            Its `nv.AccumulatorSlot`, which stays the consumer's until it is released.

        Limits:
            Every thread of each consumer warpgroup calls it.
        """
        stage, phase = self._consumer.advance()
        self.full[stage].wait(phase)
        return AccumulatorSlot(self, stage)

    def skip(self, count: int | Scalar) -> None:
        """Passes over sums that other consumers take, without waiting.

        Args:
            count: How many, which may be a run-time value.
        """
        self._consumer.skip(count)

    @contextlib.contextmanager
    def produce(self) -> Iterator[TensorMemory]:
        """A `with` block that reserves the next sum, and commits it at its end.

        Yields:
            An `nv.TensorMemory`. It holds its old value, so the first product overwrites.

        Limits:
            One thread enters it, or one whole warp; in a pair, of the leader.
        """
        slot = self.reserve()
        yield slot.acc
        slot.commit()

    @contextlib.contextmanager
    def consume(self) -> Iterator[TensorMemory]:
        """A `with` block that acquires the next sum, and releases it at its end.

        Yields:
            An `nv.TensorMemory` whose products are done.

        Limits:
            Every thread of each consumer warpgroup enters it.
        """
        slot = self.acquire()
        yield slot.acc
        slot.release()


def accumulator_pipeline(
    stages: int,
    shape: tuple[int, int],
    dtype: DTypeLike = types.f32,
    *,
    consumers: int = 1,
    pair: bool = False,
) -> AccumulatorPipeline:
    """Makes a ring of sums in tensor memory: CUTLASS's `PipelineUmmaAsync`.

    Every argument is known at compile time.

    Args:
        stages: The number of sums.
        shape: That of each, as in `nv.tensor_memory`.
        dtype: Their type: f32, or i32 for products of integers.
        consumers: How many warpgroups read each sum; in a pair, in each block.
        pair: If true, the leader's products fill the sums of both blocks.

    Limits:
        Every thread of the block calls it, outside any run-time loop. It synchronises the block, or
        the cluster. The stages count towards the SM's 512 columns.

    GPUs:
        sm_100, sm_103 and sm_110, on an `a` or `f` target.

    Example::

        accs = nv.accumulator_pipeline(2, (128, 128))
        if nv.warp_idx == 4:
            with accs.produce() as acc:
                acc[...] = a @ b.T
        elif nv.warpgroup_idx == 0:
            with accs.consume() as acc:
                acc.load().store(out)
    """
    name, threads = assigned_name("accumulators"), device_target("tensor memory", "tcgen05").threads
    scope_threads("warpgroup", "an accumulator pipeline")
    static_integer(consumers, "consumers", 1, threads // WARPGROUP)
    accumulators = named(name, shape, dtype, static_integer(stages, "stages", 1), pair)
    return AccumulatorPipeline(name, accumulators, consumers, pair)
