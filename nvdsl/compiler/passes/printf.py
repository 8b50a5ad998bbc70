"""Makes the format and the arguments of a `gpu.printf` agree, since MLIR packs them unchecked."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import before, cast, emit
from nvdsl.ir.diagnostics import error_at
from nvdsl.ir.rewriting import find_ops

_CONVERSION = re.compile(rb"%([-+ #0-9.*]*)(hh|h|ll|l|j|z|t)?(.?)", re.DOTALL)


def match_formats(module: Any) -> None:
    for op in find_ops(module, "gpu.printf"):
        with before(op):
            _match(op)


def _match(op: Any) -> None:
    positions = iter(range(len(op.operands)))
    text = _CONVERSION.sub(lambda c: _fitted(op, c, positions), op.attributes["format"].value_bytes)
    op.attributes["format"] = ir.StringAttr.get(text)


def _fitted(op: Any, conversion: re.Match[bytes], positions: Iterator[int]) -> bytes:
    """The conversion for the next argument, which is widened to what that reads."""
    flags, length, letter = conversion.groups(b"")
    if letter == b"%":
        return conversion[0]
    name = conversion[0].decode(errors="replace")
    taken = [next(positions, -1) for _ in range(flags.count(b"*") + 1)]
    if -1 in taken:
        cause = f"'{op.name}' has no argument for {name!r}"
        raise error_at(op, cause, "Give one for each conversion, and write a percent sign as %%.")
    *stars, position = taken
    kind = op.operands[position].type
    if letter and letter in b"aAeEfFgG" and str(kind) in ("f16", "bf16", "f32", "f64"):
        pass
    elif letter and letter in b"cdiouxXps" and 0 < _integer_bits(kind) <= 64:
        is_wide = _integer_bits(kind) > 32 and letter != b"c"
        if is_wide or letter in b"ps" or length.startswith((b"l", b"j", b"z", b"t")):
            length = b"" if letter in b"ps" else length if length.startswith(b"l") else b"ll"
            _resize(op, position, 64)
        else:
            _resize(op, position, 32)
    else:
        raise error_at(
            op,
            f"'{op.name}' cannot print {kind} with {name!r}",
            "Print integers of up to 64 bits with %d, and floats of 16 to 64 bits with %f.",
        )
    for star in stars:
        _resize(op, star, 32)
    return b"%" + flags + length + letter


def _integer_bits(kind: Any) -> int:
    if isinstance(kind, ir.IndexType):
        return 64
    return int(kind.width) if isinstance(kind, ir.IntegerType) else 0


def _resize(op: Any, position: int, bits: int) -> None:
    value, wanted = op.operands[position], ir.IntegerType.get_signless(bits)
    if not (own := _integer_bits(value.type)):
        cause = f"'{op.name}' has {value.type} for a width or a precision"
        raise error_at(op, cause, "Give an integer for each *.")
    if own != bits:
        is_unsigned = own == 1 or str(value.type).startswith("ui")
        name = "trunci" if own > bits else "extui" if is_unsigned else "extsi"
        signless = cast(value, ir.IntegerType.get_signless(own))
        op.operands[position] = emit(f"arith.{name}", [signless], wanted)
