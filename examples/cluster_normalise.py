"""Scales each row to unit length. A cluster's blocks share a row, and read one another's sums."""

import numpy as np

import nvdsl as nv

BLOCKS, THREADS = 4, 128


@nv.kernel
def normalise(x: nv.Tensor) -> None:
    row = x[nv.cluster_idx.x]
    columns = range(nv.cluster_rank * THREADS + nv.thread_idx.x, len(row), BLOCKS * THREADS)
    squares = 0.0
    for i in columns:
        squares += row[i] ** 2
    squares = nv.block_reduce(squares)

    published = nv.shared(1, nv.f32)
    if nv.thread_idx.x == 0:
        published[0] = squares
    nv.sync_cluster()
    scale = nv.rsqrt(sum(nv.remote(published, block)[0] for block in range(BLOCKS)))
    for i in columns:
        row[i] *= scale
    # No block may exit while another can still read its shared memory.
    nv.sync_cluster()


def main() -> None:
    x = np.random.default_rng().standard_normal((6, 3001), np.float32)
    expected = x / np.linalg.norm(x, axis=1, keepdims=True)
    normalise.configure(grid=len(x) * BLOCKS, block=THREADS, cluster=BLOCKS)(x)
    np.testing.assert_allclose(x, expected, rtol=1e-5)
    print("normalised", x.shape)


if __name__ == "__main__":
    main()
