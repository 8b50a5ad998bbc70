"""`a @ w.T` for int4 weights, two to a byte, with a scale for each group of 128. For sm_80 on.

Each warp dequantises its own rows of `w` in registers, already laid out as mma.sync takes them.
"""

import numpy as np

import nvdsl as nv

TILE_M, TILE_N, GROUP, WARPS = 32, 64, 128, 4
WARP_N, BYTES = TILE_N // WARPS, GROUP // 2


@nv.kernel
def int4_gemm(a, packed, scales, c):
    m, n, own = nv.block_idx.x * TILE_M, nv.block_idx.y * TILE_N, nv.warp_idx * WARP_N
    tile_a = nv.shared((TILE_M, GROUP), a.dtype, swizzle=128)
    tile_w = nv.shared((TILE_N, BYTES), nv.u8, swizzle=64)
    acc = nv.accumulator((TILE_M, WARP_N), scope="warp")
    for group in range(scales.shape[1]):
        k, byte = group * GROUP, group * BYTES
        nv.copy(tile_a, a[m : m + TILE_M, k : k + GROUP])
        nv.copy(tile_w, packed[n : n + TILE_N, byte : byte + BYTES])
        w = nv.fragment((WARP_N, GROUP), a.dtype, scope="warp")
        pairs = nv.load_fragment(tile_w[own : own + WARP_N], like=w[:, ::2])
        w[:, ::2], w[:, 1::2] = pairs & 15, pairs >> 4
        scale = nv.load_fragment(scales, (n + own, group), (WARP_N, 1), like=w)
        acc += tile_a @ ((w - 8) * scale).T
    acc.wait().store(c, (m, n + own))


def main() -> None:
    rng = np.random.default_rng()
    m, n, k = 40, 100, 3 * GROUP
    a, levels = rng.standard_normal((m, k)).astype(np.float16), rng.integers(0, 16, (n, k))
    packed = (levels[:, ::2] | levels[:, 1::2] << 4).astype(np.uint8)
    scales = rng.uniform(0.01, 0.1, (n, k // GROUP)).astype(np.float16)
    c = np.zeros((m, n), np.float32)
    int4_gemm[(nv.ceil_div(m, TILE_M), nv.ceil_div(n, TILE_N)), 32 * WARPS](a, packed, scales, c)
    w = (levels - 8).astype(np.float16) * scales.repeat(GROUP, axis=1)
    np.testing.assert_allclose(c, a.astype(np.float64) @ w.T, rtol=1e-4, atol=1e-4)
    print(int4_gemm.compile(a, packed, scales, c, block=32 * WARPS, arch="sm_80"))


if __name__ == "__main__":
    main()
