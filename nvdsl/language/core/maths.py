"""Functions of floats. The precise ones come from libdevice, the fast ones from the hardware."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, named_type
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import apply, in_python_floats, maximum, where
from nvdsl.language.core.conversion import bitcast, common_dtype, convert, typed, unify
from nvdsl.language.core.signatures import Number, V
from nvdsl.language.core.trap_marks import as_one_operation
from nvdsl.language.core.types import f32
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.target import device_target

F = TypeVar("F", bound=Callable[..., Any])

_WITH_STEPS = ("floor", "ceil", "trunc", "rint", "fmod")
#: Under the decorators below, each operand is an f32 or an f64 value.
_apply: Callable[..., Any] = apply

_PRECISE = """
Returns:
    The operands' type of float; one of 8 or 16 bits is computed in f32. Integers of 32 bits or
    more give a Python float, which is computed in f64, and shorter ones an f32.

Limits:
    Outside its domain it gives NaN, and never raises. The last bits may differ from a CPU's.
"""
_APPROXIMATE = """
Returns:
    The operand's type of float, or else an f32.

Limits:
    It is computed in f32, even for an f64, by the special function unit. Subnormal numbers may be
    flushed to 0.
"""


def _documented(function: F, sections: str) -> F:
    first, *others = inspect.signature(function).parameters
    lines = [f"    {first}: A number, a vector or a fragment."]
    lines += [f"    {name}: Another, which broadcasts with it." for name in others]
    summary = inspect.cleandoc(function.__doc__ or "")
    function.__doc__ = "\n".join([summary, "", "Args:", *lines, sections])
    return function


def _in_wide_floats(compute: F, is_fast: bool = False) -> F:
    name, arity = compute.__name__, compute.__code__.co_argcount

    @functools.wraps(compute)
    def function(*operands: Any) -> Any:
        if len(operands) != arity:
            raise CompileError(f"{name} takes {arity} arguments, and got {len(operands)}")
        if is_fast:
            device_target(f"nv.{name}")
        dtype, weak = common_dtype(operands)
        if (weak or (dtype.is_integer and dtype.bits >= 32)) and not is_fast:
            return in_python_floats(compute, *operands, has_steps=name in _WITH_STEPS)
        dtype = dtype if dtype.is_float and not weak else f32
        wide = unify(unify(operands, dtype), dtype if dtype.bits >= 32 else f32)
        return convert(compute(*wide), dtype)

    return cast(F, function)


def _precise(compute: F) -> F:
    return _documented(_in_wide_floats(compute), _PRECISE)


def _approximate(compute: F) -> F:
    return _documented(_in_wide_floats(compute, is_fast=True), _APPROXIMATE)


def _rounding(compute: F) -> F:
    on_floats = _in_wide_floats(compute)

    @functools.wraps(compute)
    def function(x: Any) -> Any:
        return on_floats(x) if common_dtype([x])[0].is_float else x

    return _documented(cast(F, function), "\nReturns:\n    The same type. An integer is unchanged.")


def _predicate(function: F) -> F:
    return _documented(function, "\nReturns:\n    A bool for each element.")


@_precise
def sqrt(x: V | Number, /) -> V:
    """The square root, correctly rounded: CUDA's `sqrtf()`."""
    return _apply("math.sqrt", x)


@_precise
def rsqrt(x: V | Number, /) -> V:
    """`1 / sqrt(x)`: CUDA's `rsqrtf()`."""
    return _apply("math.rsqrt", x)


@_precise
def cbrt(x: V | Number, /) -> V:
    """The cube root: CUDA's `cbrtf()`."""
    return _apply("math.cbrt", x)


@_precise
def exp(x: V | Number, /) -> V:
    """`e ** x`: CUDA's `expf()`."""
    return _apply("math.exp", x)


@_precise
def exp2(x: V | Number, /) -> V:
    """`2 ** x`: CUDA's `exp2f()`."""
    return _apply("math.exp2", x)


@_precise
def expm1(x: V | Number, /) -> V:
    """`exp(x) - 1`, accurate near 0: CUDA's `expm1f()`."""
    return _apply("math.expm1", x)


@_precise
def log(x: V | Number, /) -> V:
    """The natural logarithm: CUDA's `logf()`."""
    return _apply("math.log", x)


@_precise
def log2(x: V | Number, /) -> V:
    """The logarithm to base 2, exact for powers of two: CUDA's `log2f()`."""
    # libdevice's is under 3 at 8.0, and so `int(log2(n))` would be off by one.
    logarithm = _apply("math.log2", x)
    dtype = logarithm.dtype
    fraction = bitcast(x, types.UNSIGNED[dtype.bits]) & (1 << types.limits(dtype).nmant) - 1
    return where(fraction == 0, _apply("math.roundeven", logarithm), logarithm)


@_precise
def log10(x: V | Number, /) -> V:
    """The logarithm to base 10: CUDA's `log10f()`."""
    return _apply("math.log10", x)


@_precise
def log1p(x: V | Number, /) -> V:
    """`log(1 + x)`, accurate near 0: CUDA's `log1pf()`."""
    return _apply("math.log1p", x)


@_precise
def sin(x: V | Number, /) -> V:
    """The sine of radians: CUDA's `sinf()`."""
    return _apply("math.sin", x)


@_precise
def cos(x: V | Number, /) -> V:
    """The cosine of radians: CUDA's `cosf()`."""
    return _apply("math.cos", x)


@_precise
def tan(x: V | Number, /) -> V:
    """The tangent of radians: CUDA's `tanf()`."""
    return _apply("math.tan", x)


@_precise
def asin(x: V | Number, /) -> V:
    """The inverse sine, in radians: CUDA's `asinf()`."""
    return _apply("math.asin", x)


@_precise
def acos(x: V | Number, /) -> V:
    """The inverse cosine, in radians: CUDA's `acosf()`."""
    return _apply("math.acos", x)


@_precise
def atan(x: V | Number, /) -> V:
    """The inverse tangent, in radians: CUDA's `atanf()`."""
    return _apply("math.atan", x)


@_precise
def atan2(y: V | Number, x: V | Number, /) -> V:
    """The angle of the point (x, y), from -pi to pi: CUDA's `atan2f()`."""
    return _apply("math.atan2", y, x)


@_precise
def sinh(x: V | Number, /) -> V:
    """The hyperbolic sine: CUDA's `sinhf()`."""
    return _apply("math.sinh", x)


@_precise
def cosh(x: V | Number, /) -> V:
    """The hyperbolic cosine: CUDA's `coshf()`."""
    return _apply("math.cosh", x)


@_precise
def tanh(x: V | Number, /) -> V:
    """The hyperbolic tangent: CUDA's `tanhf()`."""
    return _apply("math.tanh", x)


@_precise
def asinh(x: V | Number, /) -> V:
    """The inverse hyperbolic sine: CUDA's `asinhf()`."""
    return _apply("math.asinh", x)


@_precise
def acosh(x: V | Number, /) -> V:
    """The inverse hyperbolic cosine: CUDA's `acoshf()`."""
    return _apply("math.acosh", x)


@_precise
def atanh(x: V | Number, /) -> V:
    """The inverse hyperbolic tangent: CUDA's `atanhf()`."""
    return _apply("math.atanh", x)


@_precise
def erf(x: V | Number, /) -> V:
    """The error function: CUDA's `erff()`."""
    return _apply("math.erf", x)


@_precise
def erfc(x: V | Number, /) -> V:
    """`1 - erf(x)`, accurate for large `x`: CUDA's `erfcf()`."""
    return _apply("math.erfc", x)


@_precise
def copysign(x: V | Number, y: V | Number, /) -> V:
    """The magnitude of `x`, with the sign of `y`: CUDA's `copysignf()`."""
    return _apply("math.copysign", x, y)


@_precise
def fmod(x: V | Number, y: V | Number, /) -> V:
    """The remainder of `x / y`, with the sign of `x`: CUDA's `fmodf()`."""
    return _apply("arith.remf", x, y)


@_precise
def fma(x: V | Number, y: V | Number, z: V | Number, /) -> V:
    """`x * y + z`, rounded once: CUDA's `fmaf()`."""
    return _apply("math.fma", x, y, z)


@_precise
def hypot(x: V | Number, y: V | Number, /) -> V:
    """`sqrt(x * x + y * y)`, without overflow on the way: CUDA's `hypotf()`."""
    return as_one_operation("hypot", _hypot, x, y)


def _hypot(x: Any, y: Any) -> Any:
    # Scaling by a power of two is exact, so whole lengths come out whole.
    bound, factor = (2.0**45, 2.0**90) if x.dtype is f32 else (2.0**400, 2.0**600)
    large, one = maximum(abs(x), abs(y)), convert(1, x.dtype)
    scale = where(large > bound, 1 / factor, where(large < 1 / bound, factor, one))
    a, b = x * scale, y * scale
    return where(isinf(x) | isinf(y), math.inf, sqrt(fma(a, a, b * b)) / scale)


@_rounding
def floor(x: V | Number, /) -> V:
    """Rounds down: CUDA's `floorf()`."""
    return _apply("math.floor", x)


@_rounding
def ceil(x: V | Number, /) -> V:
    """Rounds up: CUDA's `ceilf()`."""
    return _apply("math.ceil", x)


@_rounding
def trunc(x: V | Number, /) -> V:
    """Rounds towards zero: CUDA's `truncf()`."""
    return _apply("llvm.intr.trunc", x)


@_rounding
def rint(x: V | Number, /) -> V:
    """Rounds to the nearest whole number, ties to even: CUDA's `rintf()`."""
    return _apply("math.roundeven", x)


def _as_float(x: Any) -> Any:
    x = typed(x)
    return x if x.dtype.is_float and x.dtype.bits > 8 else convert(x, f32)


@_predicate
def isnan(x: V | Number) -> V:
    """Whether a number is NaN: CUDA's `isnan()`."""
    real = _as_float(x)
    return real != real


@_predicate
def isinf(x: V | Number) -> V:
    """Whether a number is an infinity of either sign: CUDA's `isinf()`."""
    return abs(_as_float(x)) == math.inf


@_predicate
def isfinite(x: V | Number) -> V:
    """Whether a number is neither infinite nor NaN: CUDA's `isfinite()`."""
    return abs(_as_float(x)) < math.inf


@_predicate
def signbit(x: V | Number) -> V:
    """Whether a number's sign bit is set, as that of -0.0 is: CUDA's `signbit()`."""
    real = _as_float(x)
    return bitcast(real, types.UNSIGNED[real.dtype.bits]) >> real.dtype.bits - 1 != 0


def _sfu(instruction: str, x: Any, before: float = 1, after: float = 1) -> Any:
    def scalar(x: Any) -> Any:
        text = f"{instruction}.f32 $0, $1;"
        return wrap(assembly(text, "=f,f", [raw(x)], [named_type("f32")], pure=True)[0], f32)

    x = convert(x, f32)
    result = values.map_elements(scalar, x if before == 1 else x * before)
    return result if after == 1 else result * after


@_approximate
def fast_exp2(x: V | Number, /) -> V:
    """`2 ** x` to within 2 ulp: PTX's `ex2.approx`."""
    return _sfu("ex2.approx.ftz", x)


@_approximate
def fast_exp(x: V | Number, /) -> V:
    """`e ** x`, as `nv.fast_exp2` of a product, whose error grows with `x`: CUDA's `__expf()`."""
    return _sfu("ex2.approx.ftz", x, before=math.log2(math.e))


@_approximate
def fast_log2(x: V | Number, /) -> V:
    """The logarithm to base 2: CUDA's `__log2f()`.

    Its error is at most 2**-22: absolute from 0.5 to 2, and relative elsewhere.
    """
    return _sfu("lg2.approx.ftz", x)


@_approximate
def fast_log(x: V | Number, /) -> V:
    """The natural logarithm, as a multiple of `nv.fast_log2`: CUDA's `__logf()`."""
    return _sfu("lg2.approx.ftz", x, after=math.log(2))


@_approximate
def fast_sin(x: V | Number, /) -> V:
    """The sine, to within 2**-20.5 from -2 pi to 2 pi, and worse beyond: CUDA's `__sinf()`."""
    return _sfu("sin.approx.ftz", x)


@_approximate
def fast_cos(x: V | Number, /) -> V:
    """The cosine, to within 2**-20.5 from -2 pi to 2 pi, and worse beyond: CUDA's `__cosf()`."""
    return _sfu("cos.approx.ftz", x)


@_approximate
def fast_tanh(x: V | Number, /) -> V:
    """The hyperbolic tangent, with a relative error of up to 2**-11: PTX's `tanh.approx`."""
    return _sfu("tanh.approx", x)


@_approximate
def fast_sqrt(x: V | Number, /) -> V:
    """The square root, with a relative error of up to 2**-23: PTX's `sqrt.approx`."""
    return _sfu("sqrt.approx.ftz", x)


@_approximate
def fast_rsqrt(x: V | Number, /) -> V:
    """`1 / sqrt(x)`, with a relative error of up to 2**-22.9: PTX's `rsqrt.approx`."""
    return _sfu("rsqrt.approx.ftz", x)


@_approximate
def fast_reciprocal(x: V | Number, /) -> V:
    """`1 / x` to within 1 ulp: PTX's `rcp.approx`."""
    return _sfu("rcp.approx.ftz", x)
