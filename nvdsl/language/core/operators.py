"""Python's operators on run-time values, with Python's answers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import arith, enum_attribute
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.arithmetic import Operation, apply, in_python_floats, where
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import (
    common_dtype,
    convert,
    typed,
    unify,
)
from nvdsl.language.core.powers import float_power, integer_power
from nvdsl.language.core.trap_marks import as_one_operation
from nvdsl.language.core.types import DType, bool_, f32, i64
from nvdsl.language.core.values import Value, expr_of, is_literal, raw, wrap

# Members of `CmpIPredicate` for signed and for unsigned integers, and of `CmpFPredicate`.
_PREDICATES: dict[Operation, tuple[str, str, str]] = {
    operator.eq: ("eq", "eq", "OEQ"),
    operator.ne: ("ne", "ne", "UNE"),
    operator.lt: ("slt", "ult", "OLT"),
    operator.le: ("sle", "ule", "OLE"),
    operator.gt: ("sgt", "ugt", "OGT"),
    operator.ge: ("sge", "uge", "OGE"),
}
_BITWISE = {operator.and_: "arith.andi", operator.or_: "arith.ori", operator.xor: "arith.xori"}
_INTEGER = {operator.add: "arith.addi", operator.sub: "arith.subi", operator.mul: "arith.muli"}
_FLOAT = {operator.add: "arith.addf", operator.sub: "arith.subf", operator.mul: "arith.mulf"}
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}


def binary(operation: Operation, left: Any, right: Any) -> Any:
    dtype, weak = common_dtype((left, right))
    known = right if is_literal(right) else None
    is_fraction = operation is operator.truediv or (operation is operator.pow and (known or 0) < 0)
    if operation in _PREDICATES:
        if dtype.is_integer and _is_past(dtype, left, right):
            # Every value of the type is on the same side of the literal as 0 is.
            holds = operation(*(side if is_literal(side) else 0 for side in (left, right)))
            return values.broadcast(typed(holds), values.common_layout((left, right)))
        if dtype is f32 and any(map(_is_long_integer, (left, right))):
            return _compare_mixed(operation, left, right)
    elif weak or (is_fraction and not dtype.is_float):
        return _python_float_binary(operation, left, right, known)
    elif dtype is bool_ and operation not in _BITWISE:
        dtype = i64
    if known == 0 and not dtype.is_float and operation in (operator.floordiv, operator.mod):
        raise CompileError("this divides an integer by zero", "Check the divisor.")
    if dtype.is_integer and known is not None and _NEUTRAL.get(operation) == known:
        return convert(left, dtype)
    if dtype.is_integer and is_literal(left) and left == 0 and operation is operator.add:
        return convert(right, dtype)
    a, b = unify((left, right), dtype)
    if dtype in types.BYTE_FLOATS:
        result = binary(operation, convert(a, f32), convert(b, f32))
        return result if operation in _PREDICATES else convert(result, dtype)
    if operation in _PREDICATES:
        result = _compare(operation, a, b)
    elif dtype.is_float:
        return _float_binary(operation, a, b, known)
    else:
        result = _integer_binary(operation, a, b, known)
    if result._layout is None and not dtype.is_float:
        return wrap(
            raw(result), result.dtype, expr=affine.binary(operation, dtype, expr_of(a), expr_of(b))
        )
    return result


def _python_float_binary(operation: Operation, left: Any, right: Any, known: Any) -> Any:
    if operation is operator.mul and _is_flag(right):
        return _python_float_binary(operation, right, left, None)
    is_scaled = operation in (operator.mul, operator.truediv) and values.is_python_float(right)
    if _is_flag(left) and is_scaled and known != 0:
        # As a choice between two numbers, `(x > 0) / (1 - p)` takes no f64 for each element.
        return where(left, operation(1.0, right), operation(0.0, right))
    compute = functools.partial(_float_binary, operation, known=known)
    has_steps = operation in (operator.floordiv, operator.mod)
    return in_python_floats(compute, left, right, has_steps=has_steps)


def _is_flag(operand: Any) -> bool:
    return isinstance(operand, Value) and operand.dtype is bool_


def _compare(operation: Operation, a: Value, b: Value) -> Any:
    signed, unsigned, real = _PREDICATES[operation]
    if a.dtype.is_float:
        mlir = arith.cmpf(arith.CmpFPredicate[real], raw(a), raw(b))
    else:
        predicate = arith.CmpIPredicate[signed if a.dtype.is_signed else unsigned]
        mlir = arith.cmpi(predicate, raw(a), raw(b))
    return wrap(mlir, bool_, a._layout)


def _is_past(dtype: DType, *operands: Any) -> bool:
    return any(is_literal(operand) and not types.fits(operand, dtype) for operand in operands)


def _is_long_integer(operand: Any) -> bool:
    dtype = None if is_literal(operand) else types.as_dtype(operand.dtype)
    return dtype is not None and dtype.is_integer and dtype.bits >= 32


def _compare_mixed(operation: Operation, left: Any, right: Any) -> Any:
    """An integer with an f32, exactly and with no f64. Rounding keeps order, but makes ties."""
    left, right = typed(left), typed(right)
    whole = left.dtype if left.dtype.is_integer else right.dtype
    a, b = unify((left, right), f32)
    is_tie = (a == b) & (a < float(types.limits(whole).max + 1))
    # A tie at the type's end is with a float that is larger than any of its integers.
    at_end = operation(left.dtype.is_float, right.dtype.is_float)
    untied = where(is_tie, operation(*unify((left, right), whole)), at_end)
    return where(a == b, untied, operation(a, b))


def _float_binary(operation: Operation, a: Any, b: Any, known: float | None) -> Any:
    if operation in _FLOAT and a._weak:
        # Python's own floats round at each step, and `int(i * h + 0.5)` can tell.
        return apply(_FLOAT[operation], a, b)
    if operation in _FLOAT:
        contract = enum_attribute("Arith_FastMathAttr", arith.FastMathFlags.contract)
        return apply(_FLOAT[operation], a, b, fastmath=contract)
    if operation is operator.truediv:
        return apply("arith.divf", a, b)
    if operation not in (operator.floordiv, operator.mod, operator.pow):
        raise CompileError(
            f"bit operations need integers, and this is {a.dtype}",
            "Convert with int(...), or read the float's bits with nv.bitcast.",
        )
    if a.dtype.bits < 32:
        return convert(_float_binary(operation, convert(a, f32), convert(b, f32), known), a.dtype)
    if operation is operator.pow and known == 2:
        return a * a
    if operation is operator.pow:
        return as_one_operation("pow", functools.partial(float_power, known=known), a, b)
    return as_one_operation(operation.__name__, functools.partial(_float_divide, operation), a, b)


def _float_divide(operation: Operation, a: Any, b: Any) -> Any:
    """`//` or `%`."""
    remainder = apply("arith.remf", a, b)
    wrong_sign = (remainder != 0) & ((remainder < 0) != (b < 0))
    zero = values.broadcast(values.constant(0.0, a.dtype), a._layout)
    if operation is operator.mod:
        exact = where(remainder == 0, apply("math.copysign", zero, b), remainder)
        return where(wrong_sign, remainder + b, exact)
    # As Python does it: floor(a / b) would be one too large where a / b rounds up to an integer.
    quotient = (a - remainder) / b
    quotient = where(wrong_sign, quotient - 1, quotient)
    floor = apply("math.floor", quotient)
    floor = where(quotient - floor > 0.5, floor + 1, floor)
    return where(b == 0, a / b, where(quotient == 0, apply("math.copysign", zero, a / b), floor))


def _integer_binary(operation: Operation, a: Any, b: Any, known: Any) -> Any:
    if name := _INTEGER.get(operation) or _BITWISE.get(operation):
        return apply(name, a, b)
    if operation is operator.pow:
        return integer_power(a, b, known)
    if operation in (operator.lshift, operator.rshift):
        return _shift(operation is operator.lshift, a, b, known)
    if known is not None and known > 0 and known & known - 1 == 0:
        return a >> known.bit_length() - 1 if operation is operator.floordiv else a & known - 1
    return _floor_divide(operation is operator.floordiv, a, b, known)


def _floor_divide(wants_quotient: bool, a: Any, b: Any, known: int | None) -> Any:
    if known is None:
        check(b != 0, "integer division by zero", "Guard the division with an `if`.")
    if not a.dtype.is_signed:
        return apply("arith.divui" if wants_quotient else "arith.remui", a, b)
    # The least integer divided by -1 is undefined in LLVM, and here it wraps.
    negates = b == -1 if known is None else known == -1
    divisor = where(negates, 1, b)
    quotient = apply("arith.divsi", a, divisor)
    remainder = a - quotient * divisor
    # Written on the operands' signs, which LLVM often knows, so that it can drop the correction.
    rounded_up = ((a ^ b) < 0) & (remainder != 0)
    if wants_quotient:
        return where(negates, -a, quotient - rounded_up)
    return where(rounded_up, remainder + b, remainder)


def _shift(leftwards: bool, a: Any, b: Any, known: int | None) -> Any:
    """A shift by the whole width or more moves every bit out, which LLVM leaves undefined."""
    if known is not None and known < 0:
        raise CompileError(f"this shifts by {known}", "A shift count cannot be negative.")
    bits = a.dtype.bits
    within = known < bits if known is not None else convert(b, types.UNSIGNED[bits]) < bits
    if not leftwards and a.dtype.is_signed:
        return apply("arith.shrsi", a, where(within, b, bits - 1))
    return where(within, apply("arith.shli" if leftwards else "arith.shrui", a, b), 0)


def unary(operation: Callable[[Any], Any], value: Any) -> Any:
    dtype: DType = value.dtype
    if dtype is bool_:
        if operation is operator.invert and value._layout:
            return value ^ True
        if operation is operator.invert:
            raise CompileError("~ of a bool is -1 or -2 in Python, and always true", "Use `not`.")
        return unary(operation, convert(value, i64))
    if operation is operator.pos:
        return value
    if operation is operator.invert:
        return value ^ (-1 if dtype.is_signed else (1 << dtype.bits) - 1)
    if dtype in types.BYTE_FLOATS:
        return convert(unary(operation, convert(value, f32)), dtype)
    if dtype.is_float:
        result = apply("arith.negf" if operation is operator.neg else "math.absf", value)
        if value._single is not None:
            result._single = unary(operation, value._single)
        return result
    if operation is operator.neg:
        return 0 - value
    return where(value < 0, -value, value) if dtype.is_signed else value
