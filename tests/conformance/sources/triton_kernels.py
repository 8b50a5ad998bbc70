"""Kernels for Triton to compile. It chooses their layouts, pipelines and barriers itself."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.conformance.sources.build import Build


@triton.jit
def saxpy(x, y, alpha, n):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax(x, y, width):
    column = tl.arange(0, 256)
    at, inside = tl.program_id(0) * width + column, column < width
    row = tl.load(x + at, inside, -float("inf"))
    weight = tl.exp(row - tl.max(row))
    tl.store(y + at, weight / tl.sum(weight), inside)


@triton.jit
def layer_norm(x, gain, y):
    column = tl.arange(0, 512)
    at = tl.program_id(0) * 512 + column
    row = tl.load(x + at).to(tl.float32)
    row -= tl.sum(row) / 512
    tl.store(y + at, row * tl.rsqrt(tl.sum(row * row) / 512 + 1e-5) * tl.load(gain + column))


@triton.jit
def special_functions(x, y):
    i = tl.arange(0, 128)
    v = tl.load(x + i)
    tl.store(y + i, libdevice.tanh(v))
    tl.store(y + 128 + i, tl.erf(v))
    tl.store(y + 256 + i, tl.log(tl.abs(v)))
    tl.store(y + 384 + i, tl.sigmoid(v))
    tl.store(y + 512 + i, libdevice.atan(v))


@triton.jit
def narrow_floats(x, half, brain, e4m3, e5m2, back):
    i = tl.arange(0, 512)
    v = tl.load(x + i)
    tl.store(half + i, v)
    tl.store(brain + i, v)
    small, wide = v.to(tl.float8e4nv), v.to(tl.float8e5)
    tl.store(e4m3 + i, small)
    tl.store(e5m2 + i, wide)
    tl.store(back + i, small.to(tl.float32) - wide.to(tl.float32))


@triton.jit
def philox(out, seed):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.randint(seed, i))


@triton.jit
def cumulative_sum(x, y):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + i, tl.cumsum(tl.load(x + i)))


@triton.jit
def sort(x, y):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + i, tl.sort(tl.load(x + i)))


@triton.jit
def argmax(x, y):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + tl.program_id(0), tl.argmax(tl.load(x + i), 0))


@triton.jit
def histogram(x, counts):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.atomic_add(counts + tl.arange(0, 32), tl.histogram(tl.load(x + i), 32), sem="relaxed")


@triton.jit
def gather(x, index, y):
    i = tl.arange(0, 256)
    tl.store(y + i, tl.gather(tl.load(x + i), tl.load(index + i), 0))


@triton.jit
def transpose(x, y):
    row, column = tl.arange(0, 32), tl.arange(0, 64)
    tile = tl.load(x + row[:, None] * 64 + column[None, :])
    tl.store(y + column[:, None] * 32 + row[None, :], tile.T)


@triton.jit
def atomics(x, total, half_total, largest):
    i = tl.arange(0, 512)
    v = tl.load(x + tl.program_id(0) * 512 + i)
    tl.atomic_add(total + i, v, sem="relaxed")
    tl.atomic_add(half_total + i, v.to(tl.float16), sem="relaxed")
    tl.atomic_max(largest + i, v, sem="relaxed")


@triton.jit
def locked_sum(x, total, lock):
    i = tl.arange(0, 128)
    v = tl.load(x + tl.program_id(0) * 128 + i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + v)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def matmul(a, b, c, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    """c = a @ b.T, by pointers."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = tl.program_id(1) * 32 + tl.arange(0, 32)
    acc = tl.zeros((TILE, 32), c.dtype.element_ty)
    for start in range(0, k, STEP):
        depth = start + tl.arange(0, STEP)
        left = tl.load(a + row[:, None] * k + depth[None, :])
        right = tl.load(b + column[None, :] * k + depth[:, None])
        acc = tl.dot(left, right, acc, out_dtype=c.dtype.element_ty)
    tl.store(c + row[:, None] * n + column[None, :], acc)


@triton.jit
def tma_matmul(a, b, c, tiles, k):
    """Persistent: each program takes several tiles of rows."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        acc = tl.zeros(c.block_shape, tl.float32)
        for start in range(0, k, a.block_shape[1]):
            acc = tl.dot(a.load([tile * c.block_shape[0], start]), b.load([start, 0]), acc)
        c.store([tile * c.block_shape[0], 0], acc.to(c.dtype))


@triton.jit
def specialized_matmul(a, b, c, m, k):
    """Triton splits this into a producer and two consumers, which each take half of the rows."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 32])
    right = tl.make_tensor_descriptor(b, [k, 64], [64, 1], [32, 64])
    result = tl.make_tensor_descriptor(c, [m, 64], [64, 1], [128, 64])
    row, acc = tl.program_id(0) * 128, tl.zeros((128, 64), tl.float32)
    for start in tl.range(0, k, 32, warp_specialize=True):
        acc = tl.dot(left.load([row, start]), right.load([start, 0]), acc)
    result.store([row, 0], acc.to(tl.float16))


@triton.jit
def attention(q, k, v, out, scale):
    """Causal, with the running maximum and sum of an online softmax."""
    first = tl.program_id(0) * 64
    query, row = q.load([first, 0]), first + tl.arange(0, 64)
    peak, total = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    acc = tl.zeros((64, 32), tl.float32)
    for start in range(0, first + 64, 32):
        score = tl.dot(query, k.load([start, 0]).T) * scale
        score = tl.where(row[:, None] >= start + tl.arange(0, 32)[None, :], score, -1e30)
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp(score - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weight, 1)
        acc = tl.dot(weight.to(tl.float16), v.load([start, 0]), acc * decay[:, None])
    out.store([first, 0], (acc / total[:, None]).to(tl.float16))


@triton.jit
def device_tensor_map(x, y, rows, columns):
    """The kernel builds its own tensor map, in scratch memory."""
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [16, 32])
    tile = source.load([tl.program_id(0) * 16, 8])
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(y + row[:, None] * 32 + tl.arange(0, 32)[None, :], tile)


def _matmul(operand, result, tile=64, step=32, **options):
    signature = f"*{operand} *{operand} *{result} i32:16 i32:16"
    return Build(matmul, signature, {"TILE": tile, "STEP": step}, {"num_stages": 3, **options})


def _tma_matmul(m, n, k, **options):
    maps = [f"tensordesc<fp16[{rows},{columns}]>" for rows, columns in [(m, k), (k, n), (m, n)]]
    signature = " ".join([*maps, "i32 i32"])
    return Build(tma_matmul, signature, options={"num_stages": 2, **options})


BUILDS = {
    "saxpy": Build(saxpy, "*fp32 *fp32 fp32 i32:16"),
    "softmax": Build(softmax, "*fp32 *fp32 i32"),
    "layer_norm": Build(layer_norm, "*bf16 *fp32 *bf16"),
    "special_functions": Build(special_functions, "*fp32 *fp32"),
    "narrow_floats": Build(narrow_floats, "*fp32 *fp16 *bf16 *fp8e4nv *fp8e5 *fp32"),
    "philox": Build(philox, "*u32 i64"),
    "cumulative_sum": Build(cumulative_sum, "*i32 *i32"),
    "sort": Build(sort, "*fp32 *fp32", options={"num_warps": 2}),
    "argmax": Build(argmax, "*fp32 *i32"),
    "histogram": Build(histogram, "*i32 *i32"),
    "gather": Build(gather, "*i64 *i32 *i64"),
    "transpose": Build(transpose, "*fp16 *fp16"),
    "atomics": Build(atomics, "*fp32 *fp32 *fp16 *fp32"),
    "locked_sum": Build(locked_sum, "*i32 *i32 *i32"),
    "matmul_bf16": _matmul("bf16", "fp32"),
    "matmul_tf32": _matmul("fp32", "fp32", step=16),
    "matmul_e4m3": _matmul("fp8e4nv", "fp32", step=64),
    "matmul_s8": _matmul("i8", "i32", step=64),
    # Under 64 rows there is no wgmma, so these two use ldmatrix and mma.sync.
    "matmul_f16": _matmul("fp16", "fp32", tile=32),
    "matmul_f64": _matmul("fp64", "fp64", tile=32, step=16),
    "tma_matmul_plain": _tma_matmul(64, 128, 32),
    "specialized_matmul": Build(
        specialized_matmul, "*fp16 *fp16 *fp16 i32 i32:16", options={"num_stages": 2}
    ),
    "tma_matmul_cluster": _tma_matmul(128, 64, 32, num_ctas=2),
    "attention": Build(
        attention,
        " ".join(f"tensordesc<fp16[{rows},32]>" for rows in (64, 32, 32, 64)) + " fp32",
        options={"num_stages": 2},
    ),
    "device_tensor_map": Build(device_tensor_map, "*fp32 *fp32 i32 i32:16"),
}
