"""Matrix products by one warp, with mma.sync (sm_80 and later)."""

from __future__ import annotations

from typing import Any

from nvdsl.ir.builder import assembly
from nvdsl.language.core import types, values
from nvdsl.language.core.indices import lane_idx
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.access import read
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.runs import Window
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma import operands
from nvdsl.language.mma.operands import INPUT_TYPES, STEP_BYTES, numbered, packed_words
from nvdsl.layout.digits import Digit


def _read_words(matrix: Tensor, corners: list[tuple[int, int]]) -> list[Any]:
    """For each corner, a register of 8 rows by 16 bytes: row q, bytes 4p to 4p+3 in lane 4q+p."""
    each, first = 4 // matrix.dtype.itemsize, corners[0]
    steps = [Digit(2, (r - first[0], c - first[1])) for r, c in corners[1:3]]
    shape = corners[-1][0] - first[0] + 8, corners[-1][1] - first[1] + 4 * each
    lane = Digit(4, (0, each)), Digit(8, (1, 0))
    layout = FragmentLayout(shape, (Digit(each, (0, 1)), *steps), lane)
    zeros = values.broadcast(values.constant(0, matrix.dtype), layout)
    return packed_words(values.elements(read(Window(matrix, first, shape, fits=True), zeros)))


def _instruction(
    shape: str, kinds: str, a: list[Any], b: list[Any], c: list[Any], letters: str
) -> list[Any]:
    """`letters` are the register constraints of the sum and of the inputs."""
    groups, first = [], 0
    for count in (len(c), len(a), len(b), len(c)):
        groups.append(numbered(first, count))
        first += count
    total, given = letters[0], letters[1]
    constraints = [f"={total}"] * len(c) + [given] * (len(a) + len(b)) + [total] * len(c)
    text = f"mma.sync.aligned.{shape}.row.col.{kinds} {', '.join(groups)};"
    return assembly(text, ",".join(constraints), [*a, *b, *c], [r.type for r in c])


def multiply_add(total: Fragment, a: Tensor | Fragment, b: Tensor) -> Fragment:
    step = operands.step_length(total.dtype, a, b, refused=types.FP8)
    if a.dtype is types.f64:
        return _multiply_add_f64(total, a, b)
    (rows, columns), half = total.shape, STEP_BYTES // 2 // a.dtype.itemsize
    sums, name = operands.sum_registers(total), operands.SUM_NAMES[total.dtype]
    kinds = f"{name}.{INPUT_TYPES[a.dtype][0]}.{INPUT_TYPES[b.dtype][0]}.{name}"
    each = len(sums) * 128 // (rows * columns)
    scalars = values.elements(a) if isinstance(a, Fragment) else []
    for k in range(0, a.shape[1], step):
        right = []
        for n in range(0, columns, 16):
            corners = [
                (n + down, k + across)
                for down in range(0, min(16, columns - n), 8)
                for across in (0, half)
            ]
            right += _read_words(b.T, corners)
        for m in range(0, rows, 16):
            if isinstance(a, Fragment):
                left = operands.words_of(a, scalars, m, k)
            else:
                left = _read_words(
                    a, [(m + down, k + across) for across in (0, half) for down in (0, 8)]
                )
            for group in range(columns // 8):
                at = (m // 16 * (columns // 8) + group) * each
                sums[at : at + each] = _instruction(
                    f"m16n8k{step}",
                    kinds,
                    left,
                    right[2 * group : 2 * group + 2],
                    sums[at : at + each],
                    operands.sum_letter(total.dtype) + "r",
                )
    return operands.from_sum_registers(sums, total)


def _multiply_add_f64(total: Fragment, a: Tensor | Fragment, b: Tensor) -> Fragment:
    """f64 goes 8x8x4 at a time, with one element of each input in a lane."""
    sums, (rows, columns) = operands.sum_registers(total), total.shape
    scalars = values.elements(a) if isinstance(a, Fragment) else []
    q, p = lane_idx // 4, lane_idx % 4
    for k in range(0, a.shape[1], 4):
        right = [b[k + p, n + q] for n in range(0, columns, 8)]
        for m in range(0, rows, 8):
            left = (
                operands.gathered(a, scalars, m, k) if isinstance(a, Fragment) else a[m + q, k + p]
            )
            for group, element in enumerate(right):
                at = total._layout._register_at[m, 8 * group]
                pair = sums[at : at + 2]
                sums[at : at + 2] = _instruction(
                    "m8n8k4", "f64.f64.f64.f64", [raw(left)], [raw(element)], pair, "dd"
                )
    return operands.from_sum_registers(sums, total)
