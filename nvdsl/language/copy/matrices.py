"""ldmatrix and stmatrix, for the layouts that are made of their 8-row matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import nvgpu, nvvm, vector
from nvdsl.language.copy.instructions import CopyInstruction, candidates
from nvdsl.language.core import types, values
from nvdsl.language.core.bounds import within
from nvdsl.language.core.conversion import bitcast, convert, unhoisted
from nvdsl.language.core.indices import lane_idx, thread_rank
from nvdsl.language.core.values import Value, VectorLayout, raw, wrap
from nvdsl.language.fragments.layouts import FragmentLayout
from nvdsl.language.fragments.runs import Window, for_each_run, registers
from nvdsl.layout.digits import Digits, apply, size_of, split
from nvdsl.runtime.spans import VECTOR_BYTES


@dataclass(frozen=True)
class MatrixCopy:
    instruction: CopyInstruction
    window: Window
    #: The tensor's contiguous axis.
    axis: int
    #: With its registers in the order that the instructions take them.
    layout: FragmentLayout
    #: Where the matrices of one instruction lie.
    matrices: Digits
    #: Where those of each instruction start.
    starts: Digits

    @property
    def _length(self) -> int:
        """How many of a thread's elements one instruction moves."""
        return size_of(self.matrices) * 4 // self.window.tensor.dtype.itemsize

    def _row(self, first: Any, lane: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Lane 8i + r gives the address of row r of matrix i: its own part, plus a step."""
        origin = self.window.origin
        fixed = [each if isinstance(each, int) else 0 for each in origin]
        parts = (
            [0 if isinstance(each, int) else each for each in origin],
            apply(self.layout.warp, thread_rank // 32, 2),
            apply(self.matrices, lane // 8, 2),
            (lane % 8, 0) if self.axis else (0, lane % 8),
        )
        own = [sum(steps) for steps in zip(*parts, strict=True)]
        start = apply(self.starts, first // self._length, 2)
        return own, [a + b for a, b in zip(fixed, start, strict=True)]

    def load(self) -> Any:
        tensor, count = self.window.tensor, size_of(self.matrices)
        words = ir.VectorType.get([count, self._length // count], types.register_type(tensor.dtype))

        def load(first: Any) -> Any:
            row = tensor._memref_past(
                *self._row(first, lane_idx), VECTOR_BYTES // tensor.dtype.itemsize
            )
            loaded = nvgpu.ldmatrix(words, *row, self.instruction.transposes, count)
            parts = (vector.extract(loaded, [], [matrix]) for matrix in range(count))
            each = VectorLayout(self._length // count)
            return [element for part in parts for element in wrap(part, tensor.dtype, each)]

        zeros = values.broadcast(values.constant(0, tensor.dtype), self.layout)
        return for_each_run(self.layout.length, self._length, load, zeros)

    def store(self, value: Value) -> None:
        tensor = self.window.tensor
        tensor._memory.storage.mark("written")
        order = nvvm.MMALayout.col if self.instruction.transposes else nvvm.MMALayout.row
        shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
        # Hoisted out of a loop, the addresses would hold registers that a kernel's sums need.
        lane = within(convert(unhoisted(convert(lane_idx, types.u32)) % 32, types.i64), 0, 31)

        def store(first: Any) -> None:
            words = values.elements(bitcast(registers(value, first, self._length), types.u32))
            position = [a + b for a, b in zip(*self._row(first, lane), strict=True)]
            row = tensor._memory.pointer(tensor._byte_offset(position))
            # nvgpu has no stmatrix.
            nvvm.stmatrix(row, list(map(raw, words)), order, shape, nvvm.LdStMatrixEltType.B16)

        for_each_run(self.layout.length, self._length, store)


def select(window: Window, layout: FragmentLayout, is_store: bool) -> MatrixCopy | None:
    """The first instruction whose matrix divides the layout, if the tile's rows are aligned."""
    tensor, size = window.tensor, window.tensor.dtype.itemsize
    axis, most = window.contiguous_axis(is_certain=True)
    is_aligned = most * size == VECTOR_BYTES
    if (
        layout.rank != 2
        or tensor.dtype is types.bool_
        or not is_aligned
        or (is_store and layout.is_replicated)
    ):
        return None
    homes = tensor._memory.space, "registers"
    source, destination = homes[::-1] if is_store else homes
    for row in candidates(source, destination, tensor.dtype):
        matrix = row.layout(tensor.dtype).transposed((1 - axis, axis))
        width, ordered = layout.vectorized(axis ^ row.transposes, 4 // size)
        if matrix.lane == layout.lane and width * size == 4:
            _, words = split(ordered.register, width) or ((), ())
            matrices, starts = next(parts for n in row.widths if (parts := split(words, n // 4)))
            return MatrixCopy(row, window, axis, ordered, matrices, starts)
    return None
