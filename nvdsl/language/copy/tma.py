"""TMA: one thread asks the copy engine to move a box between global and shared memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

from typing_extensions import Self

from nvdsl.errors import ArgumentError, CompileError
from nvdsl.ir.builder import assembly, emit, named_type, nvgpu, nvvm, pointer_type
from nvdsl.ir.memrefs import SHARED, SHARED_CLUSTER
from nvdsl.ir.trace import tracing
from nvdsl.language.copy.descriptors import Descriptor, write_descriptor
from nvdsl.language.copy.tma_rows import ROWS, Rows, four_rows_at_a_time, ragged_window
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.bounds import at_least, within
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import (
    choice,
    convert,
    integer,
    raw_index,
    raw_integer,
    static_integer,
)
from nvdsl.language.core.pytrees import PytreeNode
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, multiple_of
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.allocation import Tile
from nvdsl.language.memory.buffers import Position
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import device_target, target
from nvdsl.language.threads.clusters import cluster_size, leader_rank
from nvdsl.language.threads.mbarriers import MBarrier, require_barrier
from nvdsl.layout.shared import TILE_ALIGNMENT
from nvdsl.runtime.tensor_maps import MAX_SIDE, TMA_ALIGNMENT, BoxLayout, MappedArray, box_layout
from nvdsl.runtime.views import row_major_strides

_INTEGERS = (types.i32, types.u32, types.i64, types.u64)
_HALVES = (types.f16, types.bf16)
_REDUCTIONS: dict[str, tuple[DType, ...]] = {
    "add": (types.i32, types.u32, types.u64, types.f32, *_HALVES),
    "min": (*_INTEGERS, *_HALVES),
    "max": (*_INTEGERS, *_HALVES),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
}


Eviction = Literal["evict_first", "evict_normal", "evict_last", "evict_unchanged"]
Reduction = Literal["add", "min", "max", "and", "or", "xor"]
Coordinates = int | Scalar | Sequence[int | Scalar]
End = int | Scalar | None


class TensorMap(MappedArray, PytreeNode):
    """An array and the box of it that one TMA copy moves: a `CUtensorMap`.

    Make it on the host, in place of `cuTensorMapEncodeTiled`, and pass it as an argument. Boxes and
    coordinates are in NumPy's axis order, which is the reverse of CUDA's. Maps of one type, box and
    swizzle can be chosen among at run time.

    Args:
        array: Any array that a kernel takes, of 1 to 5 axes. In a kernel or a host program, a view
            of a global tensor.
        box: A side for each axis. A kernel is compiled for it.
        swizzle: The tile's swizzle width in bytes: 128, 64, 32, 16 or None.
        ragged_axis: An axis along which each copy may name an earlier `end`, as that of one
            sequence among many. It is not the last, and the array has up to 4.
        workspace: For a map that a kernel makes (`tensormap.replace`): a row of 128 bytes of global
            memory, aligned to 128, that no other warp uses. A whole warp makes the call, and the
            map is not ragged.

    Limits:
        - The array's last axis is contiguous. Its start and its other strides are multiples of 16
          bytes, no stride is negative, and no side passes 2**31 - 1.
        - A row of the box is a multiple of the swizzle, or with none of 16 bytes.
        - A side of the box is at most 256. A swizzled row may be longer, and takes several
          instructions.

    GPUs:
        sm_90 and later. A kernel makes one only on an `a` or `f` target.

    Example::

        tile, loaded = nv.shared(m.tile), nv.mbarrier()  # m = nv.TensorMap(x, box=(8, 32))
        if nv.thread_rank == 0:
            loaded.arrive(expect_bytes=tile.nbytes)
            m.load(tile, (8, 0), loaded)
        loaded.wait(0)
    """

    shape: tuple[Any, ...]
    """The array's shape. In a kernel, the sides are run-time values."""
    #: None outside a kernel.
    _descriptor: Descriptor | None = None
    #: Whether a kernel made it of an empty array. None for a parameter, which the host checks.
    _is_empty: Scalar | None = None

    def __init__(
        self,
        array: Any,
        box: int | tuple[int, ...],
        swizzle: int | None = 128,
        *,
        ragged_axis: int | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        trace = tracing()
        if workspace is not None and not (trace and trace.target):
            raise ArgumentError("only a kernel makes a map in a workspace", "Leave it out.")
        if trace is None:
            super().__init__(array, box, swizzle, ragged_axis)
            return
        self.shape = require_tensor(array, "a tensor map's array").shape
        self._layout = box_layout(array.dtype._numpy, array.ndim, box, swizzle, ragged_axis)
        if trace.target is None:
            self._source = array
            return
        if ragged_axis is not None:
            raise CompileError("a kernel cannot make a ragged map", "Map a slice that ends there.")
        is_empty = functools.reduce(operator.or_, (size == 0 for size in self.shape))
        self._is_empty = convert(is_empty, types.bool_)
        self._descriptor = write_descriptor(array, self._layout, workspace, self._is_empty)

    @classmethod
    def _in_kernel(
        cls,
        layout: BoxLayout,
        descriptor: Descriptor,
        shape: Sequence[int | Scalar],
        is_empty: Scalar | None = None,
    ) -> Self:
        self = cls.__new__(cls)
        self._layout, self._descriptor, self.shape = layout, descriptor, tuple(shape)
        self._is_empty = is_empty
        return self

    def __repr__(self) -> str:
        return f"a tensor map of {self.dtype} with box {self.box} and swizzle {self.swizzle}"

    def _tree_flatten(self) -> tuple[Any, Sequence[Any]]:
        if self._descriptor is None:
            # A host program's map holds a tensor. Any other is the same object on every path.
            is_traced = isinstance(self._source, Tensor)
            return (self._layout, (self._source, self.shape)) if is_traced else (self, ())
        is_empty = False if self._is_empty is None else self._is_empty
        return self._layout, (self._descriptor, self.shape, is_empty)

    @classmethod
    def _tree_unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        if isinstance(children[0], Tensor):
            self = cls(children[0], static.box, static.swizzle, ragged_axis=static.ragged_axis)
            self.shape = children[1]
            return self
        descriptor, shape, is_empty = children
        sizes = [within(size, 0, MAX_SIDE) for size in shape]
        return cls._in_kernel(static, descriptor, sizes, None if is_empty is False else is_empty)

    @property
    def dtype(self) -> DType:
        """The `nv.DType` of the array's elements."""
        return types.as_dtype(self._layout.dtype)

    @property
    def tile(self) -> Tile:
        """The `nv.Tile` that a box is in shared memory, for `nv.shared` and `nv.pipeline`."""
        return Tile(self.box, self.dtype, self.swizzle)

    def _on_device(self) -> Descriptor:
        device_target("TMA", "tma")
        if self._descriptor is None:
            raise CompileError(
                "this tensor map was not passed to the kernel", "Make it an argument."
            )
        return self._descriptor

    def _boxes(
        self, coordinates: Coordinates, end: End
    ) -> Iterator[tuple[int, list[int | Scalar]]]:
        """For each instruction, its first column in the box, and its coordinates."""
        given = coordinates if isinstance(coordinates, tuple | list) else (coordinates,)
        if len(given) != len(self.box):
            raise CompileError(
                f"the tensor map has {len(self.box)} axes, and got {len(given)} coordinates",
                "Give the index of the box's first element along each axis.",
            )
        *outer, inner = (integer(coordinate, "a coordinate") for coordinate in given)
        unit = TMA_ALIGNMENT // self.dtype.itemsize
        if isinstance(inner, int) and inner % unit:
            raise CompileError(
                f"the last coordinate is {inner}, and it must fall on {TMA_ALIGNMENT} bytes",
                f"Use a multiple of {unit}.",
            )
        if self._is_empty is not None:
            # An empty array's descriptor claims one element, which this passes by.
            inner = where(self._is_empty, unit, inner)
        if (axis := self.ragged_axis) is not None:
            outer[axis], past = ragged_window(outer[axis], end, self.shape[axis], self.box[axis])
            outer.insert(0, past)
        elif end is not None:
            raise CompileError("end needs a ragged map", "Make it with ragged_axis=.")
        for column in range(0, self.box[-1], self._layout.copy_box[-1]):
            # The hardware takes the innermost coordinate first.
            yield column, [inner + column, *outer[::-1]]

    def _copies(
        self, tile: Tensor, coordinates: Coordinates, end: End
    ) -> Iterator[tuple[Any, list[Any]]]:
        """For each instruction, its first element in the tile, and the coordinates."""
        tile = require_tensor(tile, "the tile")._tile()
        self._check_tile(tile)
        for column, at in self._boxes(coordinates, end):
            start = tile._unswizzled_start([0] * (tile.ndim - 1) + [column])
            yield Position(types.storage_dtype(self.dtype), start), at

    def _check_tile(self, tile: Tensor) -> None:
        """Axes of one element may be left out, of the box or of the tile."""
        swizzle, copy_box = tile._shared_layout, self._layout.copy_box
        wanted = [
            axis for axis in zip(self.box, row_major_strides(copy_box), strict=True) if axis[0] != 1
        ]
        given = [
            axis for axis in zip(tile.shape, tile.strides, strict=True) if not is_same(axis[0], 1)
        ]
        alike = len(wanted) == len(given) and all(
            is_same(a, b)
            for pair in zip(wanted, given, strict=True)
            for a, b in zip(*pair, strict=True)
        )
        if swizzle:
            alike &= (
                swizzle.contiguous_axis == tile.ndim - 1
                and multiple_of(tile._origin[-1]) % copy_box[-1] == 0
            )
        if not alike or (tile._memory.space, tile.dtype, swizzle and swizzle.swizzle_width) != (
            "shared",
            self.dtype,
            self.swizzle,
        ):
            raise CompileError(
                f"the box is {self.box} of {self.dtype} with swizzle {self.swizzle}, and the tile, "
                f"{tile!r} with swizzle {swizzle and swizzle.swizzle_width}, is not laid out so",
                "Make the tile with nv.shared(tensor_map.tile).",
            )
        if isinstance(tile._offset, int) and tile._offset % TILE_ALIGNMENT:
            raise CompileError(
                f"the tile starts {tile._offset} bytes into its tensor, "
                f"and TMA needs a multiple of {TILE_ALIGNMENT}",
                "Make the tiles with nv.shared(tensor_map.tile, stages=n).",
            )

    def load(
        self,
        tile: Tensor,
        coordinates: Coordinates,
        barrier: MBarrier,
        *,
        end: End = None,
        multicast: int | Scalar | None = None,
        cache: Eviction | None = None,
    ) -> None:
        """Starts copying a box into shared memory: `cp.async.bulk.tensor`.

        What lies outside the array is zeros.

        Args:
            tile: A shared tensor that is laid out as `TensorMap.tile`. Sides of 1 may be left out.
            coordinates: The index of the box's first element along each axis. A negative one lies
                before the edge. The last falls on 16 bytes.
            barrier: The mbarrier at which the whole box's bytes count. It must expect them, as a
                pipeline's does.
            end: For a ragged map, the row from which the array counts as ended. The box does not
                lie across row 0.
            multicast: A mask of cluster ranks. Each of those blocks gets the box, and the bytes at
                its own copy of `barrier`.
            cache: The eviction priority in L2: `"evict_first"`, `"evict_normal"`, `"evict_last"` or
                `"evict_unchanged"`.

        Limits:
            One thread calls it, since each that does starts a copy. The simulator reports a read of
            the tile before the barrier's wait as a `race`, and bytes that never come as a
            `deadlock`.

        GPUs:
            sm_90 and later.
        """
        descriptor, policy = self._on_device(), _cache_policy(cache)
        require_barrier(barrier)
        mask = None
        if multicast is not None:
            if not isinstance(multicast, Scalar):
                static_integer(multicast, "the multicast mask", 1, (1 << cluster_size()) - 1)
            mask = raw_integer(multicast, "the multicast mask", types.u16)
        barrier._expect_load(self.tile.nbytes, mask is not None)
        # sm_120 runs the form for a cluster as a call into the driver, which also undoes
        # setmaxnreg. The form for a block came with PTX 8.6.
        is_local = mask is None and not barrier._is_leaders and target().ptx_version >= (8, 6)
        for first, at in self._copies(tile, coordinates, end):
            if is_local:
                nvvm.cp_async_bulk_tensor_shared_cluster_global(
                    *(tile._memory.pointer(first.offset), descriptor.pointer(), _words(at)),
                    *(barrier._pointer(), []),
                    l2_cache_hint=policy,
                    is_cta_only=True,
                )
            elif policy is None and not barrier._is_leaders:
                group, index = barrier._group_and_index()
                operands = (
                    tile._memory.window(first, self._layout.encoded_box),
                    group,
                    descriptor.mlir,
                    _indices(at),
                    index,
                )
                nvgpu.tma_async_load(*operands, multicast_mask=mask)
            else:
                in_cluster = pointer_type(SHARED_CLUSTER)
                destination = emit(
                    "llvm.addrspacecast", [tile._memory.pointer(first.offset)], in_cluster
                )
                nvvm.cp_async_bulk_tensor_shared_cluster_global(
                    *(destination, descriptor.pointer(), _words(at), _signalled(barrier), []),
                    group=nvvm.CTAGroupKind.CTA_2 if barrier._is_leaders else None,
                    multicast_mask=mask,
                    l2_cache_hint=policy,
                )

    def store(
        self,
        tile: Tensor,
        coordinates: Coordinates,
        *,
        end: End = None,
        reduce: Reduction | None = None,
        cache: Eviction | None = None,
    ) -> None:
        """Starts copying a tile to a box of the array: `cp.async.bulk.tensor`.

        What lies outside the array is left out. Each call is one group for `nv.wait_stores`.

        Args:
            tile: A shared tensor that is laid out as `TensorMap.tile`.
            coordinates: The index of the box's first element along each axis. They are not
                negative, and the last falls on 16 bytes.
            end: For a ragged map, the row from which nothing is written.
            reduce: Combines atomically with what is there (`cp.reduce.async.bulk.tensor`). `"add"`
                takes i32, u32, u64, f32, f16 and bf16. `"min"` and `"max"` take f16, bf16 and
                integers of 32 or 64 bits, and `"and"`, `"or"` and `"xor"` those integers.
            cache: As in `TensorMap.load`.

        Limits:
            One thread calls it. Threads that wrote the tile first call `nv.fence_async_proxy` and
            pass a barrier, or the simulator reports a `race`. The array's rows are a multiple of 16
            bytes long.

        GPUs:
            sm_90 and later.
        """
        descriptor, policy = self._on_device(), _cache_policy(cache)
        if reduce is not None and self.dtype not in (
            allowed := choice(reduce, "reduce", _REDUCTIONS)
        ):
            raise CompileError(
                f"TMA cannot {reduce} elements of {self.dtype}",
                f"It can for {', '.join(map(str, allowed))}.",
            )
        self._note_store(descriptor)
        for first, at in self._copies(tile, coordinates, end):
            if reduce is None and policy is None:
                nvgpu.tma_async_store(
                    tile._memory.window(first, self._layout.encoded_box),
                    descriptor.mlir,
                    _indices(at),
                )
                continue
            ends = descriptor.pointer(), tile._memory.pointer(first.offset)
            if reduce is None:
                nvvm.cp_async_bulk_tensor_global_shared_cta(*ends, _words(at), l2_cache_hint=policy)
            else:
                kind = nvvm.TMAReduxKind[reduce.upper()]
                nvvm.cp_async_bulk_tensor_reduce(*ends, kind, _words(at), l2_cache_hint=policy)
        nvvm.cp_async_bulk_commit_group()

    def _note_store(self, descriptor: Descriptor) -> None:
        descriptor.storage.mark("written")
        descriptor.storage.mark("stored by TMA")
        if self._is_empty is not None:
            row_bytes = self.shape[-1] * self.dtype.itemsize
            check(
                self._is_empty | (row_bytes % TMA_ALIGNMENT == 0),
                f"a TMA store writes on past a row that is no multiple of {TMA_ALIGNMENT} bytes: "
                "this one has {}",
                "Map whole multiples of that, or use ordinary stores.",
                row_bytes,
            )

    def gather(self, tile: Tensor, rows: Rows, column: int | Scalar, barrier: MBarrier) -> None:
        """Starts copying chosen rows of a matrix into shared memory: TMA's `.tile::gather4`.

        Args:
            tile: A shared tensor with the box's columns and swizzle, and a multiple of 4 rows.
            rows: An index for each of its rows, as a list, a vector or a slice of a tensor. A row
                outside the array is zeros.
            column: The first column, which falls on 16 bytes.
            barrier: The mbarrier at which the tile's bytes count.

        Limits:
            One thread calls it. The map's box is one row, of 32 bytes or more, and it is not
            ragged.

        GPUs:
            sm_100 and later.
        """
        device_target("TMA's gather", "tma.gather")
        descriptor = self._on_device()
        require_barrier(barrier)
        for start, at in four_rows_at_a_time(self, tile, rows, column):
            barrier._expect_load(ROWS * self._layout.copy_box[-1] * self.dtype.itemsize, False)
            nvvm.cp_async_bulk_tensor_shared_cluster_global(
                *(start, descriptor.pointer(), _words(at), barrier._pointer(), []),
                mode=nvvm.TMALoadMode.TILE_GATHER4,
                is_cta_only=True,
            )

    def scatter(self, tile: Tensor, rows: Rows, column: int | Scalar) -> None:
        """Starts copying a tile's rows to chosen rows of a matrix: TMA's `.tile::scatter4`.

        Each call is one group for `nv.wait_stores`.

        Args:
            tile: As in `TensorMap.gather`.
            rows: An index for each of its rows, as a list, a vector or a slice of a tensor.
            column: The first column, which falls on 16 bytes.

        Limits:
            Those of `TensorMap.gather` and `TensorMap.store`.

        GPUs:
            sm_100, sm_103 and sm_110, on an `a` or `f` target.
        """
        device_target("TMA's scatter", "tma.scatter")
        self._note_store(descriptor := self._on_device())
        for start, at in four_rows_at_a_time(self, tile, rows, column):
            nvvm.cp_async_bulk_tensor_global_shared_cta(
                descriptor.pointer(), start, _words(at), mode=nvvm.TMAStoreMode.TILE_SCATTER4
            )
        nvvm.cp_async_bulk_commit_group()

    def prefetch(
        self, coordinates: Coordinates | None = None, *, cache: Eviction | None = None
    ) -> None:
        """Starts fetching a box into L2: `cp.async.bulk.prefetch.tensor`.

        Args:
            coordinates: As in `TensorMap.load`. With none, it fetches the map itself
                (`prefetch.tensormap`), ahead of its first copy.
            cache: As in `TensorMap.load`, for a box.

        GPUs:
            sm_90 and later.
        """
        descriptor, policy = self._on_device(), _cache_policy(cache)
        if coordinates is not None:
            for _, at in self._boxes(coordinates, None):
                pointer = descriptor.pointer()
                nvvm.cp_async_bulk_tensor_prefetch(pointer, _words(at), [], l2_cache_hint=policy)
        elif policy is None:
            nvgpu.tma_prefetch_descriptor(descriptor.mlir)
        else:
            raise CompileError("a descriptor's prefetch takes no hint", "Give a box's coordinates.")


def _signalled(barrier: MBarrier) -> Any:
    """The op's pointer is into this block's window, but a pair's instruction takes the leader's."""
    if not barrier._is_leaders:
        return barrier._pointer()
    return emit("llvm.inttoptr", [barrier._address(leader_rank())], pointer_type(SHARED))


def _indices(coordinates: Sequence[int | Scalar]) -> list[Any]:
    """As nvgpu's ops take them. Those have no cache hints or reductions, which need nvvm's."""
    return [raw_index(_narrowed(coordinate)) for coordinate in coordinates]


def _words(coordinates: Sequence[int | Scalar]) -> list[Any]:
    return [raw_integer(_narrowed(coordinate), "a coordinate") for coordinate in coordinates]


def _narrowed(coordinate: int | Scalar) -> int | Scalar:
    """TMA takes 32 bits. A wider coordinate must stay outside the array, and not wrap into it."""
    outside = 2**31 - TMA_ALIGNMENT
    if isinstance(coordinate, int):
        return coordinate if types.fits(coordinate, types.i32) else outside
    if coordinate.dtype.itemsize < 8:
        return coordinate
    if at_least(coordinate, -(2**31)) and at_least(2**31 - 1, coordinate):
        return coordinate
    word = convert(coordinate, types.i32)
    return where(convert(word, coordinate.dtype) == coordinate, word, outside)


def _cache_policy(cache: Eviction | None) -> Any:
    """Inline PTX, since neither nvvm nor LLVM has `createpolicy`."""
    if cache is None:
        return None
    text = f"createpolicy.fractional.L2::{choice(cache, 'cache', get_args(Eviction))}.b64 $0, 1.0;"
    return assembly(text, "=l", [], [named_type("i64")], pure=True)[0]


def wait_stores(pending: int = 0, *, reads_only: bool = False) -> None:
    """Waits for this thread's TMA stores: `cp.async.bulk.wait_group`.

    Args:
        pending: How many of the newest may stay in flight: 0 to 63, known at compile time.
        reads_only: If true, it waits only until they have read their tiles, which may then be
            refilled. Known at compile time.

    Limits:
        The thread that started the stores calls it, before a tile is reused and before the block
        exits.

    GPUs:
        sm_90 and later.
    """
    device_target("nv.wait_stores", "tma")
    nvvm.cp_async_bulk_wait_group(
        static_integer(pending, "pending", 0, 63), read=reads_only or None
    )


def fence_async_proxy(space: Literal["shared", "global"] = "shared") -> None:
    """Lets TMA and tensor cores read or overwrite what this thread wrote: `fence.proxy.async`.

    Args:
        space: Where it wrote: `"shared"` or `"global"`.

    Limits:
        Each thread that wrote calls it, and a barrier follows. The simulator reports a missing one
        as a `race`.

    GPUs:
        All. Before sm_90 it is no instruction.
    """
    choice(space, "space", ("shared", "global"))
    if not device_target("nv.fence_async_proxy").arch.has("tma"):
        return
    if space == "global":
        nvvm.fence_proxy(nvvm.ProxyKind.async_global)
    else:
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
