import numpy as np
import pytest

from nvdsl import ops
from nvdsl.tuning.interception import launches_of
from tests.ops.accuracy import assert_as_accurate
from tests.sweeps import all_but_first, sweep

torch = pytest.importorskip("torch")


def gradients(product, a, b, grad):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    result = product(a, b)
    return torch.autograd.grad(result, (a, b), grad.to(result))


def check(a, b, grad, ours=ops.matmul, theirs=torch.matmul, exact=torch.matmul):
    found = (
        gradients(ours, a, b, grad),
        gradients(theirs, a.cpu(), b.cpu(), grad),
        gradients(exact, a.cpu().double(), b.cpu().double(), grad),
    )
    for name, *each in zip("ab", *found, strict=True):
        assert each[0].dtype == a.dtype
        assert_as_accurate(*each, name)


@pytest.fixture
def normal(rng, nvdsl_torch_device):
    def make(shape, dtype=torch.float16, scale=1):
        return torch.tensor(scale * rng.standard_normal(shape)).to(nvdsl_torch_device, dtype)

    return make


SHAPES = [
    ((3, 1, 24, 32), (2, 32, 16)),
    ((37, 19), (19, 45)),
    ((2, 3, 24, 32), (32, 16)),
    ((24, 32), (2, 3, 32, 16)),
    ((2, 24, 32), (2, 32, 16)),
    ((1, 1, 24, 32), (32, 16)),
    ((32,), (2, 32, 16)),
    ((2, 24, 32), (32,)),
    ((32,), (32,)),
    ((0, 24, 32), (32, 16)),
    ((24, 0), (0, 16)),
    ((0, 32), (32, 16)),
]


@pytest.mark.parametrize("is_transposed", [False, sweep(True)])
@pytest.mark.parametrize("shapes", all_but_first(SHAPES), ids=str)
def test_batches_and_vectors(shapes, is_transposed, normal):
    a, b = map(normal, shapes)
    if is_transposed:
        a, b = (x.mT.contiguous().mT if x.dim() > 1 else x for x in (a, b))
    check(a, b, normal((a @ b).shape))


#: The sizes of a, b and the result's gradient.
EXTREMES = {
    "ordinary": (torch.bfloat16, 1, 1, 1),
    "huge": (torch.bfloat16, 1e18, 1e-20, 1e18),
    "tiny": (torch.bfloat16, 1e-18, 1e-18, 1e-18),
    "near f16's largest": (torch.float16, 30, 100, 8),
    "subnormal in f16": (torch.float16, 1e-3, 1e-2, 1e-4),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_values(name, normal):
    dtype, *scales = EXTREMES[name]
    shapes = (2, 70, 48), (48, 40), (2, 70, 40)
    check(*(normal(shape, dtype, scale) for shape, scale in zip(shapes, scales, strict=True)))


@pytest.mark.sweep
def test_a_shared_weight_is_summed_in_f32(normal):
    """Each batch's share is too small to move a sum of 16 bits."""
    a, b = normal((600, 4, 8), torch.bfloat16).fill_(1), normal((8, 8), torch.bfloat16)
    _, db = gradients(ops.matmul, a, b, torch.ones_like(a))
    assert (db == 2400).all()


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [(torch.float32, 1e6, 1e-5), sweep(torch.float32, 1e-9, 1e7), sweep(torch.float16, 1, -0.3)],
)
def test_scales_and_f32_results(dtype, size, scale, normal):
    check(
        *(normal((24, 32)), normal((32, 16)), normal((24, 16), dtype, size)),
        ours=lambda a, b: ops.matmul(a, b, dtype=dtype, scale_a=2, scale_b=np.float32(scale / 2)),
        theirs=lambda a, b: (a @ b).to(dtype) * scale,
        exact=lambda a, b: a @ b * scale,
    )


@pytest.mark.parametrize("wanted", ["x", "w", "xw"])
def test_a_linear_layer_takes_one_product_for_each_gradient_and_no_copy(wanted, normal):
    x, w = normal((2, 24, 32)).requires_grad_("x" in wanted), normal((16, 32))
    w.requires_grad_("w" in wanted)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ops.matmul(x, w.T)
    assert len(saved) == len(wanted)
    inputs, grad, found = [t for t in (x, w) if t.requires_grad], normal(y.shape), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        launches = launches_of(lambda: found.extend(torch.autograd.grad(y, inputs, grad)))
    assert len(launches) == len(wanted) and all(each.is_contiguous() for each in found)
    assert "aten::copy_" not in {event.name for event in profile.events()}
