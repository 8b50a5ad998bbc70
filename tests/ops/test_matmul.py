import itertools

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_allclose, assert_array_equal

import nvdsl as nv
from benchmarks import gemm_estimates
from nvdsl import ops
from nvdsl.ops.gemm import dispatch, sm90_configs
from nvdsl.ops.gemm.dispatch import ranked
from nvdsl.ops.gemm.problem import Problem
from nvdsl.ops.gemm.sm90_configs import CONFIGS
from nvdsl.tuning.shape_classes import key_text
from tests.driver.bindings import captured, ok
from tests.driver.stand_in import on_stand_in
from tests.interop.producers import ByInterface, new_stream
from tests.ops.support import exact, opcodes, poisoned, wide

DEFAULT, SPLIT = CONFIGS[0], CONFIGS[11]
H100 = nv.Architecture.of("sm_90a")


@pytest.fixture
def force(monkeypatch):
    """Fixes the configuration, on a GPU of so few SMs that each block takes several tiles."""

    def choose(config):
        monkeypatch.setattr(dispatch, "ranked", lambda problem: (config,))
        monkeypatch.setattr(Problem, "of", lambda gemm, of=Problem.of: of(gemm)._replace(sms=2))

    return choose


def check(a, b, dtype=nv.f32, **options):
    want = wide(a) @ wide(b)
    out = poisoned(want.shape, dtype)
    assert ops.matmul(a, b, out=out, **options) is out
    assert_array_equal(wide(out), wide(want.astype(np.float32).astype(dtype)))


def label(config):
    return "-".join(map(str, config))


@pytest.mark.parametrize("config", CONFIGS, ids=label)
def test_every_configuration_at_odd_sizes(rng, force, config):
    force(config)
    depth = 64 * (config.stages * (1 if config.persistent else config.cluster) + 1) + 8
    rows, columns = (261, 264) if config.persistent else (133, config.tile_n + 3)
    check(exact(rng, (rows, depth), nv.bf16), exact(rng, (columns, depth), nv.bf16).T, nv.bf16)


@pytest.mark.parametrize("config", [*CONFIGS[:4], *CONFIGS[5::5]], ids=label)
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
def test_either_factor_transposed(rng, force, config, orders):
    force(config)
    a, b = exact(rng, (136, 72), nv.f16), exact(rng, (72, 200), nv.f16)
    check(np.asarray(a, order=orders[0]), np.asarray(b, order=orders[1]))


@pytest.mark.parametrize("config", [*CONFIGS[:4], *CONFIGS[5::5]], ids=label)
def test_fp8_with_scales(rng, force, config):
    force(config)
    a, b = exact(rng, (131, 400), nv.f8e4m3), exact(rng, (144, 400), nv.f8e5m2).T
    by_row, by_column = (2.0 ** rng.integers(-2, 3, shape) for shape in ((131, 1), (1, 144)))
    scales = {"scale_a": by_row.astype(np.float32), "scale_b": by_column.astype(np.float32)}
    fast = not sm90_configs.fits(Problem(H100, 2, 1, 131, 144, 400, 1, True), config)
    got = ops.matmul(a, b, dtype=nv.f32, fast_accumulation=fast, **scales)
    assert_array_equal(got, wide(a) @ wide(b) * by_row * by_column)


def test_fp8_gives_bf16_and_takes_any_layout(rng):
    a, b = exact(rng, (33, 7), nv.f8e4m3).T, exact(rng, (33, 9), nv.f8e4m3)
    got = ops.matmul(a, b, scale_a=0.5, scale_b=np.array(4, np.float32))
    assert got.dtype == nv.bf16
    assert_array_equal(wide(got), wide(a) @ wide(b) * 2)


@nv.func
def biased_relu(x, bias, slope):
    if x + bias > 0:
        return x + bias
    return (x + bias) * slope


@pytest.mark.parametrize("config", [DEFAULT, SPLIT], ids=label)
@pytest.mark.parametrize("bias_shape", [(150,), (70, 1), (70, 150)])
def test_an_epilogue_is_fused(rng, force, config, bias_shape):
    force(config)
    a, b = exact(rng, (70, 40), nv.f16), exact(rng, (40, 150), nv.f16)
    bias = exact(rng, bias_shape, nv.f16)
    got = ops.matmul(a, b, epilogue=biased_relu, operands=(bias, 0.25))
    sums = wide(a) @ wide(b) + bias
    assert_array_equal(got, np.where(sums > 0, sums, sums / 4))


@pytest.mark.parametrize("config", [DEFAULT, CONFIGS[-1]], ids=label)
def test_a_bias_and_a_residual_do_not_spill(rng, force, config):
    force(config)
    a, b = exact(rng, (70, 40), nv.f16), exact(rng, (40, 200), nv.f16)
    operands = exact(rng, 200, nv.f16), exact(rng, (70, 200), nv.f16)
    got = ops.matmul(a, b, epilogue=lambda x, bias, skip: x + bias + skip, operands=operands)
    assert_array_equal(got, wide(a) @ wide(b) + sum(operands))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        *[((1, 1), (1, 1)), ((3, 5), (5, 7)), ((1, 515), (515, 300)), ((300, 9), (9, 1))],
        *[((4, 0), (0, 6)), ((0, 8), (8, 6)), ((0, 3, 8), (8, 6))],
        *[((24,), (24,)), ((24,), (2, 24, 5)), ((2, 5, 24), (24,))],
        *[((3, 20, 24), (3, 24, 16)), ((3, 20, 24), (24, 16)), ((2, 1, 9, 8), (3, 8, 10))],
    ],
)
def test_numpys_shapes(rng, a, b):
    check(exact(rng, a, nv.f16), exact(rng, b, nv.f16))


@pytest.mark.parametrize("config", [DEFAULT, SPLIT], ids=label)
def test_views_that_tma_cannot_take(rng, force, config):
    force(config)
    a, b = exact(rng, (2, 41, 67), nv.f16), exact(rng, (2, 66, 75), nv.f16)
    a, b, whole = a[:, ::-1, 1:], b[:, :, ::2], poisoned((2, 41, 40), nv.f16)
    ops.matmul(a, b, out=whole[:, :, 1:39])
    assert_array_equal(whole[:, :, 1:39], wide(a) @ wide(b))
    assert np.isnan(whole[:, :, [0, 39]]).all()


def test_the_result_may_replace_a_factor(rng):
    a = exact(rng, (200, 200), nv.f16)
    want = wide(a) @ wide(a)
    assert_array_equal(ops.matmul(a, a, out=a), want)


def test_device_arrays_give_a_device_array(rng):
    a, b = rng.standard_normal((2, 96, 96)).astype(np.float16)
    got = ops.matmul(nv.to_device(a), nv.to_device(b).T)
    assert isinstance(got, nv.DeviceArray)
    assert_allclose(got.numpy(), wide(a) @ wide(b).T, rtol=1e-3, atol=1e-3)


def chain(a, b):
    """Each product reads the one before as a factor and as an operand, one by way of a copy."""
    first = ops.matmul(a, b)
    second = ops.matmul(first[:, 1:], b[1:], epilogue=biased_relu, operands=(first, 1.0))
    return ops.matmul(second, b, out=first)


@pytest.mark.parametrize("config", [CONFIGS[3], SPLIT], ids=label)
def test_overlapping_launches_keep_their_order(rng, force, launched, config):
    force(config)
    a, b = exact(rng, (64, 64), nv.f16), np.eye(64, dtype=np.float16)[::-1].copy()
    first = wide(a) @ b
    got = chain(nv.to_device(a), nv.to_device(b))
    assert_array_equal(got.numpy(), (first[:, 1:] @ b[1:] + first) @ b)
    assert all("griddepcontrol.wait" in binary.ptx for binary in launched)


@on_stand_in()
def test_launches_overlap_when_replayed_and_in_a_graph(driver):
    a = exact(np.random.default_rng(0), (16, 16), nv.f16)
    x = ByInterface(a)
    x.stream = new_stream()
    for _ in range(3):
        ops.matmul(x, x)
    with captured(x.stream) as graph:
        got = ops.matmul(x, x)
    ok(cu.cuGraphLaunch(graph[0], x.stream))
    assert [dependent for *_, dependent in driver.launches] == [True] * 4
    assert_array_equal(got, wide(a) @ wide(a))


def test_stored_tuning_results_name_the_same_kernels():
    assert key_text({"config": DEFAULT}, True) == "(config=(True, 256, 4, 2))"
    assert len({key_text(config, True) for config in CONFIGS}) == len(CONFIGS)


def test_the_default_for_large_products_has_every_step(rng, force, launched):
    assert ranked(Problem(H100, 132, 1, 4096, 4096, 8192))[0] == DEFAULT
    force(DEFAULT)
    check(*exact(rng, (2, 64, 64), nv.bf16), nv.bf16)
    used = " ".join(opcodes(launched[0]))
    for step in ("USETMAXREG", "MULTICAST", "STSM", "UTMASTG", "HGMMA.64x256x16"):
        assert step in used
    assert "MEMBAR.ALL.GPU" not in used


@pytest.mark.nvdsl_sim
@pytest.mark.parametrize("shape", [(16, 2048, 2048), (1536, 2560, 1024)])
def test_the_cost_model_agrees_with_the_estimate(shape):
    loss, errors = gemm_estimates.agreement(shape, tried=2)
    assert loss < 0.05
    assert max(map(abs, errors)) < 0.15


def test_skinny_products_reach_most_sms():
    for rows, side in itertools.product((1, 16, 128), (4096, 8192)):
        problem = Problem(H100, 132, 1, rows, side, 2 * side)
        assert sm90_configs.grid(problem, ranked(problem)[0]) >= 96


@on_stand_in(counts_instructions=True)
def test_tuning_keeps_the_result_right(driver):
    a, b = exact(np.random.default_rng(0), (2, 16, 16), nv.f16)
    on_device = nv.to_device(a), nv.to_device(b)
    assert_array_equal(ops.matmul(*on_device, tune=True), wide(a) @ wide(b))
    tuning = driver.calls.count("cuLaunchKernelEx")
    assert_array_equal(ops.matmul(*on_device, tune=True), wide(a) @ wide(b))
    assert driver.calls.count("cuLaunchKernelEx") == tuning + 1 > 6


HALF = np.zeros((4, 4), np.float16)


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (HALF, HALF[:3], {}, "as many columns"),
        (HALF, HALF.astype(nv.bf16), {}, "one type"),
        (HALF.astype(np.float32), HALF, {}, "a has elements of float32"),
        (HALF, [[1.0]], {}, "not an array"),
        (HALF, HALF, {"out": HALF[:2]}, "out is"),
        (HALF, HALF, {"scale_a": np.ones(3)}, "does not broadcast"),
        (HALF, HALF, {"operands": (1.0,)}, "must be a function"),
    ],
)
def test_mistakes_are_named(a, b, options, words):
    with pytest.raises(nv.ArgumentError, match=words):
        ops.matmul(a, b, **options)
