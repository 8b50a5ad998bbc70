"""A tensor-core GEMM for sm_80 and later: four warps fill a ring with cp.async, and run mma.sync.

Any size works. The copies fill with zeros what lies past an edge, and the store leaves it out.
Rows that do not start on 16 bytes take ordinary loads in place of cp.async, and are slower.
"""

import numpy as np

import nvdsl as nv

TILE, TILE_K, STAGES, THREADS = 128, 32, 3, 128


@nv.kernel
def gemm(a: nv.Tensor, b: nv.Tensor, c: nv.Tensor) -> None:
    m, n = nv.block_idx.x * TILE, nv.block_idx.y * TILE
    tiles = nv.Tile((TILE, TILE_K), a.dtype, 64), nv.Tile((TILE_K, TILE), b.dtype, 128)
    ring = nv.pipeline(STAGES, *tiles, producer_threads=THREADS)

    def fetch(k: int) -> None:
        if k < a.shape[1]:
            with ring.produce() as (tile_a, tile_b, _):
                nv.copy(tile_a, a[m : m + TILE, k : k + TILE_K], wait=False)
                nv.copy(tile_b, b[k : k + TILE_K, n : n + TILE], wait=False)

    for stage in nv.unroll(range(STAGES - 1)):
        fetch(stage * TILE_K)

    row, column = nv.warp_idx // 2 * 64, nv.warp_idx % 2 * 64
    acc = nv.accumulator((64, 64), nv.f32, scope="warp")
    for k in range(0, a.shape[1], TILE_K):
        fetch(k + (STAGES - 1) * TILE_K)
        with ring.consume() as (tile_a, tile_b):
            acc += tile_a[row : row + 64] @ tile_b[:, column : column + 64]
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
