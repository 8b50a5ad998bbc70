"""A tensor-core GEMM for sm_80 and later: cp.async fills a ring, and four warps run mma.sync.

K and N must be multiples of 8, so that every row starts on 16 bytes.
"""

import numpy as np

import nvdsl as nv

TILE, TILE_K, STAGES, THREADS = 128, 32, 3, 128
CHUNK = 8


@nv.func
def start_copy(tile: nv.Tensor, matrix: nv.Tensor, top: int, left: int) -> None:
    """Fills `tile` from a corner of `matrix`, with zeros past its edges."""
    chunks_in_row = tile.shape[1] // CHUNK
    for first in nv.unroll(range(0, tile.size // CHUNK, THREADS)):
        row, chunk = divmod(first + nv.thread_idx.x, chunks_in_row)
        column, at = chunk * CHUNK, left + chunk * CHUNK
        count = matrix.shape[1] - at if top + row < matrix.shape[0] else 0
        nv.copy_async(
            tile[row, column : column + CHUNK], matrix[top + row, at : at + CHUNK], count=count
        )


@nv.kernel
def gemm(a: nv.Tensor, b: nv.Tensor, c: nv.Tensor) -> None:
    m, n = nv.block_idx.x * TILE, nv.block_idx.y * TILE
    tiles_a = nv.shared((TILE, TILE_K), a.dtype, swizzle=64, stages=STAGES)
    tiles_b = nv.shared((TILE_K, TILE), b.dtype, swizzle=128, stages=STAGES)
    steps = nv.ceil_div(a.shape[1], TILE_K)

    def start_step(step: int) -> None:
        if step < steps:
            start_copy(tiles_a[step % STAGES], a, m, step * TILE_K)
            start_copy(tiles_b[step % STAGES], b, step * TILE_K, n)
        # An empty group keeps the count that `wait_copies` goes by.
        nv.commit_copies()

    for step in nv.unroll(range(STAGES - 1)):
        start_step(step)

    row, column = nv.warp_idx // 2 * 64, nv.warp_idx % 2 * 64
    acc = nv.accumulator((64, 64), nv.f32, scope="warp")
    for step in range(steps):
        nv.wait_copies(STAGES - 2)
        nv.sync_threads()
        start_step(step + STAGES - 1)
        stage = step % STAGES
        acc += tiles_a[stage, row : row + 64] @ tiles_b[stage, :, column : column + 64]
    acc.wait().store(c, (m + row, n + column))


def main() -> None:
    rng = np.random.default_rng()
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((200, 136), (136, 168)))
    c = np.zeros((200, 168), np.float32)
    gemm[(nv.ceil_div(c.shape[0], TILE), nv.ceil_div(c.shape[1], TILE)), THREADS](a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
    print(gemm.compile(a, b, c, block=THREADS, arch="sm_80"))


if __name__ == "__main__":
    main()
