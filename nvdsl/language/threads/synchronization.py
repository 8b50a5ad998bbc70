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
    """Waits for every thread of the block, and makes their writes visible to one another."""
    device_target("nv.sync_threads")
    gpu.barrier()


def sync_threads_count(predicate: Number) -> Scalar:
    """`sync_threads()` that also returns in how many threads the predicate is true."""
    device_target("nv.sync_threads_count")
    count = nvvm.barrier(
        named_type("i32"),
        reduction_op=nvvm.BarrierReduction.POPC,
        reduction_predicate=raw_integer(truth(predicate), "the predicate"),
    )
    return convert(wrap(count, types.u32), types.i64)


def sync_warp(mask: Integer = FULL_MASK) -> None:
    """Waits for the lanes in `mask`, and makes their writes visible to one another."""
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
    """Waits at a named barrier, 1 to 15, until `threads` threads have arrived."""
    nvvm.barrier(None, **_named_barrier(barrier, threads))


def barrier_arrive(barrier: Integer, threads: int) -> None:
    """Counts this warp at a named barrier, without waiting."""
    nvvm.barrier_arrive(**_named_barrier(barrier, threads))


def fence(scope: str = "device", order: str = "acq_rel") -> None:
    """Orders this thread's memory accesses, as seen by the threads within `scope`."""
    orderings = {each: llvm.AtomicOrdering[each] for each in ("acq_rel", "seq_cst")}
    # LLVM's scopes have our names, but for the system's, which has none.
    syncscope = None if ptx_scope(scope) == "sys" else scope
    llvm.fence(choice(order, "order", orderings), syncscope=syncscope)


def sleep(nanoseconds: Integer) -> None:
    """Lets other warps run for about so long, as a polling loop should."""
    device_target("nv.sleep")
    nvvm.nanosleep(raw_integer(nanoseconds, "the duration", types.u32))
