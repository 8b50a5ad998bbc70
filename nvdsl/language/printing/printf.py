"""`print` and f-strings on run-time values, by way of printf."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from nvdsl.errors import CompileError
from nvdsl.language.core import values
from nvdsl.language.core.indices import Index3
from nvdsl.language.core.values import Value
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.printing import matrices
from nvdsl.language.printing.calls import printf
from nvdsl.language.printing.matrices import Matrix, Sent
from nvdsl.language.printing.number_text import Conversion, conversions_of, parse_spec
from nvdsl.runtime import matrix_records as records

#: What the `repr` of a run-time value leaves in text that Python has made.
_STAND_IN = re.compile(r"<run-time (b?f\d\w*|[iu]\d+|bool|float|text|a (vector|warp|block)[^>]*)>")


class _Field(NamedTuple):
    value: Value
    #: None stands for `str`, which for NumPy's narrow floats is not `format`.
    spec: str | None


@dataclass(frozen=True)
class Text:
    """A string with run-time values in it."""

    parts: tuple[str | _Field | Sent, ...] = ()

    _remedy = (
        "Such text can only be joined with + and printed. Pad a value in its own format, as in "
        'f"{x:>5}", and print several with print(*texts, sep=" ").'
    )

    def __add__(self, other: Text | str) -> Text:
        return Text(self.parts + (other.parts if isinstance(other, Text) else ("" + other,)))

    def __radd__(self, other: str) -> Text:
        return Text() + other + self

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError(
            "text with run-time values in it can only be joined with + and printed",
            "Work on the values, and format each of them last.",
        )

    def __str__(self) -> NoReturn:
        self.__eq__(None)

    def __repr__(self) -> str:
        return "<run-time text>"


# As Python's own errors name it.
Text.__name__ = "run-time text"


def joined(separator: str, parts: Iterable[Text | str]) -> Text:
    text = Text()
    for position, part in enumerate(parts):
        text = text + (separator if position else "") + part
    return text


def has_run_time_part(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(has_run_time_part, value))
    return isinstance(value, Value | Text)


def formatted(value: Any, spec: str | None = None, conversion: Any = None) -> Text | str:
    """`format(conversion(value), spec)`, or with no spec `str(value)`. A vector shows as a list."""
    if isinstance(value, Tensor) and not value.ndim:
        value = value.load()
    elif isinstance(value, Index3):
        value = tuple(value)
    elif remedy := getattr(type(value), "_not_printable", None):
        raise CompileError(f"{value!r} cannot be printed", remedy)
    if isinstance(spec, Text):
        raise CompileError(
            "the format has a run-time value in it", "Use a fixed width and precision."
        )
    if not _is_shown_at_run_time(value):
        value = conversion(value) if conversion else value
        return str(value) if spec is None else format(value, spec)
    is_text = isinstance(value, Text)
    if (spec and (conversion or is_text)) or (is_text and conversion not in (None, str)):
        raise CompileError(
            "text with run-time values in it cannot be formatted again",
            "Give the width to the value itself, as in {x:8}.",
        )
    spec = None if conversion else spec
    if is_text:
        return value
    if isinstance(value, Matrix):
        return Text((matrices.send(value, spec or "", is_repr=conversion in (repr, ascii)),))
    if isinstance(value, values.Scalar):
        parse_spec(spec or "", value.dtype)
        return Text((_Field(value, spec),))
    if isinstance(value, values.Vector):
        value = list(value)
    items = [formatted(v, spec, None if spec and values.is_number(v) else repr) for v in value]
    if names := getattr(value, "_fields", None):
        pairs = (f"{name}=" + item for name, item in zip(names, items, strict=True))
        return f"{type(value).__name__}(" + joined(", ", pairs) + ")"
    inside = joined(", ", items)
    return "[" + inside + "]" if isinstance(value, list) else "(" + inside + ",)"[len(value) > 1 :]


def _is_shown_at_run_time(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_shown_at_run_time, value))
    is_refused = hasattr(type(value), "_not_printable")
    return is_refused or isinstance(value, Value | Text | Matrix | Index3)


def _literal(text: str) -> str:
    if _STAND_IN.search(text):
        raise CompileError(
            "this prints the repr of a run-time value, which has none while it is being compiled",
            "Print the value itself, or in an f-string, a tuple or a list.",
        )
    if "\0" in text:
        raise CompileError("printf cannot print a NUL character", "Leave it out.")
    return text.replace("%", "%%").replace(records.MARK, 2 * records.MARK)


def device_print(
    *items: Any, sep: str | None = " ", end: str | None = "\n", flush: bool = False
) -> None:
    """`print`, in every thread that gets here, or once for those that hold the same matrix."""
    text = joined(" " if sep is None else sep, map(formatted, items)) + (
        "\n" if end is None else end
    )
    alike: dict[tuple[Any, str | None], list[Value]] = {}
    for value, spec in (part for part in text.parts if isinstance(part, _Field)):
        alike.setdefault((value.dtype, spec), []).append(value)
    converted = {key: iter(conversions_of(numbers, key[1])) for key, numbers in alike.items()}

    def conversion(part: str | _Field | Sent) -> Conversion:
        if isinstance(part, Sent):
            return records.REFERENCE, [part.number, part.thread]
        if isinstance(part, str):
            return _literal(part), []
        return next(converted[part.value.dtype, part.spec])

    parts = list(map(conversion, text.parts))
    template = "".join(piece for piece, _ in parts)
    arguments = [argument for _, some in parts for argument in some]
    if sent := [part for part in text.parts if isinstance(part, Sent)]:
        with matrices.line_of(sent) as printer:
            printf(records.LINE + template + records.END, printer + arguments)
    else:
        printf(template, arguments)
