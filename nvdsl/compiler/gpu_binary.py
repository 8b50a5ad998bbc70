"""A `gpu.binary`, whose kernels come as PTX and not as ops."""

from __future__ import annotations

import re
from typing import Any

from nvdsl.ir.bindings import gpu, ir
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import operand_groups, symbol_name

#: The ops that hold kernels.
UNITS = ("gpu.module", "gpu.binary")

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?")
_PARAMETER = re.compile(r"\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?")


def ptx_of(op: Any) -> str:
    """Of the object that the op selects."""
    objects = [gpu.ObjectAttr(each) for each in op.attributes["objects"]]
    choice = str(op.attributes["offloadingHandler"]).partition("<")[2][:-1] or "0"
    chosen = [
        each
        for number, each in enumerate(objects)
        if choice in (str(each.target), str(number)) or choice.startswith(f"{number} :")
    ]
    if not chosen:
        raise error_at(op, f"'{op.name}' has no object {choice}", "Select one that it lists.")
    is_ptx = chosen[-1].format == gpu.CompilationTarget.Assembly.value
    if not is_ptx or not str(chosen[-1].target).startswith("#nvvm."):
        raise error_at(
            op,
            f"'{op.name}' selects an object that is not PTX",
            "Make it with gpu-module-to-binary{format=isa} for NVVM, or keep the gpu.module.",
        )
    return str(chosen[-1].object.decode(errors="replace").rstrip("\0"))


def check_launch(launch: Any) -> None:
    """MLIR cannot compare the arguments with PTX, and the driver would read past them."""
    module = launch.parent
    while module.name != "builtin.module":
        module = module.parent
    unit_name, *_, name = launch.attributes["kernel"].value
    unit = ir.SymbolTable(module)[unit_name].operation
    if unit.name != "gpu.binary":
        return
    entries = dict(_ENTRY.findall(_COMMENT.sub(" ", ptx_of(unit))))
    if name not in entries:
        cause = f"'{launch.name}' launches {name}, which @{symbol_name(unit)} does not have"
        raise error_at(launch, cause, f"Its kernels are: {', '.join(entries) or 'none'}.")
    taken = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(entries[name])]
    given = [size for value in operand_groups(launch)[-2] for size in _sizes(value.type)]
    if len(given) != len(taken) or any(
        g not in (t, None) for g, t in zip(given, taken, strict=True)
    ):
        raise error_at(
            launch,
            f"'{launch.name}' passes parameters of {given} bytes, and {name} takes {taken}",
            "A memref is two pointers, an offset, its sizes and its strides. For a bare pointer, "
            "pass memref.extract_aligned_pointer_as_index of it.",
        )


def _sizes(kind: Any) -> list[int | None]:
    """The bytes of each parameter that an argument becomes; None for an aggregate."""
    if isinstance(kind, ir.MemRefType):
        return [8] * (3 + 2 * int(kind.rank))
    if isinstance(kind, ir.IntegerType | ir.FloatType):
        return [-(-kind.width // 8)]
    return [8 if str(kind).startswith(("index", "!llvm.ptr")) else None]
