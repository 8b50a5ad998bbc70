"""Quantises two matrices to nvfp4, and multiplies them on either Blackwell.

In nvfp4 every 16 numbers of a row are fp4, and share a scale of e4m3. The product has one spelling.
Only the sum's home differs: tensor memory on a B200, and registers on an RTX 5090.

With no Blackwell at hand, this runs on the simulator as each of the two.
"""

import os
from unittest import mock

import numpy as np

import nvdsl as nv

BLOCK, LARGEST_FP4 = 16, 6
TILE, TILE_K = 128, 256


@nv.kernel
def quantise(x, packed, scales):
    """A thread for each block. Its scale goes where tensor cores look for it."""
    row, block = divmod(nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x, x.shape[1] // BLOCK)
    if row < x.shape[0]:
        numbers = x[row, block * BLOCK : block * BLOCK + BLOCK].load()
        # At least e4m3's least value, so that a block of zeros does not divide by zero.
        scale = nv.saturate(max(abs(numbers).max() / LARGEST_FP4, 2**-9), nv.f8e4m3)
        packed[row, block * 8 : block * 8 + 8] = nv.pack_fp4(numbers / nv.f32(scale))
        scales[nv.scale_index(row, block)] = scale


@nv.kernel
def gemm(a: nv.TensorMap, scales_a: nv.TensorMap, b: nv.TensorMap, scales_b: nv.TensorMap, c):
    """c = a @ b.T. Warpgroup 0 has the sum, and warp 4 loads."""
    i, j, steps = nv.block_idx.x, nv.block_idx.y, nv.ceil_div(a.shape[1], TILE_K // 2)
    has_tensor_memory = nv.target().has("tcgen05")
    tiles = a.tile, scales_a.tile, b.tile, scales_b.tile
    ring = nv.pipeline(2, *tiles, consumer_warps=1 if has_tensor_memory else 4)
    if has_tensor_memory:
        acc, done = nv.tensor_memory((TILE, TILE)), nv.mbarrier()

    def product(tile_a, tile_sa, tile_b, tile_sb):
        return nv.scaled(tile_a, tile_sa) @ nv.scaled(tile_b, tile_sb).T

    if nv.warp_idx == 4:
        if nv.elect_one():
            for step in range(steps):
                with ring.produce() as (tile_a, tile_sa, tile_b, tile_sb, full):
                    a.load(tile_a, (i * TILE, step * a.box[1]), full)
                    b.load(tile_b, (j * TILE, step * b.box[1]), full)
                    scales_a.load(tile_sa, (i, step * scales_a.box[1], 0, 0), full)
                    scales_b.load(tile_sb, (j, step * scales_b.box[1], 0, 0), full)
    elif has_tensor_memory:
        if nv.warp_idx == 0 and nv.elect_one():
            for step in range(steps):
                with ring.consume() as slot:
                    acc.add(product(*slot), overwrite=step == 0)
            done.arrive_after_products()
        done.wait(0)
        for column in range(0, TILE, 32):
            acc[:, column : column + 32].load().store(c, (i * TILE, j * TILE + column))
    else:
        total = nv.accumulator((TILE, TILE))
        for _ in range(steps):
            with ring.consume() as slot:
                total += product(*slot)
        total.wait().store(c, (i * TILE, j * TILE))


def quantised(x):
    """The packed numbers, and the interleaved scales: an atom for every 128 rows by 4 blocks."""
    rows, blocks = x.shape[0], x.shape[1] // BLOCK
    packed = np.zeros((rows, x.shape[1] // 2), nv.f4e2m1x2)
    scales = np.zeros((nv.ceil_div(rows, 128), nv.ceil_div(blocks, 4), 2, 256), nv.f8e4m3)
    quantise[nv.ceil_div(rows * blocks, 256), 256](x, packed, scales)
    return packed, scales


def dequantised(packed, scales):
    numbers = nv.unpack_fp4(packed, nv.f64)
    rows, columns = np.indices(numbers.shape)
    return numbers * scales[nv.scale_index(rows, columns // BLOCK)].astype(np.float64)


def maps(packed, scales):
    atoms = 1, TILE_K // BLOCK // 4, 2, 256
    return nv.TensorMap(packed, (TILE, TILE_K // 2)), nv.TensorMap(scales, atoms, swizzle=None)


def run() -> None:
    m, n, k = 200, 136, 608
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((rows, k), np.float32) for rows in (m, n))
    a, b, c = quantised(x), quantised(y), np.zeros((m, n), np.float32)
    gemm[(nv.ceil_div(m, TILE), nv.ceil_div(n, TILE)), 160](*maps(*a), *maps(*b), c)

    np.testing.assert_allclose(c, dequantised(*a) @ dequantised(*b).T, rtol=1e-4, atol=1e-3)
    error = np.linalg.norm(c - x @ y.T) / np.linalg.norm(x @ y.T)
    assert error < 0.15
    print(f"{nv.device_info().name}: matches NumPy, and is {error:.0%} from the product in f32")


if __name__ == "__main__":
    if nv.Architecture.of(nv.device_info().compute_capability).has("fp4"):
        run()
    else:
        for gpu in "b200", "rtx5090":
            with mock.patch.dict(os.environ, NVDSL_DEVICE="sim", NVDSL_SIM_GPU=gpu):
                run()
