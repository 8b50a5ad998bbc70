"""Tensors that a kernel declares for itself, in shared memory or in a thread's registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import DTypeLike

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import memref
from nvdsl.ir.trace import assigned_name, current
from nvdsl.language.core import types
from nvdsl.language.core.conversion import choice, static_integer
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Scalar, multiple_of
from nvdsl.language.memory.buffers import Memory, Storage
from nvdsl.language.memory.shared_plan import reserve_shared, shared_plan
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.language.target import device_target
from nvdsl.layout.shared import TILE_ALIGNMENT, SharedLayout
from nvdsl.runtime.spans import VECTOR_BYTES
from nvdsl.runtime.tensor_maps import SWIZZLE_MODES
from nvdsl.runtime.views import row_major_strides

MAX_LOCAL_BYTES = 512 * 1024

Shape = int | tuple[int, ...] | list[int]


@dataclass(frozen=True)
class Tile:
    """Describes a tile in shared memory, for `nv.shared` and `nv.pipeline`. It holds no memory.

    `TensorMap.tile` gives the one that fits a tensor map.

    Args:
        shape: Its sides, known at compile time.
        dtype: The type of its elements.
        swizzle: The swizzle width in bytes: 128, 64, 32, 16 or None. A row is a multiple of it.
    """

    shape: tuple[int, ...]
    """Its sides."""
    dtype: DTypeLike
    """The type of its elements."""
    swizzle: int | None = None
    """The swizzle width in bytes, or None."""

    def __post_init__(self) -> None:
        sides = self.shape if isinstance(self.shape, tuple | list) else (self.shape,)
        object.__setattr__(self, "shape", tuple(sides))

    @property
    def nbytes(self) -> int:
        """How many bytes a copy of the whole tile moves, which is what its mbarrier expects."""
        return math.prod(self.shape) * types.as_dtype(self.dtype).itemsize


def _static_shape(shape: Shape | None) -> tuple[int, ...]:
    sides = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(static_integer(side, "a side of the shape", 1, 2**31) for side in sides)


class _Tiles(NamedTuple):
    """Tiles one after the other, each starting where TMA and wgmma need it to."""

    dtype: DType
    shape: tuple[int, ...]
    layout: SharedLayout

    def tensor(self, memory: Memory, start: int | Scalar = 0) -> Tensor:
        dtype, shape, layout = self
        return Tensor(memory, dtype, shape, layout.strides, start=start, shared_layout=layout)


def _tiles(
    shape: Shape | Tile, dtype: DTypeLike | None, swizzle: int | None, stages: int | None
) -> _Tiles:
    outer: tuple[int, ...] = () if stages is None else (static_integer(stages, "stages", 1, 2**31),)
    if isinstance(shape, Tile):
        if dtype is not None or swizzle is not None:
            raise CompileError("a tile has its own type and swizzle", "Pass the tile alone.")
        sides, dtype, swizzle = _static_shape(shape.shape), shape.dtype, shape.swizzle
    else:
        sides, swizzle = _static_shape(shape), swizzle or None
        if swizzle:
            outer, sides = (*outer, *sides[:-2]), sides[-2:]
    if not sides:
        raise CompileError("a tile needs at least one axis", "Use the shape 1.")
    element = types.as_dtype(dtype)
    choice(swizzle, "swizzle", SWIZZLE_MODES)
    if swizzle and (row_bytes := sides[-1] * element.itemsize) % swizzle:
        raise CompileError(
            f"a row of {sides[-1]} {element} is {row_bytes} bytes, which is not a "
            f"multiple of the {swizzle}-byte swizzle",
            "Change the shape, or use a narrower swizzle.",
        )
    layout = SharedLayout.of_tile(sides, element.itemsize, swizzle, stages=outer)
    return _Tiles(element, (*outer, *sides), layout)


def _allocate(name: str, tiles: _Tiles) -> Tensor:
    dtype, _, layout = tiles
    memory = reserve_shared(name, (layout.nbytes // dtype.itemsize,), dtype, layout.alignment)
    return shared_plan().begin_lifetime(tiles.tensor(memory))


def shared(
    shape: Shape | Tile,
    dtype: DTypeLike | None = None,
    *,
    swizzle: int | None = None,
    stages: int | None = None,
) -> Tensor:
    """Declares a tensor that the block's threads share: CUDA's `__shared__`.

    Its contents start undefined. nvdsl lays out shared memory, and opts in to more than 48 KiB.
    Every argument is known at compile time.

    Args:
        shape: One side or a tuple of them. Or an `nv.Tile`, which brings its type and its swizzle.
        dtype: The type of its elements.
        swizzle: The width in bytes of the layout that TMA and tensor cores read: 128, 64, 32 or 16.
            A row is a multiple of it. Indexing hides it.
        stages: Adds a first axis of so many tiles, each aligned as TMA needs.

    Limits:
        A kernel's total is at most the target's `max_shared_bytes_per_block`: 227 KiB on sm_90. The
        simulator reports the use of what nothing wrote as `uninitialized`, and a missing barrier as
        a `race`.
    """
    if isinstance(shape, Tile) or swizzle or stages is not None:
        return _allocate(assigned_name("tile"), _tiles(shape, dtype, swizzle, stages))
    sides, element = _static_shape(shape), types.as_dtype(dtype)
    memory = reserve_shared(assigned_name("tensor"), sides, element, TILE_ALIGNMENT)
    tensor = Tensor(memory, element, sides, row_major_strides(sides), whole=True)
    return shared_plan().begin_lifetime(tensor)


def shared_tiles(name: str, tile: Tile, stages: int | None) -> Tensor:
    return _allocate(name, _tiles(tile, None, None, stages))


def reinterpret(
    tensor: Tensor,
    shape: Shape | Tile,
    dtype: DTypeLike | None = None,
    *,
    swizzle: int | None = None,
    stages: int | None = None,
) -> Tensor:
    """Gives a shared tensor's first bytes the layout that `nv.shared` would give these arguments.

    It moves nothing and waits for nothing, so it suits a pipeline's slot that is borrowed for a
    while.

    Args:
        tensor: A view of shared memory with no gaps: whole rows or, if it is swizzled, a whole
            tile.
        shape: As in `nv.shared`, so it may be an `nv.Tile`.
        dtype: As in `nv.shared`.
        swizzle: As in `nv.shared`.
        stages: As in `nv.shared`.

    Limits:
        A view with too few bytes, or that is not known to be aligned for the new layout, is
        refused.
    """
    tensor, tiles = (
        require_tensor(tensor, "the tensor")._tile(),
        _tiles(shape, dtype, swizzle, stages),
    )
    if tensor._memory.space != "shared" or not _is_dense(tensor):
        raise CompileError(
            f"this reinterprets {tensor!r}, which is not one run of bytes in shared memory",
            "Take whole rows of a tensor or, if it is swizzled, a whole tile.",
        )
    layout, size = tiles.layout, tiles.dtype.itemsize
    # No element of a swizzled tile leaves its row of the atom, and the last one ends such a row.
    needed = (layout.offset([side - 1 for side in tiles.shape]) + 1) * size
    if needed > tensor.nbytes:
        raise CompileError(
            f"the new layout takes {needed} bytes, and {tensor!r} has {tensor.nbytes}",
            "Use a smaller shape, or nv.free_shared and a tensor of its own.",
        )
    offset = tensor._logical_offset([0] * tensor.ndim)
    alignment = layout.alignment if layout.swizzle_width else size
    if multiple_of(offset) % alignment:
        raise CompileError(
            f"the new layout must start on {alignment} bytes, and this view is not known to",
            "Slice it so; nv.assume_multiple states what the compiler cannot see.",
        )
    for buffer in shared_plan().behind(tensor._memory):
        buffer.alignment = max(buffer.alignment, alignment)
    return tiles.tensor(tensor._memory, offset // size)


def _is_dense(view: Tensor) -> bool:
    """Whether its elements fill a range of bytes, in any order."""
    if not all(isinstance(number, int) for number in (*view.shape, *view.strides)):
        return False
    axes = list(zip(view.strides, view.shape, strict=True))
    if layout := view._shared_layout:
        axis, columns = layout.contiguous_axis, layout.swizzle_width // layout.itemsize
        if axis is None or view.shape[axis] % columns or multiple_of(view._origin[axis]) % columns:
            return False
        axes[axis] = 1, columns
        axes.append((layout.atom_stride // layout.itemsize, view.shape[axis] // columns))
    axes = sorted(axis for axis in axes if axis[1] != 1)
    return all(
        stride == math.prod(size for _, size in axes[:i]) for i, (stride, _) in enumerate(axes)
    )


def local(shape: Shape, dtype: DTypeLike) -> Tensor:
    """Declares an array that each thread has to itself, as `float a[8] = {}` does in CUDA.

    It starts as zeros. It lives in registers as long as every index is known at compile time, after
    unrolling, and otherwise in local memory.

    Args:
        shape: One side or a tuple of them, known at compile time.
        dtype: The type of its elements.

    Limits:
        It has at most 512 KiB. Atomics and `nv.copy` do not take it.
    """
    array = _allocate_local(_static_shape(shape), types.as_dtype(dtype))
    array._memory.zero(array.dtype)
    return array


def variable(initial: int | Scalar, dtype: DType) -> Tensor:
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
