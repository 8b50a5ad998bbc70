"""fp4, fp6 and e8m0, against ml_dtypes: by `cvt` on Blackwell, and by arithmetic elsewhere."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from tests.language.support import refused, run

TYPES = [nv.f4e2m1, nv.f6e2m3, nv.f6e3m2, nv.f8e8m0]
both_ways = pytest.mark.nvdsl_on("a100", "rtx5090")


def every_value(dtype):
    return np.arange(1 << ml_dtypes.finfo(dtype.dtype).bits, dtype=np.uint8).view(dtype)


def hard_cases():
    """Every f32 with four bits of mantissa, which has all the ties, and its two neighbours."""
    bits = np.arange(1 << 13, dtype=np.uint32) << 19
    return np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)


@nv.kernel
def convert_all(x, out, saturates: nv.Const = False):
    i = (nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x) * 3
    numbers = x[i : i + 3].load(fill=0)
    converted = nv.saturate(numbers, out.dtype) if saturates else numbers.astype(out.dtype)
    out[i : i + 3].store(converted, clip=True)


def converted(x, dtype, saturates=False):
    out = np.zeros(x.shape, dtype)
    run(convert_all, x, out, saturates, grid=nv.ceil_div(x.size, 768), block=256)
    return out


@both_ways
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_conversions_are_ml_dtypes(dtype):
    x = hard_cases()
    with np.errstate(all="ignore"):
        expected = x.astype(dtype)
    if dtype is not nv.f8e8m0:
        # ml_dtypes leaves this open, and the PTX manual's `.satfinite` does not.
        expected[np.isnan(x)] = ml_dtypes.finfo(dtype.dtype).max
    assert_array_equal(converted(x, dtype).view(np.uint8), expected.view(np.uint8))
    wide, expected = converted(every_value(dtype), nv.f32), every_value(dtype).astype(np.float32)
    assert_array_equal(wide, expected)
    assert_array_equal(np.signbit(wide[wide == 0]), np.signbit(expected[wide == 0]))


def test_e8m0_saturates():
    x = np.array([0, -3, 1e-45, 0.75, 3e38, np.inf, np.nan], np.float32)
    least, most = 2.0**-127, 2.0**127
    found = converted(x, nv.f8e8m0, saturates=True).astype(np.float32)
    assert_array_equal(found, [least, least, least, 1, most, most, np.nan])


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120f"])
def test_blackwell_converts_in_hardware(arch):
    x = np.zeros(3, np.float32)
    assert "F2FP.SATFINITE.E2M1" in convert_all.compile(x, x.astype(nv.f4e2m1), arch=arch).sass


def test_arithmetic_beside_another_number_is_in_f32():
    def compute(x, scale, out, one):
        i = nv.thread_idx.x
        out[0, i], out[1, i], out[2, i] = x[i] * 0.3, x[i] * scale[i], scale[i] > 0
        out[3, i] = max(x[i], one) + 10

    x, scale = every_value(nv.f4e2m1), every_value(nv.f8e8m0)[::15][:16].copy()
    out = np.zeros((4, 16), np.float32)
    run(compute, x, scale, out, nv.f4e2m1(1), block=16)
    x, scale = x.astype(np.float32), scale.astype(np.float32)
    assert_array_equal(out, [x * np.float32(0.3), x * scale, scale > 0, np.maximum(x, 1) + 10])


def nibbles(x):
    codes = x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2]


@both_ways
def test_vectors_and_fragments_pack_and_unpack(rng):
    def there_and_back(x, packed, back):
        tile = nv.load_fragment(x, (0, 0), (16, 32), scope="warp")
        nv.pack_fp4(tile).store(packed[0])
        nv.pack_fp4(nv.load_fragment(x.T, (0, 0), (32, 16), scope="warp").T).store(packed[1])
        nv.unpack_fp4(nv.load_fragment(packed[0], (0, 0), (16, 16), scope="warp")).store(back[0])
        if (i := nv.thread_idx.x) < 16:
            packed[2, i, :16] = nv.pack_fp4(x[i, :32].load())
            back[1, i, :32] = nv.unpack_fp4(packed[2, i, :16].load(), nv.f16)

    x = 3 * rng.standard_normal((16, 32), np.float32)
    packed, back = np.zeros((3, 16, 16), nv.f4e2m1x2), np.zeros((2, 16, 32), np.float32)
    run(there_and_back, x, packed, back, block=32)
    assert_array_equal(packed.view(np.uint8), [nibbles(x)] * 3)
    assert_array_equal(back, [x.astype(ml_dtypes.float4_e2m1fn).astype(np.float32)] * 2)


def test_numpy_arrays_pack_and_unpack():
    x = np.array([[0.5, -6, 100, 1.3]])
    assert nv.pack_fp4(x).view(np.uint8).tolist() == [[0xF1, 0x37]]
    assert nv.unpack_fp4(nv.pack_fp4(x), nv.f32).tolist() == [[0.5, -6, 6, 1.5]]
    with pytest.raises(nv.ArgumentError, match="even length"):
        nv.pack_fp4(x[:, :3])
    with pytest.raises(nv.ArgumentError, match="f4e2m1x2"):
        nv.unpack_fp4(np.zeros(4, np.uint8))


def test_they_are_arguments_too():
    @nv.kernel
    def dequantise(pair, scale, out):
        out[:2] = nv.unpack_fp4(pair) * scale

    pair, out = np.array([0xF1], np.uint8).view(nv.f4e2m1x2)[0], np.zeros(2, np.float32)
    dequantise[1, 1](pair, nv.f8e8m0(4), out)
    assert out.tolist() == [2, -24]


def test_pytorchs_types():
    torch = pytest.importorskip("torch")

    @nv.kernel
    def dequantise(packed, scales, out):
        i = nv.thread_idx.x
        out[2 * i : 2 * i + 2] = nv.unpack_fp4(packed[i]) * scales[i]

    packed = torch.tensor([0xF1, 0x37], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    scales, out = torch.tensor([4, 0.5]).to(torch.float8_e8m0fnu), torch.zeros(4)
    dequantise[1, 2](packed, scales, out)
    assert out.tolist() == [2, -24, 3, 0.75]
    assert nv.empty_like(out, 3, nv.f4e2m1x2).dtype == torch.float4_e2m1fn_x2
    with pytest.raises(nv.ArgumentError, match="PyTorch has no type float6_e2m3fn"):
        nv.empty_like(out, 3, nv.f6e2m3)


@pytest.mark.parametrize("misuse", [lambda x: x * 2, lambda x: x + x, nv.f32, nv.exp, abs])
def test_a_packed_byte_is_not_a_number(misuse):
    def kernel(x):
        misuse(x[0])

    with refused("holds two numbers"):
        run(kernel, np.zeros(1, nv.f4e2m1x2))


def test_the_host_packs_nan_as_a_kernel_does():
    packed = nv.pack_fp4(np.array([np.nan, -np.nan, -np.inf, 1]))
    assert nv.unpack_fp4(packed, nv.f32).tolist() == [6, 6, -6, 1]
