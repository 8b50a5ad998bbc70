"""`matmul` in the mx and nvfp4 formats, against NumPy on the numbers that they stand for."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nvdsl as nv
from nvdsl.ops import matmul
from nvdsl.ops.gemm import dispatch, sm100_block_scaled, sm120_block_scaled
from tests.language.test_block_scales import interleaved, operand
from tests.ops.support import opcodes, poisoned
from tests.sweeps import sweep

on_blackwell = pytest.mark.nvdsl_on("b200", "rtx5090")

NVFP4 = nv.f4e2m1x2, nv.f4e2m1x2, nv.f8e4m3
MXFP4 = nv.f4e2m1x2, nv.f4e2m1x2, nv.f8e8m0
MXFP8 = nv.f8e4m3, nv.f8e5m2, nv.f8e8m0


def ragged(rng, shape, dtype, scale_type):
    """(..., rows, K), its scales, and what they stand for. The last block may be short."""
    *outer, k = shape
    stored, scales, numbers = operand(rng, int(np.prod(outer)), k + -k % 32, dtype, scale_type)
    block = 16 if scale_type is nv.f8e4m3 else 32
    parts = stored[:, : k >> (dtype is nv.f4e2m1x2)], scales[:, : -(-k // block)], numbers[:, :k]
    return [part.reshape(*outer, part.shape[1]) for part in parts]


def problem(rng, dtypes, a_shape, b_shape):
    """`b_shape` is (..., N, K), and b is given as its transpose."""
    a, sa, left = ragged(rng, a_shape, dtypes[0], dtypes[2])
    b, sb, right = (x.mT if x.ndim > 1 else x for x in ragged(rng, b_shape, dtypes[1], dtypes[2]))
    return a, b, (sa, sb), left @ right


def native(dtypes):
    is_fp4 = {*dtypes[:2]} <= {nv.f4e2m1, nv.f4e2m1x2}
    if nv.device_info().compute_capability[0] == 10:
        return "UTCOMMA" if is_fp4 else "UTCQMMA"
    return "OMMA.SF" if is_fp4 else "QMMA.SF"


@on_blackwell
@pytest.mark.parametrize(
    ("dtypes", "a_shape", "b_shape"),
    [
        (NVFP4, (33, 330), (136, 330)),
        sweep(MXFP8, (130, 200), (70, 200)),
        sweep(MXFP4, (2, 20, 576), (2, 24, 576)),
        sweep(NVFP4, (3, 50, 64), (40, 64)),
        sweep(MXFP8, (2, 1, 9, 96), (3, 16, 96)),
        sweep(NVFP4, (96,), (40, 96)),
        sweep(MXFP4, (40, 96), (96,)),
        sweep((nv.f4e2m1, nv.f4e2m1, nv.f8e4m3), (20, 291), (17, 291)),
        sweep((nv.f4e2m1, nv.f4e2m1x2, nv.f8e8m0), (20, 64), (24, 64)),
        sweep((nv.f6e2m3, nv.f6e3m2, nv.f8e8m0), (20, 130), (24, 130)),
        sweep((nv.f8e4m3, nv.f4e2m1x2, nv.f8e8m0), (20, 290), (24, 290)),
        sweep((nv.f4e2m1, nv.f8e5m2, nv.f8e8m0), (20, 64), (24, 64)),
    ],
    ids=str,
)
def test_formats_and_shapes(rng, launched, dtypes, a_shape, b_shape):
    a, b, scales, expected = problem(rng, dtypes, a_shape, b_shape)
    assert_array_equal(matmul(a, b, block_scales=scales, dtype=nv.f32), expected)
    assert any(op.startswith(native(dtypes)) for binary in launched for op in opcodes(binary))


@on_blackwell
def test_the_padding_of_interleaved_scales_has_no_effect(rng):
    a, b, (sa, sb), expected = problem(rng, NVFP4, (33, 330), (136, 330))
    scales = nv.interleave_scales(sa), nv.interleave_scales(sb.T)
    scales[0][nv.scale_index(5, 21)] = scales[1][nv.scale_index(130, 23)] = np.nan
    assert_array_equal(matmul(a, b, block_scales=scales, dtype=nv.f32), expected)


def with_bias(x, bias):
    return nv.maximum(x + bias, 0)


def every_configuration(module):
    configs = [config for config in module.CONFIGS if config.k_slices in (1, 3)]
    cases = list(itertools.product(configs, [NVFP4, MXFP4, MXFP8]))
    return pytest.mark.parametrize(("config", "dtypes"), cases, ids=lambda x: str(tuple(x)))


@pytest.mark.sweep
@pytest.mark.nvdsl_on("b200")
@every_configuration(sm100_block_scaled)
def test_every_configuration_of_sm100(rng, monkeypatch, dtypes, config):
    check_with_an_epilogue(rng, monkeypatch, dtypes, config)


@pytest.mark.sweep
@pytest.mark.nvdsl_on("rtx5090")
@every_configuration(sm120_block_scaled)
def test_every_configuration_of_sm120(rng, monkeypatch, dtypes, config):
    check_with_an_epilogue(rng, monkeypatch, dtypes, config)


def check_with_an_epilogue(rng, monkeypatch, dtypes, config):
    """On two SMs, so that each block takes several tiles, and the ring wraps."""
    of = dispatch.Problem.of
    monkeypatch.setattr(dispatch.Problem, "of", lambda gemm: of(gemm)._replace(sms=2))
    monkeypatch.setattr(dispatch, "ranked", lambda problem: (config,))
    m, k = 30 if getattr(config, "tile_m", 0) == 32 else 270, 880
    a, b, scales, product = problem(rng, dtypes, (m, k), (264, k))
    bias, out = rng.integers(-9, 9, (m, 264)).astype(np.float32), poisoned((m, 264), nv.bf16)
    matmul(a, b, block_scales=scales, scale_a=0.5, epilogue=with_bias, operands=(bias,), out=out)
    assert_array_equal(out, np.maximum(product / 2 + bias, 0).astype(np.float32).astype(nv.bf16))


@pytest.mark.sweep
@on_blackwell
def test_interleaved_scales_are_used_where_they_lie(rng, launched):
    a, b, (sa, sb), expected = problem(rng, NVFP4, (2, 40, 192), (136, 192))
    ready = np.stack(list(map(interleaved, sa))), interleaved(sb.T)
    assert_array_equal(matmul(a, b, block_scales=ready, dtype=nv.f32), expected)
    assert len({id(binary) for binary in launched}) == 1
    assert_array_equal(matmul(a, b, block_scales=(sa, ready[1]), dtype=nv.f32), expected)


@pytest.mark.sweep
@on_blackwell
def test_any_strides_and_no_terms(rng):
    a, b, (sa, sb), expected = problem(rng, MXFP4, (24, 64), (40, 64))
    scales = np.asfortranarray(sa), np.ascontiguousarray(sb)
    found = matmul(np.asfortranarray(a), np.ascontiguousarray(b), block_scales=scales, dtype=nv.f32)
    assert_array_equal(found, expected)
    empty = matmul(a[:, :0], b[:0], block_scales=(sa[:, :0], sb[:0]), dtype=nv.f32)
    assert_array_equal(empty, np.zeros((24, 40)))


@pytest.mark.sweep
@on_blackwell
def test_a_scale_that_is_nan_or_negative_spoils_its_own_row_alone(rng):
    a, b, (sa, sb), expected = problem(rng, NVFP4, (24, 64), (40, 64))
    sa[3, 1], sa[5, 0], expected[[3, 5]] = np.nan, -1, np.nan
    assert_array_equal(matmul(a, b, block_scales=(sa, sb), dtype=nv.f32), expected)


@pytest.mark.sweep
@on_blackwell
def test_pytorchs_tensors(rng):
    torch = pytest.importorskip("torch")
    a, b, scales, expected = problem(rng, MXFP4, (24, 64), (40, 64))
    a, b = (torch.from_numpy(x.view(np.uint8)).view(torch.float4_e2m1fn_x2) for x in (a, b))
    scales = [torch.from_numpy(x.view(np.uint8)).view(torch.float8_e8m0fnu) for x in scales]
    for _ in range(3):
        assert torch.equal(matmul(a, b, block_scales=scales), torch.tensor(expected).bfloat16())


@pytest.mark.nvdsl_on("a100", "rtx4090", "h100")
def test_other_gpus_name_the_format_and_what_they_lack(rng):
    for dtypes, name in (NVFP4, "nvfp4"), (MXFP8, "mxfp8"):
        a, b, scales, _ = problem(rng, dtypes, (8, 64), (8, 64))
        with pytest.raises(nv.ArgumentError, match=rf"{name}.*tcgen05.*which sm_(80|89|90a) lacks"):
            matmul(a, b, block_scales=scales)


@pytest.mark.nvdsl_on("b200")
def test_bad_input_is_refused(rng):
    a, b, (sa, sb), _ = problem(rng, NVFP4, (8, 64), (24, 64))
    atoms = interleaved(sa)
    for left, right, scales, message in [
        (a, b, None, "(?s)a is float4_e2m1fn_x2.*need block_scales"),
        (a.view(np.uint8), b, (sa, sb), "(?s)elements of uint8.*float4_e2m1fn_x2"),
        (a, nv.unpack_fp4(b.T)[:, :32].T, (sa, sb), "two of them in each byte"),
        (a, b, (sa[:, :2], sb), r"(?s)block_scales\[0\] has shape \(8, 2\).*\(8, 4\)"),
        (a, b, (sa, sb.T), r"(?s)block_scales\[1\].*\(4, 24\)"),
        (a, b, (sa, sb.astype(np.float32)), "Give both scales one type"),
        (a.view(nv.f8e4m3), b.view(nv.f8e4m3), (sa, sb), "float8_e4m3fn for nvfp4"),
        (a, b, (np.concatenate([atoms] * 2), sb), r"shape \(1, 1, 2, 256\)"),
        (a, b, (atoms[..., ::-1], sb), "contiguous"),
    ]:
        with pytest.raises(nv.ArgumentError, match=message):
            matmul(left, right, block_scales=scales)
