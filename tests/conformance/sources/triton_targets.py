"""Kernels for Triton to compile for Ampere, Ada and both Blackwells."""

import triton
import triton.language as tl

from tests.conformance.sources.build import Build

_TYPES = {"e2m1": "u8", "e4m3": "fp8e4nv", "e5m2": "fp8e5", 16: "fp8e4nv", 32: "u8"}


@triton.jit
def dot(
    a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr
):
    """c = a @ b, by pointers. `A` and `B` say how each is stored."""
    row, column = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    acc = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = row * k + depth[None, :] if A == "MK" else row + depth[None, :] * 2 * M
        right = column * k + depth[:, None] if B == "NK" else column + depth[:, None] * N
        acc = tl.dot(tl.load(a + left), tl.load(b + right), acc, out_dtype=c.dtype.element_ty)
    tl.store(c + row * N + column, acc)


@triton.jit
def rows_of(x, first, ROWS: tl.constexpr, length, start, STEP: tl.constexpr):
    row = first + tl.arange(0, ROWS)[:, None]
    return tl.load(x + row * length + start + tl.arange(0, STEP)[None, :])


@triton.jit
def dot_scaled(
    a,
    b,
    a_scales,
    b_scales,
    c,
    k,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """c = a @ b.T, with a scale for each BLOCK elements along K."""
    IN_A: tl.constexpr = 1 + (A == "e2m1")
    IN_B: tl.constexpr = 1 + (B == "e2m1")
    first, acc = tl.program_id(0) * M, tl.zeros((M, N), tl.float32)
    for step in range(k // K):
        left = rows_of(a, first, M, k // K * (K // IN_A), step * (K // IN_A), K // IN_A)
        right = rows_of(b, 0, N, k // K * (K // IN_B), step * (K // IN_B), K // IN_B)
        blocks, start = k // K * (K // BLOCK), step * (K // BLOCK)
        left_scales = rows_of(a_scales, first, M, blocks, start, K // BLOCK)
        right_scales = rows_of(b_scales, 0, N, blocks, start, K // BLOCK)
        acc = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, acc)
    tl.store(c + (first + tl.arange(0, M)[:, None]) * N + tl.arange(0, N)[None, :], acc)


@triton.jit
def tiled_scales(scales, tile, step, ROWS: tl.constexpr, COUNT: tl.constexpr):
    """Scales are stored as tensor cores take them, so that `tcgen05.cp` can bring them in."""
    tiles = scales.load([0, tile * (ROWS // 128), step * (COUNT // 4), 0, 0])
    return (
        tiles.reshape(ROWS // 128, COUNT // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, COUNT)
    )


@triton.jit
def tma_dot_scaled(
    a,
    b,
    a_scales,
    b_scales,
    c,
    k,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    BLOCK: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):
    tile, acc = tl.program_id(0), tl.zeros((M, N), tl.float32)
    for step in tl.range(k // K, warp_specialize=SPECIALIZE):
        left, right = (
            a.load([tile * M, step * a.block_shape[1]]),
            b.load([0, step * b.block_shape[1]]),
        )
        left_scales = tiled_scales(a_scales, tile, step, M, K // BLOCK)
        right_scales = tiled_scales(b_scales, 0, step, N, K // BLOCK)
        acc = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, acc)
    c.store([tile * M, 0], acc.to(c.dtype))


@triton.jit
def persistent(a, b, c, tiles, k, SPECIALIZE: tl.constexpr, FLATTEN: tl.constexpr):
    """c = a @ b.T. With `SPECIALIZE`, Triton gives loads, products and stores their own warps."""
    first, stride = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(first, tiles, stride, flatten=FLATTEN, warp_specialize=SPECIALIZE):
        row, acc = tile * c.block_shape[0], tl.zeros(c.block_shape, tl.float32)
        for start in range(0, k, a.block_shape[1]):
            acc = tl.dot(a.load([row, start]), b.load([0, start]).T, acc)
        c.store([row, 0], acc.to(c.dtype))


@triton.jit
def flash(
    q,
    k,
    v,
    out,
    scale,
    length,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):
    """Attention with an online softmax, by tensor maps that it makes itself."""
    queries = tl.make_tensor_descriptor(q, [length, D], [D, 1], [M, D])
    keys = tl.make_tensor_descriptor(k, [length, D], [D, 1], [N, D])
    values = tl.make_tensor_descriptor(v, [length, D], [D, 1], [N, D])
    first = tl.program_id(0) * M
    query, acc = queries.load([first, 0]), tl.zeros((M, D), tl.float32)
    peak, total = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    for start in tl.range(0, length, N, warp_specialize=SPECIALIZE):
        score = tl.dot(query, keys.load([start, 0]).T) * scale
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weight, 1)
        acc = tl.dot(weight.to(query.dtype), values.load([start, 0]), acc * decay[:, None])
    at = (first + tl.arange(0, M)[:, None]) * D + tl.arange(0, D)[None, :]
    tl.store(out + at, acc / total[:, None])


@triton.jit
def gathered_dot(a, b, c, sources, targets, k, M: tl.constexpr):
    """c[targets] = a[sources] @ b.T"""
    row = tl.program_id(0) * M + tl.arange(0, M)
    chosen, acc = tl.load(sources + row), tl.zeros((M, c.block_shape[1]), tl.float32)
    for start in range(0, k, a.block_shape[1]):
        acc = tl.dot(a.gather(chosen, start), b.load([0, start]).T, acc)
    c.scatter(acc.to(c.dtype), tl.load(targets + row), 0)


def _build(kernel, capability, signature, *constants, **options):
    names = kernel.arg_names[len(kernel.arg_names) - len(constants) :]
    constants = dict(zip(names, constants, strict=True))
    return Build(kernel, signature, constants, {"num_stages": 2, **options}, capability)


def _map(kind, *box):
    return f"tensordesc<{kind}[{','.join(map(str, box))}]>"


def dot_of(capability, kinds, sizes, a="MK", b="NK", **options):
    signature = " ".join(f"*{kind}" for kind in kinds.split())
    return _build(dot, capability, f"{signature} i32:16", *sizes, a, b, **options)


def scaled_of(capability, a, b, block, sizes, **options):
    signature = " ".join(f"*{_TYPES[each]}" for each in (a, b, block, block))
    return _build(
        dot_scaled, capability, f"{signature} *fp32 i32:16", *sizes, a, b, block, **options
    )


def tma_scaled_of(capability, a, b, block, sizes, specialize=False, **options):
    m, n, k = sizes
    maps = [
        _map(_TYPES[kind], rows, k // (1 + (kind == "e2m1"))) for kind, rows in [(a, m), (b, n)]
    ]
    maps += [_map(_TYPES[block], 1, rows // 128, k // block // 4, 2, 256) for rows in (m, n)]
    signature = " ".join([*maps, _map("fp16", m, n), "i32"])
    return _build(tma_dot_scaled, capability, signature, *sizes, a, b, block, specialize, **options)


def persistent_of(capability, kind, sizes, specialize=False, flatten=False, **options):
    m, n, k = sizes
    signature = f"{_map(kind, m, k)} {_map(kind, n, k)} {_map('fp16', m, n)} i32 i32"
    return _build(persistent, capability, signature, specialize, flatten, **options)


def flash_of(capability, kind, sizes, specialize=False, **options):
    signature = f"*{kind} *{kind} *{kind} *fp16 fp32 i32:16"
    return _build(flash, capability, signature, *sizes, specialize, **options)


def gathered_of(capability, sizes, **options):
    m, n, k = sizes
    signature = f"{_map('fp16', 1, k)} {_map('fp16', n, k)} {_map('fp16', 1, n)} *i32 *i32 i32"
    return _build(gathered_dot, capability, signature, m, **options)


BUILDS = {
    "dot_sm80_bf16": dot_of(80, "bf16 bf16 fp32", (32, 32, 32), "KM", "KN", num_stages=3),
    "dot_sm80_tf32": dot_of(80, "fp32 fp32 fp32", (32, 16, 16)),
    "dot_sm80_s8": dot_of(80, "i8 i8 i32", (32, 16, 64)),
    "dot_sm89_fp8": dot_of(89, "fp8e4nv fp8e5 fp32", (32, 16, 64)),
    "dot_sm100_f16": dot_of(100, "fp16 fp16 fp16", (64, 32, 32), "KM", "KN"),
    "dot_sm100_stealing": dot_of(100, "bf16 bf16 fp32", (128, 16, 16), clc=True),
    "dot_sm120_fp8": dot_of(120, "fp8e5 fp8e4nv fp32", (32, 32, 64), "MK", "KN"),
    "dot_scaled_sm100_mxfp8": scaled_of(100, "e4m3", "e5m2", 32, (128, 16, 128)),
    "dot_scaled_sm100_mxfp4": scaled_of(100, "e2m1", "e2m1", 32, (128, 16, 128)),
    "dot_scaled_sm120_mxfp8": scaled_of(120, "e4m3", "e4m3", 32, (32, 16, 64)),
    "dot_scaled_sm120_mxfp4": scaled_of(120, "e2m1", "e2m1", 32, (32, 16, 128)),
    "dot_scaled_sm120_nvfp4": scaled_of(120, "e2m1", "e2m1", 16, (32, 16, 128)),
    "tma_dot_scaled_nvfp4": tma_scaled_of(100, "e2m1", "e2m1", 16, (128, 128, 128)),
    "tma_dot_scaled_mixed": tma_scaled_of(100, "e4m3", "e2m1", 32, (128, 128, 128)),
    "persistent_sm100": persistent_of(100, "fp16", (128, 32, 32), specialize=True, flatten=True),
    "persistent_sm120": persistent_of(120, "bf16", (64, 32, 32)),
    "flash_sm80": flash_of(80, "fp16", (64, 16, 16)),
    "flash_sm100": flash_of(100, "fp16", (128, 32, 32)),
    "gathered_dot": gathered_of(100, (64, 32, 32)),
}
