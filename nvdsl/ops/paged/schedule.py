"""Which keys a block of `paged_attention` reads, in the manner of Stream-K.

A unit is one sequence and one group of heads. All the units' tiles of keys lie end to end, and each
block takes an equal share, so uneven lengths cost nothing. A unit that crosses from one share to
the next is split. Every warp works all this out from the lengths, so nothing is planned beforehand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.types import Index

WARP = 32


class Unit(NamedTuple):
    sequence: nv.Scalar
    group: nv.Scalar
    #: Where its first tile lies among all the tiles.
    start: nv.Scalar


class Part(NamedTuple):
    """The tiles of a unit that lie in one share."""

    sequence: nv.Scalar
    group: nv.Scalar
    first_key: nv.Scalar
    tiles: nv.Scalar
    length: nv.Scalar
    starts_unit: nv.Scalar
    is_whole: nv.Scalar


class Schedule(NamedTuple):
    lengths: nv.Tensor
    #: The most keys that a row of the table can hold.
    capacity: nv.u32
    window: nv.u32
    #: The units of a sequence.
    groups: nv.u32
    #: In tiles. Less would spend more on partial results than it gains.
    least_share: nv.u32
    tile_kv: nv.Const[int]
    #: The type that can count all the tiles.
    position: nv.Const[nv.DType]

    def keys(self, sequence: Index) -> tuple[nv.Scalar, nv.Scalar]:
        """The first key that a sequence's query sees, and the end. A bad length is clamped."""
        end = nv.u32(nv.minimum(nv.maximum(self.lengths[sequence], 0), nv.i32(self.capacity)))
        return end - nv.minimum(end, self.window), end

    def tiles(self, sequence: Index) -> nv.Scalar:
        """An empty sequence has one, all masked, which gives its zeros."""
        first, end = self.keys(sequence)
        return nv.maximum(nv.ceil_div(end - first, self.tile_kv), 1)

    @nv.func
    def check(self, sequence: Index) -> None:
        length = self.lengths[sequence]
        assert length >= 0, "lengths has a negative entry"
        assert length <= self.capacity, "lengths has an entry past the pages of block_table's row"

    @nv.func
    def shares(self) -> Shares:
        """Every lane of the warp calls it."""
        batch = nv.u32(len(self.lengths))
        runs = self.runs(nv.u32(0), batch, self.position(0))
        total = nv.shuffle(runs.end, WARP - 1) * self.groups
        size = max(nv.ceil_div(total, nv.u32(nv.grid_dim.x)), self.least_share)
        return Shares(self, runs, total, size)

    @nv.func
    def runs(self, first: nv.Scalar, last: nv.Scalar, before: nv.Scalar) -> Run:
        """Cuts the sequences from `first` up to `last` into a run for each lane."""
        step = nv.ceil_div(last - first, WARP)
        first = min(first + nv.u32(nv.lane_idx) * step, last)
        last, tiles = min(first + step, last), self.position(0)
        for sequence in nv.unroll(range(first, last), 4):
            tiles += self.tiles(sequence)
        # A "sum" would be 64 bits wide.
        end = before + nv.warp_scan(tiles, operator.add)
        return Run(first, last, end - tiles, end)


class Run(NamedTuple):
    """Consecutive sequences, and the place of their tiles if each sequence had only one unit."""

    first: nv.Scalar
    last: nv.Scalar
    start: nv.Scalar
    end: nv.Scalar


class Shares(NamedTuple):
    schedule: Schedule
    runs: Run
    total: nv.Scalar
    size: nv.Scalar

    def of_block(self) -> tuple[nv.Scalar, nv.Scalar]:
        """This block's first tile and its end. With none, the end is no later than the first."""
        start = nv.u32(nv.block_idx.x) * self.size
        return start, nv.minimum(start + self.size, self.total)

    @nv.func
    def unit_at(self, tile: nv.Scalar) -> Unit:
        """A search in which each round narrows the sequences down to one lane's run."""
        groups = self.schedule.groups

        def holder(runs: Run) -> Run:
            return Run(*nv.shuffle(runs, nv.popcount(nv.ballot(runs.end * groups <= tile))))

        run = holder(self.runs)
        while run.last - run.first > 1:
            run = holder(self.schedule.runs(run.first, run.last, run.start))
        tiles = run.end - run.start
        group = (tile - run.start * groups) // tiles
        return Unit(run.first, nv.u32(group), run.start * groups + group * tiles)

    @nv.func
    def for_each_part(self, action: Callable[[Part], None]) -> None:
        """Calls `action` with each unit's part in this block's share."""
        at, end = self.of_block()
        if at < end:
            sequence, group, start = self.unit_at(at)
            skipped, left = nv.u32(at - start), end - at
            while left > 0:
                first, length = self.schedule.keys(sequence)
                whole = self.schedule.tiles(sequence)
                tiles = nv.u32(min(whole - skipped, left))
                first += skipped * self.schedule.tile_kv
                action(Part(sequence, group, first, tiles, length, skipped == 0, tiles == whole))
                skipped, left, group = nv.u32(0), left - tiles, group + 1
                if group == self.schedule.groups:
                    sequence, group = sequence + 1, nv.u32(0)
