"""TMA: one thread asks the copy engine to move a box between global and shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvgpu, nvvm, pointer_type
from nvdsl.ir.trace import current, tracing
from nvdsl.language.core import types
from nvdsl.language.core.conversion import choice, integer, raw_index, raw_integer, static_integer
from nvdsl.language.core.pytrees import sketch
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, check_in_scope, multiple_of
from nvdsl.language.memory.allocation import TMA_TILE_ALIGNMENT, Tile
from nvdsl.language.memory.buffers import Storage, cast
from nvdsl.language.memory.tensors import Tensor, is_same, require_tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.clusters import cluster_size
from nvdsl.language.threads.mbarriers import MBarrier
from nvdsl.runtime.tensor_maps import TMA_ALIGNMENT, BoxLayout, MappedArray, box_layout
from nvdsl.runtime.views import row_major_strides

_INTEGERS = (types.i32, types.u32, types.i64, types.u64)
_HALVES = (types.f16, types.bf16)
_REDUCTIONS: dict[str, tuple[DType, ...]] = {
    "add": (types.i32, types.u32, types.u64, types.f32, *_HALVES),
    "min": (*_INTEGERS, *_HALVES),
    "max": (*_INTEGERS, *_HALVES),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
}


def descriptor_type(layout: BoxLayout) -> str:
    element = types.register_type(types.storage_dtype(types.as_dtype(layout.dtype)))
    tile = f"memref<{'x'.join(map(str, layout.copy_box))}x{element}, #gpu.address_space<workgroup>>"
    swizzle = f"swizzle_{layout.swizzle}b" if (layout.swizzle or 0) > 16 else "none"
    options = f"swizzle = {swizzle}, l2promo = l2promo_128b, oob = zero, interleave = none"
    return f"!nvgpu.tensormap.descriptor<tensor = {tile}, {options}>"


class TensorMap(MappedArray):
    """An array, and the box of it that TMA moves at a time. Make it on the host, and pass it.

    Boxes and coordinates are in NumPy's axis order. Loads fill with zeros what lies outside the
    array, and stores leave it out.
    """

    def __init__(self, array: Any, box: int | tuple[int, ...], swizzle: int | None = 128) -> None:
        trace = tracing()
        if trace is None:
            super().__init__(array, box, swizzle)
        elif trace.target is None:
            self._source = require_tensor(array, "a tensor map's array")
            self.shape = array.shape
            self._layout = box_layout(array.dtype._numpy, array.ndim, box, swizzle)
        else:
            raise CompileError("a tensor map cannot be made in a kernel", "Pass it as an argument.")

    @classmethod
    def _parameter(
        cls, layout: BoxLayout, shape: Sequence[Any], mlir: Any, storage: Storage
    ) -> TensorMap:
        """The map as a kernel receives it."""
        self = cls.__new__(cls)
        self._layout, self.shape = layout, tuple(shape)
        self._mlir, self._storage, self._scope = mlir, storage, current().body
        return self

    _mlir: Any
    _storage: Storage
    _scope: Any

    @property
    def dtype(self) -> Any:
        return types.as_dtype(self._layout.dtype)

    @property
    def tile(self) -> Tile:
        """What a box is in shared memory, for `nv.shared` and `nv.pipeline`."""
        return Tile(self.box, self.dtype, self.swizzle)

    def _descriptor(self) -> Any:
        device_target("TMA", "tma")
        if not hasattr(self, "_mlir"):
            raise CompileError(
                "this tensor map was not passed to the kernel", "Make it an argument."
            )
        check_in_scope(self._scope)
        return self._mlir

    def _copies(self, tile: Any, coordinates: Any) -> Iterator[tuple[Any, list[Any]]]:
        """For each instruction, the byte offset in the tile's memory, and the coordinates."""
        tile = require_tensor(tile, "the tile")._tile()
        self._check_tile(tile)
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
        for column in range(0, self.box[-1], self._layout.copy_box[-1]):
            # The hardware takes the innermost coordinate first.
            yield (
                tile._logical_offset([0] * (tile.ndim - 1) + [column]),
                [inner + column, *outer[::-1]],
            )

    def _check_tile(self, tile: Tensor) -> None:
        """Axes of one element may be left out, of the box or of the tile."""
        swizzle, copy_box = tile._swizzle, self._layout.copy_box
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
                swizzle.axis == tile.ndim - 1 and multiple_of(swizzle.start) % copy_box[-1] == 0
            )
        if not alike or (tile._memory.space, tile.dtype, swizzle and swizzle.span) != (
            "shared",
            self.dtype,
            self.swizzle,
        ):
            raise CompileError(
                f"the box is {self.box} of {self.dtype} with swizzle {self.swizzle}, and the tile, "
                f"{tile!r} with swizzle {swizzle and swizzle.span}, is not laid out so",
                "Make the tile with nv.shared(tensor_map.tile).",
            )
        if isinstance(tile._offset, int) and tile._offset % TMA_TILE_ALIGNMENT:
            raise CompileError(
                f"the tile starts {tile._offset} bytes into its tensor, "
                f"and TMA needs a multiple of {TMA_TILE_ALIGNMENT}",
                "Make the tiles with nv.shared(tensor_map.tile, stages=n).",
            )

    def _window(self, tile: Tensor, offset: Any) -> Any:
        return tile._memory.window(offset, self._layout.copy_box, types.storage_dtype(self.dtype))

    def load(
        self, tile: Tensor, coordinates: Any, barrier: MBarrier, *, multicast: Any = None
    ) -> None:
        """Starts copying the box at `coordinates` into `tile`. Its bytes count at `barrier`.

        `multicast` is a mask of ranks in the cluster: each of those blocks gets the box, and the
        bytes at its own barrier.
        """
        descriptor = self._descriptor()
        if not isinstance(barrier, MBarrier):
            raise CompileError(
                f"the barrier is {sketch(barrier)}", "Pass one mbarrier, as in full[stage]."
            )
        mask = None
        if multicast is not None:
            if not isinstance(multicast, Value):
                static_integer(multicast, "the multicast mask", 1, (1 << cluster_size()) - 1)
            mask = raw_integer(multicast, "the multicast mask", types.u16)
        barrier._expect_load(self.tile.nbytes, mask is not None)
        group, index = barrier._group_and_index()
        for offset, where in self._copies(tile, coordinates):
            window, indices = self._window(tile, offset), list(map(raw_index, where))
            nvgpu.tma_async_load(window, group, descriptor, indices, index, multicast_mask=mask)

    def store(self, tile: Tensor, coordinates: Any, *, reduce: str | None = None) -> None:
        """Starts copying `tile` to the box at `coordinates`, as one group for `nv.wait_stores`.

        With `reduce` ("add", "min", "max", "and", "or" or "xor"), it is combined atomically with
        what is there.
        """
        descriptor = self._descriptor()
        if reduce is not None and self.dtype not in (
            allowed := choice(reduce, "reduce", _REDUCTIONS)
        ):
            raise CompileError(
                f"TMA cannot {reduce} elements of {self.dtype}",
                f"It can for {', '.join(map(str, allowed))}.",
            )
        self._storage.mark("written")
        self._storage.mark("stored by TMA")
        for offset, where in self._copies(tile, coordinates):
            if reduce is None:
                nvgpu.tma_async_store(
                    self._window(tile, offset), descriptor, list(map(raw_index, where))
                )
            else:
                nvvm.cp_async_bulk_tensor_reduce(
                    cast(descriptor, pointer_type()),
                    tile._memory.pointer(offset),
                    nvvm.TMAReduxKind[reduce.upper()],
                    [raw_integer(coordinate, "a coordinate") for coordinate in where],
                )
        nvvm.cp_async_bulk_commit_group()

    def prefetch(self) -> None:
        """Fetches the map itself into the cache, ahead of its first copy."""
        nvgpu.tma_prefetch_descriptor(self._descriptor())


def wait_stores(pending: int = 0, *, reads_only: bool = False) -> None:
    """Waits for all but the newest `pending` of this thread's TMA stores.

    With `reads_only`, only until they have read their tiles, which may then be refilled or left.
    """
    device_target("nv.wait_stores", "tma")
    nvvm.cp_async_bulk_wait_group(
        static_integer(pending, "pending", 0, 63), read=reads_only or None
    )


def fence_async_proxy(space: str = "shared") -> None:
    """Lets TMA and wgmma follow this thread's writes to "shared" or "global" memory.

    A barrier comes after it.
    """
    device_target("nv.fence_async_proxy", "tma")
    if choice(space, "space", ("shared", "global")) == "global":
        nvvm.fence_proxy(nvvm.ProxyKind.async_global)
    else:
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
