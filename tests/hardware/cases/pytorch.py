"""What is particular to PyTorch: its storage, autograd and compiler. CPU tensors are copied."""

import subprocess
import sys

import pytest

import nvdsl as nv
from nvdsl import ops
from tests.driver.box_kernels import copy_box
from tests.hardware.cases.kernels import LENGTH, OPS, double, doubled, ramp

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cuda", "cpu"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return request.param


@pytest.fixture
def x(device):
    return torch.tensor(ramp(), device=device)


@pytest.fixture
def backend(device):
    torch.compiler.reset()
    # On the CPU, Inductor spends most of a minute in the C++ compiler.
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_strided_tensors(x, dtype):
    x = x.to(getattr(torch, dtype))
    y = x.new_zeros(LENGTH // 2, 3)
    double(x[1::2], y[:, 1])
    assert torch.equal(y[:, 1], 2 * x[1::2]) and not y[:, ::2].any()


def move(x):
    """Gives a tensor new memory and new values. Returns what may now hold the old memory."""
    before = x.data_ptr()
    x.resize_(2**20).resize_(LENGTH).add_(5)
    assert x.data_ptr() != before
    return [torch.full_like(x, -1) for _ in range(8)]


def test_a_view_follows_a_tensor_that_moved(x):
    view, y = nv.view(x), torch.zeros_like(x)
    for _ in range(4):
        double(view, y)
    _in_its_place = move(x)
    double(view, y)
    assert torch.equal(y, 2 * x)


def test_a_tensor_map_follows_a_tensor_that_moved(x):
    mapped, y = nv.TensorMap(x, box=LENGTH, swizzle=None), torch.zeros_like(x)
    for _ in range(4):
        copy_box[1, LENGTH](mapped, y)
    _in_its_place = move(x)
    copy_box[1, LENGTH](mapped, y)
    assert torch.equal(y, x)


@pytest.mark.parametrize(
    "write", [double, lambda x, y: ops.softmax(x, out=y)], ids=["launch", "out"]
)
def test_autograd_learns_of_a_write(x, write):
    y, weight = torch.zeros_like(x), torch.ones_like(x, requires_grad=True)
    for _ in range(4):
        loss, read_version = (weight * y).sum(), x._version
        write(x, y)
        assert x._version == read_version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_compile_around_a_launch(x, backend):
    def step(x):
        y = torch.zeros_like(x)
        double(x + 1, y)
        return y - 3

    compiled = torch.compile(step, backend=backend)
    for start in range(4):
        assert torch.equal(compiled(x + start), 2 * (x + start + 1) - 3)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_compile_around_an_op(op, device, backend, rng, small):
    compiled = torch.compile(lambda a, *rest: -op.call(-a, *rest), backend=backend)
    for _ in range(4):
        first, *rest = values = op.inputs(rng, small)
        result = compiled(*(torch.tensor(each, device=device) for each in values))
        op.check(-result.cpu().numpy(), [-first, *rest])


def test_a_custom_op_in_one_compiled_graph(x, device, backend):
    outputs = {"y": torch.empty_like}
    op = nv.torch_op(f"hardware::on_{device}", doubled, (x,), outputs=outputs, grid=2, block=128)
    # On a GPU, this mode captures a CUDA graph at the second call, and then replays it.
    mode = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": backend}
    compiled = torch.compile(lambda x: op(x + 1) - 3, fullgraph=True, **mode)
    for start in range(5):
        assert torch.equal(compiled(x + start), 2 * (x + start + 1) - 3)


def test_training_through_a_fused_op():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    command = [sys.executable, "examples/train_fused_op.py", "--compile"]
    printed = subprocess.check_output(command, text=True)
    first, last = map(float, printed.partition("loss")[2].partition(",")[0].split("->"))
    assert last < first / 2
