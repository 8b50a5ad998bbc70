"""The float instructions. Integer division is made of them, and a branch may test a float."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.estimator.sass.listing import Instruction
from nvdsl.estimator.sass.meanings import COMPARISONS, Meaning, compared, decodes, unknown
from nvdsl.estimator.sass.operands import (
    SIGN,
    WORD,
    Source,
    Value,
    apply,
    extend,
    following,
    is_predicate,
    literal,
    plain,
    predicate,
    select,
    wide,
    word,
)

Float = np.dtype[Any]
F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
_TYPES = {"F16": F16, "BF16": BF16, "BF16_V2": BF16, "F32": F32, "F64": F64}
_LIMITS = {each: ml_dtypes.finfo(each) for each in _TYPES.values()}  # type: ignore[no-untyped-call]
_ROUNDINGS = {"RZ": np.trunc, "RM": np.floor, "RP": np.ceil}
_ROUNDINGS |= {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
_SCALES = {"D2": 1 / 2, "D4": 1 / 4, "D8": 1 / 8, "M2": 2, "M4": 4, "M8": 8}
_SPECIAL_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "EX2": np.exp2,
    "LG2": np.log2,
    "TANH": np.tanh,
    "SIN": lambda turns: np.sin(2 * np.pi * turns),
    "COS": lambda turns: np.cos(2 * np.pi * turns),
}
_TESTS = " ".join([*COMPARISONS, *(f"{name}U" for name in COMPARISONS), "NAN NUM AND OR XOR FTZ"])


def _type_of(i: Instruction) -> Float:
    return BF16 if i.has("BF16_V2") else {"H": F16, "F": F32, "D": F64}[i.opcode[0]]


def _flushed(x: Value, dtype: Float) -> Value:
    return x * (abs(x) >= float(_LIMITS[dtype].smallest_normal))


def _number(i: Instruction, text: str, dtype: Float, half: int = 0) -> Source:
    """An operand, as float64. Of a pair it gives one half, which a suffix may choose."""
    name, _, halves = text.partition(".H")
    bare = name.lstrip("-").strip("|")
    if bare[0] not in "RUc":
        bits, name = literal(i.immediate << 32 * (dtype == F64)), bare
    else:
        bits = wide(bare) if dtype == F64 else word(bare)
    shift, flushes = 16 * int(halves[3 * half : 3 * half + 1] or half), i.has("FTZ")

    def read(bits: Value) -> Value:
        x = np.asarray(bits >> shift).astype(f"u{dtype.itemsize}").view(dtype).astype(F64)
        x = _flushed(x, dtype) if flushes and dtype != F64 else x
        x = abs(x) if "|" in name else x
        return -x if name[0] == "-" else x

    return apply(read, bits)


def _rounding(i: Instruction) -> Callable[[Value], Value]:
    return next((_ROUNDINGS[each] for each in i.modifiers if each in _ROUNDINGS), np.rint)


def _bits(i: Instruction, exact: Source, dtype: Float) -> Source:
    """Rounds as the instruction says."""
    info, rounding = _LIMITS[dtype], _rounding(i)
    largest, unit = float(info.max), f"u{dtype.itemsize}"

    def bits(x: Value) -> Value:
        x = np.asarray(np.nan_to_num(np.clip(x, 0, 1)) if i.has("SAT") else x)
        x = np.maximum(x, 0) if i.has("RELU") else x
        if rounding is not np.rint or dtype.itemsize < 4:
            last_place = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
            # Rounding towards zero never overflows.
            stays = np.isfinite(x) & (abs(rounding(np.copysign(0.9, x))) == 0)
            x = np.ldexp(rounding(np.ldexp(x, -last_place)), last_place)
            x = np.where(stays, x.clip(-largest, largest), x)
        x = np.asarray(_flushed(x, dtype) if i.has("FTZ") and dtype != F64 else x)
        held = x.astype(F64).astype(dtype).view(unit).astype(np.int64)
        return plain(held if dtype == F64 else np.where(x != x, np.iinfo(unit).max >> 1, held))

    return apply(bits, exact)


def _words(i: Instruction, value: Source, nbytes: int) -> Meaning:
    low, high = (apply(lambda x, at=at: x >> at & WORD, value) for at in (0, 32))
    result = i.operands[0]
    return Meaning({result: low, following(result, 1): high} if nbytes == 8 else {result: low})


def _stored(i: Instruction, exact: Source, dtype: Float) -> Meaning:
    return _words(i, _bits(i, exact, dtype), dtype.itemsize)


def _packed(i: Instruction, low: Source, high: Source, dtype: Float) -> Meaning:
    halves = _bits(i, low, dtype), _bits(i, high, dtype)
    return Meaning({i.operands[0]: apply(lambda low, high: low | high << 16, *halves)})


def _sum_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _fma(dtype: Float, a: Value, b: Value, c: Value) -> Value:
    """In a wider type, and rounded to odd, so that rounding again gives the exact result's."""
    lost = 0
    if dtype == F64:
        # Dekker's product, from halves that multiply exactly.
        a, b = np.asarray(a, np.longdouble), np.asarray(b, np.longdouble)
        a1, b1 = (x * (2**32 + 1) - (x * (2**32 + 1) - x) for x in (a, b))
        lost = a1 * b1 - a * b + a1 * (b - b1) + (a - a1) * b1 + (a - a1) * (b - b1)
    rough, error = _sum_and_error(a * b, c)
    total, error = _sum_and_error(rough, error + lost)
    is_even = np.fmod(total / np.spacing(total), 2) == 0
    total = np.where(is_even & (error != 0), np.nextafter(total, error * np.inf), total)
    return np.where(np.isfinite(rough) & (total != rough), total, rough)


def _keeps_first(a: Value, b: Value, is_min: Value, keeps_nan: bool = False) -> Value:
    """In a minimum or a maximum, where -0 is less than 0."""
    is_less = np.where(a == b, np.signbit(a), a < b)
    return plain(np.where(np.isnan(a) | np.isnan(b), np.isnan(a) == keeps_nan, is_less == is_min))


def _arithmetic(i: Instruction, half: int = 0) -> Source:
    dtype, name = _type_of(i), i.opcode[1:].removesuffix("2")
    texts = [text for text in i.operands[1:] if not is_predicate(text)]
    if i.opcode[0] == "H":
        # A constant pair is written as two operands.
        constants = [at for at, text in enumerate(texts) if "R" not in text and "[" not in text]
        texts = [text for at, text in enumerate(texts) if at not in constants[1:]]
    a, b, *c = (_number(i, text, dtype, half) for text in texts)
    if name == "MNMX":
        return apply(
            lambda a, b, p: np.where(_keeps_first(a, b, p, i.has("NAN")), a, b),
            *(a, b, predicate(i.operands[-1])),
        )
    if name == "MUL" and dtype != F64:
        scale = next((_SCALES[each] for each in i.modifiers if each in _SCALES), 1)
        return apply(lambda a, b: a * b * scale, a, b)
    zero = literal(0.0 if i.has("RM") else -0.0)
    terms = {"ADD": (a, literal(1.0), b), "MUL": (a, b, zero), "FMA": (a, b, *c)}
    if i.has("RM"):
        # Only here is an exact sum of opposites -0.
        return apply(lambda a, b, c: -_fma(dtype, -a, b, -c), *terms[name])
    return apply(functools.partial(_fma, dtype), *terms[name])


@decodes("FADD FMUL FFMA FMNMX DADD DMUL DFMA", "RZ RM RP FTZ SAT NAN D2 D4 D8 M2 M4 M8")
def _scalar(i: Instruction) -> Meaning:
    return _stored(i, _arithmetic(i), _type_of(i))


@decodes("FMNMX3", "FTZ NAN")
def _min_max_of_three(i: Instruction) -> Meaning:
    def best(is_min: Value, a: Value, b: Value) -> Value:
        return np.where(_keeps_first(a, b, is_min, i.has("NAN")), a, b)

    a, b, c = (_number(i, text, F32) for text in i.operands[1:4])
    is_min = predicate(i.operands[4])
    return _stored(i, apply(best, is_min, apply(best, is_min, a, b), c), F32)


@decodes("FADD2 FMUL2 FFMA2", "RZ RM RP FTZ")
def _two_singles(i: Instruction) -> Meaning:
    """An operand is a pair of registers in either order, or one value for both halves."""

    def half(text: str, at: int) -> str:
        name, _, suffix = text.partition(".F32")
        return following(name, at ^ ("LO_HI" in suffix)) if suffix.startswith("x2") else name

    if any(text.count(".") > 2 for text in i.operands):
        return unknown(i)
    results: dict[str, Source | None] = {}
    for at in range(2):
        operands = following(i.operands[0], at), *(half(text, at) for text in i.operands[1:])
        results |= _scalar(replace(i, opcode=i.opcode[:-1], operands=operands)).results
    return Meaning(results)


@decodes("HADD2 HMUL2 HFMA2 HMNMX2", "MMA BF16_V2 F32 FTZ SAT RELU NAN")
def _pair(i: Instruction) -> Meaning:
    if i.operands[1:3] == ("-RZ", "RZ") and len(i.operands) == 5:
        # A constant that is made on the FMA pipe.
        return Meaning({i.operands[0]: literal(i.immediate)})
    if i.has("F32"):
        return _stored(i, _arithmetic(i), F32)
    return _packed(i, _arithmetic(i, 0), _arithmetic(i, 1), _type_of(i))


@decodes("F2FP", "F16 BF16 F32 PACK_AB RZ RELU")
def _pack(i: Instruction) -> Meaning:
    high, low = (_number(i, text, F32) for text in i.operands[1:])
    return _packed(i, low, high, BF16 if i.has("BF16") else F16)


@decodes("FSEL")
def _select(i: Instruction) -> Meaning:
    """It keeps every bit, since it also moves the words of doubles."""

    def bits(text: str) -> Source:
        if (bare := text.lstrip("-").strip("|"))[0] not in "RUc":
            return literal(i.immediate)
        kept, flipped = WORD - SIGN * ("|" in text), SIGN * (text[0] == "-")
        return apply(lambda x: x & kept ^ flipped, word(bare))

    result, a, b, condition = i.operands
    return Meaning({result: apply(select, predicate(condition), bits(a), bits(b))})


def _test(i: Instruction, a: str, b: str, half: int = 0) -> Source:
    name = next(each for each in i.modifiers if not each.startswith("BF"))
    test = COMPARISONS[name[:2]] if name not in ("NAN", "NUM") else lambda a, b: name == "NUM"

    def holds(a: Value, b: Value) -> Value:
        unordered = np.isnan(a) | np.isnan(b)
        return plain(np.where(unordered, name == "NAN" or name[2:] == "U", test(a, b)))

    return apply(holds, *(_number(i, text, _type_of(i), half) for text in (a, b)))


@decodes("FSETP DSETP HSETP2", f"{_TESTS} BF16_V2 MIN MAX")
def _compare(i: Instruction) -> Meaning:
    first, second, a, b, *_, other = i.operands
    if i.has("MIN", "MAX"):
        # Whether the first operand is the one to keep, and whether the result is a NaN.
        x, y = _number(i, a, F64), _number(i, b, F64)
        keeps = apply(_keeps_first, x, y, literal(i.has("MIN")))
        return Meaning({first: keeps, second: apply(lambda x, y: plain((x != x) & (y != y)), x, y)})
    holds = _test(i, a, b)
    fails = _test(i, a, b, 1) if i.opcode == "HSETP2" else apply(lambda p: p ^ True, holds)
    return Meaning({first: compared(i, holds, other), second: compared(i, fails, other)})


@decodes("FSET", f"{_TESTS} BF")
def _compare_to_number(i: Instruction) -> Meaning:
    result, a, b, other = i.operands
    true = 0x3F800000 if i.has("BF") else WORD
    return Meaning({result: apply(lambda p: p * true, compared(i, _test(i, a, b), other))})


@decodes("FCHK")
def _check_division(i: Instruction) -> Meaning:
    """Whether it needs the slow path. The bounds are a safe guess: that path is always right."""
    sizes = (_number(i, text, F32) for text in i.operands[1:])
    usual = [apply(lambda x: (abs(x) > 2.0**-60) & (abs(x) < 2.0**60), each) for each in sizes]
    return Meaning({i.operands[0]: apply(lambda a, b: plain(~(a & b)), *usual)})


@decodes("MUFU", f"{' '.join(_SPECIAL_FUNCTIONS)} RCP64H RSQ64H")
def _special_function(i: Instruction) -> Meaning:
    name, (result, source) = i.modifiers[0], i.operands
    function = _SPECIAL_FUNCTIONS[name.removesuffix("64H")]
    if not name.endswith("64H"):
        return _stored(i, apply(function, _number(i, source, F32)), F32)
    if source[0] in "-|" and "R" in source:
        return unknown(i)

    def upper(high: Value) -> Value:
        """From the upper word of a double to the upper word of the result."""
        x = _flushed(np.asarray(np.int64(1 << 32) * high).view(F64), F64)
        return plain(np.asarray(function(x)).view(np.int64) >> 32 & WORD)

    return Meaning({result: apply(upper, word(source) if "R" in source else literal(i.immediate))})


@decodes(
    "F2F FRND F2I I2F I2FP",
    "F16 BF16 F32 F64 S8 U8 S16 U16 S32 U32 S64 U64 RZ RM RP TRUNC FLOOR CEIL FTZ NTZ",
)
def _convert(i: Instruction) -> Meaning:
    floats = [_TYPES[each] for each in i.modifiers if each in _TYPES] or [F32]
    sized = [each for each in i.modifiers if each[0] in "US"] or ["S32"]
    bits, is_signed, source = int(sized[0][1:]), sized[0][0] == "S", i.operands[1]
    if i.opcode.startswith("I2F"):
        name, _, part = source.partition(".")
        shift, dtype = bits * int(part[1:] or 0), f"{'i' if is_signed else 'u'}{bits // 8}"
        value = apply(
            lambda x: np.asarray(x >> shift).astype(dtype).astype(np.longdouble),
            wide(name) if bits == 64 else word(name),
        )
        return _stored(i, value, floats[0])
    value = _number(i, source, floats[-1])
    if i.opcode != "F2F":
        value = apply(_rounding(i), value)
    if i.opcode != "F2I":
        return _stored(i, value, floats[0])
    end = 1 << bits - is_signed
    for_nan = 1 << bits - 1 if bits == 64 or floats[0] == F64 else 0

    def clamped(x: Value) -> Value:
        held = np.clip(np.asarray(x, np.longdouble), -end * is_signed, np.longdouble(end) - 1)
        held = np.where(
            x != x, np.uint64(for_nan), held.astype("i8" if is_signed else "u8").view("u8")
        )
        return plain(held.view("i8") if bits == 64 else extend(held.view("i8"), bits, is_signed))

    return _words(i, apply(clamped, value), bits // 8)
