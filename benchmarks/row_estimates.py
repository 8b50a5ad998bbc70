"""Sets the row kernels' estimated bandwidth beside a copy's, forward and backward.

    python -m benchmarks.row_estimates [--gpu NAME]    (no GPU)

A forward pass counts one array read and one written, and a backward pass two read.
"""

import argparse
from functools import partial

import nvdsl as nv
from benchmarks.attention_estimates import kernel_us
from nvdsl import ops
from nvdsl.ops.rowwise.interface import rms_norm_backward, softmax_backward

_WIDTHS, _ELEMENTS = (128, 1024, 4096, 8192, 2**15, 50257, 2**18), 2**27
_COPY_THREADS, _VECTOR = 256, 8


@nv.kernel
def copy(x: nv.Tensor, out: nv.Tensor) -> None:
    at = (nv.block_idx.x * _COPY_THREADS + nv.thread_idx.x) * _VECTOR
    out[at : at + _VECTOR] = x[at : at + _VECTOR].load()


def copy_us(elements: int, gpu: str) -> float:
    """For so many of bf16, a multiple of 2,048."""
    x, out = (nv.empty(elements, nv.bf16) for _ in range(2))
    launch = copy[elements // _VECTOR // _COPY_THREADS, _COPY_THREADS]
    return kernel_us(partial(launch, x, out), gpu=gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpu", default="h100")
    gpu = parser.parse_args().gpu
    us, peer_us = partial(kernel_us, gpu=gpu), copy_us(_ELEMENTS, gpu)
    print(f"Estimated bandwidth, as a share of a copy's ({peer_us:.0f} µs for 256 MiB):\n")
    print("| Rows and width, in bf16 | `softmax` | Backward | `rms_norm` | Backward |")
    print("|---|--:|--:|--:|--:|")
    for width in _WIDTHS:
        x, other = (nv.empty((_ELEMENTS // width, width), nv.bf16) for _ in range(2))
        w = nv.empty(width, nv.bf16)
        passes = (
            (1, partial(ops.softmax, x, out=other)),
            (1.5, partial(softmax_backward, other, x)),
            (1, partial(ops.rms_norm, x, w, out=other)),
            (1.5, partial(rms_norm_backward, other, x, w, 1e-6, True)),
        )
        cells = " | ".join(f"{traffic * peer_us / us(call):.2f}" for traffic, call in passes)
        print(f"| {len(x)}, {width} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
