"""Marks each float operation's result and operands, for NVDSL_SIM_TRAP.

PTX alone would mislead: LLVM moves a division out of the `if` that guards it, and libdevice's code
makes infinities that it then drops. A mark is a comment that stays where the operation was written.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from nvdsl.compiler.pipeline import Step
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import REGISTER_LETTERS, assembly, at, emit, integer_attribute
from nvdsl.ir.rewriting import all_ops, attribute, find_ops
from nvdsl.ir.trace import RESULT_MARKER, STEP_COLUMN

_ASSEMBLY = "llvm.inline_asm"
_ARITHMETIC = {
    **{f"llvm.f{name}": name for name in ("add", "sub", "mul", "div", "rem")},
    **dict.fromkeys(("llvm.fptrunc", "llvm.sitofp", "llvm.uitofp"), "cvt"),
}
_FUNCTION = re.compile(r"(?:__nv_|llvm\.intr\.(?:vector\.)?|nvvm\.(?=rcp|convert))(.+)")


def _name(op: Any) -> str | None:
    """None for an op that does not compute a number from its own thread's."""
    callee = attribute(op, "callee") if op.name == "llvm.call" else None
    found = _FUNCTION.fullmatch(callee.value if callee else op.name)
    return found[1].replace(".", "_") if found else _ARITHMETIC.get(op.name)


def _is_step(op: Any) -> bool:
    """Whether it is part of an operation that the trace has marked as a whole."""
    return bool(op.location.is_a_file() and op.location.start_col == STEP_COLUMN)


def _ptx_type(value: Any, is_signed: bool) -> str:
    """Empty for what is not a number."""
    kind = value.type.element_type if isinstance(value.type, ir.VectorType) else value.type
    if str(kind) in ("i16", "i32", "i64"):
        return f"{'s' if is_signed else 'u'}{kind.width}"
    return str(kind) if str(kind) in ("f16", "bf16", "f32", "f64") else ""


def _registers(value: Any) -> list[Any]:
    """The bits of each element."""
    elements = [value]
    if isinstance(value.type, ir.VectorType):
        i32 = ir.IntegerType.get_signless(32)
        positions = (
            emit("llvm.mlir.constant", [], i32, value=integer_attribute(position, 32))
            for position in range(value.type.shape[0])
        )
        kind = value.type.element_type
        elements = [emit("llvm.extractelement", [value, each], kind) for each in positions]
    bits = ir.IntegerType.get_signless(elements[0].type.width)
    if bits.width == 8:
        return [emit("llvm.zext", [each], ir.IntegerType.get_signless(16)) for each in elements]
    return [emit("llvm.bitcast", [each], bits) for each in elements]


def _mark(op: Any, name: str, values: Sequence[Any], types: Sequence[str]) -> None:
    """`values` are the result and then the operands."""
    with at(ir.InsertionPoint.after(op), op.location):
        results, *operands = (
            [(kind, register) for register in _registers(value)]
            for kind, value in zip(types, values, strict=True)
        )
        for index, result in enumerate(results):
            # A reduction's result comes from every element.
            own = [
                each[index : index + 1] if len(each) == len(results) else each for each in operands
            ]
            kinds, registers = zip(result, *(each for part in own for each in part), strict=True)
            places = ", ".join(f"${position}" for position in range(len(registers)))
            letters = ",".join(REGISTER_LETTERS[each.type.width] for each in registers)
            assembly(f"// nvdsl.trap.{name}.{'.'.join(kinds)} {places};", letters, registers, [])


def _drop_marks(module: Any) -> None:
    for op in find_ops(module, _ASSEMBLY):
        if op.attributes["asm_string"].value.startswith(RESULT_MARKER):
            op.erase()


def _mark_float_results(module: Any) -> None:
    for op in all_ops(module):
        if op.name == _ASSEMBLY:
            text = op.attributes["asm_string"].value
            if text.startswith(RESULT_MARKER):
                whole, narrow = text.removeprefix(RESULT_MARKER).split(" ")
                result, *given = (_ptx_type(value, True) for value in op.operands)
                _mark(op, whole, list(op.operands), (narrow or result, *given))
                op.erase()
            else:
                # These instructions are the program's own, so the simulator tests each one.
                text = f"// nvdsl.trap.on;\n{text}\n// nvdsl.trap.off;"
                op.attributes["asm_string"] = ir.StringAttr.get(text)
        elif (name := _name(op)) and len(op.results) == 1 and op.operands and not _is_step(op):
            values = [op.result, *op.operands]
            types = [_ptx_type(value, op.name != "llvm.uitofp") for value in values]
            if all(types) and "f" in types[0]:
                _mark(op, name, values, types)


DROP_MARKS = Step("nvdsl-drop-result-marks", _drop_marks, (_ASSEMBLY,))


def with_marks(steps: Sequence[Step]) -> list[Step]:
    kept = [step for step in steps if step is not DROP_MARKS]
    return [*kept, Step("nvdsl-mark-float-results", _mark_float_results)]
