"""Barriers among a fragment's threads.

A kernel cannot tell which thread holds an element, so where two accesses to one tensor may give an
element to different threads, the later gets a barrier on each side. That also orders them round a
loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.trace import WARP, WARPGROUP
from nvdsl.language.core.divergence import all_get_here, reaching_groups
from nvdsl.language.core.indices import thread_rank
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.runs import contiguous_axis
from nvdsl.language.fragments.state import Access, fragment_state
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.mbarriers import internal_barriers
from nvdsl.language.threads.synchronization import sync_threads, sync_warp


@contextlib.contextmanager
def ordered(
    layout: FragmentLayout, tensor: Tensor, is_store: bool, is_indexed: bool = False
) -> Iterator[None]:
    """Orders an access with the others that this kernel's fragments make to the same memory."""
    state, storage = fragment_state(), tensor._memory.storage
    if storage.is_marked("overlapping"):
        storage = state.overlapping_arguments
    access = Access(layout, is_store, None if is_indexed else contiguous_axis(tensor)[0])
    threads = max((_rivals(access, a) for a in state.accesses if storage.is_marked(a)), default=0)
    storage.mark(access)
    state.accesses.add(access)
    # Under a test such as `lane_idx == 0`, a barrier would wait for ever.
    with fenced(threads) if threads and all_get_here(threads) else contextlib.nullcontext():
        yield


def _rivals(new: Access, old: Access) -> int:
    """How many threads must meet between two accesses."""
    layout = new.layout
    if not (new.is_store or old.is_store) or layout.threads != old.layout.threads:
        return 0
    if new.axis is None or new.axis != old.axis:
        return layout.threads
    if layout != old.layout:
        # Tensor cores fix these layouts, and their kernels place their own barriers.
        return 0 if layout.is_accumulator and old.layout.is_accumulator else layout.threads
    if new.is_store == old.is_store or not layout.is_replicated:
        return 0
    return layout.threads if layout.is_replicated_across_warps else WARP


@contextlib.contextmanager
def fenced(threads: int) -> Iterator[None]:
    """A barrier before and a barrier after, for each group of so many threads."""
    _sync(threads)
    yield
    _sync(threads)


def require_all(threads: int, what: str) -> None:
    if not all_get_here(threads):
        raise CompileError(
            f"{what} takes all of its {threads} threads, and only some of them may get here",
            "Move it out of any branch on the thread's index, and ahead of any such return. Or "
            f"launch a multiple of {threads} threads, or give it another scope.",
        )


def require_owners(layout: FragmentLayout) -> None:
    """A store that only some of a fragment's threads make would lose the others' elements."""
    groups = reaching_groups(layout.threads)
    owners = np.broadcast_to(layout.owns(np.arange(groups.shape[1])), groups.shape)
    if (groups.any(1) & (owners & ~groups).any(1)).any():
        raise CompileError(
            f"this writes {layout}, and only some of the {layout.threads} threads that hold it "
            "may get here",
            "Let all of them run it: each element is written once. mask= leaves elements out.",
        )


def _sync(threads: int) -> None:
    state, block = fragment_state(), device_target("a fragment").threads
    if threads == WARP:
        sync_warp()
    elif threads == block:
        sync_threads()
    else:
        if state.warpgroup_barriers is None:
            count = -(-block // WARPGROUP)
            state.warpgroup_barriers = internal_barriers("warpgroups", count, WARPGROUP)
        state.warpgroup_barriers[thread_rank // threads]._sync()
