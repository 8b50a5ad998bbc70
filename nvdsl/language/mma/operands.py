"""The left operand of a tensor-core instruction, taken from a fragment's registers.

One instruction multiplies 32 bytes of each row. Lane 4q+p gives bytes 4p to 4p+3 of each half of
them, for rows q and q+8. A fragment of 16-bit values is already laid out so; any other width has
to be exchanged among the four lanes of a row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import where
from nvdsl.language.core.bits import permute_bytes
from nvdsl.language.core.conversion import bitcast
from nvdsl.language.core.indices import lane_idx
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import Value, raw, wrap
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout, fits_accumulator
from nvdsl.language.threads.warps import shuffle

STEP_BYTES = 32

#: PTX's name for each type that tensor cores multiply, and the types that can hold the sum.
INPUT_TYPES: dict[DType, tuple[str, tuple[DType, ...]]] = {
    types.f16: ("f16", (types.f32, types.f16)),
    types.bf16: ("bf16", (types.f32,)),
    types.f32: ("tf32", (types.f32,)),
    types.f8e4m3: ("e4m3", (types.f32, types.f16)),
    types.f8e5m2: ("e5m2", (types.f32, types.f16)),
    types.i8: ("s8", (types.i32,)),
    types.u8: ("u8", (types.i32,)),
    types.f64: ("f64", (types.f64,)),
}
SUM_NAMES: dict[DType, str] = {
    types.f16: "f16",
    types.f32: "f32",
    types.f64: "f64",
    types.i32: "s32",
}


def step_length(total: DType, a: Any, b: Any, refused: tuple[DType, ...]) -> int:
    """Checks the types of `total += a @ b`, and returns the K of one instruction."""
    allowed = [dtype for dtype in INPUT_TYPES if dtype not in refused]
    mixes = a.dtype.bits == b.dtype.bits == 8 and a.dtype.is_float == b.dtype.is_float
    if a.dtype not in allowed or not (a.dtype is b.dtype or mixes):
        raise CompileError(
            f"these tensor cores cannot multiply {a.dtype} by {b.dtype}",
            f"Give both sides one of these types: {', '.join(map(str, allowed))}.",
        )
    if total not in (sums := INPUT_TYPES[a.dtype][1]):
        raise CompileError(
            f"products of {a.dtype} cannot be summed in {total}",
            f"Make the accumulator {' or '.join(map(str, sums))}.",
        )
    step: int = STEP_BYTES // a.dtype.itemsize
    if a.shape[1] % step:
        raise CompileError(
            f"the inner side is {a.shape[1]}, and one instruction takes {step} of {a.dtype}",
            f"Make it a multiple of {step}.",
        )
    return step


def gathered(a: Fragment, scalars: list[Any], row: int, first: int) -> Any:
    """Column `first + lane % 4` of one of this thread's rows."""
    source, offsets = first % 8 // 2 + lane_idx % 4 // 2, a._layout._register_at
    even, odd = (
        shuffle(scalars[offsets[row, first // 8 * 8 + e]], source, width=4) for e in (0, 1)
    )
    return where(lane_idx % 2 == 0, even, odd)


def words_of(a: Fragment, scalars: list[Any], band: int, first: int) -> list[Any]:
    """The four i32 registers for the rows from `band` and the 32 bytes from column `first`."""
    half, offsets = STEP_BYTES // 2 // a.dtype.itemsize, a._layout._register_at
    corners = [(band + down, first + across) for across in (0, half) for down in (0, 8)]
    if a.dtype.bits == 16:
        return packed_words(
            [scalars[offsets[row, column + e]] for row, column in corners for e in (0, 1)]
        )
    if a.dtype.bits == 32:
        return packed_words([gathered(a, scalars, row, column) for row, column in corners])
    words = []
    for row, column in corners:
        held = [scalars[offsets[row, column + across]] for across in (0, 1, 8, 9)]
        word = wrap(packed_words(held)[0], types.u32)
        low, high = (shuffle(word, lane_idx % 2 * 2 + lane, width=4) for lane in (0, 1))
        words.append(raw(permute_bytes(low, high, where(lane_idx % 4 < 2, 0x5410, 0x7632))))
    return words


def sum_registers(total: Fragment) -> list[Any]:
    """An accumulator as the instruction takes it, with f16 in pairs."""
    scalars = values.elements(total)
    return packed_words(scalars) if total.dtype is types.f16 else list(map(raw, scalars))


def from_sum_registers(registers: list[Any], like: Fragment) -> Fragment:
    if like.dtype is types.f16:
        scalars = [half for word in registers for half in bitcast(wrap(word, types.u32), types.f16)]
    else:
        scalars = [wrap(register, like.dtype) for register in registers]
    total: Fragment = values.from_elements(scalars, like._layout)
    return total


def sum_letter(dtype: DType) -> str:
    return "f" if dtype is types.f32 else "d" if dtype is types.f64 else "r"


def numbered(first: int, count: int) -> str:
    """A vector of inline-assembly operands."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def packed_words(scalars: Sequence[Value]) -> list[Any]:
    """Narrow scalars as MLIR i32s, the first of each word in its low bits."""
    count = 4 // scalars[0].dtype.itemsize
    groups = (scalars[first : first + count] for first in range(0, len(scalars), count))
    return [raw(_word(group)) for group in groups]


def _word(scalars: Sequence[Value]) -> Any:
    layout = values.VectorLayout(len(scalars)) if len(scalars) > 1 else None
    return bitcast(values.from_elements(scalars, layout), types.u32)


def in_accumulator_layout(f: Fragment) -> Fragment:
    layout = f._layout
    if layout.scope == "block" or 1 in f.shape or not fits_accumulator(f.shape, layout.threads):
        raise CompileError(
            f"tensor cores cannot take {layout}",
            f"Make the rows a multiple of {layout.threads // 2}, and the columns a multiple of 8, "
            "in the scope of a warp or a warpgroup.",
        )
    converted: Fragment = convert_layout(f, FragmentLayout.accumulator(*f.shape, layout.warps))
    return converted
