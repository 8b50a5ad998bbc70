"""Barriers and fences."""

from __future__ import annotations

from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import gpu, llvm, named_type, nvvm
from nvdsl.ir.trace import WARP
from nvdsl.language.core import types
from nvdsl.language.core.conversion import (
    choice,
    convert,
    integer,
    raw_integer,
    static_integer,
    truth,
)
from nvdsl.language.core.indices import FULL_MASK
from nvdsl.language.core.signatures import Integer, Number
from nvdsl.language.core.values import Scalar, wrap
from nvdsl.language.target import device_target

#: As PTX spells each (PTX manual, section 8.5).
SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu", "system": "sys"}
NAMED_BARRIERS = 16


def ptx_scope(scope: str) -> str:
    device_target(f"scope={scope!r}", "clusters" if scope == "cluster" else None)
    return str(choice(scope, "scope", SCOPES))


def sync_threads() -> None:
    """Waits for the block, and makes its threads' writes visible: CUDA's `__syncthreads()`.

    Limits:
        Every thread of the block calls it, or has returned. The simulator reports one that skips
        it and goes on as a `deadlock`, and a missing barrier as a `race`.
    """
    device_target("nv.sync_threads")
    gpu.barrier()


def sync_threads_count(predicate: Number) -> Scalar:
    """`nv.sync_threads` that also counts threads: CUDA's `__syncthreads_count()`.

    Args:
        predicate: This thread's scalar, which is true unless it is 0.

    Returns:
        The number of threads whose predicate is true, as an i64, in every thread.

    Limits:
        Every thread of the block calls it.
    """
    device_target("nv.sync_threads_count")
    count = nvvm.barrier(
        named_type("i32"),
        reduction_op=nvvm.BarrierReduction.POPC,
        reduction_predicate=raw_integer(truth(predicate), "the predicate"),
    )
    return convert(wrap(count, types.u32), types.i64)


def sync_warp(mask: Integer = FULL_MASK) -> None:
    """Waits for lanes of the warp, and makes their writes visible: CUDA's `__syncwarp()`.

    Args:
        mask: A u32 with a bit for each lane that takes part; by default, all 32.

    Limits:
        Just the lanes in `mask` call it, with the same mask.
    """
    device_target("nv.sync_warp")
    nvvm.bar_warp_sync(raw_integer(mask, "the mask", types.u32))


def _named_barrier(barrier: Integer, threads: int) -> dict[str, Any]:
    target = device_target("a named barrier")
    if isinstance(integer(barrier, "the barrier's number"), int):
        # Barrier 0 is the one that sync_threads uses.
        static_integer(barrier, "the barrier's number", 1, NAMED_BARRIERS - 1)
    if (
        static_integer(threads, "the number of threads", WARP, -(-target.threads // WARP) * WARP)
        % WARP
    ):
        raise CompileError(f"the barrier is for {threads} threads", "Use a multiple of 32.")
    return {
        "barrier_id": raw_integer(barrier, "the barrier's number"),
        "number_of_threads": raw_integer(threads, "the number of threads"),
    }


def barrier_sync(barrier: Integer, threads: int) -> None:
    """Waits at a named barrier, and makes its threads' writes visible: PTX's `bar.sync`.

    Args:
        barrier: Its number, 1 to 15, which may be a run-time value. 0 is `nv.sync_threads`'s.
        threads: How many threads end the wait, by this call or by `nv.barrier_arrive`. It is a
            multiple of 32, up to the block's size, and known at compile time.

    Limits:
        Whole warps call it, all with the same `threads`. The simulator reports too few arrivals as
        a `deadlock`.
    """
    nvvm.barrier(None, **_named_barrier(barrier, threads))


def barrier_arrive(barrier: Integer, threads: int) -> None:
    """Counts this warp at a named barrier, without waiting: PTX's `bar.arrive`.

    Args:
        barrier: Its number, 1 to 15, which may be a run-time value.
        threads: The count that `nv.barrier_sync` is given, which includes this warp. It is a
            multiple of 32, up to the block's size, and known at compile time.

    Limits:
        Whole warps call it.
    """
    nvvm.barrier_arrive(**_named_barrier(barrier, threads))


def fence(scope: str = "device", order: str = "acq_rel") -> None:
    """Orders this thread's memory accesses, without waiting: CUDA's `__threadfence()`.

    CUDA's own is `order="seq_cst"`. The default is the cheaper `fence.acq_rel`, which is enough to
    publish data ahead of a relaxed atomic, or to read it after one.

    Args:
        scope: The threads that see the order: `"block"`, `"cluster"`, `"device"` or `"system"`.
        order: `"acq_rel"` or `"seq_cst"`.

    GPUs:
        All. `scope="cluster"` needs sm_90 or later.
    """
    orderings = {each: llvm.AtomicOrdering[each] for each in ("acq_rel", "seq_cst")}
    # LLVM's scopes have our names, but for the system's, which has none.
    syncscope = None if ptx_scope(scope) == "sys" else scope
    llvm.fence(choice(order, "order", orderings), syncscope=syncscope)


def sleep(nanoseconds: Integer) -> None:
    """Suspends this thread, as a polling loop should: CUDA's `__nanosleep()`.

    Args:
        nanoseconds: A u32, which may be a run-time value.

    Limits:
        The thread sleeps for anything up to twice as long, and for a millisecond at most. It orders
        nothing.
    """
    device_target("nv.sleep")
    nvvm.nanosleep(raw_integer(nanoseconds, "the duration", types.u32))
