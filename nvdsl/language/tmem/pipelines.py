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
    """One stage of an accumulator pipeline."""

    def __init__(self, ring: AccumulatorPipeline, stage: Scalar) -> None:
        self._ring = ring
        self.stage = within(stage, 0, ring.stages - 1)

    def __repr__(self) -> str:
        return "an accumulator pipeline's slot"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._ring, [self.stage]

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(fixed, parts[0])

    @property
    def acc(self) -> TensorMemory:
        return self._ring.accumulators[self.stage]

    def commit(self) -> None:
        """Hands the slot on once this thread's products are done."""
        require_issuer("an accumulator's commit")
        self._ring.full[self.stage].arrive_after_products()

    def release(self) -> None:
        """Hands the slot back. Each consumer warpgroup calls it after its last load."""
        require_all(WARPGROUP, "releasing an accumulator")
        sync_warp()
        block = leader_rank() if self._ring._is_pair else None
        self._ring.empty[self.stage]._release(lane_idx == 0, block)


class AccumulatorPipeline:
    """Made by `nv.accumulator_pipeline`. Each thread keeps its own place in it."""

    def __init__(self, name: str, accumulators: TensorMemory, consumers: int, pair: bool) -> None:
        self.accumulators, self.stages, self._is_pair = accumulators, len(accumulators), pair
        warps = consumers * WARPGROUP // WARP * (1 + pair)
        self.full = MBarriers(f"{name}.full", self.stages, 1)
        self.empty = MBarriers(f"{name}.empty", self.stages, warps)
        self._producer = PipelineState(self.stages, 1)
        self._consumer = PipelineState(self.stages, 0)
        initialize(self.full, self.empty)

    def reserve(self) -> AccumulatorSlot:
        """Waits until the next accumulator has been read. It still holds its old sum."""
        require_issuer("the products of an accumulator pipeline")
        stage, phase = self._producer.advance()
        self.empty[stage].wait(phase)
        return AccumulatorSlot(self, stage)

    def acquire(self) -> AccumulatorSlot:
        """Waits until the next accumulator's products are done."""
        stage, phase = self._consumer.advance()
        self.full[stage].wait(phase)
        return AccumulatorSlot(self, stage)

    def skip(self, count: int | Scalar) -> None:
        """Passes over accumulators that other consumers take."""
        self._consumer.skip(count)

    @contextlib.contextmanager
    def produce(self) -> Iterator[TensorMemory]:
        """Gives a free accumulator, which the first product overwrites, and then commits it."""
        slot = self.reserve()
        yield slot.acc
        slot.commit()

    @contextlib.contextmanager
    def consume(self) -> Iterator[TensorMemory]:
        """Gives a finished accumulator, and then releases it."""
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
    """A ring of `stages` accumulators in tensor memory. It synchronises the block.

    One thread fills each with products, and `consumers` warpgroups read it. With `pair`, that
    thread is in the leader, and each block has so many consumers.
    """
    name, threads = assigned_name("accumulators"), device_target("tensor memory", "tcgen05").threads
    scope_threads("warpgroup", "an accumulator pipeline")
    static_integer(consumers, "consumers", 1, threads // WARPGROUP)
    accumulators = named(name, shape, dtype, static_integer(stages, "stages", 1), pair)
    return AccumulatorPipeline(name, accumulators, consumers, pair)
