"""Chapter 1: arrays, and the host program that is written for you.

A kernel reads only device memory, and a NumPy array lives on the host. In CUDA C++ you would
allocate, copy in, launch, wait, copy back and free. nvdsl emits those steps as MLIR beside the
kernel, and that MLIR is what runs. This chapter prints it.
"""

import re

import numpy as np

import nvdsl as nv

BLOCK = (32, 8)


@nv.kernel
def saxpy(alpha, x, y):
    # Neighbouring threads differ in .x, so .x takes the columns: a warp's loads then
    # coalesce into one run of memory, not 32 scattered words.
    column = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    row = nv.block_idx.y * nv.block_dim.y + nv.thread_idx.y

    # Shapes are run-time values, so one compile serves every size. Take this test away, and the
    # simulator names the line and the thread that steps past the edge.
    if row < y.shape[0] and column < y.shape[1]:
        y[row, column] += alpha * x[row, column]


def main() -> None:
    rng = np.random.default_rng()
    x = rng.standard_normal((250, 100), np.float32)
    y = rng.standard_normal((250, 100), np.float32)
    expected = y + np.float32(2.5) * x

    grid = nv.ceil_div(y.shape[1], BLOCK[0]), nv.ceil_div(y.shape[0], BLOCK[1])
    saxpy[grid, BLOCK](2.5, x, y)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)

    # `compile` needs no device. Beside .mlir it has .ptx, .sass and .resources.
    mlir = saxpy.compile(2.5, x, y, block=BLOCK).mlir
    print(
        "The host program's gpu ops. Both arrays go in, and only y, which is written, comes back."
    )
    for line in re.findall(r".*gpu\.(?:alloc|memcpy|launch_func|wait|dealloc).*", mlir):
        print(line.partition(" : ")[0])
    print("ch1: matches NumPy")


if __name__ == "__main__":
    main()
