"""Moving fragments between registers and memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from nvdsl.errors import CompileError
from nvdsl.ir.bindings import ir
from nvdsl.ir.builder import named_type, nvvm, only_if, struct_type, unpack_struct
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import logical_not, maximum, minimum
from nvdsl.language.core.bounds import at_least
from nvdsl.language.core.checks import OUT_OF_BOUNDS, check
from nvdsl.language.core.conversion import convert, for_store, integer
from nvdsl.language.core.indices import lane_idx
from nvdsl.language.core.values import Value, VectorLayout, raw
from nvdsl.language.fragments.barriers import ordered
from nvdsl.language.fragments.fragment import (
    Fragment,
    FragmentLayout,
    fragment_layout,
    packed_words,
    unhoisted,
)
from nvdsl.language.memory.allocation import local
from nvdsl.language.memory.indexing import Selection
from nvdsl.language.memory.tensors import Tensor, is_same, require_tensor
from nvdsl.language.target import device_target
from nvdsl.runtime.spans import VECTOR_BYTES


def _guard(condition: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if condition is True else only_if(raw(condition))


def _edge_tests(start: Any, extent: int, side: Any) -> Iterator[Any]:
    """Those of the conditions for fitting along an axis that the range analysis cannot show."""
    if not at_least(start, 0):
        yield start >= 0
    if not at_least(side, start, by=extent):
        # The first is the cheaper, but could wrap.
        yield start + extent <= side if at_least(2**62, start) else start <= side - extent


class _Placement:
    """Where one thread's part of a fragment lies in a tensor."""

    def __init__(self, layout: FragmentLayout, tensor: Any, origin: Any) -> None:
        self.layout, self.tensor = layout, require_tensor(tensor, "a fragment's place")
        if tensor.ndim != 2 or not isinstance(origin, tuple | list) or len(origin) != 2:
            raise CompileError(
                f"a fragment needs a matrix and a (row, column) in it, and got {tensor!r}",
                "Index the other axes away, or add one with x[None, :] or x[:, None].",
            )
        self.row, self.column = (integer(position, "the origin") for position in origin)
        axes = list(
            zip((self.row, self.column), (layout.rows, layout.columns), tensor.shape, strict=True)
        )
        #: For each axis, whether the fragment is known not to start before it.
        self.starts_inside = [at_least(start, 0) for start, _, _ in axes]
        tests = [test for axis in axes for test in _edge_tests(*axis)]
        undecided = [test for test in tests if test is not True]
        self.inside: Any = not any(test is False for test in undecided)
        if self.inside and undecided:
            self.inside = functools.reduce(operator.and_, undecided)
        if tensor._memory.space != "global":
            self._require_inside()

    def _require_inside(self) -> None:
        misfit, name = f"{self.layout} does not fit in {self.tensor!r}", self.tensor._axis(0).name
        if self.inside is False:
            raise CompileError(f"{misfit} there", "Move or slice it.")
        check(
            self.inside,
            f"{OUT_OF_BOUNDS}, since {misfit}: its origin is ({{}}, {{}})",
            "Move or slice it. A fragment is clipped only in global memory.",
            *(self.row, self.column),
            buffer=name or None,
        )
        self.inside = True

    def runs(self) -> Iterator[tuple[Tensor, list[int]]]:
        """Yields each run of neighbouring elements, and its registers, under the guard it needs."""
        thread_row, thread_column = self.layout.origin()
        row, column = self.row + thread_row, self.column + thread_column
        if self.inside is not False:
            with _guard(self.inside):
                yield from self._whole(row, column)
        if self.inside is not True:
            with _guard(logical_not(self.inside)):
                yield from self._clipped(row, column)

    def _rows(self) -> Iterator[tuple[int, list[int]]]:
        for row, places in itertools.groupby(sorted(self.layout.offsets), operator.itemgetter(0)):
            yield row, [column for _, column in places]

    def _line(self, row: Any, column: Any) -> Tensor:
        """Part of a row, which may reach past either of its ends."""
        return self.tensor._view([Selection(row), Selection(column, self.layout.columns)])

    def _whole(self, row: Any, column: Any) -> Iterator[tuple[Tensor, list[int]]]:
        width = min(2, self.layout.columns)
        for down, columns in self._rows():
            line = self._line(row + down, column)
            for across in columns[::width]:
                first = self.layout.offsets[down, across]
                yield line.at(slice(across, across + width)), list(range(first, first + width))

    def _clipped(self, row: Any, column: Any) -> Iterator[tuple[Tensor, list[int]]]:
        height, width = self.tensor.shape

        def clamped(count: Any) -> Any:
            return convert(maximum(minimum(count, self.layout.columns), 0), types.i32)

        # Clamped first, so that no difference wraps.
        column = column if self.starts_inside[1] else maximum(column, -self.layout.columns)
        before, room = None if self.starts_inside[1] else clamped(-column), clamped(width - column)
        for down, columns in self._rows():
            # As an unsigned number, a negative row is past the end.
            with only_if(raw(convert(row + down, types.u64) < convert(height, types.u64))):
                line = self._line(row + down, column)
                for across in columns:
                    inside = room > across
                    with only_if(raw(inside if before is None else inside & (before <= across))):
                        yield (
                            line.at(slice(across, across + 1)),
                            [self.layout.offsets[down, across]],
                        )


def store_fragment(fragment: Fragment, tensor: Tensor, origin: Any) -> None:
    layout = fragment._layout
    placement = _Placement(layout, tensor, origin)
    scalars = values.elements(for_store(fragment, tensor.dtype))
    if _suits_matrix_instructions(placement) and device_target("a fragment").arch.has("stmatrix"):
        _store_matrices(placement, scalars)
        return
    # Of the threads that hold copies of a broadcast side, one writes.
    with ordered(layout, tensor, is_store=True), _guard(layout.is_owner()):
        for run, registers in placement.runs():
            run.store(
                values.from_elements([scalars[r] for r in registers], VectorLayout(len(registers)))
            )


def load_fragment(
    tensor: Tensor, origin: tuple[Any, Any], shape: tuple[int, int], *, scope: str = "warpgroup"
) -> Any:
    """Reads a fragment from `origin`. In global memory, what lies outside the tensor is zero."""
    layout = fragment_layout(shape, scope)
    placement = _Placement(layout, tensor, origin)
    registers = local(layout.length, tensor.dtype)
    with ordered(layout, tensor, is_store=False):
        for run, (first, *rest) in placement.runs():
            registers[first : first + 1 + len(rest)] = run.load()
    return values.from_elements(list(registers), layout)


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether ldmatrix and stmatrix can move a shared matrix in runs of 16 bytes."""
    swizzle = tensor._swizzle
    contiguous = is_same(tensor.strides[1], 1) and (swizzle is None or swizzle.axis == 1)
    return (
        tensor._memory.space == "shared" and contiguous and tensor._row_alignment() == VECTOR_BYTES
    )


def _suits_matrix_instructions(placement: _Placement) -> bool:
    layout, tensor = placement.layout, placement.tensor
    aligned = has_aligned_rows(tensor) and values.multiple_of(placement.column) % 8 == 0
    return aligned and tensor.dtype.bits == 16 and layout.rows > 1 and layout.columns % 16 == 0


def _matrix_attributes(transposed: bool = False) -> tuple[Any, Any, Any]:
    return (
        nvvm.MMALayout.col if transposed else nvvm.MMALayout.row,
        ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        nvvm.LdStMatrixEltType.B16,
    )


def _store_matrices(placement: _Placement, scalars: list[Value]) -> None:
    """stmatrix writes 16x16 at a time, and lane 8i+r gives the address of row r of 8x8 part i."""
    layout, tensor = placement.layout, placement.tensor
    warp_row = layout.origin()[0] - lane_idx // 4
    row, column = placement.row + warp_row + lane_idx % 16, placement.column + lane_idx // 16 * 8
    swizzle, size = tensor._swizzle, tensor.dtype.itemsize
    span = swizzle.span if swizzle else 0
    on_a_panel = swizzle and values.multiple_of(swizzle.start + placement.column) * size % span == 0
    for band in range(0, layout.rows, layout.band):
        # Hoisted out of a loop, the addresses would hold registers that a kernel's sums need.
        start = unhoisted(convert(tensor._byte_offset([row + band, column]), types.u32))
        for across in range(0, layout.columns, 16):
            if swizzle and on_a_panel and span > VECTOR_BYTES:
                panel, within = divmod(across * size, span)
                offset = convert(start ^ within, types.i64) + panel * swizzle.panel_bytes
            else:
                offset = tensor._byte_offset([row + band, column + across])
            first, address = layout.offsets[band, across], tensor._memory.pointer(offset)
            nvvm.stmatrix(address, packed_words(scalars[first : first + 8]), *_matrix_attributes())


def load_matrices(row_start: Tensor, count: int, transposed: bool) -> list[Any]:
    """ldmatrix, as MLIR i32s. Lane 8i+r passes the first element of row r of matrix i."""
    members = [named_type("i32")] * count
    result = struct_type(members) if count > 1 else members[0]
    loaded = nvvm.ldmatrix(result, row_start._pointer(), count, *_matrix_attributes(transposed))
    return unpack_struct(loaded, members) if count > 1 else [loaded]
