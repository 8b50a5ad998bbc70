"""Keeps `nvgpu`'s types out of calls and selects: its conversion follows them only in `scf`."""

from __future__ import annotations

import functools
from typing import Any

from nvdsl.ir.builder import before, either, inlined
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import children, find_ops, replace, symbol_name

_PREFIX = "!nvgpu."


def inline_helpers(module: Any) -> None:
    """MLIR's inliner leaves every function that has an `nvgpu` op."""
    for unit in children(module, "gpu.module"):
        helpers = {
            symbol_name(function): function
            for function in children(unit, "func.func")
            if _PREFIX in str(function.attributes["function_type"]) and function.regions[0].blocks
        }
        for function in children(unit, "gpu.func", "func.func"):
            if symbol_name(function) not in helpers:
                _inline_calls(function, helpers, ())
        for function in helpers.values():
            function.erase()


def _inline_calls(root: Any, helpers: dict[str, Any], callers: tuple[str, ...]) -> None:
    for call in find_ops(root, "func.call"):
        name = call.attributes["callee"].value
        if name in callers:
            cause = f"@{name} calls itself, and passes on a value of an nvgpu type"
            raise error_at(call, cause, "Write it as a loop.")
        if name in helpers:
            with before(call):
                body = inlined(helpers[name], call.operands, call.results.types, "func.return")
            replace(call, *body.results)
            _inline_calls(body, helpers, (*callers, name))


def selects_to_branches(module: Any) -> None:
    is_nvgpu = functools.cache(lambda kind: str(kind).startswith(_PREFIX))
    for op in find_ops(module, "arith.select"):
        if is_nvgpu(op.result.type):
            with before(op):
                replace(op, *_branch(*op.operands))


def _branch(condition: Any, if_true: Any, if_false: Any) -> list[Any]:
    return either(condition, lambda: [if_true], lambda: [if_false], [if_true.type])
