"""What the kernels on mma.sync share: a block's tile, divided among its warps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import nvdsl as nv
from nvdsl.ops.common.tile_writer import WARP_M, write_by_tma
from nvdsl.ops.common.types import Index
from nvdsl.ops.gemm import promotion
from nvdsl.ops.gemm.epilogue import Epilogue

#: The K of one mma.sync.
STEP_BYTES = 32

Matrix = TypeVar("Matrix", nv.Tensor, nv.Scaled)


class Tiling(NamedTuple):
    """A configuration. Stored tuning results hold these fields, in order."""

    tile_m: int
    tile_n: int
    tile_k_bytes: int
    warps_m: int
    warps_n: int
    stages: int
    #: The blocks that share a tile's K, and add up through a workspace.
    k_slices: int = 1

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile_m // self.warps_m, self.tile_n // self.warps_n

    def subtile_columns(self, itemsize: int, row_bytes: int) -> int:
        return math.gcd(self.warp_shape[1], row_bytes // itemsize)


class WarpTile:
    """One warp's rows and columns of the block's tile."""

    def __init__(self, config: Tiling) -> None:
        self._warp, self._warps = nv.warp_idx % config.warps, config.warps
        self.shape = rows, columns = config.warp_shape
        self.row = self._warp // config.warps_n * rows
        self.column = self._warp % config.warps_n * columns

    def accumulator(self) -> nv.Accumulator:
        return nv.accumulator(self.shape, scope="warp")

    def operands(self, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        """Its parts of the block's tiles, which are (M, K) and (N, K), ready for `@`."""
        rows, columns = self.shape
        return a[self.row : self.row + rows], b[self.column : self.column + columns].T

    def read_scales(self, tiles: Sequence[nv.Tensor]) -> promotion.Factors:
        return promotion.read_scales(tiles, (self.row, self.column), self.shape, "warp")

    def promoted(
        self, total: nv.Accumulator, part: nv.Accumulator, factors: promotion.Factors
    ) -> nv.Accumulator:
        return nv.accumulator(total.wait() + promotion.scaled(part.wait(), factors))

    def staging(self, shape: tuple[int, int], dtype: nv.DType) -> nv.Tensor:
        """The shared memory through which this warp stores, an epilogue subtile at a time."""
        swizzle = shape[1] * dtype.itemsize
        return nv.shared(shape, dtype, swizzle=swizzle, stages=self._warps)[self._warp]

    @nv.func
    def store(
        self,
        acc: nv.Fragment,
        staging: nv.Tensor,
        out: nv.Tensor | nv.TensorMap,
        epilogue: Epilogue | None,
        offset: tuple[Index, Index, Index],
        m_end: Index | None = None,
    ) -> None:
        """A lane holds pairs of columns. By way of `staging`, whole rows are stored together."""
        (batch, m, n), (rows, columns) = offset, staging.shape
        m, n = nv.i32(m + self.row), nv.i32(n + self.column)
        for j in nv.unroll(range(0, self.shape[1], columns)):
            for i in nv.unroll(range(0, self.shape[0], WARP_M)):
                part = acc[i : i + WARP_M, j : j + columns]
                part = epilogue.of_fragment(part, batch, m + i, n + j) if epilogue else part
                if isinstance(out, nv.Tensor):
                    part.store(staging, (i % rows, 0))
                    if (i + WARP_M) % rows == 0:
                        _copy_out(out[nv.u32(batch), :m_end], staging, m + i // rows * rows, n + j)
                else:
                    write_by_tma(out, part, staging, 0, 0, (batch, m + i, n + j), m_end)


@nv.func
def _copy_out(out: nv.Tensor, staging: nv.Tensor, m: Index, n: Index) -> None:
    """A loop, since the code for an edge is long."""
    rows, columns = staging.shape
    nv.sync_warp()
    for i in nv.unroll(range(0, rows, WARP_M), 1):
        row, column = nv.i64(nv.u32(m)) + i, nv.i64(nv.u32(n))
        place = out[row : row + WARP_M, column : column + columns]
        nv.copy(place, staging[i : i + WARP_M], scope="warp", wait=False)
    nv.sync_warp()
