"""Triton's counterparts of our kernels, with the same tiles. Compiling them needs no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 256), 1.0)


@triton.jit
def saxpy(alpha, x, y, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def gemm(a, b, c, depth):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 256
    total = tl.zeros((128, 256), tl.float32)
    for k in range(0, depth, 64):
        total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    c.store([row, column], total.to(tl.bfloat16))


@triton.jit
def _attend(scores, values, scale, row_max, total, sums):
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    total = total * rescale + tl.sum(weights, 1)
    return new_max, total, tl.dot(weights.to(tl.bfloat16), values, sums * rescale[:, None])


@triton.jit
def attention(q, k, v, out, scale, length, causal: tl.constexpr):
    first = tl.program_id(1) * length
    row = first + tl.program_id(0) * 128
    queries = q.load([row, 0])
    row_max, total = tl.full((128,), -1e30, tl.float32), tl.zeros((128,), tl.float32)
    sums = tl.zeros((128, 128), tl.float32)
    for key in range(first, row if causal else first + length, 128):
        scores = tl.dot(queries, k.load([key, 0]).T)
        row_max, total, sums = _attend(scores, v.load([key, 0]), scale, row_max, total, sums)
    if causal:
        # As in ours, only the step on the diagonal has a mask.
        seen = tl.arange(0, 128)[None, :] <= tl.arange(0, 128)[:, None]
        scores = tl.where(seen, tl.dot(queries, k.load([row, 0]).T), float("-inf"))
        row_max, total, sums = _attend(scores, v.load([row, 0]), scale, row_max, total, sums)
    out.store([row, 0], (sums / total[:, None]).to(tl.bfloat16))


def _maps(*boxes):
    return [f"tensordesc<bf16[{rows}, {columns}]>" for rows, columns in boxes]


_ATTENTION = [*_maps(*[(128, 128)] * 4), "fp32", "i32", "constexpr"]
#: The kernel, its parameters' types, and its stages.
_KERNELS = {
    "fill": (fill, ["*fp32"], 1),
    "saxpy": (saxpy, ["fp32", "*fp32", "*fp32", "i32"], 1),
    "gemm": (gemm, [*_maps((128, 64), (256, 64), (128, 256)), "i32"], 4),
    "attention": (attention, _ATTENTION, 2),
    "causal_attention": (attention, _ATTENTION, 2),
}


def cubin(name: str) -> bytes:
    kernel, types, stages = _KERNELS[name]
    constants = {"causal": name == "causal_attention"} if kernel is attention else {}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    options = {"num_warps": 8, "num_stages": stages}
    return triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]
