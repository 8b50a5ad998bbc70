"""Selection, minima and maxima, and what the operators are built from."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import create, emit
from nvdsl.language.core import affine, bounds, types, values
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import (
    common_dtype,
    convert,
    integer,
    python_float,
    sized,
    static_integer,
    truth,
    typed,
    unify,
)
from nvdsl.language.core.narrow_floats import narrowed
from nvdsl.language.core.signatures import Integer, Number, V
from nvdsl.language.core.types import DType, bool_, f32, f64, i64
from nvdsl.language.core.values import (
    MAX_VECTOR_LENGTH,
    Scalar,
    Value,
    Vector,
    VectorLayout,
    expr_of,
    is_literal,
    raw,
    wrap,
)

_EXACT_IN_F64 = 2**53

T = TypeVar("T", bound=Value | int)
Operation = Callable[[Any, Any], Any]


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


def logical_not(value: Any) -> Any:
    holds = truth(value)
    return not holds if isinstance(holds, bool) else holds ^ True


def where(condition: V | Number, if_true: V | Number, if_false: V | Number) -> V:
    """Chooses element by element, as `np.where` does: PTX's `selp`.

    The arguments are numbers, vectors or fragments, which broadcast.

    Args:
        condition: True where it is not 0.
        if_true: The result where it is true.
        if_false: The result elsewhere. The two meet in one type.

    Limits:
        Unlike `a if c else b`, it computes both sides, so it does not guard an index.
    """
    if not any(isinstance(operand, Value) for operand in (condition, if_true, if_false)):
        return cast(V, if_true if condition else if_false)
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
    if dtype in types.BYTE_FLOATS:
        return convert(_extreme(side, float_suffix, convert(a, f32), convert(b, f32)), dtype)
    suffix = float_suffix if dtype.is_float else "si" if dtype.is_signed else "ui"
    result = apply(f"arith.{side}{suffix}", a, b)
    if dtype.is_integer and a._layout is None:
        result._expr = affine.extreme(side, expr_of(a), expr_of(b))
    return result


def minimum(a: V | Number, b: V | Number) -> V:
    """The smaller of two numbers, and NaN if either is NaN, as `np.minimum` gives.

    Args:
        a: A number, a vector or a fragment.
        b: Another. The two meet in one type, and broadcast.
    """
    return _extreme("min", "imumf", a, b)


def maximum(a: V | Number, b: V | Number) -> V:
    """The larger of two numbers, and NaN if either is NaN, as `np.maximum` gives.

    Args:
        a: A number, a vector or a fragment.
        b: Another. The two meet in one type, and broadcast.
    """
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


def fmin(a: V | Number, b: V | Number) -> V:
    """The smaller of two numbers, passing over a NaN: CUDA's `fminf()`.

    Args:
        a: A number, a vector or a fragment.
        b: Another. The two meet in one type, and broadcast.
    """
    return _extreme("min", "numf", a, b)


def fmax(a: V | Number, b: V | Number) -> V:
    """The larger of two numbers, passing over a NaN: CUDA's `fmaxf()`.

    Args:
        a: A number, a vector or a fragment.
        b: Another. The two meet in one type, and broadcast.
    """
    return _extreme("max", "numf", a, b)


def for_variable(value: Any, dtype: DType, weak: bool) -> Any:
    """Converts a value that Python would keep as it is, because another path holds a float."""
    result = convert(value, dtype)
    if weak and isinstance(value, Value) and value.dtype in (i64, types.u64):
        least = -_EXACT_IN_F64 if value.dtype.is_signed else 0
        require(
            (value >= least) & (value <= _EXACT_IN_F64),
            "an integer past 2**53 shares a variable with a float, and would be rounded; "
            "start the variable from an integer, or convert with float(...)",
        )
    return result


def saturate(value: V | Number, dtype: DTypeLike) -> V:
    """Converts, clamping to the type's finite range, as PTX's `cvt.satfinite` does.

    This is the usual way into fp8. CUDA's `__saturatef()`, which clamps to [0, 1], is `np.clip`.

    Args:
        value: A number, a vector or a fragment.
        dtype: Any type of float or of integer.

    Returns:
        The nearest finite value, though a float's fraction is dropped for an integer. NaN stays NaN
        if the type has one, and gives 0 for an integer.

    GPUs:
        All. `nv.f8e4m3` and `nv.f8e5m2` need sm_89 or later.
    """
    target = types.as_dtype(dtype)
    value = sized(value, f32 if target.is_float and target is not f64 else f64)
    if target in types.BYTE_FLOATS:
        return narrowed(convert(value, f32), target, saturate=True)
    if target.is_float:
        largest = float(types.limits(target).max)
        wide = convert(value, f64 if f64 in (target, value.dtype) else f32)
        return convert(minimum(maximum(wide, -largest), largest), target)
    if value.dtype.is_integer and target.is_integer:
        source, fitting = types.limits(value.dtype), types.limits(target)
        value = minimum(maximum(value, max(source.min, fitting.min)), min(source.max, fitting.max))
    return convert(value, target)


@overload
def ceil_div(a: V, b: V | Integer) -> V: ...  # type: ignore[overload-overlap]
@overload
def ceil_div(a: Integer, b: V) -> V: ...  # type: ignore[overload-overlap]
@overload
def ceil_div(a: Integer, b: Integer) -> int: ...
def ceil_div(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for counting blocks and tiles. It works on the host too.

    Args:
        a: An integer, or a vector or a fragment of them.
        b: The divisor.

    Limits:
        A divisor of 0 is undefined on a GPU, and `illegal` on the simulator.
    """
    return a // b + (a % b != 0)


def assume(condition: Scalar | bool) -> None:
    """Promises that a condition holds: CUDA's `__builtin_assume()`.

    From here to the end of this block of code, indices and slices drop the tests that it settles.

    Args:
        condition: A scalar, such as `i + 64 <= len(x)`.

    Limits:
        A broken promise is undefined on a GPU, and `illegal` on the simulator.
    """
    holds = truth(condition)
    if holds is False:
        raise CompileError("the condition that is assumed is false", "Correct the promise.")
    check(holds, "the condition that is assumed is false", "Correct the promise.")
    bounds.learn(holds)


def assume_multiple(value: T, multiple: int) -> T:
    """Promises that an integer is a multiple of another, which allows wider accesses.

    It does for an offset what CUDA's `__builtin_assume_aligned()` does for a pointer.

    Args:
        value: An integer, such as an offset that is an argument or comes from memory.
        multiple: 1 or more, known at compile time. The power of two in it is what helps.

    Returns:
        `value`, with the promise. Use the result, since the argument does not have it.

    Limits:
        A broken promise is undefined on a GPU, and `illegal` on the simulator.
    """
    multiple = static_integer(multiple, "the multiple", 1)
    if not isinstance(value, Value):
        if value % multiple:
            raise CompileError(f"{value} is not a multiple of {multiple}", "Correct the promise.")
        return value
    cause = f"the value is not a multiple of {multiple}"
    check(operator.mod(value, multiple) == 0, cause, "Correct the promise.")
    expr = affine.with_multiple(expr_of(value), values.multiple_of(multiple))
    return wrap(raw(value), value.dtype, value._layout, expr=expr)


def arange(start: Integer, stop: Integer | None = None, step: int = 1) -> Vector:
    """The numbers of a `range`, as one thread's vector of i64.

    It is not shared among threads, as Triton's is: for that, see `Fragment.indices`.

    Args:
        start: The first number, which may be a run-time value. Alone, it is the stop.
        stop: The end, which is left out. `stop - start` is a constant, as in `nv.arange(i, i + 8)`.
        step: Any but 0, known at compile time.

    Limits:
        It has 1 to 256 numbers.
    """
    first, last = (0, start) if stop is None else (start, stop)
    distance = affine.subtract(expr_of(_bound(last)), expr_of(_bound(first)))
    if distance.terms:
        raise CompileError(
            "the length of this nv.arange is not known at compile time",
            "Write it as nv.arange(i, i + 8), with a constant after the plus.",
        )
    if (step := static_integer(step, "the step", -(2**31), 2**31)) == 0:
        raise CompileError("the step is 0", "Use any other step.")
    length = max(-(-distance.constant // step), 0)
    layout = VectorLayout(static_integer(length, "the vector's length", 1, MAX_VECTOR_LENGTH))
    kind = values.mlir_type(i64, layout)
    steps = ir.DenseElementsAttr.get(np.arange(length, dtype=np.int64) * step, type=kind)
    constant = wrap(emit("arith.constant", [], kind, value=steps), i64, layout)
    return integer(first, "the start") + constant


def _bound(end: Any) -> Any:
    """In its own type, since a conversion would hide that `i + 8` is 8 more than `i`."""
    position = integer(end, "a bound of nv.arange")
    return position if isinstance(position, int) else end


def make_vector(items: Iterable[Number], dtype: DTypeLike | None = None) -> Vector:
    """Makes an `nv.Vector` of some scalars, as CUDA's `make_float4()` does.

    Args:
        items: One or more numbers, in a list or any iterable whose length is known at compile time.
        dtype: The type that they are converted to; by default, the one that they meet in.
    """
    scalars = list(items)
    if not scalars or values.common_layout(scalars):
        raise CompileError("a vector is made of one or more scalars", "Pass a list of numbers.")
    element, weak = common_dtype(scalars)
    if weak and dtype is None:
        return python_float(make_vector(scalars, element))
    element = element if dtype is None else types.as_dtype(dtype)
    return values.from_elements([convert(s, element) for s in scalars], VectorLayout(len(scalars)))
