"""What the GPU benchmark runs: the cases of the forward passes, and those of the backward ones."""

import itertools
from collections.abc import Iterator

import nvdsl as nv
from benchmarks.gemm_estimates import TRANSFORMER_SHAPES
from benchmarks.gpu_cases import products
from benchmarks.gpu_cases.attention import Attention, paged_attention
from benchmarks.gpu_cases.case import F16, Case, Setup
from benchmarks.gpu_cases.rows import rows_backward, rows_forward

#: Groups, rows, N and K: a few wide experts, and many narrow ones.
EXPERT_SHAPES = (8, 16384, 14336, 4096), (128, 65536, 1536, 2048)


def forward_cases(setup: Setup) -> Iterator[Case]:
    arch, sizes = nv.Architecture.of(nv.device_info().compute_capability), setup.sizes
    if arch.has("wgmma"):
        yield products.chapter_5(setup, *sizes(4096, 4096, 4096))
    for side in (4096, 8192):
        yield products.product(setup, "matmul", *sizes(side, side, side), target=1.0)
    yield products.product(setup, "matmul", *sizes(4096, 4096, 4096), dtype=F16)
    if arch.has("fp8"):
        yield products.scaled_product(setup, *sizes(8192, 8192, 8192))
        yield products.block_scaled_product(setup, *sizes(8192, 8192, 8192))
    for shape in TRANSFORMER_SHAPES:
        yield products.product(setup, "transformer", *sizes(*shape), as_layer=True)
    for shape in EXPERT_SHAPES:
        yield products.grouped_product(setup, *sizes(*shape))
    for each in *_attentions(setup), Attention(setup, 4096, 128, True, lse=True):
        yield each.forward()
    yield paged_attention(setup, batch=64, length=4096, page=16, ragged=True)
    yield paged_attention(setup, batch=64, length=4096, page=256)
    yield paged_attention(setup, batch=1, length=131072, page=64)
    yield paged_attention(setup, batch=32, length=2048, page=16, width=64, group=1)
    for width in (4096, 128, 1024, 2**15, 50257, 2**18):
        yield from rows_forward(setup, *sizes(2**27 // width, width))


def backward_cases(setup: Setup) -> Iterator[Case]:
    for side in (4096, 8192):
        yield products.product_backward(setup, *setup.sizes(side, side, side), target=1.0)
    yield products.product_backward(setup, *setup.sizes(4096, 14336, 4096), as_layer=True)
    for shape, gradient in itertools.product(EXPERT_SHAPES, "ab"):
        yield products.grouped_product(setup, *setup.sizes(*shape), gradient)
    for each in Attention(setup, 4096, 128, True, deterministic=True), *_attentions(setup):
        yield each.backward()
    for width in (4096, 128, 2**15, 50257, 2**18):
        yield from rows_backward(setup, *setup.sizes(2**27 // width, width))


def _attentions(setup: Setup) -> Iterator[Attention]:
    for width, causal in itertools.product((128, 64, 256), (False, True)):
        yield Attention(setup, 4096, width, causal)
    yield Attention(setup, 8192, 128, True, group=4, dtype=F16)
    yield Attention(setup, 16384, 128, True, window=4096)
    yield Attention(setup, 16384, 128, True, sequences=12)
    for width, causal in itertools.product((128, 64), (False, True)):
        yield Attention(setup, 16384, width, causal)
