"""A published time, with what it takes to estimate the same work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

#: Launches kernels on arrays that are already there.
Work = Callable[[], object]


class _Label(str, Enum):
    __str__ = str.__str__


class Family(_Label):
    PIPELINED_GEMM = "pipelined-gemm"
    ATTENTION = "attention"
    MEMORY_BOUND = "memory-bound"
    SIMT_GEMM = "simt-gemm"


class Timing(_Label):
    """What the published time includes."""

    #: A pair of CUDA events around each call, with L2 flushed before it, as in Triton's do_bench.
    EVENTS = "events"
    #: A profiler's duration of the kernel, with a cold L2.
    PROFILER = "profiler"
    #: The mean of many calls in a stream or a graph. Each finds L2 as the last one left it.
    BACK_TO_BACK = "back to back"
    #: The same, but each call has arrays of its own, and so a cold L2.
    NEW_ARRAYS = "new arrays"


class Peak(Enum):
    """The unit whose rate bounds a kernel."""

    TENSOR_16_BIT = auto()
    FP32 = auto()


class DataSheet(NamedTuple):
    """NVIDIA's figures, for the roofline. They are kept apart from the model that it judges."""

    sms: int
    #: For each SM and cycle.
    flops: dict[Peak, int]
    dram_bytes_per_ms: float
    #: The baseline's rate: what a kernel that only streams is published to reach.
    streaming_bytes_per_ms: float


DATA_SHEETS = {
    # gpu-benches' copy.
    "a100": DataSheet(108, {Peak.TENSOR_16_BIT: 2048, Peak.FP32: 128}, 2.039e9, 1.74e9),
    # A straight line through Liger's times.
    "h100": DataSheet(132, {Peak.TENSOR_16_BIT: 4096, Peak.FP32: 256}, 3.35e9, 3.03e9),
    # The others' 89% of the data sheet.
    "b200": DataSheet(148, {Peak.TENSOR_16_BIT: 8192, Peak.FP32: 256}, 7.7e9, 6.85e9),
    "rtx4090": DataSheet(128, {Peak.TENSOR_16_BIT: 512, Peak.FP32: 256}, 1.008e9, 0.9e9),
    "rtx5090": DataSheet(170, {Peak.TENSOR_16_BIT: 512, Peak.FP32: 256}, 1.792e9, 1.6e9),
}


class Source(NamedTuple):
    """Who published a time: a GitHub repository, the file with the figure, and the commit."""

    repository: str
    file: str
    commit: str


@dataclass(frozen=True, kw_only=True)
class Point:
    #: The same for every size of one kernel, such as "fast.cu 7".
    kernel: str
    #: The same for all kernels that compute one thing at one size, such as "bf16 4096x4096x4096".
    problem: str
    family: Family
    #: As `nv.estimate` and NVDSL_SIM_GPU name it.
    gpu: str = "h100"
    source: Source
    #: Whether what is estimated is our own kernel of the published design, not the one timed.
    rewrite: bool
    published_ms: float
    timing: Timing
    #: Only where the source states it.
    clock_mhz: float | None = None
    #: Of the modelled GPU's DRAM bandwidth, if it was timed on a version with other memory.
    dram_share: float = 1
    #: For the roofline: what the problem needs, whatever the kernel does.
    flops: float
    peak: Peak
    compulsory_bytes: float
    #: Allocates `nv.empty` arrays of the published size.
    prepare: Callable[[], Work]
    #: Runs the kernel at a small size, and raises if it differs from NumPy. Once for each kernel.
    check: Callable[[], None]
    #: How what is estimated differs from what was timed.
    caveat: str = ""

    @property
    def name(self) -> str:
        return f"{self.kernel}, {self.problem}"

    @property
    def kernel_on_gpu(self) -> tuple[str, str]:
        return self.gpu, self.kernel


def fitted_kernels(points: Sequence[Point]) -> set[tuple[str, str]]:
    """The kernels on which the model's parameters may be fitted. All others are held out.

    They are the first, fourth, seventh and so on of each family on each GPU, with all their sizes.
    The rule and the kernels' order were fixed before any estimate, so a new kernel goes last.
    """
    fitted: set[tuple[str, str]] = set()
    for group in {(point.gpu, point.family) for point in points}:
        kernels = dict.fromkeys(x.kernel_on_gpu for x in points if (x.gpu, x.family) == group)
        fitted.update(list(kernels)[::3])
    return fitted
