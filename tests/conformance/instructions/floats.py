"""Floating-point instructions, half precision included."""

import dataclasses
import math
import operator
from fractions import Fraction

import numpy as np

from tests.conformance.instructions.form import Form
from tests.conformance.instructions.integers import ORDERS
from tests.conformance.instructions.rounding import FORMATS, finished, flushed

ROUNDINGS = ["rn", "rz", "rm", "rp"]
HALVES = ["f16", "f16x2", "bf16", "bf16x2"]


def is_negative(value):
    return math.copysign(1, value) < 0


def fused(a, b, c, down):
    """a * b + c, exactly. `down` says that rounding is downward, where x - x is -0.0."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    total = Fraction(a) * Fraction(b) + Fraction(c)
    signs = [is_negative(a) != is_negative(b), is_negative(c)]
    return total or (-0.0 if (any if down else all)(signs) else 0.0)


def divided(a, b):
    ordinary = a and b and math.isfinite(a) and math.isfinite(b)
    return Fraction(a) / Fraction(b) if ordinary else float(np.float64(a) / b)


def square_root(a):
    """The root, or a number so near it that it rounds alike."""
    if not 0 < a < math.inf:
        return float(np.sqrt(a))
    scale = 600
    scaled = int(Fraction(a) * 4**scale)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2 ** (scale + 1))


# Opcode: the number of sources, and the exact result.
EXACT = {
    "add": (2, lambda a, b, down: fused(a, 1.0, b, down)),
    "sub": (2, lambda a, b, down: fused(a, 1.0, -b, down)),
    "mul": (2, lambda a, b, down: fused(a, b, -0.0, False)),
    "fma": (3, fused),
    "mad": (3, fused),
    "div": (2, lambda a, b, down: divided(a, b)),
    "rcp": (1, lambda a, down: divided(1.0, a)),
    "sqrt": (1, lambda a, down: square_root(a)),
    "abs": (1, lambda a, down: abs(a)),
    "neg": (1, lambda a, down: -a),
}


def on_floats(opcode, count, function, result=None, **options):
    """A form whose sources have the opcode's type, and are flushed if it says `.ftz`."""
    *modifiers, t = opcode.split(".")

    def reference(*values):
        if "ftz" in modifiers:
            values = [flushed(value, t.removesuffix("x2")) for value in values]
        return function(*values)

    return Form(opcode, " ".join([result or t, *[t] * count]), reference, **options)


def arithmetic(opcode):
    op, *modifiers, t = opcode.split(".")
    count, exact = EXACT[op]
    kind, down = t.removesuffix("x2"), "rm" in modifiers
    return on_floats(opcode, count, lambda *values: finished(exact(*values, down), kind, modifiers))


def extreme(opcode):
    pick = {"min": min, "max": max}[opcode[:3]]

    def reference(a, b):
        numbers = [value for value in (a, b) if not math.isnan(value)]
        if not numbers or (".NaN" in opcode and len(numbers) < 2):
            return math.nan
        if ".xorsign" in opcode:
            # The sign of a NaN takes part, and Python does not promise to keep it.
            sign = -1 if is_negative(a) != is_negative(b) else 1
            return sign * pick(abs(a), abs(b)) if len(numbers) == 2 else None
        return pick(numbers, key=lambda value: (value, not is_negative(value)))

    return on_floats(opcode, 2, reference)


def comparison(name):
    def reference(a, b):
        if math.isnan(a) or math.isnan(b):
            return name.endswith("u") or name == "nan"
        return name == "num" or (name[:2] in ORDERS and ORDERS[name[:2]](a, b))

    return reference


def classes(t):
    least = 2.0 ** FORMATS[t][1]
    for name, reference in {
        "finite": math.isfinite,
        "infinite": math.isinf,
        "number": lambda a: a == a,
        "notanumber": math.isnan,
        "normal": lambda a: a == 0 or least <= abs(a) < math.inf,
        "subnormal": lambda a: 0 < abs(a) < least,
    }.items():
        yield Form(f"testp.{name}.{t}", f"pred {t}", reference)


def approximations():
    """Within the error that PTX states, and for the operands for which it states one."""
    specials = [0.0, -0.0, math.inf, math.nan]
    positive = [*np.geomspace(1e-30, 1e30, 90), *specials]
    turn, modest = np.linspace(-math.pi, math.pi, 99), [*np.linspace(-9, 9, 99), *specials]
    for op, function, pool, rtol, atol in [
        ("rcp", np.reciprocal, positive, 2**-22, 0),
        ("sqrt", np.sqrt, positive, 2**-22, 0),
        ("rsqrt", lambda a: 1 / np.sqrt(a), positive, 2**-22, 0),
        ("sin", np.sin, turn, 0, 2**-20),
        ("cos", np.cos, turn, 0, 2**-20),
        ("lg2", np.log2, positive, 2**-21, 2**-22),
        ("ex2", np.exp2, modest, 2**-21, 0),
    ]:
        for opcode in (f"{op}.approx.f32", f"{op}.approx.ftz.f32"):
            yield on_floats(opcode, 1, function, rtol=rtol, atol=atol, pools={"a": pool})
    for opcode, function, rtol, atol in [
        ("tanh.approx.f32", np.tanh, 2**-10, 0),
        ("tanh.approx.f16x2", np.tanh, 2**-10, 2**-10),
        ("tanh.approx.bf16", np.tanh, 2**-8, 2**-8),
        ("ex2.approx.f16", np.exp2, 2**-9, 0),
        ("ex2.approx.ftz.bf16x2", np.exp2, 2**-6, 0),
        ("rcp.approx.ftz.f64", np.reciprocal, 2**-18, 0),
        ("rsqrt.approx.ftz.f64", lambda a: 1 / np.sqrt(a), 2**-18, 0),
        ("rsqrt.approx.f64", lambda a: 1 / np.sqrt(a), 2**-18, 0),
    ]:
        yield on_floats(opcode, 1, function, rtol=rtol, atol=atol, pools={"a": modest})
    for opcode in ("div.approx.f32", "div.full.f32", "div.approx.ftz.f32"):
        yield on_floats(opcode, 2, np.divide, rtol=2**-21, pools={"a": modest, "b": positive[:90]})


def forms():
    ops = ["add", "sub", "mul", "fma", "div", "rcp", "sqrt"]
    opcodes = [f"{op}.{way}.{t}" for op in ops for way in ROUNDINGS for t in ("f32", "f64")]
    opcodes += [f"{op}.rn.ftz.f32" for op in ops] + [f"{op}.rn.sat.f32" for op in ops[:4]]
    opcodes += ["add.f32", "mul.f64", "mad.rn.f32", "mad.rz.f64", "fma.rm.ftz.sat.f32"]
    opcodes += [f"{op}.rn.{t}" for op in ops[:4] for t in HALVES]
    opcodes += [f"fma.rn.relu.{t}" for t in HALVES]
    opcodes += ["add.ftz.f16", "mul.sat.f16x2", "fma.rn.ftz.sat.f16", "abs.ftz.f32", "neg.ftz.f16"]
    opcodes += [f"{op}.{t}" for op in ("abs", "neg") for t in ["f32", "f64", *HALVES]]
    yield from map(arithmetic, opcodes)

    for op in ("min", "max"):
        yield from (extreme(f"{op}.{t}") for t in ["f64", "ftz.f32"])
        for variant in ("", ".NaN", ".xorsign.abs"):
            yield from (extreme(f"{op}{variant}.{t}") for t in ["f32", "f16x2", "bf16"])
    for name in [*ORDERS, *(f"{name}u" for name in ORDERS), "num", "nan"]:
        for t in ("f32", "f64", "f16", "bf16"):
            yield on_floats(f"setp.{name}.{t}", 2, comparison(name), "pred")
    yield on_floats("setp.eq.ftz.f32", 2, operator.eq, "pred")
    yield on_floats("set.lt.u32.f64", 2, lambda a, b: -(a < b), "u32")
    yield on_floats("set.lt.f32.f32", 2, lambda a, b: float(a < b))
    yield on_floats("set.gt.f16.f32", 2, lambda a, b: float(a > b), "f16")
    yield on_floats("set.le.bf16x2.bf16x2", 2, lambda a, b: float(a <= b))
    yield on_floats("set.ge.u32.f16x2", 2, lambda a, b: -(a >= b), "u16x2")
    yield Form("setp.lt.f16x2 p|d, a, b", "pred f16x2 f16x2", lambda a, b: a[1] < b[1])
    for t in ("f32", "f64"):
        yield from classes(t)
        yield on_floats(f"copysign.{t}", 2, lambda a, b: math.copysign(b, a) if a == a else None)
    yield from approximations()


def mixed_precision(opcode):
    """All but the last source are narrow."""
    *wide, narrow = opcode.split(".")
    form = arithmetic(".".join(wide))
    kinds = " ".join(["f32", *[narrow] * (len(form.kinds.split()) - 2), "f32"])
    return Form(opcode, kinds, form.reference)


def extreme_of_three(opcode):
    of_two = extreme(opcode).reference
    size = abs if ".abs" in opcode else float
    return Form(
        f"{opcode} d, a, b, c",
        "f32 f32 f32 f32",
        lambda a, b, c: of_two(of_two(size(a), size(b)), size(c)),
    )


def blackwell_forms():
    ops, variants = ["add", "sub", "mul", "fma"], ["", ".NaN", ".abs", ".ftz.NaN.abs"]
    mixed = ["rn.f32.f16", "rm.f32.bf16", "rz.sat.f32.f16", "rp.f32.bf16"]
    found = [
        *(arithmetic(f"{op}.{way}.f32x2") for op in ops for way in [*ROUNDINGS, "rn.ftz"]),
        *(mixed_precision(f"{op}.{rest}") for op in ("add", "sub", "fma") for rest in mixed),
        *(extreme_of_three(f"{op}{each}.f32") for op in ("min", "max") for each in variants),
    ]
    return [dataclasses.replace(form, target="sm_100a") for form in found]
