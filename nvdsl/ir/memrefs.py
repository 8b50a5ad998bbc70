"""Memrefs in the GPU's address spaces, and the pointers that NVVM's ops and PTX take instead."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import emit, enum_attribute, gpu, pointer_type

#: NVVM's numbers for PTX's state spaces.
GENERIC, GLOBAL, SHARED, SHARED_CLUSTER = 0, 1, 3, 7
#: In `llvm.getelementptr`, stands for an index that is an operand.
_DYNAMIC_INDEX = -(2**31)


def workgroup_space() -> Any:
    return enum_attribute("GPU_AddressSpaceAttr", gpu.AddressSpace.Workgroup)


def address_space(kind: Any) -> int:
    """Of a memref type."""
    space = kind.memory_space
    if space is None:
        return GENERIC
    if isinstance(space, ir.IntegerAttr):
        return int(space.value)
    return SHARED if "workgroup" in str(space) else GLOBAL if "global" in str(space) else GENERIC


def base_address(buffer: Any) -> Any:
    """A memref's aligned pointer, as an i64."""
    address = emit("memref.extract_aligned_pointer_as_index", [buffer], ir.IndexType.get())
    return emit("arith.index_cast", [address], ir.IntegerType.get_signless(64))


def base_pointer(buffer: Any) -> Any:
    """LLVM cancels the trip through an integer, and so still knows which buffer this is.

    That holds only with no arithmetic in between, so an offset goes through `advance`.
    """
    return emit("llvm.inttoptr", [base_address(buffer)], pointer_type(address_space(buffer.type)))


def advance(pointer: Any, count: Any, element: Any) -> Any:
    """The pointer `count`, an i64, elements further on."""
    return emit(
        "llvm.getelementptr",
        [pointer, count],
        pointer.type,
        rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        elem_type=ir.TypeAttr.get(element),
    )
