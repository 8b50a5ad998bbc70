"""Memory-bound kernels, each at the smallest and the largest of its published sizes.

Liger's are compiled by the Triton that is installed. Its table does not say which one was timed.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike, NDArray

import nvdsl as nv
from benchmarks.published import pyptx_launches
from benchmarks.published.points import Family, Peak, Point, Source, Timing, Work
from benchmarks.published.row_softmax import row_softmax

Array = NDArray[Any]
Shape = tuple[int, ...]

_FAST_CU = Source("pranjalssh/fast.cu", "sum.cu", "38eb642e0c081231d6f695978be63604bd7c689b")
_LIGER = Source(
    "linkedin/Liger-Kernel",
    "benchmark/data/all_benchmark_data.csv",
    "ead96b618e5c67bddc6a6e9bcb99bfe6b5ab661c",
)
_LIGER_B200 = _LIGER._replace(file="benchmark/data/all_benchmark_data_cutile.csv")
_GLUON = Source(
    "triton-lang/triton",
    "python/tutorials/gluon/14-multicta.py",
    "9224dc32991ece30749b243bde65316dba301577",
)
_EPSILON = 1e-6
_SUM_THREADS, _SUM_LOADS = 1024, 16
_SMALL = (80, 1024)


@dataclass(frozen=True)
class _Operation:
    """What a kernel computes from a matrix of some rows and columns."""

    name: str
    inputs: Callable[[int, int], list[Shape]]
    result: Callable[[int, int], Shape]
    reference: Callable[..., Array]
    #: For each element of the matrix. They never bound the roofline.
    flops: int
    #: The terms of a result that are rounded apart, and may cancel.
    terms: int = 1


def _rms_norm(x: Array, weight: Array, bias: Array | float = 0) -> Array:
    return x / np.sqrt((x * x).mean(1, keepdims=True) + _EPSILON) * weight + bias


def _swiglu(gate: Array, up: Array) -> Array:
    return gate / (1 + np.exp(-gate)) * up


def _softmax(x: Array) -> Array:
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def _poly_norm(x: Array, weights: Array, bias: Array) -> Array:
    return sum((_rms_norm(x ** (3 - at), each) for at, each in enumerate(weights)), bias)


def _targets(rows: int, columns: int) -> Array:
    return np.random.default_rng(0).integers(columns, size=rows)


def _cross_entropy(logits: Array) -> Array:
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), _targets(*logits.shape)]


def _matrix(rows: int, columns: int) -> Shape:
    return rows, columns


_SUM = _Operation("sum", lambda r, c: [(r, c)], lambda r, c: (1,), np.sum, 1)
_RMS_NORM = _Operation("rms_norm", lambda r, c: [(r, c), (c,)], _matrix, _rms_norm, 4)
_LAYER_NORM = _Operation(
    "layer_norm",
    lambda r, c: [(r, c), (c,), (c,)],
    _matrix,
    lambda x, *affine: _rms_norm(x - x.mean(1, keepdims=True), *affine),
    7,
)
_SWIGLU = _Operation("swiglu", lambda r, c: [(r, c), (r, c)], _matrix, _swiglu, 5)
_FUSED_SWIGLU = _Operation(
    "swiglu", lambda r, c: [(r, 2 * c)], _matrix, lambda x: _swiglu(*np.hsplit(x, 2)), 5
)
_RELU_SQUARED = _Operation(
    "relu_squared", lambda r, c: [(r, c)], _matrix, lambda x: np.maximum(x, 0) ** 2, 2
)
_SOFTMAX = _Operation("softmax", lambda r, c: [(r, c)], _matrix, _softmax, 5)
_POLY_NORM = _Operation("poly_norm", lambda r, c: [(r, c), (3,), (1,)], _matrix, _poly_norm, 14, 4)
_CROSS_ENTROPY = _Operation(
    "cross_entropy", lambda r, c: [(r, c)], lambda r, c: (r,), _cross_entropy, 4
)


@nv.kernel
def _sum_kernel(x: nv.Tensor, total: nv.Tensor) -> None:
    """Sixteen loads of 16 bytes for a thread, then shuffles, a shared atomic and a global one."""
    block_total = nv.shared(1, nv.i32)
    if nv.thread_idx.x == 0:
        block_total[0] = 0
    own = nv.i32(0)
    for step in nv.unroll(range(_SUM_LOADS)):
        at = 4 * ((nv.block_idx.x * _SUM_LOADS + step) * _SUM_THREADS + nv.thread_idx.x)
        if at < x.shape[0]:
            own += x[at : at + 4].load().sum()
    for distance in (16, 8, 4, 2, 1):
        own += nv.shuffle_down(own, distance)
    nv.sync_threads()
    if nv.lane_idx == 0:
        nv.atomic_add(block_total, 0, own)
    nv.sync_threads()
    if nv.thread_idx.x == 0:
        nv.atomic_add(total, 0, block_total[0])


def _sum(x: nv.DeviceArray) -> Work:
    total, grid = nv.zeros(1, np.int32), nv.ceil_div(x.size, 4 * _SUM_LOADS * _SUM_THREADS)

    def work() -> nv.DeviceArray:
        _sum_kernel[grid, _SUM_THREADS](x.reshape(-1), total)
        return total

    return work


def _pyptx(builder: str) -> Callable[..., Work]:
    return lambda *inputs: pyptx_launches.example(builder, inputs[0].shape, *inputs)


def _liger(module: str, call: Callable[..., Any]) -> Callable[..., Work]:
    """`call` takes that module of `liger_kernel.ops`, and then the tensors."""

    def bind(*inputs: nv.DeviceArray) -> Work:
        # PyTorch and Triton take seconds to import.
        from benchmarks.published.pytorch_launches import record

        return record(partial(call, importlib.import_module(f"liger_kernel.ops.{module}")), *inputs)

    return bind


_liger_rms_norm = _liger(
    "rms_norm", lambda ops, *x: ops.rms_norm_forward(*x, _EPSILON, 0.0, "llama", None)[0]
)


def _liger_cross_entropy(logits: nv.DeviceArray) -> Work:
    def call(ops: Any, x: Any, targets: Any) -> Any:
        options = (None, -100, 0.0, "megatron", "partition")
        return ops.LigerVocabParallelCEFunction.apply(x[:, None], targets[:, None], *options)

    targets = nv.to_device(_targets(*logits.shape))
    return _liger("vocab_parallel_cross_entropy", call)(logits, targets)


def _points(
    author: str,
    source: Source,
    timing: Timing,
    operation: _Operation,
    dtype: DTypeLike,
    bind: Callable[..., Work],
    times_ms: dict[tuple[int, int], float],
    caveat: str = "",
    gpu: str = "h100",
) -> list[Point]:
    """`bind` takes the inputs, and gives work that returns the result."""
    element = np.dtype(dtype)

    def prepare(size: tuple[int, int]) -> Work:
        return bind(*(nv.empty(shape, element) for shape in operation.inputs(*size)))

    def check() -> None:
        random = np.random.default_rng(0)
        inputs = [random.normal(0, 2, shape).astype(element) for shape in operation.inputs(*_SMALL)]
        result = np.asarray(bind(*map(nv.to_device, inputs))(), float)
        expected = operation.reference(*(x.astype(float) for x in inputs))
        tolerance = operation.terms * (2e-2 if element == bfloat16 else 1e-4)
        np.testing.assert_allclose(result.ravel(), np.ravel(expected), tolerance, tolerance)

    return [
        Point(
            kernel=f"{author} {operation.name}",
            problem=f"{element.name} {operation.name} {size[0]}x{size[1]}",
            family=Family.MEMORY_BOUND,
            gpu=gpu,
            source=source,
            rewrite=bind in (_sum, row_softmax),
            published_ms=ms,
            timing=timing,
            flops=operation.flops * math.prod(size),
            peak=Peak.FP32,
            compulsory_bytes=element.itemsize
            * sum(map(math.prod, [*operation.inputs(*size), operation.result(*size)])),
            prepare=partial(prepare, size),
            check=check,
            caveat=caveat,
        )
        for size, ms in times_ms.items()
    ]


_pyptx_points = partial(_points, "pyptx", pyptx_launches.SOURCE, Timing.BACK_TO_BACK)
_liger_points = partial(_points, "Liger", _LIGER)
_liger_b200_points = partial(_points, "Liger", _LIGER_B200, Timing.EVENTS, gpu="b200")
_liger_layer_norm = _liger("layer_norm", lambda ops, *x: ops.layer_norm_forward(*x, _EPSILON)[0])

POINTS = [
    # The third kernel of that file.
    *_points("fast.cu", _FAST_CU, Timing.BACK_TO_BACK, _SUM, np.int32, _sum, {(1, 2**30): 1.32556}),
    *_pyptx_points(
        _RMS_NORM,
        np.float32,
        _pyptx("rms_norm.build_rms_norm"),
        {(1024, 8192): 0.031, (2048, 8192): 0.051},
    ),
    *_pyptx_points(
        _LAYER_NORM,
        np.float32,
        _pyptx("layer_norm.build_layer_norm"),
        {(1024, 8192): 0.030, (2048, 8192): 0.054},
    ),
    *_pyptx_points(
        _SWIGLU,
        np.float32,
        _pyptx("swiglu.build_fused_silu_mul"),
        {(1024, 8192): 0.038, (2048, 8192): 0.072},
    ),
    *_liger_points(
        Timing.EVENTS,
        _LAYER_NORM,
        np.float32,
        _liger_layer_norm,
        {(4096, 1024): 0.018848, (4096, 16384): 0.184768},
    ),
    *_liger_points(
        Timing.EVENTS,
        _RELU_SQUARED,
        bfloat16,
        _liger("relu_squared", lambda ops, x: ops.relu_squared_forward(x)),
        {(4096, 128): 0.007328, (4096, 16384): 0.0944},
    ),
    *_liger_points(
        Timing.EVENTS,
        _RMS_NORM,
        bfloat16,
        _liger_rms_norm,
        {(4096, 1024): 0.01216, (4096, 16384): 0.095008},
    ),
    *_liger_points(
        Timing.BACK_TO_BACK,
        _CROSS_ENTROPY,
        bfloat16,
        _liger_cross_entropy,
        {(8192, 4096): 0.138627, (8192, 131072): 2.967498},
        "Of its eight launches, seven are PyTorch's kernels, which are rewritten.",
    ),
    *_liger_points(
        Timing.EVENTS,
        _FUSED_SWIGLU,
        bfloat16,
        _liger("swiglu", lambda ops, x: ops.swiglu_fused_gate_up_forward(x)[1]),
        {(8192, 1024): 0.023328, (8192, 32768): 0.527504},
    ),
]

_OLDER_LIGER = "Version 0.2.1 was timed. Its kernel made the same accesses, with the same blocks."
A100_POINTS = [
    *(
        point
        # The times are those of its 928, 916 and 1,330 GB/s.
        for operation, builder, ms in (
            (_RMS_NORM, "rms_norm.build_rms_norm", 0.1447),
            (_LAYER_NORM, "layer_norm.build_layer_norm", 0.1466),
            (_SWIGLU, "swiglu.build_fused_silu_mul", 0.1514),
        )
        for point in _points(
            *("pyptx", pyptx_launches.AMPERE_SOURCE, Timing.BACK_TO_BACK, operation, np.float32),
            *(_pyptx(builder), {(2048, 8192): ms}, pyptx_launches.AMPERE_CAVEAT, "a100"),
        )
    ),
    *_liger_points(
        *(Timing.EVENTS, _LAYER_NORM, np.float32, _liger_layer_norm),
        *({(4096, 1024): 0.030272, (4096, 16384): 0.322304}, _OLDER_LIGER, "a100"),
    ),
    *_liger_points(
        *(Timing.EVENTS, _RMS_NORM, bfloat16, _liger_rms_norm),
        *({(2048, 1024): 0.0136, (2048, 32768): 0.18224}, _OLDER_LIGER, "a100"),
    ),
]

#: Liger's are at its two largest sizes, since at the smaller Python's time to launch shows.
B200_POINTS = [
    *_liger_b200_points(
        _LAYER_NORM, bfloat16, _liger_layer_norm, {(4096, 4096): 0.024544, (8192, 4096): 0.038944}
    ),
    *_liger_b200_points(
        _POLY_NORM,
        bfloat16,
        _liger("poly_norm", lambda ops, *inputs: ops.poly_norm_forward(*inputs, _EPSILON)[0]),
        {(4096, 4096): 0.026656, (8192, 4096): 0.045056},
    ),
    *_liger_b200_points(
        _SOFTMAX,
        bfloat16,
        _liger("softmax", lambda ops, x: ops._softmax_forward(x)[0]),
        {(4096, 4096): 0.018464, (8192, 4096): 0.028704},
    ),
    # Published as 3661.46 and 7157.74 GB/s. Its wider rows take clusters.
    *_points(
        *("Gluon", _GLUON, Timing.BACK_TO_BACK, _SOFTMAX, np.float32, row_softmax),
        {(32768, 256): 0.018328, (32768, 16384): 0.600045},
        "The tutorial names no Blackwell model.",
        gpu="b200",
    ),
]
