"""What Python's built-ins, `math` and NumPy's scalar functions mean for run-time values."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.language.core import arithmetic, maths, ranges, types
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import convert, for_sum, python_float, truth
from nvdsl.language.core.values import Scalar, Value, describe, is_fragment
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.printing import printf
from nvdsl.language.printing.matrices import Matrix

Function = Callable[..., Any]


def _on_values(original: Function, overload: Function, kinds: Any = Value) -> Function:
    """With only compile-time arguments, Python's own function gives the answer."""

    def dispatch(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(argument, kinds) for argument in arguments):
            return overload(*arguments, **options)
        return original(*arguments, **options)

    return dispatch


def _int(value: Any) -> Any:
    if isinstance(value, Scalar) and value.dtype.is_float:
        wide = for_sum(value)
        remedy = "Test the float first, or round it with nv.floor or nv.rint, which give floats."
        check((wide >= -(2.0**63)) & (wide < 2.0**63), "this float has no value as an i64", remedy)
    return value if value.dtype is types.u64 else convert(value, types.i64)


def _from_math(function: Function) -> Function:
    """`math` computes in Python's floats. A sized float stays one, of at least 32 bits."""

    def widened(value: Any) -> Any:
        if not isinstance(value, Value) or value._weak:
            return value
        return for_sum(value) if value.dtype.is_float else python_float(value)

    return lambda *operands: function(*map(widened, operands))


def _round(value: Any, digits: Any = None) -> Any:
    if digits is not None:
        raise CompileError(
            "round() to a number of digits is not available", "Scale, then use nv.rint."
        )
    return _int(maths.rint(value))


def _log(value: Any, base: Any = None) -> Any:
    def log(x: Any) -> Any:
        return maths.log(x) if isinstance(x, Value) else math.log(x)

    return log(value) if base is None else log(value) / log(base)


def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return value.length if isinstance(value, ranges.Range) else len(value)


def _reversed(items: Any) -> Any:
    return items[::-1] if isinstance(items, range | Tensor) else reversed(items)


def _enumerate(items: Any, start: Any = 0) -> Any:
    loop = ranges.as_run_time_range(items)
    if loop is None or not printf.has_run_time_part([loop.start, loop.stop, loop.step, start]):
        return enumerate(items, start)
    return loop.enumerated(start)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    loops = [loop for loop in map(ranges.as_run_time_range, iterables) if loop is not None]
    is_static = all(ranges.of_run_time_length(items) is None for items in iterables)
    if is_static or len(loops) < len(iterables):
        return zip(*iterables, strict=strict)
    lengths = [loop.length for loop in loops]
    for length in lengths[1:] if strict else ():
        arithmetic.require(length == lengths[0], "zip() got arguments of different lengths")
    shortest = functools.reduce(arithmetic.minimum, lengths)
    return ranges.Range(0, shortest, 1, lambda n: tuple(loop.nth(n) for loop in loops))


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Scalar):
        classes = _python_type(value), value.dtype, value.dtype._numpy.type
        if any(issubclass(own, kinds) for own in classes[: 2 if value._weak else 3]):
            return True
    if isinstance(value, ranges.Range | printf.Text):
        return issubclass(range if isinstance(value, ranges.Range) else str, kinds)
    return isinstance(value, kinds)


def _python_type(value: Any) -> type:
    return types.python_type(value.dtype) if isinstance(value, Scalar) else type(value)


def _power(base: Any, exponent: Any, modulus: Any = None) -> Any:
    if modulus is not None:
        raise CompileError(
            "pow() with a modulus takes only compile-time values", "Square and multiply in a loop."
        )
    return base**exponent


def _clip(value: Any, least: Any, most: Any) -> Any:
    value = value if least is None else arithmetic.maximum(value, least)
    return value if most is None else arithmetic.minimum(value, most)


def _reduction(name: str) -> Function:
    """`np.sum(f)` and its kin, with NumPy's defaults in place of those of a fragment's method."""

    def reduce(value: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if not is_fragment(value):
            raise CompileError(
                f"np.{name} reduces a fragment, and this is {describe(value)}",
                "A vector has v.sum(), v.min() and v.max().",
            )
        return getattr(value, name)(axis, keepdims=keepdims)

    reduce.__qualname__ = f"np.{name}"
    return reduce


def _print(*items: Any, file: Any = None, **options: Any) -> None:
    if file is not None and file is not sys.stdout:
        raise CompileError("a kernel can print only to standard output", "Leave `file` out.")
    printf.device_print(*items, **options)


_SAME_NAMES = (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
    "asinh acosh atanh erf erfc copysign fmod hypot isnan isinf isfinite fma"
)
_FOR_VALUES: dict[Any, Function] = {
    int: _int,
    float: python_float,
    bool: truth,
    round: _round,
    pow: _power,
    type: _python_type,
    math.log: _from_math(_log),
    math.pow: _from_math(operator.pow),
    math.fabs: _from_math(abs),
    math.floor: lambda value: _int(maths.floor(value)),
    math.ceil: lambda value: _int(maths.ceil(value)),
    math.trunc: _int,
    np.isscalar: lambda value: isinstance(value, Scalar),
    np.abs: abs,
    np.clip: _clip,
    np.where: arithmetic.where,
    **{
        getattr(np, name): _reduction(name)
        for name in ("sum", "mean", "max", "min", "any", "all", "argmax", "argmin")
    },
    **{
        getattr(np, name): getattr(arithmetic, name)
        for name in ("minimum", "maximum", "fmin", "fmax")
    },
    **{
        getattr(np, name): getattr(maths, name)
        for name in ("log", "floor", "ceil", "trunc", "rint", "signbit")
    },
    **{
        getattr(np, name): getattr(maths, name) for name in _SAME_NAMES.split() if hasattr(np, name)
    },
    **{
        getattr(math, name): _from_math(getattr(maths, name))
        for name in _SAME_NAMES.split()
        if hasattr(math, name)
    },
    **{numpy.type: dtype for numpy, dtype in types._BY_NUMPY.items()},
}
_ALWAYS: dict[Any, Function] = {
    builtins.print: _print,
    str: _on_values(str, printf.formatted, Value | Matrix),
    format: _on_values(
        format, lambda value, spec="": printf.formatted(value, spec), Value | Matrix
    ),
    range: ranges.make_range,
    len: _len,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    isinstance: _isinstance,
}

#: By the original's identity, since not everything that can be called can be hashed.
VALUE_OVERLOADS = {id(original): _on_values(original, own) for original, own in _FOR_VALUES.items()}
OVERLOADS = {id(original): overload for original, overload in _ALWAYS.items()} | VALUE_OVERLOADS
