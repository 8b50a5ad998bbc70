"""What Python's built-ins, `math` and NumPy's scalar functions mean for run-time values."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.language import arithmetic, maths, printing, ranges, types
from nvdsl.language.conversion import convert, truth
from nvdsl.language.tensors import Tensor
from nvdsl.language.values import Scalar, Value, is_number, raw, wrap

Function = Callable[..., Any]


def _on_values(original: Function, substitute: Function) -> Function:
    """With only compile-time arguments, Python's own function gives the answer."""

    def dispatch(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(argument, Value) for argument in arguments):
            return substitute(*arguments, **options)
        return original(*arguments, **options)

    return dispatch


def _extreme(original: Function, combine: Function) -> Function:
    def extreme(*arguments: Any, **options: Any) -> Any:
        items = list(arguments[0]) if len(arguments) == 1 else list(arguments)
        if options or not items or not all(map(is_number, items)):
            return original(items, **options)
        return functools.reduce(combine, items)

    return extreme


def _quantifier(combine: Function, deciding: bool) -> Function:
    def quantify(items: Any) -> Any:
        result: Any = not deciding
        for item in items:
            holds = truth(item)
            if holds is deciding:
                return deciding
            result = combine(result, holds)
        return result

    return quantify


def _int(value: Any) -> Any:
    return value if value.dtype is types.u64 else convert(value, types.i64)


def _float(value: Any) -> Any:
    wide = convert(value, types.f64)
    return wide if wide._layout else wrap(raw(wide), types.f64, weak=True)


def _round(value: Any, digits: Any = None) -> Any:
    if digits is not None:
        raise CompileError(
            "round() to a number of digits is not available", "Scale, then use nv.rint."
        )
    return _int(maths.rint(value))


def _log(value: Any, base: Any = None) -> Any:
    return maths.log(value) if base is None else maths.log(value) / maths.log(base)


def _len(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim:
        return value.shape[0]
    return value.length if isinstance(value, ranges.Range) else len(value)


def _reversed(items: Any) -> Any:
    return items[::-1] if isinstance(items, range | Tensor) else reversed(items)


def _enumerate(items: Any, start: Any = 0) -> Any:
    loop = ranges.as_run_time_range(items)
    is_run_time = loop and any(
        isinstance(b, Value) for b in (loop.start, loop.stop, loop.step, start)
    )
    return loop.enumerated(start) if loop and is_run_time else enumerate(items, start)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Scalar):
        example = 0.0 if value.dtype.is_float else 0 if value.dtype.is_integer else False
        if isinstance(example, kinds) or issubclass(value.dtype, kinds):
            return True
    return isinstance(value, kinds)


def _print(*items: Any, file: Any = None, **options: Any) -> None:
    if file is not None:
        raise CompileError("a kernel can print only to standard output", "Leave `file` out.")
    printing.device_print(*items, **options)


_SAME_NAMES = (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
    "asinh acosh atanh erf erfc copysign fmod hypot isnan isinf isfinite fma"
)
_FOR_VALUES: dict[Any, Function] = {
    int: _int,
    float: _float,
    bool: truth,
    round: _round,
    str: printing.formatted,
    format: printing.formatted,
    math.log: _log,
    math.pow: maths.power,
    math.fabs: lambda value: abs(value * 1.0),
    math.floor: lambda value: _int(maths.floor(value)),
    math.ceil: lambda value: _int(maths.ceil(value)),
    math.trunc: _int,
    np.abs: abs,
    np.where: arithmetic.where,
    **{
        getattr(np, name): getattr(arithmetic, name)
        for name in ("minimum", "maximum", "fmin", "fmax")
    },
    **{
        getattr(np, name): getattr(maths, name)
        for name in ("log", "floor", "ceil", "trunc", "rint", "signbit")
    },
    **{
        getattr(module, name): getattr(maths, name)
        for module in (math, np)
        for name in _SAME_NAMES.split()
        if hasattr(module, name)
    },
    **{numpy.type: dtype for numpy, dtype in types._BY_NUMPY.items()},
}
_ALWAYS: dict[Any, Function] = {
    builtins.print: _print,
    range: ranges.make_range,
    len: _len,
    reversed: _reversed,
    enumerate: _enumerate,
    isinstance: _isinstance,
    min: _extreme(min, arithmetic.minimum),
    max: _extreme(max, arithmetic.maximum),
    any: _quantifier(operator.or_, True),
    all: _quantifier(operator.and_, False),
}

#: By the original's identity, since not everything that can be called can be hashed.
SUBSTITUTES = {id(original): substitute for original, substitute in _ALWAYS.items()} | {
    id(original): _on_values(original, substitute) for original, substitute in _FOR_VALUES.items()
}


def _equal(left: Any, right: Any) -> Any:
    if (
        isinstance(left, tuple | list)
        and type(left) is type(right)
        and printing.has_run_time_part([left, right])
    ):
        return len(left) == len(right) and SUBSTITUTES[id(all)](map(_equal, left, right))
    return left == right


def _unequal(left: Any, right: Any) -> Any:
    return (
        arithmetic.logical_not(_equal(left, right))
        if isinstance(left, tuple | list)
        else left != right
    )


def _contains(item: Any, items: Any) -> Any:
    if isinstance(items, range | ranges.Range) and (
        isinstance(item, Value) or not isinstance(items, range)
    ):
        start, stop, step = items.start, items.stop, items.step
        between = arithmetic.where(
            step > 0, (start <= item) & (item < stop), (stop < item) & (item <= start)
        )
        return between & ((item - start) % step == 0)
    if printing.has_run_time_part([item, items]) or isinstance(items, Value | Tensor):
        return SUBSTITUTES[id(any)](_equal(item, candidate) for candidate in items)
    return item in items


def _is(left: Any, right: Any) -> bool:
    if (
        left is not right
        and any(isinstance(x, Value) for x in (left, right))
        and is_number(left)
        and is_number(right)
    ):
        raise CompileError("`is` cannot compare run-time numbers", "Use ==.")
    return left is right


#: By the name of the operator's node in a syntax tree.
COMPARISONS: dict[str, Function] = {
    "Eq": _equal,
    "NotEq": _unequal,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": _is,
    "IsNot": lambda left, right: not _is(left, right),
    "In": _contains,
    "NotIn": lambda item, items: arithmetic.logical_not(_contains(item, items)),
}
