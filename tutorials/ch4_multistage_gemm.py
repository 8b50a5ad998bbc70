"""Chapter 4: a multistage pipeline, so that copies and MMAs overlap.

A GEMM's main loop steps through K, one pair of tiles at a time. With one buffer the tensor cores
would stand idle during every copy. With a ring buffer of `stages`, TMA fills the later ones while
the tensor cores read the earliest.

Each stage has an mbarrier, which is used again on every lap of the ring. A barrier's phase tells
the laps apart: step `k` uses stage `k % stages`, and waits for that barrier's phase `k // stages`.
"""

import numpy as np

import nvdsl as nv

TILE_M, TILE_N, TILE_K = 128, 128, 64


@nv.kernel
def gemm(a: nv.TensorMap, b: nv.TensorMap, c, stages: nv.Const[int]):
    # `stages` is a compile-time value: it sizes shared memory, and each one compiles anew.
    assert stages >= 2, "one stage is being read while another is being filled"
    m, n = nv.block_idx.x * TILE_M, nv.block_idx.y * TILE_N
    steps = nv.ceil_div(a.shape[1], TILE_K)
    tiles_a = nv.shared(a.tile, stages=stages)
    tiles_b = nv.shared(b.tile, stages=stages)
    full = nv.mbarriers(stages)

    def start_loading(step):
        if nv.thread_rank == 0 and step < steps:
            stage = step % stages
            full[stage].arrive(expect_bytes=a.tile.nbytes + b.tile.nbytes)
            a.load(tiles_a[stage], (m, step * TILE_K), full[stage])
            b.load(tiles_b[stage], (step * TILE_K, n), full[stage])

    for step in nv.unroll(range(stages - 1)):
        start_loading(step)

    acc = nv.accumulator((TILE_M, TILE_N), nv.f32)
    for step in range(steps):
        stage, phase = step % stages, step // stages
        full[stage].wait(phase)
        acc += tiles_a[stage] @ tiles_b[stage]

        # The stage to refill is the one that the previous step read. Wait for that step's
        # products, in every warp, and leave this step's running.
        nv.wait_products(pending=1)
        nv.sync_threads()
        start_loading(step + stages - 1)

    acc.wait().store(c, (m, n))


def arguments(a, b, c):
    return nv.TensorMap(a, box=(TILE_M, TILE_K)), nv.TensorMap(b, box=(TILE_K, TILE_N)), c


def main() -> None:
    m, n, k = 512, 256, 1024
    rng = np.random.default_rng()
    a = rng.standard_normal((m, k)).astype(np.float16)
    b = rng.standard_normal((k, n)).astype(np.float16)

    for stages in 2, 5:
        c = np.zeros((m, n), np.float32)
        gemm[(m // TILE_M, n // TILE_N), 128](*arguments(a, b, c), stages=stages)
        np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=1e-3, atol=1e-2)
        print(f"{stages} stages:", gemm.compile(*arguments(a, b, c), stages=stages, block=128))
    print("ch4: matches NumPy")

    # An estimate runs no kernel, so it can take a real size, and arrays with nothing in them.
    # The limit is now L2: tiles of 128 x 128 ask for more bytes than it can deliver, and more
    # stages cannot mend that. Chapter 5's wider tile needs a quarter fewer for the same product.
    size = 4096
    operands = (nv.empty((size, size), dtype) for dtype in (nv.f16, nv.f16, nv.f32))
    large, grid = arguments(*operands), (size // TILE_M, size // TILE_N)
    print(nv.estimate(lambda: gemm[grid, 128](*large, stages=3)))


if __name__ == "__main__":
    main()
