"""Clusters: blocks that run together, and reach one another's shared memory."""

from __future__ import annotations

import math

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm, pointer_type
from nvdsl.ir.memrefs import SHARED_CLUSTER
from nvdsl.language.core.conversion import integer, raw_integer, static_integer
from nvdsl.language.core.indices import cluster_rank
from nvdsl.language.core.values import Scalar
from nvdsl.language.memory.buffers import Memory
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import device_target


def cluster_size() -> int:
    return math.prod(device_target("a cluster").cluster)


def require_pair(what: str) -> None:
    """A pair is two blocks whose ranks differ in the last bit (PTX manual, "CTA Pair")."""
    if (cluster := device_target(what, "tcgen05").cluster)[0] % 2:
        raise CompileError(
            f"{what} needs two blocks side by side along x, and the cluster is {cluster}",
            "Launch with cluster=2, or another even number.",
        )


def leader_rank() -> int | Scalar:
    """The rank of the even block of this one's pair."""
    return 0 if cluster_size() == 2 else cluster_rank // 2 * 2


def cluster_arrive(*, relaxed: bool = False) -> None:
    """The first half of `nv.sync_cluster`, which does not wait: PTX's `barrier.cluster.arrive`.

    Args:
        relaxed: If true, it publishes no writes, and costs less. Known at compile time.

    Limits:
        Every thread of the cluster calls it, and then `nv.cluster_wait` before it arrives again.

    GPUs:
        sm_90 and later.
    """
    device_target("nv.cluster_arrive", "clusters")
    nvvm.cluster_arrive_relaxed() if relaxed else nvvm.cluster_arrive()


def cluster_wait() -> None:
    """Waits until the whole cluster has arrived: PTX's `barrier.cluster.wait`.

    Limits:
        Each thread calls it once after its own `nv.cluster_arrive`.

    GPUs:
        sm_90 and later.
    """
    device_target("nv.cluster_wait", "clusters")
    nvvm.cluster_wait()


def sync_cluster(*, relaxed: bool = False) -> None:
    """Waits for the cluster, and makes its threads' writes visible: CUDA's `cluster.sync()`.

    Args:
        relaxed: If true, it only waits, which saves a fence that lasts until all earlier stores are
            done. Known at compile time.

    Limits:
        Every thread of every block of the cluster calls it.

    GPUs:
        sm_90 and later.
    """
    device_target("nv.sync_cluster", "clusters")
    cluster_arrive(relaxed=relaxed)
    nvvm.cluster_wait()


def remote_memory(memory: Memory, block: int | Scalar) -> Memory:
    device_target("another block's shared memory", "clusters")
    if isinstance(integer(block, "the block's rank"), int):
        static_integer(block, "the block's rank in its cluster", 0, cluster_size() - 1)
    rank = raw_integer(block, "the block's rank")
    pointer = nvvm.mapa(pointer_type(SHARED_CLUSTER), memory.pointer(0), rank)
    return Memory.remote(pointer, memory)


def remote(tensor: Tensor, block: int | Scalar) -> Tensor:
    """Another block's copy of a shared tensor: CUDA's `cluster.map_shared_rank()`.

    This is distributed shared memory. The result takes loads, stores and atomics.

    Args:
        tensor: Any view of this block's shared memory.
        block: The other block's `nv.cluster_rank`, which may be a run-time value.

    Limits:
        A barrier of the cluster must show that the other block has started, and another must keep
        it from exiting until the accesses are done. The simulator reports either mistake as a
        `race`.

    GPUs:
        sm_90 and later.
    """
    if require_tensor(tensor, "the first argument")._memory.space != "shared":
        raise CompileError(f"{tensor!r} has no copy in another block", "Pass a shared tensor.")
    return tensor._with(memory=remote_memory(tensor._memory, block))
