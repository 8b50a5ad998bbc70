"""The partial results of split units, and the kernel that merges them in a fixed order."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.ops.common.dependent_launch import follow_previous_kernel
from nvdsl.ops.common.types import Array, Index
from nvdsl.ops.fmha.softmax import LOWEST, bias_for, capped, normaliser_for
from nvdsl.ops.paged.schedule import WARP, Part, Schedule

#: Where the output starts in a row of the workspace: after one sector.
_OUTPUT = 8
#: The columns that a thread merges, and the parts that it loads at once.
_VECTOR, _PARTS = 4, 4


def heads_of(q: nv.Tensor, group: nv.Scalar, heads: int) -> tuple[nv.Scalar, nv.Scalar]:
    """A unit's KV head, and its first head among those that share it. A unit has up to `heads`."""
    kv_head, index = divmod(group, nv.ceil_div(nv.u32(q.shape[2]), heads))
    return kv_head, index * heads


def workspace(like: Array, blocks: int, heads: int, width: int) -> nv.ArrayView:
    """A block has two slots: 0 for a part that continues a unit, and 1 for one that starts it.

    A head's row there has the row max and the row sum, then the output, not yet normalised.
    """
    return nv.view(nv.empty_like(like, (blocks, 2, heads, _OUTPUT + width), nv.f32))


def store_part(
    partials: nv.Tensor,
    part: Part,
    head: Index,
    o: nv.Fragment,
    row_max: nv.Fragment,
    row_sum: nv.Fragment,
) -> None:
    slot = partials[nv.block_idx.x, nv.u32(part.starts_unit)]
    nv.assume(slot.shape[1] == _OUTPUT + o.shape[1])
    row_max.store(slot, (head, 0))
    row_sum.store(slot, (head, 1))
    o.store(slot, (head, _OUTPUT))


def block_for(heads: int, width: int) -> tuple[int, int]:
    """Few threads, since every warp has to search the lengths, but no long loop for any."""
    warps = min(nv.ceil_div(heads * width, 2 * _PARTS * _VECTOR * WARP), 8)
    return WARP << (warps - 1).bit_length(), 2


class _State(NamedTuple):
    row_max: nv.Scalar
    row_sum: nv.Scalar
    o: nv.Vector


# Left to itself, ptxas may spill to make room for more blocks than there are.
@nv.kernel(blocks_per_sm=1)
def combine(
    out: nv.Tensor, partials: nv.Tensor, schedule: Schedule, scale: nv.f32, heads: nv.Const[int]
) -> None:
    """A row of threads for each slot. Those of a unit's parts share out its columns."""
    follow_previous_kernel()
    shares, starts_unit = schedule.shares(), nv.thread_idx.y == 1
    at, end = shares.of_block()
    if at >= end:
        return
    sequence, group, start = shares.unit_at(end - 1 if starts_unit else at)
    first, last = (nv.u32(x // shares.size) for x in (start, start + schedule.tiles(sequence) - 1))
    if first == last or starts_unit != (first == nv.block_idx.x):
        return

    def merged(*states: _State) -> _State:
        """With the online softmax's own offsets, whose rounding then cancels."""
        row_max = states[0].row_max
        for state in states[1:]:
            row_max = nv.fmax(row_max, state.row_max)
        row_scale, bias = capped(scale, row_max), bias_for(out.dtype)
        offset = nv.fma(row_max, row_scale, bias)
        weights = [nv.fast_exp2(nv.fma(x.row_max, row_scale, bias) - offset) for x in states]
        terms = [(x.row_sum * w, x.o * w) for x, w in zip(states, weights, strict=True)]
        return _State(row_max, *(sum(each[1:], each[0]) for each in zip(*terms, strict=True)))

    def loaded(block: nv.Scalar, head: nv.Scalar, column: nv.Scalar) -> _State:
        """Clamped rather than skipped, so that all of a thread's loads are in flight together."""
        row, exists = partials[nv.minimum(block, last), nv.u32(block == first), head], block <= last
        row_max, row_sum = row[:2].load()
        o = row[_OUTPUT + column : _OUTPUT + column + _VECTOR].load()
        return _State(row_max, nv.where(exists, row_sum, 0), nv.where(exists, o, 0))

    kv_head, first_head = heads_of(out, group, heads)
    result = out[sequence, kv_head, first_head:][:heads]
    parts, vectors = last - first + 1, nv.ceil_div(nv.u32(out.shape[3]), _VECTOR)
    # The more parts there are, the more lanes share a vector, so that few loads follow one another.
    lane_bits = nv.u32(min(32 - nv.leading_zeros((parts - 1) // _PARTS), 5))
    lanes, items = nv.u32(1) << lane_bits, nv.u32(len(result)) * vectors
    threads = nv.block_dim.x
    warp = (nv.u32(nv.block_idx.x) - first) * threads + nv.u32(nv.thread_idx.x) // WARP * WARP
    while warp >> lane_bits < items:
        item, lane = (warp + nv.u32(nv.lane_idx)) >> lane_bits, nv.u32(nv.lane_idx) & (lanes - 1)
        head, vector = divmod(item, vectors)
        column = vector * _VECTOR
        state = _State(nv.f32(LOWEST), nv.f32(0), nv.vector([0] * _VECTOR, nv.f32))
        block = first + lane
        while item < items and block <= last:
            state = merged(state, *(loaded(block + i * lanes, head, column) for i in range(_PARTS)))
            block += _PARTS * lanes
        for bit in range(lane_bits):
            state = merged(state, _State(*nv.shuffle_xor(state, 1 << bit)))
        if item < items and lane == 0:
            o = state.o * normaliser_for(state.row_sum)
            result[head, column : column + _VECTOR].store(o, clip=True)
        warp += parts * threads
