"""mma.sync: a warp's matrix product, with every operand in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.builder import nvgpu
from nvdsl.ir.tensor_cores import ScaleOperand, inline_mma_sync, nvvm_mma_sync
from nvdsl.language.core import types, values
from nvdsl.language.core.conversion import bitcast, convert
from nvdsl.language.core.types import DType
from nvdsl.language.core.values import raw
from nvdsl.language.fragments.access import read
from nvdsl.language.fragments.conversion import convert_layout
from nvdsl.language.fragments.fragment import Fragment
from nvdsl.language.fragments.runs import Window
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.mma.instruction import (
    INPUT_NAMES,
    SCALE_NAMES,
    SUM_NAMES,
    Instruction,
    Scales,
    numbers_in,
)
from nvdsl.language.mma.operands import from_words, joined, split, tiled
from nvdsl.language.mma.scale_layout import InterleavedScales
from nvdsl.layout.digits import Digit, size_of
from nvdsl.layout.registers import RegisterLayout

#: How many columns of B are in registers at once. All 256 would take 64 registers.
_B_COLUMNS = 64


def issue(
    row: Instruction,
    total: Fragment,
    a: Tensor | Fragment,
    b: Tensor | Fragment,
    is_zero: bool,
    *scales: Scales,
) -> Fragment:
    assert row.a.registers and row.b.registers
    (m, n), dtypes = total.shape, (a.dtype, b.dtype, total.dtype)
    layout = tiled(row.d, total.shape)
    sums = _parts(convert_layout(total, layout), row.d, 2)
    a, b = _in_layout(a, row.a.registers), _in_layout(b, row.b.registers)
    sides = zip(scales, (m, n), (row.a.registers, row.b.registers.transposed((1, 0))), strict=False)
    steps = a.shape[1] // row.k
    registers = [_ScaleRegisters(row, steps, *side) for side in sides]
    for step, k in enumerate(range(0, a.shape[1], row.k)):
        lefts = _inputs(a, row.a.registers, (0, k), (m, row.k))
        for first in range(0, n, _B_COLUMNS):
            rights = _inputs(b, row.b.registers, (k, first), (row.k, min(_B_COLUMNS, n - first)))
            pairs = itertools.product(enumerate(lefts), enumerate(rights, first // 8))
            for (i, left), (j, right) in pairs:
                chosen = [own.select(at, step) for own, at in zip(registers, (i, j), strict=False)]
                at = i * n // 8 + j
                sums[at] = _multiply_add(row, dtypes, left, right, sums[at], chosen)
    return convert_layout(from_words(joined(sums), total.dtype, layout), total._layout)


class _ScaleRegisters:
    """One operand's block scales (PTX manual, "Block Scaling for mma.sync").

    An instruction reads A's from two lanes of each quad, and B's from one, and names which. So one
    register serves the 32 rows of two tiles of A or of four of B, and up to four blocks of each.
    """

    def __init__(
        self, row: Instruction, steps: int, scales: Scales, rows: int, operand: RegisterLayout
    ) -> None:
        """`operand` is one instruction's fragment, with K as its last axis."""
        tile, blocks = operand.shape[0], steps * row.scale_vector
        # The lanes of a quad that one instruction reads.
        lanes = 2 if tile > 8 else 1
        self._tiles, self._run = math.gcd(rows // tile, 4 // lanes), math.gcd(blocks, 4)
        self._skipped = 0
        if isinstance(scales, InterleavedScales):
            # Whole words, where the place in them is known, need no bytes moved.
            self._skipped = scales.origin[1] % 4 if isinstance(scales.origin[1], int) else 0
            scales = scales.moved(0, -self._skipped)
            self._run = math.gcd(4, values.multiple_of(scales.origin[1]))
        if math.gcd(self._run, self._skipped) % row.scale_vector:
            raise CompileError(
                f"mma.sync needs this slice to start on a multiple of {row.k} along K",
                "Slice it so; nv.assume_multiple states what the compiler cannot see.",
            )
        quad = Digit(lanes, (8, 0)), Digit(self._tiles, (tile, 0))
        lane = *quad, Digit(4 // size_of(quad), (0, 0)), Digit(8, (1, 0))
        shape = tile * self._tiles, self._run
        self._atom = RegisterLayout(shape, (Digit(self._run, (0, 1)),), lane, operand.warp)
        self._scales = _in_layout(scales, self._atom)
        self._rows, self._each = rows, row.scale_vector
        self._words: dict[int, list[Any]] = {}

    def select(self, tile: int, step: int) -> ScaleOperand:
        block = self._skipped + step * self._each
        byte = block % self._run
        if (first := block - byte) not in self._words:
            self._words[first] = self._load(first)
        return ScaleOperand(self._words[first][tile // self._tiles], byte, tile % self._tiles)

    def _load(self, first: int) -> list[Any]:
        shape = self._rows, self._run
        if isinstance(self._scales, InterleavedScales):
            piece = self._scales.read(tiled(self._atom, shape), (0, first))
        else:
            piece = _piece(self._scales, self._atom, (0, first), shape)
        runs = bitcast(piece.registers, types.UNSIGNED[8 * self._run])
        return [raw(convert(run, types.u32)) for run in values.elements(runs)]


def _inputs(
    operand: Tensor | Fragment, atom: RegisterLayout, origin: Sequence[int], shape: Sequence[int]
) -> list[Any]:
    piece = _piece(operand, atom, origin, shape)
    if piece.dtype is types.f4e2m1:
        # One fp4 to a byte lies in the byte's middle.
        piece = from_words(
            raw(bitcast(piece.registers, types.u32) << 2), piece.dtype, piece._layout
        )
    return _parts(piece, atom, max(4 // piece.dtype.itemsize, 1))


def _parts(fragment: Fragment, atom: RegisterLayout, width: int) -> list[Any]:
    """Each instruction's share, in the shape that `nvgpu.mma.sync` takes."""
    return split(raw(fragment), (atom.length // width, width))


def _in_layout(operand: Any, atom: RegisterLayout) -> Any:
    is_in_registers = isinstance(operand, Fragment)
    return convert_layout(operand, tiled(atom, operand.shape)) if is_in_registers else operand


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


def _multiply_add(
    row: Instruction, dtypes: Sequence[DType], a: Any, b: Any, d: Any, scales: list[ScaleOperand]
) -> Any:
    """`dtypes` are those of A, B and D."""
    shape = [row.m // row.d.warps, row.n[0], row.k * numbers_in(dtypes[0])]
    inputs = INPUT_NAMES[dtypes[0]], INPUT_NAMES[dtypes[1]]
    if dtypes[0] in types.BYTE_FLOATS:
        qualifiers = [f"kind::{row.kind}"] if row.kind else []
        qualifiers += ["block_scale", f"scale_vec::{row.scale_vector}X"] if scales else []
        qualifiers += [SUM_NAMES[dtypes[2]], *inputs, SUM_NAMES[dtypes[2]]]
        qualifiers += [SCALE_NAMES[row.scales]] if row.scales else []
        return inline_mma_sync(shape, qualifiers, a, b, d, scales)
    if dtypes[0].bits == 8:
        # nvgpu's op reads every byte as a signed integer, and makes the sums saturate.
        return nvvm_mma_sync(shape, inputs, a, b, d)
    return nvgpu.mma_sync(d.type, a, b, d, shape, tf32_enabled=dtypes[0] is types.f32)
