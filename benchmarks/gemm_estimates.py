"""Estimates of `matmul` on an H100. None is a measurement.

python -m benchmarks.gemm_estimates large      the largest products, at a sustained clock
python -m benchmarks.gemm_estimates cutlass    the transformer shapes, beside CUTLASS's best
python -m benchmarks.gemm_estimates model      matmul's own cost model, beside the estimate
"""

import argparse
import functools
import math
import statistics
from unittest import mock

import nvdsl as nv
from benchmarks.cutlass_gemm import GEMMS
from nvdsl.ops.gemm import dispatch, interface, sm90_configs
from nvdsl.ops.gemm.dispatch import ranked
from nvdsl.ops.gemm.sm90_configs import CLOCK_MHZ
from nvdsl.ops.gemm.sm90_main_loop import PingPongConfig
from tutorials import ch5_warp_specialised_gemm as chapter5

#: (tokens, outputs, inputs) of the linear layers of models of about 7 and 70 billion parameters.
TRANSFORMER_SHAPES = [
    *[(1, 4096, 4096), (16, 12288, 4096), (16, 4096, 14336), (64, 28672, 4096)],
    *[(128, 8192, 8192), (256, 4096, 14336), (512, 12288, 4096), (2048, 4096, 4096)],
    *[(2048, 28672, 4096), (4096, 4096, 14336), (8192, 10240, 8192), (4096, 32000, 4096)],
]
#: The cost model's constants were fitted on these.
FITTED = [
    *TRANSFORMER_SHAPES[:8],
    *[(8, 768, 768, "bias"), (32, 1024, 8192), (96, 3072, 768, "gelu"), (256, 256, 256)],
    *[(512, 512, 16384), (1024, 1024, 1024), (1024, 3072, 768, "gelu"), (1536, 1536, 4096)],
    *[(4096, 4096, 128), (4096, 4096, 512), (4096, 3072, 1024, "bias"), (3000, 3000, 3000)],
    *[(4096, 4096, 1024, "residual"), (4096, 4096, 4096, "fp8"), (64, 8192, 8192, "fp8")],
]
HELD_OUT = [
    *[(4, 11008, 4096), (48, 5120, 5120), (200, 2048, 2048), (384, 6144, 1536, "bias")],
    *[(768, 768, 3072, "residual"), (2048, 2048, 2048), (2560, 5120, 640, "gelu")],
    *[(16384, 64, 1024), (6144, 6144, 256), (5000, 2400, 1600), (1024, 7168, 2048, "fp8")],
    (4096, 4096, 4096),
]
#: Of a problem's configurations, how many are estimated: those that the cost model ranks first.
_CONFIGS_TRIED = 6
_SWIZZLES = (1, 8)

estimate = functools.partial(nv.estimate, clock_mhz=CLOCK_MHZ)


def biased(x, bias, residual=0.0):
    return x + bias + residual


def gelu(x, bias):
    x += bias
    return 0.5 * x * (1 + nv.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


def operands(m, n, k, dtype=nv.bf16):
    return nv.empty((m, k), dtype), nv.empty((n, k), dtype), nv.empty((m, n), nv.bf16)


def layer(m, n, k, kind=None):
    """A call of `matmul` that has no plan, so that it ranks its configurations each time."""
    a, b, out = operands(m, n, k, nv.f8e4m3 if kind == "fp8" else nv.bf16)
    epilogue = {"bias": biased, "residual": biased, "gelu": gelu}.get(kind)
    shapes = [n, (m, n)] if kind == "residual" else [n] if epilogue else []
    extras = [nv.empty(shape, nv.bf16) for shape in shapes]
    return lambda: interface.matmul(a, b.T, out=out, epilogue=epilogue, operands=extras)


def problem_of(call):
    with mock.patch.object(dispatch, "_run") as run:
        call()
    return run.call_args.args[-2]


def cycles_with(call, config) -> float:
    with mock.patch.object(dispatch, "ranked", lambda problem: (config,)):
        return estimate(call).launches[0].cycles


def named(config) -> str:
    schedule = "ping-pong" if isinstance(config, PingPongConfig) else "cooperative"
    tile = f"{config.tile_m}x{config.tile_n}"
    return f"{schedule} {tile}" if config.persistent else f"split-K {tile}, /{config.cluster}"


def row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def title(shape) -> str:
    return " ".join(["x".join(map(str, shape[:3])), *shape[3:]])


def large() -> None:
    a, b, c = (nv.empty((4096, 4096), nv.f16) for _ in range(3))
    launch = chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS]
    calls = {(4096, 4096, 4096, "chapter 5"): lambda: launch(*chapter5.arguments(a, b, c))}
    calls |= {s: layer(*s) for s in [(4096,) * 3, (8192,) * 3, (8192, 8192, 8192, "fp8")]}
    header("M, N, K", "Estimated, µs", "TFLOP/s", "MHz", "Limit")
    for shape, each in nv.estimate(calls).items():
        figures = (
            each.ms * 1e3,
            2 * math.prod(shape[:3]) / each.ms / 1e9,
            each.launches[0].clock_mhz,
        )
        row(title(shape), *map(round, figures), each.limit)


def cutlass() -> None:
    header("M, N, K", "`matmul`", "Estimated, µs", "CUTLASS's best", "Estimated, µs", "Ratio")
    ratios = []
    for shape in TRANSFORMER_SHAPES:
        call, arrays = layer(*shape), operands(*shape)
        peers = {
            (gemm, swizzle): functools.partial(gemm, *arrays, swizzle)
            for gemm in GEMMS
            for swizzle in _SWIZZLES[: 1 + (shape[0] > 256)]
            # Small tiles load too much to win at large sizes, where they are slow to estimate.
            if shape[0] <= 512 or gemm.tile_m * gemm.tile_n >= 128 * 128
        }
        peer, (gemm, _) = min((each.ms, key) for key, each in estimate(peers).items())
        ours, config = estimate(call).ms, ranked(problem_of(call))[0]
        ratios.append(peer / ours)
        cells = named(config), f"{ours * 1e3:.1f}", gemm, f"{peer * 1e3:.1f}", f"{ratios[-1]:.2f}"
        row(title(shape), *cells)
    mean = statistics.geometric_mean(ratios)
    print(f"\nmatmul's estimated speed over CUTLASS's: {mean:.2f}, and at least {min(ratios):.2f}")


def agreement(shape, tried: int = _CONFIGS_TRIED) -> tuple[float, list[float]]:
    """How much slower the model's pick is than the estimate's best, and the model's errors."""
    problem = problem_of(call := layer(*shape))
    cycles = {config: cycles_with(call, config) for config in ranked(problem)[:tried]}
    errors = [sm90_configs.cycles(problem, config) / each - 1 for config, each in cycles.items()]
    return cycles[ranked(problem)[0]] / min(cycles.values()) - 1, errors


def model() -> None:
    for part, shapes in ("Held out", HELD_OUT), ("Fitted", FITTED):
        header(part, "The pick is slower than the best by", "Error in its cycles", "Mean error")
        losses, errors = [], []
        for shape in shapes:
            loss, own = agreement(shape)
            losses.append(loss)
            errors += map(abs, own)
            mean = statistics.mean(map(abs, own))
            row(title(shape), f"{loss:.1%}", f"{own[0]:+.1%}", f"{mean:.1%}")
        print(
            f"\n{part}: the pick loses {statistics.mean(losses):.1%}, at most {max(losses):.1%};"
            f" cycles are off by {statistics.mean(errors):.1%}, at most {max(errors):.1%}\n"
        )


def main() -> None:
    tables = {each.__name__: each for each in (large, cutlass, model)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()


if __name__ == "__main__":
    main()
