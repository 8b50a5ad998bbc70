"""What a matrix product does to each sum before it is stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import nvdsl as nv


@dataclass(frozen=True)
class Operand:
    """An array that is broadcast against the result, as (batch, row, column)."""

    array: Any
    by_row: nv.Const[bool]
    by_column: nv.Const[bool]

    def fragment(self, batch: Any, row: Any, column: Any, shape: tuple[int, int]) -> Any:
        if not (self.by_row or self.by_column):
            return self.array[batch, 0, 0]
        origin = row if self.by_row else 0, column if self.by_column else 0
        sides = shape[0] if self.by_row else 1, shape[1] if self.by_column else 1
        return nv.load_fragment(self.array[batch], origin, sides)

    def element(self, batch: Any, row: Any, column: Any) -> Any:
        return self.array[batch, row if self.by_row else 0, column if self.by_column else 0]


@dataclass(frozen=True)
class Epilogue:
    """`function(sum * scales[0] * scales[1], *operands)`. Each is an Operand or a number.

    Positions are made unsigned, so that nothing is spent on counting from the end.
    """

    scales: tuple[Any, ...]
    function: Callable[..., Any] | None
    operands: tuple[Any, ...]

    def of_fragment(self, sums: nv.Fragment, batch: Any, row: Any, column: Any) -> Any:
        batch, row, column = map(nv.u32, (batch, row, column))
        sums, operands = self._scaled(sums, lambda x: x.fragment(batch, row, column, sums.shape))
        return sums.map(self.function, *operands) if self.function else sums

    def of_element(self, total: nv.Scalar, batch: Any, row: Any, column: Any) -> Any:
        batch, row, column = map(nv.u64, (batch, row, column))
        total, operands = self._scaled(total, lambda x: x.element(batch, row, column))
        return self.function(total, *operands) if self.function else total

    def _scaled(self, sums: Any, read: Callable[[Operand], Any]) -> tuple[Any, list[Any]]:
        def value_of(operand: Any) -> Any:
            value = read(operand) if isinstance(operand, Operand) else operand
            return nv.f32(value) if value.dtype.is_float else value

        for scale in self.scales:
            sums = sums * value_of(scale)
        return sums, list(map(value_of, self.operands))
