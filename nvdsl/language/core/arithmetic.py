"""Python's operators on run-time values, with Python's answers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import arith, create, emit, enum_attribute
from nvdsl.language.core import affine, types, values
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import (
    common_dtype,
    convert,
    for_variable,
    python_float,
    truth,
    typed,
    unify,
)
from nvdsl.language.core.types import DType, bool_, f32, i64
from nvdsl.language.core.values import Value, VectorLayout, expr_of, is_literal, raw, wrap

Operation = Callable[[Any, Any], Any]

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


def apply(name: str, *operands: Value, **attributes: Any) -> Any:
    """An operation whose result is like its operands."""
    first = operands[0]
    mlir = [raw(operand) for operand in operands]
    result = emit(name, mlir, mlir[0].type, **attributes)
    return wrap(result, first.dtype, first._layout, weak=first._weak)


def in_python_floats(compute: Callable[..., Any], *operands: Any, has_steps: bool = False) -> Any:
    """Computes a Python float in f64, and for narrow data in f32 too. The unused one is dropped.

    A function that `has_steps`, such as floor, could turn f32's last bit into a whole step.
    """
    layout = values.common_layout(operands)
    wide = (values.broadcast(python_float(operand), layout) for operand in operands)
    result = python_float(compute(*wide))
    if not has_steps and any(map(_is_narrow_data, operands)):
        result._single = compute(*unify(operands, f32))
    return result


def _is_narrow_data(operand: Any) -> bool:
    """Short integers, whose kernels should need no f64, or a fragment, which f64 would double."""
    if not isinstance(operand, Value):
        return False
    is_fragment = operand._layout is not None and not isinstance(operand._layout, VectorLayout)
    is_short = operand.dtype.is_integer and operand.dtype.bits <= 16
    return is_short or is_fragment or operand._single is not None


def require(condition: Any, message: str) -> None:
    """Stops the kernel with `message` in any thread where the condition is false."""
    if condition is not True:
        holds = functools.reduce(operator.and_, values.elements(typed(condition)))
        create("cf.assert", [raw(holds)], msg=ir.StringAttr.get(message))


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
    if dtype in types.FP8:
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
    if operation is operator.pow:
        from nvdsl.language.core.powers import float_power

        return float_power(a, b, known)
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
        from nvdsl.language.core.powers import integer_power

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
    if dtype in types.FP8:
        return convert(unary(operation, convert(value, f32)), dtype)
    if dtype.is_float:
        result = apply("arith.negf" if operation is operator.neg else "math.absf", value)
        if value._single is not None:
            result._single = unary(operation, value._single)
        return result
    if operation is operator.neg:
        return 0 - value
    return where(value < 0, -value, value) if dtype.is_signed else value


def logical_not(value: Any) -> Any:
    holds = truth(value)
    return not holds if isinstance(holds, bool) else holds ^ True


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses element by element. Unlike `a if c else b`, it computes both sides."""
    if not any(isinstance(operand, Value) for operand in (condition, if_true, if_false)):
        return if_true if condition else if_false
    dtype, weak = common_dtype((if_true, if_false))
    layout = values.common_layout((condition, if_true, if_false))
    if weak:
        # Choosing and then rounding is the same as rounding and then choosing.
        result = python_float(where(condition, convert(if_true, dtype), convert(if_false, dtype)))
        if any(map(_is_narrow_data, (condition, if_true, if_false))):
            result._single = where(condition, convert(if_true, f32), convert(if_false, f32))
        return result
    a, b = (values.broadcast(convert(side, dtype), layout) for side in (if_true, if_false))
    if not isinstance(condition, Value):
        return a if condition else b
    test = convert(condition, bool_)
    test = values.broadcast(test, layout) if test._layout else test
    mlir = emit("arith.select", [raw(test), raw(a), raw(b)], raw(a).type)
    expr = None
    if not dtype.is_float and layout is None:
        expr = affine.select(expr_of(test), expr_of(a), expr_of(b))
    return wrap(mlir, dtype, layout, expr=expr)


def _extreme(side: str, float_suffix: str, left: Any, right: Any) -> Any:
    if not isinstance(left, Value) and not isinstance(right, Value):
        if left != left or right != right:
            return (
                (left if left != left else right)
                if float_suffix == "imumf"
                else (right if left != left else left)
            )
        return min(left, right) if side == "min" else max(left, right)
    dtype, weak = common_dtype((left, right))
    if weak:
        compute = functools.partial(apply, f"arith.{side}{float_suffix}")
        return in_python_floats(compute, left, right)
    a, b = unify((left, right), dtype)
    if dtype in types.FP8:
        return convert(_extreme(side, float_suffix, convert(a, f32), convert(b, f32)), dtype)
    suffix = float_suffix if dtype.is_float else "si" if dtype.is_signed else "ui"
    result = apply(f"arith.{side}{suffix}", a, b)
    if dtype.is_integer and a._layout is None:
        result._expr = affine.extreme(side, expr_of(a), expr_of(b))
    return result


def minimum(a: Any, b: Any) -> Any:
    """The smaller number; NaN if either is NaN."""
    return _extreme("min", "imumf", a, b)


def maximum(a: Any, b: Any) -> Any:
    """The larger number; NaN if either is NaN."""
    return _extreme("max", "imumf", a, b)


def _as_in_python(function: Operation, is_better: Operation, elementwise: Operation) -> Operation:
    def choose(old: Any, new: Any) -> Any:
        if not isinstance(old, Value) and not isinstance(new, Value):
            return function(old, new)
        dtype, weak = common_dtype((old, new))
        if not dtype.is_float or values.common_layout((old, new)):
            return elementwise(old, new)
        if weak:
            old, new = (s if _is_narrow_data(s) else _kept_exactly(s) for s in (old, new))
            return in_python_floats(lambda a, b: where(is_better(b, a), b, a), old, new)
        replaces = is_better(new, old)
        if dtype.bits < 32 and any(_is_rounded_by(dtype, side) for side in (old, new)):
            old, new = convert(old, f32), convert(new, f32)
        return where(replaces, new, old)

    return choose


def _kept_exactly(value: Any) -> Any:
    return python_float(for_variable(value, types.f64, weak=True))


def _is_rounded_by(dtype: DType, value: Any) -> bool:
    if not is_literal(value):
        return values.is_python_float(value)
    with np.errstate(over="ignore"):
        return bool(float(dtype._numpy.type(value)) != value)


#: Python's `min` and `max` keep the first of two floats unless the second compares better.
AS_IN_PYTHON: dict[Any, Operation] = {
    min: _as_in_python(min, operator.lt, minimum),
    max: _as_in_python(max, operator.gt, maximum),
}


def fmin(a: Any, b: Any) -> Any:
    """The smaller number, passing over a NaN."""
    return _extreme("min", "numf", a, b)


def fmax(a: Any, b: Any) -> Any:
    """The larger number, passing over a NaN."""
    return _extreme("max", "numf", a, b)


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for a positive `b`. It works on the host too."""
    return a // b + (a % b != 0)


def assume_multiple(value: Any, multiple: int) -> Any:
    """Promises that an integer is a multiple of a power of two, which allows wider accesses."""
    if not isinstance(value, Value):
        if value % multiple:
            raise CompileError(f"{value} is not a multiple of {multiple}", "Correct the promise.")
        return value
    cause = f"the value is not a multiple of {multiple}"
    check(value % multiple == 0, cause, "Correct the promise.")
    expr = affine.with_multiple(expr_of(value), values.multiple_of(multiple))
    return wrap(raw(value), value.dtype, value._layout, expr=expr)


def make_vector(items: Iterable[Any], dtype: Any = None) -> Any:
    """A vector of the given numbers."""
    scalars = list(items)
    if not scalars or values.common_layout(scalars):
        raise CompileError("a vector is made of one or more scalars", "Pass a list of numbers.")
    element, weak = common_dtype(scalars)
    if weak and dtype is None:
        return python_float(make_vector(scalars, element))
    element = element if dtype is None else types.as_dtype(dtype)
    return values.from_elements([convert(s, element) for s in scalars], VectorLayout(len(scalars)))
