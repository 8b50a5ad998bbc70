"""`print` and f-strings on run-time values, by way of printf."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

from nvdsl import _mlir
from nvdsl._mlir import ir
from nvdsl.errors import CompileError
from nvdsl.language import maths, types, values
from nvdsl.language.arithmetic import where
from nvdsl.language.builder import attribute, create, emit, llvm, named_type, pointer_type
from nvdsl.language.conversion import convert
from nvdsl.language.tensors import Tensor
from nvdsl.language.tracing import current
from nvdsl.language.types import f64, i64
from nvdsl.language.values import Value, raw, wrap

MAX_PRINTF_ARGUMENTS = 32

_SPEC = re.compile(r"([<>]?)([-+ ]?)(#?)(0?)(\d*)(\.\d+)?([dxXoceEfFgG]?)")
#: How many significant digits tell any two values of a type apart.
_DIGITS = {8: 3, 16: 5, 32: 9}


@dataclass(frozen=True)
class Text:
    """An f-string with run-time values in it: a printf format and its arguments."""

    format: str
    arguments: tuple[Value, ...] = ()

    def __add__(self, other: Text | str) -> Text:
        other = other if isinstance(other, Text) else _literal(other)
        return Text(self.format + other.format, self.arguments + other.arguments)

    def __radd__(self, other: str) -> Text:
        return _literal(other) + self

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError("text with run-time values in it can only be printed")

    def __str__(self) -> NoReturn:
        self.__eq__(None)


def _literal(text: str) -> Text:
    return Text(text.replace("%", "%%").replace("\0", ""))


def joined(separator: str, parts: Iterable[Text | str]) -> Text:
    text = Text("")
    for position, part in enumerate(parts):
        text = text + (separator if position else "") + part
    return text


def has_run_time_part(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(has_run_time_part, value))
    return isinstance(value, Value | Text)


def _string_address(text: str) -> Any:
    trace = current()

    def declare() -> Any:
        name, data = f"nvdsl_text_{len(trace.symbols.operations)}", text.encode() + b"\0"
        _mlir.llvm.GlobalOp(
            named_type(f"!llvm.array<{len(data)} x i8>"),
            name,
            attribute("#llvm.linkage<internal>"),
            constant=True,
            value=ir.StringAttr.get(data),
            ip=ir.InsertionPoint.at_block_begin(trace.symbols),
        )
        return llvm.mlir_addressof(pointer_type(), name)

    return trace.keep(("text", text), declare)


def _either(condition: Any, if_true: str, if_false: str) -> Any:
    """The address of one of two strings, for %s. It goes as an integer, as gpu.printf needs."""
    addresses = (_string_address(text) for text in (if_true, if_false))
    return where(
        condition, *(wrap(emit("llvm.ptrtoint", [a], named_type("i64")), i64) for a in addresses)
    )


def _shortest(value: Any) -> Any:
    """As an f64, the decimal of fewest digits that rounds to a narrower float."""
    exact = best = convert(value, f64)
    scale = maths.exp2(maths.floor(maths.log10(abs(exact))) * -3.321928094887362)
    scale = scale * 10.0 ** (_DIGITS[value.dtype.bits] - 1)
    for _ in range(_DIGITS[value.dtype.bits]):
        candidate = maths.rint(exact * scale) / scale
        best = where(convert(candidate, value.dtype) == value, candidate, best)
        scale = scale / 10
    return best


def _plain_float(value: Any) -> Text:
    is_narrow = value.dtype is not f64
    shown, digits = (_shortest(value), 12) if is_narrow else (convert(value, f64), 16)
    # C leaves the ".0" off a whole number, and shows the sign of a NaN.
    nearest = maths.rint(shown)
    is_whole = (abs(shown - nearest) <= abs(shown) * 1e-13 * is_narrow) & (
        abs(shown) < 10.0**digits
    )
    shown = where(maths.isnan(shown), abs(shown), shown)
    return Text(f"%.{digits}g%s", (shown, _either(is_whole, ".0", "")))


def _formatted_scalar(value: Any, spec: str) -> Text:
    dtype = value.dtype
    if not spec and dtype is types.bool_:
        return Text("%s", (_either(value, "True", "False"),))
    if not spec and dtype.is_float:
        return _plain_float(value)
    match = _SPEC.fullmatch(spec)
    align, sign, alternate, zero, width, precision, kind = match.groups("") if match else [""] * 7
    wants_float = kind in tuple("eEfFgG") or (not kind and dtype.is_float)
    if not match or (not wants_float and (dtype.is_float or precision)):
        raise CompileError(
            f"the format {spec!r} cannot be used on the device for {dtype}",
            "Use an alignment, sign, width and precision, then one of d, x, o, c, e, f and g.",
        )
    flags = "%" + "-" * (align == "<") + sign.strip("-") + alternate + zero + width + precision
    if wants_float:
        return Text(flags + (kind or "g"), (convert(value, f64),))
    if kind == "c":
        return Text(flags + kind, (convert(value, types.i32),))
    if kind in ("", "d"):
        return Text(flags + ("llu" if dtype is types.u64 else "lld"), (convert(value, i64),))
    # Python shows a negative number in another base with a minus sign, not in two's complement.
    minus = Text("%s", (_either(value < 0, "-", ""),)) if dtype.is_signed else Text("")
    return minus + Text(
        f"{flags}ll{kind}", (abs(convert(value, i64)) if dtype.is_signed else convert(value, i64),)
    )


def formatted(value: Any, spec: str = "", conversion: Any = None) -> Text | str:
    """What `f"{value:spec}"` shows. A vector or fragment shows this thread's elements."""
    if isinstance(value, Text):
        return value
    if isinstance(value, Tensor):
        return formatted(value.load(), spec)
    if not has_run_time_part(value):
        return format(conversion(value) if conversion else value, spec)
    if isinstance(value, Value):
        if value._layout is None:
            return _formatted_scalar(value, spec)
        value = values.elements(value)
    items = joined(", ", (formatted(v, spec, None if values.is_number(v) else repr) for v in value))
    return "[" + items + "]" if isinstance(value, list) else "(" + items + ",)"[len(value) > 1 :]


def device_print(
    *items: Any, sep: str | None = " ", end: str | None = "\n", flush: bool = False
) -> None:
    """`print`, in every thread that gets here."""
    text = joined(" " if sep is None else sep, map(formatted, items)) + (
        "\n" if end is None else end
    )
    arguments = list(map(raw, text.arguments))
    if current().target is None:
        _host_printf(text.format, arguments)
    elif len(arguments) > MAX_PRINTF_ARGUMENTS:
        raise CompileError(
            f"this prints {len(arguments)} values, counting each plain float twice, and the "
            f"device prints {MAX_PRINTF_ARGUMENTS} at a time",
            "Split it into several prints.",
        )
    else:
        create("gpu.printf", arguments, format=ir.StringAttr.get(text.format.encode()))


def _host_printf(format_text: str, arguments: list[Any]) -> None:
    trace, signature = current(), ir.TypeAttr.get(named_type("!llvm.func<i32 (ptr, ...)>"))

    def declare() -> None:
        _mlir.llvm.LLVMFuncOp(
            "printf", signature, ip=ir.InsertionPoint.at_block_begin(trace.symbols)
        )

    trace.keep("printf", declare)
    operands = [_string_address(format_text), *arguments]
    llvm.call(named_type("i32"), operands, [], [], var_callee_type=signature, callee="printf")
