"""mbarriers: counters in shared memory that threads and TMA arrive at.

A barrier starts in phase 0. When its arrivals and its expected bytes have all come, that phase is
complete and the next begins. `wait(phase)` looks only at the phase's parity.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, named_type, nvgpu, nvvm, only_if
from nvdsl.ir.trace import assigned_name, current
from nvdsl.language.core import types
from nvdsl.language.core.conversion import (
    choice,
    convert,
    integer,
    raw_index,
    raw_integer,
    static_integer,
)
from nvdsl.language.core.indices import thread_rank, threads_that_may_reach
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.memory.allocation import reserve_shared
from nvdsl.language.memory.buffers import Memory, cast
from nvdsl.language.memory.indexing import Axis, select
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import cluster_size, remote_memory, sync_cluster
from nvdsl.language.threads.synchronization import sync_threads

BARRIER_BYTES = 8
MAX_COUNT = 2**20 - 1
#: How long one attempt of a wait may leave the thread suspended, in nanoseconds.
_SUSPEND_HINT = 10_000_000


class MBarrier(PytreeNode):
    """One barrier, from `nv.mbarrier()` or out of `nv.mbarriers(n)`."""

    def __init__(self, memory: Memory, index: Any) -> None:
        self._memory, self._index = memory, index

    def __repr__(self) -> str:
        return "an mbarrier"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return None, (self._memory, self._index)

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(*parts)

    def _group_and_index(self) -> tuple[Any, Any]:
        """The barrier as nvgpu's ops name it."""
        barriers = self._memory.mlir
        if not isinstance(barriers.type, ir.MemRefType):
            barriers = self._memory.window(0, (1,), types.i64)
        count = barriers.type.shape[0]
        space = "#gpu.address_space<workgroup>"
        group = named_type(f"!nvgpu.mbarrier.group<memorySpace = {space}, num_barriers = {count}>")
        return cast(barriers, group), raw_index(self._index)

    def _address(self, block: Any = None) -> Any:
        memory = self._memory if block is None else remote_memory(self._memory, block)
        return raw(memory.shared_address(self._index * BARRIER_BYTES))

    def arrive(self, *, expect_bytes: Any = None, block: Any = None) -> None:
        """Counts this thread's arrival, which publishes its earlier writes.

        `expect_bytes` first adds to the bytes that TMA must deliver in this phase. `block` names
        the same barrier in another block of the cluster.
        """
        count = None if expect_bytes is None else _byte_count(expect_bytes)
        if block is not None:
            self._arrive_at(block, count)
            return
        group, index = self._group_and_index()
        if count is None:
            nvgpu.mbarrier_arrive(group, index)
        else:
            nvgpu.mbarrier_arrive_expect_tx(group, raw_index(count), index)

    def _arrive_at(self, block: Any, count: Any) -> None:
        extra = [] if count is None else [raw_integer(count, "expect_bytes")]
        name = f"mbarrier.arrive{'.expect_tx' * len(extra)}.release.cluster.shared::cluster.b64"
        text = f"{name} _, [$0]{', $1' * len(extra)};"
        assembly(text, "r" + ",r" * len(extra), [self._address(block), *extra], [])

    def _release(self, chosen: Any, block: Any) -> None:
        """The arrival of a reader. It publishes nothing, so it needs no costly cluster fence.

        A branch in place of the guard can make ptxas keep a loop's ring out of uniform registers.
        """
        space = "cta" if block is None else "cluster"
        text = f"@$1 mbarrier.arrive.shared::{space}.b64 _, [$0];"
        assembly(text, "r,b", [self._address(block), raw(chosen)], [])

    def expect_bytes(self, count: Any) -> None:
        """Adds to the bytes that TMA must deliver in this phase, without arriving."""
        pointer = self._memory.pointer(self._index * BARRIER_BYTES)
        nvvm.mbarrier_expect_tx(pointer, raw_integer(_byte_count(count), "the byte count"))

    def arrive_after_copies(self) -> None:
        """Arrives once this thread's earlier `nv.copy_async` calls are done, without waiting."""
        assembly("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", "r", [self._address()], [])

    def wait(self, phase: Any, *, scope: str = "block") -> None:
        """Waits until `phase` is complete. Phase -1 is complete from the start.

        With `scope="cluster"`, writes that other blocks published by arriving become visible.
        """
        parity = convert(integer(phase, "the phase") & 1, types.bool_)
        if choice(scope, "scope", ("block", "cluster")) == "block":
            group, index = self._group_and_index()
            nvgpu.mbarrier_try_wait_parity(group, raw(parity), raw_index(_SUSPEND_HINT), index)
            return
        attempt = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1;"
        text = f"{{ .reg .pred done; again: {attempt} @!done bra again; }}"
        assembly(text, "r,r", [self._address(), raw_integer(parity, "the phase")], [])

    def test(self, phase: Any) -> Any:
        """Whether `phase` is complete, without waiting."""
        operands = [self._address(), raw_integer(integer(phase, "the phase") & 1, "the phase")]
        text = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return wrap(assembly(text, "=b,r,r", operands, [named_type("i1")])[0], types.bool_)


def _byte_count(count: Any) -> Any:
    count = integer(count, "the byte count")
    return (
        static_integer(count, "the byte count", 0, MAX_COUNT) if isinstance(count, int) else count
    )


class MBarriers:
    """Barriers side by side, which a run-time index can choose among."""

    def __init__(self, name: str, count: int, arrivals: int) -> None:
        device_target("an mbarrier", "mbarrier.try_wait")
        self._count = static_integer(count, "the number of barriers", 1, 1024)
        self._arrivals = static_integer(arrivals, "arrivals", 1, MAX_COUNT)
        self._memory = reserve_shared(name, (self._count,), types.i64, BARRIER_BYTES)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> MBarrier:
        if isinstance(index, slice):
            raise CompileError("barriers cannot be sliced", "Give the index of one barrier.")
        axis = Axis(self._count, self._count, 0, self._memory.storage.name)
        return MBarrier(self._memory, select(index, axis).start)

    def __iter__(self) -> Iterator[MBarrier]:
        return (self[index] for index in range(self._count))


def initialize(*sets: MBarriers) -> None:
    """One thread sets the barriers up, and all the others wait for it."""
    if not threads_that_may_reach(current().scope)[0].all():
        raise CompileError(
            "every thread of the block must make a barrier, and only some get here",
            "Make it before the threads part ways.",
        )
    with only_if(raw(thread_rank == 0)):
        for barriers in sets:
            for barrier in barriers:
                group, index = barrier._group_and_index()
                nvgpu.mbarrier_init(group, raw_index(barriers._arrivals), index)
        nvvm.fence_mbarrier_init()
    sync_threads()
    if cluster_size() > 1:
        # The fence above is all that the other blocks need.
        sync_cluster(relaxed=True)


def mbarriers(count: int, arrivals: int = 1) -> MBarriers:
    """`count` barriers, whose phases each take `arrivals` arrivals. It synchronises the block."""
    barriers = MBarriers(assigned_name("barriers"), count, arrivals)
    initialize(barriers)
    return barriers


def mbarrier(arrivals: int = 1) -> MBarrier:
    """A barrier whose phases each take `arrivals` arrivals. It synchronises the block."""
    return mbarriers(1, arrivals)[0]
