"""What the host spends on a launch of a compiled kernel, beside Triton's for the same arguments.

    python -m benchmarks.launch_cost

It needs no GPU. Both launchers are the real ones, and call the stand-in driver of `tests/driver`,
which here returns at once. The tensors are PyTorch's own, on the CPU, made to answer as if they
were on GPU 0. The figures are medians of CPU time over interleaved rounds. Successive calls differ
in their numbers and arrays. The arrays come round again, as a caching allocator's addresses do,
except in the rows marked "never seen", where nvdsl remembers none of them.
"""

import argparse
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import nvdsl as nv
from nvdsl import ops
from nvdsl.runtime.launch import MAX_CACHE_ENTRIES
from tests.driver import model, stand_in

BOX = (64, 64)


@nv.kernel
def saxpy(alpha, x, y, n):
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    if i < n:
        y[i] += alpha * x[i]


@triton.jit
def triton_saxpy(alpha, x, y, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@nv.kernel
def scale_rows(x, weights, out, scale, rows, width: nv.Const[int]):
    row, column = nv.block_idx.x, nv.thread_idx.x
    if row < rows and column < width:
        out[row, column] = scale * x[row, column] * weights[column]


@triton.jit
def triton_scale_rows(x, weights, out, scale, rows, width: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, width)
    product = scale * tl.load(x + row * width + columns, row < rows) * tl.load(weights + columns)
    tl.store(out + row * width + columns, product, row < rows)


@nv.kernel
def add_tiles(a: nv.TensorMap, b: nv.TensorMap, c: nv.TensorMap):
    tile, loaded = nv.shared(a.tile), nv.mbarrier()
    if nv.thread_rank == 0:
        for phase, source in enumerate((a, b)):
            loaded.arrive(expect_bytes=a.tile.nbytes)
            source.load(tile, (0, 0), loaded)
            loaded.wait(phase=phase)
            c.store(tile, (0, 0), reduce="add" if phase else None)
            nv.wait_stores()


@triton.jit
def triton_add_tiles(a, b, c):
    c.store([0, 0], a.load([0, 0]) + b.load([0, 0]))


def pretend_to_have_a_gpu() -> model.Driver:
    library = stand_in.library()
    os.environ.update(NVDSL_DEVICE="cuda", TRITON_LIBCUDA_PATH=str(library.parent))
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    driver = model.connect(library)
    # Each stands for a function of PyTorch's in C++ that does as little.
    torch.Tensor.is_cuda, torch.Tensor.get_device = torch.Tensor.is_cpu, torch.Tensor.storage_offset
    torch._C._cuda_getCurrentRawStream = torch._C._cuda_getDevice = int
    torch.cuda._initialized, torch.cuda.get_device_capability = True, lambda _: (9, 0)

    from triton.backends.nvidia.driver import CudaDriver

    # The stand-in lacks some calls that Triton makes to load a kernel, though none of its launch.
    sys.setdlopenflags(os.RTLD_LAZY)
    theirs = CudaDriver()
    theirs.utils.load_binary = lambda *_: (1, 1, 32, 0, 1024)
    theirs.utils.unload_module = lambda _: None
    theirs.utils.get_device_properties = lambda _: {"max_shared_mem": 227 * 1024}
    triton.runtime.driver.set_active(theirs)
    return driver


def launch_vectors(kernel, grid, _, calls):
    for x, y, number in calls:
        kernel[grid](number, x, y, 1024)


def launch_rows(kernel, grid, _, calls):
    for x, weights, out, number in calls:
        kernel[grid](x, weights, out, number, 8, width=128)


def launch_tiles(kernel, grid, make_map, calls):
    for a, b, c, _ in calls:
        kernel[grid](make_map(a, BOX), make_map(b, BOX), make_map(c, BOX))


@triton.jit
def triton_attend(q, k, v, out):
    corner: tl.constexpr = [0, 0, 0, 0]
    out.store(corner, q.load(corner) + k.load(corner) + v.load(corner))


@triton.jit
def triton_softmax(x, out, stride, width, block: tl.constexpr):
    columns = tl.program_id(0) * stride + tl.arange(0, block)
    inside = tl.arange(0, block) < width
    values = tl.load(x + columns, inside, -float("inf")).to(tl.float32)
    tl.store(out + columns, tl.softmax(values), inside)


def call_matmul(calls):
    for a, b, out, _ in calls:
        ops.matmul(a, b, out=out)


def call_attention(calls):
    for q, k, v, out, _ in calls:
        ops.attention(q, k, v, out=out)


def launch_attend(calls):
    describe, box = TensorDescriptor.from_tensor, (1, 1, *BOX)
    for q, k, v, out, _ in calls:
        triton_attend[(8,)](
            describe(q, box), describe(k, box), describe(v, box), describe(out, box)
        )


def call_softmax(calls):
    for x, out, _ in calls:
        ops.softmax(x, out=out)


def launch_softmax(calls):
    for x, out, _ in calls:
        triton_softmax[(64,)](x, out, 64, 64, block=64)


def kernel_loops(loop, kernel, peer):
    return (
        functools.partial(loop, kernel, (8, 128), nv.TensorMap),
        functools.partial(loop, peer, (8,), TensorDescriptor.from_tensor),
    )


TILE_LOOPS = kernel_loops(launch_tiles, add_tiles, triton_add_tiles)
#: By name: the arrays' shapes, nvdsl's loop of calls, and Triton's. Against an op, Triton makes a
#: bare launch with the same arrays and as many descriptors.
CASES = {
    "2 vectors, 2 numbers": ([1024] * 2, *kernel_loops(launch_vectors, saxpy, triton_saxpy)),
    "3 arrays, 2 numbers, 1 constant": (
        [(8, 128), 128, (8, 128)],
        *kernel_loops(launch_rows, scale_rows, triton_scale_rows),
    ),
    "3 tensor maps, made at each call": ([BOX] * 3, *TILE_LOOPS),
    "ops.matmul": ([(256, 256)] * 3, call_matmul, TILE_LOOPS[1]),
    "ops.attention": ([(1, 1, *BOX)] * 4, call_attention, launch_attend),
    "ops.softmax": ([BOX] * 2, call_softmax, launch_softmax),
}


def timer(loop: Callable, make: Callable, shapes: list, sets: int) -> Callable[[int], float]:
    """A function that makes so many launches, and gives the microseconds that each took."""
    arrays = itertools.cycle([[make(shape) for shape in shapes] for _ in range(sets)])

    def microseconds(count: int) -> float:
        calls = [(*next(arrays), 1 / (call + 2)) for call in range(count)]
        start = time.process_time()
        loop(calls)
        return (time.process_time() - start) / count * 1e6

    return microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--calls", type=int, default=400, help="in each round")
    options = parser.parse_args()

    pretend_to_have_a_gpu().set_idle(True)
    tensor = functools.partial(torch.empty, dtype=torch.float16)
    kinds = {
        "PyTorch": (tensor, 16),
        "nvdsl": (functools.partial(nv.empty, dtype=nv.f16), 16),
        "never seen": (tensor, 2 * MAX_CACHE_ENTRIES),
    }
    print(f"{'arguments':<34}{'arrays of':<14}{'nvdsl, µs':>10}{'Triton, µs':>12}{'ratio':>7}")
    for kind, (make, sets) in kinds.items():
        for name, (shapes, loop, peer) in CASES.items():
            timers = timer(loop, make, shapes, sets), timer(peer, tensor, shapes, sets)
            _, *rounds = ([t(options.calls) for t in timers] for _ in range(1 + options.rounds))
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(mine / other for mine, other in rounds)
            print(f"{name:<34}{kind:<14}{ours:>10.2f}{theirs:>12.2f}{ratio:>7.2f}")


if __name__ == "__main__":
    main()
