"""Prepares for `nvgpu`'s conversion, which follows types only through `scf`, and not wmma's."""

from __future__ import annotations

import functools
from typing import Any

from nvdsl.compiler.passes.wmma import Fragment
from nvdsl.compiler.pipeline import Step, run_passes
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, cast, either, inlined
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import children, defined_values, find_ops, replace, symbol_name

_PREFIX = "!nvgpu."
_CARRIERS = ("for", "while", "if", "index_switch", "execute_region", "yield", "condition")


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


def carry_wmma_registers(module: Any) -> None:
    for op in find_ops(module, *(f"scf.{name}" for name in _CARRIERS)):
        for position, operand in enumerate(op.operands):
            if fragment := Fragment.of(operand.type):
                with before(op):
                    op.operands[position] = cast(operand, fragment.lowered)
        for value in defined_values(op):
            if fragment := Fragment.of(kind := value.type):
                value.set_type(fragment.lowered)
                is_argument = isinstance(value.owner, ir.Block)
                point = ir.InsertionPoint
                with at(
                    point.at_block_begin(value.owner) if is_argument else point.after(op),
                    op.location,
                ):
                    matrix = cast(value, kind)
                value.replace_all_uses_except(matrix, matrix.owner.operation)


def carry_through_scf(module: Any) -> None:
    is_nvgpu = functools.cache(lambda kind: str(kind).startswith(_PREFIX))

    def carriers(*names: str) -> list[Any]:
        return [op for op in find_ops(module, *names) if any(is_nvgpu(v.type) for v in op.operands)]

    for op in carriers("cf.br", "cf.cond_br", "cf.switch"):
        kind = next(value.type for value in op.operands if is_nvgpu(value.type))
        raise error_at(
            op, f"'{op.name}' cannot pass on {kind}", "Use scf.if, scf.for or scf.while."
        )
    if carriers("affine.yield"):
        run_passes(module, [Step("lower-affine")])
    for op in carriers("arith.select"):
        with before(op):
            replace(op, *_branch(*op.operands))


def _branch(condition: Any, if_true: Any, if_false: Any) -> list[Any]:
    return either(condition, lambda: [if_true], lambda: [if_false], [if_true.type])
