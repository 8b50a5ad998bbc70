"""wgmma GEMMs, good and bad: Gluon's tutorial on persistence, fast.cu's steps and h100_gemm's."""

from dataclasses import replace

from benchmarks.published.gemm_points import H100_GEMM_SCALES, Design, fast_cu, gemm_point
from benchmarks.published.points import Family, Source
from benchmarks.published.wgmma_specialised import Specialised
from benchmarks.published.wgmma_unspecialised import Multistage, SingleStage

GLUON = Source(
    "triton-lang/triton",
    "python/tutorials/gluon/07-persistence.py",
    "aa1310dfc7145130d9bc17c879bd464c35613e90",
)
_H100_GEMM = Source(
    "HamzaElshafie/h100_gemm", "README.md", "3788686e92e35735f5a8a58b96a59cdc1e6594bf"
)
KS = (512, 1024, 2048, 4096, 8192, 16384)

#: TFLOP/s at M = N = 8192 and the last of `KS`, or at all. The tutorial names no Hopper model.
#: It times two kernels twice at the longest K, and the other figures are 673.67 and 661.11.
_GLUON_TFLOPS = {
    Multistage(depth=128, stages=2): (489.26,),
    Multistage(depth=64, stages=3): (491.74, 554.24, 573.87, 609.36, 629.44, 653.79),
    Multistage(depth=64, stages=4): (669.16,),
    Multistage(depth=128, stages=2, persistent=True): (502.84,),
    Multistage(depth=64, stages=3, persistent=True): (
        485.01,
        575.02,
        594.72,
        630.10,
        646.22,
        660.29,
    ),
    Multistage(depth=64, stages=4, persistent=True): (658.84,),
    Multistage(depth=64, stages=3, persistent=True, overlapped=True): (
        539.88,
        602.52,
        625.91,
        640.48,
        661.57,
        670.00,
    ),
}

_SMALL_TILES = SingleStage(side=64, blocks_per_sm=8)
# The originals reserve their tiles twice.
_LARGE_TILES = SingleStage(side=128, blocks_per_sm=2, spare_shared_bytes=32 * 1024)
_WIDE_TILES = Specialised(tile_n=256, consumers=2, stages=3, lockstep=True)
_CLUSTERS = replace(_WIDE_TILES, lockstep=False, order="patches", cluster=2)
#: By their numbers, with TFLOP/s at M = N = K = 4096.
_FAST_CU: dict[int, tuple[Design, float]] = {
    2: (_SMALL_TILES, 317),
    3: (_LARGE_TILES, 423),
    4: (Specialised(tile_n=128, consumers=1, stages=5, lockstep=True), 498),
    # Some quotations give 610.
    5: (_WIDE_TILES, 631),
    6: (replace(_WIDE_TILES, order="patches"), 660),
    7: (replace(_CLUSTERS, cluster=1), 704),
    8: (_CLUSTERS, 734),
    9: (replace(_CLUSTERS, epilogue="write through"), 747),
    10: (replace(_CLUSTERS, epilogue="tma"), 758),
    11: (replace(_CLUSTERS, epilogue="tma", order="hilbert"), 764),
}

#: With TFLOP/s at M = N = K = 8192: see simt_gemms.py.
_H100_GEMM_KERNELS: dict[str, tuple[Design, float]] = {
    "wgmma": (replace(_SMALL_TILES, scales=H100_GEMM_SCALES), 280.4),
    "wgmma shapes": (
        replace(_LARGE_TILES, blocks_per_sm=3, scales=H100_GEMM_SCALES, sums_in_local_memory=True),
        407.7,
    ),
    "producer-consumer": (replace(_WIDE_TILES, epilogue="staged", scales=H100_GEMM_SCALES), 463.9),
}


def _gluon_name(design: Multistage) -> str:
    kind = "overlapped" if design.overlapped else "persistent" if design.persistent else "pipelined"
    return f"Gluon {kind}, {design.stages} stages of {design.depth}"


_FAMILY = Family.PIPELINED_GEMM
POINTS = [
    *(
        gemm_point(_gluon_name(design), design, (8192, 8192, k), tflops, _FAMILY, GLUON)
        for design, rates in _GLUON_TFLOPS.items()
        for k, tflops in zip(KS[-len(rates) :], rates, strict=True)
    ),
    *(
        gemm_point(f"fast.cu {n}", design, (4096, 4096, 4096), tflops, _FAMILY, fast_cu(n))
        for n, (design, tflops) in _FAST_CU.items()
    ),
    *(
        gemm_point(f"h100_gemm {name}", design, (8192, 8192, 8192), tflops, _FAMILY, _H100_GEMM)
        for name, (design, tflops) in _H100_GEMM_KERNELS.items()
    ),
]
