"""A sparse matrix in CSR form times a vector, with one warp to a row."""

from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv

WARPS = 4


class Csr(NamedTuple):
    row_starts: Any
    columns: Any
    values: Any


@nv.kernel
def matvec(matrix: Csr, x: nv.Tensor, y: nv.Tensor) -> None:
    row = nv.block_idx.x * WARPS + nv.warp_idx
    if row >= len(y):
        return
    total = 0.0
    for entry in range(matrix.row_starts[row] + nv.lane_idx, matrix.row_starts[row + 1], 32):
        total += matrix.values[entry] * x[matrix.columns[entry]]
    total = nv.warp_reduce(total)
    if nv.lane_idx == 0:
        y[row] = total


def main() -> None:
    rng = np.random.default_rng()
    dense = rng.standard_normal((301, 500)) * (rng.random((301, 500)) < 0.1)
    rows, columns = dense.nonzero()
    # An unsigned index is never negative, which saves the wrap-around test on each.
    starts = np.searchsorted(rows, np.arange(302))
    matrix = Csr(starts.astype(np.uint32), columns.astype(np.uint32), dense[rows, columns])
    x, y = rng.standard_normal(500), np.empty(301)
    matvec[nv.ceil_div(len(y), WARPS), 32 * WARPS](matrix, x, y)
    np.testing.assert_allclose(y, dense @ x, atol=1e-12)
    print(len(rows), "entries")


if __name__ == "__main__":
    main()
