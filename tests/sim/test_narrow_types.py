"""fp6, fp4 and block scales, in `cvt`, `mma` and `ldmatrix`. Layouts are the PTX manual's."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler import toolchain

pytestmark = pytest.mark.nvdsl_on("rtx5090")

TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
LANE = np.arange(32)[:, None]
GROUP, THREAD = LANE // 4, LANE % 4


def each_lane(body, *columns, results=1):
    """Runs statements that compute `d0`... from the words `r0`... of each lane's row."""
    rows = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint32) for x in columns])
    count, out = rows.shape[1], np.zeros((len(rows), results), np.uint32)
    target = nv.Architecture.of(nv.device_info().compute_capability)
    text = f""".version 9.1
.target {target}
.address_size 64
.visible .entry k(.param .u64 rows, .param .u64 out)
{{
.reg .b32 t, at, r<{count}>, d<4>; .reg .b64 x, y; .reg .b16 h, g; .reg .b8 byte;
.shared .align 16 .b8 tile[512];
mov.u32 t, %tid.x; ld.param.u64 x, [rows]; ld.param.u64 y, [out];
mad.wide.u32 x, t, {4 * count}, x; mad.wide.u32 y, t, {4 * results}, y;
mov.u32 at, tile; mad.lo.u32 at, t, 16, at;
{"".join(f"ld.global.b32 r{i}, [x+{4 * i}];" for i in range(count))}
{body}
{"".join(f"st.global.b32 [y+{4 * i}], d{i};" for i in range(results))}
}}
"""
    command = [toolchain.ptxas(), "-arch", str(target), "-o", "/dev/null", "-"]
    assembled = subprocess.run(command, input=text, capture_output=True, text=True)
    assert assembled.returncode == 0, assembled.stderr
    nv.load_ptx(text)["k"][1, len(rows)](rows, out)
    return out


def codes(values, name):
    return values.astype(TYPES[name]).view(np.uint8)


def vector(first, count, name="r"):
    return "{" + ",".join(f"{name}{first + i}" for i in range(count)) + "}"


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2"])
def test_conversions_round_to_nearest_and_saturate(name):
    x = np.float32([*np.arange(-480, 481) / 16, np.inf, -np.inf, np.nan])
    bits, held = (4, "byte") if name == "e2m1" else (8, "h")
    body = f"""cvt.rn.satfinite.{name}x2.f32 {held}, r0, r1; cvt.u32.u{2 * bits} d0, {held};
        cvt.rn.f16x2.{name}x2 d1, {held};"""
    out = each_lane(body, x, x[::-1], results=2)
    most = float(ml_dtypes.finfo(TYPES[name]).max)
    want = np.nan_to_num(x, nan=most).clip(-most, most).astype(TYPES[name])
    high, low = want.view(np.uint8).astype(int), want[::-1].view(np.uint8)
    np.testing.assert_array_equal(out[:, 0], high << bits | low)
    np.testing.assert_array_equal(out.view(np.float16)[:, 3], want.astype(np.float16))


@pytest.mark.parametrize(("mode", "whole"), [("rz", np.floor), ("rp", np.ceil)])
def test_scales_are_powers_of_two(mode, whole):
    x = np.float32([0, 1e-45, 2.0**-127, 1.5 * 2.0**-127, 0.3, 1, 1.01, 3e38, np.inf, np.nan])
    body = f"cvt.{mode}.satfinite.ue8m0x2.f32 h, r0, r0; cvt.rn.bf16x2.ue8m0x2 d0, h;"
    got = each_lane(body, x).view(ml_dtypes.bfloat16)[:, 1].astype(np.float32)
    exponents = whole(np.log2(np.maximum(x.astype(float), 2.0**-127)))
    np.testing.assert_array_equal(got, 2.0 ** np.minimum(exponents, 127))


def test_s2f6_is_scaled_fixed_point():
    x, form = np.float32([0.1, -3, 7.9, 100]), "cvt.rn.satfinite.scaled::n2::ue8m0"
    body = f"mov.b16 g, 0x8181; {form}.s2f6x2.f32 h, r0, r0, g; {form}.bf16x2.s2f6x2 d0, h, g;"
    got = each_lane(body, x).view(ml_dtypes.bfloat16)[:, 0].astype(np.float32)
    np.testing.assert_array_equal(got, np.rint(x * 16).clip(-127, 127) / 16)


@pytest.mark.nvdsl_on("b200")
def test_stochastic_rounding_is_unbiased():
    random = np.arange(256, dtype=np.uint32)
    x = np.tile(np.float32([1.125, -2.5, 0.25, 4.5]), (256, 1))
    body = "cvt.rs.satfinite.e2m1x4.f32 h, {r0, r1, r2, r3}, r4; cvt.u32.u16 d0, h;"
    nibbles = each_lane(body, x, random * 0x01010101) >> [12, 8, 4, 0] & 15
    assert (nibbles.astype(np.uint8).view(TYPES["e2m1"]).astype(float).mean(axis=0) == x[0]).all()
    x = np.full(256, 1 + 2.0**-9, np.float32)
    halves = each_lane("cvt.rs.bf16x2.f32 d0, r0, r0, r1;", x, random * 0x01000100)
    assert (halves.view(ml_dtypes.bfloat16).astype(float).mean(axis=0) == x[0]).all()


def fragment(matrix, name, packed):
    """A's registers, or those of B's transpose, from "Matrix Fragments for mma.m16n8k32"."""
    data = codes(matrix, name)
    data = data[:, ::2] | data[:, 1::2] << 4 if packed else data << 2 * (name == "e2m1")
    tiles, i = len(matrix) // 8, np.arange(len(matrix))
    return data[GROUP + 8 * (i // 4 % tiles), 4 * THREAD + i % 4 + 16 * (i // 4 // tiles)]


def operands(rng, names, k):
    a, b = (rng.choice([-3, -1.5, 0, 0.5, 1, 4], (rows, k)) for rows in (16, 8))
    c, i = rng.integers(-9, 9, (16, 8)).astype(np.float32), np.arange(4)
    at = GROUP + 8 * (i // 2), 2 * THREAD + i % 2
    return a, b, c, at, [fragment(a, names[0], k == 64), fragment(b, names[1], k == 64), c[at]]


OPERANDS = f"{vector(0, 4, 'd')}, {vector(0, 4)}, {vector(4, 2)}, {vector(6, 4)}"


@pytest.mark.parametrize("names", [("e2m1", "e4m3"), ("e3m2", "e2m3"), ("e5m2", "e2m1")])
def test_mixed_products(names, rng):
    a, b, c, at, registers = operands(rng, names, 32)
    body = f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.{'.'.join(names)}.f32 {OPERANDS};"
    got = each_lane(body, *registers, results=4).view(np.float32)
    np.testing.assert_array_equal(got, (a @ b.T + c)[at])


@pytest.mark.parametrize(
    ("kind", "names", "scale", "count", "selectors"),
    [
        ("mxf8f6f4", ("e4m3", "e2m1"), "ue8m0", 1, (3, 1, 1, 2)),
        ("mxf4", ("e2m1", "e2m1"), "ue8m0", 2, (2, 0, 0, 3)),
        ("mxf4nvf4", ("e2m1", "e2m1"), "ue4m3", 4, (0, 1, 0, 1)),
    ],
)
def test_block_scaled_products(kind, names, scale, count, selectors, rng):
    k = 32 if kind == "mxf8f6f4" else 64
    a, b, c, at, registers = operands(rng, names, k)
    held_a, held_b = 2.0 ** rng.integers(-3, 4, (2, 32, 4))
    byte_a, thread_a, byte_b, thread_b = selectors
    rows = np.arange(16)
    scale_a = held_a[4 * (rows % 8) + 2 * thread_a + rows // 8, byte_a : byte_a + count]
    scale_b = held_b[4 * rows[:8] + thread_b, byte_b : byte_b + count]
    body = f"""mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale.scale_vec::{count}X\
.f32.{".".join(names)}.f32.{scale} {OPERANDS},
        r10, {{{byte_a}, {thread_a}}}, r11, {{{byte_b}, {thread_b}}};"""
    got = each_lane(body, *registers, codes(held_a, scale), codes(held_b, scale), results=4)
    a, b = a * scale_a.repeat(k // count, axis=1), b * scale_b.repeat(k // count, axis=1)
    np.testing.assert_array_equal(got.view(np.float32), (a @ b.T + c)[at])


FILL = "st.shared.v4.b32 [at], {r0, r1, r2, r3}; bar.sync 0;"


@pytest.mark.parametrize(("source", "bits"), [("b8", 8), ("b6x16_p32", 6), ("b4x16_p64", 4)])
def test_ldmatrix_unpacks_and_transposes_bytes(source, bits, rng):
    values, i = rng.integers(0, 2**bits, (32, 16)), np.arange(16)
    rows = [sum(int(v) << bits * at for at, v in enumerate(row)) for row in values]
    padding = -1 << 16 * bits & 2**128 - 1
    data = np.array([list((row | padding).to_bytes(16, "little")) for row in rows], np.uint8)
    types = source if bits == 8 else f"b8x16.{source}"
    forms = {"m16n16.x2.trans": (16 * (i // 8) + 4 * THREAD + i % 4, GROUP + 8 * (i // 4 % 2))}
    if bits < 8:
        forms["m8n16.x4"] = 8 * (i // 4) + GROUP, 4 * THREAD + i % 4
    for form, at in forms.items():
        body = f"{FILL} ldmatrix.sync.aligned.{form}.shared.{types} {vector(0, 4, 'd')}, [at];"
        np.testing.assert_array_equal(each_lane(body, data, results=4).view(np.uint8), values[at])


def test_stmatrix_transposes_bytes(rng):
    values, i = rng.integers(0, 256, (32, 16)).astype(np.uint8), np.arange(16)
    held = values[8 * (i // 4) + 2 * THREAD + i % 2, GROUP + 8 * (i // 2 % 2)]
    body = f"""stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [at], {vector(0, 4)}; bar.sync 0;
        ld.shared.v4.b32 {vector(0, 4, "d")}, [at];"""
    np.testing.assert_array_equal(each_lane(body, held, results=4).view(np.uint8), values)
