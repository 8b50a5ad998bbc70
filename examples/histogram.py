"""A histogram of bytes. Each block counts in shared memory, where atomics are cheap."""

import numpy as np

import nvdsl as nv

BINS = 256


@nv.kernel
def histogram(data: nv.Tensor, counts: nv.Tensor) -> None:
    own, thread = nv.shared(BINS, nv.u32), nv.thread_idx.x
    own[thread] = 0
    nv.sync_threads()
    for i in range(nv.block_idx.x * BINS + thread, len(data), nv.grid_dim.x * BINS):
        nv.atomic_add(own, data[i], 1, scope="block")
    nv.sync_threads()
    nv.atomic_add(counts, thread, own[thread])


def main() -> None:
    data = np.random.default_rng().integers(BINS, size=50_000, dtype=np.uint8)
    counts = np.zeros(BINS, np.uint32)
    histogram[16, BINS](data, counts)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=BINS))
    print("commonest byte:", counts.argmax())


if __name__ == "__main__":
    main()
