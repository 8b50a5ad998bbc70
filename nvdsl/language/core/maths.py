"""Functions of floats. The precise ones come from libdevice, the fast ones from the hardware.

Each works on scalars, vectors and fragments. An integer of 32 bits or more gives a Python float,
and a shorter one f32. A 16-bit or 8-bit float is computed in f32 and rounded back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly, named_type
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import apply, in_python_floats, maximum, where
from nvdsl.language.core.conversion import bitcast, common_dtype, convert, typed, unify
from nvdsl.language.core.signatures import Binary, Number, Ternary, Unary, V
from nvdsl.language.core.types import f32
from nvdsl.language.core.values import raw, wrap
from nvdsl.language.target import device_target

Function = Callable[..., Any]

_WITH_STEPS = ("floor", "ceil", "trunc", "rint", "fmod")


def _in_wide_floats(name: str, arity: int, doc: str, compute: Function) -> Function:
    def function(*operands: Any) -> Any:
        if len(operands) != arity:
            raise CompileError(f"{name} takes {arity} arguments, and got {len(operands)}")
        dtype, weak = common_dtype(operands)
        if (weak or (dtype.is_integer and dtype.bits >= 32)) and not name.startswith("fast_"):
            return in_python_floats(compute, *operands, has_steps=name in _WITH_STEPS)
        dtype = dtype if dtype.is_float and not weak else f32
        wide = unify(unify(operands, dtype), dtype if dtype.bits >= 32 else f32)
        return convert(compute(*wide), dtype)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _precise(name: str, doc: str, op: str = "") -> Unary:
    return _in_wide_floats(name, 1, doc, functools.partial(apply, op or f"math.{name}"))


def _of_several(name: str, arity: int, op: str, doc: str) -> Function:
    return _in_wide_floats(name, arity, doc, functools.partial(apply, op))


sqrt = _precise("sqrt", "The square root, correctly rounded.")
rsqrt = _precise("rsqrt", "`1 / sqrt(x)`.")
cbrt = _precise("cbrt", "The cube root.")
exp = _precise("exp", "`e ** x`.")
exp2 = _precise("exp2", "`2 ** x`.")
expm1 = _precise("expm1", "`exp(x) - 1`, accurate near 0.")
log = _precise("log", "The natural logarithm.")
log10 = _precise("log10", "The logarithm to base 10.")
log1p = _precise("log1p", "`log(1 + x)`, accurate near 0.")
sin = _precise("sin", "The sine of radians.")
cos = _precise("cos", "The cosine of radians.")
tan = _precise("tan", "The tangent of radians.")
asin = _precise("asin", "The inverse sine.")
acos = _precise("acos", "The inverse cosine.")
atan = _precise("atan", "The inverse tangent.")
atan2: Binary = _of_several(
    "atan2", 2, "math.atan2", "The angle of the point (x, y), given as `atan2(y, x)`."
)
sinh = _precise("sinh", "The hyperbolic sine.")
cosh = _precise("cosh", "The hyperbolic cosine.")
tanh = _precise("tanh", "The hyperbolic tangent.")
asinh = _precise("asinh", "The inverse hyperbolic sine.")
acosh = _precise("acosh", "The inverse hyperbolic cosine.")
atanh = _precise("atanh", "The inverse hyperbolic tangent.")
erf = _precise("erf", "The error function.")
erfc = _precise("erfc", "`1 - erf(x)`, accurate for large x.")
copysign: Binary = _of_several(
    "copysign", 2, "math.copysign", "The first number's size with the second's sign."
)
fmod: Binary = _of_several(
    "fmod", 2, "arith.remf", "The remainder with the dividend's sign, as in C."
)
fma: Ternary = _of_several("fma", 3, "math.fma", "`a * b + c`, rounded once.")


def _log2(x: Any) -> Any:
    """libdevice's is under 3 at 8.0, and so `int(log2(n))` would be off by one."""
    logarithm, word = apply("math.log2", x), types.UNSIGNED[x.dtype.bits]
    fraction = bitcast(x, word) & (1 << types.limits(x.dtype).nmant) - 1
    return where(fraction == 0, apply("math.roundeven", logarithm), logarithm)


def _hypot(x: Any, y: Any) -> Any:
    # Scaling by a power of two is exact, so whole lengths come out whole.
    bound, factor = (2.0**45, 2.0**90) if x.dtype is f32 else (2.0**400, 2.0**600)
    large, one = maximum(abs(x), abs(y)), convert(1, x.dtype)
    scale = where(large > bound, 1 / factor, where(large < 1 / bound, factor, one))
    a, b = x * scale, y * scale
    return where(isinf(x) | isinf(y), math.inf, sqrt(fma(a, a, b * b)) / scale)


log2: Unary = _in_wide_floats("log2", 1, "The logarithm to base 2.", _log2)
hypot: Binary = _in_wide_floats(
    "hypot", 2, "`sqrt(x * x + y * y)`, without overflow on the way.", _hypot
)


def _rounding(name: str, op: str, doc: str) -> Unary:
    on_floats = _precise(name, doc, op=op)

    def function(x: Any) -> Any:
        return on_floats(x) if common_dtype([x])[0].is_float else x

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


floor = _rounding("floor", "math.floor", "Rounds down, keeping the type.")
ceil = _rounding("ceil", "math.ceil", "Rounds up, keeping the type.")
trunc = _rounding("trunc", "llvm.intr.trunc", "Rounds towards zero, keeping the type.")
rint = _rounding("rint", "math.roundeven", "Rounds to nearest, ties to even, keeping the type.")


def _as_float(x: Any) -> Any:
    x = typed(x)
    return x if x.dtype.is_float and x.dtype.bits > 8 else convert(x, f32)


def isnan(x: V | Number) -> V:
    real = _as_float(x)
    return real != real


def isinf(x: V | Number) -> V:
    return abs(_as_float(x)) == math.inf


def isfinite(x: V | Number) -> V:
    return abs(_as_float(x)) < math.inf


def signbit(x: V | Number) -> V:
    real = _as_float(x)
    return bitcast(real, types.UNSIGNED[real.dtype.bits]) >> real.dtype.bits - 1 != 0


def _approximate(
    name: str, doc: str, instruction: str, before: float = 1, after: float = 1
) -> Unary:
    def scalar(x: Any) -> Any:
        text = f"{instruction}.f32 $0, $1;"
        return wrap(assembly(text, "=f,f", [raw(x)], [named_type("f32")], pure=True)[0], f32)

    def compute(x: Any) -> Any:
        device_target(f"nv.{name}")
        x = convert(x, f32)
        result = values.map_elements(scalar, x if before == 1 else x * before)
        return result if after == 1 else result * after

    return _in_wide_floats(name, 1, f"{doc}, from the special function unit.", compute)


fast_exp2 = _approximate("fast_exp2", "`2 ** x`", "ex2.approx.ftz")
fast_exp = _approximate("fast_exp", "`e ** x`", "ex2.approx.ftz", before=math.log2(math.e))
fast_log2 = _approximate("fast_log2", "The logarithm to base 2", "lg2.approx.ftz")
fast_log = _approximate("fast_log", "The natural logarithm", "lg2.approx.ftz", after=math.log(2))
fast_sin = _approximate("fast_sin", "The sine", "sin.approx.ftz")
fast_cos = _approximate("fast_cos", "The cosine", "cos.approx.ftz")
fast_tanh = _approximate("fast_tanh", "The hyperbolic tangent", "tanh.approx")
fast_sqrt = _approximate("fast_sqrt", "The square root", "sqrt.approx.ftz")
fast_rsqrt = _approximate("fast_rsqrt", "`1 / sqrt(x)`", "rsqrt.approx.ftz")
fast_reciprocal = _approximate("fast_reciprocal", "`1 / x`", "rcp.approx.ftz")
