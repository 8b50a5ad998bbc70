"""The one thread that issues tcgen05's products and commits (PTX manual, "Issue Granularity")."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvvm
from nvdsl.ir.trace import WARP, current
from nvdsl.language.core import types
from nvdsl.language.core.conversion import convert, integer, raw_integer, static_integer
from nvdsl.language.core.divergence import roles
from nvdsl.language.core.values import Scalar
from nvdsl.language.memory.buffers import Storage
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.threads.clusters import cluster_size, leader_rank
from nvdsl.language.threads.warps import one_lane
from nvdsl.language.tmem.allocation import allocation

#: Marks on a tile's storage, each with a warp: it issues products that read the tile, or it has
#: handed the tile back with an ordinary arrival.
_READS, _RELEASED = "tcgen05 reads", "released"


def _warps() -> list[int]:
    """Those that may get here, in any block of the cluster."""
    threads = np.any([roles(rank)[0] for rank in range(cluster_size())], 0)
    return sorted(set((np.flatnonzero(threads) // WARP).tolist()))


def require_issuer(what: str) -> None:
    """Each thread that got here would add the product again, so nvdsl must see that one does."""
    if len(warps := _warps()) > 1:
        raise CompileError(
            f"one thread issues {what}, and {len(warps)} warps may get here",
            "Put it under `if nv.warp_idx == 0 and nv.elect_one():`, with any one warp.",
        )
    followers = range(1, cluster_size(), 2) if allocation(what).is_pair else ()
    if any(roles(rank)[0].any() for rank in followers):
        raise CompileError(
            f"a pair's leader issues {what} for both blocks, and the other block may get here",
            "Put it under `if nv.cluster_rank % 2 == 0:`.",
        )


@contextlib.contextmanager
def one_thread(what: str, *tiles: Tensor) -> Iterator[None]:
    """For asynchronous instructions that read `tiles`, and that a commit will complete."""
    require_issuer(what)
    warps = _warps()
    for storage in (tile._memory.storage for tile in tiles):
        for warp in warps:
            if storage.is_marked((_RELEASED, warp)):
                raise CompileError(
                    f"this warp releases `{storage.name}` on an earlier line, where nvdsl has "
                    "not yet seen that it must wait for this product",
                    "Write slot.release() below the product. In a loop, issue the first step's "
                    "product before the loop.",
                )
            storage.mark((_READS, warp))
    with one_lane(what):
        # Any wait may have come before. The fence costs no instruction.
        nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.AFTER_THREAD_SYNC)
        yield


def scratch_columns(name: str, columns: int) -> Scalar:
    """The address of columns that all this warp's products share, since those run in order."""
    owner, key = allocation(), (tuple(_warps()), columns)
    if key not in owner.scratch:
        owner.scratch[key] = owner.take(name, columns)
    return owner.base + owner.scratch[key]


def must_commit(storages: list[Storage]) -> bool:
    """Whether the warps that are releasing these tiles have products that may still read them."""
    if current().tensor_memory is None:
        return False
    marks = list(itertools.product(storages, _warps()))
    if any(storage.is_marked((_READS, warp)) for storage, warp in marks):
        return True
    for storage, warp in marks:
        storage.mark((_RELEASED, warp))
    return False


def commit(barrier: Any, multicast: int | Scalar | None) -> None:
    """One arrival from each warp that gets here, once its earlier products are done."""
    owner = allocation("tcgen05.commit")
    if multicast is None and owner.is_pair:
        multicast = 3 if cluster_size() == 2 else 3 << convert(leader_rank(), types.u32)
    mask = None
    if multicast is not None:
        if isinstance(integer(multicast, "the multicast mask"), int):
            static_integer(multicast, "the multicast mask", 1, (1 << cluster_size()) - 1)
        mask = raw_integer(multicast, "the multicast mask", types.u16)
    with one_lane("a commit"):
        nvvm.tcgen05_commit(barrier, multicast_mask=mask, group=owner.group)
