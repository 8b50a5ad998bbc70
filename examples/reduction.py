"""The sum of an array: each thread gathers a part, each block reduces, and one atomic adds it."""

import numpy as np

import nvdsl as nv


@nv.kernel
def total(x: nv.Tensor, out: nv.Tensor) -> None:
    first = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    partial = 0.0
    for i in range(first, x.shape[0], nv.grid_dim.x * nv.block_dim.x):
        partial += x[i]
    partial = nv.block_reduce(partial, "sum")
    if nv.thread_idx.x == 0:
        nv.atomic_add(out, 0, partial)


def main() -> None:
    x = np.random.default_rng().random(100_003, np.float32)
    out = np.zeros(1, np.float32)
    total[nv.device_info().sm_count, 256](x, out)
    np.testing.assert_allclose(out[0], x.sum(dtype=np.float64), rtol=1e-5)
    print("sum:", out[0])


if __name__ == "__main__":
    main()
