"""mma.sync: a warp's matrix product, with every operand in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from nvdsl.ir.builder import nvgpu
from nvdsl.ir.tensor_cores import nvvm_mma_sync
from nvdsl.language.core import types, values
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.access import read
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.runs import Window
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.instruction import INPUT_NAMES, Instruction
from nvdsl.language.mma.operands import from_words, joined, split, tiled
from nvdsl.layout.registers import RegisterLayout


def issue(
    row: Instruction, total: Fragment, a: Tensor | Fragment, b: Tensor | Fragment, is_zero: bool
) -> Fragment:
    assert row.a.registers and row.b.registers
    layout, packed = tiled(row.d, total.shape), max(4 // a.dtype.itemsize, 1)
    sums = _parts(convert_layout(total, layout), row.d, 2)
    steps = _along_k(a, row.a.registers, 1), _along_k(b, row.b.registers, 0)
    for left, right in zip(*steps, strict=True):
        lefts = _parts(left, row.a.registers, packed)
        rights = _parts(right, row.b.registers, packed)
        sums = [
            _multiply_add(row, (a.dtype, b.dtype), *operands, d)
            for operands, d in zip(itertools.product(lefts, rights), sums, strict=True)
        ]
    return convert_layout(from_words(joined(sums), total.dtype, layout), total._layout)


def _parts(fragment: Fragment, atom: RegisterLayout, width: int) -> list[Any]:
    """Each instruction's share, in the shape that `nvgpu.mma.sync` takes."""
    return split(raw(fragment), (atom.length // width, width))


def _along_k(operand: Tensor | Fragment, atom: RegisterLayout, axis: int) -> Iterator[Fragment]:
    """One instruction's K of an operand at a time, so that loads hold few registers."""
    k = atom.shape[axis]
    shape = [k if each == axis else side for each, side in enumerate(operand.shape)]
    layout = tiled(atom, shape)
    if isinstance(operand, Fragment):
        operand = convert_layout(operand, tiled(atom, operand.shape))
    for first in range(0, operand.shape[axis], k):
        origin = [first * (each == axis) for each in (0, 1)]
        if isinstance(operand, Fragment):
            order = operand._layout.registers_at(layout.offsets + origin)
            yield values.permute(operand, order, layout)
        else:
            zeros = values.broadcast(values.constant(0, operand.dtype), layout)
            yield read(Window(operand, origin, shape, fits=True), zeros)


def _multiply_add(row: Instruction, inputs: tuple[DType, DType], a: Any, b: Any, d: Any) -> Any:
    shape = [row.m, row.n[0], row.k]
    if inputs[0].bits == 8:
        # nvgpu's op reads every byte as a signed integer, and makes the sums saturate.
        return nvvm_mma_sync(shape, (INPUT_NAMES[inputs[0]], INPUT_NAMES[inputs[1]]), a, b, d)
    return nvgpu.mma_sync(d.type, a, b, d, shape, tf32_enabled=inputs[0] is types.f32)
