"""Work stealing: a cluster cancels the launch of another, and does its work.

See the PTX manual's "clusterlaunchcontrol.try_cancel". Its responses pass through a small ring, so
that each of a kernel's roles goes through the same blocks at its own pace.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, llvm, named_type, nvvm, only_if
from nvdsl.ir.trace import WARP, assigned_name, current
from nvdsl.language.copy.tma import fence_async_proxy
from nvdsl.language.core import types
from nvdsl.language.core.bounds import within
from nvdsl.language.core.conversion import convert
from nvdsl.language.core.divergence import roles
from nvdsl.language.core.indices import (
    block_idx,
    block_idx_in_cluster,
    cluster_rank,
    lane_idx,
    thread_rank,
    warp_idx,
)
from nvdsl.language.core.ranges import RunTimeIterable
from nvdsl.language.core.values import Scalar, raw, wrap
from nvdsl.language.memory.allocation import variable
from nvdsl.language.memory.shared_plan import reserve_shared
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import cluster_size, sync_cluster
from nvdsl.language.threads.mbarriers import MBarriers, PipelineState, initialize
from nvdsl.language.threads.synchronization import sync_warp
from nvdsl.language.threads.warps import shuffle

_RESPONSE_BYTES = 16
#: How many blocks the first role may be ahead of the last.
_STAGES = 4
_MOST = 2**31 - 2, 65534, 65534


class BlockIndex(NamedTuple):
    """What `nv.block_idx` is in the block whose work this is."""

    x: Scalar
    y: Scalar
    z: Scalar


class WorkQueue(RunTimeIterable):
    """The blocks whose work this block does, from `nv.work_queue`.

    `for block in queue:` gives this block's own index, and then that of each waiting block whose
    launch it cancels. Each has `.x`, `.y` and `.z`, as `nv.block_idx` does. Whole clusters are
    stolen, and each block keeps its rank.

    Limits:
        - Each role of a kernel has one such loop, and goes at its own pace. The first in the source
          asks for work, so put the producer's first.
        - Every block of a cluster has a loop. Only thread, warp and warpgroup indices and
          `nv.cluster_rank` choose the threads that get to one.
        - A loop may `continue`. `break`, `return` and `nv.block_idx` would lose work, and are
          refused in it.

    GPUs:
        sm_100 and later.
    """

    def __init__(self, name: str) -> None:
        self._blocks = cluster_size()
        words = (_STAGES * _RESPONSE_BYTES // 4,)
        self._responses = reserve_shared(f"{name}.responses", words, types.u32, _RESPONSE_BYTES)
        self._full = MBarriers(f"{name}.full", _STAGES, 1)
        self._empty = MBarriers(f"{name}.empty", _STAGES, 1)
        self._asking, self._reading = PipelineState(_STAGES, 1), PipelineState(_STAGES, 0)
        self._index = [variable(convert(index, types.i32), types.i32) for index in block_idx]
        #: The threads that have a loop, by rank and thread, and how many arrivals they make.
        self._looping = np.zeros((self._blocks, device_target(name).threads), np.bool_)
        self._arrivals = 0
        #: The rank of the block that asks for work.
        self._asker = 0
        initialize(self._full, self._empty)
        current().before_exit.append(self._finish)

    def __repr__(self) -> str:
        return "a work queue"

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[BlockIndex]: ...

    def _start(self) -> _Loop:
        threads = self._threads_here()
        if (threads & self._looping).any():
            raise CompileError(
                "some of these threads have looped over this work queue already, which emptied it",
                "Give each role one loop, and do all of a block's work in its body.",
            )
        asker = None
        if threads.any() and not self._looping.any():
            self._asker, asker = map(int, np.argwhere(threads)[0])
        warps = np.pad(threads, ((0, 0), (0, -threads.shape[1] % WARP))).reshape(-1, WARP)
        by_warps = bool((warps.all(1) == warps.any(1)).all())
        self._looping |= threads
        self._arrivals += int(threads.sum()) // (WARP if by_warps else 1)
        return _Loop(self, asker, by_warps, is_alone=bool(warps.sum(1).max() == 1))

    def _threads_here(self) -> NDArray[np.bool_]:
        may, must = np.stack([roles(rank) for rank in range(self._blocks)], 1)
        if any(each.is_loop for each in current().scope.outwards()) or (may != must).any():
            raise CompileError(
                "nvdsl counts the threads that loop over a work queue, and how many get here is "
                "known only at run time",
                "Choose roles by thread, warp and warpgroup indices and by nv.cluster_rank alone. "
                "Put any other condition, return or loop inside this loop.",
            )
        return np.asarray(must)

    def _ask(self) -> None:
        stage, phase = self._asking.advance()
        self._empty[stage].wait(phase)
        full = self._full[stage]
        for block in range(self._blocks) if self._blocks > 1 else [None]:
            # Inline, since the op's remote form fences the whole GPU, and this publishes nothing.
            space = "cta" if block is None else "cluster"
            text = f"mbarrier.arrive.expect_tx.shared::{space}.b64 _, [$0], {_RESPONSE_BYTES};"
            assembly(text, "r", [full._address(block)], [])
        response = self._responses.pointer(stage * _RESPONSE_BYTES)
        multicast = self._blocks > 1 or None
        nvvm.clusterlaunchcontrol_try_cancel(response, full._pointer(), multicast=multicast)

    def _read(self, by_warps: bool) -> Scalar:
        """Whether there is another block, whose index then takes the last one's place."""
        stage, phase = self._reading.advance()
        self._full[stage].wait(phase)
        pointer = self._responses.pointer(stage * _RESPONSE_BYTES)
        response = llvm.load(named_type("i128"), pointer, alignment=_RESPONSE_BYTES)

        def query(kind: str, dtype: types.DType) -> Any:
            what, result = nvvm.ClusterLaunchControlQueryType[kind], types.register_type(dtype)
            answer = wrap(nvvm.clusterlaunchcontrol_query_cancel(result, what, response), dtype)
            # ptxas takes a shuffle's result as uniform, as TMA's and tcgen05's operands must be.
            return shuffle(answer, 0) if by_warps else answer

        is_stolen: Scalar = query("IS_CANCELED", types.bool_)
        with only_if(raw(is_stolen)):
            for cell, axis, within_cluster in zip(self._index, "XYZ", _offsets(), strict=True):
                cell[()] = query(f"GET_FIRST_CTA_ID_{axis}", types.i32) + within_cluster
        # The next response is written through the async proxy.
        fence_async_proxy()
        if by_warps:
            sync_warp()
        chosen = lane_idx == 0 if by_warps else convert(True, types.bool_)
        self._empty[stage]._release(chosen, self._asker if self._blocks > 1 else None)
        return is_stolen

    def _finish(self) -> None:
        if self._looping.any() and not self._looping.any(1).all():
            raise CompileError(
                "one of the cluster's blocks has no thread that loops over the work queue, so "
                "stolen work would be lost",
                "Give every block a loop over it.",
            )
        self._empty._set_arrivals(max(self._arrivals, 1))
        tensor_memory = current().tensor_memory
        if self._blocks > 1 and not (tensor_memory and tensor_memory.is_pair):
            # The block that asks must outlive the others' arrivals. A pair's end sees to that.
            sync_cluster(relaxed=True)


def _offsets() -> list[Any]:
    sides = device_target("a cluster").cluster
    places = zip(block_idx_in_cluster, sides, strict=True)
    return [convert(index, types.i32) if side > 1 else 0 for index, side in places]


class _Loop(NamedTuple):
    """One role's way through the queue."""

    queue: WorkQueue
    #: The thread that asks for work, if it is one of this role's.
    asker: int | None
    by_warps: bool
    #: Whether each of its warps has one lane here, which may be any.
    is_alone: bool

    def item(self) -> BlockIndex:
        queue, current().scope.steals_work = self.queue, True
        # It asks one block ahead, so that the answer comes during this block's work.
        if self.asker is not None:
            is_asker = (
                warp_idx == self.asker // WARP if self.is_alone else thread_rank == self.asker
            )
            if queue._blocks > 1:
                is_asker &= cluster_rank == queue._asker
            with only_if(raw(is_asker)):
                queue._ask()
        cells = zip(queue._index, _MOST, strict=True)
        return BlockIndex(*(within(convert(cell[()], types.i64), 0, most) for cell, most in cells))

    def advance(self) -> Scalar:
        return self.queue._read(self.by_warps)


def work_queue() -> WorkQueue:
    """Makes a persistent kernel that steals work: PTX's `clusterlaunchcontrol.try_cancel`.

    Launch one block for each tile, and loop over the result in place of `nv.block_idx`.

    Limits:
        Every thread calls it, once in a kernel and outside any branch or loop. It synchronises the
        block, or the cluster.

    GPUs:
        sm_100 and later; in a cluster, on an `a` or `f` target.

    Example::

        for block in nv.work_queue():
            x[block.x, nv.thread_idx.x] *= 2
    """
    is_cluster = cluster_size() > 1
    device_target("nv.work_queue", "clusterlaunchcontrol")
    if is_cluster:
        device_target("nv.work_queue in a cluster", "clusterlaunchcontrol.multicast")
    trace = current()
    if trace.scope is not trace.body or trace.has_work_queue:
        raise CompileError(
            "a kernel has one work queue, which is made outside any branch or loop",
            "Make it once at the top, and let each role loop over it.",
        )
    trace.has_work_queue = True
    return WorkQueue(assigned_name("queue"))
