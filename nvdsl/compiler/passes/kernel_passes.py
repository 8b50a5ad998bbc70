"""Fixes to MLIR's lowering of a kernel's names, parameters, attributes and shared memory."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.device import TENSOR_MAP_BYTES
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, create, emit, linkage, llvm
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import attribute, children, find_ops, symbol_name
from nvdsl.runtime.abi import TENSOR_MAP_ALIGNMENT

TENSOR_MAP_TYPE = "!nvgpu.tensormap.descriptor"
TENSOR_MAP_FENCE = "nvgpu.tma.fence.descriptor"
#: The period of the 128-byte swizzle, which is computed from the shared address itself.
DYNAMIC_SHARED_ALIGNMENT = 1024

_SHARED_SPACE = 3
_PTX_NAME = re.compile(r"[A-Za-z][\w$]*|[_$][\w$]+", re.ASCII)
_SAVED_ATTRIBUTES = "nvdsl.parameter_attrs"


def _symbols(module: Any, *names: str) -> list[Any]:
    return [op for unit in children(module, "gpu.module") for op in children(unit, *names)]


def check_names(module: Any) -> None:
    """LLVM aborts on a visible symbol that PTX cannot spell."""
    for op in _symbols(module, "gpu.func", "func.func", "llvm.func"):
        if not _PTX_NAME.fullmatch(name := symbol_name(op)):
            raise error_at(
                op,
                f"{name!r} cannot be the name of a function in PTX",
                "Use ASCII letters, digits and underscores, and start with a letter.",
            )


def prepare_parameters(module: Any) -> None:
    """Makes tensor maps pointers, and sets aside the attributes that each parameter should get.

    `convert-gpu-to-nvvm` has no rule for a tensor map, and drops `llvm.byval` and a memref's
    `llvm.noalias`. `restore_parameters` puts them on the `llvm.func`.
    """
    for function in _symbols(module, "gpu.func"):
        if _SAVED_ATTRIBUTES in function.attributes:
            continue
        body = function.regions[0].blocks[0]
        signature = function.attributes["function_type"].value
        arguments = list(body.arguments)[: len(signature.inputs)]
        given = attribute(function, "arg_attrs") or [()] * len(arguments)
        lowered = []
        for argument, attributes in zip(arguments, given, strict=True):
            own = {item.name: item.attr for item in attributes}
            if str(argument.type).startswith(TENSOR_MAP_TYPE):
                _make_pointer(argument, body)
                if "gpu.kernel" in function.attributes:
                    own |= _grid_constant()
            lowered += _spread(own, argument.type)
        inputs = [argument.type for argument in arguments]
        signature = ir.FunctionType.get(inputs, signature.results)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        function.attributes[_SAVED_ATTRIBUTES] = ir.ArrayAttr.get([*map(ir.DictAttr.get, lowered)])
        if "arg_attrs" in function.attributes:
            del function.attributes["arg_attrs"]


def drop_parameter_fences(module: Any) -> None:
    """A tensor map that came by value cannot have changed, and only global memory can be fenced.

    Any other is a cast of a pointer.
    """
    casts = find_ops(module, "builtin.unrealized_conversion_cast")
    has_others = any(TENSOR_MAP_TYPE in str(value.type) for op in casts for value in op.results)
    for op in find_ops(module, TENSOR_MAP_FENCE):
        owner = op.operands[0].owner
        is_parameter = isinstance(owner, ir.Block) and "gpu.kernel" in owner.owner.attributes
        if is_parameter or not has_others:
            op.erase()


def _make_pointer(argument: Any, body: Any) -> None:
    with at(ir.InsertionPoint.at_block_begin(body)):
        descriptor = emit("builtin.unrealized_conversion_cast", [argument], argument.type)
    argument.replace_all_uses_except(descriptor, descriptor.owner.operation)
    argument.set_type(ir.Type.parse("!llvm.ptr"))


def _grid_constant() -> dict[str, Any]:
    return {
        "llvm.byval": ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{TENSOR_MAP_BYTES} x i8>")),
        "llvm.align": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), TENSOR_MAP_ALIGNMENT),
        "nvvm.grid_constant": ir.UnitAttr.get(),
    }


def _spread(attributes: dict[str, Any], kind: Any) -> list[dict[str, Any]]:
    """The attributes of each parameter that an argument becomes."""
    if isinstance(kind, ir.MemRefType):
        # Allocated pointer, aligned pointer, offset, sizes, strides. Accesses use the second.
        return [{}, attributes, {}, *[{}] * (2 * kind.rank)]
    return [{}, {}] if isinstance(kind, ir.UnrankedMemRefType) else [attributes]


def restore_parameters(module: Any) -> None:
    for function in _symbols(module, "llvm.func"):
        if (saved := attribute(function, _SAVED_ATTRIBUTES)) is not None:
            function.attributes["arg_attrs"] = saved
            del function.attributes[_SAVED_ATTRIBUTES]


def require_block_size(module: Any) -> None:
    """The code is compiled for exactly `known_block_size`, which MLIR states only as a maximum."""
    for function in _symbols(module, "llvm.func"):
        size = attribute(function, "gpu.known_block_size")
        if size is not None and "nvvm.kernel" in function.attributes:
            function.attributes["nvvm.reqntid"] = size
            if "nvvm.maxntid" in function.attributes:
                del function.attributes["nvvm.maxntid"]


def declare_shared_memory(module: Any) -> None:
    """Gives shared arrays external linkage, and dynamic shared memory a swizzled tile's alignment.

    MLIR makes dynamic shared memory an internal array of no length. LLVM prints that as a static
    array of one byte, and ptxas then places other arrays inside the dynamic part. LLVM also splits,
    renames and folds internal arrays, which would hide their faults from the simulator.
    """
    for array in _symbols(module, "llvm.mlir.global"):
        if array.attributes["addr_space"].value != _SHARED_SPACE:
            continue
        if not _PTX_NAME.fullmatch(symbol_name(array)):
            continue
        array.attributes["linkage"] = linkage(llvm.Linkage.External)
        if str(array.attributes["global_type"].value).startswith("!llvm.array<0 x"):
            i64 = ir.IntegerType.get_signless(64)
            array.attributes["alignment"] = ir.IntegerAttr.get(i64, DYNAMIC_SHARED_ALIGNMENT)
            _drop_initializer(array)
        elif not array.regions[0].blocks:
            # With no initialiser an external array would be a declaration.
            with at(ir.InsertionPoint(array.regions[0].blocks.append())):
                undefined = emit("llvm.mlir.undef", [], array.attributes["global_type"].value)
                create("llvm.return", [undefined])


def _drop_initializer(array: Any) -> None:
    if array.regions[0].blocks:
        attributes = {name: array.attributes[name] for name in array.attributes}
        at = ir.InsertionPoint(array)
        ir.Operation.create(array.name, attributes=attributes, regions=1, ip=at)
        array.erase()
