"""The comments in PTX that `sim/isa/breakpoints.py` runs. Only a debug build keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.frontend.debugger.uniformity import divergent_values
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import assembly, at, emit, intrinsic, named_type
from nvdsl.ir.rewriting import find_ops
from nvdsl.ir.tensor_cores import elements
from nvdsl.language.core.effects import DEBUG_MARKER

_CONVERGENT = "nvdsl.keeps_threads_together"


def note(number: int, mlir: Any = None) -> None:
    """Has the simulator keep a scalar or a vector. Each element takes one word, or else two."""
    _emit("note", number, [] if mlir is None else _words(mlir))


def stop(number: int) -> None:
    _emit("stop", number, [])


def keep_threads_together(gpu_module: Any) -> None:
    """Puts a convergent op on both sides of each stop, and of each branch or loop around one.

    LLVM would otherwise copy the code there for some threads, which would then stop apart from the
    others, or after those had run ahead.
    """
    around: dict[Any, None] = {}
    for op in _markers(gpu_module, "stop"):
        while op.name != "gpu.func":
            around[op], op = None, op.parent
    for op in around:
        for position in ir.InsertionPoint(op), ir.InsertionPoint.after(op):
            with at(position, op.location):
                mask = intrinsic("llvm.nvvm.activemask", [], named_type("i32"))
                mask.owner.attributes[_CONVERGENT] = ir.UnitAttr.get()


def uniform_notes(function: Any) -> set[int]:
    """The numbers of the notes whose values do not depend on the thread."""
    divergent = divergent_values(function)
    notes = [op for op in _markers(function, "note") if divergent.isdisjoint(op.operands)]
    return {int(op.attributes["asm_string"].value.split()[2].rstrip(",;")) for op in notes}


def strip(gpu_module: Any) -> None:
    calls = find_ops(gpu_module, "llvm.call_intrinsic")
    for op in _markers(gpu_module) + [call for call in calls if _CONVERGENT in call.attributes]:
        op.erase()


def _markers(gpu_module: Any, kind: str = "") -> list[Any]:
    found = find_ops(gpu_module, "llvm.inline_asm")
    return [op for op in found if op.attributes["asm_string"].value.startswith(DEBUG_MARKER + kind)]


def _emit(kind: str, number: int, words: Sequence[Any]) -> None:
    operands = "".join(f", ${position}" for position in range(len(words)))
    assembly(f"{DEBUG_MARKER}{kind} {number}{operands};", ",".join("r" * len(words)), words, [])


def _words(mlir: Any) -> list[Any]:
    word, words = named_type("i32"), []
    for element in elements(mlir) if isinstance(mlir.type, ir.VectorType) else [mlir]:
        width = element.type.width
        if width == 64:
            words += elements(emit("llvm.bitcast", [element], ir.VectorType.get([2], word)))
        else:
            bits = emit("arith.bitcast", [element], ir.IntegerType.get_signless(width))
            words.append(bits if width == 32 else emit("arith.extui", [bits], word))
    return words
