"""Makes a point of a GEMM's design and its published rate."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

import nvdsl as nv
from benchmarks.published.points import Family, Peak, Point, Source, Timing, Work

#: M, N and K.
Shape = tuple[int, int, int]
#: Alpha and beta, of C = alpha A B + beta C.
Scales = tuple[float, float]

H100_GEMM_SCALES: Scales = (0.5, 3.0)
_FAST_CU_COMMIT = "af9ce16666bb15535658d05f8da36b5e723192fe"
_TYPE_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


class Launch(NamedTuple):
    #: Or one that is loaded from PTX.
    kernel: Any
    arguments: tuple[Any, ...]
    grid: int | tuple[int, int]
    block: int | tuple[int, int]
    cluster: int | None = None
    shared_bytes: int = 0

    def _resources(self) -> dict[str, Any]:
        return {"block": self.block, "cluster": self.cluster, "shared_bytes": self.shared_bytes}

    def run(self) -> None:
        self.kernel.configure(grid=self.grid, **self._resources())(*self.arguments)

    def blocks_per_sm(self) -> int:
        blocks = self.kernel.max_resident_blocks(*self.arguments, **self._resources())
        return round(blocks / nv.device_info().sm_count)


class Design(Protocol):
    @property
    def dtype(self) -> Any: ...

    @property
    def scales(self) -> Scales | None:
        """None if the kernel computes C = A B, and never reads C."""

    @property
    def column_major(self) -> bool:
        """Whether B and C are, so that the arrays hold their transposes."""

    @property
    def blocks_per_sm(self) -> int | None:
        """The original's occupancy. A rewrite with another does not stand for it."""

    @property
    def small_shape(self) -> Shape:
        """One that has several tiles, and more steps than stages."""

    def launch(self, a: nv.DeviceArray, b: nv.DeviceArray, c: nv.DeviceArray) -> Launch: ...


def fast_cu(number: int) -> Source:
    """The kernel on the day of its author's article, which has the rates.

    They are taken from others' quotations of "Outperforming cuBLAS on H100: a Worklog".
    """
    return Source("pranjalssh/fast.cu", f"examples/matmul/matmul_{number}.cuh", _FAST_CU_COMMIT)


def _prepare(design: Design, shape: Shape, result: DTypeLike) -> Work:
    m, n, k = shape
    shapes = ((m, k), (n, k), (n, m)) if design.column_major else ((m, k), (k, n), (m, n))
    return design.launch(*map(nv.empty, shapes, (design.dtype, design.dtype, result))).run


def _check(design: Design, result: DTypeLike) -> None:
    m, n, k = design.small_shape
    rng = np.random.default_rng(0)
    # Small integers sum exactly in any order, so only the result's rounding is left.
    a, b, c = (rng.integers(-1, 2, each).astype(np.float32) for each in ((m, k), (k, n), (m, n)))
    alpha, beta = design.scales or (1, 0)
    expected = alpha * a @ b + beta * c
    if design.column_major:
        b, c, expected = b.T, c.T, expected.T
    arrays = [nv.to_device(np.ascontiguousarray(x, design.dtype)) for x in (a, b)]
    arrays.append(nv.to_device(np.ascontiguousarray(c, result)))
    launch = design.launch(*arrays)
    launch.run()
    if design.blocks_per_sm:
        blocks = launch.blocks_per_sm()
        assert blocks == design.blocks_per_sm, f"{blocks} blocks fit an SM"
    np.testing.assert_allclose(arrays[-1].numpy().astype(np.float32), expected, rtol=2**-8)


def gemm_point(
    kernel: str,
    design: Design,
    shape: Shape,
    tflops: float,
    family: Family,
    source: Source,
    gpu: str = "h100",
    result: DTypeLike | None = None,
) -> Point:
    """`result` is C's type, if it is not the operands'."""
    m, n, k = shape
    dtype, flops = np.dtype(design.dtype), 2 * m * n * k
    result = np.dtype(result or dtype)
    problem = f"{_TYPE_NAMES[dtype.name]} {m}x{n}x{k}"
    return Point(
        kernel=kernel,
        problem=problem,
        family=family,
        gpu=gpu,
        source=source,
        rewrite=True,
        published_ms=flops / tflops / 1e9,
        timing=Timing.BACK_TO_BACK,
        flops=flops,
        peak=Peak.FP32 if family is Family.SIMT_GEMM else Peak.TENSOR_16_BIT,
        compulsory_bytes=dtype.itemsize * (m + n) * k
        + result.itemsize * m * n * (2 if design.scales else 1),
        prepare=partial(_prepare, design, shape, result),
        check=partial(_check, design, result),
    )
