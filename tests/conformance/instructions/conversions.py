"""cvt, between every pair of types."""

import itertools
import math

from tests.conformance.instructions.floats import ROUNDINGS
from tests.conformance.instructions.form import Form, bits
from tests.conformance.instructions.integers import clamp
from tests.conformance.instructions.rounding import DIRECTIONS, finished, flushed

INTEGERS = [f"{sign}{width}" for width in (8, 16, 32, 64) for sign in "us"]
FLOATS = ["f16", "bf16", "f32", "f64"]


def between_integers(to, source):
    yield Form(f"cvt.{to}.{source}", f"{to} {source}", int)
    if any(clamp(end, source) != clamp(clamp(end, source), to) for end in (-(2**64), 2**64)):
        yield Form(f"cvt.sat.{to}.{source}", f"{to} {source}", lambda a: clamp(a, to))


def to_whole(way, to, source):
    def reference(a):
        if to == source:
            return math.copysign(DIRECTIONS[way](a), a) if math.isfinite(a) else a
        if math.isnan(a):
            # Narrow results from f64 are left out: PTX's rule for them is a recent addition.
            if source == "f64" and bits(to) < 32:
                return None
            return 2 ** (bits(to) - 1) if source == "f64" or bits(to) == 64 else 0
        return clamp(a if math.isinf(a) else DIRECTIONS[way](a), to)

    return Form(f"cvt.{way}i.{to}.{source}", f"{to} {source}", reference)


def to_float(opcode):
    _, *modifiers, to, source = opcode.split(".")

    def one(a):
        a = flushed(a, "f32") if "ftz" in modifiers and source == "f32" else a
        if to == "tf32" and math.isnan(a):
            return None  # Cutting a NaN's payload short may leave an infinity.
        # Only f32 is flushed, whether it is the source or the result.
        applied = [word for word in modifiers if word != "ftz" or to == "f32"]
        return finished(a, to.removesuffix("x2"), applied)

    if to.endswith("x2") and source == "f32":
        return Form(opcode, f"{to} f32 f32", lambda a, b: [one(b), one(a)])
    return Form(opcode, f"{to} {source}", one)


def packing(to):
    width, signed = int(to[1:]), to[0] == "s"
    low = -(2 ** (width - 1)) if signed else 0

    def reference(a, b, c=0):
        high, below = (min(max(value, low), low + 2**width - 1) % 2**width for value in (a, b))
        return (c << width | high) << width | below

    if width == 16:
        return Form(f"cvt.pack.sat.{to}.s32", "u32 s32 s32", reference)
    return Form(f"cvt.pack.sat.{to}.s32.b32", "u32 s32 s32 b32", reference)


def forms():
    for to, source in itertools.permutations(INTEGERS, 2):
        yield from between_integers(to, source)
    for real, whole in itertools.product(FLOATS, INTEGERS):
        if real == "bf16" and bits(whole) == 8:
            continue
        for way in ROUNDINGS if bits(whole) > 16 else ROUNDINGS[:2]:
            yield to_whole(way, whole, real)
            yield to_float(f"cvt.{way}.{real}.{whole}")
    for way, real in itertools.product(ROUNDINGS, FLOATS):
        yield to_whole(way, real, real)

    widening = ["f32.f16", "f32.bf16", "f64.f16", "f64.bf16", "f64.f32"]
    narrowing = [".".join(reversed(pair.split("."))) for pair in widening]
    opcodes = [*widening, *(f"{way}.{pair}" for way in ROUNDINGS for pair in narrowing)]
    opcodes += ["rn.bf16.f16", "rn.f16.bf16", "sat.f32.f32", "ftz.f32.f32", "ftz.f64.f32"]
    opcodes += ["rn.ftz.f32.f64", "rn.sat.f16.f32", "rna.tf32.f32", "rn.tf32.f32", "rz.tf32.f32"]
    opcodes += ["rna.satfinite.tf32.f32", "rn.relu.tf32.f32"]
    for to in ("f16x2", "bf16x2"):
        opcodes += [f"{way}.{to}.f32" for way in ("rn", "rz", "rn.relu", "rn.satfinite")]
        opcodes.append(f"rz.relu.satfinite.{to.removesuffix('x2')}.f32")
    for small in ("e4m3x2", "e5m2x2"):
        opcodes += [f"rn.satfinite.{small}.{source}" for source in ("f32", "f16x2")]
        opcodes += [f"rn.satfinite.relu.{small}.f32", f"rn.f16x2.{small}", f"rn.relu.f16x2.{small}"]
    yield from (to_float(f"cvt.{opcode}") for opcode in opcodes)
    yield from map(packing, ["u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2"])
