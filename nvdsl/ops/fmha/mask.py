"""Which keys a query attends to: those that exist, and under a causal mask none past its own."""

from __future__ import annotations

import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.types import Index


class Mask(NamedTuple):
    """Main loops take the keys from last to first, so that only their first steps need it."""

    q_length: nv.Scalar
    kv_length: nv.Scalar
    causal: bool
    tile_kv: int

    @staticmethod
    def of(
        q: nv.Tensor | nv.TensorMap, k: nv.Tensor | nv.TensorMap, causal: bool, tile_kv: int
    ) -> Mask:
        return Mask(nv.i32(q.shape[2]), nv.i32(k.shape[2]), causal, tile_kv)

    @nv.func
    def last_key_tile(self, q_end: nv.Scalar) -> nv.Scalar:
        """The last tile of keys that any query before `q_end` attends to."""
        kv_end = min(q_end, self.q_length, self.kv_length) if self.causal else self.kv_length
        return nv.i32(nv.u32(max(kv_end - 1, 0)) // self.tile_kv)

    @nv.func
    def unmasked_tiles(self, first_query: nv.Scalar) -> nv.Scalar:
        """How many tiles of keys every query from `first_query` on attends to whole."""
        kv_end = min(first_query + 1, self.kv_length) if self.causal else self.kv_length
        return nv.i32(nv.u32(kv_end) // self.tile_kv)

    @nv.func
    def applied(self, scores: nv.Fragment, first_query: Index, key_tile: Index) -> nv.Fragment:
        end = self.kv_length - key_tile * self.tile_kv
        if self.causal:
            diagonal = scores.row_indices + (first_query + 1 - key_tile * self.tile_kv)
            scores = scores.mask_columns(min(end, diagonal), -math.inf)
        elif end < self.tile_kv:
            scores = scores.mask_columns(end, -math.inf)
        return scores


@nv.func
def kv_head_of(
    q: nv.Tensor | nv.TensorMap, k: nv.Tensor | nv.TensorMap, batch: nv.Scalar, head: nv.Scalar
) -> tuple[nv.Scalar, nv.Scalar]:
    """The batch and the head of the keys and values that a head of queries attends to."""
    return min(batch, nv.u32(k.shape[0]) - 1), head // (nv.u32(q.shape[1]) // nv.u32(k.shape[1]))
