"""Groups of rows whose sizes only the device knows, and the table of their tiles.

One small kernel checks the ends and writes the table. A main kernel reads nothing else, so it has
no search and no assert, and stays within its arrays whatever the ends held.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

import nvdsl as nv
from nvdsl.ops.common import arrays
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array, Index

#: Every block of the table's kernel reads every end.
MAX_GROUPS = 2**20
#: Kernels count rows in 32 bits, and a tile may overhang the edge.
MAX_ROWS = 2**31 - 2**20
TABLE_THREADS = 512
#: An entry is two vectors of 16 bytes.
_FIELDS = 8


class Ends(NamedTuple):
    """Each group's last row plus one, in an array of so many `rows`."""

    #: An `nv.ArrayView` on the host, and an `nv.Tensor` in a kernel.
    array: Any
    rows: nv.i32
    #: The parameter that the caller knows it as.
    name: nv.Const[str]

    @classmethod
    def checked(cls, array: Array, name: str, rows: int) -> Ends:
        view = arrays.checked(array, name, (np.dtype(nv.i32), np.dtype(nv.i64)))
        if len(view.shape) != 1 or view.shape[0] > MAX_GROUPS:
            raise nv.ArgumentError(
                f"{name} has shape {view.shape}",
                f"Give it one axis, with each group's last row plus one: {MAX_GROUPS:,} at most.",
            )
        if rows > MAX_ROWS:
            raise nv.ArgumentError(
                f"{name} divides {rows:,} rows", f"Pass at most {MAX_ROWS:,} rows at a time."
            )
        return cls._make((view, rows, name))

    @property
    def groups(self) -> Any:
        return self.array.shape[0]

    def end_of(self, group: nv.Scalar, otherwise: Index) -> nv.Scalar:
        """With no branch, so that a thread's loads are in flight together."""
        exists = (group >= 0) & (group < self.groups)
        return nv.where(exists, nv.i64(self.array.at(nv.u32(group)).load(mask=exists)), otherwise)

    def are_bad(self, start: nv.Scalar, end: nv.Scalar) -> nv.Scalar:
        return (start < 0) | (start > end) | (end > self.rows)


class Tile(NamedTuple):
    """An entry of the table. Those from `count` on are otherwise zeros."""

    #: The tile's first row. Those of its group are from `start` to `end`.
    row: nv.Scalar
    start: nv.Scalar
    end: nv.Scalar
    #: How many tiles the table has.
    count: nv.Scalar  # type: ignore[assignment]
    #: The rows past the last end are one more group.
    group: nv.Scalar
    #: The group's rows by the other ends, of which that last group has none.
    other_start: nv.Scalar
    other_end: nv.Scalar


class Order(Protocol):
    """A kernel's argument that sorts the table."""

    def place_of(self, tile: Tile, index: nv.Scalar) -> nv.Scalar:
        """Where the entry goes instead of `index`. A whole block calls it, a thread for each."""


class TileTable(NamedTuple):
    """The tiles, by default in the order of their rows. Each group starts a new one."""

    entries: Any

    @classmethod
    def of(
        cls,
        like: Array,
        ends: Ends,
        tile_rows: int | None,
        other: Ends | None = None,
        order: Order | None = None,
    ) -> TileTable:
        """With no `tile_rows` each group is one tile, even if it is empty."""
        if other is not None and other.groups != ends.groups:
            raise nv.ArgumentError(
                f"{ends.name} has {ends.groups} elements, and {other.name} has {other.groups}",
                "Give both one for each sequence.",
            )
        capacity = ends.groups + 1
        if tile_rows is not None:
            capacity = max(min((ends.rows + capacity * (tile_rows - 1)) // tile_rows, ends.rows), 1)
        entries = nv.view(nv.empty_like(like, (capacity, _FIELDS), nv.i32))
        height = None if tile_rows is None else np.uint32(tile_rows)
        write_tile_table[nv.ceil_div(capacity, TABLE_THREADS), TABLE_THREADS](
            entries, ends, other, height, order
        )
        return cls(entries)

    @property
    def capacity(self) -> Any:
        """The most tiles that any ends can give."""
        return self.entries.shape[0]

    def tile(self, index: Index) -> Tile:
        """In a kernel, after `follow_previous_kernel`."""
        entry = self.entries[nv.u32(index), :_FIELDS].load()
        fields = [entry[i] for i in range(len(Tile._fields))]
        for field in fields:
            nv.assume(field >= 0)
        return Tile(*fields)


# Left to itself, ptxas may spill to make room for more blocks than there are.
@nv.kernel(blocks_per_sm=1)
def write_tile_table(
    entries: nv.Tensor,
    ends: Ends,
    other: Ends | None,
    tile_rows: nv.Scalar | None,
    order: Order | None,
) -> None:
    """A thread writes one entry. Its block goes through all the groups, a thread for each."""
    thread = nv.i32(nv.thread_idx.x)
    index = nv.u32(nv.block_idx.x * TABLE_THREADS + thread)
    # For each of a pass's groups: the tiles before it, and its rows by both ends.
    first_tiles, bounds = nv.shared(TABLE_THREADS, nv.u32), nv.shared((TABLE_THREADS, 4), nv.i32)
    count, entry = nv.u32(0), nv.vector([0] * _FIELDS, nv.i32)
    bad_ends = bad_others = nv.i32(0)
    follow_previous_kernel()

    for first_group in nv.unroll(range(0, nv.i32(ends.groups) + 1, TABLE_THREADS), 1):
        group = first_group + thread
        start = ends.end_of(group - 1, nv.where(group > 0, ends.rows, 0))
        end = ends.end_of(group, ends.rows)
        other_start = other_end = nv.i64(0)
        if other is not None:
            other_start = other.end_of(group - 1, 0)
            other_end = other.end_of(group, other_start)
            bad_others += nv.sync_threads_count(other.are_bad(other_start, other_end))
        bad_ends += nv.sync_threads_count(ends.are_bad(start, end))

        if tile_rows is None:
            tiles = nv.u32(group <= ends.groups)
        else:
            tiles = nv.ceil_div(nv.u32(end - start), tile_rows)
        first_tiles[thread] = count + nv.block_scan(tiles, initial=0)
        bounds[thread] = nv.i32(nv.vector([start, end, other_start, other_end]))
        tiles = nv.block_reduce(tiles)
        nv.sync_threads()
        if count <= index < count + tiles:
            at = _last_at_most(first_tiles, index)
            start, end, other_start, other_end = bounds[at].load()
            skipped = 0 if tile_rows is None else nv.i32((index - first_tiles[at]) * tile_rows)
            fields = start + skipped, start, end, 0, first_group + at, other_start, other_end, 0
            entry = nv.i32(nv.vector(fields))
        count += tiles

    entry = nv.where(nv.arange(_FIELDS) == Tile._fields.index("count"), nv.i32(count), entry)
    place = index
    if order is not None:
        place = order.place_of(Tile(*entry[: len(Tile._fields)]), index)
    if place < entries.shape[0]:
        entries[place, :_FIELDS] = nv.where(bad_ends + bad_others > 0, 0, entry)
    if index == 0:
        assert bad_ends == 0, _out_of_order(ends.name)
        if other is not None:
            assert bad_others == 0, _out_of_order(other.name)


def _last_at_most(ascending: nv.Tensor, x: nv.Scalar) -> nv.Scalar:
    """A binary search, whose first element is known to qualify."""
    at = nv.u32(0)
    for bit in reversed(range(TABLE_THREADS.bit_length() - 1)):
        at = nv.where(ascending[at + 2**bit] <= x, at + 2**bit, at)
    return nv.i32(at)


def _out_of_order(name: str) -> str:
    return f"{name} decreases, is negative, or passes the last row"
