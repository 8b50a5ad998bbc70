"""Chapter 2: TMA, and the mbarrier that says when a copy is done.

Hopper's tensor memory accelerator (TMA) moves a whole box of an array between global and shared
memory. One thread asks for the copy, and no thread computes an address. The copy runs on its own,
so the threads need a way to wait for it: an mbarrier, which counts both arrivals and bytes.
"""

import numpy as np

import nvdsl as nv

ROWS, COLUMNS = 8, 32


@nv.kernel
def saxpy(alpha, x: nv.TensorMap, y: nv.TensorMap):
    offset = nv.block_idx.y * ROWS, nv.block_idx.x * COLUMNS
    tile_x, tile_y = nv.shared(x.tile), nv.shared(y.tile)
    loaded = nv.mbarrier(arrivals=1)

    if nv.thread_rank == 0:
        # The barrier's phase completes with its one arrival and all these bytes. A box that
        # hangs over the array's edge is filled with zeros, and still counts in full.
        loaded.arrive(expect_bytes=x.tile.nbytes + y.tile.nbytes)
        x.load(tile_x, offset, loaded)
        y.load(tile_y, offset, loaded)

    loaded.wait(phase=0)
    row, column = nv.thread_idx.y, nv.thread_idx.x
    tile_y[row, column] += alpha * tile_x[row, column]

    # TMA reads shared memory through the async proxy, and threads write it through the generic one.
    # The fence orders each thread's write before TMA's reads, and the barrier waits for all the
    # threads. Leave either out, and the simulator reports a race.
    nv.fence_async_proxy()
    nv.sync_threads()

    if nv.thread_rank == 0:
        y.store(tile_y, offset)
        # Shared memory is freed when the block exits, so it must wait for the copy.
        nv.wait_stores()


def main() -> None:
    rng = np.random.default_rng()
    x = rng.standard_normal((250, 100), np.float32)
    y = rng.standard_normal((250, 100), np.float32)
    expected = y + np.float32(2.5) * x

    # A tensor map tells TMA the array's layout and the box that one copy moves.
    map_x, map_y = (nv.TensorMap(array, box=(ROWS, COLUMNS), swizzle=None) for array in (x, y))
    grid = nv.ceil_div(y.shape[1], COLUMNS), nv.ceil_div(y.shape[0], ROWS)
    saxpy[grid, (COLUMNS, ROWS)](2.5, map_x, map_y)

    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)
    print("ch2: matches NumPy")


if __name__ == "__main__":
    main()
