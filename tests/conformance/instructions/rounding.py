"""IEEE 754 rounding of exact rational numbers, in every direction and to every format."""

import math
from fractions import Fraction

import ml_dtypes

from tests.conformance.arrays import DTYPES

DIRECTIONS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
DIRECTIONS["rna"] = lambda q: math.trunc(q + Fraction(1 if q > 0 else -1, 2))

#: Bits after the point, the least normal exponent, and the largest finite value.
FORMATS = {
    name: (info.nmant, info.minexp, float(info.max))
    for name in ("f64", "f32", "f16", "bf16", "e4m3", "e5m2")
    for info in [ml_dtypes.finfo(DTYPES[name])]
}
FORMATS["tf32"] = (10, -126, (2 - 2**-10) * 2.0**127)


def rounded(exact, kind, direction="rn"):
    """Zeros, infinities and NaN pass through."""
    if exact == 0 or (isinstance(exact, float) and not math.isfinite(exact)):
        return float(exact)
    fraction_bits, least_exponent, largest = FORMATS[kind]
    exact, sign = Fraction(exact), 1 if exact > 0 else -1
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, least_exponent) - fraction_bits)
    size = abs(DIRECTIONS[direction](exact / unit)) * unit
    if size > largest:
        stays_finite = direction in ("rz", "rm" if sign > 0 else "rp")
        size = largest if stays_finite else math.inf
    return sign * float(size)


def flushed(value, kind):
    return math.copysign(0, value) if abs(value) < 2.0 ** FORMATS[kind][1] else value


def finished(exact, kind, modifiers):
    """Rounds a result and applies an opcode's modifiers. None where PTX is not explicit."""
    direction = next((word for word in modifiers if word in DIRECTIONS), "rn")
    value = rounded(exact, kind, direction)
    if "ftz" in modifiers:
        if abs(exact) < abs(value) == 2.0 ** FORMATS[kind][1]:
            return None  # Whether it is flushed before rounding or after.
        value = flushed(value, kind)
    if "satfinite" in modifiers and not math.isnan(value):
        value = math.copysign(min(abs(value), FORMATS[kind][2]), value)
    if "sat" in modifiers or "relu" in modifiers:
        if value == 0 and math.copysign(1, value) < 0:
            return None  # Whether clamping at zero changes -0.0.
        if "sat" in modifiers:
            return min(value, 1.0) if value > 0 else 0.0
        return 0.0 if value < 0 else value
    return value
