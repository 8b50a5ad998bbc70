"""Times the simulator, checks on, beside Triton's interpreter, and at ten times the size.

python -m benchmarks.simulator        (needs Triton and PyTorch; no GPU)
"""

import os

# Read when the libraries load. One thread each, so that neither side gains from more cores.
os.environ.update(NVDSL_DEVICE="sim", TRITON_INTERPRET="1", OMP_NUM_THREADS="1")

import time
import tracemalloc

import numpy as np
import torch
import triton
import triton.language as tl

import nvdsl as nv
from benchmarks.own_kernels import saxpy_kernel
from tutorials import ch5_warp_specialised_gemm as chapter5

REPEATS = 3
WIDTH = 1024
THREADS = 256


@nv.kernel
def softmax(x, y):
    row, columns = nv.block_idx.x, range(nv.thread_idx.x, x.shape[1], THREADS)
    top, total = -np.inf, 0.0
    for column in columns:
        top = nv.maximum(top, x[row, column])
    top = nv.block_reduce(top, "max")
    for column in columns:
        total += nv.fast_exp(x[row, column] - top)
    total = nv.block_reduce(total, "sum")
    for column in columns:
        y[row, column] = nv.fast_exp(x[row, column] - top) / total


@triton.jit
def triton_saxpy(alpha, x, y, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def triton_softmax(x, y, width):
    column = tl.arange(0, 1024)
    at, inside = tl.program_id(0) * width + column, column < width
    row = tl.load(x + at, inside, -float("inf"))
    weight = tl.exp(row - tl.max(row))
    tl.store(y + at, weight / tl.sum(weight), inside)


@triton.jit
def triton_gemm(a, b, c, n, k):
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)[None, :]
    total = tl.zeros((128, 256), tl.float32)
    for start in range(0, k, 64):
        step = start + tl.arange(0, 64)
        left, right = (
            tl.load(a + rows * k + step[None, :]),
            tl.load(b + step[:, None] * n + columns),
        )
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total)


# Each gives NumPy's answer, and two functions that compute it: ours and Triton's.


def saxpy_case(rng, scale):
    x, y = rng.standard_normal((2, scale << 20), np.float32)

    def ours():
        saxpy_kernel[len(x) // THREADS, THREADS](2.0, x, out := y.copy())
        return out

    def theirs():
        out = y.copy()
        triton_saxpy[len(x) // 1024,](2.0, *map(torch.from_numpy, (x, out)), len(x))
        return out

    return 2 * x + y, ours, theirs


def softmax_case(rng, scale):
    x = rng.standard_normal((1024 * scale, WIDTH), np.float32)

    def ours():
        softmax[len(x), THREADS](x, out := np.empty_like(x))
        return out

    def theirs():
        out = np.empty_like(x)
        triton_softmax[len(x),](*map(torch.from_numpy, (x, out)), WIDTH)
        return out

    return np.exp(x) / np.exp(x).sum(1, keepdims=True), ours, theirs


def gemm_case(rng, scale):
    a, b = (rng.integers(-3, 4, (rows, 512)).astype(np.float16) for rows in (512 * scale, 512))

    def theirs():
        out = np.empty(a.shape, np.float32)
        triton_gemm[len(a) // 128, 2](*map(torch.from_numpy, (a, b, out)), 512, 512)
        return out

    return a.astype(np.float32) @ b, lambda: chapter5.matmul(a, b), theirs


CASES = {
    "saxpy, 2^20": saxpy_case,
    "softmax, 1024 x 1024": softmax_case,
    "chapter 5, 512^3": gemm_case,
}


def seconds(run, want):
    """The least CPU time of a few runs, after one that compiles and is checked."""
    np.testing.assert_allclose(run(), want, rtol=1e-4, atol=1e-6)
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def peak_bytes(run):
    tracemalloc.start()
    run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main():
    print(f"NumPy {np.__version__}, Triton {triton.__version__}")
    print("| Kernel | Simulator | Triton's interpreter | Ratio | Time at 10x | Memory at 10x |")
    print("|---|---|---|---|---|---|")
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        (want, ours, theirs), (large_want, large, _) = case(rng, 1), case(rng, 10)
        own, peer = seconds(ours, want), seconds(theirs, want)
        time_growth = seconds(large, large_want) / own
        memory_growth = peak_bytes(large) / peak_bytes(ours)
        print(
            f"| {name} | {own:.3f} s | {peer:.3f} s | {own / peer:.2f}"
            f" | {time_growth:.1f}x | {memory_growth:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
