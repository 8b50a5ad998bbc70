"""Estimates of `grouped_matmul` and its gradients. None is a measurement.

python -m benchmarks.grouped_estimates dense      uneven groups, beside `matmul` on even ones
python -m benchmarks.grouped_estimates cutlass    even groups on an H100, beside CUTLASS
python -m benchmarks.grouped_estimates choices    each configuration, in the order of its ranking
"""

import argparse
import functools
import statistics
from typing import NamedTuple
from unittest import mock

import numpy as np

import nvdsl as nv
from benchmarks.cutlass_gemm import CutlassGemm
from benchmarks.gemm_estimates import estimate, header, named, row
from benchmarks.launches import binaries, simulating
from nvdsl import ops
from nvdsl.config import SIM_GPUS
from nvdsl.ops.grouped import dispatch
from nvdsl.ops.grouped.interface import grouped_matmul, weight_gradient

PASSES = "forward", "da", "db"
#: What torch._grouped_mm takes, with more than 128 rows in the mean group and with fewer.
_LARGE, _SMALL = CutlassGemm(False, 128, 256, 64, 2, 1), CutlassGemm(True, 64, 128, 128, 2, 1)


class Layer(NamedTuple):
    experts: int
    rows: int
    k: int
    n: int
    #: The expert of rank r is chosen in proportion to r ** -skew.
    skew: float = 0.0

    def __str__(self) -> str:
        return f"{self.experts}, {self.rows}, {self.k}, {self.n}" + ", skewed" * bool(self.skew)

    @property
    def passes(self) -> tuple[str, ...]:
        """Decoding has no gradients."""
        return PASSES if self.rows >= 64 * self.experts else PASSES[:1]

    def routed(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        shares = rng.permutation(np.arange(1.0, self.experts + 1) ** -self.skew)
        return rng.multinomial(self.rows, shares / shares.sum())

    def grouped(self, which: str, sizes):
        """It has no plan, so it ranks its configurations at each call."""
        a, grad = (nv.empty((self.rows, side), nv.bf16) for side in (self.k, self.n))
        ends = nv.to_device(np.cumsum(sizes, dtype=np.int32))
        if which == "db":
            return lambda: weight_gradient(a, grad, ends)
        b = nv.empty((self.experts, self.k, self.n), nv.bf16)
        if which == "da":
            return lambda: grouped_matmul(grad, b.transpose(0, 2, 1), ends)
        return lambda: grouped_matmul(a, b, ends)

    def batched(self, which: str, batches: int):
        """K-major operands and the result, with the rows shared evenly among so many experts."""
        rows = nv.ceil_div(self.rows, batches)
        m, n, k = {
            "forward": (rows, self.n, self.k),
            "da": (rows, self.k, self.n),
            "db": (self.k, self.n, nv.ceil_div(rows, 8) * 8),
        }[which]
        return [nv.empty((batches, *shape), nv.bf16) for shape in ((m, k), (n, k), (m, n))]


#: Experts like those of Mixtral on one of four GPUs, DeepSeek-V2-Lite, Qwen3 and Qwen3-Next.
LAYERS = [
    Layer(8, 16384, 4096, 3584),
    Layer(64, 32768, 2048, 1408),
    Layer(64, 32768, 2048, 1408, skew=1.0),
    Layer(128, 32768, 2048, 768),
    Layer(256, 20480, 2048, 512),
    Layer(8, 2, 3584, 4096),
    Layer(8, 64, 4096, 3584),
    Layer(128, 256, 2048, 768),
]


def microseconds(call) -> float:
    return estimate(call).ms * 1e3


def summary(peer: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"\nThe estimated speed over {peer}: {mean:.2f}, and at least {min(ratios):.2f}")


def dense(cases) -> None:
    header("Experts, rows, K, N", "Pass", "Estimated, µs", "TFLOP/s", "`matmul`, µs", "Ratio")
    ratios = []
    for layer, which in cases:
        sizes = layer.routed()
        a, b, out = layer.batched(which, np.count_nonzero(sizes))
        ours = microseconds(layer.grouped(which, sizes))
        peer = microseconds(functools.partial(ops.matmul, a, b.transpose(0, 2, 1), out=out))
        ratios.append(peer / ours)
        speed = round(2 * layer.rows * layer.k * layer.n / ours / 1e6)
        row(layer, which, round(ours), speed, round(peer), f"{ratios[-1]:.2f}")
    summary("matmul's", ratios)


def cutlass(cases) -> None:
    """The estimate cannot follow the tensor maps that CUTLASS's grouped kernel rewrites. Its
    batched kernel has the same tiles and main loop, and only takes even groups.
    """
    header("Experts, rows, K, N", "Pass", "Estimated, µs", "CUTLASS", "Estimated, µs", "Ratio")
    ratios = []
    for layer, which in (case for case in cases if not case[0].skew):
        used = min(layer.experts, layer.rows)
        sizes = [layer.rows // used] * used + [0] * (layer.experts - used)
        arrays = layer.batched(which, used)
        gemm = _LARGE if min(arrays[2].shape[1:]) > 128 else _SMALL
        ours = microseconds(layer.grouped(which, sizes))
        # PyTorch leaves the tile order at CUTLASS's default.
        peer = microseconds(functools.partial(gemm, *arrays, swizzle=1))
        ratios.append(peer / ours)
        row(layer, which, round(ours), gemm, round(peer), f"{ratios[-1]:.2f}")
    summary("CUTLASS's", ratios)


def choices(cases) -> None:
    header("Experts, rows, K, N", "Pass", "Configuration", "Cluster", "Estimated, µs")
    for layer, which in cases:
        call = layer.grouped(which, layer.routed())
        with mock.patch.object(dispatch, "ranked", wraps=dispatch.ranked) as ranked:
            binaries(call)
        for choice in dispatch.ranked(*ranked.call_args.args):
            with mock.patch.object(dispatch, "ranked", return_value=(choice,)):
                cluster = "x".join(map(str, choice.cluster))
                row(layer, which, named(choice.config), cluster, round(microseconds(call)))


def main() -> None:
    tables = {table.__name__: table for table in (dense, cutlass, choices)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--gpu", choices=SIM_GPUS, default="h100")
    parser.add_argument("--layers", type=int, nargs="+", choices=range(len(LAYERS)))
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    options = parser.parse_args()
    if options.table == "cutlass" and options.gpu != "h100":
        parser.error("that table is for the h100")
    layers = [LAYERS[at] for at in options.layers] if options.layers else LAYERS
    with simulating(options.gpu):
        tables[options.table]([(x, p) for x in layers for p in x.passes if p in options.passes])


if __name__ == "__main__":
    main()
