"""gpu-benches' streaming kernels, in which each thread takes one f64, at three occupancies.

With few threads on an SM they time DRAM's latency and the start of a block.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

import nvdsl as nv
from benchmarks.published.points import Family, Peak, Point, Source, Timing, Work

_SOURCE = Source(
    "RRZE-HPC/gpu-benches", "gpu-stream/a100_80.txt", "1038c5d0d0f48cfe9912930d34eb2d8a31b72b9b"
)
_LENGTH = 2**28 + 2
#: Threads in a block. Shared memory that is not used leaves room for two blocks on an SM.
_BLOCKS, _SHARED_BYTES = (64, 256, 1024), 56 << 10


class _Stream(NamedTuple):
    #: Each takes three arrays, as functions of an offset from the thread's element.
    compute: Any
    #: The arrays that it goes through, and the elements that it leaves out at each end.
    arrays: int
    halo: int
    gb_per_s: tuple[int, int, int]
    stores: bool = True


def _three_points(b: Any, *_: Any) -> Any:
    return (b(-1) + b(1)) / 2 - b(0)


def _five_points(b: Any, *_: Any) -> Any:
    return (b(-2) + b(-1)) / 4 + (b(1) + b(2)) / 2 - b(0)


_STREAMS = {
    "read": _Stream(lambda b, c, d: b(0), 1, 0, (166, 615, 1776), stores=False),
    "fill": _Stream(lambda b, c, d: 0.25, 1, 0, (406, 1488, 1894)),
    "triad": _Stream(lambda b, c, d: b(0) * d(0) + c(0), 4, 0, (534, 1571, 1794)),
    "scale": _Stream(lambda b, c, d: b(0) * 1.5, 2, 0, (303, 1025, 1737)),
    "stencil of 3": _Stream(_three_points, 2, 1, (278, 961, 1702)),
    "stencil of 5": _Stream(_five_points, 2, 2, (273, 936, 1686)),
}


@nv.kernel
def _kernel(out: nv.Tensor, b: nv.Tensor, c: nv.Tensor, d: nv.Tensor, name: nv.Const[str]) -> None:
    stream, at = _STREAMS[name], nv.u32(nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x)
    if stream.halo <= at < out.shape[0] - stream.halo:
        value = stream.compute(*(lambda by, x=x: x[nv.u32(nv.i32(at) + by)] for x in (b, c, d)))
        if stream.stores:
            out[at] = value
        else:
            # The original tests its value too, for a store that never happens.
            nv.ptx("{ .reg .pred p; setp.gt.f64 p, $0, 1.0; @p trap; }", value)


def _work(name: str, block: int, *arrays: nv.DeviceArray) -> Work:
    grid = nv.ceil_div(arrays[0].size, block)
    launch = _kernel.configure(grid=grid, block=block, shared_bytes=_SHARED_BYTES)
    return partial(launch, *arrays, name)


def _prepare(name: str, block: int) -> Work:
    return _work(name, block, *(nv.empty(_LENGTH, np.float64) for _ in range(4)))


def _check(name: str) -> None:
    stream, inputs = _STREAMS[name], np.random.default_rng(0).normal(size=(3, 200))
    inside, out = np.arange(stream.halo, 200 - stream.halo), nv.zeros(200, np.float64)
    work = _work(name, 64, out, *map(nv.to_device, inputs))
    if not stream.stores:
        return np.testing.assert_raises_regex(nv.KernelError, "trap", work)
    work()
    expected = stream.compute(*(lambda by, x=x: x[inside + by] for x in inputs))
    np.testing.assert_allclose(out.numpy()[inside], expected, atol=1e-12)


POINTS = [
    Point(
        kernel=f"gpu-benches {name}",
        problem=f"float64 {name}, {2 * block} threads an SM",
        family=Family.MEMORY_BOUND,
        gpu="a100",
        source=_SOURCE,
        rewrite=True,
        published_ms=8 * stream.arrays * _LENGTH / gb_per_s / 1e6,
        timing=Timing.EVENTS,
        flops=_LENGTH,
        peak=Peak.FP32,
        compulsory_bytes=8 * stream.arrays * _LENGTH,
        prepare=partial(_prepare, name, block),
        check=partial(_check, name),
    )
    for name, stream in _STREAMS.items()
    for block, gb_per_s in zip(_BLOCKS, stream.gb_per_s, strict=True)
]
