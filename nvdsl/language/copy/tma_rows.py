"""The coordinates of TMA copies that choose their rows: gathers, scatters and ragged boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nvdsl.errors import CompileError
from nvdsl.language.core import types
from nvdsl.language.core.arithmetic import maximum, minimum, where
from nvdsl.language.core.checks import check
from nvdsl.language.core.conversion import convert, integer
from nvdsl.language.core.values import Scalar, Vector, multiple_of
from nvdsl.language.memory.addresses import is_same
from nvdsl.language.memory.tensors import Tensor, require_tensor
from nvdsl.layout.shared import TILE_ALIGNMENT

if TYPE_CHECKING:
    from nvdsl.language.copy.tma import TensorMap

#: How many one instruction moves.
ROWS = 4
Rows = Sequence[int | Scalar] | Vector | Tensor


def four_rows_at_a_time(
    source: TensorMap, tile: Tensor, rows: Rows, column: int | Scalar
) -> Iterator[tuple[Any, list[int | Scalar]]]:
    """For each instruction, where it starts in the tile, and its coordinates.

    See the PTX manual, ".tile::scatter4 and .tile::gather4".
    """
    tile = require_tensor(tile, "the tile")._tile()
    indices = [integer(row, "a row's index") for row in rows]
    if len(source.box) != 2 or source.box[0] != 1 or source.ragged_axis is not None:
        raise CompileError(
            f"TMA gathers and scatters a matrix's rows, and the box is {source.box}",
            "Map a matrix with a box of one row, box=(1, columns), and no ragged axis.",
        )
    if tile.ndim != 2 or not is_same(tile.shape[0], len(indices)) or len(indices) % ROWS:
        raise CompileError(
            f"this gives {len(indices)} indices for the rows of {tile!r}",
            f"Give one for each row of the tile, which has a multiple of {ROWS}.",
        )
    width = source._layout.copy_box[-1]
    for first in range(0, len(indices), ROWS):
        if not is_same(tile.strides[0], width) or multiple_of(tile[first]._offset) % TILE_ALIGNMENT:
            raise CompileError(
                f"each {ROWS} rows of {tile!r} must be neighbours, and start on {TILE_ALIGNMENT} "
                "bytes",
                f"Use rows of 32 bytes or more, and slice the tile at multiples of {ROWS} rows.",
            )
        for start, (inner, _) in source._copies(tile[first], (0, column), None):
            yield tile._memory.pointer(start.offset), [inner, *indices[first : first + ROWS]]


def ragged_window(first: Any, end: Any, size: Any, rows: int) -> tuple[Scalar, Scalar]:
    """The inner and the outer coordinate of `BoxLayout.ragged_axis`, for a box of `rows`."""
    given = first, size, *([] if end is None else [integer(end, "end")])
    is_wide = any(x.dtype.itemsize == 8 if isinstance(x, Scalar) else abs(x) >> 31 for x in given)
    first, *ends = (convert(x, types.i64 if is_wide else types.i32) for x in given)
    check(
        (first >= 0) | (first <= -rows),
        "a ragged box lies across row 0: it starts at {}",
        "Start it at row 0 or later.",
        first,
    )
    count = minimum(maximum((ends[0] if end is None else minimum(*ends)) - first, 0), rows)
    count = where(first < 0, 0, count)
    return rows - count, first + count
