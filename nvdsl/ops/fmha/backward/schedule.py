"""The work of the backward pass: tiles of keys, and for each the tiles of queries that see it.

A tile of keys sums its dK and dV over all the heads and batches that share it, so they need no
atomics. If that leaves too few tiles for the GPU, those heads and batches are split into parts.

Many tiles of keys add to one tile of dQ. To be deterministic they take turns, in ascending order.
A block's tile is then its ticket from a counter, so it only waits for blocks that are already
running, in whatever order the GPU starts them. All go through the queries from last to first, so
a block stays one addition behind its predecessor under any mask.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.ops.common.ends import TileTable
from nvdsl.ops.common.types import Index, Shape
from nvdsl.ops.fmha.backward.config import Config, Form
from nvdsl.ops.fmha.mask import Mask, Masking
from nvdsl.ops.fmha.tile_scheduler import FastDivmod

#: In rounds of resident blocks: the work that is worth splitting up to, and that the tail holds.
_SPLIT_ROUNDS, _TAIL_ROUNDS = 2, 3


class QueryTiles(NamedTuple):
    """The tiles of queries. Each has a slot in the workspaces, and lies within one sequence."""

    heads: nv.u32
    length: nv.i32
    per_head: nv.u32
    #: None unless sequences are packed. Then the preprocess kernel notes each one's first tile.
    table: TileTable | None
    first_tiles: Any

    def slot(self, batch: nv.Scalar, head: nv.Scalar, tile: nv.Scalar) -> nv.Scalar:
        return (batch * self.heads + head) * self.per_head + tile

    def place(self, slot: nv.Scalar, tile_q: int) -> tuple[nv.Scalar, ...]:
        """A slot's batch, head and first row, and the end of its sequence."""
        rest, tile = divmod(slot, self.per_head)
        if self.table is None:
            return *divmod(rest, self.heads), nv.i32(tile * tile_q), self.length
        entry = self.table.tile(tile)
        return nv.u32(0), rest, entry.row, entry.end

    @nv.func
    def note_first_tile(self, slot: nv.Scalar) -> None:
        if self.table is not None and slot < self.per_head:
            entry = self.table.tile(slot)
            if entry.row == entry.start < entry.end:
                self.first_tiles[entry.group] = slot


class Sharers(NamedTuple):
    """The heads, or the batches, of queries that share one of keys, and their split into parts."""

    size: nv.u32
    per_part: nv.u32
    parts: FastDivmod

    @classmethod
    def of(cls, count: int, most_parts: int) -> Sharers:
        per_part = nv.ceil_div(count, max(most_parts, 1))
        return cls._make((count, per_part, FastDivmod.by(nv.ceil_div(count, per_part))))

    def span(self, shared: nv.Scalar, part: nv.Scalar) -> tuple[nv.Scalar, nv.Scalar]:
        first = part * self.per_part
        end = nv.minimum(first + self.per_part, self.size)
        return shared * self.size + first, shared * self.size + end


class Schedule(NamedTuple):
    """A unit is a head of keys, or one part of its sharers. Neighbouring tiles are of one unit, and
    share Q, dO and dQ in L2. The last units form a tail, whose tiles go longest first.
    """

    tiles: nv.u32
    masking: Masking
    queries: QueryTiles
    kv_length: nv.i32
    #: None unless sequences are packed.
    table: TileTable | None
    tiles_per_unit: FastDivmod
    first_tail_unit: nv.u32
    tail_units: FastDivmod
    kv_heads: FastDivmod
    kv_batches: FastDivmod
    heads: Sharers
    batches: Sharers
    #: For each slot, how many of its sequence's keys have added to it. Then the next ticket.
    turns: Any

    @classmethod
    def of(
        cls,
        q: Shape,
        k: Shape,
        masking: Masking,
        queries: QueryTiles,
        table: TileTable | None,
        turns: nv.ArrayView,
        config: Config,
        sms: int,
    ) -> Schedule:
        per_unit = nv.ceil_div(k[2], config.tile_kv) if table is None else table.capacity
        resident = sms * config.blocks_per_sm
        parts = round(_SPLIT_ROUNDS * resident / (k[0] * k[1] * per_unit))
        batches = Sharers.of(q[0] // k[0], parts)
        heads = Sharers.of(q[1] // k[1], parts // batches.parts.divisor)
        units = k[0] * k[1] * batches.parts.divisor * heads.parts.divisor
        tail = min(nv.ceil_div(_TAIL_ROUNDS * resident, per_unit), units) if masking.causal else 1
        fields: dict[str, Any] = {
            "tiles": units * per_unit,
            "kv_length": k[2],
            "tiles_per_unit": FastDivmod.by(per_unit),
            "first_tail_unit": units - tail,
            "tail_units": FastDivmod.by(tail),
            "kv_heads": FastDivmod.by(k[1]),
            "kv_batches": FastDivmod.by(k[0]),
        }
        sharers: dict[str, Any] = {"heads": heads, "batches": batches}
        return cls(masking=masking, queries=queries, table=table, turns=turns, **fields, **sharers)

    @property
    def parts(self) -> Any:
        return self.batches.parts.divisor * self.heads.parts.divisor

    def take(self) -> nv.Scalar:
        """The next ticket, for one thread of a block. Those from `tiles` on have no tile."""
        return nv.atomic_add(self.turns, -1, 1)

    @nv.func
    def key_tile(self, index: Index, form: Form, config: Config) -> KeyTile:
        index = nv.u32(index)
        unit, tile = self.tiles_per_unit.divmod(index)
        if unit >= self.first_tail_unit:
            rank = index - self.first_tail_unit * self.tiles_per_unit.divisor
            tile, unit = self.tail_units.divmod(rank)
            unit += self.first_tail_unit
        out_batch, kv_head = self.kv_heads.divmod(unit)
        part, kv_batch = self.kv_batches.divmod(out_batch)
        batch_part, head_part = self.heads.parts.divmod(part)
        heads, batches = (
            self.heads.span(kv_head, head_part),
            self.batches.span(kv_batch, batch_part),
        )

        q_start: Index = 0
        first_tile: Index = 0
        if self.table is None:
            key = kv_row = nv.i32(tile * config.tile_kv)
            kv_length, kv_end, q_end = self.kv_length, self.kv_length, self.queries.length
        else:
            kv_row, kv_start, kv_end, _, sequence, q_start, q_end = self.table.tile(tile)
            key, kv_length = kv_row - kv_start, kv_end - kv_start
            first_tile = self.queries.first_tiles.at(sequence).load(mask=q_start < q_end)
        mask = self.masking.of(q_end - q_start, kv_length).T
        start, end = mask.seen_by_any(key, config.tile_kv)
        first, last = (nv.i32(nv.u32(x) // config.tile_q) for x in (start, max(end - 1, 0)))
        sharers = (heads[1] - heads[0]) * (batches[1] - batches[0])
        return KeyTile(
            kv_batch=kv_batch,
            kv_head=kv_head,
            kv_row=kv_row,
            kv_end=kv_end,
            out_batch=out_batch,
            q_start=q_start,
            q_end=q_end,
            steps=nv.where(start < end, (last + 1 - first) * nv.i32(sharers), 0),
            key=key,
            mask=mask,
            heads=heads,
            batches=batches,
            last_q_row=q_start + last * config.tile_q,
            first_tile=first_tile,
            queries=self.queries,
            turns=self.turns if form.deterministic else None,
            config=config,
        )


class Step(NamedTuple):
    """A tile of queries."""

    batch: nv.Scalar
    head: nv.Scalar
    q_row: nv.Scalar
    slot: nv.Scalar


class KeyTile(NamedTuple):
    """Rows count from the start of an array. If `kv_row` is not below `kv_end`, it is empty."""

    kv_batch: nv.Scalar
    kv_head: nv.Scalar
    kv_row: nv.Scalar
    kv_end: nv.Scalar
    #: Its batch in dK and dV, where each part has batches of its own.
    out_batch: nv.Scalar
    q_start: Index
    #: Rows of Q and dO from here on must load as zeros.
    q_end: nv.Scalar
    steps: nv.Scalar
    #: The first key's position in its sequence, whose mask has a row for each key.
    key: nv.Scalar
    mask: Mask
    #: The first and the end of those that share the keys.
    heads: tuple[nv.Scalar, nv.Scalar]
    batches: tuple[nv.Scalar, nv.Scalar]
    last_q_row: nv.Scalar
    first_tile: Index
    queries: QueryTiles
    turns: nv.Tensor | None
    config: Config

    def first_step(self) -> Step:
        return self._step(self.batches[0], self.heads[0], self.last_q_row)

    def after(self, at: Step) -> Step:
        """Heads change fastest, then batches, then rows."""
        heads_end = at.head + 1 == self.heads[1]
        batches_end = heads_end & (at.batch + 1 == self.batches[1])
        return self._step(
            nv.where(batches_end, self.batches[0], at.batch + nv.u32(heads_end)),
            nv.where(heads_end, self.heads[0], at.head + 1),
            nv.where(batches_end, at.q_row - self.config.tile_q, at.q_row),
        )

    def _step(self, batch: nv.Scalar, head: nv.Scalar, q_row: nv.Scalar) -> Step:
        tile = self.first_tile + nv.u32(q_row - self.q_start) // self.config.tile_q
        return Step(batch, head, q_row, self.queries.slot(batch, head, tile))

    def needs_mask(self, at: Step) -> nv.Scalar:
        tile_kv, query = self.config.tile_kv, at.q_row - self.q_start
        is_ragged = self.key + tile_kv > self.mask.rows
        return is_ragged | self.mask.cuts(self.key, tile_kv, query, self.config.tile_q)

    def visible_queries(self, at: Step, key: Any) -> tuple[Any, Any]:
        """The first and the end of the step's queries that see a key of this tile.

        Both count from their tile's start. Queries past the end need no mask.
        """
        lower, upper = self.mask.lower, self.mask.upper
        diagonal = key + (self.key - (at.q_row - self.q_start))
        end = self.config.tile_q if upper is None else diagonal + upper
        exists = key < self.mask.rows - self.key
        return 0 if lower is None else diagonal + lower, nv.where(exists, nv.i32(end), 0)

    @nv.func
    def wait_turn(self, at: Step) -> None:
        """One thread calls it before the step adds to dQ."""
        if self.turns is not None:
            tile_kv = self.config.tile_kv
            _, previous_end = self.mask.seen_by_any(self.key - tile_kv, tile_kv)
            if self.key > 0 and at.q_row - self.q_start < previous_end:
                while nv.atomic_load(self.turns, at.slot, order="acquire") != nv.u32(self.key):
                    pass

    def pass_turn(self, at: Step) -> None:
        """One thread calls it once the step's addition is complete."""
        if self.turns is not None:
            end = nv.u32(self.key + self.config.tile_kv)
            nv.atomic_store(self.turns, at.slot, end, order="release")
