"""GEMMs on the B200: pyptx's own, learn-cuda's steps, and Gluon's tutorial on persistence."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from benchmarks.published import pyptx_launches
from benchmarks.published.gemm_points import Design, gemm_point
from benchmarks.published.mma_sync_kernels import Staged
from benchmarks.published.pipelined_gemms import GLUON, KS
from benchmarks.published.points import Family, Peak, Point, Source, Timing, Work
from benchmarks.published.tcgen05_gemms import InStep, Pipelined, Specialised

_LEARN_CUDA = Source(
    "gau-nernst/learn-cuda",
    "02e_matmul_sm100/README.md",
    "1454f8b71499a68eacdbf44c08e36a7003d8ab99",
)
_point = partial(gemm_point, family=Family.PIPELINED_GEMM, gpu="b200")

_PYPTX_SHAPES = (2048,) * 3, (4096,) * 3, (4096, 8192, 8192), (8192, 4096, 8192), (8192,) * 3
_PYPTX_TFLOPS = {
    ("1SM", "build_gemm"): (645, 1194, 1240, 1315, 1240),
    ("2SM", "build_gemm_2sm"): (649, 1168, 1268, 1230, 1046),
}

_MMA_SYNC = Staged(
    dtype=bfloat16,
    side=128,
    depth=64,
    warps=(2, 2),
    blocks_per_sm=2,
    b_matrices=4,
    loops="",
    stages=3,
)
_NARROW = InStep(depth=256, stages=1, swizzle=16, one_box=False)
_PAIRED = Specialised(stages=7, pair=True)
_WIDE_STORES = replace(_PAIRED, blocks=128, store_width=16)
#: By their names, with TFLOP/s on squares. v7c is v7b with a cache hint on its stores.
_LEARN_CUDA_TFLOPS: dict[str, tuple[Design, dict[int, float]]] = {
    "v0": (_MMA_SYNC, {4096: 409.06}),
    "v1a": (_NARROW, {4096: 255.73}),
    "v1b": (replace(_NARROW, one_box=True), {4096: 254.37}),
    "v2a": (InStep(depth=256, stages=1, one_box=False), {4096: 699.39}),
    "v2b": (InStep(depth=256, stages=1), {4096: 721.02}),
    "v3": (InStep(depth=128, stages=2), {4096: 914.42}),
    "v4": (Specialised(tile_n=128, stages=7), {4096: 1053.61}),
    "v5": (_PAIRED, {4096: 1169.65}),
    "v6": (replace(_PAIRED, blocks=148), {4096: 1273.32}),
    "v7a": (replace(_WIDE_STORES, blocks=148), {2048: 930.34, 4096: 1293.38, 8192: 1283.26}),
    "v7b": (_WIDE_STORES, {2048: 930.19, 4096: 1316.16, 8192: 1238.74}),
    "v7c": (_WIDE_STORES, {2048: 955.32, 4096: 1326.11, 8192: 1246.06}),
}

_NO_MODEL = "The tutorial names no Blackwell model."
#: With four warps, at M = N = 8192 and the last of `KS`, or at all.
#: It times the last kernel twice at the longest K, and the other figure is 1175.70.
_GLUON_TFLOPS = {
    Pipelined(depth=128, stages=2): (735.96,),
    Pipelined(depth=64, stages=3): (1054.00,),
    Pipelined(depth=64, stages=4): (615.86, 997.16, 1152.74, 1164.05, 1160.93, 1185.62),
}


def _with_barriers(ptx: str) -> str:
    """As they ship, one warp frees tensor memory while the others may still read it."""
    wait = "tcgen05.wait::ld.sync.aligned;"
    return ptx.replace(wait, f"{wait} barrier.cluster.arrive; barrier.cluster.wait;")


def _pyptx_point(kernel: str, builder: str, sizes: tuple[int, ...], tflops: float) -> Point:
    """`sizes` are M, N and K, after the number of groups if it has those. B is K-major."""
    *groups, m, n, k = sizes
    count = math.prod(groups)

    def prepare() -> Work:
        inputs = (nv.empty((count * rows, k), bfloat16) for rows in (m, n))
        return pyptx_launches.example(builder, sizes, *inputs)

    def check() -> None:
        # With more steps than stages, the 1SM kernels refill a stage that an MMA may still read.
        a, b = np.random.default_rng(0).integers(-1, 2, (2, count, 256, 128)).astype(np.float32)
        inputs = (nv.to_device(x.reshape(-1, 128).astype(bfloat16)) for x in (a, b))
        small = *groups, 256, 256, 128
        result = np.asarray(
            pyptx_launches.example(builder, small, *inputs, repair=_with_barriers)()
        )
        np.testing.assert_array_equal(result.reshape(count, 256, 256), a @ b.transpose(0, 2, 1))

    return Point(
        kernel=f"pyptx {kernel}",
        problem=f"bf16 to f32 {'x'.join(map(str, sizes))}",
        family=Family.PIPELINED_GEMM,
        gpu="b200",
        source=pyptx_launches.SOURCE,
        rewrite=False,
        published_ms=2 * math.prod(sizes) / tflops / 1e9,
        timing=Timing.BACK_TO_BACK,
        flops=2 * math.prod(sizes),
        peak=Peak.TENSOR_16_BIT,
        compulsory_bytes=count * (2 * (m + n) * k + 4 * m * n),
        prepare=prepare,
        check=check,
    )


POINTS = [
    *(
        _pyptx_point(kernel, f"gemm_highperf_blackwell.{builder}", shape, tflops)
        for (kernel, builder), rates in _PYPTX_TFLOPS.items()
        for shape, tflops in zip(_PYPTX_SHAPES, rates, strict=True)
    ),
    *(
        replace(
            _point(f"learn-cuda {name}", design, (side,) * 3, tflops, source=_LEARN_CUDA),
            timing=Timing.NEW_ARRAYS,
        )
        for name, (design, rates) in _LEARN_CUDA_TFLOPS.items()
        for side, tflops in rates.items()
    ),
    # Its smaller sizes take no longer than its launch from Python does.
    _pyptx_point("grouped", "grouped_gemm.build_grouped_gemm", (4, 2048, 256, 2048), 401.0),
    *(
        replace(_point(name, design, (8192, 8192, k), tflops, source=GLUON), caveat=_NO_MODEL)
        for design, rates in _GLUON_TFLOPS.items()
        for name in [f"Gluon pipelined, {design.stages} stages of {design.depth}"]
        for k, tflops in zip(KS[-len(rates) :], rates, strict=True)
    ),
]
