"""The functions that the driver supplies to device code: printing, assertions and the heap."""

from __future__ import annotations

import functools
import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nvdsl.device import Dim3
from nvdsl.errors import KernelError, Place
from nvdsl.sim.engine.lanes import Group
from nvdsl.sim.ptx.scalars import Array

_CONVERSION = re.compile(
    r"%(?P<flags>[-+ #0]*)(?P<width>\*|\d*)(?:\.(?P<precision>\*|\d*))?"
    r"(?P<length>hh|h|ll|l|j|z|t|L)?(?P<kind>[diouxXcspfFeEgGaA%])"
)
_INTEGER_BITS = {None: 32, "h": 16, "hh": 8}
_DIGITS = {"d": "d", "i": "d", "u": "d", "o": "o", "x": "x", "X": "X", "p": "x"}
#: In a format that starts so, an undefined argument shows as `--`, and is not a fault.
_SHOWS_UNDEFINED = "\ufdd0matrix ".encode().decode("latin-1")


class _Undefined(Exception):
    """The argument that was asked for has no defined value."""


class FailedAssert(NamedTuple):
    """What one thread passed to `__assertfail`."""

    message: str
    file: str
    line: int
    function: str
    block: Dim3
    thread: Dim3


class AssertionFailure(KernelError):
    """A `KernelError` of kind "assert", with every thread that failed at the same time."""

    failures: list[FailedAssert]


class CheckFailed(KernelError):
    """A checked build has called `__check_failed`. Its image knows what the arguments mean."""

    arguments: list[int]


def format_c(template: str, fetch: Callable[[int], int], string: Callable[[int], str]) -> str:
    """C's `printf`. `fetch` gives the next argument of so many bytes, as an unsigned integer."""

    def signed(bits: int) -> int:
        return (fetch(max(bits // 8, 4)) + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)

    def convert(found: re.Match[str]) -> str:
        flags, kind = found["flags"], found["kind"]
        if kind == "%":
            return "%"
        width = signed(32) if found["width"] == "*" else int(found["width"] or 0)
        given = found["precision"]
        precision = -1 if given is None else signed(32) if given == "*" else int(given or 0)
        prefix, zeros = "", "0" in flags
        plus = "+" if "+" in flags else " " if " " in flags else ""
        if kind in "cs":
            text = chr(fetch(4) & 255) if kind == "c" else string(fetch(8))
            body, zeros = text[:precision] if kind == "s" and precision >= 0 else text, False
        elif kind in _DIGITS:
            bits = 64 if kind == "p" else _INTEGER_BITS.get(found["length"], 64)
            value = signed(bits) if kind in "di" else signed(bits) % (1 << bits)
            body = format(abs(value), _DIGITS[kind]).zfill(precision) if value or precision else ""
            if kind in "di":
                prefix = "-" if value < 0 else plus
            elif kind == "p" or ("#" in flags and value and kind in "xX"):
                prefix = "0X" if kind == "X" else "0x"
            elif "#" in flags and kind == "o" and not body.startswith("0"):
                body = "0" + body
            zeros &= precision < 0
        else:
            (real,) = struct.unpack("<d", struct.pack("<Q", fetch(8)))
            prefix = "-" if math.copysign(1, real) < 0 else plus
            if kind in "aA" and math.isfinite(real):
                prefix, body = prefix + "0x", _hexadecimal(abs(real), precision)
            else:
                style = "#" * ("#" in flags) + f".{6 if precision < 0 else precision}"
                body = format(abs(real), style + kind.lower().replace("a", "f"))
            if kind.isupper():
                prefix, body = prefix.upper(), body.upper()
            zeros &= math.isfinite(real)
        if "-" in flags or width < 0:
            return (prefix + body).ljust(abs(width))
        return (
            prefix + body.rjust(width - len(prefix), "0") if zeros else (prefix + body).rjust(width)
        )

    def shown(found: re.Match[str]) -> str:
        try:
            return convert(found)
        except _Undefined:
            return "--"

    return _CONVERSION.sub(shown, template)


def _hexadecimal(value: float, precision: int) -> str:
    digits, exponent = value.hex()[2:].split("p")
    whole, fraction = digits.split(".")
    if precision < 0:
        fraction = fraction.rstrip("0")
    else:
        scaled = round(float.fromhex(digits) * 16**precision)
        whole, fraction = f"{scaled >> 4 * precision:x}", f"{scaled:0{precision + 1}x}"[1:]
    return f"{whole}{'.' * bool(fraction)}{fraction}p{exponent}"


def _vprintf(g: Group, templates: list[int], arguments: list[int]) -> list[int]:
    memory, formats, starts = g.batch.memory, np.array(templates), np.array(arguments)
    texts, counts = [""] * g.size, [0] * g.size

    def string(address: int, lane: int) -> str:
        # Latin-1 keeps one character for each byte, which is what C's widths count.
        return memory.read_string(address, lane).decode("latin-1") if address else "(null)"

    def print_alike(members: Array) -> None:
        """Lanes with one format have their arguments at the same offsets, and load them at once."""
        ids = g.ids[members]
        template = string(templates[members[0]], ids[0])

        @functools.cache
        def column(offset: int, nbytes: int) -> list[int | None]:
            values, marks = memory.fetch("generic", starts[members] + offset, nbytes, ids)
            values = np.broadcast_to(values, ids.shape)
            if marks is None:
                return list(values.tolist())
            if not template.startswith(_SHOWS_UNDEFINED):
                g.batch.undefined.report(marks)
                return list(values.tolist())
            return list(np.ma.array(values, mask=marks.any(axis=1)).tolist())

        def print_one(row: int, member: int) -> None:
            cursor = 0

            def fetch(nbytes: int) -> int:
                nonlocal cursor
                cursor += -cursor % nbytes + nbytes
                counts[member] += 1
                if (value := column(cursor - nbytes, nbytes)[row]) is None:
                    raise _Undefined
                return value

            texts[member] = format_c(template, fetch, lambda address: string(address, ids[row]))

        for row, member in enumerate(members.tolist()):
            print_one(row, member)

    for address in set(templates):
        print_alike(np.flatnonzero(formats == address))
    g.batch.launch.print("".join(texts).encode("latin-1").decode(errors="replace"))
    return counts


def _assert_fail(
    g: Group,
    messages: list[int],
    files: list[int],
    lines: list[int],
    functions: list[int],
    _: list[int],
) -> None:
    batch, texts = g.batch, {0: ""}
    for addresses in (messages, files, functions):
        for lane, address in zip(g.ids.tolist(), addresses, strict=True):
            if address not in texts:
                texts[address] = batch.memory.read_string(address, lane).decode(errors="replace")
    failures = [
        FailedAssert(texts[message], texts[file], line % 2**32, texts[function], *batch.where(lane))
        for lane, message, file, line, function in zip(
            g.ids.tolist(), messages, files, lines, functions, strict=True
        )
    ]
    first = failures[0]
    others = f", and in {len(failures) - 1} more" * (len(failures) > 1)
    cause = f"assertion failed in thread {first.thread} of block {first.block}{others}: "
    place = Place(first.file, first.line) if first.file and first.line else batch.site.place
    error = AssertionFailure(
        "assert", cause + first.message, "", place, block=first.block, thread=first.thread
    )
    error.failures = failures
    raise error


def _check_failed(g: Group, *arguments: list[int]) -> None:
    block, thread = g.batch.where(int(g.ids[0]))
    error = CheckFailed("assert", "a check failed", block=block, thread=thread)
    error.arguments = [values[0] for values in arguments]
    raise error


def _malloc(g: Group, sizes: list[int]) -> list[int]:
    heap = g.batch.launch.heap
    return [heap.allocate(size, "malloc").start if 0 <= size < 8 << 20 else 0 for size in sizes]


def _free(g: Group, addresses: list[int]) -> None:
    heap = g.batch.launch.heap
    for lane, address in zip(g.ids, addresses, strict=True):
        allocation = heap.at_or_below(address)
        if allocation and allocation.start == address:
            heap.release(allocation)
        elif address:
            cause = f"`free` was given {address:#x}, which is not a live allocation"
            raise g.batch.error("illegal", cause, "Free each pointer from `malloc` once.", lane)


#: Each function takes a list of each argument's values, and has its number of arguments beside it.
LIBRARY: dict[str, tuple[Callable[..., list[int] | None], int]] = {
    "vprintf": (_vprintf, 2),
    "__assertfail": (_assert_fail, 5),
    "__check_failed": (_check_failed, 3),
    "malloc": (_malloc, 1),
    "free": (_free, 1),
}
