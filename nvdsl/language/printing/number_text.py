"""A run-time number as Python shows it. What printf would show otherwise is written out for %s."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import for_range, memref, only_if
from nvdsl.ir.memrefs import base_address
from nvdsl.ir.trace import current
from nvdsl.language.core import maths, types
from nvdsl.language.core.arithmetic import logical_not, maximum, where
from nvdsl.language.core.constant_data import c_string
from nvdsl.language.core.conversion import convert, from_index, raw_index, typed
from nvdsl.language.core.types import DType, f64, i64, u8, u64
from nvdsl.language.core.values import constant, raw, wrap
from nvdsl.language.printing.decimals import MAX_DIGITS, decimal, iterate
from nvdsl.runtime.matrix_records import MARK

MAX_WIDTH = 999

_SPEC = re.compile(r"([<>]?)([-+ ]?)(#?)(0?)([0-9]*)(?:\.([0-9]+))?([bdxXoceEfFgG]?)")
_BASES = {"b": 2, "o": 8, "x": 16, "X": 16}
#: From where `str` of a NumPy float has an exponent. The other types show as %g does.
_SCIENTIFIC_FROM = {types.f16: 1e3, types.f32: 1e6, f64: 1e16}
if np.lib.NumpyVersion(np.__version__) < "2.3.0":
    _SCIENTIFIC_FROM = dict.fromkeys(_SCIENTIFIC_FROM, 1e16)
#: No number takes more, with its sign and prefix.
_LONGEST = 68

#: A printf format, and its arguments.
Conversion = tuple[str, list[Any]]


class Spec(NamedTuple):
    """The fields of Python's format specification."""

    is_left: bool
    sign: str
    alternate: bool
    has_zeros: bool
    width: int
    precision: int | None
    kind: str

    def padded(self, conversion: str) -> str:
        return f"%{'-' * self.is_left}{self.width or ''}{conversion}"


def parse_spec(text: str, dtype: DType) -> Spec:
    def refuse(remedy: str) -> CompileError:
        return CompileError(f"the format {text!r} cannot be used on a run-time {dtype}", remedy)

    if not (match := _SPEC.fullmatch(text)):
        raise refuse("Use < or >, a sign, a width and a precision, then one of d x o b c e f g.")
    align, sign, alternate, zero, width, precision, kind = match.groups("")
    if max(int(width or 0), int(precision or 0)) > MAX_WIDTH:
        raise refuse(f"Keep the width and the precision within {MAX_WIDTH}.")
    try:
        format(0.0 if dtype.is_float else 0, text)
    except ValueError as error:
        raise refuse(f"Python refuses it too: {error}.") from None
    if zero and (align or kind == "c"):
        raise refuse("Pad with spaces, or with zeros and no alignment.")
    if dtype.is_float and not kind and (alternate or int(precision or 0) > MAX_DIGITS):
        raise refuse("End it with e, f or g.")
    digits = int(precision) if precision else None
    return Spec(
        align == "<", sign.strip("-"), bool(alternate), bool(zero), int(width or 0), digits, kind
    )


def _address(buffer: Any) -> Any:
    """For %s. It goes as an integer, as gpu.printf needs."""
    return wrap(base_address(buffer), i64)


def _string(text: str) -> Any:
    return _address(c_string(text.encode()))


def _stack_array(length: int, dtype: DType) -> Any:
    with current().prologue():
        return memref.alloca(ir.MemRefType.get([length], types.register_type(dtype)), [], [])


class _Buffer:
    """A string in local memory, written from its end. Each method returns its new start."""

    def __init__(self, spec: Spec, count: int = 1, index: Any = 0) -> None:
        """A loop over `count` numbers has room for each."""
        self._spec, size = spec, _LONGEST + spec.width * spec.has_zeros + 1
        self._bytes = _stack_array(count * size, u8)
        self.end = self.put(typed((index + 1) * size), 0)

    def put(self, at: Any, byte: Any, wanted: Any = True) -> Any:
        memref.store(raw(convert(byte, u8)), self._bytes, [raw_index(at - 1)])
        return at - convert(wanted, i64)

    def put_text(self, at: Any, text: str, wanted: Any = True) -> Any:
        for byte in reversed(text.encode()):
            at = self.put(at, byte, wanted)
        return at

    def put_digits(self, at: Any, number: Any, least: Any, is_whole: bool = True) -> list[Any]:
        """At least `least` digits, or else just so many. It also returns those that are left."""
        base, stop = _BASES.get(self._spec.kind, 10), at - least
        letters = ord("A" if self._spec.kind == "X" else "a") - 10

        def step(at: Any, number: Any) -> tuple[Any, Any]:
            digit = convert(number % base, i64)
            return self.put(at, digit + where(digit < 10, ord("0"), letters)), number // base

        state = at, convert(number, u64)
        return list(iterate(state, lambda at, number: (at > stop) | (number > 0) & is_whole, step))

    def finish(self, at: Any, is_negative: Any, prefix: str = "") -> Conversion:
        spec = self._spec
        has_sign = is_negative | bool(spec.sign)
        if spec.has_zeros:
            room = spec.width - (self.end - at) - len(prefix) - convert(has_sign, i64)
            at, _ = self.put_digits(at, 0, room)
        at = self.put_text(at, prefix)
        at = self.put(at, where(is_negative, ord("-"), ord(spec.sign or "+")), has_sign)
        return spec.padded("s"), [self.address(at)]

    def address(self, at: Any) -> Any:
        return _address(self._bytes) + at


def _in_base(value: Any, spec: Spec) -> Conversion:
    """C would show two's complement, and has other prefixes."""
    buffer, is_negative = (
        _Buffer(spec),
        convert(value, i64) < 0 if value.dtype.is_signed else typed(False),
    )
    size = convert(value, u64)
    at, _ = buffer.put_digits(buffer.end, where(is_negative, 0 - size, size), 1)
    return buffer.finish(
        at, is_negative, f"0{spec.kind}" * (spec.alternate and spec.kind in _BASES)
    )


def _character(value: Any, spec: Spec) -> Conversion:
    """In UTF-8. C's width would count its bytes."""
    buffer, code = _Buffer(spec), convert(value, i64)
    at, more = buffer.end, sum(convert(code >= limit, i64) for limit in (0x80, 0x800, 0x10000))
    for place in range(3):
        at = buffer.put(at, code >> 6 * place & 0x3F | 0x80, more > place)
    at = buffer.put(at, where(more > 0, 0xFF80 >> more, 0) | code >> 6 * more)
    at = buffer.put_text(at, MARK, code == ord(MARK))
    spaces = " " * (spec.width - 1)
    return "%s" + spaces if spec.is_left else spaces + "%s", [buffer.address(at)]


def _without_a_type(value: Any, spec: Spec, buffer: _Buffer) -> Conversion:
    """The fewest digits that give the float back, or at most `precision`; with a point or an e."""
    size = abs(value)
    precision = None if spec.precision is None else max(spec.precision, 1)
    is_finite, is_zero = maths.isfinite(value), value == 0
    digits, exponent = (
        where(is_zero | logical_not(is_finite), 0, x) for x in decimal(value, precision)
    )
    _, after_first = iterate(
        (digits, constant(0, i64)), lambda n, _: n > 9, lambda n, count: (n // 10, count + 1)
    )
    leading = exponent + after_first
    if precision:
        is_scientific = (leading < -4) | (leading >= precision - 1)
    else:
        is_small = (convert(size, f64) < 1e-4) & logical_not(is_zero)
        is_scientific = is_small | (size >= _SCIENTIFIC_FROM[value.dtype])
    at, _ = buffer.put_digits(buffer.end, abs(leading), 2)
    at = buffer.put_text(buffer.put(at, where(leading < 0, ord("-"), ord("+"))), "e")
    at = where(is_scientific, at, buffer.end)
    zeros = where(is_scientific, 0, exponent + 1)
    digits, _ = iterate(
        (digits, zeros), lambda _, count: count > 0, lambda n, count: (n * 10, count - 1)
    )
    places = where(is_scientific, after_first, maximum(-exponent, 1))
    at, whole = buffer.put_digits(at, digits, places, is_whole=False)
    at, _ = buffer.put_digits(buffer.put_text(at, ".", places > 0), whole, 1)
    for name, holds in ("inf", maths.isinf(value)), ("nan", maths.isnan(value)):
        with only_if(raw(holds)):
            buffer.put_text(buffer.end, name)
    return buffer.finish(where(is_finite, at, buffer.end - 3), _is_negative(value))


def _each_without_a_type(numbers: list[Any], spec: Spec) -> list[Conversion]:
    """In a loop, since the code for one float is long."""
    if (count := len(numbers)) == 1:
        return [_without_a_type(numbers[0], spec, _Buffer(spec))]
    dtype, places = numbers[0].dtype, list(map(raw_index, range(count)))
    given, texts = _stack_array(count, dtype), _stack_array(count, i64)
    for place, number in zip(places, numbers, strict=True):
        memref.store(raw(number), given, [place])
    with for_range(raw_index(0), raw_index(count), raw_index(1)) as place:
        buffer = _Buffer(spec, count, from_index(place))
        _, (address,) = _without_a_type(wrap(memref.load(given, [place]), dtype), spec, buffer)
        memref.store(raw(address), texts, [place])
    return [(spec.padded("s"), [wrap(memref.load(texts, [place]), i64)]) for place in places]


def _is_negative(value: Any) -> Any:
    """Python never shows the sign of a NaN."""
    return maths.signbit(value) & logical_not(maths.isnan(value))


def _with_a_type(value: Any, spec: Spec) -> Conversion:
    rest = f"{'' if spec.precision is None else f'.{spec.precision}'}{spec.kind}"
    alternate, is_negative = "#" * spec.alternate, _is_negative(value)
    # PTX's abs.f64 leaves a NaN its sign.
    size = where(maths.isnan(value), math.nan, abs(value))
    if not spec.has_zeros:
        shown = where(is_negative, value, size)
        return f"%{spec.sign}{alternate}{spec.padded(rest)[1:]}", [shown]
    # C would pad inf and nan with spaces.
    is_finite = maths.isfinite(value)
    minus, plus = (
        where(is_finite, _string(sign), _string(sign.ljust(spec.width - 3, "0")))
        for sign in ("-", spec.sign)
    )
    room = maximum(spec.width - convert(is_negative | bool(spec.sign), i64), 0)
    width = convert(where(is_finite, room, 0), types.i32)
    return f"%s%{alternate}0*{rest}", [where(is_negative, minus, plus), width, size]


def conversions_of(numbers: list[Any], text: str | None) -> list[Conversion]:
    """For `format(number, text)`, or with None for `str(number)`. The numbers have one type."""
    dtype = numbers[0].dtype
    if dtype is types.bool_ and not text:
        return [("%s", [where(x, _string("True"), _string("False"))]) for x in numbers]
    if text is None and dtype in _SCIENTIFIC_FROM:
        return _each_without_a_type([convert(x, dtype) for x in numbers], parse_spec("", dtype))
    spec = parse_spec("g" if text is None and dtype.is_float else text or "", dtype)
    if spec.kind in tuple("eEfFgG"):
        return [_with_a_type(convert(x, f64), spec) for x in numbers]
    if dtype.is_float:
        return _each_without_a_type([convert(x, f64) for x in numbers], spec)
    return [_integer(x, spec) for x in numbers]


def _integer(value: Any, spec: Spec) -> Conversion:
    dtype = value.dtype
    if spec.kind == "c":
        return _character(value, spec)
    if spec.kind in _BASES or (dtype is u64 and spec.sign):
        return _in_base(value, spec)
    rest = spec.padded("llu" if dtype is u64 else "lld")[1:]
    return f"%{spec.sign}{'0' * spec.has_zeros}{rest}", [convert(value, i64)]
