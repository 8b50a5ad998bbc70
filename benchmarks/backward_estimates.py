"""Estimates attention's backward pass on each GPU, beside published figures.

    python -m benchmarks.backward_estimates [GPU ...] [--length N]    (no GPU)

A figure is five products' operations, halved under a causal mask, over the time of all the pass's
kernels. The shapes are the FlashAttention papers': 16,384 tokens, and heads 2,048 wide in all.
The deterministic form's figure is an upper bound: the estimator lets no block wait for its turn.
"""

import argparse
from functools import partial
from typing import Any
from unittest import mock

import nvdsl as nv
from benchmarks.attention_estimates import kernel_us
from nvdsl.estimator.trace.branches import Branches
from nvdsl.ops.fmha.backward import step
from nvdsl.ops.fmha.backward.interface import attention_backward

GPUS = "a100", "rtx4090", "h100", "b200", "rtx5090"
_TOKENS, _WIDTH = 16384, 2048
#: The head dim, whether it is causal, and whether it is deterministic.
CASES = {
    "Dim 64": (64, False),
    "Causal 64": (64, True),
    "Dim 128": (128, False),
    "Causal 128": (128, True),
    "Dim 256": (256, False),
    "Deterministic 128": (128, False, True),
}
#: TFLOP/s that others measured at a length of 8,192, in the order of the cases.
PUBLISHED = {
    # arXiv 2307.08691: at best 63% of the peak
    "a100": ("FlashAttention-2", "", "", "197", "", "", ""),
    # arXiv 2407.08608, in f16
    "h100": ("FlashAttention-3", "472", "", "559", "", "", ""),
    # Dao-AILab/flash-attention, pull request 2280, with twice the batch
    "b200": ("FlashAttention-4", "", "", "1,360", "1,209", "", ""),
}
_guess = Branches._guess


def _ordinary_scores(branches: Branches, group: Any, block: Any, *arguments: Any) -> Any:
    """An estimate has no scores, and would take the branch for huge ones at every step."""
    way, place = _guess(branches, group, block, *arguments), block.last.place
    return 1 - way if place and place.file == step.__file__ else way


def tflops(gpu: str, length: int, head_dim: int, causal: bool, ordered: bool = False) -> float:
    shape = _TOKENS // length, _WIDTH // head_dim, length, head_dim
    grad, q, k, v, out = (nv.empty(shape, nv.bf16) for _ in range(5))
    statistics = nv.empty((2, *shape[:3]), nv.f32)
    call = partial(attention_backward, grad, None, q, k, v, out, statistics, causal)
    call = partial(call, deterministic=ordered)
    with mock.patch.object(Branches, "_guess", _ordinary_scores):
        us = kernel_us(call, gpu=gpu)
    return 10 * shape[0] * _WIDTH * length**2 / (1 + causal) / us / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("gpus", nargs="*", default=GPUS, help=f"of {', '.join(GPUS)}")
    parser.add_argument("--length", type=int, default=8192, choices=[2**n for n in range(7, 15)])
    options = parser.parse_args()
    print(f"| TFLOP/s in bf16 | {' | '.join(CASES)} |\n|---|{'--:|' * len(CASES)}")
    for gpu in options.gpus:
        cells = (f"{tflops(gpu, options.length, *case):,.0f}" for case in CASES.values())
        print(f"| {gpu}, estimated | {' | '.join(cells)} |", flush=True)
        if options.length == 8192 and gpu in PUBLISHED:
            name, *figures = PUBLISHED[gpu]
            print(f"| {name}, published | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
