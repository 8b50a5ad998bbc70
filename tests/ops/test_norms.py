import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.rowwise import plans as row_plans
from nvdsl.ops.rowwise.plans import Plan
from tests.driver.stand_in import on_stand_in
from tests.ops.support import opcodes, poisoned, target, wide
from tests.sweeps import sweep

PLANS = [plan for plan in row_plans.PLANS if plan.inputs == 1]
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}


def check_softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(wide(x) - wide(x).max(-1, keepdims=True))
    got = ops.softmax(x, out=poisoned(x.shape, x.dtype))
    least = 1e-7 if x.dtype == np.float16 else 1e-30
    want = weights / weights.sum(-1, keepdims=True)
    assert_allclose(wide(got), want, rtol=TOLERANCES[x.dtype.name], atol=least)


def check_rms_norm(x, eps=1e-6):
    w = np.linspace(-2, 2, x.shape[-1], dtype=np.float32).astype(x.dtype)
    got = ops.rms_norm(x, w, eps=eps, out=poisoned(x.shape, x.dtype))
    want = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps) * wide(w)
    assert_allclose(wide(got), want, rtol=TOLERANCES[x.dtype.name], atol=1e-7)


BOTH = pytest.mark.parametrize("check", [check_softmax, check_rms_norm], ids=["softmax", "rms"])


def plans(every, usual):
    cases = [plan if plan in usual else sweep(plan) for plan in every]
    return pytest.mark.parametrize("plan", cases, ids=lambda plan: "-".join(map(str, plan)))


def normal(rng, shape, dtype):
    return (3 * rng.standard_normal(shape, np.float32)).astype(dtype)


@BOTH
@plans(PLANS, usual=[Plan(8, 2), Plan(256, 16, 2)])
def test_every_plan_with_whole_rows_in_16_byte_accesses(rng, launched, check, plan):
    if not plan.runs_on(target()):
        pytest.skip("such rows are streamed on this GPU")
    check(normal(rng, (plan.rows + 1, plan.vectors * 8), nv.bf16))
    accesses = {op for op in opcodes(launched[0]) if op.startswith(("LDG", "STG")) and ".E" in op}
    assert accesses and all(".128" in op for op in accesses)


@BOTH
@plans(PLANS[1:], usual=[Plan(32, 4)])
def test_every_plan_with_ragged_rows(rng, check, plan):
    check(normal(rng, (3, plan.vectors * 4 - 3), nv.f32))


@pytest.mark.nvdsl_needs("clusters")
@pytest.mark.parametrize("weights", [nv.bf16, sweep(nv.f32)], ids=str)
def test_rows_at_every_shift_share_a_cluster_and_load_whole_vectors(rng, launched, weights):
    x, w = normal(rng, (8, 50257), nv.bf16), normal(rng, 50257, weights)
    want = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6) * wide(w)
    assert_allclose(wide(ops.rms_norm(x, w)), want, rtol=TOLERANCES["bfloat16"])
    assert any(op.startswith("LDG.E.128") for op in opcodes(launched[0]))
    assert not any(op.startswith("MEMBAR") for op in opcodes(launched[0]))


@pytest.mark.sweep
def test_a_cluster_of_whole_f32_rows_has_registers_for_its_weights(rng):
    check_rms_norm(normal(rng, (2, 2**15), nv.f32))


@BOTH
@pytest.mark.parametrize("dtype", [sweep(nv.f16), sweep(nv.f32), nv.f64], ids=str)
@pytest.mark.parametrize("width", [1, sweep(3), 1001, sweep(2**18)])
def test_widths_and_types(rng, check, dtype, width):
    check(normal(rng, (2, width), dtype))


@BOTH
@pytest.mark.parametrize(
    "view", [np.s_[:, :, 1:], np.s_[:, ::-1], np.s_[:, :, ::2], np.s_[:, :2], np.s_[1, 2]], ids=str
)
def test_views(rng, check, view):
    check(normal(rng, (3, 4, 72), nv.f32)[view])


@pytest.mark.parametrize("width", [5, sweep(64), 40000])
def test_softmax_of_extreme_values(rng, width):
    x = normal(rng, (6, width), nv.f32)
    x[0] += 1e4
    x[1, 1:], x[2], x[3, 2], x[4, -1] = -np.inf, -np.inf, np.nan, np.inf
    x[5] = np.finfo(np.float32).min
    check_softmax(x)


@pytest.mark.nvdsl_on()
def test_each_gpu(rng):
    x = normal(rng, (5, 136), nv.bf16)
    check_softmax(x)
    check_rms_norm(x)


def test_squares_of_halves_do_not_overflow():
    check_rms_norm(np.full((2, 300), 60000, np.float16))
    check_rms_norm(np.full((2, 300), 1e-3, np.float16), eps=0.5)


def test_in_place_empty_and_unweighted(rng):
    x = normal(rng, (5, 33), nv.f32)
    want = x / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6)
    assert_allclose(ops.rms_norm(x, out=x), want, rtol=1e-5)
    assert ops.softmax(x[:0]).shape == (0, 33)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.softmax(np.arange(4)), "elements of int64"),
        (lambda: ops.softmax(np.array(1.0)), "no axes"),
        (lambda: ops.rms_norm(np.ones((2, 3)), np.ones(2)), "one weight for each column"),
        (lambda: ops.rms_norm(np.ones(3), eps=10**400), "eps is too large"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(nv.ArgumentError, match=words):
        call()


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_pickles_by_its_name(name):
    assert pickle.loads(pickle.dumps(getattr(ops, name))) is getattr(ops, name)


@pytest.mark.nvdsl_on("rtx4090")
def test_a_row_too_long_for_one_block_needs_no_cluster():
    check_softmax(normal(np.random.default_rng(0), (1, 17000), nv.f32))


@on_stand_in(gpus=(75,))
def test_turing_needs_no_cp_async(driver):
    check_rms_norm(normal(np.random.default_rng(0), (3, 64), nv.f16))
