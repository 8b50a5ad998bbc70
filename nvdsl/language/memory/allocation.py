"""Tensors that a kernel declares for itself, in shared memory or in a thread's registers."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nvdsl.device import SharedRegion
from nvdsl.errors import CompileError, Place
from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, gpu, memref
from nvdsl.ir.memrefs import workgroup_space
from nvdsl.ir.trace import Scope, assigned_name, current, user_place
from nvdsl.language.core import types
from nvdsl.language.core.conversion import choice, static_integer
from nvdsl.language.core.types import DType
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.layout.shared import TILE_ALIGNMENT, SharedLayout
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import SWIZZLE_MODES
from nvdsl.runtime.views import row_major_strides

MAX_STATIC_SHARED_BYTES = 48 * 1024
MAX_LOCAL_BYTES = 512 * 1024


@dataclass(frozen=True)
class Tile:
    """The shape, type and swizzle of a tile in shared memory, as `tensor_map.tile` gives them."""

    shape: tuple[int, ...]
    dtype: Any
    swizzle: int | None = None

    @property
    def nbytes(self) -> int:
        """How many bytes a copy of the whole tile moves."""
        return math.prod(self.shape) * types.as_dtype(self.dtype).itemsize


class _Buffer(NamedTuple):
    name: str
    mlir: Any
    nbytes: int
    alignment: int
    place: Place


@dataclass
class SharedPlan:
    """A kernel's shared tensors, which get their places once all of them are known."""

    buffers: list[_Buffer] = field(default_factory=list)
    regions: tuple[SharedRegion, ...] = ()
    dynamic_bytes: int = 0

    def lay_out(self) -> None:
        # A loop that was traced twice leaves its first tensors unused.
        for buffer in list(self.buffers):
            if next(iter(buffer.mlir.uses), None) is None:
                self.buffers = [other for other in self.buffers if other is not buffer]
                buffer.mlir.owner.erase()
        padded = sum(buffer.nbytes + buffer.alignment for buffer in self.buffers)
        if padded <= MAX_STATIC_SHARED_BYTES:
            self._lay_out_statically()
        else:
            self._lay_out_dynamically()

    def _lay_out_statically(self) -> None:
        """A symbol for each tensor lets the simulator see an overrun from one into the next."""
        for buffer in self.buffers:
            bindings.memref.global_(
                buffer.mlir.owner.attributes["name"].value,
                buffer.mlir.type,
                sym_visibility="private",
                initial_value=ir.UnitAttr.get(),
                alignment=buffer.alignment,
                ip=ir.InsertionPoint.at_block_begin(current().symbols),
            )

    def _lay_out_dynamically(self) -> None:
        self.buffers.sort(key=lambda buffer: -buffer.alignment)
        self._place(gap=VECTOR_BYTES)
        if self.dynamic_bytes > device_target("shared memory").arch.max_shared_bytes_per_block:
            self._place(gap=0)
        byte = ir.IntegerType.get_signless(8)
        whole = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], byte, None, workgroup_space())
        trace = current()
        with trace.inside(Scope(trace, None, ir.InsertionPoint.at_block_begin(trace.entry))):
            window = gpu.dynamic_shared_memory(whole)
            for buffer, region in zip(self.buffers, self.regions, strict=True):
                offset = arith.constant(ir.IndexType.get(), region.offset)
                buffer.mlir.replace_all_uses_with(memref.view(buffer.mlir.type, window, offset, []))
        for buffer in self.buffers:
            buffer.mlir.owner.erase()

    def _place(self, gap: int) -> None:
        """An overrun shows only if it lands in a gap. One after a swizzled tile costs 1 KiB."""
        regions, free = [], 0
        for buffer in self.buffers:
            regions.append(
                SharedRegion(buffer.name, _round_up(free, buffer.alignment), buffer.nbytes)
            )
            self.dynamic_bytes = regions[-1].offset + buffer.nbytes
            free = self.dynamic_bytes + (gap if buffer.alignment <= TILE_ALIGNMENT else 0)
        self.regions = tuple(regions)


def shared_plan() -> SharedPlan:
    trace = current()
    if trace.shared_plan is None:
        trace.shared_plan = SharedPlan()
        trace.finishers.append(trace.shared_plan.lay_out)
    return trace.shared_plan


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _static_shape(shape: Any) -> tuple[int, ...]:
    sides = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(static_integer(side, "a side of the shape", 1, 2**31) for side in sides)


def reserve_shared(name: str, shape: tuple[int, ...], dtype: DType, alignment: int) -> Memory:
    device_target("shared memory")
    plan, element = shared_plan(), types.register_type(types.storage_dtype(dtype))
    # The number keeps the symbol apart from PTX's own words, the kernel and its namesakes.
    symbol = f"{re.sub(r'[^A-Za-z0-9]', '_', name)}${len(plan.buffers)}"
    with current().prologue():
        mlir = memref.get_global(ir.MemRefType.get(shape, element, None, workgroup_space()), symbol)
    plan.buffers.append(
        _Buffer(name, mlir, math.prod(shape) * dtype.itemsize, alignment, user_place())
    )
    return Memory(mlir, "shared", alignment, Storage(name))


def shared(
    shape: Any, dtype: Any = None, *, swizzle: int | None = None, stages: int | None = None
) -> Tensor:
    """A tensor that the threads of a block share. Its contents start undefined.

    `shape` may be a tensor map's `.tile`, which brings the type and the swizzle. `stages` adds a
    first axis of that many tiles.
    """
    if isinstance(shape, Tile):
        if dtype is not None or swizzle is not None:
            raise CompileError("a tile has its own type and swizzle", "Write nv.shared(tile).")
        return shared_tiles(assigned_name("tile"), shape, stages)
    sides = _static_shape(shape)
    outer = () if stages is None else _static_shape(stages)
    if swizzle:
        tile = Tile(sides[-2:], dtype, swizzle)
        return _allocate(assigned_name("tile"), tile, (*outer, *sides[:-2]))
    if outer:
        return _allocate(assigned_name("tile"), Tile(sides, dtype), outer)
    element = types.as_dtype(dtype)
    memory = reserve_shared(assigned_name("tensor"), sides, element, TILE_ALIGNMENT)
    return Tensor(memory, element, sides, row_major_strides(sides), whole=True)


def shared_tiles(name: str, tile: Tile, stages: int | None) -> Tensor:
    return _allocate(name, tile, () if stages is None else _static_shape(stages))


def _allocate(name: str, tile: Tile, outer: tuple[int, ...]) -> Tensor:
    """Tiles one after the other, each starting where TMA and wgmma need it to."""
    dtype, shape = types.as_dtype(tile.dtype), _static_shape(tile.shape)
    size, width = dtype.itemsize, tile.swizzle
    choice(width, "swizzle", SWIZZLE_MODES)
    if width and shape[-1] * size % width:
        raise CompileError(
            f"a row of {shape[-1]} {dtype} is {shape[-1] * size} bytes, which is not a "
            f"multiple of the {width}-byte swizzle",
            "Change the shape, or use a narrower swizzle.",
        )
    layout = SharedLayout.of_tile(shape, size, width, stages=outer)
    memory = reserve_shared(name, (layout.nbytes // size,), dtype, layout.alignment)
    return Tensor(memory, dtype, (*outer, *shape), layout.strides, shared_layout=layout)


def local(shape: Any, dtype: Any) -> Tensor:
    """An array of zeros that each thread has to itself.

    It lives in registers as long as every index is known at compile time, after unrolling.
    """
    array = _allocate_local(_static_shape(shape), types.as_dtype(dtype))
    array._memory.zero(array.dtype)
    return array


def variable(initial: int, dtype: DType) -> Tensor:
    """One number of each thread's, which library code may change in any branch or loop."""
    cell = _allocate_local((), dtype)
    cell[()] = initial
    return cell


def _allocate_local(sides: tuple[int, ...], element: DType) -> Tensor:
    device_target("nv.local")
    nbytes = math.prod(sides) * element.itemsize
    if nbytes > MAX_LOCAL_BYTES:
        raise CompileError(
            f"the array has {nbytes} bytes, and a thread may have {MAX_LOCAL_BYTES}",
            "Pass a global array as scratch space.",
        )
    stored = types.register_type(types.storage_dtype(element))
    with current().prologue():
        mlir = memref.alloca(ir.MemRefType.get(sides, stored), [], [], alignment=VECTOR_BYTES)
    memory = Memory(mlir, "local", VECTOR_BYTES, Storage(assigned_name("")))
    for scope in current().scope.outwards():
        memory.storage.mark(scope)
    return Tensor(memory, element, sides, row_major_strides(sides), whole=True)
