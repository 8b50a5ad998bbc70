"""Triton's counterparts of our kernels, with the same tiles. Compiling them needs no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_ALIGNED = [["tt.divisibility", 16]]


@triton.jit
def fill(x):
    tl.store(x + tl.arange(0, 256), 1.0)


@triton.jit
def saxpy(alpha, x, y, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + i, alpha * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def _load(source, row, k, side, depth, ROWS: tl.constexpr, K: tl.constexpr, TMA: tl.constexpr):
    """As ours, it gives zeros past the edges."""
    if TMA:
        return source.load([row, k])
    else:
        rows, columns = row + tl.arange(0, ROWS)[:, None], tl.arange(0, K)[None, :]
        inside = (rows < side) & (columns < depth - k)
        return tl.load(source + rows.to(tl.int64) * depth + columns + k, inside, 0.0)


@triton.jit
def _store(target, row, column, side, tile, TMA: tl.constexpr):
    if TMA:
        target.store([row, column], tile.to(tl.bfloat16))
    else:
        rows = row + tl.arange(0, tile.shape[0])[:, None]
        columns = column + tl.arange(0, tile.shape[1])[None, :]
        tl.store(target + rows * side + columns, tile.to(tl.bfloat16))


@triton.jit
def matmul(
    a, b, c, scales_a, scales_b, m, n, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TMA: tl.constexpr, SUMS: tl.constexpr,
):  # fmt: skip
    """`SUMS` is "plain", "promoted", or "scaled" by 1x128 of A and 128x128 of B."""
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total, blocks = tl.zeros((M, N), tl.float32), tl.cdiv(depth, 128)
    for k in range(0, depth, K):
        x, y = _load(a, row, k, m, depth, M, K, TMA), _load(b, column, k, n, depth, N, K, TMA)
        if SUMS == "plain":
            total = tl.dot(x, y.T, total)
        elif SUMS == "promoted":
            total = _added(total, tl.dot(x, y.T))
        else:
            rows = row + tl.arange(0, M)
            scale = tl.load(scales_a + rows * blocks + k // 128, rows < m, 0.0)
            scale *= tl.load(scales_b + column // 128 * blocks + k // 128)
            total += tl.dot(x, y.T) * scale[:, None]
    _store(c, row, column, n, total, TMA)


@triton.jit
def _added(total, part):
    """Triton would fold a plain sum into the product, and so undo the promotion."""
    return tl.inline_asm_elementwise(
        "add.f32 $0, $1, $2;", "=f,f,f", [total, part], tl.float32, True, 1
    )


@triton.jit
def _attend(scores, values, scale, row_max, total, sums):
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    total = total * rescale + tl.sum(weights, 1)
    return new_max, total, tl.dot(weights.to(tl.bfloat16), values, sums * rescale[:, None])


@triton.jit
def attention(
    q, k, v, out, scale, length,
    causal: tl.constexpr, Q: tl.constexpr, KV: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(1) * length
    row, end = first + tl.program_id(0) * Q, first + length
    queries = _load(q, row, 0, end, 128, Q, 128, TMA)
    row_max, total = tl.full((Q,), -1e30, tl.float32), tl.zeros((Q,), tl.float32)
    sums = tl.zeros((Q, 128), tl.float32)
    for key in range(first, row if causal else end, KV):
        scores = tl.dot(queries, _load(k, key, 0, end, 128, KV, 128, TMA).T)
        values = _load(v, key, 0, end, 128, KV, 128, TMA)
        row_max, total, sums = _attend(scores, values, scale, row_max, total, sums)
    if causal:
        # As in ours, only the steps on the diagonal have a mask.
        for step in tl.static_range(0, Q, KV):
            seen = step + tl.arange(0, KV)[None, :] <= tl.arange(0, Q)[:, None]
            scores = tl.dot(queries, _load(k, row + step, 0, end, 128, KV, 128, TMA).T)
            scores = tl.where(seen, scores, float("-inf"))
            values = _load(v, row + step, 0, end, 128, KV, 128, TMA)
            row_max, total, sums = _attend(scores, values, scale, row_max, total, sums)
    _store(out, row, 0, 128, sums / total[:, None], TMA)


def _arrays(tma, dtype, *boxes):
    return [f"tensordesc<{dtype}[{rows}, {side}]>" if tma else f"*{dtype}" for rows, side in boxes]


def _compiled(kernel, types, constants, chip=90, warps=8, stages=1, aligned=False) -> bytes:
    """`aligned` says that pointers and integers are multiples of 16, as a launch would find."""
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    constants = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    hinted = [at for at, kind in enumerate(types) if aligned and kind.startswith(("*", "i"))]
    source = ASTSource(kernel, signature, constants, {(at,): _ALIGNED for at in hinted})
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, GPUTarget("cuda", chip, 32), options).asm["cubin"]


def matmul_cubin(chip, tma, dtype, sums, tile, warps, stages) -> bytes:
    m, n, k = tile
    types = *_arrays(tma, dtype, (m, k), (n, k)), *_arrays(tma, "bf16", (m, n))
    types += "*fp32", "*fp32", "i32", "i32", "i32"
    return _compiled(matmul, types, (*tile, tma, sums), chip, warps, stages, aligned=True)


@triton.jit
def _scales(source, tile, step, ROWS: tl.constexpr, ATOMS: tl.constexpr):
    atoms = source.load([0, tile * (ROWS // 128), step * ATOMS, 0, 0])
    by_row = atoms.reshape(ROWS // 128, ATOMS, 32, 4, 4).trans(0, 3, 2, 1, 4)
    return by_row.reshape(ROWS, 4 * ATOMS)


@triton.jit
def block_scaled(
    a, of_a, b, of_b, c, steps,
    M: tl.constexpr, N: tl.constexpr, BYTES: tl.constexpr, ATOMS: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    i, j, total = tl.program_id(0), tl.program_id(1), tl.zeros((M, N), tl.float32)
    for step in range(steps):
        of_x, of_y = _scales(of_a, i, step, M, ATOMS), _scales(of_b, j, step, N, ATOMS)
        x, y = a.load([i * M, step * BYTES]), b.load([j * N, step * BYTES]).T
        total = tl.dot_scaled(x, of_x, KIND, y, of_y, KIND, total)
    c.store([i * M, j * N], total.to(tl.bfloat16))


def block_scaled_cubin(chip, is_nvfp4, tile, stages) -> bytes:
    """Else it is mxfp8. The tile's K counts bytes, and the scales are interleaved."""
    m, n, k = tile
    numbers, scales, atoms = ("u8", "fp8e4nv", k // 32) if is_nvfp4 else ("fp8e4nv", "u8", k // 128)
    types = []
    for rows in m, n:
        types += _arrays(True, numbers, (rows, k))
        types.append(f"tensordesc<{scales}[1, {rows // 128}, {atoms}, 2, 256]>")
    types += *_arrays(True, "bf16", (m, n)), "i32"
    constants = *tile, atoms, "e2m1" if is_nvfp4 else "e4m3"
    return _compiled(block_scaled, types, constants, chip, 8, stages)


def attention_cubin(chip, tma, causal, tile, warps, stages) -> bytes:
    of_q, of_kv = ((side, 128) for side in tile)
    types = *_arrays(tma, "bf16", of_q, of_kv, of_kv, of_q), "fp32", "i32"
    return _compiled(attention, types, (causal, *tile, tma), chip, warps, stages, aligned=not tma)


def cubin(name: str) -> bytes:
    """For the H100."""
    if name.endswith("attention"):
        return attention_cubin(90, True, name == "causal_attention", (128, 128), 8, 2)
    if name == "gemm":
        return matmul_cubin(90, True, "bf16", "plain", (128, 256, 64), 8, 4)
    vectors = {"fill": (fill, ["*fp32"]), "saxpy": (saxpy, ["fp32", "*fp32", "*fp32", "i32"])}
    return _compiled(*vectors[name], ())
