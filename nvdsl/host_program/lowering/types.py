"""The types that GPU values have on the host, and their sizes."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.compiler.passes.kernel_passes import TENSOR_MAP_TYPE
from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.rewriting import all_ops, defined_values
from nvdsl.runtime import abi

TENSOR_MAP_VALUE = f"!llvm.array<{TENSOR_MAP_BYTES // 8} x i64>"
#: Where `nvgpu.tma.create.descriptor` keeps the type that its result had.
DESCRIPTOR_TYPE = "nvdsl.descriptor_type"

#: By the name of MLIR's type.
NUMPY_TYPES: dict[str, Any] = {
    "i1": np.bool_,
    "index": np.int64,
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}

_HANDLES = ("!gpu.async.token", "!async.token", "!async.group")


def host_type(kind: Any) -> Any:
    """A token is its stream, a tensor map its 128 bytes, and all memory is one address space."""
    if isinstance(kind, ir.MemRefType):
        return ir.MemRefType.get(kind.shape, kind.element_type, kind.layout)
    if isinstance(kind, ir.UnrankedMemRefType):
        return ir.UnrankedMemRefType.get(kind.element_type, None)
    if isinstance(kind, ir.FunctionType):
        return ir.FunctionType.get([*map(host_type, kind.inputs)], [*map(host_type, kind.results)])
    text = str(kind)
    if text in _HANDLES:
        return ir.IntegerType.get_signless(64)
    if text.startswith("!async.value<"):
        return host_type(ir.Type.parse(text.removeprefix("!async.value<")[:-1]))
    return ir.Type.parse(TENSOR_MAP_VALUE) if text.startswith(TENSOR_MAP_TYPE) else kind


def convert_types(module: Any) -> None:
    converted: dict[Any, Any] = {}
    for op in all_ops(module):
        if op.name == "nvgpu.tma.create.descriptor":
            op.attributes[DESCRIPTOR_TYPE] = ir.TypeAttr.get(op.result.type)
        for value in defined_values(op):
            kind = value.type
            if kind not in converted:
                converted[kind] = host_type(kind)
            value.set_type(converted[kind])
        if name := {"func.func": "function_type", "memref.global": "type"}.get(op.name):
            op.attributes[name] = ir.TypeAttr.get(host_type(op.attributes[name].value))


def llvm_type(kind: Any) -> Any:
    """The type that MLIR's conversion to the LLVM dialect gives a value."""
    if isinstance(kind, ir.MemRefType):
        return ir.Type.parse(abi.memref_struct(kind.rank)[0])
    if isinstance(kind, ir.UnrankedMemRefType):
        return ir.Type.parse("!llvm.struct<(i64, ptr)>")
    if isinstance(kind, ir.ComplexType):
        return ir.Type.parse(f"!llvm.struct<({kind.element_type}, {kind.element_type})>")
    if isinstance(kind, ir.IndexType):
        return ir.IntegerType.get_signless(64)
    if isinstance(kind, ir.IntegerType) or (isinstance(kind, ir.FloatType) and kind.width <= 8):
        return ir.IntegerType.get_signless(kind.width)
    return kind


def byte_size(kind: Any) -> int:
    """The distance between two elements of this type in a memref."""
    if isinstance(kind, ir.IntegerType | ir.FloatType):
        return _whole_bytes(kind.width)
    if isinstance(kind, ir.IndexType):
        return 8
    if isinstance(kind, ir.ComplexType):
        return 2 * byte_size(kind.element_type)
    if isinstance(kind, ir.VectorType):
        *outer, inner = kind.shape or [1]
        return int(math.prod(outer)) * _whole_bytes(inner * llvm_type(kind.element_type).width)
    raise CompileError(f"a GPU buffer cannot hold elements of type {kind}")


def _whole_bytes(bits: int) -> int:
    return 1 << ((bits + 7) // 8 - 1).bit_length()
