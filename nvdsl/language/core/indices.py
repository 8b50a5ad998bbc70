"""Where a thread is: in its warp, its block, its cluster and the grid."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from nvdsl.arch import Feature
from nvdsl.device import Dim3
from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, gpu, named_type, nvvm
from nvdsl.ir.target import Target
from nvdsl.ir.trace import WARP, WARPGROUP, Scope, current, tracing
from nvdsl.language.core import affine, types
from nvdsl.language.core.conversion import convert, from_index, unhoisted
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, constant, expr_of, raw, wrap
from nvdsl.language.target import device_target

T = TypeVar("T")

FULL_MASK = 0xFFFFFFFF
_MAX_GRID = (2**31 - 1, 65535, 65535)


class Deferred(Scalar):
    """A scalar that is computed at the top of a function, and only if something uses it."""

    def __init__(
        self,
        make: Callable[[], Any],
        dtype: DType = types.i64,
        multiple: int = 1,
        bounds: tuple[int, int] | None = None,
    ) -> None:
        self.dtype = dtype
        self._make = make
        self._symbol = affine.Symbol(multiple, bounds=bounds)
        self._expr = affine.of(self._symbol)
        self._scope = current().body

    @property
    def _mlir(self) -> Any:
        return current().hoisted(current().deferred, self._symbol, lambda: raw(self._make()))


class _Builtin(Deferred):
    """A built-in index, such as `thread_idx.x`. One object serves every trace."""

    def __init__(self, name: str, make: Callable[[], Any], needs: Feature | None = None) -> None:
        self.dtype = types.i64
        self._name, self._make, self._needs = name, make, needs
        self._symbol = affine.Symbol()
        self._expr = affine.of(self._symbol)

    @property
    def _scope(self) -> Scope:  # type: ignore[override]
        device_target(f"nv.{self._name}", self._needs)
        return current().body

    @property
    def _mlir(self) -> Any:
        for scope in current().scope.outwards():
            if self._symbol in scope.indices:
                return scope.indices[self._symbol]
        return super()._mlir


class Index3(Generic[T]):
    """A position or a size, with `.x`, `.y` and `.z`, as CUDA's `dim3` has. It unpacks too."""

    def __init__(self, along: Callable[[int], T]) -> None:
        self._along = along

    @property
    def x(self) -> T:
        return self._along(0)

    @property
    def y(self) -> T:
        return self._along(1)

    @property
    def z(self) -> T:
        return self._along(2)

    def __iter__(self) -> Iterator[T]:
        return map(self._along, range(3))


def _special_registers(name: str, builder: str, needs: Feature | None = None) -> Index3[Scalar]:
    def read(axis: str) -> Any:
        return from_index(getattr(gpu, builder)(gpu.Dimension[axis]))

    return Index3(
        [_Builtin(name, functools.partial(read, axis), needs) for axis in "xyz"].__getitem__
    )


def _outside_work_loops(name: str, index: Index3[Scalar]) -> Index3[Scalar]:
    def along(axis: int) -> Scalar:
        if tracing() and any(scope.steals_work for scope in current().scope.outwards()):
            raise CompileError(
                f"nv.{name} stays this block's own in a loop over a work queue, so the stolen "
                "work would be lost",
                f"Use the loop's variable. If you mean this block, read nv.{name} before the loop.",
            )
        return index._along(axis)

    return Index3(along)


thread_idx = _special_registers("thread_idx", "thread_id")
"""CUDA's `threadIdx`, the thread's place in its block. `.x`, `.y` and `.z` are i64."""
launched_block_idx = _special_registers("block_idx", "block_id")
block_idx = _outside_work_loops("block_idx", launched_block_idx)
"""CUDA's `blockIdx`, the block's place in the grid. `.x`, `.y` and `.z` are i64.

Limits:
    It is refused in a loop over an `nv.WorkQueue`, whose variable takes its place.
"""
grid_dim = _special_registers("grid_dim", "grid_dim")
"""CUDA's `gridDim`, the grid's size in blocks. `.x`, `.y` and `.z` are i64.

Limits:
    x is at most 2**31 - 1, and y and z 65,535.
"""
_launched_cluster_idx = _special_registers("cluster_idx", "cluster_id", "clusters")
cluster_idx = _outside_work_loops("cluster_idx", _launched_cluster_idx)
"""PTX's `%clusterid`, the cluster's place in the grid. `.x`, `.y` and `.z` are i64.

Limits:
    It is refused in a loop over an `nv.WorkQueue`.

GPUs:
    sm_90 and later.
"""
block_idx_in_cluster = _special_registers("block_idx_in_cluster", "cluster_block_id", "clusters")
"""PTX's `%cluster_ctaid`, the block's place in its cluster. `.x`, `.y` and `.z` are i64.

GPUs:
    sm_90 and later.
"""
block_dim: Index3[int] = Index3(lambda axis: device_target("nv.block_dim").block[axis])
"""CUDA's `blockDim`, the block's size. `.x`, `.y` and `.z` are ints, known at compile time.

Limits:
    A block has at most 1,024 threads, and z is at most 64.
"""
cluster_dim: Index3[int] = Index3(lambda axis: device_target("nv.cluster_dim").cluster[axis])
"""The cluster's size in blocks. `.x`, `.y` and `.z` are ints, known at compile time.

GPUs:
    All. Without a cluster, as before sm_90, each is 1.
"""


def _thread_rank() -> Any:
    width, height, depth = block_dim
    rank = thread_idx.x + (thread_idx.y * width if height > 1 else 0)
    return rank + (thread_idx.z * (width * height) if depth > 1 else 0)


def _uniform_group(threads: int) -> Any:
    """ptxas takes a shuffle's result as uniform, and keeps what follows in uniform registers."""
    group = raw(convert(thread_rank // threads, types.u32))
    mask, lane, clamp = (raw(constant(c, types.u32)) for c in (FULL_MASK, 0, WARP - 1))
    kind = nvvm.ShflKind.idx
    return convert(
        wrap(nvvm.shfl_sync(group.type, mask, group, lane, clamp, kind), types.u32), types.i64
    )


def _cluster_rank() -> Any:
    return convert(
        wrap(nvvm.read_ptx_sreg_cluster_ctarank(named_type("i32")), types.u32), types.i64
    )


thread_rank: Scalar = _Builtin("thread_rank", _thread_rank)
"""The thread's number in its block, over all three axes, as an i64. x varies fastest."""
lane_idx: Scalar = _Builtin("lane_idx", lambda: thread_rank % WARP)
"""The thread's number in its warp, 0 to 31, as an i64. It is PTX's `%laneid`."""
warp_idx: Scalar = _Builtin("warp_idx", functools.partial(_uniform_group, WARP))
"""The warp's number in its block, `nv.thread_rank // 32`. ptxas can see that it is uniform."""
warpgroup_idx: Scalar = _Builtin("warpgroup_idx", functools.partial(_uniform_group, WARPGROUP))
"""The warpgroup's number in its block, `nv.thread_rank // 128`, which ptxas sees as uniform."""
cluster_rank: Scalar = _Builtin("cluster_rank", _cluster_rank, "clusters")
"""The block's number in its cluster, as an i64. It is CUDA's `cluster.block_rank()`.

GPUs:
    sm_90 and later.
"""


def reread_indices() -> None:
    """Saves registers, by keeping the compiler from computing addresses ahead of their use.

    The compiler hoists a loop's addresses out of it, and each then holds a register throughout.
    From this call to the end of its block of code, whatever follows from `nv.thread_rank`,
    `nv.lane_idx` or `nv.warp_idx` is computed in place. No value changes.

    Just after `nv.set_registers`, it gives that role indices of its own, where ptxas would spill
    those that roles share.
    """
    threads = 1 << (math.prod(block_dim) - 1).bit_length()
    # The remainders restore what LLVM knew of the high bits.
    rank = unhoisted(convert(thread_rank, types.u32)) % threads
    is_in_role = _is_in_role()
    warp = unhoisted(convert(_uniform_group(WARP) if is_in_role else warp_idx, types.u32))
    warp %= max(threads // WARP, 1)
    for index, value in (thread_rank, rank), (lane_idx, rank % WARP), (warp_idx, warp):
        current().scope.indices[_symbol(index)] = raw(convert(value, types.i64))
    for name, index in (("ctaid", launched_block_idx.x), ("nctaid", grid_dim.x)) * is_in_role:
        # Inline, or LLVM would read the register once for all the roles.
        (word,) = assembly(f"mov.u32 $0, %{name}.x;", "=r", [], [named_type("i32")])
        current().scope.indices[_symbol(index)] = raw(convert(wrap(word, types.u32), types.i64))


def _is_in_role() -> bool:
    """Whether this is outside loops, and only whole warps get here, as a shuffle needs."""
    reaching, decided = threads_that_may_reach(current().scope)
    if not decided or len(reaching) % WARP or any(x.is_loop for x in current().scope.outwards()):
        return False
    warps = reaching.reshape(-1, WARP)
    return bool((warps.all(1) == warps.any(1)).all())


def _symbol(index: Scalar) -> affine.Symbol:
    return cast(Deferred, index)._symbol


def index_bounds(target: Target, grid: Dim3 | None = None) -> dict[affine.Symbol, tuple[int, int]]:
    """The least and greatest value of each of these indices, on one grid or on any."""
    threads, most = target.threads, grid or _MAX_GRID
    counts = [
        *zip(thread_idx, target.block, strict=True),
        *zip(launched_block_idx, most, strict=True),
        *zip(_launched_cluster_idx, map(operator.floordiv, most, target.cluster), strict=True),
        *zip(block_idx_in_cluster, target.cluster, strict=True),
        (thread_rank, threads),
        (lane_idx, min(threads, WARP)),
        (warp_idx, -(-threads // WARP)),
        (warpgroup_idx, -(-threads // WARPGROUP)),
        (cluster_rank, math.prod(target.cluster)),
    ]
    sides = zip(grid_dim, grid or (1, 1, 1), most, strict=True)
    return {_symbol(index): (0, count - 1) for index, count in counts} | {
        _symbol(side): (low, high) for side, low, high in sides
    }


def thread_indices(block: int | None = None) -> dict[affine.Symbol, NDArray[np.int64]]:
    """The value of each index in each of the block's threads. `block` is its cluster rank."""
    width, height, depth = block_dim
    rank = np.arange(width * height * depth)
    in_cluster = {}
    if block is not None:
        places = block, *np.unravel_index(block, tuple(cluster_dim), order="F")
        indices = zip((cluster_rank, *block_idx_in_cluster), places, strict=True)
        in_cluster = {_symbol(index): np.full_like(rank, place) for index, place in indices}
    return in_cluster | {
        _symbol(thread_idx.x): rank % width,
        _symbol(thread_idx.y): rank // width % height,
        _symbol(thread_idx.z): rank // (width * height),
        _symbol(thread_rank): rank,
        _symbol(lane_idx): rank % WARP,
        _symbol(warp_idx): rank // WARP,
        _symbol(warpgroup_idx): rank // WARPGROUP,
    }


def threads_that_may_reach(scope: Scope) -> tuple[NDArray[np.bool_], bool]:
    """Which of the block's threads can be in a scope, and whether their indices decide that."""
    known = thread_indices()
    reaching, decided = np.ones(math.prod(block_dim), np.bool_), True
    for enclosing in scope.outwards():
        if enclosing.condition is not None:
            condition, taken_when = enclosing.condition
            holds = expr_of(condition).evaluate(known)
            if holds is None:
                decided = False
            else:
                reaching &= (holds != 0) == taken_when
    return reaching, decided
