"""wgmma, mma.sync, wmma and the matrix moves, from nvcc."""

import numpy as np

from tests.conformance.arrays import blank, normal, product, summable
from tests.conformance.case import Output, Trial, case

# Kernel: M, N, K and the types of a, b and c.
WGMMA = {
    "k_none": (64, 24, 32, "f16 f16 f32"),
    "k_32": (64, 32, 32, "f16 f16 f32"),
    "k_64": (64, 64, 64, "f16 f16 f32"),
    "k_128": (64, 128, 64, "f16 f16 f32"),
    "mn_none": (64, 16, 32, "f16 f16 f32"),
    "mn_32": (64, 16, 32, "f16 f16 f32"),
    "mn_64": (64, 16, 64, "bf16 bf16 f32"),
    "mn_128": (128, 16, 64, "f16 f16 f32"),
    "wide_none": (64, 32, 32, "f16 f16 f32"),
    "widest": (64, 256, 16, "f16 f16 f32"),
    "half_sum": (64, 16, 32, "f16 f16 f16"),
    "negate_a": (64, 8, 16, "f16 f16 f32"),
    "negate_b": (64, 8, 16, "f16 f16 f32"),
    "shared_tf32": (64, 16, 32, "tf32 tf32 f32"),
    "shared_fp8": (64, 16, 64, "e4m3 e5m2 f32"),
    "shared_int8": (64, 16, 128, "s8 u8 s32"),
    "registers_f16": (128, 32, 32, "f16 f16 f32"),
    "registers_bf16": (64, 16, 32, "bf16 bf16 f32"),
    "registers_tf32": (64, 16, 16, "tf32 tf32 f32"),
    "registers_fp8": (64, 16, 32, "e5m2 e4m3 f16"),
    "registers_int8": (64, 16, 32, "u8 s8 s32"),
}


def operands(rng, m, n, k, kinds):
    shapes = [(m, k), (n, k), (m, n)]
    return [summable(rng, shape, kind) for shape, kind in zip(shapes, kinds, strict=True)]


@case("cuda/wgmma", kernel=WGMMA)
def wgmma(rng, kernel):
    m, n, k, kinds = WGMMA[kernel]
    a, b, c = operands(rng, m, n, k, kinds.split())
    want = c + product(a, b.T) * (-1 if kernel.startswith("negate") else 1)
    return Trial(kernel, (a, b, c), [Output(c, want)], block=2 * m)


@case("cuda/wgmma", kernel=["shared_tf32", "registers_tf32"])
def wgmma_truncates_tf32(rng, kernel):
    """Of an f32 operand, the 13 low bits are ignored and not rounded."""
    m, n, k, kinds = WGMMA[kernel]
    a, b, c = operands(rng, m, n, k, kinds.split())
    want = c + product(a, b.T)
    for operand in (a, b):
        operand.view(np.uint32)[operand != 0] |= 0x1FFF
    return Trial(kernel, (a, b, c), [Output(c, want)])


@case("cuda/wgmma")
def wgmma_saturates(rng):
    a, b, _ = operands(rng, 64, 8, 32, ["s8", "s8", "s32"])
    c = rng.choice(np.array([2**31 - 999, -(2**31) + 999], np.int32), (64, 8))
    want = np.clip(c + product(a, b.T), -(2**31), 2**31 - 1)
    return Trial("saturate", (a, b, c), [Output(c, want)])


@case("cuda/wgmma")
def wgmma_of_fractions(rng):
    a, b, c = normal(rng, (64, 64), "f16"), normal(rng, (128, 64), "f16"), normal(rng, (64, 128))
    return Trial("k_128", (a, b, c), [Output(c, c + product(a, b.T), atol=1e-4)])


MMA = [
    *(f"16x8x{k}_{kinds}" for k in (8, 16) for kinds in ("f16_f16_f16", "f16_f16_f32")),
    *(f"16x8x{k}_bf16_bf16_f32" for k in (8, 16)),
    *(f"16x8x{k}_tf32_tf32_f32" for k in (4, 8)),
    *(f"{shape}_f64_f64_f64" for shape in ("8x8x4", "16x8x4", "16x8x8", "16x8x16")),
    "8x8x16_s8_s8_s32",
    "16x8x16_u8_s8_s32",
    "16x8x32_s8_u8_s32",
    "16x8x32_e4m3_e5m2_f32",
]


@case("cuda/mma", form=MMA)
def mma(rng, form):
    shape, *kinds = form.split("_")
    a, b, c = operands(rng, *map(int, shape.split("x")), kinds)
    return Trial(f"mma_{form}", (a, b, c), [Output(c, c + product(a, b.T))], block=32)


@case("cuda/mma", way=["ld", "st"], form=["x1", "x2", "x4", "x1_trans", "x2_trans", "x4_trans"])
def matrix_move(rng, way, form):
    x, y = normal(rng, (16, 16), "f16"), blank((16, 16), "f16")
    return Trial(f"{way}matrix_{form}", (x, y), [Output(y, x)], block=32)


@case("cuda/mma")
def movmatrix(rng):
    x, y = normal(rng, (8, 8), "f16"), blank((8, 8), "f16")
    return Trial("movmatrix", (x, y), [Output(y, x.T.copy())], block=32)


WMMA = [
    "16x16x16_f16_f32_row_col_row",
    "16x16x16_f16_f16_col_row_col",
    "32x8x16_f16_f32_row_row_col",
    "8x32x16_f16_f16_col_col_row",
    "16x16x16_bf16_f32_col_col_row",
    "8x32x16_bf16_f32_row_row_row",
    "16x16x8_tf32_f32_row_row_col",
    "16x16x16_s8_s32_row_col_row",
    "32x8x16_u8_s32_col_row_row",
    "8x8x4_f64_f64_row_col_row",
]


@case("cuda/mma", form=WMMA)
def wmma(rng, form):
    shape, operand, result, *orders = form.split("_")
    m, n, k = map(int, shape.split("x"))
    a, b, c = operands(rng, 32, 32, 32, [operand, operand, result])
    want = c.astype(np.float64)
    left, right, corner = (
        array if order == "row" else array.T
        for array, order in zip((a, b, want), orders, strict=True)
    )
    corner[:m, :n] = 2 * (corner[:m, :n] + product(left[:m, :k], right[:k, :n]))
    return Trial(f"wmma_{form}", (a, b, c), [Output(c, want)], block=32)
