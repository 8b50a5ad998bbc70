"""Sets attention's estimates beside published figures.

    python -m benchmarks.attention_estimates [attention | wide | options | a100 | b200 | geforce]

FlashAttention-3's are the kernel durations that FlashGPU-Sim measured on an H100 at 1,500 MHz,
with a cold L2, and its paper's at head dim 256. Every other figure is an estimate, which needs no
GPU. A ratio above 1 means that ours is the faster.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import nvdsl as nv
from benchmarks.published.attention import FA3_MS
from nvdsl import ops
from nvdsl.estimator.trace.branches import Branches

_FA3_CLOCK_MHZ = 1500
#: As in the FlashAttention papers: the tokens of a batch, and the width of all heads together.
_TOKENS, _WIDTH, _LENGTHS = 16384, 2048, (1024, 8192)
#: TFLOP/s at head dim 256 by length and causality, from arXiv 2407.08608, which states no clock.
_FA3_WIDE = {
    **{(length, False): rate for length, rate in ((512, 482), (2048, 707), (8192, 746))},
    **{(length, True): rate for length, rate in ((512, 286), (2048, 537), (8192, 628))},
}
_UNEVEN = 100, 3000, 517, 1290, 4096, 33, 2222, 800, 1500, 64, 2762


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


def wide() -> None:
    print("| Length, at dim 256 | FlashAttention-3, measured TFLOP/s | Ours, estimated | Ratio |")
    print("|---|--:|--:|--:|")
    for (length, causal), rate in _FA3_WIDE.items():
        ours = _tflops("h100", length, 256, causal)
        print(
            f"| {length}{', causal' * causal} | {rate} | {ours:.0f} | {ours / rate:.2f} |",
            flush=True,
        )


def _option_row(
    name: str,
    lengths: tuple[int, ...],
    dims: tuple[int, int] = (128, 128),
    is_packed: bool = False,
    **options: Any,
) -> None:
    heads, window = _WIDTH // 128, options.get("window", _TOKENS)
    shape = (1, heads, sum(lengths)) if is_packed else (len(lengths), heads, lengths[0])
    q, k, v, out = (nv.empty((*shape, dim), nv.f16) for dim in np.repeat(dims, 2).tolist())
    ends = nv.to_device(np.cumsum(lengths)) if is_packed else None
    call = partial(ops.attention, q, k, v, True, ends=ends, out=out, **options)
    us = kernel_us(call, _FA3_CLOCK_MHZ)
    pairs = sum(np.minimum(np.arange(length) + 1, window).sum() for length in lengths)
    print(f"| {name} | {us:.0f} | {2 * heads * sum(dims) * pairs / us / 1e6:.0f} |", flush=True)


def options() -> None:
    print("| Causal, 16 heads | Estimated µs | TFLOP/s on the keys that are seen |\n|---|--:|--:|")
    short, long = (2048,) * 8, (8192,) * 2
    _option_row("8 of 2,048", short)
    _option_row("With the log-sum-exp", short, return_lse=True)
    _option_row("Packed", short, is_packed=True)
    _option_row("Packed, 11 lengths from 33 to 4,096", _UNEVEN, is_packed=True)
    _option_row("2 of 8,192", long)
    for window in 4096, 1024, 128:
        _option_row(f"A window of {window:,}", long, window=window)
    for dims in (96, 96), (192, 128), (192, 192):
        _option_row("Head dims {} and {}".format(*dims), long, dims)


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
    tables = {each.__name__: each for each in (attention, wide, options, a100, b200, geforce)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", nargs="?", choices=tables, help="by default, all")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        tables[name]()
        print()


if __name__ == "__main__":
    main()
