"""Chapter 6: Blackwell, where one thread drives the tensor cores.

In chapter 5 the sum was in the consumers' registers, so the tensor cores idled while those stored
it. On a B200 it is in tensor memory, and no thread holds it. That leaves three roles:

- One thread starts the copies, as before.
- One thread issues the products. It never waits for them: at the end of `consume`, it asks the
  tensor cores to release the stage when they are done with it.
- A warpgroup, the epilogue, reads the finished sum and stores it. There are two accumulators, in a
  pipeline of their own, so the next tile's products run meanwhile.

Two blocks make a pair, and share a tile of 256 x 256. Each loads half of A and half of B, and keeps
half of the sum. The first, the leader, issues products that run on both SMs and read both halves of
B. So each SM loads a third less than in chapter 5 for the same work.

There is still one block in the grid for each tile, but few of them start. A running pair cancels
the launch of a waiting one and does its work, with pipelines that stay full. That is work stealing.
"""

import os

import numpy as np

import nvdsl as nv

# One block's share of the sum.
TILE_M, TILE_N, TILE_K = 128, 256, 64
THREADS = 2 * 128


@nv.kernel
def gemm(a: nv.TensorMap, b: nv.TensorMap, c, stages: nv.Const[int] = 6):
    steps = max(nv.ceil_div(a.shape[1], TILE_K), 1)
    pipeline = nv.pipeline(stages, a.tile, b.tile, pair=True)
    accumulators = nv.accumulator_pipeline(2, (TILE_M, TILE_N), nv.f32, pair=True)
    # Every role goes through the same blocks at its own pace: this one, and then those it steals.
    blocks = nv.work_queue()

    if nv.warp_idx == 0 and nv.elect_one():
        for block in blocks:
            m, n = block.x * TILE_M, block.y * TILE_N + nv.cluster_rank * TILE_N // 2
            for step in range(steps):
                # Both blocks' bytes count at the leader's `full`.
                with pipeline.produce() as (tile_a, tile_b, full):
                    a.load(tile_a, (m, step * TILE_K), full)
                    b.load(tile_b, (step * TILE_K, n), full)
    elif nv.warp_idx == 1 and nv.cluster_rank == 0 and nv.elect_one():
        for _ in blocks:
            with accumulators.produce() as acc:
                for step in range(steps):
                    with pipeline.consume() as (tile_a, tile_b):
                        # `acc += tile_a @ tile_b`, but for the first, which replaces the old sum.
                        acc.add(tile_a @ tile_b, overwrite=step == 0)
    elif nv.warpgroup_idx == 1:
        for block in blocks:
            with accumulators.consume() as acc:
                for column in range(0, TILE_N, 64):
                    # In this layout four threads share a row, so their stores fill whole sectors.
                    part = acc[:, column : column + 64].load("16x256b")
                    part.store(c, (block.x * TILE_M, block.y * TILE_N + column))


def arguments(a, b, c):
    return nv.TensorMap(a, box=(TILE_M, TILE_K)), nv.TensorMap(b, box=(TILE_K, TILE_N // 2)), c


def launch(a, b, c, stages=6):
    grid = 2 * nv.ceil_div(c.shape[0], 2 * TILE_M), nv.ceil_div(c.shape[1], TILE_N)
    gemm.configure(grid=grid, block=THREADS, cluster=2)(*arguments(a, b, c), stages)


def with_aligned_rows(matrix):
    """The same matrix, with each row starting on 16 bytes, as TMA needs."""
    padding = -matrix.shape[1] % (16 // matrix.itemsize)
    return np.ascontiguousarray(np.pad(matrix, [(0, 0), (0, padding)]))[:, : matrix.shape[1]]


def matmul(a, b, stages=6):
    c = np.zeros((a.shape[0], b.shape[1]), np.float32)
    launch(with_aligned_rows(a), with_aligned_rows(b), c, stages)
    return c


def main() -> None:
    if not nv.Architecture.of(nv.device_info().compute_capability).has("tcgen05"):
        os.environ.update(NVDSL_DEVICE="sim", NVDSL_SIM_GPU="b200")

    rng = np.random.default_rng()
    for m, n, k in (512, 512, 512), (333, 517, 201):
        a = rng.standard_normal((m, k)).astype(np.float16)
        b = rng.standard_normal((k, n)).astype(np.float16)
        np.testing.assert_allclose(matmul(a, b), a.astype(np.float64) @ b, rtol=1e-3, atol=1e-2)
        print(f"{m} x {n} x {k} is right")
    print("ch6: matches NumPy")

    # The tensor cores now idle only at the kernel's start and end. `nv.ops.matmul` is this kernel
    # with stores by TMA, and with its tiles in an order that shares more of L2.
    large = [nv.empty((4096, 4096), dtype) for dtype in (nv.f16, nv.f16, nv.f32)]
    print(nv.estimate(lambda: launch(*large)))


if __name__ == "__main__":
    main()
