"""The last step of an epilogue: from registers through shared memory to a TMA store."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.ops.common.types import Index

WARPGROUP = 128
#: The M tile of a warpgroup's accumulator, and the rows of it that each warp holds.
WARPGROUP_M, WARP_M = 64, 16


def output_map(
    out: nv.ArrayView, columns: int, rows: int = WARPGROUP_M, ragged: bool = False
) -> nv.TensorMap:
    """The map for a `TileWriter` of such fragments. Each warp holds a quarter of the rows."""
    outer = len(out.shape) - 2
    box = *[1] * outer, rows // 4, columns
    swizzle = math.gcd(128, columns * out.dtype.itemsize)
    return nv.TensorMap(out, box, swizzle, ragged_axis=outer if ragged else None)


@nv.func
def write_by_tma(
    out: nv.TensorMap,
    fragment: nv.Fragment,
    staging: nv.Tensor,
    row: Index,
    warp_row: Index,
    offset: tuple[Index, ...],
    end: Index | None = None,
) -> None:
    """Stages a fragment from `row`, and starts storing this warp's rows, from `warp_row`."""
    nv.wait_stores(reads_only=True)
    nv.sync_warp()
    fragment.store(staging, (row, 0))
    nv.fence_async_proxy()
    nv.sync_warp()
    if nv.elect_one():
        out.store(staging[warp_row : warp_row + out.box[-2]], offset, end=end)


class TileWriter:
    """For the consumer warpgroups, which follow the producer's warpgroup 0.

    Each warp stages and stores its own rows, so no warp waits for another.
    """

    def __init__(self, out: nv.TensorMap, consumers: int) -> None:
        self.columns, self.dtype = out.box[-1], out.dtype
        self._out, self._rows = out, 4 * out.box[-2]
        self._staging = nv.shared(
            (consumers * self._rows, self.columns), out.dtype, swizzle=out.swizzle
        )

    def write(
        self, fragment: nv.Fragment, offset: tuple[Index, ...], end: Index | None = None
    ) -> None:
        """Starts storing a warpgroup's fragment. TMA clips it at the edges, and at `end`."""
        *outer, row, column = offset
        group_row = (nv.warpgroup_idx - 1) * self._rows
        warp_row = nv.warp_idx % 4 * (self._rows // 4)
        place = *outer, row + warp_row, column
        rows = group_row, group_row + warp_row
        write_by_tma(self._out, fragment, self._staging, *rows, place, end)

    def finish(self) -> None:
        """Shared memory has to outlive the stores that read it."""
        nv.wait_stores(reads_only=True)
