"""A transpose through shared memory, so that both the reads and the writes are coalesced."""

import numpy as np

import nvdsl as nv

TILE, ROWS_AT_ONCE = 32, 8


@nv.kernel
def transpose(x: nv.Tensor, out: nv.Tensor) -> None:
    # With one more column, the elements of a column lie in 32 different banks.
    tile = nv.shared((TILE, TILE + 1), x.dtype)
    top, left, lane = nv.block_idx.y * TILE, nv.block_idx.x * TILE, nv.thread_idx.x
    for row in range(nv.thread_idx.y, TILE, ROWS_AT_ONCE):
        if top + row < x.shape[0] and left + lane < x.shape[1]:
            tile[row, lane] = x[top + row, left + lane]
    nv.sync_threads()
    for row in range(nv.thread_idx.y, TILE, ROWS_AT_ONCE):
        if left + row < out.shape[0] and top + lane < out.shape[1]:
            out[left + row, top + lane] = tile[lane, row]


def main() -> None:
    x = np.random.default_rng().standard_normal((150, 333), np.float32)
    out = np.empty(x.shape[::-1], x.dtype)
    grid = nv.ceil_div(x.shape[1], TILE), nv.ceil_div(x.shape[0], TILE)
    transpose[grid, (TILE, ROWS_AT_ONCE)](x, out)
    np.testing.assert_array_equal(out, x.T)
    print("transposed", x.shape)


if __name__ == "__main__":
    main()
