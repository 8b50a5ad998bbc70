"""Three transposes, for `nvdsl profile examples/slow_transposes.py` to tell apart."""

import numpy as np

import nvdsl as nv

TILE = 32


@nv.kernel
def naive(x: nv.Tensor, out: nv.Tensor) -> None:
    row = nv.block_idx.y * TILE + nv.thread_idx.y
    column = nv.block_idx.x * TILE + nv.thread_idx.x
    value = x[row, column]
    out[column, row] = value


@nv.kernel
def tiled(x: nv.Tensor, out: nv.Tensor, padding: nv.Const[int]) -> None:
    tile = nv.shared((TILE, TILE + padding), x.dtype)
    top, left = nv.block_idx.y * TILE, nv.block_idx.x * TILE
    i, j = nv.thread_idx.y, nv.thread_idx.x
    tile[i, j] = x[top + i, left + j]
    nv.sync_threads()
    out[left + i, top + j] = tile[j, i]


def main() -> None:
    x = np.random.default_rng().standard_normal((4 * TILE, 4 * TILE), np.float32)
    for kernel, options in (naive, {}), (tiled, {"padding": 0}), (tiled, {"padding": 1}):
        out = np.zeros_like(x)
        kernel[(4, 4), (TILE, TILE)](x, out, **options)
        np.testing.assert_array_equal(out, x.T)
    print("all three are right")


if __name__ == "__main__":
    main()
