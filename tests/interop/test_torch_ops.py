"""Kernels as custom ops of real PyTorch."""

import os
import re
import runpy
import subprocess
import sys

import pytest

import nvdsl as nv
from tests.driver.box_kernels import copy_box
from tests.driver.stand_in import ROOT
from tests.interop.manual import python_blocks

torch = pytest.importorskip("torch")
training = pytest.importorskip("examples.train_fused_op")


@nv.kernel
def saxpy(alpha, x, y, clear: nv.Const[bool] = False):
    i = nv.block_idx.x * nv.block_dim.x + nv.thread_idx.x
    if i < y.shape[0]:
        y[i] += alpha * x[i]
        if clear:
            x[i] = 0


@nv.host
def head(x, y, total, times):
    copy_box[1, 4](nv.TensorMap(x, 4, swizzle=None), y)
    for _ in range(times):
        saxpy[1, 4](1.0, y, total)


LAUNCH = {"grid": lambda alpha, x, *_: nv.ceil_div(len(x), 32), "block": 32}
EXAMPLE = 2.0, torch.ones(4), torch.ones(4)


@pytest.fixture
def device(nvdsl_torch_device):
    return nvdsl_torch_device if torch.cuda.is_available() else "cpu"


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(*shape, device=device, **options)


def schema(op):
    return str(op._opoverload._schema).partition("::")[2]


def test_an_op_mutates_what_its_trace_writes(randn):
    op = nv.torch_op("tests::saxpy", saxpy, EXAMPLE, **LAUNCH)
    assert schema(op) == "saxpy(float alpha, Tensor x, Tensor(a2!) y) -> ()"
    torch.library.opcheck(op, (0.5, randn(50), randn(50)))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice(x, y):
        before = y + 1
        op(2.0, x, y)
        torch.ops.tests.saxpy(1.0, x, y)
        return before

    for size in (50, 70):
        x, y = randn(size), randn(2 * size)[::2]
        want = y + 1, y + 3 * x
        torch.testing.assert_close((twice(x, y), y), want)


def test_autograd_notices_that_a_saved_tensor_was_mutated(randn):
    op = nv.torch_op("tests::overwrite", saxpy, EXAMPLE, **LAUNCH)
    weight, y = randn(4, requires_grad=True), randn(4)
    loss = (weight * y).sum()
    op(1.0, randn(4), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_that_the_example_did_not_make_is_refused(randn):
    x, y = randn(4), randn(4)
    before = x.clone(), y.clone()
    careful = nv.torch_op("tests::careful", saxpy, (*EXAMPLE, False), **LAUNCH)
    with pytest.raises(nv.ArgumentError, match=r"(?s)x is read-only.*example did not write it"):
        careful(1.0, x, y, True)
    torch.testing.assert_close((x, y), before)
    clearing = nv.torch_op("tests::clearing", saxpy, (*EXAMPLE, True), **LAUNCH)
    clearing(1.0, x, y, True)
    torch.testing.assert_close((x, y), (0 * x, sum(before)))
    assert "Tensor(a1!) x, Tensor(a2!) y, bool clear" in schema(clearing)


def test_a_host_program_brings_tensor_maps_and_several_launches(randn, nvdsl_device):
    if nvdsl_device.compute_capability < (9, 0):
        pytest.skip("needs TMA")
    example = torch.ones(8), torch.ones(4), 1
    op = nv.torch_op("tests::head", head, example, outputs={"y": lambda x, *_: x.new_empty(4)})
    assert schema(op) == "head(Tensor x, Tensor(a1!) total, SymInt times) -> Tensor"
    x, total = randn(12), randn(4)
    want = x[:4], total + 3 * x[:4]
    torch.testing.assert_close((op(x, total, 3), total), want)


@nv.host
def peek(x):
    return x[0]


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        (("saxpy", saxpy, EXAMPLE), LAUNCH, "my_library::my_op"),
        (("t::a", saxpy.__wrapped__, EXAMPLE), LAUNCH, "made of a function"),
        (("t::a", saxpy, EXAMPLE), {}, "needs a grid and a block"),
        (("t::a", head, EXAMPLE), LAUNCH, "shapes its own launches"),
        (("t::a", saxpy, EXAMPLE[1]), LAUNCH, "Give a tuple"),
        (("t::a", saxpy, EXAMPLE * 2), LAUNCH, "has 6 arguments, and the op takes 4"),
        (("t::a", saxpy, EXAMPLE[:2]), LAUNCH, "missing .* argument: 'y'"),
        (("t::a", saxpy, (2.0, (1, 2), EXAMPLE[2])), LAUNCH, "x is a tuple"),
        (("t::a", saxpy, EXAMPLE), LAUNCH | {"outputs": {"z": None}}, "no parameter 'z'"),
        (("t::a", peek, EXAMPLE[2:]), {}, "returns a value"),
    ],
)
def test_a_bad_registration_is_explained(arguments, options, complaint):
    with pytest.raises(nv.ArgumentError, match=rf"(?s)test_torch_ops.py:\d+.*{complaint}"):
        nv.torch_op(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_op_and_its_gradients_match_pytorch(randn, dtype):
    inputs = [randn(*shape, dtype=dtype, requires_grad=True) for shape in [(5, 70), (70,)]]
    grad = randn(70, 5, dtype=dtype).T
    y = training.bias_silu(*inputs)
    got = y, *torch.autograd.grad(y, inputs, grad)
    wide = [each.double() for each in inputs]
    y = torch.nn.functional.silu(sum(wide))
    want = y, *torch.autograd.grad(y, wide, grad.double())
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, check_dtype=False, rtol=tolerance, atol=tolerance)


def test_the_fused_op_passes_opcheck(randn):
    inputs = randn(3, 5, requires_grad=True), randn(5, requires_grad=True)
    assert set(torch.library.opcheck(training.bias_silu, inputs).values()) == {"SUCCESS"}


def test_compiled_training_follows_pytorchs_own_ops(device, monkeypatch):
    def losses(prepare):
        torch.manual_seed(0)
        model = prepare(training.Model().to(device))
        return training.train(model, device, steps=12, seed=0)

    got = losses(torch.compile(fullgraph=True, backend="aot_eager"))
    monkeypatch.setattr(training, "bias_silu", lambda x, bias: torch.nn.functional.silu(x + bias))
    assert got == pytest.approx(losses(lambda model: model), rel=1e-3)
    assert got[-1] < got[0] / 2


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    script = tmp_path / "manual.py"
    script.write_text("\n".join(python_blocks("pytorch.md")))
    assert runpy.run_path(str(script))["y"].tolist() == [2.5] * 1000


@pytest.mark.nvdsl_gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch")
def test_pytorch_captures_a_launch():
    x, y = torch.ones(2, 32, device="cuda")
    saxpy[1, 32](1.0, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        saxpy[1, 32](1.0, x, y)
    graph.replay()
    graph.replay()
    assert y.tolist() == [4.0] * 32


@pytest.mark.nvdsl_sim
def test_two_ranks_train_together_from_one_cold_cache(tmp_path):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    settings = {"NVDSL_CACHE_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, ROOT / "examples/train_fused_op.py", "--steps=12"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (first, last, bias), (other_first, other_last, other_bias) = [
        map(float, numbers) for numbers in re.findall(r"loss (.*) -> (.*), .* (.*)", done.stdout)
    ]
    assert first != other_first and last < first and other_last < other_first
    assert bias == other_bias > 0
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 2, "one for each kernel"
