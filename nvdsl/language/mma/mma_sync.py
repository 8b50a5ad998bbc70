"""mma.sync: a warp's matrix product, with every operand in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from nvdsl.ir.builder import nvgpu
from nvdsl.ir.tensor_cores import inline_mma_sync, nvvm_mma_sync
from nvdsl.language.core import types, values
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.access import read
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.runs import Window
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.instruction import INPUT_NAMES, SUM_NAMES, Instruction
from nvdsl.language.mma.operands import from_words, joined, split, tiled
from nvdsl.layout.registers import RegisterLayout

#: How many columns of B are in registers at once. All 256 would take 64 registers.
_B_COLUMNS = 64


def issue(
    row: Instruction, total: Fragment, a: Tensor | Fragment, b: Tensor | Fragment, is_zero: bool
) -> Fragment:
    assert row.a.registers and row.b.registers
    (m, n), packed = total.shape, max(4 // a.dtype.itemsize, 1)
    layout = tiled(row.d, total.shape)
    sums = _parts(convert_layout(total, layout), row.d, 2)
    a, b = _in_layout(a, row.a.registers), _in_layout(b, row.b.registers)
    for k in range(0, a.shape[1], row.k):
        lefts = _parts(_piece(a, row.a.registers, (0, k), (m, row.k)), row.a.registers, packed)
        for first in range(0, n, _B_COLUMNS):
            piece = _piece(b, row.b.registers, (k, first), (row.k, min(_B_COLUMNS, n - first)))
            rights = enumerate(_parts(piece, row.b.registers, packed), first // 8)
            for (i, left), (j, right) in itertools.product(enumerate(lefts), rights):
                at = i * n // 8 + j
                sums[at] = _multiply_add(
                    row, (a.dtype, b.dtype, total.dtype), left, right, sums[at]
                )
    return convert_layout(from_words(joined(sums), total.dtype, layout), total._layout)


def _parts(fragment: Fragment, atom: RegisterLayout, width: int) -> list[Any]:
    """Each instruction's share, in the shape that `nvgpu.mma.sync` takes."""
    return split(raw(fragment), (atom.length // width, width))


def _in_layout(operand: Tensor | Fragment, atom: RegisterLayout) -> Any:
    is_tile = isinstance(operand, Tensor)
    return operand if is_tile else convert_layout(operand, tiled(atom, operand.shape))


def _piece(
    operand: Tensor | Fragment, atom: RegisterLayout, origin: Sequence[int], shape: Sequence[int]
) -> Fragment:
    """Part of an operand, in registers. Tiles are read piece by piece, so as to hold few."""
    layout = tiled(atom, shape)
    if isinstance(operand, Fragment):
        order = operand._layout.registers_at(layout.offsets + origin)
        return values.permute(operand, order, layout)
    zeros = values.broadcast(values.constant(0, operand.dtype), layout)
    return read(Window(operand, origin, shape, fits=True), zeros)


def _multiply_add(row: Instruction, dtypes: tuple[DType, ...], a: Any, b: Any, d: Any) -> Any:
    """`dtypes` are those of A, B and D."""
    shape = [row.m // row.d.warps, row.n[0], row.k]
    inputs = INPUT_NAMES[dtypes[0]], INPUT_NAMES[dtypes[1]]
    if dtypes[0] in types.FP8:
        return inline_mma_sync(shape, inputs, SUM_NAMES[dtypes[2]], a, b, d)
    if dtypes[0].bits == 8:
        # nvgpu's op reads every byte as a signed integer, and makes the sums saturate.
        return nvvm_mma_sync(shape, inputs, a, b, d)
    return nvgpu.mma_sync(d.type, a, b, d, shape, tf32_enabled=dtypes[0] is types.f32)
