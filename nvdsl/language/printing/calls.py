"""One call of printf, in a kernel or a host program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir import bindings
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, llvm, named_type
from nvdsl.ir.memrefs import base_pointer
from nvdsl.ir.trace import current
from nvdsl.language.core.constant_data import c_string
from nvdsl.language.core.conversion import typed
from nvdsl.language.core.values import raw

MAX_PRINTF_ARGUMENTS = 32


def printf(template: str, numbers: Sequence[Any]) -> None:
    arguments = [raw(typed(number)) for number in numbers]
    if current().target is None:
        _host_printf(template.encode(), arguments)
    elif len(arguments) > MAX_PRINTF_ARGUMENTS:
        raise CompileError(
            f"this gives printf {len(arguments)} values, and the device takes "
            f"{MAX_PRINTF_ARGUMENTS} at a time",
            "Split it into several prints.",
        )
    else:
        create("gpu.printf", arguments, format=ir.StringAttr.get(template.encode()))


def _host_printf(template: bytes, arguments: list[Any]) -> None:
    trace, signature = current(), ir.TypeAttr.get(named_type("!llvm.func<i32 (ptr, ...)>"))
    if "printf" not in ir.SymbolTable(trace.symbols.owner):
        bindings.llvm.LLVMFuncOp(
            "printf", signature, ip=ir.InsertionPoint.at_block_begin(trace.symbols)
        )
    operands = [base_pointer(c_string(template)), *arguments]
    llvm.call(named_type("i32"), operands, [], [], var_callee_type=signature, callee="printf")
