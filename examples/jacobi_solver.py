"""Jacobi's method in a host program: the matrix goes in once, however many rounds it takes."""

import numpy as np

import nvdsl as nv


@nv.kernel
def sweep(a: nv.Tensor, b: nv.Tensor, old: nv.Tensor, new: nv.Tensor, change: nv.Tensor) -> None:
    row, product = nv.block_idx.x, 0.0
    for column in range(nv.lane_idx, len(old), 32):
        product += a[row, column] * old[column]
    step = (b[row] - nv.warp_reduce(product)) / a[row, row]
    if nv.lane_idx == 0:
        new[row] = old[row] + step
        nv.atomic_max(change, 0, abs(step))


@nv.host
def solve(a: nv.Tensor, b: nv.Tensor, x: nv.Tensor, tolerance: float) -> tuple[int, float]:
    """Improves `x`, and returns how many sweeps that took and how much the last ones changed."""
    other, change = nv.empty(len(x), x.dtype), nv.empty(1, x.dtype)
    sweeps = 0
    while True:
        change[0] = 0
        sweep[len(x), 32](a, b, x, other, change)
        sweep[len(x), 32](a, b, other, x, change)
        sweeps += 2
        # Reading an element waits for the device, and copies those eight bytes alone.
        if (largest := change[0]) < tolerance or sweeps >= 200:
            return sweeps, largest


def main() -> None:
    rng = np.random.default_rng()
    a, b = rng.standard_normal((48, 48)) + 60 * np.eye(48), rng.standard_normal(48)
    x = np.zeros(48)
    sweeps, change = solve(a, b, x, 1e-10)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-10)
    print(f"{sweeps} sweeps, the last changing {change:.1e}")


if __name__ == "__main__":
    main()
