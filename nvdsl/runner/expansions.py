"""Rewrites ops that no stock conversion lowers, in kernels and on the host alike."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from nvdsl.compiler.pipeline import Step, run_passes
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import at, before, cast, emit
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import find_ops, inline, parse_at

_SCRIPT = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    BODY
    transform.yield
  }
}
"""
# MLIR has these rewrites only as patterns, or as passes that pass over a `gpu.func`.
_VECTOR_SCRIPT = """
  %functions = transform.structured.match ops{["func.func", "gpu.func"]} in %root
      : (!transform.any_op) -> !transform.any_op
  transform.apply_patterns to %functions {
    transform.apply_patterns.vector.lower_masked_transfers
    transform.apply_patterns.vector.lower_multi_reduction
    transform.apply_patterns.vector.lower_scan
  } : !transform.any_op
"""
ACCESSES = ("memref.load", "memref.store", "affine.load", "affine.store")
VECTOR_OPS = ("vector.mask", "vector.multi_reduction", "vector.scan")

# Read as unsigned, a negative exponent keeps its parity, which is all that a base of 1 or -1 needs.
_INTEGER_POWER = """
  %zero = arith.constant 0 : {type}
  %one = arith.constant 1 : {type}
  %power:3 = scf.while (%product = %one, %square = %v0, %left = %v1)
      : ({type}, {type}, {type}) -> ({type}, {type}, {type}) {{
    %more = arith.cmpi ne, %left, %zero : {type}
    scf.condition(%more) %product, %square, %left : {type}, {type}, {type}
  }} do {{
  ^bb0(%product: {type}, %square: {type}, %left: {type}):
    %bit = arith.andi %left, %one : {type}
    %odd = arith.cmpi ne, %bit, %zero : {type}
    %factor = arith.select %odd, %square, %one : {type}
    %next = arith.muli %product, %factor : {type}
    %squared = arith.muli %square, %square : {type}
    %half = arith.shrui %left, %one : {type}
    scf.yield %next, %squared, %half : {type}, {type}, {type}
  }}
  %size = math.absi %v0 : {type}
  %not_unit = arith.cmpi ne, %size, %one : {type}
  %negative = arith.cmpi slt, %v1, %zero : {type}
  %fraction = arith.andi %not_unit, %negative : i1
  %result = arith.select %fraction, %zero, %power#0 : {type}
"""
# The bits of LLVM's `is.fpclass`, for both signs.
_FLOAT_CLASSES = {"math.isinf": 0x204, "math.isnormal": 0x108}


def apply_script(module: Any, body: str) -> None:
    """Runs transform ops, in which `%root` is the module."""
    module.body.append(script := ir.Operation.parse(_SCRIPT.replace("BODY", body)))
    run_passes(module, [Step("transform-interpreter")])
    script.erase()


def expand_vector_ops(module: Any) -> None:
    apply_script(module, _VECTOR_SCRIPT)


def widen_narrow_accesses(module: Any) -> None:
    """An integer of under 8 bits has a byte to itself, and MLIR aborts on an access of less."""
    byte = ir.IntegerType.get_signless(8)
    for op in find_ops(module, *ACCESSES):
        position = int(op.name.endswith(".store"))
        kind = op.operands[position].type
        if not (isinstance(element := kind.element_type, ir.IntegerType) and element.width < 8):
            continue
        with before(op):
            of_bytes = ir.MemRefType.get(kind.shape, byte, kind.layout, kind.memory_space)
            op.operands[position] = cast(op.operands[position], of_bytes)
            if position:
                op.operands[0] = emit("arith.extui", [op.operands[0]], byte)
                continue
        op.result.set_type(byte)
        with after(op):
            substitute(op.result, emit("arith.trunci", [op.result], element))


def after(op: Any) -> AbstractContextManager[None]:
    return at(ir.InsertionPoint.after(op), op.location)


def substitute(value: Any, derived: Any) -> None:
    """Every op uses `derived` in the place of `value`, but the one that makes it."""
    value.replace_all_uses_except(derived, derived.owner.operation)


def ancestors(op: Any) -> Iterator[Any]:
    while (op := op.parent) is not None:
        yield op


def is_in_kernel(op: Any) -> bool:
    return any(outer.name in ("gpu.launch", "gpu.module") for outer in ancestors(op))


def _operands_from(first: int, op: Any) -> str:
    return ", ".join(f"%v{n}" for n in range(first, len(op.operands)))


def _copy(op: Any) -> str | None:
    source, target = (operand.type for operand in op.operands)
    is_ranked = isinstance(source, ir.MemRefType) and isinstance(target, ir.MemRefType)
    if is_ranked and is_in_kernel(op):
        return f"linalg.copy ins(%v0 : {source}) outs(%v1 : {target})"
    return None


def _transfer(op: Any) -> str | None:
    is_load = op.name == "vector.load"
    first_index = 1 if is_load else 2
    vector = (op.result if is_load else op.operands[0]).type
    array = op.operands[first_index - 1].type
    if vector.rank < 2 or array.element_type != vector.element_type:
        return None
    indices = _operands_from(first_index, op)
    whole = "{in_bounds = [" + ", ".join(["true"] * vector.rank) + "]}"
    if not is_load:
        return f"vector.transfer_write %v0, %v1[{indices}] {whole} : {vector}, {array}"
    return f"""%unused = ub.poison : {vector.element_type}
        %result = vector.transfer_read %v0[{indices}], %unused {whole} : {array}, {vector}"""


def _float_class(op: Any) -> str | None:
    kind, bits = op.operands[0].type, _FLOAT_CLASSES[op.name]
    if isinstance(kind, ir.ShapedType) and not (isinstance(kind, ir.VectorType) and kind.rank == 1):
        return None
    test = f'"llvm.intr.is.fpclass"(%v0) <{{bit = {bits} : i32}}>'
    return f"%result = {test} : ({kind}) -> {op.result.type}"


def _clamp(op: Any) -> str:
    return f"""%below = arith.minimumf %v0, %v2 : {op.result.type}
        %result = arith.maximumf %below, %v1 : {op.result.type}"""


def _integer_power(op: Any) -> str | None:
    kind = op.result.type
    return _INTEGER_POWER.format(type=kind) if isinstance(kind, ir.IntegerType) else None


def _atomic_product(op: Any) -> str | None:
    product = re.search(r"atomic_rmw (mul[fi]) ", op.get_asm(use_local_scope=True))
    if not product:
        return None
    kind, array = op.result.type, op.operands[1].type
    return f"""%result = memref.generic_atomic_rmw %v1[{_operands_from(2, op)}] : {array} {{
        ^bb0(%old: {kind}):
          %new = arith.{product[1]} %old, %v0 : {kind}
          memref.atomic_yield %new : {kind}
        }}"""


def _print(op: Any) -> None:
    if is_in_kernel(op):
        raise error_at(op, "vector.print works only on the host", "In a kernel, use gpu.printf.")


#: Each gives text that makes `%result` of the operands `%v0`, `%v1`, ..., or None to leave the op.
EXPANSIONS: dict[str, Callable[[Any], str | None]] = {
    "math.clampf": _clamp,
    "math.ipowi": _integer_power,
    "math.isinf": _float_class,
    "math.isnormal": _float_class,
    "memref.atomic_rmw": _atomic_product,
    "memref.copy": _copy,
    "vector.load": _transfer,
    "vector.print": _print,
    "vector.store": _transfer,
}


def expand_ops(module: Any) -> None:
    for op in find_ops(module, *EXPANSIONS):
        if body := EXPANSIONS[op.name](op):
            parameters = ", ".join(f"%v{n}: {value.type}" for n, value in enumerate(op.operands))
            kind = op.result.type if len(op.results) else ""
            end = f"return %result : {kind}" if kind else "return"
            inline(parse_at(f"func.func @f({parameters}) -> ({kind}) {{ {body}\n{end} }}", op), op)
