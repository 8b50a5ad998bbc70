"""A GEMM's epilogue: what happens to the accumulator before it is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nvdsl as nv
from nvdsl.ops.common.types import Index, Number


@dataclass(frozen=True)
class Broadcast:
    """An array of the epilogue's, broadcast against the result, as (batch, row, column)."""

    #: An `nv.ArrayView` on the host, and an `nv.Tensor` in the kernel.
    array: Any
    by_row: nv.Const[bool]
    by_column: nv.Const[bool]

    def fragment(
        self, batch: Index, row: Index, column: Index, acc: nv.Fragment
    ) -> nv.Fragment | nv.Scalar:
        if not (self.by_row or self.by_column):
            return self.array[batch, 0, 0]
        offset = row if self.by_row else 0, column if self.by_column else 0
        sizes = acc.shape[0] if self.by_row else 1, acc.shape[1] if self.by_column else 1
        return nv.load_fragment(self.array[batch], offset, sizes, like=acc)

    def element(self, batch: Index, row: Index, column: Index) -> nv.Scalar:
        return self.array[batch, row if self.by_row else 0, column if self.by_column else 0]


@dataclass(frozen=True)
class Epilogue:
    """`function(acc * scales[0] * scales[1], *operands)`. Each is a Broadcast or a number.

    Indices are made unsigned, which spares the code that wraps negative ones around.
    """

    scales: tuple[Broadcast | Number, ...]
    function: Callable[..., Any] | None
    operands: tuple[Broadcast | Number, ...]

    @property
    def reads(self) -> int:
        """The elements that a thread loads for every 8 columns of an accumulator."""
        arrays = (x for x in (*self.scales, *self.operands) if isinstance(x, Broadcast))
        return sum(2 * x.by_column * (1 + x.by_row) for x in arrays)

    def of_fragment(self, acc: nv.Fragment, batch: Index, row: Index, column: Index) -> nv.Fragment:
        batch, row, column = nv.u32(batch), nv.u32(row), nv.u32(column)
        acc, operands = self._scaled(acc, lambda x: x.fragment(batch, row, column, acc))
        return acc.map(self.function, *operands) if self.function else acc

    def of_element(self, acc: nv.Scalar, batch: Index, row: Index, column: Index) -> nv.Scalar:
        batch, row, column = nv.u64(batch), nv.u64(row), nv.u64(column)
        acc, operands = self._scaled(acc, lambda x: x.element(batch, row, column))
        return self.function(acc, *operands) if self.function else acc

    def _scaled(self, acc: Any, read: Callable[[Broadcast], Any]) -> tuple[Any, list[Any]]:
        # All are read before any is used, so that their loads are in flight together.
        extras: tuple[Any, ...] = *self.scales, *self.operands
        given = [read(x) if isinstance(x, Broadcast) else x for x in extras]
        values = [nv.f32(value) if value.dtype.is_float else value for value in given]
        for scale in values[: len(self.scales)]:
            acc = acc * scale
        return acc, values[len(self.scales) :]
