"""Two kernels on two streams: while one chunk is shifted and copied out, the next is squared."""

import numpy as np

import nvdsl as nv

CHUNKS, LENGTH, BLOCK = 4, 4096, 256


@nv.kernel
def square(x: nv.Tensor) -> None:
    x[nv.block_idx.x * BLOCK + nv.thread_idx.x] **= 2


@nv.kernel
def shift(x: nv.Tensor, amount: float) -> None:
    x[nv.block_idx.x * BLOCK + nv.thread_idx.x] += amount


def main() -> None:
    # Only copies of pinned memory run in the background.
    x, y = nv.pinned((CHUNKS, LENGTH), nv.f32), nv.pinned((CHUNKS, LENGTH), nv.f32)
    x[:] = np.random.default_rng().standard_normal(x.shape)
    on_device = nv.empty(x.shape, nv.f32)
    inbound, outbound = nv.Stream(), nv.Stream()

    for chunk in range(CHUNKS):
        part = on_device[chunk]
        part.copy_from(x[chunk], inbound)
        square.configure(grid=LENGTH // BLOCK, block=BLOCK, stream=inbound)(part)
        outbound.wait(inbound.record())
        shift.configure(grid=LENGTH // BLOCK, block=BLOCK, stream=outbound)(part, 1.0)
        part.copy_to(y[chunk], outbound)
    outbound.synchronize()

    np.testing.assert_array_equal(y, x * x + 1)
    print(CHUNKS, "chunks")


if __name__ == "__main__":
    main()
