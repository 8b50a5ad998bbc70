"""`nv.free_shared`: ending a shared tensor's lifetime, so that later ones can take its memory."""

from __future__ import annotations

import functools
import itertools

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly
from nvdsl.ir.trace import Scope, current, user_place
from nvdsl.language.copy.tma import fence_async_proxy
from nvdsl.language.core.divergence import reaching_threads
from nvdsl.language.core.pytrees import sketch
from nvdsl.language.core.values import raw
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.shared_plan import SharedBuffer, shared_plan
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.pipelines import Pipeline
from nvdsl.language.target import device_target
from nvdsl.language.threads.mbarriers import internal_barriers
from nvdsl.language.threads.synchronization import sync_threads


def free_shared(*owners: Tensor | Pipeline) -> None:
    """Ends the lifetimes of shared tensors, so that those made later can take their memory.

    The threads that make the call wait for one another.

    Args:
        *owners: Whole tensors from `nv.shared`, or pipelines, whose tiles are freed.

    Limits:
        - Their copies, TMA stores and products must be done. The simulator reports any that are
          not.
        - Only thread, warp and warpgroup indices choose the threads that call it.
        - A later use is refused, except in the other arm of an `if` that holds the call.
        - A loop frees only what it makes.

    GPUs:
        All. A call by only part of the block needs sm_80 or later.
    """
    target, scope = device_target("nv.free_shared"), current().scope
    buffers = dict.fromkeys(buffer for owner in owners for buffer in _buffers_of(owner))
    threads, *others = set(reaching_threads().sum(1).tolist())
    if others:
        raise CompileError(
            "how many threads call nv.free_shared is known only at run time",
            "Call it under conditions on thread, warp and warpgroup indices alone, or in all "
            "threads.",
        )
    if target.arch.has("tma"):
        # TMA may overwrite what threads have stored.
        fence_async_proxy()
    if threads == target.threads:
        sync_threads()
    else:
        internal_barriers("free_shared", 1, threads)[0]._sync()
    for buffer in buffers:
        _require_same_loop(buffer, scope)
        # A comment for the simulator, which then reports what is read there before any write.
        address = raw(buffer.memory.shared_address(0))
        assembly(f"// nvdsl.free [$0], {buffer.nbytes};", "r", [address], [])
        buffer.frees[scope] = user_place()
        buffer.memory.storage.on_use = functools.partial(_refuse_if_freed, buffer)


def _buffers_of(owner: Tensor | Pipeline) -> list[SharedBuffer]:
    if isinstance(owner, Pipeline):
        return [buffer for tiles in owner.tiles for buffer in _buffers_of(tiles)]
    is_shared = isinstance(owner, Tensor) and owner._memory.space == "shared"
    buffers = shared_plan().behind(owner._memory) if is_shared else []
    if not buffers or not all(_is_all_of(owner, each.tensor) for each in buffers):
        raise CompileError(
            f"this frees {sketch(owner)}, which is not a whole shared tensor or a pipeline",
            "Pass what nv.shared or nv.pipeline returned.",
        )
    return buffers


def _is_all_of(view: Tensor, whole: Tensor | None) -> bool:
    return whole is not None and is_same(view.nbytes, whole.nbytes)


def _require_same_loop(buffer: SharedBuffer, scope: Scope) -> None:
    assert buffer.scope is not None
    outside = set(buffer.scope.outwards())
    if any(each.is_loop for each in scope.outwards() if each not in outside):
        raise CompileError(
            f"`{buffer.name}` is freed in a loop and was made outside it, so it is freed again",
            "Free it after the loop, or make it inside. To borrow a pipeline's slot for a while, "
            "use nv.reinterpret.",
        )


def _refuse_if_freed(buffer: SharedBuffer) -> None:
    for scope, place in buffer.frees.items():
        if not _are_other_arms(scope, current().scope):
            error = CompileError(
                f"`{buffer.name}` is used after nv.free_shared",
                "Free it after its last use. Other warps may use it in another arm of one `if`.",
            )
            error.related.append(("freed here", place))
            raise error


def _are_other_arms(first: Scope, second: Scope) -> bool:
    """Whether they lie in the two arms of one `if`, so that no thread is in both."""
    arms = ([each.condition for each in s.outwards() if each.condition] for s in (first, second))
    return any(a is b and x != y for (a, x), (b, y) in itertools.product(*arms))
