"""Sets attention's estimates beside published figures.

    python -m benchmarks.attention_estimates [attention | a100 | b200 | geforce]    (no GPU)

FlashAttention-3's are the kernel durations that FlashGPU-Sim measured on an H100 at 1,500 MHz,
with a cold L2. Every other figure is an estimate. A ratio above 1 means that ours is the faster.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from unittest import mock

import nvdsl as nv
from benchmarks.published.attention import FA3_MS
from nvdsl import ops
from nvdsl.estimator.trace.branches import Branches

_FA3_CLOCK_MHZ = 1500
#: As in the FlashAttention papers: the tokens of a batch, and the width of all heads together.
_TOKENS, _WIDTH, _LENGTHS = 16384, 2048, (1024, 8192)


def kernel_us(
    function: Callable[[], object], clock_mhz: float | None = None, gpu: str = "h100"
) -> float:
    """Without the cost of the events, which a profiler's duration lacks too."""
    return 1e3 * sum(each.ms for each in nv.estimate(function, gpu, clock_mhz).launches)


def attention() -> None:
    print("| Batch, length, heads, dim | FlashAttention-3, measured µs | Ours, estimated | Ratio |")
    print("|---|--:|--:|--:|")
    for (batch, length, heads, head_dim, causal), ms in FA3_MS.items():
        q, k, v, out = (nv.empty((batch, heads, length, head_dim), nv.f16) for _ in range(4))
        ours = kernel_us(partial(ops.attention, q, k, v, causal, out=out), _FA3_CLOCK_MHZ)
        name = f"{batch}, {length}, {heads}, {head_dim}{', causal' * causal}"
        print(f"| {name} | {1e3 * ms:.0f} | {ours:.0f} | {1e3 * ms / ours:.2f} |", flush=True)


def _tflops(gpu: str, length: int, head_dim: int, causal: bool) -> float:
    shape = _TOKENS // length, _WIDTH // head_dim, length, head_dim
    q, k, v, out = (nv.empty(shape, nv.bf16) for _ in range(4))
    us = kernel_us(partial(ops.attention, q, k, v, causal, out=out), gpu=gpu)
    return 4 * _TOKENS * _WIDTH * length / (1 + causal) / us / 1e6


def throughputs(*gpus: str, note: str = "") -> None:
    for gpu, length in itertools.product(gpus, _LENGTHS):
        cases = itertools.product((64, 128), (False, True))
        cells = " | ".join(f"{_tflops(gpu, length, *case):,.0f}" for case in cases)
        print(f"| {gpu}{note} | {length} | {cells} |", flush=True)


def _heading(published: str) -> None:
    print(f"Estimated TFLOP/s in bf16. {published}\n")
    print("| GPU | Length | Dim 64 | Causal 64 | Dim 128 | Causal 128 |\n|---|--:|--:|--:|--:|--:|")


def a100() -> None:
    _heading("FlashAttention-2 publishes up to 230.")
    throughputs("a100")


def b200() -> None:
    """Whether O is rescaled depends on the scores, which an estimate does not have."""
    _heading("FlashAttention-4 publishes up to 1,613.")
    throughputs("b200", note=", rescaling at every step")
    guess = Branches._guess
    with mock.patch.object(Branches, "_guess", lambda *arguments: 1 - guess(*arguments)):
        throughputs("b200", note=", never rescaling")


def geforce() -> None:
    _heading("No published figure is set beside these.")
    throughputs("rtx4090", "rtx5090")


def main() -> None:
    tables = {each.__name__: each for each in (attention, a100, b200, geforce)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", nargs="?", choices=tables, help="by default, all")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
