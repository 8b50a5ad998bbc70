"""Finds the op on which MLIR's verifier, one of its passes, or LLVM behind them, aborts.

The pass has dry runs in forked processes, with the first n ops replaced by opaque values. The crash
stops exactly when its op is among those, so a bisection on n finds it.
"""

from __future__ import annotations

import contextlib
import os
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from nvdsl.compiler.pipeline import Step, run_passes
from nvdsl.errors import CompileError, Place
from nvdsl.ir.bindings import ir, new_context
from nvdsl.ir.builder import before, emit
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import all_ops, replace

_REASON = re.compile(r"LLVM ERROR: (.*)|Assertion `(.*)' failed|(.*)\nUNREACHABLE executed")
# Intrinsics need some operands to stay constants.
_CONSTANTS = ("arith.constant", "index.constant", "llvm.mlir.")
_OP_IN_A_FUNCTION = re.compile(
    rb'^[ \t]*(?:%[^=\n]*=\s*)?"?(?!\w+\.(?:func|module|global|binary)\b)([a-z_]+\.[\w.]+)',
    re.MULTILINE,
)
_INVALID_OP = b'"arith.addi"() : () -> () '


def dry_run(module: Any, step: Step) -> None:
    """Raises a `CompileError` if the step would end the process."""
    reason = _crash(module, step, [])
    if reason is None:
        return
    ops = [op for op in all_ops(module) if _is_removable(op)]

    def is_crash_gone(count: int) -> bool:
        other = _crash(module, step, ops[:count])
        # What follows the first words may name values, which differ.
        return other is None or other.split()[:2] != reason.split()[:2]

    count = bisect_left(range(len(ops) + 1), True, lo=1, key=is_crash_gone)
    culprit = ops[count - 1] if count <= len(ops) else module.operation
    what = "this program" if count > len(ops) else f"'{culprit.name}'"
    if step.title == "gpu-module-to-binary":
        (arch,) = re.findall(r'#nvvm\.target<[^>]*chip = "(\w+)"', str(module))
        raise error_at(
            culprit,
            f"LLVM cannot compile {what} for {arch}: {reason}",
            "If the op is newer than the architecture, choose a newer one.",
        )
    raise error_at(culprit, f"MLIR's pass {step.title} cannot lower {what}: {reason}")


def _is_removable(op: Any) -> bool:
    if len(op.regions) or op.name.startswith(_CONSTANTS) or "sym_name" in op.attributes:
        return False
    return bool(op.block.operations[-1].operation != op)


def dry_parse(name: str, text: bytes) -> None:
    """Raises a `CompileError` if the verifier, which the parser runs, would end the process.

    It stops at its first error, so an invalid op hides the crash exactly when it comes first.
    """

    def crash(data: bytes) -> str | None:
        return _abort_of(lambda: ir.Module.parse(data, context=new_context()))

    def is_too_late(op: re.Match[bytes]) -> bool:
        return crash(text[: op.start()] + _INVALID_OP + text[op.start() :]) is not None

    if (reason := crash(text)) is None:
        return
    ops = list(_OP_IN_A_FUNCTION.finditer(text))
    if count := bisect_left(ops, True, key=is_too_late):
        culprit = ops[count - 1]
        raise CompileError(
            f"MLIR's verifier cannot check '{culprit[1].decode()}': {reason}",
            "Check the ranks and element types of its operands, and its attributes.",
            Place(name, text.count(b"\n", 0, culprit.start()) + 1),
        )


def _crash(module: Any, step: Step, removed: list[Any]) -> str | None:
    """Why the step aborts without the ops `removed`; None if it does not."""

    def run() -> None:
        for op in removed:
            with before(op):
                replace(op, *(_unknown(result.type, step) for result in op.results))
        run_passes(module, [step])

    return _abort_of(run)


def _abort_of(work: Callable[[], object]) -> str | None:
    reading, writing = os.pipe()
    if not (fork := os.fork()):
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        with contextlib.suppress(Exception):
            work()
        os._exit(0)
    os.close(writing)
    with open(reading, errors="replace") as output:
        found = _REASON.search(output.read())
    if not os.waitpid(fork, 0)[1]:
        return None
    return str(found[found.lastindex or 0]) if found else "it crashes"


def _unknown(kind: Any, step: Step) -> Any:
    if step.title != "gpu-module-to-binary":
        return emit("builtin.unrealized_conversion_cast", [], kind)
    i64 = ir.IntegerType.get_signless(64)
    address = emit("llvm.mlir.constant", [], i64, value=ir.IntegerAttr.get(i64, 4096))
    pointer = emit("llvm.inttoptr", [address], ir.Type.parse("!llvm.ptr"))
    return emit("llvm.load", [pointer], kind, volatile_=ir.UnitAttr.get())
