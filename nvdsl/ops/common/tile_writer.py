"""The way out of a tensor-core kernel: registers, then shared memory, then TMA."""

from __future__ import annotations

from typing import Any

import nvdsl as nv

WARPGROUP = 128
#: The rows of a fragment that a warpgroup holds, and that each of its warps does.
BAND, WARP_ROWS = 64, 16


def output_map(out: nv.ArrayView, columns: int) -> nv.TensorMap:
    """The map for a `TileWriter` that takes fragments of so many columns."""
    return nv.TensorMap(out, (*[1] * (len(out.shape) - 2), WARP_ROWS, columns))


class TileWriter:
    """For the `consumers` warpgroups that follow a block's first.

    Each warp stages and sends its own rows, so no warp waits for another.
    """

    def __init__(self, out: nv.TensorMap, consumers: int) -> None:
        self.columns, self.dtype = out.box[-1], out.dtype
        self._out = out
        self._staging = nv.shared((consumers * BAND, self.columns), out.dtype, swizzle=128)

    @nv.func
    def write(self, fragment: nv.Fragment, corner: tuple[Any, ...]) -> None:
        """Starts storing a warpgroup's fragment. What lies past the array's edges is left out."""
        *outer, row, column = corner
        band, own = (nv.warpgroup_idx - 1) * BAND, nv.warp_idx % 4 * WARP_ROWS
        nv.wait_stores(reads_only=True)
        nv.sync_warp()
        fragment.store(self._staging, (band, 0))
        nv.fence_async_proxy()
        nv.sync_warp()
        if nv.elect_one():
            rows = self._staging[band + own : band + own + WARP_ROWS]
            self._out.store(rows, (*outer, row + own, column))

    def finish(self) -> None:
        """Shared memory has to outlive the stores that read it."""
        nv.wait_stores(reads_only=True)
