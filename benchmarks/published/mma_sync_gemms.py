"""GEMMs on `mma.sync`: two ladders of kernels that were written by hand, and pyptx's own."""

import importlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from benchmarks.published import pyptx_launches
from benchmarks.published.gemm_points import Design, Launch, Shape, gemm_point
from benchmarks.published.mma_sync_kernels import Gathered, Staged
from benchmarks.published.points import Family, Point, Source, Timing

_LEARN_CUDA = Source(
    "gau-nernst/learn-cuda", "02b_matmul_sm80/README.md", "1454f8b71499a68eacdbf44c08e36a7003d8ab99"
)
_MMA_MATMUL = Source("spatters/mma-matmul", "README.md", "ea1d41a3ed747049d85b0ee3ae424912224a10e3")

_SWIZZLED = Staged(dtype=bfloat16, side=128, depth=64, warps=(2, 2), blocks_per_sm=2)
_TWO_STAGES = replace(_SWIZZLED, b_matrices=4, loops="", stages=2)
#: Each design, and by the matrices' side its TFLOP/s on an A100 and on an RTX 5090.
_LEARN_CUDA_LADDER = {
    "v1": (replace(_SWIZZLED, rows="plain", is_async=False), {4096: (59.92, 140.66)}),
    "v2": (replace(_SWIZZLED, rows="plain"), {4096: (64.94, 152.91)}),
    "v3": (replace(_SWIZZLED, rows="padded"), {4096: (166.78, 160.47)}),
    "v4": (_SWIZZLED, {4096: (190.94, 177.42)}),
    "v5": (replace(_SWIZZLED, b_matrices=4), {4096: (160.42, 177.60)}),
    "v6": (_TWO_STAGES, {2048: (170.64, 155.02), 4096: (220.77, 177.66), 8192: (224.79, 165.28)}),
    "v6b": (
        replace(_TWO_STAGES, group=8),
        {2048: (168.09, 152.33), 4096: (220.66, 177.40), 8192: (240.05, 178.37)},
    ),
}
#: gpu-benches: a copy reaches 1,382 GB/s on the A100 with 40 GB, and 1,737 on that with 80.
_A100_40GB = 1382 / 1737

_PERMUTED = Staged(
    dtype=np.float16, side=64, depth=32, warps=(2, 4), blocks_per_sm=4, is_async=False, loops="mnk"
)
_THREE_STAGES = replace(_PERMUTED, is_async=True, loops="", stages=3, refills_late=True)
#: Each design with its TFLOP/s.
_MMA_MATMUL_LADDER: dict[str, tuple[Design, float]] = {
    "1.0": (Gathered(repeats=1, blocks_per_sm=6), 29.4),
    "1.1": (Gathered(repeats=2, blocks_per_sm=5), 57.3),
    "2.0": (replace(_PERMUTED, reloads=True, blocks_per_sm=5), 127.3),
    "2.1": (_PERMUTED, 133.4),
    "3.0": (_THREE_STAGES, 137.4),
    "3.1": (replace(_THREE_STAGES, side=128, blocks_per_sm=2), 153.6),
}


@dataclass(frozen=True)
class _Pyptx:
    """An example of that package, as it ships."""

    module: str
    builder: str
    dtype = bfloat16
    scales = None
    column_major = True
    blocks_per_sm = None
    small_shape: Shape = (128, 256, 256)

    def launch(self, a: nv.DeviceArray, b: nv.DeviceArray, c: nv.DeviceArray) -> Launch:
        module = importlib.import_module(f"pyptx.examples.ampere.{self.module}")
        kernel: Any = getattr(module, self.builder)(*c.shape, a.shape[1])
        (entry,) = nv.load_ptx(kernel.ptx()).values()
        return Launch(entry, (b, a, c), kernel.grid, kernel.block, None, kernel.smem)


def _learn_cuda(gpu: str, column: int, **differences: Any) -> list[Point]:
    points = []
    for name, (design, rates) in _LEARN_CUDA_LADDER.items():
        # Two stages fill a GeForce's shared memory.
        blocks = 1 if gpu == "rtx5090" and design.stages > 1 else design.blocks_per_sm
        for side, tflops in rates.items():
            point = gemm_point(
                *(f"learn-cuda {name}", replace(design, blocks_per_sm=blocks), (side, side, side)),
                *(tflops[column], Family.PIPELINED_GEMM, _LEARN_CUDA, gpu),
            )
            points.append(replace(point, timing=Timing.NEW_ARRAYS, **differences))
    return points


def _pyptx(name: str, design: _Pyptx, side: int, tflops: float) -> Point:
    point = gemm_point(
        *(f"pyptx {name}", design, (side, side, side), tflops, Family.PIPELINED_GEMM),
        *(pyptx_launches.AMPERE_SOURCE, "a100", np.float32),
    )
    return replace(point, rewrite=False, caveat=pyptx_launches.AMPERE_CAVEAT)


_FOUR_STAGES = _Pyptx("gemm_highperf_ampere", "build_gemm_highperf")

POINTS = [
    *_learn_cuda("a100", 0, dram_share=_A100_40GB, caveat="It was timed on an A100 with 40 GB."),
    _pyptx("2 stages", _Pyptx("gemm_pipelined", "build_gemm_pipelined"), 4096, 64),
    _pyptx("4 stages", _FOUR_STAGES, 2048, 108),
    _pyptx("4 stages", _FOUR_STAGES, 4096, 162),
    *(
        replace(
            gemm_point(
                *(f"mma-matmul {name}", design, (4096, 4096, 4096), tflops),
                *(Family.PIPELINED_GEMM, _MMA_MATMUL, "rtx4090", np.float32),
            ),
            timing=Timing.PROFILER,
            clock_mhz=2520,
        )
        for name, (design, tflops) in _MMA_MATMUL_LADDER.items()
    ),
    *_learn_cuda("rtx5090", 1, caveat="The card was limited to 400 W, of its usual 575."),
]
