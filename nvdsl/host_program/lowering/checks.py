"""Makes a lowered host program return as soon as a call fails."""

from __future__ import annotations

from typing import Any

from nvdsl.host_program.lowering import interface
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, create, llvm
from nvdsl.ir.rewriting import attribute, children, symbol_name

# Output can fail too, and under the JIT it is where an interrupt arrives.
_PRINTF = "printf"
#: Under the JIT alone. It fails once Python has an exception to raise, as after Ctrl-C.
POLL = f"{interface.PREFIX}poll"
_TEMPLATES = f"""
llvm.func @{interface.STATUS}() -> i32
llvm.func @check() {{
  %status = llvm.call @{interface.STATUS}() : () -> i32
  llvm.return
}}
"""


def check_statuses(module: Any) -> None:
    """Follows each call of the runtime, or of the program's own functions, with a test."""
    if interface.STATUS in ir.SymbolTable(module.operation):
        return
    templates = ir.Module.parse(_TEMPLATES)
    declaration, example = children(templates)
    functions = [op for op in children(module, "llvm.func") if op.regions[0].blocks]
    may_fail = {_PRINTF, *map(symbol_name, functions)}
    for function in functions:
        with function.location:
            _check_function(function, may_fail, children(example)[0])
    declaration.clone(ir.InsertionPoint(module.body))


def poll_in_loops(module: Any) -> None:
    """Calls `POLL` before each branch to an earlier block, of which every loop has one."""
    if interface.STATUS in ir.SymbolTable(module.operation):
        return
    templates = ir.Module.parse(_TEMPLATES.replace(interface.STATUS, POLL))
    declaration, example = children(templates)
    for function in children(module, "llvm.func"):
        earlier = set()
        for block in function.regions[0].blocks:
            earlier.add(block)
            end = block.operations[-1].operation
            if not earlier.isdisjoint(end.successors):
                children(example)[0].clone(ir.InsertionPoint(end))
    declaration.clone(ir.InsertionPoint(module.body))


def _check_function(function: Any, may_fail: set[str], ask_status: Any) -> None:
    blocks = list(function.regions[0].blocks)
    stop = function.regions[0].blocks.append()
    with at(ir.InsertionPoint(stop)):
        results = [kind] if (kind := result_type(function)) else []
        create("llvm.return", [llvm.mlir_zero(kind) for kind in results])
    for block in blocks:
        # Backwards, so that each op moves to a new block only once.
        after: list[Any] = []
        for op in reversed([op.operation for op in block.operations]):
            callee = attribute(op, "callee") if op.name == "llvm.call" else None
            is_runtime = callee is not None and callee.value.startswith(interface.PREFIX)
            is_own = op.name == "llvm.call" and (callee is None or callee.value in may_fail)
            if is_runtime or is_own:
                rest = block.create_after()
                for later in reversed(after):
                    rest.append(later)
                after = _branch(block, op.result if is_runtime else None, ask_status, stop, rest)
            after.append(op)


def _branch(block: Any, status: Any, ask_status: Any, stop: Any, rest: Any) -> list[Any]:
    """Ends `block` with the test, and returns the ops that were added, last first."""
    kept = len(block.operations)
    with at(end := ir.InsertionPoint(block)):
        if status is None:
            status = ask_status.clone(end).result
        failed = llvm.icmp(llvm.ICmpPredicate.ne, status, llvm.mlir_zero(status.type))
        llvm.cond_br(failed, [], [], stop, rest)
    return [op.operation for op in block.operations][kept:][::-1]


def result_type(function: Any) -> Any:
    """What an `llvm.func` returns; None for nothing. The bindings have no class for its type."""
    signature = str(function.attributes["function_type"].value).removeprefix("!llvm.func<")
    name = signature[: signature.rindex(" (")]
    if name == "void":
        return None
    return ir.Type.parse(f"!llvm.{name}" if name.startswith(("ptr", "struct", "array")) else name)
