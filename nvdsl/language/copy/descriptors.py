"""TMA descriptors (`CUtensorMap`) in a kernel: their MLIR type, and writing one on the device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.errors import CompileError
from nvdsl.ir.builder import (
    assembly,
    cast,
    emit,
    intrinsic,
    named_type,
    nvvm,
    only_if,
    pointer_type,
)
from nvdsl.ir.trace import WARP, current
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import raw_integer
from nvdsl.language.core.divergence import all_get_here
from nvdsl.language.core.indices import lane_idx, threads_that_may_reach, warp_idx
from nvdsl.language.core.treedefs import Static, TreeDef
from nvdsl.language.core.values import Scalar, check_in_scope, raw, wrap
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.allocation import Tile, shared_tiles
from nvdsl.language.memory.buffers import Storage
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.synchronization import sync_warp
from nvdsl.runtime.tensor_maps import MAX_SIDE, SWIZZLE_MODES, TMA_ALIGNMENT, BoxLayout

#: `tensormap.replace` numbers f64 and bf16 otherwise than `CUtensorMapDataType` does.
_ELEMTYPES = {"float64": 9, "bfloat16": 10}


def descriptor_type(layout: BoxLayout) -> str:
    element = types.register_type(types.storage_dtype(types.as_dtype(layout.dtype)))
    sides = "x".join(map(str, layout.encoded_box))
    tile = f"memref<{sides}x{element}, #gpu.address_space<workgroup>>"
    swizzle = f"swizzle_{layout.swizzle}b" if (layout.swizzle or 0) > 16 else "none"
    options = f"swizzle = {swizzle}, l2promo = l2promo_128b, oob = zero, interleave = none"
    return f"!nvgpu.tensormap.descriptor<tensor = {tile}, {options}>"


class Descriptor:
    """A `!nvgpu.tensormap.descriptor`, and the storage of the array that it describes."""

    def __init__(self, mlir: Any, storage: Storage) -> None:
        self._mlir, self.storage, self._scope = mlir, storage, current().scope

    @property
    def mlir(self) -> Any:
        check_in_scope(self._scope)
        return self._mlir

    def pointer(self) -> Any:
        return cast(self.mlir, pointer_type())

    def _treedef(self) -> TreeDef:
        return _DescriptorDef(self._mlir.type, self.storage)


@dataclass(frozen=True)
class _DescriptorDef(TreeDef):
    """It leaves a region as a pointer, since MLIR cannot lower an `arith.select` of its type."""

    type: Any
    storage: Storage = field(compare=False)

    def mlir_types(self) -> list[Any]:
        return [pointer_type()]

    def flatten(self, source: Static) -> list[Any]:
        return [source.value.pointer()]

    def unflatten(self, mlir: Iterator[Any]) -> Descriptor:
        return Descriptor(cast(next(mlir), self.type), self.storage)

    def join(self, other: _DescriptorDef) -> TreeDef:
        self.storage.merge(other.storage)
        return self


def write_descriptor(
    array: Tensor, layout: BoxLayout, workspace: Tensor | None, is_empty: Scalar
) -> Descriptor:
    """A warp fills a descriptor in shared memory, and publishes it in `workspace`.

    The steps are those of "tensormap.cp_fenceproxy" in the PTX manual.
    """
    device_target("a tensor map that a kernel makes", "tensormap.replace")
    _check_array(array, is_empty)
    workspace = _checked_workspace(workspace)
    staging = _staging()
    staging[lane_idx] = 0
    # Copies in flight may have yet to read the descriptor that this one replaces.
    _drain_tma()
    sync_warp()
    with only_if(raw(lane_idx == 0)):
        # No size may be 0. Copies then miss the one element that is claimed.
        address = where(is_empty, _address(workspace), _address(array))
        for name, *operands in _fields(array, layout, address, is_empty):
            intrinsic(f"llvm.nvvm.tensormap.replace.{name}", [staging._pointer(), *operands])
    sync_warp()
    workspace._memory.storage.mark("written")
    # Inline PTX, since neither nvvm nor LLVM has this instruction.
    copy = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    source = staging._memory.shared_address(staging._byte_offset([0]))
    addresses = [raw(_address(workspace)), raw(source)]
    assembly(f"{copy} [$0], [$1], {TENSOR_MAP_BYTES};", "l,r", addresses, [])
    # `nvgpu.tma.fence.descriptor` has the system's scope, which is wider than this needs.
    pointer = workspace._pointer()
    nvvm.fence_proxy_acquire(nvvm.MemScopeKind.GPU, pointer, raw_integer(TENSOR_MAP_BYTES, ""))
    # Triton reports that some versions of ptxas let a copy overtake that fence.
    _drain_tma()
    return Descriptor(cast(pointer, named_type(descriptor_type(layout))), array._memory.storage)


def _fields(
    array: Tensor, layout: BoxLayout, address: Scalar, is_empty: Scalar
) -> Iterator[tuple[Any, ...]]:
    """Each field's name and operands. The hardware counts axes from the innermost."""

    def word(value: int | Scalar) -> Any:
        return raw_integer(value, "a field")

    yield "global.address", raw(address)
    yield "rank", word(array.ndim - 1)
    yield "elemtype", word(_ELEMTYPES.get(layout.dtype.name, layout.data_type))
    yield "swizzle.mode", word(SWIZZLE_MODES[layout.swizzle])
    yield "interleave.layout", word(0)
    yield "fill.mode", word(0)
    axes = zip(array.shape, array.strides, layout.copy_box, strict=True)
    for number, (size, stride, side) in enumerate(reversed(list(axes))):
        yield "global.dim", word(number), word(where(is_empty, 1, size))
        yield "box.dim", word(number), word(side)
        yield "element.stride", word(number), word(1)
        if number:
            nbytes = where(is_empty | (size == 1), TMA_ALIGNMENT, stride * array.dtype.itemsize)
            yield "global.stride", word(number - 1), raw_integer(nbytes, "a stride", types.i64)


def _drain_tma() -> None:
    nvvm.cp_async_bulk_commit_group()
    nvvm.cp_async_bulk_wait_group(0, read=True)


def _address(tensor: Tensor) -> Scalar:
    return wrap(emit("llvm.ptrtoint", [tensor._pointer()], named_type("i64")), types.u64)


def _staging() -> Tensor:
    """128 bytes of shared memory for each warp that gets here."""
    if not all_get_here(WARP):
        raise CompileError(
            "a whole warp must make a tensor map, and only some of its lanes get here",
            "Make it under `if nv.warp_idx == 0`, and choose the lane that copies after that.",
        )
    reaching, _ = threads_that_may_reach(current().scope)
    warps = [
        first // WARP
        for first in range(0, reaching.size, WARP)
        if reaching[first : first + WARP].any()
    ] or [0]
    count = warps[-1] - warps[0] + 1
    tiles = shared_tiles("tensor_map", Tile((WARP,), types.u32), count)
    return tiles.at(warp_idx - warps[0] if count > 1 else 0)


def _check_array(array: Tensor, is_empty: Scalar) -> None:
    """The rules that the driver applies on the host."""
    if array._memory.space != "global" or not (
        is_same(array.strides[-1], 1) or is_same(array.shape[-1], 1)
    ):
        raise CompileError(
            f"TMA needs a global array whose last axis is contiguous, and this is {array!r}"
            + " with another stride" * (array._memory.space == "global"),
            "Map a slice of an array that the kernel was given, with no step on its last axis.",
        )
    check(
        is_empty | (_address(array) % TMA_ALIGNMENT == 0),
        f"the tensor map's array does not start on a multiple of {TMA_ALIGNMENT} bytes",
        "Map a view that starts on such a multiple.",
    )
    for axis, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        cause = f"axis {axis} of the tensor map's array is longer than {MAX_SIDE}: it has {{}}"
        check(size <= MAX_SIDE, cause, "Map a part at a time.", size)
        if axis < array.ndim - 1:
            nbytes = stride * array.dtype.itemsize
            is_unused = is_empty | (size == 1)
            check(
                is_unused | (nbytes >= 0),
                f"TMA needs a stride that is not negative: that of axis {axis} is {{}}",
                "Map the view forwards, and reverse the coordinates and the tile.",
                nbytes,
            )
            check(
                is_unused | (nbytes % TMA_ALIGNMENT == 0),
                f"TMA needs a stride that is a multiple of {TMA_ALIGNMENT} bytes: "
                f"that of axis {axis} is {{}}",
                "Pad the array's rows, and map a slice of it.",
                nbytes,
            )


def _checked_workspace(workspace: Tensor | None) -> Tensor:
    remedy = (
        f"Pass a u8 array with a row of {TENSOR_MAP_BYTES} for each map in use at once, "
        "and write workspace=rows[nv.block_idx.x]."
    )
    if not (
        isinstance(workspace, Tensor)
        and (workspace._memory.space, workspace.ndim) == ("global", 1)
        and is_same(workspace.strides[0], 1)
    ):
        raise CompileError("a tensor map that a kernel makes needs a row of global memory", remedy)
    check(
        (workspace.nbytes >= TENSOR_MAP_BYTES) & (_address(workspace) % TENSOR_MAP_BYTES == 0),
        f"the workspace needs {TENSOR_MAP_BYTES} bytes, which start on a multiple of that",
        remedy,
    )
    return workspace
