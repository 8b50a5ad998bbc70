"""Barriers between the threads that hold one element of a fragment with a side of 1.

All of them load the element and one stores it, so a load and a store of one tensor would race.
Whichever is traced later gets a barrier on each side, which also orders them round a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nvdsl.ir.trace import WARP, WARPGROUP, current
from nvdsl.language.core.indices import thread_rank, threads_that_may_reach
from nvdsl.language.fragments.fragment import FragmentLayout
from nvdsl.language.memory.buffers import Storage
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.mbarriers import MBarriers, internal_barriers
from nvdsl.language.threads.synchronization import sync_threads, sync_warp


@contextlib.contextmanager
def ordered(layout: FragmentLayout, tensor: Tensor, is_store: bool) -> Iterator[None]:
    storage, kind = tensor._memory.storage, (layout.scope, layout.rows == 1, layout.columns == 1)
    if storage.is_marked("overlapping"):
        storage = current().aliased_arguments = current().aliased_arguments or Storage()
    storage.mark((kind, is_store))
    threads = WARPGROUP if layout.scope == "warpgroup" and layout.rows == 1 else WARP
    may_race = 1 in (layout.rows, layout.columns) and storage.is_marked((kind, not is_store))
    if may_race and _all_get_here(threads):
        _sync(threads, phase=0)
        yield
        _sync(threads, phase=1)
    else:
        yield


def _all_get_here(threads: int) -> bool:
    """Under a test such as `lane_idx == 0`, a barrier would wait for ever."""
    reaching, _ = threads_that_may_reach(current().scope)
    groups = reaching[: reaching.size // threads * threads].reshape(-1, threads)
    return bool((groups.all(1) == groups.any(1)).all())


def _sync(threads: int, phase: int) -> None:
    if threads == WARP:
        sync_warp()
    elif threads == device_target("a fragment").threads:
        sync_threads()
    else:
        barrier = (current().warpgroup_barriers or _warpgroup_barriers())[thread_rank // threads]
        barrier.arrive()
        barrier.wait(phase)


def _warpgroup_barriers() -> MBarriers:
    trace, count = current(), -(-device_target("a fragment").threads // WARPGROUP)
    trace.warpgroup_barriers = internal_barriers("rows", count, WARPGROUP)
    return trace.warpgroup_barriers
