"""Fragments: matrices in the registers of a warp or a warpgroup, as tensor cores hold them.

Lane 4q+p of warp w holds rows 16w+q and 16w+q+8, and of every eight columns the two from 2p.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from nvdsl.errors import CompileError
from nvdsl.ir.builder import assembly
from nvdsl.ir.trace import WARP, WARPGROUP
from nvdsl.language.core import types, values
from nvdsl.language.core.arithmetic import maximum, minimum, where
from nvdsl.language.core.conversion import (
    bitcast,
    choice,
    convert,
    for_sum,
    integer,
    static_integer,
    typed,
)
from nvdsl.language.core.indices import lane_idx, thread_rank
from nvdsl.language.core.values import Layout, Value, raw
from nvdsl.language.memory.tensors import Tensor
from nvdsl.language.target import device_target
from nvdsl.language.threads.reductions import combiner
from nvdsl.language.threads.warps import shuffle_xor

SCOPE_THREADS = {"warpgroup": WARPGROUP, "warp": WARP}
MAX_REGISTERS = 512
_VIA_SHARED = "store it in a tile from nv.shared, call nv.sync_threads()"
_TRANSPOSE = f"To transpose it, {_VIA_SHARED}, and read tile.T with nv.load_fragment."


@dataclass(frozen=True)
class FragmentLayout:
    """A side of 1 is broadcast: every thread along it holds the same values."""

    scope: str
    rows: int
    columns: int

    @property
    def band(self) -> int:
        """How many rows one instruction covers."""
        return SCOPE_THREADS[self.scope] // 2

    @functools.cached_property
    def offsets(self) -> dict[tuple[int, int], int]:
        """Each register, by its row and column relative to the thread's first element."""
        places = [
            (band + half, group + pair)
            for band in range(0, self.rows, self.band)
            for group in range(0, self.columns, 8)
            for half in (0, 8)[: self.rows]
            for pair in (0, 1)[: self.columns]
        ]
        return {place: register for register, place in enumerate(places)}

    @property
    def length(self) -> int:
        return len(self.offsets)

    @property
    def value_class(self) -> type[Value]:
        return Fragment

    def origin(self) -> tuple[Any, Any]:
        """The row and column of this thread's first element."""
        return self.origin_of(thread_rank, lane_idx)

    def origin_of(self, thread: Any, lane: Any) -> tuple[Any, Any]:
        row = lane // 4
        if self.scope == "warpgroup":
            row = row + thread // WARP % 4 * 16
        return row if self.rows > 1 else 0, lane % 4 * 2 if self.columns > 1 else 0

    def is_owner(self) -> Any:
        """Of the threads that hold copies along a broadcast side, true in the first."""
        row, column = FragmentLayout(self.scope, 2, 2).origin()
        return (self.rows > 1 or row == 0) & (self.columns > 1 or column == 0)

    def broadcast_with(self, other: Any) -> Layout:
        if isinstance(other, FragmentLayout) and other.scope == self.scope:
            rows, columns = {self.rows, other.rows} - {1}, {self.columns, other.columns} - {1}
            if len(rows) <= 1 and len(columns) <= 1:
                return FragmentLayout(self.scope, max(rows, default=1), max(columns, default=1))
        remedy = "Each side of two fragments must be equal, or 1 in one of them."
        if not isinstance(other, FragmentLayout):
            remedy = "Read it with nv.load_fragment instead, as one row or one column."
        elif other.scope != self.scope:
            remedy = "Give both the same scope."
        raise CompileError(f"{self} and {other} cannot be combined element by element", remedy)

    def positions_in(self, source: FragmentLayout) -> Sequence[int]:
        keep_row, keep_column = source.rows > 1, source.columns > 1
        return [
            source.offsets[row * keep_row, column * keep_column] for row, column in self.offsets
        ]

    def __str__(self) -> str:
        return f"a {self.scope}'s {self.rows}x{self.columns} fragment"


def fragment_layout(shape: Any, scope: str) -> FragmentLayout:
    threads, block = choice(scope, "scope", SCOPE_THREADS), device_target("a fragment").threads
    if block < threads:
        raise CompileError(
            f"a {scope} has {threads} threads, and the block has {block}",
            f"Launch with a multiple of {threads} threads."
            + ' One warp takes scope="warp".' * (scope != "warp"),
        )
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise CompileError(f"a fragment's shape is {shape!r}", "Give (rows, columns).")
    layout = FragmentLayout(
        scope, *(static_integer(side, "a fragment's side", 1, 4096) for side in shape)
    )
    if (layout.rows > 1 and layout.rows % layout.band) or (
        layout.columns > 1 and layout.columns % 8
    ):
        raise CompileError(
            f"{layout} does not divide among its threads",
            f"Make the rows a multiple of {layout.band}, and the columns a multiple of 8.",
        )
    if (length := layout.rows * layout.columns // threads) > MAX_REGISTERS:
        raise CompileError(
            f"{layout} has {length} elements for each thread, which has 255 registers",
            f"Split the tile among more {scope}s.",
        )
    return layout


class Fragment(Value):
    """A matrix in registers. Arithmetic is elementwise, and broadcasts a side of 1."""

    _layout: FragmentLayout

    @property
    def shape(self) -> tuple[int, int]:
        return self._layout.rows, self._layout.columns

    @property
    def row_indices(self) -> Any:
        """Each element's row, as an i32 fragment of one column."""
        return _indices(FragmentLayout(self._layout.scope, self._layout.rows, 1), 0)

    @property
    def column_indices(self) -> Any:
        """Each element's column, as an i32 fragment of one row."""
        return _indices(FragmentLayout(self._layout.scope, 1, self._layout.columns), 1)

    def mask_columns(self, end: Any, fill: Any) -> Any:
        """Puts `fill` in the columns from `end` on. `end` is a number, or one for each row."""
        layout = FragmentLayout(self._layout.scope, 1, self._layout.columns)
        if not isinstance(end, Value):
            end = max(0, min(integer(end, "the end"), layout.columns))
        elif end.dtype is not types.i32:
            integer(values.elements(end)[0], "the end")
            end = minimum(maximum(end, 0), min(layout.columns, types.limits(end.dtype).max))
        room = convert(end, types.i32) - convert(layout.origin()[1], types.i32)
        # Out of a loop, LLVM would hoist every comparison, and each would hold a register.
        room = values.map_elements(unhoisted, typed(room))
        return where(_offsets(layout, 1) < room, self, fill)

    def __getitem__(self, subscript: Any) -> Any:
        """A part, cut on multiples of 8 columns and of the rows that one instruction covers."""
        parts = subscript if isinstance(subscript, tuple) else (subscript,)
        if len(parts) > 2:
            raise CompileError(f"a fragment has 2 axes, and got {len(parts)} indices", "Give two.")
        parts = (*parts, slice(None), slice(None))[:2]
        if all(map(_is_static_slice, parts)):
            rows, columns = (
                range(side)[part] for side, part in zip(self.shape, parts, strict=True)
            )
            cuts = zip((rows, columns), self.shape, (self._layout.band, 8), strict=True)
            if (
                all(
                    len(cut) == side or (cut and cut.start % unit == len(cut) % unit == 0)
                    for cut, side, unit in cuts
                )
                and rows.step == columns.step == 1
            ):
                layout = FragmentLayout(self._layout.scope, len(rows), len(columns))
                places = [
                    self._layout.offsets[r + rows.start, c + columns.start]
                    for r, c in layout.offsets
                ]
                return values.permute(self, places, layout)
        raise CompileError(
            f"{self._layout} can be sliced only on compile-time multiples of "
            f"{self._layout.band} rows and 8 columns, with no step",
            f"For any other part, {_VIA_SHARED}, and index the tile.",
        )

    def __setitem__(self, subscript: Any, value: Any) -> NoReturn:
        raise CompileError(
            "a fragment cannot be changed in place",
            "Make a new one with nv.where, from a mask of f.row_indices and f.column_indices.",
        )

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"{self._layout} cannot be iterated, since each thread holds only a part of it",
            "f.map(function) visits each element. f.sum(), f.max() and f.min() reduce each row, "
            "and on bools f.max() is any and f.min() is all.",
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise CompileError(
            f"the truth of {values.describe(self)} is ambiguous",
            "Choose element by element with nv.where, or branch on each with f.map(function).",
        )

    @property
    def T(self) -> NoReturn:
        raise CompileError("a fragment cannot be transposed in registers", _TRANSPOSE)

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """Applies a function of scalars, which may branch, to these and `others`' elements.

        Its side effects happen once for each element, however many threads hold that.
        """
        from nvdsl.language.fragments.maps import map_fragment

        return map_fragment(function, (self, *others))

    def fold(self, op: Any = "sum") -> Any:
        """Combines every eighth column, leaving 8. No thread needs another's values for that.

        A loop can gather such folds, and reduce them once at its end.
        """
        terms = for_sum(self) if op == "sum" else self
        groups = [terms[:, first : first + 8] for first in range(0, self.shape[1], 8)]
        return values.reduce_pairwise(combiner(op), groups)

    def reduce(self, op: Any, axis: int = 1) -> Any:
        """Combines each row into a fragment of one column. `op` must commute."""
        if axis not in (1, -1):
            raise CompileError(
                "only a fragment's rows can be reduced, with axis=1",
                f"To reduce its columns, reduce the rows of its transpose. {_TRANSPOSE}",
            )
        if self.shape[1] == 1:
            return self.fold(op)
        combine, folded = combiner(op), self.fold(op)
        layout = FragmentLayout(self._layout.scope, self.shape[0], 1)
        places = folded._layout.offsets
        pair = [
            values.permute(folded, [places[row, e] for row, _ in layout.offsets], layout)
            for e in (0, 1)
        ]
        total = combine(*pair)
        for lanes in (1, 2):
            total = combine(total, shuffle_xor(total, lanes))
        return total

    def sum(self, axis: int = 1) -> Any:
        return self.reduce("sum", axis)

    def max(self, axis: int = 1) -> Any:
        return self.reduce("max", axis)

    def min(self, axis: int = 1) -> Any:
        return self.reduce("min", axis)

    def store(self, tensor: Tensor, origin: tuple[Any, Any] = (0, 0)) -> None:
        """Writes the fragment at `origin`. In global memory it is clipped at the edges."""
        from nvdsl.language.fragments.access import store_fragment

        store_fragment(self, tensor, origin)

    def __matmul__(self, other: Tensor) -> Any:
        from nvdsl.language.mma.accumulators import Product

        return Product(self, other)


def unhoisted(word: Value) -> Any:
    """The same 32 bits, but LLVM cannot move what is computed from them out of a loop."""
    return values.wrap(assembly("", "=r,0", [raw(word)], [raw(word).type])[0], word.dtype)


def _is_static_slice(part: Any) -> bool:
    return isinstance(part, slice) and not any(
        isinstance(bound, Value) for bound in (part.start, part.stop, part.step)
    )


def _offsets(layout: FragmentLayout, axis: int) -> Any:
    offsets = [values.constant(place[axis], types.i32) for place in layout.offsets]
    return values.from_elements(offsets, layout)


def _indices(layout: FragmentLayout, axis: int) -> Any:
    return _offsets(layout, axis) + convert(layout.origin()[axis], types.i32)


def fragment(shape: tuple[int, int], dtype: Any, fill: Any = 0, *, scope: str = "warpgroup") -> Any:
    """A fragment with one value everywhere."""
    return values.broadcast(convert(fill, types.as_dtype(dtype)), fragment_layout(shape, scope))


def packed_words(scalars: Sequence[Value]) -> list[Any]:
    """Narrow scalars as MLIR i32s, the first of each word in its low bits."""
    count = 4 // scalars[0].dtype.itemsize
    groups = (scalars[first : first + count] for first in range(0, len(scalars), count))
    return [raw(_word(group)) for group in groups]


def _word(scalars: Sequence[Value]) -> Any:
    layout = values.VectorLayout(len(scalars)) if len(scalars) > 1 else None
    return bitcast(values.from_elements(scalars, layout), types.u32)
