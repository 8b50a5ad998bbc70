"""The row kernels' gradients, and their accuracy beside PyTorch's."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import ops
from nvdsl.ops.rowwise.interface import rms_norm_backward, softmax_backward
from nvdsl.ops.rowwise.plans import PLANS, Plan
from tests.ops.accuracy import as_tensor, assert_as_accurate
from tests.ops.support import target
from tests.sweeps import sweep

torch = pytest.importorskip("torch")


def normal(rng, shape, dtype, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def by_pytorch(function, grad, *inputs):
    """The result and the gradients, in the inputs' own types and then in f64."""
    for dtype in None, torch.float64:
        leaves = [as_tensor(x, dtype).requires_grad_() for x in inputs]
        result = function(*leaves)
        yield result, *torch.autograd.grad(result, leaves, as_tensor(grad, result.dtype))


def check_softmax(grad, x):
    """The backward passes get the same rounded `y`, so that neither gains by luck."""
    theirs, exact = by_pytorch(lambda x: x.softmax(-1), grad, x)
    y = theirs[0].detach().double().numpy().astype(x.dtype)
    assert_as_accurate(softmax_backward(grad, y), theirs[1], exact[1])


def check_rms_norm(grad, x, w=None, eps=1e-6):
    w = np.linspace(-2, 2, x.shape[-1]).astype(x.dtype) if w is None else w
    theirs, exact = by_pytorch(lambda x, w: torch.rms_norm(x, w.shape, w, eps), grad, x, w)
    for name, *results in zip(
        ("dx", "dw"), rms_norm_backward(grad, x, w, eps, True), theirs[1:], exact[1:], strict=True
    ):
        assert_as_accurate(*results, name)


BOTH = pytest.mark.parametrize("check", [check_softmax, check_rms_norm], ids=["softmax", "rms"])
USUAL = Plan(8, 2, inputs=2), Plan(256, 4, 2, inputs=2)
EVERY_PLAN = pytest.mark.parametrize(
    "plan",
    [plan if plan in USUAL else sweep(plan) for plan in PLANS if plan.inputs == 2],
    ids=lambda plan: "-".join(map(str, plan)),
)


@pytest.fixture
def small_gpu(monkeypatch):
    """It holds one cluster, so that a few rows take several sweeps."""
    monkeypatch.setattr(nv.Kernel, "max_resident_blocks", lambda *_, cluster, block: cluster)


@EVERY_PLAN
@pytest.mark.parametrize("ragged", [False, True])
def test_every_plan(rng, small_gpu, plan, ragged):
    if not plan.runs_on(target()):
        pytest.skip("such rows are streamed on this GPU")
    width = max(plan.vectors * 8 - 12 * ragged, 8)
    grad, x = normal(rng, (2, 2 * plan.rows + 1, width), nv.bf16)
    check_rms_norm(grad.copy(), x.copy())
    if not ragged:
        check_softmax(grad, x)


@BOTH
@pytest.mark.parametrize("dtype", [sweep(nv.f16), nv.f32], ids=str)
@pytest.mark.parametrize("width", [3, sweep(128), sweep(1001), sweep(8192)])
def test_widths_and_types(rng, small_gpu, check, dtype, width):
    check(*(normal(rng, (2, max(900 // width, 5), width), dtype) for _ in range(2)))


@pytest.mark.sweep
@pytest.mark.parametrize("width", [3, 64, 1001, 2**14])
def test_f64(rng, width):
    grad, x, w = (rng.standard_normal(shape) for shape in ((3, width), (3, width), width))
    _, (y, dx) = by_pytorch(lambda x: x.softmax(-1), grad, x)
    np.testing.assert_allclose(softmax_backward(grad, y.detach().numpy()), dx, atol=1e-14)
    _, (_, *want) = by_pytorch(lambda x, w: torch.rms_norm(x, w.shape, w, 0.1), grad, x, w)
    for pair in zip(rms_norm_backward(grad, x, w, 0.1, True), want, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-13)


@BOTH
@pytest.mark.parametrize(
    "view", [np.s_[:, ::-1, ::2], sweep(np.s_[:, :, 1:]), sweep(np.s_[:, :2])], ids=str
)
def test_views_and_a_gradient_that_is_one_number(rng, check, view):
    grad, x = normal(rng, (2, 3, 4, 72), nv.bf16)
    check(grad[view], x[view])
    check_rms_norm(np.broadcast_to(grad[0, 0, 0], x.shape), x)


def test_many_rows_add_up_in_two_stages(rng):
    check_rms_norm(*normal(rng, (2, 2100, 8), nv.bf16))


def test_no_rows_no_weight_and_a_wider_weight(rng):
    (grad, x), w = normal(rng, (2, 5, 24), nv.bf16), normal(rng, 24, nv.f32)
    dx, dw = rms_norm_backward(grad[:0], x[:0], w, 1e-6, True)
    assert dx.shape == (0, 24) and dw.tolist() == [0] * 24
    _, (_, _, want) = by_pytorch(lambda x, w: torch.rms_norm(x, (24,)) * w, grad, x, w)
    np.testing.assert_allclose(rms_norm_backward(grad, x, w, 0, True)[1], want, atol=1e-5)
    theirs, exact = by_pytorch(lambda x: torch.rms_norm(x, (24,), eps=0.5), grad, x)
    dx, dw = rms_norm_backward(grad, x, None, 0.5, True)
    assert_as_accurate(dx, theirs[1], exact[1])
    assert dw is None


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        *[(nv.bf16, scale, 0) for scale in (1, 1e-20, 1e17)],
        *[sweep(nv.f16, *each) for each in ((1, 0), (1e-6, 0), (1e4, 0), (1, 6e4))],
        *[sweep(nv.f32, *each) for each in ((1, 0), (30, 0), (1e-20, 0), (1e17, 0), (1, 1e4))],
    ],
    ids=str,
)
def test_both_passes_on_ordinary_and_extreme_values(rng, dtype, scale, offset):
    grad, w = normal(rng, (16, 256), dtype), normal(rng, 256, dtype)
    x = (offset + normal(rng, (16, 256), float, scale)).astype(dtype)
    theirs, exact = by_pytorch(lambda x: x.softmax(-1), grad, x)
    assert_as_accurate(ops.softmax(x), theirs[0], exact[0])
    check_softmax(grad, x)
    theirs, exact = by_pytorch(lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6), grad, x, w)
    assert_as_accurate(ops.rms_norm(x, w), theirs[0], exact[0])
    check_rms_norm(grad, x, w)


@pytest.mark.sweep
@pytest.mark.nvdsl_on()
@BOTH
def test_each_gpu(rng, check):
    check(*normal(rng, (2, 5, 136), nv.bf16))
