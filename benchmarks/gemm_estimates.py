"""Estimates of `matmul`. None is a measurement.

python -m benchmarks.gemm_estimates large      the largest products, at a sustained clock
python -m benchmarks.gemm_estimates layers     the transformer shapes
python -m benchmarks.gemm_estimates cutlass    the same on an H100, beside CUTLASS's best
python -m benchmarks.gemm_estimates model      matmul's own cost model, beside the estimate
"""

import argparse
import functools
import math
import statistics

import nvdsl as nv
from benchmarks.cutlass_gemm import GEMMS
from benchmarks.launches import in_configuration, problem_of, simulating
from nvdsl.config import SIM_GPUS, sim_gpu
from nvdsl.ops.gemm import interface, sm90_configs, sm100_configs
from nvdsl.ops.gemm.dispatch import backend_of, ranked
from nvdsl.ops.gemm.sm90_main_loop import CooperativeConfig, PingPongConfig
from nvdsl.ops.gemm.sm100_main_loop import Tcgen05Config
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

#: The clocks at which the cost models were fitted.
_CLOCKS_MHZ = {"h100": sm90_configs.CLOCK_MHZ, "a100": 1410, "b200": sm100_configs.CLOCK_MHZ}


def estimate(function):
    return nv.estimate(function, clock_mhz=_CLOCKS_MHZ.get(sim_gpu()))


def target() -> nv.Architecture:
    return nv.Architecture.of(SIM_GPUS[sim_gpu()])


def biased(x, bias, residual=0.0):
    return x + bias + residual


def gelu(x, bias):
    x += bias
    return 0.5 * x * (1 + nv.tanh(0.79788456 * (x + 0.044715 * x * x * x)))


def operands(m, n, k, dtype=nv.bf16):
    return nv.empty((m, k), dtype), nv.empty((n, k), dtype), nv.empty((m, n), nv.bf16)


def layer(m, n, k, kind=None):
    """A call of `matmul` that has no plan, so that it ranks its configurations each time."""
    a, b, out = operands(m, n, k, nv.f8e4m3 if "fp8" in str(kind) else nv.bf16)
    scales = None
    if kind == "fp8 in blocks of 128":
        scales = nv.empty((m, k // 128), nv.f32), nv.empty((n // 128, k // 128), nv.f32).T
    epilogue = {"bias": biased, "residual": biased, "gelu": gelu}.get(kind)
    shapes = [n, (m, n)] if kind == "residual" else [n] if epilogue else []
    extras = [nv.empty(shape, nv.bf16) for shape in shapes]
    options = {"block_scales": scales, "epilogue": epilogue, "operands": extras}
    return lambda: interface.matmul(a, b.T, out=out, **options)


def cycles_with(call, config) -> float:
    return sum(launch.cycles for launch in estimate(in_configuration(call, config)).launches)


def modelled_cycles(problem, config) -> float:
    """Hopper's and Blackwell's costs have a penalty beside their cycles."""
    if isinstance(config, Tcgen05Config):
        return sm100_configs.cycles(problem, config)
    is_hopper = isinstance(config, CooperativeConfig | PingPongConfig)
    return (sm90_configs.cycles if is_hopper else backend_of(config).cost)(problem, config)


def named(config) -> str:
    tile = f"{config.tile_m}x{config.tile_n}"
    if isinstance(config, PingPongConfig):
        return f"ping-pong {tile}"
    if isinstance(config, CooperativeConfig):
        return f"cooperative {tile}" if config.persistent else f"split-K {tile}, /{config.cluster}"
    if isinstance(config, Tcgen05Config):
        kind = "paired" if config.is_pair else "persistent"
        return f"{kind} {tile}" if config.persistent else f"split-K {tile}, /{config.cluster}"
    slices = backend_of(config).workspace_slices(config)
    return f"split-K {tile}, /{slices}" if slices > 1 else tile


def row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")


def title(shape) -> str:
    return " ".join(["x".join(map(str, shape[:3])), *shape[3:]])


def large() -> None:
    shapes, has_fp8 = [(4096,) * 3, (8192,) * 3], target().has("fp8")
    shapes += [(*shapes[1], kind) for kind in ("fp8", "fp8 in blocks of 128") if has_fp8]
    calls = {shape: layer(*shape) for shape in shapes}
    if target().has("wgmma"):
        a, b, c = (nv.empty((4096, 4096), nv.f16) for _ in range(3))
        launch = chapter5.gemm[chapter5.grid_for(c), chapter5.THREADS]
        calls[4096, 4096, 4096, "chapter 5"] = lambda: launch(*chapter5.arguments(a, b, c))
    header(f"{sim_gpu()}: M, N, K", "Estimated, µs", "TFLOP/s", "MHz", "Limit", "Evidence")
    for shape, call in calls.items():
        each = nv.estimate(call)
        speed = 2 * math.prod(shape[:3]) / each.ms / 1e9
        figures = map(round, (each.ms * 1e3, speed, each.launches[0].clock_mhz))
        row(title(shape), *figures, each.limit, "published times" if each.evidence else "none")


def layers() -> None:
    header(f"{sim_gpu()}: M, N, K", "`matmul`", "Estimated, µs", "TFLOP/s", "GB/s", "Limit")
    for shape in TRANSFORMER_SHAPES:
        each, (m, n, k) = nv.estimate(call := layer(*shape)), shape
        rates = 2 * m * n * k / each.ms / 1e9, 2 * (m * k + n * k + m * n) / each.ms / 1e6
        cells = named(ranked(problem_of(call))[0]), f"{each.ms * 1e3:.1f}", *map(round, rates)
        row(title(shape), *cells, each.limit)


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
    errors = [modelled_cycles(problem, config) / each - 1 for config, each in cycles.items()]
    return cycles[ranked(problem)[0]] / min(cycles.values()) - 1, errors


def model() -> None:
    for part, shapes in ("Held out", HELD_OUT), ("Fitted", FITTED):
        header(part, "The pick is slower than the best by", "Error in its cycles", "Mean error")
        losses, errors = [], []
        for shape in (each for each in shapes if "fp8" not in each or target().has("fp8")):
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
    # Each table, and the GPUs that it is for.
    tables = {large: SIM_GPUS, layers: SIM_GPUS, cutlass: ["h100"], model: _CLOCKS_MHZ}
    names = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=names)
    parser.add_argument("--gpu", choices=SIM_GPUS, help="by default, each that the table is for")
    options = parser.parse_args()
    gpus = tables[table := names[options.table]]
    if options.gpu and options.gpu not in gpus:
        parser.error(f"that table is for {' and '.join(gpus)}")
    for gpu in [options.gpu] if options.gpu else gpus:
        with simulating(gpu):
            table()
        print()


if __name__ == "__main__":
    main()
