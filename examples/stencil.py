"""A 3x3 stencil with clamped edges. Each block stages its tile and a halo in shared memory."""

import numpy as np

import nvdsl as nv

TILE = 16
Weights = tuple[tuple[float, ...], ...]


@nv.kernel
def convolve(image: nv.Tensor, out: nv.Tensor, weights: nv.Const[Weights]) -> None:
    height, width = image.shape
    top, left = nv.block_idx.y * TILE, nv.block_idx.x * TILE
    staged = nv.shared((TILE + 2, TILE + 2), image.dtype)
    for flat in range(nv.thread_rank, staged.size, TILE * TILE):
        i, j = divmod(flat, TILE + 2)
        staged[i, j] = image[
            min(max(top + i - 1, 0), height - 1), min(max(left + j - 1, 0), width - 1)
        ]
    nv.sync_threads()

    y, x = nv.thread_idx.y, nv.thread_idx.x
    total = 0.0
    # Loops over tuples unroll, and a weight of 0 costs nothing.
    for i, row in enumerate(weights):
        for j, weight in enumerate(row):
            if weight:
                total += weight * staged[y + i, x + j]
    if top + y < height and left + x < width:
        out[top + y, left + x] = total


def main() -> None:
    laplacian = (0, 1, 0), (1, -4, 1), (0, 1, 0)
    image = np.random.default_rng().random((70, 100), np.float32)
    out = np.empty_like(image)
    grid = nv.ceil_div(image.shape[1], TILE), nv.ceil_div(image.shape[0], TILE)
    convolve[grid, (TILE, TILE)](image, out, laplacian)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 1, "edge"), (3, 3))
    np.testing.assert_allclose(out, (windows * laplacian).sum(axis=(2, 3)), atol=1e-5)
    print("filtered", image.shape)


if __name__ == "__main__":
    main()
