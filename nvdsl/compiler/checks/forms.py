"""Refuses the forms of an op on which the stock lowering would abort, or give wrong values.

Ops that no trace has are checked by the passes that lower them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from nvdsl.compiler import gpu_binary
from nvdsl.compiler.checks import sides
from nvdsl.compiler.passes import mma_sync
from nvdsl.ir.bindings import ir
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.memrefs import GENERIC, GLOBAL, SHARED, address_space
from nvdsl.ir.rewriting import attribute, children, find_ops, operand_groups


def check_ops(module: Any) -> None:
    for unit in children(module, "gpu.module"):
        sides.check_kernel(unit)
    for op in find_ops(module, *_STRIDED):
        _strided(op)
    for op in find_ops(module, *_CHECKS):
        _CHECKS[op.name](op)


def _alloc(op: Any) -> None:
    if address_space(kind := op.results[0].type) not in (GENERIC, GLOBAL) or "private" in str(kind):
        cause = f"'{op.name}' allocates global memory, and {kind} is in another space"
        raise error_at(op, cause, "For shared or local memory, give the kernel an attribution.")


def _strided(op: Any) -> None:
    for value in (*op.operands, *op.results):
        if isinstance(value.type, ir.MemRefType):
            try:
                value.type.get_strides_and_offset()
            except RuntimeError:
                cause = f"'{op.name}' cannot take the layout of {value.type}, which has no strides"
                raise error_at(op, cause, "Use the default layout, or a strided one.") from None


def _function(op: Any) -> None:
    first_attribution = len(op.attributes["function_type"].value.inputs)
    in_shared = 0 if (count := attribute(op, "workgroup_attributions")) is None else count.value
    for number, array in enumerate(op.regions[0].blocks[0].arguments[first_attribution:]):
        kind = array.type
        word, space = ("workgroup", SHARED) if number < in_shared else ("private", GENERIC)
        plain = ir.MemRefType.get(kind.shape, kind.element_type, None, kind.memory_space)
        if kind != plain or not kind.has_static_shape or address_space(kind) != space:
            raise error_at(
                op,
                f"a gpu.launch or a gpu.func cannot have {kind} as a {word} attribution",
                f"Give it a static shape, the default layout and #gpu.address_space<{word}>.",
            )
    for name in ("known_block_size", "known_cluster_size", "known_grid_size"):
        if not all(0 < size < 2**31 - 1 for size in attribute(op, name) or ()):
            cause = f"'{op.name}' has a {name} of {list(op.attributes[name])}"
            raise error_at(op, cause, "Correct the attribute, or remove it.")


def _whole_bytes(op: Any) -> None:
    if (element := op.operands[0].type.element_type).width < 8:
        cause = f"'{op.name}' reads packed elements, and a memref gives each {element} a byte"
        raise error_at(op, cause, "Move them as i8, and take those apart with vector.bitcast.")


def _async_copy(op: Any) -> None:
    _whole_bytes(op)
    source = operand_groups(op)[2][0].type
    if address_space(source) not in (GENERIC, GLOBAL):
        cause = f"'{op.name}' reads only global memory, and its source is {source}"
        raise error_at(op, cause, "Use a load and a store.")


def _async_wait(op: Any) -> None:
    if (groups := attribute(op, "numGroups")) is not None and groups.value < 0:
        raise error_at(op, f"'{op.name}' has a numGroups of {groups.value}", "Give 0 or more.")


def _ldmatrix(op: Any) -> None:
    _whole_bytes(op)
    array, *indices = op.operands
    if (tiles := op.attributes["numTiles"].value) not in (1, 2, 4):
        raise error_at(op, f"'{op.name}' cannot load {tiles} tiles", "Load 1, 2 or 4.")
    if len(indices) != array.type.rank:
        cause = f"'{op.name}' has {len(indices)} indices into {array.type}"
        raise error_at(op, cause, "Give one index for each axis.")


def _mbarrier(op: Any) -> None:
    if not any(space in str(op.result.type) for space in ("<workgroup>", "memorySpace = 3")):
        cause = f"'{op.name}' makes {op.result.type}, and an mbarrier must be in shared memory"
        raise error_at(op, cause, "Give it memorySpace = #gpu.address_space<workgroup>.")


def _tma_copy(op: Any) -> None:
    """With a swizzle no layout can say where the elements go, and the memref is only an address."""
    tile = op.operands[0].type
    strides, _ = tile.get_strides_and_offset()
    has_gaps = any(
        size > 1 and stride != math.prod(tile.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(tile.shape, strides, strict=True))
        if stride != ir.ShapedType.get_dynamic_stride_or_offset()
    )
    if has_gaps and any("swizzle = none" in str(value.type) for value in op.operands):
        cause = f"'{op.name}' moves one dense box, and {tile} has other strides"
        raise error_at(op, cause, "Give it a contiguous, row-major tile.")


_STRIDED = (
    *("gpu.alloc", "gpu.memcpy", "gpu.memset", "gpu.launch_func", "nvgpu.ldmatrix"),
    *("nvgpu.tma.async.load", "nvgpu.tma.async.store", "nvgpu.warpgroup.generate.descriptor"),
    "nvgpu.warpgroup.mma.store",
)
_CHECKS: dict[str, Callable[[Any], None]] = {
    "gpu.alloc": _alloc,
    "gpu.func": _function,
    "gpu.launch_func": gpu_binary.check_launch,
    "nvgpu.device_async_copy": _async_copy,
    "nvgpu.device_async_wait": _async_wait,
    "nvgpu.ldmatrix": _ldmatrix,
    "nvgpu.mbarrier.create": _mbarrier,
    "nvgpu.tma.async.load": _tma_copy,
    "nvgpu.tma.async.store": _tma_copy,
    **dict.fromkeys(mma_sync.OPS, mma_sync.check),
}
