"""mbarriers: counters in shared memory that threads and TMA arrive at.

See "mbarrier" in the PTX manual's "Parallel Synchronization and Communication Instructions".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from typing_extensions import Self

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, cast, named_type, nvgpu, nvvm, only_if, repeat
from nvdsl.ir.trace import Scope, assigned_name, current
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import logical_not, where
from nvdsl.language.core.bounds import within
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import (
    choice,
    convert,
    integer,
    raw_index,
    raw_integer,
    static_integer,
)
from nvdsl.language.core.indices import thread_rank, threads_that_may_reach
from nvdsl.language.core.pytrees import PytreeNode, sketch
from nvdsl.language.core.values import Scalar, raw, wrap
from nvdsl.language.memory.allocation import variable
from nvdsl.language.memory.buffers import Memory, Position
from nvdsl.language.memory.indexing import Axis, select
from nvdsl.language.memory.shared_plan import reserve_shared
from nvdsl.language.target import device_target, target
from nvdsl.language.threads.clusters import (
    cluster_size,
    leader_rank,
    remote_memory,
    require_pair,
    sync_cluster,
)
from nvdsl.language.threads.synchronization import sync_threads
from nvdsl.language.tmem.issuer import commit

BARRIER_BYTES = 8
MAX_COUNT = 2**20 - 1
#: How long one attempt of a wait may leave the thread suspended, in nanoseconds.
_SUSPEND_HINT = 10_000_000
#: Marks on the barriers' storage, for who adds to the transaction count.
_LOADS_ANNOUNCE, _KERNEL_ANNOUNCES = "loads announce bytes", "the kernel announces bytes"


class MBarrier(PytreeNode):
    """A barrier in shared memory that counts arrivals and bytes: `cuda::barrier`, PTX's `mbarrier`.

    It comes from `nv.mbarrier`, or by index from `nv.MBarriers`. It starts in phase 0. When its
    arrivals and its expected bytes have all come, that phase is complete and the next begins.

    GPUs:
        sm_80 and later. Byte counts and other blocks' barriers need sm_90 or later.
    """

    def __init__(
        self, memory: Memory, index: int | Scalar, group: Any = None, is_leaders: bool = False
    ) -> None:
        self._memory, self._index, self._group = memory, index, group
        self._is_leaders = is_leaders

    def __repr__(self) -> str:
        return "an mbarrier"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        return self._is_leaders, (self._memory, self._index)

    @classmethod
    def _tree_unflatten(cls, fixed: Any, parts: Sequence[Any]) -> Self:
        return cls(parts[0], parts[1], is_leaders=fixed)

    @property
    def leader(self) -> MBarrier:
        """The same barrier in the even block of this one's pair.

        Limits:
            It takes only `MBarrier.arrive` and `TensorMap.load`. The cluster's x is even.

        GPUs:
            sm_100, sm_103 and sm_110, on an `a` or `f` target.
        """
        require_pair("a barrier's .leader")
        return MBarrier(self._memory, self._index, self._group, is_leaders=True)

    def _require_own(self) -> None:
        if self._is_leaders:
            raise CompileError(
                "this barrier is the pair's leader's, and takes only arrive() and TMA's loads",
                "Let the leader use its own barrier for this.",
            )

    def _group_and_index(self) -> tuple[Any, Any]:
        """The barrier as nvgpu's ops name it."""
        self._require_own()
        group = self._group or _as_group(self._memory.window(Position(types.i64, 0), (1,)))
        return group, raw_index(self._index)

    def _memory_in(self, block: int | Scalar | None) -> Memory:
        if block is None:
            self._require_own()
            return self._memory
        memory, blocks = remote_memory(self._memory, block), cluster_size()
        block = integer(block, "the block's rank")
        check(
            (block >= 0) & (block < blocks),
            f"{OUT_OF_BOUNDS} in a cluster of {blocks}: the block's rank is {{}}",
            f"Give a rank from 0 to {blocks - 1}, as `% {blocks}` does, or guard it with `if`.",
            block,
        )
        return memory

    def _pointer(self, block: int | Scalar | None = None) -> Any:
        return self._memory_in(block).pointer(self._index * BARRIER_BYTES)

    def _address(self, block: int | Scalar | None = None) -> Any:
        return raw(self._memory_in(block).shared_address(self._index * BARRIER_BYTES))

    def arrive(
        self, *, expect_bytes: int | Scalar | None = None, block: int | Scalar | None = None
    ) -> None:
        """Counts this thread's arrival, and publishes its earlier writes: `mbarrier.arrive`.

        Args:
            expect_bytes: Bytes that this phase must also wait for, which are added before the
                arrival (`.expect_tx`).
            block: The `nv.cluster_rank` of the block whose copy of the barrier it arrives at.

        Limits:
            Each thread that calls it counts as one arrival. A phase expects at most 1,048,575 bytes
            at a time.

        GPUs:
            sm_80 and later. Either argument needs sm_90 or later.
        """
        count = None if expect_bytes is None else self._announce(expect_bytes)
        if block is None and self._is_leaders:
            block = leader_rank()
        if block is None:
            group, index = self._group_and_index()
            if count is None:
                nvgpu.mbarrier_arrive(group, index)
            else:
                nvgpu.mbarrier_arrive_expect_tx(group, raw_index(count), index)
            return
        pointer, scope = self._pointer(block), nvvm.MemScopeKind.CLUSTER
        if count is None:
            nvvm.mbarrier_arrive(None, pointer, scope=scope)
        else:
            nvvm.mbarrier_arrive_expect_tx(None, pointer, raw_integer(count, ""), scope=scope)

    def _release(self, chosen: Scalar, block: int | Scalar | None) -> None:
        """The arrival of a reader. It publishes nothing, so it needs no costly cluster fence.

        Inline PTX, since the ops take no guard, and a branch in its place can make ptxas keep a
        main loop's stage and phase out of uniform registers.
        """
        space = "cta" if block is None else "cluster"
        text = f"@$1 mbarrier.arrive.shared::{space}.b64 _, [$0];"
        assembly(text, "r,b", [self._address(block), raw(chosen)], [])

    def expect_bytes(self, count: int | Scalar) -> None:
        """Adds to the bytes that this phase waits for, without arriving: `mbarrier.expect_tx`.

        Args:
            count: From 0 to 1,048,575, which may be a run-time value. Each thread that calls adds
                it.

        GPUs:
            sm_90 and later.
        """
        nvvm.mbarrier_expect_tx(self._pointer(), raw_integer(self._announce(count), ""))

    def _announce(self, count: int | Scalar) -> int | Scalar:
        device_target("a barrier's byte count", "mbarrier.expect_tx")
        self._memory.storage.mark(_KERNEL_ANNOUNCES)
        if isinstance(count := integer(count, "the byte count"), int):
            static_integer(count, "the byte count", 0, MAX_COUNT)
        return count

    def _expect_load(self, nbytes: int, is_multicast: bool) -> None:
        """In a pipeline that threads fill, a TMA load announces its own bytes."""
        storage = self._memory.storage
        if not storage.is_marked(_LOADS_ANNOUNCE) or storage.is_marked(_KERNEL_ANNOUNCES):
            return
        if is_multicast:
            raise CompileError(
                "with multicast, this slot's bytes come from the loads of several blocks",
                "Call full.expect_bytes(n) before the loads, with all that TMA brings this block.",
            )
        nvvm.mbarrier_expect_tx(self._pointer(), raw_integer(nbytes, ""))

    def arrive_after_copies(self) -> None:
        """Arrives once this thread's earlier `nv.copy_async` calls are done, without waiting.

        It is `cp.async.mbarrier.arrive.noinc`, so each call is one of the barrier's `arrivals`.

        GPUs:
            sm_80 and later.
        """
        nvvm.cp_async_mbarrier_arrive(self._pointer(), noinc=True)

    def arrive_after_products(self, *, multicast: int | Scalar | None = None) -> None:
        """Arrives once this thread's products into tensor memory are done: `tcgen05.commit`.

        It does not wait.

        Args:
            multicast: A mask of the cluster ranks at whose barriers it arrives. By default that is
                this block, or both blocks of a pair.

        Limits:
            The thread that issued the products calls it, or its whole warp, which arrives once.

        GPUs:
            sm_100, sm_103 and sm_110, on an `a` or `f` target.
        """
        commit(self._pointer(), multicast)

    def wait(self, phase: int | Scalar, *, scope: Literal["block", "cluster"] = "block") -> None:
        """Waits until a phase is complete, and makes its writes visible: `mbarrier.try_wait`.

        Args:
            phase: The phase's number, of which only the parity counts. Phase -1 is complete from
                the start.
            scope: `"cluster"` also makes visible what other blocks published by arriving.

        Limits:
            `phase` is the current phase or the one before it. The simulator reports a wait that
            cannot end as a `deadlock`, with the arrivals or bytes that are missing.

        GPUs:
            sm_80 and later; before sm_90 the thread spins. `scope="cluster"` needs sm_90 or later.
        """
        if choice(scope, "scope", ("block", "cluster")) == "cluster":
            device_target("scope='cluster'", "clusters")
            operands = named_type("i1"), self._pointer(), _parity(phase)
            _spin(lambda: nvvm.mbarrier_try_wait(*operands, scope=nvvm.MemScopeKind.CLUSTER))
        elif target().has("mbarrier.try_wait"):
            parity = convert(integer(phase, "the phase") & 1, types.bool_)
            group, index = self._group_and_index()
            nvgpu.mbarrier_try_wait_parity(group, raw(parity), raw_index(_SUSPEND_HINT), index)
        else:
            _spin(lambda: raw(self.test(phase)))

    def test(self, phase: int | Scalar) -> Scalar:
        """Whether a phase is complete, without waiting: `mbarrier.test_wait`.

        Args:
            phase: As in `MBarrier.wait`.

        GPUs:
            sm_80 and later.
        """
        is_done = nvvm.mbarrier_test_wait(named_type("i1"), self._pointer(), _parity(phase))
        return wrap(is_done, types.bool_)

    def _sync(self) -> None:
        """Arrives and waits. The arrival's token names the phase, so nothing need count it."""
        group, index = self._group_and_index()
        token = nvgpu.mbarrier_arrive(group, index)
        _spin(lambda: nvgpu.mbarrier_test_wait(group, token, index))


def require_barrier(barrier: object) -> None:
    if not isinstance(barrier, MBarrier):
        raise CompileError(
            f"the barrier is {sketch(barrier)}", "Pass one mbarrier, as in full[stage]."
        )


def _parity(phase: int | Scalar) -> Any:
    return raw_integer(integer(phase, "the phase") & 1, "the phase")


def _spin(test: Callable[[], Any]) -> None:
    repeat([], lambda: (raw(logical_not(wrap(test(), types.bool_))), []))


def _as_group(barriers: Any) -> Any:
    """`nvgpu.mbarrier.create` would put them in static shared memory, outside the plan."""
    fields = f"memorySpace = {barriers.type.memory_space}, num_barriers = {barriers.type.shape[0]}"
    return cast(barriers, named_type(f"!nvgpu.mbarrier.group<{fields}>"))


class MBarriers:
    """An array of mbarriers, from `nv.mbarriers`.

    `barriers[i]` is an `nv.MBarrier`, and `i` may be a run-time value. It has `len`, and a `for`
    over it unrolls. It cannot be sliced.

    GPUs:
        sm_80 and later.
    """

    def __init__(self, name: str, count: int, arrivals: int, loads_announce: bool = False) -> None:
        device_target("an mbarrier", "mbarrier")
        self._count = static_integer(count, "the number of barriers", 1, 1024)
        self._arrivals = static_integer(arrivals, "arrivals", 1, MAX_COUNT)
        self._memory = reserve_shared(name, (self._count,), types.i64, BARRIER_BYTES)
        if loads_announce:
            self._memory.storage.mark(_LOADS_ANNOUNCE)
        with current().prologue():
            self._group = _as_group(self._memory.mlir)
        #: The ops that initialise them.
        self._inits: list[Any] = []

    def _set_arrivals(self, arrivals: int) -> None:
        """For a count that only the whole trace knows."""
        self._arrivals = arrivals
        for op in self._inits:
            op.operands[1] = raw_index(arrivals)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | Scalar) -> MBarrier:
        if isinstance(index, slice):
            raise CompileError("barriers cannot be sliced", "Give the index of one barrier.")
        axis = Axis(self._count, self._count, 0, self._memory.storage.name)
        return MBarrier(self._memory, select(index, axis).start, self._group)

    def __iter__(self) -> Iterator[MBarrier]:
        return (self[index] for index in range(self._count))


class PipelineState:
    """A thread's stage and phase. They are mutable, so that they outlast any loop's variables."""

    def __init__(self, stages: int, phase: int) -> None:
        self._stages = stages
        self._stage, self._phase = variable(0, types.i32), variable(phase, types.i32)

    def advance(self) -> tuple[Scalar, Scalar]:
        """Returns the stage and the phase, and moves on by one slot."""
        stage, phase = self._stage[()], self._phase[()]
        if self._stages == 2:
            # Double buffering needs no comparison.
            self._stage[()], self._phase[()] = stage ^ 1, phase ^ stage
        else:
            wraps = stage == self._stages - 1
            self._stage[()], self._phase[()] = where(wraps, 0, stage + 1), phase ^ wraps
        return within(stage, 0, self._stages - 1), phase

    def skip(self, count: int | Scalar) -> None:
        position = self._stage[()] + integer(count, "the count", types.i32)
        if not isinstance(count, Scalar) and 0 <= count <= self._stages:
            # It wraps at most once, which needs no division.
            wraps = position >= self._stages
            self._stage[()] = where(wraps, position - self._stages, position)
            self._phase[()] ^= wraps
            return
        self._stage[()] = position % self._stages
        self._phase[()] ^= position // self._stages & 1


def _initialize_in_block(*sets: MBarriers) -> None:
    with only_if(raw(thread_rank == 0)):
        for barriers in sets:
            for barrier in barriers:
                group, index = barrier._group_and_index()
                count = raw_index(barriers._arrivals)
                barriers._inits.append(nvgpu.mbarrier_init(group, count, index))
        if target().has("clusters"):
            nvvm.fence_mbarrier_init()
    sync_threads()


def initialize(*sets: MBarriers) -> None:
    """One thread sets the barriers up, and all the others of the cluster wait for it."""
    if not threads_that_may_reach(current().scope)[0].all():
        raise CompileError(
            "every thread of the block must make a barrier, and only some get here",
            "Make it before the threads part ways.",
        )
    _initialize_in_block(*sets)
    if cluster_size() > 1:
        # `fence.mbarrier_init` is all that the other blocks need.
        sync_cluster(relaxed=True)


def internal_barriers(name: str, count: int, arrivals: int) -> MBarriers:
    """For nvdsl's own use in any branch: they are set up at the kernel's start.

    Not named barriers, since any of those may be in the kernel's own use.
    """
    trace = current()
    barriers = MBarriers(name, count, arrivals)
    with trace.inside(Scope(trace, None, ir.InsertionPoint.after(trace._marker))):
        _initialize_in_block(barriers)
    return barriers


def mbarriers(count: int, arrivals: int = 1) -> MBarriers:
    """Makes an array of mbarriers in shared memory, and initialises them: `mbarrier.init`.

    Args:
        count: How many: 1 to 1,024, known at compile time. Each takes 8 bytes.
        arrivals: How many arrivals each phase takes: 1 to 1,048,575, known at compile time.

    Limits:
        Every thread of the block calls it. It synchronises the block, or the cluster.

    GPUs:
        sm_80 and later.
    """
    barriers = MBarriers(assigned_name("barriers"), count, arrivals)
    initialize(barriers)
    return barriers


def mbarrier(arrivals: int = 1) -> MBarrier:
    """Makes an mbarrier in shared memory, and initialises it: `mbarrier.init`.

    Args:
        arrivals: How many arrivals each phase takes: 1 to 1,048,575, known at compile time.

    Limits:
        Every thread of the block calls it. It synchronises the block, or the cluster.

    GPUs:
        sm_80 and later.
    """
    return mbarriers(1, arrivals)[0]
