"""Aligns a file's arrays for the instructions that need it. Many programs state no alignment."""

from __future__ import annotations

import math
from typing import Any

from nvdsl.compiler.passes.kernel_passes import DYNAMIC_SHARED_ALIGNMENT
from nvdsl.host_program.lowering.types import byte_size
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import integer_attribute
from nvdsl.ir.memrefs import SHARED, address_space
from nvdsl.ir.rewriting import attribute, children, find_ops, op_names

_SWIZZLED = ("nvgpu.tma.", "nvvm.cp.async.bulk", "nvvm.wgmma.")
#: Prefixes of the ops that need more alignment than their elements have.
TILE_OPS = (
    *_SWIZZLED,
    *("gpu.subgroup_mma_", "nvgpu.device_async_copy", "nvgpu.ldmatrix"),
    *("nvvm.cp.async.shared", "nvvm.ldmatrix", "nvvm.stmatrix", "nvvm.wmma."),
)
# wmma's need covers those of `ldmatrix` and `cp.async`.
_WMMA_ALIGNMENT, _TMA_ALIGNMENT = 32, 128
# As the driver aligns. Tensor cores and TMA need more than the 16 bytes that malloc gives.
_HOST_ALIGNMENT = 256


def align_tiles(module: Any) -> None:
    has_tma = any(name.startswith(_SWIZZLED) for name in op_names(module))

    def alignment(kind: Any, given: Any) -> Any:
        needs = [_WMMA_ALIGNMENT, 1 if given is None else given.value]
        if has_tma and address_space(kind) == SHARED:
            nbytes = math.prod(kind.shape) * byte_size(kind.element_type)
            # A swizzle is computed from the address, and repeats within 1024 bytes.
            needs += [_TMA_ALIGNMENT, math.gcd(nbytes, DYNAMIC_SHARED_ALIGNMENT)]
        return integer_attribute(max(needs))

    for array in find_ops(module, "memref.global"):
        given = attribute(array, "alignment")
        array.attributes["alignment"] = alignment(array.attributes["type"].value, given)
    for function in find_ops(module, "gpu.func"):
        if (count := attribute(function, "workgroup_attributions")) is None or not count.value:
            continue
        first = len(function.attributes["function_type"].value.inputs)
        arrays = function.regions[0].blocks[0].arguments[first : first + count.value]
        tables = [
            {item.name: item.attr for item in table}
            for table in attribute(function, "workgroup_attrib_attrs") or ()
        ]
        tables += [{} for _ in range(count.value - len(tables))]
        for array, table in zip(arrays, tables, strict=False):
            table["llvm.align"] = alignment(array.type, table.get("llvm.align"))
        aligned = ir.ArrayAttr.get([*map(ir.DictAttr.get, tables)])
        function.attributes["workgroup_attrib_attrs"] = aligned


def align_host_buffers(module: Any) -> None:
    registers = ("memref.alloca",) if find_ops(module, "gpu.host_register") else ()
    for function in children(module, "func.func"):
        for op in find_ops(function, "memref.alloc", *registers):
            if "alignment" not in op.attributes:
                op.attributes["alignment"] = integer_attribute(_HOST_ALIGNMENT)
